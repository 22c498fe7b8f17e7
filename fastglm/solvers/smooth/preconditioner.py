"""Precondition L-BFGS by the Hessian's diagonal, its blocks, the Hessian of a sample or the whole one.

Move to the next when the iterations since the last update have cost as much as computing it would.
"""

from dataclasses import replace
from math import inf
from typing import NamedTuple

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers import check, costs
from fastglm.solvers.problem import Problem
from fastglm.solvers.smooth import curvature
from fastglm.solvers.smooth.lbfgs import Point

ROWS_A_COEFFICIENT = 150  # in a sample whose Hessian is within about a tenth of the whole one
ROWS_A_COLUMN = 20  # in a sample for blocks, which are rough anyway
SMALLEST_SAMPLE = 1 / 64  # of the rows
TINY = 32  # coefficients, whose Hessian costs less than an iteration's own overhead
# The most iterations that an estimate may cost, for it to be the first that a fit uses.
FIRST_SHARED_BLOCK, FIRST_CLASS_BLOCKS, FIRST_HESSIAN = 18, 8, 40
WORTH_SAMPLING = 3  # iterations, that the whole Hessian costs
# Shares of the goal that the last step may leave: where passes are dear, cheap, and cheap but not convex.
POLISH, FINE_POLISH, FINEST_POLISH = 0.2, 1e-5, 1e-10
STILL_CHANGING = 0.98  # the objective, over that at which a rough estimate was made
MOST_TRIALS = 3  # of a line search along a step that was about right
OLDEST_ROUGH = 30  # iterations
WORTH_SINGLE = 0.72  # the cost of a Hessian in float32, over that in float64
CHEAP_HESSIAN = 2 * costs.CHEAP_PASS  # on which float32 would not repay the test of its accuracy
SHORT_SUMS = 4096  # numbers, which a gradient may keep alive


class Estimate(NamedTuple):
    """One way to estimate the curvature."""

    order: int
    n_rows: int
    cost: float  # in iterations; 0 where it is not worth counting


def estimates_for(problem: Problem, pass_cost: float) -> list[Estimate]:
    """The estimates worth having, from the first to use to the best."""
    rows, size, n_outputs = problem.rows, problem.n_groups, problem.n_outputs
    exact = curvature.gram_order(n_outputs)
    if pass_cost < costs.PYTHON_STEP and problem.size <= TINY:
        return [Estimate(exact, rows.n_rows, 0.0)]

    def estimate(order: int, n_rows: int, n_blocks: int, block: int) -> Estimate:
        cost = problem.pass_cost(order) * n_rows / rows.n_rows + n_blocks * costs.cholesky(block)
        return Estimate(order, n_rows, cost / costs.iteration(pass_cost, problem.size))

    found = [Estimate(kernels.DIAGONALS, rows.n_rows, 1.0)]
    if n_outputs > 1:
        blocks = (kernels.GRAM, 1, FIRST_SHARED_BLOCK), (kernels.CLASS_BLOCKS, n_outputs, FIRST_CLASS_BLOCKS)
        for order, n_blocks, limit in blocks:
            if costs.hessian_fits(n_blocks * size**2, 4 * pass_cost):
                better = estimate(order, min(rows.n_rows, ROWS_A_COLUMN * size), n_blocks, size)
                found = [better] if better.cost < limit else [*found, better]
    if costs.hessian_fits(problem.size**2, 4 * pass_cost):
        hessians = [estimate(exact, rows.n_rows, 1, problem.size)]
        count = max(ROWS_A_COEFFICIENT * problem.size, int(SMALLEST_SAMPLE * rows.n_rows))
        if hessians[0].cost >= WORTH_SAMPLING and 2 * count < rows.n_rows:
            hessians.insert(0, estimate(exact, count, 1, problem.size))
        # Far from the optimum, as without a sample's start, blocks serve about as well as the Hessian.
        has_blocks = n_outputs > 1 and rows.n_rows < 2 * ROWS_A_COLUMN * problem.size
        found = hessians if hessians[0].cost < FIRST_HESSIAN / (1 + has_blocks) else found + hessians
    return found


