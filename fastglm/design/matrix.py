"""The design matrix: a view of dense columns followed by sparse ones."""

from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._threads import for_rows, sum_rows
from fastglm._typing import Array

NARROW = 1e-3  # the usual range of a sparse column, over its typical value, at which it is centred


class Design:
    """Rows of X, read in place.

    `dense` is a `readable` 2-D array or a list of such columns, and `sparse` has passed `checked_sparse`.
    `picks` are the stored rows that are in view, or `None` for all.
    """

    offset: Array | None = None  # what a formula's offset() adds to each predictor; views do not carry it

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

    def row_cost(self, n_outputs: int = 1) -> float:
        """Rough nanoseconds to multiply a row by the coefficients."""
        return 2 + n_outputs + (0.15 * self.n_dense + 0.7 * self.nonzeros_a_row) * (1 + n_outputs // 8)

    def predictor(
        self, coef: Array, intercept: Array, offset: Array | None = None, response: int = kernels.IDENTITY
    ) -> Array:
        """`response(X @ coef + intercept + offset)`, with a column for each output.

        `coef` is C-contiguous with a row for each column of X. `response` is the code of a link or of a
        kind of class probability. A NaN or infinity in X raises FloatingPointError.
        """
        n_outputs = len(intercept)
        if self.dense is None and self._lies_by_columns() and coef.shape == (self.n_columns, n_outputs):
            z = Design(sparse=self.sparse.T).transposed_product(coef)  # cheaper than turning X round
            z += intercept if offset is None else intercept + offset.reshape(z.shape)
            if response == kernels.IDENTITY and kernels.all_finite(z.ravel()):
                return z
            return Design(np.empty((self.n_rows, 0))).predictor(coef[:0], np.zeros(n_outputs), z, response)
        out = np.empty((self.n_rows, kernels.response_width(response, n_outputs)))
        if self.n_rows <= 8:
            kernels.predict(self.matrix, coef, intercept, offset, response, out, 0, self.n_rows)
        else:
            kernel = partial(kernels.predict, self.matrix, coef, intercept, offset, response, out)
            least_rows = 256 if self.matrix.has_plain_columns else 1 if n_outputs == 1 else 48
            for_rows(kernel, self.n_rows, self.row_cost(n_outputs), least_rows)
        return out

    def times(self, coef: Array) -> Array:
        """X @ coef by the kernels, since the threads of BLAS would go on spinning beside the next one."""
        return self.predictor(np.ascontiguousarray(coef), np.zeros(coef.shape[1]))

    def _lies_by_columns(self) -> bool:
        return self.sparse.format == "csc" and self.picks is None and "csr" not in vars(self)

    def transposed_product(self, values: Array, centre: Array | None = None) -> Array:
        """X' values, for `values` with a row for each of X's, and with `centre` taken from dense columns."""
        width = values.shape[1]
        kernel = partial(kernels.add_transposed_product, self.matrix, centre, np.ascontiguousarray(values))
        sums = sum_rows(kernel, (1 + self.n_columns) * width, self.n_rows, self.row_cost(width))
        return sums[width:].reshape(-1, width)

    def dense_rows(self, start: int, stop: int, centre: Array | None = None) -> Array:
        """A float64 copy of some rows, less `centre` in the dense columns."""
        out = np.empty((min(stop, self.n_rows) - start, self.n_columns))
        if out.size:
            kernels.write_dense(self.matrix, centre, start, out)
        return out

    def row_products(self, centre: Array) -> Array:
        """X X', with `centre` taken from the dense columns."""
        n_rows, kernel = self.n_rows, partial(kernels.add_row_products, self.matrix, centre)
        products = sum_rows(kernel, n_rows**2, self.n_dense, 0.01 * n_rows**2 + n_rows, n_rows // 96)
        kernels.mirror_lower(products := products.reshape(n_rows, n_rows))
        if self.sparse is not None:
            rows = slice(None) if self.picks is None else self.picks
            sparse = sp.csr_array(self.csr[rows], dtype=np.float64)
            products += (sparse @ sparse.T).toarray()
        return products

    def row_lengths(self) -> Array:
        """The count of the numbers that each row stores."""
        if self.sparse is None:
            return np.full(self.n_rows, self.n_dense)
        lengths = self.n_dense + np.diff(self.csr.indptr)
        return lengths if self.picks is None else lengths[self.picks]

    def extents(self) -> Array:
        """The lowest and highest value of each column, as two rows. A sparse column's range includes 0."""
        found: list[Array] = []

        def of_rows(start: int, stop: int) -> None:
            found.append(out := np.zeros((2, self.n_columns)))
            out[0, : self.n_dense], out[1, : self.n_dense] = np.inf, -np.inf
            kernels.write_extents(self.matrix, out[0], out[1], start, stop)

        is_narrow = self.n_columns < self.n_rows / 8  # else each part's extents would cost more than its rows
        for_rows(of_rows, self.n_rows, self.row_cost() * is_narrow, 1 + 4 * self.n_columns)
        low, high = extents = found.pop()
        for other in found:
            np.minimum(low, other[0], out=low)
            np.maximum(high, other[1], out=high)
        return extents

    def centre(self) -> Array:
        """A typical value of each column, which outliers do not move. Subtracting it keeps sums accurate.

        A sparse column gets 0, unless it lies so far from 0 that its variation would be lost.
        """
        centre = np.zeros(self.n_columns)
        kernels.write_ninther(self.matrix, centre)
        if self.sparse is not None:
            X, rows = self.csr, np.arange(1, 18, 2) * self.n_rows // 18
            rows = rows if self.picks is None else self.picks[rows]
            span = slice(X.indptr[rows[4]], X.indptr[rows[4] + 1])  # such a column is in every row
            values = X.data[span]
            if len(columns := np.unique(X.indices[span][(values != 0) & (values != 1)])):
                low, middle, high = np.sort(X[rows][:, columns].toarray(), axis=0)[[1, 4, 7]]
                far = high - low < NARROW * abs(middle)
                centre[self.n_dense + columns[far]] = middle[far]
        return centre

    def with_sparse_centred(self, centre: Array) -> "Design":
        """The design less `centre` in its sparse part: a copy, in the rare case that this changes it."""
        if self.sparse is None or not centre[self.n_dense :].any():
            return self
        shift = sp.csr_array(np.ones((self.sparse.shape[0], 1))) @ sp.csr_array(centre[None, self.n_dense :])
        return Design(self.dense, sp.csr_array(self.csr, dtype=np.float64) - shift, self.picks)

    def take(self, rows: Array) -> "Design":
        """A view of some rows. Kernels read ascending runs fastest."""
        rows = np.ascontiguousarray(rows, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.n_rows:
            raise ValueError(f"Row numbers must lie between 0 and {self.n_rows - 1}.")
        sparse = None if self.sparse is None else self.csr
        return Design(self.dense, sparse, rows if self.picks is None else self.picks[rows])

    def without_duplicates(self) -> "Design":
        """The same matrix with one non-zero at most for each entry, for loops that are not linear in X."""
        X, found = self.sparse, []
        if X is None:
            return self

        def scan(start: int, stop: int) -> None:
            if (first := kernels.merge_duplicates(X.indices, X.indptr[start : stop + 1], None)) >= 0:
                found.append(X.indptr[start + first : stop + 1])

        count = len(X.indptr) - 1
        for_rows(scan, count, 2 + 0.2 * len(X.indices) / max(count, 1))
        if not found:
            return self
        merged = copy(X)
        merged.data = X.data.astype(np.float64)
        for starts in found:
            kernels.merge_duplicates(X.indices, starts, merged.data)
        return Design(self.dense, merged, self.picks)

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
