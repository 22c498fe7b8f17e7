"""A frame as terms read it: numbers or level codes, column by column."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.schema import frames

Key = str | int  # a column's name, or its position if the table has no names

ROWS_A_SCAN = 2**15  # most levels show early, so the search for them goes in steps


class FrameView:
    """A frame whose columns are each factorized at most once. Its labels are names if all are strings."""

    def __init__(self, frame: frames.Frame) -> None:
        self.frame, self.labels, self.n_rows = frame, frame.columns, len(frame)
        self.names = self.labels if all(isinstance(label, str) for label in self.labels) else None
        self.block = frames.as_block(frame)
        self._labels = dict(zip(self.keys, self.labels, strict=True))
        self._factorized: dict[Any, tuple[list[Any], Array]] = {}

    @property
    def keys(self) -> Sequence[Key]:
        return self.names or range(len(self.labels))

    @property
    def spelled_labels(self) -> list[str] | None:
        """The labels as text, where they are not names: numbers, tuples or a mixture."""
        return None if self.names else list(map(str, self.labels))

    def keyed(self, keys: Sequence[Key]) -> Self:
        """The same columns in the same order, under other keys."""
        view = copy(self)
        view._labels = dict(zip(keys, self.labels, strict=True))
        return view

    def has(self, key: Key) -> bool:
        return key in self._labels

    def label(self, key: Key) -> Any:
        """What the user calls a column."""
        return self._labels[key]

    def column(self, key: Key) -> frames.Series:
        return self.frame.get_column(self.label(key))

    def holds_numbers(self, key: Key) -> bool:
        return self.block is not None or frames.holds_numbers(self.column(key))

    def numbers(self, key: Key) -> Array:
        return frames.numbers(self.column(key))

    def factorized(self, key: Key) -> tuple[list[Any], Array]:
        """The levels, with `None` last so that the code -1 finds it, and the codes."""
        if (label := self.label(key)) not in self._factorized:
            levels, codes = frames.factorize(self.column(key))
            self._factorized[label] = [*levels, None], np.ascontiguousarray(codes)
        return self._factorized[label]

    def used(self, key: Key, rows: Array | None) -> Array:
        """Which of a column's levels occur in `rows`."""
        levels, codes = self.factorized(key)
        codes, used = codes if rows is None else codes[rows], np.zeros(len(levels), np.uint8)
        used[-1] = codes.min(initial=0) < 0
        for first in range(0, len(codes), ROWS_A_SCAN):
            kernels.mark_levels(codes[first : first + ROWS_A_SCAN], used)
            if used[:-1].all():
                break
        return used.view(bool)
