"""Proximal Newton: minimise a quadratic model of the loss plus the whole penalty, step there, and repeat."""

from collections.abc import Sequence
from math import inf, log
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.penalties import Penalty
from fastglm.solvers.problem import Fit, NotFiniteError
from fastglm.solvers.proximal.subproblem import Gram, SubproblemCache
from fastglm.solvers.smooth.lbfgs import Point, Settings
from fastglm.solvers.smooth.preconditioner import CHEAP, goal_share


class StoppingRule:
    """A fit ends with a step that gains at most the goal, and would leave far less for the next."""

    def __init__(self, models: SubproblemCache, tol: float) -> None:
        self.models, self.tol = models, tol
        self.share = tol * goal_share(models.problem.rows.n_rows)
        # Shares of the goal: what the last step may leave, and what minimising a model may leave.
        self.polish = 1 if tol > 1e-3 else 1e-5 if models.pass_cost < CHEAP else 1e-2
        self.precision = 0.1 if tol > 1e-3 else 1e-4
        self.stale_rate = 1.0  # the last `rate` of a model that was not fresh, even in an earlier fit
        self.begin(0.0)

    def begin(self, value: float) -> None:
        """Start a fit at this value of the objective."""
        self.floor = self.tol * abs(value)  # so that a perfect fit has a goal above zero
        self.n_steps, self.gain, self.rate = 0, inf, 1.0

    def forget_rate(self) -> None:
        """The last step was cut short, so its gain says nothing of the next."""
        self.gain = inf

    def goal(self, value: float) -> float:
        """The gain that is too small to go on for, at this value of the objective."""
        return self.share * (max(value, 0.0) + self.floor)

    def is_met_by(self, gain: float, value: float) -> bool:
        """Take note of a step from this value of the objective, and say whether it is the last."""
        self.rate = min(gain / self.gain, 1.0) if self.gain < inf else 1.0
        self.n_steps, self.gain, goal = self.n_steps + 1, gain, self.goal(value)
        if self.n_steps > 1 and not self.models.is_fresh:
            self.stale_rate = self.rate
        is_at_rounding = self.n_steps > 1 and self.rate == 1
        return gain <= goal and (is_at_rounding or gain * self._next_rate() <= self.polish * goal)

    @property
    def is_slow(self) -> bool:
        """Whether a step has been taken, by a Gram matrix that is large and has gone stale."""
        models = self.models
        is_stale = not (models.is_fresh or models.store) and self.stale_rate > 0.03
        return is_stale and self.n_steps > 0 and models.pass_cost > CHEAP

    def _next_rate(self) -> float:
        if self.models.is_fresh and not self.models.store:  # Newton's method squares the error
            return self.rate**2
        return self.rate if self.n_steps > 1 else self.stale_rate

    def steps_left(self, value: float) -> float:
        """After the one just noted, if the model is kept."""
        if self.models.is_fresh and self.gain < 1e-3 * value:
            return 0
        target = self.polish * self.goal(value)
        return log(target / self.gain) / log(max(self.rate, 1e-9)) - 1 if self.rate < 1 and target > 0 else 2


ROUNDING = 1e-14  # of the objective


class Iterate(NamedTuple):
    point: Point  # of the loss alone
    value: float  # with the penalty


class Outcome(NamedTuple):
    theta: Array
    n_iter: int
    failure: str | None = None
    last: Point | None = None  # that was evaluated, a short step from the optimum


