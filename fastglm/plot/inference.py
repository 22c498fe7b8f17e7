"""Pictures of a summary and of diagnostics."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from fastglm._typing import Array, Table
from fastglm.inference.effects.variables import equal_edges
from fastglm.inference.summary import Summary
from fastglm.inputs.checks import check_choice
from fastglm.plot.canvas import GUIDE, Axes, axes, expect, ratio_axis, scatter, text

MOST_COEFFICIENTS = 200
N_NAMED = 3
MOST_TREND_BINS = 30


def coefficients(
    table: Summary,
    *,
    level: float = 0.95,
    ratios: bool = False,
    names: list[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The estimates of a summary with their intervals; with `ratios`, as odds or rate ratios.

    `names` picks the coefficients. By default, all but the intercepts.
    """
    expect(table, Summary, "takes what model.summary(X, y) returns")
    if unknown := [name for name in names or () if name not in table.names]:
        raise ValueError(f"The table has no coefficient named {unknown[0]!r}.")
    slopes = np.sort(np.concatenate([group.positions.ravel() for group in table._groups.values()]))
    shown = slopes if names is None else np.array([table.names.index(name) for name in names], int)
    if len(shown) > MOST_COEFFICIENTS:
        raise ValueError(
            f"{len(shown):,} coefficients are too many to read. Pick {MOST_COEFFICIENTS} at most with names=."
        )
    intervals = table.ratios(level) if ratios else np.c_[table.estimate, table.conf_int(level)]
    middle, low, high = intervals[shown].T
    is_new, ax, heights = ax is None, axes(ax), np.arange(len(shown))
    if is_new:
        ax.figure.set_figheight(max(2.5, 1 + 0.24 * len(shown)))
    estimable = table.estimable[shown]
    (line,) = ax.plot(middle[estimable], heights[estimable], "o", markersize=5)
    ax.hlines(heights[estimable], low[estimable], high[estimable], color=line.get_color())
    ax.axvline(float(ratios), **GUIDE)
    labels = [text(table.names[j]) + " (not estimable)" * (not table.estimable[j]) for j in shown]
    ax.set_yticks(heights, labels)
    ax.set(
        xlabel=f"{table.ratio_name if ratios else 'estimate'} and {100 * level:g}% interval",
        ylim=(len(shown) - 0.4, -0.6),
    )
    if ratios:
        ratio_axis(ax, "x")
    return ax


def residuals(
    model: Any,
    X: Table,
    y: ArrayLike | None = None,
    kind: str = "fitted",
    *,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """One of the four classic plots of a model's residuals on its training data.

    Parameters
    ----------
    kind : {"fitted", "qq", "scale", "leverage"}
        Pearson residuals against the fitted mean; studentised residuals against normal quantiles; the
        root of the studentised residuals' size against the mean; or studentised residuals against leverage,
        with the numbers of the three most influential rows.
    **options
        For `diagnostics`, such as `sample_weight` or `offset`. Rows of weight 0 are left out.
    """
    check_choice("kind", kind, ("fitted", "qq", "scale", "leverage"))
    if not hasattr(model, "diagnostics"):
        raise ValueError(
            f"{type(model).__name__} has no diagnostics. Of a pipeline, pass the last step and its X."
        )
    found = model.diagnostics(X, y, **options)
    if found.fitted.ndim > 1 and kind != "leverage":
        raise ValueError("Softmax has a residual for each class, so only kind='leverage' applies.")
    weights = options.get("sample_weight")
    rows = np.flatnonzero(np.broadcast_to(1 if weights is None else np.ravel(weights), len(found.leverage)))
    ax = axes(ax)
    if kind == "qq":
        ordered = np.sort(found.studentized_external[rows])
        ordered = ordered[np.isfinite(ordered)]
        scatter(ax, ndtri((np.arange(len(ordered)) + 0.5) / len(ordered)), ordered)
        ax.axline((0, 0), slope=1, **GUIDE)
        ax.set(xlabel="normal quantile", ylabel="studentised residual")
    elif kind == "leverage":
        scatter(ax, found.leverage[rows], found.studentized[rows])
        for row in rows[np.argsort(-found.cooks_distance[rows])[:N_NAMED]]:
            place = found.leverage[row], found.studentized[row]
            ax.annotate(str(row), place, (-4, 3), textcoords="offset points", ha="right", color="C3")
        ax.axhline(0, **GUIDE)
        ax.margins(0.1)
        ax.set(xlabel="leverage", ylabel="studentised residual")
    else:
        heights = found.pearson[rows] if kind == "fitted" else np.sqrt(abs(found.studentized[rows]))
        scatter(ax, found.fitted[rows], heights)
        ax.plot(*_trend(found.fitted[rows], heights), color="C3")
        ax.axhline(0, **GUIDE)
        name = "Pearson residual" if kind == "fitted" else "√|studentised residual|"
        ax.set(xlabel="fitted mean", ylabel=name)
    return ax


def _trend(x: Array, y: Array) -> tuple[Array, Array]:
    """The means of x and y in bins of x that hold about as many points each."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    n_bins = int(np.clip(len(x) ** 0.5 / 2, 1, MOST_TREND_BINS))
    bins = equal_edges(x, np.ones(len(x)), n_bins).searchsorted(x, "right") if len(x) else x.astype(int)
    sums = np.array([np.bincount(bins, values) for values in (None, x, y)])
    counts, across, up = sums[:, sums[0] > 0]
    return across / counts, up / counts
