"""Which columns will enter a fit as its penalty falls.

A column at zero enters once the penalty's threshold falls below the column's level: for the lasso, the size
of its slope.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Self

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import absolute_sums
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.kkt import Columnwise, PathPoint

NEAR = 0.8  # of the threshold: where no trend is known, the level of a column that may yet enter


@dataclass
class StrongRule:
    columns: Array
    levels: Array
    threshold: float  # of the fit that has these levels
    trend: Array | None = None  # of the levels, as the threshold falls by 1
    violators: Array = field(default_factory=lambda: np.arange(0))  # places of columns that a fit lacked

    @classmethod
    def after(cls, columns: Array, levels: Array, thresholds: Array, violators: Array) -> Self:
        """From the levels by column and fit, at falling thresholds."""
        earlier = max(len(thresholds) - 4, 0)
        fall, last = thresholds[earlier] - thresholds[-1], levels[:, -1].copy()
        trend = (last - levels[:, earlier]) / fall if fall > 0 else None
        return cls(columns, last, thresholds[-1], trend, violators)

    def candidates(self, threshold: float, taken: Array, most: int) -> Array:
        """At most `most` columns besides those `taken`: the nearest to entering at `threshold`."""
        fall = max(self.threshold - threshold, 0.0)
        if self.trend is None:
            levels, cutoff = self.levels.copy(), min(threshold - fall, NEAR * threshold)
        else:
            levels = np.maximum(self.levels + fall * self.trend, self.levels - fall)
            cutoff = threshold - max(fall, 0.05 * threshold)  # the trend may be wrong by as much
        # The violators columns go ahead of all the others.
        levels[self.violators] = np.maximum(self.levels[self.violators], self.threshold) + 2 * fall + 1e-300
        levels[np.searchsorted(self.columns, taken)] = 0
        near = np.flatnonzero(levels > max(cutoff, 0))
        return self.columns[near if len(near) <= most else near[np.argpartition(levels[near], -most)[-most:]]]


HEADROOM = 1.5  # over the steepest slope of a row so far


class SafeScreen:
    """The `columns` that can enter at any of the `alphas`, and the loss on those `listed`.

    It holds for rows whose slopes are `covered`, and grows when they get steeper.
    """

    def __init__(self, whole: Columnwise, alphas: Sequence[float], start: PathPoint) -> None:
        self.whole, rows, penalty = whole, whole.rows, whole.penalty
        self.columns, self.listed, self.covered = whole.everything, whole, inf
        repays_a_copy = len(alphas) >= 5 and penalty.power == 1 and whole.steepest > 0
        if (
            repays_a_copy
            and isinstance(rows, Observations)
            and rows.n_columns >= rows.design.n_dense + 10_000
        ):
            self.sizes = absolute_sums(rows.design)
            self.sizes[start.support] = inf
            self.thresholds = penalty.at(alphas[-1]).threshold * penalty.factor_of_each(rows.n_columns)
            self._cover(whole.steepest)

    def _cover(self, steepest: float) -> None:
        whole, covered = self.whole, HEADROOM * steepest
        columns = np.flatnonzero(self.sizes >= self.thresholds / covered)
        if not 0 < len(columns) <= len(whole.everything) / 2:
            self.columns, self.listed, self.covered = whole.everything, whole, inf
        else:
            self.columns, self.listed, self.covered = columns, whole.on(columns), covered

    def problem(self, columns: Array) -> Problem:
        """The loss on some of the listed columns."""
        places = columns if self.listed is self.whole else np.searchsorted(self.columns, columns)
        return self.listed.problem(places)

    def entry_levels(self, fits: list[PathPoint], selected: Rows) -> Array:
        """By listed column and fit. `selected` has the fits' columns."""
        levels = self.listed.entry_levels(fits, selected)
        if self.listed.steepest > self.covered:
            self._cover(self.listed.steepest)
            return self.listed.entry_levels(fits, selected)
        return levels
