"""Dask arrays and frames. A pass is one graph: a task for each partition, and a tree that adds the sums."""

import copy
import uuid
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from narwhals.dependencies import get_pandas, is_pandas_dataframe, is_pandas_series

from fastglm._typing import Array, Data
from fastglm.design.batches import NOTHING, Combine, Source, Tally
from fastglm.design.matrix import Design
from fastglm.design.schema.frames import as_array
from fastglm.inputs.batch import Batch, is_empty, read_from_table, refuse_other_order
from fastglm.inputs.tables import is_dask

SHUFFLES = ("diskshuffle", "p2pshuffle", "hashjoinp2p")  # Dask's tasks that give rows in no set order
FAN_IN = 16  # results that one task, or the client, combines


class Parted:
    """A Dask collection as delayed partitions of whole rows. An array in memory is one partition."""

    def __init__(self, collection: Any) -> None:
        import dask.array

        if not is_dask(collection):
            collection = dask.array.from_array(as_array(collection), -1, name=False)
        self.lengths: tuple[int, ...] | None = None
        if isinstance(collection, dask.array.Array):
            collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
            self.lengths = None if np.isnan(collection.shape[0]) else collection.chunks[0]
        # Optimised alone, each collection would run a shuffle of its own, and get another order of rows.
        self.shuffles = _shuffles(collection)
        parts = collection.to_delayed(optimize_graph=not self.shuffles)
        self.parts = list(parts.ravel()) if isinstance(parts, np.ndarray) else parts

    def edges(self) -> Array:
        """The row at which each partition starts, and the end. Where they are unknown, this is a pass."""
        import dask

        self.lengths = self.lengths or dask.compute(*(dask.delayed(np.shape)(part)[0] for part in self.parts))
        return np.cumsum([0, *self.lengths])

    def like(self, X: "Parted", name: str) -> list[Any]:
        """The partitions that go with those of X."""
        import dask

        if self.shuffles != X.shuffles:
            raise ValueError(
                f"X and {name} do not come from one shuffle or merge, so their rows may differ in order. "
                "Pass columns of one Dask frame, not arrays made from them, or persist() the frame first."
            )
        if len(self.parts) == len(X.parts) and self.lengths == X.lengths:
            return self.parts
        own, wanted, parts = self.edges(), X.edges(), []
        if own[-1] != wanted[-1]:
            raise ValueError(
                f"Found inconsistent numbers of samples: X has {wanted[-1]} rows and {name} has {own[-1]}."
            )
        for start, stop in pairwise(wanted):
            overlapping = np.flatnonzero((own[:-1] < stop) & (own[1:] > start))
            pieces = [dask.delayed(_slice)(self.parts[k], start - own[k], stop - own[k]) for k in overlapping]
            parts.append(dask.delayed(np.concatenate)(pieces) if pieces else np.empty(0))
        return parts


def _shuffles(collection: Any) -> set[str]:
    names = {key[0] for key in collection.__dask_graph__() if isinstance(key, tuple)}
    return {name for name in names if any(kind in name for kind in SHUFFLES)}


def _slice(partition: Any, start: int, stop: int) -> Array:
    return as_array(partition)[max(start, 0) : stop]


def _aligned(X: Any, **vectors: Any) -> tuple[Parted, list[tuple[Any, ...]]]:
    """X, and each of its partitions with the same rows of each vector, which may be `None` or a number."""
    if X.ndim != 2:
        raise ValueError(
            f"X must have rows and columns, but it has {X.ndim} dimension(s). Reshape your data."
        )
    in_memory = {name: v for name, v in vectors.items() if is_pandas_series(v) or is_pandas_dataframe(v)}
    if in_memory and hasattr(X, "index"):
        refuse_other_order(get_pandas().DataFrame(index=X.index.compute()), **in_memory)
    cut = Parted(X)
    columns = [
        [vector] * len(cut.parts) if vector is None or np.isscalar(vector) else Parted(vector).like(cut, name)
        for name, vector in vectors.items()
    ]
    return cut, list(zip(cut.parts, *columns, strict=True))


