"""Least squares: the normal equations where they are safe, and QR where they are not.

Collinear columns, or more columns than rows, get the coefficients of least norm.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from fastglm._kernels import kernels
from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers.curvature import factorize
from fastglm.solvers.newton import CHEAP
from fastglm.solvers.problem import Fit, NotFiniteError, Problem

# Condition numbers of the Gram matrix, once its diagonal is scaled to one.
EXACT_AT_ONCE = 1e5  # the normal equations alone give eleven digits
REFINABLE = 1e11  # each refinement gains four digits or more
ROUNDING = 2e-14  # what is left of a column that others explain, over its size before centring


@dataclass
class Factor:
    """R'R = X'WX + ridge, in which `kept` are the columns that no others explain."""

    upper: Array
    kept: Array

    def null_space(self) -> Array:
        """A column for each column that was left out: itself, less the kept ones that make it up."""
        if self.kept.all():
            return np.zeros((len(self.kept), 0))
        sizes = np.sqrt(np.einsum("ij,ij->j", self.upper, self.upper))
        left_out = np.flatnonzero(~self.kept & (sizes > 0))
        basis = np.zeros((len(sizes), len(left_out)))
        if len(left_out):
            rows = self.upper[self.upper.any(axis=1)]
            basis[self.kept] = -np.linalg.solve(rows[:, self.kept], rows[:, left_out])
            basis[abs(basis) * sizes[:, None] < 1e-10 * sizes[left_out]] = (
                0  # else raw units magnify the noise
            )
            basis[left_out, np.arange(len(left_out))] = 1
        return basis / sizes[left_out]


def fit_least_squares(problem: Problem) -> Fit:
    """The optimum of a Gaussian problem whose Gram matrix fits in memory, for all targets at once."""
    size = len(problem.ridge)
    point, second = problem.evaluate(problem.null_start(), kernels.SHARED)
    if point.value == np.inf or not kernels.all_finite(second):
        raise NotFiniteError
    cholesky, factor, condition = by_cholesky(problem, second.reshape(size, size))
    if condition <= REFINABLE:
        theta = point.theta - _solve_each(cholesky, point.gradient)
        if condition > EXACT_AT_ONCE or problem.rows.pass_cost(problem.n_outputs, kernels.GRADIENT) < CHEAP:
            theta = _refine(problem, cholesky, theta)
    else:
        factor, theta = by_qr(problem, point.theta)
    coef, null_space = theta.reshape(size, -1), factor.null_space()
    if null_space.shape[1]:
        null_space /= abs(null_space[1:]).max(axis=0)
        coef -= null_space @ np.linalg.lstsq(null_space[1:], coef[1:], rcond=None)[0]
    count = min(size - 1, problem.rows.n_rows)

    def spectrum() -> Array:
        return np.linalg.svd(factor.upper[1:, 1:], compute_uv=False)[:count]

    return Fit(
        *problem.unpack(theta), 1, rank=int(factor.kept[1:].sum()), spectrum=spectrum, upper=factor.upper
    )


def by_cholesky(problem: Problem, gram: Array) -> tuple["kernels.Cholesky", Factor, float]:
    """Factor `gram`, in place. The condition number is infinite where only QR can tell the rank."""
    sizes, total_weight = np.sqrt(gram.diagonal() + problem.ridge), gram[0, 0]
    cholesky = factorize(gram, problem.ridge, not problem.fit_intercept)
    gram[:] = 0
    cholesky.write_upper(gram)
    factor, condition = Factor(gram, gram.diagonal() > 0), _condition(cholesky, sizes)
    rounding = ROUNDING * total_weight**0.5 * abs(problem.summand.centre)
    nearly_constant = ((sizes[1:] > 0) & (sizes[1:] < 1e3 * rounding)).any()
    if nearly_constant or (condition <= REFINABLE and not _is_null(problem, factor.null_space())):
        condition = np.inf
    return cholesky, factor, condition


def _solve_each(cholesky: "kernels.Cholesky", gradient: Array) -> Array:
    return np.column_stack([cholesky.solve(g) for g in gradient.reshape(cholesky.size, -1).T]).ravel()


def _condition(cholesky: "kernels.Cholesky", sizes: Array) -> float:
    """An estimate by inverse iteration, for the matrix whose columns are divided by their `sizes`."""
    probe, growth = np.sin(np.arange(1.0, len(sizes) + 1) ** 2), 1.0
    for _ in range(3):
        probe = sizes * cholesky.solve(sizes * probe / growth)
        growth = kernels.inner(probe, probe) ** 0.5 or 1.0
    return growth * len(sizes) ** 0.5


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
        correction = _solve_each(cholesky, gradient)
        decrement = kernels.inner(correction, gradient)
        if not decrement < previous / 4:
            break
        theta, previous = theta - correction, decrement
        if (abs(correction) <= 1e-9 * abs(theta)).all():
            break
    return theta


def by_qr(problem: Problem, start: Array) -> tuple[Factor, Array]:
    """The factor and the solution from a QR factorisation of [1 X y], a few thousand rows at a time."""
    size, centre, level = len(problem.ridge), problem.summand.centre, start[: problem.n_outputs]

    def triangle(block: Observations) -> Array:
        design, step = block.design.with_sparse_centred(centre), max(4 * size, 2**18 // size)
        y = (block.y if block.offset is None else block.y - block.offset).reshape(block.n_rows, -1)
        upper = np.zeros((0, size + len(level)))
        for first in range(0, block.n_rows, step):
            checkpoint()
            X = design.dense_rows(first, first + step, centre)
            rows = np.column_stack(
                [np.full(len(X), float(problem.fit_intercept)), X, y[first : first + step] - level]
            )
            if block.weights is not None:
                rows *= np.sqrt(block.weights[first : first + step, None])
            upper = merge_triangles(upper, rows)
        return upper

    both = merge_triangles(
        problem.rows.fold(triangle, merge_triangles),
        np.sqrt(problem.ridge)[:, None] * np.eye(size, size + len(level)),
    )
    upper, targets = both[:size, :size], both[:size, size:]
    uncentred = np.hypot(np.sqrt(np.einsum("ij,ij->j", upper, upper)), upper[0, 0] * np.r_[0, centre])
    uncentred[uncentred == 0] = 1
    scaled = upper / uncentred
    scaled[0, 0] *= 2  # so that the intercept is the first pivot
    pivoted, order = scipy.linalg.qr(scaled, mode="r", pivoting=True)
    kept = np.zeros(size, bool)
    kept[order[abs(pivoted.diagonal()) > ROUNDING]] = True
    rotation, square = np.linalg.qr(upper[:, kept])
    theta = start.reshape(size, -1).copy()
    theta[kept] += scipy.linalg.solve_triangular(square, rotation.T @ targets)
    echelon = np.zeros_like(upper)
    echelon[kept] = rotation.T @ upper
    return Factor(echelon, kept), theta.ravel()


def merge_triangles(a: Array, b: Array) -> Array:
    """The R factor of the rows of `a` and `b` together."""
    return np.linalg.qr(np.vstack([a, b]), mode="r")
