"""Small factors share one index a row, that of their combination. Passes then have fewer entries to read."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.schema.terms import Entries

LEAST_ROWS = 2**16  # in fewer, joining costs more than the passes gain
MOST_COMBINATIONS = 256  # that one index stands for
ROWS_A_COMBINATION = 1024  # so that the larger Gram matrix costs little beside a pass
WIDEST = 768  # stored columns, with the combinations: their Gram matrix stays in the cache


class SmallFactor(NamedTuple):
    """A factor whose row i has a 1 in the stored column `columns[codes[i] - lowest]`, unless that is -1."""

    feature: Any  # which would write it alone
    codes: Array
    lowest: int
    columns: Array

    @classmethod
    def of(cls, feature: Any, entries: Any, first: int, width: int, most: int) -> "SmallFactor | None":
        """From the entries of a term whose `width` columns start at `first`, if they are few indicators."""
        if type(entries) is not Entries or width > most or any(own is not None for own in entries[2:4]):
            return None
        table = np.append(np.arange(width), -1) if entries.table is None else entries.table
        if len(table) > most + 1:
            return None
        lowest = min(int(entries.codes.min()), 0)
        columns = table[np.arange(lowest, int(entries.codes.max()) + 1).clip(-1, len(table) - 1)]
        return cls(feature, entries.codes, lowest, np.where(columns < 0, -1, first + columns))


def groups_to_join(
    terms: list[tuple[Any, Any, int, int]], n_rows: int, width: int
) -> list[list[SmallFactor]]:
    """By first fit from the largest. `terms` has the first arguments of `SmallFactor.of` for each term."""
    most, room = min(MOST_COMBINATIONS, n_rows // ROWS_A_COMBINATION), WIDEST - width
    if n_rows < LEAST_ROWS or room <= 0 or len(terms) < 2:
        return []
    factors = [factor for term in terms if (factor := SmallFactor.of(*term, most))]
    groups: list[list[SmallFactor]] = []
    for factor in sorted(factors, key=lambda factor: -len(factor.columns)):
        used = sum(n_combinations(group) for group in groups if len(group) > 1)
        for group in groups:
            size = n_combinations([*group, factor])
            if size <= most and used - n_combinations(group) * (len(group) > 1) + size <= room:
                group.append(factor)
                break
        else:
            groups.append([factor])
    return [group for group in groups if len(group) > 1]


def n_combinations(group: list[SmallFactor]) -> int:
    return prod(len(factor.columns) for factor in group)


def joint_codes(group: list[SmallFactor]) -> Array:
    codes = np.zeros(len(group[0].codes), np.int16)
    for factor in group:
        codes *= len(factor.columns)
        codes += factor.codes
        codes -= factor.lowest
    return codes


def members(group: list[SmallFactor], width: int) -> sp.csr_array:
    """A row for each combination, with a 1 in the stored column of each of its levels."""
    grids = np.meshgrid(*(factor.columns for factor in group), indexing="ij")
    columns = np.stack(grids, -1).reshape(-1, len(group))
    has_column = columns >= 0
    starts = np.r_[0, has_column.sum(axis=1).cumsum()]
    return sp.csr_array((np.ones(starts[-1]), columns[has_column], starts), (len(columns), width))
