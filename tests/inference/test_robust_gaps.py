"""A robust error that the data cannot give is NaN, with a note. In these tables y is pure noise."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import fastglm as fg


def lacking(table):
    return [name for name, error in zip(table.names, table.std_error, strict=True) if np.isnan(error)]


def states(rng, n_states=6):
    return pd.DataFrame(
        {"x": rng.normal(3, 1, 20 * n_states), "state": np.repeat(range(n_states), 20).astype(str)}
    )


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3"])
@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
@pytest.mark.parametrize(
    ("lone", "expected"), [("z", ["site[z]"]), ("a", ["intercept", "site[b]", "site[c]"])]
)
def test_a_level_with_one_row(rng, family, cov_type, lone, expected):
    X = pd.DataFrame({"x": rng.normal(size=61), "site": ["b", "c"] * 30 + [lone]})
    y = 1.0 + rng.poisson(4, 61)
    table = fg.GLM(family).fit(X, y).summary(X, y, cov_type)
    assert lacking(table) == expected and table.estimable.all()
    assert "leverage 1" in table.notes[-1] and expected[-1] in table.notes[-1]
    assert np.isnan(table.test("site").p_value) and table.test("site[b] = site[c]").p_value > 0
    assert np.isnan(table.predict_interval(X)).any(axis=1).tolist() == [False] * 60 + [True]
    without = fg.GLM(family).fit(X[:60], y[:60]).summary(X[:60], y[:60], cov_type)
    assert table.std_error[1] == pytest.approx(without.std_error[1], rel=0.02 if cov_type == "HC1" else 1e-5)


@pytest.mark.parametrize("model", [fg.LinearRegression(), fg.GLM("poisson"), fg.LogisticRegression(alpha=0)])
def test_the_dummies_of_the_clusters(rng, model):
    X = states(rng)
    y = rng.integers(0, 3, len(X))
    table = model.fit(X, y).summary(X, y, "cluster", X.state)
    assert set(table.names) - set(lacking(table)) in ({"x"}, {"1: x", "2: x"})
    assert np.isnan(table.column_tests["state"].p_value) and "single cluster" in table.notes[-1]


def test_gaps_are_found_across_partitions(rng):
    X, y = states(rng).assign(first=np.arange(120) == 0), pd.Series(rng.normal(size=120))
    X["state"] = "s" + X.state
    model, parts = fg.LinearRegression().fit(X, y), (dd.from_pandas(X, 4), dd.from_pandas(y, 4))
    assert lacking(model.summary(*parts, "HC1")) == ["first"]
    assert lacking(model.summary(*parts, "cluster", parts[0].state)) == lacking(
        model.summary(X, y, "cluster", X.state)
    )


def test_one_treated_cluster_has_no_error_and_two_have(rng):
    X, y = states(rng, 8), rng.normal(size=160)
    for treated, expected in (["0"], ["treated"]), (["0", "5"], []):
        own = X[["x"]].assign(treated=X.state.isin(treated))
        assert lacking(fg.LinearRegression().fit(own, y).summary(own, y, "cluster", X.state)) == expected


def test_fewer_clusters_than_columns_keep_their_errors_but_have_no_joint_test(rng):
    groups = np.arange(200) % 4
    X, y = np.c_[rng.normal(size=(200, 6)), groups], rng.poisson(2, 200)
    table = fg.GLM("poisson").fit(X, y).summary(X, y, "cluster", groups)
    peer = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit(
        cov_type="cluster", cov_kwds={"groups": groups}
    )
    assert_allclose(table.std_error, peer.bse, rtol=1e-5)
    assert table.test("x0", "x1", "x2").p_value > 0 and np.isnan(table.test("x0", "x1", "x2", "x3").p_value)


def test_levels_whose_rows_all_agree(rng):
    X, y = pd.DataFrame({"kind": list("abc") * 20}), rng.normal(size=60)
    y[X.kind == "a"], y[X.kind == "b"] = 1, 2
    assert lacking(fg.LinearRegression().fit(X, y).summary(X, y, "HC1")) == ["intercept", "kind[b]"]


def test_a_ridge_that_holds_the_clusters_dummies_leaves_no_gap(rng):
    X, y = states(rng), rng.normal(size=120)
    assert not lacking(fg.Ridge(alpha=10).fit(X, y).summary(X, y, "cluster", X.state))
