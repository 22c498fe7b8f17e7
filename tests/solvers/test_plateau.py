"""Rows that start far out, where a loss that is not convex has levelled off, come back to the optimum."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastglm as fg
from fastglm.solvers import dispatch
from fastglm.solvers.result import Fit


def rare_levels(rng, n_levels):
    """Levels of five rows each, a large base level, and y between 0 and 1."""
    codes = np.r_[np.repeat(np.arange(1, n_levels + 1), 5), np.zeros(400 * n_levels, int)]
    X = np.eye(n_levels + 1)[codes, 1:]
    return X, rng.beta(20, 20, len(X))


@pytest.mark.parametrize("depth", [30, 100, 200, 300, 3000])
@pytest.mark.parametrize(
    ("family", "link", "side"),
    [
        ("inverse_gaussian", "log", 1),
        (fg.Tweedie(2.5), "log", 1),
        ("gaussian", "log", -1),
        ("gaussian", "logit", 1),
        ("gaussian", "logit", -1),
    ],
    ids=str,
)
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_stranded_level_comes_back(rng, family, link, side, depth, l1_ratio):
    X = np.c_[rng.standard_normal((400, 2)), np.arange(400) < 5]
    y = rng.gamma(20, np.exp(X[:, 0] / 2) / 20)
    y = y / (1 + y) if link == "logit" else y
    model = fg.GLM(family, link, alpha=1e-3, l1_ratio=l1_ratio, penalty_factor=[1, 1, 0], warm_start=True)
    best = model.fit(X, y).coef_.copy()
    model.coef_[2] = side * depth
    assert model.fit(X, y).converged_
    assert_allclose(model.coef_, best, atol=1e-3)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("positive", [False, True])
def test_levels_come_back_from_different_depths(rng, storage, positive):
    X, y = rare_levels(rng, 6)
    y *= np.exp(X @ rng.uniform(1, 2, 6) + (noise := rng.standard_normal(len(y))))
    X = np.c_[X, noise]
    model = fg.GLM("inverse_gaussian", positive=positive, warm_start=True).fit(storage(X), y)
    best = model.coef_.copy()
    model.coef_[:6] = [50, 150, 400, 1000, 2500, 7000]
    assert model.fit(storage(X), y).converged_
    assert_allclose(model.coef_, best, atol=1e-3)


def test_a_level_that_is_separated_no_longer_comes_back(rng):
    X, y = rare_levels(rng, 3)
    model = fg.GLM("gaussian", "log", warm_start=True)
    with pytest.warns(fg.SeparationWarning, match="'x0'"):
        model.fit(X, np.where(X[:, 0], -1, y))
    assert model.fit(X, y).converged_
    # With a coefficient for each level, the optimum is the level's mean.
    assert_allclose(model.predict(np.eye(3)), y @ X / X.sum(axis=0), rtol=1e-3)


def test_a_route_that_fails_with_stranded_rows_gives_the_next_no_start(rng, monkeypatch):
    """Level 0 is separated. Level 1 is not, but lies so deep that Newton's step from there overflows."""
    X, y = rare_levels(rng, 3)
    y[:5] = -1
    stranded = Fit(np.array([[-6e10], [-300], [0]]), np.array([-0.7]), 1, "it was cut short")
    monkeypatch.setattr(dispatch, "fit_by_lbfgs", lambda *_: replace(stranded))
    monkeypatch.setattr(dispatch, "way_back", lambda *_: None)
    with pytest.warns(fg.SeparationWarning, match="of 'x0' have"):
        model = fg.GLM("gaussian", "log").fit(sp.csr_array(X), y)
    assert_allclose(model.predict(X[5:10]), y[5:10].mean(), 1e-5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("family", ["inverse_gaussian", "gamma", "poisson"])
@pytest.mark.parametrize("link", ["log", "identity", "inverse"])
def test_a_fit_whose_last_gains_are_below_the_rounding_of_its_deviance(seed, positive, family, link):
    """The deviance of a year from its mean is the difference of terms a million million times as large."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(300, 4))
    change = X @ [0.01, 0.002, 0, 0] + 3e-7 * rng.standard_normal(300)
    y = 2000 * {"log": np.exp(change), "identity": 1 + change, "inverse": 1 / (1 + change)}[link]
    model = fg.GLM(family, link, positive=positive).fit(X, y)
    assert model.converged_
    unit = {"log": 1, "identity": 2000, "inverse": 1 / 2000}[link]
    assert_allclose(model.coef_ / unit, [0.01, 0.002, 0, 0], atol=3e-7)


@pytest.mark.parametrize("seed", range(3))
def test_a_path_goes_on_after_an_unchecked_step_that_overflows(seed):
    """With no intercept, every mean starts 40 e-folds below its y, where the loss has hardly any slope."""
    rng = np.random.default_rng(seed)
    X = np.c_[np.exp(3 * rng.standard_normal((5000, 2))), np.ones(5000)]
    y = rng.uniform(1e17, 9e17, 5000)
    path = fg.regularization_path(X, y, "gaussian", link="log", fit_intercept=False, alphas=12)
    assert path.converged.all()
    assert_allclose(np.exp(X @ path.coef(11)).mean(), y.mean(), 1e-3)
