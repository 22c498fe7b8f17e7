"""SGD on streams of raw frames: levels that grow or are hashed, blanks, formulas, batches and files."""

import _thread
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from helpers import zoo
from helpers.sgd_problems import stream
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import BaggingClassifier

import fastglm as fg
from fastglm._kernels import kernels

ONCE = {"max_iter": 1, "tol": None}
READERS = {
    "growing": {},
    "hashed": {"categories": fg.Categories(hash_bits=8)},  # so few that a row's levels collide
    "formula": {"formula": "price + user + site * hour"},
}


def events(rng, n_rows):
    price, user, site = rng.lognormal(size=n_rows), rng.zipf(1.3, n_rows) % 5000, rng.integers(4, size=n_rows)
    y = np.sin(user) + site - 1.5 + rng.logistic(size=n_rows) > 0
    price[rng.random(n_rows) < 0.1] = np.nan
    columns = {
        "price": price,
        "user": np.char.add("u", user.astype(str)),
        "site": np.array(list("abcd"))[site],
    }
    return pl.DataFrame(columns | {"hour": rng.uniform(0, 24, n_rows)}, nan_to_null=True), y


def classifier(reader, **options):
    return fg.SGDClassifier(missing_numbers="indicator", **READERS[reader], **options)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("fastglm.solvers.costs.SGD_PIECE", 5000)


@pytest.mark.parametrize("reader", READERS)
def test_raw_frames_give_one_model_in_any_chunks(rng, small_pieces, reader):
    frame, y = events(rng, 1500)
    expected = classifier(reader, shuffle=False, **ONCE).fit(frame, y).decision_function(frame)
    for table in frame, frame.to_pandas():
        streamed = stream(classifier(reader), table, y, [0, 1, 2, 3, 40, 700, 1500])
        assert_allclose(streamed.decision_function(table), expected, atol=1e-9)
    model = stream(classifier(reader), frame, y, [0, 1300])
    for event, label in zip(frame[1300:].iter_rows(named=True), y[1300:], strict=True):
        model.partial_fit(event, [bool(label)])
    assert_allclose(model.decision_function(frame), expected, atol=1e-9)
    assert_allclose(model.decision_function(frame.row(7, named=True)), expected[7:8], atol=1e-9)


@pytest.mark.parametrize("rate", ["auto", "constant"])
@pytest.mark.parametrize("reader", READERS)
def test_a_chunk_that_fails_late_adds_no_levels_and_changes_nothing(rng, small_pieces, reader, rate):
    frame, y = events(rng, 3000)
    model = stream(classifier(reader, learning_rate=rate), frame, y, [0, 300])
    before, bad = pickle.dumps(model), frame.clone()
    bad[2990, "hour"] = np.inf
    with pytest.raises(ValueError, match=r"inf.*hour|hour.*inf"):
        model.partial_fit(bad, y)
    assert pickle.dumps(model) == before
    assert_array_equal(model.partial_fit(frame, y).coef_, pickle.loads(before).partial_fit(frame, y).coef_)


def wide_rows(rng, n_rows, bits=20):
    columns = rng.zipf(1.2, 20 * n_rows) * 2654435761 % 2**bits
    X = sp.csr_array((np.ones(len(columns)), columns, np.arange(0, len(columns) + 1, 20)), (n_rows, 2**bits))
    return X, rng.integers(2, size=n_rows)


def test_ctrl_c_in_a_chunk_changes_nothing(rng, small_pieces):
    X, y = wide_rows(rng, 100_000)
    model = fg.SGDClassifier().partial_fit(X[:500], y[:500], [0, 1])
    before = pickle.dumps(model)
    threading.Timer(0.05, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X, y)
    assert pickle.dumps(model) == before


def test_threads_may_share_a_model(rng):
    frame, y = events(rng, 4000)
    model = stream(classifier("hashed"), frame, y, [0, 100])

    def serve(start):
        model.partial_fit(frame[start : start + 100], y[start : start + 100])
        return model.predict_proba(frame[:50])

    with ThreadPoolExecutor(3) as pool:
        assert np.isfinite(list(pool.map(serve, range(100, 4000, 100)))).all()
    assert model.t_ == 4001


