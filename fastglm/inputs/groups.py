"""The label of each row's group, as users pass it, and the rows of each group."""

from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.grouping import Grouping
from fastglm.design.schema.columns import read_column
from fastglm.design.schema.text import warn_of_twins
from fastglm.inputs.targets import read_array

SHORTEST_RUNS = 4  # rows, on average, for it to pay to read each run of one label once
MISSING = "groups has missing labels, or labels of mixed types."


class Runs(NamedTuple):
    """Runs of successive rows that have one label."""

    labels: Array  # sorted; some may have no rows
    codes: Array  # each run's index into them
    lengths: Array | None  # None where each row is a run

    def by_row(self, of_label: Array) -> Array:
        return of_label[self.codes] if self.lengths is None else np.repeat(of_label[self.codes], self.lengths)


def read_groups(groups: Any, n_rows: int, weights: Array | None) -> tuple[Array, Grouping]:
    """The sorted labels, and the rows of each. A row of weight 0 is in no group."""
    runs = _read_runs(groups, n_rows)
    if isinstance(runs.labels[0], str):
        warn_of_twins("The groups", runs.labels.tolist())
    has_all = weights is None or weights.all()
    if has_all and runs.lengths is not None and (np.diff(runs.codes) > 0).all():
        return runs.labels[runs.codes], Grouping(np.r_[0, np.cumsum(runs.lengths)], None)
    codes = runs.by_row(np.arange(len(runs.labels)))
    counts = np.bincount(codes if has_all else codes[weights != 0], minlength=len(runs.labels))
    if not has_all:
        codes[weights == 0] = -1
    ends, order = np.cumsum(counts), np.empty(counts.sum(), np.int64)
    kernels.order_by_group(codes, ends - counts, order)
    return runs.labels[counts > 0], Grouping(np.r_[0, ends[counts > 0]], order)


def match_groups(groups: Any, n_rows: int, known: Array) -> Array:
    """Each row's index into the sorted labels that are `known`. One label may stand for all the rows."""
    is_one = np.isscalar(groups) or not hasattr(groups, "__len__")
    runs = _read_runs([groups], 1) if is_one else _read_runs(groups, n_rows)
    try:
        places = np.searchsorted(known, runs.labels).clip(max=len(known) - 1)
        is_known = known[places] == runs.labels
    except TypeError:
        places, is_known = np.zeros((2, len(runs.labels)), bool)
    if not is_known[runs.codes].all():
        unseen = runs.labels[runs.codes[~is_known[runs.codes]][:1]].tolist()[0]
        raise ValueError(
            f"groups has the label {unseen!r}, which has no model. Training had {len(known):,} groups, "
            f"such as {known[:1].tolist()[0]!r}."
        )
    return np.full(n_rows, places[0]) if is_one else runs.by_row(places)


def _read_runs(groups: Any, n_rows: int) -> Runs:
    if groups is None:
        raise ValueError("groups must hold a label for each row, not None.")
    column = nw.from_native(groups, series_only=True, pass_through=True)
    if isinstance(column, nw.Series) and column.dtype in (nw.String, nw.Categorical, nw.Enum):
        (*levels, _), codes = read_column("groups", groups).factorized
        if codes.min(initial=0) < 0:
            raise ValueError(MISSING)
        labels, ranks = sorted_codes(np.fromiter(levels, object, len(levels)))
        runs = _runs_of(read_array(codes, "groups", n_rows))
        return Runs(labels, ranks[runs.labels][runs.codes], runs.lengths)
    values = read_array(groups, "groups", n_rows)
    if values.dtype.kind == "U" and isinstance(groups, list | tuple):  # NumPy has made "nan" of a NaN
        values = np.array(groups, object).ravel()
    return _runs_of(values)


def _runs_of(values: Array) -> Runs:
    try:
        is_new = values[1:] != values[:-1]
    except TypeError:  # pandas' NA is neither equal nor unequal
        raise ValueError(MISSING) from None
    if np.count_nonzero(is_new) * SHORTEST_RUNS > len(values):
        return Runs(*sorted_codes(values), None)
    starts = np.r_[0, 1 + np.flatnonzero(is_new)]
    return Runs(*sorted_codes(values[starts]), np.diff(starts, append=len(values)))


def sorted_codes(values: Array) -> tuple[Array, Array]:
    """`np.unique` with its inverse, by counting or hashing where that is quicker."""
    if values.dtype.kind == "i" and (high := int(values.max())) - (low := int(values.min())) < len(values):
        return np.arange(low, high + 1).astype(values.dtype), np.subtract(values, low, dtype=np.int64)
    if values.dtype.kind not in "OUST":
        labels, codes = np.unique(values, return_inverse=True)
        if (labels != labels).any():
            raise ValueError(MISSING)
        return labels, codes
    items = values.tolist()
    try:
        ranks = {label: k for k, label in enumerate(sorted(set(items)))}
        if any(label is None or label != label for label in ranks):
            raise TypeError
    except TypeError:
        raise ValueError(MISSING) from None
    codes = np.fromiter(map(ranks.__getitem__, items), np.int64, len(items))
    return np.fromiter(ranks, object, len(ranks)), codes
