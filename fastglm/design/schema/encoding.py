"""The design matrix of a table, put together from what its terms give."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.factored import Factored
from fastglm.design.matrix import Design
from fastglm.design.schema.terms import Entries, Term
from fastglm.design.schema.view import FrameView

ENTRY_COST = 2.0  # nanoseconds to hash or look up an entry and write it


class Encoding:
    """A table that has passed its terms' checks. Any range of its rows can be written without the GIL."""

    def __init__(self, terms: list[Term], offset: Term | None, view: FrameView, rows: Array | None) -> None:
        self.n_rows = view.n_rows
        self.dense = [column for term in terms if term.is_dense for column in term.encode(view, rows)]
        self.offset = offset.encode(view, rows)[0] if offset else None
        terms, parts = [term for term in terms if not term.is_dense], []
        self.bases: list[Any] = []
        for term in terms:
            own = term.encode(view, rows)
            basis = getattr(own[0], "basis", None) if own else None
            width = term.limit if basis is None else basis.shape[0]
            parts.append([_feature(part, width) if type(part) is Entries else part for part in own])
            self.bases.append(term.reserved if basis is None else basis)
        self.bases.append(sum(term.width - term.reserved for term in terms))
        widths = [basis if isinstance(basis, int) else basis.shape[0] for basis in self.bases]
        features, self.width = placed(parts, widths[:-1]), sum(widths)
        self.n_features, self.writer = len(features), kernels.RowWriter(features, view.n_rows)

    def design(self, start: int = 0, stop: int | None = None) -> Design:
        stop = self.n_rows if stop is None else min(stop, self.n_rows)
        dense = self.dense if stop - start == self.n_rows else [column[start:stop] for column in self.dense]
        sparse = self._sparse(start, stop - start) if self.width else None
        design = Factored.of(Design(dense or np.empty((stop - start, 0)), sparse), self.bases)
        if self.offset is not None:
            design.offset = self.offset[start:stop]
        return design

    def _sparse(self, origin: int, n_rows: int) -> Any:
        writer, cost = self.writer, ENTRY_COST * self.n_features
        if writer.is_ragged:
            starts = np.zeros(n_rows + 1, np.int64)
            for_rows(partial(writer.count, starts[1:], origin), n_rows, cost)
            starts.cumsum(out=starts)
        else:
            starts = np.arange(n_rows + 1) * self.n_features
        size = int(starts[-1])
        starts = starts.astype(np.int32) if size < 2**31 else starts
        # The allocator keeps one block for the next range of rows, where it would hand two back.
        n_words, dtype = (2 * size, np.float64) if writer.is_weighted else (size, np.float32)
        memory = np.empty((n_words + size + 1) // 2).view(np.int32)
        values, indices = memory[:n_words].view(dtype), memory[n_words : n_words + size]
        for_rows(partial(writer.write, values, indices, starts, origin), n_rows, ENTRY_COST * size / n_rows)
        return sp.csr_array((values, indices, starts), shape=(n_rows, self.width))


class Event(Design):
    """One row that only the kernels can read. It serves for `predictor` alone."""

    dense = np.empty((1, 0))

    def __init__(self, matrix: "kernels.Matrix", n_columns: int) -> None:
        self.matrix, self.n_rows, self.n_columns = matrix, 1, n_columns


def placed(parts: Sequence[Sequence[Any]], widths: list[int]) -> list[Any]:
    """Tell each term's features or fields where its columns start, and where those of later levels do."""
    first, end = 0, sum(widths)
    for own, width in zip(parts, widths, strict=True):
        for part in own:
            part.place(first, width, end)
        first += width
    return [part for own in parts for part in own]


def _feature(entries: Entries, width: int) -> "kernels.Feature":
    codes, table, values, scales, _ = entries
    return kernels.CodedFeature(
        width,
        np.ascontiguousarray(codes),
        None if table is None else np.ascontiguousarray(table, np.int32),
        None if values is None else np.ascontiguousarray(values, np.float64),
        None if scales is None else np.ascontiguousarray(scales, np.float64),
    )
