"""Fit a smooth problem: where to start, which curvature to pay for and when, and what a slow finish means."""

from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.solvers import curvature
from fastglm.solvers.problem import Fit, NotFiniteError, Problem
from fastglm.solvers.quasi_newton import Curvature, Point, Settings, Solution, minimize

# Costs are rough nanoseconds on one core.
STEP_COST = 15_000  # of an iteration, besides its pass
CHEAP = 300_000  # a pass that there is no point in saving
ROWS_A_COEFFICIENT = 150  # in a sample whose Hessian is within about a tenth of the whole one


class Estimate(NamedTuple):
    """One way to estimate the curvature."""

    order: int
    n_rows: int
    cost: float  # in gradient passes


def hessian_fits(n_entries: int, pass_cost: float) -> bool:
    """Whether a matrix is small, outright or beside the data."""
    return n_entries <= max(2**22, min(pass_cost, 2**25))


class Planner:
    """A problem as an objective: it buys a better curvature once it has spent as much on going without."""

    def __init__(self, problem: Problem, is_near: bool) -> None:
        self.problem, self.is_near, self.n_steps, self.has_renewed = problem, is_near, 0, False
        self.pass_cost = problem.rows.pass_cost(problem.n_outputs, kernels.GRADIENT)
        self.polish = 0.2 if self.pass_cost > CHEAP else 1e-5 if problem.loss.is_convex else 1e-10
        self.estimates = self._estimates()
        self.estimate = self.estimates[0]

    def _estimates(self) -> list[Estimate]:
        """The estimates worth having, from the first to use to the best."""
        problem, rows = self.problem, self.problem.rows
        size, n_outputs = len(problem.ridge), problem.n_outputs
        step_cost = self.pass_cost + STEP_COST + 8 * problem.size

        def estimate(order: int, n_rows: int, n_blocks: int, block: int) -> Estimate:
            summing = rows.pass_cost(n_outputs, order) * n_rows / rows.n_rows
            return Estimate(order, n_rows, (summing + n_blocks * block**2 * (3 + block / 200)) / step_cost)

        exact = kernels.SHARED if n_outputs == 1 else kernels.COUPLED
        whole = estimate(exact, rows.n_rows, 1, problem.size)
        if whole.cost < 3 and hessian_fits(problem.size**2, self.pass_cost):
            return [whole]
        found = [Estimate(kernels.DIAGONAL, rows.n_rows, 1.0)]
        if n_outputs > 1 and hessian_fits(size * problem.size, self.pass_cost):
            found.append(estimate(kernels.SEPARATE, min(rows.n_rows, 20 * size), n_outputs, size))
        if hessian_fits(problem.size**2, self.pass_cost):
            if 2 * (count := ROWS_A_COEFFICIENT * problem.size) < rows.n_rows:
                found.append(estimate(exact, count, 1, problem.size))
            found.append(whole)
        affordable = [
            k for k, e in enumerate(found) if e.cost < 40 and (e != whole or found[k - 1].order != exact)
        ]
        return found[affordable[-1] :]

    def at(self, theta: Array, renew: bool) -> Point:
        problem, estimate = self.problem, self.estimate
        if not renew:
            return problem.evaluate(theta)[0]
        self.has_renewed = True
        if estimate.n_rows == problem.rows.n_rows:
            point, second = problem.evaluate(theta, estimate.order)
        else:
            point = problem.evaluate(theta)[0]
            second = problem.on_sample(estimate.n_rows).evaluate(theta, estimate.order)[1]
        if point.value < inf:
            point.curvature = self._invert(second)
            if point.curvature is None:
                self.estimate = self.estimates[-1]
                return self.at(theta, True)
            if len(second) > 4096:  # a view would keep the sums alive
                point.gradient = point.gradient.copy()
        return point

    def _invert(self, second: Array) -> Curvature | None:
        """`None` if a sample has missed some direction, in which no step would then be taken."""
        problem, order = self.problem, self.estimate.order
        size, ridge, fit_intercept = len(problem.ridge), problem.ridge, problem.fit_intercept
        if not kernels.all_finite(second):
            raise NotFiniteError
        if order == kernels.DIAGONAL:
            return curvature.diagonal(second.reshape(2, size), ridge, fit_intercept)
        if order == kernels.SEPARATE:
            return curvature.by_class(second.reshape(size, size, -1), ridge, fit_intercept)
        if order == kernels.SHARED:
            factor = curvature.factorize(second.reshape(size, size), ridge, not fit_intercept)
        else:
            pairs = second.reshape(size, size, -1)
            factor = curvature.factorize_softmax(pairs, ridge, problem.n_outputs, fit_intercept)
        if (
            self.estimate != self.estimates[-1]
            and factor.rank < (size - 1 + fit_intercept) * problem.n_outputs
        ):
            return None
        return Curvature(factor.solve, False)

    def goal(self, value: float, tol: float) -> float:
        # value / n_rows is about half the dispersion, so on many rows this is a share of a standard error.
        return tol * value * min(1, 1e4 / self.problem.rows.n_rows)

    def should_renew(self, age: int, steps_left: float) -> bool:
        self.n_steps += 1
        if not self.has_renewed:  # on a borrowed curvature: go on until ours would not soon be stale
            return self.estimate.cost < 2 * self.n_steps
        if self.n_steps == 1 and self.is_near:
            return False
        rough = self.estimate.order in (kernels.DIAGONAL, kernels.SEPARATE)
        for estimate in reversed(self.estimates):
            if estimate == self.estimate and rough:
                return 3 * (age + 1) > 2 * self.n_steps and age + 1 >= estimate.cost and self.n_steps > 1
            if estimate == self.estimate and self.is_near and estimate != self.estimates[-1]:
                break  # the same sample would say the same again
            if (
                estimate.cost < steps_left - 1 or self.pass_cost * estimate.cost < STEP_COST
            ) and estimate.cost < (age + 1) * (1 if rough else 3):
                self.estimate = estimate
                return True
            if estimate == self.estimate:
                break
        return False

    def decrement_bound(self, point: Point) -> float:
        weakest = self.problem.ridge[1:].min(initial=inf)
        return kernels.inner(point.gradient, point.gradient) / weakest if weakest > 0 else inf

    def resolution(self, point: Point) -> float:
        problem = self.problem
        squares = problem.evaluate(point.theta, kernels.DIAGONAL)[1][len(problem.ridge) :]
        sizes = (point.theta.reshape(len(squares), -1) ** 2).sum(axis=1)
        sizes[0] += problem.loss.link not in ("identity", "inverse")  # the link's own rounding
        return 1e-26 * kernels.inner(squares, sizes)


