import tracemalloc

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import fastglm as fg
from fastglm.reference import inference as reference


@pytest.mark.parametrize("n_columns", [1, 7, 26])
def test_least_squares_agrees_with_statsmodels(kernels, rng, n_columns):
    X, y = rng.normal(50, 1, (301, n_columns)), rng.standard_t(3, 301)
    found = fg.LinearRegression().fit(X, y).diagnostics(X, y)
    influence = sm.OLS(y, sm.add_constant(X)).fit().get_influence()
    assert_allclose(found.response, influence.resid, 1e-7)
    assert_allclose(found.leverage, influence.hat_matrix_diag, 1e-7)
    assert_allclose(found.studentized, influence.resid_studentized_internal, 1e-7)
    assert_allclose(found.studentized_external, influence.resid_studentized_external, 1e-7)
    assert_allclose(found.cooks_distance, influence.cooks_distance[0], 1e-7)


@pytest.mark.parametrize(
    ("family", "link", "theirs"),
    [
        ("poisson", None, sm.families.Poisson()),
        ("gamma", None, sm.families.Gamma(sm.families.links.Log())),
        ("binomial", "probit", sm.families.Binomial(sm.families.links.Probit())),
    ],
)
def test_glm_agrees_with_statsmodels(rng, family, link, theirs):
    X, y, weights = rng.standard_normal((100, 2)), rng.random(100), rng.uniform(1, 5, 100)
    model = fg.GLM(family, link).fit(X, y, weights)
    found = model.diagnostics(X, y, sample_weight=weights, weight_type="precision")
    result = sm.GLM(y, sm.add_constant(X), theirs, var_weights=weights).fit(tol=1e-13, tol_criterion="params")
    influence = result.get_influence(observed=False)
    assert_allclose(found.fitted, result.mu, 1e-6)
    assert_allclose(found.pearson, result.resid_pearson, atol=1e-6)
    assert_allclose(found.deviance, result.resid_deviance, atol=1e-6)
    assert_allclose(found.leverage, influence.hat_matrix_diag, 1e-6)
    assert_allclose(found.studentized, influence.resid_studentized, atol=1e-6)
    assert_allclose(found.cooks_distance, influence.cooks_distance[0], atol=1e-7)


@pytest.mark.parametrize("model", [fg.GLM(), fg.GLM("poisson"), fg.LogisticRegression(alpha=0)])
def test_a_frequency_gives_the_values_of_one_copy(rng, model):
    X, y, weights = rng.standard_normal((60, 2)), rng.integers(0, 3, 60), rng.integers(0, 4, 60)
    weighted = model.fit(X, y, weights).diagnostics(X, y, sample_weight=weights).to_frame()
    rows = np.repeat(np.arange(60), weights)
    assert_allclose(weighted.iloc[rows], model.diagnostics(X[rows], y[rows]).to_frame(), 1e-7)
    assert (weighted.leverage[weights == 0] == 0).all()


def test_softmax_influence_is_near_that_of_refitting(rng):
    X, y = rng.standard_normal((400, 2)), rng.integers(0, 3, 400)
    model = fg.LogisticRegression(alpha=0).fit(X, y)
    found, table = model.diagnostics(X, y), model.summary(X, y)
    assert found.leverage.sum() == pytest.approx(6)
    assert (found.deviance**2).sum() == pytest.approx(table.deviance)
    assert_allclose(found.response, np.eye(3)[y] - model.predict_proba(X))
    for row in range(5):
        rest = np.delete(X, row, 0), np.delete(y, row)
        move = model.fit(*rest).summary(*rest).estimate - table.estimate
        assert found.cooks_distance[row] == pytest.approx(
            move @ np.linalg.solve(table.covariance, move) / 6, 0.02
        )


def test_a_row_with_its_own_column_has_leverage_one(rng):
    X, y = np.c_[rng.standard_normal(30), np.arange(30) == 0], rng.standard_normal(30)
    model = fg.LinearRegression().fit(X, y)
    found = model.diagnostics(X, y)
    assert found.leverage[0] == pytest.approx(1)
    assert np.isnan(found.cooks_distance[0]) and np.isfinite(found.cooks_distance[1:]).all()
    assert np.isfinite(model.summary(X, y, "HC3").std_error).tolist() == [True, True, False]


def test_x_is_not_copied(rng):
    X, y = rng.standard_normal((20_000, 150)), rng.random(20_000) < 0.5
    model = fg.LogisticRegression(alpha=0).fit(X, y)
    tracemalloc.start()
    found = model.diagnostics(X, y)
    model.summary(X, y, "HC3")
    model.summary(X, y, "cluster", np.arange(20_000) % 300)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
    assert_allclose(found.leverage, reference.leverage(sm.add_constant(X), found.fitted * (1 - found.fitted)))
