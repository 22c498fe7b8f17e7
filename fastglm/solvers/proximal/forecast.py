"""Which columns will enter a fit as its penalty falls.

A column at zero enters once the penalty's threshold falls below the column's level: for the lasso, the size
of its slope.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fastglm._typing import Array

NEAR = 0.8  # of the threshold: where no trend is known, the level of a column that may yet enter


@dataclass
class Forecast:
    columns: Array
    levels: Array
    threshold: float  # of the fit that has these levels
    trend: Array | None = None  # of the levels, as the threshold falls by 1
    overdue: Array = field(default_factory=lambda: np.arange(0))  # places of columns that a fit lacked

    @classmethod
    def after(cls, columns: Array, levels: Array, thresholds: Array, overdue: Array) -> Self:
        """From the levels by column and fit, at falling thresholds."""
        earlier = max(len(thresholds) - 4, 0)
        fall, last = thresholds[earlier] - thresholds[-1], levels[:, -1].copy()
        trend = (last - levels[:, earlier]) / fall if fall > 0 else None
        return cls(columns, last, thresholds[-1], trend, overdue)

    def candidates(self, threshold: float, taken: Array, most: int) -> Array:
        """At most `most` columns besides those `taken`: the nearest to entering at `threshold`."""
        fall = max(self.threshold - threshold, 0.0)
        if self.trend is None:
            levels, cutoff = self.levels.copy(), min(threshold - fall, NEAR * threshold)
        else:
            levels = np.maximum(self.levels + fall * self.trend, self.levels - fall)
            cutoff = threshold - max(fall, 0.05 * threshold)  # the trend may be wrong by as much
        # The overdue columns go ahead of all the others.
        levels[self.overdue] = np.maximum(self.levels[self.overdue], self.threshold) + 2 * fall + 1e-300
        levels[np.searchsorted(self.columns, taken)] = 0
        near = np.flatnonzero(levels > max(cutoff, 0))
        return self.columns[near if len(near) <= most else near[np.argpartition(levels[near], -most)[-most:]]]
