"""One matrix in every storage that users bring."""

import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse as sp


def wide_indices(X):
    X = sp.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def unsorted(X):
    flipped = sp.csr_array(X[:, ::-1])
    return sp.csr_array((flipped.data, X.shape[1] - 1 - flipped.indices, flipped.indptr), shape=X.shape)


def duplicated(X):
    X = sp.csr_array(X)
    return sp.csr_array((np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), 2 * X.indptr), shape=X.shape)


def strided_values(X):
    X = sp.csr_array(X)
    X.data = np.repeat(X.data, 2)[::2]
    return X


def memory_map(X):
    with tempfile.TemporaryFile() as file:
        X.tofile(file)
        file.flush()
        return np.memmap(file, X.dtype, "r", shape=X.shape)


def named(X):
    return {f"c{j}": column.copy() for j, column in enumerate(X.T)}


# Each keeps the values of a matrix that float32 can hold exactly.
STORAGES = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "float32": lambda X: X.astype(np.float32),
    "float32 columns": lambda X: np.asfortranarray(X, np.float32),
    "strided": lambda X: np.repeat(np.repeat(X, 2, 0), 2, 1)[::2, ::2],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda X: X.astype(">f8"),
    "memory map": memory_map,
    "lists": lambda X: X.tolist(),
    "csr": sp.csr_array,
    "csr matrix float32": lambda X: sp.csr_matrix(X, dtype=np.float32),
    "csc": sp.csc_array,
    "coo": sp.coo_array,
    "64-bit indices": wide_indices,
    "unsorted": unsorted,
    "strided values": strided_values,
    "duplicated": duplicated,
    "pandas": lambda X: pd.DataFrame(named(X)),
    "polars": lambda X: pl.DataFrame(named(X)),
    "arrow": lambda X: pa.table(named(X)),
}


def patchy(rng, n_rows, n_columns, density=0.6):
    """A matrix with zeros in it, whose values float32 holds exactly."""
    X = rng.standard_normal((n_rows, n_columns)).astype(np.float32).astype(float)
    return X * (rng.random(X.shape) < density)
