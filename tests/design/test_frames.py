"""Data frames: names, levels and missing values."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastglm as fg

LIBRARIES = {
    "pandas": pd.DataFrame,
    "pandas objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas on arrow": lambda columns: pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow"),
    "pandas categorical": lambda columns: pd.DataFrame(columns).astype({"town": "category"}),
    "polars": pl.DataFrame,
    "polars categorical": lambda columns: pl.DataFrame(columns).cast({"town": pl.Categorical}),
    "polars enum": lambda columns: pl.DataFrame(columns).cast({"town": pl.Enum(["a", "b", "c", "new", "z"])}),
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "arrow dictionary": lambda columns: pa.table(
        columns | {"town": pa.array(columns["town"]).dictionary_encode()}
    ),
}


@pytest.fixture(params=LIBRARIES)
def frame(request):
    return LIBRARIES[request.param]


@pytest.fixture
def columns(rng):
    return {
        "age": rng.integers(18, 80, 90).tolist(),
        "town": ["a", "b", "c"] * 30,
        "size": rng.random(90).tolist(),
        "new": (rng.random(90) < 0.5).tolist(),
    }


@pytest.fixture
def y(rng):
    return rng.poisson([1, 2, 5] * 30)


def one_hot(columns, levels):
    dummies = [[town == level for town in columns["town"]] for level in levels]
    return np.array([columns["age"], *dummies, columns["size"], columns["new"]], float).T


@pytest.mark.parametrize(
    ("alpha", "base", "levels"),
    [(0, {}, "bc"), (0.1, {}, "abc"), (0, {"town": "b"}, "ac"), (0.1, {"town": "c"}, "ab")],
)
def test_a_frame_equals_its_dummies(frame, columns, y, alpha, base, levels):
    model = fg.GLM("poisson", alpha=alpha, categories=fg.Categories(base)).fit(frame(columns), y)
    plain = fg.GLM("poisson", alpha=alpha).fit(one_hot(columns, levels), y)
    assert_allclose(model.coef_, plain.coef_, atol=1e-7)
    assert_allclose(model.predict(frame(columns)), plain.predict(one_hot(columns, levels)), 1e-7)
    assert list(model.coef_names_) == ["age", *(f"town[{level}]" for level in levels), "size", "new"]
    assert list(model.feature_names_in_) == list(columns)


def test_levels_and_columns_are_matched_by_name(frame, columns, y):
    model = fg.GLM("poisson").fit(pd.DataFrame(columns), y)
    some = {name: [columns[name][i] for i in (2, 1)] for name in reversed(columns)} | {"extra": [1, 2]}
    assert_allclose(model.predict(frame(some)), model.predict(pd.DataFrame(columns))[[2, 1]])
    del some["size"]
    with pytest.raises(ValueError, match="size"):
        model.predict(frame(some))


def test_float_columns_in_another_order(rng):
    X = pd.DataFrame(rng.random((20, 3)), columns=["a", "b", "c"])
    model = fg.LinearRegression().fit(X, X.a)
    assert_allclose(model.predict(X[["c", "a", "b"]]), X.a)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("town", "new", "'new'"),
        ("town", None, "missing"),
        ("size", None, "missing"),
        ("age", None, "missing"),
        ("new", None, "missing"),
    ],
)
def test_a_bad_value_names_its_column(frame, columns, y, name, value, cause):
    model = fg.GLM("poisson").fit(frame(columns), y)
    columns[name][5] = value
    for call in [model.predict] + [lambda X: model.fit(X, y)] * (value is None):
        with pytest.raises(ValueError, match=f"(?=.*'{name}')(?=.*{cause})"):
            call(frame(columns))


def test_missing_as_a_level_and_unseen_as_zero(frame, columns, y):
    columns["town"] = ["a", "b", None] * 30
    model = fg.GLM("poisson", categories=fg.Categories(missing="level", unseen="zero")).fit(frame(columns), y)
    plain = fg.GLM("poisson").fit(one_hot(columns, ["b", None]), y)
    columns["town"][1] = "new"
    assert "town[missing]" in model.coef_names_
    assert_allclose(model.predict(frame(columns)), plain.predict(one_hot(columns, ["b", None])), 1e-7)


def test_a_level_of_weight_zero_is_dropped(frame, columns, y):
    kept = np.array(columns["town"]) != "a"
    model = fg.GLM("poisson").fit(frame(columns), y, kept)
    assert_allclose(model.coef_, fg.GLM("poisson").fit(pd.DataFrame(columns)[kept], y[kept]).coef_, 1e-6)


def test_declared_order_sets_the_base(columns, y):
    X = pd.DataFrame({"town": pd.Categorical(columns["town"], ["unused", "c", "b", "a"]), "one": "same"})
    model = fg.GLM("poisson").fit(X, y)
    assert list(model.coef_names_) == ["town[b]", "town[a]"]
    assert np.exp(model.intercept_) == pytest.approx(y[2::3].mean())


def test_decimals_are_numbers(frame, columns, y):
    columns["size"] = [round(size, 3) for size in columns["size"]]
    exact = columns | {"size": [Decimal(f"{size:.3f}") for size in columns["size"]]}
    assert_allclose(fg.GLM().fit(frame(exact), y).coef_, fg.GLM().fit(frame(columns), y).coef_, 1e-9)


@pytest.mark.parametrize(
    "values",
    [
        ["1,5", "2,25", "3"],
        ["12", "n/a", "7"],
        ["1.5", "2", "3"],
        ["$4", "$5", "$6"],
        [1, "two", 3],
        pd.date_range("2020", periods=3),
    ],
)
def test_a_doubtful_column_is_refused_by_name(values):
    with pytest.raises(ValueError, match="'price'"):
        fg.GLM().fit(pd.DataFrame({"price": values}), [1, 2, 3])


def test_an_array_cannot_stand_for_levels(columns, y):
    with pytest.raises(ValueError, match="must be a frame"):
        fg.GLM().fit(pd.DataFrame(columns), y).predict(np.ones((2, 4)))
