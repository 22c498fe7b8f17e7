"""Some of a model's terms, encoded on rows whose columns are set to chosen values."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.schema import FrameView, Key, Numeric, Schema, Term
from fastglm.design.schema.columns import Column
from fastglm.design.schema.encoding import Encoding


class Chosen(Column):
    """A column whose row i has `values[codes[i]]`. Without codes, the values are its numbers."""

    kind, is_factorized, has_blanks = "chosen", True, False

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
                own = [
                    (Numeric([key]), [j]) for key, j in zip(term.columns, place, strict=True) if key in keys
                ]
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
        return sp.csr_array(
            (own.data, 1 + self.columns[own.indices], own.indptr), (view.n_rows, 1 + n_columns)
        )
