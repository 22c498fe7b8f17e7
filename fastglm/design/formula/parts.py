"""The parts that a term multiplies together. Each is a few functions of one variable."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import isfinite
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.formula.expressions import (
    Arithmetic,
    Call,
    Expression,
    Filled,
    evaluate,
    inputs_of,
    value_of,
)
from fastglm.design.formula.syntax import read_arithmetic
from fastglm.design.schema import Categorical, FrameView, Key, Term
from fastglm.design.schema.terms import Event, number_in

# From a table, and the keys that index its last axes, to an expression: see `Part.expression`.
Rest = Callable[[Array, tuple[Any, ...]], Expression]


class Coded(NamedTuple):
    """Row i is the sum of `values[r][i] * basis[codes[i] + r]`. `None` is codes of 0, or values of 1."""

    codes: Array | None
    values: Sequence[Array | None]
    basis: sp.csr_array


class Part(Term):
    """Only a `Product` puts a part into a design."""

    is_cumulative = False  # whether its coefficients are steps, which one sign makes monotone
    reference: Any = None  # if its functions span the constants: the one that goes where another term does

    @property
    def needs_base(self) -> bool:
        """Whether the reference is left out even under a penalty."""
        return self.is_cumulative

    @property
    def steps(self) -> Array:
        """Which functions have a coefficient that `monotone` bounds."""
        return np.arange(self.width) != self.reference

    @property
    @abstractmethod
    def basis(self) -> sp.csr_array:
        """From the columns that rows store to its functions."""

    @abstractmethod
    def coded(self, view: FrameView, rows: Array | None, most_values: int) -> Coded:
        """A variable that has at most `most_values` values may be stored as an index into them."""

    @abstractmethod
    def expression(self, table: Array, keys: tuple[Any, ...], rest: Rest) -> Expression:
        """The sum of its functions, each times `rest` of its row of the table."""

    def encode(self, view: FrameView, rows: Array | None) -> Sequence[Any]:
        """The columns of a dense part."""
        return self.coded(view, rows, 0).values


def identity(size: int, n_rows: int | None = None) -> sp.csr_array:
    """SciPy's `eye_array` is slow unless the matrix is square."""
    starts = np.arange((n_rows or size) + 1).clip(max=size)
    return sp.csr_array((np.ones(starts[-1]), np.arange(starts[-1]), starts), (n_rows or size, size))


@dataclass(frozen=True)
class OfNumber(Part):
    """A part that is spelled `text`, and whose variable is the arithmetic `x`."""

    text: str
    x: str
    fill: float | None = field(default=None, kw_only=True)  # the variable where a column is blank

    @property
    def arithmetic(self) -> Arithmetic:
        return read_arithmetic(self.x)

    @property
    def argument(self) -> Arithmetic | Filled:
        return self.arithmetic if self.fill is None else Filled(self.arithmetic, self.fill)

    @property
    def inputs(self) -> Sequence[Key]:
        return inputs_of(self.arithmetic)

    @property
    def label(self) -> str:
        return self.text

    def values(self, view: FrameView, rows: Array | None) -> Array:
        return evaluate(self.argument, view, self.text, rows)

    def value_at(self, event: Event) -> float:
        if not isfinite(x := value_of(self.arithmetic, partial(number_in, event))):
            raise LookupError(self.text)
        return float(x)


@dataclass(frozen=True)
class Number(OfNumber):
    """The variable itself."""

    is_dense = True
    width = 1

    def names(self) -> list[str]:
        return [self.text]

    @cached_property
    def basis(self) -> sp.csr_array:
        return identity(1)

    def coded(self, view: FrameView, rows: Array | None, most_values: int) -> Coded:
        return Coded(None, [self.values(view, rows)], self.basis)

    def at_event(self, event: Event) -> list[tuple[int, float]]:
        return [(0, self.value_at(event))]

    def expression(self, table: Array, keys: tuple[Any, ...], rest: Rest) -> Expression:
        return Call("*", (rest(table[0], keys), self.argument))


@dataclass(frozen=True)
class Levels(Part):
    """An indicator of each level of a factor, or if cumulative, of that level and the later ones.

    The factor keeps all its levels. `base` holds the one that the user named as the reference, if any.
    """

    factor: Categorical
    base: list[Any]
    is_cumulative: bool = False

    @classmethod
    def of(cls, factor: Categorical) -> Self:
        return cls(replace(factor, base=[]), factor.base)

    def __post_init__(self) -> None:
        if not isinstance(self.factor, Categorical) or self.factor.base:
            raise ValueError("The levels of a term are those of a factor with no base.")

    @property
    def inputs(self) -> Sequence[Key]:
        return self.factor.inputs

    @property
    def width(self) -> int:
        return self.factor.width

    @property
    def reference(self) -> int:
        self._check_base()
        return self.factor.levels.index(self.base[0]) if self.base and not self.is_cumulative else 0

    def _check_base(self) -> None:
        if self.base and self.base[0] not in self.factor.levels:
            raise ValueError(f"Column {self.label!r} has no level {self.base[0]!r} to serve as its base.")

    @property
    def needs_base(self) -> bool:
        return self.is_cumulative or bool(self.base)

    @property
    def steps(self) -> Array:
        """A missing value has no place in the order."""
        return super().steps & [level is not None for level in self.factor.levels]

    def names(self) -> list[str]:
        signs = np.where(self.steps, ">=", "") if self.is_cumulative else [""] * self.width
        levels = zip(signs, self.factor.level_names(), strict=True)
        return [f"{self.label}[{sign}{level}]" for sign, level in levels]

    def learn(self, view: FrameView, rows: Array | None) -> Self:
        return replace(self, factor=self.factor.learn(view, rows))

    def merge(self, other: Self) -> Self:
        """Once settled, it takes no more levels."""
        return replace(self, factor=self.factor.merge(other.factor)) if self.factor.seen else self

    def with_declared_levels(self) -> Self:
        return replace(self, factor=self.factor.with_declared_levels())

    def grown(self, view: FrameView, rows: Array | None, n_appended: int) -> Self:
        new = self.factor.new_levels(view, rows)
        return replace(self, factor=replace(self.factor, levels=self.factor.levels + new)) if new else self

    def settle(self, drops_base: bool) -> Self:
        self._check_base()
        return replace(self, factor=self.factor.settle(False))

    @cached_property
    def basis(self) -> sp.csr_array:
        """The last row is that of a level which training did not have."""
        if not self.is_cumulative:
            return identity(self.width, self.width + 1)
        basis = np.tri(self.width + 1, self.width)
        basis[np.flatnonzero(~self.steps)[1:], 1:-1] = basis[-1] = 0
        return sp.csr_array(basis)

    def coded(self, view: FrameView, rows: Array | None, most_values: int) -> Coded:
        codes, table = self.factor.columns_of(view, rows)
        return Coded(np.where(table < 0, self.width, table).astype(np.int32).take(codes), [None], self.basis)

    def at_event(self, event: Event) -> list[tuple[int, float]]:
        ((level, _),), basis = self.factor.at_event(event), self.basis
        return [(k, 1.0) for k in basis.indices[basis.indptr[level] : basis.indptr[level + 1]].tolist()]

    def expression(self, table: Array, keys: tuple[Any, ...], rest: Rest) -> Expression:
        return rest(np.moveaxis(times(self.basis, table)[:-1], 0, -1), (*keys, self.factor))


def times(basis: sp.csr_array, table: Array) -> Array:
    """The product along the table's first axis."""
    return (basis @ table.reshape(len(table), -1)).reshape(-1, *table.shape[1:])
