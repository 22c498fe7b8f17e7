"""The design matrix: a view of dense columns followed by sparse ones."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._typing import Array

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
INDICES = (np.dtype(np.int32), np.dtype(np.int64))


def readable(numbers: Array) -> Array:
    """`numbers` itself if the kernels can read it in place, else a float64 copy."""
    return numbers if numbers.dtype in FLOATS and numbers.flags.aligned else numbers.astype(np.float64)


def checked_sparse(X: Any) -> Any:
    """A CSR or CSC matrix that is safe to follow: X itself where possible. X is never changed."""
    if X.ndim != 2:
        raise ValueError(f"X must have rows and columns, but its shape is {X.shape}. Reshape your data.")
    if X.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    if X.format not in ("csr", "csc"):
        if X.format == "bsr":
            X.copy().check_format(full_check=True)
        X = sp.coo_array(X).tocsr()  # the constructor checks the coordinates
    values = readable(X.data)
    indices, starts = _as_indices(X.indices), _as_indices(X.indptr)
    kernels.check_compressed(values, indices, starts, *(X.shape if X.format == "csr" else X.shape[::-1]))
    if values is X.data and indices is X.indices and starts is X.indptr:
        return X
    return type(X)((values, indices, starts), shape=X.shape)


def _as_indices(indices: Array) -> Array:
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise ValueError("X is a broken sparse matrix: its indices and indptr must be vectors of integers.")
    return indices if indices.dtype in INDICES and indices.flags.c_contiguous else indices.astype(np.int64)


class Design:
    """Rows of X, read in place.

    `dense` is a `readable` 2-D array or a list of such columns, and `sparse` has passed `checked_sparse`.
    `picks` are the stored rows that are in view, or `None` for all.
    """

    def __init__(
        self, dense: Array | list[Array] | None = None, sparse: Any = None, picks: Array | None = None
    ) -> None:
        self.dense, self.sparse, self.picks = dense, sparse, picks
        n_stored, self.n_dense, n_sparse = 0, 0, 0
        if sparse is not None:
            n_stored, n_sparse = sparse.shape
        if dense is not None:
            n_stored, self.n_dense = (len(dense[0]), len(dense)) if isinstance(dense, list) else dense.shape
        self.n_rows: int = n_stored if picks is None else len(picks)
        self.n_columns: int = self.n_dense + n_sparse

    def __reduce__(self) -> tuple[Any, ...]:
        return Design, (self.dense, self.sparse, self.picks)

    @cached_property
    def csr(self) -> Any:
        """The sparse part by rows: a conversion, made once, if it came by columns."""
        return self.sparse.tocsr()

    @cached_property
    def matrix(self) -> "kernels.Matrix":
        """What the kernels take."""
        csr = None
        if self.sparse is not None:
            csr = self.csr.data, self.csr.indices, self.csr.indptr, self.n_columns - self.n_dense
        return kernels.Matrix(self.n_rows, self.dense, csr, self.picks)

    @property
    def nonzeros_a_row(self) -> float:
        """The mean count of values that the sparse part stores."""
        return 0.0 if self.sparse is None else self.sparse.nnz / max(self.sparse.shape[0], 1)

    def take(self, rows: Array) -> "Design":
        """A view of some rows. Kernels read ascending runs fastest."""
        rows = np.ascontiguousarray(rows, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.n_rows:
            raise ValueError(f"Row numbers must lie between 0 and {self.n_rows - 1}.")
        sparse = None if self.sparse is None else self.csr
        return Design(self.dense, sparse, rows if self.picks is None else self.picks[rows])

    def without_duplicates(self) -> Self:
        """The same matrix with each sparse entry stored once, for loops that are not linear in X."""
        X = self.sparse
        if X is None or not kernels.has_duplicates(X.indices, X.indptr, max(X.shape)):
            return self
        summed = X.astype(np.float64, copy=True)
        summed.has_canonical_format = summed.has_sorted_indices = False
        summed.sum_duplicates()
        return type(self)(self.dense, summed, self.picks)

    def dense_column(self, j: int) -> Array:
        """Column j of the dense part, over all stored rows."""
        assert self.dense is not None
        return self.dense[j] if isinstance(self.dense, list) else self.dense[:, j]

    def find_non_finite(self) -> tuple[int, float] | None:
        """A column that holds NaN or infinity, and that value. Slow: call it once a sum has gone wrong."""
        parts = [(self.dense_column(j), j) for j in range(self.n_dense)]
        if self.sparse is not None:
            parts.append((self.csr.data[: self.csr.nnz], -1))
        for values, j in parts:
            if len(bad := np.flatnonzero(~np.isfinite(values))):
                return j if j >= 0 else self.n_dense + int(self.csr.indices[bad[0]]), float(values[bad[0]])
        return None
