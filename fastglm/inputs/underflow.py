"""Columns and targets so small that their squares vanish, and the solvers take them for zeros."""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.schema import Schema
from fastglm.solvers.dispatch import Task

TINY = 1e-150
USUAL = 1e10  # data that small leave a coefficient above this size, or below its inverse


def find_underflow(rows: Rows, task: Task, coef: Array, schema: Schema) -> str | None:
    """What is too small, if that has harmed the fit. Usual coefficients spare a look at the data."""
    penalty, flat = task.penalty, coef.ravel()
    are_all_odd = not USUAL**-2 < kernels.inner(flat, flat) < USUAL**2
    if not are_all_odd and penalty.factors is None and (penalty.alpha > TINY or abs(flat).min() > 1 / USUAL):
        return None
    cause = f"has no value above {TINY:g} in size, so its squares vanish. Rescale it"
    if are_all_odd and task.loss.has_units:
        largest = rows.fold(lambda block: abs(block.counted().y).max(axis=0, initial=0), np.maximum)
        if _is_tiny(largest).any():
            return f"y {cause}."
    sizes = abs(coef).max(axis=1, initial=0)
    # A penalty rightly holds such a column at zero, unless it was chosen for a table that has no other kind.
    is_free = penalty.alpha * penalty.factor_of_each(len(coef)) <= TINY
    suspects = is_free & ((sizes < 1 / USUAL) | (sizes > USUAL))
    if not (suspects.any() or are_all_odd) or not len(coef):
        return None
    for some in rows.sample(64), rows:
        largest = some.fold(_largest_x, np.maximum)
        if largest[suspects].min(initial=largest.max()) > TINY:
            return None
    found = np.flatnonzero(_is_tiny(largest) & (suspects | _is_tiny(largest.max())))
    return f"Column {schema.design_names()[found[0]]!r} {cause} or drop it." if len(found) else None


def _is_tiny(sizes: Array) -> Array:
    return (sizes > 0) & (sizes <= TINY)


def _largest_x(block: Observations) -> Array:
    design = block.counted().design
    return abs(design.extents()).max(axis=0) if design.n_rows else np.zeros(design.n_columns)
