"""The lasso or the elastic net of many targets, which share one Gram matrix and one pass over X and y.

Each target is then coordinate descent with covariance updates (Friedman, Hastie and Tibshirani 2010), in the
kernels and across threads.
"""

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.penalties import Regularizer
from fastglm.solvers import check, costs
from fastglm.solvers.least_squares.many_targets import TargetSums, sum_targets
from fastglm.solvers.linalg.cholesky import ALIASED
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.subproblem import MOST_CYCLES, NEGLIGIBLE
from fastglm.solvers.result import Fit, Settings


def can_share_gram(penalty: Regularizer) -> bool:
    """Whether it is an elastic net, with no bounds but at 0."""
    ends = np.r_[penalty.bounds.lower, penalty.bounds.upper] if penalty.bounds else []
    return penalty.has_conjugate and not penalty.fixed and bool(np.isin(ends, [-np.inf, 0, np.inf]).all())


def fit_on_shared_gram(problem: Problem, penalty: Regularizer, settings: Settings) -> tuple[Fit, Array]:
    """The fit, and the targets that fail the check: those for which the Gram matrix's rounding matters."""
    sums, size = sum_targets(problem), problem.n_groups
    means, levels, centred = _centred(sums, problem.fit_intercept)
    theta, findings = np.zeros((size, problem.n_outputs)), np.empty((kernels.N_FINDINGS, problem.n_outputs))
    share = settings.tol * check.goal_share(problem.rows.n_rows)
    limits = share, NEGLIGIBLE * share, min(settings.max_iter + 1, MOST_CYCLES)

    def solve(start: int, stop: int) -> None:
        some = slice(start, stop)
        model = kernels.GramModel(centred.gram, False, penalty.kernel(size - 1, 1))
        model.penalize(penalty.alpha, False)
        pulls, losses = centred.products[:, some], centred.squares[some] / 2
        kernels.solve_targets(model, pulls, losses, *limits, theta[:, some], findings[:, some])

    for_rows(solve, problem.n_outputs, costs.descent_on_gram(size))
    theta[0] = sums.shift + levels - np.einsum("j,jt", means, theta)
    fit = Fit(*problem.unpack(theta), max(int(findings[kernels.CYCLES].max()) - 1, 1))
    fit.gap = findings[kernels.DUALITY_GAP].clip(0)
    return fit, np.flatnonzero(~(findings[kernels.EXCESS] <= share * findings[kernels.OBJECTIVE]))


def _centred(sums: TargetSums, fit_intercept: bool) -> tuple[Array, Array, TargetSums]:
    """The means of the columns and of the targets, and the sums about those. It overwrites `sums`."""
    gram, _, products, squares = sums
    weight, uncentred = gram[0, 0], gram.diagonal().copy()
    means, levels = gram[0] / weight * fit_intercept, products[0] / weight
    gram -= np.outer(weight * means, means)
    products -= np.outer(weight * means, levels)
    is_constant = gram.diagonal() <= ALIASED * uncentred
    gram[is_constant] = gram[:, is_constant] = 0
    return means, levels, sums._replace(squares=(squares - weight * levels**2).clip(0))
