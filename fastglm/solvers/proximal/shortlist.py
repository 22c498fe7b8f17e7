"""The columns that are large enough to enter a path at all.

A column's slope is x's, for the slopes s of the rows, and |x's| <= sum(|x|) max(|s|). In a wide sparse
matrix, most columns are so rare that this stays below the last threshold, and no check needs to read them.
"""

from collections.abc import Sequence
from math import inf

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import absolute_sums
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.kkt import Columnwise, SparseFit

HEADROOM = 1.5  # over the steepest slope of a row so far


class Shortlist:
    """The `columns` that can enter at any of the `alphas`, and the loss on those `listed`.

    It holds for rows whose slopes are `covered`, and grows when they get steeper.
    """

    def __init__(self, whole: Columnwise, alphas: Sequence[float], start: SparseFit) -> None:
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

    def entry_levels(self, fits: list[SparseFit], selected: Rows) -> Array:
        """By listed column and fit. `selected` has the fits' columns."""
        levels = self.listed.entry_levels(fits, selected)
        if self.listed.steepest > self.covered:
            self._cover(self.listed.steepest)
            return self.listed.entry_levels(fits, selected)
        return levels
