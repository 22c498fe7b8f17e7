"""Working sets: a few columns of a design, and the product that tells which columns to take."""

from functools import partial
from typing import Any, TypeGuard

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.factored import Factored
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations


def select_columns(design: Design, columns: Array) -> Design:
    """A copy of some columns, given in ascending order, laid out for quick passes."""
    n_dense = int(np.searchsorted(columns, design.n_dense))
    if isinstance(design, Factored) and len(columns) - n_dense > design.basis.shape[1] / 2:
        kept, inner = [design.dense_column(j) for j in columns[:n_dense].tolist()], design.inner
        thin = Design(kept or None, inner.sparse, inner.picks)  # the product would be longer than this
        return Factored(thin, design.basis[:, columns[n_dense:] - design.n_dense])
    dense, sparse = _select_dense(design, columns[:n_dense]), None
    if n_dense < len(columns):
        sparse = design.sparse[:, columns[n_dense:] - design.n_dense]
        sparse = sparse if design.picks is None else sparse.tocsr()[design.picks]
    return Design(dense if n_dense or sparse is None else None, sparse)


def _select_dense(design: Design, columns: Array) -> Array:
    X, picks = design.dense, design.picks
    if not len(columns):
        return np.empty((design.n_rows, 0))
    if lies_by_rows(X) and X.flags.c_contiguous and picks is None:
        out = np.empty((design.n_rows, len(columns)), X.dtype)
        for_rows(lambda a, b: X[a:b].take(columns, 1, out[a:b], "clip"), len(out), 2 * len(columns))
    else:
        out = np.empty((design.n_rows, len(columns)))
        view = Design([design.dense_column(j) for j in columns.tolist()], None, picks).matrix
        for_rows(lambda a, b: kernels.write_dense(view, None, a, out[a:b]), len(out), len(columns))
    return out


def lies_by_rows(dense: Any) -> TypeGuard[Array]:
    return isinstance(dense, np.ndarray) and dense.strides[1] == dense.itemsize


def is_worth_copying(design: Design) -> bool:
    """Whether a copy of every column is small, and much quicker to read than the dense part as it lies."""
    return not lies_by_rows(design.dense) and 0 < design.n_rows * design.n_dense <= 2**24


def _selected(columns: Array, block: Observations) -> Observations:
    return Observations(select_columns(block.design, columns), block.y, block.weights, block.offset)


def selector(columns: Array) -> "partial[Observations]":
    """The change that keeps only these columns of a block."""
    return partial(_selected, columns)


def transposed_times(design: Design, values: Array) -> Array:
    """X' values, in one pass. A part that lies by columns is read as the rows of its transpose."""
    width, parts = values.shape[1], []
    for part in Design(design.dense, None, design.picks), Design(None, design.sparse, design.picks):
        if not part.n_columns:
            continue
        if (turned := _turned(part)) is not None:
            stored = values
            if design.picks is not None:
                stored = np.zeros((turned.n_columns, width))
                np.add.at(stored, design.picks, values)
            parts.append(turned.predictor(np.ascontiguousarray(stored), np.zeros(width)))
        else:
            parts.append(part.transposed_product(values))
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=None)).reshape(-1, width)


def _turned(part: Design) -> Design | None:
    """The transpose of a dense or sparse part, if its columns are contiguous and short enough as rows."""
    if part.sparse is not None:
        return Design(sparse=part.sparse.T) if part.sparse.format == "csc" else None
    X = part.dense
    return (
        Design(X.T) if isinstance(X, np.ndarray) and X.strides[0] == X.itemsize and len(X) <= 2**14 else None
    )


def absolute_sums(design: Design) -> Array:
    """At least the sum of the absolute values in each column; infinity for a dense one."""
    X = design.sparse
    sizes = Design(None, type(X)((abs(X.data), X.indices, X.indptr), shape=X.shape), design.picks)
    sums = transposed_times(sizes, np.ones((design.n_rows, 1)))
    return np.r_[np.full(design.n_dense, np.inf), sums.ravel()]
