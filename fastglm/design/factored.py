"""A design whose sparse part is the product of a thin matrix and a small one (Li and Wood 2020).

A row of the thin one holds only the index of a value, or the few B-splines that are not zero. The small one
turns those into the model's columns. Passes read the thin one, and their sums are multiplied afterwards.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design


class Factored(Design):
    """`[inner.dense, inner.sparse @ basis]`. Reading `sparse` or `matrix` makes that product, once."""

    def __init__(self, inner: Design, basis: sp.csr_array, product: Callable[[], Any] | None = None) -> None:
        """`product` gives the sparse part over all stored rows, if something quicker than multiplying can."""
        self.inner, self.basis, self._product = inner, basis, product
        self.dense, self.picks = inner.dense, inner.picks
        self.n_rows, self.n_dense = inner.n_rows, inner.n_dense
        self.n_columns = inner.n_dense + basis.shape[1]

    @classmethod
    def of(cls, inner: Design, bases: Sequence[sp.csr_array | int]) -> Design:
        """With a basis for each run of sparse columns, or the length of a run that stays as it is."""
        if all(isinstance(basis, int) for basis in bases):
            return inner
        return cls(inner, block_diagonal(bases))

    def __reduce__(self) -> tuple[Any, ...]:
        return Factored, (self.inner, self.basis)

    @cached_property
    def sparse(self) -> Any:  # type: ignore[override]
        return self._product() if self._product else self.inner.csr @ self.basis

    @property
    def nonzeros_a_row(self) -> float:
        return self.inner.nonzeros_a_row

    def inner_coef(self, coef: Array) -> Array:
        """The coefficients that give `inner` the same predictor. Any rows before the sparse ones stay."""
        first = len(coef) - self.basis.shape[1]
        return np.concatenate([coef[:first], self.basis @ coef[first:]])

    def outer_sums(self, sums: Array) -> Array:
        """X'v from `inner`'s, along the first axis."""
        first, flat = len(sums) - self.basis.shape[0], sums.reshape(len(sums), -1)
        return np.concatenate([flat[:first], self._transposed @ flat[first:]]).reshape(-1, *sums.shape[1:])

    @cached_property
    def _transposed(self) -> sp.csr_array:
        return self.basis.T.tocsr()

    def predictor(
        self, coef: Array, intercept: Array, offset: Array | None = None, response: int = kernels.IDENTITY
    ) -> Array:
        if len(coef) != self.n_columns:
            raise ValueError("The shapes of coef_ and intercept_ do not fit the columns of X.")
        return self.inner.predictor(self.inner_coef(coef), intercept, offset, response)

    def transposed_product(self, values: Array, centre: Array | None = None) -> Array:
        return self.outer_sums(self.inner.transposed_product(values, centre))

    def dense_rows(self, start: int, stop: int, centre: Array | None = None) -> Array:
        rows = np.arange(start, min(stop, self.n_rows))
        rest = (self.inner.csr[rows if self.picks is None else self.picks[rows]] @ self.basis).toarray()
        if not self.n_dense:
            return rest
        return np.hstack([Design(self.dense, None, self.picks).dense_rows(start, stop, centre), rest])

    def extents(self) -> Array:
        """Those of a spline's column are its coefficients', which may lie a little further out."""
        extents, entries = self.inner.extents(), self.basis.tocoo()
        products = extents[:, self.n_dense + entries.row] * entries.data
        low, high = sparse = np.zeros((2, self.basis.shape[1]))
        np.minimum.at(low, entries.col, products.min(axis=0))
        np.maximum.at(high, entries.col, products.max(axis=0))
        return np.hstack([extents[:, : self.n_dense], sparse])

    def centre(self) -> Array:
        return np.r_[Design(self.dense, None, self.picks).centre(), np.zeros(self.basis.shape[1])]

    def with_sparse_centred(self, centre: Array) -> Design:
        return super().with_sparse_centred(centre) if centre[self.n_dense :].any() else self

    def take(self, rows: Array) -> Design:
        return Factored(self.inner.take(rows), self.basis, lambda: self.sparse)

    def without_duplicates(self) -> Design:
        return self  # SciPy's product has none


def block_diagonal(blocks: Sequence[sp.csr_array | int]) -> sp.csr_array:
    """SciPy's `block_diag` takes a millisecond, which is long beside the prediction of a few rows."""
    values, columns, lengths, width = [], [], [np.zeros(1, int)], 0
    for block in blocks:
        if isinstance(block, int):
            own = np.ones(block), np.arange(block), np.ones(block, int), block
        else:
            own = block.data, block.indices, np.diff(block.indptr), block.shape[1]
        values.append(own[0])
        columns.append(width + own[1])
        lengths.append(own[2])
        width += own[3]
    starts = np.concatenate(lengths).cumsum()
    return sp.csr_array((np.concatenate(values), np.concatenate(columns), starts), (len(starts) - 1, width))
