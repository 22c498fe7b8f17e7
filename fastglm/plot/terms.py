"""The effect of each column, through all the terms that it enters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastglm._typing import Array, Table
from fastglm.design.schema import FrameView
from fastglm.estimators.batch import BatchModel
from fastglm.inference import explain
from fastglm.inference.analysis import Options
from fastglm.inference.effects.rating import Portfolio
from fastglm.inference.effects.variables import Chosen, Grid, Scenario, Share, Variable, named, variables_of
from fastglm.plot.canvas import GUIDE, Axes, axes, expect, label_levels, legend, panels, ratio_axis, text

RESOLUTION = 200
MOST_PANELS, MOST_CURVES, MOST_LEVELS = 36, 12, 10_000
N_CONDITIONS = 3  # the values of a second number at which the first one's curve is drawn
DODGE = 0.6  # the width that the marks of one level share


def effects(
    model: Any,
    X: Table,
    y: ArrayLike | None = None,
    terms: str | Sequence[str] | None = None,
    *,
    level: float | None = 0.95,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    cov_type: str = "nonrobust",
    groups: ArrayLike | None = None,
    weight_type: str | None = None,
    dispersion: str | float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each term's effect on the predictor, with its interval; under a log or logit link, as a ratio.

    A factor is drawn against its base if it has one, and all else against its mean over X.

    Parameters
    ----------
    X, y, sample_weight, offset
        The training data. See `summary` for the options.
    terms : str or list of str, optional
        Columns, pairs of them such as "age:region", or the model's terms. By default each pair that
        interacts, and each other column. Terms of three columns or more are left out.
    level : float or None
        Of the intervals. A model that has no summary gets none.
    ax : axes, or one for each panel, optional

    Returns
    -------
    The axes if `terms` is a string, and else an array of them.
    """
    expect(model, BatchModel, "needs a fastglm model such as GLM")
    options = Options(weight_type, dispersion, cov_type=cov_type, groups=groups)
    portfolio = Portfolio(model._fitted, (X, y, sample_weight, offset), options)
    shown = _panels(portfolio, [terms] if isinstance(terms, str) else terms)
    if not 0 < len(shown) <= MOST_PANELS:
        raise ValueError(f"There are {len(shown):,} effects to draw. Pick 1 to {MOST_PANELS} with terms=.")
    found = [axes(ax)] if isinstance(terms, str) else panels(len(shown)) if ax is None else np.ravel(ax)
    if len(found) < len(shown):
        raise ValueError(f"There are {len(shown)} effects to draw, and only {len(found)} axes.")
    for own, variables in zip(found, shown, strict=False):
        _draw(own, portfolio, variables, level if explain.has_summary(model._fitted) else None)
    return found[0] if isinstance(terms, str) else found


def _panels(portfolio: Portfolio, names: Sequence[str] | None) -> list[list[Variable]]:
    """The one or two variables of each panel, with a number first."""
    schema = portfolio.model.schema
    variables = variables_of(schema)
    terms = {
        term.label: [variables[key] for key in term.inputs] for term in schema.terms if not term.is_columnwise
    }
    if names is None:
        pairs = {frozenset(v.key for v in own): own for own in terms.values() if len(own) == 2}
        alone = {own[0].key for own in terms.values() if len(own) == 1}
        alone = (alone | {key for key, own in variables.items() if own.column is not None}).difference(*pairs)
        shown = [*([own] for key, own in variables.items() if key in alone), *pairs.values()]
    else:
        shown = [
            terms.get(name) or named(variables, name if name in variables else name.split(":"))
            for name in names
        ]
    if any(len(own) > 2 for own in shown):
        raise ValueError("An effect can be drawn for one column or two.")
    return [sorted(own, key=_has_levels) for own in shown]


def _has_levels(variable: Variable) -> bool:
    return bool(variable.factor) or variable.is_cut


def _view(portfolio: Portfolio, variable: Variable) -> FrameView:
    """The frame; or of an array, the one column."""
    if portfolio.view:
        return portfolio.view
    assert variable.column is not None
    column = Chosen.of_design(portfolio.design, variable.column)
    return Scenario(portfolio.design.n_rows, {variable.key: column})


def _draw(ax: Axes, portfolio: Portfolio, variables: list[Variable], level: float | None) -> None:
    (first, *others), view, exposure = variables, _view(portfolio, variables[0]), portfolio.exposure
    if _has_levels(first):
        grids = [first.coded(view, exposure, MOST_LEVELS)[0]]
    else:
        x = view.numbers(first.key)[exposure > 0]
        grids = [Grid([], np.linspace(x.min(), x.max(), RESOLUTION).tolist(), None)]
    grids += [second.coded(view, exposure, N_CONDITIONS)[0] for second in others]
    if others and len(grids[1].values) > MOST_CURVES:
        if not _has_levels(first) or len(grids[0].values) > MOST_CURVES:
            return _draw(ax, portfolio, [first], level)  # too many curves to tell apart
        return _draw(ax, portfolio, variables[::-1], level)
    curves = _effects(portfolio, variables, grids, level)
    name = portfolio.model.loss.ratio_name
    with np.errstate(over="ignore"):
        curves = np.exp(curves) if name else curves
    lines = []
    for k, (middle, low, high) in enumerate(curves):
        if _has_levels(first):
            x = np.arange(len(middle)) + DODGE * ((k + 0.5) / len(curves) - 0.5)
            lines += ax.plot(x, middle, "o", markersize=4)
            ax.vlines(x, low, high, color=lines[-1].get_color())
        else:
            lines += ax.plot(grids[0].values, middle)
            ax.fill_between(grids[0].values, low, high, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    ax.axhline(float(bool(name)), **GUIDE)
    ax.set(xlabel=text(first.name), ylabel=name or "effect")
    label_levels(ax, grids[0].labels)
    if others:
        legend(ax, lines, grids[1].labels, title=text(others[0].name))
    if name:
        ratio_axis(ax, "y")
    return None


def _effects(
    portfolio: Portfolio, variables: list[Variable], grids: list[Grid], level: float | None
) -> Array:
    """For each value of any second variable: the effects along the first, and their two limits."""
    schema, keys = portfolio.model.schema, {own.key for own in variables}
    shape = [len(grid.values) for grid in grids]
    share = Share.of(schema, keys, lambda term: set(term.inputs) <= keys)
    if not share.terms:
        raise ValueError(f"No term reads only {' and '.join(own.name for own in variables)}.")
    codes = np.indices(shape).reshape(len(shape), -1)
    chosen = {own.key: grid.at(places) for own, grid, places in zip(variables, grids, codes, strict=True)}
    contrasts = share.contrasts(Scenario(codes.shape[1], chosen), schema.width)
    if len(grids) == 1 and grids[0].base is not None:
        reference = contrasts[[grids[0].base]].toarray()
    else:
        reference, weights = np.zeros((1, 1 + schema.width)), portfolio.exposure / portfolio.exposure.sum()
        means = portfolio.design.transposed_product(weights[:, None])[:, 0]
        reference[0, 1 + share.columns] = means[share.columns]
    return portfolio.effects(contrasts - reference, level).reshape(shape[0], -1, 3).transpose(1, 2, 0)
