import numpy as np
import pytest
import scipy.sparse as sp
from helpers.sparse_problems import problem
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastglm as fg

MODELS = [
    fg.Ridge(20),
    fg.RidgeCV([5, 50]),
    fg.Lasso(0.02),
    fg.ElasticNet(0.02, fit_intercept=False, penalty_factor=[0, 1, 2, 3, 1, 1]),
    fg.LogisticRegression(4),
    fg.LogisticRegression(2, l1_ratio=0.5, positive=True),
    fg.GLM("poisson", alpha=0.01, penalty=fg.Lp(0.5)),
    fg.GLM("binomial", alpha=0.05, penalty=fg.Lp(1.5)),
    fg.GLM(alpha=0.02, penalty=fg.GroupLasso([0, 0, 1, 1, 2, 2])),
]


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("storage", [np.asarray, sp.csc_array])
def test_it_is_the_fit_of_scaled_columns(rng, model, storage):
    (X, y), weights = problem(rng, 120, 6, "binomial", raw=True), rng.integers(3, size=120) / 2
    X[:, 5] = 0.1
    scales = StandardScaler().fit(X, sample_weight=weights).scale_
    expected = clone(model).fit(X / scales, y, weights).coef_
    found = clone(model).set_params(standardize=True).fit(storage(X), y, weights).coef_
    assert_allclose(found * scales, expected, atol=2e-6)


def test_a_wide_path(rng):
    X, y = problem(rng, 40, 300, raw=True)
    for l1_ratio in 0, 1:
        expected = fg.regularization_path(X / X.std(axis=0), y, l1_ratio=l1_ratio, alphas=8)
        found = fg.regularization_path(X, y, l1_ratio=l1_ratio, alphas=8, standardize=True)
        assert_allclose(found.alphas, expected.alphas, rtol=1e-6)
        assert_allclose(found.coefs * X.std(axis=0), expected.coefs, atol=1e-5)


def test_each_fold_has_its_own_scales(rng):
    X, y = problem(rng, 60, 5, raw=True)
    X[0] *= 3
    pipeline = make_pipeline(StandardScaler(), fg.Lasso(0.1))
    expected = cross_val_score(pipeline, X, y, cv=KFold(3), scoring="neg_mean_squared_error")
    assert_allclose(fg.LassoCV(alphas=[0.1], cv=3, standardize=True).fit(X, y).mse_path_.ravel(), -expected)


@pytest.mark.parametrize(
    "model", [fg.Ridge(30, standardize=True), fg.Ridge(30, standardize=True, fit_intercept=False)]
)
def test_batches_updates_and_groups_have_the_scales_of_their_rows(rng, model):
    X, y = problem(rng, 90, 4, raw=True)
    batches, expected = [(X[:40], y[:40]), (X[40:], y[40:])], model.fit(X, y).coef_
    assert_allclose(clone(model).fit_batches(lambda: batches).coef_, expected)
    assert_allclose(clone(model).partial_fit(*batches[0]).partial_fit(*batches[1]).coef_, expected)
    assert_allclose(
        fg.fit_groups(model, X, y, np.arange(90) >= 40).coef_[0], clone(model).fit(*batches[0]).coef_
    )


def test_the_summary_knows_the_scaled_ridge(rng):
    X, y = problem(rng, 90, 4, raw=True)
    expected = fg.Ridge(30, penalty_factor=X.var(axis=0)).fit(X, y).summary(X, y).std_error
    assert_allclose(fg.Ridge(30, standardize=True).fit(X, y).summary(X, y).std_error, expected)


def test_a_missing_value_is_still_named(rng):
    X, y = problem(rng, 30, 4)
    X[3, 2] = np.nan
    with pytest.raises(ValueError, match="column 2"):
        fg.Lasso(standardize=True).fit(X, y)