class Pass(NamedTuple):
    """What the workers do in one pass."""

    compute: Callable[[Batch], Any]
    combine: Combine
    response: Any
    is_shuffled: bool
    n_partitions: int

    def tally(self, index: int, *parts: Any) -> Tally:
        if (batch := Batch.open(index, parts[:-1], self.response, groups=parts[-1])) is None:
            return NOTHING
        batch.n_known = batch.n_rows * self.n_partitions
        checksum = batch.unordered_checksum if self.is_shuffled else batch.checksum
        return Tally(self.compute(batch), batch.n_rows, checksum())

    def join(self, *tallies: Tally) -> Tally:
        return reduce(lambda a, b: a.joined(b, self.combine), tallies)


class Partitions(Source):
    """The partitions of Dask collections, wherever the current scheduler keeps them."""

    batch_cost = 5_000_000

    def __init__(self, data: Data, groups: Any = None) -> None:
        super().__init__()
        X, y, sample_weight, offset = data
        cut, self.parts = _aligned(X, y=y, sample_weight=sample_weight, offset=offset, groups=groups)
        self.is_shuffled = bool(cut.shuffles)

    def _read(self, compute: Callable[[Batch], Any], combine: Combine) -> Tally:
        import dask

        job = Pass(compute, combine, self.response, self.is_shuffled, len(self.parts))
        tally, join, name = dask.delayed(job.tally), dask.delayed(job.join), f"fastglm-{uuid.uuid4().hex}"
        level = [tally(k, *parts, dask_key_name=(name, k)) for k, parts in enumerate(self.parts)]
        while len(level) > FAN_IN:
            level = [join(*level[k : k + FAN_IN]) for k in range(0, len(level), FAN_IN)]
        total = job.join(*dask.compute(*level, optimize_graph=False))
        if self.on_rows:
            self.on_rows(total.n_rows)
        return total


def predict_to_score(model: Any, method: str, X: Any, y: Any, sample_weight: Any, offset: Any) -> list[Any]:
    """`model.method(X, offset)` in memory, then the same rows of y, weights, offset and formula's offset."""
    if not is_dask(X):
        refuse_other_order(X, y=y, sample_weight=sample_weight)
        y, own_offset = read_from_table(model._fitted.schema, X, y)
        return [getattr(model, method)(X, offset=offset), y, sample_weight, offset, own_offset]
    import dask

    _, parts = _aligned(X, y=y, sample_weight=sample_weight, offset=offset)
    frozen, score = _frozen(model), dask.delayed(_score_partition)
    pieces = dask.compute(*(score(frozen, method, *part) for part in parts), optimize_graph=False)
    if not (pieces := [piece for piece in pieces if piece]):
        raise ValueError("There are no rows to score.")
    return [np.concatenate(own) if np.ndim(own[0]) else own[0] for own in zip(*pieces, strict=True)]


def _score_partition(model: Any, method: str, X: Any, *vectors: Any) -> list[Any]:
    found = [] if is_empty(X) else predict_to_score(model, method, X, *vectors)
    return [v if v is None or np.isscalar(v) else as_array(v) for v in found]


def _frozen(model: Any) -> Any:
    import dask

    return dask.delayed(copy.deepcopy(model), name=f"model-{uuid.uuid4().hex}", traverse=False)


def _predict(model: Any, method: str, empty: Array, X: Any, offset: Any) -> Array:
    return empty if is_empty(X) else getattr(model, method)(X, offset=offset)


def predict_lazily(model: Any, method: str, X: Any, offset: Any) -> Any:
    """`model.method(X, offset)` as a Dask array, of the model as it is now."""
    import dask.array

    blank = Design(np.zeros((1, model._fitted.schema.width)))
    empty = getattr(model, method)(blank)[:0]  # shows the shape and the type
    cut, parts = _aligned(X, offset=offset)
    frozen = _frozen(model)
    lengths = cut.lengths or [np.nan] * len(parts)
    delayed = [dask.delayed(_predict)(frozen, method, empty, *part) for part in parts]
    shapes = [(length, *empty.shape[1:]) for length in lengths]
    return dask.array.concatenate(list(map(partial(dask.array.from_delayed, meta=empty), delayed, shapes)))
