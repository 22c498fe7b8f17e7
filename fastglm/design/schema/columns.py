"""One column of a table, from any library, as numbers, as level codes or as cells to hash."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from numbers import Integral, Number
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_polars, get_pyarrow

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.schema.levels import EXACT_INTEGERS, factorize, rank_close_integers

NUMBERS = ("floats", "integers", "flags", "blank")
LEVELS_A_ROW = 20  # reading so many of a dictionary costs as much as picking out the one that a row has
HINTS = {
    "lists": " A dict is one row: make a frame of a dict of columns.",
    "text": " If it holds levels and was all blank at first, name it in Categories(columns=...).",
}
COPY_COST = 1.0  # nanoseconds to convert a number

Factorized = tuple[list[Any], Array]


class Column:
    """Cells that the kernels read where they lie: numbers, text, or lists of tokens."""

    declared: list[Any] | None = None  # the levels that its type lists, in an order that the user can set
    is_ordered = False
    _factorized: Factorized | None = None
    _has_blanks: bool | None = None

    def __init__(self, label: Any, cells: "kernels.Cells") -> None:
        self.label, self.cells, self.kind = label, cells, cells.kind

    @property
    def is_text(self) -> bool:
        """Whether it is plain strings, not a type that the user chose for categories."""
        return self.kind == "text" and not self.cells.is_coded

    def holds_numbers(self) -> bool:
        """Whether it is numeric or boolean, rather than levels. Any other kind is refused."""
        return self.kind in NUMBERS

    @property
    def has_blanks(self) -> bool:
        if self._has_blanks is None:
            self._has_blanks = self.cells.has_blanks()
        return self._has_blanks

    def is_blank(self) -> bool:
        """Whether it has no value to show its type by."""
        return self.holds_numbers() and self.has_blanks and bool(np.isnan(self.numbers()).all())

    def numbers(self, fills: bool = False) -> Array:
        """Floats stay in place. A blank is NaN, which a later pass refuses, or 0 if it `fills`."""
        if not self.holds_numbers():
            hint = HINTS.get(self.kind, "")
            raise ValueError(f"Column {self.label!r} must hold numbers, but holds {self.kind}.{hint}")
        cells = self.cells
        if (out := cells.in_place()) is None or (fills and self.has_blanks):
            out = np.empty(cells.n_rows, cells.dtype)
            for_rows(partial(cells.write_numbers, out, 0.0 if fills else np.nan), len(out), COPY_COST)
        return out

    @property  # until Python 3.12, cached_property would let only one thread factorize at a time
    def factorized(self) -> Factorized:
        """The levels, with `None` last so that the code -1 finds it, and the codes. Some may be unused."""
        if self._factorized is None:
            levels, codes = self._ranked() if self.kind == "integers" else self._factorize()
            self._factorized = [*levels, None], codes
        return self._factorized

    @property
    def is_unread_text(self) -> bool:
        return self.kind == "text" and self._factorized is None

    def _ranked(self) -> Factorized:
        """Integers in their order, which is that of a term's levels, so that it need not look them up."""
        if found := rank_close_integers(self.numbers(), self.has_blanks):
            return found
        levels, codes = self._factorize()
        order = sorted(range(len(levels)), key=levels.__getitem__)
        ranks = np.full(len(levels) + 1, -1, np.int32)
        ranks[order] = np.arange(len(levels))
        return list(map(levels.__getitem__, order)), ranks.take(codes)

    def _factorize(self) -> Factorized:
        """With the levels as they first come."""
        if self.kind == "lists":
            raise ValueError(
                f"Column {self.label!r} holds lists. If they are tokens, pass categories="
                "Categories(hash_bits=20). If X is a dict of columns, make a frame of it: a dict is one row."
            )
        if self.kind == "text":
            return factorize(self.cells)
        numbers = self.numbers()
        if self.kind == "integers" and np.fmax.reduce(abs(numbers)) >= EXACT_INTEGERS:
            digits, codes = factorize(self.cells)
            return list(map(int, digits)), codes
        numbers = numbers + np.float64(0)  # which has one zero
        words = kernels.Cells.of_array(numbers, np.isnan(numbers), as_words=True)
        found, codes = factorize(words, as_bytes=True)
        levels = np.frombuffer(b"".join(found))
        if self.kind in ("flags", "integers"):
            return levels.astype(bool if self.kind == "flags" else np.int64).tolist(), codes
        return [int(x) if x.is_integer() else x for x in levels.tolist()], codes

    def fingerprints(self) -> Array:
        """Numbers that change if any value does, and are the same in any process."""
        if self.kind in NUMBERS:
            return self.numbers()
        return kernels.fingerprints(self.hashable())

    def hashable(self) -> "kernels.Cells":
        """Cells whose text is the same for the same level, whatever the type that holds it."""
        if self.kind in ("text", "integers", "lists", "blank"):
            return self.cells
        levels, codes = self.factorized
        floats = levels[:-1] if self.kind == "floats" else []
        if odd := [x for x in floats if not abs(x) < EXACT_INTEGERS or x % 1]:
            raise ValueError(
                f"Column {self.label!r} is hashed, but holds {odd[0]!r}: no text or exact integer."
            )
        return kernels.Cells.of_codes(codes, _spelled(levels))


