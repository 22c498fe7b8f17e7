import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import fastglm as fg


def split(rng, n=60):
    X = rng.uniform(-1, 1, (2 * n, 2))
    y = np.sin(3 * X[:, 0]) + 0.2 * rng.standard_normal(2 * n)
    return X[:n], y[:n], X[n:], y[n:]


def test_a_mean_has_the_variance_of_a_mean(rng):
    X, y, X_test, y_test = split(rng)
    error, bias_squared, variance = fg.bias_variance(
        DummyRegressor(), X, y, X_test, y_test, n_rounds=600, random_state=0
    )
    assert variance == pytest.approx(y.var() / len(y), rel=0.15)
    assert bias_squared == pytest.approx(np.mean((y_test - y.mean()) ** 2), rel=0.01)
    assert error == bias_squared + variance


def test_class_shares_have_the_brier_score_even_when_a_sample_lacks_a_class():
    y, shares = np.array(["a"] + ["b"] * 9 + ["c"] * 10), np.array([0.05, 0.45, 0.5])
    X = np.zeros((20, 1))
    found = fg.bias_variance(DummyClassifier(), X, y, X, y, n_rounds=400, random_state=0)
    assert found.bias_squared == pytest.approx(1 - shares @ shares, rel=0.01)
    assert found.variance == pytest.approx((1 - shares @ shares) / 20, rel=0.15)


def test_a_penalty_trades_variance_for_bias(rng):
    data, model = split(rng), make_pipeline(PolynomialFeatures(6), fg.Ridge())
    found = fg.bias_variance(model, *data, param_range=[1e-5, 0.1, 1e3], n_rounds=20, random_state=0)
    assert found.variance[0] > found.variance[1] > found.variance[2]
    assert found.error.argmin() == 1
    alone = fg.bias_variance(model.set_params(ridge__alpha=0.1), *data, n_rounds=20, random_state=0)
    assert alone.error == pytest.approx(found.error[1])
    assert not hasattr(model[-1], "coef_")


@pytest.mark.parametrize("store", [pd.DataFrame, sp.coo_array, np.ndarray.tolist])
def test_storage_does_not_matter(rng, store):
    X, y, X_test, y_test = split(rng)
    options = {"n_rounds": 5, "random_state": 0}
    stored = fg.bias_variance(
        fg.Ridge(), store(X), pd.Series(y, y), store(X_test), y_test[:, None], **options
    )
    assert_allclose(list(stored), list(fg.bias_variance(fg.Ridge(), X, y, X_test, y_test, **options)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_rounds": 1}, "n_rounds"),
        ({"param_range": []}, "empty"),
        ({"param_range": [1], "param_name": "z"}, "'z'"),
    ],
)
def test_bad_arguments(rng, options, cause):
    with pytest.raises(ValueError, match=cause):
        fg.bias_variance(fg.Ridge(), *split(rng), **options)
