"""A tariff gives the model's predictions back, whichever levels are its base."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastglm as fg


@pytest.fixture
def policies(rng):
    n = 2000
    frame = pd.DataFrame({"age": rng.integers(18, 40, n), "value": rng.lognormal(size=n)})
    frame["area"] = pd.Categorical(
        rng.choice(["town", "city", "farm"], n, p=[0.2, 0.5, 0.3]), ["town", "city", "farm"]
    )
    frame["fuel"], frame["years"] = rng.choice(["diesel", "petrol"], n, p=[0.3, 0.7]), rng.uniform(0.5, 2, n)
    return frame.assign(
        claims=rng.poisson(frame.years * np.exp(0.3 * (frame.area == "city") - frame.age / 40))
    )


def prices(table, policies):
    relativity = table.set_index(["term", "level"]).relativity
    price = np.full(len(policies), relativity["intercept", "base"])
    for term, lines in table[1:].groupby("term"):
        if lines.level.tolist() == ["per unit"]:
            price *= lines.relativity.item() ** policies[term].to_numpy()
        else:
            price *= relativity[term][policies[term.split(":")].astype(str).agg(":".join, axis=1)].to_numpy()
    return price


@pytest.mark.parametrize("base", ["fitted", "heaviest"])
@pytest.mark.parametrize("alpha", [0, 0.01])
@pytest.mark.parametrize(
    "terms",
    ["area + fuel + value", "area * fuel + bs(age, df=4)", "0 + area:fuel + age:fuel", "age * area * fuel"],
)
def test_the_relativities_multiply_to_the_prediction(policies, terms, alpha, base):
    model = fg.GLM("poisson", alpha=alpha, formula=f"claims ~ {terms} + offset(log(years))").fit(policies)
    table = model.rating_table(policies, base=base)
    assert_allclose(prices(table, policies[:50]), model.predict(policies[:50].assign(years=1)))
    assert_allclose(table.groupby("term").exposure.sum(), policies.years.sum())
    assert (table[1:].query("is_base")[["relativity", "lower", "upper"]] == 1).all(axis=None)
    assert (table.query("~is_base").eval("lower < relativity < upper")).all()


def test_intervals_are_those_of_a_fit_with_that_base(policies):
    X, offset = policies[["area", "fuel", "value"]], np.log(policies.years)
    model = fg.GLM("poisson").fit(X, policies.claims, offset=offset)
    rebased = fg.GLM("poisson", categories=fg.Categories({"area": "city", "fuel": "petrol"}))
    expected = (
        rebased.fit(X, policies.claims, offset=offset).summary(X, policies.claims, offset=offset).ratios()
    )
    for data in (
        {"sample_weight": policies.years},
        {"offset": offset},
        {"offset": offset, "y": policies.claims},
    ):
        table = model.rating_table(X, base="heaviest", **data)
        assert table.level.tolist() == ["base", "town", "city", "farm", "diesel", "petrol", "per unit"]
        assert_allclose(table.iloc[[0, 1, 3, 4, 6], 2:5], expected, rtol=1e-5)
        assert_allclose(table.exposure[1:4], policies.groupby("area", observed=True).years.sum())
    assert rebased.rating_table(X, policies.years).equals(
        rebased.rating_table(X, policies.years, base="heaviest")
    )


def test_bands(policies):
    model = fg.GLM("poisson", formula="claims ~ cut(age, [17, 25, 30, Inf]) + log(value)").fit(policies)
    table = model.rating_table(pl.from_pandas(policies), n_bands=4, backend="polars").to_pandas()
    assert table.level[1:4].tolist() == ["(17, 25]", "(25, 30]", "(30, inf]"]
    assert_allclose(table.relativity[1:4], np.exp(np.r_[0, model.coef_[:2]]))
    means = policies.value.groupby(pd.qcut(policies.value, 4), observed=True).mean()
    assert table.exposure[4:].tolist() == [500] * 4
    assert_allclose(table.relativity[4:], (means / means.iloc[0]) ** model.coef_[2])


def test_an_array_under_the_identity_link(rng):
    X, y = rng.normal(size=(50, 2)), rng.normal(size=50)
    model = fg.LinearRegression().fit(X, y)
    table = model.rating_table(X, y=y, level=0.9)
    assert_allclose(
        table[["effect", "lower", "upper"]], model.summary(X, y).to_frame(0.9)[["estimate", "lower", "upper"]]
    )


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (fg.GLM(fg.Tweedie()), {}, "pass it as y="),
        (fg.GLM("poisson", alpha=0.01, l1_ratio=1), {}, "L1"),
        (fg.GLM("poisson"), {"offset": np.ones(2000)}, "pass it as offset="),
        (fg.GLM("poisson"), {"sample_weight": np.full(2000, 2)}, "not the training data"),
    ],
)
def test_a_warning_says_why_there_are_no_intervals(policies, model, data, message):
    model.fit(X := policies[["area"]], policies.claims, **data)
    with pytest.warns(UserWarning, match=message):
        table = model.rating_table(X)
    assert table.lower.isna().all() and table.equals(model.rating_table(X, level=None))


def test_a_cell_with_no_rows_has_no_interval(policies):
    policies = policies.query("area != 'farm' or fuel != 'petrol'")
    table = fg.GLM("poisson", formula="claims ~ area * fuel").fit(policies).rating_table(policies)
    assert table[table.lower.isna()][["level", "exposure"]].to_numpy().tolist() == [["farm:petrol", 0]]


def test_several_outputs_are_refused(policies):
    with pytest.raises(ValueError, match="one target or two classes"):
        fg.LogisticRegression(formula="area ~ age").fit(policies).rating_table(policies)


def test_hashed_levels_are_refused(policies):
    model = fg.GLM("poisson", alpha=0.1, categories=fg.Categories(hash_bits=4))
    with pytest.raises(ValueError, match="Hashed levels"):
        model.fit(X := policies[["fuel"]], policies.claims).rating_table(X)
