"""The route for factors of many levels, beside fits of the dense matrix of their dummies."""

import gc
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers.panels import dummies, in_batches, workers_and_firms
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone

import fastglm as fg
from fastglm.solvers import costs
from fastglm.solvers.effects import inner, levels, leverage
from fastglm.solvers.least_squares import leave_one_out


@pytest.fixture
def eliminating(monkeypatch):
    """Take the route on small tables too, with as many factors eliminated as this is called with."""

    def force(count):
        monkeypatch.setattr(levels, "MANY_COLUMNS", 0)
        monkeypatch.setattr(costs, "elimination", lambda n_rows, n_factors, *_: abs(n_factors - count))

    return force


class OwnPoisson(fg.Tweedie):
    """A subclass runs unfused."""


MODELS = {
    "gaussian": (fg.GLM, lambda rng, z: rng.normal(z)),
    "huber": (lambda **options: fg.GLM(fg.Huber(2), **options), lambda rng, z: rng.normal(z, 0.7)),
    "poisson": (lambda **options: fg.GLM("poisson", **options), lambda rng, z: 1 + rng.poisson(np.exp(z))),
    "own": (lambda **options: fg.GLM(OwnPoisson(1), **options), lambda rng, z: 1 + rng.poisson(np.exp(z))),
    "gamma": (
        lambda **options: fg.GLM("gamma", "inverse", **options),
        lambda rng, z: rng.gamma(9, np.exp(z) / 9),
    ),
    "probit": (
        lambda **options: fg.GLM("binomial", "probit", **options),
        lambda rng, z: rng.beta(np.exp(z) * 4, 4),
    ),
}


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("alpha", [0, 1e-3])
@pytest.mark.parametrize("name", MODELS)
def test_every_family_has_the_coefficients_of_its_dummies(rng, eliminating, name, alpha, count):
    (make, draw), (frame, z) = MODELS[name], workers_and_firms(rng, 90, 18, n_islands=3)
    y, weights = draw(rng, z), rng.uniform(0.5, 2, len(z))
    expected = make(alpha=alpha).fit(dummies(frame, not alpha), y, weights)
    eliminating(count)
    model = make(alpha=alpha).fit(frame, y, weights)
    assert model.solver_ == "levels"
    assert model.converged_
    assert_allclose(
        np.r_[model.intercept_, model.coef_], np.r_[expected.intercept_, expected.coef_], atol=1e-4
    )


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_least_squares_on_a_sparse_matrix_has_the_least_norm(kernels, rng, eliminating, count, fit_intercept):
    frame, z = workers_and_firms(rng, 90, 18, n_islands=3)
    frame.insert(2, "born", 1900.0 + frame.worker.cat.codes % 7)
    X, y = dummies(frame, False), rng.normal(z[:, None], size=(len(z), 3))
    expected = fg.LinearRegression(fit_intercept=fit_intercept).fit(X, y)
    eliminating(count)
    model = fg.LinearRegression(fit_intercept=fit_intercept).fit(sp.csr_array(X), y)
    assert model.rank_ == expected.rank_
    assert_allclose(model.coef_, expected.coef_, atol=1e-7)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(("link", "is_diagonal"), [(1, True), (1e-6, False), (0, False)])
def test_the_diagonal_preconditions_only_levels_that_are_well_linked(
    rng, eliminating, monkeypatch, count, link, is_diagonal
):
    verdicts, suffices = [], inner.Diagonal.suffices
    monkeypatch.setattr(
        inner.Diagonal, "suffices", lambda *own: verdicts.append(suffices(*own)) or verdicts[-1]
    )
    a, b, c = (rng.integers(size, size=6000) for size in (200, 30, 4))
    frame = pd.DataFrame({"a": a, "b": b, "c": c}).astype("category").assign(x=rng.normal(b % 2))
    y, weights = rng.normal(frame.x + b % 2), np.where(a % 2 == b % 2, 1.0, link)
    X = pd.get_dummies(frame, drop_first=True, dtype=float)
    expected = fg.LinearRegression().fit(X, y, weights)
    eliminating(count)
    model = fg.LinearRegression().fit(frame, y, weights)
    assert verdicts == [is_diagonal]
    assert model.rank_ == expected.rank_
    assert_allclose(model.predict(frame), expected.predict(X), atol=1e-5)


