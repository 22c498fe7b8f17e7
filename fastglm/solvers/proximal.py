"""Proximal Newton: minimise a quadratic model of the loss plus the whole penalty, step there, and repeat."""

from collections.abc import Sequence
from itertools import pairwise
from math import inf, log, prod
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.penalties import Penalty
from fastglm.solvers.planner import CHEAP, STEP_COST, goal_share, hessian_fits
from fastglm.solvers.problem import Fit, NotFiniteError, Problem
from fastglm.solvers.quadratic import Columns, ColumnStore, Gram, Model
from fastglm.solvers.quasi_newton import Point, Settings

LONGEST_MOVE = 10  # of a linear predictor by one column, once a step has had to be cut very short
SWEEPS_A_FIT = 80  # that coordinate descent on the columns needs, if they are not much correlated


class Outcome(NamedTuple):
    theta: Array
    n_iter: int
    failure: str | None = None


def gram_order(n_outputs: int) -> int:
    return kernels.SHARED if n_outputs == 1 else kernels.COUPLED


class ProximalNewton:
    """Fits of one problem under a run of penalties, which share a curvature for as long as it serves.

    The curvature is a Gram matrix, unless sweeps over the columns promise to be cheaper; if they turn out to
    cost as much, the Gram matrix is bought after all. Costs are rough nanoseconds.
    """

    def __init__(self, problem: Problem, settings: Settings, n_fits: int, power: float = 1) -> None:
        self.problem, self.settings, rows = problem, settings, problem.rows
        self.order = gram_order(problem.n_outputs)
        self.pass_cost = rows.pass_cost(problem.n_outputs, kernels.GRADIENT)
        self.sweep_cost = 1.5 * problem.n_outputs * rows.pass_cost(1, kernels.GRADIENT)
        self.gram_cost = inf
        if hessian_fits(problem.size**2, 3 * self.sweep_cost):
            summing = rows.pass_cost(problem.n_outputs, self.order)
            self.gram_cost = summing + problem.size**2 * (6 + problem.size / 150)
            if power > 1:  # the penalty's own curvature changes, so no factor lasts
                self.gram_cost += n_fits * problem.size**3 / 20
        n_sweeps = SWEEPS_A_FIT * n_fits * (1 if problem.loss.is_least_squares else 0.5)
        by_sweeps = n_sweeps * self.sweep_cost if isinstance(rows, Observations) else inf
        self.store = ColumnStore(problem) if self.gram_cost >= by_sweeps + 10 * CHEAP else None
        self.has_overshot = False
        self.model: Model | None = None
        self.spent = 0.0  # on sweeps over the columns; or on steps that a fresh Gram matrix would have saved
        self.anchor: Point | None = None  # for least squares, at which the Gram matrix is the loss itself
        self.rate = 1.0  # the latest step's gain over the one before, with a curvature that was not fresh
        self.trail: list[tuple[float, Point]] = []  # the last few fits' alphas, and points near their optima

    @property
    def is_exact(self) -> bool:
        return self.store is None and self.problem.loss.is_least_squares

    def solve(self, penalty: Penalty, theta: Array, *, afresh: bool = False) -> tuple[Array, Fit]:
        """The optimum, from a start at which the loss is finite. With `afresh`, no earlier fit is near."""
        if afresh:
            self.model = self.anchor = None
        if self.is_exact:
            theta, (fit,) = self.solve_exactly(penalty, [penalty.alpha], theta)
            return theta, fit
        if penalty.power < 1 and penalty.strength:
            theta, n_iter, failure = self._search_supports(penalty, theta)
        else:
            theta, n_iter, failure = self._iterate(penalty, theta)
        coef, intercept = self.problem.unpack(theta)
        if len(intercept) > 1:
            intercept -= intercept.mean()
        return theta, Fit(coef, intercept, n_iter, failure)

    def objective(self, penalty: Penalty, point: Point) -> float:
        return point.value + penalty.value(point.theta.reshape(-1, self.problem.n_outputs)[1:])

    def _goal(self, value: float) -> float:
        return self.settings.tol * value * goal_share(self.problem.rows.n_rows)

    def _at(self, theta: Array, penalty: Penalty, renew: bool) -> tuple[Point, Model | None]:
        """The loss and its gradient, and the model to use there."""
        point, second = self.problem.evaluate(
            theta, self.order if renew and not self.store else kernels.GRADIENT
        )
        if not renew or point.value == inf:
            return point, self.model
        problem = self.problem
        model = Columns(problem, penalty, self.store, theta) if self.store else Gram(problem, penalty, second)
        if self.has_overshot:  # a column whose rows are far out in a tail has next to no curvature
            model.kernel.raise_diagonal(
                abs(point.gradient) * np.repeat(problem.reach, problem.n_outputs) / LONGEST_MOVE
            )
        return point, model

    def _start(self, theta: Array, penalty: Penalty, renew: bool) -> Point:
        point, self.model = self._at(theta, penalty, renew)
        if point.value == inf:
            raise NotFiniteError
        return point

    def solve_exactly(
        self, penalty: Penalty, alphas: Sequence[float], theta: Array
    ) -> tuple[Array, list[Fit]]:
        """The last theta and every fit, for least squares from its Gram matrix alone."""
        if self.anchor is None:
            self.anchor = self._start(theta, penalty, True)
            assert self.model
            self.model.expand(theta, self.anchor.gradient)
        assert self.model
        kernel, unit, goal = self.model.kernel, penalty.at(1.0), 1e-6 * self._goal(self.anchor.value)
        strength, ridge, thetas, endings = (
            unit.strength,
            unit.squared_strength,
            np.empty((len(alphas), len(theta))),
            [],
        )
        for alpha, out in zip(alphas, thetas, strict=True):
            kernel.penalize(alpha * strength, alpha * ridge, False)
            n_iter, gain = 1, kernel.improve(1e-10 * goal)
            while (gain > goal or n_iter == 1) and n_iter <= self.settings.max_iter:
                checkpoint()
                n_iter, gain = n_iter + 1, kernel.improve(1e-10 * goal)
            kernel.write_solution(out)
            endings.append((n_iter - 1, self._exhausted(out).failure if gain > 1e6 * goal else None))
        coefs, intercepts = self.problem.unpack(thetas.T)
        return thetas[-1], [
            Fit(coefs[:, k : k + 1], intercepts[k : k + 1], *end) for k, end in enumerate(endings)
        ]

    def _search_supports(self, penalty: Penalty, theta: Array) -> Outcome:
        """For a concave penalty: converge on the support, let the model propose another, and keep the better.

        A proposal that fails is followed by more timid ones, from a model with more curvature.
        """
        best = self._iterate(penalty, theta, frozen=True)
        for n_iter in range(1, self.settings.max_iter + 1):
            point = self._start(best.theta, penalty, True)
            value = self.objective(penalty, point)
            goal = self._goal(value)
            proposals = [self._step(penalty, point, goal, damping=damping)[0] for damping in (1, 4, 16)]
            for proposal in proposals:
                if (
                    np.array_equal(proposal != 0, best.theta != 0)
                    or self._value(penalty, proposal) > 2 * value
                ):
                    continue
                found = self._iterate(penalty, proposal, frozen=True)
                if self._value(penalty, found.theta) < value - 100 * goal:
                    best = found
                    break
            else:
                return best._replace(n_iter=best.n_iter + n_iter)
        return self._exhausted(best.theta)

    def _value(self, penalty: Penalty, theta: Array) -> float:
        return self.objective(penalty, self.problem.evaluate(theta)[0])

    def _exhausted(self, theta: Array) -> Outcome:
        return Outcome(theta, self.settings.max_iter, f"it reached max_iter={self.settings.max_iter}")

    def _iterate(self, penalty: Penalty, theta: Array, frozen: bool = False) -> Outcome:
        settings, is_fresh = self.settings, self.model is None or frozen or self._should_renew(0)
        point = self._start(theta, penalty, is_fresh)
        value = first_value = self.objective(penalty, point)
        previous, polish = inf, 1 if settings.tol > 1e-3 else 1e-5 if self.pass_cost < CHEAP else 1e-2
        for n_iter in range(1, settings.max_iter + 1):
            if settings.on_step:
                settings.on_step(value)
            goal = self._goal(max(value, 0.0) + settings.tol * abs(first_value))
            target, gain = self._step(penalty, point, goal, frozen)
            rate = min(gain / previous, 1.0) if previous < inf else 1.0
            if n_iter > 1 and not is_fresh:
                self.rate = rate
            expected = rate * rate if is_fresh and not self.store else rate if n_iter > 1 else self.rate
            if gain <= goal and (gain * expected <= polish * goal or rate == 1 < n_iter):
                self.trail = [*self.trail[-2:], (penalty.alpha, point)]
                is_outside = self.problem.loss.has_domain and self._value(penalty, target) == inf
                return Outcome(point.theta if is_outside else target, n_iter)
            steps_left = log(polish * goal / gain) / log(max(rate, 1e-9)) - 1 if rate < 1 and goal > 0 else 2
            is_far = gain > 0.02 * value
            renew = self._should_renew(0 if is_fresh and gain < 1e-3 * value else steps_left, is_far)
            new, model = self._at(target, penalty, renew)
            new_value, length = self.objective(penalty, new), 1.0
            while not new_value <= value - 1e-3 * length * gain + 1e-14 * abs(value) and length > 1e-18:
                length *= 0.4 if length > 0.01 and new_value < 1e3 * value else 0.1
                new = self.problem.evaluate(point.theta + length * (target - point.theta))[0]
                new_value = self.objective(penalty, new)
            if (
                length < 0.05
                and not self.has_overshot
                and self.problem.loss.link not in ("identity", "inverse")
            ):
                self.has_overshot = True
            elif length < 1 and is_fresh and not new_value < value - 1e-14 * abs(value):
                return Outcome(point.theta, n_iter, self._stalled(point, gain, goal))
            if length < 1:
                renew, gain = True, inf
                new, model = self._at((new if new_value < value else point).theta, penalty, renew)
            point, self.model, is_fresh, previous = new, model, renew, gain
            value = self.objective(penalty, point)
        return self._exhausted(point.theta)

    def _stalled(self, point: Point, gain: float, goal: float) -> str | None:
        if gain <= max(goal, 1e-11 * point.value):
            return None
        if self.problem.loss.has_domain:
            return (
                f"the optimum may lie on the edge of the means that the {self.problem.loss.link} link allows"
            )
        return "no step along its direction lowers the objective"

    def _step(
        self, penalty: Penalty, point: Point, goal: float, frozen: bool = False, damping: float = 1
    ) -> tuple[Array, float]:
        """The minimum of the model with `damping` times its curvature, and the fall that it promises."""
        assert self.model
        target, before = np.empty_like(point.theta), self.model.kernel.n_sweeps
        self.model.frozen = frozen
        self.model.expand(point.theta, point.gradient / damping)
        gain = self.model.minimise(penalty.at(penalty.alpha / damping), goal / damping, target)
        if self.store:
            self.spent += (self.model.kernel.n_sweeps - before) * self.sweep_cost
        return target, max(gain, 0.0) * damping

    def predicted(self, penalty: Penalty) -> Array | None:
        """A start that costs no pass: the step from where the last fits' points and gradients lead."""
        if len(self.trail) < 2 or self.store or penalty.positive:
            return None
        alphas, points = zip(*self.trail, strict=True)
        if not all(1.001 * b < a < 1.3 * b for a, b in pairwise([*alphas, penalty.alpha])):
            return None
        places = [log(alpha / penalty.alpha) for alpha in alphas]
        shares = [prod(b / (b - a) for b in places if b != a) for a in places]  # Lagrange's
        if max(shares) > 4:
            return None
        theta = np.einsum("k,kj", shares, [point.theta for point in points])
        gradient = np.einsum("k,kj", shares, [point.gradient for point in points])
        value = points[-1].value
        return self._step(penalty, Point(theta, value, gradient), 100 * self._goal(value))[0]

    def _should_renew(self, steps_left: float, is_far: bool = False) -> bool:
        if self.store:
            if self.spent > 2 * self.gram_cost:
                self.store, self.spent = None, 0.0
                return True
            return not self.problem.loss.is_least_squares
        if self.problem.loss.is_least_squares:
            return False
        step_cost = self.pass_cost + STEP_COST
        self.spent += step_cost * (steps_left > 1)
        if max(self.spent, min(steps_left, 10) * step_cost) < self.gram_cost and not is_far:
            return False
        self.spent = 0.0
        return True
