"""The parameters `formula` and `monotone`, and the y and the offset that a formula takes from X."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastglm._typing import Array, Table
from fastglm.design.formula.parser import parse
from fastglm.design.formula.recipe import FormulaRecipe
from fastglm.design.matrix import Design
from fastglm.design.schema import FrameView, Recipe, Schema, Term
from fastglm.inputs.checks import check_choice
from fastglm.inputs.tables import open_table
from fastglm.inputs.targets import read_numbers

TRENDS = {"increasing": 1, "decreasing": -1}


def with_formula(recipe: Recipe, formula: Any, fit_intercept: bool, monotone: Any = None) -> Recipe:
    """The recipe under an estimator's `formula` and `monotone`."""
    if formula is None and monotone is None:
        return recipe
    if formula is not None:
        if not isinstance(formula, str):
            raise ValueError(f"formula must be None or a string, not {formula!r}.")
        parse(formula)
    if not isinstance(monotone, Mapping | None):
        raise ValueError(f"monotone must map columns to 'increasing' or 'decreasing', not {monotone!r}.")
    trends = {k: TRENDS[check_choice(f"monotone[{k!r}]", way, TRENDS)] for k, way in (monotone or {}).items()}
    return FormulaRecipe(**vars(recipe), formula=formula, trends=trends, fit_intercept=fit_intercept)


def read_response(response: Term | None, table: Design | FrameView, y: Any) -> Any:
    """The y that was passed, or else the formula's left side."""
    if response is None:
        return y
    is_column = list(response.inputs) == [response.label]
    if not (isinstance(table, FrameView) and all(map(table.has, response.inputs))):
        if y is None:
            raise ValueError(f"X lacks the formula's left side, {response.label}. Add it to X, or pass y.")
        return y
    if is_column:
        return table.values(response.label) if y is None else y
    (own,) = response.encode(table, None)
    if y is not None and not np.allclose(read_numbers(y, "y", len(own)), own, 1e-5, 1e-6 * abs(own).max()):
        raise ValueError(f"y differs from the formula's left side, {response.label}. Leave y out.")
    return own


def read_from_table(schema: Schema, X: Table, y: Any) -> tuple[Any, Array | None]:
    """For a score: y, and the formula's offset."""
    terms = [term for term in (schema.response, schema.offset) if term]
    if not terms:
        return y, None
    table = open_table(X)
    own = schema.offset.encode(table, None)[0] if schema.offset and isinstance(table, FrameView) else None
    return read_response(schema.response, table, y), own


def total_offset(own: Array | None, given: Array | None, n_outputs: int) -> Array | None:
    """The formula's offset, which every output shares, plus the checked one that was passed."""
    if own is None:
        return given
    own = own if n_outputs == 1 else np.repeat(own[:, None], n_outputs, axis=1)
    return own if given is None else own + given
