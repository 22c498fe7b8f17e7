import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from helpers.storages import STORAGES, patchy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastglm as fg

SHAPES = [(80, 5), (200, 40), (20, 30), (40, 90)]


def sample(rng, n=80, p=5):
    X = patchy(rng, n, p)
    return X, 3 + X @ rng.standard_normal(p) + rng.standard_normal(n)


@parametrize_with_checks([fg.BayesianRidge()])
def test_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.skipif(sklearn.__version__.startswith("1.6."), reason="its evidence ignored the weights' sum")
def test_agrees_with_scikit_learn(rng, shape, fit_intercept):
    X, y = sample(rng, *shape)
    weights, new = rng.integers(0, 4, len(y)), rng.standard_normal((7, shape[1]))
    priors = {
        "alpha_1": 2.0,
        "alpha_2": 1.5,
        "lambda_1": 0.5,
        "lambda_2": 0.1,
        "alpha_init": 1,
        "lambda_init": 2,
    }
    options = priors | {"fit_intercept": fit_intercept, "compute_score": True, "max_iter": 5000, "tol": 1e-12}
    ours, theirs = (
        kind(**options).fit(X, y, weights) for kind in (fg.BayesianRidge, linear_model.BayesianRidge)
    )
    for name in "coef_", "intercept_", "alpha_", "lambda_", "sigma_", "X_offset_", "X_scale_":
        assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-7, 1e-10, err_msg=name)
    assert_allclose(ours.scores_[[0, 1, -1]], theirs.scores_[[0, 1, -1]])
    assert len(ours.scores_) == ours.n_iter_ + 1
    centred = new - theirs.X_offset_
    spread = np.sqrt(np.einsum("ij,jk,ik->i", centred, theirs.sigma_, centred) + 1 / theirs.alpha_)
    assert_allclose(ours.predict(new, return_std=True), (theirs.predict(new), spread), 1e-7)


def test_defaults_agree_with_the_reference(kernels, rng):
    X, y = sample(rng)
    model = fg.BayesianRidge().fit(X, y)
    found = model.coef_, model.sigma_, model.alpha_, model.lambda_
    for ours, expected in zip(found, fg.reference.bayesian_ridge(X, y), strict=True):
        assert_allclose(ours, expected, 1e-5)


@pytest.mark.parametrize("scale", [0, 7])
@pytest.mark.parametrize("shape", SHAPES)
def test_given_precisions_equal_ridge_at_their_ratio(rng, shape, scale):
    X, y = sample(rng, *shape)
    X[:, 2] *= 10.0**scale
    X[:, 1] /= 10.0 ** (scale / 2)
    model = fg.BayesianRidge(noise_precision=4.0, weight_precision=0.2).fit(X, y)
    ridge = fg.Ridge(0.05).fit(X, y)
    assert (model.alpha_, model.lambda_) == (4.0, 0.2)
    assert_allclose(model.coef_, ridge.coef_, 1e-5 if scale and shape[1] > 64 else 1e-8)
    assert model.intercept_ == pytest.approx(ridge.intercept_)


@pytest.mark.parametrize("known", [{}, {"noise_precision": 3.0}, {"weight_precision": 3.0}])
def test_the_evidence_is_the_marginal_likelihood_at_its_peak(rng, known):
    X, y = sample(rng, 30, 4)
    flat = {"alpha_1": 0, "alpha_2": 0, "lambda_1": 0, "lambda_2": 0}
    model = fg.BayesianRidge(fit_intercept=False, compute_score=True, **flat, **known).fit(X, y)

    def evidence(noise_precision, weight_precision):
        return stats.multivariate_normal.logpdf(
            y, cov=np.eye(30) / noise_precision + X @ X.T / weight_precision
        )

    best = {"noise_precision": model.alpha_, "weight_precision": model.lambda_}
    assert model.scores_[-1] == pytest.approx(evidence(**best))
    for name in best.keys() - known.keys():
        assert all(
            evidence(**best | {name: best[name] * change}) < evidence(**best) for change in (0.999, 1.001)
        )


@given(st.integers(-40, 40), st.integers(-40, 40), st.sampled_from(SHAPES))
def test_units_do_not_matter(x_power, y_power, shape):
    X, y = sample(np.random.default_rng(0), *shape)
    a, b = 10.0**x_power, 10.0**y_power
    plain, scaled = fg.BayesianRidge().fit(X, y), fg.BayesianRidge().fit(a * X, b * y)
    assert_allclose(scaled.coef_ * a / b, plain.coef_, 1e-6, 1e-9)
    assert_allclose(
        scaled.predict(a * X[::-1, ::-1], True), b * np.array(plain.predict(X[::-1, ::-1], True)), 1e-6
    )


