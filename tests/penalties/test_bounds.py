import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers.sparse_problems import MODELS, breach, fitted, problem
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear
from sweep.cases import Case
from sweep.checker.losses import Loss

import fastglm as fg


def draw_bounds(rng, n_columns, size=0.2):
    """Some at zero, some open, one that excludes zero, and one that pins its coefficient."""
    low, high = rng.choice([0, size, np.inf], (2, n_columns)) * [[-1], [1]]
    low[0], high[0], low[1], high[1] = size / 4, size, -size / 2, -size / 2
    return low, high


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_bounded_least_squares_agrees_with_scipy(rng, kernels, storage):
    X, y = problem(rng, 300, 230)
    low, high = np.full(230, -0.1), rng.choice([0, 0.1, np.inf], 230)
    expected = lsq_linear(X - X.mean(axis=0), y - y.mean(), (low, high), "bvls", tol=1e-14).x
    found = fg.LinearRegression(bounds=(low, high)).fit(storage(X), y)
    assert_allclose(found.coef_, expected, atol=1e-8)
    assert ((found.coef_ == low) | (found.coef_ == high)).sum() > 50


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("alpha", "l1_ratio"), [(0, 0), (0.05, 0), (0.03, 1)])
def test_every_family_and_penalty(rng, curvature, model, alpha, l1_ratio):
    X, y = problem(rng, 150, 12, model)
    options = {"bounds": draw_bounds(rng, 12, 0.1), "l1_ratio": l1_ratio}
    found = fitted(X, y, alpha, model, **options)
    assert found.converged_
    assert breach(X, y, found.coef_, found.intercept_, alpha, model, **options) < 2e-5


@given(st.integers(0, 2**32), st.sampled_from(["gaussian", "binomial"]), st.sampled_from([0, 0.5, 1]))
def test_paths_on_wide_tables(seed, model, l1_ratio):
    X, y = problem(rng := np.random.default_rng(seed), 50, 240, model)
    options = {"bounds": draw_bounds(rng, 240), "l1_ratio": l1_ratio}
    path = fg.regularization_path(X, y, model, alphas=[0.3, 0.25, 0.2, 0.05], **options)
    for k, alpha in enumerate(path.alphas):
        assert breach(X, y, path.coef(k), path.intercepts[k], alpha, model, **options) < 2e-5


@pytest.mark.parametrize("power", [0, 0.5, 1.5])
@pytest.mark.parametrize("limits", [(-1, 0.6), (-1, 2), (0.5, 2)])
def test_one_column_under_any_power(power, limits):
    x, grid = np.array([-1.0, 1.0]), np.linspace(*limits, 48_001).round(9)
    for slope in 0.1, 0.8, 1.4, 3:
        found = fg.GLM(alpha=0.6, penalty=fg.Lp(power), bounds=limits).fit(x[:, None], slope * x).coef_[0]
        values = (grid - slope) ** 2 / 2 + 0.6 * abs(grid) ** power * (grid != 0)
        assert found == pytest.approx(grid[values.argmin()], abs=1e-4)


def test_every_way_to_give_them(rng):
    X, y = problem(rng, 90, 2)
    frame = pd.DataFrame({"site": rng.choice(list("xyz"), 90), "a": X[:, 0], "b": X[:, 1]})
    low, high = [0, 0, 0, 0.01, -np.inf], [np.inf] * 4 + [-0.02]
    expected = fg.Ridge(bounds=(low, high)).fit(np.c_[pd.get_dummies(frame.site), X], y).coef_
    by_name = {"site": (0, None), "a": (0.01, np.inf), "b": [None, -0.02]}
    for bounds in [
        (low, high),
        np.array([low, high]),
        ([0, 0.01, None], [None, None, -0.02]),
        by_name,
        by_name | {"site": (-5, None)} | {f"site[{level}]": (0, None) for level in "xyz"},
        (pd.Series({"a": 0.01, "site": 0}), {"b": -0.02}),
    ]:
        assert_allclose(fg.Ridge(bounds=bounds).fit(frame, y).coef_, expected, atol=1e-10)
    assert_allclose(fg.Ridge(bounds=(0, None)).fit(X, y).coef_, fg.Ridge(positive=True).fit(X, y).coef_)
    assert fg.Ridge(bounds=(None, np.inf)).fit(X, y).solver_ == fg.Ridge().fit(X, y).solver_


def test_a_name_is_a_term_before_it_is_a_column(rng):
    frame = pd.DataFrame(rng.standard_normal((80, 2)), columns=["a", "b"]).eval("y = -a - a * b")
    found = fg.GLM(formula="y ~ a + a:b", bounds={"a": (0, None)}).fit(frame)
    assert found.coef_[0] == 0 > found.coef_[1]


def test_a_bound_stops_separation_in_its_direction_alone(rng):
    X, y = problem(rng, 200, 2, "binomial")
    frame = pd.DataFrame({"x": X[:, 0], "rare": y * (np.arange(200) < 20)})
    found = fg.GLM("binomial", bounds={"rare": (None, 8)}).fit(frame, y)
    assert found.converged_ and found.coef_[1] == 8
    with pytest.warns(fg.SeparationWarning, match="rare"):
        fg.GLM("binomial", bounds={"rare": (-8, None)}).fit(frame, y)