def test_a_level_takes_16_bytes_and_a_file_follows_those_seen(rng, tmp_path):
    X, y = wide_rows(rng, 2000)
    tracemalloc.start()
    model = fg.SGDClassifier().partial_fit(X, y, [0, 1])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 16.2 * X.shape[1]
    model.save(tmp_path / "model")
    assert (
        max((tmp_path / "model").stat().st_size, len(pickle.dumps(model))) < 21 * len(set(X.indices)) + 10_000
    )
    assert_array_equal(fg.load(tmp_path / "model").partial_fit(X, y).coef_, model.partial_fit(X, y).coef_)


@pytest.mark.parametrize("n_passes", [1, 3])
def test_batches_are_epochs_in_order(rng, capsys, n_passes):
    (frame, y), opened = events(rng, 2000), []

    def batches():
        opened.append(True)
        return frame.with_columns(click=y).iter_slices(300)

    model = classifier("growing", max_iter=n_passes, tol=None, verbose=True).fit_batches(batches, y="click")
    assert f"loss={model.loss_history_[-1]:.5g}" in capsys.readouterr().err
    whole = clone(model).set_params(shuffle=False).fit(frame, y)
    assert_allclose(model.decision_function(frame), whole.decision_function(frame), atol=1e-9)
    assert_allclose(model.loss_history_, whole.loss_history_)
    assert len(opened) == model.n_iter_ == n_passes


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("first_of_last_class", [0, 250])
def test_batches_find_their_classes(rng, class_weight, first_of_last_class):
    X, y = rng.standard_normal((400, 3)), np.r_[np.arange(first_of_last_class) % 2, np.arange(400) % 3][:400]
    batches = [(X[k : k + 100], np.array(list("abc"))[y[k : k + 100]]) for k in range(0, 400, 100)]
    model = fg.SGDClassifier(class_weight=class_weight, shuffle=False, **ONCE)
    assert_allclose(model.fit_batches(lambda: batches).coef_, clone(model).fit(X, y).coef_, atol=1e-10)
    assert model.classes_.tolist() == list("abc")


def test_batches_stop_warm_start_and_fail_as_fit_does(rng):
    X = rng.standard_normal((600, 3))
    batches = [(part, part.sum(axis=1) + rng.standard_normal(200)) for part in np.split(X, 3)]
    model = fg.SGDRegressor().fit_batches(lambda: batches)
    assert model.n_iter_ < 30
    assert_allclose(model.coef_, 1, atol=0.15)
    cold = model.loss_history_[0]
    assert model.set_params(warm_start=True).fit_batches(lambda: batches).loss_history_[0] < cold
    before, once = pickle.dumps(model), iter(batches)
    with pytest.raises(ValueError, match="start again"):
        model.fit_batches(lambda: once)
    with pytest.raises(ValueError, match=r"In batch 3.*NaN"):
        model.fit_batches(lambda: [*batches, (X * np.nan, X[:, 0])])
    assert pickle.dumps(model) == before


def test_a_formula_gives_y_and_the_offset(rng):
    frame = pd.DataFrame({"x": rng.standard_normal(2000), "years": rng.uniform(0.1, 3, 2000)})
    frame["claims"] = rng.poisson(frame.years * np.exp(frame.x / 2))
    offset, model = np.log(frame.years), fg.SGDRegressor("poisson", formula="claims ~ x + offset(log(years))")
    expected = fg.SGDRegressor("poisson").partial_fit(frame[["x"]], frame.claims, offset=offset)
    for fitted in model.partial_fit(frame), clone(model).set_params(**ONCE).fit_batches(lambda: [frame]):
        for n_rows in 1, 2000:
            assert_allclose(fitted.predict(frame[:n_rows]), expected.predict(frame[["x"]], offset)[:n_rows])
    with pytest.raises(ValueError, match="SGD"):
        fg.SGDRegressor(formula="claims ~ s(x)").fit(frame)


