"""How a training table becomes a list of terms."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

from fastglm._threads import run_all
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.schema.blanks import Blanks
from fastglm.design.schema.categorical import Categorical
from fastglm.design.schema.frames import FrameView, Key
from fastglm.design.schema.hashed import Hashed
from fastglm.design.schema.options import Bases, Categories
from fastglm.design.schema.schema import Schema
from fastglm.design.schema.terms import Numeric, Term

LEAST_THREADED_ROWS = 20_000  # in a shorter frame, a column is not worth a thread


@dataclass(frozen=True)
class Recipe:
    """A term for each column, by its type. A formula is a subclass with other `terms` and `settle`."""

    categories: Categories = field(default_factory=Categories)
    fills: bool = False  # whether a blank number counts as 0, and gets an indicator
    unpenalised: Callable[[Schema], Collection[Key]] | None = None  # the factors that need a base in any case
    is_stream: bool = False  # whether rows will come that the schema has not seen
    earlier: Schema | None = None  # of earlier rows, which show what a blank column holds

    @property
    def response(self) -> Term | None:
        """What gives y, where that may be left out."""
        return None

    def terms(self, view: FrameView) -> list[Term]:
        """The blank terms of a frame."""
        options, terms, hashed = self.categories, list[Term](), list[tuple[Key, ...]]()
        if absent := [label for label in options.columns if label not in view.labels]:
            raise ValueError(f"Categories names the column {absent[0]!r}, which X does not have.")
        for is_factor, run in groupby(view.keys, lambda key: self.is_factor(view, key)):
            keys = list(run)
            if not is_factor:
                terms.append(Numeric(keys if view.names else range(int(keys[0]), int(keys[-1]) + 1)))
            elif options.hash_bits:
                hashed += [(key,) for key in keys]
            else:
                terms += [self.categorical(key, view) for key in keys]
        factors = [view.label(term.column) for term in terms if isinstance(term, Categorical)]
        if unknown := [label for label in options.base if label not in factors]:
            raise ValueError(
                f"A base level is given for {unknown[0]!r}, which is no categorical column of X."
            )
        numbers = [key for term in terms if isinstance(term, Numeric) for key in term.columns]
        return terms + self.shared_terms(numbers, hashed)

    def is_factor(self, view: FrameView, key: Key) -> bool:
        """A reader takes a piece of text that is all missing for numbers."""
        options = self.categories
        if view.label(key) in options.columns or not view.holds_numbers(key):
            return True
        earlier = self.earlier.terms if self.earlier else []
        if any(isinstance(term, Categorical | Hashed) and key in term.inputs for term in earlier):
            return view.column(key).is_blank()
        allows_blanks = options.missing == "level" or bool(options.hash_bits)
        return allows_blanks and not self.fills and view.column(key).is_blank()

    def categorical(self, key: Key, view: FrameView) -> Categorical:
        options, label = self.categories, view.label(key)
        base = [options.base[label]] if label in options.base else []
        return Categorical(key, [], base, options.missing, options.unseen, is_chosen=label in options.columns)

    def shared_terms(self, numbers: Sequence[Key], crosses: list[tuple[Key, ...]]) -> list[Term]:
        """One term for the blanks of the `numbers`, if they may have any, and one for all that is hashed."""
        terms: list[Term] = [Blanks(numbers)] if self.fills else []
        return [*terms, Hashed(crosses, int(self.categories.hash_bits or 0))] if crosses else terms

    def settle(self, terms: list[Term], bases: Bases) -> list[Term]:
        """The terms of the model, from those that have seen every piece."""
        factors = [term for term in terms if isinstance(term, Categorical)]
        whole = factors[0] if factors and bases is Bases.ALL_BUT_FIRST else None
        return [term.settle(bases is not Bases.NONE and term is not whole) for term in terms]

    def learn(self, table: Design | FrameView, rows: Array | None) -> Schema:
        """What `rows` of one piece show: a draft, in which every level has a column."""
        if isinstance(table, Design):
            return self._learn_from_array(table, rows)
        view = table.variant(self.fills)
        tasks = [partial(self._learn, term, view, rows) for term in self.terms(view)]
        terms = run_all(tasks) if view.n_rows >= LEAST_THREADED_ROWS else [task() for task in tasks]
        return Schema(len(table.labels), table.names, terms, self.categories, table.spelled_labels)

    def _learn(self, term: Term, view: FrameView, rows: Array | None) -> Term:
        """A stream may bring a blank in any column."""
        return term if self.is_stream and isinstance(term, Blanks) else term.learn(view, rows)

    def _learn_from_array(self, X: Design, rows: Array | None) -> Schema:
        if self.categories.columns:
            raise ValueError("Categories names columns that hold levels, so X must be a frame.")
        if not self.fills:
            return Schema.of_numbers(X.n_columns)
        blanks = Blanks(keys := range(X.n_columns))
        blanks = blanks if self.is_stream else blanks.learn_from_array(X, rows)
        return Schema(len(keys), None, [Numeric(keys), blanks])

    def schema(self, draft: Schema, bases: Bases) -> Schema:
        """The schema of the model, from the merged drafts of all the pieces."""
        if draft.is_plain:
            return draft
        terms = [term.with_declared_levels() for term in draft.terms] if self.is_stream else draft.terms
        terms, free = self.settle(terms, bases), self.unpenalised(draft) if self.unpenalised else ()
        terms = [t.with_base() if isinstance(t, Categorical) and t.column in free else t for t in terms]
        return replace(draft, terms=terms)
