"""What a model knows of its input: the columns of the table, and the terms that are made of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from typing import Any, Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.schema.blanks import Blanks, with_indicators
from fastglm.design.schema.categorical import Categorical
from fastglm.design.schema.encoding import Encoding, placed
from fastglm.design.schema.frames import FrameView, Key
from fastglm.design.schema.growing import grown
from fastglm.design.schema.options import Categories
from fastglm.design.schema.terms import Event, Numeric, Term, from_document, mixed_types, to_document

ONLY_STRINGS = "Columns are matched by name only if all their labels are strings."
DOCUMENTED = "count", "names", "labels", "offset", "response", "terms"


@dataclass(frozen=True)
class Schema:
    """The `count` columns that a model was trained on, and its terms.

    A design puts the dense terms first and the sparse ones after them. Users see coefficients in the order
    of the terms: `to_user` and `to_design` convert.
    """

    count: int
    names: list[str] | None
    terms: list[Term]
    categories: Categories = field(default_factory=Categories, compare=False)
    labels: list[str] | None = field(default=None, compare=False)  # see `FrameView.spelled_labels`
    # What only a formula says. The offset and the response are dense terms of one column.
    offset: Term | None = None
    response: Term | None = field(default=None, compare=False)

    @staticmethod
    @lru_cache(16)  # small fits count microseconds
    def of_numbers(count: int) -> "Schema":
        return Schema(count, None, [Numeric(range(count))])

    @property
    def keys(self) -> Sequence[Key]:
        return self.names or range(self.count)

    @cached_property
    def _positions(self) -> dict[Key, int]:
        return {name: position for position, name in enumerate(self.names or ())}

    def position(self, key: Key) -> int:
        return self._positions[key] if isinstance(key, str) else key

    @cached_property
    def is_plain(self) -> bool:
        """Whether the design is the table itself."""
        return len(self.terms) == 1 and self.terms[0] == Numeric(self.keys) and not self.offset

    @cached_property
    def factors(self) -> list[Categorical]:
        return [term for term in self.terms if isinstance(term, Categorical)]

    @cached_property
    def width(self) -> int:
        """The number of design columns."""
        return sum(term.width for term in self.terms)

    @cached_property
    def blanks(self) -> Blanks | None:
        """The indicators of missing numbers, if such are allowed."""
        return next((term for term in self.terms if isinstance(term, Blanks)), None)

    @cached_property
    def takes_arrays(self) -> bool:
        """Whether the terms need no more than a table of numbers."""
        return self.is_plain or (self.terms == [Numeric(self.keys), self.blanks] and not self.offset)

    @cached_property
    def places(self) -> list[range | Array]:
        """The design columns of each term."""
        starts = {True: 0, False: sum(term.width for term in self.terms if term.is_dense)}
        end, places = sum(term.reserved for term in self.terms), list[range | Array]()
        for term in self.terms:
            first = starts[term.is_dense]
            starts[term.is_dense] += term.reserved
            if term.width > term.reserved:
                numbers = _numbers(term)
                places.append(numbers + np.where(numbers < term.reserved, first, end - term.reserved))
            else:
                places.append(range(first, first + term.width))
        return places

    @cached_property
    def _order(self) -> Array | None:
        """The design column of each of the user's coefficients, or `None` if the orders are the same."""
        starts = [place.start for place in self.places if isinstance(place, range)]
        if len(starts) == len(self.terms) and starts == sorted(starts):
            return None
        arrays = [np.arange(p.start, p.stop) if isinstance(p, range) else p for p in self.places]
        return np.concatenate(arrays)

    def to_user(self, coef: Array) -> Array:
        """Reorder the last axis from the design's order to the terms'."""
        return coef if self._order is None else coef[..., self._order]

    def to_design(self, coef: Array) -> Array:
        """Reorder the last axis from the terms' order to the design's."""
        return coef if self._order is None else coef[..., self._inverse_order]

    def user_columns(self, columns: Array) -> Array:
        """Where some design columns stand in the terms' order."""
        return columns if self._order is None else self._inverse_order[columns]

    @cached_property
    def _inverse_order(self) -> Array:
        inverse = np.empty(self.width, np.intp)
        inverse[self._order] = np.arange(self.width)
        return inverse

    @cached_property
    def sources(self) -> Array:
        """For each design column, the position of the first input column that it comes from."""
        if self.is_plain:
            return np.arange(self.count)
        parts = []
        for term in self.terms:
            keys = term.inputs if term.is_columnwise else term.inputs[:1]
            parts.append(np.broadcast_to(np.array([self.position(key) for key in keys], int), term.width))
        return self.to_design(np.concatenate(parts))

    @cached_property
    def groups(self) -> Array:
        """For each design column, the number of its group: see `group_names`."""
        sizes = [np.ones(term.width, int) if term.is_columnwise else [term.width] for term in self.terms]
        counts = np.concatenate(sizes)
        return self.to_design(np.repeat(np.arange(len(counts)), counts))

    @cached_property
    def is_smooth(self) -> Array:
        """Whether each design column belongs to a term that has a penalty of its own."""
        return self.to_design(np.repeat([t.is_smooth for t in self.terms], [t.width for t in self.terms]))

    @cached_property
    def smooth_terms(self) -> list[Term]:
        return [term for term in self.terms if term.is_smooth]

    def refuse_smooth_terms(self, by: str) -> None:
        if self.smooth_terms:
            raise ValueError(
                f"{self.smooth_terms[0].label} needs REML on all the rows of one target, so it cannot be "
                f"used in {by}. Use cr() or C() there."
            )

    def group_names(self) -> list[str]:
        """A name for each term, or for each coefficient of a term that only lists columns."""
        return [name for t in self.terms for name in (t.names() if t.is_columnwise else [t.label])]

    def coef_names(self) -> Array:
        """A name for each of the user's coefficients: `age`, `region[north]`."""
        return np.array([name for term in self.terms for name in term.names()], object)

    def design_names(self) -> Array:
        return self.to_design(self.coef_names())

    def refuse_non_finite(self, design: Design) -> None:
        """Raise ValueError, naming the column, if the design holds NaN or infinity."""
        if found := design.find_non_finite():
            column = repr(self.group_names()[self.groups[found[0]]]) if self.names else self.sources[found[0]]
            cause = "NaN (a missing value)" if np.isnan(found[1]) else "infinity"
            raise ValueError(f"X contains {cause} in column {column}. Fill it or drop the row.")

    @cached_property
    def _inputs(self) -> set[Key]:
        return {key for term in (*self.terms, self.offset) if term for key in term.inputs}

    def matched(self, view: FrameView) -> FrameView:
        """The view under this schema's keys. Columns are matched by name if both have names."""
        if self.names and view.names:
            if absent := self._inputs.difference(view.names):
                raise ValueError(f"X lacks columns that the model was trained on: {sorted(absent)}.")
            return view.variant(bool(self.blanks))
        if _are_reordered(self.labels, view.spelled_labels):
            raise ValueError(f"The columns of X are in another order than in training. {ONLY_STRINGS}")
        return view.variant(bool(self.blanks), self.keys)

    def open(self, view: FrameView, rows: Array | None = None) -> Encoding:
        """A frame, ready to be encoded in any ranges of rows. Only `rows` must have known levels."""
        return Encoding(self.terms, self.offset, self.matched(view), rows)

    def encode(self, table: Design | FrameView, rows: Array | None = None) -> Design:
        """The design of a frame, or of an array if the schema `takes_arrays`."""
        if not isinstance(table, Design):
            is_in_order = not (self.names and table.names) or self.names == table.names
            if table.block is None or not (self.is_plain and is_in_order):
                return self.open(table, rows).design()
            table = Design(self.matched(table).block)
        if not self.blanks:
            return table
        keys = self.blanks.columns
        return with_indicators(table, list(map(self.position, keys)) if self.names else keys)  # type: ignore[arg-type]

    @cached_property
    def event(self) -> Callable[[Event], "kernels.Matrix | None"]:
        """From a dict to the design of its one row; or to `None`, if `encode` must take it or refuse it."""
        parts = [term.event_fields(bool(self.blanks)) for term in self.terms]
        if None in parts or self.offset or not self.names:
            return lambda event: None
        pairs: list[tuple[Term, Any]] = list(zip(self.terms, parts, strict=True))
        dense = [field for term, own in pairs if term.is_dense for field in own]
        sparse = [own for term, own in pairs if not term.is_dense]
        widths = [term.reserved for term in self.terms if not term.is_dense]
        return kernels.EventReader(dense + placed(sparse, widths), self.width - len(dense)).read

    @cached_property
    def _firsts(self) -> list[tuple[Term, int, int]]:
        """Each term, with what to add to the numbers of its reserved columns, and to those of its others."""
        terms = sorted(self.terms, key=lambda term: not term.is_dense)
        *firsts, end = accumulate((term.reserved for term in terms), initial=0)
        return [(term, first, end - term.reserved) for term, first in zip(terms, firsts, strict=True)]

    def formula_event(self, event: Event) -> "tuple[kernels.Matrix, Array | None] | None":
        """`event` for predictions from terms that the kernels do not know, with the formula's offset."""
        columns, values = [], []
        try:
            with np.errstate(all="ignore"):
                offset = np.array([self.offset.at_event(event)[0][1]]) if self.offset else None
                for term, first, later in self._firsts:
                    for j, value in term.at_event(event):
                        columns.append(j + (first if j < term.reserved else later))
                        values.append(value)
        except (LookupError, OverflowError, TypeError):  # the last two: a huge integer, and a list as a level
            return None
        csr = np.array(values), np.array(columns, np.int32), np.array([0, len(values)], np.int32), self.width
        return kernels.Matrix(1, None, csr, None), offset

    def grown(self, table: Design | FrameView, rows: Array | None = None) -> "Schema":
        """The schema with the levels that `rows` bring, appended to the design. This one stays valid."""
        if self.takes_arrays or isinstance(table, Design):
            return self
        view, terms = self.matched(table), list(self.terms)
        n_appended = before = sum(term.width - term.reserved for term in terms)
        for k, term in enumerate(self.terms):
            grow = partial(grown, term) if isinstance(term, Categorical) else term.grown
            terms[k] = grow(view, rows, n_appended)
            n_appended += terms[k].width - term.width
        return replace(self, terms=terms) if n_appended > before else self

    def merge(self, other: "Schema") -> "Schema":
        """The draft of two pieces of a table. Named columns are matched by name."""
        by_name = bool(self.names and other.names)
        if by_name and (odd := self._positions.keys() ^ other._positions.keys()):
            raise ValueError(f"Some batches have the columns {sorted(odd)} and others do not.")
        if _are_reordered(self.labels, other.labels):
            raise ValueError(f"Some batches have their columns in another order. {ONLY_STRINGS}")
        if self.count != other.count:
            raise ValueError(f"Some batches have {self.count} columns and others {other.count}.")
        own, theirs = self._learners(by_name), other._learners(by_name)
        if mixed := own.keys() ^ theirs.keys():
            raise mixed_types(min(mixed, key=str)[1])
        terms = list(self.terms)
        for key, k in own.items():
            terms[k] = terms[k].merge(other.terms[theirs[key]])
        return replace(self, terms=terms, categories=other.categories) if own else self

    def _learners(self, by_name: bool) -> dict[Any, int]:
        """The place in `terms` of each that is more than plain numbers, by its label or its first column."""

        def key(term: Term) -> Key:
            return self.position(term.column) if isinstance(term, Categorical) and not by_name else term.label

        return {(type(t), key(t)): k for k, t in enumerate(self.terms) if not isinstance(t, Numeric)}

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what it has cached."""
        return type(self), tuple(getattr(self, f.name) for f in fields(self))

    def document(self) -> dict[str, Any]:
        """The schema as plain values and arrays, for a saved file."""
        own = {name: to_document(getattr(self, name)) for name in DOCUMENTED}
        return own | {"categories": dict(vars(self.categories))}

    @classmethod
    def from_document(cls, document: dict[str, Any], most: int) -> Self:
        """The inverse of `document`, for a file that is too small for any count above `most`."""
        own = {name: from_document(document[name]) for name in DOCUMENTED}
        schema = cls(**own, categories=Categories(**document["categories"]))
        if not schema._is_sound(most):
            raise ValueError("the columns and the terms do not fit together")
        return schema

    def _is_sound(self, most: int) -> bool:
        count, names, terms = self.count, self.names, self.terms
        if names is None and type(count) is int and self.takes_arrays:  # SGD saves only those it has seen
            most = 2**31
        if type(count) is not int or not 0 < count <= most + len(terms) + len(names or ()):
            return False
        if names is not None and (type(names) is not list or list(map(type, names)) != [str] * count):
            return False
        keys, singles = self._positions or range(count), filter(None, (self.offset, self.response))
        if type(terms) is not list or not all(isinstance(term, Term) for term in (*terms, *singles)):
            return False
        if not (terms and all(_are_among(term.inputs, keys) for term in terms)) or self.width >= 2**31:
            return False
        later = [_numbers(t)[_numbers(t) >= t.reserved] - t.reserved for t in terms if t.width > t.reserved]
        n_appended = sum(term.width - term.reserved for term in terms)
        return not later or np.array_equal(np.sort(np.concatenate(later)), np.arange(n_appended))


def _numbers(grown_term: Any) -> Array:
    """See `GrownCategorical`."""
    return np.asarray(grown_term.numbers)


def _are_among(inputs: Sequence[Key], keys: Any) -> bool:
    ends = (inputs[0], inputs[-1]) if type(inputs) is range and inputs else inputs
    return all(type(key) in (str, int) and key in keys for key in ends)


def _are_reordered(labels: list[str] | None, others: list[str] | None) -> bool:
    return bool(labels and others and labels != others and sorted(labels) == sorted(others))
