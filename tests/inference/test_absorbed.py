"""Summaries of the slopes beside absorbed factors, and clusters in two ways."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers.panels import dummies, workers_and_firms
from numpy.testing import assert_allclose

import fastglm as fg
from fastglm.inference import absorbed
from fastglm.solvers import costs

FORMULA = "a + b | worker + firm + year"


@pytest.fixture(params=[0, 1, 2, 3], ids=["whole", "thin-1", "thin-2", "thin-3"])
def each_way(request, monkeypatch):
    """With the whole information, and with one, two or three factors eliminated."""
    if count := request.param:
        monkeypatch.setattr(absorbed, "MANY_COLUMNS", 0)
        monkeypatch.setattr(costs, "elimination", lambda n_rows, n_factors, *_: abs(n_factors - count))


def sandwich(X, residuals, *ways):
    """Of least squares, with no correction for the sample's size."""
    bread = np.linalg.pinv(X)

    def part(labels):
        scores = pd.DataFrame(bread.T * residuals[:, None]).groupby(labels).sum().to_numpy()
        return scores.T @ scores

    return sum(map(part, ways)) - (part(list(ways)) if len(ways) == 2 else 0)


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1", "HC3", "cluster"])
@pytest.mark.parametrize(
    ("family", "alpha"), [("gaussian", 0), ("poisson", 0), ("gamma", 0), ("gamma", 0.01)]
)
def test_errors_are_those_of_the_dummies(rng, family, alpha, cov_type):
    frame, z = workers_and_firms(rng, 60, 12, n_islands=3)
    y, weights = 1 + rng.poisson(np.exp(z)), rng.integers(1, 3, len(z))
    options = {
        "groups": rng.integers(40, size=len(z)) if cov_type == "cluster" else None,
        "sample_weight": weights,
    }
    X = dummies(frame, not alpha)
    expected = fg.GLM(family, alpha=alpha).fit(X, y, weights).summary(X, y, cov_type, **options)
    table = (
        fg.GLM(family, alpha=alpha, formula=FORMULA)
        .fit(frame, y, weights)
        .summary(frame, y, cov_type, **options)
    )
    tol = 0.01 if alpha else 1e-5  # the degrees of freedom that a ridge leaves are an estimate
    assert table.names == ["a", "b"]
    assert_allclose(table.covariance, expected.covariance[1:3, 1:3], tol, 1e-9)
    for name in "df_residual", "deviance", "null_deviance", "aic", "adjusted_r_squared":
        assert getattr(table, name) == pytest.approx(getattr(expected, name), 10 * tol)
    assert table.test("a", "b").statistic == pytest.approx(expected.test("x0", "x1").statistic, tol)


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize(("by", "n_counted"), [(["worker"], 3 + 11 + 3), (["worker", "year"], 3 + 11)])
def test_factors_within_the_clusters_cost_no_freedom(rng, by, n_counted):
    frame, z = workers_and_firms(rng, 60, 12)
    model = fg.GLM(formula=FORMULA).fit(frame, y := rng.normal(z))
    ways, count = [frame[name].to_numpy() for name in by], frame[by].nunique().min()
    expected = sandwich(dummies(frame, False), y - model.predict(frame), *ways)[:2, :2]
    expected *= count / (count - 1) * (len(y) - 1) / (len(y) - n_counted)
    assert_allclose(model.summary(frame, y, "cluster", frame[by]).covariance, expected, 1e-5)


def test_two_ways_with_the_dummies_written_out(rng):
    frame, z = workers_and_firms(rng, 30, 6, years=12)
    X, y = dummies(frame), rng.normal(z)
    model, ways = fg.LinearRegression().fit(X, y), [frame.worker.to_numpy(), frame.year.to_numpy()]
    table = model.summary(X, y, "cluster", np.column_stack(ways))
    expected = sandwich(np.c_[np.ones(len(y)), X], y - model.predict(X), *ways).diagonal()
    assert_allclose(
        table.std_error[1:3] ** 2, expected[1:3] * 12 / 11 * (len(y) - 1) / table.df_residual, 1e-8
    )


