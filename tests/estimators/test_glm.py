"""GLMs land on the optimum at their default settings, and agree with other libraries."""

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.linear_model as sk
import statsmodels.api as sm
from helpers.optimality import draw, standard_errors_off, variance_of
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

import fastglm as fg
from fastglm.reference.batch import LINKS

FAMILIES = [
    "gaussian", "binomial", "poisson", "gamma", "inverse_gaussian",
    fg.Tweedie(1.4), fg.NegativeBinomial(3.0), fg.Huber(0.3),
]  # fmt: skip
STORAGES = [np.ascontiguousarray, np.asfortranarray, sp.csr_array, sp.csc_array]


def table(rng, n_rows=400, n_columns=4):
    X = rng.uniform(-1.7, 1.7, (n_rows, n_columns))
    return X, X @ np.cos(np.arange(n_columns)) / np.sqrt(n_columns / 2)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_every_family_and_link_reaches_the_optimum(rng, family, link):
    X, signal = table(rng, 1000)
    y, weights = draw(rng, family, link, signal), rng.uniform(0.5, 2, 1000)
    X, offset = X * [1e4, 1e-3, 1, 7] + [0, 5, 1e3, 0], 0.05 * rng.random(1000)
    model = fg.GLM(family, link).fit(X, y, weights, offset)
    assert model.converged_
    assert standard_errors_off(model, X, y, family, link, 0, weights, offset) < 1e-4


@given(
    st.sampled_from(FAMILIES), st.sampled_from([0, 1e-3, 1]), st.sampled_from(STORAGES),
    st.sampled_from([150, 9000]), st.integers(1, 12), st.integers(0, 99),
)  # fmt: skip
def test_storage_order_and_units_do_not_matter(family, alpha, storage, n_rows, n_columns, seed):
    rng = np.random.default_rng(seed)
    X, signal = table(rng, n_rows, n_columns)
    link = fg.GLM(family)._loss().link
    y = draw(rng, family, link, signal)
    X = (X + 10 ** rng.uniform(0, 6, n_columns)) * 10 ** rng.uniform(-6, 6, n_columns)
    order = np.argsort(y)
    model = fg.GLM(family, alpha=alpha).fit(storage(X[order]), y[order])
    assert standard_errors_off(model, X, y, family, link, alpha * n_rows) < 1e-2


@pytest.mark.parametrize(
    ("family", "link", "theirs"),
    [
        ("binomial", "probit", sm.families.Binomial(sm.families.links.Probit())),
        ("binomial", "cloglog", sm.families.Binomial(sm.families.links.CLogLog())),
        ("gaussian", "log", sm.families.Gaussian(sm.families.links.Log())),
        ("poisson", "log", sm.families.Poisson()),
        ("gamma", "log", sm.families.Gamma(sm.families.links.Log())),
        ("inverse_gaussian", "log", sm.families.InverseGaussian(sm.families.links.Log())),
        (fg.Tweedie(1.4), "log", sm.families.Tweedie(var_power=1.4)),
        (fg.NegativeBinomial(3.0), "log", sm.families.NegativeBinomial(alpha=1 / 3)),
    ],
)
def test_agrees_with_statsmodels_and_the_reference(rng, family, link, theirs):
    X, signal = table(rng, 120)
    y, offset = abs(draw(rng, family, link, signal)), 0.3 * rng.random(120)
    peer = sm.GLM(y, sm.add_constant(X), theirs, offset=offset).fit(tol=1e-14)
    model = fg.GLM(family, link).fit(X, y, offset=offset)
    assert_allclose(np.r_[model.intercept_, model.coef_], peer.params, 1e-5)
    assert_allclose(model.predict(X, offset), peer.fittedvalues, 1e-6)
    assert model.score(X, y, offset=offset) == pytest.approx(1 - peer.deviance / peer.null_deviance, abs=1e-6)
    coef, _ = fg.reference.glm(X, y, variance_of(family), link, offset=offset)
    assert_allclose(model.coef_, coef, 1e-5)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PoissonRegressor", {}),
        ("GammaRegressor", {"alpha": 0.1}),
        ("TweedieRegressor", {}),
        ("TweedieRegressor", {"power": 1.5}),
    ],
)
def test_named_regressors_match_scikit_learn(rng, name, options, fit_intercept):
    X, signal = table(rng)
    y, weights = draw(rng, "gamma", "log", signal), rng.random(400)
    options = options | {"fit_intercept": fit_intercept, "solver": "newton-cholesky"}
    ours = getattr(fg, name)(**options).fit(X, y, weights)
    peer = getattr(sk, name)(**options, tol=1e-12).fit(X, y, weights)
    assert_allclose(np.r_[ours.intercept_, ours.coef_], np.r_[peer.intercept_, peer.coef_], 1e-6)
    assert ours.score(X, y, weights) == pytest.approx(peer.score(X, y, weights))


