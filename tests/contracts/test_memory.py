"""Memory grows with the data and no faster."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.memory import peak_bytes
from numpy.testing import assert_allclose

import fastglm as fg


@pytest.mark.parametrize(
    "model", [fg.LogisticRegression(), fg.LinearRegression(), fg.PoissonRegressor()], ids=repr
)
@pytest.mark.parametrize(("order", "dtype"), [("C", np.float32), ("F", np.float64)])
def test_x_is_not_copied(rng, model, order, dtype):
    X = np.asarray(rng.standard_normal((60_000, 80)), dtype, order)
    y = X[:, 0] + rng.logistic(size=len(X)) > 0
    assert peak_bytes(lambda: model.fit(X, y)) < X.nbytes / 4


@pytest.mark.parametrize(
    "model", [fg.LogisticRegression(), fg.Ridge(), fg.LinearRegression(), fg.PoissonRegressor(1e-3)], ids=repr
)
def test_a_million_sparse_columns(rng, model):
    X = sp.csr_array(
        (np.ones(50_000), rng.integers(0, 10**6, 50_000), np.arange(0, 50_001, 10)), (5000, 10**6)
    )
    y = rng.integers(0, 2, 5000)
    assert peak_bytes(lambda: model.fit(X, y)) < 10 * 8 * 10**6
    assert np.corrcoef(model.predict(X), y)[0, 1] > 0.9


@pytest.mark.parametrize(
    "model",
    [
        fg.Lasso(0.001),
        fg.LogisticRegression(l1_ratio=0.5),
        fg.GLM(alpha=0.01, penalty=fg.Lp(0.5)),
        fg.LassoCV(alphas=3, eps=0.3, cv=2),
        fg.LogisticRegressionCV(Cs=[0.1, 1], cv=2),
        fg.RidgeCV(cv=2),
    ],
    ids=repr,
)
def test_a_million_sparse_columns_cost_a_few_vectors(rng, model):
    X = sp.csr_array((np.ones(5000), rng.integers(0, 10**6, 5000), np.arange(0, 5001, 10)), (500, 10**6))
    assert peak_bytes(lambda: model.fit(X, rng.integers(0, 2, 500))) < 20 * 8 * 10**6


def test_more_than_two_billion_entries(rng):
    n_rows, n_columns = 2**26 + 2**20, 32
    series = rng.standard_normal(n_rows + n_columns, np.float32)
    X = np.lib.stride_tricks.sliding_window_view(series, n_columns)[
        :n_rows
    ]  # overlapping rows, to save memory
    model = fg.LinearRegression().fit(X[:1000], X[:1000, 5])
    assert X.size > 2**31
    assert_allclose(model.predict(X)[-100:], X[-100:, 5], atol=1e-9)