def fit_smooth(problem: Problem, settings: Settings, start: Array | None = None) -> Fit:
    """The optimum of a smooth problem."""
    if problem.size > 4096 and (occupied := problem.rows.without_empty_columns()):
        return _fit_occupied(problem, *occupied, settings, start)
    planner, solution = _descend(problem, start, settings)
    n_iter, separating = solution.n_iter, None
    # Newton's method is slow only where the loss has an exponential tail. Either the tail never ends, or it
    # belongs to a few far-out rows that hide the rest. A long step tells which.
    while not solution.failure and (far := _long_step(planner, solution)):
        beyond = minimize(planner, far, settings)
        n_iter += beyond.n_iter
        if solution.point.value - beyond.point.value <= 1e3 * solution.goal:
            separating = _unbounded_columns(problem, far.theta - solution.point.theta)
            break
        solution = beyond
    theta = solution.theta
    if problem.loss.has_domain and problem.evaluate(theta)[0].value == inf:
        theta = solution.point.theta
    failure = solution.failure
    if failure and problem.loss.has_domain:
        failure += f"; the optimum may lie on the edge of the means that the {problem.loss.link} link allows"
    return Fit(*problem.unpack(theta), n_iter, failure, separating)


def _fit_occupied(
    problem: Problem, rows: Rows, columns: Array, settings: Settings, start: Array | None
) -> Fit:
    """Fit the `columns` that hold anything, which `rows` has alone. The others' coefficients are zero."""
    groups, summand = np.r_[0, 1 + columns], replace(problem.summand, centre=problem.summand.centre[columns])
    start = None if start is None else start.reshape(len(problem.ridge), -1)[groups].ravel()
    fit = fit_smooth(Problem(rows, summand, problem.ridge[groups], problem.fit_intercept), settings, start)
    coef = np.zeros((problem.rows.n_columns, problem.n_outputs))
    coef[columns] = fit.coef
    return replace(fit, coef=coef, separating=None if fit.separating is None else columns[fit.separating])


