"""A pandas, polars or Arrow frame, or a list of dicts, as terms read it: column by column."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress
from typing import Any, Self

import narwhals as nw
import numpy as np
from narwhals.dependencies import (
    get_pandas,
    get_pyarrow,
    is_into_dataframe,
    is_pandas_dataframe,
    is_polars_dataframe,
    is_polars_lazyframe,
    is_pyarrow_table,
)

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.arrays import FLOATS, readable
from fastglm.design.schema.columns import COPY_COST, Column, read_column, read_objects

SMALL_BLOCK = 2**16  # numbers, whose copy costs less than reading them column by column
Key = str | int  # a column's name, or its position if the table has no names

ROWS_A_SCAN = 2**15  # most levels show early, so the search for them goes in steps


def _as_table(X: Any) -> Any:
    pyarrow = get_pyarrow()
    return pyarrow.Table.from_batches([X]) if pyarrow and isinstance(X, pyarrow.RecordBatch) else X


def as_frame(X: Any) -> nw.DataFrame[Any] | None:
    """X as a narwhals frame, or `None` if it is no frame."""
    if is_polars_lazyframe(X := _as_table(X)):
        raise ValueError("X is a lazy frame. Call its collect() first.")
    return nw.from_native(X, eager_only=True) if is_into_dataframe(X) else None


def is_frame(X: Any) -> bool:
    """Spares the usual frames the wrapper, which costs as much as reading ten columns."""
    return is_polars_dataframe(X) or is_pandas_dataframe(X) or is_pyarrow_table(X) or as_frame(X) is not None


def take(native: Any, rows: Array | slice) -> Any:
    """Some rows of a frame. Arrow cannot pick them from string views, so those are converted."""
    pyarrow = get_pyarrow()

    def plain(kind: Any) -> Any:
        if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
            return pyarrow.large_list(plain(kind.value_type))
        return pyarrow.large_string() if kind == pyarrow.string_view() else kind

    if is_pyarrow_table(native := _as_table(native)) and "string_view" in str(native.schema.types):
        native = native.cast(pyarrow.schema([field.with_type(plain(field.type)) for field in native.schema]))
    return nw.from_native(native, eager_only=True)[rows].to_native()


def columns_of(native: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """A frame's labels, and the function from a label to its series."""
    if is_polars_dataframe(native):
        return native.columns, native.get_column
    if is_pyarrow_table(native := _as_table(native)):
        labels, series = native.column_names, native.column
    else:
        labels, series = native.columns.tolist(), native.__getitem__
    if len(set(labels)) < len(labels):
        twice = next(label for label, count in Counter(labels).items() if count > 1)
        raise ValueError(f"Expected unique column names, but X has {twice!r} more than once.")
    return labels, series


def as_block(native: Any) -> Array | None:
    """A pandas frame of plain floats as one array, where that is a view or a trifling copy."""
    if not is_pandas_dataframe(native):
        return None
    if not all(isinstance(dtype, np.dtype) and dtype in FLOATS for dtype in native.dtypes.tolist()):
        return None
    if native.size >= SMALL_BLOCK:
        first_row, first_column = native.iloc[:1].to_numpy(), native.iloc[:, 0].to_numpy()
        if not np.may_share_memory(first_row, first_column):
            return None
    return readable(native.to_numpy())


def as_array(values: Any) -> Array:
    """`np.asarray`, which alone would give the nulls of an Arrow dictionary one of its values."""
    if getattr(getattr(values, "dtype", None), "storage", None) == "pyarrow":
        values = getattr(values, "array", values).__arrow_array__()
    if pyarrow := get_pyarrow():
        if isinstance(values, pyarrow.Table | pyarrow.RecordBatch):
            return np.column_stack(list(map(as_array, values.columns)))
        if isinstance(values, pyarrow.Array | pyarrow.ChunkedArray) and hasattr(values.type, "index_type"):
            chunks = getattr(values, "chunks", [values]) or [values.combine_chunks()]
            return np.concatenate([_decoded(chunk) for chunk in chunks])
    return np.asarray(values)


def _decoded(chunk: Any) -> Array:
    levels = np.asarray(chunk.dictionary)
    if chunk.indices.null_count:
        levels = np.append(levels.astype(object), [None])
    return levels[chunk.indices.cast("int64").fill_null(-1).to_numpy()]


