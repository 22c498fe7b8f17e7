import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.linear_model as sk
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastglm as fg


@pytest.mark.parametrize("shape", [(60, 5), (20, 45), (90, 300), (1, 3)])
@pytest.mark.parametrize("targets", [(), (1,), (3,)])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_matches_scikit_learn(rng, name, shape, targets, fit_intercept):
    X, y, weights = (
        2 + rng.standard_normal(shape),
        rng.standard_normal(shape[:1] + targets),
        rng.random(shape[0]),
    )
    peer = getattr(sk, name)(fit_intercept=fit_intercept).fit(X, y, weights)
    for storage in sp.csr_array, np.asarray:
        ours = getattr(fg, name)(fit_intercept=fit_intercept).fit(storage(X), y, weights)
        if shape[0] > 1 or not fit_intercept:  # one centred row is rounding noise, which the peer fits
            assert_allclose(ours.coef_, peer.coef_, atol=1e-9)
        assert_allclose(ours.predict(X), peer.predict(X), atol=1e-9)
    if shape[0] > 1:
        assert ours.score(X, y, weights) == pytest.approx(peer.score(X, y, weights))
    if name == "LinearRegression" and shape[0] > 1:
        assert ours.rank_ == min(shape[0] - fit_intercept, shape[1])
        assert_allclose(ours.singular_, peer.singular_, atol=1e-6)


def test_matches_the_reference(kernels, rng):
    X, y = rng.standard_normal((500, 29)), rng.standard_normal((500, 11))
    for alpha in 0, 2:
        assert_allclose(
            fg.Ridge(alpha).fit(X, y).coef_.T, fg.reference.least_squares(X, y - y.mean(0), alpha)[0], 1e-8
        )


def test_a_penalty_for_each_target(rng):
    X, y = rng.standard_normal((40, 4)), rng.standard_normal((40, 2))
    assert_allclose(fg.Ridge([0.1, 30]).fit(X, y).coef_, sk.Ridge(np.array([0.1, 30])).fit(X, y).coef_, 1e-10)


def test_columns_of_very_different_scales(rng):
    X = rng.standard_normal((200, 2)) * [1e7, 1e-3]
    model = fg.LinearRegression().fit(X, X @ [2e-7, 3e3] + 1)
    assert model.rank_ == 2
    assert_allclose(model.coef_, [2e-7, 3e3], 1e-12)


def test_float32_gives_the_answer_of_float64(rng):
    X = 1e3 + rng.standard_normal((1_000_000, 3), np.float32)
    y = X @ np.float32([1, -2, 3]) + rng.standard_normal(len(X), np.float32)
    coef, intercept = fg.reference.least_squares(X.astype(float), y.astype(float))
    model = fg.LinearRegression().fit(X, y)
    assert_allclose(np.r_[model.intercept_, model.coef_], np.r_[intercept, coef], 1e-7)


@given(st.floats(0, 10), st.integers(0, 99))
def test_as_accurate_as_qr(log_condition, seed):
    rng = np.random.default_rng(seed)
    U, _, Vt = np.linalg.svd(rng.standard_normal((200, 8)), full_matrices=False)
    X, coef = U * np.logspace(0, -log_condition, 8) @ Vt, rng.standard_normal(8)
    assert_allclose(fg.LinearRegression().fit(X, X @ coef).coef_, coef, atol=3e-14 * 10**log_condition)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("n_rows", [50, 30_000])
def test_collinear_columns_get_the_least_norm(rng, storage, n_rows):
    x, dummies = rng.standard_normal((n_rows, 2)), np.eye(3)[np.arange(n_rows) % 3]
    X = np.column_stack([x, 100 * x[:, 0], dummies, np.full(n_rows, 0.1), np.zeros(n_rows), x @ [0.3, 0.7]])
    y = rng.standard_normal(n_rows) + x[:, 0]
    model = fg.LinearRegression().fit(storage(X), y)
    assert model.rank_ == 4
    assert_allclose(model.coef_, np.linalg.lstsq(X - X.mean(0), y - y.mean(), rcond=1e-10)[0], atol=1e-9)


def test_a_column_that_is_constant_but_for_rounding(rng):
    x = rng.standard_normal(100)
    model = fg.LinearRegression().fit(np.column_stack([x, np.where(x > 0.5, 0.1 + 0.2, 0.3)]), x**3)
    assert_allclose(model.coef_, [np.polyfit(x, x**3, 1)[0], 0], atol=1e-10)


@pytest.mark.parametrize("repeated", [False, True])
def test_wide_data_in_raw_units(rng, repeated):
    X, y = rng.standard_normal((70, 200)) * 10 ** rng.uniform(-4, 4, 200), rng.standard_normal(70)
    if repeated:
        X[1] = X[0]
    expected = np.linalg.lstsq(X - X.mean(0), y - y.mean(), rcond=1e-13)[0]
    assert_allclose(fg.LinearRegression().fit(X, y).coef_, expected, atol=1e-7 * abs(expected).max())


@pytest.mark.parametrize("shape", [(3000, 9000), (9000, 2500)])
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_large_sparse_problems(rng, shape, alpha):
    X, y = (
        sp.random_array(shape, density=0.004, format="csr", random_state=rng),
        rng.standard_normal(shape[0]),
    )
    model, peer = fg.Ridge(alpha).fit(X, y), sk.Ridge(alpha, solver="lsqr", tol=1e-12).fit(X, y)
    assert_allclose(model.coef_, peer.coef_, atol=1e-3)
