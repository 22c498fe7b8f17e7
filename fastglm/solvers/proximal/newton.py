"""Proximal Newton (Lee, Sun and Saunders 2014).

Minimise a quadratic model of the loss plus the whole penalty, step towards that minimum, and repeat. A model
serves for many steps. Where the check refuses the end, the fit goes on with the true Hessian at every step.
"""

from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers.check import ROUNDING, TOO_FAR, NewtonStep, check_gap, is_convex_along, is_resolved
from fastglm.solvers.problem import NotFiniteError
from fastglm.solvers.proximal.feasible import inside_domain
from fastglm.solvers.proximal.models import GramModel
from fastglm.solvers.proximal.stopping import StoppingRule
from fastglm.solvers.proximal.subproblem import SubproblemCache
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.lbfgs import Point
from fastglm.solvers.smooth.separation import Judge, Separation

ARMIJO = 0.1  # the share of the promised gain that a step must bring: with less, scoring can oscillate
FAR_GAIN = 0.02  # of the objective: a step that outdates a model
SHORT_STEP, SHORTEST_STEP = 0.05, 1e-18  # shares of a full step
CUTS = 0.4, 0.1  # of a step that is refused, and of one that is hopeless
EXTENSIONS = 4.0 ** np.arange(1, 21)  # of a step that the model left unfinished
STRAIGHT = 1.8  # times the promised gain, which a step brings where the objective hardly bends
LEVEL_RISE, UNSEEN_GAIN = 0.003, 0.2  # of the goal: a rise that may be rounding, and a fall that cannot
HOPELESS_STEP, HOPELESS_RISE = 0.01, 1e3  # a share of a full step, and a multiple of the objective
WALL = 10  # the move of a linear predictor over which a row's curvature rises from nothing
EXACT_PRECISION = 1e-4  # the share of the goal to which an exact model is minimised
RETREATS = (1e-9, 1e-6, 1e-3, 1)  # shares of the way from a start outside the domain to the null model
SURE_CYCLES = 6  # over groups
MOST_REFINEMENTS = 30  # of an exact model's minimum, against the rows
SLOW = "its descent was slow"


class Iterate(NamedTuple):
    point: Point  # of the loss alone
    value: float  # with the penalty's `excess`


class Outcome(NamedTuple):
    theta: Array
    n_iter: int
    failure: str | None = None
    separating: Array | None = None
    last: Point | None = None  # that was evaluated, a short step from the optimum
    unchecked: NewtonStep | None = None  # the last step, if the caller is to show it to the check


def _is_straight(here: Iterate, end: Iterate, gain: float, by_slopes: bool) -> bool:
    """Whether a whole step met far less curvature than its model has. Slopes see what rounding hides."""
    rounding = ROUNDING * abs(here.value)
    if by_slopes and gain < rounding / (2 - STRAIGHT):
        bend = kernels.inner(end.point.gradient - here.point.gradient, end.point.theta - here.point.theta)
        return 2 * gain - bend / 2 > STRAIGHT * gain
    return here.value - end.value > STRAIGHT * gain + rounding


