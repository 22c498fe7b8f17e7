"""The weighted mean and standard deviation of each column, from one pass."""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows, Summand
from fastglm.families import Loss

ROUNDING = 1e-13  # of a sum of squares: a variance this small beside it is that of a constant


def _unit_problem(block: Observations) -> Observations:
    return Observations(block.design.without_duplicates(), np.zeros(block.n_rows), block.weights)


def moments(rows: Rows, centre: Array) -> tuple[Array, Array]:
    """The weighted means of the columns less their `centre`, and of the squares of those."""
    size, sums = (
        1 + rows.n_columns,
        rows.map(_unit_problem).summer(Summand(Loss.named("gaussian"), centre, 1)),
    )
    first, second = sums(np.zeros(size), kernels.DIAGONAL)[1 + size :].reshape(2, size)
    return first[1:] / first[0], second[1:] / first[0]


def standard_deviations(rows: Rows) -> Array:
    """Over the total weight. A constant column gets 1, as does one that is not finite, which fits refuse."""
    means, squares = moments(rows, rows.centre())
    with np.errstate(over="ignore", invalid="ignore"):
        variances = squares - means**2
        return np.sqrt(np.where(variances > ROUNDING * squares, variances, 1.0))
