"""X, y, weights, offsets and groups stay paired, or the call is refused."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold

import fastglm as fg

KEYS = pd.DataFrame({"key": range(20), "other": 1.0})
SHUFFLES = {
    "set_index": lambda frame: frame.set_index("key"),
    "merge": lambda frame: frame.merge(dd.from_pandas(KEYS, 2), on="key", broadcast=False),
    "shuffle and filter": lambda frame: frame.shuffle("key").query("x < 9"),
}


@pytest.fixture
def table(rng):
    x, offset = rng.normal(size=(2, 600))
    return pd.DataFrame(
        {
            "x": x,
            "town": rng.choice(["a", "b"], 600),
            "y": rng.poisson(np.exp(x / 2 + offset)),
            "weight": rng.integers(1, 4, 600),
            "offset": offset,
            "key": rng.integers(20, size=600),
        }
    )


def arguments(frame):
    return frame[["x", "town"]], frame.y, frame.weight, frame.offset


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_columns_of_a_shuffled_dask_frame(table, shuffle):
    frame = SHUFFLES[shuffle](dd.from_pandas(table, 3))
    model, expected = fg.GLM("poisson").fit(*arguments(frame)), fg.GLM("poisson").fit(*arguments(table))
    assert_allclose(model.coef_, expected.coef_, 1e-6)
    assert model.score(*arguments(frame)) == pytest.approx(expected.score(*arguments(table)))


def test_rows_that_were_shuffled_apart_are_refused(table):
    whole = dd.from_pandas(table, 4)
    frame = whole.shuffle("key")
    for X, y in (
        (frame[["x"]].values, frame.y.values),
        (frame[["x"]], whole.y),
        (frame[["x"]], table.y.to_numpy()),
    ):
        with pytest.raises(ValueError, match="one shuffle or merge"):
            fg.Ridge().fit(X, y)
    kept = frame.persist()
    assert_allclose(
        fg.Ridge().fit(kept[["x"]].values, kept.y.values).coef_, fg.Ridge().fit(table[["x"]], table.y).coef_
    )


def test_a_shuffled_frame_that_changes_is_refused(table):
    frame = dd.from_pandas(table, 4).shuffle("key")
    y = frame.y.map_partitions(lambda part: part.sample(frac=1).set_axis(part.index), meta=frame.y)
    with pytest.raises(ValueError, match="data changed"):
        fg.GLM("poisson").fit(frame[["x"]], y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_a_batch_may_move_to_an_odd_address(table, dtype):
    X, y = table[["x"]].to_numpy(), table.y.to_numpy(dtype)
    moved = np.frombuffer(b" " + y.tobytes(), dtype, offset=1)
    passes = iter([[(X, y)]] + [[(X, moved)]] * 50)
    assert_allclose(fg.GLM("poisson").fit_batches(passes.__next__).coef_, fg.GLM("poisson").fit(X, y).coef_)


LABELS = pa.array([None] * 4 + ["no", "yes"] * 3)
NULLS = [LABELS.dictionary_encode(), LABELS.dictionary_encode(null_encoding="encode")]


@pytest.mark.parametrize("labels", NULLS)
@pytest.mark.parametrize(
    "wrap", [lambda a: a, lambda a: pa.chunked_array([a]), pd.arrays.ArrowExtensionArray]
)
def test_nulls_in_an_arrow_dictionary(labels, wrap):
    table = pa.table({"x": np.arange(10.0), "label": labels})
    y = pd.Series(wrap(labels)) if wrap is pd.arrays.ArrowExtensionArray else wrap(labels)
    for call in (
        lambda: fg.LogisticRegression().fit(table.select(["x"]), y),
        lambda: fg.LogisticRegression().fit_batches(table.to_batches, y="label"),
        lambda: fg.Ridge().fit(table, np.arange(10)),
    ):
        with pytest.raises(ValueError, match="missing"):
            call()
    model = fg.Ridge(categories=fg.Categories(missing="level")).fit(table, np.arange(10))
    assert list(model.coef_names_) == ["x", "label[no]", "label[yes]", "label[missing]"]


def test_arrow_string_views_in_batches(table):
    views = pa.table({"town": pa.array(list(table.town), pa.string_view()), "y": table.y})
    model = fg.GLM("poisson").fit_batches(lambda: views.to_batches(250), y="y")
    assert_allclose(model.coef_, fg.GLM("poisson").fit(table[["town"]], table.y).coef_)


def test_xarray_is_an_array(table):
    xarray = pytest.importorskip("xarray")
    X = table[["x", "offset"]].to_numpy()
    model = fg.LinearRegression().fit(xarray.DataArray(X), xarray.DataArray(X @ [1, 2]))
    assert_allclose(model.predict(xarray.DataArray(X)), X @ [1, 2], atol=1e-12)


CALLS = {
    "fit y": lambda m, X, t, odd: m.fit(X, odd.y),
    "fit weight": lambda m, X, t, odd: m.fit(X, t.y, odd.weight),
    "fit offset": lambda m, X, t, odd: m.fit(X, t.y, offset=odd.offset),
    "partial_fit": lambda m, X, t, odd: m.partial_fit(X, odd.y),
    "fit_batches": lambda m, X, t, odd: m.fit_batches(lambda: [(X, odd.y)]),
    "predict": lambda m, X, t, odd: m.predict(X, odd.offset),
    "score": lambda m, X, t, odd: m.score(X, odd.y),
    "score weight": lambda m, X, t, odd: m.score(X, t.y, odd.weight),
    "summary": lambda m, X, t, odd: m.summary(X, odd.y),
    "dask": lambda m, X, t, odd: m.fit(dd.from_pandas(X, 2), odd.y),
    "clusters": lambda m, X, t, odd: m.summary(X, t.y, "cluster", odd.key),
    "sgd": lambda m, X, t, odd: fg.SGDRegressor().partial_fit(X, odd.y),
    "sgd offset": lambda m, X, t, odd: fg.SGDRegressor().fit(X, t.y).predict(X[1:3], t.offset.iloc[[2, 1]]),
    "path": lambda m, X, t, odd: fg.regularization_path(X, odd.y),
    "folds": lambda m, X, t, odd: fg.LassoCV(cv=GroupKFold(3)).fit(X, t.y, groups=odd.key),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("index", [np.arange(600), np.arange(600) // 2], ids=["unique", "repeated"])
def test_an_index_in_another_order_is_refused(table, call, index):
    table = table.set_axis(index)
    X = table[["x"]]
    with pytest.raises(ValueError, match="same index in another order"):
        CALLS[call](fg.LinearRegression().fit(X, table.y), X, table, table.sort_values("x"))


def test_rows_of_weight_zero_may_have_any_y_in_batches(table):
    X, y, kept = table[["x"]], table.y.to_numpy(), np.arange(600) >= 250
    spoiled = np.where(kept, y, -1)
    batches = [(X[a : a + 200], spoiled[a : a + 200], kept[a : a + 200]) for a in (0, 200, 400)]
    assert_allclose(
        fg.GLM("poisson").fit_batches(lambda: batches).coef_,
        fg.GLM("poisson").fit(X[kept], y[kept]).coef_,
        1e-6,
    )
