"""Batches as users give them, and the source that reads them from a function."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastglm._kernels import kernels
from fastglm._threads import overlapped, run_all
from fastglm._typing import Array, Table
from fastglm.design.arrays import FLOATS
from fastglm.design.batches import NOTHING, Combine, Source, Tally
from fastglm.design.matrix import Design
from fastglm.design.schema import FrameView, Term
from fastglm.design.schema.frames import as_frame
from fastglm.inputs.formulas import read_response
from fastglm.inputs.tables import open_table
from fastglm.inputs.targets import read_array, read_numbers, read_weights

SPOTS = 32  # rows of a batch that show whether it has been written over
GROUP_BYTES = 2**27  # of mapped batches that are summed at once, with their Gram matrices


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
    def open(
        cls, index: int, X: Table, y: Any, weights: Any, offset: Any, response: Term | None = None
    ) -> Self | None:
        """`None` if it has no rows."""
        with naming_batch(index):
            if is_empty(X):
                if y is not None and np.size(y):
                    raise ValueError("X has no rows, but y has some.")
                return None
            table = open_table(X)
            n_rows = table.n_rows
            y = read_array(read_response(response, table, y), "y", n_rows, several=True)
            if offset is not None:
                offset = np.full(n_rows, offset) if np.isscalar(offset) else offset
                offset = read_numbers(offset, "offset", n_rows, several=True)
            return cls(table, y, read_weights(weights, n_rows), offset, index)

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


def _columns_of(view: FrameView) -> list[Array]:
    """Arrays that change if any value of the frame does."""
    if view.block is not None:
        return [view.block]

    return [view.column(key).fingerprints() for key in view.keys]


def _checksum(array: Array) -> int:
    if array.dtype.kind not in "fiub":
        return zlib.crc32(array.tobytes() if array.dtype.kind in "SU" else repr(array.tolist()).encode())
    is_readable = array.itemsize in (4, 8) and array.flags.aligned
    return kernels.checksum(
        array if is_readable else array.astype(np.float32 if array.itemsize < 4 else float)
    )


class Run:
    """Batches that are summed as one: a single batch, or successive slices of a read-only memory map."""

    def __init__(self, is_mapped: bool) -> None:
        self.batches, self.is_mapped, self.checksum = list[Batch](), is_mapped, 0

    def add(self, batch: Batch) -> None:
        """To read all of a map for its checksum would cost as much as the pass."""
        self.batches.append(batch)
        self.checksum += batch.checksum(spots=self.is_mapped)

    def takes(self, batch: Batch) -> bool:
        """Whether a mapped batch starts where this run ends, and is like it."""
        last = self.batches[-1]
        A, B = last.table.dense, batch.table.dense
        return (
            self.is_mapped
            and A.strides == B.strides
            and _kinds(last) == _kinds(batch)
            and A.ctypes.data + len(A) * A.strides[0] == B.ctypes.data
        )

    def joined(self) -> Batch:
        if len(batches := self.batches) == 1:
            return batches[0]
        y = np.concatenate([batch.y for batch in batches])
        others: Any = zip(*((batch.weights, batch.offset) for batch in batches), strict=True)
        weights, offset = (None if parts[0] is None else np.concatenate(parts) for parts in others)
        first = batches[0].table.dense
        X = as_strided(first, (len(y), first.shape[1]), first.strides, writeable=False)
        return Batch(Design(X), y, weights, offset, batches[0].index, batches[-1].n_known)

    def tally(self, compute: Callable[[Batch], Any]) -> Tally:
        try:
            result = compute(joined := self.joined())
        except ValueError:
            if len(self.batches) > 1:
                for batch in self.batches:  # so that the error names the one at fault
                    compute(batch)
            raise
        return Tally(result, joined.n_rows, self.checksum, joined.n_rows * self.is_mapped)


def _kinds(batch: Batch) -> list[Any]:
    arrays = batch.table.dense, batch.y, batch.weights, batch.offset
    return [None if array is None else (array.dtype, array.shape[1:]) for array in arrays]


def is_empty(X: Table) -> bool:
    return (X.shape if hasattr(X, "shape") else np.shape(X))[:1] == (0,)


@contextmanager
def naming_batch(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In batch {index} (counting from 0): {error}") from None


class Stream(Source):
    """The batches that `open_batches()` yields. They are read by the calling thread and summed by another."""

    batch_cost = 50_000

    def __init__(self, open_batches: Callable[[], Iterable[Any]], names: tuple[Any, Any, Any]) -> None:
        """`names` are the columns of y, the weights and the offset, where each batch is one frame."""
        super().__init__()
        if not callable(open_batches):
            raise ValueError(
                "open_batches must be a function that starts a new pass over the data each time that it is "
                f"called, such as `lambda: list_of_batches`, not a {type(open_batches).__name__}."
            )
        for name, value in zip(("y", "sample_weight", "offset"), names, strict=True):
            if not isinstance(value, str | None):
                raise ValueError(f"{name} must name a column of the batches.")
        self.open_batches, self.names = open_batches, names
        self.refills: bool | None = None  # whether the reader writes each batch over the one before

    def _split(self, item: Any) -> tuple[Any, ...]:
        is_tuple = isinstance(item, tuple | list)
        if self.names[0] is None and (not self.response or (is_tuple and not any(self.names))):
            if is_tuple and 2 <= len(item) <= 4:
                return (*item, None, None)[:4]
            raise ValueError(
                "A batch must be (X, y), (X, y, sample_weight) or (X, y, sample_weight, offset), or a frame "
                f"if y= names one of its columns, not this {type(item).__name__}."
            )
        if (frame := as_frame(item)) is None:
            raise ValueError(f"y names a column, so a batch must be a frame, not a {type(item).__name__}.")
        named = [name for name in self.names if name is not None]
        if absent := [name for name in named if name not in frame.columns]:
            raise ValueError(f"A batch has no column {absent[0]!r}. It has {frame.columns}.")
        y, weights, offset = (None if name is None else frame[name].to_native() for name in self.names)
        return frame.drop(set(named)).to_native(), y, weights, offset

    def _groups(self) -> Iterator[list[Run]]:
        """Runs to sum at once, while the next are read. An empty group waits for the sums to end.

        A group is one batch, or many from a read-only memory map, which take no memory to hold.
        """
        n_rows, size, watched, group = 0, 0, None, list[Run]()
        may_run_ahead = False  # whether reading on cannot touch the group that is being summed
        if any(self.names) and not (self.names[0] or self.response):
            raise ValueError("Where sample_weight or offset names a column, y must be named too.")
        if (batches := self.open_batches()) is None:
            raise ValueError("open_batches returned None. It must return or yield the batches.")
        for index, item in enumerate(batches):
            X, *vectors = self._split(item)
            if is_mapped := isinstance(X, np.memmap) and X.mode == "r" and X.dtype in FLOATS:
                vectors = list(map(copy, vectors))
            if not (batch := Batch.open(index, X, *vectors, self.response)):
                continue
            if watched:
                self._watch(*watched)
            n_rows = batch.n_known = n_rows + batch.n_rows
            if not (is_mapped and group and group[-1].takes(batch)):
                group.append(Run(is_mapped))
            with naming_batch(index):
                group[-1].add(batch)
            watched = (batch, batch.checksum(spots=True)) if self.n_passes == 1 and not self.refills else None
            size += X.nbytes + 8 * X.shape[1] ** 2 + 2**16 if is_mapped and may_run_ahead else GROUP_BYTES
            if size >= GROUP_BYTES:
                yield group
                size, group, may_run_ahead = 0, [], is_mapped and self.refills is False
            if self.refills is not False:
                yield []
        yield group

    def _watch(self, batch: Batch, checksum: int) -> None:
        """Learn from the first batch whether it is safe to read ahead, and hold later batches to that."""
        is_intact = batch.checksum(spots=True) == checksum
        if self.refills is None:
            self.refills = not is_intact
        elif not is_intact:
            raise ValueError(f"The reader wrote over batch {batch.index} while it was in use. Yield copies.")

    def _read(self, compute: Callable[[Batch], Any], combine: Combine) -> Tally:
        total = NOTHING

        def add(group: list[Run]) -> None:
            nonlocal total
            for tally in run_all([partial(run.tally, compute) for run in group]):
                total = total.joined(tally, combine)
                if self.on_rows:
                    self.on_rows(tally.n_rows)

        overlapped(add, self._groups())
        return total
