"""A fitted model as trees of arithmetic, which each export translates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from fastglm._typing import Array
from fastglm.design.formula.expressions import Call, Constant, Lookup
from fastglm.design.formula.parts import Number
from fastglm.design.formula.product import Product
from fastglm.design.schema import Blanks, Categorical, Numeric, Term
from fastglm.fitting.online import OnlineModel
from fastglm.model import FittedModel

Node = Any  # an expression of a formula, or a `Dot`. `Call` may also be "abs" or "if_negative".
TAIL_DEGREE = 24  # of the polynomial in the normal tail, which leaves an error near 1e-15


@dataclass(frozen=True, eq=False)
class Dot:
    """Plain columns, or the indicators of their missing values, times coefficients by output."""

    term: Numeric | Blanks
    coef: Array


def summands(model: FittedModel) -> list[Node]:
    """What adds up to the linear predictors."""
    intercept = np.broadcast_to(np.asarray(model.intercept, np.float64), model.n_outputs)
    if not (np.isfinite(model.coef).all() and np.isfinite(intercept).all()):
        raise ValueError("coef_ and intercept_ must be finite.")
    pairs = [(term, coef) for term, coef in model.coef_by_term() if term.inputs]
    pairs += [(model.schema.offset, np.ones((1, 1)))] if model.schema.offset else []
    return [Lookup((), intercept), *starmap(_of_term, pairs)]


def _of_term(term: Term, coef: Array) -> Node:
    match term:
        case Numeric() | Blanks():
            return Dot(term, coef)
        case Categorical():
            return Lookup((term,), np.pad(coef, [(0, len(term.base)), (0, 0)]))
        case Number():
            return call("*", Lookup((), coef[0]), term.argument)
        case Product():
            return term.expression(coef)
    raise ValueError(
        f"The columns {list(term.inputs)} are {type(term).__name__.lower()}, which cannot be exported."
    )


class Places(NamedTuple):
    """Where the values of a factor lie along its axis of a `padded` table."""

    known: dict[Any, int]  # by level: all numbers, or else all text
    missing: int
    unseen: int

    @classmethod
    def of(cls, factor: Categorical) -> "Places":
        levels = factor.levels + factor.base
        zero, refused = len(levels), len(levels) + 1
        found = {level: k for k, level in enumerate(levels)}
        unseen = zero if factor.unseen == "zero" else refused
        missing = found.pop(None, refused if factor.missing == "error" else unseen)
        known = found if are_numbers(found) else {str(level): k for level, k in found.items()}
        if len(known) < len(found):
            raise ValueError(f"Column {factor.label!r} has levels that differ only in type. Make them text.")
        return cls(known, missing, unseen)


def are_numbers(levels: Any) -> bool:
    return bool(levels) and all(isinstance(level, Real | np.bool_) for level in levels)


def padded(lookup: Lookup) -> Array:
    """The table, with two more places for each factor: one that adds nothing, and one of NaN that refuses."""
    values = lookup.values
    for axis, key in enumerate(lookup.keys):
        if isinstance(key, Categorical):
            zero = 0 * values.take([0], axis)
            values = np.concatenate([values, zero, zero * np.nan], axis)
    return values


def call(function: str, *arguments: Node) -> Call:
    return Call(function, tuple(Constant(float(x)) if isinstance(x, Real) else x for x in arguments))


@cache
def _tail_polynomial() -> Array:
    """P, highest power first, for which `erfc(x) = t * exp(P(2 * t - 1) - x**2)` at `t = 2 / (2 + x)`."""

    def exact(u: Array) -> Array:
        t = (u + 1) / 2
        return np.log(erfcx(2 / t - 2) / t)

    return Chebyshev.interpolate(exact, TAIL_DEGREE).convert(kind=Polynomial).coef[::-1]


def _normal_cdf(z: Node) -> Node:
    """SQLite and DuckDB have no error function, and ONNX Runtime has it in single precision only."""
    t = call("/", 2, call("+", 2, call("*", 0.5**0.5, call("abs", z))))
    u, (total, *lower) = call("-", call("*", 2, t), 1), _tail_polynomial()
    for coefficient in lower:
        total = call("+", call("*", total, u), coefficient)
    tail = call("*", call("*", 0.5, t), call("exp", call("-", total, call("*", 0.5, call("*", z, z)))))
    return call("if_negative", z, tail, call("-", 1, tail))


def _clipped(z: Node) -> Node:
    """`(clip(z, -1, 1) + 1) / 2`."""
    above = call("if_negative", call("-", 1, z), 1, call("/", call("+", z, 1), 2))
    return call("if_negative", call("+", z, 1), 0, above)


def response_of(model: FittedModel) -> str | None:
    """The name of the map from predictors to means or probabilities, or `None` if the loss gives none."""
    if isinstance(model, OnlineModel) and model.classes is not None:
        names = {"log_loss": "logit", "softmax": "logit", "modified_huber": "clipped"}
        return names.get(model.state.rule.loss)
    return model.link


RESPONSES: dict[str, Callable[[Node], Node]] = {  # the mean, from the linear predictor
    "identity": lambda z: z,
    "log": lambda z: call("exp", z),
    "inverse": lambda z: call("/", 1, z),
    "logit": lambda z: call("/", 1, call("+", 1, call("exp", call("neg", z)))),
    "cloglog": lambda z: call("-", 1, call("exp", call("neg", call("exp", z)))),
    "probit": _normal_cdf,
    "clipped": _clipped,
}
REREADING = {"probit", "clipped"}  # the responses that read the predictor more than once
