"""Values whose squares vanish are refused by name, unless a penalty makes them harmless."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import fastglm as fg

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNPENALISED = [
    fg.LinearRegression(),
    fg.GLM("poisson"),
    fg.GLM(fg.Huber()),
    fg.LogisticRegression(0),
    fg.Ridge(penalty_factor=[1, 0, 1]),
    fg.Lasso(0.01, penalty_factor=[1, 0, 1]),
]
TUNED = [fg.BayesianRidge(), fg.RidgeCV(), fg.LassoCV(alphas=3, cv=2), fg.GLMCV("poisson", alphas=3, cv=2)]


@pytest.fixture
def data(rng):
    X = np.c_[rng.standard_normal(200), np.resize([-1, 1], 200), rng.standard_normal(200)]
    return X, 1 + np.digitize(X.sum(axis=1) + 2 * rng.standard_normal(200), [-1, 1])


@pytest.mark.parametrize("model", UNPENALISED, ids=repr)
@pytest.mark.parametrize("size", [1e-158, 1e-200, 1e-320])
def test_an_unpenalised_column(data, model, size):
    X, y, model = data[0] * [1, size, 1], data[1], clone(model)
    rare = np.where(np.arange(200)[:, None] % 199 < 1, abs(X), X * [1, 0, 1])
    for name, fit in [
        ("x1", lambda: model.fit(X, y)),
        ("x1", lambda: model.fit(sp.csc_array(X), y)),
        ("x1", lambda: model.fit(np.r_[X, [[1, 1, 1]]], np.r_[y, 1], np.arange(201) < 200)),
        ("x1", lambda: model.fit_batches(lambda: [(X[:50], y[:50]), (X[50:], y[50:])])),
        ("b", lambda: model.fit(pd.DataFrame(X, columns=list("abc")), y)),
        ("x1", lambda: model.fit(rare, y)),
    ]:
        with pytest.raises(ValueError, match=f"Column '{name}' has no value above 1e-150"):
            fit()
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize("model", UNPENALISED, ids=repr)
def test_a_column_above_the_limit_is_fitted(data, model):
    X, y = data
    expected = clone(model).fit(X, y).coef_
    assert_allclose(clone(model).fit(X * [1, 1e-149, 1], y).coef_ * [1, 1e-149, 1], expected, 1e-4)


@pytest.mark.parametrize("model", [fg.Ridge(), fg.Lasso(0.01), *TUNED], ids=repr)
def test_a_penalty_holds_such_a_column_at_zero(data, model):
    X, y = data
    expected = clone(model).fit(X * [1, 0, 1], y).coef_
    assert_allclose(clone(model).fit(X * [1, 1e-200, 1], y).coef_, expected, atol=1e-8)


@pytest.mark.parametrize("fit", [*(clone(model).fit for model in TUNED), fg.regularization_path])
def test_a_whole_table(data, fit):
    with pytest.raises(ValueError, match="Column 'x0' has no value"):
        fit(data[0] * 1e-200, data[1])


@pytest.mark.parametrize("model", [fg.LinearRegression(), fg.GLM(link="log"), *TUNED[:3]], ids=repr)
def test_y(data, model):
    with pytest.raises(ValueError, match="y has no value above 1e-150"):
        clone(model).fit(data[0], data[1] * 1e-200)


def test_a_stream_goes_on_until_larger_values_come(data):
    X, y = data
    X[:100, 1] *= 1e-200
    with pytest.warns(ConvergenceWarning, match="Column 'x1'"):
        model = fg.LinearRegression().partial_fit(X[:100], y[:100])
    assert_allclose(model.partial_fit(X[100:], y[100:]).coef_, fg.LinearRegression().fit(X, y).coef_)
