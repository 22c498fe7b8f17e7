"""A fit for each of many small groups of rows, by the kernel of `smooth/small.py`, across threads."""

from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.grouping import Grouping
from fastglm.design.observations import Observations
from fastglm.solvers import costs
from fastglm.solvers.dispatch import Task, one_target
from fastglm.solvers.result import Settings
from fastglm.solvers.smooth.small import is_in_kernel, newton_kernel, newton_rule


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
    if task.by_descent or not is_in_kernel(loss, task.penalty, rows.n_columns):
        return
    ridge, rule = np.zeros(rows.n_columns) + task.penalty.ridge, newton_rule(loss, settings, is_mean)
    for k in range(task.n_targets):
        target = rows if task.n_targets == 1 else one_target(rows, task, k)[0]
        assert isinstance(target, Observations)
        outputs = slice(k * loss.n_outputs, (k + 1) * loss.n_outputs)
        _fit_target(target, grouping, task, ridge, rule, GroupFits(*(part[:, outputs] for part in fits)))


def _fit_target(
    rows: Observations, grouping: Grouping, task: Task, ridge: Array, rule: dict[str, float], fits: GroupFits
) -> None:
    starts, most_rows = grouping.starts, grouping.sizes.max()

    def fit_those_that_start_within(start: int, stop: int) -> None:
        first, last = np.searchsorted(starts, [start, stop])
        newton = newton_kernel(
            rows, task.loss, task.penalty, task.fit_intercept, rule, grouping.order, most_rows
        )
        newton.fit(ridge, starts[first : last + 1], *(part[first:last] for part in fits))

    size = min((1 + rows.n_columns) * task.loss.n_outputs, kernels.MOST_GROUP_COLUMNS)
    for_rows(fit_those_that_start_within, int(starts[-1]), costs.row_of_a_group(size))
