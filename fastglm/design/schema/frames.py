"""Numbers and level codes from the columns of pandas, polars and Arrow frames."""

import re
from numbers import Number
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pyarrow, is_into_dataframe, is_polars_lazyframe

from fastglm._typing import Array
from fastglm.design.arrays import FLOATS, readable
from fastglm.exceptions import warn

Frame = nw.DataFrame[Any]
Series = nw.Series[Any]

PLAIN_INTEGER = re.compile(r"-?\d+")
SPELLED_NUMBER = re.compile(r"\s*[-+(\u2212]?[$€£]?\s*\.?\d[\d.,'\s]*([eE][-+]?\d+)?\s*[%$€£)]?\s*")
SPELLED_MISSING = {"", "-", ".", "?", "#n/a", "n/a", "na", "nan", "none", "null"}


def as_frame(X: Any) -> Frame | None:
    """X as a narwhals frame, or `None` if it is no frame."""
    if (pyarrow := get_pyarrow()) and isinstance(X, pyarrow.RecordBatch):
        X = pyarrow.Table.from_batches([X])
    if is_polars_lazyframe(X):
        raise ValueError("X is a lazy frame. Call its collect() first.")
    return nw.from_native(X, eager_only=True) if is_into_dataframe(X) else None


def as_block(frame: Frame) -> Array | None:
    """A pandas frame of plain floats as one array, where that is a view or a trifling copy."""
    native = frame.to_native()
    if not frame.implementation.is_pandas() or not set(native.dtypes) <= set(FLOATS):
        return None
    if native.size < 2**16 or np.may_share_memory(native.iloc[:1].to_numpy(), native.iloc[:, 0].to_numpy()):
        return readable(native.to_numpy())
    return None


def holds_numbers(column: Series) -> bool:
    """Whether a column is numeric or boolean, rather than categorical. Any other kind is refused."""
    dtype = column.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        return True
    if dtype in (nw.Categorical, nw.Enum, nw.String):
        return False
    if dtype in (nw.Object, nw.Unknown):
        kinds = {type(value) for value in column.drop_nulls().to_list()}
        if all(issubclass(kind, Number | np.bool_) and not issubclass(kind, complex) for kind in kinds):
            return True
        if all(issubclass(kind, str) for kind in kinds):
            return False
        dtype = " and ".join(sorted(kind.__name__ for kind in kinds))  # type: ignore[assignment]
    raise ValueError(f"Column {column.name!r} holds {dtype}. Convert it to numbers, strings or categories.")


def numbers(column: Series) -> Array:
    """A numeric column, in place where it holds floats. Nulls become NaN, which a later pass refuses."""
    if not holds_numbers(column):
        raise ValueError(f"Column {column.name!r} held numbers in training, but now holds {column.dtype}.")
    if not column.dtype.is_float() and column.null_count():
        raise ValueError(
            f"Column {column.name!r} has a missing value (NaN or null). Fill it or drop the row."
        )
    return readable(column.to_numpy())


def factorize(column: Series) -> tuple[list[Any], Array]:
    """A column's levels and each row's index into them, -1 where it is missing.

    Levels may be unused. Declared categories keep their order; other levels come in no set order.
    """
    native, implementation = column.to_native(), column.implementation
    if implementation.is_pandas_like():
        codes, levels = (
            (native.cat.codes, native.cat.categories) if hasattr(native, "cat") else native.factorize()
        )
        return levels.tolist(), np.asarray(codes)
    if implementation.is_polars():
        if column.dtype == nw.Enum:
            levels = native.dtype.categories
        else:
            levels = native.drop_nulls().unique()
            enum = implementation.to_native_namespace().Enum(levels.cast(str))
            native = native.cast(str).cast(enum)
        return levels.to_list(), native.to_physical().cast(int).fill_null(-1).to_numpy()
    encoded = native.dictionary_encode().unify_dictionaries().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.cast("int32").fill_null(-1).to_numpy()


def is_text(column: Series) -> bool:
    """Whether a column of levels is plain strings, not a type that the user chose for categories."""
    return column.dtype not in (nw.Categorical, nw.Enum) and not holds_numbers(column)


def has_declared_levels(column: Series) -> bool:
    """Whether the column's type lists its levels, in an order that the user can set."""
    return column.dtype == nw.Enum or (
        column.dtype == nw.Categorical and not column.implementation.is_polars()
    )


def refuse_spelled_numbers(name: Any, levels: list[Any]) -> None:
    """Text such as "1,5", or "12" beside "n/a" or a stray word, is more likely a bad parse than levels."""
    warn_of_stray_spaces(f"In column {name!r}, the levels", levels)
    present = [level for level in levels if level.strip().lower() not in SPELLED_MISSING]
    words = [level for level in present if not SPELLED_NUMBER.fullmatch(level)]
    if not present or len(words) > len(present) / 10:
        return
    if odd := words or [level for level in levels if not PLAIN_INTEGER.fullmatch(level)]:
        raise ValueError(
            f"Column {name!r} holds numbers as text, {'and also' if words else 'such as'} {odd[0]!r}. "
            "Convert it to numbers, or to a categorical type if each value is a level."
        )


def warn_of_stray_spaces(subject: str, texts: list[str]) -> None:
    """Of distinct texts, "yes" and "yes " are more likely one that was typed twice."""
    if len({text.strip() or text for text in texts}) < len(texts):
        seen: dict[str, str] = {}
        a, b = next((a, b) for b in texts if (a := seen.setdefault(b.strip() or b, b)) != b)
        warn(f"{subject} {a!r} and {b!r} differ only in spaces, and are kept apart.")
