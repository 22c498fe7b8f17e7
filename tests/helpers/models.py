"""The estimators that every contract holds for, and ways to compare their fits."""

import numpy as np
from numpy.testing import assert_allclose
from sklearn.base import clone

import fastglm as fg

# A ridge or no penalty, with nothing searched for. Their fits agree to seven digits.
SMOOTH = [
    fg.GLM(),
    fg.GLM("gamma"),
    fg.LinearRegression(),
    fg.Ridge(),
    fg.LogisticRegression(),
    fg.LogisticRegression(multi_class="ovr"),
    fg.PoissonRegressor(0.01),
    fg.GammaRegressor(0.01),
    fg.TweedieRegressor(alpha=0.01),
]
MODELS = [
    *SMOOTH,
    fg.GLM(fg.NegativeBinomial()),
    fg.GLM(alpha=0.01, penalty=fg.Lp(0.5)),
    fg.Lasso(0.01),
    fg.ElasticNet(0.01),
    fg.LogisticRegression(l1_ratio=0.5),
    fg.BayesianRidge(),
    fg.RidgeCV(),
    fg.RidgeCV(cv=3),
    fg.LassoCV(alphas=4, cv=3),
    fg.ElasticNetCV(alphas=4, cv=3),
    fg.LogisticRegressionCV(Cs=[0.1, 1], cv=3),
    fg.GLMCV("poisson", alphas=4, cv=3),
    fg.SGDRegressor(random_state=0),
    fg.SGDClassifier(random_state=0),
]


def response(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def solution(model):
    return np.r_[np.ravel(model.coef_), model.intercept_]


def fit(model, X, y, weights=None, offset=None):
    return model.fit(X, y, sample_weight=weights, offset=offset)


def assert_same(model, one, other, atol=1e-5):
    """Two sets of arguments to `fit` give the same fitted values."""
    expected = response(fit(clone(model), *one), one[0])
    assert_allclose(response(fit(model, *other), other[0]).ravel(), expected.ravel(), atol=atol)
