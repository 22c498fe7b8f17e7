"""Dask arrays and frames, on local threads and on worker processes."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers.batches import CUTS, N, assert_same_fit, policies, table
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastglm as fg

dask = pytest.importorskip("dask")
da, dd, distributed = map(pytest.importorskip, ["dask.array", "dask.dataframe", "distributed"])

UNEVEN = tuple(np.diff(CUTS).tolist())


def chunked(array, lengths=UNEVEN):
    return da.from_array(array, {0: lengths} | dict.fromkeys(range(1, array.ndim), -1))


@pytest.fixture(scope="module")
def cluster():
    """Its workers have no nanny, since closing one that is restarting a killed worker can hang."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "set_as_default": False}
    with distributed.Client(n_workers=0, **options) as client, ExitStack() as workers:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", client.scheduler.address]
        command += ["--no-nanny", "--no-dashboard", "--nthreads=1", "--host=127.0.0.1"]
        for _ in range(2):
            worker = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
            workers.enter_context(worker)
            workers.callback(worker.kill)
        client.wait_for_workers(2, timeout=120)
        yield client


@pytest.fixture
def client(cluster):
    with dask.config.set(scheduler=cluster):
        yield cluster


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (fg.LinearRegression(), "two targets"),
        (fg.Ridge([1, 900]), "two targets"),
        (fg.PoissonRegressor(0.01), "count"),
        (fg.LogisticRegression(class_weight="balanced"), "labels"),
        (fg.LogisticRegression(multi_class="ovr"), "labels"),
        (fg.LogisticRegression(300, l1_ratio=1), "binary"),
        (fg.BayesianRidge(), "real"),
    ],
    ids=str,
)
def test_sorted_uneven_and_empty_partitions_give_the_fit_in_memory(rng, client, model, kind):
    X, y = table(rng, kind)
    order = np.argsort(y.reshape(N, -1)[:, 0], kind="stable")
    data = X[order], y[order], rng.integers(0, 3, N), rng.random((N, 3) if kind == "labels" else y.shape)
    assert_same_fit(model.fit(*client.persist(list(map(chunked, data)))), clone(model).fit(*data))


def test_a_softmax_path_on_partitions_that_lack_classes(rng):
    X, y = table(rng, "labels")
    X, y = X[np.argsort(y)], np.sort(y)
    paths = [fg.regularization_path(A, y, "multinomial", alphas=[0.01]) for A in (chunked(X), X)]
    assert_allclose(paths[0].coefs, paths[1].coefs, atol=1e-3)


def test_solvers_that_send_their_own_functions(rng, client):
    X, y = table(rng, "real")
    X = np.c_[X, X[:, 0], X[:, 1] + 1e-7 * X[:, 2] ** 2]
    model = fg.LinearRegression().fit(chunked(X), y)
    assert_allclose(model.predict(X), clone(model).fit(X, y).predict(X), atol=1e-6)


def test_a_logistic_fit_of_100_columns_takes_at_most_8_passes(rng):
    X = rng.standard_normal((40_000, 100))
    y, graphs = X[:, :9].sum(axis=1) / 3 > rng.logistic(size=40_000), []
    with dask.callbacks.Callback(start=graphs.append):
        model = fg.LogisticRegression(0).fit(chunked(X, 2000), chunked(y, 2000))  # more than one task joins
    assert 1 < len(graphs) <= 8
    assert_same_fit(model, clone(model).fit(X, y))


