"""Weighted means over the rows: each column's, with its standard deviation, and y's as a predictor."""

from typing import Any

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import LossSpec, Observations, Rows
from fastglm.families import Loss
from fastglm.families.links import LINKS

ROUNDING = 1e-13  # of a sum of squares: a variance this small beside it is that of a constant
LEAST_CHANCE = 1e-9  # that a start gives either outcome
LEAST_SHARE = 1e-12  # that a start gives a class with no rows
LARGEST_EXPONENT = 600


def _unit_problem(block: Observations) -> Observations:
    return Observations(block.design.without_duplicates(), np.zeros(block.n_rows), block.weights)


def moments(rows: Rows, centre: Array) -> tuple[Array, Array]:
    """The weighted means of the columns less their `centre`, and of the squares of those."""
    size = 1 + rows.n_columns
    sums = rows.map(_unit_problem).evaluator(LossSpec(Loss.named("gaussian"), centre, 1))
    # After the loss and its gradient come the weighted sums of [1 X], and those of its squares.
    totals, squares = sums(np.zeros(size), kernels.DIAGONAL)[1 + size :].reshape(2, size)
    return totals[1:] / totals[0], squares[1:] / totals[0]


def standard_deviations(rows: Rows) -> Array:
    """Over the total weight. A constant column gets 1, as does one that is not finite, which fits refuse."""
    means, squares = moments(rows, rows.centre())
    with np.errstate(over="ignore", invalid="ignore"):
        variances = squares - means**2
        return np.sqrt(np.where(variances > ROUNDING * squares, variances, 1.0))


def null_predictor(rows: Rows, loss: Loss) -> Array | float:
    """About the best intercepts for a model with no columns, and inside the domain for every row."""
    if loss.n_outputs > 1:
        counts = rows.fold(lambda block: np.bincount(block.y.astype(np.intp), block.weights, loss.n_outputs))
        logs = np.log(np.maximum(counts, LEAST_SHARE * counts.sum()))
        return logs - logs.mean()
    link, is_log, has_domain = LINKS[loss.link], loss.is_multiplicative, loss.has_domain

    def sums(block: Observations) -> tuple[Any, ...]:
        """Of the weights, of y, and of the offset, which under a log link acts through its exp."""
        offset = block.offset
        if offset is not None and is_log:
            offset = np.exp(offset.clip(max=LARGEST_EXPONENT))
        shift = 0.0 if offset is None else block.weighted_sum(offset)
        return block.total_weight(), block.weighted_sum(block.y), shift

    weight, y, shift = rows.fold(sums, lambda a, b: tuple(map(np.add, a, b)))
    mean = y / weight
    if 1 in (loss.family.bounds[1], link.bounds[1]):
        mean = min(max(mean, LEAST_CHANCE), 1 - LEAST_CHANCE)
    elif is_log or (has_domain and not mean):
        mean = abs(mean) or 1.0
    if has_domain:
        sign = -1 if is_log else 1
        shift = sign * rows.fold(lambda b: 0.0 if b.offset is None else (sign * b.offset).min(), min)
    else:
        shift = np.log(shift / weight) if is_log and shift else shift / weight
    return link.predictor(mean) - shift
