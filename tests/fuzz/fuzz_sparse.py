"""Feed damaged sparse matrices to the estimators: each must work or raise ValueError, and never crash.

Run `PYTHONPATH=tests python -m fuzz.fuzz_sparse SECONDS [SEED]`.
"""

import sys
import time
import warnings
from collections import Counter

import numpy as np
import scipy.sparse as sp

import fastglm as fg

PARTS = {
    "csr": ["data", "indices", "indptr"],
    "csc": ["data", "indices", "indptr"],
    "bsr": ["data", "indices", "indptr"],
    "coo": ["data", "row", "col"],
    "dia": ["data", "offsets"],
}
MODELS = [
    lambda: fg.LogisticRegression(max_iter=20),
    fg.Ridge,
    fg.LinearRegression,
    lambda: fg.Lasso(0.01, max_iter=20),
    lambda: fg.SGDClassifier(max_iter=2),
    lambda: fg.SGDRegressor(max_iter=2, penalty="l1"),
]


def damaged(array, rng):
    array = array.copy()
    match rng.integers(7):
        case 0 | 1 if array.size:
            array.flat[rng.integers(array.size)] = rng.choice([-1, 0, 1, 7, 40, 2**31 - 1, -(2**31)]).astype(
                array.dtype
            )
        case 2:
            return array[: rng.integers(len(array) + 1)]
        case 3:
            return np.concatenate([array, array[: rng.integers(5)]])
        case 4:
            return array.astype(rng.choice(["i1", "u2", "i4", ">i4", "i8", "u8", "f4", "?"]))
        case 5:
            return array[::-1] if rng.integers(2) else array.repeat(2, axis=0)[::2]
        case _:
            return array[:, None] if rng.integers(2) else np.broadcast_to(array[:1], array.shape)
    return array


def fuzz(seconds, seed=0):
    rng, outcomes, deadline = np.random.default_rng(seed), Counter(), time.monotonic() + seconds
    while time.monotonic() < deadline or outcomes.total() < 300:
        shape, layout = rng.integers([4, 1], 30), rng.choice(list(PARTS))
        clean = sp.csr_array(rng.random(shape) * (rng.random(shape) < 0.4))
        y, X = np.arange(shape[0]) % rng.integers(2, 4), clean.asformat(layout, copy=True)
        with warnings.catch_warnings(action="ignore"):
            for part in rng.choice(PARTS[layout], rng.integers(1, 3)):
                if getattr(X, part).size:
                    setattr(X, part, damaged(getattr(X, part), rng))
            model = MODELS[rng.integers(len(MODELS))]().fit(clean, y)
            for method, arguments in ("predict", [X]), ("fit", [X, y]), ("partial_fit", [X, y]):
                try:
                    getattr(model, method, model.fit)(*arguments)
                    outcomes["accepted"] += 1
                except ValueError:
                    outcomes["refused"] += 1
    return outcomes


if __name__ == "__main__":
    print(fuzz(*map(int, sys.argv[1:])))
