"""SGDClassifier and SGDRegressor as users meet them: options, frames, bad input and resources."""

import _thread
import re
import threading
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers.memory import assert_flat_memory
from helpers.sgd_problems import KINDS, problem, stream, weights
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastglm as fg

EXCUSED = {
    f"check_sample_weight_equivalence_on_{storage}_data": "one large step is not several small ones"
    for storage in ("dense", "sparse")
}


def snapshot(model):
    return model._state.records.tobytes(), weights(model).tobytes(), model.t_, list(model.loss_history_)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([fg.SGDClassifier(), fg.SGDRegressor()], expected_failed_checks=lambda _: EXCUSED)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(PolynomialFeatures(1), fg.SGDClassifier(random_state=0))
    grid = {"sgdclassifier__loss": ["log_loss", "hinge"], "sgdclassifier__alpha": [1e-3, 1e3]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(*load_wine(return_X_y=True))
    assert search.best_params_["sgdclassifier__alpha"] == 1e-3
    assert search.best_score_ > 0.9


@pytest.mark.parametrize("kind", KINDS)
def test_one_row_is_predicted_as_in_a_table(kernels, rng, kind):
    model, X, y = problem(kind, penalty="l1", alpha=0.01, random_state=0)
    model.fit(X, y)
    offset = rng.standard_normal((300, 10) if kind in ("softmax", "ovr") else 300)
    z = model.predict(X, offset) if kind == "real" else model.decision_function(X, offset)
    assert_allclose(z, X @ model.coef_.T.squeeze() + model.intercept_ + offset)
    for name in ["predict"] + ["predict_proba", "decision_function"] * (kind != "real"):
        method = getattr(model, name)
        for row in X[:1], np.float32(X[:1]), X[:1].astype(">f8"), X[:1].tolist(), np.asfortranarray(X)[:1]:
            assert_allclose(method(row), method(X)[:1])
        assert_allclose(method(sp.csr_array(X[:3]), offset[:3]), method(X, offset)[:3])


@pytest.mark.parametrize("storage", [np.array, sp.csr_array])
@pytest.mark.parametrize("n_rows", [1, 2, 100])
@pytest.mark.parametrize("rate", ["auto", "constant"])
@pytest.mark.parametrize("kind", ["real", "binary", "softmax"])
def test_a_bad_chunk_changes_nothing(kind, rate, n_rows, storage):
    model, X, y = problem(kind, learning_rate=rate)
    before = snapshot(stream(model, X, y, [0, 30]))
    for value, cause in (np.nan, "NaN.*column 3"), (-np.inf, "infinity in column 3"), (1e200, "so large"):
        chunk = X[:n_rows].copy()
        chunk[-1, 3] = value
        with pytest.raises(ValueError, match=cause):
            model.partial_fit(storage(chunk), y[:n_rows])
        with pytest.raises(ValueError, match=cause):
            model.fit(storage(np.r_[X, chunk]), np.r_[y, y[:n_rows]])
        if not np.isfinite(value):
            with pytest.raises(ValueError, match=cause):
                model.predict(storage(chunk))
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(storage(X[:n_rows]), np.full(n_rows, np.nan))
    with pytest.raises(ValueError, match="expecting 11 features"):
        model.partial_fit(storage(X[:n_rows, 1:]), y[:n_rows])
    with pytest.raises(ValueError, match="must not be negative"):
        model.partial_fit(storage(X[:n_rows]), y[:n_rows], sample_weight=-np.ones(n_rows))
    assert snapshot(model) == before


@pytest.mark.parametrize("storage", [np.array, sp.csr_array])
@pytest.mark.parametrize(
    ("kind", "loss", "eta0"),
    [
        ("real", "squared_error", 0.4),
        ("real", "poisson", 5),
        ("binary", "squared_error", 9),
        ("ovr", "squared_hinge", 9),
    ],
)
def test_divergence_names_a_safe_step(kind, loss, eta0, storage):
    model, X, y = problem(
        kind, loss=loss, learning_rate="constant", eta0=1e-3, max_iter=5, tol=None, random_state=0
    )
    X, y = storage(X), abs(y)
    model.fit(X, y).set_params(eta0=eta0)
    before = snapshot(model)
    for learn in model.fit, model.partial_fit:
        with pytest.raises(fg.DivergenceError) as caught:
            learn(X, y)
    assert snapshot(model) == before
    safe = float(re.search(r"A step of (\S+)", str(caught.value))[1])
    history = model.set_params(eta0=safe).fit(X, y).loss_history_
    assert history[-1] < history[0]


def test_divergence_is_found_row_by_row():
    model, X, y = problem("real", learning_rate="constant", eta0=2)
    with pytest.raises(fg.DivergenceError):
        stream(model, X, y, range(301))
    assert abs(model.coef_).max() < 1e6


@pytest.mark.parametrize(
    "option",
    [
        {"loss": "log"},
        {"penalty": "l3"},
        {"alpha": -1},
        {"l1_ratio": 2, "penalty": "elasticnet"},
        {"learning_rate": "fast"},
        {"eta0": 0, "learning_rate": "constant"},
        {"eta0": 1, "alpha": 1, "learning_rate": "constant"},
        {"average": -1},
        {"average": "yes"},
        {"max_iter": 0},
        {"tol": -1},
        {"epsilon": 0, "loss": "huber"},
        {"multi_class": "multinomial", "loss": "hinge"},
        {"class_weight": {5: 1}},
        {"validation_fraction": 1, "early_stopping": True},
        {"random_state": -1},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    model, X, y = problem("binary", **option) if "multi_class" not in option else problem("binary")
    with pytest.raises(ValueError, match=next(iter(option))):
        model.set_params(**option).fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_labels_of_a_stream(rng):
    X, model = rng.standard_normal((4, 2)), fg.SGDClassifier()
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit(X, list("abab"))
    with pytest.raises(ValueError, match="only one class"):
        model.fit(X, list("aaaa"))
    model.partial_fit(X, list("cccc"), classes=["c", "a", "b"]).partial_fit(X[:1], ["c"], classes=list("bca"))
    assert_array_equal(model.predict(X), list("cccc"))
    with pytest.raises(ValueError, match=r"labels \['d'\]"):
        model.partial_fit(X[:1], ["d"])
    with pytest.raises(ValueError, match="not the same"):
        model.partial_fit(X[:1], ["a"], classes=["a", "b"])
    assert model.t_ == 6
    assert not hasattr(fg.SGDClassifier("hinge"), "predict_proba")


def test_class_weights_multiply_the_rows_weights():
    model, X, y = problem("softmax", random_state=0)
    expected = weights(model.fit(X, y, sample_weight=np.where(y == 2, 3.0, 1)))
    assert_array_equal(weights(model.set_params(class_weight={2: 3}).fit(X, y)), expected)
    expected = weights(clone(model).fit(X[y > 0], y[y > 0]))
    assert_array_equal(weights(model.fit(X, y, sample_weight=y > 0)), expected)
    with pytest.raises(ValueError, match="balanced"):
        model.set_params(class_weight="balanced").partial_fit(X[y > 0], y[y > 0])


def test_stopping(capsys):
    model, X, y = problem("softmax", random_state=0, verbose=True)
    assert 5 < model.fit(X, y).n_iter_ == len(model.loss_history_) < 100
    assert "loss=" in capsys.readouterr().err
    model.set_params(early_stopping=True, validation_fraction=0.2).fit(X, y)
    assert model.t_ == 240 * model.n_iter_ + 1
    assert len(model.validation_loss_history_) == model.n_iter_
    assert model.validation_loss_history_[-1] > model.loss_history_[-1]
    with pytest.raises(ValueError, match="early_stopping"):
        model.partial_fit(X, y)
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        model.set_params(max_iter=2).fit(X, y)


def test_the_adaptive_rate_settles_at_the_optimum():
    model, X, y = problem("real", learning_rate="adaptive", penalty=None, random_state=0)
    assert_allclose(model.fit(X, y).predict(X), fg.LinearRegression().fit(X, y).predict(X), atol=0.05)


@pytest.mark.parametrize("rate", ["auto", "constant"])
@pytest.mark.parametrize("kind", ["real", "softmax"])
def test_starting_from_weights(kind, rate):
    model, X, y = problem(kind, learning_rate=rate, max_iter=1, tol=None, random_state=0)
    cold, best = model.fit(X, y).loss_history_[0], clone(model).set_params(max_iter=30).fit(X, y)
    assert model.fit(X, y, best.coef_, best.intercept_).loss_history_[0] < 0.9 * cold
    assert best.set_params(warm_start=True, max_iter=1).fit(X, y).loss_history_ == model.loss_history_
    assert best.fit(X[:, 1:], y).coef_.shape[-1] == 10
    with pytest.raises(ValueError, match="coef must have shape"):
        model.fit(X, y, coef_init=[1, 2])


def test_weights_can_be_assigned_and_parameters_changed_in_a_stream():
    model, X, y = problem("binary", penalty="l1")
    model.fit(X, y)
    with pytest.raises(ValueError, match="read-only"):
        model.coef_[0, 0] = 1
    model.coef_, model.intercept_ = np.ones((1, 11)), 2
    assert_allclose(model.decision_function(X), X.sum(axis=1) + 2)
    model.set_params(learning_rate="constant", eta0=1e-9).partial_fit(X[:1], y[:1])
    assert_allclose(model.decision_function(X), X.sum(axis=1) + 2, atol=1e-6)
    with pytest.raises(ValueError, match="alpha"):
        model.set_params(alpha=-1).partial_fit(X[:1], y[:1])


def test_a_model_in_read_only_memory_goes_on_learning(tmp_path):
    model, X, y = problem("real")
    joblib.dump(model.fit(X, y), tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    assert_array_equal(loaded.partial_fit(X[:1], y[:1]).coef_, model.partial_fit(X[:1], y[:1]).coef_)


def test_frames_with_categories(rng):
    kind = pd.CategoricalDtype(["b", "a", "c"])
    frame = pd.DataFrame({"town": rng.choice(list("abc"), 500), "age": rng.uniform(20, 70, 500)})
    frame = frame.astype({"town": kind})
    y = (frame.age / 10 + (frame.town == "a")).to_numpy()
    dummies = np.c_[np.eye(3)[frame.town.cat.codes], frame.age]
    model = fg.SGDRegressor(random_state=0).fit(frame, y)
    assert list(model.coef_names_) == ["town[b]", "town[a]", "town[c]", "age"]
    assert_allclose(model.coef_, clone(model).fit(dummies, y).coef_, atol=1e-10)
    assert_allclose(model.predict(frame[["age", "town"]].astype({"town": str})[:2]), y[:2], atol=0.02)
    streamed = stream(clone(model), frame, y, [0, 1, 2, 500])
    assert_allclose(streamed.coef_, clone(model).partial_fit(dummies, y).coef_, atol=1e-10)
    free = fg.SGDRegressor(penalty=None, max_iter=1, tol=None, shuffle=False)
    assert_allclose(stream(clone(free), frame, y, [0, 9, 500]).coef_, free.fit(frame, y).coef_)
    with pytest.raises(ValueError, match="'town' has the level 'z'"):
        streamed.predict(frame.assign(town="z"))


def test_one_row_and_more_columns_than_rows(rng):
    X, y = rng.standard_normal((10, 200)), rng.standard_normal(10)
    assert fg.SGDRegressor().fit(X[:1], y[:1]).predict(X[:1]) == pytest.approx(y[0])
    assert fg.SGDRegressor(random_state=0).fit(X, y).score(X, y) > 0.99


def test_a_broken_sparse_matrix_is_refused():
    X = sp.csr_array(np.eye(3))
    model = fg.SGDRegressor().partial_fit(X, [1, 2, 3])
    X.indices[1] = 3
    with pytest.raises(ValueError, match="broken sparse"):
        model.partial_fit(X, [1, 2, 3])


def test_a_million_columns_cost_a_few_vectors_and_a_row_none(rng):
    X = sp.csr_array((np.ones(5000), (np.arange(5000) // 10, rng.integers(10**6, size=5000))), (500, 10**6))
    y, row = rng.integers(2, size=500), X[:1]
    tracemalloc.start()
    model = fg.SGDClassifier(penalty="elasticnet", max_iter=3, tol=None).fit(X, y)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    model.partial_fit(row, y[:1]).predict_proba(row)
    extra = tracemalloc.get_traced_memory()[1] - held
    tracemalloc.stop()
    assert peak < 9 * 8e6
    assert extra < 1e5


@pytest.mark.parametrize("n_rows", [3, 400])
def test_a_bad_chunk_of_a_wide_stream_changes_nothing(n_rows):
    model, X, y = problem("binary", 500)
    X = sp.hstack([sp.csr_array(X), sp.csr_array((500, 3000))], format="csr")
    before = snapshot(stream(model, X, y, [0, 100]))
    chunk = X[100 : 100 + n_rows]
    chunk.data[-1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(chunk, y[100 : 100 + n_rows])
    assert snapshot(model) == before


def test_coefficients_follow_each_change_and_cannot_be_written():
    model, X, y = problem("softmax")
    for stop in 100, 101, 300:
        expected = stream(clone(model), X, y, [0, stop]).coef_
        assert_allclose(
            stream(model, X, y, [int(getattr(model, "t_", 1)) - 1, stop]).coef_, expected, atol=1e-10
        )
    with pytest.raises(ValueError, match="WRITEABLE"):
        model.coef_.flags.writeable = True
    model.coef_ = 2 * expected
    assert_allclose(model.coef_, 2 * expected)


@pytest.mark.parametrize("storage", [np.array, sp.csr_array])
def test_an_endless_stream_keeps_memory_flat(monkeypatch, storage):
    monkeypatch.setattr("fastglm.estimators.sgd_base.LONGEST_HISTORY", 100)
    model, X, y = problem("binary")
    rows = [(storage(X[i : i + 1]), y[i : i + 1]) for i in range(len(y))]
    model.partial_fit(X, y, [0, 1])
    assert_flat_memory(lambda i: model.partial_fit(*rows[i % len(rows)]))


def test_ctrl_c_ends_a_fit_and_keeps_the_model():
    model, X, y = problem("real")
    before = weights(model.fit(X, y))
    threading.Timer(0.05, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.set_params(max_iter=10**7, tol=None).fit(X, -y)
    assert_array_equal(weights(model), before)
