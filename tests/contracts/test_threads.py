"""Threads, forks and interrupts."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from fuzz import fuzz_interrupts
from helpers.models import MODELS
from joblib import Parallel, delayed
from numpy.testing import assert_array_equal
from sklearn.base import clone
from threadpoolctl import threadpool_info, threadpool_limits

import fastglm as fg
from fastglm import _threads


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60_000, 80))
    return X, X[:, 0] + rng.logistic(size=len(X)) > 0


def fitted_coef(X, y, n_jobs=None):
    return fg.LogisticRegression(n_jobs=n_jobs).fit(X, y).coef_


def test_threads_do_not_change_a_single_bit(data):
    assert_array_equal(fitted_coef(*data, 1), fitted_coef(*data, 5))


@pytest.mark.parametrize(
    ("model", "shape", "n_classes"),
    [
        (fg.Ridge, (2000, 403), 2),
        (fg.Ridge, (403, 2000), 2),
        (fg.Ridge, (1300, 1213), 2),
        (fg.LogisticRegression, (3000, 150), 2),
        (fg.LogisticRegression, (700, 19), 4),
    ],
)
def test_nor_do_threads_that_share_a_gram_matrix(rng, kernels, model, shape, n_classes):
    X = (
        pd.DataFrame(rng.standard_normal(shape))
        .add_prefix("x")
        .assign(level=pd.Categorical(rng.integers(0, 5, shape[0])))
    )
    y = rng.integers(0, n_classes, len(X))
    assert_array_equal(model(n_jobs=1).fit(X, y).coef_, model(n_jobs=48).fit(X, y).coef_)


@pytest.mark.parametrize("model", [fg.Ridge, fg.PoissonRegressor, fg.Lasso, fg.SGDRegressor])
@pytest.mark.parametrize("shape", [(400_000, 4), (900, 800), (800, 900)])
def test_one_job_means_no_other_thread(rng, monkeypatch, model, shape):
    monkeypatch.setattr(_threads._pool, "offer", None)
    X, y = rng.integers(0, 3, shape), rng.poisson(2, shape[0])
    assert model(n_jobs=1).fit(X, y).score(X, y) > -1


def test_concurrent_calls(data):
    X, y = data
    model = fg.LogisticRegression().fit(X, y)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(model.predict_proba, [X] * 12))
        coefs = list(pool.map(fitted_coef, [X] * 3, [y] * 3))
    assert_array_equal(results, [model.predict_proba(X)] * 12)
    assert_array_equal(coefs, [model.coef_] * 3)


def test_fits_in_joblib_workers(data):
    jobs = [delayed(fg.LogisticRegression().fit)(*data), delayed(fg.build_info)()]
    model, info = Parallel(2)(jobs)
    assert_array_equal(model.coef_, fitted_coef(*data))
    assert info["threads"] <= max(1, fg.build_info()["threads"] // 2)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux alone")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fit_after_a_fork(data):
    expected = fitted_coef(*data, 2)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_array_equal(fitted_coef(*data, 2), expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux alone")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_every_fit_works_after_a_fork(rng):
    X = rng.standard_normal((8000, 30))
    y = 1 + (X[:, 0] + rng.logistic(size=8000) > 0)

    def coefs():
        return np.concatenate([clone(model).fit(X, y).coef_.ravel() for model in MODELS])

    expected = coefs()
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_array_equal(coefs(), expected))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="a process cannot send itself Ctrl-C")
def test_an_interrupt_ends_a_fit_that_would_take_days(data):
    model = fg.GLM(solver="gd", learning_rate=1e-9, max_iter=10**9, tol=None)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(*data)
    assert not hasattr(model, "coef_")
    assert fitted_coef(*data)[0, 0] == pytest.approx(1, abs=0.05)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no interval timer")
def test_interrupts_at_random_moments_never_hang_a_fit_from_batches():
    subprocess.run([sys.executable, fuzz_interrupts.__file__, "300"], check=True)


def test_a_failed_task_ends_the_job():
    done = []
    with pytest.raises(ZeroDivisionError):
        _threads.run_all([lambda: 1 / 0] + [lambda: done.append(threading.Event().wait(0.01))] * 500)
    assert len(done) < 500


def test_the_instruction_set_can_be_chosen():
    command = [sys.executable, "-P", "-c", "import fastglm; print(fastglm.build_info()['instruction_set'])"]
    result = subprocess.run(
        command, env=os.environ | {"FASTGLM_ISA": "baseline"}, capture_output=True, text=True
    )
    assert result.stdout == "baseline\n"


def test_blas_gets_its_threads_back_from_concurrent_fits(data):
    X, y = data[0][:500, :30], data[1][:500]
    with threadpool_limits(3), ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: fg.RidgeCV(np.logspace(-1, 1, 20)).fit(X, y), range(60)))
        assert {own["num_threads"] for own in threadpool_info() if own["user_api"] == "blas"} <= {3}
