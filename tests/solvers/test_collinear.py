"""Raw powers of a year, beside the same model on columns that are well apart."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import least_squares
from scipy.special import log_softmax

import fastglm as fg


def years(rng, n_rows, n_classes, degree=4):
    """The powers from 0, those of the scaled year from 1, and classes."""
    year, powers = rng.integers(1995, 2026, (n_rows, 1)).astype(float), np.arange(degree + 1)
    scaled = ((year - 2010) / 15) ** powers[1:]
    z = scaled @ rng.standard_normal((degree, n_classes))
    return year**powers, scaled, (z + rng.gumbel(size=z.shape)).argmax(axis=1)


@pytest.mark.parametrize(("n_rows", "n_classes", "n_others"), [(300, 3, 0), (20_000, 3, 0), (2000, 40, 30)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_fit_reaches_the_optimum(rng, n_rows, n_classes, n_others, fit_intercept):
    raw, scaled, y = years(rng, n_rows, n_classes)
    others = rng.standard_normal((n_rows, n_others))
    raw, scaled = np.c_[raw[:, int(fit_intercept) :], others], np.c_[scaled, others]
    expected = fg.LogisticRegression(0).fit(scaled, y).predict_proba(scaled)
    model = fg.LogisticRegression(0, fit_intercept=fit_intercept)
    assert_allclose(model.fit(raw, y).predict_proba(raw), expected, atol=1e-3)
    model.fit_batches(lambda: [(raw[:100], y[:100]), (raw[100:], y[100:])])
    assert_allclose(model.predict_proba(raw), expected, atol=1e-3)


@pytest.mark.parametrize("alpha", [1e-10, 1e-6, 1])
def test_a_penalised_fit_reaches_the_optimum(rng, alpha):
    raw, _, y = years(rng, 500, 3)
    X, weights, offset = raw[:, 1:], rng.random(500), rng.random((500, 3))
    centred = X - X.mean(axis=0)
    turned = centred @ np.linalg.svd(centred, full_matrices=False)[2].T  # a rotation keeps the penalty

    def objective(X):
        model = fg.LogisticRegression(alpha).fit(X, y, weights, offset)
        logs = log_softmax(model.decision_function(X, offset), axis=1)
        return alpha / 2 * (model.coef_**2).sum() - weights @ logs[np.arange(500), y]

    assert objective(X) == pytest.approx(objective(turned), 1e-6)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC3"])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_the_covariance(rng, cov_type, storage):
    raw, scaled, y = years(rng, 400, 3)
    twin = rng.standard_normal(400)
    tables = [
        fg.LogisticRegression(0).fit(X, y).summary(X, y, cov_type)
        for X in (storage(np.c_[twin, twin, raw[:, 1:]]), np.c_[twin, twin, scaled])
    ]
    assert tables[0].estimable.tolist() == [True, False, False, True, True, True, True] * 2
    assert_allclose(tables[0].statistic[6::7], tables[1].statistic[6::7], 1e-3)  # the highest power's


@pytest.mark.parametrize("repeated", [0, 3])
def test_least_squares_with_a_repeated_column_among_the_powers(rng, repeated):
    raw, scaled, y = years(rng, 400, 3)
    other = rng.standard_normal(400)
    X, scaled = np.c_[other, raw[:, 1:]], np.c_[other, scaled]
    X = np.c_[X, X[:, repeated]]
    model = fg.LinearRegression().fit(X, y)
    assert_allclose(model.predict(X), fg.LinearRegression().fit(scaled, y).predict(scaled), atol=1e-4)
    assert np.flatnonzero(~model.summary(X, y).estimable).tolist() == [1 + repeated, 6]


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_separated_level_does_not_stop_the_fit_of_nearly_collinear_columns(rng, n_classes):
    a, b, c = rng.standard_normal((3, 4000))
    y = (np.outer(c, np.arange(n_classes)) + rng.gumbel(size=(4000, n_classes))).argmax(axis=1)
    level = (np.arange(4000) < 20) & (y == 0)
    X, apart = np.column_stack([a, b, a - b + 1e-8 * c, level]), np.column_stack([a, b, c, level])
    with pytest.warns(fg.SeparationWarning):
        model, expected = fg.LogisticRegression(0).fit(X, y), fg.LogisticRegression(0).fit(apart, y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(apart), atol=1e-3)


@pytest.mark.parametrize("seed", [204, 226, 357])
@pytest.mark.filterwarnings("ignore::fastglm.SeparationWarning")
def test_a_few_heavy_rows_do_not_hide_the_slope_along_nearly_collinear_columns(seed):
    """The loss is not convex, so the test is that a fit on columns that are well apart has nowhere to go."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((150, 6))
    y = np.exp(X[:, 0] / 2) + rng.standard_normal(150)
    y[:3] *= 1e4
    X[:, 5] = X[:, 0] - X[:, 1] + 1e-6 * rng.standard_normal(150)
    z = np.log(fg.GLM(link="log").fit(X, y).predict(X).clip(1e-300))
    apart = np.linalg.qr(np.c_[np.ones(150), X])[0]
    further = least_squares(lambda step: np.exp(z + apart @ step) - y, np.zeros(7), ftol=1e-14, method="lm")
    assert np.sum((np.exp(z) - y) ** 2) / 2 < further.cost * (1 + 2e-8)
