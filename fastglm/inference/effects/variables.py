"""The columns of X that a model reads, the values at which their effects are shown, and its terms there."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.formula.curves import Curve, Cut
from fastglm.design.formula.distribution import code_values
from fastglm.design.formula.parts import Levels
from fastglm.design.formula.product import Product, parts_of
from fastglm.design.matrix import Design
from fastglm.design.schema import Categorical, FrameView, Key, Numeric, Schema, Term
from fastglm.design.schema.categorical import is_sorted
from fastglm.design.schema.columns import Column
from fastglm.design.schema.encoding import Encoding
from fastglm.design.schema.hashed import Hashed
from fastglm.design.schema.terms import name_of

QUANTILE_SAMPLE = 100_000  # rows, which place a band to a small share of its width


class Chosen(Column):
    """A column whose row i has `values[codes[i]]`. Without codes, the values are its numbers."""

    kind, has_blanks = "chosen", False

    def __init__(self, values: list[Any] | Array, codes: Array | None = None) -> None:
        self.values, self.codes = values, codes

    @classmethod
    def of_design(cls, design: Design, column: int) -> Self:
        return cls(design.predictor(np.eye(design.n_columns, 1, -column), np.zeros(1))[:, 0])

    def holds_numbers(self) -> bool:
        return self.codes is None

    def numbers(self, fills: bool = False) -> Array:
        numbers = np.asarray(self.values, np.float64)
        return numbers if self.codes is None else numbers[self.codes]

    def _factorize(self) -> tuple[list[Any], Array]:
        return list(self.values), np.ascontiguousarray(self.codes, np.int32)


class Scenario(FrameView):
    """The `chosen` columns, and the others as they are in `rest`."""

    def __init__(self, n_rows: int, chosen: Mapping[Key, Column], rest: FrameView | None = None) -> None:
        self.chosen, self.rest, self.fills = chosen, rest, bool(rest and rest.fills)
        self._label([], n_rows)

    def label(self, key: Key) -> Any:
        return key

    def column(self, key: Key) -> Column:
        return self.chosen[key] if key in self.chosen or not self.rest else self.rest.column(key)


@dataclass(frozen=True)
class Share:
    """The part of the linear predictor that some terms make."""

    terms: list[Term]
    columns: Array  # of the design, ascending
    offset: Term | None = None

    @classmethod
    def of(cls, schema: Schema, keys: Collection[Key], takes: Callable[[Term], bool]) -> Self:
        """The terms that it `takes`, among those that are no plain column or are one of the `keys`."""
        terms, places = [], [np.zeros(0, int)]
        for term, place in zip(schema.terms, schema.places, strict=True):
            own: list[tuple[Term, Any]] = [] if term.is_columnwise else [(term, place)]
            if isinstance(term, Numeric):
                pairs = zip(term.columns, place, strict=True)
                own = [(Numeric([key]), [j]) for key, j in pairs if key in keys]
            terms += [part for part, _ in own if takes(part)]
            places += [np.asarray(columns, int) for part, columns in own if takes(part)]
        return cls(terms, np.sort(np.concatenate(places)))

    @property
    def inputs(self) -> list[Key]:
        terms = self.terms + ([self.offset] if self.offset else [])
        return list(dict.fromkeys(key for term in terms for key in term.inputs))

    def design(self, view: FrameView) -> Design:
        return Encoding(self.terms, self.offset, view, None).design()

    def predictor(self, design: Design, coef: Array) -> Array:
        """With a column for each output. `coef` is the whole model's."""
        z = design.predictor(coef[self.columns], np.zeros(coef.shape[1]))
        return z if design.offset is None else z + design.offset[:, None]

    def contrasts(self, view: FrameView, n_columns: int) -> sp.csr_array:
        """Its design, within zeros for the intercept and the others of `n_columns`."""
        design = self.design(view)
        dense = sp.csr_array(Design(design.dense).dense_rows(0, design.n_rows))
        own = dense if design.n_dense == design.n_columns else sp.hstack([dense, design.csr], "csr")
        shape = view.n_rows, 1 + n_columns
        return sp.csr_array((own.data, 1 + self.columns[own.indices], own.indptr), shape)


class Grid(NamedTuple):
    """The levels or bands of a column."""

    labels: list[str]
    values: list[Any]  # that stand for them
    base: int | None  # the one that has no coefficient

    def at(self, codes: Array) -> Chosen:
        return Chosen(self.values, codes)


def is_step(part: Term) -> bool:
    """Whether it is a function of a number that only jumps."""
    return isinstance(part, Curve) and part.pieces.powers.shape[1] == 1


