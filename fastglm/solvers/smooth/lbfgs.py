"""L-BFGS (Liu and Nocedal 1989), whose first inverse Hessian is an estimate that is renewed now and then.

The objective decides how good an estimate to make, and how often. With the Hessian at every step this is
Newton's method; with only its diagonal, preconditioned L-BFGS.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, log, sqrt
from typing import Any, NamedTuple, Protocol

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers.result import Settings
from fastglm.solvers.smooth.owlqn import OrthantL1

MOST_PAIRS, HISTORY_SIZE = 20, 2**19  # steps remembered, and the numbers that they may take
# With a rough curvature: the goals by which the value may lately have fallen, and a share that is safe.
SETTLED, SURE = 1e3, 1e-4
REACH = 1e-8  # the least decrement, over its bound, at which steps can bring that bound down to the goal
SLOW_RATE, SLOW_SHARE = 0.1, 1e-3  # of the decrement's fall; and of the goal, at which such a fit ends
LOST = 1e-13  # a curvature beside that of the diagonal alone
STALE = 4  # by which the check may find that an old Hessian understates the decrement
ARMIJO, WOLFE, STRETCHED_WOLFE = 1e-4, 0.9, 0.5
LEVEL = 1e-6  # a rise of the value that may be rounding
MOST_TRIALS, STRETCH, NARROW = 60, 4, 1.1  # of a line search; the last two are ratios of lengths
NEAR_EDGE = 11  # the same as NARROW, where the longer step leaves the domain
SHORT, FLAT = 0.03, 0.1  # a length at which the search turns exact, and the share of the slope that ends it
LEAST_SHARE = 1e-3  # of a bracket, that a cut removes
# Passes that read X in different ways round differently, so they can disagree on a point at the edge.
AT_EDGE = "its steps jam at the edge of the means that the link allows"


@dataclass(slots=True)
class Curvature:
    solve: Callable[[Array], Array]  # gradient -> a new array, about H^-1 gradient
    rough: bool  # whether it leaves out so much that H^-1 may be far larger in some directions
    lacks_rank: bool = False  # whether it takes some directions for flat, and never steps along them
    anchor: Array | None = None  # the theta at which it was taken
    sample: Any = None  # the problem on the rows that gave it, unless all did
    diagonal: Array | None = None  # of the matrix that it has factored
    converged: Sequence[bool] = ()  # whether each call of an iterative `solve` has

    def is_lost_along(self, step: Array, decrement: float) -> bool:
        """Whether the matrix's curvature along a Newton step is no more than its own rounding."""
        return self.diagonal is not None and decrement < LOST * kernels.inner(self.diagonal * step, step)


@dataclass(slots=True)
class Point:
    theta: Array
    value: float  # infinite outside the domain
    gradient: Array
    curvature: Curvature | None = None
    l1: OrthantL1 | None = None

    def add_l1(self, strength: Array | float) -> None:
        """Add `sum(strength * |theta|)`. Steps from here are then orthant-wise."""
        self.l1 = OrthantL1(strength, self.theta, self.gradient)
        self.value, self.gradient = self.value + self.l1.value(), self.l1.least_gradient()

    def after(self, step: Array) -> Array:
        return self.theta + (self.l1.stop_at_zero(step) if self.l1 else step)


@dataclass(slots=True)
class Solution:
    point: Point  # the last that was evaluated
    step: Array  # from there to the estimated optimum
    curvature: Curvature
    n_iter: int
    failure: str | None = None  # why it stopped short

    @property
    def theta(self) -> Array:
        return self.point.theta if self.failure else self.point.after(self.step)


class Trial(NamedTuple):
    """A point of a line search."""

    length: float
    point: Point
    slope: float


class Function(Protocol):
    def at(self, theta: Array, renew: bool) -> Point:
        """The value and the gradient; with `renew`, a curvature too."""


class Objective(Function, Protocol):
    goal_share: float  # the goal for the Newton decrement, g' H^-1 g, is this times tol times the value
    last_step: float  # the largest decrement, in goals, whose step may be the last
    polish: float  # the share of the goal that the last, unchecked step is expected to leave

    def should_renew(self, age: int, steps_left: float) -> bool:
        """Whether to replace a curvature `age` steps old, with which the fit would need `steps_left` more."""

    def decrement_bound(self, point: Point) -> float:
        """An upper bound on the decrement, from strong convexity, or infinity."""

    def resolution(self, point: Point) -> float:
        """The decrement that rounding alone can cause."""


