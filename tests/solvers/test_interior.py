"""Weak penalties, on which coordinate descent crawls, and directions that a Gram matrix takes for flat."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.sparse_problems import fitted, path_violation, problem, recorded_fits, violation
from numpy.testing import assert_allclose
from scipy.linalg import null_space
from scipy.optimize import lsq_linear

import fastglm as fg
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.families import Loss
from fastglm.penalties import ElasticNetPenalty, Regularizer
from fastglm.solvers import costs
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal import interior
from fastglm.solvers.proximal.newton_system import NewtonSystem
from fastglm.solvers.proximal.problem import PenalizedProblem
from fastglm.solvers.result import Settings


@pytest.fixture
def taken_over(monkeypatch, no_small_tables):
    """The fits of the interior-point method, which takes over after one step of descent."""
    monkeypatch.setattr(costs, "before_interior_point", lambda *_: 1.0)
    return recorded_fits(monkeypatch, "fit_interior")


@pytest.mark.parametrize("model", ["gaussian", "binomial", "poisson", "huber", "multinomial"])
@pytest.mark.parametrize(("shape", "density"), [((40, 250), 1.0), ((60, 400), 0.04), ((150, 220), 0.3)])
@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0.5, "fit_intercept": False}, {"positive": True}])
def test_the_interior_point_method_ends_on_exact_zeros(rng, taken_over, model, shape, density, options):
    X, y = problem(rng, *shape, model, density=density)
    factors = rng.uniform(0.5, 2, shape[1])
    options = options | {"penalty_factor": factors, "sample_weight": rng.integers(1, 4, len(y)) / 2}
    found = fitted(X, y, 1e-3, model, **options)
    assert [fit.failure for fit in taken_over] == [None]
    assert found.converged_
    assert (found.coef_ == 0).mean() > 0.2
    assert violation(X, y, found.coef_, found.intercept_, 1e-3, model, **options) < 1e-4


def test_a_tall_table_with_a_free_column(rng, taken_over):
    X, y = problem(rng, 300, 20, "binomial", raw=True)
    options = {"penalty_factor": 1.0 * (np.arange(20) > 0)}
    found = fitted(X, y, 0.05, "binomial", **options)
    assert [fit.failure for fit in taken_over] == [None]
    assert violation(X, y, found.coef_, found.intercept_, 0.05, "binomial", **options) < 1e-5


def test_a_path_goes_on_from_an_interior_point(rng, taken_over):
    X, y = problem(rng, 50, 300, "binomial")
    path = fg.regularization_path(X, y, "binomial", alphas=6, eps=1e-3)
    assert len(taken_over) > 1
    assert path_violation(X, y, path, "binomial") < 1e-4


def test_descent_goes_on_where_the_interior_point_method_fails(rng, taken_over, monkeypatch):
    monkeypatch.setattr(interior, "MOST_STALLS", 0)
    X, y = problem(rng, 50, 300, "binomial")
    found = fitted(X, y, 0.01, "binomial")
    assert [bool(fit.failure) for fit in taken_over] == [True]
    assert found.converged_
    assert violation(X, y, found.coef_, found.intercept_, 0.01, "binomial") < 2e-5


def test_a_penalty_that_holds_no_column_has_no_barrier(rng):
    X, y = problem(rng, 30, 2)
    penalty = Regularizer(1.0, ElasticNetPenalty(1.0), factors=np.zeros(2))
    whole = PenalizedProblem(Observations(Design(X), y), Loss.named("gaussian"), penalty, True, Settings())
    assert interior.fit_interior(whole, whole.null) is whole.null


def test_a_weak_lasso_on_words_in_raw_units(rng):
    X = sp.random_array((300, 3000), density=0.01, random_state=rng) * 10 ** rng.uniform(-2, 2, 3000)
    y = rng.standard_normal(300)
    found = fg.Lasso(1e-6).fit(X.tocsr(), y)
    assert found.converged_
    assert np.count_nonzero(found.coef_) < 300
    assert found.dual_gap_ < 1e-3 * 1e-6 * abs(found.coef_).sum()


def test_a_newton_system_whose_penalty_is_lost_in_the_rounding_of_the_hessian(rng):
    X, right = rng.standard_normal((40, 600)) * 10 ** rng.uniform(6, 9, 600), rng.standard_normal(600)
    squares = Problem.of(Observations(Design(X), np.zeros(40)), Loss.named("gaussian"), 0.0, False)
    system = NewtonSystem(squares)
    system.factor(np.zeros(601), np.r_[0, added := rng.uniform(1, 2, 600)])
    found, is_solved = system.solve(np.r_[0, right])
    # The step must all but vanish along the rows, and elsewhere only the penalty acts.
    null = null_space(X / np.sqrt(added)) / np.sqrt(added)[:, None]
    assert is_solved
    assert_allclose(found[1:], null @ (null.T @ right), atol=1e-3)


def test_a_positive_ridge_that_fits_a_wide_table_almost_perfectly(rng):
    """The columns that should enter have a pull that is tiny beside their size."""
    X, y = rng.standard_normal((20, 400)) * 10 ** rng.uniform(-4, 6, 400), rng.standard_normal(20)
    A, b = np.vstack([X - X.mean(axis=0), np.eye(400)]), np.r_[y - y.mean(), np.zeros(400)]
    best = lsq_linear(A, b, (0, np.inf), "bvls", tol=1e-15).x
    found = fg.Ridge(1.0, positive=True).fit(X, y).coef_
    assert np.sum((A @ found - b) ** 2) <= np.sum((A @ best - b) ** 2) + 1e-16 * b @ b


@pytest.mark.parametrize("options", [{"bounds": (-1e9, 1e9)}, {"alpha": 1e-12, "l1_ratio": 1}])
def test_columns_that_a_far_row_makes_nearly_collinear(rng, options):
    X = rng.standard_normal((500, 3))
    y = X @ [1, -1, 0.5] + rng.standard_t(3, 500)
    X[0, :2] = 1e9
    expected = fg.GLM(fg.Huber(1)).fit(X, y)
    found = fg.GLM(fg.Huber(1), **options).fit(X, y)
    assert found.converged_
    assert_allclose(found.coef_, expected.coef_, atol=1e-3)


def test_a_loss_whose_rounding_hides_its_last_gains(rng):
    X = rng.standard_normal((12, 3))
    for _ in range(10):
        y = np.round(1e7 * np.exp(0.02 * X.sum(axis=1) + 1e-4 * rng.standard_normal(12)))
        assert fg.GLM(fg.NegativeBinomial(1), alpha=0.1, penalty=fg.Lp(3)).fit(X, y).converged_


def test_the_interior_point_method_goes_on_while_the_objective_falls(taken_over):
    """Under a loss that is not convex its first steps are short, and hardly close the gap."""
    for rng in map(np.random.default_rng, range(6)):
        X, z = problem(rng, 150, 900, density=0.03)
        y = rng.wald(np.exp(4 * z / z.std()), 1)
        assert fg.GLM(fg.Tweedie(3), "log", alpha=1e-5, l1_ratio=1).fit(X, y).converged_
    assert sum(not fit.failure for fit in taken_over) == 6


def test_an_exact_zero_is_not_left_on_a_slope(rng, taken_over):
    """The far row holds its column's coefficient in a shallow well just above 0. The others want -1."""
    X = np.c_[rng.standard_normal((200, 2)), np.eye(200, 1)]
    y = 1e3 * np.exp(X[:, 0] - X[:, 1]) * rng.gamma(20, 0.05, 200)
    X[0], y[0] = [-30, far := 1e11, 0], 2
    model = fg.GLM("gaussian", "log", alpha=1e-6, l1_ratio=1, warm_start=True).fit(X[1:, [0, 2]], y[1:])
    model.coef_[1] = (np.log(y[0]) - model.intercept_ + 30 * model.coef_[0]) / far
    model.coef_[0] *= 1.01
    assert model.fit(X[:, :2], y).converged_
    assert taken_over
    assert_allclose(model.coef_, [1, -1], atol=0.3)
