"""How a training table becomes a list of terms."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import groupby

from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.schema.categorical import Categorical
from fastglm.design.schema.options import Bases, Categories
from fastglm.design.schema.schema import Schema
from fastglm.design.schema.terms import Numeric, Term
from fastglm.design.schema.view import FrameView, Key


@dataclass(frozen=True)
class Recipe:
    """A term for each column, by its type. A formula is a subclass with other `terms` and `settle`."""

    categories: Categories = field(default_factory=Categories)
    missing_numbers: str = "error"
    unpenalised: Callable[[Schema], Collection[Key]] | None = None  # the factors that need a base in any case
    is_stream: bool = False  # whether rows will come that the schema has not seen

    @property
    def response(self) -> Term | None:
        """What gives y, where that may be left out."""
        return None

    def has_intercept(self, fit_intercept: bool) -> bool:
        return fit_intercept

    def terms(self, view: FrameView) -> list[Term]:
        """The blank terms of a frame."""
        terms: list[Term] = []
        for is_factor, run in groupby(view.keys, lambda key: self._is_factor(view, key)):
            keys = list(run)
            if is_factor:
                terms += [self.categorical(key, view) for key in keys]
            else:
                terms.append(Numeric(keys if view.names else range(int(keys[0]), int(keys[-1]) + 1)))
        factors = [view.label(term.column) for term in terms if isinstance(term, Categorical)]
        if unknown := [label for label in self.categories.base if label not in factors]:
            raise ValueError(
                f"A base level is given for {unknown[0]!r}, which is no categorical column of X."
            )
        return terms

    def _is_factor(self, view: FrameView, key: Key) -> bool:
        """A reader takes a piece of text that is all missing for numbers."""
        is_blank = self.categories.missing == "level" and view.column(key).null_count() == view.n_rows
        return is_blank or not view.holds_numbers(key)

    def categorical(self, key: Key, view: FrameView) -> Categorical:
        options, label = self.categories, view.label(key)
        base = [options.base[label]] if label in options.base else []
        return Categorical(key, [], base, options.missing, options.unseen)

    def settle(self, terms: list[Term], bases: Bases) -> list[Term]:
        """The terms of the model, from those that have seen every piece."""
        settled, is_first = [], True
        for term in terms:
            drops_base = False
            if isinstance(term, Categorical):
                drops_base = bases is Bases.ALL or (bases is Bases.ALL_BUT_FIRST and not is_first)
                term, is_first = term.with_declared_levels() if self.is_stream else term, False
            settled.append(term.settle(drops_base))
        return settled

    def learn(self, table: Design | FrameView, rows: Array | None) -> Schema:
        """What `rows` of one piece show: a draft, in which every level has a column."""
        if isinstance(table, Design):
            return Schema.of_numbers(table.n_columns)
        terms = [term.learn(table, rows) for term in self.terms(table)]
        return Schema(len(table.labels), table.names, terms, self.categories, table.spelled_labels)

    def schema(self, draft: Schema, bases: Bases) -> Schema:
        """The schema of the model, from the merged drafts of all the pieces."""
        if draft.is_plain:
            return draft
        terms, free = self.settle(draft.terms, bases), self.unpenalised(draft) if self.unpenalised else ()
        terms = [t.with_base() if isinstance(t, Categorical) and t.column in free else t for t in terms]
        return replace(draft, terms=terms)
