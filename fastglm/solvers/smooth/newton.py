"""Fit a smooth problem, and make sure that where the steps end is the optimum."""

from dataclasses import replace
from math import inf

import numpy as np
import scipy.linalg

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows
from fastglm.families import Binomial, Softmax
from fastglm.solvers.linalg.dependence import settle_dependent
from fastglm.solvers.problem import Fit, Problem
from fastglm.solvers.smooth.lbfgs import Point, Settings, Solution, minimize
from fastglm.solvers.smooth.preconditioner import Planner
from fastglm.solvers.smooth.sdca import fit_by_rows
from fastglm.solvers.smooth.start import start


def fit_smooth(problem: Problem, settings: Settings, warm: Array | None = None) -> Fit:
    """The optimum of a smooth problem, from the `warm` start if that is any good."""
    if problem.size > 4096 and (occupied := problem.rows.without_empty_columns()):
        return _fit_occupied(problem, *occupied, settings, warm)
    if by_rows := fit_by_rows(problem, settings):
        if not by_rows.failure:
            return by_rows
        warm = problem.pack(by_rows.coef, by_rows.intercept) if warm is None else warm
    if (patience := _patience(problem)) >= settings.max_iter:
        return _fit_checked(problem, settings, warm)
    fit = _fit_checked(problem, replace(settings, max_iter=int(patience)), warm)
    return _fit_in_row_space(problem, settings) if fit.failure else fit


def _fit_checked(problem: Problem, settings: Settings, warm: Array | None) -> Fit:
    planner, point = start(problem, warm)
    solution = minimize(planner, point, settings)
    n_iter, separating = solution.n_iter, None
    if n_iter < settings.max_iter and planner.overlooks(solution):
        planner.uses_qr = True
        solution = minimize(planner, planner.at(solution.point.theta, True), settings, point.value)
        n_iter += solution.n_iter
    # Newton's method is slow only where the loss has an exponential tail. Either the tail never ends, or it
    # belongs to a few far-out rows that hide the rest. A long step tells which.
    while (is_in_tail := _is_in_tail(problem, solution)) and n_iter < settings.max_iter:
        if not (far := _long_step(planner, solution)):
            if solution.point.value <= 1e-12 * problem.evaluate(problem.null_start())[0].value:
                separating = _unbounded_columns(problem, solution.step)  # the loss left is all rounding
            break
        beyond = minimize(planner, far, settings, point.value)
        n_iter += beyond.n_iter
        if solution.point.value - beyond.point.value <= 1e3 * solution.goal:
            separating = _unbounded_columns(problem, far.theta - solution.point.theta)
            break
        solution = beyond
    if separating is None and n_iter < settings.max_iter:
        separating = _overshot(planner, solution, is_in_tail)
    theta, failure = solution.theta, solution.failure
    if is_in_tail or problem.loss.has_domain:  # here even a step that promises little can do harm
        is_worse = problem.evaluate(theta)[0].value > solution.point.value + solution.goal
        theta = solution.point.theta if is_worse else theta
    if failure and problem.loss.has_domain:
        failure += f"; the optimum may lie at the edge of what the {problem.loss.link} link allows"
    fit = Fit(*problem.unpack(theta), n_iter, failure, separating)
    is_full_rank = not (
        solution.curvature.lacks_rank or planner.uses_qr or planner.estimate.order < kernels.SHARED
    )
    return settle_dependent(problem, fit, lambda fewer: fit_smooth(fewer, settings), is_full_rank)


def _fit_occupied(
    problem: Problem, rows: Rows, columns: Array, settings: Settings, warm: Array | None
) -> Fit:
    """Fit the `columns` that hold anything, which `rows` has alone. The others' coefficients are zero."""
    groups, summand = np.r_[0, 1 + columns], replace(problem.summand, centre=problem.summand.centre[columns])
    warm = None if warm is None else warm.reshape(len(problem.ridge), -1)[groups].ravel()
    fit = fit_smooth(Problem(rows, summand, problem.ridge[groups], problem.fit_intercept), settings, warm)
    coef = np.zeros((problem.rows.n_columns, problem.n_outputs))
    coef[columns] = fit.coef
    return replace(fit, coef=coef, separating=None if fit.separating is None else columns[fit.separating])