def as_event(X: Any) -> dict[Any, Any] | None:
    """A table of one row as a dict, if it has names and no two are the same."""
    if type(X) is dict:
        return X
    if type(X) is list:
        return X[0] if len(X) == 1 and type(X[0]) is dict else None
    if getattr(X, "shape", (0,))[:1] != (1,):
        return None
    if is_polars_dataframe(X):
        event = X.row(0, named=True)
    elif is_pyarrow_table(X := _as_table(X)):
        event = X.to_pylist()[0]
    elif is_pandas_dataframe(X):
        blank = get_pandas().NA
        values = [None if value is blank else value for value in X.iloc[0].tolist()]
        event = dict(zip(X.columns.tolist(), values, strict=True))
    else:
        return None
    return event if len(event) == X.shape[1] else None


class FrameView:
    """A frame whose columns are each read at most once. Its labels are names if all are strings."""

    fills = False  # whether a blank number counts as 0
    block: Array | None = None  # all the columns as one array, if they lie so

    def __init__(self, frame: Any) -> None:
        labels, self._series = columns_of(frame)
        self.frame, self.block = frame, as_block(frame)
        self._label(labels, len(frame))

    def _label(self, labels: list[Any], n_rows: int) -> None:
        self.labels, self.n_rows = labels, n_rows
        self.names = labels if all(issubclass(kind, str) for kind in set(map(type, labels))) else None
        self._labels = dict(zip(self.keys, labels, strict=True))
        self._columns: dict[Any, Column] = {}
        self.found: dict[Any, Any] = {}  # what terms have looked up

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameView, (self.frame,)

    def take(self, rows: Array | slice) -> "FrameView":
        return FrameView(take(self.frame, rows))

    def _read(self, label: Any) -> Column:
        return read_column(label, self._series(label))

    @property
    def keys(self) -> Sequence[Key]:
        return self.names or range(len(self.labels))

    @property
    def spelled_labels(self) -> list[str] | None:
        """The labels as text, where they are not names: numbers, tuples or a mixture."""
        return None if self.names else list(map(str, self.labels))

    def variant(self, fills: bool, keys: Sequence[Key] | None = None) -> Self:
        """The same columns, in which a blank number is 0 or else NaN, and perhaps under other `keys`."""
        view = object.__new__(type(self))  # `copy` would follow `__reduce__`, and read the frame again
        vars(view).update(vars(self), fills=fills)
        if keys is not None:
            view._labels = dict(zip(keys, self.labels, strict=True))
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

    def all_numbers(self, keys: Sequence[Key]) -> list[Array]:
        """`numbers` of each column. Threads share long ones."""
        columns, found = list(map(self.column, keys)), dict[int, list[Array]]()

        def convert(start: int, stop: int) -> None:
            found[start] = [column.numbers(self.fills) for column in columns[start:stop]]

        for_rows(convert, len(columns), self.n_rows * COPY_COST * self.fills + 1)
        return [numbers for start in sorted(found) for numbers in found[start]]

    def factorized(self, key: Key) -> tuple[list[Any], Array]:
        """The levels, with `None` last so that the code -1 finds it, and the codes."""
        return self.column(key).factorized

    def used(self, key: Key, rows: Array | None) -> Array:
        """Which of a column's levels occur in `rows`."""
        if rows is None and (used := self.found.get(self.column(key))) is not None:
            return used
        levels, codes = self.factorized(key)
        codes, used = codes if rows is None else codes[rows], np.zeros(len(levels), np.uint8)
        used[-1] = codes.min(initial=0) < 0
        for first in range(0, len(codes), ROWS_A_SCAN):
            kernels.mark_levels(codes[first : first + ROWS_A_SCAN], used)
            if used[:-1].all():
                break
        if rows is None:
            self.found[self.column(key)] = used.view(bool)
        return used.view(bool)

    def used_levels(self, key: Key, rows: Array | None) -> list[Any]:
        """Those levels themselves, with `None` last if a value is missing."""
        levels, used = self.factorized(key)[0], self.used(key, rows)
        return levels[: np.count_nonzero(used)] if used[:-1].all() else list(compress(levels, used.tolist()))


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
