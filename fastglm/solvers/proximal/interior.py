"""A primal-dual interior-point method (Mehrotra 1992; Koh, Kim and Boyd 2007) for the elastic net.

Under a weak penalty a wide problem is nearly a linear programme, on which coordinate descent crawls. This
takes a few dozen factors of a matrix, whatever the units and the correlations.

Each coefficient is split into parts, w = x[0] - x[1] with x >= 0, so that its penalty l1 * sum(x) is smooth.
The multipliers of those bounds are s, and the duality gap is sum(x s).
"""

from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import LossSpec, Observations
from fastglm.design.packed import by_columns
from fastglm.families import Loss
from fastglm.solvers import check
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.newton_system import NewtonSystem
from fastglm.solvers.proximal.problem import PathPoint, PenalizedProblem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.lbfgs import Point

SIGNS = np.array([[1.0], [-1.0]])  # of the parts
MOST_STALLS = 15  # steps in which the gap does not halve, nor the objective fall by this share:
CLEAR_FALL = 0.02
MOST_RETREATS = 30  # of a start that its margins from the bounds have spoilt
KEPT_PART, KEPT_MULTIPLIER = 0.01, 0.05  # the least share of each that a step leaves
LEAST_TARGET, MOST_TARGET = 1e-3, 0.3  # of the gap: what a step aims to leave, by Mehrotra's rule
CENTRING = 0.02  # of the step's curvature, which the target exceeds: else the gap outruns Newton's method
ARMIJO, SHORTEST_STEP = 0.01, 1e-12
LAST_GAP = 0.1  # of the goal
VANISHING = 0.1  # the most that the last step leaves of a part whose optimum is zero
TINY = 1e-100


class Step(NamedTuple):
    theta: Array
    x: Array
    s: Array
    decrement: float  # infinite if the equations were not solved