def _patience(problem: Problem) -> float:
    """How many iterations cost about as much as `_fit_in_row_space`, or infinity where that cannot serve."""
    rows = problem.rows
    if rows.n_columns < 1.5 * rows.n_rows or rows.n_rows * problem.n_outputs > 5000:
        return inf
    if not isinstance(rows, Observations) or np.ptp(problem.ridge[1:]) or not problem.ridge[1]:
        return inf
    entries, step_cost = rows.n_rows * rows.n_columns, rows.pass_cost(problem.n_outputs, kernels.GRADIENT)
    return (
        60 + 0.05 * entries * rows.n_rows / (step_cost + 8 * problem.size)
        if entries <= 2**25 + 4 * step_cost
        else inf
    )


def _fit_in_row_space(problem: Problem, settings: Settings) -> Fit:
    """Under an even ridge the optimum lies in the span of the rows, where the Hessian is small."""
    rows, centre = problem.rows, problem.summand.centre
    assert isinstance(rows, Observations)
    X = rows.design.with_sparse_centred(centre).dense_rows(0, rows.n_rows, centre)
    basis, upper = scipy.linalg.qr(X.T, overwrite_a=True, mode="economic")
    turned = Observations(Design(upper.T), rows.y, rows.weights, rows.offset)
    fit = fit_smooth(Problem.of(turned, problem.loss, problem.ridge[1], problem.fit_intercept), settings)
    coef, intercept = problem.unpack(np.vstack([fit.intercept, basis @ fit.coef]))
    return replace(fit, coef=coef, intercept=intercept)


def _is_in_tail(problem: Problem, solution: Solution) -> bool:
    """Whether the last step, which hardly changes the objective, moves some predictor a long way."""
    if problem.loss.link in ("identity", "inverse"):
        return False
    if solution.rate < 0.05 or solution.curvature.rough:
        if np.count_nonzero(problem.ridge) == len(problem.ridge) - 1:
            return False
        if (abs(solution.step) <= 0.005 * abs(solution.point.theta)).all():
            return _is_sorted_out(problem, solution)
    return _is_sorted_out(problem, solution) or problem.largest_move(solution.step) >= 0.02


def _is_sorted_out(problem: Problem, solution: Solution) -> bool:
    """Whether every row's class is certain."""
    return solution.point.value <= 1e3 * solution.goal and isinstance(problem.loss.family, Binomial | Softmax)


def _long_step(planner: Planner, solution: Solution) -> Point | None:
    """A point far along the way that the fit is going, if the objective is no higher there."""
    problem, point = planner.problem, planner.at(solution.point.theta, True)
    if not point.curvature:  # rounding has taken it over the edge of the domain
        return None
    steps = [-30 * point.curvature.solve(point.gradient), 30 * solution.step, point.theta]
    for step in steps[-1:] if _is_sorted_out(problem, solution) else steps:
        if problem.evaluate(point.theta + step)[0].value <= point.value * (1 + 1e-14):
            return planner.at(point.theta + step, True)
    return None


def _overshot(planner: Planner, solution: Solution, is_in_tail: bool) -> Array | None:
    """The unbounded columns, where one long step went so far down a tail that rounding hides its slope."""
    problem, theta = planner.problem, solution.theta
    if is_in_tail:  # a new step is free of the last corrections to other coefficients
        point = planner.at(theta, True)
        direction = -point.curvature.solve(point.gradient) if point.curvature else 0 * theta
    elif planner.singular and problem.n_outputs == 1 and problem.loss.link not in ("identity", "inverse"):
        gram, factor = planner.singular[0].reshape(len(theta), -1), planner.singular[1]
        direction = theta - factor.solve(np.einsum("jk,k", gram, theta) + problem.ridge * theta)
    else:
        return None
    if (abs(direction) <= 1e-4 * abs(theta)).all() or (move := problem.largest_move(direction)) < 0.5:
        return None
    rise = problem.evaluate(theta + direction * (5 / move))[0].value - solution.point.value
    return _unbounded_columns(problem, direction) if rise <= 1e3 * solution.goal else None


def _unbounded_columns(problem: Problem, direction: Array) -> Array | None:
    """The unpenalised columns that take part in a direction along which the loss falls for ever."""
    moves = abs(direction).reshape(-1, problem.n_outputs).max(axis=1) * problem.reach
    running = (moves > 0.01 * moves.max()) & (problem.ridge == 0)
    if running[1:].any() or (running[0] and moves[1:].max(initial=0) < 0.01 * moves[0]):
        return np.flatnonzero(running[1:])
    return None
