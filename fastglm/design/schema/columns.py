"""What a model knows of its input's columns: their names, and the levels of the categorical ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, Literal, Protocol, Self

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.schema import frames

NO_COLUMN, UNSEEN = -1, -2
ONLY_STRINGS = "Columns are matched by name only if all their labels are strings."


@dataclass(frozen=True)
class Categories:
    """How to encode a frame's categorical and string columns.

    Parameters
    ----------
    base : mapping from column name to level
        The level that gets no coefficient. A column not named here drops its first level when the fit has
        no penalty, and keeps every level when it has one. With no intercept, the first column keeps them too.
    missing : {"error", "level"}
        Whether a missing value is refused or forms a level of its own.
    unseen : {"error", "zero"}
        Whether a level that training did not have is refused or adds nothing to the prediction.
    """

    base: Mapping[Any, Any] = field(default_factory=dict)
    missing: Literal["error", "level"] = "error"
    unseen: Literal["error", "zero"] = "error"

    def __post_init__(self) -> None:
        if not isinstance(self.base, Mapping):
            raise ValueError(f"base must map column names to levels, not {self.base!r}.")
        if self.missing not in ("error", "level"):
            raise ValueError(f"missing must be 'error' or 'level', not {self.missing!r}.")
        if self.unseen not in ("error", "zero"):
            raise ValueError(f"unseen must be 'error' or 'zero', not {self.unseen!r}.")


class Bases(Enum):
    """Which categorical columns drop their first level, unless the user names one to drop."""

    NONE = auto()
    ALL = auto()
    ALL_BUT_FIRST = auto()  # whose levels then do the work of the intercept

    @classmethod
    def of(cls, is_penalised: bool, has_intercept: bool) -> "Bases":
        return cls.NONE if is_penalised else cls.ALL if has_intercept else cls.ALL_BUT_FIRST


@dataclass(frozen=True)
class Factor:
    """One categorical column. `None` among its levels stands for a missing value."""

    position: int
    levels: list[Any]  # those that have a coefficient
    base: list[Any]  # the one that has none, if any

    @cached_property
    def codes(self) -> dict[Any, int]:
        return dict.fromkeys(self.base, NO_COLUMN) | {level: k for k, level in enumerate(self.levels)}


class Header(Protocol):
    """The labels of a table's columns, which are names if all are strings."""

    @property
    def labels(self) -> list[Any]: ...

    @property
    def names(self) -> list[str] | None: ...


def spelled_labels(table: Header) -> list[str] | None:
    """The labels of a frame as text, where they are not names: numbers, tuples or a mixture."""
    return None if table.names or isinstance(table.labels, range) else list(map(str, table.labels))


def are_reordered(labels: list[str] | None, others: list[str] | None) -> bool:
    return bool(labels and others and labels != others and sorted(labels) == sorted(others))


class Sheet:
    """A frame whose columns are each factorized at most once."""

    def __init__(self, frame: frames.Frame) -> None:
        self.frame, self.labels = frame, frame.columns
        self.block = frames.as_block(frame)
        self._factorized: dict[Any, tuple[list[Any], Array]] = {}

    @property
    def names(self) -> list[str] | None:
        return list(self.labels) if all(isinstance(label, str) for label in self.labels) else None

    def factorized(self, label: Any) -> tuple[list[Any], Array]:
        """The levels, with `None` last so that the code -1 finds it, and the codes."""
        if label not in self._factorized:
            levels, codes = frames.factorize(self.frame.get_column(label))
            self._factorized[label] = [*levels, None], np.ascontiguousarray(codes)
        return self._factorized[label]

    def used(self, label: Any, rows: Array | None) -> Array:
        """Which of a column's levels occur in `rows`."""
        levels, codes = self.factorized(label)
        codes, used = codes if rows is None else codes[rows], np.zeros(len(levels), np.uint8)
        used[-1] = codes.min(initial=0) < 0
        for first in range(0, len(codes), 2**15):  # most levels show early
            kernels.mark_levels(codes[first : first + 2**15], used)
            if used[:-1].all():
                break
        return used.view(bool)

    def levels(
        self, rows: Array | None = None, *, keep_unused: bool = False, is_whole: bool = True
    ) -> dict[int, list[Any]]:
        """The levels that each categorical column has in `rows`, by the column's position.

        Only a whole table can show that its text is really numbers.
        """
        found: dict[int, list[Any]] = {}
        for position, label in enumerate(self.labels if self.block is None else ()):
            column = self.frame.get_column(label)
            if frames.holds_numbers(column):
                continue
            levels, used = self.factorized(label)[0], self.used(label, rows)
            used[:-1] |= keep_unused
            named = [level for level, keep in zip(levels[:-1], used, strict=False) if keep]
            if is_whole and frames.is_text(column):
                frames.refuse_spelled_numbers(label, named)
            found[position] = named if frames.has_declared_levels(column) else sorted(named)
            found[position] += [None] * int(used[-1])
        return found


