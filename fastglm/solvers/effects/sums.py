"""The Hessian of a design with factors, in space that grows with the levels and their combinations."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows, sum_rows
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.solvers.effects.levels import Levels

WIDEST_VECTOR = 8  # numbers. The kernels take rows of whole vectors.


def padded(width: int) -> int:
    return -(-width // WIDEST_VECTOR) * WIDEST_VECTOR


class Cells(NamedTuple):
    """The combinations of inner levels that occur, in groups that share a level of the largest factor."""

    starts: Array  # of each group; the last group has no level of that factor
    codes: Array  # each cell's level in each other factor, numbered through all of them, or -1
    weights: Array

    def levels(self) -> Array:
        """The `codes`, after a column with the level of the largest factor, or -1."""
        groups = np.append(np.arange(len(self.starts) - 2, dtype=np.int32), np.int32(-1))
        return np.column_stack([np.repeat(groups, np.diff(self.starts)), self.codes])


class Grouping(NamedTuple):
    """The cell of each row."""

    starts: Array
    codes: Array
    cells: Array

    @classmethod
    def of(cls, design: Design, levels: Levels) -> Self:
        by_row = np.empty((design.n_rows, levels.n_inner), np.int32)
        kernel = partial(kernels.write_levels, design.matrix, levels.owners[1 + design.n_dense :], by_row)
        for_rows(kernel, design.n_rows, design.row_cost())
        return cls.of_levels(by_row, levels.firsts)

    @classmethod
    def of_levels(cls, by_row: Array, firsts: Array) -> Self:
        """From rows like those of `Cells.levels`. `firsts` are as in `Levels`."""
        n_rows, n_largest = len(by_row), firsts[1]
        starts, codes = np.zeros(n_largest + 2, np.intp), np.empty((n_rows, len(firsts) - 2), np.int32)
        cells = np.empty(n_rows, np.int32)
        kernels.group_cells(by_row, firsts[-1] - n_largest, starts, codes, cells)
        return cls(starts, codes[: starts[-1]].copy(), cells)

    def weighed(self, weights: Array | None) -> Cells:
        kernels.add_cell_weights(self.cells, weights, totals := np.zeros(len(self.codes)))
        return Cells(self.starts, self.codes, totals)


_groupings = WeakKeyDictionary[Design, tuple[Levels, Grouping]]()  # Newton's steps change only the weights


def cells_of(levels: Levels, block: Observations) -> Cells:
    known = _groupings.get(block.design)
    if not (known and known[0] is levels):
        known = _groupings[block.design] = levels, Grouping.of(block.design, levels)
    return known[1].weighed(block.weights)


def border_products(levels: Levels, centre: Array, block: Observations) -> Array:
    """The border's columns of [1, X - centre]'W[1, X - centre], padded, with a row for each of the `places`.

    Its own square is a lower triangle. The padding has a column at least.
    """
    design, n_border = block.design.with_sparse_centred(centre), len(levels.border)
    stride = padded(n_border + 1)
    stride |= WIDEST_VECTOR * (stride >= 4 * WIDEST_VECTOR)  # an odd count of lines uses all the cache's sets
    columns = design.matrix, centre, levels.places[1 + design.n_dense :], n_border
    kernel, size = (
        partial(kernels.add_border_products, *columns, block.weights, stride),
        levels.n_groups * stride,
    )
    row_cost = design.row_cost() * (2 + design.nonzeros_a_row)
    return sum_rows(kernel, size, block.n_rows, row_cost).reshape(-1, stride)


@dataclass
class LevelSums:
    """The `border_products` of some blocks, and their cells unless there is only one inner factor."""

    levels: Levels
    products: Array
    parts: list[Cells]

    @classmethod
    def of(cls, levels: Levels, centre: Array, block: Observations) -> Self:
        parts = [cells_of(levels, block)] if levels.n_inner > 1 else []
        return cls(levels, border_products(levels, centre, block), parts)

    def __add__(self, other: Self) -> "LevelSums":
        """Cells are merged only when the new ones outnumber the old, so that each is merged a few times."""
        total = LevelSums(self.levels, self.products + other.products, self.parts + other.parts)
        counts = [len(part.weights) for part in total.parts]
        if counts and sum(counts) > 2 * counts[0]:
            total.parts = [total.cells()]
        return total

    def cells(self) -> Cells:
        grouping = Grouping.of_levels(np.vstack([part.levels() for part in self.parts]), self.levels.firsts)
        return grouping.weighed(np.concatenate([part.weights for part in self.parts]))
