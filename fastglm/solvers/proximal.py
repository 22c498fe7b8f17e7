"""Proximal Newton: minimise a quadratic model of the loss plus the whole penalty, step there, and repeat."""

from math import inf, log

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.penalties import Penalty
from fastglm.solvers.planner import CHEAP, STEP_COST, hessian_fits
from fastglm.solvers.problem import Fit, NotFiniteError, Problem
from fastglm.solvers.quadratic import Columns, ColumnStore, Gram, Model
from fastglm.solvers.quasi_newton import Point, Settings

SWEEPS_A_FIT = 60  # that coordinate descent on the columns needs, if they are not much correlated


def gram_order(n_outputs: int) -> int:
    return kernels.SHARED if n_outputs == 1 else kernels.COUPLED


class ProximalNewton:
    """Fits of one problem under a run of penalties, which share a curvature for as long as it serves.

    The curvature is a Gram matrix, unless sweeps over the columns promise to be cheaper; if they turn out to
    cost as much, the Gram matrix is bought after all. Costs are rough nanoseconds.
    """

    def __init__(self, problem: Problem, settings: Settings, n_fits: int) -> None:
        self.problem, self.settings, rows = problem, settings, problem.rows
        self.order = gram_order(problem.n_outputs)
        self.pass_cost = rows.pass_cost(problem.n_outputs, kernels.GRADIENT)
        self.gram_cost = inf
        if hessian_fits(problem.size**2, self.pass_cost):
            summing = rows.pass_cost(problem.n_outputs, self.order)
            self.gram_cost = summing + problem.size**2 * (4 + problem.size / 400)
        sweeps_cost = SWEEPS_A_FIT * n_fits * self.pass_cost if isinstance(rows, Observations) else inf
        self.store = ColumnStore(problem) if self.gram_cost >= sweeps_cost + CHEAP else None
        self.model: Model | None = None
        self.spent = 0.0  # on sweeps over the columns; or on steps that a fresh Gram matrix would have saved
        self.anchor: Point | None = None  # for least squares, at which the Gram matrix is the loss itself

    @property
    def is_exact(self) -> bool:
        return self.store is None and self.problem.loss.is_least_squares

    def solve(self, penalty: Penalty, theta: Array, *, afresh: bool = False) -> tuple[Array, Fit]:
        """The optimum, from a start at which the loss is finite. With `afresh`, no earlier fit is near."""
        if afresh:
            self.model = self.anchor = None
        if self.is_exact:
            theta, n_iter, failure = self._solve_exact_model(penalty, theta)
        else:
            theta, n_iter, failure = self._iterate(penalty, theta)
        coef, intercept = self.problem.unpack(theta)
        if len(intercept) > 1:
            intercept -= intercept.mean()
        return theta, Fit(coef, intercept, n_iter, failure)

    def objective(self, penalty: Penalty, point: Point) -> float:
        return point.value + penalty.value(point.theta.reshape(-1, self.problem.n_outputs)[1:])

    def _goal(self, value: float) -> float:
        return self.settings.tol * value * min(1, 1e4 / self.problem.rows.n_rows)

    def _at(self, theta: Array, penalty: Penalty, renew: bool) -> tuple[Point, Model | None]:
        """The loss and its gradient, and the model to use there."""
        if renew and self.store is None:
            point, second = self.problem.evaluate(theta, self.order)
            return point, Gram(self.problem, penalty, second) if point.value < inf else None
        point = self.problem.evaluate(theta)[0]
        if renew and self.store and point.value < inf:
            return point, Columns(self.problem, penalty, self.store, theta)
        return point, self.model

    def _start(self, theta: Array, penalty: Penalty, renew: bool) -> Point:
        point, self.model = self._at(theta, penalty, renew)
        if point.value == inf:
            raise NotFiniteError
        return point

    def _solve_exact_model(self, penalty: Penalty, theta: Array) -> tuple[Array, int, str | None]:
        """Each fit goes on from the one before, and reads no data."""
        if self.anchor is None:
            self.anchor = self._start(theta, penalty, True)
            assert self.model
            self.model.expand(theta, self.anchor.gradient)
        assert self.model
        goal, before = 1e-6 * self._goal(self.anchor.value), self.model.kernel.n_sweeps
        for _ in range(self.settings.max_iter):
            self.model.minimise(penalty, goal, theta := np.empty_like(theta))
            if self.model.remainder <= 1e4 * goal:
                return theta, self.model.kernel.n_sweeps - before, None
        return theta, self.settings.max_iter, f"it reached max_iter={self.settings.max_iter}"

    def _iterate(self, penalty: Penalty, theta: Array) -> tuple[Array, int, str | None]:
        """A step that fails is tried again with `damping` times the curvature."""
        settings, is_fresh = self.settings, self.model is None or self._should_renew(0)
        point = self._start(theta, penalty, is_fresh)
        value = first_value = self.objective(penalty, point)
        damping, previous = 1.0, inf
        polish = 1e-4 if self.pass_cost < CHEAP else 1e-2
        for n_iter in range(1, settings.max_iter + 1):
            if settings.on_step:
                settings.on_step(value)
            goal = self._goal(max(value, 0.0) + settings.tol * abs(first_value))
            target, gain = self._step(penalty, point, damping, goal)
            rate = min(gain / previous, 1.0) if previous < inf else 1.0
            left = gain * damping * (rate * rate if is_fresh and not self.store else rate)
            if gain * damping <= goal and (left <= polish * goal or rate == 1 < n_iter):
                unchecked = not self.problem.loss.has_domain
                return target if unchecked else point.theta, n_iter, None
            steps_left = log(polish * goal / gain) / log(max(rate, 1e-9)) - 1 if rate < 1 and goal > 0 else 2
            renew = self._should_renew(0 if is_fresh and gain < 1e-3 * value else steps_left, gain / value)
            new, model = self._at(target, penalty, renew)
            new_value = self.objective(penalty, new)
            if new_value <= value - 1e-3 * gain or (gain < 1e-12 * value and new_value < value * (1 + 1e-12)):
                point, value, self.model, is_fresh, previous = new, new_value, model, renew, gain
                damping = max(damping / 3, 1.0)
            elif not is_fresh:
                point, is_fresh = self._start(point.theta, penalty, True), True
            elif damping < 1e30 and gain > 1e-14 * value:
                damping *= 3 if damping < 100 else 30
            else:
                stalled = gain > 1e-14 * value or damping > 1e6
                return point.theta, n_iter, "no step lowers the objective" if stalled else None
        return point.theta, settings.max_iter, f"it reached max_iter={settings.max_iter}"

    def _step(self, penalty: Penalty, point: Point, damping: float, goal: float) -> tuple[Array, float]:
        """The minimum of the model, and how much lower than `point` it promises to be."""
        assert self.model
        target, before = np.empty_like(point.theta), self.model.kernel.n_sweeps
        self.model.expand(point.theta, point.gradient if damping == 1 else point.gradient / damping)
        gain = self.model.minimise(penalty.at(penalty.alpha / damping), goal / damping, target)
        if self.store:
            self.spent += (self.model.kernel.n_sweeps - before) * self.pass_cost
        return target, max(gain, 0.0) * damping

    def _should_renew(self, steps_left: float, relative_gain: float = 0.0) -> bool:
        if self.store:
            if self.spent > 2 * self.gram_cost:
                self.store, self.spent = None, 0.0
                return True
            return not self.problem.loss.is_least_squares
        if self.problem.loss.is_least_squares:
            return False
        step_cost = self.pass_cost + STEP_COST
        self.spent += step_cost * (steps_left > 1)
        if max(self.spent, min(steps_left, 10) * step_cost) < self.gram_cost and relative_gain < 0.02:
            return False
        self.spent = 0.0
        return True
