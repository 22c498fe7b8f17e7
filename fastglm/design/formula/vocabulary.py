"""What each call in a formula means. Options have their names in R, in patsy, or in both."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np

from fastglm.design.formula.curves import (
    HIGHEST_DEGREE,
    MOST_KNOTS,
    Cut,
    KnotRequest,
    NaturalSpline,
    Polynomial,
    Smooth,
    Spline,
)
from fastglm.design.formula.parts import Levels, Number, OfNumber, Part
from fastglm.design.formula.syntax import arguments, arithmetic, function_of, literal, read_call, refusal
from fastglm.design.schema import FrameView, Key, Recipe


@dataclass
class PartMaker:
    """Makes the parts of terms, before they have seen any row."""

    recipe: Recipe
    view: FrameView
    absorbs: bool  # whether the terms follow the bar, so that every column is a factor

    def parts(self, variable: str) -> list[Part]:
        parts = self._parts(read_call(variable))
        return [replace(p, fill=0.0) if self.recipe.fills and isinstance(p, OfNumber) else p for p in parts]

    def _factor(self, name: str, **changes: Any) -> Part:
        refuse_absent([name], self.view)
        return Levels.of(replace(self.recipe.categorical(name, self.view), **changes))

    def _parts(self, node: ast.expr) -> list[Part]:
        function, text = function_of(node), ast.unparse(node)
        if isinstance(node, ast.Name):
            refuse_absent([name := _column(node)], self.view)
            if self.absorbs:
                return [self._factor(name, is_chosen=True)]
            # Truth values are levels, as in R.
            is_factor = self.recipe.is_factor(self.view, name) or self.view.column(name).kind == "flags"
            return [self._factor(name) if is_factor else Number(name, text)]
        if function == "C":
            given = arguments(node, "x", "base", x=_column, base=lambda base: [_base(base)])
            return [self._factor(given.pop("x"), **given, is_chosen=True)]
        if function == "re":
            return [self._factor(arguments(node, "x", x=_column)["x"], base=[], is_chosen=True)]
        if function == "s":
            return self._smooth(node, text)
        return [CURVES[function](node, text) if function in CURVES else Number(text, _variable(node))]

    def _smooth(self, node: ast.expr, text: str) -> list[Part]:
        """As in mgcv, a curve is centred unless it multiplies a number."""
        given = arguments(node, "x", "k", "by", "bs", x=_variable, by=self._parts)
        by = given.get("by", [])
        if given.get("bs", "cr") != "cr" or any(type(part) not in (Levels, Cut, Number) for part in by):
            raise ValueError(
                f"In {text}, bs must be 'cr', and by a factor or a number. For bs='re', use re()."
            )
        wanted = KnotRequest(_count(text, given, "k", 3, MOST_KNOTS, 10))
        return [*by, Smooth(text, given["x"], has_constant=Number in map(type, by), wanted=wanted)]


def refuse_absent(names: Sequence[Key], view: FrameView) -> None:
    if absent := [name for name in names if not view.has(name)]:
        raise ValueError(f"The formula uses {absent[0]!r}, which is no column of X.")


def _column(node: ast.expr) -> str:
    if not isinstance(node, ast.Name):
        raise ValueError(f"The formula has {ast.unparse(node)} where it needs the name of a column.")
    return node.id.strip("`")


def _variable(node: ast.expr) -> str:
    arithmetic(node)
    return ast.unparse(node)


def _base(node: ast.expr) -> Any:
    """A level, alone or as patsy and formulaic name a base."""
    if function_of(node) not in ("Treatment", "contr.treatment"):
        return literal(node)
    match node:
        case ast.Call(_, [level], []) | ast.Call(_, [], [ast.keyword("reference" | "base", level)]):
            return literal(level)
    raise refusal(node)


def _count(text: str, given: dict[str, Any], name: str, low: int, high: int, default: Any = None) -> int:
    if type(value := given.get(name, default)) is not int or not low <= value <= high:
        raise ValueError(f"In {text}, {name} must be a whole number from {low} to {high:,}, not {value!r}.")
    return value


def _flag(text: str, given: dict[str, Any], name: str, default: bool) -> bool:
    if type(value := given.get(name, default)) is not bool:
        raise ValueError(f"In {text}, {name} must be True or False, not {value!r}.")
    return value


def _numbers(text: str, name: str, value: Any, *, finite: bool = True) -> list[float]:
    """Ascending."""
    values = value if type(value) is list else [value]
    ends = () if finite else (-inf, inf)
    are_numbers = all(type(x) in (int, float) and (abs(x) < 1e308 or x in ends) for x in values)
    if not are_numbers:
        raise ValueError(f"In {text}, {name} takes only {'finite ' * finite}numbers.")
    if len(values) > MOST_KNOTS:
        raise ValueError(f"In {text}, {name} must be at most {MOST_KNOTS:,} numbers.")
    return sorted(map(float, values))


def _wanted(text: str, given: dict[str, Any], spare: int) -> KnotRequest:
    """The knots of a spline that has `spare` more columns than inner knots."""
    bounds = {name: given.get(name) for name in ("lower_bound", "upper_bound")}
    if "Boundary.knots" in given:
        ends = _numbers(text, "Boundary.knots", given["Boundary.knots"]) or [None]  # type: ignore[list-item]
        bounds = {"lower_bound": ends[0], "upper_bound": ends[-1]}
    low, high = (None if x is None else _numbers(text, name, [x])[0] for name, x in bounds.items())
    if given.get("knots") is None:
        df = _count(text, given, "df", max(spare, 1), MOST_KNOTS, spare)
        return KnotRequest(2 + df - spare, None, low, high)
    inner = _numbers(text, "knots", given["knots"])
    if given.get("df") not in (None, len(inner) + spare):
        raise ValueError(f"In {text}, df and knots disagree. Give one of them.")
    return KnotRequest(2 + len(inner), inner, low, high)


def _bs(node: ast.expr, text: str) -> Part:
    in_patsy, in_r = ("include_intercept", "lower_bound", "upper_bound"), ("intercept", "Boundary.knots")
    given = arguments(node, "x", "df", "knots", "degree", *in_patsy, *in_r, x=_variable)
    degree = _count(text, given, "degree", 0, HIGHEST_DEGREE, 3)
    has_constant = _flag(text, given, "include_intercept", False) or _flag(text, given, "intercept", False)
    wanted = _wanted(text, given, degree + has_constant)
    return Spline(text, given["x"], [], degree, has_constant, wanted=wanted)


def _cr(node: ast.expr, text: str) -> Part:
    given = arguments(node, "x", "df", "knots", "lower_bound", "upper_bound", "constraints", x=_variable)
    if given.get("constraints") not in (None, "center") or not given.keys() & {"df", "knots"}:
        raise ValueError(f"{text} needs df or knots, and takes no constraints but 'center'.")
    has_constant = given.get("constraints") is None
    wanted = _wanted(text, given, 1 + has_constant)
    return NaturalSpline(text, given["x"], has_constant=has_constant, wanted=wanted)


def _poly(node: ast.expr, text: str) -> Part:
    given = arguments(node, "x", "degree", "raw", x=_variable)
    degree = _count(text, given, "degree", 1, HIGHEST_DEGREE, 1)
    if _flag(text, given, "raw", False):
        return Polynomial(text, given["x"], np.eye(degree + 1)[:, 1:].tolist())
    return Polynomial(text, given["x"], wanted=KnotRequest(degree))


def _cut(node: ast.expr, text: str) -> Part:
    given = arguments(node, "x", "breaks", "right", "include.lowest", x=_variable)
    right = _flag(text, given, "right", True)
    if type(given.get("breaks")) is not list:
        wanted = KnotRequest(1 + _count(text, given, "breaks", 2, MOST_KNOTS))
        return Cut(text, given["x"], [], right, wanted=wanted)
    breaks = _numbers(text, "breaks", given["breaks"], finite=False)
    if len(set(breaks)) < max(len(breaks), 2):
        raise ValueError(f"{text} needs two or more breaks, all different.")
    return Cut(text, given["x"], breaks, right, wanted=KnotRequest(len(breaks)))


CURVES = {"bs": _bs, "cr": _cr, "poly": _poly, "cut": _cut}
