"""Newton's method with step halving on each of many small groups of rows, in the kernels and across threads.

A group passes by the rule of `check.py`, on a Hessian of all its rows. It is separated if a step proves that
(Albert and Anderson 1984). Any other is left unsettled, as is one too large for the kernel's room.
"""

from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.grouping import Grouping
from fastglm.design.observations import Observations
from fastglm.families import LINKS, Loss
from fastglm.solvers import check, costs
from fastglm.solvers.dispatch import Task, one_target
from fastglm.solvers.linalg.cholesky import ALIASED
from fastglm.solvers.result import Settings

MOST_STEPS = 50  # separation takes about 25


class GroupFits(NamedTuple):
    """By group and output."""

    coef: Array  # and then by design column
    intercept: Array
    n_iter: Array
    outcomes: Array  # `kernels.UNSETTLED`, `CONVERGED` or `SEPARATED`

    @classmethod
    def unsettled(cls, n_groups: int, n_outputs: int, n_columns: int) -> "GroupFits":
        shape = n_groups, n_outputs
        outcomes = np.full(shape, kernels.UNSETTLED, np.int8)
        return cls(np.zeros((*shape, n_columns)), np.zeros(shape), np.zeros(shape, np.int32), outcomes)


def fit_small_groups(
    rows: Observations, grouping: Grouping, task: Task, settings: Settings, is_mean: bool, fits: GroupFits
) -> None:
    """Fill in the fits that the kernel can settle. With `is_mean`, a group's weight multiplies its ridge."""
    loss = task.loss
    if not loss.is_fused or loss.estimates_shape or loss.n_outputs > 1:
        return
    if not task.penalty.is_quadratic or task.by_descent:
        return
    ridge, rule = np.zeros(rows.n_columns) + task.penalty.ridge, _rule(loss, settings, is_mean)
    for k in range(task.n_targets):
        target = rows if task.n_targets == 1 else one_target(rows, task, k)[0]
        assert isinstance(target, Observations)
        _fit_target(target, grouping, task, ridge, rule, GroupFits(*(part[:, k] for part in fits)))


def _rule(loss: Loss, settings: Settings, is_mean: bool) -> dict[str, float]:
    return {
        "tol": settings.tol,
        "max_iter": min(settings.max_iter, MOST_STEPS),
        "last_step": check.last_step(loss),
        "many_rows": check.MANY_ROWS,
        "kept_curvature": check.KEPT_CURVATURE,
        "safe_move": check.safe_move(loss),
        "rounding": check.ROUNDING,
        "aliased": ALIASED,
        "lowest_mean": LINKS[loss.link].bounds[0],
        "highest_mean": LINKS[loss.link].bounds[1],
        "is_least_squares": loss.is_least_squares,
        "is_mean": is_mean,
    }


def _fit_target(
    rows: Observations, grouping: Grouping, task: Task, ridge: Array, rule: dict[str, float], fits: GroupFits
) -> None:
    design, starts = rows.design, grouping.starts
    batch = kernels.Batch(design.matrix, rows.y, rows.weights, rows.offset, None, task.loss.code, 1)
    size, most_rows = min(1 + design.n_columns, kernels.MOST_GROUP_COLUMNS), grouping.sizes.max()

    def fit_those_that_start_within(start: int, stop: int) -> None:
        first, last = np.searchsorted(starts, [start, stop])
        copies = kernels.GroupRows(batch, grouping.order, most_rows, task.fit_intercept)
        newton = kernels.GroupNewton(
            copies, kernels.Cholesky(np.zeros((size, size)), np.zeros(size), 0), rule
        )
        newton.fit(ridge, starts[first : last + 1], *(part[first:last] for part in fits))

    n_rows = int(starts[-1])
    for_rows(fit_those_that_start_within, n_rows, costs.row_of_a_group(size))