LAYOUTS = {
    "chunks of columns": lambda X, y: (da.from_array(X, (5000, 2)), chunked(y, 5000)),
    "other chunks in y": lambda X, y: (chunked(X, 4000), chunked(y, (1, 2, N - 3))),
    "y in memory": lambda X, y: (chunked(X), y.tolist()),
    "X in memory": lambda X, y: (X, chunked(y)),
    "sparse chunks": lambda X, y: (chunked(X, 5000).map_blocks(sp.csr_array), chunked(y, 5000)),
    "unknown lengths": lambda X, y: (dd.from_array(X, 5000).values, dd.from_array(y, 5000).values),
    "unknown and other lengths": lambda X, y: (dd.from_array(X, 5000).values, dd.from_array(y, 700).values),
    "a frame and an array": lambda X, y: (dd.from_array(X, 5000), chunked(y, 4000)),
    "an array and a series": lambda X, y: (chunked(X, 4000), dd.from_array(y, 5000)),
    "series of other lengths": lambda X, y: (dd.from_array(X, 5000), dd.from_array(y, 700)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_are_matched_by_position_however_they_are_cut(rng, layout):
    X, y = table(rng, "real")
    assert_same_fit(fg.Ridge().fit(*LAYOUTS[layout](X, y)), fg.Ridge().fit(X, y), 1e-9)


def test_a_frame_with_levels_that_no_partition_has_all_of(rng, client):
    frame, y = policies(rng)
    frame["firm"] = rng.choice([f"firm {k}" for k in range(30)], N)
    lazy = dd.from_pandas(frame.assign(y=y), 3).persist()
    X, names = lazy.drop(columns=["y", "firm"]), frame.drop(columns="firm")
    model, expected = fg.PoissonRegressor(0).fit(X, lazy.y), fg.PoissonRegressor(0).fit(names, y)
    assert_same_fit(model, expected)
    assert_allclose(model.predict(X).compute(), expected.predict(names), rtol=1e-5)
    found, wanted = (
        model.summary(X, lazy.y, "cluster", lazy.firm),
        model.summary(names, y, "cluster", frame.firm),
    )
    assert_allclose(found.std_error, wanted.std_error, rtol=1e-8)
    assert found.aic == pytest.approx(wanted.aic)


def test_columns_of_parquet_files_which_dask_groups_differently(rng, tmp_path):
    X, y = table(rng, "real", 600)
    frame = pd.DataFrame(X, columns=list("abcde"))
    dd.from_pandas(frame.assign(y=y), 6).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    assert_same_fit(fg.Ridge().fit(lazy[list("abcde")], lazy.y), fg.Ridge().fit(frame, y), 1e-9)


@pytest.mark.parametrize(
    ("model", "kind", "cov_type"),
    [
        (fg.LinearRegression(), "real", "HC3"),
        (fg.GammaRegressor(0), "amount", "nonrobust"),
        (fg.LogisticRegression(0), "labels", "HC0"),
        (fg.LogisticRegression(0, class_weight="balanced"), "binary", "cluster"),
    ],
    ids=str,
)
def test_a_summary_equals_the_one_in_memory(rng, model, kind, cov_type):
    (X, y), weights = table(rng, kind), rng.integers(1, 3, N)
    groups = rng.integers(0, 50, N) if cov_type == "cluster" else None
    model.fit(X, y, weights)
    found, expected = (
        model.summary(A, y, cov_type, groups, sample_weight=weights) for A in (chunked(X, 5000), X)
    )
    assert_allclose(found.std_error, expected.std_error, rtol=1e-7)
    assert_allclose(
        [found.deviance, found.null_deviance, found.aic],
        [expected.deviance, expected.null_deviance, expected.aic],
    )
    with pytest.raises(ValueError, match="not the training data"):
        model.summary(chunked(X[::-1], 5000), y, sample_weight=weights)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (fg.Ridge(), "two targets"),
        (fg.PoissonRegressor(), "count"),
        (fg.LogisticRegression(), "labels"),
        (fg.SGDClassifier(max_iter=1, tol=None), "binary"),
        (fg.SGDRegressor(max_iter=1, tol=None), "real"),
    ],
    ids=str,
)
def test_predictions_are_lazy_and_stay_those_of_the_model_at_the_time(rng, model, kind):
    (X, y), graphs = table(rng, kind), []
    offset = rng.random((N, 3) if kind == "labels" else y.shape)
    assert model.fit(X, y).score(chunked(X), chunked(y), offset=offset) == model.score(X, y, offset=offset)
    methods = [
        m for m in ("predict", "predict_proba", "predict_log_proba", "decision_function") if hasattr(model, m)
    ]
    expected = [getattr(model, method)(X, offset) for method in methods]
    with dask.callbacks.Callback(start=graphs.append):
        lazy = [getattr(model, method)(chunked(X), offset) for method in methods]
    assert not graphs
    model.fit(X[::-1], y)
    for found, wanted in zip(lazy, expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        compare = assert_allclose if wanted.dtype == float else assert_array_equal
        compare(found.compute(), wanted)


def test_bayesian_spreads_and_diagnostics(rng):
    X, y = table(rng, "real")
    model, offset = fg.BayesianRidge().fit(X, y), rng.random(N)
    assert_allclose(dask.compute(*model.predict(chunked(X), True, offset)), model.predict(X, True, offset))
    model = fg.LinearRegression().fit(X, y)
    assert_allclose(model.diagnostics(chunked(X), y).leverage, model.diagnostics(X, y).leverage)


def test_only_sums_and_a_sample_leave_the_workers(rng, client):
    X = da.random.default_rng(0).standard_normal((1_600_000, 5), chunks=(400_000, -1))
    X, y = client.persist([X, X[:, 0] + da.random.default_rng(1).logistic(size=len(X), chunks=400_000) > 0])
    sizes = []

    def measuring(*args, **options):
        results = client.get(*args, **options)
        sizes.append(len(pickle.dumps(results)))
        return results

    with dask.config.set(scheduler=measuring):
        model = fg.LogisticRegression().fit(X, y)
    assert_allclose(model.coef_[0], [1, 0, 0, 0, 0], atol=0.01)
    assert sizes[0] < X.nbytes / 20
    assert max(sizes[1:]) < 5000


def test_bad_input_is_refused_and_leaves_the_model_as_it_was(rng):
    X, y = table(rng, "binary")
    model = fg.LogisticRegression().fit(X, y)
    before = pickle.dumps(model)
    drawn_anew = chunked(X).map_blocks(lambda block: np.random.default_rng().random(block.shape))
    for data, message in [
        ((chunked(X), y[1:]), "inconsistent numbers"),
        ((chunked(X), None), "requires y"),
        ((chunked(y), y), "rows and columns"),
        ((chunked(X * [1, 1, np.nan, 1, 1]), y), r"NaN .* column 2"),
        ((drawn_anew, y), "data changed"),
        ((dd.from_pandas(pd.DataFrame(X[:0]), 1), y[:0]), "no rows to fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*data)
    assert pickle.dumps(model) == before
    with pytest.raises(ValueError, match="Dask collection"):
        fg.SGDClassifier().fit(chunked(X), y)


def test_a_worker_that_is_killed_in_mid_fit_changes_nothing(rng, client, tmp_path):
    X, y = table(rng, "labels")
    victims = set(client.run(os.getpid).values())

    def deadly(block, block_id=None):
        """Counts the readings of the last partition, and kills the worker that makes the third."""
        if block_id[0] == 3:
            with open(tmp_path / "readings", "a") as file:
                file.write(".")
            if (tmp_path / "readings").read_text() == "..." and os.getpid() in victims:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return block

    A, b = client.persist([chunked(X, 3000), chunked(y, 3000)])
    expected = fg.LogisticRegression().fit(A, b)
    model = fg.LogisticRegression().fit(A.map_blocks(deadly, meta=X[:0]), b)
    assert len(victims - set(client.run(os.getpid).values())) == 1
    assert_array_equal(model.coef_, expected.coef_)
    assert_array_equal(model.intercept_, expected.intercept_)
