"""What differs between pandas, polars and Arrow frames, above the level of their columns."""

from collections import Counter
from collections.abc import Callable
from typing import Any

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

from fastglm._typing import Array
from fastglm.design.arrays import FLOATS, readable

Frame = nw.DataFrame[Any]

SMALL_BLOCK = 2**16  # numbers, whose copy costs less than reading them column by column


def _as_table(X: Any) -> Any:
    pyarrow = get_pyarrow()
    return pyarrow.Table.from_batches([X]) if pyarrow and isinstance(X, pyarrow.RecordBatch) else X


def as_frame(X: Any) -> Frame | None:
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
    if not is_pandas_dataframe(native) or not all(map(_is_float, native.dtypes.tolist())):
        return None
    if native.size >= SMALL_BLOCK:
        first_row, first_column = native.iloc[:1].to_numpy(), native.iloc[:, 0].to_numpy()
        if not np.may_share_memory(first_row, first_column):
            return None
    return readable(native.to_numpy())


def _is_float(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in FLOATS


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
