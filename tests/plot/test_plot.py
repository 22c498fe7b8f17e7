"""What the plots draw, read back from the axes."""

import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import fastglm as fg


@pytest.fixture(autouse=True)
def no_display():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def line(rng, n=80):
    X = rng.uniform(0, 3, (n, 1))
    return X, 1 + 2 * X[:, 0] + rng.standard_normal(n)


def curves(ax):
    return {curve.get_label(): np.array(curve.get_data(), float) for curve in ax.lines}


def test_without_matplotlib_the_import_works_and_a_plot_says_what_to_install():
    program = (
        "import sys; sys.modules['matplotlib'] = None; import fastglm; print('ok'); fastglm.plot.sigmoid()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "ok\n" and "pip install matplotlib" in result.stderr


def test_formulas():
    _, ax = plt.subplots()
    assert fg.plot.sigmoid(ax=ax) is ax and len(plt.get_fignums()) == 1
    z, p = curves(ax)["logit"]
    assert_allclose(p, expit(z))
    margin, loss = curves(fg.plot.losses())["logistic"]
    assert_allclose(loss, -np.log2(expit(margin)))
    assert curves(fg.plot.losses("regression", delta=2))["Huber, delta = 2"][1, -1] == 4
    balls = curves(fg.plot.lp_balls([0, 0.5, 3, np.inf]))
    for p in 0.5, 3, np.inf:
        assert_allclose(np.linalg.norm(balls[f"p = {p}"], p, axis=0), 1)
    assert not balls["p = 0"].prod(axis=0).any() and balls["p = 0"].max() == 1


@pytest.mark.parametrize("band", ["mean", "observation"])
@pytest.mark.parametrize("store", [np.asarray, pd.DataFrame, lambda X: pl.DataFrame({"age": X[:, 0]})])
def test_a_pipeline_s_curve_and_band(rng, store, band):
    X, y = line(rng)
    model = make_pipeline(PolynomialFeatures(2, include_bias=False), fg.LinearRegression()).fit(store(X), y)
    ax = fg.plot.fitted_curve(model, store(X), y, band=band, level=0.8, cov_type="HC1")
    x, mean = ax.lines[0].get_data()
    assert_allclose(mean, np.polyval(np.polyfit(X[:, 0], y, 2), x))
    limits = model[-1].summary(np.c_[X, X**2], y, "HC1").predict_interval(np.c_[x, x**2], 0.8, band)
    assert_allclose(np.unique(ax.collections[1].get_paths()[0].vertices[:, 1]), np.unique(limits))


def test_a_model_with_no_summary_gets_no_band(rng):
    X, y = line(rng)
    for model in fg.Lasso(0.1).fit(X, y), fg.SGDRegressor().fit(X, y):
        assert len(fg.plot.fitted_curve(model, X, y).collections) == 1
        with pytest.raises(ValueError, match=r"mislead|band=None"):
            fg.plot.fitted_curve(model, X, y, band="mean")


@pytest.mark.parametrize("threshold", [0.5, 0.8])
def test_the_boundary_lies_where_the_prediction_changes(rng, threshold):
    X = rng.uniform(-2, 2, (300, 2))
    y = np.hypot(*X.T) + rng.normal(0, 0.3, 300) > 1.2
    model = make_pipeline(PolynomialFeatures(2), fg.LogisticRegression(threshold=threshold)).fit(X, y)
    boundary = fg.plot.decision_boundary(model, X, y).collections[1].get_paths()[0].vertices
    assert len(boundary) > 100
    assert_allclose(model.predict_proba(boundary)[:, 1], threshold, atol=1e-4 if threshold == 0.5 else 0.02)


def test_each_class_has_the_colour_of_its_region(rng):
    X = rng.standard_normal((90, 2))
    y = np.array(["a", "b", "c"])[np.digitize(X[:, 0], [-0.5, 0.5])]
    ax = fg.plot.decision_boundary(KNeighborsClassifier(1).fit(X, y), X[y != "a"], y[y != "a"])
    colours = ax.collections[-1].get_facecolor()[:, :3]
    for label, region in zip("bc", ax.collections[2:6:2], strict=True):
        assert (colours[y[y != "a"] == label] == region.get_facecolor()[0, :3]).all()


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_the_path_on_the_surface_is_the_history(rng, family):
    X, y = line(rng)
    y = y if family == "gaussian" else y > 4
    model = fg.GLM(family, alpha=0.1, solver="gd", learning_rate=0.2, max_iter=30, tol=None).fit(X, y)
    history = [model.intercept_history_, model.coef_history_[:, 0], model.loss_history_]
    assert_allclose(np.array(fg.plot.cost_surface(model, X, y).lines[0].get_data_3d())[:, 1:-1], history)
    ax = fg.plot.cost_contours(model, X, y)
    assert_allclose(curves(ax)["gradient descent"][:, 1:-1], history[:2])
    b, w = ax.collections[0].get_paths()[4].vertices.T
    z = b + X * w
    loss = (z - y[:, None]) ** 2 / 2 if family == "gaussian" else np.logaddexp(0, z) - y[:, None] * z
    assert_allclose(loss.mean(axis=0) + 0.05 * w**2, ax.collections[0].levels[4], 0.01)
    drawn = curves(fg.plot.learning_rates(model, X, y, [0.2, 50], 30))
    assert_allclose(drawn["0.2"][1, 1:], model.loss_history_)
    assert drawn["50 (diverges)"][1, -1] > drawn["0.2"][1, 0]


def test_learning_curve():
    ax = fg.plot.learning_curve([[10, 10, 1, 1, 0.1], [10, -10, 1, -1, 0.1]], window=2)
    assert_allclose(ax.lines[0].get_data(), [[0.5, 2.5, 4], [20, 0, -20]], atol=1e-12)


def test_residuals(rng):
    X, y = line(rng)
    y[17], weights = 30, np.arange(80) != 3
    model = fg.LinearRegression().fit(X, y, weights)
    found = model.diagnostics(X, y, sample_weight=weights)
    expected = {
        "fitted": found.pearson[weights],
        "qq": np.sort(found.studentized_external[weights]),
        "scale": abs(found.studentized[weights]) ** 0.5,
        "leverage": found.studentized[weights],
    }
    for kind, heights in expected.items():
        ax = fg.plot.residuals(model, X, y, kind, sample_weight=weights)
        assert_allclose(ax.collections[0].get_offsets()[:, 1], heights)
    assert ax.texts[0].get_text() == "17"


def test_a_large_scatter_is_thinned_and_keeps_its_outlier(rng):
    X, y = line(rng, 100_000)
    y[12345] = 20
    drawn = fg.plot.fitted_curve(fg.LinearRegression().fit(X, y), X, y).collections[0].get_offsets()
    assert 5000 < len(drawn) < 30_000 and drawn[:, 1].max() == 20


def test_coefficients(rng):
    X, y = rng.standard_normal((200, 3)) * [1, 0, 1], rng.random(200) < 0.5
    table = fg.LogisticRegression(alpha=0).fit(X, y).summary(X, y)
    ax = fg.plot.coefficients(table, level=0.9, ratios=True)
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 0], table.ratios(0.9)[[1, 3], 1:])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["x0", "x1 (not estimable)", "x2"]


