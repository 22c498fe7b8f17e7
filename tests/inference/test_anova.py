"""Tests of whole terms, beside refits by statsmodels."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import fastglm as fg

PEERS = {
    "poisson": sm.families.Poisson(),
    "binomial": sm.families.Binomial(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


def table(rng, family="poisson", n=400):
    frame = pd.DataFrame(
        {"a": rng.choice(list("pqr"), n), "x": rng.normal(size=n), "b": rng.choice(list("uv"), n)}
    )
    frame["w"], frame["t"] = rng.integers(1, 4, n), rng.uniform(-0.3, 0.3, n)
    counts = rng.poisson(np.exp(0.4 * frame.x + 0.5 * (frame.a == "q") + frame.t))
    return frame.assign(
        y={"binomial": counts > 1, "gamma": counts + rng.gamma(2, 1, n)}.get(family, counts) * 1.0
    )


@pytest.mark.parametrize("family", PEERS)
def test_each_term_is_dropped_in_turn(rng, family):
    frame = table(rng, family)
    X, data = frame[["a", "x", "b"]], {"sample_weight": frame.w, "offset": frame.t}
    found = fg.GLM(family).fit(X, frame.y, **data).anova(X, frame.y, **data)
    full, *rest = (
        smf.glm(
            f"y ~ a + x + b {drop}", frame, family=PEERS[family], freq_weights=frame.w, offset=frame.t
        ).fit()
        for drop in ("", "- a", "- x", "- b")
    )
    rises, df = np.array([own.deviance - full.deviance for own in rest]), np.array([2, 1, 1])
    assert found.names == ["a", "x", "b"] and found.df.tolist() == df.tolist()
    assert_allclose(found.deviance, rises, rtol=1e-5)
    if family == "gamma":
        assert_allclose(found.p_value, stats.f.sf(rises / df / full.scale, df, full.df_resid), rtol=1e-3)
    else:
        assert_allclose([found.statistic, found.p_value], [rises, stats.chi2.sf(rises, df)], rtol=1e-3)
    assert found.test == ("F" if family == "gamma" else "chi2") and "p value" in str(found)


@pytest.mark.parametrize("formula", ["y ~ a * x + b", "y ~ a * b * x", "y ~ bs(x, df=4) * b + a"])
def test_interactions_give_the_tests_of_type_two(rng, formula):
    frame = table(rng)
    found = fg.LinearRegression(formula=formula).fit(frame).anova(frame).to_frame()
    peer = sm.stats.anova_lm(smf.ols(formula, frame).fit(), typ=2).loc[found.index]
    assert_allclose(
        found[["deviance", "df", "statistic", "p_value"]], peer[["sum_sq", "df", "F", "PR(>F)"]], 1e-6
    )


def test_a_main_effect_is_tested_without_its_interaction(rng):
    frame = table(rng)
    crossed, plain = (
        fg.GLM("poisson", formula=f).fit(frame).anova(frame) for f in ("y ~ a * x", "y ~ a + x")
    )
    assert_allclose(crossed.deviance[:2], plain.deviance, rtol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_collinear_columns_count_for_nothing(rng, family):
    frame = table(rng)
    X = frame[["a", "x"]].assign(q=(frame.a == "q") * 3.0)
    found = fg.GLM(family).fit(X, frame.y).anova(X, frame.y)
    peer = fg.GLM(family).fit(X[["x", "q"]], frame.y).summary(X[["x", "q"]], frame.y)
    assert found.df.tolist() == [1, 1, 0] and np.isnan(found.p_value[2])
    assert found.deviance[0] == pytest.approx(
        peer.deviance - fg.GLM(family).fit(X, frame.y).summary(X, frame.y).deviance
    )


def test_softmax_sparse_and_dask(rng):
    frame = table(rng)
    X, y = frame[["x", "t"]], frame.y.clip(upper=2)
    full, *rest = (
        sm.MNLogit(y, sm.add_constant(X[own])).fit(disp=0).llf for own in (["x", "t"], ["t"], ["x"])
    )
    for data in (X, y), (sp.csr_array(X), y.to_numpy()), (dd.from_pandas(X, 2), dd.from_pandas(y, 2)):
        found = fg.LogisticRegression(alpha=0).fit(*data).anova(*data)
        assert_allclose([found.statistic, found.df], [2 * (full - np.array(rest)), [2, 2]], rtol=1e-5)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_only_term(rng, fit_intercept):
    frame = table(rng)
    model = fg.GLM("poisson", fit_intercept=fit_intercept).fit(X := frame[["x"]], y := frame.y)
    null = sm.families.Poisson().deviance(y, np.full(len(y), y.mean() if fit_intercept else 1))
    assert model.anova(X, y).deviance[0] == pytest.approx(null - model.summary(X, y).deviance)


def test_separation_does_not_spoil_the_test(rng):
    frame = table(rng)
    frame.loc[frame.a == "p", "y"] = 0
    with pytest.warns(fg.SeparationWarning):
        model = fg.GLM("poisson", formula="y ~ a + x").fit(frame)
    rise = smf.glm("y ~ x", frame, family=PEERS["poisson"]).fit().deviance - model.summary(frame).deviance
    assert model.anova(frame).to_frame().loc["a", ["df", "deviance"]].tolist() == pytest.approx([2, rise])


def test_a_ridge_stays_in_the_refits(rng):
    frame = table(rng)

    def objective(columns):
        model = fg.GLM("poisson", alpha=0.05).fit(frame[columns], frame.y)
        return model.summary(frame[columns], frame.y).deviance + 0.05 * len(frame) * model.coef_ @ model.coef_

    found = fg.GLM("poisson", alpha=0.05).fit(X := frame[["a", "x"]], frame.y).anova(X, frame.y)
    assert_allclose(
        found.deviance,
        objective(["x"]) * np.r_[1, 0] + objective(["a"]) * np.r_[0, 1] - objective(["a", "x"]),
    )
    assert 1.8 < found.df[0] < 2


def test_a_robust_loss_agrees_with_its_wald_test(rng):
    X = rng.normal(size=(3000, 2))
    y = X @ [0.06, 1] + rng.standard_t(2, 3000)
    model = fg.GLM(fg.Huber(1)).fit(X, y)
    assert model.anova(X, y).statistic[0] == pytest.approx(model.summary(X, y).statistic[1] ** 2, rel=0.05)


def test_one_model_against_a_larger_one(rng):
    frame = table(rng)
    formulas = "y ~ x + b", "y ~ bs(x, df=5) + a + b"
    small, large = (fg.LinearRegression(formula=formula).fit(frame) for formula in formulas)
    f, p, df = smf.ols(formulas[1], frame).fit().compare_f_test(smf.ols(formulas[0], frame).fit())
    for found in small.anova(frame, against=large), large.anova(frame, against=small):
        assert_allclose(np.r_[found.statistic, found.p_value, found.df], [f, p, df])
    assert found.names == ["bs(x, df=5) + a"]


def test_an_offset_is_a_special_case_of_a_slope(rng):
    frame = table(rng)
    small, large = (fg.GLM("poisson", formula=f).fit(frame) for f in ("y ~ x + offset(t)", "y ~ x + t"))
    wald = large.summary(frame).test("t = 1").statistic
    assert small.anova(frame, against=large).statistic[0] == pytest.approx(wald, rel=0.05)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("n_levels", [20, 1200])
def test_absorbed_factors_stay_in_every_fit(rng, family, n_levels):
    frame = table(rng, n=5 * n_levels).assign(firm=np.arange(5 * n_levels) % n_levels).eval("y = y + 1")
    full, *rest = (fg.GLM(family, formula=f"y ~ {own} | firm").fit(frame) for own in ("a + x", "x", "a"))
    found, rises = (
        full.anova(frame),
        [own.summary(frame).deviance - full.summary(frame).deviance for own in rest],
    )
    assert found.names == ["a", "x"]
    assert_allclose([found.deviance, found.df], [rises, [2, 1]], rtol=1e-4)
    assert rest[0].anova(frame, against=full).p_value[0] == pytest.approx(found.p_value[0], rel=1e-3)


def test_arrays_and_estimated_thetas_are_compared_by_likelihood(rng):
    X = rng.normal(size=(300, 3))
    y = rng.negative_binomial(2, 2 / (2 + np.exp(1 + 0.2 * X[:, 2])))
    small, large = (fg.GLM(fg.NegativeBinomial()).fit(own, y) for own in (X[:, :1], X))
    peers = [sm.NegativeBinomial(y, sm.add_constant(own)).fit(disp=0).llf for own in (X[:, :1], X)]
    found = small.anova(X[:, :1], y, against=(large, X))
    assert_allclose(np.r_[found.statistic, found.df], [2 * (peers[1] - peers[0]), 2], rtol=1e-4)


def test_what_cannot_be_tested_is_refused(rng):
    frame = table(rng)
    model = fg.GLM("poisson", formula="y ~ a + b").fit(frame)
    others = {"special case": fg.GLM("poisson", formula="y ~ x"), "same family": fg.GLM(formula="y ~ a")}
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            model.anova(frame, against=other.fit(frame))
    with pytest.raises(ValueError, match="special case"):
        model.anova(frame, against=fg.GLM("poisson", formula="y ~ a + offset(t)").fit(frame))
    with pytest.raises(ValueError, match="against must be"):
        model.anova(frame, against="y ~ a")
    with pytest.raises(ValueError, match="not the training data"):
        model.anova(frame[1:])
    with pytest.raises(ValueError, match="L1"):
        fg.Lasso(0.01, formula="y ~ a + x").fit(frame).anova(frame)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_under_a_penalty_too_the_models_must_be_nested(n_classes, rng):
    frame = pd.DataFrame(rng.standard_normal((300, 3)) * [1, 1e3, 1e-3] + [0, 1e6, 0], columns=list("abc"))
    frame, y = frame.assign(kind=rng.choice(list("uvw"), 300)), rng.integers(n_classes, size=300)
    large, nested, other = (
        fg.LogisticRegression(formula=terms).fit(frame, y) for terms in ("a + b + kind", "I(a + b)", "a + c")
    )
    assert 0 < nested.anova(frame, y, against=large).p_value[0] <= 1
    with pytest.raises(ValueError, match="not a special case"):
        other.anova(frame, y, against=large)
