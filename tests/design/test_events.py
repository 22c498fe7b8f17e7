"""A dict is a row, and a list of dicts a table."""

from collections import OrderedDict
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from helpers.frames import TABLES, rows_of
from helpers.models import MODELS, response
from numpy.testing import assert_allclose
from sklearn.base import clone

import fastglm as fg
from fastglm.design.schema.encoding import FewRows

OPTIONS = {
    "named": {"categories": fg.Categories(missing="level", unseen="zero", columns=["shop"])},
    "hashed": {"categories": fg.Categories(hash_bits=6, columns=["shop"])},
}


@pytest.fixture
def columns(rng):
    return {
        "town": ["a", "b", None] * 20,
        "price": [1.5, None, *rng.random(58).tolist()],
        "shop": rng.integers(4, size=60).tolist(),
        "count": rng.integers(9, size=60).tolist(),
        "new": [True, False] * 30,
    }


@pytest.fixture
def y(rng):
    return rng.integers(1, 4, 60)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_every_model_takes_dicts(model, options, columns, y):
    frame, rows = pd.DataFrame(columns), rows_of(columns)
    model = clone(model).set_params(missing_numbers="indicator", **OPTIONS[options])
    expected = response(model.fit(frame, y), frame)
    assert_allclose(response(model, rows), expected)
    assert_allclose(np.concatenate([response(model, row) for row in rows[:4]]), expected[:4])
    assert_allclose(response(model.fit(rows, y), frame), expected)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("kind", TABLES)
def test_one_row_takes_the_short_way_to_the_same_answer(kind, options, columns, y, monkeypatch):
    model = fg.LogisticRegression(missing_numbers="indicator", **OPTIONS[options]).fit(
        pd.DataFrame(columns), y
    )
    expected, table = model.predict_proba(pd.DataFrame(columns)), TABLES[kind](columns)
    monkeypatch.delattr("fastglm.model.open_table")
    for i in range(3):
        assert_allclose(model.predict_proba(table[i : i + 1]), expected[i : i + 1])


def test_a_few_rows_of_a_model_with_many_levels(rng):
    frame = pd.DataFrame({"user": pd.Categorical(np.arange(2000) % 1000), "x": rng.random(2000)})
    for formula in None, "user + x + offset(x)":
        model = fg.Ridge(formula=formula).fit(frame, rng.random(2000))
        assert_allclose(model.predict(frame[5:9]), model.predict(frame)[5:9])


def test_unusual_values_mean_what_they_do_in_a_frame(columns, y):
    model = fg.Ridge(missing_numbers="indicator", **OPTIONS["named"]).fit(pd.DataFrame(columns), y)
    row = rows_of(columns)[0]
    for one, other in [
        ({"price": Decimal("1.5"), "count": np.int8(3), "town": np.str_("a")}, {"count": 3}),
        ({"price": pd.NA, "town": pd.NA}, {"price": None, "town": None}),
        ({"price": np.float32("nan"), "town": np.nan}, {"price": None, "town": None}),
        ({"shop": 2.0, "unused": object()}, {"shop": 2}),
        ({"count": 10**30}, {"count": 1e30}),
        ({"town": "\ud800"}, {"town": "unseen"}),
    ]:
        assert_allclose(model.predict(row | one), model.predict(row | other))
    assert_allclose(model.predict(OrderedDict(row), offset=1), model.predict(row) + 1)
    assert_allclose(model.predict([row, {"shop": 1}])[1:], model.predict(dict.fromkeys(row) | {"shop": 1}))
    before = model.predict(row)
    model.coef_[-2] += 1  # new
    assert_allclose(model.predict(row), before + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"town": "c"}, "'town' has the level 'c'"),
        ({"town": None}, "'town' has a missing value"),
        ({"town": 3}, "'town' held text"),
        ({"town": ["a", "b"]}, "'town' holds lists"),
        ({"price": None}, "NaN.*'price'"),
        ({"price": np.inf}, "infinity.*'price'"),
        ({"price": "1.5"}, "'price' must hold numbers"),
        ({"price": 1j}, "'price' holds complex"),
        ({"price": 10**400}, "'price' holds int"),
        ({"price": np.datetime64("2020")}, "'price' holds datetime64"),
    ],
)
def test_a_bad_event_names_its_column(change, message):
    model = fg.Ridge().fit([{"town": "a", "price": 1}, {"town": "b", "price": 2}], [1, 2])
    with pytest.raises(ValueError, match=message):
        model.predict({"town": "a", "price": 1.0} | change)
    with pytest.raises(ValueError, match=r"lacks.*'price'"):
        model.predict({"town": "a"})


