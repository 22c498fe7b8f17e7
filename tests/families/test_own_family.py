"""A family that a user writes in NumPy, and subclasses of the built-in ones."""

import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize
from scipy.special import gammaln, xlogy

import fastglm as fg
from fastglm.families import LINKS, Binomial, Loss, Softmax


class Counts(fg.Family):
    bounds = (0, np.inf)
    has_dispersion = False

    def variance(self, mean):
        return mean

    def deviance(self, y, mean):
        return 2 * (xlogy(y, y / mean) - y + mean)

    def log_density(self, y, mean, dispersion):
        return (xlogy(y, mean) - mean - gammaln(y + 1)) / dispersion


class Chances(fg.Family):
    bounds = (0, 1)

    def variance(self, mean):
        return mean * (1 - mean)

    def deviance(self, y, mean):
        return 2 * (xlogy(y, y / mean) + xlogy(1 - y, (1 - y) / (1 - mean)))


class LogCosh(fg.Family):
    def deviance(self, y, mean):
        return 2 * (np.logaddexp(mean - y, y - mean) - np.log(2))

    def derivatives(self, y, mean):
        return np.tanh(mean - y), 1 - np.tanh(mean - y) ** 2


def counts(n_rows=600, n_columns=6):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.5)
    extras = {"sample_weight": rng.integers(0, 4, n_rows), "offset": rng.normal(0, 0.2, n_rows)}
    return X, rng.poisson(np.exp(0.5 + X[:, :3] @ [0.4, -0.3, 0.2] + extras["offset"])), extras


def assert_same_fit(a, b, atol=1e-6):
    assert a.converged_
    assert_allclose(np.r_[a.intercept_, a.coef_], np.r_[b.intercept_, b.coef_], atol=atol)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    "family",
    [fg.Tweedie(0), fg.Tweedie(1.5), fg.Tweedie(3), Binomial(), fg.NegativeBinomial(2), fg.Huber(0.2)],
)
def test_the_chain_rule_gives_what_the_kernels_do(family, link):
    unfused = type("Unfused", (type(family),), {})(**vars(family))
    y, mean = np.random.default_rng(0).uniform(0.05, 0.95, (2, 50))
    z, own, fused = LINKS[link].predictor(mean), Loss.named(unfused, link), Loss.named(family, link)
    assert not own.is_fused
    expected = fused.terms(y, z)
    expected = expected._replace(loss=expected.loss - fused.saturated(y))
    assert_allclose(own.terms(y, z), expected, rtol=1e-7, atol=1e-8)


def test_softmax_has_terms():
    z, y = np.random.default_rng(0).standard_normal((5, 3)), np.array([0.0, 2, 1, 1, 0])
    p = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)
    terms = Loss(Softmax(3), "logit").terms(y, z)
    assert_allclose(terms.loss, -np.log(p[range(5), y.astype(int)]))
    assert_allclose(terms.slope, p - np.eye(3)[y.astype(int)])


def test_log_densities_are_scipys():
    y, mean = np.array([1.0, 2, 7]), np.array([0.5, 3, 4])
    assert_allclose(fg.Tweedie(1).log_density(y, mean, 1.0), stats.poisson.logpmf(y, mean))
    assert_allclose(fg.Tweedie(2).log_density(y, mean, 0.5), stats.gamma.logpdf(y, 2, scale=mean / 2))
    assert_allclose(Binomial().log_density(y / 10, mean / 10, 0.1), stats.binom.logpmf(y, 10, mean / 10))


@pytest.mark.parametrize(
    "store", [np.asarray, np.asfortranarray, np.float32, sp.csr_array, sp.csc_array, pd.DataFrame]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha": 0.1},
        {"alpha": 0.02, "l1_ratio": 1},
        {"alpha": 0.02, "penalty": fg.Lp(0.5)},
        {"alpha": 0.02, "penalty": fg.Lp(1.5)},
        {"positive": True},
        {"fit_intercept": False},
        {"solver": "gd", "max_iter": 2000},
    ],
    ids=str,
)
def test_every_penalty_and_storage(store, options):
    X, y, extras = counts()
    own, fused = (fg.GLM(family, **options).fit(store(X), y, **extras) for family in (Counts(), "poisson"))
    assert_same_fit(own, fused, 2e-4 if "solver" in options else 1e-5)  # descent stops as soon as it may
    assert own.score(store(X), y, **extras) == pytest.approx(fused.score(store(X), y, **extras))


@pytest.mark.parametrize("shape", [(70_000, 20), (3000, 150), (60, 5000)])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_every_shape(shape, l1_ratio):
    X, y, _ = counts(*shape)
    own, fused = (fg.GLM(f, alpha=0.1, l1_ratio=l1_ratio).fit(X, y) for f in (Counts(), "poisson"))
    assert_same_fit(own, fused, 1e-4)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "log", "identity"])
def test_every_link(link):
    X, y, _ = counts()
    assert_same_fit(*(fg.GLM(f, link).fit(X, y > 1) for f in (Chances(), "binomial")), 1e-4)


