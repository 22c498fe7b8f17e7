"""Least squares: the normal equations where they are safe, and QR where they are not.

Collinear columns, or more columns than rows, get the coefficients of least norm.
"""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers.linalg.cholesky import EXACT_AT_ONCE, REFINABLE, estimate_condition, factorize
from fastglm.solvers.linalg.qr import ROUNDING, RFactor, by_qr
from fastglm.solvers.problem import Fit, NotFiniteError, Problem
from fastglm.solvers.smooth.lbfgs import Point
from fastglm.solvers.smooth.preconditioner import CHEAP


def fit_least_squares(problem: Problem) -> Fit:
    """The optimum of a Gaussian problem whose Gram matrix fits in memory, for all targets at once."""
    size = len(problem.ridge)
    point, gram = gram_at_null(problem)
    cholesky, factor, condition = by_cholesky(problem, gram)
    if condition <= REFINABLE:
        theta = point.theta - cholesky.solve(point.gradient)
        if condition > EXACT_AT_ONCE or problem.rows.pass_cost(problem.n_outputs, kernels.GRADIENT) < CHEAP:
            theta = _refine(problem, cholesky, theta)
    else:
        factor, theta = by_qr(problem, point.theta)
    coef, null_space = theta.reshape(size, -1), factor.null_space()
    if null_space.shape[1]:
        null_space /= abs(null_space[1:]).max(axis=0)
        coef -= null_space @ np.linalg.lstsq(null_space[1:], coef[1:], rcond=None)[0]
    return Fit(
        *problem.unpack(theta),
        1,
        rank=int(factor.kept[1:].sum()),
        spectrum=lambda: singular_values(factor.upper[1:, 1:], problem.rows.n_rows),
        upper=factor.upper,
        centre=problem.summand.centre,
    )


def gram_at_null(problem: Problem) -> tuple[Point, Array]:
    """The model with no columns, and the Gram matrix of [1, X - centre], from one pass."""
    point, second = problem.evaluate(problem.null_start(), kernels.SHARED)
    if point.value == np.inf or not kernels.all_finite(second):
        raise NotFiniteError
    return point, second.reshape(len(problem.ridge), -1)


def singular_values(root: Array, n_rows: int) -> Array:
    """Those of a table of `n_rows` whose Gram matrix is root' root."""
    n_columns = root.shape[1]
    if n_columns >= 512:  # four times as fast, and right to 1e-8 of the largest
        values = np.sqrt(np.linalg.eigvalsh(root.T @ root).clip(0))[::-1]
    else:
        values = np.r_[np.linalg.svd(root, compute_uv=False), np.zeros(n_columns)]
    return values[: min(n_columns, n_rows)]


def by_cholesky(problem: Problem, gram: Array) -> tuple["kernels.Cholesky", RFactor, float]:
    """Factor `gram`, in place. The condition number is infinite where only QR can tell the rank."""
    sizes, total_weight = np.sqrt(gram.diagonal() + problem.ridge), gram[0, 0]
    cholesky = factorize(gram, problem.ridge, not problem.fit_intercept)
    gram[:] = 0
    cholesky.write_upper(gram)
    factor, condition = RFactor(gram, gram.diagonal() > 0), estimate_condition(cholesky, sizes)
    rounding = ROUNDING * total_weight**0.5 * abs(problem.summand.centre)
    nearly_constant = ((sizes[1:] > 0) & (sizes[1:] < 1e3 * rounding)).any()
    if nearly_constant or (condition <= REFINABLE and not _is_null(problem, factor.null_space())):
        condition = np.inf
    return cholesky, factor, condition


def _is_null(problem: Problem, directions: Array) -> bool:
    """Whether X times each direction is mere rounding, which the Gram matrix is too coarse to tell."""
    if not directions.shape[1]:
        return True
    if problem.ridge.any():
        return False
    coef, intercept = problem.unpack(directions)

    def squares(block: Observations) -> float:
        parts = np.array_split(np.arange(block.n_rows), 1 + block.n_rows * len(intercept) // 2**18)
        pieces = map(block.take, parts)
        return sum(b.weighted_sum(b.design.predictor(coef, intercept) ** 2).sum() for b in pieces)

    return problem.rows.fold(squares) < 1e-24 * directions.shape[1]


def _refine(problem: Problem, cholesky: "kernels.Cholesky", theta: Array) -> Array:
    """Correct `theta` against its residuals for as long as the corrections shrink."""
    previous = np.inf
    for _ in range(4):
        gradient = problem.evaluate(theta)[0].gradient
        correction = cholesky.solve(gradient)
        decrement = kernels.inner(correction, gradient)
        if not decrement < previous / 4:
            break
        theta, previous = theta - correction, decrement
        if (abs(correction) <= 1e-9 * abs(theta)).all():
            break
    return theta
