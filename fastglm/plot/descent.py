"""How gradient descent and the adaptive filters make their way to the optimum."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastglm._kernels import kernels
from fastglm._typing import Array, Data, Table
from fastglm.design.observations import LossSpec
from fastglm.estimators.batch import BatchModel
from fastglm.inference import explain
from fastglm.inputs.checks import check_count, check_number
from fastglm.inputs.targets import read_numbers
from fastglm.plot.canvas import Axes, axes, expect, text
from fastglm.solvers.problem import Problem

SIDE = 61  # of the grid
SAMPLE = 4000  # rows that give the cost its shape
MOST_STEPS = 1_000_000
MOST_VERTICES = 2000
DIVERGED = 1e3  # times the cost at the start


class Landscape(NamedTuple):
    """The cost over two coefficients, and the model's steps across it."""

    grid: list[Array]
    cost: Array
    path: Array  # two coefficients and the cost, as rows; only the fit itself if there is no history
    names: list[str]


def _problem(model: Any, data: Data) -> Problem:
    """The model's objective on the raw columns, as gradient descent sees it."""
    expect(model, BatchModel, "needs a fastglm model such as GLM")
    rows = explain.training_of(model._fitted, data).rows
    if model._fitted.n_outputs > 1 or not explain.has_summary(model._fitted):
        raise ValueError("This plot needs one target or two classes, and no penalty but ridge.")
    fitted = explain.of_target(model._fitted, rows, 0)
    spec = LossSpec(fitted.loss, np.zeros(rows.n_columns), 1)
    return Problem(rows, spec, fitted.ridge, fitted.fit_intercept)


def _landscape(model: Any, data: Data) -> Landscape:
    problem = _problem(model, data)
    free = np.arange(int(not problem.fit_intercept), problem.size)
    if len(free) != 2:
        raise ValueError(
            f"This plot needs two coefficients, such as an intercept and a slope, not {len(free)}."
        )
    columns = model._fitted.schema
    path = np.r_[model.intercept_, columns.to_design(np.ravel(model.coef_))][None]
    if hasattr(model, "coef_history_"):
        steps = np.c_[model.intercept_history_, columns.to_design(model.coef_history_)]
        kept = np.unique(np.geomspace(1, len(steps), MOST_VERTICES).astype(int)) - 1
        path = np.vstack([0 * path, steps[kept], path])
    end, hessian = problem.evaluate(path[-1], kernels.GRAM)
    if not np.isfinite(end.value):
        raise ValueError("The cost is not finite on these rows. Do they hold NaN or infinity?")
    hessian = hessian.reshape(problem.size, -1) + np.diag(problem.quadratic.strengths)
    # The window holds the path, the optimum as Newton's method sees it, and an ellipse around that.
    inverse = np.linalg.pinv(hessian[np.ix_(free, free)], 1e-15)
    optimum, reach = path[-1, free] - inverse @ end.gradient[free], np.sqrt(end.value * inverse.diagonal())
    corners = np.vstack([path[:, free], optimum - reach, optimum + reach])
    margins = 0.2 * np.where(np.ptp(corners, axis=0) > 0, np.ptp(corners, axis=0), 1)
    grid = np.meshgrid(*np.linspace(corners.min(axis=0) - margins, corners.max(axis=0) + margins, SIDE).T)
    thetas = np.zeros((SIDE**2, problem.size))
    thetas[:, free] = np.reshape(grid, (2, -1)).T
    moves = np.vstack([thetas, path]) - path[-1]
    if problem.loss.is_least_squares:
        costs = end.value + moves @ end.gradient + np.einsum("ij,jk,ik->i", moves, hessian, moves) / 2
    else:  # a sample of the rows gives the shape, and all of them the height and the slope at the fit
        sample = problem.on_sample(SAMPLE)
        near = sample.evaluate(path[-1])[0]
        costs = np.array([sample.evaluate(path[-1] + move)[0].value for move in moves])
        costs += end.value - near.value + moves @ (end.gradient - near.gradient)
    costs = np.where(np.isfinite(costs), costs / problem.rows.total_weight(), np.nan)
    names = np.r_[["intercept"], "slope of " + columns.design_names()][free]
    route = np.vstack([path[:, free].T, costs[SIDE**2 :]])
    return Landscape(list(grid), costs[: SIDE**2].reshape(SIDE, SIDE), route, list(map(text, names)))


