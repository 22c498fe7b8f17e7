"""Refits of the coefficients that no bound holds."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastglm as fg
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.families import Loss
from fastglm.penalties import Regularizer
from fastglm.penalties.bounds import Bounds
from fastglm.solvers.proximal import face
from fastglm.solvers.proximal.problem import PenalizedProblem
from fastglm.solvers.result import Fit, Settings


@pytest.mark.parametrize("shape", [(300, 200), (30, 600)])
def test_hundreds_of_coefficients_reach_their_bounds_in_a_few_rounds(rng, shape):
    """From a start at which none is held. The wide face is refitted in the span of its rows."""
    X, y = rng.standard_normal(shape), rng.standard_normal(shape[0])
    penalty = Regularizer(1.0, bounds=Bounds(0.0))
    whole = PenalizedProblem(Observations(Design(X), y), Loss.named("gaussian"), penalty, False, Settings())
    fit, _ = face._refit(whole, penalty, Fit(np.ones((shape[1], 1)), np.zeros(1), 0), whole.everything)
    coef = fit.coef[:, 0]
    assert coef.min() == 0
    assert fit.n_iter < np.count_nonzero(coef == 0)
    assert_allclose(X[:, coef > 0].T @ (y - X @ coef), coef[coef > 0], atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"positive": True}, {"alpha": 1e-7, "l1_ratio": 1}])
def test_a_sparse_column_that_seldom_leaves_a_large_value(rng, options):
    X = np.c_[rng.standard_normal(50_000), np.arange(50_000) % 10_000 == 7]
    y, model = rng.poisson(np.exp(2 + X @ [0.3, 0.5])), fg.GLM("poisson", **options)
    plain = model.fit(X, y).coef_
    assert_allclose(model.fit(sp.csr_array(X + np.r_[0, 1e5]), y).coef_, plain, 1e-4)
