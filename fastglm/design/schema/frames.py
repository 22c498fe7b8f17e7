"""What differs between pandas, polars and Arrow frames, above the level of their columns."""

from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_polars, get_pyarrow, is_into_dataframe, is_polars_lazyframe

from fastglm._typing import Array
from fastglm.design.arrays import FLOATS, readable

Frame = nw.DataFrame[Any]

SMALL_BLOCK = 2**16  # numbers, whose copy costs less than reading them column by column


def as_frame(X: Any) -> Frame | None:
    """X as a narwhals frame, or `None` if it is no frame."""
    if (pyarrow := get_pyarrow()) and isinstance(X, pyarrow.RecordBatch):
        X = pyarrow.Table.from_batches([X])
    if is_polars_lazyframe(X):
        raise ValueError("X is a lazy frame. Call its collect() first.")
    return nw.from_native(X, eager_only=True) if is_into_dataframe(X) else None


def take(frame: Frame, rows: Array | slice) -> Frame:
    """Some rows. Arrow cannot pick them from string views, so those are converted."""
    if frame.implementation.is_pyarrow():
        table, pyarrow = frame.to_native(), get_pyarrow()

        def plain(kind: Any) -> Any:
            if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
                return pyarrow.large_list(plain(kind.value_type))
            return pyarrow.large_string() if kind == pyarrow.string_view() else kind

        if "string_view" in str(table.schema.types):
            frame = nw.from_native(
                table.cast(pyarrow.schema([f.with_type(plain(f.type)) for f in table.schema]))
            )
    return frame[rows]


def as_block(frame: Frame) -> Array | None:
    """A pandas frame of plain floats as one array, where that is a view or a trifling copy."""
    native = frame.to_native()
    if not frame.implementation.is_pandas() or not all(_is_float(dtype) for dtype in native.dtypes):
        return None
    if native.size < SMALL_BLOCK or np.may_share_memory(
        native.iloc[:1].to_numpy(), native.iloc[:, 0].to_numpy()
    ):
        return readable(native.to_numpy())
    return None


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
    if (polars := get_polars()) and isinstance(X, polars.DataFrame):
        event = X.row(0, named=True)
    elif (pyarrow := get_pyarrow()) and isinstance(X, pyarrow.Table | pyarrow.RecordBatch):
        event = X.to_pylist()[0]
    elif (pandas := get_pandas()) and isinstance(X, pandas.DataFrame):
        values = [None if value is pandas.NA else value for value in X.iloc[0].tolist()]
        event = dict(zip(X.columns.tolist(), values, strict=True))
    else:
        return None
    return event if len(event) == X.shape[1] else None
