"""Preconditioned conjugate gradients (Hestenes and Stiefel 1952), for several right sides at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.solvers.linalg.cholesky import ALIASED

Operator = Callable[[Array], Array]  # on a matrix with a column for each right side; returns a new one


class Iterate(NamedTuple):
    solution: Array
    residual: Array
    converged: bool


def column_dots(a: Array, b: Array) -> Array:
    return np.einsum("ik,ik->k", a, b)


def conjugate_gradients(
    times: Operator, precondition: Operator, right: Array, tol: float, max_iter: int, floor: Array | float = 0
) -> Iterate:
    """Solve H x = right for a positive semi-definite H, until the residual has fallen by the factor `tol`.

    Residuals r are measured as r' precondition(r), and one below `floor` is rounding.
    """
    solution, residual = np.zeros_like(right), right.copy()
    direction = precondition(residual)
    size = direction_size = column_dots(residual, direction)
    goal = np.maximum(tol**2 * size, floor)
    for _ in range(max_iter):
        if not (is_open := size > goal).any():
            break
        checkpoint()
        product = times(direction)
        curvature = column_dots(direction, product)
        is_open &= curvature > ALIASED * direction_size  # else only rounding is left, along a flat direction
        length = np.divide(size, curvature, np.zeros_like(size), where=is_open)
        solution += length * direction
        residual -= length * product
        scaled = precondition(residual)
        previous, size = size, column_dots(residual, scaled) * is_open
        direction *= (ratio := np.divide(size, previous, np.zeros_like(size), where=is_open))
        direction_size = size + ratio**2 * direction_size
        direction += scaled
    # A size below 0 shows a preconditioner that rounding has made indefinite.
    return Iterate(solution, residual, bool((abs(size) <= goal).all()))
