"""Arithmetic on the columns of a table, as a tree of plain data. Exports translate the same trees."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, cast

import numpy as np

from fastglm._typing import Array
from fastglm.design.schema.categorical import Categorical
from fastglm.design.schema.frames import FrameView

OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power, "neg": np.negative,
    "log": np.log, "log1p": np.log1p, "exp": np.exp, "sqrt": np.sqrt,
}  # fmt: skip


@dataclass(frozen=True)
class Column:
    name: str


@dataclass(frozen=True)
class Constant:
    value: float


@dataclass(frozen=True)
class Call:
    function: str  # one of OPERATIONS
    arguments: tuple["Expression", ...]


@dataclass(frozen=True)
class Filled:
    """x, or `value` in a row where one of x's columns is blank."""

    x: "Arithmetic"
    value: float


@dataclass(frozen=True, eq=False)
class Bands:
    """The count of `breaks` below x: strictly below if the bands are closed on the `right`."""

    x: "Expression"
    breaks: Array
    right: bool


@dataclass(frozen=True, eq=False)
class Lookup:
    """`values[key, key, ...]`, whose last axis is that of the outputs. NaN marks a row that is refused.

    A factor's index is the place of its level among `levels + base`.
    """

    keys: tuple[Categorical | Bands, ...]
    values: Array


Arithmetic = Column | Constant | Call  # what a formula can say
Expression = Arithmetic | Filled | Lookup


def inputs_of(x: Expression) -> list[str]:
    """The columns that some arithmetic reads."""
    if isinstance(x, Call):
        return list(dict.fromkeys(name for argument in x.arguments for name in inputs_of(argument)))
    return [x.name] if isinstance(x, Column) else []


def blank_rows(x: Arithmetic, view: FrameView) -> Array:
    """Whether each row has a blank in a column of x."""
    blanks = [np.isnan(own.numbers()) for own in map(view.column, inputs_of(x)) if own.has_blanks]
    return reduce(np.logical_or, blanks, np.zeros(view.n_rows, bool))


def evaluate(x: Arithmetic | Filled, view: FrameView, label: str, rows: Array | None = None) -> Array:
    """The float64 value of some arithmetic in each row. If it is not finite in `rows`, say why."""
    fill, x = (x.value, x.x) if isinstance(x, Filled) else (None, x)
    with np.errstate(all="ignore"):
        values = value_of(x, lambda name: view.column(name).numbers().astype(np.float64, copy=False))
        values = values if fill is None else np.where(blank_rows(x, view), fill, values)
        values = np.ascontiguousarray(values) if np.ndim(values) else np.full(view.n_rows, values)
        if np.isfinite(values.sum()):
            return values
    is_bad = ~np.isfinite(values)
    for row in (np.flatnonzero(is_bad) if rows is None else rows[is_bad[rows]])[:1]:
        given = {name: view.column(name).numbers()[row] for name in inputs_of(x)}
        for name, value in given.items():
            if not np.isfinite(value):
                cause = "NaN (a missing value)" if np.isnan(value) else "infinity"
                raise ValueError(f"X contains {cause} in column {name!r}. Fill it or drop the row.")
        where = "".join(f", where {name} is {value:g}" for name, value in given.items())
        raise ValueError(f"{label} is not finite in row {row}{where}.")
    return np.where(is_bad, 0.0, values)


def value_of(x: Expression, numbers: Callable[[str], Any]) -> Any:
    """From the `numbers` of each column, which may be arrays."""
    if isinstance(x, Call):
        return OPERATIONS[x.function](*(value_of(argument, numbers) for argument in x.arguments))
    return numbers(x.name) if isinstance(x, Column) else cast(Constant, x).value


def trend(x: Expression) -> int:
    """1 if some arithmetic of one column surely rises with it, -1 if it surely falls, and else 0."""
    match x:
        case Column():
            return 1
        case Call("log" | "log1p" | "exp" | "sqrt", (inner,)):
            return trend(inner)
        case Call("+" | "-", (inner, Constant())) | Call("+", (Constant(), inner)):
            return trend(inner)
        case Call("neg", (inner,)) | Call("-", (Constant(), inner)):
            return -trend(inner)
        case Call("*" | "/", (inner, Constant(factor))) | Call("*", (Constant(factor), inner)):
            return int(np.sign(factor)) * trend(inner)
    return 0