def test_poisson_levels_of_very_different_sizes_take_few_steps(rng):
    codes = [rng.integers(size, size=40_000) for size in (2000, 100, 10)]
    z = 5 + sum(1.5 * rng.standard_normal(own.max() + 1)[own] for own in codes)
    frame = pd.DataFrame(dict(zip("abc", codes, strict=True))).astype("category").assign(x=rng.normal(z))
    model = fg.GLM("poisson").fit(frame, 1 + rng.poisson(np.exp(z)))
    assert model.solver_ == "levels"
    assert model.n_iter_ <= 5


@pytest.mark.parametrize("count", [1, 2])
def test_softmax(rng, eliminating, count):
    frame, z = workers_and_firms(rng, 90, 18)
    y = np.digitize(rng.logistic(z), [-1, 0, 1])
    expected = fg.LogisticRegression(0.01, tol=1e-12).fit(dummies(frame, False), y)
    eliminating(count)
    model = fg.LogisticRegression(0.01).fit(frame, y)
    assert model.solver_ == "levels"
    assert_allclose(model.coef_, expected.coef_, atol=1e-4)


@pytest.mark.filterwarnings("error")
@given(st.integers(0, 999), st.integers(1, 4))
def test_the_rank_of_any_factors_is_the_true_one(seed, count):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(30, size=80), rng.integers(12, size=80)
    codes = [a, b, a + b, a - b, a // 3, 12 * (a % 4) + b, rng.integers(25, size=80), a // 10 * 9 + b % 9]
    frame = pd.DataFrame({str(k): pd.Categorical(codes[k]) for k in rng.choice(8, 4, replace=False)})
    X, y = dummies(frame, False), rng.standard_normal(80)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(levels, "MANY_COLUMNS", 0)
        patch.setattr(costs, "elimination", lambda n_rows, n_factors, *_: abs(n_factors - count))
        model = fg.LinearRegression().fit(frame, y)
    assert model.rank_ == np.linalg.matrix_rank(X) - 1
    assert_allclose(model.predict(frame), X @ np.linalg.lstsq(X, y, rcond=1e-10)[0], atol=1e-7)


@pytest.mark.parametrize("unit", [1e7, 1e9])
def test_levels_beside_a_column_in_large_units(rng, unit):
    g, x = np.arange(15_000) % 3000, rng.standard_normal((15_000, 2))
    y = rng.normal(x.sum(axis=1) + rng.standard_normal(3000)[g])
    frame = pd.DataFrame({"revenue": x[:, 0] * unit, "rate": x[:, 1] / 100, "firm": pd.Categorical(g)})
    within = (both := pd.DataFrame(np.c_[x, y])) - both.groupby(g).transform("mean")
    slopes = np.linalg.lstsq(within[[0, 1]], within[2], rcond=None)[0]
    assert_allclose(fg.LinearRegression().fit(frame, y).coef_[:2] * [unit, 0.01], slopes, 1e-9)


def test_a_chain_of_levels_takes_a_few_steps(rng):
    """Each worker links one firm to the next, which is as weak as a connection can be."""
    worker = np.repeat(np.arange(20_000), 3)
    firm = rng.permutation(20_001)[worker + np.tile([0, 0, 1], 20_000)]
    x, effects = rng.standard_normal(len(firm)), rng.standard_normal(20_001)
    frame = pd.DataFrame({"x": x, "worker": pd.Categorical(worker), "firm": pd.Categorical(firm)})
    model = fg.GLM("poisson").fit(frame, np.exp(x / 4 + effects[firm] / 4), rng.lognormal(0, 2, len(x)))
    assert model.n_iter_ < 12
    assert_allclose(model.coef_[-20_000:], (effects[1:] - effects[0]) / 4, atol=1e-5)


@pytest.mark.parametrize("count", [1, 2])
def test_raw_powers_of_a_year(rng, eliminating, count):
    frame, _ = workers_and_firms(rng, 90, 18, years=8)
    year = rng.integers(1990, 2021, len(frame)) * 1.0
    y = rng.poisson(20 * np.exp(np.cos(0.3 * (year - 2005))))

    def powers(values, degree):
        return frame.assign(**{f"t{k}": values**k for k in range(1, degree + 1)})

    expected = fg.GLM("poisson").fit(scaled := powers((year - 2005) / 15, 4), y).predict(scaled)
    eliminating(count)
    assert_allclose(fg.GLM("poisson").fit(powers(year, 4), y).predict(powers(year, 4)), expected, 1e-4)
    with pytest.warns(UserWarning, match="'t6'.* rounding"):
        fg.GLM("poisson").fit(powers(year, 6), y)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_batches_give_the_same_fit(rng, family):
    frame, z = workers_and_firms(rng, 9000, 3000)
    frame, y = frame.iloc[order := rng.permutation(len(z))], 1 + rng.poisson(np.exp(z[order]))
    model = fg.GLM(family).fit_batches(in_batches(frame, y))
    assert model.solver_ == "levels"
    assert_allclose(model.predict(frame), fg.GLM(family).fit(frame, y).predict(frame), 1e-5)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("first", [0, 7])
def test_levels_with_one_outcome_are_named_and_leave_the_slopes_right(rng, family, first):
    frame, z = workers_and_firms(rng, 1500, 40, years=6)
    y = 1.0 * (z > rng.logistic(size=len(z))) if family == "binomial" else rng.poisson(np.exp(z - 1))
    y[:6], y[frame.worker == 7], y[frame.worker == first] = np.arange(6) % 2, 0, 0
    means = pd.Series(y).groupby(frame.worker, observed=True).transform("mean").to_numpy()
    kept = (means > 0) & ((means < 1) | (family == "poisson"))
    with pytest.warns(fg.SeparationWarning, match=r"'worker\[7\]'"):
        model = fg.GLM(family).fit(frame, y)
    rest = fg.GLM(family).fit(frame[kept], y[kept])
    assert_allclose(model.coef_[:2], rest.coef_[:2], 1e-6)
    assert_allclose(model.predict(frame)[~kept], y[~kept], atol=1e-12)


@pytest.mark.parametrize("batched", [False, True])
def test_memory_grows_with_rows_plus_levels(rng, batched):
    frame, z = workers_and_firms(rng, 4000, 400)
    tracemalloc.start()
    fg.Ridge().fit_batches(in_batches(frame, z)) if batched else fg.Ridge().fit(frame, z)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 50e6  # the Gram matrix alone would take 155 MB


def test_a_fit_frees_its_memory_without_the_collector(rng):
    frame, z = workers_and_firms(rng, 4000, 400)
    fg.Ridge().fit(frame, z)
    gc.disable()
    tracemalloc.start()
    fg.Ridge().fit(frame, z)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    gc.enable()
    assert held < peak / 20


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_leave_one_out_beside_one_large_factor(rng, monkeypatch, fit_intercept):
    frame, z = workers_and_firms(rng, 120, 10, years=3)
    frame, y, weights = frame[2:], rng.normal(z[2:, None], size=(358, 2)), rng.uniform(0.5, 2, 358)
    model = fg.RidgeCV([1e-3, 1, 100], fit_intercept=fit_intercept, store_cv_results=True)
    expected = clone(model).fit(dummies(frame, False), y, weights)
    monkeypatch.setattr(leverage, "MANY_COLUMNS", 0)
    monkeypatch.setattr(leave_one_out, "LARGEST_SIDE", 0)
    assert_allclose(model.fit(frame, y, weights).cv_results_, expected.cv_results_, 1e-6)
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)
