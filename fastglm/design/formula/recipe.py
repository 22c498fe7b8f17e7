"""How a formula and a training table become a list of terms of full rank."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import groupby

from fastglm._typing import Array
from fastglm.design.formula.curves import Curve, Smooth
from fastglm.design.formula.monotone import with_steps
from fastglm.design.formula.parser import parse
from fastglm.design.formula.parts import Levels, Number, Part
from fastglm.design.formula.product import MOST_LOOKUPS, Product
from fastglm.design.formula.vocabulary import PartMaker, refuse_absent
from fastglm.design.matrix import Design
from fastglm.design.schema import Bases, Categorical, FrameView, Key, Numeric, Recipe, Schema, Term

Span = tuple[frozenset[str], frozenset[str]]  # the parts with no reference, and those that avoid theirs
LOOKUP_TERMS = 4  # that may each store `MOST_LOOKUPS` columns; more share that room


@dataclass(frozen=True)
class FormulaRecipe(Recipe):
    """With no `formula`, each column is a term. `trends` is 1 or -1 for each column that must be monotone."""

    formula: str | None = None
    trends: dict[Key, int] = field(default_factory=dict)
    has_intercept: bool = True

    @property
    def response(self) -> Term | None:
        text = self.formula and parse(self.formula).response
        return Number(text.strip("`"), text) if text else None

    def terms(self, view: FrameView) -> list[Term]:
        terms = super().terms(view) if self.formula is None else self._written(self.formula, view)
        terms = [with_steps(term, self.trends, view) for term in terms]
        if self.formula is None:
            return terms
        numbers = dict.fromkeys(key for term in terms for key in _numbers(term))
        crosses = [tuple(term.inputs) for term in terms if self._is_hashed(term)]
        terms = [term for term in terms if not self._is_hashed(term)]
        return terms + self.shared_terms(list(numbers), crosses) or [Numeric([])]

    def _is_hashed(self, term: Term) -> bool:
        if isinstance(term, Product) and (term.absorbed or term.is_shrunk or not term.is_factor):
            return False
        return bool(self.categories.hash_bits and _parts(term))

    def _written(self, text: str, view: FrameView) -> list[Term]:
        formula, found = parse(text, tuple(view.labels) if "." in text else ()), dict[Hashable, Term]()
        for variables in formula.terms:
            found.setdefault(_meaning(term := _term(variables, PartMaker(self, view, False))), term)
        for variables in formula.absorbed:
            term = _term(variables, PartMaker(self, view, True))
            found.pop(_meaning(term), None)
            found[_meaning(term)] = term
        terms: list[Term] = []
        for is_plain, group in groupby(found.values(), lambda term: isinstance(term, Numeric)):
            run = list(group)
            terms += [Numeric([key for term in run for key in term.inputs])] if is_plain else run
        refuse_absent(formula.named + [key for term in terms for key in term.inputs], view)
        factors = [part.label for term in terms for part in _parts(term) if isinstance(part, Levels)]
        if unknown := [label for label in self.categories.base if label not in factors]:
            raise ValueError(f"A base level is given for {unknown[0]!r}, which is no factor of the formula.")
        return terms

    def learn(self, table: Design | FrameView, rows: Array | None) -> Schema:
        if self.formula is None:
            return super().learn(table, rows)
        if isinstance(table, Design) or not table.names:
            raise ValueError("A formula needs X to be a data frame whose column names are all strings.")
        text = parse(self.formula).offset
        offset = Number(f"offset({text})", text) if text else None
        refuse_absent(offset.inputs if offset else [], table)
        terms = super().learn(table, rows).terms
        inputs = {key for term in (*terms, offset) if term for key in term.inputs}
        names = [name for name in table.names if name in inputs] or table.names[:1]
        return Schema(len(names), names, terms, self.categories, offset=offset, response=self.response)

    def settle(self, terms: list[Term], bases: Bases) -> list[Term]:
        """Each term leaves out what the earlier ones span, by patsy's rule. Absorbed factors go first."""
        spanned: set[Span] = {(frozenset(), frozenset())} if self.has_intercept else set()
        n_curves = sum(isinstance(part, Curve) for term in terms for part in _parts(term))
        lookups, settled = MOST_LOOKUPS * LOOKUP_TERMS // max(n_curves, LOOKUP_TERMS), dict[int, Term]()
        for k, term in sorted(enumerate(terms), key=lambda pair: not pair[1].absorbed):
            if isinstance(term, Categorical):
                if 1 not in (omitted := self._omitted(_parts(term), spanned, bases)):
                    settled[k] = term.settle(True) if omitted else replace(term, base=[]).settle(False)
                continue
            settled[k] = term = term.settle(bases is not Bases.NONE and _is_beside_constant(term, spanned))
            if isinstance(term, Numeric):
                spanned |= {(frozenset([name]), frozenset()) for name in term.names()}
            elif isinstance(term, Product):
                omitted = [] if term.is_smooth else self._omitted(term.parts, spanned, bases)
                settled[k] = replace(term, omitted=omitted, most_lookups=0 if self.is_stream else lookups)
        return [settled[k] for k in sorted(settled)]

    def _omitted(self, parts: list[Part], spanned: set[Span], bases: Bases) -> list[int]:
        """The patterns that a term leaves out. A penalty keeps them, unless a part needs its base."""
        numbers = frozenset(part.label for part in parts if part.reference is None)
        patterns, needing = {0: frozenset[str]()}, 0
        for k, part in enumerate(parts):
            if part.reference is not None:
                patterns |= {bits | 1 << k: labels | {part.label} for bits, labels in patterns.items()}
                needing |= part.needs_base << k
        known = [bits for bits, labels in patterns.items() if (numbers, labels) in spanned]
        spanned |= {(numbers, labels) for labels in patterns.values()}
        return [bits for bits in known if bases is not Bases.NONE or needing & ~bits]


