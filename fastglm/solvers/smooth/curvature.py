"""Inverse Hessians, exact or rough, from the second-order sums of a pass.

Coefficients are a flat array, with a group of `n_outputs` for the intercept and then one for each column.
"""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers.linalg.cholesky import ALIASED, estimate_condition, factorize, factorize_softmax
from fastglm.solvers.linalg.qr import weighted_factor, whitened_sums
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.smooth.lbfgs import Curvature, Point

LEVEL_OVER_RIDGE = 4  # below which the ridge itself gives the columns one curvature
FAINTEST_CLASS = 1e-6
SHIFT = 10 * ALIASED  # of a diagonal
UNDERFLOW = 1e-250  # the kernels hold a row's curvature just above 0
SINGLE_CONDITION = 1e6  # up to which float32's rounding changes no curvature by more than a few percent
SINGLE_LENGTH = 1e-3  # of a weighted column, beside which the terms that float32 drops are nothing


def gram_order(n_outputs: int) -> int:
    """The order of the sums that make the whole Hessian."""
    return kernels.GRAM if n_outputs == 1 else kernels.FULL_HESSIAN


def from_sums(problem: Problem, second: Array, order: int) -> Curvature:
    """The inverse of what second-order sums of this `order` tell of the Hessian. It overwrites them."""
    if not kernels.all_finite(second):
        raise NotFiniteError
    size, quadratic = problem.n_groups, problem.quadratic
    if order == kernels.DIAGONALS:
        return _diagonal(problem, second.reshape(2, size, -1))
    grams = second.reshape(size, size, -1)
    for groups, matrix in quadratic.blocks:
        grams[np.ix_(groups, groups)] += matrix[:, :, None] * _own_class(problem.n_outputs, order)
    found = _factored(grams, quadratic.strengths, problem.n_outputs, problem.fit_intercept, order)
    found.lacks_rank = found.lacks_rank or _has_underflowed(problem, grams.diagonal().T)
    return found


def from_single_sums(problem: Problem, second: Array, order: int) -> Curvature | None:
    """The whole Hessian's inverse from sums of float32 products, unless their rounding could matter."""
    if not kernels.all_finite(second) or (found := from_sums(problem, second, order)).lacks_rank:
        return None
    sizes = np.sqrt(abs(found.diagonal + problem.quadratic.strengths.repeat(problem.n_outputs)))
    is_in_range = sizes[problem.n_outputs :].min() > SINGLE_LENGTH
    return found if is_in_range and estimate_condition(found, sizes) < SINGLE_CONDITION else None


def raise_faint_classes(problem: Problem, second: Array, order: int) -> None:
    """In rough sums, give each class a least share of a column's largest curvature.

    Else a stale estimate sends a class in its tail so far that the others' predictors are lost in rounding.
    """
    size, width = problem.n_groups, problem.loss.n_outputs
    if width == 1 or problem.quadratic.weakest or order not in (kernels.DIAGONALS, kernels.CLASS_BLOCKS):
        return
    is_matrix = order == kernels.CLASS_BLOCKS
    squares = (
        np.einsum("jjk->jk", second.reshape(size, size, -1)) if is_matrix else second.reshape(2, size, -1)[1]
    )
    np.maximum(squares, FAINTEST_CLASS * squares.max(axis=1, keepdims=True), out=squares)


def _factored(grams: Array, ridge: Array, n_outputs: int, fit_intercept: bool, order: int) -> Curvature:
    if order != gram_order(n_outputs):
        return _by_class(grams, ridge, fit_intercept)
    if n_outputs == 1:
        factor = factorize(grams[:, :, 0], ridge, not fit_intercept)
    else:
        factor = factorize_softmax(grams, ridge, n_outputs, fit_intercept)
    lacks_rank = factor.rank < (len(ridge) - 1 + fit_intercept) * n_outputs
    own = np.arange(n_outputs) * (np.arange(n_outputs) + 3) // 2  # the pairs of a class with itself
    return Curvature(factor.solve, False, lacks_rank, diagonal=grams.diagonal()[own].T.ravel())


