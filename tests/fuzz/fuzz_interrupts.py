"""Interrupt small fits from batches at random moments. None may hang, leak a thread or spoil a later fit.

Run `PYTHONPATH=tests python -m fuzz.fuzz_interrupts 10000` for that many interrupts. It needs Unix.
"""

import _thread
import faulthandler
import signal
import sys
import time

import numpy as np
from numpy.testing import assert_array_equal
from sklearn.base import clone

import fastglm as fg

HANG = 60  # seconds after which the process prints its stacks and exits
MODELS = [fg.PoissonRegressor(0.01, n_jobs=2), fg.Ridge(n_jobs=2), fg.LogisticRegression(n_jobs=3)]


def timed_fit(model, batches):
    began = time.perf_counter()
    return model.fit_batches(lambda: batches).coef_, time.perf_counter() - began


def was_interrupted(model, batches, delay):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        model.fit_batches(lambda: batches)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        return True
    return False


def fuzz(count):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((12_000, 24))
    y = 1.0 * (X[:, 0] > rng.logistic(size=len(X)))
    batches = list(zip(np.split(X, cuts := [500, 1000, 1500, 2000]), np.split(y, cuts), strict=True))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for model in map(clone, MODELS):
        expected, seconds = min((timed_fit(model, batches) for _ in range(3)), key=lambda found: found[1])
        n_interrupts = 0
        while n_interrupts < count / len(MODELS):
            faulthandler.dump_traceback_later(HANG, exit=True)
            n_interrupts += was_interrupted(model, batches, rng.uniform(1e-6, seconds))
            assert_array_equal(model.coef_, expected)
        assert_array_equal(timed_fit(model, batches)[0], expected)
    time.sleep(0.2)  # for helpers that were told to end
    return _thread._count()


if __name__ == "__main__":
    n_threads = fuzz(int(sys.argv[1]))
    print(f"No fit hung, and {n_threads} other threads are left.")
    sys.exit(n_threads > 2 * max(model.n_jobs for model in MODELS))
