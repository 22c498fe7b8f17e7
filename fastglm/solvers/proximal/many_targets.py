"""The lasso or the elastic net of many targets, which share one Gram matrix and one pass over X and y.

Each target is then coordinate descent with covariance updates (Friedman, Hastie and Tibshirani 2010), in the
kernels and across threads. Where the whole Gram matrix would cost too much, a block of targets shares that of
one working set, and the passes that check the other columns.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows, run_all
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import select_columns
from fastglm.penalties import Regularizer
from fastglm.solvers import check, costs
from fastglm.solvers.least_squares.many_targets import TargetSums, sum_targets
from fastglm.solvers.linalg.cholesky import ALIASED
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.proximal.newton import EXACT_PRECISION
from fastglm.solvers.proximal.stopping import LOOSE_TOL
from fastglm.solvers.proximal.subproblem import sweeping_cost
from fastglm.solvers.result import Fit, Settings

BLOCK = 24  # targets that share a working set
FEWEST_NEW = 24  # columns that a target may bring into it at once
MOST_COLUMNS, MOST_ROUNDS = 1500, 10  # of a working set, beyond which each target does better alone


def fit_together(problem: Problem, penalty: Regularizer, settings: Settings) -> tuple[Fit, Array] | None:
    """The fit, and whether each target has passed the check. `None` if sharing would save nothing."""
    rows, size, n_targets = problem.rows, problem.n_groups, problem.n_outputs
    apart = n_targets * costs.sparse_fit(rows.pass_cost(1, kernels.GRADIENT))
    together = rows.pass_cost(1, kernels.GRAM) + costs.VECTOR_WORK * size**2
    is_wide = size > BLOCK * FEWEST_NEW and n_targets >= costs.MANY_TARGETS
    may_screen = is_wide and rows.can_gather and penalty.alpha and penalty.selects
    if may_screen:
        apart = apart / costs.SHARED_SET_SAVING if _is_worth_factoring(rows, size) else 0
    if size**2 <= costs.LARGEST_MATRIX and together < apart:
        return _on_gram(problem, penalty, settings)
    if not may_screen:
        return None
    problem = Problem((whole := rows.gathered()), problem.spec, problem.quadratic, problem.fit_intercept)
    blocks = np.array_split(whole.y_less_offset(), -(-n_targets // BLOCK), axis=1)
    tasks = [partial(_on_working_set, problem, penalty, settings, y) for y in blocks]
    fits, passes = zip(*run_all(tasks), strict=True)
    fit = Fit.side_by_side([replace(own, gap=None) for own in fits])
    return replace(fit, gap=np.concatenate([own.gap for own in fits])), np.concatenate(passes)


def _is_worth_factoring(rows: Rows, size: int) -> bool:
    """Whether a face of this size costs a target less than sweeps over the columns, which may be sparse."""
    return costs.face_factor(size) < sweeping_cost(rows, 1, 1)


def _on_working_set(
    problem: Problem, penalty: Regularizer, settings: Settings, y: Array
) -> tuple[Fit, Array]:
    """Fit on the columns that some target uses or wants, until no target wants another."""
    whole, n_targets = problem.rows.gathered(), y.shape[1]
    design, weights, centre = whole.design, whole.weights, problem.spec.centre
    columns = free = penalty.free_columns()
    coef, y = np.zeros((design.n_columns, n_targets)), np.ascontiguousarray(y)
    fit, passes = Fit(coef, np.zeros(n_targets), 0, gap=np.zeros(n_targets)), np.zeros(n_targets, bool)
    for _ in range(MOST_ROUNDS):
        n_likely = len(columns) * int(np.count_nonzero(fit.coef)) // max(fit.coef.size, 1)
        if len(columns) > MOST_COLUMNS or not _is_worth_factoring(whole, n_likely):
            break
        rows = Observations(select_columns(design, columns), y, weights)
        narrow = Problem.of(rows, problem.loss, 0.0, problem.fit_intercept, n_targets)
        fit, passes = _on_gram(narrow, penalty.restrict(columns), settings)
        coef[:], coef[columns] = 0, fit.coef
        slopes = (rows.design.predictor(fit.coef, fit.intercept) - y) * (
            1 if weights is None else weights[:, None]
        )
        gradient = design.with_sparse_centred(centre).transposed_product(slopes, centre)
        if not kernels.all_finite(gradient.ravel()):
            raise NotFiniteError
        scores = penalty.score(penalty.pull(gradient[:, :, None]))
        scores[columns] = 0
        passes &= scores.max(axis=0) <= penalty.threshold
        if not len(wanted := _keenest(scores, penalty.threshold, np.count_nonzero(fit.coef) // n_targets)):
            break
        columns = np.unique(np.r_[free, columns[fit.coef.any(axis=1)], wanted])
    return replace(fit, coef=coef), passes


def _keenest(scores: Array, threshold: float, n_used: int) -> Array:
    """For each target, the columns that most want to enter: at most as many as are in use, or a few."""
    wanting = np.flatnonzero(scores.max(axis=1) > threshold)
    own, count = np.ascontiguousarray(scores[wanting].T), max(FEWEST_NEW, n_used)
    if len(wanting) <= count:
        return wanting
    least = np.partition(own, -count, axis=1)[:, [-count]]
    return wanting[((own >= least) & (own > threshold)).any(axis=0)]


def _on_gram(problem: Problem, penalty: Regularizer, settings: Settings) -> tuple[Fit, Array]:
    """A target fails the check where the rounding of the Gram matrix matters."""
    sums, size = sum_targets(problem), problem.n_groups
    means, levels, centred = _centred(sums, problem.fit_intercept)
    theta, findings = np.zeros((size, problem.n_outputs)), np.empty((kernels.N_FINDINGS, problem.n_outputs))
    share = settings.tol * check.goal_share(problem.rows.n_rows)
    precision = 1 if settings.tol > LOOSE_TOL else EXACT_PRECISION

    def solve(start: int, stop: int) -> None:
        some = slice(start, stop)
        model = kernels.GramModel(centred.gram, False, penalty.kernel(size - 1, 1))
        model.penalize(penalty.alpha, False)
        pulls, losses = centred.products[:, some], centred.squares[some] / 2
        run = kernels.Descent(0.0, min(settings.max_iter + 1, kernels.MOST_CYCLES))
        kernels.solve_targets(model, pulls, losses, precision * share, run, theta[:, some], findings[:, some])

    for_rows(solve, problem.n_outputs, costs.descent_on_gram(size))
    theta[0] = sums.shift + levels - np.einsum("j,jt", means, theta)
    fit = Fit(*problem.unpack(theta), max(int(findings[kernels.CYCLES].max()) - 1, 1))
    fit.gap = findings[kernels.DUALITY_GAP].clip(0)
    return fit, findings[kernels.EXCESS] <= share * findings[kernels.OBJECTIVE]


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
