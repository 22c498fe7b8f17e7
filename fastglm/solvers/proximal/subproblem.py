"""Quadratic models of the loss, their minimum under a penalty by coordinate descent, and which to pay for.

The two forms are the covariance updates and the naive updates of Friedman, Hastie and Tibshirani (2010).
"""

from abc import ABC, abstractmethod
from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.packed import PackedColumns
from fastglm.penalties import Regularizer
from fastglm.solvers import costs
from fastglm.solvers.linalg.cholesky import softmax_hessian
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.smooth.curvature import gram_order
from fastglm.solvers.smooth.lbfgs import Point

MOST_CYCLES = 200  # of descent, before the loss itself is consulted again
LAST_SHARE = 0.01  # of the gain so far, which the next cycle of sweeps must be likely to beat
SLOWING = 3  # the most by which the rate of convergence is taken to worsen from one cycle to the next
NEGLIGIBLE = 1e-10  # of the gain that would end descent: one coefficient does not move for less
LEAST_RADIUS, MOST_RADIUS = 10, 1e6  # of the trust region, which starts once a step is cut very short
WIDENING = 4  # of that region by each full step
PATIENCE = 4  # multiples of the price of another way, after which sweeps are slow however near the end
MOST_STEPS_AHEAD = 10  # that count towards the price of a fresh Gram matrix


class Subproblem(ABC):
    """A curvature, which may be kept for many gradients."""

    kernel: "kernels.Quadratic"

    def expand(self, theta: Array, gradient: Array) -> None:
        """Make the model that of a loss with this gradient at `theta`."""
        self.kernel.expand(theta, gradient)

    @abstractmethod
    def minimise(self, enough: float, budget: float, out: Array) -> float:
        """Write the minimum of the model plus the kernel's penalty; return the fall.

        Descent ends at a cycle that gains only `enough`, or once the kernel's cost passes the `budget`.
        """


class GramModel(Subproblem):
    """The Hessian in full, from the second-order sums of a pass, which it overwrites."""

    kernel: "kernels.GramModel"

    def __init__(self, problem: Problem, penalty: "kernels.PenaltyKernel", second: Array) -> None:
        if not kernels.all_finite(second):
            raise NotFiniteError
        self.kernel = kernels.GramModel(hessian(problem, second), problem.fit_intercept, penalty)

    def minimise(self, enough: float, budget: float, out: Array) -> float:
        return self.descend(enough, MOST_CYCLES, out)[1] + self.kernel.intercept_gain()

    def descend(self, enough: float, most_cycles: int, out: Array) -> tuple[int, float, float]:
        """Cycles of a few sweeps and an exact solve on the non-zeros: their count, gain and last gain."""
        n_cycles, gained = 1, (gain := self.kernel.improve(NEGLIGIBLE * enough))
        while gain > (enough if n_cycles > 1 else 0) and n_cycles < most_cycles:
            gain = self.kernel.improve(NEGLIGIBLE * enough)
            n_cycles, gained = n_cycles + 1, gained + gain
            if gain > enough:
                checkpoint()
        self.kernel.write_solution(out)
        return n_cycles, gained, gain


class ColumnModel(Subproblem):
    """The Hessian as the columns and a weight for each row."""

    kernel: "kernels.ColumnModel"

    def __init__(
        self, problem: Problem, penalty: "kernels.PenaltyKernel", store: PackedColumns, theta: Array
    ) -> None:
        self.kernel = kernels.ColumnModel(store, _row_curvatures(problem, store.source, theta), penalty)
        self.shift = store.means - np.r_[0, problem.summand.centre]  # from the one centre to the other
        self.rate = 1.0  # at most the gain of a cycle over that of the last
        if (ridge := problem.quadratic).diagonal.any():
            majorant = ridge.strengths.copy()  # sums of absolute values bound a block from above
            for groups, matrix in ridge.blocks:
                majorant[groups] += abs(matrix).sum(axis=1)
            self.kernel.add_diagonal(np.repeat(majorant, problem.n_outputs))

    def expand(self, theta: Array, gradient: Array) -> None:
        groups = gradient.reshape(len(self.shift), -1)
        super().expand(self._shift_intercepts(theta.copy(), 1), groups - np.outer(self.shift, groups[0]))

    def minimise(self, enough: float, budget: float, out: Array) -> float:
        gained, last = 0.0, inf
        for _ in range(MOST_CYCLES):
            gained += (gain := self.kernel.improve(NEGLIGIBLE * enough))
            self.rate, last = min(SLOWING * gain / last, 1) if 0 < last < inf else self.rate, gain
            if not gain * self.rate > max(enough, LAST_SHARE * gained) or self.kernel.cost > budget:
                break
            checkpoint()
        self.kernel.write_solution(out)
        self._shift_intercepts(out, -1)
        return gained + self.kernel.intercept_gain()

    def _shift_intercepts(self, theta: Array, sign: int) -> Array:
        groups = theta.reshape(len(self.shift), -1)
        groups[0] += sign * np.einsum("j,jk", self.shift, groups)
        return theta


