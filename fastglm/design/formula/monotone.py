"""Monotone effects. A curve or an ordered factor is written as steps, whose coefficients have one sign."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np

from fastglm._typing import Array
from fastglm.design.formula.curves import Cut, Spline
from fastglm.design.formula.expressions import trend
from fastglm.design.formula.parts import Levels, Number, OfNumber, Part
from fastglm.design.formula.product import Product, parts_of
from fastglm.design.schema import Categorical, FrameView, Key, Numeric, Schema, Term
from fastglm.design.schema.blanks import Blanks

Trends = Mapping[Key, int]  # 1 or -1, by the name of a column or of a part


def _is_named(part: Term, keys: Collection[Key]) -> bool:
    return any(key in keys for key in ((part.label, *part.inputs) if isinstance(part, Part) else part.inputs))


def with_steps(term: Term, trends: Trends, view: FrameView) -> Term:
    """The blank term, with each part that must be monotone made cumulative."""
    if isinstance(term, Categorical) and term.column in trends:
        term = Product(term.label, [Levels.of(term)])
    if not isinstance(term, Product):
        return term
    parts = list(term.parts)
    for k, part in enumerate(parts):
        if not _is_named(part, trends) or isinstance(part, Number):
            continue
        key = part.inputs[0]
        if isinstance(part, Levels) and not (view.holds_numbers(key) or view.column(key).is_ordered):
            raise ValueError(
                f"monotone names {part.label!r}, whose levels have no order. Make its type ordered."
            )
        if term.is_shrunk or not isinstance(part, Levels | Cut | Spline):
            raise ValueError(f"{term.label} cannot be monotone. Use bs, cr, s, cut or an ordered factor.")
        parts[k] = replace(part, is_cumulative=True)
    return replace(term, parts=parts)


def monotone_signs(schema: Schema, trends: Trends) -> Array:
    """For each design column, 1 if its coefficient must not be negative, -1 if not positive, and else 0."""
    signs = np.zeros(schema.width, int)
    terms = [(k, term) for k, term in enumerate(schema.terms) if not isinstance(term, Blanks)]
    for key, direction in trends.items():
        owners = [k for k, term in terms if any(_is_named(part, [key]) for part in parts_of(term))]
        if not owners:
            raise ValueError(f"monotone names {key!r}, which is in no term of the model.")
        if len(owners) > 1:
            raise ValueError(
                f"monotone names {key!r}, which must then be in one term, not {len(owners)}. For a curve in "
                "each level, write factor + factor:term."
            )
        term, place = schema.terms[owners[0]], schema.places[owners[0]]
        if isinstance(term, Product):
            columns, sign = _steps(term, key)
            signs[np.asarray(place)[columns]] = sign * direction
        elif isinstance(term, Numeric):
            signs[place[term.inputs.index(key)]] = direction
        else:
            raise ValueError(f"{term.label} cannot be monotone.")
    return signs


def _steps(term: Product, key: Key) -> tuple[Array, int]:
    """The columns that make a term rise with `key` if they all have one sign, and that sign."""
    part = next(part for part in term.parts if _is_named(part, [key]))
    sign = trend(part.arithmetic) if isinstance(part, OfNumber) and key != part.label else 1
    if not sign or (key != part.label and len(part.inputs) > 1):
        raise ValueError(f"{part.label} may rise and fall with {key!r}. Let monotone name {part.label!r}.")
    masks = [own.steps if own is part else np.ones(own.width, bool) for own in term.parts]
    is_step, others = reduce(np.multiply.outer, masks).ravel(), [p for p in term.parts if p is not part]
    factors = [p for p in others if isinstance(p, Levels | Cut) and not (p.is_cumulative or key in p.inputs)]
    if is_step.sum() > is_step[term.cells].sum() or len(factors) < len(others):
        raise ValueError(f"{term.label} cannot be monotone in {key!r}: only factors may multiply it.")
    return np.flatnonzero(is_step[term.cells]), sign