def test_path_and_bias_variance(rng):
    X = rng.standard_normal((60, 14))
    y = 5 * X[:, 6] + rng.standard_normal(60)
    path = fg.regularization_path(X, y)
    ax = fg.plot.regularization_path(path)
    assert ax.get_legend().get_texts()[0].get_text() == "x6"
    assert_allclose(ax.lines[4].get_data(), [path.alphas, path.coefs[:, 6]])
    result = fg.bias_variance(fg.Ridge(), X, y, X, y, param_range=[100, 1, 10], n_rounds=3)
    assert_allclose(
        curves(fg.plot.bias_variance(result))["variance"], [[1, 10, 100], result.variance[[1, 2, 0]]]
    )
    bars = fg.plot.bias_variance(alone := fg.bias_variance(fg.Ridge(), X, y, X, y, n_rounds=3)).patches
    assert bars[2].get_height() == alone.error


def test_cross_validation(rng):
    X = rng.standard_normal((60, 5))
    y = X[:, 0] + rng.standard_normal(60)
    model = fg.ElasticNetCV(l1_ratio=[0.5, 1], alphas=12).fit(X, y)
    drawn = curves(fg.plot.cross_validation(model))
    assert_allclose(drawn["l1_ratio = 1"][:, ::-1], [model.alphas_[1], model.mse_path_[1].mean(axis=1)])
    assert drawn[f"chosen: alpha = {model.alpha_:.3g}"][0, 0] == model.alpha_
    for model, target in (
        (fg.RidgeCV(), y),
        (fg.LogisticRegressionCV(), y > 0),
        (fg.GLMCV(alphas=[1, 0, 0.1]), y),
    ):
        heights = fg.plot.cross_validation(model.fit(X, target)).lines[0].get_ydata()
        assert np.isclose(heights, abs(model.best_score_)).any()


def test_names_stay_text(rng):
    broken = r"$\nonsense{$"  # as a formula, it would fail when the figure is drawn
    X = pd.DataFrame(rng.standard_normal((60, 2)), columns=[broken, "_hidden"])
    y, one = pd.Series(rng.choice([broken, "_a"], 60), name=broken), X[[broken]]
    model, short = fg.LogisticRegression().fit(X, y), fg.LogisticRegression().fit(one, y)
    figure, panels = plt.subplots(5)
    fg.plot.decision_boundary(model, X, y, ax=panels[0])
    fg.plot.coefficients(model.summary(X, y), ax=panels[1])
    fg.plot.fitted_curve(short, one, y, label=broken, ax=panels[2])
    fg.plot.cost_contours(short, one, y, ax=panels[3])
    fg.plot.regularization_path(fg.regularization_path(X, X.sum(axis=1)), ax=panels[4])
    figure.draw_without_rendering()
    assert "_a" in [label.get_text() for label in panels[0].get_legend().get_texts()]


def test_bad_input_names_its_cause_and_opens_no_figure(rng):
    X, y = rng.standard_normal((30, 3)), rng.standard_normal(30)
    model = fg.LinearRegression().fit(X, y)
    for draw, cause in [
        (lambda: fg.plot.fitted_curve(model, X, y), "1 column"),
        (lambda: fg.plot.decision_boundary(model, X[:, :2], y), "classifier"),
        (lambda: fg.plot.cost_contours(model, X, y), "two coefficients"),
        (lambda: fg.plot.learning_rates(model, X, y, [-1]), "rates"),
        (lambda: fg.plot.residuals(model, X, y, "histogram"), "kind"),
        (lambda: fg.plot.coefficients(model), "summary"),
        (lambda: fg.plot.learning_curve([1, np.nan]), "NaN"),
    ]:
        with pytest.raises(ValueError, match=cause):
            draw()
    assert not plt.get_fignums()
