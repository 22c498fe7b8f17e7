"""Cholesky factors of Gram matrices and Hessians, and how far they can be trusted."""

from functools import lru_cache
from typing import Any

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array

ALIASED = 1e-13  # a pivot this small beside its diagonal is rounding: other columns explain this one

# Condition numbers of the Gram matrix, once its diagonal is scaled to one.
EXACT_AT_ONCE = 1e5  # the normal equations alone give eleven digits
WELL_CONDITIONED = 1e7  # and here nine
REFINABLE = 1e11  # each refinement gains four digits or more


def factorize(gram: Array, ridge: Array, n_fixed: int, aliased: float = ALIASED) -> "kernels.Cholesky":
    """The factor of `gram + diag(ridge)`, in which the first `n_fixed` coefficients do not move."""
    if n_fixed:
        gram[:n_fixed] = gram[:, :n_fixed] = 0
    return kernels.Cholesky(gram, ridge, aliased, for_rows)


def upper_factor(gram: Array) -> Array:
    """R, for which R'R is `gram`, which it overwrites. An aliased column has a row of zeros."""
    factorize(gram, np.zeros(len(gram)), 0).write_upper(upper := np.zeros_like(gram))
    return upper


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


def class_blocks(hessian: Array, n_classes: int) -> Array:
    """A view of each column's own block of the square Hessian."""
    return np.einsum("jkjc->jkc", hessian.reshape(len(hessian) // n_classes, n_classes, -1, n_classes))


def factorize_softmax(pairs: Array, ridge: Array, n_classes: int, fit_intercept: bool) -> "kernels.Cholesky":
    """Adding a number to a column's weight in every class changes no probability, so the Hessian is singular.

    Gradients have no part in those directions, so any curvature may be put there: steps then sum to zero.
    """
    hessian = softmax_hessian(pairs, n_classes)
    blocks = class_blocks(hessian, n_classes)
    blocks += np.einsum("jkk->jk", blocks).min(axis=1)[:, None, None] / n_classes
    return factorize(hessian, np.repeat(ridge, n_classes), 0 if fit_intercept else n_classes)


def if_well_conditioned(gram: Array, ridge: float) -> "kernels.Cholesky | None":
    """The factor of `gram + ridge I`, if it keeps every column and nine digits."""
    factor, sizes = kernels.Cholesky(gram, np.full(len(gram), ridge), 0), np.sqrt(gram.diagonal() + ridge)
    return (
        factor if factor.rank == len(gram) and estimate_condition(factor, sizes) < WELL_CONDITIONED else None
    )


def estimate_condition(cholesky: Any, sizes: Array) -> float:
    """An estimate by inverse iteration, for the matrix whose columns are divided by their `sizes`.

    `cholesky` is its factor, or anything else that can `solve`.
    """
    probe, growth = np.sin(np.arange(1.0, len(sizes) + 1) ** 2), 1.0
    for _ in range(3):
        probe = sizes * cholesky.solve(sizes * probe / growth)
        growth = kernels.inner(probe, probe) ** 0.5 or 1.0
    return growth * len(sizes) ** 0.5
