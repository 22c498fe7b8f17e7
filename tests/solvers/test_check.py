"""The one check, on evidence that is made by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import fastglm as fg
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.families import Loss
from fastglm.families.softmax import Softmax
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers.check import NewtonStep, check_gap, check_step
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Settings
from fastglm.solvers.smooth.hessian import Hessian
from fastglm.solvers.smooth.newton import fit_smooth

TOL = 1e-8


def logistic(rng, far=None, ridge=0.0):
    X = rng.standard_normal((500, 2))
    y = 1.0 * (rng.random(500) < expit(X @ [2, 1]))
    if far:
        X[0, 0], y[0] = far, 1
    return Problem.of(Observations(Design(X), y), Loss.named("binomial"), ridge, True)


def evidence(problem, theta, anchor=None):
    anchor = theta if anchor is None else anchor
    point = problem.evaluate(theta)[0]
    step = -Hessian().at(problem, anchor).curvature.solve(point.gradient)
    return NewtonStep(theta, point.value, step, -step @ point.gradient, anchor)


def newton_steps(problem, count):
    thetas = [problem.null_start()]
    for _ in range(count):
        thetas.append(thetas[-1] + evidence(problem, thetas[-1]).step)
    return thetas


def test_only_the_optimum_passes(rng):
    problem = logistic(rng)
    thetas = newton_steps(problem, 7)
    assert check_step(problem, evidence(problem, thetas[2]), TOL)
    assert check_step(problem, evidence(problem, thetas[7]), TOL) is None


@pytest.mark.parametrize("age", [0, 10])
def test_a_decrement_that_a_far_row_keeps_small_fails(rng, age):
    problem = logistic(rng, far=1e20)
    thetas = newton_steps(problem, 25)
    newton = evidence(problem, thetas[-1], thetas[-1 - age])
    assert newton.decrement < 1e-3 * TOL * newton.value
    assert "far out" in check_step(problem, newton, TOL)


def test_a_gap_is_held_to_the_objective(rng):
    problem = logistic(rng)
    assert check_gap(problem, 200, 1e-6, TOL) is None
    assert all(check_gap(problem, *bad, TOL) for bad in [(200, 1e-5), (np.inf, 1), (200, np.nan)])


def test_a_matrix_penalty(rng):
    roughness = 30 * np.array([[1.0, -1], [-1, 1]])
    quadratic = Quadratic.of(2, np.array([0.5, 0]), [(np.arange(2), roughness)])
    problem = logistic(rng, ridge=quadratic)
    fit, X, y = fit_smooth(problem, Settings()), problem.rows.design.dense, problem.rows.y
    coef = fit.coef[:, 0]
    assert_allclose(
        X.T @ (y - expit(X @ coef + fit.intercept)), roughness @ coef + [0.5, 0] * coef, atol=1e-6
    )
    assert_allclose(quadratic.root().T @ quadratic.root(), quadratic.add_to(np.zeros((3, 3))), atol=1e-12)


@pytest.mark.parametrize("n_rows", [1, 30])
@pytest.mark.parametrize(("family", "y"), [("poisson", 102.0), (fg.Tweedie(1.5), 14.0), ("gamma", 10.0)])
def test_a_constant_y_converges_under_the_lasso(rng, n_rows, family, y):
    X = 20 * rng.random((n_rows, 2))
    model = fg.GLM(family, alpha=0.02, l1_ratio=1).fit(X, np.full(n_rows, y))
    assert model.converged_
    assert not model.coef_.any()
    assert model.intercept_ == pytest.approx(np.log(y))


def test_a_step_that_throws_a_row_into_the_other_tail_fails(rng):
    X = np.c_[np.r_[1e9, rng.standard_normal(2000)]]
    y = np.r_[1.0, rng.random(2000) < 0.5]
    problem = Problem.of(Observations(Design(X), y), Loss.named("binomial"), 0.0, True)
    theta, step = np.array([0, 1e-6]), np.array([0, -2e-6])  # the first row goes from 1000 to -1000
    newton = NewtonStep(theta, problem.evaluate(theta)[0].value, step, 1e-9, theta)
    assert check_step(problem, newton, TOL)
    assert not check_step(problem, newton._replace(step=-step), TOL)


def test_a_step_that_a_lent_curvature_holds_back_fails(rng):
    X, y = np.c_[np.r_[1e7, rng.standard_normal(100)]], np.r_[1.0, rng.poisson(1e3, 100)]
    weights = np.r_[1e-6, np.ones(100)]
    problem = Problem.of(Observations(Design(X), y, weights), Loss.named("poisson"), 0.0, True)
    theta, step = np.array([0, -1.0]), np.array([0, 3e-6])  # the first row, where its loss is straight, by 30
    newton = NewtonStep(theta, 1e3, step, 1e-7, theta)
    assert check_step(problem, newton, TOL)
    assert not check_step(problem, newton._replace(step=step / 1000), TOL)


@pytest.mark.parametrize("seed", range(4))
def test_a_perfect_fit_of_large_counts_that_hardly_vary_converges(seed, only_routes):
    """The rounding of its loss follows the counts, which are far larger than the null deviance."""
    only_routes("lbfgs", "newton")
    rng = np.random.default_rng(seed)
    years = rng.integers(3, size=200)
    X = np.column_stack([years == 1, years == 2, rng.lognormal(size=(200, 5))])
    model = fg.GLM(fg.NegativeBinomial(2)).fit(X, 1987 + years)
    assert model.converged_
    np.testing.assert_allclose(model.predict(X), 1987 + years, 1e-9)


def test_softmax_is_lent_a_curvature_where_a_rows_own_class_is_out_of_reach(rng):
    X, y = np.c_[np.r_[1e7, rng.standard_normal(90)]], np.r_[0, np.arange(90) % 3].astype(float)
    rows = Observations(Design(X), y, np.r_[1e-6, np.ones(90)])
    problem = Problem.of(rows, Loss(Softmax(3), "logit"), 0.0, True)
    theta, step = np.array([0, 0, 0, -1.0, 1, 0]), np.array([0, 0, 0, 3e-6, 0, 0])
    newton = NewtonStep(theta, 1e3, step, 1e-7, theta)
    assert check_step(problem, newton, TOL)
    assert not check_step(problem, newton._replace(step=step / 1000), TOL)


def test_steps_that_still_gain_go_on_below_the_bound_on_rounding(rng, only_routes, monkeypatch):
    """Far values in nearly dependent columns make that bound huge. A wild offset makes the steps slow."""
    X, offset = rng.standard_normal((2000, 3)), 3 * rng.standard_normal(2000)
    y = rng.gamma(4, np.exp(0.4 * X[:, 1]) / 4)
    only_routes("newton")
    best = fg.GLM("inverse_gaussian").fit(X, y, offset=offset).coef_
    monkeypatch.setattr("fastglm.solvers.check.resolution", lambda *_: np.inf)
    assert_allclose(fg.GLM("inverse_gaussian").fit(X, y, offset=offset).coef_, best, atol=0.01)


def test_a_hessian_from_before_two_classes_moved_apart_fails():
    """Each has moved by 6, which cuts the far row's curvature by twelve e-folds."""
    X, y = np.eye(601, 1) * 1e5, np.r_[1.0, np.arange(600) % 3]
    problem = Problem.of(Observations(Design(X), y), Loss(Softmax(3), "logit"), 0.0, True)
    newton = evidence(problem, np.r_[0, 0, 0, -6e-5, 6e-5, -6e-5], np.zeros(6))
    assert "far out" in check_step(problem, newton, TOL)


def test_a_hessian_from_before_a_row_went_straight_fails():
    """The loss falls slowly all the way to the heavier row, by a thousand goals."""
    rows = Observations(Design(np.empty((2, 0))), np.array([-1000, 1.01]), np.array([1 + 1e-5, 1]))
    problem = Problem.of(rows, Loss.named(fg.Huber(1)), 0.0, True)
    assert check_step(problem, evidence(problem, np.zeros(1), np.full(1, 0.1)), TOL)


@pytest.mark.parametrize("seed", range(4))
def test_a_curvature_that_is_lent_to_most_rows_does_not_end_a_fit(seed):
    """With no intercept, the offset leaves nearly every y far below its mean, where the loss is straight."""
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((60_000, 3)), rng.gamma(5, 0.2, 60_000)
    offset = 12 + rng.standard_normal(60_000)
    coef = fg.GLM("gamma", fit_intercept=False).fit(X, y, offset=offset).coef_
    ratios = y * np.exp(-X @ coef - offset)
    gradient = X.T @ (1 - ratios)
    assert gradient @ np.linalg.solve((X.T * ratios) @ X, gradient) < 1e-3
