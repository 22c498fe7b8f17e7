"""How fit_batches reads its source, and what it refuses."""

import pickle
import sqlite3
import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from helpers.batches import Batches, N, assert_same_fit, table
from sklearn.base import clone
from sklearn.exceptions import DataConversionWarning

import fastglm as fg


def test_the_next_batch_is_read_during_the_arithmetic(rng, monkeypatch):
    X, y = table(rng, "real")
    reading, waits, evaluator = threading.Event(), [], fg.design.observations.Observations.evaluator

    def wait_for_the_reader(block, spec):
        if block.n_rows == 4001:
            waits.append(reading.wait(10))
        return evaluator(block, spec)

    def batches():
        yield from Batches(X, y, cuts=[0, 4000, 8001]).items
        reading.set()
        yield X[8001:], y[8001:]

    monkeypatch.setattr(fg.design.observations.Observations, "evaluator", wait_for_the_reader)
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


def with_levels(X):
    return pd.DataFrame({"a": X[:, 0], "b": X[:, 1].astype("f4"), "c": np.where(X[:, 2] > 0, "yes", "no")})


STORAGES = [np.asarray, np.asfortranarray, np.float32, sp.csc_array, pd.DataFrame, with_levels]
STORAGES += [lambda X: np.repeat(X, 2, axis=1)[:, ::2], lambda X: pl.DataFrame(dict(with_levels(X)))]


@pytest.mark.parametrize("storage", STORAGES)
def test_any_one_value_that_changes_is_noticed(rng, storage):
    X, y = rng.standard_normal((3000, 3)), rng.choice(["u", "v"], 3000)
    for row, column in (1, 0), (1234, 1), (2999, 2), (77, None):
        other_X, other_y = X.copy(), y.copy()
        if column is None:
            other_y[row] = "v" if y[row] == "u" else "u"
        else:
            other_X[row, column] *= -1
        passes = iter([[(storage(X), y)], [(storage(other_X), other_y)]])
        with pytest.raises(ValueError, match="data changed between two passes"):
            fg.LogisticRegression().fit_batches(passes.__next__)


def test_a_checksum_is_the_same_for_any_layout_and_build(rng, kernels):
    X = rng.standard_normal((37, 11))
    for A in X, X.astype(np.float32):
        layouts = A, np.asfortranarray(A), np.c_[A, A][:, :11], A[::-1].copy()[::-1]
        assert {kernels.checksum(B) for B in layouts} == {fg._kernels.kernels.checksum(A)}
        assert kernels.checksum(A[::-1]) != kernels.checksum(A)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("model", [fg.Ridge(), fg.PoissonRegressor()], ids=str)
def test_slices_of_a_memory_map(rng, tmp_path, model, order):
    X, y = table(rng, "count", 8000)
    np.save(tmp_path / "X.npy", np.asarray(X, order=order))
    mapped, weights = np.load(tmp_path / "X.npy", mmap_mode="r"), np.where(np.arange(8000) // 500 == 9, 2, 1)

    def batches(starts, table=mapped):
        return [(table[k : k + 500], y[k : k + 500], 2 if k == 4500 else None) for k in 500 * starts]

    expected, starts = clone(model).fit(X, y, weights), np.arange(16)
    assert_same_fit(model.fit_batches(lambda: batches(starts)), expected)
    assert_same_fit(model.fit_batches(lambda: batches(np.roll(starts, rng.integers(16)))), expected)
    tables = iter([mapped])  # as a reader does that keeps what it has read
    assert_same_fit(model.fit_batches(lambda: batches(starts, next(tables, X))), expected)
    y = np.where(np.arange(8000) == 6001, np.nan, y)
    with pytest.raises(ValueError, match=r"In batch 12 .* row 1\."):
        model.fit_batches(lambda: batches(starts))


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
