"""The source that reads batches from a function."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastglm._threads import overlapped, run_all
from fastglm._typing import Data
from fastglm.design.arrays import FLOATS
from fastglm.design.batches import NOTHING, Combine, Source, Tally
from fastglm.design.matrix import Design
from fastglm.design.schema.frames import as_frame
from fastglm.inputs.batch import Batch, naming_batch

GROUP_BYTES = 2**27  # of mapped batches that are summed at once, with their Gram matrices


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

    def _split(self, item: Any) -> Data:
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

    def items(self) -> Iterator[Data]:
        """A new pass: X, y, the weights and the offset of each batch, as they were given."""
        if any(self.names) and not (self.names[0] or self.response):
            raise ValueError("Where sample_weight or offset names a column, y must be named too.")
        if (batches := self.open_batches()) is None:
            raise ValueError("open_batches returned None. It must return or yield the batches.")
        return map(self._split, batches)

    def _groups(self) -> Iterator[list[Run]]:
        """Runs to sum at once, while the next are read. An empty group waits for the sums to end.

        A group is one batch, or many from a read-only memory map, which take no memory to hold.
        """
        n_rows, size, watched, group = 0, 0, None, list[Run]()
        may_run_ahead = False  # whether reading on cannot touch the group that is being summed
        for index, (X, *vectors) in enumerate(self.items()):
            if is_mapped := isinstance(X, np.memmap) and X.mode == "r" and X.dtype in FLOATS:
                vectors = list(map(copy, vectors))
            if not (batch := Batch.open(index, (X, *vectors), self.response)):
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
