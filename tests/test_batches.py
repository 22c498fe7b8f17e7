"""fit_batches and the exact partial_fit, against the fit in memory."""

import pickle
import re
import sqlite3
import threading
import tracemalloc
from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import DataConversionWarning
from storages import STORAGES, patchy

import fastglm as fg

N = 12_000  # more than the first pass keeps, so that the solvers really work through the source
CUTS = [0, 0, 1, 40, 3000, 3000, 3007, 9000, N, N]


class Batches:
    """Cuts of some arrays, with a count of the passes."""

    def __init__(self, *arrays, cuts=CUTS):
        self.items = [tuple(None if a is None else a[i:j] for a in arrays) for i, j in pairwise(cuts)]
        self.n_passes = 0

    def __call__(self):
        self.n_passes += 1
        yield from self.items


def assert_same_fit(model, expected, tol=1e-4):
    assert np.shape(model.coef_) == np.shape(expected.coef_)
    assert_allclose(model.coef_, expected.coef_, rtol=tol, atol=tol)
    assert_allclose(model.intercept_, expected.intercept_, rtol=tol, atol=tol)
    assert_array_equal(model.coef_names_, expected.coef_names_)


def table(rng, kind, n=N):
    X = patchy(rng, n, 5)
    z = X @ [0.5, -0.3, 0.2, 0, 0.4]
    y = {
        "real": z + rng.standard_normal(n),
        "two targets": np.c_[z, -z] + rng.standard_normal((n, 2)),
        "count": rng.poisson(np.exp(z) * rng.gamma(3, 1 / 3, n)),
        "amount": rng.gamma(3, np.exp(z) / 3),
        "binary": rng.random(n) < expit(z),
        "labels": np.array(["ant", "bee", "spider"])[
            (np.c_[z, -z, 0 * z] + rng.gumbel(size=(n, 3))).argmax(1)
        ],
    }[kind]
    return X, y


MODELS = [
    (fg.LinearRegression(), "real"),
    (fg.LinearRegression(fit_intercept=False), "two targets"),
    (fg.Ridge(300), "real"),
    (fg.Ridge([1, 900]), "two targets"),
    (fg.Ridge(300, penalty_factor=[0, 1, 2, 1, 1], positive=True), "real"),
    (fg.Lasso(0.1), "two targets"),
    (fg.ElasticNet(0.1), "real"),
    (fg.BayesianRidge(), "real"),
    (fg.GLM(alpha=0.01, penalty=fg.Lp(0)), "real"),
    (fg.GLM("poisson", alpha=0.05, penalty=fg.Lp(0.5)), "count"),
    (fg.LogisticRegression(300, l1_ratio=1), "binary"),
    (fg.LogisticRegression(300, l1_ratio=0.5), "labels"),
    (fg.GLM(alpha=0.1), "real"),
    (fg.GLM(fg.Huber()), "real"),
    (fg.GLM(solver="gd", max_iter=5, tol=None, learning_rate=0.1), "real"),
    (fg.GLM("binomial", "probit"), "binary"),
    (fg.GLM(fg.NegativeBinomial()), "count"),
    (fg.GLM("gamma", "inverse", alpha=0.1), "amount"),
    (fg.PoissonRegressor(0.01), "count"),
    (fg.GammaRegressor(0), "amount"),
    (fg.TweedieRegressor(1.5, 0.1), "count"),
    (fg.LogisticRegression(class_weight="balanced"), "binary"),
    (fg.LogisticRegression(class_weight={"bee": 3}), "labels"),
    (fg.LogisticRegression(multi_class="ovr"), "labels"),
]


