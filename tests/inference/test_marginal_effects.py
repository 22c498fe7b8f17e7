"""Average marginal effects, beside statsmodels and beside differences of predictions."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose

import fastglm as fg


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
@pytest.mark.parametrize(
    ("model", "peer", "most"),
    [
        (fg.GLM("binomial"), sm.Logit, 1),
        (fg.GLM("poisson"), sm.Poisson, 99),
        (fg.LogisticRegression(alpha=0), sm.MNLogit, 2),
    ],
)
def test_numbers_agree_with_statsmodels(rng, model, peer, most, cov_type):
    X = rng.normal(size=(500, 3)) * [1, 100, 1] + [0, 1000, 0]
    y = rng.poisson(np.exp(0.5 * X[:, 0])).clip(max=most)
    expected = peer(y, sm.add_constant(X)).fit(disp=0, cov_type=cov_type).get_margeff()
    for own in X, sp.csr_array(X):
        found = model.fit(own, y).marginal_effects(own, y, cov_type=cov_type)
        assert_allclose(found.estimate, expected.margeff.T.ravel(), rtol=1e-5)
        assert_allclose(found.std_error, expected.margeff_se.T.ravel(), rtol=1e-3)


def test_a_factor_of_two_levels_is_statsmodels_dummy(rng):
    X = pd.DataFrame({"x": rng.normal(size=300), "sex": rng.choice(["f", "m"], 300)})
    y = rng.random(300) < 0.3 + 0.3 * (X.sex == "m")
    peer = sm.Logit(y, sm.add_constant(pd.get_dummies(X, drop_first=True, dtype=float))).fit(disp=0)
    found = fg.LogisticRegression(alpha=0).fit(X, y).marginal_effects(X, y).to_frame()
    assert found.index.tolist() == ["x", "sex[m]"]
    assert_allclose(found, peer.get_margeff(dummy=True).summary_frame(), rtol=1e-4)


def frame_of(rng, n=300):
    frame = pd.DataFrame(
        {"x": rng.uniform(0.01, 3, n), "u": rng.normal(size=n), "g": rng.choice(list("abc"), n)}
    )
    frame["k"], frame["w"] = rng.integers(1, 4, n), rng.integers(0, 3, n)
    return frame.assign(y=rng.poisson(np.exp(0.3 * frame.x * (frame.g == "b"))).clip(max=2))


def by_differences(model, frame, names):
    """The effects, from predictions alone."""

    def mean(**columns):
        changed = frame.assign(**columns)
        predictions = model.predict_proba(changed) if hasattr(model, "classes_") else model.predict(changed)
        return np.average(predictions, axis=0, weights=frame.w)

    found = [
        (mean(**{name: frame[name] + 1e-6}) - mean(**{name: frame[name] - 1e-6})) / 2e-6
        if isinstance(name, str)
        else mean(**{name[0]: name[1]}) - mean(**{name[0]: name[2]})
        for name in names
    ]
    return np.transpose(found).ravel()


G, K = [("g", "b", "a"), ("g", "c", "a")], [("k", 2, 1), ("k", 3, 1)]


@pytest.mark.parametrize("model", [fg.GLM("poisson"), fg.GLM(), fg.LogisticRegression(alpha=0)], ids=str)
@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("y ~ g + u", [*G, "u"]),
        ("y ~ x * g + u + I(u ** 2)", ["x", *G, "u"]),
        ("y ~ bs(x, df=4) * u + C(k)", ["x", "u", *K]),
        ("y ~ log(x) + C(k) * g + offset(x / 9)", ["x", *K, *G]),
        ("y ~ cut(x, [0, 1, 2, 4]) + poly(u, 2)", [("x", 1.5, 0.5), ("x", 3.0, 0.5), "u"]),
    ],
)
def test_effects_pass_through_the_terms(rng, model, formula, names):
    frame = frame_of(rng)
    model.set_params(formula=formula).fit(frame, sample_weight=frame.w)
    found, table = (
        model.marginal_effects(frame, sample_weight=frame.w),
        model.summary(frame, sample_weight=frame.w),
    )
    assert_allclose(found.estimate, at_fit := by_differences(model, frame, names), rtol=1e-5, atol=1e-8)
    intercept, coef, moves = np.copy(model.intercept_), model.coef_.copy(), []
    for direction in np.linalg.cholesky(table.covariance).T * 1e-3 if np.ndim(coef) == 1 else ():
        model.intercept_, model.coef_ = intercept + direction[0], coef + direction[1:]
        moves.append((by_differences(model, frame, names) - at_fit) / 1e-3)
    if moves:
        assert_allclose(found.std_error, np.linalg.norm(moves, axis=0), rtol=5e-3)


def test_softmax_errors_do_not_depend_on_the_road(rng):
    frame = frame_of(rng)
    plain, written = (
        fg.LogisticRegression(alpha=0, formula=formula).fit(frame).marginal_effects(frame, columns=["x", "g"])
        for formula in ("y ~ x + g", "y ~ I(2 * x) + g + g:I(0 * x)")
    )
    assert plain.names[:4] == ["0: x", "0: g[b]", "0: g[c]", "1: x"]
    assert_allclose([plain.estimate, plain.std_error], [written.estimate, written.std_error], rtol=1e-5)


def test_other_frames_and_dask(rng):
    frame = frame_of(rng)
    model = fg.GLM("poisson", formula="y ~ g + x + u + I(u ** 2)").fit(frame)
    expected = model.marginal_effects(frame).to_frame()
    assert_allclose(model.marginal_effects(pl.from_pandas(frame)).to_frame(), expected)
    parts = dd.from_pandas(frame, 3)
    assert_allclose(model.marginal_effects(parts, columns=["g", "x"]).to_frame(), expected[:3])
    with pytest.raises(ValueError, match=r"effect of u .* must be in memory"):
        model.marginal_effects(parts)
    with pytest.raises(ValueError, match="no column 'v'"):
        model.marginal_effects(frame, columns="v")


def test_an_effect_that_the_data_leave_open_has_no_error(rng):
    frame = frame_of(rng)
    X = frame[["x", "u"]].assign(twice=2 * frame.u)
    found = fg.GLM("poisson").fit(X, frame.y).marginal_effects(X, frame.y)
    assert np.isnan(found.std_error).tolist() == [False, True, True] and "u, twice" in found.notes[-1]


def test_a_square_root_has_no_slope_at_zero(rng):
    frame = frame_of(rng)
    found = fg.GLM(formula="y ~ sqrt(w) + log1p(k - 1) + u").fit(frame).marginal_effects(frame)
    assert np.isnan(found.estimate).tolist() == [True, False, False]
