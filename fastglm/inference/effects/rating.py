"""A model as a tariff: a base rate, and a relativity for each level or band that multiplies it."""

from dataclasses import dataclass
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.schema import FrameView, Key, Schema
from fastglm.design.schema.terms import name_of
from fastglm.inference.effects.portfolio import Portfolio
from fastglm.inference.effects.variables import Grid, Scenario, Share, variables_of
from fastglm.inference.report import make_frame
from fastglm.inputs.checks import check_choice, check_count

MOST_BANDS, MOST_CELLS = 10_000, 1_000_000  # of one number, and of one interaction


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
    lines = tariff(model.schema, portfolio.view, portfolio.exposure, is_heaviest, n_bands)
    effects, name = portfolio.effects(lines.contrasts, level), "effect"
    if model.loss.ratio_name:
        with np.errstate(over="ignore"):
            effects, name = np.exp(effects), "relativity"
    columns = {"term": np.array(lines.term, object), "level": np.array(lines.level, object)}
    columns |= dict(zip((name, "lower", "upper"), effects.T, strict=True))
    return make_frame(columns | {"exposure": lines.exposure, "is_base": lines.is_base}, backend)


def tariff(schema: Schema, view: FrameView | None, exposure: Array, is_heaviest: bool, n_bands: int) -> Lines:
    """The effects that apply to a row add up to its linear predictor, whichever levels are the base."""
    grids: dict[Key, Grid] = {}
    codes: dict[Key, Array] = {}
    variables = variables_of(schema)
    for key, variable in variables.items():
        if not variable.is_plain:
            assert view
            grid, codes[key] = variable.coded(view, exposure, n_bands)
            if is_heaviest or grid.base is None:
                grid = grid._replace(base=int(_totals([codes[key]], [len(grid.labels)], exposure).argmax()))
            grids[key] = grid
    cells, total = Cells(schema, grids), exposure.sum()
    intercept = cells.contrasts((), {}) + sp.eye_array(1, 1 + schema.width)
    parts = [Lines(["intercept"], ["base"], np.array([total]), np.array([True]), intercept)]
    for keys in _crossings(schema, list(grids)):
        shape = [len(grids[key].labels) for key in keys]
        if (count := prod(shape)) > MOST_CELLS:
            raise ValueError(
                f"The table of {':'.join(map(name_of, keys))} would have {count:,} rows: over "
                f"{MOST_CELLS:,}. Ask for fewer bands."
            )
        parts.append(cells.lines(keys, _totals([codes[key] for key in keys], shape, exposure)))
    parts.append(_per_unit(schema, grids, total))
    return Lines(
        [name for part in parts for name in part.term],
        [level for part in parts for level in part.level],
        np.concatenate([part.exposure for part in parts]),
        np.concatenate([part.is_base for part in parts]),
        sp.vstack([part.contrasts for part in parts], "csr"),
    )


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


def _crossings(schema: Schema, keys: list[Key]) -> list[tuple[Key, ...]]:
    """The sets of columns that some term reads together, with their subsets. The smallest come first."""
    found: dict[tuple[Key, ...], None] = {(key,): None for key in keys}
    for term in schema.terms:
        own = [] if term.is_columnwise else sorted(term.inputs, key=keys.index)
        found |= dict.fromkeys(some for size in range(2, 1 + len(own)) for some in combinations(own, size))
    return sorted(found, key=len)


@dataclass
class Cells:
    schema: Schema
    grids: dict[Key, Grid]

    def contrasts(self, keys: tuple[Key, ...], codes: dict[Key, Array], n_cells: int = 1) -> Any:
        """The terms that read all the `keys`, with each column at its `codes`, or else at its base."""
        share = Share.of(self.schema, self.grids, lambda term: set(keys) <= set(term.inputs))
        if not share.terms:
            return sp.csr_array((n_cells, 1 + self.schema.width))
        chosen = {
            key: self.grids[key].at(codes.get(key, np.full(n_cells, self.grids[key].base)))
            for key in share.inputs
        }
        return share.contrasts(Scenario(n_cells, chosen), self.schema.width)

    def lines(self, keys: tuple[Key, ...], exposure: Array) -> Lines:
        """What each cell adds to the effects of fewer of its columns, by inclusion and exclusion."""
        grids, count = [self.grids[key] for key in keys], len(exposure)
        places = np.unravel_index(np.arange(count), [len(grid.labels) for grid in grids])
        codes = dict(zip(keys, places, strict=True))
        contrasts = sum(
            (-1) ** (len(keys) - size) * self.contrasts(keys, {key: codes[key] for key in some}, count)
            for size in range(1 + len(keys))
            for some in combinations(keys, size)
        )
        pairs = list(zip(grids, places, strict=True))
        is_base = np.any([own == grid.base for grid, own in pairs], axis=0)
        labels = zip(*(np.array(grid.labels, object)[own] for grid, own in pairs), strict=True)
        name, contrasts = ":".join(map(name_of, keys)), sp.diags_array(1.0 - is_base) @ contrasts
        return Lines([name] * count, list(map(":".join, labels)), exposure, is_base, contrasts)
