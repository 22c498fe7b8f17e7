"""Inverse Hessians, exact or rough, from the second-order sums of a pass.

Coefficients are a flat array, with a group of `n_outputs` for the intercept and then one for each column.
"""

from functools import lru_cache

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers.quasi_newton import Curvature

ALIASED = 1e-13  # a pivot this small beside its diagonal is rounding: other columns explain this one


def factorize(gram: Array, ridge: Array, n_fixed: int) -> "kernels.Cholesky":
    """The factor of `gram + diag(ridge)`, in which the first `n_fixed` coefficients do not move."""
    if n_fixed:
        gram[:n_fixed] = gram[:, :n_fixed] = 0
    return kernels.Cholesky(gram, ridge, ALIASED)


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
    """Each class's own Hessian, with the coupling between classes left out."""
    n_classes = grams.shape[2]
    factors = [factorize(grams[:, :, k].copy(), ridge, not fit_intercept) for k in range(n_classes)]

    def solve(gradient: Array) -> Array:
        columns = gradient.reshape(-1, n_classes).T
        step = np.column_stack([factor.solve(g) for factor, g in zip(factors, columns, strict=True)])
        return (step - step.mean(axis=1, keepdims=True)).ravel()

    return Curvature(solve, rough=True)


def diagonal(moments: Array, ridge: Array, fit_intercept: bool) -> Curvature:
    """The diagonal of the Hessian, once the columns are centred on their curvature-weighted means.

    `moments` has the shape (2, size, n_outputs), and is overwritten.
    """
    means, inverse = moments
    kernels.invert_diagonal(means, inverse, ridge, fit_intercept, ALIASED)

    def solve(gradient: Array) -> Array:
        kernels.solve_diagonal(means, inverse, step := gradient.copy())
        return step

    return Curvature(solve, rough=True)
