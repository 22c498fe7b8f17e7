"""The protocol of a term, which turns some columns of a table into some columns of the design."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from math import isfinite
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.schema.frames import FrameView, Key

Event = dict[Any, Any]  # a table of one row
NUMBER_TYPES = {float, int, bool, np.float64, np.float32, np.int64, np.int32}


def name_of(key: Key) -> str:
    return key if isinstance(key, str) else f"x{key}"


def number_in(event: Event, key: Key) -> float:
    """For `Term.at_event`."""
    if type(value := event[key]) not in NUMBER_TYPES or not isfinite(value):
        raise LookupError(key)
    return float(value)


def mixed_types(label: Any) -> ValueError:
    return ValueError(
        f"Column {label!r} holds numbers in some batches, and text, categories or only missing values in "
        "others. Give it one type and fill what is missing, or name it in Categories(columns=...)."
    )


class Entries(NamedTuple):
    """One non-zero in each row: row i has `values[i] * scales[codes[i]]` in column `table[codes[i]]`.

    Columns count from the term's first. A negative one, ~j, stores a zero in column j: rows then all have
    one length, so the loops over them are never mispredicted. The code -1 finds the end of the table.
    With a `basis`, which all of a term's entries share, the term is their matrix times that one.
    """

    codes: Array
    table: Array | None  # `None` if the codes are the columns, and any negative one is -1
    values: Array | None = None
    scales: Array | None = None
    basis: Any = None


class Term(ABC):
    """A frozen dataclass of plain data. Its coefficients are one group, for penalties and tests.

    A term starts blank. It `learn`s from each piece of the training table, the pieces `merge`, and `settle`
    makes the choices that need all the rows.
    """

    kinds: ClassVar[dict[str, type["Term"]]] = {}  # by their names in a saved file
    is_dense: ClassVar[bool] = False
    is_columnwise: ClassVar[bool] = False  # whether each input has one coefficient, a group of its own
    absorbed = False  # whether a formula has it after the bar
    is_smooth = False  # whether it has a penalty of its own, whose strength REML chooses

    def __init_subclass__(cls) -> None:
        Term.kinds.setdefault(cls.__name__, cls)

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Key]:
        """The columns of the table that it reads."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of its coefficients."""

    @abstractmethod
    def names(self) -> list[str]:
        """The name of each coefficient."""

    @abstractmethod
    def encode(self, view: FrameView, rows: Array | None) -> Sequence[Any]:
        """A float array for each column if it `is_dense`, else `Entries`. Only `rows` must be valid."""

    @property
    def label(self) -> str:
        return ":".join(map(name_of, self.inputs))

    @cached_property
    def reserved(self) -> int:
        """The design columns that it has side by side. Only a stream gives it others."""
        return self.width

    @cached_property
    def limit(self) -> int:
        """The columns of its entries lie below this."""
        return self.width

    def event_fields(self, fills: bool) -> "Sequence[kernels.Field] | None":
        """What encodes a dict in the kernels, if anything can."""
        return None

    def at_event(self, event: Event) -> list[tuple[int, float]]:
        """The columns and values of one row, in Python. LookupError if `encode` must take it or refuse it."""
        raise LookupError(self.label)

    def learn(self, view: FrameView, rows: Array | None) -> "Term":
        """This term, with what `rows` of one piece show."""
        return self

    def grown(self, view: FrameView, rows: Array | None, n_appended: int) -> "Term":
        """This term, with columns for what `rows` of a stream bring. They follow `n_appended` others."""
        return self

    def with_declared_levels(self) -> "Term":
        """With a coefficient for each level that a column's type declares, as a stream may bring any."""
        return self

    def merge(self, other: Self) -> "Term":
        """This term, with what another piece has shown too."""
        return self

    def settle(self, drops_base: bool) -> "Term":
        """The term of a model, once every piece has been seen."""
        return self

    def fields(self) -> dict[str, Any]:
        """What builds it again. Fields that equality ignores are only for learning."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.compare}  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what it has cached."""
        drafted = {f.name: getattr(self, f.name) for f in fields(self) if f.init}  # type: ignore[arg-type]
        return partial(type(self), **drafted | self.fields()), ()


def to_document(value: Any) -> Any:
    """The value with each term in it as a dict of plain values and arrays."""
    if isinstance(value, Term):
        return {"kind": type(value).__name__} | {name: to_document(x) for name, x in value.fields().items()}
    if type(value) is range:
        return {"start": value.start, "stop": value.stop}
    if type(value) in (list, tuple) and any(issubclass(kind, Term) for kind in set(map(type, value))):
        return type(value)(map(to_document, value))
    return value


def from_document(value: Any) -> Any:
    """A term's `__post_init__` raises ValueError if its fields do not hold together."""
    if type(value) is dict and "kind" in value:
        return Term.kinds[value["kind"]](**{k: from_document(x) for k, x in value.items() if k != "kind"})
    if type(value) is dict:
        return range(value["start"], value["stop"])
    if type(value) in (list, tuple) and dict in set(map(type, value)):
        return type(value)(map(from_document, value))
    return value


@dataclass(frozen=True)
class Columnwise(Term):
    """A coefficient for each of `columns`. A million columns with no names are one `range`."""

    columns: Sequence[Key]

    is_columnwise = True

    @property
    def inputs(self) -> Sequence[Key]:
        return self.columns

    @property
    def width(self) -> int:
        return len(self.columns)


@dataclass(frozen=True)
class Numeric(Columnwise):
    """A run of columns that enter as they are."""

    is_dense = True

    def names(self) -> list[str]:
        return list(map(name_of, self.columns))

    def encode(self, view: FrameView, rows: Array | None) -> list[Array]:
        return view.all_numbers(self.columns)

    def event_fields(self, fills: bool) -> list["kernels.Field"]:
        return [kernels.NumberField(key, fills) for key in self.columns]

    def at_event(self, event: Event) -> list[tuple[int, float]]:
        return [(j, number_in(event, key)) for j, key in enumerate(self.columns)]