@pytest.mark.parametrize("name", ["sgd-hinge", "sgd-regressor", "sgd-softmax"])
def test_a_model_of_the_old_rule_goes_on_from_its_weights(name):
    model = fg.load(zoo.SAVED / "format-1" / f"{name}.fastglm")
    (table, y), before, seen = zoo.data_for(model), model.coef_, model.t_
    model.partial_fit(table[:30], y[:30])
    assert 0 < np.linalg.norm(model.coef_ - before) < 0.3 * np.linalg.norm(before)
    assert model.t_ == seen + 30


def test_a_bag_that_lacks_a_class_keeps_it(rng):
    X, y = rng.standard_normal((60, 2)), np.r_[2, np.arange(59) % 2]
    bags = BaggingClassifier(fg.SGDClassifier(), 30, oob_score=True, random_state=0).fit(X, y)
    assert bags.oob_decision_function_.shape == (60, 3)


def test_limits_and_options():
    X, y = np.ones((10_001, 1)), np.arange(10_001)
    for call in fg.SGDClassifier().fit, lambda X, y: fg.SGDClassifier().partial_fit(X[:1], y[:1], y):
        with pytest.raises(ValueError, match="limit is 10,000"):
            call(X, y)
    for options in {"half_life": 0}, {"half_life": 100, "learning_rate": "constant"}:
        with pytest.raises(ValueError, match="half_life"):
            fg.SGDRegressor(**options).fit(X, y)


def test_the_old_rule_hands_over_its_centres():
    """Else the first steps on columns far from zero would undo what had been learned."""
    state = fg.load(zoo.SAVED / "format-1" / "sgd-regressor.fastglm")._state
    columns, centres = state.head[[kernels.COLUMN, kernels.CENTRE], : int(state["n_head"])]
    assert len(columns) == 2
    assert_allclose(centres, zoo.X.mean(axis=0)[columns.astype(int)], atol=0.3)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"formula": "site * hour + code"}, {"categories": fg.Categories(columns=["code"])}],
    ids=str,
)
def test_with_no_penalty_the_first_chunk_does_not_choose_a_base(rng, options, fit_intercept):
    frame, y = events(rng, 400)
    frame = frame.select("site", "hour", code=rng.integers(5, size=400)).sort("site", "code", descending=True)
    model = fg.SGDClassifier(penalty=None, fit_intercept=fit_intercept, shuffle=False, **options, **ONCE)
    whole = clone(model).fit(frame, y)
    for edges in [0, 1, 400], [0, 150, 400]:
        streamed = stream(clone(model), frame, y, edges)
        found, expected = (dict(zip(m.coef_names_, m.coef_[0], strict=True)) for m in (streamed, whole))
        assert found == pytest.approx(expected, abs=1e-9)


def test_with_no_penalty_declared_levels_drop_a_base(rng):
    frame, y = events(rng, 100)
    frame = frame.select(pl.col("site").cast(pl.Enum(list("dcba"))))
    model = stream(fg.SGDClassifier(penalty=None), frame, y, [0, 1, 100])
    assert list(model.coef_names_) == ["site[c]", "site[b]", "site[a]"]


@pytest.mark.parametrize("options", [{}, {"penalty": "l1"}, {"loss": "hinge", "half_life": 300}], ids=str)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_repeated_entries_and_weights_give_one_model_on_any_cores(rng, small_pieces, n_classes, options):
    X, _ = wide_rows(rng, 1500, 12)
    X.data[:] = rng.lognormal(0, 2, len(X.data)) * (rng.random(len(X.data)) < 0.9)
    y, weight = rng.integers(n_classes, size=1500), rng.random(1500) * (rng.random(1500) < 0.8)
    summed, found = X.copy(), []
    summed.sum_duplicates()
    for table, n_jobs in (summed, 1), (X, 4):
        model = fg.SGDClassifier(n_jobs=n_jobs, **options)
        for part in slice(200), slice(200, None):
            model.partial_fit(table[part], y[part], range(n_classes), weight[part])
        found.append(model.decision_function(summed))
    assert_allclose(*found, atol=1e-7)