class CodedColumn(Column):
    """A categorical type: a code for each row, -1 where it is missing, and a series of the levels."""

    def __init__(self, label: Any, codes: Array, dictionary: Any, is_ordered: bool) -> None:
        self.is_ordered = is_ordered
        self.label, self.codes, self.dictionary, self.kind = label, codes, dictionary, "categories"

    @cached_property
    def declared(self) -> list[Any]:  # type: ignore[override]
        is_whole = len(self.dictionary) <= len(self.codes)  # else only the levels in use are factorized
        return self.factorized[0][:-1] if is_whole else self._read(self.dictionary)[0]

    def _factorize(self) -> Factorized:
        codes, dictionary = np.ascontiguousarray(self.codes), self.dictionary
        if len(dictionary) > len(codes):  # a few rows must not pay for all the levels
            used = np.unique(codes[codes >= 0])
            codes = np.where(codes < 0, -1, used.searchsorted(codes))
            dictionary = dictionary.take(used) if hasattr(dictionary, "take") else dictionary.gather(used)
        levels, table = self._read(dictionary)
        return levels, codes if len(levels) == len(dictionary) else np.append(table, np.int32(-1))[codes]

    def hashable(self) -> "kernels.Cells":
        """Text and integers are read where the dictionary has them, unless most of it is unused."""
        if 0 < len(self.dictionary) <= LEVELS_A_ROW * len(self.codes):
            own = read_column(self.label, self.dictionary)
            if own.kind in ("text", "integers") and (cells := kernels.Cells.of_codes(self.codes, own.cells)):
                return cells
        return super().hashable()

    def _read(self, dictionary: Any) -> tuple[list[Any], Any]:
        if not hasattr(dictionary, "chunks"):
            return dictionary.to_list(), None
        return read_column(self.label, dictionary)._factorize()  # Arrow's may have nulls and repeats


class ObjectColumn(Column):
    """Values of other types, such as dates. They can be levels, but only where the user has said so."""

    def __init__(self, label: Any, values: Any, kind: str) -> None:
        self.label, self.values, self.kind = label, values, kind

    def fingerprints(self) -> Array:
        """None, since only a formula lets such a column pass, and as a rule leaves it unread."""
        return np.zeros(1)

    def holds_numbers(self) -> bool:
        raise ValueError(
            f"Column {self.label!r} holds {self.kind}. Convert it to numbers, strings or categories."
        )

    def _factorize(self) -> Factorized:
        values = _with_none(self.values if type(self.values) is list else self.values.to_list())
        code = {None: -1}
        try:
            codes = np.array([code.setdefault(value, len(code) - 1) for value in values], np.int32)
        except TypeError:
            raise ValueError(f"Column {self.label!r} holds {self.kind}, which cannot be levels.") from None
        return list(code)[1:], codes


def read_column(label: Any, series: Any) -> Column:
    """A series of pandas, polars or Arrow."""
    if (polars := get_polars()) and isinstance(series, polars.Series):
        if (dtype := type(series.dtype)) is polars.Enum:
            codes = series.to_physical().cast(polars.Int32).fill_null(-1).to_numpy()
            return CodedColumn(label, codes, series.dtype.categories, True)
        return read_objects(label, series.to_list()) if dtype is polars.Object else _read_arrow(label, series)
    if (pyarrow := get_pyarrow()) and isinstance(series, pyarrow.ChunkedArray):
        if not isinstance(series.type, pyarrow.DictionaryType):
            return _read_arrow(label, series)
        return _read_dictionaries(label, series, pyarrow)
    dtype = series.dtype
    if hasattr(dtype, "categories"):
        return CodedColumn(label, series.array.codes, dtype.categories, dtype.ordered)
    if getattr(dtype, "storage", None) == "pyarrow":
        return read_column(label, series.array.__arrow_array__())
    if dtype.kind in "mMc":
        return ObjectColumn(label, series, str(dtype))
    if dtype.kind not in "fiub":
        return read_objects(label, series.to_numpy(object).tolist())
    if not hasattr(dtype, "numpy_dtype"):
        return _read_array(label, series.to_numpy())
    return _read_array(label, series.to_numpy(dtype.numpy_dtype, na_value=0), np.asarray(series.isna()))


