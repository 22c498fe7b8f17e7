"""Which curvature to pay for, and when. Costs are rough nanoseconds on one core."""

from math import inf
from typing import Any, NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers.linalg.cholesky import factorize, factorize_softmax
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.smooth import curvature
from fastglm.solvers.smooth.lbfgs import Curvature, Point, Settings, Solution

STEP_COST = 15_000  # of an iteration, besides its pass
CHEAP = 300_000  # a pass that there is no point in saving
ROWS_A_COEFFICIENT = 150  # in a sample whose Hessian is within about a tenth of the whole one


class Estimate(NamedTuple):
    """One way to estimate the curvature."""

    order: int
    n_rows: int
    cost: float  # in iterations; 0 where it is not worth counting


def hessian_fits(n_entries: int, pass_cost: float) -> bool:
    """Whether a matrix is small, outright or beside the data."""
    return n_entries <= 2**22 or n_entries <= min(pass_cost, 2**25)


def goal_share(n_rows: int) -> float:
    """The share of `tol` times the objective that a fit may leave.

    The mean loss is about half the dispersion, so on many rows the goal is a share of a standard error.
    """
    return 1e4 / n_rows if n_rows > 1e4 else 1.0


def dual_goal(problem: Problem, settings: Settings, value: Any, first_gap: Any) -> Any:
    """What twice the duality gap must fall to. With no ridge the fit is perfect, so its value is no scale."""
    return settings.tol * (goal_share(problem.rows.n_rows) * value if problem.ridge[1] else 1e-10 * first_gap)