@pytest.mark.parametrize(("model", "kind"), MODELS, ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_sorted_uneven_and_empty_batches_give_the_fit_in_memory(rng, model, kind, weighted):
    X, y = table(rng, kind)
    order = np.argsort(y.reshape(N, -1)[:, 0], kind="stable")
    X, y, weights, offset = X[order], y[order], None, None
    if weighted:
        weights = rng.integers(0, 4, N) * (np.arange(N) >= 40.0)
        offset = rng.random((N, 3) if kind == "labels" else y.shape) / 5
    fitted = clone(model).fit_batches(Batches(X, y, weights, offset))
    expected = clone(model).fit(X, y, weights, offset)
    assert_same_fit(fitted, expected)
    assert vars(fitted).keys() == vars(expected).keys()
    assert_array_equal(getattr(fitted, "classes_", 0), getattr(expected, "classes_", 0))


@pytest.mark.parametrize("storage", STORAGES)
def test_a_batch_may_have_any_storage(rng, storage):
    X, y = table(rng, "binary", 6000)
    items = [(STORAGES[storage](X[i : i + 2000]), y[i : i + 2000]) for i in range(0, 6000, 2000)]
    for model in fg.LogisticRegression(), fg.Ridge():
        assert_allclose(model.fit_batches(lambda: items).coef_, clone(model).fit(X, y).coef_, atol=1e-5)


@pytest.mark.parametrize("model", [fg.Ridge(), fg.PoissonRegressor()], ids=str)
def test_small_batches_of_a_memory_map_beside_a_refilled_y(rng, model):
    X, y = table(rng, "count")
    mapped, buffers = STORAGES["memory map"](X), np.empty((2, 300))

    def batches():
        for k in range(N // 300):
            buffers[k % 2] = y[300 * k : 300 * (k + 1)]
            yield mapped[300 * k : 300 * (k + 1)], buffers[k % 2]

    assert_same_fit(model.fit_batches(batches), clone(model).fit(X, y))
    assert_array_equal(model.coef_, clone(model).set_params(n_jobs=1).fit_batches(batches).coef_)


def test_storages_weights_and_offsets_may_differ_between_batches(rng):
    X, y = table(rng, "count")
    weights, offset = np.repeat([1.0, 2, 1], N // 3), np.repeat([0, 0, 0.5], N // 3)
    items = [
        (X[:4000], y[:4000]),
        (sp.csr_array(X[4000:8000]), y[4000:8000], 2),
        (X[8000:], y[8000:], None, 0.5),
    ]
    for model in fg.PoissonRegressor(0), fg.Ridge():
        assert_same_fit(model.fit_batches(lambda: items), clone(model).fit(X, y, weights, offset))


@pytest.mark.parametrize("n_rows", [1500, 11_000, 60_000])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_logistic_fit_of_100_raw_columns_takes_at_most_8_passes(rng, n_rows, is_sorted):
    X = rng.standard_normal((n_rows, 100), np.float32).cumsum(axis=1)
    y = rng.random(n_rows) < expit(X @ rng.standard_normal(100) / 40)
    order = np.lexsort([X[:, 0], y]) if is_sorted else np.arange(n_rows)
    X, y = (X * 10 ** rng.uniform(-2, 3, 100) + 50)[order], y[order]
    batches = Batches(X, y, cuts=np.linspace(0, n_rows, 8).astype(int))
    model, expected = fg.LogisticRegression().fit_batches(batches), fg.LogisticRegression().fit(X, y)
    assert batches.n_passes <= 8
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=2e-4)


@pytest.mark.parametrize(
    "model", [fg.LinearRegression(), fg.Ridge(5), fg.GLM(), fg.Lasso(0.01, tol=1e-14)], ids=str
)
def test_least_squares_takes_one_pass(rng, model):
    X, y = table(rng, "real")
    X = np.c_[X * [1e7, 1e-3, 1, 1, 1], 1.7e9 + 100 * np.arange(N), np.full(N, 0.1)]
    batches = Batches(X, y)
    assert_allclose(model.fit_batches(batches).coef_, clone(model).fit(X, y).coef_, rtol=1e-9, atol=1e-20)
    assert batches.n_passes == 1


def hard_tables(rng):
    X, y = table(rng, "real")
    dummies = np.eye(3)[rng.integers(0, 3, N)]
    yield np.c_[X, X[:, 0], dummies, np.zeros(N), np.full(N, 0.3)], y
    yield sp.csr_array(np.c_[X, np.full(N, 0.3)]), y
    yield np.vander(np.sort(rng.uniform(3, 9, N)), 9)[:, :-1], y


def test_collinear_columns_get_the_answer_that_they_get_in_memory(rng):
    for X, y in hard_tables(rng):
        expected, chunked = fg.LinearRegression().fit(X, y), fg.LinearRegression()
        for chunk in Batches(X, y, cuts=sorted(set(CUTS))).items:
            chunked.partial_fit(*chunk)
        for model in fg.LinearRegression().fit_batches(Batches(X, y)), chunked:
            assert_same_fit(model, expected, 1e-5)
            assert model.rank_ == expected.rank_


def test_a_million_sparse_columns(rng):
    X = sp.csr_array((np.ones(3 * N), rng.zipf(1.5, 3 * N) % 10**6, np.arange(0, 3 * N + 1, 3)), (N, 10**6))
    y = rng.random(N) < expit(X[:, [1]].toarray()[:, 0] - 1)
    model = fg.LogisticRegression(30).fit_batches(Batches(X, y, cuts=[0, 5000, N]))
    assert_allclose(model.coef_, clone(model).fit(X, y).coef_, atol=1e-4)


def test_a_column_and_a_class_that_the_sample_misses(rng):
    X, y = table(rng, "labels", 60_000)
    X[:, 3] = 0
    X[[500, 31_000, 31_001, 59_000], 3], y[[17, 44_444]] = 1, "wasp"
    model = fg.LogisticRegression(0.1).fit_batches(Batches(X, y, cuts=range(0, 60_001, 10_000)))
    assert_allclose(model.predict_proba(X), clone(model).fit(X, y).predict_proba(X), atol=1e-4)


def test_a_lasso_whose_working_set_has_no_room_for_a_gram_matrix(rng, monkeypatch):
    X, y = table(rng, "binary")
    expected = fg.LogisticRegression(100, l1_ratio=1).fit(X, y)
    monkeypatch.setattr(fg.solvers.proximal, "hessian_fits", lambda *sizes: False)
    assert_same_fit(clone(expected).fit_batches(Batches(X, y)), expected)


def test_bayesian_ridge_gets_the_whole_posterior_in_one_pass(rng):
    X, y = table(rng, "real")
    model, expected = fg.BayesianRidge().fit_batches(batches := Batches(X, y)), fg.BayesianRidge().fit(X, y)
    assert batches.n_passes == 1
    assert_allclose(model.predict(X, return_std=True), expected.predict(X, return_std=True), atol=1e-9)
    assert_allclose([model.alpha_, model.lambda_], [expected.alpha_, expected.lambda_])


def test_a_warm_start_at_the_optimum_takes_one_step(rng):
    X, y = table(rng, "labels")
    model = fg.LogisticRegression(warm_start=True).fit(X, y)
    assert model.fit_batches(Batches(X, y)).n_iter_ == 1


def test_cross_validation_is_refused():
    with pytest.raises(ValueError, match="needs X in memory"):
        fg.LassoCV().fit_batches(pytest.fail)


def test_separation_is_reported_at_the_caller(rng):
    X, y = table(rng, "binary")
    X[:, 3] = y & (np.arange(N) % 1000 == 0)
    with pytest.warns(fg.SeparationWarning, match="'x3'") as caught:
        fg.LogisticRegression(0).fit_batches(Batches(X, y))
    assert caught[0].filename == __file__


def test_memory_does_not_grow_with_the_rows(rng):
    X, y = table(rng, "binary", 20_000)

    def peak(n_batches):
        tracemalloc.start()
        fg.LogisticRegression().fit_batches(lambda: ((X.copy(), y) for _ in range(n_batches)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(150) < 1.5 * peak(50)


# Frames


def policies(rng):
    """Sorted so that the first level in the alphabet comes last."""
    frame = pd.DataFrame(
        {
            "region": np.repeat(["west", "north", "south", "east"], N // 4),
            "age": rng.uniform(18, 80, N),
            "size": pd.Categorical(np.sort(rng.choice(list("SML"), N)), ["XS", "S", "M", "L"]),
            "cars": rng.integers(1, 4, N),
        }
    )
    mean = np.exp(0.01 * frame.age + 0.3 * (frame.region == "north") - 0.2 * (frame["size"] == "M"))
    return frame, rng.poisson(mean)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize(
    "model",
    [
        fg.PoissonRegressor(0),
        fg.PoissonRegressor(0.01),
        fg.Ridge(),
        fg.LinearRegression(),
        fg.LinearRegression(categories=fg.Categories({"region": "south"})),
    ],
    ids=str,
)
def test_levels_may_first_appear_in_any_batch(rng, library, model):
    frame, y = policies(rng)
    X = library(frame)
    expected = clone(model).fit(X, y)
    assert_same_fit(clone(model).fit_batches(Batches(X, y)), expected)
    if hasattr(model, "partial_fit") and not model.categories:
        chunked = clone(model)
        for chunk in Batches(X, y, cuts=sorted(set(CUTS))).items:
            chunked.partial_fit(*chunk)
        assert_same_fit(chunked, expected, 1e-8)


@pytest.mark.parametrize("model", [fg.PoissonRegressor(0), fg.LinearRegression()], ids=str)
def test_columns_are_matched_by_name_and_weightless_levels_are_dropped(rng, model):
    frame, y = policies(rng)
    weights = 1.0 * (frame.region != "east").to_numpy()
    batches = Batches(frame, y, weights)
    batches.items[4:] = [(X.iloc[:, ::-1], *rest) for X, *rest in batches.items[4:]]
    assert_same_fit(model.fit_batches(batches), clone(model).fit(frame, y, weights))


@pytest.mark.parametrize("model", [fg.Ridge(1e-3), fg.BayesianRidge(), fg.Lasso(0.01)], ids=str)
def test_levels_under_a_weak_penalty_still_take_one_pass(rng, model):
    frame, y = policies(rng)
    model.fit_batches(batches := Batches(frame, y))
    assert batches.n_passes == 1
    assert_allclose(model.predict(frame), clone(model).fit(frame, y).predict(frame), rtol=1e-7)


@pytest.mark.parametrize(("name", "digits"), [("Filip", 7), ("Longley", 10), ("Wampler3", 9)])
def test_nist_polynomials_in_chunks(shared_data, name, digits):
    path = shared_data / "nist_strd" / f"{name}.dat"
    certified = np.array(re.findall(r"^ +B\d+ +(\S+)", path.read_text(), re.MULTILINE), float)
    y, *columns = np.loadtxt(path, skiprows=60).T
    X = np.column_stack(columns if columns[1:] else [columns[0] ** k for k in range(1, len(certified))])
    batches, chunked = Batches(X, y, cuts=range(0, len(y) + 7, 7)), fg.LinearRegression()
    for chunk in batches.items:
        chunked.partial_fit(*chunk)
    for model, lost in (fg.LinearRegression().fit_batches(batches), 0), (chunked, 1):
        assert_allclose(np.r_[model.intercept_, model.coef_], certified, 10.0 ** (lost - digits))


def test_a_batch_of_missing_text_that_was_read_as_numbers(rng):
    frame, y = policies(rng)
    frame.loc[:39, "region"] = None
    batches = Batches(frame, y, cuts=[0, 40, N])
    batches.items[0] = (batches.items[0][0].assign(region=np.nan), y[:40])
    model = fg.PoissonRegressor(0, categories=fg.Categories(missing="level"))
    assert_same_fit(model.fit_batches(batches), clone(model).fit(frame, y))
    with pytest.raises(ValueError, match="'region' holds numbers in some batches"):
        fg.PoissonRegressor().fit_batches(batches)


def test_text_is_judged_on_all_its_batches():
    def fit(*levels):
        return fg.Ridge().fit_batches(lambda: [(pd.DataFrame({"a": [level]}), [1.0]) for level in levels])

    assert fit("1.5", "beta").coef_names_.tolist() == ["a[1.5]", "a[beta]"]
    with pytest.raises(ValueError, match="numbers as text"):
        fit("1.5", "2")


def test_batches_of_a_parquet_dataset_work_as_they_come(rng, tmp_path):
    frame, y = policies(rng)
    weights, offset = rng.random(N), rng.random(N)
    whole = pa.Table.from_pandas(frame.drop(columns="size").assign(claims=y, w=weights, o=offset))
    for k in range(3):
        pa.parquet.write_table(
            whole[4000 * k : 4000 * (k + 1)], tmp_path / f"{k}.parquet", row_group_size=1500
        )
    dataset = pa.dataset.dataset(tmp_path)
    model = fg.PoissonRegressor(0).fit_batches(dataset.to_batches, y="claims", sample_weight="w", offset="o")
    assert_same_fit(model, clone(model).fit(frame.drop(columns="size"), y, weights, offset))
    model = fg.LogisticRegression().fit_batches(
        lambda: ((b.select(["age"]), b["region"]) for b in dataset.to_batches())
    )
    assert_same_fit(model, clone(model).fit(frame[["age"]], frame.region))


# Readers


def test_the_next_batch_is_read_during_the_arithmetic(rng, monkeypatch):
    X, y = table(rng, "real")
    reading, waits, summer = threading.Event(), [], fg.design.observations.Observations.summer

    def wait_for_the_reader(block, summand):
        if block.n_rows == 4001:
            waits.append(reading.wait(10))
        return summer(block, summand)

    def batches():
        yield from Batches(X, y, cuts=[0, 4000, 8001]).items
        reading.set()
        yield X[8001:], y[8001:]

    monkeypatch.setattr(fg.design.observations.Observations, "summer", wait_for_the_reader)
    fg.Ridge().fit_batches(batches)
    assert waits == [True]


@pytest.mark.parametrize("n_buffers", [1, 2])
@pytest.mark.parametrize("model", [fg.Ridge(), fg.PoissonRegressor()], ids=str)
def test_a_reader_may_refill_its_buffers(rng, model, n_buffers):
    X, y = table(rng, "count")
    buffers = np.empty((n_buffers, 2000, 5))

    def batches():
        for k in range(N // 2000):
            buffers[k % n_buffers] = X[2000 * k : 2000 * (k + 1)]
            yield buffers[k % n_buffers], y[2000 * k : 2000 * (k + 1)]

    assert_same_fit(model.fit_batches(batches), clone(model).fit(X, y))


def test_a_reader_that_starts_to_refill_later_is_refused(rng):
    X, y = table(rng, "real", 100)

    def batches():
        yield X.copy(), y
        yield X, y
        X[:] = X[::-1].copy()
        yield X, y

    with pytest.raises(ValueError, match="wrote over batch 1"):
        fg.Ridge().fit_batches(batches)


def test_a_cursor_that_is_tied_to_its_thread(rng):
    X, y = table(rng, "count", 300)
    database = sqlite3.connect(":memory:")
    database.execute("create table t (a, b, c, d, e, y)").executemany(
        "insert into t values (?, ?, ?, ?, ?, ?)", np.c_[X, y].tolist()
    )

    def batches():
        cursor = database.execute("select * from t")
        while rows := cursor.fetchmany(70):
            yield [row[:5] for row in rows], [row[5] for row in rows]

    assert_same_fit(fg.PoissonRegressor().fit_batches(batches), fg.PoissonRegressor().fit(X, y))
    database.close()


@pytest.mark.parametrize("failing_pass", [1, 2, 3])
@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_reader_that_raises_leaves_the_model_as_it_was(rng, failing_pass, failure):
    X, y = table(rng, "binary")
    model, batches = fg.LogisticRegression().fit(X[:100, :2], y[:100]), Batches(X, y)
    before, n_threads = pickle.dumps(model), len(threading.enumerate())

    def failing():
        for k, batch in enumerate(batches()):
            if (batches.n_passes, k) == (failing_pass, 6):
                raise failure
            yield batch

    with pytest.raises(failure):
        model.fit_batches(failing)
    assert pickle.dumps(model) == before
    assert sum(not thread.daemon for thread in threading.enumerate()) <= n_threads


CHANGES = {
    "a lost batch": lambda items: items[:-2],
    "a repeated batch": lambda items: items + items[2:3],
    "other X": lambda items: [(X + 1e-9, y) for X, y in items],
    "one other y": lambda items: [*items[:-2], (items[-2][0], items[-2][1] ^ (np.arange(3000) == 1234))],
    "other labels": lambda items: [(X, y + 1) for X, y in items],
    "shuffled rows": lambda items: [(X[::-1], y[::-1]) for X, y in items],
    "new weights": lambda items: [(X, y, 2) for X, y in items],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array, pd.DataFrame])
def test_other_data_on_a_second_pass_is_refused(rng, change, storage):
    items = Batches(*table(rng, "binary")).items
    passes = ([(storage(X), *rest) for X, *rest in batches] for batches in (items, CHANGES[change](items)))
    with pytest.raises(ValueError, match="data changed between two passes"):
        fg.LogisticRegression().fit_batches(passes.__next__)


def test_batches_may_come_in_another_order(rng):
    X, y = table(rng, "binary")
    items = Batches(X, y).items
    model = fg.LogisticRegression().fit_batches(lambda: (items[k] for k in rng.permutation(len(items))))
    assert_same_fit(model, clone(model).fit(X, y))


@pytest.mark.parametrize("n_rows", [50, N])
def test_a_source_that_is_used_up_is_refused(rng, n_rows):
    once = iter([table(rng, "binary", n_rows)])
    with pytest.raises(ValueError, match="no rows on its second reading"):
        fg.LogisticRegression().fit_batches(lambda: once)


ONES, LABELS = np.ones((2, 2)), [0, 1]


@pytest.mark.parametrize("model", [fg.Ridge(), fg.LogisticRegression()], ids=str)
@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "no rows to fit"),
        ([(ONES[:0], [])], "no rows to fit"),
        ([(ONES[:0], LABELS)], "X has no rows"),
        ([ONES], "must be \\(X, y\\)"),
        ([(ONES, LABELS), (ONES, [0])], "batch 1.*inconsistent numbers"),
        ([(ONES, LABELS), (ONES[:, :1], LABELS)], "2 columns and others 1"),
        ([(ONES, LABELS), (ONES * [1, np.nan], LABELS)], "NaN .* in column 1"),
        ([(ONES, LABELS), (ONES, [0, np.inf])], "batch 1.*infinity"),
        ([(ONES, LABELS), (ONES, ["a", "b"])], "must hold numbers|mixed types"),
        ([(ONES, LABELS, [0, 0])], "all weights are zero"),
        ([(ONES, LABELS, [1, -1])], "negative"),
        ([(ONES, LABELS, None, ONES)], "offset"),
        ([(pd.DataFrame({"a": [1, 2]}), LABELS), (pd.DataFrame({"b": [1, 2]}), LABELS)], "'a', 'b'"),
        ([(pd.DataFrame({"a": ["x", None]}), LABELS)], "'a' has a missing value"),
    ],
)
def test_bad_batches_are_refused(model, items, message):
    with pytest.raises(ValueError, match=message):
        model.fit_batches(lambda: items)
    assert not hasattr(model, "coef_")


def test_bad_arguments_are_refused_before_any_reading():
    with pytest.raises(ValueError, match="must be a function"):
        fg.Ridge().fit_batches(iter([]))
    with pytest.raises(ValueError, match="alpha"):
        fg.Ridge(-1).fit_batches(pytest.fail)
    with pytest.raises(ValueError, match="y must be named too"):
        fg.Ridge().fit_batches(pytest.fail, sample_weight="w")
    with pytest.raises(ValueError, match="no column 'price'"):
        fg.Ridge().fit_batches(lambda: [pd.DataFrame({"a": [1]})], y="price")


def test_a_nan_that_the_sample_misses_is_named(rng):
    X, y = table(rng, "binary", 60_000)
    X[45_678, 2] = np.nan
    with pytest.raises(ValueError, match=r"NaN .* in column 2"):
        fg.LogisticRegression().fit_batches(Batches(X, y, cuts=[0, 30_000, 60_000]))


def test_a_y_of_one_column(rng):
    X, y = table(rng, "binary")
    with pytest.warns(DataConversionWarning):
        model = fg.LogisticRegression().fit_batches(Batches(X, y[:, None]))
    assert_same_fit(model, clone(model).fit(X, y))


def test_the_progress_bar_counts_passes_and_rows(rng, capsys):
    batches = Batches(*table(rng, "binary"))
    fg.LogisticRegression(verbose=True).fit_batches(batches)
    last = capsys.readouterr().err.split("\r")[-1]
    assert f"pass {batches.n_passes}" in last
    assert "12.0k/12.0k" in last


# partial_fit


@given(
    seed=st.integers(0, 999),
    cuts=st.sets(st.integers(1, 119), max_size=6),
    n_columns=st.sampled_from([1, 4, 70, 130]),
    alpha=st.sampled_from([None, 1e-3, 10]),
    fit_intercept=st.booleans(),
    starts_with_fit=st.booleans(),
    storage=st.sampled_from(["rows", "csr", "pandas"]),
)
def test_partial_fit_equals_fit_on_the_rows_so_far(
    seed, cuts, n_columns, alpha, fit_intercept, starts_with_fit, storage
):
    rng = np.random.default_rng(seed)
    X, y, offset = patchy(rng, 120, n_columns), rng.standard_normal((120, 2)) + 5, rng.random((120, 2))
    weights = np.r_[1, rng.integers(0, 3, 119)]
    model = (fg.LinearRegression() if alpha is None else fg.Ridge(alpha)).set_params(
        fit_intercept=fit_intercept
    )
    for i, j in pairwise([0, *sorted(cuts), 120]):
        learn = model.fit if starts_with_fit and not i and n_columns < 64 else model.partial_fit
        learn(STORAGES[storage](X[i:j]), y[i:j], weights[i:j], offset[i:j])
        expected = clone(model).fit(X[:j], y[:j], weights[:j], offset[:j])
        assert_allclose(model.coef_, expected.coef_, rtol=1e-6, atol=1e-7)
        assert_allclose(model.intercept_, expected.intercept_, rtol=1e-6, atol=1e-7)


def test_one_row_at_a_time_in_raw_units(rng):
    X, y = table(rng, "real", 400)
    X = np.c_[X * [1e7, 1e-3, 1, 1, 1], 1.7e9 + 3600 * np.arange(400), X[:, 2]]
    model = fg.LinearRegression()
    for i in range(400):
        model.partial_fit(X[i : i + 1], y[i : i + 1])
    expected = fg.LinearRegression().fit(X, y)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-8)
    assert_allclose(model.singular_[:-1], expected.singular_[:-1], rtol=1e-6)
    assert_allclose(model.summary(X, y).std_error, expected.summary(X, y).std_error, rtol=1e-6)


def test_partial_fit_goes_on_from_fit_batches_under_another_alpha(rng):
    frame, y = policies(rng)
    model = fg.Ridge(50).fit_batches(Batches(frame, y, cuts=[0, 2000, 5000]))
    model.set_params(alpha=0).partial_fit(frame[5000:], y[5000:])
    assert_allclose(model.predict(frame), fg.Ridge(0).fit(frame, y).predict(frame), rtol=1e-9)


def test_a_bad_chunk_changes_nothing(rng):
    X, y = table(rng, "real", 100)
    model = fg.Ridge().partial_fit(X, y)
    before = pickle.dumps(model)
    for chunk, message in [
        ((X * [1, np.nan, 1, 1, 1], y), r"NaN .* column 1"),
        ((X[:2] + np.array([0, 0, np.inf, 0, 0]), y[:2]), "infinity in column 2"),
        ((X * 1e200, y), "too large"),
        ((X[:2] * 1e200, y[:2]), "too large"),
        ((X[:, :2], y), "2 features"),
        ((X, np.c_[y, y]), "2 targets"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*chunk)
        assert pickle.dumps(model) == before


def test_partial_fit_refuses_what_it_cannot_do_exactly(rng):
    X, y = rng.standard_normal((10, 100)), rng.standard_normal(10)
    with pytest.raises(ValueError, match="kept no sums"):
        fg.Ridge().fit(X, y).partial_fit(X, y)
    with pytest.raises(ValueError, match="fit_intercept has changed"):
        fg.Ridge().partial_fit(X, y).set_params(fit_intercept=False).partial_fit(X, y)
    with pytest.raises(ValueError, match="at most 4,096"):
        fg.Ridge().partial_fit(sp.eye_array(10, 10**6), y)