def hessian(problem: Problem, second: Array) -> Array:
    """The square matrix, with the problem's own squared penalty, from the sums of `gram_order`."""
    pairs, width = second.reshape(problem.n_groups, problem.n_groups, -1), problem.n_outputs
    H = pairs[:, :, 0] if width == 1 else softmax_hessian(pairs, width)
    for k in range(width):
        problem.quadratic.add_to(H[k::width, k::width])
    return H


def _row_curvatures(problem: Problem, rows: Observations, theta: Array) -> Array:
    """The weighted curvature of each row's loss, as one row; for softmax, each class's weighted chances."""
    loss = problem.loss
    if loss.is_least_squares:
        h = np.ones(rows.n_rows)
    else:
        z = rows.design.predictor(*problem.unpack(theta), rows.offset)
        h = loss.terms(rows.y, z).mean.T if loss.n_outputs > 1 else loss.terms(rows.y, z[:, 0]).positive
    if rows.weights is not None:
        h = np.where(rows.weights > 0, h, 0) * rows.weights
    return np.ascontiguousarray(np.atleast_2d(h))


def gram_cost(rows: Rows, n_outputs: int, share: float = 1.0) -> float:
    """Of summing and factoring the Hessian of a `share` of the columns."""
    size = (1 + share * rows.n_columns) * n_outputs
    return share**2 * rows.pass_cost(n_outputs, gram_order(n_outputs)) + costs.face_factor(size)


def sweeping_cost(rows: Rows, n_outputs: int, n_fits: float) -> float:
    """Of packing the columns, and of that many fits by sweeps over them."""
    n_passes = costs.PASSES_TO_PACK + costs.PASSES_A_SWEPT_FIT * n_fits * n_outputs
    return costs.PACKING_OVERHEAD + n_passes * rows.pass_cost(1, kernels.GRADIENT)


