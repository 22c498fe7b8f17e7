"""A copy of a design that lies by columns, for coordinate descent."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.moments import moments
from fastglm.design.observations import Observations

LANES = 8  # of the widest vector
FEW_ROWS = 16  # that show how far a column's values usually lie from its centre


class PackedColumns:
    """[1 X] less `means`: the rows of `dense`, then the CSC `values`, `rows` and `starts`, times `scales`.

    `order` says which column of [1 X] each of those is. With an intercept, the dense columns are centred, and
    so a sparse column that is mostly non-zero joins them.
    """

    def __init__(self, rows: Observations, fit_intercept: bool) -> None:
        self.source, design, n_dense = rows, rows.design, rows.design.n_dense
        sparse = by_columns(design)
        is_full = np.diff(sparse.indptr) > rows.n_rows / 2
        full, thin = np.flatnonzero(is_full), np.flatnonzero(~is_full)
        self.order = np.r_[: 1 + n_dense, 1 + n_dense + full, 1 + n_dense + thin].astype(np.int64)
        self.dense = _aligned(1 + n_dense + len(full), rows.n_rows)
        self.dense[0, : rows.n_rows] = fit_intercept
        self.means, self.scales = np.zeros(len(self.order)), np.ones(len(self.order))
        if n_dense:
            self._pack(Design(design.dense, None, design.picks), 1, rows.weights, fit_intercept)
        if len(full):
            self._pack(Design(sparse[:, full].toarray()), 1 + n_dense, rows.weights, fit_intercept)
            sparse = sparse[:, thin]
        counts = np.diff(sparse.indptr)
        largest = np.maximum.reduceat(abs(sparse.data), sparse.indptr[:-1][counts > 0])
        self.scales[len(self.dense) :][counts > 0] = largest = np.where(largest > 0, largest, 1)
        self.values = (sparse.data / largest.repeat(counts[counts > 0])).astype(np.float32)
        self.rows, self.starts = sparse.indices.astype(np.uint32), sparse.indptr.astype(np.int64)

    def _pack(self, part: Design, first: int, weights: Array | None, centred: bool) -> None:
        """Store dense columns with a mean square near 1, which float32 can hold whatever their units."""
        places, rows = (
            slice(first, first + part.n_columns),
            Observations(part, np.zeros(part.n_rows), weights),
        )
        centre = rows.centre() * centred
        shifts, squares = moments(rows, centre)
        if not np.isfinite(squares).all():
            raise FloatingPointError("The sums of squares overflow: X is too large. Rescale it.")
        # A far-out row must not drag the mean so far from the others that float32 cannot tell them apart.
        some = rows.sample(FEW_ROWS).design
        typical = np.sort(abs(some.dense_rows(0, some.n_rows, centre)), axis=0)[2 * some.n_rows // 3]
        means = centre + centred * shifts.clip(-typical, typical)
        scales = np.sqrt(np.where(squares > 0, squares, 1))
        self.means[self.order[places]], self.scales[places] = means, scales
        kernel = partial(kernels.write_packed, part.matrix, means, scales, self.dense[places])
        for_rows(kernel, part.n_rows, part.n_columns)


def _aligned(n_columns: int, n_rows: int) -> Array:
    """Room for columns that start on whole vectors, and are filled up to them with zeros."""
    stride = -(-n_rows // LANES) * LANES
    room = np.empty(n_columns * stride + LANES, np.float32)
    dense = room[-room.ctypes.data // room.itemsize % LANES :][: n_columns * stride].reshape(n_columns, -1)
    dense[:, n_rows:] = 0
    return dense


def by_columns(design: Design) -> sp.csc_array:
    """The sparse part, with each entry stored once."""
    if design.sparse is None:
        return sp.csc_array((design.n_rows, 0))
    sparse = design.sparse if design.picks is None else design.csr[design.picks]
    sparse = sp.csc_array(sparse, dtype=np.float64, copy=True)
    sparse.sum_duplicates()
    return sparse
