"""Most columns of a hashed table are empty. Under a ridge or no penalty their coefficients are 0."""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows
from fastglm.solvers.result import Fit

MANY_COLUMNS = 2**16  # the vectors of fewer stay in the cache
MOST_ENTRIES = 20  # for each column. With more, a pass costs more than the work on long vectors.
MOST_OCCUPIED = 0.5  # share of the columns


def occupied_columns(rows: Rows) -> Array | None:
    """The columns that hold anything, if it pays to leave out the others. This may take a pass."""
    design = rows.sample(64).design
    if (
        type(design) is not Design
        or not 0 < design.nonzeros_a_row * rows.n_rows < MOST_ENTRIES * rows.n_columns
    ):
        return None
    columns = np.flatnonzero(rows.fold(_marks, np.bitwise_or))
    return columns if 0 < len(columns) < MOST_OCCUPIED * rows.n_columns else None


def _marks(block: Observations) -> Array:
    design, marks = block.design, np.zeros(block.n_columns, np.uint8)
    marks[: design.n_dense] = 1
    if design.sparse is not None:
        kernels.mark_levels(design.csr.indices, marks[design.n_dense :])
    return marks


def on_columns(rows: Rows, columns: Array) -> Rows:
    """The rows with only their occupied `columns`."""
    places = np.zeros(rows.n_columns, np.int32)
    places[columns] = np.arange(len(columns))
    return rows.map(partial(_with_places, places, len(columns)))


def _with_places(places: Array, width: int, block: Observations) -> Observations:
    design, first = block.design, block.design.n_dense
    X = design.csr
    narrow = sp.csr_array((X.data, places[first:][X.indices] - first, X.indptr), (X.shape[0], width - first))
    return Observations(Design(design.dense, narrow, design.picks), block.y, block.weights, block.offset)


def narrowed(start: Fit, columns: Array) -> Fit:
    return Fit(start.coef[columns], start.intercept, 0)


def widened(fit: Fit, columns: Array, n_columns: int) -> Fit:
    """A fit of the occupied `columns`, with 0 for the others."""
    coef = np.zeros((n_columns, fit.coef.shape[1]))
    coef[columns] = fit.coef
    separating, rounded = (None if own is None else columns[own] for own in (fit.separating, fit.rounded))
    fit = replace(fit, upper=None, centre=None, is_full_rank=False)
    return replace(fit, coef=coef, separating=separating, rounded=rounded)
