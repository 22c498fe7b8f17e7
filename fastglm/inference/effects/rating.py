"""A model with the exposure of its rows, and as a tariff: a base rate, and relativities that multiply it."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, combinations
from math import prod
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array, Data
from fastglm.design.observations import Observations, counted_rows
from fastglm.design.schema import FrameView, Key, Schema
from fastglm.design.schema.terms import name_of
from fastglm.exceptions import warn
from fastglm.inference import explain
from fastglm.inference.analysis import Options
from fastglm.inference.covariance import Uncertainty, uncertainty_of
from fastglm.inference.effects.variables import Grid, Scenario, Share, variables_of
from fastglm.inference.fitted import TINY
from fastglm.inference.report import make_frame
from fastglm.inference.wald import quantile
from fastglm.inputs.batch import open_rows, refuse_other_order
from fastglm.inputs.checks import check_choice, check_count
from fastglm.inputs.tables import match_schema
from fastglm.inputs.targets import read_offset, read_weights, refuse_zero_weights
from fastglm.inputs.training import Targets, Training
from fastglm.model import FittedModel

MOST_BANDS, MOST_CELLS = 10_000, 1_000_000  # of one number, and of one interaction
Crossing = tuple[Key, ...]  # columns that some term reads together
Codes = dict[Key, Array]  # places in each column's grid


class Portfolio:
    """y may be absent from the data, since the expected information does not depend on it."""

    def __init__(self, model: FittedModel, data: Data, options: Options) -> None:
        if model.n_outputs > 1:
            raise ValueError(f"This needs one target or two classes, but {model.name} has {model.n_outputs}.")
        self.model, self.data, self.options = model, data, options.checked()
        (X, y, _, offset), (table, _, weights) = data, open_rows(data)
        refuse_other_order(X, groups=options.groups)
        refuse_zero_weights(weights)
        self.design = match_schema(table, model.schema, model.name, counted_rows(weights))
        self.view = model.schema.matched(table) if isinstance(table, FrameView) else None
        total, is_log = read_offset(offset, table.n_rows, 1, self.design.offset), model.loss.is_multiplicative
        self.exposure = np.ones(table.n_rows) if weights is None else weights
        is_unweighted_fit = model.optimum and model.optimum.total_weight == table.n_rows
        if is_unweighted_fit and weights is not None and weights.sum() != table.n_rows:  # they are exposure
            stands_in = model.has_offset and offset is None and is_log
            self.data = X, y, None, np.log(weights + TINY) if stands_in else offset
        elif is_log and total is not None:
            self.exposure = self.exposure * np.exp(total)

    def effects(self, contrasts: Any, level: float | None) -> Array:
        """The `contrasts` of the intercept and the coefficients, and their limits, as three columns."""
        model = self.model
        estimate = contrasts @ np.r_[np.ravel(model.intercept), model.design_coef()[:, 0]]
        reach = np.full(len(estimate), np.nan)
        if level is not None and quantile(level, None) and self.uncertainty:
            reach = quantile(level, self.uncertainty.df) * self.uncertainty.std_errors(contrasts)
        return np.column_stack([estimate, estimate - reach, estimate + reach])

    @cached_property
    def uncertainty(self) -> Uncertainty | None:
        model, response, view = self.model, self.model.schema.response, self.view
        _, y, _, offset = self.data
        try:
            if model.has_offset and offset is None:
                raise ValueError("The model was fitted with an offset: pass it as offset=.")
            if y is not None or (response and view and all(map(view.has, response.inputs))):
                return uncertainty_of(explain.analyse(model, self.data, self.options))
            return uncertainty_of(explain.analyse_unchecked(model, self._without_y(), self.options))
        except ValueError as error:
            warn(f"There are no intervals, for which level=None does not ask. {error}")
            return None

    def _without_y(self) -> Training:
        """With the predictions in its place."""
        model, design, dispersion = self.model, self.design, self.options.dispersion
        is_estimated = model.family.has_dispersion if dispersion is None else isinstance(dispersion, str)
        is_reweighted = model.optimum and model.optimum.class_weight is not None
        is_robust = self.options.cov_type != "nonrobust"
        if explain.has_summary(model) and (is_estimated or is_reweighted or is_robust):
            raise ValueError("The errors of this model depend on y: pass it as y=.")
        _, _, sample_weight, offset = self.data
        weights = read_weights(sample_weight, design.n_rows)
        means = model.respond(design, offset, model.loss.response)[:, 0]
        offset = read_offset(offset, design.n_rows, 1, design.offset)
        rows = Observations(design, means, weights, offset)
        targets = Targets((), model.classes, rows.total_weight())
        return Training(rows, model.schema, targets, weights is not None, offset is not None)


class Lines(NamedTuple):
    """Some lines of the table. Each one's effect on the predictor is its row of `contrasts` @ parameters."""

    term: list[str]
    level: list[str]
    exposure: Array
    is_base: Array
    contrasts: Any


