"""Summaries of awkward data, refusals, and how a table is shown."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers.storages import STORAGES, patchy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import fastglm as fg

COV_TYPES = ["nonrobust", "HC1", "HC3", "cluster"]
MODELS = {
    "least squares": fg.LinearRegression,
    "poisson": lambda: fg.GLM("poisson"),
    "huber": lambda: fg.GLM(fg.Huber(1.0), tol=1e-14),
    "softmax": lambda: fg.LogisticRegression(alpha=0),
}


def sample(rng, n=150):
    X = patchy(rng, n, 3)
    return X, np.digitize(X[:, 0] + rng.logistic(size=n), [-0.7, 0.7])


def summarize(model, X, y, cov_type="nonrobust", groups=None, **data):
    groups = np.arange(len(y)) % 25 if groups is None else groups
    return model.fit(X, y, **data).summary(X, y, cov_type, groups if cov_type == "cluster" else None, **data)


@pytest.mark.parametrize("storage", STORAGES)
def test_every_storage_gives_the_same_table(rng, storage):
    X, y = sample(rng)
    for model, cov_type in [("poisson", "HC3"), ("poisson", "cluster"), ("softmax", "HC2")]:
        tables = [summarize(MODELS[model](), data, y, cov_type) for data in (X, STORAGES[storage](X))]
        assert_allclose(tables[1].std_error, tables[0].std_error, 1e-7)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("model", MODELS)
def test_a_frequency_is_that_many_copies(rng, model, cov_type):
    X, y = sample(rng)
    weights, groups = rng.integers(0, 4, len(y)), np.arange(len(y)) // 2
    weighted = summarize(MODELS[model](), X, y, cov_type, groups, sample_weight=weights)
    X, y, groups = (np.repeat(values, weights, axis=0) for values in (X, y, groups))
    repeated = summarize(MODELS[model](), X, y, cov_type, groups)
    for name in "covariance", "p_value", "aic", "bic", "null_deviance", "df_residual", "dispersion":
        assert_allclose(getattr(weighted, name), getattr(repeated, name), 1e-5, err_msg=name)
    assert "frequencies" in str(weighted)


def test_a_level_that_has_only_rows_of_weight_zero(rng):
    X, y = pd.DataFrame({"kind": ["rare"] + ["a", "b"] * 20}), rng.standard_normal(41)
    table = summarize(fg.LinearRegression(), X, y, sample_weight=np.arange(41) > 0)
    assert_allclose(table.std_error, summarize(fg.LinearRegression(), X[1:], y[1:]).std_error)


@given(st.integers(-30, 30), st.integers(-30, 30), st.sampled_from([0, 1e3, 1e7]), st.sampled_from(COV_TYPES))
def test_units_change_no_test(x_power, y_power, shift, cov_type):
    X, y = sample(np.random.default_rng(0))
    plain = summarize(fg.LinearRegression(), X, y, cov_type)
    scaled = summarize(
        fg.LinearRegression(), (X + shift) * [10.0**x_power, 1, 1], y * 10.0**y_power, cov_type
    )
    assert_allclose(scaled.statistic[1:], plain.statistic[1:], 1e-6)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("extra", "marked"),
    [
        (lambda X: 0 * X[:, 0], ["x4"]),
        (lambda X: 0 * X[:, 0] + 0.1, ["intercept", "x4"]),
        (lambda X: 3 * X[:, 1], ["x1", "x4"]),
        (lambda X: 1 - X[:, 3], ["intercept", "x3", "x4"]),
    ],
    ids=["zero", "constant", "duplicate", "all dummies"],
)
def test_collinear_columns_are_marked_and_the_rest_is_right(rng, model, cov_type, extra, marked):
    X, y = sample(rng)
    X = np.c_[X + 5, rng.random(len(y)) < 0.4]
    plain = summarize(MODELS[model](), X, y, cov_type).to_frame()
    table = summarize(MODELS[model](), np.c_[X, extra(X)], y, cov_type)
    assert_array_equal(~table.estimable, [name.split(": ")[-1] in marked for name in table.names])
    assert np.isfinite(table.estimate).all()
    frame = table.to_frame().dropna()
    assert_allclose(frame, plain.loc[frame.index], 1e-5)
    assert len(frame) == table.estimable.sum()
    assert "collinear" in table.notes[-1]
    limits = table.predict_interval(np.c_[X[:2], extra(X)[:2] + np.array([0, 1])])
    assert np.isfinite(limits[0]).all() and np.isnan(limits[1]).all()


def test_a_column_nested_in_another_is_tested_on_what_it_adds(rng):
    X = pd.DataFrame({"town": rng.choice(list("abcd"), 90)}).assign(north=lambda X: X.town < "c")
    y = rng.standard_normal(90)
    full, reduced = (summarize(fg.LinearRegression(), part, y) for part in (X, X[["north"]]))
    expected = (reduced.deviance - full.deviance) / 2 / full.dispersion
    assert full.test("town")[:2] == pytest.approx((expected, 2))
    assert full.test("north").df == 0


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("empty", ["a", "c"])
def test_separation_is_marked_and_the_rest_is_right(rng, family, empty):
    X = pd.DataFrame({"age": rng.normal(40, 9, 300), "kind": rng.choice(list("abc"), 300)})
    y, others = (rng.random(300) < 0.5) * (X.kind != empty), X.kind != empty
    with pytest.warns(fg.SeparationWarning):
        table = summarize(fg.GLM(family), X, y)
    assert table.estimable.tolist() == (
        [True, True, True, False] if empty == "c" else [False, True, False, False]
    )
    assert table.std_error[1] == pytest.approx(summarize(fg.GLM(family), X[others], y[others]).std_error[1])
    assert "separation" in table.notes[-1] and "kind[c]" in table.notes[-1]


def test_one_separated_class_does_not_mark_the_others(rng):
    X, y = sample(rng)
    X[y == 2, 1] += 20
    with pytest.warns(fg.SeparationWarning):
        model = fg.LogisticRegression(alpha=0, multi_class="ovr").fit(X, y)
    assert model.summary(X, y, target=0).estimable.all() and not model.summary(X, y, target=2).estimable.any()


def test_complete_separation_leaves_nothing_to_estimate(rng):
    X = rng.standard_normal((50, 2))
    with pytest.warns(fg.SeparationWarning):
        table = summarize(fg.LogisticRegression(alpha=0), X, X[:, 0] > 0)
    assert np.isnan(table.p_value).all()


@pytest.mark.parametrize("cov_type", COV_TYPES[:3])
@pytest.mark.parametrize("shape", [(1, 2), (3, 2), (4, 9)])
def test_no_residual_degrees_of_freedom(rng, shape, cov_type):
    table = summarize(
        fg.LinearRegression(), rng.standard_normal(shape), rng.standard_normal(shape[0]), cov_type
    )
    assert table.df_residual == 0 and np.isnan(table.std_error).all()
    assert "No degrees of freedom" in str(table)


def test_a_perfect_poisson_fit():
    X = np.arange(5.0)[:, None]
    assert summarize(fg.GLM("poisson"), X, 2 ** X[:, 0]).estimable.all()


@pytest.mark.parametrize("model", MODELS)
def test_other_data_are_refused(rng, model):
    (X, y), (other_X, other_y) = sample(rng), sample(rng)
    fitted = MODELS[model]().fit(X, y)
    changes = [
        {"X": X[:-1], "y": y[:-1]},
        {"X": other_X, "y": other_y},
        {"X": X[::-1]},
        {"X": X[:, ::-1]},
        {"X": X * 1.1},
        {"sample_weight": 2},
        {"sample_weight": np.tile([0.5, 1.5], 75)},
        {"offset": rng.normal(0, 0.1, (150, 3) if model == "softmax" else 150)},
    ]
    for change in changes:
        for method in fitted.summary, fitted.diagnostics:
            with pytest.raises(ValueError, match="not the training data"):
                method(**{"X": X, "y": y} | change)


def test_a_fit_that_stopped_short_is_refused_and_a_finished_descent_is_not(rng):
    X, y = sample(rng)
    with pytest.warns(ConvergenceWarning):
        model = fg.GLM(solver="gd", max_iter=2).fit(X, y)
    with pytest.raises(ValueError, match="did not converge"):
        model.summary(X, y)
    assert_allclose(summarize(fg.GLM(solver="gd"), X, y).std_error, summarize(fg.GLM(), X, y).std_error, 1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cov_type": "HC4"}, "cov_type must be"),
        ({"cov_type": "cluster"}, "together"),
        ({"groups": np.arange(150)}, "together"),
        ({"cov_type": "cluster", "groups": [1, 2]}, "one label for each"),
        ({"cov_type": "cluster", "groups": np.ones(150)}, "single group"),
        ({"cov_type": "cluster", "groups": [np.nan, 1] * 75}, "missing"),
        ({"cov_type": "cluster", "groups": [None, "a"] * 75}, "missing"),
        ({"weight_type": "analytic"}, "weight_type"),
        ({"dispersion": 0}, "dispersion"),
        ({"target": 1}, "target"),
        ({"X": np.full((150, 3), np.nan)}, "NaN"),
        ({"y": np.zeros((150, 2))}, "other classes or columns"),
    ],
)
def test_bad_arguments_name_their_cause(rng, options, cause):
    X, y = sample(rng)
    with pytest.raises(ValueError, match=cause):
        fg.LinearRegression().fit(X, y).summary(**{"X": X, "y": y} | options)


@pytest.mark.parametrize(
    "model",
    [
        fg.Lasso(0.01),
        fg.GLM(alpha=0.01, penalty=fg.Lp(0.5)),
        fg.LogisticRegression(l1_ratio=0.5),
        fg.Ridge(positive=True),
    ],
)
def test_p_values_are_refused_after_a_fit_that_selects(rng, model):
    with pytest.raises(ValueError, match=r"would mislead.*Choose the columns on one part"):
        summarize(model, *sample(rng))


def test_other_spellings_of_ridge_and_of_no_penalty(rng):
    X, y = sample(rng)
    ridge, plain = summarize(fg.Ridge(30), X, y), summarize(fg.LinearRegression(), X, y)
    assert_allclose(summarize(fg.GLM(alpha=0.1, penalty=fg.Lp(2)), X, y).covariance, ridge.covariance)
    assert_allclose(summarize(fg.GLM(alpha=0.1, penalty_factor=[2, 2, 2]), X, y).covariance, ridge.covariance)
    assert_allclose(summarize(fg.Lasso(0), X, y).covariance, plain.covariance)


def test_a_cross_validated_ridge_has_the_table_of_its_choice(rng):
    X, y = sample(rng)
    for chooser, kind in (
        (fg.RidgeCV(), fg.Ridge),
        (fg.GLMCV(alphas=5), fg.GLM),
        (fg.LogisticRegressionCV(), fg.LogisticRegression),
    ):
        table = summarize(chooser, X, y)
        assert_allclose(table.std_error, summarize(kind(alpha=chooser.alpha_), X, y).std_error, 1e-6)
    Y = np.c_[y, rng.standard_normal(len(y))]
    each = fg.RidgeCV([0.1, 1e3], alpha_per_target=True).fit(X, Y)
    for k, alpha in enumerate(each.alpha_):
        assert_allclose(
            each.summary(X, Y, target=k).std_error, summarize(fg.Ridge(alpha), X, Y[:, k]).std_error
        )


@pytest.mark.parametrize("cov_type", COV_TYPES)
def test_nearly_collinear_columns_keep_their_digits(rng, cov_type):
    X, y = sample(rng)
    plain = summarize(fg.LinearRegression(), X, y, cov_type)
    close = summarize(fg.LinearRegression(), np.c_[X[:, :2], X[:, 1] + 1e-7 * X[:, 2]], y, cov_type)
    assert_allclose(close.statistic[[0, 1, 3]], plain.statistic[[0, 1, 3]], 1e-6)
    assert close.test("x1", "x2") == pytest.approx(plain.test("x1", "x2"), rel=1e-6)


def test_too_few_clusters_for_a_joint_test(rng):
    table = summarize(fg.LinearRegression(), *sample(rng), "cluster", np.arange(150) % 3)
    assert np.isfinite(table.test("x0", "x1").p_value) and np.isnan(table.test("x0", "x1", "x2").p_value)


def test_before_fit():
    with pytest.raises(NotFittedError):
        fg.GLM().summary([[1.0]], [1.0])


def test_one_of_several_targets(rng):
    X, y = sample(rng)
    Y, model = np.c_[y, X[:, 1] ** 2], fg.Ridge([30, 2])
    with pytest.raises(ValueError, match="Choose one with target="):
        summarize(model, X, Y)
    assert_allclose(model.summary(X, Y, target=1).std_error, summarize(fg.Ridge(2), X, Y[:, 1]).std_error)
    table = fg.LogisticRegression(multi_class="ovr").fit(X, y + 5).summary(X, y + 5, target=7)
    assert_allclose(table.std_error, summarize(fg.LogisticRegression(), X, y == 2).std_error)


def test_a_table_pickles_and_outlives_its_model(rng):
    X, y = sample(rng, 2000)
    table = summarize(model := fg.GLM("poisson"), X, y, "cluster")
    limits = table.predict_interval(X)
    model.coef_[:] = 0
    saved = pickle.dumps(table)
    assert len(saved) < 5000
    assert_array_equal(pickle.loads(saved).predict_interval(X), limits)


def test_names_stay_text(rng):
    X = pd.DataFrame({"<b>&\x1b[2J": rng.choice(["<script>", "</td>\n", "0"], 60)})
    table = summarize(fg.LogisticRegression(), X, rng.choice(["<i>", "<u>", "<s>"], 60))
    html, text = table._repr_html_(), str(table)
    assert "&lt;script&gt;" in html and not any(tag in html for tag in ("<script", "<i>", "<u>", "<b>&"))
    assert "<u>: <b>&\\x1b[2J[</td>\\n]" in text and "\x1b" not in text


@pytest.mark.parametrize("backend", ["pandas", "polars", "pyarrow"])
def test_frames(rng, backend):
    table = summarize(fg.GLM("poisson"), *sample(rng))
    frame = table.to_frame(0.9, backend)
    assert type(frame).__module__.startswith(backend)
    assert_array_equal(frame["upper"], table.conf_int(0.9)[:, 1])
    assert_array_equal(frame.index if backend == "pandas" else frame["name"], table.names)


@pytest.mark.parametrize(
    ("family", "y", "weights", "expected"),
    [
        ("gaussian", [0.5, 0, 1, 0], [1, 2, 3, 4], "frequency"),
        ("gaussian", [0.5, 0, 1, 0], [1, 2, 3, 0.5], "precision"),
        ("binomial", [1, 0, 1, 0], [1, 2, 3, 4], "frequency"),
        ("binomial", [1, 0.5, 1, 0], [1, 2, 3, 4], "precision"),
        ("binomial", [1, 0.5, 0, 1], [1, 0, 3, 4], "frequency"),
    ],
)
def test_fractions_and_trials_are_precisions_by_default(family, y, weights, expected):
    X = np.arange(4.0)[:, None]
    table = fg.GLM(family).fit(X, y, weights).summary(X, y, sample_weight=weights)
    assert table.weight_type == expected
    assert table.n_observations == (sum(weights) if expected == "frequency" else 4)


def test_the_modelled_class_is_named(rng):
    X, y = rng.normal(size=(90, 1)), np.array(["ill", "sound", "unknown"] * 30)
    assert "class sound, against the class ill" in " ".join(
        summarize(fg.LogisticRegression(), X, np.where(y == "ill", y, "sound")).notes
    )
    table = fg.LogisticRegression(multi_class="ovr").fit(X, y).summary(X, y, target="ill")
    assert "class ill, against all others" in " ".join(table.notes)


def test_parameters_that_are_set_after_the_fit_change_nothing(rng):
    X, y = rng.normal(size=(90, 2)), rng.integers(0, 2, 90)
    changes = [
        (fg.GLM("binomial"), {"family": "gamma", "link": "log", "alpha": 3, "l1_ratio": 1, "tol": "bad"}),
        (fg.LogisticRegression(class_weight={0: 2}), {"class_weight": None, "fit_intercept": False}),
        (fg.Ridge(), {"alpha": 50, "positive": True}),
    ]
    for model, parameters in changes:
        before = str(model.fit(X, y).summary(X, y))
        assert str(model.set_params(**parameters).summary(X, y)) == before
