"""Factors of many levels: fits, and the standard errors of the slopes."""

import numpy as np
import pandas as pd

import fastglm as fg

from .common import dense

N_ROWS = 300_000


def crossed(rng):
    """One large factor, beside two that are small enough for the dense part of the Hessian."""
    return [rng.integers(count, size=N_ROWS) for count in (4000, 300, 100)]


def weakly_connected(rng):
    """Workers who seldom move, and then to a nearby firm."""
    moves = (rng.random((N_ROWS // 10, 10)) < 0.1) * rng.integers(-20, 21, (N_ROWS // 10, 10))
    firms = (rng.integers(3000, size=(len(moves), 1)) + moves.cumsum(axis=1)) % 3000
    return [np.arange(N_ROWS) // 10, firms.ravel(), np.arange(N_ROWS) % 10]


def well_connected(rng):
    """Two large factors whose levels meet at random."""
    return [rng.integers(count, size=N_ROWS) for count in (30_000, 3000, 10)]


def three_way(rng):
    """Trade between pairs of countries, with effects of each pair, exporter's year and importer's year."""
    exporter, importer, year = np.unravel_index(np.arange(N_ROWS), (100, 100, 30))
    return [100 * exporter + importer, 30 * exporter + year, 30 * importer + year]


LAYOUTS = {
    "crossed": crossed,
    "weakly connected": weakly_connected,
    "well connected": well_connected,
    "three-way": three_way,
}


class Effects:
    params = (list(LAYOUTS), ["gaussian", "poisson"])
    param_names = ("layout", "family")

    def setup(self, layout, family):
        rng, X = np.random.default_rng(1), dense(N_ROWS, 3)
        codes = LAYOUTS[layout](rng)
        z = 1 + X @ [0.2, -0.1, 0] + sum(0.3 * rng.standard_normal(own.max() + 1)[own] for own in codes)
        self.y = rng.poisson(np.exp(z)) + 1
        factors = {name: pd.Categorical(own) for name, own in zip("abc", codes, strict=True)}
        self.X = pd.DataFrame(X).add_prefix("x").assign(**factors)
        self.model = fg.GLM(family, formula="x0 + x1 + x2 | a + b + c").fit(self.X, self.y)

    def time_fit(self, layout, family):
        self.model.fit(self.X, self.y)

    def peakmem_fit(self, layout, family):
        self.model.fit(self.X, self.y)

    def time_summary(self, layout, family):
        self.model.summary(self.X, self.y)

    def time_clustered_two_ways(self, layout, family):
        self.model.summary(self.X, self.y, "cluster", self.X[["a", "b"]])