def rating_table(portfolio: Portfolio, base: str, level: float | None, n_bands: int, backend: str) -> Any:
    model, is_heaviest = portfolio.model, check_choice("base", base, ("fitted", "heaviest")) == "heaviest"
    n_bands = check_count("n_bands", n_bands, 1, MOST_BANDS)
    terms, levels, exposure, is_base, contrasts = zip(*_tariff(portfolio, is_heaviest, n_bands), strict=True)
    effects, name = portfolio.effects(sp.vstack(contrasts, "csr"), level), "effect"
    if model.loss.ratio_name:
        with np.errstate(over="ignore"):
            effects, name = np.exp(effects), "relativity"
    columns = {"term": np.array([*chain(*terms)], object), "level": np.array([*chain(*levels)], object)}
    columns |= dict(zip((name, "lower", "upper"), effects.T, strict=True))
    columns |= {"exposure": np.concatenate(exposure), "is_base": np.concatenate(is_base)}
    return make_frame(columns, backend)


def _tariff(portfolio: Portfolio, is_heaviest: bool, n_bands: int) -> Iterator[Lines]:
    """The effects that apply to a row add up to its linear predictor, whichever levels are the base."""
    schema, view, exposure = portfolio.model.schema, portfolio.view, portfolio.exposure
    grids: dict[Key, Grid] = {}
    codes: Codes = {}
    for key, variable in variables_of(schema).items():
        if not variable.is_plain:
            assert view
            grid, codes[key] = variable.coded(view, exposure, n_bands)
            if is_heaviest or grid.base is None:
                grid = grid._replace(base=int(_totals([codes[key]], [len(grid.labels)], exposure).argmax()))
            grids[key] = grid
    intercept = _contrasts(schema, grids, (), {}, 1) + sp.eye_array(1, 1 + schema.width)
    yield Lines(["intercept"], ["base"], np.array([exposure.sum()]), np.array([True]), intercept)
    for keys in _crossings(schema, list(grids)):
        shape = [len(grids[key].labels) for key in keys]
        if (count := prod(shape)) > MOST_CELLS:
            raise ValueError(
                f"The table of {':'.join(map(name_of, keys))} would have {count:,} rows: over "
                f"{MOST_CELLS:,}. Ask for fewer bands."
            )
        yield _cells(schema, grids, keys, _totals([codes[key] for key in keys], shape, exposure))
    yield _per_unit(schema, grids, exposure.sum())


def _totals(codes: list[Array], shape: list[int], exposure: Array) -> Array:
    """Of each cell. A level that training did not have is in none."""
    if min(own.min() for own in codes) < 0:
        exposure = exposure * np.all(np.array(codes) >= 0, axis=0)
    flat = codes[0].clip(0) if len(codes) == 1 else np.ravel_multi_index(codes, shape, "clip")
    return np.bincount(flat, exposure, prod(shape))


def _per_unit(schema: Schema, grids: dict[Key, Grid], exposure: float) -> Lines:
    """The columns that enter only as they are."""
    names, columns = [], []
    for term, place in zip(schema.terms, schema.places, strict=True):
        if term.is_columnwise:
            for key, name, column in zip(term.inputs, term.names(), place, strict=True):
                if key not in grids or name != name_of(key):
                    names.append(name)
                    columns.append(1 + column)
    count, units = len(names), sp.eye_array(1 + schema.width, format="csr")[np.array(columns, int)]
    return Lines(names, ["per unit"] * count, np.full(count, exposure), np.zeros(count, bool), units)


def _crossings(schema: Schema, keys: list[Key]) -> list[Crossing]:
    """The sets of columns that some term reads together, with their subsets. The smallest come first."""
    found: dict[Crossing, None] = {(key,): None for key in keys}
    for term in schema.terms:
        own = [] if term.is_columnwise else sorted(term.inputs, key=keys.index)
        found |= dict.fromkeys(some for size in range(2, 1 + len(own)) for some in combinations(own, size))
    return sorted(found, key=len)


def _contrasts(schema: Schema, grids: dict[Key, Grid], keys: Crossing, codes: Codes, n_cells: int) -> Any:
    """The terms that read all the `keys`, with each column at its `codes`, or else at its base."""
    share = Share.of(schema, grids, lambda term: set(keys) <= set(term.inputs))
    if not share.terms:
        return sp.csr_array((n_cells, 1 + schema.width))
    chosen = {key: grids[key].at(codes.get(key, np.full(n_cells, grids[key].base))) for key in share.inputs}
    return share.contrasts(Scenario(n_cells, chosen), schema.width)


def _cells(schema: Schema, grids: dict[Key, Grid], keys: Crossing, exposure: Array) -> Lines:
    """What each cell adds to the effects of fewer of its columns, by inclusion and exclusion."""
    count, shape = len(exposure), [len(grids[key].labels) for key in keys]
    codes = dict(zip(keys, np.unravel_index(np.arange(count), shape), strict=True))
    contrasts = sum(
        (-1) ** (len(keys) - size) * _contrasts(schema, grids, keys, {key: codes[key] for key in some}, count)
        for size in range(1 + len(keys))
        for some in combinations(keys, size)
    )
    is_base = np.any([codes[key] == grids[key].base for key in keys], axis=0)
    labels = zip(*(np.array(grids[key].labels, object)[codes[key]] for key in keys), strict=True)
    name, contrasts = ":".join(map(name_of, keys)), sp.diags_array(1.0 - is_base) @ contrasts
    return Lines([name] * count, list(map(":".join, labels)), exposure, is_base, contrasts)