@dataclass(frozen=True)
class Columns:
    """The columns that a model was trained on.

    A design puts the numeric columns first and the levels after them. Users see coefficients in the order
    of their frame: `to_user` and `to_design` convert.
    """

    count: int
    names: list[str] | None = None
    factors: list[Factor] = field(default_factory=list)
    categories: Categories = field(default_factory=Categories)
    labels: list[str] | None = field(default=None, compare=False)  # see `spelled_labels`

    @classmethod
    def of(cls, sheet: Header, levels: dict[int, list[Any]], categories: Categories, bases: Bases) -> Self:
        """The columns of a training frame, given the `levels` found in it."""
        labels = [sheet.labels[position] for position in levels]
        if unknown := [label for label in categories.base if label not in labels]:
            raise ValueError(
                f"A base level is given for {unknown[0]!r}, which is no categorical column of X."
            )
        factors: list[Factor] = []
        for label, (position, found) in zip(labels, levels.items(), strict=True):
            has_base = bases is Bases.ALL or (bases is Bases.ALL_BUT_FIRST and bool(factors))
            base = [categories.base[label]] if label in categories.base else found[: int(has_base)]
            if base and base[0] not in found:
                raise ValueError(f"Column {label!r} has no level {base[0]!r} to serve as its base.")
            factors.append(Factor(position, [level for level in found if level not in base], base))
        return cls(len(sheet.labels), sheet.names, factors, categories, spelled_labels(sheet))

    @cached_property
    def numeric(self) -> list[int]:
        """The positions of the numeric columns."""
        categorical = {factor.position for factor in self.factors}
        return [position for position in range(self.count) if position not in categorical]

    @cached_property
    def sources(self) -> Array:
        """For each design column, the position of the input column that it comes from."""
        if not self.factors:
            return np.arange(self.count)
        return np.array(self.numeric + [f.position for f in self.factors for _ in f.levels], np.int64)

    def to_user(self, coef: Array) -> Array:
        """Reorder the last axis from the design's order to the frame's."""
        return coef[..., np.argsort(self.sources, kind="stable")] if self.factors else coef

    def to_design(self, coef: Array) -> Array:
        """Reorder the last axis from the frame's order to the design's."""
        return coef[..., np.argsort(np.argsort(self.sources, kind="stable"))] if self.factors else coef

    def name(self, position: int) -> str:
        return self.names[position] if self.names else f"x{position}"

    def design_names(self) -> Array:
        """A name for each design column: `age`, `region[north]`."""
        names = [self.name(position) for position in self.numeric]
        for factor in self.factors:
            levels = ["missing" if level is None else level for level in factor.levels]
            names += [f"{self.name(factor.position)}[{level}]" for level in levels]
        return np.array(names, object)

    def refuse_non_finite(self, design: Design) -> None:
        """Raise ValueError, naming the column, if the design holds NaN or infinity."""
        if found := design.find_non_finite():
            position = int(self.sources[found[0]])
            column = repr(self.names[position]) if self.names else position
            cause = "NaN (a missing value)" if np.isnan(found[1]) else "infinity"
            raise ValueError(f"X contains {cause} in column {column}. Fill it or drop the row.")

    def encode(self, sheet: Sheet, rows: Array | None = None) -> Design:
        """The design of a frame, whose columns are matched by name. Only `rows` must have known levels."""
        labels = self.names if self.names and sheet.names else sheet.labels
        if self.labels and are_reordered(self.labels, spelled_labels(sheet)):
            raise ValueError(f"The columns of X are in another order than in training. {ONLY_STRINGS}")
        if sheet.block is not None and labels == sheet.labels and not self.factors:
            return Design(sheet.block)
        if absent := set(labels) - set(sheet.labels):
            raise ValueError(f"X lacks columns that the model was trained on: {sorted(absent)}.")
        dense = [frames.numbers(sheet.frame.get_column(labels[position])) for position in self.numeric]
        codes, tables, width = [], [], 0
        for factor in self.factors:
            label = labels[factor.position]
            table = self._level_columns(factor, sheet, label, rows)
            if factor.levels:
                codes.append(sheet.factorized(label)[1])
                tables.append(np.where(table < 0, ~width, table + width).astype(np.int32))
                width += len(factor.levels)
        return Design(
            dense or np.empty((len(sheet.frame), 0)), _indicators(codes, tables, width) if codes else None
        )

    def _level_columns(self, factor: Factor, sheet: Sheet, label: Any, rows: Array | None) -> Array:
        """For each of the sheet's levels, its column among the factor's, or a negative number for none."""
        levels = sheet.factorized(label)[0]
        table = np.array([factor.codes.get(level, UNSEEN) for level in levels])
        refused = (table == UNSEEN) & (self.categories.unseen == "error")
        refused[-1] |= self.categories.missing == "error"
        if not (refused.any() and (found := np.flatnonzero(refused & sheet.used(label, rows))).size):
            return table
        if (level := levels[found[0]]) is None and self.categories.missing == "error":
            cause, option = "a missing value", "missing='level'"
        else:
            cause, option = f"the level {level!r}, which training did not have", "unseen='zero'"
        raise ValueError(f"Column {label!r} has {cause}. To allow it, pass categories=Categories({option}).")


def _indicators(codes: list[Array], tables: list[Array], width: int) -> Any:
    """The CSR matrix with one entry a row for each factor."""
    shape = len(codes[0]), len(codes)
    indices, values = np.empty(shape, np.int32), np.empty(shape, np.float32)
    for_rows(partial(kernels.write_indicators, codes, tables, indices, values), shape[0], shape[1])
    starts = np.arange(0, indices.size + 1, len(codes), dtype=np.int32 if indices.size < 2**31 else np.int64)
    return sp.csr_array((values.ravel(), indices.ravel(), starts), shape=(shape[0], width))
