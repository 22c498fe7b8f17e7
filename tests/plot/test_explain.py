"""Plots of a model's terms, and of its predictions beside the outcomes."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

import fastglm as fg


@pytest.fixture(autouse=True)
def no_display():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame({"x": rng.uniform(0, 3, 600), "g": rng.choice(["$a$", "_b", "c"], 600)})
    frame["u"], frame["t"] = rng.normal(size=600), rng.uniform(0.5, 2, 600)
    return frame.assign(y=rng.poisson(frame.t * np.exp(np.sin(frame.x) + 0.4 * (frame.g == "c"))))


def test_a_curve_is_centred_and_a_factor_is_against_its_base(frame):
    model = fg.GLM("poisson", formula="y ~ bs(x, df=5) + g + u + offset(log(t))").fit(frame)
    curve, factor, line = fg.plot.effects(model, frame)
    x, ratios = curve.lines[0].get_data()
    others = {"g": "c", "u": 0.0, "t": 1.0}
    mean = np.average(np.log(model.predict(frame.assign(**others))), weights=frame.t)
    assert_allclose(np.log(ratios), np.log(model.predict(pd.DataFrame({"x": x} | others))) - mean, atol=1e-9)
    table = model.summary(frame)
    assert_allclose(factor.lines[0].get_ydata(), np.r_[1, table.ratios()[6:8, 0]])
    assert_allclose([bar[:, 1] for bar in factor.collections[0].get_segments()][1:], table.ratios()[6:8, 1:])
    assert [label.get_text() for label in factor.get_xticklabels()] == [r"\$a\$", "_b", "c"]
    reach = frame.u.max() - np.average(frame.u, weights=frame.t)
    band = line.collections[0].get_paths()[0].vertices
    assert_allclose(np.unique(np.log(band[band[:, 0] == frame.u.max(), 1])), reach * table.conf_int()[8])
    curve.figure.canvas.draw()


def test_an_interaction_has_a_curve_for_each_level(frame):
    model = fg.LinearRegression(formula="y ~ g * x + u").fit(frame)
    assert len(fg.plot.effects(model, frame)) == 2
    ax = fg.plot.effects(model, frame, terms="g:x")
    mean = model.predict(frame.assign(u=0)).mean()
    for line, level in zip(ax.lines, ["$a$", "_b", "c"], strict=False):
        x, effects = line.get_data()
        assert_allclose(effects, model.predict(pd.DataFrame({"x": x, "g": level, "u": 0})) - mean)
    assert len(ax.get_legend().get_texts()) == 3


def test_frames_and_arrays_need_no_formula(frame):
    X = frame[["x", "g"]]
    assert len(fg.plot.effects(fg.GLM("poisson").fit(X, frame.y), pl.from_pandas(X), frame.y)) == 2
    lasso = fg.Lasso(0.01).fit(X := frame[["x", "u"]].to_numpy(), frame.y)
    x, effects = fg.plot.effects(lasso, X, terms="x0").lines[0].get_data()
    assert_allclose(effects, lasso.coef_[0] * (x - frame.x.mean()))
    with pytest.raises(ValueError, match="no column 'x7'"):
        fg.plot.effects(lasso, X, terms=["x7"])


def test_lift_has_bins_of_equal_exposure(frame):
    model = fg.GLM("poisson", formula="y ~ bs(x, df=5) + offset(log(t))").fit(frame)
    actual, expected = (line.get_ydata() for line in fg.plot.lift(model, frame, n_bins=4).lines)
    ranked = frame.assign(mean=model.predict(frame)).sort_values("mean", key=lambda mean: mean / frame.t)
    sums = ranked.groupby((4 * ranked.t.cumsum() / ranked.t.sum()).astype(int).clip(upper=3))[
        ["y", "mean", "t"]
    ].sum()
    assert_allclose([actual, expected], [sums.y / sums.t, sums["mean"] / sums.t])


def test_the_three_ways_to_give_exposure_agree(frame):
    X, offset, rate = frame[["g"]], np.log(frame.t), frame.y / frame.t
    ways = [
        (fg.GLM("poisson", formula="y ~ g + offset(log(t))").fit(frame), frame, None, {}),
        (fg.GLM("poisson").fit(X, frame.y, offset=offset), X, frame.y, {"offset": offset}),
        (fg.GLM("poisson").fit(X, rate, frame.t), X, rate, {"sample_weight": frame.t}),
    ]
    for plot in fg.plot.lift, fg.plot.lorenz_curve:
        first, *others = (plot(*data, **options).lines[0].get_xydata() for *data, options in ways)
        assert len(first) <= 4
        assert_allclose(others, [first, first])
    with pytest.raises(ValueError, match="fitted with an offset"):
        fg.plot.lift(*ways[1][:3])


def test_gini_follows_the_area_under_the_roc_curve(frame):
    X, y = frame[["x"]].round(), np.where(frame.y > 2, "yes", "no")
    model = make_pipeline(fg.LogisticRegression()).fit(X, y)
    gini = (2 * roc_auc_score(y, model.predict_proba(X)[:, 1]) - 1) * np.mean(y == "no")
    assert fg.plot.lorenz_curve(model, X, y, label="_m").lines[0].get_label() == f"Gini {gini:.3f}: _m"
    with pytest.raises(ValueError, match="never negative"):
        fg.plot.lorenz_curve(fg.Ridge().fit(X, frame.u), X, frame.u)


def test_actual_against_expected_by_any_column(frame):
    model = fg.GLM("poisson", formula="y ~ x + offset(log(t))").fit(frame)
    frame["k"] = frame.u.round().where(frame.u < 2)
    for by, key in (
        ("g", "g"),
        (1, "g"),
        (frame.g.to_numpy(), "g"),
        ("k", "k"),
        (pl.from_pandas(frame.k), "k"),
    ):
        ax = fg.plot.actual_vs_expected(model, frame, by=by)
        sums = frame.assign(mean=model.predict(frame)).groupby(key, dropna=False)[["y", "mean", "t"]].sum()
        assert_allclose([line.get_ydata() for line in ax.lines], [sums.y / sums.t, sums["mean"] / sums.t])
        assert_allclose([bar.get_height() for bar in ax.patches], sums.t / sums.t.max() / 4)
    assert ax.get_xticklabels()[-1].get_text() == "missing"
    assert len(fg.plot.actual_vs_expected(model, frame, by="x", n_bins=5).patches) == 5
    with pytest.raises(ValueError, match="no column 'z'"):
        fg.plot.actual_vs_expected(model, frame, by="z")
