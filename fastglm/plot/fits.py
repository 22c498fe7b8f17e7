"""A fitted model over its data, for one column or two."""

from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike

from fastglm._typing import Array, Table
from fastglm.design.schema import Recipe
from fastglm.design.schema.frames import as_frame
from fastglm.estimators.batch import BatchModel
from fastglm.estimators.bayesian import BayesianRidge
from fastglm.inference.explain import has_summary
from fastglm.inputs.batch import refuse_other_order
from fastglm.inputs.checks import check_choice
from fastglm.inputs.tables import open_table
from fastglm.inputs.targets import class_codes, read_labels, read_numbers
from fastglm.plot.canvas import Axes, axes, dots, legend, scatter, text, visible

RESOLUTION = 300
MOST_IN_LEGEND = 12


def _coordinates(X: Table, count: int) -> tuple[Array, list[str]]:
    """The `count` numeric columns of X, as rows, and their names."""
    columns = Recipe().learn(table := open_table(X), None)
    if not columns.is_plain:
        raise ValueError("This plot needs numeric columns, but X has a categorical one.")
    if (design := columns.encode(table)).n_columns != count:
        raise ValueError(f"This plot needs X with {count} column(s), but it has {design.n_columns}.")
    columns.refuse_non_finite(design)
    return np.ascontiguousarray(design.dense_rows(0, design.n_rows).T), list(map(text, columns.coef_names()))


def _like(X: Table, *columns: Array) -> Table:
    """New rows, in a frame with the names of X if that is one."""
    frame = as_frame(X)
    if frame is None or not all(isinstance(name, str) for name in frame.columns):
        return np.column_stack(columns)
    named = dict(zip(frame.columns, columns, strict=True))
    return nw.from_dict(named, backend=frame.implementation).to_native()


def _target_name(y: Any, default: str) -> str:
    return text(getattr(y, "name", None) or default)


def predicted_mean(model: Any, X: Table, **options: Any) -> Array:
    """What a model or pipeline of one target expects of y. For two classes, the second's probability."""
    if hasattr(model, "classes_"):
        if len(model.classes_) != 2:
            raise ValueError(f"This plot needs two classes, but the model has {len(model.classes_)}.")
        return np.asarray(model.predict_proba(X, **options))[:, 1]
    if (means := np.asarray(model.predict(X, **options))).size != len(means):
        raise ValueError("This plot needs a model of one target.")
    return means.ravel()


def observed(model: Any, y: Any, n_rows: int) -> Array:
    """y on the scale of `predicted_mean`."""
    if hasattr(model, "classes_"):
        return class_codes(y, n_rows, np.asarray(model.classes_))
    return read_numbers(np.ravel(y) if np.ndim(y) > 1 else y, "y", n_rows)


