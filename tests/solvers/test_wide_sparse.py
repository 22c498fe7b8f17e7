"""Sparse tables with more coefficients than rows, which are fitted through their duals."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.sparse_problems import MODELS, violation
from helpers.storages import STORAGES
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import fastglm as fg
from fastglm.solvers import costs
from fastglm.solvers.least_squares import krylov
from fastglm.solvers.smooth import hessian


def documents(rng, n_rows=300, n_columns=6000, length=50):
    """Rows of words, some far commoner than others, and a signal in the common ones."""
    words = (n_columns * rng.random(n_rows * length) ** 3).astype(int)
    values = rng.integers(1, 9, len(words)) / 16
    X = sp.csr_array((values, words, np.arange(n_rows + 1) * length), (n_rows, n_columns))
    X.sum_duplicates()
    z = X[:, :50] @ rng.standard_normal(50)
    return X, (z - z.mean()) / z.std()


@pytest.fixture
def no_other_route(monkeypatch, only_routes):
    only_routes("dual", "each-target", "sdca")
    monkeypatch.setattr(krylov, "fit_by_lsmr", None)
    monkeypatch.setattr(costs, "hessian_fits", lambda *_: False)


def fit(model, X, y, alpha, fit_intercept=True, **data):
    """With `alpha` on the mean loss."""
    if model != "multinomial":
        return fg.GLM(*MODELS[model][:2], alpha=alpha, fit_intercept=fit_intercept).fit(X, y, **data)
    total = data["sample_weight"].sum() if data else len(y)
    return fg.LogisticRegression(alpha=alpha * total, fit_intercept=fit_intercept).fit(X, y, **data)


def breach(fitted, X, y, alpha, model, **options):
    return violation(X, y, fitted.coef_, fitted.intercept_, alpha, model, l1_ratio=0, **options)


@pytest.mark.parametrize("model", sorted(MODELS.keys() - {"probit", "huber", "gamma inverse"}))
@pytest.mark.parametrize(("alpha", "fit_intercept"), [(1e-2, True), (1e-4, True), (1e-3, False)])
def test_the_optimum(rng, kernels, no_other_route, model, alpha, fit_intercept):
    X, z = documents(rng)
    y, data = MODELS[model][2](rng, z), {"sample_weight": rng.integers(0, 4, len(z)) / 2}
    if model != "multinomial":
        data["offset"] = rng.normal(0, 0.3, len(z))
    fitted = fit(model, X, y, alpha, fit_intercept, **data)
    assert breach(fitted, X, y, alpha, model, fit_intercept=fit_intercept, **data) < 1e-4


@pytest.mark.parametrize("storage", ["csr matrix float32", "csc", "64-bit indices", "unsorted", "duplicated"])
@pytest.mark.parametrize("model", ["binomial", "multinomial"])
def test_any_storage(rng, storage, model):
    X, z = documents(rng)
    y = MODELS[model][2](rng, z)
    assert breach(fit(model, STORAGES[storage](X.toarray()), y, 1e-4), X, y, 1e-4, model) < 1e-4


@pytest.mark.parametrize("model", ["binomial", "poisson", "multinomial"])
@pytest.mark.parametrize("trouble", ["copies", "empty rows", "a raw column"])
def test_rows_that_are_alike(rng, model, trouble):
    X, z = documents(rng)
    X = {
        "copies": X[np.arange(len(z)) // 3],
        "empty rows": sp.diags_array(np.arange(len(z)) % 2.0) @ X,
        "a raw column": sp.hstack([X, rng.uniform(0, 1000, (len(z), 1))], "csr"),
    }[trouble]
    y = MODELS[model][2](rng, z)
    assert breach(fit(model, X, y, 1e-4), X, y, 1e-4, model) < 1e-4


def least_norm(X, y):
    X = X.toarray()
    return np.linalg.lstsq(X - X.mean(axis=0), y - y.mean(axis=0), rcond=1e-10)[0].T


@pytest.mark.parametrize("length", [50, 400], ids=["by rows", "by conjugate gradients"])
def test_least_squares_has_the_least_norm(rng, no_other_route, length):
    X, z = documents(rng, length=length)
    y = np.c_[z, 1e6 * rng.normal(100 + z)]
    fitted, expected = fg.LinearRegression().fit(X, y), least_norm(X, y)
    assert (abs(fitted.coef_ - expected).max(axis=1) < 1e-8 * abs(expected).max(axis=1)).all()
    assert_allclose(fitted.predict(X), y, atol=1e-8)


def test_ridge_on_long_rows_with_several_targets(rng, no_other_route):
    X, z = documents(rng, length=400)
    y, weights = np.c_[z, 1e6 * rng.normal(100 + z), 0 * z], rng.integers(0, 4, len(z))
    fitted, expected = fg.Ridge().fit(X, y, weights), Ridge().fit(X.toarray(), y, weights)
    assert (abs(fitted.coef_ - expected.coef_).max(axis=1) <= 1e-5 * abs(expected.coef_).max(axis=1)).all()
    assert_allclose(fitted.intercept_, expected.intercept_, 1e-4)


@pytest.mark.parametrize("length", [50, 400])
def test_least_squares_on_rows_that_disagree(rng, monkeypatch, length):
    monkeypatch.setattr(costs, "hessian_fits", lambda *_: False)
    X, z = documents(rng, length=length)
    X = X[np.arange(len(z)) // 2]
    assert_allclose(fg.LinearRegression().fit(X, z).coef_, least_norm(X, z), atol=1e-8)


@pytest.mark.parametrize("model", [fg.LogisticRegression, fg.Ridge, fg.LinearRegression])
@pytest.mark.parametrize("length", [50, 400])
def test_a_missing_value_is_refused(rng, monkeypatch, model, length):
    monkeypatch.setattr(costs, "hessian_fits", lambda *_: False)
    X, z = documents(rng, length=length)
    X.data[0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model().fit(X, z > 0, sample_weight=np.arange(len(z)))


@pytest.mark.parametrize("seed", [0, 24, 29])
def test_rows_that_are_too_nearly_dependent_for_a_basis(only_routes, seed):
    """Heavy tails, and many rows of a word or two. With the last two seeds, no pivot shows the dependence."""
    only_routes("row-space", "newton")
    rng, shape = np.random.default_rng(seed), (800, 8000)
    odds = [np.arange(1.0, 1 + size) ** -1.15 for size in shape]
    places = tuple(rng.choice(len(own), 16_000, p=own / own.sum()) for own in odds)
    X, y = sp.csr_array((rng.lognormal(0, 2, 16_000), places), shape), rng.gamma(2, size=800)
    model = fg.GLM("gamma", alpha=1e-3).fit(X, y)
    assert model.converged_
    assert_allclose(X.T @ (y / model.predict(X) - 1) / len(y), 1e-3 * model.coef_, atol=1e-4)


def test_softmax_in_the_span_of_the_rows_factors_a_large_hessian(rng, only_routes, monkeypatch):
    """Conjugate gradients there, inside those on X, would take thousands of passes a step."""
    only_routes("row-space")
    monkeypatch.setattr(costs, "SMALL_MATRIX", 1000)
    X, y = documents(rng, 100, 2000)[0], np.arange(100) % 3
    monkeypatch.delattr(hessian, "preconditioned_by")
    model = fg.LogisticRegression(alpha=1e-3).fit(X, y)
    assert model.converged_
    assert_allclose(X.T @ (np.eye(3)[y] - model.predict_proba(X)), 1e-3 * model.coef_.T, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_the_intercept_of_a_class_with_a_tiny_share_of_the_weight(seed):
    """At the optimum, each class's chances add up to its weight."""
    rng = np.random.default_rng(seed)
    X, y = documents(rng)[0], np.r_[2, 2, np.arange(298) % 2]
    weights = np.where(y == 2, 1e-3, 1)
    model = fit("multinomial", X, y, 1e-2, sample_weight=weights)
    assert_allclose(weights @ model.predict_proba(X), np.bincount(y, weights), 0.02)


def test_a_factor_takes_over_where_conjugate_gradients_fail(rng, only_routes, monkeypatch):
    only_routes("newton")
    monkeypatch.setattr(costs, "hessian_fits", lambda *_: False)
    monkeypatch.setattr(hessian, "FEW_CG_STEPS", 2)
    monkeypatch.setattr(hessian, "MOST_CG_STEPS", 1)
    X, z = documents(rng, 600, 100, 10)
    X, y = X @ sp.csr_array(np.triu(np.ones((100, 100)))), MODELS["multinomial"][2](rng, z)
    assert breach(fit("multinomial", X, y, 1e-6), X, y, 1e-6, "multinomial") < 1e-4
