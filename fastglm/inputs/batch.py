"""X with its y, weights and offset: the one reader for fits in memory, streams, batches and Dask."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from narwhals.dependencies import is_pandas_dataframe

from fastglm._kernels import kernels
from fastglm._typing import Array, Data, Table
from fastglm.design.matrix import Design
from fastglm.design.schema import FrameView, Schema, Term
from fastglm.design.schema.columns import read_objects
from fastglm.inputs.tables import open_table
from fastglm.inputs.targets import read_array, read_numbers, read_weights

SPOTS = 32  # rows of a batch that show whether it has been written over
MIXER = np.uint64(0x9E3779B97F4A7C15)


def open_rows(data: Data, response: Term | None = None) -> tuple[Design | FrameView, Any, Array | None]:
    """The table, its y (which `response` may take from it) and its checked weights, known to be in step."""
    X, y, sample_weight, offset = data
    table = open_table(X)
    if not isinstance(table, Design):
        y = [y] if isinstance(X, Mapping) and np.isscalar(y) else y
        refuse_other_order(X, y=y, sample_weight=sample_weight, offset=offset)
    return table, read_response(response, table, y), read_weights(sample_weight, table.n_rows, is_chunk=True)


def read_response(response: Term | None, table: Design | FrameView, y: Any) -> Any:
    """The y that was passed, or else the formula's left side."""
    if response is None:
        return y
    is_column = list(response.inputs) == [response.label]
    if not (isinstance(table, FrameView) and all(map(table.has, response.inputs))):
        if y is None:
            raise ValueError(f"X lacks the formula's left side, {response.label}. Add it to X, or pass y.")
        return y
    if is_column:
        return table.values(response.label) if y is None else y
    (own,) = response.encode(table, None)
    if y is not None and not np.allclose(read_numbers(y, "y", len(own)), own, 1e-5, 1e-6 * abs(own).max()):
        raise ValueError(f"y differs from the formula's left side, {response.label}. Leave y out.")
    return own


def read_from_table(schema: Schema, X: Table, y: Any) -> tuple[Any, Array | None]:
    """For a score: y, and the formula's offset."""
    if not (schema.response or schema.offset):
        return y, None
    table = open_table(X)
    own = schema.offset.encode(table, None)[0] if schema.offset and isinstance(table, FrameView) else None
    return read_response(schema.response, table, y), own


def refuse_other_order(X: Table, **vectors: Any) -> None:
    """Rows are matched by position, which is surely a mistake if pandas would match them otherwise."""
    if type(X) is np.ndarray or not is_pandas_dataframe(X):
        return
    for name, vector in vectors.items():
        index: Any = getattr(vector, "index", None)
        if not hasattr(index, "nlevels") or len(index) != len(X) or X.index.equals(index):
            continue
        if index.nlevels == X.index.nlevels and index.isin(X.index).all() and X.index.isin(index).all():
            raise ValueError(
                f"X and {name} have the same index in another order, but rows are matched by position. Pass "
                f"{name}.loc[X.index] to match them by index, or {name}.to_numpy() if they are in step."
            )


@dataclass(slots=True)
class Batch:
    """Rows whose lengths agree, but whose labels and levels are not yet encoded."""

    table: Any  # a Design or a FrameView
    y: Array
    weights: Array | None
    offset: Array | None
    index: int
    n_known: int = 0  # about how many rows the source is known to have, with these
    groups: Any = None  # for a summary's clusters

    @classmethod
    def open(cls, index: int, data: Data, response: Term | None, groups: Any = None) -> Self | None:
        """`None` if it has no rows."""
        X, y, _, offset = data
        with naming_batch(index):
            if is_empty(X):
                if y is not None and np.size(y):
                    raise ValueError("X has no rows, but y has some.")
                return None
            table, y, weights = open_rows(data, response)
            y = read_array(y, "y", n_rows := table.n_rows, several=True)
            refuse_other_order(X, groups=groups)
            if offset is not None:
                offset = np.full(n_rows, offset) if np.isscalar(offset) else offset
                offset = read_numbers(offset, "offset", n_rows, several=True)
            return cls(table, y, weights, offset, index, groups=groups)

    @property
    def n_rows(self) -> int:
        return len(self.y)

    def take(self, rows: Array | slice) -> Self:
        """Some rows: a copy, unless they are a slice."""
        table = self.table
        if isinstance(table, FrameView):
            table = table.take(rows)
        else:
            table = Design(table.dense[rows]) if table.sparse is None else Design(None, table.csr[rows])
        weights, offset = (None if v is None else v[rows] for v in (self.weights, self.offset))
        return replace(self, table=table, y=self.y[rows], weights=weights, offset=offset, groups=None)

    def checksum(self, *, spots: bool = False) -> int:
        """Of every value, or of some spread `spots`. It is the same in any process."""
        table, step = self.table, 1 + self.n_rows // SPOTS * spots
        if isinstance(table, FrameView):
            parts = _columns_of(table.take(np.arange(0, self.n_rows, step)) if spots else table)
        elif (X := table.sparse) is None:
            parts = [table.dense[::step]]
        else:
            parts = [X.data[::step], X.indices[::step], X.indptr[::step]]
        parts += [vector[::step] for vector in (self.y, self.weights, self.offset) if vector is not None]
        return hash(tuple(map(_checksum, parts)))

    def unordered_checksum(self) -> int:
        """Of each row's values, in any order of the rows. It is slower, and leaves out sparse X and lists."""
        table, hashes = self.table, np.zeros(self.n_rows, np.uint64)
        parts = _columns_of(table) if isinstance(table, FrameView) else [table.dense]
        for part in (*parts, self.y, self.weights, self.offset):
            if part is None or len(part) != self.n_rows:
                continue
            for column in part.reshape(self.n_rows, -1).T:
                if column.dtype.kind not in "fiub":
                    column = read_objects("y", column.tolist()).fingerprints()
                hashes = (hashes ^ column.astype(np.float64).view(np.uint64)) * MIXER
                hashes ^= hashes >> np.uint64(32)
        return int(hashes.sum())


def _columns_of(view: FrameView) -> list[Array]:
    """Arrays that change if any value of the frame does."""
    if view.block is not None:
        return [view.block]

    return [view.column(key).fingerprints() for key in view.keys]


def _checksum(array: Array) -> int:
    if array.dtype.kind not in "fiub":
        return zlib.crc32(array.tobytes() if array.dtype.kind in "SU" else repr(array.tolist()).encode())
    as_floats = np.float32 if array.itemsize < 4 else np.float64  # the kernel reads words of 4 or 8 bytes
    dtype = array.dtype.newbyteorder("=") if array.itemsize in (4, 8) else as_floats
    return kernels.checksum(np.require(array, dtype, "A"))


def is_empty(X: Table) -> bool:
    return X.shape[:1] == (0,) if hasattr(X, "shape") else isinstance(X, list | tuple) and not X


@contextmanager
def naming_batch(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error.args = (f"In batch {index} (counting from 0): {error}",)
        raise
