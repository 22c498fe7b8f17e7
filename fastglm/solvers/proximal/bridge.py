"""Newton's method for a power above 1, where coordinate descent is slow or has ended too soon.

The penalty's curvature is 0 or infinite at zero, so it says little of a long step. Each step therefore also
predicts the penalty's slopes at the optimum, and the next takes the chord to the coefficients that have those
slopes. This is a primal-dual method, after Chan, Golub and Mulet (1999).
"""

from dataclasses import dataclass
from math import inf
from typing import Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers import check
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.interior import CLEAR_FALL, MOST_STALLS
from fastglm.solvers.proximal.newton_system import NewtonSystem
from fastglm.solvers.proximal.problem import PathPoint, PenalizedProblem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.lbfgs import Point, search_line

SMALLEST = 1e-100  # coefficient, at which a power below 2 still has a finite curvature
NEGLIGIBLE = 0.01  # of tol times the objective, for all the coefficients together
SHORTEST_CHORD = 1e-6  # beside the coefficient, below which the tangent is more accurate


@dataclass
class Bridge:
    """A problem plus `sum(strengths * abs(theta) ** power)`."""

    problem: Problem
    strengths: Array
    power: float

    @classmethod
    def of(cls, whole: PenalizedProblem, alpha: float) -> Self:
        problem, penalty = whole.with_ridge(alpha), whole.penalty.at(alpha)
        strengths = np.r_[0, penalty.strengths(whole.rows.n_columns)]
        return cls(problem, np.repeat(strengths, problem.n_outputs), penalty.power)

    def slopes(self, theta: Array) -> Array:
        sizes = np.where(self.strengths > 0, abs(theta), 0)
        return np.copysign(self.strengths * self.power * sizes ** (self.power - 1), theta)

    def curvatures(self, theta: Array) -> Array:
        sizes = np.maximum(abs(theta), SMALLEST)
        return (self.power - 1) * self.slopes(sizes) / sizes

    def value(self, theta: Array) -> float:
        return kernels.inner(self.slopes(theta), theta) / self.power

    def sizes_at(self, charge: float) -> Array:
        """Of the coefficients that each cost so much; 0 for those that the penalty leaves alone."""
        return (charge / np.where(self.strengths > 0, self.strengths, inf)) ** (1 / self.power)

    def with_slopes(self, slopes: Array, value: float) -> Array:
        """The coefficients at which the penalty has these slopes. None can cost more than a known `value`."""
        ratios = abs(slopes) / np.where(self.strengths > 0, self.strengths * self.power, inf)
        return np.copysign(np.minimum(ratios ** (1 / (self.power - 1)), self.sizes_at(abs(value))), slopes)

    def gap(self, theta: Array, slopes: Array, value: float) -> float:
        """How far the penalty at `theta` lies above its tangent plane of these slopes (Fenchel and Young)."""
        other, slopes = self.with_slopes(slopes, value), np.where(self.strengths > 0, slopes, 0)
        gap = self.value(theta) - self.value(other) - kernels.inner(slopes, theta - other)
        return max(gap, 0.0) if abs(gap) < inf else inf

    def chords(self, theta: Array, other: Array, negligible: float) -> Array:
        """The penalty's mean curvature between two points.

        Where its charge is `negligible`, a high power is given more, or steps would follow rounding.
        """
        tangents, is_long = self.curvatures(theta), abs(theta - other) > SHORTEST_CHORD * abs(theta)
        chords = np.divide(self.slopes(theta) - self.slopes(other), theta - other, tangents, where=is_long)
        return np.maximum(chords, self.curvatures(self.sizes_at(negligible))) if self.power > 2 else chords

    def without_shifts(self, step: Array) -> Array:
        """A number added to an unpenalised column in every class changes nothing but the rounding."""
        is_free = (self.strengths == 0) & np.repeat(self.problem.quadratic.free, self.problem.n_outputs)
        return np.where(is_free, self.problem.centred(step), step)

    def at(self, theta: Array, renew: bool = False) -> Point:
        loss = self.problem.evaluate(theta)[0]
        return Point(theta, loss.value + self.value(theta), loss.gradient + self.slopes(theta))

    def solve(self, theta: Array, settings: Settings) -> tuple[Array, int, str | None]:
        """The optimum, the count of steps, and why it failed the check, if it did."""
        system, point = NewtonSystem(self.problem), self.at(theta)
        predicted = self.slopes(theta) - point.gradient
        n_iter, lowest, mark, deadline = 0, inf, inf, MOST_STALLS
        while n_iter < min(settings.max_iter, deadline) and point.value < inf:
            n_iter, theta, value = n_iter + 1, point.theta, point.value
            if settings.on_step:
                settings.on_step(value)
            negligible = NEGLIGIBLE * settings.tol * abs(value) / len(theta)
            chords = self.chords(theta, self.with_slopes(predicted, value), negligible)
            system.factor(theta, chords)
            step, is_solved = system.solve(-point.gradient)
            step = self.without_shifts(step)
            predicted, decrement = self.slopes(theta) + chords * step, -kernels.inner(step, point.gradient)
            is_solved &= decrement > 0 or not point.gradient.any()
            left = decrement + 2 * self.gap(theta + step, predicted, value) if is_solved else inf
            newton = check.NewtonStep(theta, value, step, left, theta)
            lower = search_line(self, point, step, decrement, renew=False)
            is_near = check.is_within(self.problem, value, left, settings.tol)
            if is_near and not check.check_step(self.problem, newton, settings.tol):
                return (lower or point).theta, n_iter, None
            if left < lowest / 2 or value < (1 - CLEAR_FALL) * mark:
                lowest, mark, deadline = min(left, lowest), value, n_iter + MOST_STALLS
            if lower:
                point = lower
            else:  # the prediction was wild, so take the slopes that would balance the loss as it is
                predicted = self.slopes(theta) - point.gradient
        return point.theta, n_iter, check.STILL_FALLING


def has_open_gap(whole: PenalizedProblem, point: PathPoint) -> bool:
    """Whether sweeps may have ended too soon. They gain little wherever the columns outnumber the rows."""
    if not (point.is_swept and whole.penalty.is_bridge and point.alpha):
        return False
    bridge, fit = Bridge.of(whole, point.alpha), point.moved_to(whole.everything).fit
    loss = bridge.problem.evaluate(theta := bridge.problem.pack(fit.coef, fit.intercept))[0]
    with np.errstate(over="ignore", invalid="ignore"):
        value = loss.value + bridge.value(theta)
        gap = bridge.gap(theta, -loss.gradient, value)
    return not check.is_within(bridge.problem, value, gap, whole.settings.tol)


def fit_bridge(whole: PenalizedProblem, near: PathPoint) -> PathPoint:
    """The optimum at the alpha of a fit that has fallen short of it, on all the columns."""
    bridge = Bridge.of(whole, near.alpha)
    theta = bridge.problem.pack(near.on(whole.everything), near.fit.intercept)
    with np.errstate(over="ignore", invalid="ignore"):  # of a high power, on a step that is then cut
        theta, n_iter, failure = bridge.solve(theta, whole.settings.after(near.fit))
    coef, intercept = whole.penalty.among_ties(*bridge.problem.unpack(theta))
    return PathPoint(near.alpha, whole.everything, Fit(coef, intercept, near.fit.n_iter + n_iter, failure))
