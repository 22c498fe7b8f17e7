"""Tables, and sources that give them in batches."""

from itertools import pairwise

import numpy as np
import pandas as pd
from helpers.storages import patchy
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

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
