"""Monotone numbers, factors and splines."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline
from scipy.optimize import isotonic_regression, nnls

import fastglm as fg

UP, DOWN = "increasing", "decreasing"


@pytest.fixture(scope="module")
def frame():
    rng, n = np.random.default_rng(0), 800
    x, a = rng.uniform(1, 9, n), rng.choice(["p", "q"], n)
    z = x / 5 + np.sin(2 * x) / 2 + (a == "p")
    grade = pd.cut(x, 8, labels=list("hgfedcba"))
    return pd.DataFrame({"x": x, "a": a, "grade": grade, "y": rng.normal(z), "count": rng.poisson(np.exp(z))})


@pytest.mark.parametrize("formula", [None, "grade", "0 + grade", "cut(x, 8)"])
@pytest.mark.parametrize("way", [UP, DOWN])
def test_an_ordered_factor_gives_isotonic_regression(frame, formula, way):
    X, groups = frame[["x", "grade"] if formula else ["grade"]], frame.y.groupby(frame.grade)
    model = fg.GLM(formula=formula, monotone={"x" if "x" in str(formula) else "grade": way}).fit(X, frame.y)
    expected = isotonic_regression(groups.mean(), weights=groups.size(), increasing=way == UP).x
    assert_allclose(model.predict(X), expected[frame.grade.cat.codes], atol=1e-6)


def test_a_spline_gives_the_nonnegative_fit_of_its_steps(frame):
    knots = np.pad(np.quantile(frame.x, np.linspace(0, 1, 9)), 3, "edge")
    steps = (BSpline.design_matrix(frame.x, knots, 3) @ np.tri(11))[:, 1:]
    steps -= steps.mean(axis=0)
    model = fg.LinearRegression(formula="y ~ bs(x, df=10)", monotone={"x": UP}).fit(frame)
    assert_allclose(model.coef_, nnls(steps, frame.y - frame.y.mean())[0], atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"alpha": 0.01}, {"alpha": 0.01, "l1_ratio": 1}], ids=str)
@pytest.mark.parametrize(
    "term", ["bs(x, df=12)", "cr(x, df=12)", "s(x, k=15)", "s(x, by=a)", "a:bs(x, df=9)", "a:cr(-x, df=9)"]
)
def test_a_curve_is_monotone_everywhere(frame, term, options):
    model = fg.GLM("poisson", formula=f"count ~ a + {term}", **options)
    grids = [pd.DataFrame({"x": np.linspace(-2, 12, 500), "a": level}) for level in "pq"]
    assert np.diff(model.fit(frame).predict(grids[0])).min() < 0
    model.set_params(monotone={"x": UP}).fit(frame)
    assert min(np.diff(model.predict(grid)).min() for grid in grids) > -1e-10
    assert model.score(frame) > fg.GLM("poisson", formula="count ~ a").fit(frame).score(frame) + 0.2


def test_a_smooth_that_rises_anyway_is_unchanged(frame):
    y = np.exp(frame.x / 3) + frame.y / 10
    free, held = (fg.GLM(formula="s(x, k=6)", monotone=way).fit(frame, y) for way in (None, {"x": UP}))
    assert_allclose(held.predict(frame), free.predict(frame), atol=1e-5)
    assert held.edf_ == pytest.approx(free.edf_, abs=1e-3)
    for cov_type in "nonrobust", "HC1":
        errors = [model.marginal_effects(frame, y, cov_type=cov_type).std_error for model in (free, held)]
        assert_allclose(*errors, rtol=1e-3)


def test_the_summary_counts_only_the_steps_that_are_free(frame):
    model = fg.GLM("poisson", formula="count ~ s(x, k=15) + a", monotone={"x": UP}).fit(frame)
    assert not model.coef_.all()
    assert model.summary(frame).edf["s(x, k=15)"] == pytest.approx(model.edf_["s(x, k=15)"])


def test_a_number_has_one_sign(frame):
    assert fg.GLM(monotone={0: DOWN}).fit(frame[["x"]].to_numpy(), frame.y).coef_ == 0
    assert fg.GLM(monotone={"x": DOWN}).fit(frame[["a", "x"]], frame.y).coef_[1] == 0
    assert fg.GLM(formula="y ~ log(10 - x)", monotone={"x": DOWN}).fit(frame).coef_ == 0
    assert fg.GLM(formula="y ~ I(1 / x)", monotone={"I(1 / x)": DOWN}).fit(frame).coef_ < 0


def test_a_missing_level_stands_outside_the_order(frame):
    X = frame[["grade"]].where(frame.index.to_series() % 5 > 0)
    y = frame.y - 9 * X.grade.isna()
    model = fg.GLM(monotone={"grade": UP}, categories=fg.Categories(missing="level")).fit(X, y)
    assert model.coef_names_[[0, -1]].tolist() == ["grade[>=g]", "grade[missing]"]
    assert model.predict(X)[0] == pytest.approx(y[::5].mean())


@pytest.mark.parametrize(
    ("formula", "monotone", "message"),
    [
        ("a", {"a": UP}, "'a', whose levels have no order"),
        ("x", {"z": UP}, "'z', which is in no term"),
        ("x", {"x": 1}, "must be one of"),
        ("x", ["x"], "must map columns"),
        ("x * a", {"x": UP}, "must then be in one term"),
        ("poly(x, 2)", {"x": UP}, r"poly\(x, 2\) cannot be monotone"),
        ("I(x**2)", {"x": UP}, "may rise and fall"),
        ("x:count", {"x": UP}, "only factors may multiply"),
    ],
)
def test_what_cannot_be_monotone_is_refused(frame, formula, monotone, message):
    with pytest.raises(ValueError, match=message):
        fg.GLM(formula=f"y ~ {formula}", monotone=monotone).fit(frame)
