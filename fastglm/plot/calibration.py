"""Predictions beside outcomes, for any model and any rows: how well it ranks them, and where it is off."""

from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike

from fastglm._typing import Array, Table
from fastglm.design.schema import Categorical, FrameView
from fastglm.design.schema.columns import Column, read_column, read_objects
from fastglm.inference.effects.variables import Chosen, Scenario, Variable, equal_edges
from fastglm.inputs.batch import read_from_table, refuse_other_order
from fastglm.inputs.checks import check_count
from fastglm.inputs.tables import open_table
from fastglm.inputs.targets import read_offset, read_weights
from fastglm.plot.canvas import GUIDE, Axes, axes, label_levels, text
from fastglm.plot.fits import observed, predicted_mean

MOST_BINS = 1000
MOST_VERTICES = 2000


class Outcomes(NamedTuple):
    """Each row's rates: y and its prediction, for a unit of exposure."""

    actual: Array
    expected: Array
    exposure: Array


def _outcomes(model: Any, X: Table, y: Any, weights: ArrayLike | None, offset: ArrayLike | None) -> Outcomes:
    """Under a log link, exp(offset) is exposure, as weights are."""
    fitted, own_offset = getattr(getattr(model, "best_estimator_", model), "_fitted", None), None
    refuse_other_order(X, y=y, sample_weight=weights, offset=offset)
    if fitted:
        if fitted.has_offset and offset is None:
            raise ValueError("The model was fitted with an offset. Pass offset=, or offset=0 for none.")
        y, own_offset = read_from_table(fitted.schema, X, y)
    expected = predicted_mean(model, X) if offset is None else predicted_mean(model, X, offset=offset)
    actual = observed(model, y, len(expected))
    weights = read_weights(weights, len(expected))
    offsets = read_offset(offset, len(expected), 1, own_offset)
    units = np.ones(len(expected))
    if offsets is not None and fitted and fitted.loss.is_multiplicative:
        units = np.exp(offsets.ravel())
    # Dividing by the exposure leaves rounding, which must not rank the rows that have one rate.
    return Outcomes(actual / units, _rounded(expected / units), units if weights is None else units * weights)


def _rounded(x: Array) -> Array:
    """To twelve digits or so."""
    fractions, exponents = np.frexp(x)
    return np.ldexp(np.rint(fractions * 2.0**40), exponents - 40)


def _compare(ax: Axes, outcomes: Outcomes, codes: Array, count: int, style: str) -> Array:
    """Draw the two means of each group of rows, and return the groups' exposures."""
    exposures = np.bincount(codes, outcomes.exposure, count)
    for name, rates in ("actual", outcomes.actual), ("expected", outcomes.expected):
        totals = np.bincount(codes, outcomes.exposure * rates, count)
        ax.plot(totals / np.where(exposures > 0, exposures, np.nan), style, markersize=4, label=name)
    ax.set_ylabel("mean for a unit of exposure" if np.ptp(outcomes.exposure) else "mean")
    ax.legend()
    return exposures