def _has_underflowed(problem: Problem, squares: Array) -> bool:
    """Whether an unpenalised column has only rows so far down their tails that it has no curvature."""
    if problem.quadratic.weakest:
        return False
    sizes = abs(squares[problem.quadratic.free])
    return bool(((sizes > 0) & (sizes < UNDERFLOW)).any())


def _own_class(n_outputs: int, order: int) -> Array | int:
    """1 for each Gram matrix that pairs a class with itself, which is where a penalty adds to it."""
    return np.eye(n_outputs)[np.tril_indices(n_outputs)] if order == kernels.FULL_HESSIAN else 1


def _by_class(grams: Array, ridge: Array, fit_intercept: bool) -> Curvature:
    """Each class's own Hessian, or one for all of them, with the coupling between classes left out."""
    factors = [factorize(gram.copy(), ridge, not fit_intercept) for gram in np.moveaxis(grams, 2, 0)]

    def solve(gradient: Array) -> Array:
        parts = gradient.reshape(len(ridge), len(factors), -1)
        step = np.hstack([factor.solve(parts[:, k]) for k, factor in enumerate(factors)])
        return (step - step.mean(axis=1, keepdims=True)).ravel()

    return Curvature(solve, True, min(factor.rank for factor in factors) < len(ridge) - 1 + fit_intercept)


def _diagonal(problem: Problem, moments: Array) -> Curvature:
    """The diagonal of the Hessian, once the columns are centred on their curvature-weighted means."""
    (means, inverse), ridge, n_rows = moments, problem.quadratic.diagonal, problem.rows.n_rows
    level = _shared_level(inverse[1:].mean(axis=1), n_rows) if len(ridge) > 2 * n_rows else 0.0
    lacks_rank = _has_underflowed(problem, inverse)
    kernels.invert_diagonal(means, inverse, ridge, problem.fit_intercept, ALIASED)
    if level > LEVEL_OVER_RIDGE * ridge[1:].max(initial=0) > 0:
        np.minimum(inverse[1:], 1 / level, out=inverse[1:])

    def solve(gradient: Array) -> Array:
        kernels.solve_diagonal(means, inverse, step := gradient.copy())
        return step

    return Curvature(solve, True, lacks_rank)


def _shared_level(squares: Array, n_rows: int) -> float:
    """The typical eigenvalue of the Hessian within the span of the rows, leaving out the heaviest columns.

    With far more columns than rows, most directions have the ridge's curvature alone. Steps keep out of
    them as long as the columns share one curvature, and that matters more than each column's own.
    """
    level = squares.sum() / n_rows
    for _ in range(3):
        level = np.minimum(squares, level).sum() / n_rows
    return float(level)


def by_qr(problem: Problem, point: Point, order: int) -> Curvature:
    """The Hessian as R'R. For softmax, as the sums of that `order` on columns that R has made orthogonal."""
    root, n_outputs = weighted_factor(problem, point.theta).inverse_root(), problem.n_outputs
    inner = Curvature(np.copy, False)
    if n_outputs > 1 and root.size:
        sums = whitened_sums(problem, point.theta, root, order)
        sums += (root.T @ problem.quadratic.times(root))[:, :, None] * _own_class(n_outputs, order)
        inner = _factored(sums, np.zeros(len(sums)), n_outputs, True, order)
        pull = inner.solve(slopes := (root.T @ point.gradient.reshape(-1, n_outputs)).ravel())
        if inner.lacks_rank or inner.is_lost_along(pull, kernels.inner(pull, slopes)):
            # A far-out row that two classes share hides their joint curvature on any columns. A shift keeps
            # that direction in the factor, so that conjugate gradients can find it.
            np.einsum("jjk->jk", sums)[:] *= 1 + SHIFT * _own_class(n_outputs, order)
            inner = Curvature(_factored(sums, np.zeros(len(sums)), n_outputs, True, order).solve, True, True)

    def step(gradient: Array) -> Array:
        whitened = inner.solve((root.T @ gradient.reshape(-1, n_outputs)).ravel())
        return (root @ whitened.reshape(-1, n_outputs)).ravel()

    lacks_rank = root.shape[1] < problem.n_groups - 1 + problem.fit_intercept
    return Curvature(step, inner.rough, lacks_rank or inner.lacks_rank)