class ProximalNewton:
    """Fits of one problem under a run of penalties, which share a model for as long as it serves."""

    def __init__(self, models: SubproblemCache, settings: Settings) -> None:
        self.models, self.problem, self.settings = models, models.problem, settings
        self.rule = StoppingRule(models, settings.tol)
        self.exhausted = f"it reached max_iter={settings.max_iter}"
        self.anchor: Point | None = None  # at which an exact model was expanded

    def solve(self, penalty: Penalty, theta: Array, frozen: bool = False) -> Outcome:
        """The optimum, from a start at which the loss is finite. With `frozen`, the support may not grow."""
        models, rule = self.models, self.rule
        before = here = self.penalized(penalty, self.start(theta, frozen or models.should_renew()))
        rule.begin(here.value)
        for n_iter in range(1, self.settings.max_iter + 1):
            if self.settings.on_step:
                self.settings.on_step(here.value)
            base = self._slide(penalty, before, here) if rule.is_slow and not frozen else here.point
            target, gain = models.minimum(base, penalty, rule.precision * rule.goal(here.value), frozen)
            if rule.is_met_by(gain, here.value):
                is_outside = self.problem.loss.has_domain and self.objective(penalty, target) == inf
                return Outcome(here.point.theta if is_outside else target, n_iter, last=here.point)
            if not (lower := self._step(penalty, here, target, gain)):
                return Outcome(here.point.theta, n_iter, self._why_stalled(here, gain))
            before, here = here, lower
            if models.has_given_up:
                return Outcome(here.point.theta, n_iter, "its sweeps were slow")
        return Outcome(here.point.theta, self.settings.max_iter, self.exhausted)

    def _step(self, penalty: Penalty, here: Iterate, target: Array, gain: float) -> Iterate | None:
        """Go to `target` or part of the way, and leave a model to use there. `None` if nothing helps."""
        models, was_fresh = self.models, self.models.is_fresh
        renew = models.should_renew(self.rule.steps_left(here.value), is_far=gain > 0.02 * here.value)
        new, length = self._back_off(penalty, here, models.at(target, renew), gain)
        if length == 1:
            return new
        can_do_better = (length < 0.05 and models.limit_moves()) or not was_fresh
        if not can_do_better and not new.value < here.value - ROUNDING * abs(here.value):
            return None
        self.rule.forget_rate()
        best = new if new.value < here.value else here
        return self.penalized(penalty, models.at(best.point.theta, True))

    def _slide(self, penalty: Penalty, before: Iterate, here: Iterate) -> Point:
        """The lowest point on the line of the last step, from the gradients at its ends. It costs no pass.

        A stale model has the wrong curvature, so its steps are all too short or all too long.
        """
        point, step = here.point, here.point.theta - before.point.theta
        change = point.gradient - before.point.gradient

        def at(length: float) -> Iterate:
            gradient = point.gradient + length * change
            value = point.value + length * kernels.inner(step, point.gradient + gradient) / 2
            return self.penalized(penalty, Point(point.theta + length * step, value, gradient))

        near, far = here.value - at(0.5).value, here.value - at(1.0).value  # a parabola through these gains
        bend = 4 * near - 2 * far
        best = at((4 * near - far) / (2 * bend)) if bend > 0 and not penalty.positive else here
        return (best if best.value < here.value else here).point

    def _back_off(self, penalty: Penalty, here: Iterate, end: Point, gain: float) -> tuple[Iterate, float]:
        """The first place from `end` towards `here` at which Armijo's rule holds, and the step's length."""
        theta, value = here.point.theta, here.value
        new, length = self.penalized(penalty, end), 1.0
        while not new.value <= value - 1e-3 * length * gain + ROUNDING * abs(value) and length > 1e-18:
            length *= 0.4 if length > 0.01 and new.value < 1e3 * value else 0.1
            new = self.penalized(penalty, self.problem.evaluate(theta + length * (end.theta - theta))[0])
        return new, length

    def _why_stalled(self, here: Iterate, gain: float) -> str | None:
        loss = self.problem.loss
        if gain <= max(self.rule.goal(here.value), 1e-11 * here.point.value):
            return None
        if loss.has_domain:
            return f"the optimum may lie on the edge of the means that the {loss.link} link allows"
        return "no step along its direction lowers the objective"

    def solve_exactly(
        self, penalty: Penalty, alphas: Sequence[float], theta: Array
    ) -> tuple[Array, list[tuple[int, str | None]]]:
        """Where the model is exact: a theta for each alpha, and its count of iterations and its failure.

        Only the first call starts from `theta`. Later ones go on from where it ended, with no pass.
        """
        anchor, model = self.anchor or self.start(theta, False), self.models.latest
        assert isinstance(model, Gram)
        if anchor is not self.anchor:
            self.anchor = anchor
            model.expand(theta, anchor.gradient)
        unit, goal, most_cycles = penalty.at(1.0), self.rule.goal(anchor.value), self.settings.max_iter + 1
        strength, ridge = unit.strength, unit.squared_strength
        thetas, endings = np.empty((len(alphas), len(theta))), []
        for alpha, out in zip(alphas, thetas, strict=True):
            model.kernel.penalize(alpha * strength, alpha * ridge, False)
            n_cycles, _, last_gain = model.descend(1e-6 * goal, most_cycles, out)
            endings.append((n_cycles - 1 or 1, self.exhausted if last_gain > goal else None))
        return thetas, endings

    def start(self, theta: Array, renew: bool) -> Point:
        """The loss at a place where it must be finite."""
        point = self.models.at(theta, renew or not self.models.latest)
        if point.value == inf:
            raise NotFiniteError
        return point

    def forget(self) -> None:
        """Begin the next fit with a new model, since no earlier fit is near it."""
        self.models.latest = self.anchor = None

    def penalized(self, penalty: Penalty, point: Point) -> Iterate:
        return Iterate(
            point, point.value + penalty.value(point.theta.reshape(-1, self.problem.n_outputs)[1:])
        )

    def objective(self, penalty: Penalty, theta: Array) -> float:
        return self.penalized(penalty, self.problem.evaluate(theta)[0]).value

    def as_fit(self, outcome: Outcome) -> Fit:
        coef, intercept = self.problem.unpack(outcome.theta)
        if len(intercept) > 1:
            intercept -= intercept.mean()
        return Fit(coef, intercept, outcome.n_iter, outcome.failure)
