"""Which quadratic model proximal Newton pays for, and when it pays again. Costs are rough nanoseconds."""

from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.batches import gather
from fastglm.design.observations import Observations, Rows
from fastglm.design.packed import PackedColumns
from fastglm.penalties import Penalty
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.subproblem import Columns, Gram, Model, row_curvatures
from fastglm.solvers.smooth.curvature import gram_order
from fastglm.solvers.smooth.lbfgs import Point
from fastglm.solvers.smooth.preconditioner import CHEAP, STEP_COST, hessian_fits

LONGEST_MOVE = 10  # of a linear predictor by one column, once a step has had to be cut very short
PASSES_A_FIT = 40  # that cost as much as its sweeps, if the columns are not much correlated


def gram_cost(rows: Rows, n_outputs: int, share: float = 1.0) -> float:
    """Of summing and factoring the Hessian of a `share` of the columns."""
    size = (1 + share * rows.n_columns) * n_outputs
    return share**2 * rows.pass_cost(n_outputs, gram_order(n_outputs)) + size**2 * (6 + size / 150)


def sweeping_cost(rows: Rows, n_outputs: int, n_fits: float) -> float:
    """Of packing the columns, and of that many fits by sweeps over them."""
    return 10 * CHEAP + (5 + PASSES_A_FIT * n_fits * n_outputs) * rows.pass_cost(1, kernels.GRADIENT)


class Models:
    """The latest quadratic model of a problem that will be fitted about `n_fits` times.

    It is a Gram matrix, unless sweeps over the columns promise to be cheaper. If they prove slow, the Gram
    matrix is bought after all; or, where the caller has another way that costs `instead`, they are given up.
    A `gram` that the caller already has makes the first model.
    """

    def __init__(
        self,
        problem: Problem,
        penalty: Penalty,
        n_fits: float,
        gram: Array | None = None,
        instead: float = inf,
    ) -> None:
        self.problem, self.penalty, self.instead = problem, penalty, instead
        rows, width = problem.rows, problem.n_outputs
        self.pass_cost = rows.pass_cost(width, kernels.GRADIENT)
        has_room = hessian_fits(problem.size**2, 4 * width * rows.pass_cost(1, kernels.GRADIENT))
        self.gram_cost = gram_cost(rows, width) if has_room else inf
        if penalty.strength and penalty.power > 1:  # its own curvature changes, so no factor lasts
            self.gram_cost += n_fits * problem.size**3 / 20
        # Of doing without sweeps. Any other loss than least squares needs more than one Gram matrix.
        self.price = min(self.gram_cost, instead) * (1 if problem.loss.is_least_squares else 2)
        self.spent = 0.0  # on sweeps over the columns; or on steps that a fresh Gram matrix would have saved
        self.is_fresh = False  # whether the model was made at the last point
        self.limits_moves = self.sweeps_are_slow = False
        self.summed: tuple[Array, Array] | None = None  # the latest Gram matrix from a pass, and its theta
        self.latest: Model | None = None if gram is None else Gram(problem, penalty, gram)
        self.store: PackedColumns | None = None
        by_sweeps = sweeping_cost(rows, width, n_fits) if isinstance(rows, Observations) else inf
        if gram is None and self.gram_cost >= by_sweeps:
            in_memory = rows if isinstance(rows, Observations) else gather(rows)
            self.store = PackedColumns(in_memory, problem.fit_intercept)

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
        if self.store:
            h = row_curvatures(problem, self.store.source, theta)
            self.latest = Columns(problem, self.penalty, self.store, h)
        else:
            self.latest, self.summed = Gram(problem, self.penalty, second), (second, theta)
        if self.limits_moves:  # a column whose rows are far out in a tail has next to no curvature
            reach = np.repeat(problem.reach, problem.n_outputs)
            self.latest.kernel.raise_diagonal(abs(point.gradient) * reach / LONGEST_MOVE)
        return point

    def minimum(
        self, point: Point, penalty: Penalty, enough: float, frozen: bool = False
    ) -> tuple[Array, float]:
        """That of the model around `point` plus the penalty, and the fall that it promises.

        With `frozen`, the support may not grow, so that a concave penalty has a single minimum.
        """
        model, target = self.latest, np.empty_like(point.theta)
        assert model
        model.expand(point.theta, point.gradient)
        model.kernel.penalize(penalty.strength, penalty.squared_strength, frozen)
        gain = model.minimise(enough, self.price, target)
        self.spent += model.kernel.cost
        return target, max(gain, 0.0)

    def should_renew(self, steps_left: float | None = None, is_far: bool = False) -> bool:
        """Whether a new model would repay its cost, with about `steps_left` to go, or else before a fit."""
        if self.store and self.latest:
            to_come = inf if steps_left is None else max(steps_left, 1) * self.latest.kernel.cost
            self.sweeps_are_slow = min(self.spent, 2 * to_come) > self.price or self.spent > 4 * self.price
            if self.sweeps_are_slow and self.gram_cost < self.instead:
                self.store, self.spent = None, 0.0
                return True
        if self.problem.loss.is_least_squares:  # its curvature never changes
            return False
        return self.store is not None or self._gram_pays(steps_left or 0, is_far)

    def _gram_pays(self, steps_left: float, is_far: bool) -> bool:
        """Whether the steps that a stale Gram matrix has taken, or will, cost as much as a fresh one."""
        step_cost = self.pass_cost + self.problem.size**2 / 2 + STEP_COST
        self.spent += step_cost * (steps_left > 1)
        if pays := is_far or max(self.spent, min(steps_left, 10) * step_cost) >= self.gram_cost:
            self.spent = 0.0
        return pays

    def limit_moves(self) -> bool:
        """After a step went much too far, give later models more curvature. Say whether that is a change."""
        if self.limits_moves or self.problem.loss.link in ("identity", "inverse"):  # these have no flat tails
            return False
        self.limits_moves = True
        return True