@dataclass(frozen=True)
class Variable:
    """A column of X, with the terms that read it."""

    key: Key
    terms: list[Term]
    column: int | None  # of the design, if the column itself is a term

    @property
    def name(self) -> str:
        return name_of(self.key)

    @property
    def parts(self) -> list[Term]:
        return [part for term in self.terms for part in parts_of(term) if self.key in part.inputs]

    @property
    def is_plain(self) -> bool:
        """Whether it enters only as it is."""
        return not self.terms

    @property
    def is_shrunk(self) -> bool:
        """Whether it only labels random effects, which have no base."""
        return self.column is None and all(isinstance(t, Product) and t.is_shrunk for t in self.terms)

    @property
    def is_absorbed(self) -> bool:
        return self.column is None and all(term.absorbed for term in self.terms)

    @property
    def factor(self) -> Categorical | None:
        """If it holds levels: all of them, with the base also among them."""
        for part in self.parts:
            if isinstance(part, Categorical):
                return replace(part, levels=part.base + part.levels)
            if isinstance(part, Levels):
                base = [] if self.is_shrunk else [part.factor.levels[part.reference]]
                return replace(part.factor, base=base)
        return None

    @property
    def is_cut(self) -> bool:
        """Whether it enters only through bands of itself."""
        return self.column is None and all(isinstance(p, Cut) and len(p.inputs) == 1 for p in self.parts)

    def levels(self, view: FrameView | None) -> Grid:
        """In the order that the column's type declares, or else sorted."""
        factor = self.factor
        assert factor
        names = dict(zip(factor.levels, factor.level_names(), strict=True))
        known = [level for level in factor.levels if level is not None]
        if declared := view and view.column(self.key).declared:
            known = [level for level in dict.fromkeys(declared + known) if level in names]
        elif is_sorted(known[len(factor.base) :]) and len(set(map(type, known))) == 1:
            known.sort()
        levels = known + [None] * (None in names)
        base = levels.index(*factor.base) if factor.base else None
        return Grid([names[level] for level in levels], levels, base)

    def coded(self, view: FrameView, weights: Array, most: int) -> tuple[Grid, Array]:
        """Its grid, and each row's place in it. A number has a place for each value, or `most` bands."""
        if factor := self.factor:
            grid, counted = self.levels(view), None if weights.all() else np.flatnonzero(weights)
            codes, table = replace(factor, levels=grid.values, base=[]).columns_of(view, counted)
            return grid, table[codes]
        x = np.ascontiguousarray(view.numbers(self.key), np.float64)
        if self.is_cut:
            return self._cut(view, x)
        if not (found := code_values(x, most)):
            return _bands(x, weights, most)
        order = np.argsort(found[0])
        values = found[0][order].tolist()
        return Grid([f"{value:.12g}" for value in values], values, None), np.argsort(order)[found[1]]

    def _cut(self, view: FrameView, x: Array) -> tuple[Grid, Array]:
        """The bands that rows have. Those of several cuts are crossed."""
        cuts = list({part.label: part for part in self.parts if isinstance(part, Cut)}.values())
        bands = [cut.pieces.at(cut.values(view, None))[0] for cut in cuts]
        codes = reduce(np.add, bands)  # all rise with the column, so no two crossings share a sum
        rows = np.full(codes.max() + 1, -1)
        rows[codes] = np.arange(len(codes))
        places, rows = np.cumsum(rows >= 0) - 1, rows[rows >= 0]
        names = [np.array(cut.band_names())[own[rows]] for cut, own in zip(cuts, bands, strict=True)]
        return Grid(list(map(" and ".join, zip(*names, strict=True))), x[rows].tolist(), 0), places[codes]


def _bands(x: Array, weights: Array, count: int) -> tuple[Grid, Array]:
    """Bands of about equal weight, each shown at its mean."""
    edges = equal_edges(x, weights, count)
    codes = edges.searchsorted(x, "right")
    ends = [f"{end:.6g}" for end in (x.min(), *edges, x.max())]
    labels = [f"[{low}, {high})" for low, high in pairwise(ends[:-1])]
    means = np.bincount(codes, weights * x) / np.bincount(codes, weights)
    return Grid([*labels, f"[{ends[-2]}, {ends[-1]}]"], means.tolist(), None), codes


def equal_edges(x: Array, weights: Array, count: int) -> Array:
    """The lower ends of bands of about equal weight, but for the first. Ties may leave fewer."""
    rows = np.flatnonzero(weights)
    if len(rows) > QUANTILE_SAMPLE:
        rows = np.random.default_rng(0).choice(rows, QUANTILE_SAMPLE)
    rows = rows[np.argsort(x[rows])]
    below = np.cumsum(weights[rows])
    ends = below.searchsorted(below[-1] * np.arange(count) / count, "right")
    return np.unique(x[rows[ends]])[1:]


def variables_of(schema: Schema) -> dict[Key, Variable]:
    """In the order in which the terms first read them."""
    found: dict[Key, Variable] = {}
    for term, place in zip(schema.terms, schema.places, strict=True):
        if isinstance(term, Numeric):
            for key, column in zip(term.columns, place, strict=True):
                found[key] = Variable(key, found[key].terms if key in found else [], column)
        elif isinstance(term, Hashed):
            raise ValueError(
                "Hashed levels share their coefficients, so they have no effects of their own to show."
            )
        elif not term.is_columnwise:
            for key in term.inputs:
                found.setdefault(key, Variable(key, [], None)).terms.append(term)
    return found


def named(variables: dict[Key, Variable], names: Any) -> list[Variable]:
    """The variables that the user has named."""
    by_name = {variable.name: variable for variable in variables.values()}
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in by_name]:
        raise ValueError(f"The model reads no column {unknown[0]!r}. It has {list(by_name)[:20]}.")
    return [by_name[name] for name in names]
