"""Tables against statsmodels, NIST and the formulas."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, softmax

import fastglm as fg
from fastglm.reference import inference as reference

pytestmark = pytest.mark.filterwarnings("ignore:The InversePower link", "ignore:::statsmodels")
F, L = sm.families, sm.families.links
SANDWICHES = ["HC0", "HC1", "HC2", "HC3", "cluster"]


def counts(rng, z):
    return rng.poisson(np.exp(z) * rng.gamma(3, 1 / 3, len(z)))


def amounts(rng, z):
    return rng.gamma(8, np.exp(z) / 8)


def outcomes(rng, z):
    return (rng.random(len(z)) < expit(z)) * 1.0


def claims(rng, z):
    return rng.gamma(2 * rng.poisson(np.exp(z)), 0.5)


MODELS = {
    "gaussian log": ("gaussian", "log", F.Gaussian(L.Log()), amounts),
    "logit": ("binomial", None, F.Binomial(), outcomes),
    "probit": ("binomial", "probit", F.Binomial(L.Probit()), outcomes),
    "cloglog": ("binomial", "cloglog", F.Binomial(L.CLogLog()), outcomes),
    "poisson": ("poisson", None, F.Poisson(), counts),
    "gamma": ("gamma", None, F.Gamma(L.Log()), amounts),
    "gamma inverse": ("gamma", "inverse", F.Gamma(), amounts),
    "inverse gaussian": ("inverse_gaussian", None, F.InverseGaussian(L.Log()), amounts),
    "tweedie": (fg.Tweedie(1.4), None, F.Tweedie(var_power=1.4), claims),
    "negative binomial": (fg.NegativeBinomial(2.5), None, F.NegativeBinomial(alpha=0.4), counts),
}


def sample(rng, draw, n=300):
    X = rng.standard_normal((n, 3))
    return X * [1, 30, 0.01] + [0, 2000, 0], draw(rng, 0.3 + X @ [0.2, -0.1, 0.1])


def check(table, result, **facts):
    assert_allclose(table.estimate, np.ravel(result.params, "F"), 1e-6)
    assert_allclose(table.std_error, np.ravel(result.bse, "F"), 1e-6)
    assert_allclose(table.p_value, np.ravel(result.pvalues, "F"), 1e-5, 1e-12)
    assert_allclose(table.conf_int(0.9), np.reshape(result.conf_int(0.1), (-1, 2)), 1e-5)
    assert_allclose(table.covariance, result.cov_params(), 1e-5)
    for ours, theirs in facts.items():
        assert getattr(table, ours) == pytest.approx(getattr(result, theirs), rel=1e-6), ours


@pytest.mark.parametrize("weight_type", [None, "frequency", "precision"])
@pytest.mark.parametrize("name", MODELS)
def test_glm_agrees_with_statsmodels(rng, name, weight_type):
    family, link, theirs, draw = MODELS[name]
    X, y = sample(rng, draw)
    weights = rng.integers(1, 4, len(y)) if weight_type else None
    data = {"sample_weight": weights, "offset": rng.normal(0, 0.03, len(y))}
    model = fg.GLM(family, link, tol=1e-14).fit(X, y, **data)
    table = model.summary(X, y, weight_type=weight_type or "frequency", **data)
    keyword = "var_weights" if weight_type == "precision" else "freq_weights"
    result = sm.GLM(y, sm.add_constant(X), theirs, data["offset"], **{keyword: weights})
    result = result.fit(tol=1e-13, tol_criterion="params", maxiter=60)
    same = {name: name for name in ("deviance", "null_deviance", "pearson_chi2", "aic")}
    check(
        table, result, dispersion="scale", log_likelihood="llf", bic="bic_llf", df_residual="df_resid", **same
    )
    assert table.names == ["intercept", "x0", "x1", "x2"]


@pytest.mark.parametrize("cov_type", ["HC0", "cluster"])
@pytest.mark.parametrize("name", MODELS)
def test_glm_sandwiches_agree_with_statsmodels(rng, name, cov_type):
    family, link, theirs, draw = MODELS[name]
    X, y = sample(rng, draw)
    groups = {"groups": rng.integers(0, 40, len(y))} if cov_type == "cluster" else {}
    result = sm.GLM(y, sm.add_constant(X), theirs)
    result = result.fit(tol=1e-13, tol_criterion="params", maxiter=60, cov_type=cov_type, cov_kwds=groups)
    check(fg.GLM(family, link, tol=1e-14).fit(X, y).summary(X, y, cov_type, **groups), result)


@pytest.mark.parametrize("columns", ["intercept", "origin", "own constant"])
@pytest.mark.parametrize("cov_type", ["nonrobust", *SANDWICHES])
def test_least_squares_agrees_with_statsmodels(kernels, rng, cov_type, columns):
    X, y = sample(rng, amounts)
    weights, ones = rng.uniform(0.2, 3, len(y)), sm.add_constant(X)
    groups = {"groups": rng.integers(0, 40, len(y))} if cov_type == "cluster" else {}
    result = sm.WLS(y, X if columns == "origin" else ones, weights).fit(cov_type=cov_type, cov_kwds=groups)
    X = ones if columns == "own constant" else X
    model = fg.LinearRegression(fit_intercept=columns == "intercept").fit(X, y, weights)
    table = model.summary(X, y, cov_type, sample_weight=weights, weight_type="precision", **groups)
    facts = {"r_squared": "rsquared", "adjusted_r_squared": "rsquared_adj", "log_likelihood": "llf"}
    check(table, result, aic="aic", bic="bic", deviance="ssr", dispersion="scale", **facts)
    assert table.noise_variance == pytest.approx(result.ssr / len(y))


@pytest.mark.parametrize("cov_type", ["nonrobust", *SANDWICHES])
def test_poisson_agrees_with_the_formulas(rng, cov_type):
    X, y = sample(rng, counts)
    groups = rng.choice(list("abcdefghij"), len(y)) if cov_type == "cluster" else None
    model = fg.GLM("poisson", tol=1e-14).fit(X, y)
    mean = model.predict(X)
    expected = reference.covariance(sm.add_constant(X), mean - y, mean, cov_type, groups)
    assert_allclose(model.summary(X, y, cov_type, groups).covariance, expected, 1e-7)


def three_classes(rng, n=400):
    X = rng.standard_normal((n, 2))
    return X, (X @ rng.normal(0, 0.7, (2, 3)) + rng.gumbel(size=(n, 3))).argmax(axis=1)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_softmax_agrees_with_statsmodels(rng, cov_type):
    X, y = three_classes(rng)
    labels = np.array(["a", "b", "c"])[y]
    table = fg.LogisticRegression(alpha=0, tol=1e-14).fit(X, labels).summary(X, labels, cov_type)
    result = sm.MNLogit(y, sm.add_constant(X)).fit(disp=False, tol=1e-13, cov_type=cov_type)
    check(table, result, log_likelihood="llf", aic="aic", bic="bic", r_squared="prsquared")
    assert table.names[2:4] == ["b: x1", "c: intercept"]
    assert table.column_tests["x0"].df == 2


@pytest.mark.parametrize("cov_type", SANDWICHES[1:])
def test_softmax_sandwiches_agree_with_the_formulas(rng, cov_type):
    X, y = three_classes(rng, 90)
    model, groups = fg.LogisticRegression(alpha=0).fit(X, y), np.arange(90) // 3
    p = model.predict_proba(X)[:, 1:]
    rows = np.array([np.kron(np.eye(2), x) for x in sm.add_constant(X)])
    curvatures = np.array([np.diag(q) - np.outer(q, q) for q in p])
    bread = np.linalg.inv((rows.mT @ curvatures @ rows).sum(axis=0))
    values, vectors = np.linalg.eig(np.eye(2) - curvatures @ rows @ bread @ rows.mT)
    power = {"HC2": -0.5, "HC3": -1}.get(cov_type, 0)
    residuals = (
        vectors * values[:, None] ** power @ np.linalg.inv(vectors) @ (np.eye(3)[y, 1:] - p)[..., None]
    )
    scores = (rows.mT @ residuals).real[..., 0]
    scale = {"HC1": 90 / 84, "cluster": 30 / 29 * 89 / 84}.get(cov_type, 1)
    scores, groups = (
        (scores.reshape(30, 3, 6).sum(axis=1), groups) if cov_type == "cluster" else (scores, None)
    )
    expected = scale * bread @ scores.T @ scores @ bread
    assert_allclose(model.summary(X, y, cov_type, groups).covariance, expected, 1e-6)


def test_penalised_softmax_has_the_posterior_covariance_of_the_contrasts(rng):
    X, y = three_classes(rng, 60)
    model = fg.LogisticRegression(alpha=5).fit(X, y)
    pairs = zip(model.predict_proba(X), sm.add_constant(X), strict=True)
    hessian = sum(np.kron(np.diag(p) - np.outer(p, p), np.outer(x, x)) for p, x in pairs)
    inverse = np.linalg.pinv(hessian + np.diag([0, 5, 5] * 3), 1e-12)
    contrasts, table = np.kron([[-1, 1, 0], [-1, 0, 1]], np.eye(3)), model.summary(X, y)
    assert_allclose(table.covariance, contrasts @ inverse @ contrasts.T, 1e-7)
    assert table.df_residual == pytest.approx(60 - np.trace(inverse @ hessian))


def test_ridge_has_the_posterior_covariance_and_effective_degrees_of_freedom(rng):
    X, y = sample(rng, amounts, 30)
    gram = sm.add_constant(X).T @ sm.add_constant(X)
    inverse = np.linalg.inv(gram + np.diag([0, 7, 7, 7]))
    table = fg.Ridge(7).fit(X, y).summary(X, y)
    assert table.df_residual == pytest.approx(30 - np.trace(inverse @ gram))
    assert_allclose(table.covariance, inverse * table.deviance / table.df_residual, 1e-7)
    assert "ridge penalty" in str(table)


def test_huber_agrees_with_robust_regression_at_a_fixed_scale(rng):
    X, y = sample(rng, lambda rng, z: z + rng.standard_t(2, len(z)))
    table = fg.GLM(fg.Huber(1.0), tol=1e-14).fit(X, y).summary(X, y)
    robust = sm.RLM(y, sm.add_constant(X), sm.robust.norms.HuberT(1.0))
    check(table, robust.fit(start_scale=1.0, update_scale=False, conv="coefs", tol=1e-13, maxiter=200))
    assert np.isnan(table.aic)


def test_an_estimated_theta_counts_as_a_parameter(rng):
    X, y = sample(rng, counts)
    model = fg.GLM(fg.NegativeBinomial()).fit(X, y)
    likelihood = stats.nbinom.logpmf(y, model.theta_, model.theta_ / (model.theta_ + model.predict(X))).sum()
    assert model.summary(X, y).aic == pytest.approx(2 * 5 - 2 * likelihood)


def test_proportions_with_trials_as_precisions_have_the_binomial_likelihood(rng):
    X, trials = rng.standard_normal((50, 2)), rng.integers(1, 30, 50)
    hits = rng.binomial(trials, expit(X[:, 0]))
    model = fg.GLM("binomial").fit(X, hits / trials, trials)
    table = model.summary(X, hits / trials, sample_weight=trials, weight_type="precision")
    result = sm.GLM(np.c_[hits, trials - hits], sm.add_constant(X), F.Binomial()).fit(tol=1e-13)
    check(
        table, result, aic="aic", deviance="deviance", null_deviance="null_deviance", df_residual="df_resid"
    )


@pytest.mark.parametrize(("dispersion", "scale"), [("pearson", "X2"), ("deviance", "dev"), (2, 2.0)])
def test_poisson_dispersion_on_request(rng, dispersion, scale):
    X, y = sample(rng, counts)
    result = sm.GLM(y, sm.add_constant(X), F.Poisson()).fit(scale=scale, tol=1e-13, use_t=True)
    table = fg.GLM("poisson", tol=1e-14).fit(X, y).summary(X, y, dispersion=dispersion, use_t=True)
    check(table, result, dispersion="scale")
    assert_allclose(table.ratios(), np.exp(np.c_[result.params, result.conf_int()]), 1e-6)


@pytest.mark.parametrize("dispersion", [0.3, 2e-3, 1e-4])
def test_tweedie_likelihood_is_that_of_a_poisson_sum_of_gammas(rng, dispersion):
    X, y = sample(
        rng, lambda rng, z: rng.gamma(rng.poisson(2 * np.exp(z / 2) / dispersion), dispersion / 2), 20
    )
    model = fg.GLM(fg.Tweedie(1.5)).fit(X, y)
    root, n = np.sqrt(model.predict(X)), np.arange(1, 8 / dispersion + 30)[:, None]
    terms = stats.poisson.pmf(n, 2 * root / dispersion) * stats.gamma.pdf(y, n, scale=dispersion * root / 2)
    likelihood = np.log(np.where(y > 0, terms.sum(axis=0), np.exp(-2 * root / dispersion))).sum()
    assert model.summary(X, y, dispersion=dispersion).log_likelihood == pytest.approx(likelihood, rel=1e-7)


NIST = {"Norris": 1, "Pontius": 2, "NoInt1": 1, "NoInt2": 1, "Filip": 10, "Longley": 1}


@pytest.mark.parametrize("name", [*NIST, *(f"Wampler{k}" for k in range(1, 6))])
def test_nist_standard_errors(shared_data, name):
    path = shared_data / "nist_strd" / f"{name}.dat"
    data, text = np.loadtxt(path, skiprows=60), path.read_text()
    certified = np.array(re.findall(r"^\s+B\d+\s+\S+\s+(\S+)", text, re.MULTILINE), float)
    X, y = data[:, 1:] ** np.arange(1, NIST.get(name, 5) + 1), data[:, 0]
    table = fg.LinearRegression(fit_intercept="NoInt" not in name).fit(X, y).summary(X, y)
    assert_allclose(
        table.std_error, certified, 1e-7 if name == "Filip" else 1e-9, 1e-9 * (not certified.any())
    )
    assert table.r_squared == pytest.approx(float(re.search(r"R-Squared\s+(\S+)", text)[1]), rel=1e-9)


def with_regions(rng, n=200):
    X = pd.DataFrame({"region": rng.choice(list("nsew"), n), "age": rng.normal(40, 9, n)})
    return X, counts(rng, 0.4 * (X.region == "n").to_numpy() + 0.01 * X.age.to_numpy())


def test_a_categorical_column_is_tested_as_a_whole(rng):
    X, y = with_regions(rng)
    table = fg.LinearRegression().fit(X, y).summary(X, y)
    result = smf.ols("y ~ region + age", X.assign(y=y)).fit()
    check(table, result)
    assert table.names == ["intercept", "region[n]", "region[s]", "region[w]", "age"]
    anova = sm.stats.anova_lm(result, typ=2).loc["region"]
    assert table.column_tests == {"region": pytest.approx((anova.F, 3, anova["PR(>F)"]))}
    assert table.test("region", "age") == pytest.approx((result.fvalue, 4, result.f_pvalue))
    assert table.test("region[s]").p_value == pytest.approx(table.p_value[2])
    every_level = fg.Ridge(1e-5).fit(X, y).summary(X, y)
    assert every_level.test("region") == pytest.approx(table.test("region"), rel=1e-4)


@pytest.mark.parametrize("name", ["logit", "probit", "cloglog", "poisson", "gamma inverse"])
def test_intervals_for_the_mean(rng, name):
    family, link, theirs, draw = MODELS[name]
    X, y = sample(rng, draw)
    result = sm.GLM(y, sm.add_constant(X), theirs).fit(tol=1e-13, tol_criterion="params", cov_type="HC0")
    expected = result.get_prediction(sm.add_constant(X[:9]), offset=np.full(9, 0.1)).conf_int(alpha=0.2)
    table = fg.GLM(family, link, tol=1e-14).fit(X, y).summary(X, y, "HC0")
    assert_allclose(table.predict_interval(X[:9], 0.8, offset=0.1), np.sort(expected), 1e-6)
    with pytest.raises(ValueError, match="needs least squares"):
        table.predict_interval(X, kind="observation")


@pytest.mark.parametrize("kind", ["mean", "observation"])
def test_least_squares_intervals(kernels, rng, kind):
    X, y = with_regions(rng)
    prediction = smf.ols("y ~ region + age", X.assign(y=y)).fit().get_prediction(X[:9], weights=np.full(9, 2))
    table = fg.LinearRegression().fit(X, y).summary(X, y)
    limits = table.predict_interval(X[["age", "region"]][:9], kind=kind, sample_weight=2)
    assert_allclose(limits, prediction.conf_int(obs=kind == "observation"), 1e-9)


def test_softmax_intervals_match_draws_from_the_covariance(rng):
    X, y = three_classes(rng, 5000)
    table = fg.LogisticRegression(alpha=0).fit(X, y).summary(X, y)
    draws = rng.multivariate_normal(table.estimate, table.covariance, 20_000).reshape(-1, 2, 3)
    p = softmax(np.c_[np.zeros(20_000), draws @ np.r_[1, X[0]]], axis=1)
    assert_allclose(table.predict_interval(X[:1])[0], np.quantile(p, [0.025, 0.975], axis=0).T, atol=6e-4)


def test_nearly_collinear_columns_get_the_expected_information_too(rng):
    x, z = rng.normal(size=(2, 200))
    y = rng.gamma(2, np.exp(x / 2))
    apart, close = np.c_[x, z], np.c_[x, x + 1e-5 * z]
    errors = [fg.GLM("gamma").fit(X, y).summary(X, y).std_error[-1] for X in (apart, close)]
    assert errors[1] * 1e-5 == pytest.approx(errors[0], rel=1e-4)
