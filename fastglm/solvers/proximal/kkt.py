"""The duality gap of least squares with the elastic net: a bound on the distance to its minimum.

For any multiple c of the residuals at coefficients v, with loss L and gradient g, the minimum is at least
(2c - c**2) L - c g'v - conjugate(-c g) (Fenchel; Kim et al. 2007).
"""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.penalties import Regularizer
from fastglm.solvers import costs
from fastglm.solvers.linalg.cholesky import factorize
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.models import hessian
from fastglm.solvers.proximal.problem import PenalizedProblem
from fastglm.solvers.result import Fit

INSIDE = 1 - 1e-15  # keeps a scaled gradient feasible in spite of rounding
MOST_REFITS = 5


def gap_from_gradient(penalty: Regularizer, coef: Array, loss: float, gradient: Array) -> float:
    """The gap at `coef`, where the intercept is optimal."""
    highest = penalty.score(penalty.pull(gradient[:, None])).max(initial=0)
    multiples = {1.0, INSIDE * penalty.threshold / highest} if highest > penalty.threshold else {1.0}
    value, product = penalty.value(coef), kernels.inner(gradient.ravel(), coef.ravel())
    gaps = [loss * (1 - c) ** 2 + value + c * product + penalty.conjugate(-c * gradient) for c in multiples]
    return max(min(*gaps, loss + value), 0.0)  # no objective is negative


def duality_gap(whole: PenalizedProblem, fit: Fit) -> float:
    """The gap of any fit, from the rows.

    A dual point must be orthogonal to the columns that nothing holds, so those are refitted first.
    """
    penalty, problem = whole.penalty, whole.smooth_part(whole.everything)
    start = dual = problem.evaluate(problem.pack(fit.coef, fit.intercept))[0]
    value = start.value + penalty.value(fit.coef)
    is_free = penalty.alpha * penalty.factor_of_each(len(fit.coef)) == 0
    is_loose = is_free & ~penalty.bounds.holds(fit.coef[:, 0]) if penalty.bounds else is_free
    for _ in range(MOST_REFITS):
        groups = np.r_[0, 1 + (loose := np.flatnonzero(is_loose))]
        if len(groups) ** 2 > costs.SMALL_MATRIX:
            break
        theta = dual.theta.copy()
        theta[groups] -= _solve_normal_equations(whole.smooth_part(loose), dual.gradient[groups])
        dual = problem.evaluate(theta)[0]
        coef, gradient = theta[1:, None], np.where(is_loose, 0, dual.gradient[1:])[:, None]
        if not (would_run := is_free & ~np.isfinite(penalty.maximiser(-gradient)[:, 0])).any():
            refitted = dual.value + penalty.value(coef)
            return max(value - refitted + gap_from_gradient(penalty, coef, dual.value, gradient), 0.0)
        is_loose = is_loose | would_run
    return value


def _solve_normal_equations(problem: Problem, right: Array) -> Array:
    H = hessian(problem, problem.evaluate(np.zeros(problem.size), kernels.GRAM)[1])
    return factorize(H, np.zeros(problem.size), not problem.fit_intercept).solve(right)