def _term(variables: tuple[str, ...], maker: PartMaker) -> Term:
    """A plain column or factor is the term that a frame with no formula would give it."""
    label, is_shrunk = ":".join(name.strip("`") for name in variables), False
    parts: dict[tuple[type, str], Part] = {}
    for variable in variables:
        if variable.startswith("offset("):
            raise ValueError(f"The formula has {label}, but an offset must stand alone, before any |.")
        parts |= {(type(part), part.label): part for part in maker.parts(variable)}
        is_shrunk |= variable.startswith("re(")
    first, *others = parts.values()
    if len(variables) > 1 and any(kind is Smooth for kind, _ in parts):
        raise ValueError(f"The formula has {label}, but s() must stand alone. Write s(x, by=factor).")
    if maker.absorbs and (is_shrunk or any(kind is not Levels for kind, _ in parts)):
        raise ValueError(f"Only factors can follow | in a formula, not {label}.")
    if isinstance(first, Number) and not others and first.inputs == [first.label]:
        return Numeric([first.label])
    if isinstance(first, Levels) and not (others or is_shrunk or maker.absorbs):
        return replace(first.factor, base=first.base)
    return Product(label, [first, *others], [], is_shrunk, maker.absorbs)


def _parts(term: Term) -> list[Part]:
    if isinstance(term, Categorical):
        return [Levels.of(term)]
    return term.parts if isinstance(term, Product) else []


def _is_beside_constant(term: Term, spanned: set[Span]) -> bool:
    """Whether it is one curve, in each level of any factors, and adding constants to it changes no span."""
    factors = frozenset(part.label for part in _parts(term) if isinstance(part, Levels))
    return len(_parts(term)) == len(factors) + 1 and (frozenset(), factors) in spanned


def _numbers(term: Term) -> list[Key]:
    """The columns that a term reads as numbers."""
    readers = [term] if isinstance(term, Numeric) else [p for p in _parts(term) if not isinstance(p, Levels)]
    return [key for reader in readers for key in reader.inputs]


def _meaning(term: Term) -> Hashable:
    """What is the same for two spellings of a term, such as `a` and `C(a)`."""
    is_shrunk = isinstance(term, Product) and term.is_shrunk
    return frozenset((type(part), part.label) for part in _parts(term)) or term.label, is_shrunk
