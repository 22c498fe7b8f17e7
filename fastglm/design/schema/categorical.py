"""The term of a column of levels: a coefficient for each, but for a base."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from fastglm._typing import Array
from fastglm.design.schema import frames
from fastglm.design.schema.terms import Entries, Term
from fastglm.design.schema.view import FrameView, Key

NO_COLUMN, UNSEEN = -1, -2


class Seen(NamedTuple):
    """What the pieces of a table have shown of a column, besides the levels that rows have."""

    order: list[Any]  # of the levels, with any that its type declares and no row has
    is_text: bool


@dataclass(frozen=True)
class Categorical(Term):
    """`None` among the levels stands for a missing value. `missing` and `unseen` are as in `Categories`."""

    column: Key
    levels: list[Any] = field(default_factory=list)  # those that have a coefficient
    base: list[Any] = field(default_factory=list)  # the one that has none, if any
    missing: str = "error"
    unseen: str = "error"
    seen: Seen | None = field(default=None, compare=False, repr=False)  # until it is settled

    def __post_init__(self) -> None:
        if not (type(self.levels) is type(self.base) is list and len(self.base) <= 1):
            raise ValueError("A categorical term needs a list of levels and at most one base.")

    @property
    def inputs(self) -> Sequence[Key]:
        return (self.column,)

    @property
    def width(self) -> int:
        return len(self.levels)

    def with_base(self) -> Self:
        """This term, with its first level as the base unless it has one."""
        return self if self.base else replace(self, levels=self.levels[1:], base=self.levels[:1])

    def level_names(self) -> list[str]:
        """The levels as text. The missing one is "missing", in angle brackets if a level has that name."""
        missing, taken = "missing", {str(level) for level in self.base + self.levels if level is not None}
        while missing in taken:
            missing = f"<{missing}>"
        return [missing if level is None else str(level) for level in self.levels]

    def names(self) -> list[str]:
        label = self.label
        return [f"{label}[{level}]" for level in self.level_names()]

    def learn(self, view: FrameView, rows: Array | None) -> Self:
        column, used = view.column(self.column), view.used(self.column, rows)
        order = view.factorized(self.column)[0][:-1]
        levels = list(compress(order, used.tolist()))
        if not frames.has_declared_levels(column):
            order = levels = sorted(levels)
        return replace(self, levels=levels + [None] * int(used[-1]), seen=Seen(order, frames.is_text(column)))

    def merge(self, other: Self) -> Self:
        """The levels come in the order that one frame of both pieces would give. `self` may be settled."""
        assert other.seen
        had = self.levels if self.seen else self.base + self.levels
        own = self.seen or Seen([level for level in had if level is not None], False)
        order = list(dict.fromkeys(own.order + other.seen.order))
        if not self.seen and len(order) == len(other.seen.order):
            order = other.seen.order  # a model has forgotten where its unused levels go
        elif _is_sorted(own.order) and _is_sorted(other.seen.order):
            try:
                order.sort()
            except TypeError:
                raise ValueError(
                    f"The levels of column {self.column!r} differ in type from batch to batch."
                ) from None
        used = {*had, *other.levels}
        levels = [level for level in (*order, None) if level in used]
        seen = Seen(order, own.is_text or other.seen.is_text)
        return replace(other, column=self.column, levels=levels, seen=seen)

    def with_declared_levels(self) -> Self:
        """With a coefficient for each level that the column's type declares, as a stream may bring any."""
        assert self.seen
        return replace(self, levels=self.seen.order + [None] * (None in self.levels[-1:]))

    def settle(self, drops_base: bool) -> Self:
        if self.seen and self.seen.is_text:
            frames.refuse_spelled_numbers(self.column, self.seen.order)
        levels, base = list(self.levels), self.base or self.levels[: int(drops_base)]
        if base:
            if base[0] not in levels:
                raise ValueError(f"Column {self.column!r} has no level {base[0]!r} to serve as its base.")
            levels.remove(base[0])
        return replace(self, levels=levels, base=base, seen=None)

    @cached_property
    def codes(self) -> dict[Any, int]:
        """The column of each level."""
        return dict.fromkeys(self.base, NO_COLUMN) | dict(zip(self.levels, range(self.width), strict=True))

    def columns_of(self, view: FrameView, rows: Array | None) -> tuple[Array, Array]:
        """Each row's code, and for each code its column, or -1 for none."""
        levels, codes = view.factorized(self.column)
        table = np.fromiter(map(self.codes.get, levels, repeat(UNSEEN)), np.int32, len(levels))
        refused = (table == UNSEEN) & (self.unseen == "error")
        refused[-1] |= self.missing == "error"
        if refused.any() and (found := np.flatnonzero(refused & view.used(self.column, rows))).size:
            raise self._refusal(view.label(self.column), levels[found[0]])
        return codes, np.maximum(table, NO_COLUMN)

    def encode(self, view: FrameView, rows: Array | None) -> list[Entries]:
        entries = Entries(*self.columns_of(view, rows))
        return [entries] if self.levels else []

    def _refusal(self, label: Any, level: Any) -> ValueError:
        if level is None and self.missing == "error":
            cause, option = "a missing value", "missing='level'"
        else:
            cause, option = f"the level {level!r}, which training did not have", "unseen='zero'"
        return ValueError(f"Column {label!r} has {cause}. To allow it, pass categories=Categories({option}).")


def _is_sorted(levels: list[Any]) -> bool:
    try:
        return levels == sorted(levels)
    except TypeError:  # categories of mixed types have no order
        return False
