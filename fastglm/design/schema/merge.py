"""The columns and levels of a table that comes in pieces, any of which may bring new levels."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.schema import frames
from fastglm.design.schema.columns import (
    ONLY_STRINGS,
    Bases,
    Categories,
    Columns,
    Sheet,
    are_reordered,
    spelled_labels,
)


class Levels(NamedTuple):
    """The levels of one column, in order, each with whether some row has it. `None` is a missing value."""

    used: dict[Any, bool]
    is_sorted: bool  # whether every piece had them in sorted order
    is_text: bool = False
    is_recalled: bool = False  # from a model, which has forgotten where the unused levels go

    @classmethod
    def of(cls, order: list[Any], used: list[Any], is_text: bool = False) -> Self:
        named, is_sorted = [level for level in order if level is not None], False
        with suppress(TypeError):  # categories of mixed types have no order
            is_sorted = named == sorted(named)
        return cls(dict.fromkeys(order, False) | dict.fromkeys(used, True), is_sorted, is_text)

    def joined(self, other: "Levels") -> "Levels":
        if self.is_recalled and self.used.keys() <= other.used.keys():
            return other._replace(used=other.used | self.used)
        news = {level: used for level, used in other.used.items() if used or level not in self.used}
        return Levels(self.used | news, self.is_sorted and other.is_sorted, self.is_text or other.is_text)

    def found(self, label: Any) -> list[Any]:
        """The levels that rows have, as one frame of all the pieces would list them."""
        named = [level for level, used in self.used.items() if used and level is not None]
        try:
            return (sorted(named) if self.is_sorted else named) + [None] * self.used.get(None, False)
        except TypeError:
            raise ValueError(f"The levels of column {label!r} differ in type from batch to batch.") from None


@dataclass(frozen=True)
class Layout:
    labels: list[Any]
    names: list[str] | None = None
    levels: dict[int, Levels] = field(default_factory=dict)  # by the position of the column

    @classmethod
    def of(cls, table: Design | Sheet, rows: Array | None, categories: Categories) -> Self:
        """The layout of one piece, in which only `rows` count."""
        if isinstance(table, Design):
            return cls(range(table.n_columns))  # type: ignore[arg-type]
        levels = {}
        for position, used in table.levels(rows, is_whole=False).items():
            column = table.frame.get_column(label := table.labels[position])
            order = table.factorized(label)[0] if frames.has_declared_levels(column) else used
            levels[position] = Levels.of(order, used, frames.is_text(column))
        if categories.missing == "level":  # a reader takes a piece of text that is all missing for numbers
            for position, column in enumerate(table.frame.iter_columns()):
                if position not in levels and column.null_count() == len(column):
                    levels[position] = Levels.of([], [None] * (rows is None or len(rows) > 0))
        return cls(table.labels, table.names, levels)

    @classmethod
    def of_columns(cls, columns: Columns) -> Self:
        known = {factor.position: factor.base + factor.levels for factor in columns.factors}
        levels = {k: Levels.of(found, found)._replace(is_recalled=True) for k, found in known.items()}
        return cls(columns.names or columns.labels or range(columns.count), columns.names, levels)  # type: ignore[arg-type]

    def joined(self, other: "Layout") -> "Layout":
        """The layout of both pieces. Named columns are matched by name."""
        theirs = other.levels
        if self.names and other.names and self.names != other.names:
            if odd := set(self.names) ^ set(other.names):
                raise ValueError(f"Some batches have the columns {sorted(odd)} and others do not.")
            theirs = {self.names.index(other.names[position]): found for position, found in theirs.items()}
        spelled, their_spelled = spelled_labels(self), spelled_labels(other)
        if are_reordered(spelled, their_spelled):
            raise ValueError(f"Some batches have their columns in another order. {ONLY_STRINGS}")
        if len(self.labels) != len(other.labels):
            raise ValueError(f"Some batches have {len(self.labels)} columns and others {len(other.labels)}.")
        if mixed := self.levels.keys() ^ theirs.keys():
            raise ValueError(
                f"Column {self.labels[min(mixed)]!r} holds numbers in some batches, and text, categories or "
                "only missing values in others. Give it one type, and fill what is missing."
            )
        levels = {position: self.levels[position].joined(theirs[position]) for position in sorted(theirs)}
        labels = other.labels if spelled and spelled == their_spelled else self.labels  # a model recalls text
        return Layout(labels, self.names, levels)

    def columns(self, categories: Categories, bases: Bases) -> Columns:
        """What a model learns from these pieces."""
        found = self._found()
        for position, levels in found.items():
            if self.levels[position].is_text:
                frames.refuse_spelled_numbers(self.labels[position], [x for x in levels if x is not None])
        return Columns.of(self, found, categories, bases)

    def all_levels(self, categories: Categories) -> Columns:
        """The columns with no base level, for sums that more pieces will join."""
        return Columns.of(self, self._found(), Categories(missing=categories.missing), Bases.NONE)

    def _found(self) -> dict[int, list[Any]]:
        return {k: self.levels[k].found(self.labels[k]) for k in sorted(self.levels)}


def recoding(old: Columns, new: Columns, n_targets: int) -> tuple[Any, Array]:
    """The sparse M and the vector c for which [X y] in the new columns is [X y] @ M + c in the old."""
    by_name = bool(old.names and new.names)

    def keys(columns: Columns) -> list[tuple[Any, ...]]:
        label = columns.name if by_name else int
        levels = [(label(f.position), level) for f in columns.factors for level in f.levels]
        return [(label(k),) for k in columns.numeric] + levels + [(None, k) for k in range(n_targets)]

    sources, targets = ({key: j for j, key in enumerate(keys(columns))} for columns in (old, new))
    entries = [(1.0, i, targets[key]) for key, i in sources.items() if key in targets]
    constant = np.zeros(len(targets))
    for factor in old.factors:  # a base level is one less the other levels
        label = old.name(factor.position) if by_name else factor.position
        if factor.base and (j := targets.get((label, *factor.base))) is not None:
            constant[j] = 1
            entries += [(-1.0, sources[label, level], j) for level in factor.levels]
    values, *places = zip(*entries, strict=True)
    return sp.csr_array((values, places), shape=(len(sources), len(targets))), constant
