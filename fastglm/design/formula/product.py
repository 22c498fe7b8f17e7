"""The term of a formula: products of one function from each of its parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import product
from math import prod
from operator import is_
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.formula.curves import Smooth, Spline
from fastglm.design.formula.expressions import Expression, Lookup
from fastglm.design.formula.parts import Coded, Levels, Part
from fastglm.design.schema import Entries, FrameView, Key, Term
from fastglm.design.schema.levels import NO_COLUMN
from fastglm.design.schema.terms import Event

MOST_COEFFICIENTS = 10_000_000  # of one term
MOST_LOOKUPS = 256  # stored columns of a term that holds indices of values; their Gram matrix must stay small
ROWS_FOR_LOOKUPS = 16_384  # below which they save less than they cost


@dataclass(frozen=True)
class Product(Term):
    """A cell is a choice of one function from each part. The term's columns are some of the cells.

    A cell's pattern has bit k set if part k has a reference and the cell has another of its functions.
    The term leaves out the cells of the patterns in `omitted`, which other terms span. So an interaction of
    factors is one index a row, and still has full rank.
    """

    text: str
    parts: list[Part]
    omitted: list[int] = field(default_factory=list)
    is_shrunk: bool = False  # toward zero, by a strength that REML chooses
    absorbed: bool = False
    numbers: list[int] | None = None  # of its columns once a stream has added some: see `GrownCategorical`
    n_reserved: int | None = None
    most_lookups: int = field(default=MOST_LOOKUPS, compare=False)

    def __post_init__(self) -> None:
        if not (self.parts and all(isinstance(part, Part) for part in self.parts)):
            raise ValueError("A product needs parts.")
        if (count := prod(self.shape)) > MOST_COEFFICIENTS:
            raise ValueError(
                f"The term {self.label} would make {count:,} coefficients: over {MOST_COEFFICIENTS:,}."
            )
        if self.numbers is not None or self.n_reserved is not None:
            own = sorted(number for number in self.numbers or () if number < self.reserved)
            if own != list(range(self.reserved)) or len(self.numbers or ()) != self.width or self.is_dense:
                raise ValueError("A grown term must fill the columns that it has reserved.")

    @property
    def is_dense(self) -> bool:  # type: ignore[override]
        return all(part.is_dense for part in self.parts)

    @property
    def label(self) -> str:
        return self.text

    @property
    def inputs(self) -> Sequence[Key]:
        return list(dict.fromkeys(key for part in self.parts for key in part.inputs))

    @property
    def shape(self) -> list[int]:
        return [part.width for part in self.parts]

    @cached_property
    def cells(self) -> Array:
        """The flat index of each column's cell."""
        if not self.omitted:
            return np.arange(prod(self.shape))
        bits = [
            (np.arange(part.width) != part.reference) * (0 if part.reference is None else 1 << k)
            for k, part in enumerate(self.parts)
        ]
        return np.flatnonzero(~np.isin(reduce(np.add.outer, bits), self.omitted))

    @property
    def width(self) -> int:
        return len(self.cells) if self.omitted else prod(self.shape)

    @cached_property
    def reserved(self) -> int:
        return self.width if self.n_reserved is None else self.n_reserved

    @cached_property
    def limit(self) -> int:
        return self.width if self.numbers is None else max(self.numbers) + 1

    @property
    def is_factor(self) -> bool:
        """Whether a row has a 1 in one of its columns at most, and else zeros."""
        return all(isinstance(part, Levels) and not part.is_cumulative for part in self.parts)

    def names(self) -> list[str]:
        chosen = zip(self.parts, np.unravel_index(self.cells, self.shape), strict=True)
        return list(map(":".join, zip(*(np.array(p.names(), object)[k] for p, k in chosen), strict=True)))

    def learn(self, view: FrameView, rows: Array | None) -> Self:
        return replace(self, parts=[part.learn(view, rows) for part in self.parts])  # type: ignore[misc]

    def merge(self, other: Self) -> Self:
        if list(map(type, self.parts)) != list(map(type, other.parts)):
            raise ValueError(f"A column of {self.label} holds numbers in some batches and levels in others.")
        return replace(self, parts=[a.merge(b) for a, b in zip(self.parts, other.parts, strict=True)])  # type: ignore[misc]

    def with_declared_levels(self) -> Self:
        return replace(self, parts=[part.with_declared_levels() for part in self.parts])  # type: ignore[misc]

    def grown(self, view: FrameView, rows: Array | None, n_appended: int) -> Self:
        """With columns for the levels that `rows` bring, which follow `n_appended` others."""
        parts: list[Any] = [part.grown(view, rows, 0) for part in self.parts]
        if all(map(is_, parts, self.parts)) or self._usual_columns[2] is not None:  # a basis has no room
            return self
        term = replace(self, parts=parts, numbers=None, n_reserved=None)
        old = np.ravel_multi_index(np.unravel_index(self.cells, self.shape), term.shape)
        numbers = np.full(term.width, -1)
        numbers[term.cells.searchsorted(old)] = self.numbers or np.arange(self.width)
        numbers[numbers < 0] = self.reserved + n_appended + np.arange(term.width - self.width)
        return replace(term, numbers=numbers.tolist(), n_reserved=self.reserved) if term.width else term

    def settle(self, drops_base: bool) -> Self:
        return replace(self, parts=[part.settle(drops_base) for part in self.parts])  # type: ignore[misc]

    def encode(self, view: FrameView, rows: Array | None) -> Sequence[Any]:
        if self.width and isinstance(only := self.parts[0], Levels) and self.is_factor and not self.parts[1:]:
            own_codes, levels = only.factor.columns_of(view, rows)  # one table does the work of two
            return [Entries(own_codes, np.append(self._column_of_cell, NO_COLUMN)[levels])]
        is_long = view.n_rows >= ROWS_FOR_LOOKUPS and not (self.is_dense or self.numbers)
        coded = self._coded(view, rows, room := self.most_lookups * is_long)
        with np.errstate(over="ignore", invalid="ignore"):  # the passes refuse what is not finite
            values = list(map(_product, product(*(own.values for own in coded))))
        if self.is_dense or not self.width:
            return values if self.width else []
        codes, shifts = None, np.zeros(1, int)
        for own in coded:
            size = own.basis.shape[0]
            shifts = np.add.outer(shifts * size, np.arange(len(own.values))).ravel()
            if codes is not None and size > 1:
                codes = np.multiply(codes, size, dtype=np.int64 if self.width > 2**20 else np.int32)
            if own.codes is not None:
                codes = own.codes if codes is None else codes + own.codes
        assert codes is not None
        # The passes are quickest on runs of neighbouring columns, which a table of columns may break.
        bases = [own.basis for own in coded]
        table, scales, basis = self._columns(bases, len(values) > 1) if room else self._usual_columns
        return [
            Entries(codes, table[shift:], own, None if scales is None else scales[shift:], basis)
            for shift, own in zip(shifts, values, strict=True)
        ]

    @cached_property
    def _column_of_cell(self) -> Array:
        columns = np.full(prod(self.shape), -1, np.int32)
        columns[self.cells] = self.numbers or np.arange(self.width)
        return columns

    def at_event(self, event: Event) -> list[tuple[int, float]]:
        cells = [(0, 1.0)]
        for part in self.parts:
            width, own = part.width, part.at_event(event)
            cells = [(cell * width + k, value * factor) for cell, value in cells for k, factor in own]
        return [(j, value) for cell, value in cells if (j := self._column_of_cell.item(cell)) >= 0]

    @cached_property
    def _stored_order(self) -> list[int]:
        """Of the parts in the stored columns: splines come last, so that their non-zeros are neighbours."""
        return sorted(range(len(self.parts)), key=lambda k: isinstance(self.parts[k], Spline))

    def _coded(self, view: FrameView, rows: Array | None, room: int) -> list[Coded]:
        """The parts in their stored order. They use lookups while the stored columns fit in the `room`."""
        sizes, coded = [part.basis.shape[0] for part in self.parts], []
        for k in self._stored_order:
            coded.append(self.parts[k].coded(view, rows, room * sizes[k] // prod(sizes)))
            sizes[k] = coded[-1].basis.shape[0]
        return coded

    @cached_property
    def _usual_columns(self) -> tuple[Array, Array | None, sp.csr_array | None]:
        return self._columns([self.parts[k].basis for k in self._stored_order], False)

    def _columns(
        self, bases: list[sp.csr_array], keeps_basis: bool
    ) -> tuple[Array, Array | None, sp.csr_array | None]:
        """The table, scales and basis of `Entries`. A basis that only picks columns can go into the table."""
        chosen, order = np.unravel_index(self.cells, self.shape), self._stored_order
        cells = np.ravel_multi_index([chosen[k] for k in order], [self.shape[k] for k in order])
        basis = reduce(_kron, bases)[:, cells]
        counts = np.diff(basis.indptr)
        if keeps_basis or counts.max() > 1:
            return np.arange(len(counts), dtype=np.int32), None, basis
        table, scales = np.full(len(counts), ~0, np.int32), np.zeros(len(counts))
        table[counts > 0] = np.take(self.numbers, basis.indices) if self.numbers else basis.indices
        scales[counts > 0] = basis.data
        return table, None if (basis.data == 1).all() else scales, None

    def expression(self, coef: Array) -> Expression:
        """What the term adds to the predictors, given a row of coefficients for each of its columns."""
        table = np.zeros((prod(self.shape), coef.shape[1]))
        table[self.cells] = coef
        return self._expression(0, table.reshape(*self.shape, -1), ())

    def _expression(self, k: int, table: Array, keys: tuple[Any, ...]) -> Expression:
        """The table has an axis for each part from k on, one for the outputs, and one for each key."""
        if k == len(self.parts):
            return Lookup(keys, np.moveaxis(table, 0, -1))
        return self.parts[k].expression(table, keys, partial(self._expression, k + 1))

    @property
    def is_smooth(self) -> bool:  # type: ignore[override]
        return self.is_shrunk or isinstance(self.parts[-1], Smooth)

    def penalised(self) -> list[tuple[Array, Array | None]]:
        """For each curve, the columns under `strength * |root @ coef|² / 2`, and the root or `None` for I."""
        if not isinstance(curve := self.parts[-1], Smooth):
            return [(np.arange(self.width), None)] if self.is_shrunk else []
        columns, root = curve.roughness()
        return [(first + columns, root) for first in range(0, self.width, curve.width)]


def _product(factors: Sequence[Array | None]) -> Array | None:
    present = [factor for factor in factors if factor is not None]
    return reduce(np.multiply, present) if present else None


def _kron(a: sp.csr_array, b: sp.csr_array) -> sp.csr_array:
    """Asking for COO keeps SciPy from storing the zeros of a `b` that is nearly full."""
    return sp.kron(a, b, "coo").tocsr()


def parts_of(term: Term) -> Sequence[Term]:
    """What a term multiplies together. One that is no product is its own only part."""
    return term.parts if isinstance(term, Product) else [term]
