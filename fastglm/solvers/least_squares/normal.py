"""Least squares: the normal equations where they are safe, and QR where they are not.

Collinear columns, or more columns than rows, get the coefficients of least norm.
"""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers import costs
from fastglm.solvers.check import check_gap
from fastglm.solvers.linalg.cholesky import EXACT_AT_ONCE, REFINABLE
from fastglm.solvers.linalg.null_space import NullSpace
from fastglm.solvers.linalg.qr import ROUNDING, RFactor, by_cholesky, by_qr
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.result import Fit
from fastglm.solvers.smooth.lbfgs import Point

EPSILON = float(np.finfo(float).eps)
DIRECT_TOL = 1e-8  # a factorisation is as accurate as rounding allows, so the user's tol plays no part
MOST_REFINEMENTS = 4
SETTLED = 1e-9  # a correction this small beside every coefficient is the last


def fit_least_squares(problem: Problem) -> Fit:
    """The optimum of a Gaussian problem whose Gram matrix fits in memory, for all targets at once."""
    point, gram = gram_at_null(problem)
    cholesky, factor, condition = by_cholesky(problem, gram)
    if condition <= REFINABLE:
        step = cholesky.solve(point.gradient)
        theta, explained = point.theta - step, kernels.inner(step, point.gradient) / 2
        value, gap = max(point.value - explained, 0), (EPSILON * condition) ** 2 * explained
        if condition > EXACT_AT_ONCE or costs.is_worth_polishing(problem.pass_cost()):
            theta, value, gap = _refine(problem, cholesky, theta)
    else:
        factor, theta = by_qr(problem, point.theta)
        value, gap = _gap_after_qr(problem, factor, theta)
    rounded = None
    if not factor.kept[1:].all():
        null = NullSpace.of_factor(factor, problem.spec.centre)
        theta, rounded = null.of_least_norm(theta.reshape(problem.n_groups, -1)), null.rounded_columns()
    return Fit(
        *problem.unpack(theta),
        1,
        check_gap(problem, value, gap, DIRECT_TOL),
        rounded=rounded if factor.kept.sum() < problem.rows.n_rows else None,  # else rows are lacking
        rank=int(factor.kept[1:].sum()),
        spectrum=lambda: singular_values(factor.upper[1:, 1:], problem.rows.n_rows),
        upper=factor.upper,
        centre=problem.spec.centre,
    )


def gram_at_null(problem: Problem) -> tuple[Point, Array]:
    """The model with no columns, and the Gram matrix of [1, X - centre], from one pass."""
    point, second = problem.evaluate(problem.null_start(), kernels.GRAM)
    if point.value == np.inf or not kernels.all_finite(second):
        raise NotFiniteError
    return point, second.reshape(problem.n_groups, -1)


def singular_values(root: Array, n_rows: int) -> Array:
    """Those of a table of `n_rows` whose Gram matrix is root' root."""
    n_columns = root.shape[1]
    if n_columns >= 512:  # four times as fast, and right to 1e-8 of the largest
        values = np.sqrt(np.linalg.eigvalsh(root.T @ root).clip(0))[::-1]
    else:
        values = np.r_[np.linalg.svd(root, compute_uv=False), np.zeros(n_columns)]
    return values[: min(n_columns, n_rows)]


def _refine(problem: Problem, cholesky: "kernels.Cholesky", theta: Array) -> tuple[Array, float, float]:
    """Correct `theta` against its residuals while the corrections shrink. Also its value and gap."""
    previous = np.inf
    for _ in range(MOST_REFINEMENTS):
        point = problem.evaluate(theta)[0]
        correction = cholesky.solve(point.gradient)
        decrement = kernels.inner(correction, point.gradient)
        if not decrement < previous / 4:
            break
        theta, previous = theta - correction, decrement
        if (abs(correction) <= SETTLED * abs(theta)).all():
            break
    return theta, point.value, decrement / 2


def _gap_after_qr(problem: Problem, factor: RFactor, theta: Array) -> tuple[float, float]:
    """The value, and what a Newton step would gain beyond the rounding of the predictors."""
    point, by_group = problem.evaluate(theta)[0], (problem.n_groups, -1)
    step = factor.inverse_root().T @ point.gradient.reshape(by_group)
    rounding = ROUNDING * np.linalg.norm(factor.upper, axis=0) @ abs(theta.reshape(by_group))
    return point.value, (np.vdot(step, step) - np.vdot(rounding, rounding)) / 2
