"""The exact partial_fit of least squares and ridge."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.batches import Batches, policies, table
from helpers.storages import STORAGES, patchy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone

import fastglm as fg


@given(
    seed=st.integers(0, 999),
    cuts=st.sets(st.integers(1, 119), max_size=6),
    n_columns=st.sampled_from([1, 4, 70, 130]),
    alpha=st.sampled_from([None, 1e-3, 10]),
    fit_intercept=st.booleans(),
    starts_with_fit=st.booleans(),
    storage=st.sampled_from(["rows", "csr", "pandas"]),
)
def test_partial_fit_equals_fit_on_the_rows_so_far(
    seed, cuts, n_columns, alpha, fit_intercept, starts_with_fit, storage
):
    rng = np.random.default_rng(seed)
    X, y, offset = patchy(rng, 120, n_columns), rng.standard_normal((120, 2)) + 5, rng.random((120, 2))
    weights = np.r_[1, rng.integers(0, 3, 119)]
    model = (fg.LinearRegression() if alpha is None else fg.Ridge(alpha)).set_params(
        fit_intercept=fit_intercept
    )
    for i, j in pairwise([0, *sorted(cuts), 120]):
        learn = model.fit if starts_with_fit and not i and n_columns < 64 else model.partial_fit
        learn(STORAGES[storage](X[i:j]), y[i:j], weights[i:j], offset[i:j])
        expected = clone(model).fit(X[:j], y[:j], weights[:j], offset[:j])
        assert_allclose(model.coef_, expected.coef_, rtol=1e-6, atol=1e-7)
        assert_allclose(model.intercept_, expected.intercept_, rtol=1e-6, atol=1e-7)


def test_one_row_at_a_time_in_raw_units(rng):
    X, y = table(rng, "real", 400)
    X = np.c_[X * [1e7, 1e-3, 1, 1, 1], 1.7e9 + 3600 * np.arange(400), X[:, 2]]
    model = fg.LinearRegression()
    for i in range(400):
        model.partial_fit(X[i : i + 1], y[i : i + 1])
    expected = fg.LinearRegression().fit(X, y)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-8)
    assert_allclose(model.singular_[:-1], expected.singular_[:-1], rtol=1e-6)
    assert_allclose(model.summary(X, y).std_error, expected.summary(X, y).std_error, rtol=1e-6)


def test_partial_fit_goes_on_from_fit_batches_under_another_alpha(rng):
    frame, y = policies(rng)
    model = fg.Ridge(50).fit_batches(Batches(frame, y, cuts=[0, 2000, 5000]))
    model.set_params(alpha=0).partial_fit(frame[5000:], y[5000:])
    assert_allclose(model.predict(frame), fg.Ridge(0).fit(frame, y).predict(frame), rtol=1e-9)


def test_a_bad_chunk_changes_nothing(rng):
    X, y = table(rng, "real", 100)
    model = fg.Ridge().partial_fit(X, y)
    before = pickle.dumps(model)
    for chunk, message in [
        ((X * [1, np.nan, 1, 1, 1], y), r"NaN .* column 1"),
        ((X[:2] + np.array([0, 0, np.inf, 0, 0]), y[:2]), "infinity in column 2"),
        ((X * 1e200, y), "too large"),
        ((X[:2] * 1e200, y[:2]), "too large"),
        ((X[:, :2], y), "2 features"),
        ((X, np.c_[y, y]), "2 targets"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*chunk)
        assert pickle.dumps(model) == before


def test_partial_fit_refuses_what_it_cannot_do_exactly(rng):
    X, y = rng.standard_normal((10, 100)), rng.standard_normal(10)
    with pytest.raises(ValueError, match="kept no sums"):
        fg.Ridge().fit(X, y).partial_fit(X, y)
    with pytest.raises(ValueError, match="fit_intercept has changed"):
        fg.Ridge().partial_fit(X, y).set_params(fit_intercept=False).partial_fit(X, y)
    with pytest.raises(ValueError, match="at most 4,096"):
        fg.Ridge().partial_fit(sp.eye_array(10, 10**6), y)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("shape", [(50, 4), (5, 9), (700, 520)])
def test_singular_values_follow_the_rows(rng, fit_intercept, shape):
    X, y = rng.normal(3, 1, shape), rng.standard_normal(shape[0])
    model, half = fg.LinearRegression(fit_intercept=fit_intercept), len(X) // 5 * 4
    assert not hasattr(model, "singular_")
    for call, rows, seen in (model.fit, slice(half), X[:half]), (model.partial_fit, slice(half, None), X):
        expected = np.linalg.svd(seen - fit_intercept * seen.mean(axis=0), compute_uv=False)
        assert_allclose(call(X[rows], y[rows]).singular_, expected, atol=1e-7 * expected[0])


@pytest.mark.parametrize("chunk", [7, 200])
@pytest.mark.parametrize("spread", [1, 1e-7])
def test_many_targets_take_room_in_proportion(rng, chunk, spread):
    X, Y = (
        rng.standard_normal((400, 1)) + spread * rng.standard_normal((400, 4)),
        rng.standard_normal((400, 900)),
    )
    model = fg.LinearRegression()
    for start in range(0, 400, chunk):
        model.partial_fit(X[start : start + chunk], Y[start : start + chunk])
    A = np.c_[np.ones(400), X]
    assert_allclose(model.predict(X), A @ np.linalg.lstsq(A, Y, rcond=None)[0], atol=1e-6)
    assert len(pickle.dumps(model)) < 200_000
