"""Proximal Newton: minimise a quadratic model of the loss plus the whole penalty, step there, and repeat."""

from collections.abc import Sequence
from math import inf, log
from typing import NamedTuple

import numpy as np

from fastglm._typing import Array
from fastglm.penalties import Penalty
from fastglm.solvers.planner import CHEAP, goal_share
from fastglm.solvers.problem import Fit, NotFiniteError
from fastglm.solvers.quadratic import Gram
from fastglm.solvers.quasi_newton import Point, Settings
from fastglm.solvers.renewal import Models

FIRM_LINKS = ("identity", "inverse")  # links whose curvature does not die away exponentially


class Outcome(NamedTuple):
    theta: Array
    n_iter: int
    failure: str | None = None
    last: Point | None = None  # that was evaluated, a short step from the optimum


class ProximalNewton:
    """Fits of one problem under a run of penalties, which share a model for as long as it serves."""

    def __init__(self, models: Models, settings: Settings) -> None:
        self.models, self.problem, self.settings = models, models.problem, settings
        self.exhausted = f"it reached max_iter={settings.max_iter}"
        self.stale_rate = 1.0  # the latest step's gain over the one before, with a model that was not fresh
        self.anchor: Point | None = None  # for least squares, at which the Gram matrix is the loss itself
        # The share of the goal that may be left after the last step: little, where passes cost little.
        self.polish = 1 if settings.tol > 1e-3 else 1e-5 if models.pass_cost < CHEAP else 1e-2
        self.precision = 0.1 if settings.tol > 1e-3 else 1e-4  # of the goal, to which a model is minimised

    def goal(self, value: float) -> float:
        """The gain that is too small to go on for, at this value of the objective."""
        return self.settings.tol * value * goal_share(self.problem.rows.n_rows)

    def objective(self, penalty: Penalty, point: Point) -> float:
        return point.value + penalty.value(point.theta.reshape(-1, self.problem.n_outputs)[1:])

    def objective_at(self, penalty: Penalty, theta: Array) -> float:
        return self.objective(penalty, self.problem.evaluate(theta)[0])

    def start(self, theta: Array, renew: bool) -> Point:
        point = self.models.at(theta, renew or not self.models.latest)
        if point.value == inf:
            raise NotFiniteError
        return point

    def forget(self) -> None:
        """Begin the next fit with a new model, since no earlier fit is near it."""
        self.models.latest = self.anchor = None

    def solve(self, penalty: Penalty, theta: Array, frozen: bool = False) -> Outcome:
        """The optimum, from a start at which the loss is finite. With `frozen`, the support may not grow."""
        models = self.models
        is_fresh = not models.latest or frozen or models.should_renew()
        point, previous = self.start(theta, is_fresh), inf
        first_value = value = self.objective(penalty, point)
        for n_iter in range(1, self.settings.max_iter + 1):
            if self.settings.on_step:
                self.settings.on_step(value)
            goal = self.goal(max(value, 0.0) + self.settings.tol * abs(first_value))
            target, gain = models.minimum(point, penalty, self.precision * goal, frozen)
            rate = min(gain / previous, 1.0) if previous < inf else 1.0
            next_gain = gain * self._next_rate(rate, is_fresh, n_iter)
            if gain <= goal and (next_gain <= self.polish * goal or rate == 1 < n_iter):
                is_outside = self.problem.loss.has_domain and self.objective_at(penalty, target) == inf
                return Outcome(point.theta if is_outside else target, n_iter, last=point)

            steps_left = (
                0 if is_fresh and gain < 1e-3 * value else _steps_left(gain, rate, self.polish * goal)
            )
            renew = models.should_renew(steps_left, is_far=gain > 0.02 * value)
            new, new_value, length = self._search_line(penalty, point, value, models.at(target, renew), gain)
            if length < 0.05 and not models.has_overshot and self.problem.loss.link not in FIRM_LINKS:
                models.has_overshot = True
            elif length < 1 and is_fresh and not new_value < value - 1e-14 * abs(value):
                return Outcome(point.theta, n_iter, self._why_stalled(point, gain, goal))
            if length < 1:  # the model misled
                new, renew, gain = models.at((new if new_value < value else point).theta, True), True, inf
                new_value = self.objective(penalty, new)
            point, value, is_fresh, previous = new, new_value, renew, gain
            if models.has_given_up:
                return Outcome(point.theta, n_iter, "its sweeps were slow")
        return Outcome(point.theta, self.settings.max_iter, self.exhausted)

    def _next_rate(self, rate: float, is_fresh: bool, n_iter: int) -> float:
        """What the next step would gain, over what this one does. A fresh Gram matrix squares the rate."""
        if n_iter > 1 and not is_fresh:
            self.stale_rate = rate
        if is_fresh and not self.models.store:
            return rate * rate
        return rate if n_iter > 1 else self.stale_rate

    def _search_line(
        self, penalty: Penalty, point: Point, value: float, new: Point, gain: float
    ) -> tuple[Point, float, float]:
        """Back off from `new` until Armijo's rule holds: the point, its objective and the step's length."""
        step, new_value, length = new.theta - point.theta, self.objective(penalty, new), 1.0
        while not new_value <= value - 1e-3 * length * gain + 1e-14 * abs(value) and length > 1e-18:
            length *= 0.4 if length > 0.01 and new_value < 1e3 * value else 0.1
            new = self.problem.evaluate(point.theta + length * step)[0]
            new_value = self.objective(penalty, new)
        return new, new_value, length

    def _why_stalled(self, point: Point, gain: float, goal: float) -> str | None:
        loss = self.problem.loss
        if gain <= max(goal, 1e-11 * point.value):
            return None
        if loss.has_domain:
            return f"the optimum may lie on the edge of the means that the {loss.link} link allows"
        return "no step along its direction lowers the objective"

    def solve_exactly(
        self, penalty: Penalty, alphas: Sequence[float], theta: Array
    ) -> tuple[Array, list[tuple[int, str | None]]]:
        """Where the model `is_exact`: a theta for each alpha, and its count of iterations and failure.

        Only the first call starts from `theta`. Later ones go on from where it ended, with no pass.
        """
        point = self.anchor or self.start(theta, False)
        model, unit, goal = self.models.latest, penalty.at(1.0), self.goal(point.value)
        assert isinstance(model, Gram)
        if self.anchor is None:
            self.anchor = point
            model.expand(theta, point.gradient)
        strength, ridge, most_cycles = unit.strength, unit.squared_strength, self.settings.max_iter + 1
        thetas, endings = np.empty((len(alphas), len(theta))), []
        for alpha, out in zip(alphas, thetas, strict=True):
            model.kernel.penalize(alpha * strength, alpha * ridge, False)
            n_cycles, _, last_gain = model.descend(1e-6 * goal, most_cycles, out)
            endings.append((n_cycles - 1 or 1, self.exhausted if last_gain > goal else None))
        return thetas, endings

    def as_fit(self, outcome: Outcome) -> Fit:
        coef, intercept = self.problem.unpack(outcome.theta)
        if len(intercept) > 1:
            intercept -= intercept.mean()
        return Fit(coef, intercept, outcome.n_iter, outcome.failure)


def _steps_left(gain: float, rate: float, goal: float) -> float:
    """Until the gain reaches the goal, if it goes on falling at this rate."""
    return log(goal / gain) / log(max(rate, 1e-9)) - 1 if rate < 1 and goal > 0 else 2