class SubproblemCache:
    """The latest quadratic model of a problem that will be fitted about `n_fits` times.

    It is a Gram matrix, unless sweeps over the columns promise to be cheaper. If they prove slow, the Gram
    matrix is bought after all; or, where the caller has another way that costs `instead`, they are given up.
    """

    def __init__(self, problem: Problem, penalty: Regularizer, n_fits: float, instead: float = inf) -> None:
        self.problem, self.penalty, self.instead = problem, penalty, instead
        rows, width = problem.rows, problem.n_outputs
        self.penalty_kernel = penalty.kernel(rows.n_columns, width)
        self.pass_cost = rows.pass_cost(width, kernels.GRADIENT)
        has_room = costs.hessian_fits(problem.size**2, 4 * width * rows.pass_cost(1, kernels.GRADIENT))
        self.gram_cost = gram_cost(rows, width) if has_room else inf
        if penalty.is_curved:
            self.gram_cost += n_fits * costs.curved_faces(problem.size)
        elif not penalty.is_separable:
            self.gram_cost += n_fits * costs.block_sweeps(problem.size)
        # Of doing without sweeps. Any other loss than least squares needs more than one Gram matrix.
        self.price = min(self.gram_cost, instead) * (1 if problem.loss.is_least_squares else 2)
        self.spent = 0.0  # on sweeps over the columns; or on steps that a fresh Gram matrix would have saved
        self.is_fresh = False  # whether the model was made at the last point
        self.sweeps_are_slow = False
        self.radius = inf  # of a trust region: the most that one column may move a linear predictor
        self.latest: Subproblem | None = None
        self.store: PackedColumns | None = None
        can_sweep = rows.in_memory and not problem.quadratic.blocks
        if self.gram_cost >= (sweeping_cost(rows, width, n_fits) if can_sweep else inf):
            self.store = PackedColumns(rows.gathered(), problem.fit_intercept)

    @property
    def is_exact(self) -> bool:
        """Whether the model is the loss itself."""
        return self.store is None and self.problem.loss.is_least_squares

    @property
    def has_given_up(self) -> bool:
        return self.sweeps_are_slow and self.store is not None

    def at(self, theta: Array, renew: bool) -> Point:
        """The loss and its gradient. With `renew`, and if the loss is finite, the model is made there."""
        problem = self.problem
        order = gram_order(problem.n_outputs) if renew and not self.store else kernels.GRADIENT
        point, second = problem.evaluate(theta, order)
        self.is_fresh = renew and point.value < inf
        if not self.is_fresh:
            return point
        self.anchor = theta  # of the latest model
        if self.store:
            self.latest = ColumnModel(problem, self.penalty_kernel, self.store, theta)
        else:
            self.latest = GramModel(problem, self.penalty_kernel, second)
        if self.radius < inf:  # a column whose rows are far out in a tail has next to no curvature
            reach = np.repeat(problem.reach, problem.n_outputs)
            self.latest.kernel.raise_diagonal(abs(point.gradient) * reach / self.radius)
        return point

    def minimum(self, point: Point, alpha: float, enough: float, frozen: bool = False) -> tuple[Array, float]:
        """That of the model around `point` plus the penalty, and the fall that it promises.

        With `frozen`, the support may not grow, so that a concave penalty has a single minimum.
        """
        model, target = self.latest, np.empty_like(point.theta)
        assert model
        model.expand(point.theta, point.gradient)
        model.kernel.penalize(alpha, frozen)
        gain = model.minimise(enough, self.price, target)
        self.spent += model.kernel.cost
        return target, max(gain, 0.0)

    def should_renew(self, steps_left: float | None = None, is_far: bool = False) -> bool:
        """Whether a new model would repay its cost, with about `steps_left` to go, or else before a fit."""
        if self.store and self.latest:
            to_come = inf if steps_left is None else max(steps_left, 1) * self.latest.kernel.cost
            self.sweeps_are_slow = min(self.spent, 2 * to_come) > self.price
            self.sweeps_are_slow |= self.spent > PATIENCE * self.price
            if self.sweeps_are_slow and self.gram_cost < self.instead:
                self.store, self.spent = None, 0.0
                return True
        if self.problem.loss.is_least_squares:  # its curvature never changes
            return False
        if self.store:  # a new model costs two passes, which a last short step does not repay
            return is_far or steps_left is None or steps_left > 1
        return self._gram_pays(steps_left or 0, is_far)

    def _gram_pays(self, steps_left: float, is_far: bool) -> bool:
        """Whether the steps that a stale Gram matrix has taken, or will, cost as much as a fresh one."""
        step_cost = self.pass_cost + self.problem.size**2 / 2 + costs.PYTHON_STEP
        self.spent += step_cost * (steps_left > 1)
        if pays := is_far or max(self.spent, min(steps_left, MOST_STEPS_AHEAD) * step_cost) >= self.gram_cost:
            self.spent = 0.0
        return pays

    def distrust(self) -> bool:
        """Turn from sweeps to a Gram matrix, if there is room. Say whether a new model would be better."""
        problem = self.problem
        if problem.loss.is_least_squares:
            return False
        if self.store and problem.size**2 <= costs.LARGEST_MATRIX:
            self.store, self.spent, self.gram_cost = None, 0.0, gram_cost(problem.rows, problem.n_outputs)
            return True
        return not self.is_fresh

    def limit_moves(self) -> bool:
        """After a step went much too far, give later models more curvature. Say whether that is a change."""
        if self.radius == LEAST_RADIUS or not self.problem.loss.has_flat_tail:
            return False
        self.radius = LEAST_RADIUS
        return True

    def relax_moves(self, fully: bool) -> bool:
        """Widen the trust region, if there is one. Say whether that calls for a new model."""
        if self.radius == inf:
            return False
        self.radius = inf if fully or self.radius > MOST_RADIUS else WIDENING * self.radius
        return True