class InteriorPoint:
    """A part that a coefficient lacks, for a bound or for want of a kink, has x = 0 and s = 1."""

    def __init__(self, problem: Problem, l1: Array, has_part: Array, theta: Array) -> None:
        self.problem, self.system, self.l1, self.has_part = problem, NewtonSystem(problem), l1, has_part
        self.is_alone = has_part.sum(axis=0) == 1  # then a part's margin from zero moves its coefficient
        value = self.objective(problem.evaluate(theta)[0])
        mean_gap = abs(value) / has_part.sum() + TINY  # a perfect fit may round to below zero
        slopes = np.sqrt(mean_gap * self.system.diagonal(theta)) * self.is_alone
        margins = mean_gap / np.maximum(l1, slopes + TINY)
        for _ in range(MOST_RETREATS):
            self.point = problem.evaluate(theta + (SIGNS * has_part).sum(axis=0) * margins)[0]
            if self.objective(self.point) <= 2 * value:
                break
            margins[self.is_alone] /= 4
        self.x = has_part * ((SIGNS * theta).clip(0) + margins)
        self.s = np.where(has_part, mean_gap / margins, 1)

    def objective(self, point: Point) -> float:
        return point.value + kernels.inner(self.l1, abs(point.theta))

    def solve(self, settings: Settings) -> tuple[Array, int, str | None]:
        """The optimum, the count of steps, and why it failed the check, if it did."""
        problem, n_iter, length, lowest, deadline = self.problem, 0, 1.0, inf, MOST_STALLS
        passed: Array | None = None
        mark = inf  # the objective at its last clear fall
        while n_iter < min(settings.max_iter, deadline) and length and self.point.value < inf:
            n_iter, x, s, theta = n_iter + 1, self.x, self.s, self.point.theta
            value, gap = self.objective(self.point), float((x * s).sum())
            if settings.on_step:
                settings.on_step(value)
            self.system.factor(theta, _over(1, (x / s).sum(axis=0)))
            affine = self._step(np.zeros_like(x))
            if (left := gap + affine.decrement) < lowest / 2:
                lowest, deadline = left, n_iter + MOST_STALLS
            if n_iter < MOST_STALLS:  # the way to the central path may first lead far up
                mark = max(mark, value)
            if 0 < value < (1 - CLEAR_FALL) * mark:
                mark, deadline = value, n_iter + MOST_STALLS
            newton = check.NewtonStep(theta, value, affine.theta, left, theta)
            is_near = check.is_within(problem, value, left / LAST_GAP, settings.tol)
            if is_near and not check.check_step(problem, newton, settings.tol):
                end = self._on_face(affine)
                if check.is_within(problem, value, self.objective(end) - value + left, settings.tol):
                    failure = check.STILL_FALLING if self._has_left_well(end, settings.tol) else None
                    return end.theta, n_iter, failure
                passed = theta  # go on, to tell the zeros from the others
            x_step, s_step = _reach(x, affine.x) * affine.x, _reach(s, affine.s) * affine.s
            target = np.clip((((x + x_step) * (s + s_step)).sum() / gap) ** 3, LEAST_TARGET, MOST_TARGET)
            bend = kernels.inner(affine.theta, self.system.times(affine.theta))
            mean_gap = (
                min(max(target, (1 - length) / 2, CENTRING * bend / gap), 1) * gap / self.has_part.sum()
            )
            length = self._advance(mean_gap, x_step * s_step) or self._advance(mean_gap, 0.0)
        if passed is not None:
            return passed, n_iter, None
        return self.point.theta, n_iter, "its barrier could not be followed"

    def _has_left_well(self, end: Point, tol: float) -> bool:
        """Whether a zero would gain by moving: far-out rows can make a well shallower than the goal."""
        if not self.problem.loss.has_plateau:
            return False
        pulls = self.has_part * (end.theta == 0) * (-SIGNS * end.gradient - self.l1).clip(0)
        decrement = _over(pulls.max(axis=0) ** 2, self.system.diagonal(end.theta)).max()
        return not check.is_within(self.problem, self.objective(end), decrement / check.LAST_NEWTON_STEP, tol)

    def _step(self, products: Array) -> Step:
        """Newton's step to where s is the objective's slope in x, and x s has these `products`."""
        x, s = self.x, self.s
        drifts, added = (products - x * self.l1) / s, self.system.added
        theta, is_solved = self.system.solve(right := (drifts[0] - drifts[1]) * added - self.point.gradient)
        shares = x / s * added
        x_step = shares[0] * drifts[1] + shares[1] * drifts[0] + SIGNS * shares * theta
        s_step = self.has_part * (_over(products - s * x_step, x) - s)
        return Step(theta, x_step, s_step, abs(kernels.inner(theta, right)) if is_solved else inf)

    def _advance(self, mean_gap: float, correction: Array | float) -> float:
        """Step towards this gap for each part, as far as the barrier function falls. Return the length."""
        here, x, step = self.point, self.x, self._step(self.has_part * (mean_gap - correction))
        slope = kernels.inner(here.gradient, step.theta) + ((self.l1 - _over(mean_gap, x)) * step.x).sum()
        rounding = check.value_rounding(self.problem, here.value)
        length, unblocked = 1.0, (1 - KEPT_PART) * _reach(x, step.x)
        while slope < rounding and length > SHORTEST_STEP:
            new, parts = self._along(step, length, mean_gap)
            charges = self.l1 * (parts - x) - mean_gap * np.log(_over(parts, x) + ~self.has_part)
            if new.value - here.value + charges.sum() <= ARMIJO * length * slope + rounding:
                s = self.s + max(length, (1 - KEPT_PART) * _reach(self.s, step.s)) * step.s
                s = np.maximum(s, KEPT_MULTIPLIER * self.s)
                self.point, self.x = new, parts
                self.s = np.where(self.has_part.all(axis=0), s * (2 * self.l1 / s.sum(axis=0)), s)
                return length
            length = max(length / 3, unblocked) if length > unblocked else length / 2
        return 0.0

    def _along(self, step: Step, length: float, mean_gap: float) -> tuple[Point, Array]:
        """The point and its parts. One that would pass zero blocks no other: it stops, or changes sides."""
        parts, least = self.x + length * step.x, KEPT_PART * self.x
        held_back = self.is_alone * (SIGNS * (least - parts).clip(0)).sum(axis=0)
        theta = self.point.theta + length * step.theta + held_back
        central = np.minimum(self.x.min(axis=0), _over(mean_gap, self.l1))
        margins = np.where((parts < least).any(axis=0), central, parts.min(axis=0))
        return self.problem.evaluate(theta)[0], self.has_part * (margins + (SIGNS * theta).clip(0))

    def _on_face(self, affine: Step) -> Point:
        """The end of the step that closes the gap, with exact zeros."""
        theta = self.point.theta + affine.theta
        is_left = (self.x + affine.x > VANISHING * self.x) & (SIGNS * theta > 0)
        is_left &= self.system.diagonal(self.point.theta) > _over(
            self.s, self.x
        )  # however rough that step is
        is_zero = self.has_part.any(axis=0) & ~is_left.any(axis=0)
        for _ in range(2):  # the others make up for what the zeros did
            theta = theta * ~is_zero + self.system.solve(self.system.times(theta * is_zero))[0]
        is_zero |= self.is_alone & ~(self.has_part & (SIGNS * theta > 0)).any(axis=0)
        return self.problem.evaluate(np.where(is_zero, 0, theta))[0]