def test_proportions_with_trials_equal_their_single_outcomes(rng):
    X, signal = table(rng, 50)
    trials = rng.integers(1, 9, 50)
    successes = rng.binomial(trials, expit(signal))
    outcomes = np.concatenate([np.arange(n) < k for n, k in zip(trials, successes, strict=True)])
    grouped = fg.GLM("binomial").fit(X, successes / trials, trials)
    assert_allclose(grouped.coef_, fg.GLM("binomial").fit(X.repeat(trials, 0), outcomes).coef_, 1e-7)
    peer = sm.GLM(successes / trials, sm.add_constant(X), sm.families.Binomial(), var_weights=trials).fit()
    assert grouped.score(X, successes / trials, trials) == pytest.approx(
        1 - peer.deviance / peer.null_deviance
    )


def test_theta_is_the_maximum_likelihood_estimate(rng):
    X, signal = table(rng, 2000)
    y = rng.negative_binomial(1.5, 1.5 / (1.5 + np.exp(1 + signal / 2)))
    peer = sm.NegativeBinomial(y, sm.add_constant(X)).fit(
        method="newton", disp=0, start_params=[1, 0, 0, 0, 0, 0.6]
    )
    model = fg.GLM(fg.NegativeBinomial()).fit(X, y)
    assert_allclose(np.r_[model.intercept_, model.coef_, 1 / model.theta_], peer.params, 1e-5)
    steady = rng.binomial(6, expit(signal))
    assert_allclose(
        fg.GLM(fg.NegativeBinomial()).fit(X, steady).coef_, fg.GLM("poisson").fit(X, steady).coef_, 1e-6
    )


@pytest.mark.parametrize("scale", [1, 1e4, 1e8])
def test_huber_ignores_outliers_in_any_units(rng, scale):
    X, signal = table(rng, 300)
    y = scale * (signal + 0.1 * rng.standard_normal(300) + 1e4 * (np.arange(300) < 10))
    model = fg.GLM(fg.Huber()).fit(X, y)
    assert_allclose(model.predict(X) / scale, signal, atol=0.2)


def test_poisson_on_a_wide_range(rng):
    x = rng.uniform(0, 3500, (2000, 1))
    y = rng.poisson(np.exp(0.001 * x[:, 0]))
    model = fg.PoissonRegressor().fit(x, y)
    assert model.coef_[0] == pytest.approx(0.001, rel=0.02)
    assert standard_errors_off(model, x, y, "poisson", "log", 2000) < 1e-4


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("family", ["poisson", "gamma", "inverse_gaussian", fg.Tweedie(1.5)], ids=str)
def test_the_units_of_y_move_only_the_intercept(rng, family, scale):
    X, signal = table(rng)
    y = draw(rng, family, "log", signal)
    assert_allclose(fg.GLM(family).fit(X, y * scale).coef_, fg.GLM(family).fit(X, y).coef_, 1e-6)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("family", "link"), [("gamma", "inverse"), ("poisson", "identity")])