@pytest.mark.parametrize("source", ["text", "polars", "dask"])
def test_two_ways_of_any_labels(rng, source):
    frame, z = workers_and_firms(rng, 60, 12, years=8)
    model = fg.GLM(formula=FORMULA).fit(frame, y := pd.Series(rng.normal(z)))
    expected = model.summary(frame, y, "cluster", np.c_[frame.firm, frame.year]).std_error
    groups = pd.DataFrame({"firm": "f" + frame.firm.astype(str), "year": frame.year.astype(float) / 2})
    if source == "polars":
        groups = pytest.importorskip("polars").DataFrame(groups.to_dict("list"))
    elif source == "dask":
        frame, y, groups = (
            pytest.importorskip("dask.dataframe").from_pandas(part, 3) for part in (frame, y, groups)
        )
    assert_allclose(model.summary(frame, y, "cluster", groups).std_error, expected, 1e-8)


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_a_slope_that_the_levels_explain_is_not_estimable(rng, cov_type):
    frame, z = workers_and_firms(rng, 60, 12)
    frame["age"], frame["zero"] = 20.0 + frame.worker.cat.codes % 9 + frame.year.cat.codes, 0.0
    y = rng.normal(z)
    expected = fg.GLM(formula=FORMULA).fit(frame, y).summary(frame, y, cov_type)
    table = fg.GLM(formula="age + zero + " + FORMULA).fit(frame, y).summary(frame, y, cov_type)
    assert table.df_residual == expected.df_residual
    assert_allclose(table.std_error, [np.nan, np.nan, *expected.std_error], 1e-6)
    assert "Cannot be estimated (constant or collinear columns): age, zero." in table.notes


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1", "cluster"])
def test_levels_of_zeros_leave_the_errors_right(rng, cov_type):
    frame, z = workers_and_firms(rng, 60, 12, years=8)
    kept = frame.worker.cat.codes % 5 > 0
    y = (1 + rng.poisson(np.exp(z))) * kept.to_numpy()

    def table(X, y):
        model = fg.GLM("poisson", formula=FORMULA).fit(X, y)
        return model.summary(X, y, cov_type, X.worker if cov_type == "cluster" else None)

    with pytest.warns(fg.SeparationWarning):
        whole = table(frame, y)
    expected = table(frame[kept], y[kept])
    assert_allclose([whole.estimate, whole.std_error], [expected.estimate, expected.std_error], 1e-5)
    assert (whole.n_observations, whole.df_residual) == (expected.n_observations, expected.df_residual)
    assert any(note.startswith("Left out: 96 observations") for note in whole.notes)


@pytest.mark.usefixtures("each_way")
def test_slopes_that_rest_on_too_little_have_no_error(rng):
    frame, z = workers_and_firms(rng, 60, 12, years=8)
    y = 1.0 + rng.poisson(np.exp(z))
    frame["treated"], frame["none"] = (frame.worker == 3) * (frame.index % 2.0), 1.0 * (frame.index % 37 == 1)
    y[frame.none > 0] = 0
    with pytest.warns(fg.SeparationWarning, match="'none'"):
        model = fg.GLM("poisson", formula="treated + none + " + FORMULA).fit(frame, y)
    assert model.summary(frame, y).estimable.tolist() == [True, False, True, True]
    errors = model.summary(frame, y, "cluster", frame.worker).std_error
    assert np.isnan(errors).tolist() == [True, True, False, False]


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_factors_alone(rng, cov_type):
    frame, z = workers_and_firms(rng, 60, 12)
    table = fg.GLM(formula="1 | worker + year").fit(frame, z).summary(frame, z, cov_type)
    assert (table.names, table.df_residual) == ([], 240 - 63)
    assert "Absorbed: worker, year" in repr(table)


def test_a_plain_frame_of_many_levels_absorbs_them(rng):
    frame, z = workers_and_firms(rng, 12_000, 600, n_islands=5)
    model = fg.LinearRegression().fit(frame, y := rng.normal(z))
    table = pickle.loads(pickle.dumps(model.summary(frame, y)))
    assert table.names == ["a", "b", "year[1]", "year[2]", "year[3]"]
    assert table.df_residual == len(y) - (12_000 + 600 - 5 + 5)
    assert table.column_tests["year"].df == 3
    with pytest.raises(ValueError, match="absorb=\\[\\]"):
        table.predict_interval(frame)
    with pytest.raises(ValueError, match="limit"):
        model.summary(frame, y, absorb=[])
    with pytest.raises(ValueError, match="'a', which is not among the factors"):
        model.summary(frame, y, absorb=["a"])
    with pytest.raises(ValueError, match="not the training data"):
        model.summary(frame, rng.normal(z))


def test_softmax(rng):
    frame, z = workers_and_firms(rng, 30, 6)
    model = fg.LogisticRegression().fit(frame, y := np.digitize(rng.logistic(z), [-1, 1]))
    table, whole = model.summary(frame, y, absorb=["worker", "firm", "year"]), model.summary(frame, y)
    assert_allclose(table.std_error, whole.to_frame().std_error[table.names])


def test_least_squares_recalls_the_covariance_that_its_fit_found(rng, monkeypatch, tmp_path):
    frame, z = workers_and_firms(rng, 3000, 30, n_islands=2)
    model = fg.GLM(formula=FORMULA).fit(frame, y := rng.normal(z))
    model.save(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(absorbed, "SchurFactor", None)
        table = fg.load(tmp_path / "model").summary(frame, y)
    alone = fg.GLM(formula="1 | worker + firm + year")
    within = np.column_stack([frame[name] - alone.fit(frame, frame[name]).predict(frame) for name in "ab"])
    assert table.df_residual == len(y) - (3000 + 30 - 2 + 3 + 2)
    assert_allclose(table.covariance, table.dispersion * np.linalg.inv(within.T @ within), 1e-6, 1e-12)
