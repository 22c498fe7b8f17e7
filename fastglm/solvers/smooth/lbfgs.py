"""Minimise a smooth function by Newton steps, with L-BFGS between one curvature estimate and the next.

The objective decides how good an estimate to make, and how often. With the Hessian at every step this is
Newton's method; with only its diagonal, preconditioned L-BFGS.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, log, sqrt
from typing import Protocol

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers.result import Settings
from fastglm.solvers.smooth.owlqn import Kinks


@dataclass(slots=True)
class Curvature:
    solve: Callable[[Array], Array]  # gradient -> a new array, about H^-1 gradient
    rough: bool  # whether it leaves out so much that H^-1 may be far larger in some directions
    lacks_rank: bool = False  # whether it takes some directions for flat, and never steps along them


@dataclass(slots=True)
class Point:
    theta: Array
    value: float  # infinite outside the domain
    gradient: Array
    curvature: Curvature | None = None
    kinks: Kinks | None = None

    def add_l1(self, strength: Array | float) -> None:
        """Add `sum(strength * |theta|)`. Steps from here are then orthant-wise."""
        self.kinks = Kinks(strength, self.theta, self.gradient)
        self.value, self.gradient = self.value + self.kinks.value(), self.kinks.least_gradient()

    def after(self, step: Array) -> Array:
        return self.theta + (self.kinks.stop_at_zero(step) if self.kinks else step)


@dataclass(slots=True)
class Solution:
    point: Point  # the last that was evaluated
    step: Array  # from there to the estimated optimum
    curvature: Curvature
    n_iter: int
    goal: float  # the decrement that counted as converged
    rate: float  # the last decrement over the one before
    failure: str | None = None  # why it stopped short

    @property
    def theta(self) -> Array:
        return self.point.theta if self.failure else self.point.after(self.step)


class Objective(Protocol):
    goal_share: float  # the goal for the Newton decrement, g' H^-1 g, is this times tol times the value
    polish: float  # the share of the goal that the last, unchecked step is expected to leave

    def at(self, theta: Array, renew: bool) -> Point:
        """The value and the gradient; with `renew`, a curvature too."""

    def should_renew(self, age: int, steps_left: float) -> bool:
        """Whether to replace a curvature `age` steps old, with which the fit would need `steps_left` more."""

    def decrement_bound(self, point: Point) -> float:
        """An upper bound on the decrement, from strong convexity, or infinity."""

    def resolution(self, point: Point) -> float:
        """The decrement that rounding alone can cause."""


class Memory:
    """The inverse Hessian: a curvature estimate, corrected by the latest steps."""

    def __init__(self, curvature: Curvature, size: int, fewest_pairs: int) -> None:
        self.curvature, self.age, self.scale = curvature, 0, 1.0
        self.pairs: deque[tuple[Array, Array, float]] = deque(
            maxlen=min(max(2**19 // size, fewest_pairs), 20)
        )

    def learn(self, old: Point, new: Point) -> None:
        self.age += 1
        if new.curvature:
            self.curvature, self.age, self.scale = new.curvature, 0, 1.0
            if not self.curvature.rough:
                self.pairs.clear()
                return
        step, change = new.theta - old.theta, new.gradient - old.gradient
        if new.kinks and old.kinks:  # learn the curvature among the coefficients that moved
            change = (new.kinks.smooth_gradient - old.kinks.smooth_gradient) * (step != 0)
        if (product := kernels.inner(step, change)) > 0:
            self.pairs.append((step, change, product))
            if self.curvature.rough and (len(step) < 2**19 or self.age % 3 == 0 or self.scale == 1):
                size = kernels.inner(change, self.curvature.solve(change))
                self.scale = product / size if size > 0 else 1.0

    def step(self, gradient: Array) -> Array:
        """-H^-1 gradient, by the two-loop recursion."""
        residual, shares = -gradient, []
        if not self.pairs:
            return self.curvature.solve(residual)
        steps, changes, products = zip(*self.pairs, strict=True)
        share = kernels.inner(steps[-1], residual)
        for k in reversed(range(len(steps))):
            shares.append(share / products[k])
            share = kernels.add_then_inner(
                residual, 1, -shares[-1], changes[k], steps[k - 1] if k else residual
            )
        result = self.curvature.solve(residual)
        share, scale = self.scale * kernels.inner(changes[0], result), self.scale
        for k in range(len(steps)):
            following = changes[k + 1] if k + 1 < len(steps) else result
            share = kernels.add_then_inner(
                result, scale, shares.pop() - share / products[k], steps[k], following
            )
            scale = 1
        return result


def minimize(objective: Objective, point: Point, settings: Settings, first_value: float = 0.0) -> Solution:
    """Descend from `point`, which has a finite value and a curvature.

    The value at the start, or the `first_value` of an earlier descent, gives a scale to a perfect fit.
    """
    assert point.curvature is not None
    memory = Memory(point.curvature, len(point.theta), settings.fewest_pairs)
    values, previous, failure = [point.value], 0.0, None
    floor = settings.tol * abs(first_value or point.value)
    for n_iter in range(1, settings.max_iter + 1):
        step = memory.step(point.gradient)
        if point.kinks:
            step = point.kinks.downhill(step, point.gradient)
        decrement = -kernels.inner(step, point.gradient)
        rate = decrement / previous if 0 <= decrement < previous else 1.0
        goal = objective.goal_share * settings.tol * (abs(point.value) + floor)
        if settings.on_step:
            settings.on_step(point.value)
        if abs(point.value) <= goal or decrement > 20 * goal:
            done = abs(point.value) <= goal  # no objective is negative
        elif memory.curvature.rough:
            # The decrement may be far too low, so look at the recent fall in value and at the gradient too.
            settled = values[max(n_iter - 3 - n_iter // 8, 0)] - point.value <= 1e3 * goal or decrement == 0
            done = settled and decrement <= goal
            done = done and (decrement <= 1e-4 * goal or objective.decrement_bound(point) <= 2 * goal)
        else:
            left = decrement * rate ** (1 if memory.age else 2)  # after this step
            done = left <= objective.polish * goal or (rate > 0.1 and decrement <= 1e-3 * goal)
        if done or (n_iter > 1 and values[-2] <= point.value and decrement <= objective.resolution(point)):
            break
        steps_left = log(goal / decrement) / log(rate) if 0 < rate < 1 and goal > 0 else inf
        new = search_line(objective, point, step, decrement, objective.should_renew(memory.age, steps_left))
        if new is None:
            if decrement <= max(goal, objective.resolution(point)):
                break
            if not memory.pairs and not memory.age:
                failure = "no step along its direction lowers the objective"
                break
            memory.pairs.clear()
            new = objective.at(point.theta, True)
        memory.learn(point, new)
        point, previous = new, decrement
        values.append(point.value)
    else:
        failure = f"it reached max_iter={settings.max_iter}"
    return Solution(point, step, memory.curvature, n_iter, goal, rate, failure)


def search_line(
    objective: Objective, start: Point, step: Array, decrement: float, renew: bool
) -> Point | None:
    """A point along `step` that meets the weak Wolfe conditions, or failing that, one that is lower."""
    low, high, length, best, hit_edge = 0.0, inf, 1.0, None, False
    for trial in range(60 if 0 < decrement < inf else 0):
        point = objective.at(start.after(length * step if trial else step), renew and not trial)
        tangent = point.kinks.moving(step) if point.kinks else step
        slope, rise = kernels.inner(point.gradient, tangent), point.value - start.value
        # Near the optimum the fall is lost in rounding, and the slope is the better witness.
        if rise <= -1e-4 * length * decrement or (rise <= 1e-6 * start.value and abs(slope) <= decrement / 2):
            low, best = length, point
            if slope >= -0.9 * decrement or high < 1.1 * low or hit_edge:
                break
        else:
            high, hit_edge = length, point.value == inf
        if high == inf:
            length *= 4
        elif low:
            length = sqrt(low * high)
        else:  # the least of the parabola through the two values, kept within bounds
            fall = decrement * length
            shrink = fall / (2 * (rise + fall)) if rise > 0 else 0.5
            length *= max(shrink, 0.1 ** (1 + trial // 4))
    if best and renew and not best.curvature:
        return objective.at(best.theta, True)
    return best