def fitted_curve(
    model: Any,
    X: Table,
    y: ArrayLike,
    *,
    band: str | None = "auto",
    level: float = 0.95,
    label: str | None = None,
    points: bool = True,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The predictions of a model or pipeline along the one column of X, over the data.

    Parameters
    ----------
    model : a fitted regressor, or a classifier of two classes
    X, y
        The training data. Only `band=None` allows others.
    band : {"auto", "mean", "observation"} or None
        The interval to shade. "auto" is "mean" where the model has a `summary`, and else none.
    level : float
    label : str, optional
        The curve's name, for a legend.
    points : bool
        Whether to draw the data.
    **options
        For `summary`, such as `cov_type` or `sample_weight`. The curve is that of offset 0.
    """
    check_choice("band", band, ("auto", "mean", "observation", None))
    refuse_other_order(X, y=y)
    (x,), (name,) = _coordinates(X, 1)
    along = np.linspace(x.min(), x.max(), RESOLUTION)
    curve, heights = predicted_mean(model, grid := _like(X, along)), observed(model, y, len(x))
    is_chance = hasattr(model, "classes_")
    ylabel = f"probability of {text(model.classes_[1])}" if is_chance else _target_name(y, "y")
    last, steps = (model[-1], model[:-1]) if hasattr(model, "steps") else (model, [])
    limits = None
    if band == "auto":
        band = "mean" if isinstance(last, BatchModel) and has_summary(last._fitted) else None
    if band:
        if not isinstance(last, BatchModel):
            raise ValueError(f"{type(last).__name__} has no summary to draw a band from. Pass band=None.")
        if isinstance(last, BayesianRidge):  # its noise is that of the evidence, and its intervals are normal
            options = {"dispersion": 1 / vars(last)["alpha_"]} | options
        X, grid = (steps.transform(X), steps.transform(grid)) if len(steps) else (X, grid)  # type: ignore[union-attr]
        limits = last.summary(X, y, **options).predict_interval(grid, level, band)
    ax = axes(ax)
    if points:
        scatter(ax, x, heights, "0.45")
    (line,) = ax.plot(along, curve, label=None if label is None else text(label), linewidth=2)
    if limits is not None:
        ax.fill_between(along, *limits.T, color=line.get_color(), alpha=0.25, linewidth=0)
    ax.set(xlabel=name, ylabel=ylabel)
    if label is not None:
        ax.legend(loc="best" if len(x) < 10_000 else "upper left")
    return ax


def decision_boundary(model: Any, X: Table, y: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """The class that a classifier or pipeline predicts over the two columns of X, under the data."""
    refuse_other_order(X, y=y)
    (across, up), names = _coordinates(X, 2)
    if not hasattr(model, "classes_"):
        raise ValueError(f"This plot needs a classifier, not {type(model).__name__}.")
    labels, codes = read_labels(y, len(across))
    margins = [(values, 0.05 * (np.ptp(values) or 1)) for values in (across, up)]
    grid = np.meshgrid(*(np.linspace(x.min() - gap, x.max() + gap, RESOLUTION) for x, gap in margins))
    rows, classes = _like(X, grid[0].ravel(), grid[1].ravel()), model.classes_.tolist()
    leads = _leads(model, rows).T.reshape(len(classes), RESOLUTION, RESOLUTION)
    ax, order = axes(ax), classes + [label for label in labels.tolist() if label not in classes]
    for k, lead in enumerate(leads):
        if lead.max() > 0:
            ax.contourf(*grid, lead, [0, np.inf], colors=[f"C{k}"], alpha=0.18)
        if lead.min() < 0 < lead.max():
            ax.contour(*grid, lead, [0], colors="black", linewidths=1.2)
    shown = visible(across, up)
    colours = np.array([f"C{order.index(label) % 10}" for label in labels.tolist()])
    palette = np.array([ax.scatter([], [], color=colour).get_facecolor()[0] for colour in colours])
    keys = ax.collections[-len(colours) :]
    ax.scatter(across[shown], up[shown], c=palette[codes[shown].astype(np.intp)], **dots(len(across)))
    if len(labels) <= MOST_IN_LEGEND:
        legend(ax, keys, labels.tolist(), loc="upper right", title=_target_name(y, ""))
    ax.set(xlabel=names[0], ylabel=names[1])
    return ax


def _leads(model: Any, rows: Table) -> Array:
    """How far each class is ahead of its best rival. The sign follows `predict`; the size smooths lines."""
    is_predicted = np.asarray(model.predict(rows))[:, None] == model.classes_
    if hasattr(model, "decision_function"):
        scores = np.asarray(model.decision_function(rows)).reshape(len(is_predicted), -1)
        scores = np.c_[0 * scores, scores] if scores.shape[1] == 1 else scores
        best = scores.argmax(axis=1)
        if scores.shape == is_predicted.shape and is_predicted[np.arange(len(best)), best].all():
            second, best = np.sort(scores)[:, -2:].T
            return scores - np.where(is_predicted, second[:, None], best[:, None])
    return np.where(is_predicted, 1.0, -1.0)
