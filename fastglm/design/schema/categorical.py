"""The term of a column of levels: a coefficient for each, but for a base."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.schema.frames import FrameView, Key
from fastglm.design.schema.levels import EXACT_INTEGERS, NO_COLUMN, REFUSED, UNSEEN, LevelIndex
from fastglm.design.schema.terms import Entries, Event, Term
from fastglm.design.schema.text import check_text
from fastglm.exceptions import warn


class Seen(NamedTuple):
    """What the pieces of a table have shown of a column, besides the levels that rows have."""

    order: list[Any]  # of the levels, with any that its type declares and no row has
    is_text: bool
    n_rows: int | None = None  # unknown in a stream


@dataclass(frozen=True)
class Categorical(Term):
    """`None` among the levels stands for a missing value. `missing` and `unseen` are as in `Categories`."""

    column: Key
    levels: list[Any] = field(default_factory=list)  # those that have a coefficient
    base: list[Any] = field(default_factory=list)  # the one that has none, if any
    missing: str = "error"
    unseen: str = "error"
    seen: Seen | None = field(default=None, compare=False, repr=False)  # until it is settled
    is_chosen: bool = field(default=False, compare=False, repr=False)  # by name, so its text is not doubted

    def __post_init__(self) -> None:
        if not (type(self.levels) is type(self.base) is list and len(self.base) <= 1):
            raise ValueError("A categorical term needs a list of levels and at most one base.")

    @property
    def inputs(self) -> Sequence[Key]:
        return (self.column,)

    @cached_property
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
        levels = view.used_levels(self.column, rows)
        blank = [levels.pop()] if used[-1] else []
        if (order := column.declared) is None:
            try:
                order = levels = sorted(levels)
            except TypeError:
                raise ValueError(f"Column {column.label!r} holds {column.kind}. Give it one type.") from None
        elif len(order) >= len(used):  # the column has factorized only the levels that it uses
            levels = list(filter(set(levels).__contains__, order))
        seen = Seen(order, column.is_text, view.n_rows if rows is None else len(rows))
        return replace(self, levels=levels + blank, seen=seen)

    def merge(self, other: Self) -> Self:
        """The levels come in the order that one frame of both pieces would give. `self` may be settled."""
        assert other.seen
        had = self.levels if self.seen else self.base + self.levels
        own = self.seen or Seen([level for level in had if level is not None], False)
        order = list(dict.fromkeys(own.order + other.seen.order))
        if not self.seen and len(order) == len(other.seen.order):
            order = other.seen.order  # a model has forgotten where its unused levels go
        elif is_sorted(own.order) and is_sorted(other.seen.order):
            try:
                order.sort()
            except TypeError:
                raise ValueError(
                    f"The levels of column {self.column!r} differ in type from batch to batch."
                ) from None
        used = {*had, *other.levels}
        levels = [level for level in (*order, None) if level in used]
        n_rows = own.n_rows and other.seen.n_rows and own.n_rows + other.seen.n_rows
        seen = Seen(order, own.is_text or other.seen.is_text, n_rows)
        return replace(other, column=self.column, levels=levels, seen=seen)

    def with_declared_levels(self) -> Self:
        assert self.seen
        levels = self.seen.order + [None] * (None in self.levels[-1:])
        return replace(self, levels=levels, seen=self.seen._replace(n_rows=None))

    def settle(self, drops_base: bool) -> Self:
        if self.seen and self.seen.is_text and not self.is_chosen:
            texts = [level for level in self.seen.order if isinstance(level, str)]
            check_text(self.column, texts, self.seen.n_rows)
        levels, base = list(self.levels), self.base or self.levels[: int(drops_base)]
        if base:
            if base[0] not in levels:
                raise ValueError(f"Column {self.column!r} has no level {base[0]!r} to serve as its base.")
            levels.remove(base[0])
        return replace(self, levels=levels, base=base, seen=None)

    @cached_property
    def index(self) -> LevelIndex:
        """The column of each level."""
        return self.new_index()

    @cached_property
    def numbers(self) -> Array:
        """What the index holds for each of `levels`."""
        return np.arange(self.width, dtype=np.int32)

    def new_index(self) -> LevelIndex:
        """A draft's base is still among its levels. Of two numbers for a level, the first stays."""
        index, base = LevelIndex(REFUSED if self.missing == "error" else None), [] if self.seen else self.base
        index.assign(base, np.full(len(base), NO_COLUMN, np.int32))
        index.assign(self.levels, self.numbers)
        return index

    def look_up(self, view: FrameView) -> tuple[Array, Array | None]:
        """Each row's code, and the index's number for each code; or for plain text, each row's number."""
        if (search := (self.column, self.index, self.limit)) not in view.found:
            column = view.column(self.column)
            if column.is_unread_text:
                view.found[search] = self.index.find_texts(column.cells, self.limit), None
            else:
                levels, codes = column.factorized
                view.found[search] = codes, self.index.find(levels, self.limit)
        return view.found[search]

    def new_levels(self, view: FrameView, rows: Array | None) -> list[Any]:
        """Those that `rows` bring."""
        levels = view.factorized(self.column)[0]
        are_new = (self.index.find(levels, self.limit) == UNSEEN) & view.used(self.column, rows)
        self._refuse_other_type(view.label(self.column), new := list(compress(levels, are_new.tolist())))
        return new

    def _in_step(self, view: FrameView) -> tuple[Array, Array] | None:
        """`look_up` with no index, where the rows have just this term's levels in order, as in training."""
        if "index" in vars(self) or self.seen or view.column(self.column).is_unread_text:
            return None
        (levels, codes), used = view.factorized(self.column), view.used(self.column, None)
        if np.count_nonzero(used) != len(self.base) + self.width:
            return None
        if view.used_levels(self.column, None) != self.base + self.levels:
            return None
        table = np.full(len(levels), UNSEEN, np.int32)
        table[used] = np.append(np.full(len(self.base), NO_COLUMN), self.numbers)
        table[-1] = REFUSED if self.missing == "error" else table[-1]
        return codes, table

    def _checked(self, view: FrameView, rows: Array | None) -> tuple[Array, Array | None]:
        """`look_up`, if `rows` have only what is allowed."""
        codes, table = self._in_step(view) or self.look_up(view)
        if table is None and self._are_allowed(codes):
            return codes, None
        levels, codes = view.factorized(self.column)
        table = self.index.find(levels, self.limit) if table is None else table
        if table[:-1].min(initial=0) < NO_COLUMN or (table[-1] < NO_COLUMN and codes.min() < 0):
            self._judge(view, levels, table, view.used(self.column, rows))
        return codes, np.maximum(table, NO_COLUMN)

    def _are_allowed(self, numbers: Array) -> bool:
        """Whether plain text needs no look at its levels."""
        if (lowest := numbers.min()) != UNSEEN or self.unseen == "error" or self.index.others:
            return bool(lowest >= NO_COLUMN)
        blank = self.index.find([None], self.limit)[0]
        return len(numbers) == 1 or bool(((numbers != UNSEEN) & (numbers != blank)).any())

    def _judge(self, view: FrameView, levels: list[Any], table: Array, used: Array) -> None:
        label, advice = view.label(self.column), "To allow it, pass categories=Categories"
        if used[-1] and table[-1] == REFUSED:
            raise ValueError(f"Column {label!r} has a missing value. {advice}(missing='level').")
        if not (unseen := list(compress(levels, (used & (table == UNSEEN)).tolist()))):
            return
        self._refuse_other_type(label, unseen)
        if self.unseen == "error":
            raise ValueError(
                f"Column {label!r} has the level {unseen[0]!r}, which training did not have. "
                f"{advice}(unseen='zero')."
            )
        if view.n_rows > 1 and unseen[0] is not None and not (used & (table != UNSEEN))[:-1].any():
            warn(
                f"Column {label!r} has only levels that training did not have, such as {unseen[0]!r}, "
                "so it adds nothing to any prediction."
            )

    def _refuse_other_type(self, label: Any, unseen: list[Any]) -> None:
        """Codes that were text and now are numbers, or the reverse, are no new levels."""
        n_others = len(self.index.others)
        n_texts = len(self.index.texts) - int(self.index.find([None], np.iinfo(np.int32).max)[0] != UNSEEN)
        for level in unseen:
            if isinstance(level, str):
                is_odd = n_others > 0 and not n_texts
            else:
                is_odd = level is not None and not n_others and (n_texts > 0 or isinstance(level, float))
            if is_odd:
                had = type(next(iter(self.index.others))).__name__ if n_others else "text"
                raise ValueError(
                    f"Column {label!r} held {had} in training, but now holds {type(level).__name__}, such as "
                    f"{level!r}. Give it the type that it had."
                )

    def columns_of(self, view: FrameView, rows: Array | None) -> tuple[Array, Array]:
        """Each row's code, and for each code its column, or -1 for none."""
        codes, table = self._checked(view, rows)
        if table is None:
            return np.maximum(codes, NO_COLUMN), np.append(np.arange(self.limit), NO_COLUMN).astype(np.int32)
        return codes, table

    def encode(self, view: FrameView, rows: Array | None) -> list[Entries]:
        entries = Entries(*self._checked(view, rows))
        return [entries] if self.width else []

    def event_fields(self, fills: bool) -> list["kernels.Field"]:
        index = self.index
        return [kernels.LevelField(self.column, index.texts, index.others, self.limit, self.unseen == "zero")]

    def at_event(self, event: Event) -> list[tuple[int, float]]:
        level, index = event[self.column], self.index
        if isinstance(level, float) and not abs(level) < EXACT_INTEGERS:
            raise LookupError(level)
        is_text = level is None or type(level) is str
        j = index.find([level], self.limit).item() if is_text else index.others[level]
        if not NO_COLUMN <= j < self.limit:
            raise LookupError(level)
        return [] if j == NO_COLUMN else [(j, 1.0)]


def is_sorted(levels: list[Any]) -> bool:
    try:
        return levels == sorted(levels)
    except TypeError:  # categories of mixed types have no order
        return False