def _descend(problem: Problem, warm: Array | None, settings: Settings) -> tuple[Planner, Solution]:
    """From the warm start, the optimum of a sample, or the model with no columns: the first that is usable."""
    if warm is not None:
        planner = Planner(problem, is_near=True)
        if (point := planner.at(warm, True)).value < problem.evaluate(problem.null_start())[0].value:
            return planner, minimize(planner, point, settings)
    if sampled := _fit_samples(problem):
        planner, point = _go_on(problem, sampled)
        if point.value < inf:
            return planner, minimize(planner, point, settings)
    planner = Planner(problem, is_near=False)
    point = planner.at(problem.null_start(), True)
    if point.value == inf and problem.loss.has_domain:
        point = planner.at(_inside_domain(problem), True)
    if point.value == inf:
        raise NotFiniteError(
            f"The loss is not finite at the start: the {problem.loss.link} link gives means that "
            f"{problem.loss.family} does not allow, or y or the offset is too large."
        )
    return planner, minimize(planner, point, settings)


def _go_on(problem: Problem, sampled: Solution) -> tuple[Planner, Point]:
    """Start from the solution of a sample. Its curvature will do for one step, if ours would take all rows."""
    planner = Planner(problem, is_near=True)
    borrow = planner.estimate.n_rows == problem.rows.n_rows and planner.estimate.order != kernels.DIAGONAL
    point = planner.at(sampled.theta, not borrow)
    if borrow:
        point.curvature = Curvature(sampled.curvature.solve, rough=True)
    return planner, point


def _fit_samples(problem: Problem) -> Solution | None:
    """Fit ever larger samples of the rows, each only as far as its own noise."""
    n_rows, size = problem.rows.n_rows, len(problem.ridge)
    fewest = max(5 * problem.size, 20 * size, 500)
    if problem.loss.has_domain or (largest := problem.rows.largest_sample()) < fewest:
        return None
    counts = [min(largest, max(4 * ROWS_A_COEFFICIENT * size, n_rows // 16))]
    while counts[-1] // 8 >= fewest:
        counts.append(counts[-1] // 8)
    solution = None
    for count in reversed(counts):
        sample = problem.on_sample(count)
        if problem.loss.link != "identity":
            # A rare column may separate a sample. A weak prior keeps its effect on the predictor moderate.
            prior = 0.25 * np.r_[0, np.minimum(sample.reach[1:], 1e150) ** 2]
            sample.ridge = problem.ridge + prior * problem.rows.total_weight() / count
        if solution:
            planner, point = _go_on(sample, solution)
        else:
            planner = Planner(sample, is_near=False)
            point = planner.at(problem.on_sample(counts[0]).null_start(), True)
        if point.value == inf:
            return None
        planner.polish = inf
        solution = minimize(planner, point, Settings(problem.size / min(count, 1e4) / 20, 30))
    return solution


def _inside_domain(problem: Problem) -> Array:
    """With no intercept to start from: the coefficients whose predictor is nearest to the best constant."""
    level = problem.null_predictor()
    rows = problem.rows.sample(100 * problem.size)
    X = rows.design.dense_rows(0, rows.n_rows)
    return (
        np.r_[0, np.linalg.lstsq(X, np.full(len(X), level), rcond=None)[0]]
        if np.isfinite(X).all()
        else problem.null_start()
    )


def _long_step(planner: Planner, solution: Solution) -> Point | None:
    """The point far along the last step, if that is a long way and the objective is no higher there."""
    problem, point = planner.problem, solution.point
    if problem.loss.link in ("identity", "inverse"):
        return None
    if solution.rate < 0.05 or solution.curvature.rough:
        if problem.ridge[1:].all() or (abs(solution.step) <= 0.005 * abs(point.theta)).all():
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
    running = (moves > max(1, 0.01 * moves.max())) & (problem.ridge == 0)
    if running[1:].any() or (running[0] and moves[1:].max(initial=0) < 1):
        return np.flatnonzero(running[1:])
    return None