class LBFGSHistory:
    """The inverse Hessian: a curvature estimate, corrected by the latest steps."""

    def __init__(self, curvature: Curvature, size: int, fewest_pairs: int) -> None:
        self.curvature, self.age, self.scale = curvature, 0, 1.0
        self.pairs: deque[tuple[Array, Array, float]] = deque(
            maxlen=min(max(HISTORY_SIZE // size, fewest_pairs), MOST_PAIRS)
        )

    def learn(self, old: Point, new: Point) -> None:
        self.age += 1
        if new.curvature:
            self.curvature, self.age, self.scale = new.curvature, 0, 1.0
            if not self.curvature.rough:
                self.pairs.clear()
                return
        step, change = new.theta - old.theta, new.gradient - old.gradient
        if new.l1 and old.l1:  # learn the curvature among the coefficients that moved
            change = (new.l1.smooth_gradient - old.l1.smooth_gradient) * (step != 0)
        if (product := kernels.inner(step, change)) > 0:
            self.pairs.append((step, change, product))
            if self.curvature.rough and (len(step) < HISTORY_SIZE or self.age % 3 == 0 or self.scale == 1):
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


def minimize(objective: Objective, point: Point, settings: Settings) -> Solution:
    """Descend from `point`, which has a finite value and a curvature.

    Where it ends is a proposal, which the caller checks.
    """
    assert point.curvature is not None
    history = LBFGSHistory(point.curvature, len(point.theta), settings.fewest_pairs)
    values, previous, failure = [point.value], 0.0, None
    floor = settings.tol * abs(point.value)
    for n_iter in range(1, settings.max_iter + 1):
        step = history.step(point.gradient)
        if point.l1:
            step = point.l1.downhill(step, point.gradient)
        decrement = -kernels.inner(step, point.gradient)
        rate = decrement / previous if 0 <= decrement < previous else 1.0
        goal = objective.goal_share * settings.tol * (abs(point.value) + floor)
        if settings.on_step:
            settings.on_step(point.value)
        last_step = objective.last_step / (STALE if history.age > 1 and not history.curvature.sample else 1)
        if abs(point.value) <= goal or decrement > last_step * goal:
            done = abs(point.value) <= goal  # no objective is negative
        elif history.curvature.rough:
            # The decrement may be far too low, so look at the recent fall in value and at the gradient too.
            fall = values[max(n_iter - 3 - n_iter // 8, 0)] - point.value
            done = (fall <= SETTLED * goal or decrement == 0) and decrement <= goal
            if done and (bound := objective.decrement_bound(point)) > 2 * goal:
                # A bound that is within reach is worth more steps, since it saves the check a Hessian.
                done = decrement <= SURE * goal and decrement <= REACH * bound
        elif history.curvature.sample and n_iter == 1:
            done = False  # only a step can show a far row that the sample lacks, and would overshoot for
        else:
            left = decrement * rate ** (1 if history.age else 2)  # after this step
            done = left <= objective.polish * goal or (rate > SLOW_RATE and decrement <= SLOW_SHARE * goal)
        if done or (n_iter > 1 and values[-2] <= point.value and decrement <= objective.resolution(point)):
            break
        steps_left = log(goal / decrement) / log(rate) if 0 < rate < 1 and goal > 0 else inf
        new = search_line(objective, point, step, decrement, objective.should_renew(history.age, steps_left))
        if new is None:
            if decrement <= max(goal, objective.resolution(point)):
                break
            if not history.pairs and not history.age:
                failure = "no step along its direction lowers the objective"
                break
            history.pairs.clear()
            new = objective.at(point.theta, True)
        if new.value == inf:
            failure = AT_EDGE
            break
        history.learn(point, new)
        point, previous = new, decrement
        values.append(point.value)
    else:
        failure = f"it reached max_iter={settings.max_iter}"
    return Solution(point, step, history.curvature, n_iter, failure)


def search_line(
    objective: Function, start: Point, step: Array, decrement: float, renew: bool, short: float = SHORT
) -> Point | None:
    """A point along `step` that meets the weak Wolfe conditions, or failing that, one that is lower.

    Where it has to be shorter than `short` times the step, it is the lowest.
    """

    def trial_at(length: float, renew: bool = False) -> Trial:
        point = objective.at(start.after(step if length == 1 else length * step), renew)
        return Trial(
            length, point, kernels.inner(point.gradient, point.l1.moving(step) if point.l1 else step)
        )

    low, high, length = Trial(0.0, start, -decrement), None, 1.0
    for count in range(MOST_TRIALS if 0 < decrement < inf else 0):
        trial = trial_at(length, renew and not count)
        rise = trial.point.value - start.value
        # Near the optimum the fall is lost in rounding, and the slope is the better witness.
        # But a rise that the slope at the end can explain is real: a kink lies on the way.
        is_flat = -decrement / 2 <= trial.slope <= (0 if count else decrement / 2)
        is_level = is_flat and rise <= LEVEL * start.value and not 0 < rise <= trial.slope
        if rise <= -ARMIJO * length * decrement or is_level:
            is_walled = high and high.length < (NEAR_EDGE if high.point.value == inf else NARROW) * length
            before, low = low, trial
            # Once a step has proved far too short, the next would too, so go most of the way.
            if (
                trial.slope >= -(WOLFE if length <= 1 or start.l1 else STRETCHED_WOLFE) * decrement
                or is_walled
            ):
                if length < short and high and not start.l1:
                    low = _search_exactly(
                        trial_at, *((before, trial) if trial.slope > 0 else (trial, high)), trial, decrement
                    )
                break
        else:
            high = trial
        if not high:
            length *= STRETCH
        elif low.length:
            length = sqrt(low.length * high.length)
        else:  # the least of the parabola through the two values, kept within bounds
            fall = decrement * length
            shrink = fall / (2 * (rise + fall)) if rise > 0 else 0.5
            length *= max(shrink, 0.1 ** (1 + count // 4))
    if not low.length:
        return None
    return objective.at(low.point.theta, True) if renew and not low.point.curvature else low.point


def _search_exactly(
    trial_at: Callable[[float], Trial], low: Trial, high: Trial, best: Trial, decrement: float
) -> Trial:
    """The lowest point between two, by Kelley's cutting planes.

    A step is cut very short where a far-out row puts a kink in its way. Only on the kink does that row have
    the curvature that turns the next step along it. Steps that stop on either side would zigzag.
    """
    for _ in range(MOST_TRIALS // 2):
        width, rise = high.length - low.length, high.point.value - low.point.value
        if abs(best.slope) <= FLAT * decrement or not (low.slope < 0 < high.slope < inf and rise < inf):
            break
        share = (high.slope - rise / width) / (
            high.slope - low.slope
        )  # of the way to where the tangents meet
        trial = trial_at(low.length + width * min(max(share, LEAST_SHARE), 1 - LEAST_SHARE))
        low, high = (trial, high) if trial.slope < 0 else (low, trial)
        if trial.point.value <= best.point.value:
            best = trial
        if not high.length > low.length:
            break
    return best
