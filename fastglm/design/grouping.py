"""Rows sorted into groups."""

from typing import NamedTuple

import numpy as np

from fastglm._typing import Array


class Grouping(NamedTuple):
    """Group g has the rows `order[starts[g]:starts[g + 1]]`, and none is empty."""

    starts: Array
    order: Array | None  # None if it would be all the rows in turn

    @property
    def sizes(self) -> Array:
        return np.diff(self.starts)

    def rows(self, g: int) -> Array:
        start, stop = self.starts[g : g + 2]
        return np.arange(start, stop) if self.order is None else self.order[start:stop]

    def members(self) -> tuple[Array, Array]:
        """All the rows, and the group of each."""
        rows = np.arange(self.starts[-1]) if self.order is None else self.order
        return rows, np.repeat(np.arange(len(self.starts) - 1), self.sizes)
