"""missing_numbers="indicator", against a matrix with the indicators written out."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers.frames import TABLES
from helpers.models import MODELS, response
from numpy.testing import assert_allclose
from sklearn.base import clone

import fastglm as fg

STORAGES = {"array": np.array, "by columns": np.asfortranarray, "csr": sp.csr_array, "csc": sp.csc_array}
STORAGES["unnamed frame"] = pd.DataFrame
for kind, make in TABLES.items():
    STORAGES[kind] = lambda X, make=make: make(
        {f"x{j}": np.where(np.isnan(x), None, x).tolist() for j, x in enumerate(X.T)}
    )


@pytest.fixture
def data(rng):
    X = rng.integers(5, size=(200, 3)).astype(float)
    X[150::7, 0] = X[1::5, 2] = np.nan
    return X, np.c_[np.nan_to_num(X), np.isnan(X[:, [0, 2]])], rng.integers(1, 4, 200)


@pytest.mark.parametrize("storage", STORAGES)
def test_every_storage(data, storage, tmp_path):
    X, written, y = data
    store, expected = STORAGES[storage], fg.GLM("poisson").fit(written, y)
    model = fg.GLM("poisson", missing_numbers="indicator").fit(store(X), y)
    assert list(model.coef_names_) == ["x0", "x1", "x2", "x0[missing]", "x2[missing]"]
    assert_allclose(model.coef_, expected.coef_, atol=1e-7)
    assert_allclose(model.summary(store(X), y).std_error, expected.summary(written, y).std_error, 1e-5)
    model.fit_batches(lambda: [(store(X[:100]), y[:100]), (store(X[100:]), y[100:])]).save(tmp_path / "model")
    assert_allclose(fg.load(tmp_path / "model").predict(store(X)), expected.predict(written), 1e-6)
    assert_allclose(model.predict(np.array([[1, np.nan, 1]])), model.predict(np.array([[1, 0, 1]])))


@pytest.mark.parametrize("model", [model for model in MODELS if "SGD" not in str(model)], ids=str)
def test_every_batch_model(data, model):
    X, written, y = data
    expected = response(clone(model).fit(written, y), written)
    assert_allclose(
        response(clone(model).set_params(missing_numbers="indicator").fit(X, y), X), expected, 1e-4
    )


def test_least_squares_meets_a_blank_late(data):
    X, written, y = data
    model, expected = fg.Ridge(missing_numbers="indicator"), fg.Ridge().fit(written, y).coef_
    assert_allclose(model.partial_fit(X[:100], y[:100]).partial_fit(X[100:], y[100:]).coef_, expected)
    assert_allclose(model.fit_batches(lambda: [(X[:100], y[:100]), (X[100:], y[100:])]).coef_, expected)


@pytest.mark.parametrize("store", [np.array, pd.DataFrame])
def test_weights_paths_and_bad_input(data, store):
    X, written, y = data
    model = fg.Ridge(missing_numbers="indicator")
    assert list(model.fit(store(X), y, np.arange(200) < 150).coef_names_[3:]) == ["x2[missing]"]
    path = fg.regularization_path(store(X), y, missing_numbers="indicator", alphas=[0.01])
    assert_allclose(path.coefs, fg.regularization_path(written, y, alphas=[0.01]).coefs, atol=1e-6)
    X[0, 1] = np.inf
    with pytest.raises(ValueError, match="infinity in column 1"):
        model.fit(store(X), y)
    with pytest.raises(ValueError, match="missing_numbers must be one of"):
        fg.Ridge(missing_numbers="mean").fit(written, y)