def test_separation_is_reported():
    X, y, _ = counts()
    with pytest.warns(fg.SeparationWarning):
        fg.GLM(Counts()).fit(np.c_[X, (y == 0) & (X[:, 0] > 0)], y)
    with pytest.warns(fg.SeparationWarning):
        fg.GLM(Chances()).fit(X, X[:, 0] > 0.3)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_a_far_out_row_on_its_own_side_changes_nothing(link):
    X, y, _ = counts()
    X[:2, 0], y[:2] = [1e3, -1e3], [9, 0]
    assert_same_fit(
        fg.GLM(Chances(), link).fit(X, y > 1), fg.GLM("binomial", link).fit(X[2:], y[2:] > 1), 1e-4
    )


def test_formulas_and_many_levels():
    rng, n = np.random.default_rng(0), 6000
    frame = pd.DataFrame({"x": rng.normal(size=n), "firm": np.arange(n) % 1200, "y": 1 + rng.poisson(1, n)})
    for formula in "y ~ x | firm", "y ~ bs(x, df=5)":
        assert_same_fit(*(fg.GLM(f, formula=formula).fit(frame) for f in (Counts(), "poisson")), 1e-3)


def test_batches_paths_and_cross_validation():
    X, y, _ = counts()
    batches = [(X[:250], y[:250]), (X[250:], y[250:])]
    assert_same_fit(fg.GLM(Counts()).fit_batches(lambda: batches), fg.GLM("poisson").fit(X, y))
    own, fused = (fg.regularization_path(X, y, family, alphas=8) for family in (Counts(), "poisson"))
    assert_allclose(own.coefs, fused.coefs, atol=1e-5)
    own, fused = (fg.GLMCV(family, l1_ratio=1, alphas=8, cv=3).fit(X, y) for family in (Counts(), "poisson"))
    assert own.alpha_ == pytest.approx(fused.alpha_)
    assert_same_fit(own, fused, 1e-5)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3"])
def test_summary_and_diagnostics(cov_type):
    X, y, extras = counts()
    models = [fg.GLM(family).fit(X, y, **extras) for family in (Counts(), "poisson")]
    own, fused = (model.summary(X, y, cov_type, **extras) for model in models)
    assert "Counts" in own.title
    for name in "std_error", "deviance", "null_deviance", "aic":
        assert_allclose(getattr(own, name), getattr(fused, name), rtol=1e-6)
    assert_allclose(*(model.diagnostics(X, y, **extras).cooks_distance for model in models), atol=1e-7)


def test_a_robust_loss_reaches_its_optimum_with_hubers_standard_errors():
    X, _, _ = counts()
    y = X[:, 0] + np.random.default_rng(1).standard_t(2, len(X))
    A, model = np.c_[np.ones(len(X)), X], fg.GLM(LogCosh()).fit(X, y)
    best = minimize(lambda w: LogCosh().deviance(y, A @ w).sum(), np.zeros(7), tol=1e-10).x
    assert_allclose(np.r_[model.intercept_, model.coef_], best, atol=1e-5)
    slope, curvature = LogCosh().derivatives(y, A @ best)
    correction = 1 + 7 / len(X) * curvature.var() / curvature.mean() ** 2
    variance = correction**2 * (slope**2).sum() / (len(X) - 7) / curvature.mean() ** 2
    table = model.summary(X, y)
    assert_allclose(table.covariance, variance * np.linalg.inv(A.T @ A), rtol=1e-4)
    assert np.isnan(table.aic)


@dataclass(frozen=True)
class ReallyPoisson(fg.Tweedie):
    variance, deviance = Counts.variance, Counts.deviance


def test_a_subclass_of_a_built_in_family_is_honoured():
    X, y, _ = counts()
    model = pickle.loads(pickle.dumps(fg.GLM(ReallyPoisson(1.9)).fit(X, y)))
    assert_same_fit(model, fg.GLM("poisson").fit(X, y))
    assert np.isnan(model.summary(X, y).log_likelihood)  # Tweedie's density no longer applies


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (fg.Tweedie, {"variance": Counts.variance}, "formulas of the family Mine disagree"),
        (fg.Huber, {"deviance": LogCosh.deviance}, "formulas of the family Mine disagree"),
        (fg.Family, {"deviance": LogCosh.deviance}, "formulas of the family Mine disagree"),
        (fg.Family, {"variance": Counts.variance}, "Mine must define deviance"),
        (LogCosh, {"bounds": (0, 1)}, "must define variance"),
        (fg.NegativeBinomial, {}, "Mine needs a theta"),
    ],
)
def test_formulas_that_do_not_fit_together_are_refused(base, members, message):
    with pytest.raises(ValueError, match=message):
        fg.GLM(type("Mine", (base,), members)()).fit(*counts()[:2])


def test_a_file_cannot_hold_a_family_that_is_code(tmp_path):
    for family in Counts(), ReallyPoisson():
        with pytest.raises((TypeError, ValueError), match=type(family).__name__):
            fg.GLM(family).fit(*counts()[:2]).save(tmp_path / "model")
