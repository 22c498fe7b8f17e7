"""Which of many equal optima a fit reports, at every size."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastglm as fg


def in_batches(model, X, y):
    return model.fit_batches(
        lambda: [(X[: len(y) // 3], y[: len(y) // 3]), (X[len(y) // 3 :], y[len(y) // 3 :])]
    )


FITS = {
    "dense": lambda model, X, y: model.fit(X, y),
    "sparse": lambda model, X, y: model.fit(sp.csr_array(X), y),
    "batches": in_batches,
}
MODELS = {
    "poisson": (lambda: fg.GLM("poisson"), lambda rng, z: rng.poisson(np.exp(z))),
    "huber": (lambda: fg.GLM(fg.Huber()), lambda rng, z: rng.normal(z)),
    "softmax": (lambda: fg.LogisticRegression(0), lambda rng, z: np.digitize(rng.logistic(z), [-1, 1])),
}


@pytest.mark.parametrize("shape", [(200, 4), (30_000, 12), (4000, 150)])
@pytest.mark.parametrize("how", FITS)
@pytest.mark.parametrize("name", MODELS)
def test_a_column_that_earlier_ones_explain_gets_zero(rng, name, how, shape):
    (make, draw), X = MODELS[name], rng.standard_normal(shape)
    y = draw(rng, 0.4 * X[:, 0])
    model = FITS[how](make(), np.c_[X[:, :2], 3 - X[:, 0] + 100 * X[:, 1], X[:, 2:], X[:, 2]], y)
    assert model.converged_
    assert not model.coef_[..., [2, -1]].any()
    assert_allclose(np.delete(model.coef_, [2, -1], axis=-1), make().fit(X, y).coef_, atol=1e-3)


def test_the_rule_holds_where_there_is_no_room_for_a_hessian(rng):
    X = sp.random_array((40_000, 6000), density=0.001, format="csc", random_state=rng)
    X = sp.hstack([X, X[:, [5]] - 2 * X[:, [9]], X[:, :10]], "csr")
    model = fg.GLM("gamma").fit(X, rng.gamma(5, size=40_000))
    assert np.flatnonzero(model.coef_ == 0).tolist() == list(range(6000, 6011))


@pytest.mark.parametrize("n_rows", [100, 20_000])
@pytest.mark.parametrize("how", FITS)
@pytest.mark.parametrize("name", [*MODELS, "gaussian"])
def test_a_total_of_shares_is_a_constant(rng, name, how, n_rows):
    make, draw = MODELS.get(name, (fg.GLM, MODELS["huber"][1]))
    x, total = rng.standard_normal((n_rows, 1)), rng.dirichlet([1, 1, 1], n_rows).sum(axis=1)
    y = draw(rng, x[:, 0] / 2)
    model, without = FITS[how](make(), np.c_[total, x], y), make().fit(x, y)
    assert_allclose(model.coef_[..., 0], 0, atol=1e-12)
    assert_allclose(model.coef_[..., 1:], without.coef_, atol=1e-4)


@pytest.mark.parametrize("unit", [1, 1e9])
def test_least_squares_on_thousands_of_sparse_columns_in_raw_units(rng, unit):
    X = sp.random_array((9000, 2500), density=0.004, format="csr", random_state=rng)
    X = sp.hstack([rng.standard_normal((9000, 2)), X, X[:, [0]]], "csr")
    y = X @ rng.standard_normal(X.shape[1]) + rng.standard_normal(9000)
    raw = X @ sp.diags_array(np.r_[unit, 0.01, np.ones(2501)])
    model = fg.LinearRegression().fit(raw, y)
    assert model.converged_
    assert_allclose(raw.T @ (y - model.predict(raw)) / sp.linalg.norm(raw, axis=0), 0, atol=1e-3)
    assert model.coef_[2] == pytest.approx(model.coef_[-1])  # the least norm


@pytest.mark.parametrize("how", FITS)
@pytest.mark.parametrize("family", ["gaussian", "gamma"])
@pytest.mark.parametrize(("degree", "named"), [(6, "'x5' differ"), (8, "'x5', 'x6', 'x7' differ")])
def test_powers_of_a_year_that_rounding_makes_dependent_are_named(rng, how, family, degree, named):
    year = rng.integers(1990, 2021, (2000, 1)) * 1.0
    y = rng.gamma(100, np.exp(np.cos(0.2 * (year[:, 0] - 2005))) / 100)
    with pytest.warns(UserWarning, match=named):
        model = FITS[how](fg.GLM(family), year ** np.arange(1, degree + 1), y)
    assert model.score(year ** np.arange(1, degree + 1), y) > 0.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_a_repeated_power_is_no_fault_of_rounding(rng, family):
    year = rng.integers(1990, 2021, (500, 1)) * 1.0
    assert fg.GLM(family).fit(year ** np.array([1, 2, 3, 3]), rng.gamma(9, size=500)).converged_


def test_a_warm_start_leaves_nothing_on_an_empty_column(rng):
    X = rng.standard_normal((300, 3))
    y = rng.poisson(np.exp(X.sum(axis=1) / 3))
    model = fg.GLM("poisson", warm_start=True).fit(X, y)
    X[:, 1] = 0
    assert_allclose(model.fit(X, y).coef_, np.insert(fg.GLM("poisson").fit(X[:, ::2], y).coef_, 1, 0), 1e-5)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("seed", range(8))
def test_a_dummy_for_every_level_of_sorted_rows(seed, method):
    """The least norm puts the intercept at the mean of the levels' means. The last level is rare."""
    rng = np.random.default_rng(seed)
    codes = np.repeat(np.arange(60), (rng.uniform(4000, 8000) / np.arange(1, 61) ** 1.3).astype(int))
    y = rng.standard_normal(60)[codes] + rng.standard_normal(len(codes))
    means = np.bincount(codes, y) / np.bincount(codes)
    model = getattr(fg.LinearRegression(), method)(np.eye(60)[codes], y)
    assert_allclose(model.coef_, means - means.mean(), atol=1e-8)
