"""Batches as users give them, and the source that reads them from a function."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from fastglm._threads import overlapped, run_all
from fastglm._typing import Array, Table
from fastglm.design.batches import NOTHING, Combine, Source, Tally
from fastglm.design.columns import Sheet
from fastglm.design.frames import as_frame
from fastglm.design.matrix import Design
from fastglm.estimators import inputs

SPOT_CHECK = 2048  # numbers of X in a batch's checksum: to read them all would cost as much as the pass


@dataclass(frozen=True)
class Batch:
    """Rows whose lengths agree, but whose labels and levels are not yet encoded."""

    table: Design | Sheet
    y: Array
    weights: Array | None
    offset: Array | None
    index: int
    n_known: int = 0  # about how many rows the source is known to have, with these
    groups: Any = None  # for a summary's clusters

    @classmethod
    def open(cls, index: int, X: Table, y: Any, weights: Any, offset: Any) -> Self | None:
        """`None` if it has no rows."""
        with naming_batch(index):
            if is_empty(X):
                if y is not None and np.size(y):
                    raise ValueError("X has no rows, but y has some.")
                return None
            table = inputs.open_table(X)
            n_rows = inputs.count_rows(table)
            y = inputs.read_array(y, "y", n_rows, several=True)
            if offset is not None:
                offset = np.full(n_rows, offset) if np.isscalar(offset) else offset
                offset = inputs.read_numbers(offset, "offset", n_rows, several=True)
            return cls(table, y, inputs.read_weights(weights, n_rows), offset, index)

    @property
    def n_rows(self) -> int:
        return len(self.y)

    def counted(self) -> Array | None:
        """The rows of positive weight, or `None` for all."""
        return None if self.weights is None or self.weights.all() else np.flatnonzero(self.weights)

    def take(self, rows: Array | slice) -> Self:
        """Some rows: a copy, unless they are a slice."""
        table: Any = self.table
        if isinstance(table, Sheet):
            table = Sheet(table.frame[rows])
        else:
            table = Design(table.dense[rows]) if table.sparse is None else Design(None, table.csr[rows])
        weights, offset = (None if v is None else v[rows] for v in (self.weights, self.offset))
        return replace(self, table=table, y=self.y[rows], weights=weights, offset=offset, groups=None)

    def checksum(self) -> int:
        """Of the totals of y, the weights and the offset, and of spread rows; the same in any process."""
        table: Any = self.table
        spots, parts = slice(None, None, 1 + self.n_rows // 64), []
        if isinstance(table, Sheet):
            rows = np.arange(0, self.n_rows, 1 + self.n_rows // 16)
            parts.append(repr(table.frame[rows].to_dict(as_series=False)).encode())
        elif table.sparse is None:
            parts.append(table.dense[:: 1 + table.dense.size // SPOT_CHECK].tobytes())
        else:
            X = table.sparse
            parts += [v[:: 1 + 4 * len(v) // SPOT_CHECK].tobytes() for v in (X.data, X.indices, X.indptr)]
        for vector in self.y, self.weights, self.offset:
            if vector is not None and vector.dtype.kind in "fiub":
                with np.errstate(all="ignore"):
                    parts += [vector.sum().tobytes(), vector[spots].tobytes()]
            elif vector is not None:
                parts.append(repr(vector[spots].tolist()).encode())
        return reduce(lambda crc, part: zlib.crc32(part, crc), parts, 0)


Opened = tuple[Batch, int]  # with its checksum


def _group_size(X: Array) -> float:
    """Batches like X that make about 128 MB with their Gram matrices."""
    return min(16, 2**27 / (X.nbytes + 8 * X.shape[1] ** 2))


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

    def __init__(
        self, open_batches: Callable[[], Iterable[Any]], names: tuple[Any, Any, Any], n_jobs: int | None
    ) -> None:
        """`names` are the columns of y, the weights and the offset, where each batch is one frame."""
        super().__init__()
        if not callable(open_batches):
            raise ValueError(
                "open_batches must be a function that starts a new pass over the data each time that it is "
                f"called, such as `lambda: list_of_batches`, not a {type(open_batches).__name__}."
            )
        for name, value in zip(("y", "sample_weight", "offset"), names, strict=True):
            if value is not None and not (isinstance(value, str) and isinstance(names[0], str)):
                raise ValueError(f"{name} must name a column of the batches, and y must be named too.")
        self.open_batches, self.names, self.n_jobs = open_batches, names, n_jobs
        self.refills: bool | None = None  # whether the reader writes each batch over the one before

    def _split(self, item: Any) -> tuple[Any, ...]:
        if self.names[0] is None:
            if isinstance(item, tuple | list) and 2 <= len(item) <= 4:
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
        y, weights, offset = (None if name is None else frame[name].to_numpy() for name in self.names)
        return frame.drop(set(named)).to_native(), y, weights, offset

    def _groups(self) -> Iterator[list[Opened]]:
        """Batches to sum at once, while the next are read. An empty group waits for the sums to end.

        A group is one batch, or several from a read-only memory map: those take no memory to hold, and a
        batch for each thread is quicker than a share of each batch.
        """
        n_rows, previous, group = 0, None, []
        may_run_ahead = False  # whether reading on cannot touch the group that is being summed
        if (batches := self.open_batches()) is None:
            raise ValueError("open_batches returned None. It must return or yield the batches.")
        for index, item in enumerate(batches):
            X, *vectors = self._split(item)
            if is_mapped := isinstance(X, np.memmap) and X.mode == "r":
                vectors = list(map(copy, vectors))
            if not (batch := Batch.open(index, X, *vectors)):
                continue
            if previous:
                self._watch(*previous)
            n_rows += batch.n_rows
            group.append((replace(batch, n_known=n_rows), batch.checksum()))
            previous = group[-1] if self.n_passes == 1 and not self.refills else None
            if not (is_mapped and may_run_ahead) or len(group) >= _group_size(X):
                yield group
                group, may_run_ahead = [], is_mapped and self.refills is False
            if self.refills is not False:
                yield []
        yield group

    def _watch(self, batch: Batch, checksum: int) -> None:
        """Learn from the first batch whether it is safe to read ahead, and hold later batches to that."""
        is_intact = batch.checksum() == checksum
        if self.refills is None:
            self.refills = not is_intact
        elif not is_intact:
            raise ValueError(f"The reader wrote over batch {batch.index} while it was in use. Yield copies.")

    def _read(self, compute: Callable[[Batch], Any], combine: Combine) -> Tally:
        total = NOTHING

        def add(group: list[Opened]) -> None:
            nonlocal total
            results = run_all([partial(compute, batch) for batch, _ in group], self.n_jobs)
            for result, (batch, checksum) in zip(results, group, strict=True):
                total = total.joined(Tally(result, batch.n_rows, checksum), combine)
                if self.on_rows:
                    self.on_rows(batch.n_rows)

        overlapped(add, self._groups())
        return total
