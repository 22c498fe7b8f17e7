"""The term of `missing_numbers="indicator"`: a blank counts as 0, and gets a coefficient of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.schema.frames import FrameView, Key
from fastglm.design.schema.terms import Columnwise, Event, name_of


@dataclass(frozen=True)
class Blanks(Columnwise):
    """An indicator for each of `columns`. A schema with this term fills the blanks of all its numbers."""

    among: Sequence[Key] = field(default=(), compare=False, repr=False)  # all the numbers, until settled

    label = "missing numbers"

    def names(self) -> list[str]:
        return [f"{name_of(key)}[missing]" for key in self.columns]

    def learn(self, view: FrameView, rows: Array | None) -> Self:
        found = [key for key in self.columns if view.column(key).has_blanks]
        if rows is not None:
            found = [key for key in found if np.isnan(view.column(key).numbers()[rows]).any()]
        return replace(self, columns=found, among=self.columns)

    def learn_from_array(self, X: Design, rows: Array | None) -> Self:
        """`learn`, for columns that have no labels."""
        marks = _marks(X)
        found = np.unique((marks if rows is None else marks[rows]).indices)
        return replace(self, columns=found.tolist(), among=self.columns)

    def merge(self, other: Self) -> Self:
        among, found = self.among or other.among, {*self.columns, *other.columns}
        if len(columns := [key for key in among if key in found]) < len(found):
            raise ValueError("Some batches have column names and others do not.")
        return replace(self, columns=columns, among=among)

    def settle(self, drops_base: bool) -> Self:
        return replace(self, among=())

    def encode(self, view: FrameView, rows: Array | None) -> list["kernels.Feature"]:
        columns = map(view.column, self.columns)
        return [kernels.BlankFeature(own.cells, j) for j, own in enumerate(columns) if own.has_blanks]

    def event_fields(self, fills: bool) -> list["kernels.Field"]:
        return [kernels.BlankField(key, j) for j, key in enumerate(self.columns)]

    def at_event(self, event: Event) -> list[tuple[int, float]]:
        return []  # the term that reads a blank number has declined the row


def _marks(X: Design) -> sp.csr_array:
    """Ones where an array or a sparse matrix holds NaN."""
    if X.sparse is None:
        rows, columns = np.nonzero(np.isnan(X.dense))  # type: ignore[arg-type]
    else:
        found = np.flatnonzero(np.isnan(X.csr.data))
        rows, columns = X.csr.indptr.searchsorted(found, "right") - 1, X.csr.indices[found]
    marks = sp.csr_array((np.ones(len(rows), np.float32), (rows, columns)), (X.n_rows, X.n_columns))
    marks.data[:] = 1  # where an entry was stored twice
    return marks


def with_indicators(X: Design, positions: Sequence[int]) -> Design:
    """An array or a sparse matrix with 0 for NaN, followed by the indicators of some of its columns."""
    marks = _marks(X)
    indicators = marks if len(positions) == X.n_columns else marks[:, np.array(positions, np.intp)]
    if X.sparse is None:
        dense = np.where(np.isnan(X.dense), 0, X.dense) if marks.nnz else X.dense  # type: ignore[arg-type]
        return Design(dense, indicators if len(positions) else None)
    filled = sp.csr_array(X.without_duplicates().csr, copy=True)
    filled.data[np.isnan(filled.data)] = 0
    return Design(None, sp.hstack([filled, indicators], "csr"))