def lift(
    model: Any,
    X: Table,
    y: ArrayLike | None = None,
    *,
    n_bins: int = 10,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The actual and the expected mean in bins of equal exposure, from the lowest predictions to the highest.

    It takes any regressor, classifier of two classes or pipeline, and is best drawn on held-out rows.
    Exposure is `sample_weight`, times exp(offset) under a log link. Rows with one prediction stay in one bin.
    """
    n_bins = check_count("n_bins", n_bins, 1, MOST_BINS)
    outcomes = _outcomes(model, X, y, sample_weight, offset)
    edges, ax = equal_edges(outcomes.expected, outcomes.exposure, n_bins), axes(ax)
    _compare(ax, outcomes, edges.searchsorted(outcomes.expected, "right"), len(edges) + 1, "o-")
    label_levels(ax, [str(1 + k) for k in range(len(edges) + 1)])
    ax.set_xlabel("bin of the prediction")
    return ax


def lorenz_curve(
    model: Any,
    X: Table,
    y: ArrayLike | None = None,
    *,
    label: str | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The share of y against the share of exposure, with the rows from the lowest prediction to the highest.

    The legend gives Gini's index, twice the area under the diagonal and above the curve. To compare models,
    draw each on the same `ax` with a `label`. See `lift` for the rest.
    """
    actual, expected, exposure = _outcomes(model, X, y, sample_weight, offset)
    if actual.min() < 0 or not actual @ exposure > 0:
        raise ValueError("A Lorenz curve needs a y that is never negative, and not all 0.")
    order = np.argsort(expected)
    ends = np.r_[np.flatnonzero(np.diff(expected[order])), -1]  # ties make one straight piece
    across, up = (np.r_[0, np.cumsum(own[order])[ends]] / own.sum() for own in (exposure, exposure * actual))
    gini = 1 - np.diff(across) @ (up[1:] + up[:-1])
    shown = np.unique(np.linspace(0, len(across) - 1, MOST_VERTICES).astype(int))
    ax = axes(ax)
    name = f"Gini {gini:.3f}" + ("" if label is None else f": {text(label)}")
    ax.plot(across[shown], up[shown], label=name)
    ax.axline((0, 0), slope=1, **GUIDE)
    ax.set(xlabel="share of exposure, lowest predictions first", ylabel="share of y")
    ax.set(xlim=(0, 1), ylim=(0, 1))
    ax.legend(loc="upper left")
    return ax


def actual_vs_expected(
    model: Any,
    X: Table,
    y: ArrayLike | None = None,
    *,
    by: Any,
    n_bins: int = 20,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The actual and the expected mean for each level or band of a column, over bars of its exposure.

    `by` is the name or the position of a column of X, which the model need not use, or a value for each row.
    A number with more than `n_bins` values is cut into bands of equal exposure. See `lift` for the rest.
    """
    n_bins = check_count("n_bins", n_bins, 1, MOST_BINS)
    outcomes = _outcomes(model, X, y, sample_weight, offset)
    labels, codes, is_number = _groups(X, by, outcomes.exposure, n_bins)
    if len(labels) > MOST_BINS:
        raise ValueError(f"by has {len(labels):,} levels, and this plot can show {MOST_BINS:,}.")
    ax = axes(ax)
    exposures = _compare(ax, outcomes, codes, len(labels), "o-" if is_number else "o")
    heights = exposures / exposures.max() / 4  # in the lowest quarter of the axes
    ax.bar(range(len(labels)), heights, color="0.88", zorder=0, transform=ax.get_xaxis_transform())
    label_levels(ax, labels)
    ax.set_xlabel(text(by if np.ndim(by) == 0 else getattr(by, "name", None) or "group"))
    return ax


def _groups(X: Table, by: Any, exposure: Array, n_bins: int) -> tuple[list[str], Array, bool]:
    """The name of each group, each row's group, and whether they are those of a number."""
    column = _column(X, by, len(exposure))
    view = Scenario(len(exposure), {"by": column})
    if not column.holds_numbers():
        factor = Categorical("by", missing="level", is_chosen=True).learn(view, None).settle(False)
        codes, table = factor.columns_of(view, None)
        return factor.level_names(), table[codes], False
    x = column.numbers()
    if (is_known := np.isfinite(x)).all():
        grid, codes = Variable("by", [], 0).coded(view, exposure, n_bins)
        return grid.labels, codes, True
    if not exposure[is_known].any():
        raise ValueError("by has only missing values.")
    labels, codes, _ = _groups(X, x[is_known], exposure[is_known], n_bins)
    every = np.full(len(x), len(labels))
    every[is_known] = codes
    return [*labels, "missing"], every, True


def _column(X: Table, by: Any, n_rows: int) -> Column:
    if np.ndim(by):
        refuse_other_order(X, by=by)
        if np.shape(by) != (n_rows,):
            raise ValueError(f"by must have one value for each of {n_rows:,} rows, not shape {np.shape(by)}.")
        is_series = nw.dependencies.is_into_series(by)
        return read_column("by", by) if is_series else read_objects("by", np.asarray(by).tolist())
    table = open_table(X)
    if isinstance(table, FrameView):
        if by in table.labels or by in range(len(table.labels)):
            return table.column(table.keys[table.labels.index(by) if by in table.labels else by])
    elif by in range(table.n_columns):
        return Chosen.of_design(table, by)
    raise ValueError(f"X has no column {by!r}.")