def _single_order(problem: Problem) -> int | None:
    """That of the whole Hessian, if it is worth trying in float32."""
    order = curvature.gram_order(problem.n_outputs)
    if (cost := problem.pass_cost(order)) < CHEAP_HESSIAN:
        return None
    return order if problem.pass_cost(order + kernels.SINGLE) < WORTH_SINGLE * cost else None


class Preconditioner:
    """A problem as an objective for L-BFGS. `is_near` says whether the start is near the optimum."""

    def __init__(self, problem: Problem, is_near: bool) -> None:
        self.problem, self.is_near = problem, is_near
        pass_cost = problem.pass_cost()
        self.polish = POLISH
        if costs.is_worth_polishing(pass_cost):
            self.polish = FINE_POLISH if problem.loss.is_convex else FINEST_POLISH
        self.goal_share, self.last_step = check.goal_share(problem.rows.n_rows), check.last_step(problem.loss)
        self.estimates = estimates_for(problem, pass_cost)
        self.estimate, self.n_steps, self.n_trials = self.estimates[0], 0, 0
        self.value = self.renewed_at = inf  # the objective at the last point, and at the last curvature
        self.single_order = _single_order(problem)

    def at(self, theta: Array, renew: bool) -> Point:
        problem, (order, n_rows, _) = self.problem, self.estimate
        is_whole, is_single = n_rows == problem.rows.n_rows, order == self.single_order
        summed = order + kernels.SINGLE * is_single
        point, second = problem.evaluate(theta, summed if renew and is_whole else kernels.GRADIENT)
        self.value, self.n_trials = point.value, self.n_trials + 1
        if not renew or point.value == inf:
            return point
        self.renewed_at = point.value
        sample = None if is_whole else problem.on_sample(n_rows)
        if sample:
            second = sample.evaluate(theta, summed)[1]
        if self.n_steps and not (is_single or kernels.all_finite(second)):  # a trial has gone too far
            return replace(point, value=inf)
        curvature.raise_faint_classes(problem, second, order)
        invert = curvature.from_single_sums if is_single else curvature.from_sums
        if not (found := invert(problem, second, order)):
            self.single_order = None
            return self.at(theta, True)
        point.curvature, found.anchor, found.sample = found, theta, sample
        if sample and found.lacks_rank and not found.rough:  # it would not step where the sample is blind
            self.estimate = self.estimates[-1]
            return self.at(theta, True)
        if len(second) > SHORT_SUMS and order != kernels.DIAGONALS:
            point.gradient = point.gradient.copy()
        return point

    def should_renew(self, age: int, steps_left: float) -> bool:
        current, was_cut = self.estimate, self.n_trials > MOST_TRIALS
        self.n_steps, self.n_trials = self.n_steps + 1, 0
        if current.cost == 0:
            return True
        is_rough = current.order != curvature.gram_order(self.problem.n_outputs)
        if was_cut and not is_rough and current != self.estimates[-1]:  # by a far row that the sample lacks
            self.estimate = self.estimates[-1]
            return True
        if self.renewed_at == inf:  # on a borrowed curvature: go on until ours would not soon be stale
            return current.cost < 2 * self.n_steps
        if self.n_steps == 1 and self.is_near:
            return False
        budget = min(steps_left - 1, (age + 1) * (1 if is_rough else 3))
        for better in reversed(self.estimates[self.estimates.index(current) + 1 :]):
            if better.cost < budget:
                self.estimate = better
                return True
        if is_rough:  # at ever longer intervals, while the fit is still changing
            is_due = self.n_steps > 1 and 3 * (age + 1) > 2 * self.n_steps and current.cost <= age + 1
            return is_due and (self.value < STILL_CHANGING * self.renewed_at or age > OLDEST_ROUGH)
        # Near the optimum, a sample would only say the same again.
        return current.cost < budget and (current == self.estimates[-1] or not self.is_near)

    def decrement_bound(self, point: Point) -> float:
        weakest = self.problem.quadratic.weakest
        return kernels.inner(point.gradient, point.gradient) / weakest if weakest > 0 else inf

    def resolution(self, point: Point) -> float:
        return check.resolution(self.problem, point.theta)
