"""From levels to numbers. Text is looked up in the kernels, with no Python object for a value."""

from functools import partial
from itertools import compress, repeat
from typing import Any

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import checkpoint, for_rows
from fastglm._typing import Array

NO_COLUMN, UNSEEN, REFUSED = kernels.NO_COLUMN, kernels.UNSEEN, kernels.REFUSED
LOOK_UP_COST = 8.0  # nanoseconds
EXACT_INTEGERS = 2**53  # floats hold each one below this
WIDEST_SPAN = 4  # of integers, over their count, for which a table is quicker than hashing
ROWS_A_CALL = 2**20  # between calls, Python can answer Ctrl-C


def factorize(cells: "kernels.Cells", *, as_bytes: bool = False) -> tuple[list[Any], Array]:
    """The distinct texts as they first come, and each row's index into them, -1 where it is blank."""
    index, codes = LevelIndex(NO_COLUMN), np.full(cells.n_rows, UNSEEN, np.int32)
    count = index.add_texts(cells, codes, 0)
    return index.texts.items(count, as_bytes=as_bytes)[0], codes


def rank_close_integers(numbers: Array, has_blanks: bool) -> tuple[list[Any], Array] | None:
    """The distinct whole floats in order, and each one's rank, -1 for NaN; `None` if they lie far apart."""
    low, high = (float(end.reduce(numbers, initial=np.nan)) for end in (np.fmin, np.fmax))
    if not (high - low < min(WIDEST_SPAN * len(numbers), 2**30) and max(-low, high) < EXACT_INTEGERS):
        return None
    codes, used = np.empty(len(numbers), np.int32), np.zeros(int(high - low) + 2, np.uint8)
    filled = np.fmax(numbers, np.float64(low - 1)) if has_blanks else numbers
    kernels.mark_levels(np.subtract(filled, np.float64(low), codes, casting="unsafe"), used)
    if len(levels := np.flatnonzero(used[:-1])) < len(used) - 1:
        codes = np.append(used[:-1].cumsum(dtype=np.int32) - 1, np.int32(-1)).take(codes)
    return (levels + int(low)).tolist(), codes


class LevelIndex:
    """A number for each level. Later levels get higher ones, so a `limit` shows the index as it once was."""

    def __init__(self, blank: int | None = None) -> None:
        """`blank` is the number of `None`, unless that is a level like the others."""
        self.texts = kernels.Vocabulary()  # with `None`
        self.others: dict[Any, int] = {}
        if blank is not None:
            self.assign([None], np.array([blank], np.int32))

    def __len__(self) -> int:
        return len(self.texts) + len(self.others)

    def assign(self, levels: list[Any], numbers: Array) -> None:
        cells, are_texts = _texts_among(levels)
        self.texts.assign(cells, numbers[are_texts])
        if not are_texts.all():
            self.others.update(compress(zip(levels, numbers.tolist(), strict=True), (~are_texts).tolist()))

    def find(self, levels: list[Any], limit: int) -> Array:
        """The number of each level, or UNSEEN."""
        if not self.others and (cells := kernels.Cells.of_strings(levels)):
            return self.find_texts(cells, limit)
        numbers = np.fromiter(map(self.others.get, levels, repeat(UNSEEN)), np.int32, len(levels))
        numbers[numbers >= limit] = UNSEEN
        cells, are_texts = _texts_among(levels)
        numbers[are_texts] = self.find_texts(cells, limit)
        return numbers

    def find_texts(self, cells: "kernels.Cells", limit: int) -> Array:
        numbers = np.empty(cells.n_rows, np.int32)
        for_rows(partial(self.texts.find, cells, limit, numbers), len(numbers), LOOK_UP_COST)
        return numbers

    def add_texts(self, cells: "kernels.Cells", numbers: Array, first: int) -> int:
        """Fill the `numbers` that are UNSEEN, counting new texts from `first`. Return the next number."""
        for start in range(0, len(numbers), ROWS_A_CALL):
            checkpoint()
            first = self.texts.add(cells, numbers, first, start, min(start + ROWS_A_CALL, len(numbers)))
        return first

    def items(self, limit: int) -> tuple[list[Any], Array]:
        """The levels whose numbers lie from 0 to `limit`, and those numbers."""
        levels, numbers = self.texts.items(limit)
        others = {level: number for level, number in self.others.copy().items() if 0 <= number < limit}
        return levels + list(others), np.append(numbers, np.array(list(others.values()), np.int32))


def _texts_among(levels: list[Any]) -> tuple["kernels.Cells", Array]:
    """The levels that are strings or `None`, and which those are."""
    if cells := kernels.Cells.of_strings(levels):
        return cells, np.ones(len(levels), bool)
    kinds = (str, type(None))
    are_texts = np.zeros(len(levels), bool)
    are_texts[-1] = isinstance(levels[-1], kinds)  # as a rule the last is the only one: the missing level
    if any(issubclass(kind, kinds) for kind in set(map(type, levels[:-1]))):
        are_texts = np.fromiter(map(isinstance, levels, repeat(kinds)), bool, len(levels))
    cells = kernels.Cells.of_strings([levels[k] for k in np.flatnonzero(are_texts).tolist()])
    assert cells
    return cells, are_texts
