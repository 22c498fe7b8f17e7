"""The design matrix of a table, put together from what its terms give."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.factored import Factored, block_diagonal
from fastglm.design.matrix import Design
from fastglm.design.schema.frames import FrameView
from fastglm.design.schema.joining import groups_to_join, joint_codes, members, n_combinations
from fastglm.design.schema.terms import Entries, Term

FEW_ROWS = 8  # as many as `Design.predictor` gives to the kernel at once
ENTRY_COST = 2.0  # nanoseconds to hash or look up an entry and write it
SPLINE_ENTRIES = 4  # in a row. The Gram kernel takes them as one vector if they come first.


class Encoding:
    """A table that has passed its terms' checks. Any range of its rows can be written without the GIL."""

    def __init__(self, terms: list[Term], offset: Term | None, view: FrameView, rows: Array | None) -> None:
        self.n_rows = view.n_rows
        self.dense = [column for term in terms if term.is_dense for column in term.encode(view, rows)]
        self.offset = offset.encode(view, rows)[0] if offset else None
        terms, encoded, parts = [term for term in terms if not term.is_dense], [], []
        self.bases: list[Any] = []
        for term in terms:
            encoded.append(own := term.encode(view, rows))
            basis = getattr(own[0], "basis", None) if own else None
            width = term.limit if basis is None else basis.shape[0]
            parts.append([_feature(part, width) if type(part) is Entries else part for part in own])
            self.bases.append(term.reserved if basis is None else basis)
        self.bases.append(sum(term.width - term.reserved for term in terms))
        widths = [basis if isinstance(basis, int) else basis.shape[0] for basis in self.bases]
        placed(parts, widths[:-1])
        self.width, self.n_features = sum(widths), sum(map(len, parts))
        splines_first = sorted(parts, key=lambda own: len(own) % SPLINE_ENTRIES > 0)
        self.writer = Writer([feature for own in splines_first for feature in own], self.width, view.n_rows)
        layout = zip(parts, encoded, accumulate(widths, initial=0), widths, strict=False)
        self._single = [(a[0], b[0], first, n) for a, b, first, n in layout if len(a) == 1 and not widths[-1]]

    def design(self, start: int = 0, stop: int | None = None) -> Design:
        """A range of rows is for one pass of a stream. The whole table is stored for many passes."""
        may_join = stop is None and not start
        stop = self.n_rows if stop is None else min(stop, self.n_rows)
        dense: Any = self.dense if stop - start == self.n_rows else [own[start:stop] for own in self.dense]
        dense, plain = dense or np.empty((stop - start, 0)), partial(self.writer.sparse, start, stop - start)
        if not (joined := may_join and self._joined()):
            design = Factored.of(Design(dense, plain() if self.width else None), self.bases)
        elif all(isinstance(basis, int) for basis in self.bases):
            design = Factored(Design(dense, joined[0]), joined[1], plain)
        else:
            design = Factored(Design(dense, joined[0]), joined[1] @ block_diagonal(self.bases))
        if self.offset is not None:
            design.offset = self.offset[start:stop]
        return design

    def _joined(self) -> tuple[Any, Any] | None:
        """The stored rows with small factors joined, and the matrix that turns them into the plain ones."""
        if not (groups := groups_to_join(self._single, self.n_rows, width := self.width)):
            return None
        left_out = [factor.feature for group in groups for factor in group]
        features = [feature for feature in self.writer.features if feature not in left_out]
        for group in groups:
            features.append(_feature(Entries(joint_codes(group), None), size := n_combinations(group)))
            features[-1].place(width, size, width + size)
            width += size
        rows = [sp.eye_array(self.width, format="csr"), *(members(group, self.width) for group in groups)]
        return Writer(features, width, self.n_rows).sparse(0, self.n_rows), sp.vstack(rows, "csr")


class Writer:
    """Makes CSR matrices of `width` columns, with the entries of each feature in each row."""

    def __init__(self, features: list[Any], width: int, n_rows: int) -> None:
        self.features, self.width, self.kernel = features, width, kernels.RowWriter(features, n_rows)

    def sparse(self, origin: int, n_rows: int) -> Any:
        writer, cost = self.kernel, ENTRY_COST * len(self.features)
        if writer.is_ragged:
            starts = np.zeros(n_rows + 1, np.int64)
            for_rows(partial(writer.count, starts[1:], origin), n_rows, cost)
            starts.cumsum(out=starts)
        else:
            starts = np.arange(n_rows + 1, dtype=np.int32 if n_rows * len(self.features) < 2**31 else int)
            starts *= len(self.features)
        size = int(starts[-1])
        starts = starts.astype(np.int32, copy=False) if size < 2**31 else starts
        # The allocator keeps one block for the next range of rows, where it would hand two back.
        n_words, dtype = (2 * size, np.float64) if writer.is_weighted else (size, np.float32)
        memory = np.empty((n_words + size + 1) // 2).view(np.int32)
        values, indices = memory[:n_words].view(dtype), memory[n_words : n_words + size]
        for_rows(partial(writer.write, values, indices, starts, origin), n_rows, ENTRY_COST * size / n_rows)
        return sp.csr_array((values, indices, starts), shape=(n_rows, self.width))


class FewRows(Design):
    """Rows with a column for each entry that they store, which was one of `columns`. Only for `predictor`."""

    dense = np.empty((1, 0))

    def __init__(self, matrix: "kernels.Matrix", n_rows: int, offset: Array | None) -> None:
        self.matrix, self.columns = kernels.narrowed(matrix)
        self.n_rows, self.n_columns, self.offset = n_rows, len(self.columns), offset

    @staticmethod
    def suit(design: Design) -> bool:
        return type(design) is Design and design.n_rows <= FEW_ROWS and design.picks is None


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