class ProximalNewton:
    """Fits of one problem at a run of alphas, which share a model for as long as it serves."""

    def __init__(self, models: SubproblemCache, settings: Settings, is_rough: bool = False) -> None:
        self.models, self.problem, self.penalty = models, models.problem, models.penalty
        self.settings = settings
        self.rule = StoppingRule(models, settings.tol)
        self.exhausted = f"it reached max_iter={settings.max_iter}"
        self.anchor: Point | None = None  # at which an exact model was expanded
        self.separation: Separation | None = None  # among the unpenalised columns, so at every alpha
        self.is_rough = is_rough  # whether its fits only show the way, and need no check

    def solve(
        self,
        alpha: float,
        theta: Array,
        frozen: bool = False,
        guess: Array | None = None,
        defers: bool = False,
    ) -> Outcome:
        """The optimum, from a `guess` unless that is wild, and else from a `theta` with a finite loss.

        With `frozen`, the support may not grow. If it `defers`, the outcome may be `unchecked`.
        """
        models, rule = self.models, self.rule
        before = here = self.penalized(
            alpha, self._first_point(theta, guess, frozen or models.should_renew())
        )
        rule.begin(here.value)
        models.effort = 0.0
        judge, is_safe = Judge(self.problem, self.settings.tol, separation=self.separation), False
        was_lifted = False  # a trust region that comes back after that must widen step by step
        for n_iter in range(1, self.settings.max_iter + 1):
            if self.settings.on_step:
                charge = self.penalty.at(alpha).value(self.coef_of(here.point.theta))
                self.settings.on_step(here.point.value + charge)
            base = self._secant_point(alpha, before, here) if rule.is_slow and not frozen else here
            enough = rule.precision * min(rule.goal(here.value), rule.gain if is_safe else inf)
            target, gain = models.minimum(base.point, alpha, enough, frozen, here.value)
            theta, decrement = here.point.theta, 2 * (gain + here.value - base.value)
            newton = NewtonStep(theta, here.value, target - theta, decrement, models.anchor)
            # A perfect fit has no scale but rounding, which it takes a pass to find.
            is_perfect = here.value <= max(gain, ROUNDING) and is_resolved(
                self.problem, newton, decrement, self.settings.tol
            )
            drift = theta - models.anchor
            is_met = rule.is_met_by(gain, here.value, kernels.inner(drift, drift)) or is_perfect
            if is_met and not (was_lifted and models.radius < inf):
                was_lifted |= models.radius < inf
                # The check needs the true curvature, and a model that has not merely run out of moves.
                if models.relax_moves(fully=True) or (
                    rule.is_in_doubt and not self.is_rough and models.distrust()
                ):
                    before = here = self.penalized(alpha, models.at(theta, True))
                    continue
                if defers and not is_safe:
                    return Outcome(target, n_iter, last=here.point, unchecked=newton)
                failure, is_safe = self._check(judge, alpha, newton), True
                if not failure or judge.has_given_up:
                    break
            if not (lower := self._step(alpha, here, target, gain, is_safe)):
                if models.relax_moves(fully=True):
                    target, gain = models.minimum(models.at(theta, True), alpha, enough, frozen, here.value)
                    newton = NewtonStep(theta, here.value, target - theta, 2 * gain, theta)
                is_short = self._check(judge, alpha, newton._replace(is_spent=True))
                failure = "no step along its direction lowers the objective" if is_short else None
                break
            before, here = here, lower
            if models.has_given_up or models.effort > models.patience:
                return Outcome(here.point.theta, n_iter, SLOW)
        else:
            failure = self.exhausted
        separation, self.separation = judge.separation, None if self.penalty.counts else judge.separation
        if failure or (separation and not self.objective(alpha, target) <= here.value):
            target = here.point.theta  # the moves of separated rows have not been checked
        return Outcome(target, n_iter, failure, separation and separation.columns, here.point)

    def _first_point(self, theta: Array, guess: Array | None, renew: bool) -> Point:
        if guess is None or guess is theta:
            return self.start(theta, renew)
        with suppress(NotFiniteError):
            if (point := self.start(guess, renew)).value <= HOPELESS_RISE * self.problem.null_value:
                return point
        return self.start(theta, True)

    def _check(self, judge: Judge, alpha: float, newton: NewtonStep) -> str | None:
        """The one check. It may excuse separation among the columns that no penalty or bound stops."""
        if self.is_rough:  # it only has to do no harm
            if self.problem.loss.is_least_squares:
                return None
            end = self.objective(alpha, newton.theta + newton.step)
            return None if end <= newton.value * (1 + ROUNDING) else TOO_FAR
        penalty = self.penalty.at(alpha)
        judge.free = penalty.unchecked_columns(self.coef_of(newton.theta), self.coef_of(newton.step))
        # No null model has answered for these, and one long step may have left no slope to notice.
        may_hide_tail = len(judge.free) > 0 and (penalty.counts or penalty.bounds is not None)
        return judge.failure(newton, may_hide_tail)

    def _step(self, alpha: float, here: Iterate, target: Array, gain: float, is_safe: bool) -> Iterate | None:
        """Go to `target` or part of the way, and leave a model to use there. `None` if nothing helps."""
        models, was_fresh = self.models, self.models.is_fresh
        renew = models.should_renew(self.rule.steps_left(here.value), is_far=gain > FAR_GAIN * here.value)
        renew = (renew or is_safe) and models.radius == inf
        new, length = self._backtrack(
            alpha, here, models.at(target, renew, HOPELESS_RISE * abs(here.value)), gain
        )
        is_in_valley = length == 1 and models.left > gain and self.rule.is_unfinished(gain, here.value)
        if is_in_valley and not models.store and models.patience < inf:
            models.effort += models.patience  # the interior-point method sees more than a Gram matrix does
        is_straight = length == 1 and _is_straight(here, new, gain, is_safe)
        least_fall = gain if is_straight else UNSEEN_GAIN * self.rule.goal(here.value)
        further = self._extend(alpha, here, new, least_fall) if is_in_valley or is_straight else None
        self.rule.is_level = is_in_valley and not further and gain < UNSEEN_GAIN * self.rule.goal(here.value)
        if further:
            self.rule.forget_rate()
            return self.penalized(alpha, models.at(further.point.theta, True))
        if length == 1:
            return self.penalized(alpha, models.at(target, True)) if models.relax_moves(fully=False) else new
        can_do_better = length >= SHORT_STEP or models.limit_moves() or not was_fresh
        if not can_do_better and not new.value < here.value - ROUNDING * abs(here.value):
            return None
        self.rule.forget_rate()
        best = new if new.value < here.value or length >= SHORT_STEP else here
        return self.penalized(alpha, models.at(best.point.theta, True))

    def _extend(self, alpha: float, here: Iterate, end: Iterate, least_fall: float) -> Iterate | None:
        """A lower place further along a step. A model crawls along a valley that it takes for flat."""
        theta, best, goal = here.point.theta, end, self.rule.goal(here.value)
        for length in EXTENSIONS:
            further = self.clip(theta + length * (end.point.theta - theta))
            new = self.penalized(alpha, self.problem.evaluate(further)[0])
            if not new.value < best.value + LEVEL_RISE * goal:
                break
            best = new if new.value < best.value else best
        return best if best.value < end.value - least_fall else None

    def _secant_point(self, alpha: float, before: Iterate, here: Iterate) -> Iterate:
        """The lowest point on the line of the last step, from the gradients at its ends. It costs no pass.

        A stale model has the wrong curvature, so its steps are all too short or all too long.
        """
        point, step = here.point, here.point.theta - before.point.theta
        change = point.gradient - before.point.gradient

        def at(length: float) -> Iterate:
            gradient = point.gradient + length * change
            value = point.value + length * kernels.inner(step, point.gradient + gradient) / 2
            return self.penalized(alpha, Point(point.theta + length * step, value, gradient))

        near, far = here.value - at(0.5).value, here.value - at(1.0).value  # a parabola through these gains
        bend = 4 * near - 2 * far
        best = at((4 * near - far) / (2 * bend)) if bend > 0 else here
        return best if best.value < here.value and self.is_feasible(best.point.theta) else here

    def _backtrack(self, alpha: float, here: Iterate, end: Point, gain: float) -> tuple[Iterate, float]:
        """The first place from `end` towards `here` at which Armijo's rule holds, and the step's length.

        A far row on its flat tail has no curvature, so a step runs into it as into a wall. Bisection then
        goes up to the wall, where the next model will see it.
        """
        theta, step = here.point.theta, end.theta - here.point.theta
        highest = here.value + ROUNDING * abs(here.value)

        def at(length: float) -> Iterate:
            return self.penalized(alpha, self.problem.evaluate(theta + length * step)[0])

        new, length, refused = self.penalized(alpha, end), 1.0, 1.0
        if inf > new.value > highest - ARMIJO * gain and self._is_convex_between(here, new):
            # The rise of a convex loss lies between its slopes at the two ends. Outside them it is rounding.
            low, high = (kernels.inner(point.gradient, step) for point in (here.point, end))
            rise = end.value - here.point.value
            if not low <= rise <= high and new.value - rise + (low + high) / 2 <= highest - ARMIJO * gain:
                return new, length
        if not new.value <= highest - ARMIJO * gain:
            # Where rounding has left a Gram matrix indefinite, it promises more than the tangent can give.
            tangent = Point(
                end.theta, here.point.value + kernels.inner(here.point.gradient, step), end.gradient
            )
            fall = here.value - self.penalized(alpha, tangent).value
            gain = fall if 0 < fall < gain else gain
        while not new.value <= highest - ARMIJO * length * gain and length > SHORTEST_STEP:
            is_hopeless = length <= HOPELESS_STEP or not new.value < HOPELESS_RISE * here.value
            refused, length = length, length * CUTS[is_hopeless]
            new = at(length)
        if length < 1 and self.problem.loss.has_flat_tail and not self.problem.loss.has_domain:
            move = self.problem.largest_move(step)
            while (refused - length) * move > WALL and length < (middle := (length + refused) / 2) < refused:
                if (trial := at(middle)).value < new.value:
                    new, length = trial, middle
                else:
                    refused = middle
        return new, length

    def _is_convex_between(self, here: Iterate, new: Iterate) -> bool:
        """Any loss is convex near its optimum."""
        is_near = abs(new.value - here.value) < self.rule.goal(here.value)
        return is_near or is_convex_along(self.problem, here.point, new.point)

    def solve_exactly(self, alpha: float, theta: Array) -> Outcome:
        """`solve`, where the model is the loss itself. It reads the rows only if rounding may matter.

        Only the first call starts from `theta`. Later ones go on from where the last ended.
        """
        n_iter, settings, models = 0, self.settings, self.models
        models.effort = 0.0
        for _ in range(MOST_REFINEMENTS):
            anchor, model = self.anchor or self.start(theta, False), self.models.latest
            assert isinstance(model, GramModel)
            if anchor is not self.anchor:
                self.anchor, self.rule.floor = anchor, self.rule.floor or settings.tol * anchor.value
                model.expand(theta, anchor.gradient)
            model.kernel.penalize(alpha, False)
            enough = EXACT_PRECISION * self.rule.goal(anchor.value)
            run = kernels.Descent(enough, settings.max_iter + 1 - n_iter)
            run.budget = models.patience - models.effort
            out = models.descend(run)
            if models.turn_to_double():
                self.anchor = None
                continue
            rise, penalty, rounding = model.kernel.assess()
            self.loss, n_iter = max(anchor.value + rise, 0.0), n_iter + (run.n_steps - 1 or 1)
            # A long run of searches among steps magnifies their rounding, so its gain needs confirming.
            unsure = run.gained if run.n_steps > SURE_CYCLES and not self.penalty.is_separable else 0
            failure = check_gap(self.problem, self.loss + penalty, run.left + rounding + unsure, settings.tol)
            has_other_way = models.patience < inf or (models.lacks_rank and self.penalty.is_ridge)
            if run.n_steps == kernels.MOST_SWEEPS and has_other_way:  # it crawls along a valley
                return Outcome(out, n_iter, SLOW)
            if not failure or n_iter >= settings.max_iter:
                return Outcome(out, n_iter, failure and self.exhausted)
            if models.effort > models.patience:
                return Outcome(out, n_iter, SLOW)
            self.anchor, theta = None, out.copy()
        return Outcome(out, n_iter, failure)

    def follow_exactly(self, alphas: Sequence[float]) -> tuple[Array, Array]:
        """`solve_exactly` at the next alphas, for as long as that is quick: the thetas and iterations."""
        model = self.models.latest
        assert isinstance(model, GramModel)
        loss = self.anchor.value if self.anchor else -inf
        most_cycles = min(self.settings.max_iter + 1, SURE_CYCLES)
        run = kernels.Descent(EXACT_PRECISION * self.rule.goal(loss), most_cycles)
        thetas, n_cycles = model.kernel.follow(np.array(alphas, float), run, loss, self.rule.share)
        return thetas, np.maximum(n_cycles - 1, 1)

    def exact_point(self, theta: Array) -> Point:
        """The loss and its gradient at the last exact solution, from the model."""
        assert isinstance(self.models.latest, GramModel)
        self.models.latest.kernel.write_gradient(gradient := np.empty_like(theta))
        return Point(theta, self.loss, gradient)

    def start(self, theta: Array, renew: bool) -> Point:
        """The loss at a place where it must be finite."""
        point = self.models.at(theta, renew or not self.models.latest)
        if point.value < inf:
            return point
        if self.problem.loss.has_domain:  # rounding may have put a warm start over the edge
            inside = inside_domain(self.problem, self.penalty)
            for share in RETREATS:
                if (point := self.models.at(self.clip(theta + share * (inside - theta)), True)).value < inf:
                    return point
        raise NotFiniteError

    def forget(self) -> None:
        """Begin the next fit with a new model, since no earlier fit is near it."""
        self.models.latest = self.anchor = None

    def coef_of(self, theta: Array) -> Array:
        return theta.reshape(-1, self.problem.n_outputs)[1:]

    def clip(self, theta: Array) -> Array:
        """The nearest theta within the bounds."""
        if self.penalty.bounds is None:
            return theta
        return np.r_[theta[: self.problem.n_outputs], self.penalty.clip(self.coef_of(theta)).ravel()]

    def is_feasible(self, theta: Array) -> bool:
        return self.penalty.bounds is None or np.array_equal(self.clip(theta), theta)

    def penalized(self, alpha: float, point: Point) -> Iterate:
        return Iterate(point, point.value + self.penalty.at(alpha).excess(self.coef_of(point.theta)))

    def objective(self, alpha: float, theta: Array) -> float:
        return self.penalized(alpha, self.problem.evaluate(theta)[0]).value

    def as_fit(self, outcome: Outcome) -> Fit:
        coef, intercept = self.penalty.among_ties(*self.problem.unpack(outcome.theta))
        return Fit(coef, intercept, outcome.n_iter, outcome.failure, outcome.separating)
