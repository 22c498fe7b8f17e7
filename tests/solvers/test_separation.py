"""A likelihood with no maximum is reported, by column, and an ordinary one never is."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine

import fastglm as fg


def frame(rng, n_rows):
    return pd.DataFrame(rng.standard_normal((n_rows, 3)) * [1, 1e3, 1e-3], columns=["a", "b", "c"])


@pytest.mark.parametrize("n_rows", [30, 20_000])
@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_complete_separation(rng, n_rows, link):
    X = frame(rng, n_rows)
    with pytest.warns(fg.SeparationWarning, match="'b'"):
        model = fg.GLM("binomial", link).fit(X, X.b > 0)
    assert not model.converged_
    assert_allclose(model.predict(X), X.b > 0, atol=1e-3)


@pytest.mark.parametrize(("n_rows", "n_rare", "level"), [(200, 3, 0), (60_000, 1, -4), (60_000, 40, 0)])
def test_one_rare_dummy(rng, n_rows, n_rare, level):
    X = frame(rng, n_rows).assign(rare=np.arange(n_rows) < n_rare)
    y = (rng.random(n_rows) < expit(X.a + level)) & ~X.rare
    with pytest.warns(fg.SeparationWarning, match="coefficients of 'rare' have"):
        model = fg.LogisticRegression(0).fit(X, y)
    rest = fg.LogisticRegression(0).fit(X[n_rare:].drop(columns="rare"), y[n_rare:])
    assert_allclose(model.coef_[0, :3] * [1, 1e3, 1e-3], rest.coef_[0] * [1, 1e3, 1e-3], atol=1e-3)
    assert fg.LogisticRegression().fit(X, y).converged_


@pytest.mark.parametrize("options", [{}, {"multi_class": "ovr"}])
def test_one_class_of_three_is_separated(rng, options):
    X = frame(rng, 300)
    with pytest.warns(fg.SeparationWarning, match="'a'"):
        fg.LogisticRegression(0, **options).fit(X, np.where(X.a > 1, 2, rng.integers(0, 2, 300)))


@pytest.mark.parametrize("family", ["poisson", fg.Tweedie(1.5), fg.NegativeBinomial(2)], ids=str)
@pytest.mark.parametrize("empty", ["x", "z"])
def test_a_level_whose_counts_are_all_zero(rng, family, empty):
    X = frame(rng, 300).assign(group=rng.choice(["x", "y", "z"], 300))
    with pytest.warns(fg.SeparationWarning, match=r"group\[z\]"):
        fg.GLM(family).fit(X, rng.poisson(3, 300) * (X.group != empty))


@pytest.mark.parametrize("load", [load_iris, load_wine, load_digits, load_breast_cancer])
def test_separable_bundled_data(load):
    X, y = load(return_X_y=True)
    with pytest.warns(fg.SeparationWarning):
        assert fg.LogisticRegression(0).fit(X, y).score(X, y) > 0.98


@pytest.mark.parametrize("n_classes", [2, 4])
def test_more_columns_than_rows(rng, n_classes):
    X, y = rng.standard_normal((100, 3000)), np.arange(100) % n_classes
    with pytest.warns(fg.SeparationWarning, match="more"):
        assert fg.LogisticRegression(0).fit(X, y).score(X, y) == 1


def test_every_count_is_zero(rng):
    with pytest.warns(fg.SeparationWarning, match="intercept"):
        model = fg.PoissonRegressor().fit(frame(rng, 50), np.zeros(50))
    assert model.predict(frame(rng, 5)).max() < 1e-9


@pytest.mark.parametrize("family", ["poisson", "gamma", "gaussian"])
def test_a_perfect_fit_is_no_separation(rng, family):
    X = frame(rng, 100)
    for y in np.exp(1 + 2 * X.a), np.full(100, 3.0), np.ones(100):
        assert_allclose(fg.GLM(family, "log").fit(X, y).predict(X), y, 1e-7)


def test_a_strong_effect_is_no_separation(rng):
    X = frame(rng, 5000)
    assert fg.LogisticRegression(0).fit(X, rng.random(5000) < expit(100 * X.a)).converged_


def tiny_counts(seed):
    rng = np.random.default_rng(seed)
    n_rows = rng.integers(2, 12)
    X = 1.0 * (rng.standard_normal((n_rows, rng.integers(1, 5))) > 0.3)
    return X, rng.poisson(np.exp(X[:, 0] + rng.normal(0, 1.5, n_rows) + rng.normal()))


@pytest.mark.parametrize("family", ["poisson", fg.NegativeBinomial(), fg.NegativeBinomial(0.3)], ids=str)
@pytest.mark.parametrize("seed", [55, 103, 141, 197, 607, 1029, 1187, 1263, 1613, 1639])
def test_a_start_from_a_separated_fit_does_not_hide_it(family, seed):
    model = fg.GLM(family, warm_start=True)
    for _ in range(4):
        with pytest.warns(fg.SeparationWarning):
            model.fit(*tiny_counts(seed))


@pytest.mark.parametrize(
    "family", ["inverse_gaussian", "gamma", fg.Tweedie(1.5), fg.Tweedie(-1), fg.NegativeBinomial(2)], ids=str
)
@pytest.mark.parametrize("link", ["log", "inverse", "identity"])
def test_a_perfect_fit_has_a_summary(rng, family, link):
    for n_rows in 2, 3, 4, 4, 4:
        X, y = rng.standard_normal((n_rows, 3)), np.exp(rng.normal(0, 1, n_rows) + rng.normal(0, 3))
        model = fg.GLM(family, link).fit(X, y)
        assert model.summary(X, y).r_squared == pytest.approx(1)
        with pytest.raises(ValueError, match="not the optimum"):
            model.summary(X, y * 1.01)


@pytest.mark.parametrize("size", [1e3, 1e6, 1e9])
@pytest.mark.parametrize("family", ["binomial", "poisson", fg.NegativeBinomial(0.3)], ids=str)
def test_a_far_out_row_is_no_separation(rng, family, size):
    X = np.c_[rng.standard_normal((200, 2)), np.eye(2)[np.arange(200) % 2]]
    y = 1.0 * (rng.random(200) < expit(X[:, 0]))
    X[0, 0], y[0] = -size, 0
    assert fg.GLM(family).fit(X, y).converged_


@pytest.mark.parametrize("family", ["inverse_gaussian", "gaussian"])
def test_a_light_row_whose_loss_is_bounded_is_in_no_tail(rng, family):
    X = np.c_[rng.standard_normal((400, 2)), np.eye(400, 1)]
    X, y = np.c_[X, X[:, 0]], rng.gamma(9, np.exp(X[:, 0] / 2) / 9)
    assert fg.GLM(family, "log").fit(X, y, np.r_[1e-7, np.ones(399)]).converged_


def test_softmax_that_is_separated_within_its_bounds(rng):
    X = rng.standard_normal((300, 60))
    y = (X @ rng.random((60, 4))).argmax(axis=1)
    with pytest.warns(fg.SeparationWarning):
        model = fg.LogisticRegression(alpha=0, positive=True, fit_intercept=False).fit(X, y)
    assert model.coef_.min() >= 0
    assert_allclose(model.predict_proba(X), np.eye(4)[y], atol=1e-6)


@pytest.mark.parametrize("value", [1e5, 1e6, 1e7])
def test_a_dependent_column_does_not_make_a_far_row_look_separated(rng, value):
    X = rng.standard_normal((20_000, 4))
    X[:, 2] *= 4
    y = 1.0 * (rng.random(20_000) < 1 / (1 + np.exp(X[:, 1] - X[:, 0])))
    X[:3, 2], y[:3], X[:, 3] = value, 1, X[:, 0] - X[:, 1]
    assert fg.GLM("binomial").fit(X, y, rng.lognormal(0, 3, 20_000)).converged_


@pytest.mark.parametrize(("family", "y"), [("binomial", 0), ("binomial", 1), ("poisson", 0)])
@pytest.mark.parametrize("shape", [(8, 2000, 1), (3000, 20_000, 0.002), (20_000, 30, 1)])
def test_a_ridge_does_not_hide_an_intercept_that_runs_off(rng, family, y, shape):
    X = sp.random_array(shape[:2], density=shape[2], random_state=rng)
    with pytest.warns(fg.SeparationWarning, match="the intercept has no finite optimum"):
        assert not fg.GLM(family, alpha=0.005).fit(X, np.full(shape[0], y)).converged_


@pytest.mark.parametrize("seed", range(10))
def test_far_values_that_cancel_but_for_rounding_are_no_separation(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((300, 3))
    y = rng.random(300) < expit(X[:, 0])
    X[:3, 1], y[:3] = 9_999_999, False
    X[:, 2] = X[:, 0] - X[:, 1]
    assert fg.GLM("binomial").fit(X.astype(np.float32), y).converged_


@pytest.mark.parametrize("seed", range(10))
def test_a_far_value_under_a_smooth_term_is_no_separation(seed):
    """It leaves the term's straight part nearly constant on the other rows."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.standard_normal(100)})
    y = rng.poisson(np.exp(-X.x / 2))
    X.loc[0, "x"], y[0] = 9_999_999, 0
    assert fg.GLM("poisson", formula="s(x)").fit(X, y).converged_


