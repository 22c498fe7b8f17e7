"""Fit a smooth problem, and make sure that where the steps end is the optimum."""

from dataclasses import replace
from math import inf

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.solvers.planner import Planner
from fastglm.solvers.problem import Fit, Problem
from fastglm.solvers.quasi_newton import Point, Settings, Solution, minimize
from fastglm.solvers.starts import start


def fit_smooth(problem: Problem, settings: Settings, warm: Array | None = None) -> Fit:
    """The optimum of a smooth problem, from the `warm` start if that is any good."""
    if problem.size > 4096 and (occupied := problem.rows.without_empty_columns()):
        return _fit_occupied(problem, *occupied, settings, warm)
    planner, point = start(problem, warm)
    solution = minimize(planner, point, settings)
    n_iter, separating = solution.n_iter, None
    if n_iter < settings.max_iter and planner.overlooks(solution.point):
        planner.uses_qr = True
        solution = minimize(planner, planner.at(solution.point.theta, True), settings)
        n_iter += solution.n_iter
    # Newton's method is slow only where the loss has an exponential tail. Either the tail never ends, or it
    # belongs to a few far-out rows that hide the rest. A long step tells which.
    while n_iter < settings.max_iter and (far := _long_step(planner, solution)):
        beyond = minimize(planner, far, settings)
        n_iter += beyond.n_iter
        if solution.point.value - beyond.point.value <= 1e3 * solution.goal:
            separating = _unbounded_columns(problem, far.theta - solution.point.theta)
            break
        solution = beyond
    theta, failure = solution.theta, solution.failure
    if problem.loss.has_domain:
        if problem.evaluate(theta)[0].value == inf:
            theta = solution.point.theta
        if failure:
            failure += f"; the optimum may lie at the edge of what the {problem.loss.link} link allows"
    return Fit(*problem.unpack(theta), n_iter, failure, separating)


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


def _long_step(planner: Planner, solution: Solution) -> Point | None:
    """The point far along the last step, if that is a long way and the objective is no higher there."""
    problem, point = planner.problem, solution.point
    if problem.loss.link in ("identity", "inverse"):
        return None
    if solution.rate < 0.05 or solution.curvature.rough:
        may_run_off = np.count_nonzero(problem.ridge) < len(problem.ridge) - 1
        if not (may_run_off and (abs(solution.step) > 0.005 * abs(point.theta)).any()):
            return None
    if problem.largest_move(solution.step) < 0.02:
        return None
    point = planner.at(point.theta, True)
    assert point.curvature is not None
    for step in -point.curvature.solve(point.gradient), solution.step, point.theta / 30:
        if problem.evaluate(point.theta + 30 * step)[0].value <= point.value * (1 + 1e-14):
            return planner.at(point.theta + 30 * step, True)
    return None


def _unbounded_columns(problem: Problem, direction: Array) -> Array | None:
    """The unpenalised columns that take part in a direction along which the loss falls for ever."""
    moves = abs(direction).reshape(-1, problem.n_outputs).max(axis=1) * problem.reach
    running = (moves > 0.01 * moves.max()) & (problem.ridge == 0)
    if running[1:].any() or (running[0] and moves[1:].max(initial=0) < 0.01 * moves[0]):
        return np.flatnonzero(running[1:])
    return None
