"""Users' arrays and sparse matrices, made safe for the kernels to read."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
INDICES = (np.dtype(np.int32), np.dtype(np.int64))


def readable(numbers: Array) -> Array:
    """`numbers` itself if the kernels can read it in place, else a float64 copy."""
    if numbers.dtype in FLOATS and numbers.flags.aligned:
        return numbers
    if numbers.size < 2**18 or numbers.dtype.kind not in "biuf":
        return numbers.astype(np.float64)
    copy = np.empty_like(numbers, np.float64, subok=False)
    source, target = (numbers.T, copy.T) if copy.flags.f_contiguous else (numbers, copy)
    for_rows(lambda a, b: np.copyto(target[a:b], source[a:b]), len(source), source.size / len(source))
    return copy


def all_finite(numbers: Array) -> bool:
    """Of a contiguous float64 vector."""
    found: list[bool] = []
    for_rows(lambda a, b: found.append(kernels.all_finite(numbers[a:b])), len(numbers), 0.2)
    return all(found)


def checked_sparse(X: Any) -> Any:
    """A CSR or CSC matrix that is safe to follow: X itself where possible. X is never changed."""
    if X.ndim != 2:
        raise ValueError(f"X must have rows and columns, but its shape is {X.shape}. Reshape your data.")
    if X.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    if X.format not in ("csr", "csc"):
        X = _checked_entries(X).tocsr()
    values, indices, starts = _checked_arrays(X.data, X, *(X.shape if X.format == "csr" else X.shape[::-1]))
    count = starts[-1]  # some of SciPy's loops would follow entries beyond it, which are unchecked
    is_same = values is X.data and indices is X.indices and starts is X.indptr
    if is_same and len(values) == len(indices) == count:
        return X
    return type(X)((values[:count], indices[:count], starts), shape=X.shape)


def _checked_arrays(values: Array, X: Any, n_major: int, n_minor: int) -> tuple[Array, Array, Array]:
    if values.ndim != 1:
        raise ValueError("X is a broken sparse matrix: its data must be a vector.")
    values = np.ascontiguousarray(readable(values))
    indices, starts = _as_indices(X.indices), _as_indices(X.indptr)
    kernels.check_compressed(values, indices, starts, n_major, n_minor, for_rows)
    return values, indices, starts


def _as_indices(indices: Array) -> Array:
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise ValueError("X is a broken sparse matrix: its indices and indptr must be vectors of integers.")
    is_readable = indices.dtype in INDICES and indices.flags.c_contiguous and indices.flags.aligned
    return indices if is_readable else indices.astype(np.int64)


def _checked_entries(X: Any) -> Any:
    """Another format as COO. SciPy's conversions trust their input, and its constructors check it."""
    if X.format == "bsr":
        if X.data.ndim != 3 or 0 in X.blocksize:
            raise ValueError("X is a broken sparse matrix: its data must be an array of blocks.")
        n_major, n_minor = np.floor_divide(X.shape, X.blocksize)
        _, indices, starts = _checked_arrays(X.data[:, 0, 0], X, n_major, n_minor)
        X = sp.bsr_array((X.data, indices, starts), shape=X.shape, dtype=np.float64)
    elif X.format == "dia":
        X = sp.dia_array((X.data, X.offsets), shape=X.shape, dtype=np.float64)
        inside = (-X.shape[0] < X.offsets) & (X.offsets < X.shape[1])
        X = sp.dia_array((X.data[inside], X.offsets[inside]), shape=X.shape)
    elif X.format == "lil" and list(map(len, X.rows)) != list(map(len, X.data)):
        raise ValueError("X is a broken sparse matrix: its rows and its data differ in length.")
    X = X if X.format == "coo" else X.tocoo()
    return sp.coo_array((readable(X.data), (X.row, X.col)), shape=X.shape)
