"""The values that a variable takes in training, from which knots and bands are placed."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array

FEW_VALUES = 4096  # up to which hashing finds the distinct values faster than sorting
MOST_VALUES = 2**20  # that the pieces of a table keep between them: quantiles are exact up to here


class ValueCounts(NamedTuple):
    """Ascending values. Each stands for `counts` rows, and once thinned for several `distinct` values."""

    values: Array
    counts: Array
    distinct: Array

    def thinned(self) -> "ValueCounts":
        """Runs of neighbours as one value each. The least and the greatest stay."""
        before = np.cumsum(self.distinct) - self.distinct
        runs = np.floor(before * (MOST_VALUES / 2 / before[-1]))
        starts = np.flatnonzero(np.r_[True, np.diff(runs[:-1]) > 0, True])
        return ValueCounts(self.values[starts], *(np.add.reduceat(column, starts) for column in self[1:]))


def code_values(x: Array, most: int) -> tuple[Array, Array] | None:
    """The distinct values of x, in no order, and each row's index into them, unless there are too many."""
    values, codes = np.empty(most), np.empty(len(x), np.int16)
    count = kernels.code_values(x, values, codes)
    return None if count < 0 else (values[:count], codes)


@dataclass(frozen=True, eq=False)
class Distribution:
    pieces: tuple[ValueCounts, ...]

    @classmethod
    def of(cls, x: Array) -> Self:
        if len(x) > FEW_VALUES and (coded := code_values(x, FEW_VALUES)):
            order = coded[0].argsort()
            values, counts = coded[0][order], np.bincount(coded[1])[order]
        else:
            values, counts = np.unique(x, return_counts=True)
        return cls((ValueCounts(values, counts, np.ones(len(values))),))

    def __add__(self, other: "Distribution") -> "Distribution":
        """Pieces are sorted together only once they outweigh the first, so small batches stay cheap."""
        both = Distribution(self.pieces + other.pieces)
        if sum(len(piece.values) + 64 for piece in both.pieces[1:]) < len(both.pieces[0].values):
            return both
        return Distribution((both.tally.thinned() if len(both.tally.values) > MOST_VALUES else both.tally,))

    @cached_property
    def tally(self) -> ValueCounts:
        if len(self.pieces) == 1:
            return self.pieces[0]
        values, counts, distinct = map(np.concatenate, zip(*self.pieces, strict=True))
        order = values.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(values := values[order], prepend=-np.inf))
        counts = np.add.reduceat(counts[order], starts)
        return ValueCounts(values[starts], counts, np.maximum.reduceat(distinct[order], starts))


def quantiles(values: Array, counts: Array, shares: Array) -> Array:
    """R's default quantiles, of ascending `values` that are repeated `counts` times."""
    ends = np.cumsum(counts)
    ranks = shares * (ends[-1] - 1)
    low, high = (values[ends.searchsorted(rank, "right")] for rank in (np.floor(ranks), np.ceil(ranks)))
    return low + (ranks % 1) * (high - low)
