"""Readers of the parameters that shape a penalty."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastglm._typing import Array
from fastglm.design.schema import Key, Schema
from fastglm.inputs.checks import check_flag, check_number
from fastglm.penalties import POSITIVE, ElasticNetPenalty, Regularizer
from fastglm.penalties.base import Penalty


def read_penalty(alpha: Any, l1_ratio: Any, form: Any, positive: Any) -> Regularizer:
    """The elastic net, unless the user gave another `form` as `penalty`."""
    alpha, ratio = check_number("alpha", alpha, 0), check_number("l1_ratio", l1_ratio, 0, 1)
    bounds = POSITIVE if check_flag("positive", positive) else None
    if form is None:
        return Regularizer(alpha, ElasticNetPenalty(ratio), bounds=bounds)
    if not isinstance(form, Penalty):
        raise ValueError(
            f"penalty must be None or a fastglm.Penalty, such as Lp(1) for the lasso, not {form!r}."
        )
    if 0 < ratio < 1:
        raise ValueError("Give penalty or l1_ratio, but not both: each one sets the form of the penalty.")
    return Regularizer(alpha, form, bounds=bounds)


def read_factors(given: Any, columns: Schema) -> Array:
    """A factor for each column of the design, from one for each input column or coefficient, or by name."""
    if _is_by_name(given):
        return _factors_by_name(dict(given.items()), columns)
    factors, n_coefficients = read_amounts("penalty_factor", given), columns.width
    if len(factors) == columns.count:
        return factors[columns.sources]
    if len(factors) == n_coefficients:
        return columns.to_design(factors)
    either = f" or {n_coefficients} coefficients" if n_coefficients != columns.count else ""
    raise ValueError(f"penalty_factor has {len(factors)} values, but X has {columns.count} columns{either}.")


def _is_by_name(given: Any) -> bool:
    is_series = hasattr(given, "items") and all(isinstance(name, str) for name, _ in given.items())
    return is_series or isinstance(given, Mapping)


def unpenalised_factors(given: Any, has_intercept: bool, draft: Schema) -> list[Key]:
    """The categorical columns that `penalty_factor` frees as a whole, and that therefore need a base.

    With no intercept, the levels of the first do its work.
    """
    if _is_by_name(given):
        amounts = dict(given.items())
    else:
        values = read_amounts("penalty_factor", given)
        amounts = dict(zip(draft.keys, values, strict=True)) if len(values) == draft.count else {}
    free = [f for f in draft.factors if np.array_equal(amounts.get(f.column), 0)]
    return [f.column for f in free if amounts.keys().isdisjoint(f.names())][not has_intercept :]


def _factors_by_name(given: dict[Any, Any], columns: Schema) -> Array:
    """The factor of a level, such as `region[north]`, overrides that of its column."""
    positions = {name: k for k, name in enumerate(columns.names or range(columns.count))}
    levels = {name: j for j, name in enumerate(columns.design_names())} if columns.factors else {}
    if unknown := [name for name in given if name not in positions and name not in levels]:
        raise ValueError(f"penalty_factor names {unknown[0]!r}, which is no column of X.")
    checked = {name: check_number(f"penalty_factor[{name!r}]", value, 0) for name, value in given.items()}
    factors = np.ones(columns.count)
    for name in checked.keys() & positions.keys():
        factors[positions[name]] = checked[name]
    factors = factors[columns.sources]
    for name in checked.keys() - positions.keys():
        factors[levels[name]] = checked[name]
    return factors


def read_amounts(name: str, given: Any) -> Array:
    """A copy of one or more finite numbers, none of them negative."""
    try:
        amounts = np.array(given, np.float64, ndmin=1)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers, not {given!r}.") from None
    if amounts.ndim != 1 or not len(amounts):
        raise ValueError(f"{name} must be a flat list of one or more numbers, not of shape {amounts.shape}.")
    if len(bad := amounts[~(np.isfinite(amounts) & (amounts >= 0))]):
        raise ValueError(f"{name} must hold finite numbers of at least 0, not {bad[0]:g}.")
    return amounts
