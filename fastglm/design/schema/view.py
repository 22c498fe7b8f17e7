"""A table with labelled columns, as terms read it: numbers or level codes, column by column."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import chain
from typing import Any, Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.schema import frames
from fastglm.design.schema.columns import Column, read_column, read_objects

Key = str | int  # a column's name, or its position if the table has no names

ROWS_A_SCAN = 2**15  # most levels show early, so the search for them goes in steps


class FrameView:
    """A frame whose columns are each read at most once. Its labels are names if all are strings."""

    fills = False  # whether a blank number counts as 0
    block: Array | None = None  # all the columns as one array, if they lie so

    def __init__(self, frame: Any) -> None:
        labels, self._series = frames.columns_of(frame)
        self.frame, self.block = frame, frames.as_block(frame)
        self._label(labels, len(frame))

    def _label(self, labels: list[Any], n_rows: int) -> None:
        self.labels, self.n_rows = labels, n_rows
        self.names = labels if all(issubclass(kind, str) for kind in set(map(type, labels))) else None
        self._labels = dict(zip(self.keys, labels, strict=True))
        self._columns: dict[Any, Column] = {}
        self.found: dict[Any, Any] = {}  # what terms have looked up

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameView, (self.frame,)

    def __copy__(self) -> Self:
        view = object.__new__(type(self))
        view.__dict__.update(self.__dict__)
        return view

    def take(self, rows: Array | slice) -> "FrameView":
        return FrameView(frames.take(self.frame, rows))

    def _read(self, label: Any) -> Column:
        return read_column(label, self._series(label))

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

    def filled(self, fills: bool) -> Self:
        """The same columns, in which a blank number is 0 or else NaN."""
        if fills == self.fills:
            return self
        view = copy(self)
        view.fills = fills
        return view

    def has(self, key: Key) -> bool:
        return key in self._labels

    def label(self, key: Key) -> Any:
        """What the user calls a column."""
        return self._labels[key]

    def column(self, key: Key) -> Column:
        if (column := self._columns.get(label := self._labels[key])) is None:
            column = self._columns[label] = self._read(label)
        return column

    def values(self, key: Key) -> Any:
        """The column as it came, to serve as y."""
        return self._series(self._labels[key])

    def holds_numbers(self, key: Key) -> bool:
        return self.block is not None or self.column(key).holds_numbers()

    def numbers(self, key: Key) -> Array:
        return self.column(key).numbers(self.fills)

    def factorized(self, key: Key) -> tuple[list[Any], Array]:
        """The levels, with `None` last so that the code -1 finds it, and the codes."""
        return self.column(key).factorized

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


class RowsView(FrameView):
    """A list of dicts. A key that only some of them have is a blank in the others."""

    def __init__(self, rows: Sequence[Mapping[Any, Any]], labels: list[Any] | None = None) -> None:
        self.rows = rows
        self._label(labels or list(dict.fromkeys(chain.from_iterable(rows))), len(rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return RowsView, (self.rows, self.labels)

    def take(self, rows: Array | slice) -> "RowsView":
        return RowsView([dict(self.rows[i]) for i in np.arange(self.n_rows)[rows].tolist()], self.labels)

    def _read(self, label: Any) -> Column:
        return read_objects(label, [row.get(label) for row in self.rows])

    def values(self, key: Key) -> Any:
        return [row.get(self._labels[key]) for row in self.rows]