def test_steps_stay_inside_the_domain(rng, family, link, fit_intercept):
    X = rng.exponential(size=(500, 2)) ** 2 + 0.05
    z = X @ [2, 0.5]
    y = rng.gamma(2, 1 / (2 * z)) if family == "gamma" else rng.poisson(5 * z)
    model = fg.GLM(family, link, fit_intercept=fit_intercept).fit(X, y)
    mean = model.predict(X)
    gain = -1 if family == "gamma" else 1 / mean
    assert mean.min() > 0
    assert_allclose((gain * (mean - y)) @ X / len(y), 0, atol=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_an_optimum_on_the_edge_of_the_domain(seed):
    x = np.linspace(0, 1, 200)[:, None]
    y = np.random.default_rng(seed).poisson(20 * np.maximum(x[:, 0] - 0.3, 0))
    model = fg.GLM("poisson", "identity").fit(x, y)
    assert 0 <= model.intercept_ < 1e-6
    assert model.coef_[0] == pytest.approx(y.sum() / x.sum())


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
@pytest.mark.parametrize("degree", [3, 4])
def test_powers_of_the_year(rng, family, degree):
    year = rng.integers(2000, 2021, (500, 1))
    scaled, link = (year - 2010) / 10, fg.GLM(family)._loss().link
    y, powers = draw(rng, family, link, 2 * np.cos(4 * scaled[:, 0] + 1)), np.arange(1, degree + 1)
    expected = fg.GLM(family).fit(scaled**powers, y).predict(scaled**powers)
    assert_allclose(fg.GLM(family).fit(year**powers, y).predict(year**powers), expected, 1e-3)


def test_rare_columns_in_many_sorted_rows(rng):
    X, signal = table(rng, 100_000, 40)
    X[:, 30:] = 0
    for j in range(30, 40):
        X[rng.choice(len(X), 12, replace=False), j] = 1
    X[:, 1] = X[:, 0]
    X[rng.choice(len(X), 15, replace=False), 1] += 1  # a direction that a sample misses
    y = rng.poisson(np.exp(signal / 2 + X[:, 30:] @ np.linspace(-1, 4, 10) + 0.5))
    order = np.argsort(y)
    for alpha in 0, 1e-6:
        model = fg.GLM("poisson", alpha=alpha).fit(X[order], y[order])
        assert standard_errors_off(model, X, y, "poisson", "log", alpha * len(y)) < 1e-2


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
def test_wide_data_in_raw_units(rng, family):
    X, signal = table(rng, 60, 2500)
    y, X = draw(rng, family, fg.GLM(family)._loss().link, signal), (X + 3) * 10 ** rng.uniform(-2, 3, 2500)
    model = fg.GLM(family, alpha=0.01).fit(X, y)
    basis = np.linalg.qr((X - X.mean(axis=0)).T)[0][:, :-1]  # the optimum lies in the span of the rows
    narrow = fg.GLM(family, alpha=0.01).fit(X @ basis, y)
    assert_allclose(model.coef_, basis @ narrow.coef_, atol=1e-3 * abs(model.coef_).max())


def test_more_columns_than_rows_get_the_least_norm(rng):
    X, y = rng.random((12, 30)), rng.gamma(2, 1, 12)
    assert_allclose(fg.GLM("gamma").fit(X, y).coef_, fg.LinearRegression().fit(X, np.log(y)).coef_, atol=1e-7)


def test_warm_start(rng):
    X, signal = table(rng)
    y = draw(rng, "poisson", "log", signal)
    model = fg.GLM("poisson", warm_start=True).fit(X, y)
    cold = model.n_iter_
    assert model.fit(X, y).n_iter_ <= 2 < cold
    for other in X * 1e4, X[:, :2]:
        assert_allclose(model.fit(other, y).coef_, fg.GLM("poisson").fit(other, y).coef_, 1e-6)


def test_a_fit_that_stops_short_says_why(rng):
    X, signal = table(rng)
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        model = fg.GLM("poisson", max_iter=1).fit(X, draw(rng, "poisson", "log", 3 * signal))
    assert not model.converged_


def test_verbose_shows_progress(rng, capsys):
    X, signal = table(rng)
    fg.GLM("gamma", verbose=True).fit(X, np.exp(signal))
    assert "objective=" in capsys.readouterr().err


class TestGradientDescent:
    @pytest.mark.parametrize(
        ("family", "link"), [("gaussian", "identity"), ("binomial", "logit"), ("poisson", "log")]
    )
    def test_follows_the_textbook(self, rng, family, link):
        X, signal = table(rng)
        X, y = X + 1, draw(rng, family, link, signal)
        model = fg.GLM(family, solver="gd", learning_rate=0.05, max_iter=60, tol=None).fit(X, y)
        for step in 1, 60:
            coef, intercept = fg.reference.gradient_descent(X, y, 0.05, step, link)
            assert_allclose(model.coef_history_[step - 1], coef, 1e-10)
            assert model.intercept_history_[step - 1] == pytest.approx(intercept)
        assert len(model.loss_history_) == 60
        assert (np.diff(model.loss_history_) < 0).all()

    def test_stops_at_the_optimum_and_not_before(self, rng):
        X, signal = table(rng)
        y = draw(rng, "gaussian", "identity", signal)
        assert_allclose(fg.GLM(solver="gd").fit(X, y).coef_, fg.GLM().fit(X, y).coef_, atol=1e-4)
        with pytest.warns(ConvergenceWarning):
            fg.GLM(solver="gd", learning_rate=1e-12, max_iter=50).fit(X, y)

    def test_divergence_names_a_rate_that_works(self, rng):
        X, signal = table(rng)
        model = fg.GLM(solver="gd").fit(X, signal)
        before = model.coef_.copy()
        with pytest.raises(fg.DivergenceError, match="safe") as caught:
            model.set_params(learning_rate=0.021).fit(10 * X, signal)
        assert_allclose(model.coef_, before, 0)
        safe = float(str(caught.value).split("A rate of ")[1].split()[0])
        assert model.set_params(learning_rate=safe).fit(10 * X, signal).converged_