def _over(numerator: Array | float, denominator: Array) -> Array:
    """The quotient, or 0 for a part that is lacking."""
    return np.divide(numerator, denominator, np.zeros_like(denominator), where=denominator > 0)


def _reach(values: Array, step: Array) -> float:
    """The length of the step, up to 1, at which the first of the values would be zero."""
    return 1 / max(-float(_over(step, values).min()), 1)


def fit_interior(whole: PenalizedProblem, near: PathPoint) -> PathPoint:
    """The optimum at the alpha of a fit that has fallen short of it, on all the columns."""
    problem, penalty = whole.with_ridge(near.alpha), whole.penalty.at(near.alpha)
    rows, width = problem.rows, problem.n_outputs
    theta = problem.pack(near.on(whole.everything), near.fit.intercept)
    l1 = np.repeat(np.r_[0, penalty.strengths(rows.n_columns)], width)
    may_move = [np.r_[1, penalty.clip(np.full(rows.n_columns, end))] != 0 for end in (inf, -inf)]
    has_part = np.repeat(may_move, width, axis=1)
    has_part &= (l1 > 0) | ~has_part.all(axis=0)
    if not has_part.any() or problem.evaluate(theta)[0].value == inf:
        return near  # it has no barrier, or rounding has put a jammed fit over the edge
    if whole.loss.outlier_charge and rows.n_rows < problem.n_groups:
        method = _with_shifts(problem, l1, has_part, theta, whole.loss.outlier_charge)
    else:
        method = InteriorPoint(problem, l1, has_part, theta)
    theta, n_iter, failure = method.solve(whole.settings.after(near.fit))
    fit = Fit(*penalty.among_ties(*problem.unpack(theta[: problem.size])), near.fit.n_iter + n_iter, failure)
    return PathPoint(near.alpha, whole.everything, fit)


def _with_shifts(problem: Problem, l1: Array, has_part: Array, theta: Array, charge: float) -> InteriorPoint:
    """Huber's loss as a lasso with a column for each row, so that the barrier rounds its corners too."""
    rows, n_rows = problem.rows.gathered(), problem.rows.n_rows
    design, weights = rows.design, np.ones(n_rows) if rows.weights is None else rows.weights
    residuals = rows.y - design.predictor(*problem.unpack(theta), rows.offset)[:, 0]
    dense = Design(design.dense, None, design.picks).dense_rows(0, n_rows) if design.n_dense else None
    wider = Design(dense, sp.hstack([by_columns(design), sp.eye_array(n_rows)], "csr"))
    spec = LossSpec(Loss.named("gaussian"), np.r_[problem.spec.centre, np.zeros(n_rows)], 1)
    quadratic = replace(problem.quadratic, strengths=np.r_[problem.quadratic.strengths, np.zeros(n_rows)])
    rows = Observations(wider, rows.y, rows.weights, rows.offset)
    return InteriorPoint(
        Problem(rows, spec, quadratic, problem.fit_intercept),
        np.r_[l1, charge * weights],
        np.column_stack([has_part, np.tile(weights > 0, (2, 1))]),
        np.r_[theta, residuals - residuals.clip(-charge, charge)],
    )