def test_a_huge_idle_column_does_not_silence_the_others(rng):
    X, y = sample(rng, 500)
    model = fg.BayesianRidge().fit(np.c_[X, rng.normal(1.7e9, 1e7, 500)], y)
    assert_allclose(model.coef_[:5], fg.BayesianRidge().fit(X, y).coef_, atol=0.02)


@pytest.mark.parametrize("shape", [(80, 5), (40, 90)])
@pytest.mark.parametrize("storage", STORAGES)
def test_every_storage_gives_the_same_posterior(rng, storage, shape):
    X, y = sample(rng, *shape)
    stored = STORAGES[storage](X)
    expected = fg.BayesianRidge().fit(X, y).predict(X, return_std=True)
    assert_allclose(fg.BayesianRidge().fit(stored, y).predict(stored, return_std=True), expected, 1e-6)


def test_a_frame_keeps_its_order_and_every_level(rng):
    X = pd.DataFrame({"kind": rng.choice(list("abc"), 60), "age": rng.standard_normal(60)})
    y, dummies = (
        (X.kind == "a") + X.age + rng.standard_normal(60),
        pd.get_dummies(X).iloc[:, [1, 2, 3, 0]] * 1.0,
    )
    model, plain = (
        pickle.loads(pickle.dumps(fg.BayesianRidge().fit(X, y))),
        fg.BayesianRidge().fit(dummies, y),
    )
    for name in "coef_", "sigma_", "X_offset_":
        assert_allclose(getattr(model, name), getattr(plain, name), 1e-7)
    assert_allclose(model.predict(X, return_std=True), plain.predict(dummies, return_std=True), 1e-7)
    assert_allclose(model.summary(X, y, dispersion=1 / model.alpha_).covariance[1:, 1:], model.sigma_, 1e-7)


@pytest.mark.parametrize("shape", [(1, 3), (1, 99), (30, 3), (30, 99)])
@pytest.mark.parametrize("case", ["constant y", "constant X", "exact", "noise", "repeats"])
def test_degenerate_data(rng, case, shape):
    X, y = sample(rng, *shape)
    X, y = {
        "constant y": (X, 0 * y + 0.1),
        "constant X": (0 * X + 0.1, y),
        "exact": (X, X[:, 0]),
        "noise": (X, rng.standard_normal(len(y))),
        "repeats": (np.tile(np.c_[X, 0 * y, 0 * y + 7], (2, 2)), np.r_[y, y + 1]),
    }[case]
    model = fg.BayesianRidge().fit(X, y)
    mean, spread = model.predict(X, return_std=True)
    assert_allclose(mean, fg.Ridge(model.lambda_ / model.alpha_).fit(X, y).predict(X), atol=1e-7)
    assert np.isfinite(spread).all() and (spread > 0).all()


def test_too_few_iterations_warn(rng):
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        assert fg.BayesianRidge(max_iter=1).fit(*sample(rng)).n_iter_ == 1


@pytest.mark.parametrize(
    "option", [{"alpha_1": -1}, {"lambda_2": "a"}, {"noise_precision": 0}, {"compute_score": 2}]
)
def test_a_bad_parameter_is_named_and_changes_nothing(rng, option):
    model = fg.BayesianRidge().fit(*sample(rng))
    before = model.sigma_
    with pytest.raises(ValueError, match=next(iter(option))):
        model.set_params(**option).fit(*sample(rng))
    assert_allclose(model.sigma_, before)


def test_batches_and_dask_give_the_same_posterior(rng):
    array = pytest.importorskip("dask.array")
    X, y = sample(rng, 300)
    lazy, expected = array.from_array(X, (70, -1)), fg.BayesianRidge().fit(X, y)
    streamed = fg.BayesianRidge().fit_batches(lambda: zip(np.split(X, 3), np.split(y, 3), strict=True))
    for model in streamed, fg.BayesianRidge().fit(lazy, y):
        assert_allclose(model.predict(X, return_std=True), expected.predict(X, return_std=True), 1e-7)
    assert_allclose(expected.predict(lazy).compute(), expected.predict(X))
    mean, spread = expected.predict(lazy, return_std=True)
    assert_allclose([mean.compute(), spread.compute()], expected.predict(X, return_std=True))


@pytest.mark.parametrize("width", [1, 7, 25, 49, 200])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_the_spread_for_any_width(rng, kernels, width, storage):
    X, y = rng.standard_normal((500, width)) * np.geomspace(1, 1e4, width), rng.standard_normal(500)
    model, centred = fg.BayesianRidge().fit(X, y + X[:, 0]), X - X.mean(axis=0)
    covariance = np.linalg.inv(model.lambda_ * np.eye(width) + model.alpha_ * centred.T @ centred)
    assert_allclose(model.sigma_.diagonal(), covariance.diagonal(), 1e-6)
    expected = (centred @ covariance * centred).sum(axis=1)
    assert_allclose(model.predict(storage(X), True)[1] ** 2 - 1 / model.alpha_, expected, 1e-6, 1e-14)