@pytest.mark.parametrize("seed", range(8))
def test_rare_events_on_sparse_amounts_are_fitted_on_the_rows_that_say_anything(seed):
    """Most columns have no event, and their signs and units differ."""
    rng = np.random.default_rng(seed)
    X = (rng.random((2000, 100)) < 0.03) * np.exp(2 * rng.standard_normal((2000, 100)))
    X *= rng.choice([-1e4, 1e-4, 1], 100)
    y = 1.0 * (np.arange(2000) < 10)
    with pytest.warns(fg.SeparationWarning):
        model = fg.GLM("poisson").fit(sp.csr_array(X) if seed % 2 else X, y)
    means, has_no_event = model.predict(X), X.T @ y == 0
    assert model.solver_ == "certain-columns"
    assert means[X[:, has_no_event].any(axis=1)].max() < 1e-12
    assert abs((y - means) @ np.c_[np.ones(2000), X / abs(X).max(axis=0)]).max() < 1e-4


@pytest.mark.parametrize("power", [1.5, 1.95, 1.999])
@pytest.mark.parametrize("n_levels", [3, 1500])
def test_a_level_of_zeros_keeps_none_of_tweedies_loss(power, n_levels):
    """That loss falls only as the mean to the power 2 - p."""
    level = np.arange(6000) % n_levels
    X, y = pd.DataFrame({"level": pd.Categorical(level)}), 1.0 * (level + 2) % 3
    with pytest.warns(fg.SeparationWarning):
        model = fg.GLM(fg.Tweedie(power)).fit(X, y)
    z = model.intercept_ + np.r_[0, model.coef_][level]
    assert np.exp((2 - power) * z[y == 0]).max() < 1e-7
    assert_allclose(model.predict(X)[y > 0], y[y > 0], 1e-4)


@pytest.mark.parametrize("spread", [0, 3, 6])
@pytest.mark.parametrize("seed", range(4))
def test_softmax_on_sparse_amounts_that_lack_some_classes(seed, spread):
    rng, fit_intercept = np.random.default_rng(seed), seed % 2 == 0
    X = (rng.random((1500, 60)) < 0.006) * np.exp(spread * rng.standard_normal((1500, 60)))
    X *= rng.choice([-1e3, 1], 60)
    y, weights = rng.choice(4, 1500, p=[0.6, 0.3, 0.07, 0.03]), rng.integers(1, 4, 1500)
    with pytest.warns(fg.SeparationWarning):
        model = fg.LogisticRegression(0, fit_intercept=fit_intercept).fit(sp.csr_array(X), y, weights)
    residuals = weights[:, None] * (np.eye(4)[y] - model.predict_proba(X))
    assert spread or model.solver_ == "certain-columns"
    assert abs(residuals.T @ np.c_[np.full(1500, fit_intercept), X / abs(X).max(axis=0)]).max() < 1e-3
    assert (abs(model.coef_.sum(axis=0)) <= 1e-9 * abs(model.coef_).max(axis=0)).all()