def _draw_path(ax: Axes, path: Array) -> None:
    if path.shape[1] > 1:
        ax.plot(*path, ".-", color="C3", markersize=4, linewidth=1, zorder=5, label="gradient descent")
    ax.plot(*path[:, -1:], "*", color="black", markersize=11, zorder=6, label="fit")
    ax.legend(loc="lower right" if ax.name == "rectilinear" else "upper right")


def cost_contours(
    model: Any,
    X: Table,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Contours of the mean objective of a model with two coefficients; after `solver="gd"`, also its path."""
    land = _landscape(model, (X, y, sample_weight, offset))
    ax, heights = axes(ax), np.nanquantile(land.cost, np.linspace(0.07, 0.97, 12) ** 2)
    ax.contour(*land.grid, land.cost, np.unique(heights), colors="C0", linewidths=0.8)
    _draw_path(ax, land.path[:2])
    ax.set(xlabel=land.names[0], ylabel=land.names[1])
    return ax


def cost_surface(
    model: Any,
    X: Table,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """`cost_contours` as a surface. `ax` needs `projection="3d"`."""
    land = _landscape(model, (X, y, sample_weight, offset))
    ax = axes(ax, "3d")
    ax.plot_surface(*land.grid, land.cost, cmap="viridis", alpha=0.6, rcount=31, ccount=31, linewidth=0)
    _draw_path(ax, land.path)
    ax.set(xlabel=land.names[0], ylabel=land.names[1], zlabel="cost")
    ax.set_box_aspect(None, zoom=0.88)  # else the layout cuts off the label of z
    ax.locator_params(nbins=5)
    return ax


def learning_rates(
    model: Any,
    X: Table,
    y: ArrayLike,
    rates: Iterable[float],
    n_steps: int = 100,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean objective of a fitted model after each step of gradient descent from zero, at each rate.

    A rate that diverges is drawn until it leaves the picture.
    """
    rates = [check_number("rates", rate, 0, above=True) for rate in np.ravel(list(rates)).tolist()]
    n_steps = check_count("n_steps", n_steps, 1, MOST_STEPS)
    problem = _problem(model, (X, y, sample_weight, offset))
    start, weight = problem.evaluate(np.zeros(problem.size))[0], problem.rows.total_weight()
    if not 0 < start.value < np.inf:
        raise ValueError("Gradient descent starts from zero, where this cost must be positive and finite.")
    ax = axes(ax)
    for rate in rates:
        point, costs = start, [start.value]
        while len(costs) <= n_steps and point.value < DIVERGED * start.value:
            point = problem.evaluate(point.theta - rate / weight * point.gradient)[0]
            costs.append(min(point.value, DIVERGED * start.value))
        ax.plot(np.divide(costs, weight), label=f"{rate:g}" + " (diverges)" * (costs[-1] > start.value))
    ax.set(xlabel="step", ylabel="cost", ylim=(0, 1.6 * start.value / weight))
    ax.legend(title="learning rate", loc="upper right")
    return ax


def learning_curve(
    error: ArrayLike, *, window: int | None = None, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The mean squared error of an adaptive filter in decibels, sample by sample.

    `error` is what `adapt` returns, or a row of it for each of several runs, which are averaged. Each point
    is the mean of `window` samples: by default, enough for about 200 points.
    """
    runs = np.atleast_2d(np.squeeze(error))
    if runs.ndim != 2 or not runs.size:
        raise ValueError(f"error must hold one run or a row for each run, not shape {np.shape(error)}.")
    runs = read_numbers(runs.T, "error", runs.shape[1], several=True)
    power = np.einsum("ir,ir->i", runs, runs) / runs.shape[1]
    window = max(len(power) // 200, 1) if window is None else check_count("window", window)
    edges = np.r_[np.arange(0, len(power), window), len(power)]
    means = np.add.reduceat(power, edges[:-1]) / np.diff(edges)
    ax = axes(ax)
    decibels = 10 * np.log10(np.where(means > 0, means, np.nan))
    ax.plot((edges[:-1] + edges[1:] - 1) / 2, decibels, label=None if label is None else text(label))
    ax.set(xlabel="sample", ylabel="mean squared error (dB)")
    if label is not None:
        ax.legend(loc="upper right")
    return ax
