"""What can be estimated under separation, beside the answer of a linear program."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import null_space
from scipy.optimize import linprog

import fastglm as fg

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.SeparationWarning")


def free_coefficients(falling, still):
    """Those that no row pins, once every one of the `falling` rows that can go to minus infinity has."""
    k, p = falling.shape
    costs, bounds = np.r_[np.zeros(p), -np.ones(k)], [(None, None)] * p + [(0, 1)] * k
    pinned = np.c_[still, np.zeros((len(still), k))], np.zeros(len(still))
    goes = linprog(costs, np.c_[falling, np.eye(k)], np.zeros(k), *pinned, bounds).x[p:] > 0.5
    return abs(null_space(np.r_[still, falling[~goes], np.zeros((1, p))])).max(axis=1, initial=0) > 1e-8


@pytest.mark.parametrize("family", ["poisson", "binomial", "softmax"])
@pytest.mark.parametrize("seed", range(8))
def test_separation_through_two_factors(family, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({name: rng.integers(0, 5, 30).astype(str) for name in "ab"})
    A = np.c_[np.ones(30), pd.get_dummies(X, drop_first=True)]
    if family == "poisson":
        model, y = fg.GLM(family), rng.poisson(0.3, 30)
        free = free_coefficients(A[y == 0], A[y > 0])
    else:
        n_classes = 2 if family == "binomial" else 3
        model, y = fg.LogisticRegression(alpha=0), rng.permutation([0] * 9 + [*range(n_classes)] * 11)[:30]
        units = np.eye(n_classes)[:, 1:]
        rivals = [
            np.kron(units[k] - units[c], row) for row, c in zip(A, y, strict=True) for k in range(n_classes)
        ]
        free = free_coefficients(np.array(rivals), np.zeros((1, len(rivals[0]))))
    assert model.fit(X, y).summary(X, y).estimable.tolist() == (~free).tolist()


def test_a_contrast_survives_the_loss_of_its_base(rng):
    X = pd.DataFrame({"kind": rng.choice(list("abc"), 300)})
    y, others = rng.poisson(2, 300) * (X.kind != "a"), X.kind != "a"
    table, without = (
        fg.GLM("poisson").fit(*data).summary(*data) for data in [(X, y), (X[others], y[others])]
    )
    assert table.test("kind[b] = kind[c]") == pytest.approx(without.test("kind[c]"), rel=1e-4)