def test_an_event_that_is_still_in_use_is_not_written_over():
    model = fg.Ridge().fit([{"x": 1.0}, {"x": 2.0}], [1, 2])._fitted
    rows = [FewRows(model.schema.event({"x": x}), 1, None) for x in (3.0, 4.0)]
    assert [row.predictor(np.ones((1, 1)), np.zeros(1)).item() for row in rows] == [3, 4]


def test_a_model_with_no_names_refuses_a_dict():
    with pytest.raises(ValueError, match="without column names"):
        fg.Ridge().fit([[1, 2], [3, 5]], [1, 2]).predict({"b": 2, "a": 1})


def test_least_squares_learns_from_events(columns, y):
    model = fg.Ridge(missing_numbers="indicator", **OPTIONS["named"])
    expected = clone(model).fit(pd.DataFrame(columns), y)
    for row, target in zip(rows_of(columns)[:30], y, strict=False):
        model.partial_fit(row, target)
    model.partial_fit(rows_of(columns)[30:], y[30:])
    assert list(model.coef_names_) == list(expected.coef_names_)
    assert_allclose(model.coef_, expected.coef_)


FORMULAS = [
    "bs(price, df=5) + town * log(count + 1) + offset(sqrt(count))",
    "cr(price, df=4):C(shop) + poly(count, 2) + new + I(price**2 / 3)",
    "cut(count, c(0, 2, 5, 8)):town + C(shop, base=2) + price:count",
]


def formula_models():
    for formula in FORMULAS:
        yield from (kind(formula=formula) for kind in (fg.Ridge, fg.LogisticRegression, fg.SGDRegressor))
    yield fg.GLM("poisson", formula="s(price, k=4) + re(town) + count | shop")
    monotone = {"shop": "increasing", "price": "decreasing"}
    yield fg.GLM(alpha=1, formula="C(shop) + bs(price, df=4)", monotone=monotone)


@pytest.mark.parametrize("model", list(formula_models()), ids=str)
def test_one_row_of_a_formula_takes_the_short_way(model, columns, y, monkeypatch):
    columns["price"][1] = 0.7
    frame, rows = pd.DataFrame(columns), rows_of(columns)
    model.set_params(missing_numbers="indicator", categories=fg.Categories(missing="level"))
    expected = response(model.fit(frame, y), frame)
    odd = [rows[0] | {"price": price} for price in (None, np.nan, 40, Decimal(2))]
    assert_allclose(np.concatenate([response(model, row) for row in odd]), response(model, odd), 1e-9)
    monkeypatch.delattr("fastglm.model.open_table")
    assert_allclose(np.concatenate([response(model, row) for row in rows]), expected, 1e-9, 1e-12)
    assert_allclose(response(model, frame[3:4]), expected[3:4], 1e-9)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"count": 9}, "no band for 9"),
        ({"price": -1.0}, "not finite"),
        ({"price": np.inf}, "infinity"),
        ({"price": "2"}, "must hold numbers"),
        ({"town": "z"}, "did not have"),
        ({"town": ["a"]}, "holds lists"),
        ({"shop": 2.5}, "did not have"),
    ],
)
def test_one_row_of_a_formula_is_refused_as_a_frame_is(change, cause, columns, y):
    frame = pd.DataFrame(columns).fillna({"town": "c", "price": 1.0})
    model = fg.Ridge(formula="cut(count, c(0, 4, 8)):town + log(price):C(shop)").fit(frame, y)
    with pytest.raises(ValueError, match=cause):
        model.predict(rows_of(columns)[0] | change)


def test_one_row_of_a_formula_after_a_stream_has_added_levels(rng):
    frame = pd.DataFrame({"site": np.repeat(list("dbca"), 9), "id": np.arange(36) // 7, "x": rng.random(36)})
    model = fg.SGDRegressor(formula="site + C(id):site + bs(x, df=4)")
    for first in range(0, 36, 9):
        model.partial_fit(frame[first : first + 9], rng.random(9))
    assert_allclose([model.predict(row)[0] for row in frame.to_dict("records")], model.predict(frame), 1e-9)