@pytest.mark.parametrize("kind", [fg.GLMCV, fg.LassoCV, fg.ElasticNetCV, fg.RidgeCV, fg.LogisticRegressionCV])
def test_cross_validation_keeps_them(rng, kind):
    X, y = problem(rng, 90, 6, "binomial")
    assert abs(kind(cv=3, bounds=(-0.01, 0.01)).fit(X, y).coef_).max() == 0.01


def test_batches_and_updates_keep_them(rng):
    X, y = problem(rng, 90, 6)
    expected = fg.Ridge(bounds=(-0.1, 0.1)).fit(X, y).coef_
    batches = [(X[:40], y[:40]), (X[40:], y[40:])]
    assert_allclose(fg.Ridge(bounds=(-0.1, 0.1)).fit_batches(lambda: batches).coef_, expected)
    assert_allclose(
        fg.Ridge(bounds=(-0.1, 0.1)).partial_fit(*batches[0]).partial_fit(*batches[1]).coef_, expected
    )
    with pytest.raises(ValueError, match="Give cv"):
        fg.RidgeCV(bounds=(0, 1)).fit(X, y)


@pytest.mark.parametrize("model", ["gaussian", "poisson"])
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3"])
def test_a_summary_takes_a_coefficient_on_a_bound_as_known(rng, model, cov_type):
    X, y = problem(rng, 200, 4, model)
    rest, offset = X[:, [0, 2, 3]], 2 * X[:, 1]
    expected = fg.GLM(model).fit(rest, y, offset=offset).summary(rest, y, cov_type, offset=offset)
    bounded = fg.GLM(model, bounds={1: (2, None), 3: (-9, 9)}).fit(X, y)
    table = bounded.summary(X, y, cov_type)
    assert_allclose(table.std_error, np.insert(expected.std_error, 2, np.nan), rtol=1e-5)
    assert (table.estimate[2], table.df_residual) == (2, expected.df_residual)
    assert [note for note in table.notes if "x1" in note] == [
        "On a bound, so without a standard error; the other errors take them as known: x1."
    ]
    assert bounded.diagnostics(X, y).leverage.sum() == pytest.approx(4)
    with pytest.raises(ValueError, match="Within bounds"):
        bounded.anova(X, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": 1}, "must be a pair"),
        ({"bounds": [(0, 1)] * 3}, "must be a pair"),
        ({"bounds": {0: 1}}, r"bounds\[0\] must be a pair"),
        ({"bounds": {"age": (0, 1)}}, "'age', which is no column"),
        ({"bounds": (np.nan, 1)}, "nan as a lower limit"),
        ({"bounds": (np.inf, None)}, "inf as a lower limit"),
        ({"bounds": ("low", 1)}, "must hold numbers"),
        ({"bounds": ([0, 0], 1)}, "2 values, but X has 3"),
        ({"bounds": ([0, 2, 0], 1)}, "'x1' can be at least 2 and at most 1"),
        ({"bounds": (None, -1), "positive": True}, "at least 0 and at most -1"),
        ({"bounds": (0, 1), "solver": "gd"}, "no bounds"),
    ],
)
def test_bad_bounds(rng, options, message):
    with pytest.raises(ValueError, match=message):
        fg.GLM(**options).fit(*problem(rng, 20, 3))


@pytest.mark.parametrize(
    "bounds", [(0, np.inf), (-np.inf, -1), ([0, -np.inf, -np.inf], [np.inf, 0.5, np.inf])]
)
def test_one_sided_bounds_cost_an_unpenalised_softmax_nothing(rng, bounds):
    X, y = problem(rng, 200, 3, "multinomial")
    free, found = (fg.LogisticRegression(0, bounds=own).fit(X, y) for own in (None, bounds))
    assert ((bounds[0] <= found.coef_) & (found.coef_ <= bounds[1])).all()
    assert_allclose(found.predict_proba(X), free.predict_proba(X), atol=1e-6)


def test_bounds_that_put_the_empty_model_outside_the_domain(rng):
    """The first column alone spreads the risks over more than 0 to 1, and the second makes up for it."""
    x = rng.random(300)
    X, y = np.c_[x, x + 0.05 * rng.random(300)], 1.0 * (rng.random(300) < 0.3 + 0.4 * x)
    options = {"link": "identity", "l1_ratio": 1, "bounds": ([2, -np.inf], np.inf)}
    model = fg.GLM("binomial", alpha=0.01, **options).fit(X, y)
    case = Case(Loss("binomial", "identity"), X, y).having(alpha=0.01, l1_ratio=1, bounds=options["bounds"])
    assert case.objective().shortfall(model.coef_, model.intercept_).gap < 1e-8
    path = fg.regularization_path(X, y, "binomial", alphas=[0.1, 0.01], **options)
    assert_allclose(path.coefs[1], model.coef_, atol=1e-4)
    with pytest.raises(ValueError, match="bounds that keep it from a constant, give the alphas"):
        fg.regularization_path(X, y, "binomial", **options)
    with pytest.raises(ValueError, match="No coefficients were found within the bounds"):
        fg.GLM("binomial", "identity", bounds=(2, None)).fit(X, y)