def _read_array(label: Any, array: Array, missing: Array | None = None) -> Column:
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "b" or (dtype.kind == "f" and dtype.itemsize not in (4, 8)):
        dtype = np.dtype(np.uint8 if dtype.kind == "b" else np.float64)
    column = Column(label, kernels.Cells.of_array(np.require(array, dtype, "A"), missing))
    column.kind = "flags" if array.dtype.kind == "b" else column.kind
    return column


def _read_arrow(label: Any, series: Any) -> Column:
    if (column := Column(label, kernels.Cells.of_arrow(series))).kind != "other":
        return column
    other = nw.from_native(series, series_only=True)
    if other.dtype.is_temporal():
        return ObjectColumn(label, other, str(other.dtype))
    return read_objects(label, other.to_list())


def _read_dictionaries(label: Any, series: Any, pyarrow: Any) -> Column:
    """Each chunk has a dictionary of its own, unless it shares that of the one before."""
    dictionaries, codes, size = list[Any](), [], 0
    for chunk in series.chunks:
        if not (dictionaries and dictionaries[-1].equals(chunk.dictionary)):
            dictionaries.append(chunk.dictionary)
            size += len(chunk.dictionary)
        own, count = chunk.indices.cast("int32").fill_null(-1).to_numpy(), len(chunk.dictionary)
        if own.max(initial=-1) >= count:
            raise ValueError(f"Column {label!r} is damaged: an index points outside its dictionary.")
        codes.append(np.where(own < 0, np.int32(-1), own + (size - count)))
    dictionary = pyarrow.chunked_array(dictionaries)
    if dictionary.type == pyarrow.string_view():  # which Arrow's `take` refuses
        dictionary = dictionary.cast(pyarrow.large_string())
    return CodedColumn(label, np.concatenate(codes), dictionary, series.type.ordered)


def read_objects(label: Any, values: list[Any]) -> Column:
    """Python's values: strings, numbers or lists of tokens, with `None`, NaN or pandas' NA for a blank."""
    if type(values[0]) is str and (cells := kernels.Cells.of_strings(values)):
        return Column(label, cells)
    values = _with_none(values)
    kinds = set(map(type, values)) - {type(None)}

    def are(*wanted: Any) -> bool:
        return all(issubclass(kind, wanted) and not issubclass(kind, np.timedelta64) for kind in kinds)

    if kinds and are(str):
        return Column(label, _spelled(values))
    missing = np.array([value is None for value in values])
    with suppress(OverflowError, TypeError):  # integers of over 64 bits, and complex numbers
        if kinds and are(Integral, np.bool_):
            dtype = np.bool_ if are(bool, np.bool_) else np.int64
            return _read_array(label, np.array([value or 0 for value in values], dtype), missing)
    with suppress(OverflowError, TypeError):
        if are(Number, np.bool_):
            column = _read_array(label, np.array([np.nan if x is None else float(x) for x in values]))
            return _LongIntegers(column, values) if kinds and are(Integral) else column
    if are(list, tuple, np.ndarray):
        lists = [() if value is None else value for value in values]
        with suppress(TypeError):  # an array of no dimensions
            tokens = _with_none(list(chain.from_iterable(lists)))
            if all(token is None or isinstance(token, str | Integral) for token in tokens):
                starts = np.cumsum([0, *map(len, lists)], dtype=np.int64)
                return Column(label, kernels.Cells.of_lists(starts, _spelled(tokens), missing))
    return ObjectColumn(label, values, " and ".join(sorted(kind.__name__ for kind in kinds)))


class _LongIntegers(ObjectColumn):
    """Too long for an int64: floats as numbers, but exact as levels."""

    def __init__(self, floats: Column, values: list[Any]) -> None:
        super().__init__(floats.label, values, "long integers")
        self.cells = floats.cells

    def holds_numbers(self) -> bool:
        return True


def _with_none(values: list[Any]) -> list[Any]:
    """With `None` for each kind of blank."""
    na, nat = (pandas.NA, pandas.NaT) if (pandas := get_pandas()) else (None, None)
    floats = (float, np.floating)
    return [None if x is na or x is nat or (isinstance(x, floats) and x != x) else x for x in values]


def _spelled(levels: Sequence[Any]) -> "kernels.Cells":
    """Levels as text, with a whole number as its digits."""
    cells = kernels.Cells.of_strings(levels) or kernels.Cells.of_strings(
        [x if x is None else str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in levels]
    )
    assert cells
    return cells
