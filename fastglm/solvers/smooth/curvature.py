"""Inverse Hessians, exact or rough, from the second-order sums of a pass.

Coefficients are a flat array, with a group of `n_outputs` for the intercept and then one for each column.
"""

from functools import lru_cache

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.solvers.smooth.lbfgs import Curvature

ALIASED = 1e-13  # a pivot this small beside its diagonal is rounding: other columns explain this one


def gram_order(n_outputs: int) -> int:
    """The order of the sums that make the whole Hessian."""
    return kernels.SHARED if n_outputs == 1 else kernels.COUPLED


def factorize(gram: Array, ridge: Array, n_fixed: int, aliased: float = ALIASED) -> "kernels.Cholesky":
    """The factor of `gram + diag(ridge)`, in which the first `n_fixed` coefficients do not move."""
    if n_fixed:
        gram[:n_fixed] = gram[:, :n_fixed] = 0
    return kernels.Cholesky(gram, ridge, aliased, for_rows)


@lru_cache(4)
def _pair_positions(n_outputs: int) -> Array:
    """Where the pair (k, c) lies in a packed lower triangle."""
    outputs = np.arange(n_outputs)
    high, low = np.maximum.outer(outputs, outputs), np.minimum.outer(outputs, outputs)
    return high * (high + 1) // 2 + low


def softmax_hessian(pairs: Array, n_classes: int) -> Array:
    """The square Hessian, from the (size, size, pairs of classes) sums of a coupled pass."""
    size = len(pairs)
    hessian = np.empty((size, n_classes, size, n_classes))
    for k, positions in enumerate(_pair_positions(n_classes)):
        hessian[:, k] = pairs.take(positions, axis=2)
    return hessian.reshape(size * n_classes, -1)


def factorize_softmax(pairs: Array, ridge: Array, n_classes: int, fit_intercept: bool) -> "kernels.Cholesky":
    """Adding a number to a column's weight in every class changes no probability, so the Hessian is singular.

    Gradients have no part in those directions, so any curvature may be put there: steps then sum to zero.
    """
    hessian = softmax_hessian(pairs, n_classes)
    blocks = np.einsum("jkjc->jkc", hessian.reshape(len(pairs), n_classes, -1, n_classes))
    blocks += np.einsum("jkk->jk", blocks).min(axis=1)[:, None, None] / n_classes
    return factorize(hessian, np.repeat(ridge, n_classes), 0 if fit_intercept else n_classes)


def by_class(grams: Array, ridge: Array, fit_intercept: bool) -> Curvature:
    """Each class's own Hessian, or one for all of them, with the coupling between classes left out."""
    factors = [factorize(gram.copy(), ridge, not fit_intercept) for gram in np.moveaxis(grams, 2, 0)]

    def solve(gradient: Array) -> Array:
        parts = gradient.reshape(len(ridge), len(factors), -1)
        step = np.hstack([factor.solve(parts[:, k]) for k, factor in enumerate(factors)])
        return (step - step.mean(axis=1, keepdims=True)).ravel()

    return Curvature(solve, True, min(factor.rank for factor in factors) < len(ridge) - 1 + fit_intercept)


def diagonal(moments: Array, ridge: Array, fit_intercept: bool, n_rows: int) -> Curvature:
    """The diagonal of the Hessian, once the columns are centred on their curvature-weighted means.

    `moments` has the shape (2, size, n_outputs), and is overwritten.
    """
    means, inverse = moments
    level = _shared_level(inverse[1:].mean(axis=1), n_rows) if len(ridge) > 2 * n_rows else 0.0
    kernels.invert_diagonal(means, inverse, ridge, fit_intercept, ALIASED)
    if level > 4 * ridge[1:].max(initial=0) > 0:
        np.minimum(inverse[1:], 1 / level, out=inverse[1:])

    def solve(gradient: Array) -> Array:
        kernels.solve_diagonal(means, inverse, step := gradient.copy())
        return step

    return Curvature(solve, rough=True)


def _shared_level(squares: Array, n_rows: int) -> float:
    """The typical eigenvalue of the Hessian within the span of the rows, leaving out the heaviest columns.

    With far more columns than rows, most directions have the ridge's curvature alone. Steps keep out of
    them as long as the columns share one curvature, and that matters more than each column's own.
    """
    level = squares.sum() / n_rows
    for _ in range(3):
        level = np.minimum(squares, level).sum() / n_rows
    return float(level)
