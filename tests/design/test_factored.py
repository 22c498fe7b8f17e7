"""A factored design behaves as its product does."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from fastglm._kernels import kernels
from fastglm.design.factored import Factored
from fastglm.design.matrix import Design
from fastglm.design.observations import LossSpec, Observations
from fastglm.families import Loss, Softmax

ORDERS = (
    kernels.GRADIENT,
    kernels.DIAGONAL,
    kernels.DIAGONALS,
    kernels.GRAM,
    kernels.CLASS_BLOCKS,
    kernels.FULL_HESSIAN,
)


def factored(n_values, is_view):
    rng = np.random.default_rng(0)
    dense, thin = (
        rng.normal(size=(300, 2)),
        sp.random_array((300, 3 + n_values), density=0.1, random_state=rng).tocsr(),
    )
    basis = rng.normal(size=(n_values, 4))
    design = Factored.of(Design(dense, thin), [3, sp.csr_array(basis)])
    X, rows = np.hstack([dense, thin[:, :3].toarray(), thin[:, 3:] @ basis]), np.arange(5, 300, 2)
    return (design.take(rows), X[rows]) if is_view else (design, X)


@pytest.mark.parametrize("is_view", [False, True])
def test_products(is_view):
    design, X = factored(20, is_view)
    coef, values = np.sin(np.arange(18.0)).reshape(9, 2), np.cos(X[:, :3])
    assert_allclose(design.predictor(coef, np.ones(2)), X @ coef + 1, atol=1e-12)
    assert_allclose(design.transposed_product(values), X.T @ values, atol=1e-12)
    assert_allclose(pickle.loads(pickle.dumps(design)).dense_rows(3, 1000), X[3:], atol=1e-12)
    assert "sparse" not in vars(design)
    assert_allclose(Design.dense_rows(design, 0, 1000), X, atol=1e-12)


@pytest.mark.parametrize("n_values", [20, 1100])
@pytest.mark.parametrize("loss", [Loss.named("poisson"), Loss(Softmax(3), "logit")], ids=["one", "three"])
def test_sums_of_every_order(n_values, loss):
    design, X = factored(n_values, True)
    y, spec = np.arange(len(X)) % 3.0, LossSpec(loss, design.centre(), loss.n_outputs)
    theta = np.sin(np.arange(10.0 * loss.n_outputs)) / 50
    ours, plain = (Observations(d, y).evaluator(spec) for d in (design, Design(X)))
    for order in ORDERS:
        assert_allclose(ours(theta, order), plain(theta, order), rtol=1e-10, atol=1e-9)