def estimates_for(problem: Problem, pass_cost: float) -> list[Estimate]:
    """The estimates worth having, from the first to use to the best."""
    rows, size, n_outputs = problem.rows, len(problem.ridge), problem.n_outputs
    exact = curvature.gram_order(n_outputs)
    if pass_cost < STEP_COST and problem.size <= 32:
        return [Estimate(exact, rows.n_rows, 0.0)]

    def estimate(order: int, n_rows: int, n_blocks: int, block: int) -> Estimate:
        summing = rows.pass_cost(n_outputs, order) * n_rows / rows.n_rows
        factoring = n_blocks * block**2 * (3 + block / 200)
        return Estimate(order, n_rows, (summing + factoring) / (pass_cost + STEP_COST + 8 * problem.size))

    found = [Estimate(kernels.DIAGONALS, rows.n_rows, 1.0)]
    if n_outputs > 1:  # one block for all the classes, then one for each
        for order, n_blocks, cheap in (kernels.SHARED, 1, 18), (kernels.SEPARATE, n_outputs, 8):
            if hessian_fits(n_blocks * size**2, 4 * pass_cost):
                blocks = estimate(order, min(rows.n_rows, 20 * size), n_blocks, size)
                found = [blocks] if blocks.cost < cheap else [*found, blocks]
    if hessian_fits(problem.size**2, 4 * pass_cost):
        hessians = [estimate(exact, rows.n_rows, 1, problem.size)]
        count = max(ROWS_A_COEFFICIENT * problem.size, rows.n_rows // 64)
        if hessians[0].cost >= 3 and 2 * count < rows.n_rows:
            hessians.insert(0, estimate(exact, count, 1, problem.size))
        # Far from the optimum, as without a sample's start, blocks serve about as well as the Hessian.
        cheap = 40 if n_outputs == 1 or rows.n_rows >= 40 * problem.size else 20
        found = hessians if hessians[0].cost < cheap else found + hessians
    return found


class Planner:
    """A problem as an objective. It buys a better curvature once it has spent as much on going without."""

    def __init__(self, problem: Problem, is_near: bool) -> None:
        self.problem, self.is_near = problem, is_near
        pass_cost = problem.rows.pass_cost(problem.n_outputs, kernels.GRADIENT)
        self.polish = 0.2 if pass_cost > CHEAP else 1e-5 if problem.loss.is_convex else 1e-10
        self.goal_share = goal_share(problem.rows.n_rows)
        self.estimates = estimates_for(problem, pass_cost)
        self.estimate = self.estimates[0]
        self.n_steps, self.uses_qr = 0, False
        self.value = self.renewed_at = inf  # the objective at the last point, and at the last curvature
        self.singular: tuple[Array, kernels.Cholesky] | None = None  # the last Hessian, if it lacked rank

    def at(self, theta: Array, renew: bool) -> Point:
        problem, (order, n_rows, _) = self.problem, self.estimate
        is_whole = n_rows == problem.rows.n_rows
        is_fused = renew and is_whole and not self.uses_qr
        point, second = problem.evaluate(theta, order if is_fused else kernels.GRADIENT)
        self.value = point.value
        if not renew or point.value == inf:
            return point
        self.renewed_at = point.value
        if self.uses_qr:
            point.curvature = curvature.curvature_by_qr(problem, theta, order)
            return point
        if not is_whole:
            second = problem.on_sample(n_rows).evaluate(theta, order)[1]
        point.curvature = self._invert(second, order)
        if self.singular and not is_whole:  # no step would be taken in a direction that the sample missed
            self.estimate = self.estimates[-1]
            return self.at(theta, True)
        if len(second) > 4096 and order != kernels.DIAGONALS:  # a view would keep the sums alive
            point.gradient = point.gradient.copy()
        return point

    def _invert(self, second: Array, order: int) -> Curvature:
        problem = self.problem
        size, ridge, fit_intercept = len(problem.ridge), problem.ridge, problem.fit_intercept
        if not kernels.all_finite(second):
            raise NotFiniteError
        if order == kernels.DIAGONALS:
            return curvature.diagonal(second.reshape(2, size, -1), ridge, fit_intercept, problem.rows.n_rows)
        if order != curvature.gram_order(problem.n_outputs):
            return curvature.by_class(second.reshape(size, size, -1), ridge, fit_intercept)
        if order == kernels.SHARED:
            factor = factorize(second.reshape(size, size), ridge, not fit_intercept)
        else:
            pairs = second.reshape(size, size, -1)
            factor = factorize_softmax(pairs, ridge, problem.n_outputs, fit_intercept)
        lacks_rank = factor.rank < (size - 1 + fit_intercept) * problem.n_outputs
        self.singular = (second, factor) if lacks_rank else None
        return Curvature(factor.solve, False, lacks_rank)

    def overlooks(self, solution: Solution) -> bool:
        """Whether the objective slopes along a direction that the Hessian could not tell from flat."""
        problem, point, size = self.problem, solution.point, len(self.problem.ridge)
        if not solution.curvature.lacks_rank:
            return False
        if self.singular and problem.n_outputs == 1:
            gram, factor = self.singular[0].reshape(size, size), self.singular[1]
        else:  # the Hessian was borrowed, or is of many classes, which share their columns' dependencies
            gram = problem.evaluate(point.theta, kernels.SHARED)[1].reshape(size, size)
            factor = factorize(gram, problem.ridge, not problem.fit_intercept, aliased=1e-11)
        gradients = point.gradient.reshape(size, -1)
        steps = factor.solve(gradients)
        left = gradients - np.einsum("jk,kc->jc", gram, steps) - problem.ridge[:, None] * steps
        return bool((left**2 > 1e-26 * abs(point.value) * gram.diagonal()[:, None]).any())

    def should_renew(self, age: int, steps_left: float) -> bool:
        self.n_steps += 1
        current = self.estimate
        if current.cost == 0:
            return True
        if self.renewed_at == inf:  # on a borrowed curvature: go on until ours would not soon be stale
            return current.cost < 2 * self.n_steps
        if self.n_steps == 1 and self.is_near:
            return False
        is_rough = current.order != curvature.gram_order(self.problem.n_outputs)
        budget = min(steps_left - 1, (age + 1) * (1 if is_rough else 3))
        for better in reversed(self.estimates[self.estimates.index(current) + 1 :]):
            if better.cost < budget:
                self.estimate = better
                return True
        if is_rough:  # at ever longer intervals, while the fit is still changing
            is_due = self.n_steps > 1 and 3 * (age + 1) > 2 * self.n_steps and current.cost <= age + 1
            return is_due and (self.value < 0.98 * self.renewed_at or age > 30)
        # Near the optimum, a sample would only say the same again.
        return current.cost < budget and (current == self.estimates[-1] or not self.is_near)

    def decrement_bound(self, point: Point) -> float:
        weakest = self.problem.ridge[1:].min(initial=inf)
        return kernels.inner(point.gradient, point.gradient) / weakest if weakest > 0 else inf

    def resolution(self, point: Point) -> float:
        problem, size = self.problem, len(self.problem.ridge)
        diagonal = problem.evaluate(point.theta, kernels.DIAGONAL)[1][size:]
        squares = np.einsum("jk,jk->j", *[point.theta.reshape(size, -1)] * 2)
        squares[0] += problem.loss.link not in ("identity", "inverse")  # the link's own rounding
        return 1e-26 * kernels.inner(diagonal, squares)
