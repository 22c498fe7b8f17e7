"""Sums over the rows for many targets at once, each in one pass over y and with no copy of it."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows, sum_rows
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers import costs
from fastglm.solvers.problem import NotFiniteError, Problem

SHIFT_ROWS = 9  # whose median is near enough to a target's centre to keep its sums accurate


class TargetSums(NamedTuple):
    """With A = [1, X - centre], W the weights, and r = y - shift."""

    gram: Array  # A'WA
    shift: Array
    products: Array  # A'Wr
    squares: Array  # r'Wr


def sum_targets(problem: Problem) -> TargetSums:
    """The first row of `products` is 0 if there is no intercept."""
    rows, centre, width, size = problem.rows, problem.spec.centre, problem.n_outputs, problem.n_groups
    n_blocks = -(-width // kernels.TARGET_BLOCK)
    some = rows.sample(SHIFT_ROWS).y_less_offset()
    shift = np.sort(some, axis=0)[len(some) // 2] * problem.fit_intercept

    def of_block(block: Observations) -> Array:
        design = block.design.with_sparse_centred(centre)
        parts = design.matrix, centre, block.y_less_offset(), shift, block.weights
        count, row_cost = n_blocks * (1 + size) * kernels.TARGET_BLOCK, design.row_cost(width)
        return sum_rows(partial(kernels.add_target_products, *parts), count, block.n_rows, row_cost, n_blocks)

    sums = rows.fold(of_block).reshape(n_blocks, 1 + size, -1).transpose(1, 0, 2).reshape(1 + size, -1)
    sums[1] *= problem.fit_intercept
    alone = rows.map(lambda block: block.with_targets(np.zeros(block.n_rows), None))
    second = alone.evaluator(replace(problem.spec, n_outputs=1))(np.zeros(size), kernels.GRAM)[1 + size :]
    if not (kernels.all_finite(sums.ravel()) and kernels.all_finite(second)):
        raise NotFiniteError
    return TargetSums(
        second.reshape(size, size), shift, np.ascontiguousarray(sums[1:, :width]), sums[0, :width]
    )


def squared_residuals(U: Array, weights: Array, y: Array, shift: Array, gains: Array, C: Array) -> Array:
    """`weights[:, a] @ (y - shift - U @ diag(gains[:, a]) @ C) ** 2`, by target and then by a."""
    out = np.zeros((gains.shape[1], y.shape[1]))
    U, weights, y, shift, gains, C = map(np.ascontiguousarray, (U, weights, y, shift, gains, C))
    kernel = partial(kernels.add_squared_residuals, U, weights, y, shift, gains, C, out)
    cost = costs.TILED_PRODUCT * kernels.TARGET_BLOCK * len(U) * gains.size
    for_rows(kernel, -(-y.shape[1] // kernels.TARGET_BLOCK), cost)
    return out.T
