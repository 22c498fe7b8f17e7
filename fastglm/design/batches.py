"""Rows that are never all in one memory: each sum over them is a pass over a source of batches."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import LossSpec, Observations, Result, Rows, widest

Combine = Callable[[Any, Any], Any]

HELD_NUMBERS = 2**23  # the most of a source that a fit keeps in memory: 64 MB
COPYING = 5  # passes that cost as much as a copy

CHANGED = (
    "The data changed between two passes. Every pass must give the same batches: do not shuffle or "
    "draw rows anew (their order does not affect the fit), and do not write to the source during it."
)


class Tally(NamedTuple):
    """What some batches gave. Batches with no rows give `NOTHING`."""

    result: Any
    n_rows: int
    checksum: int
    n_spotted: int = 0  # rows of which the checksum has only a sample

    def joined(self, other: "Tally", combine: Combine) -> "Tally":
        if not (self.n_rows and other.n_rows):
            return self if self.n_rows else other
        return Tally(combine(self.result, other.result), *map(operator.add, self[1:], other[1:]))

    def matches(self, other: "Tally") -> bool:
        are_comparable = self.n_spotted == other.n_spotted
        return self.n_rows == other.n_rows and (self.checksum == other.checksum or not are_comparable)


NOTHING = Tally(None, 0, 0)


class Source(ABC):
    """Batches that can be read again and again, and must be the same each time."""

    batch_cost: float  # rough nanoseconds to hand over one batch
    on_rows: Callable[[int], object] | None = None  # hears of the rows that have been summed
    response: Any = None  # a formula's left side, which gives y to a batch that has none

    def __init__(self) -> None:
        self.n_passes, self.first = 0, NOTHING

    @abstractmethod
    def _read(self, compute: Callable[[Any], Any], combine: Combine) -> Tally:
        """One pass."""

    def fold(self, compute: Callable[[Any], Result], combine: Combine) -> Result:
        """`compute` on each batch that has rows, with the results combined in order."""
        self.n_passes += 1
        tally = self._read(compute, combine)
        if not self.first.n_rows:
            self.first = tally._replace(result=None)
        if not self.first.n_rows:
            raise ValueError("There are no rows to fit: the source gave no batches, or only empty ones.")
        if not tally.n_rows:
            raise ValueError(
                "The source gave no rows on its second reading. The fit takes several passes, so "
                "open_batches() must start from the first batch each time that it is called."
            )
        if not tally.matches(self.first):
            raise ValueError(CHANGED)
        return tally.result


@dataclass(repr=False, eq=False)
class BatchedRows(Rows):
    """A source, with a sample of it in memory whose weights stand for all the rows."""

    source: Source
    encode: Callable[[Any], Observations]
    kept: Observations
    n_rows: int
    n_batches: int

    def __post_init__(self) -> None:
        self.n_columns = self.kept.n_columns

    def __getstate__(self) -> dict[str, int]:
        """A function that is sent to a worker may mention these rows. It must not drag the sample along."""
        return {"n_rows": self.n_rows, "n_columns": self.n_columns}

    def fold(self, compute: Callable[[Observations], Result], combine: Combine = operator.add) -> Result:
        encode = self.encode

        def add(a: Any, b: Any) -> Any:
            with np.errstate(over="ignore", invalid="ignore"):  # the caller judges sums that are not finite
                return combine(a, b)

        return self.source.fold(lambda batch: compute(encode(batch)), add)

    def evaluator(self, spec: LossSpec) -> Callable[[Array, int], Array]:
        """The first pass finds the `extents` too. They often spare the check a pass of its own."""
        plain = super().evaluator(spec)

        def sums(theta: Array, order: int) -> Array:
            if self.extents is not None:
                return plain(theta, order)
            total, self.extents = self.fold(
                lambda block: (block.evaluator(spec)(theta, order), block.design.extents()),
                lambda a, b: (a[0] + b[0], widest(a[1], b[1])),
            )
            return total

        return sums

    def map(self, change: Callable[[Observations], Observations]) -> Self:
        encode = self.encode
        return replace(self, encode=lambda batch: change(encode(batch)), kept=change(self.kept))

    def map_with_batch(self, change: Callable[[Observations, Any], Observations]) -> Self:
        """`map`, for a change that needs more of each batch. Only folds see it: the sample stays."""
        encode = self.encode
        return replace(self, encode=lambda batch: change(encode(batch), batch))

    def if_all_kept(self) -> Observations | None:
        """The sample, if it has every row. One more pass then checks the source as a larger one would be."""
        if self.kept.n_rows < self.n_rows:
            return None
        self.fold(lambda block: 0)
        return self.kept

    def gathered(self) -> Observations:
        """Each block is copied at once, since a reader may write over it."""
        return concatenate(self.fold(lambda block: [deepcopy(block)]))

    def gather_cost(self) -> float:
        n_numbers = self.n_rows * (1 + self.kept.design.n_dense + self.kept.design.nonzeros_a_row)
        return COPYING * self.pass_cost(1, kernels.GRADIENT) if n_numbers <= HELD_NUMBERS else inf

    def largest_sample(self) -> int:
        return self.kept.n_rows

    def sample(self, count: int) -> Observations:
        return self.kept.sample(count)

    def centre(self) -> Array:
        return self.kept.centre()

    def pass_cost(self, n_outputs: int, order: int) -> float:
        summing = self.kept.pass_cost(n_outputs, order) * self.n_rows / self.kept.n_rows
        return summing + self.n_batches * self.source.batch_cost

    def total_weight(self) -> float:
        return self.kept.total_weight()


def concatenate(blocks: Sequence[Observations]) -> Observations:
    """The blocks as one."""
    designs = [block.design for block in blocks]
    dense = sparse = None
    if len({design.n_dense for design in designs}) > 1:  # arrays among sparse matrices
        designs = [Design(None, sp.csr_array(d.dense_rows(0, d.n_rows))) if d.n_dense else d for d in designs]
    if designs[0].n_dense:
        dense = np.concatenate(
            [np.column_stack(d.dense) if isinstance(d.dense, list) else d.dense for d in designs]
        )
    if designs[0].sparse is not None:
        sparse = sp.vstack([design.csr for design in designs], "csr")
    y = np.concatenate([block.y for block in blocks])
    weights = _filled([block.weights for block in blocks], blocks, 1.0)
    return Observations(Design(dense, sparse), y, weights, _filled([b.offset for b in blocks], blocks, 0.0))


def _filled(vectors: list[Array | None], blocks: Sequence[Observations], default: float) -> Array | None:
    """The vectors end to end, with `default` for the blocks that have none."""
    if (shape := next((v.shape[1:] for v in vectors if v is not None), None)) is None:
        return None
    pairs = zip(vectors, blocks, strict=True)
    return np.concatenate([np.full((b.n_rows, *shape), default) if v is None else v for v, b in pairs])
