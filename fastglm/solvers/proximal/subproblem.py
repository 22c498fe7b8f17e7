"""Which quadratic model of the loss to pay for, and when to renew it."""

from copy import copy
from math import inf
from typing import Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.design.packed import PackedColumns
from fastglm.penalties import Regularizer
from fastglm.solvers import costs
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.models import ColumnModel, GramModel, Subproblem
from fastglm.solvers.smooth.curvature import SINGLE_LENGTH, gram_order
from fastglm.solvers.smooth.lbfgs import Point
from fastglm.solvers.smooth.preconditioner import WORTH_SINGLE

LEAST_RADIUS, MOST_RADIUS = 10, 1e6  # of the trust region, which starts once a step is cut very short
WIDENING = 4  # of that region by each full step
WARM_FIT = 0.25  # the sweeps of a fit along a path, over those of a first
OVERDUE = 4  # multiples of the price of another way, after which sweeps are slow however near the end
OVERPROMISE = 2  # times the objective, which is never negative: a fall that shows a model to be wrong
ROUGH = 1e-6  # of the loss: what only a start for another fit leaves
CANCELLING = 1e8  # the squared terms of the linear predictors, over the null model's loss
LIFT = 1e-12  # see `GramModel`. The optimum of a norm has no part that all classes share
MOST_STEPS_AHEAD = 10  # that count towards the price of a fresh Gram matrix


def gram_cost(rows: Rows, n_outputs: int, share: float = 1.0) -> float:
    """Of summing and factoring the Hessian of a `share` of the columns."""
    size = (1 + share * rows.n_columns) * n_outputs
    return share**2 * rows.pass_cost(n_outputs, gram_order(n_outputs)) + costs.face_factor(size)


def sweeping_cost(rows: Rows, n_outputs: int, n_fits: float) -> float:
    """Of packing the columns, and of that many fits by sweeps over them."""
    n_typical = min(n_fits, 1 + WARM_FIT * (n_fits - 1))
    n_passes = costs.PASSES_TO_PACK + costs.PASSES_A_SWEPT_FIT * n_typical * n_outputs
    return costs.PACKING_OVERHEAD + n_passes * rows.pass_cost(1, kernels.GRADIENT)


def _suits_single(problem: Problem, n_fits: float) -> bool:
    """Whether a Hessian costs much less from products in float32.

    Each fit of least squares then needs a pass to correct it, which a path would not repay.
    """
    loss, order = problem.loss, gram_order(problem.n_outputs)
    if not loss.is_canonical or (loss.is_least_squares and n_fits > 1):
        return False
    return problem.pass_cost(order + kernels.SINGLE) < WORTH_SINGLE * problem.pass_cost(order)


def _is_in_single_range(problem: Problem, second: Array) -> bool:
    """Whether no product has overflowed float32, and none that matters has vanished."""
    squares = second.reshape(problem.n_groups, problem.n_groups, -1).diagonal()[:, 1:].max(axis=0)
    return kernels.all_finite(second) and squares.min() > SINGLE_LENGTH**2


class SubproblemCache:
    """The latest quadratic model of a problem that will be fitted about `n_fits` times.

    It is a Gram matrix, unless sweeps over the columns promise to be cheaper. If they prove slow, the Gram
    matrix is bought after all; or, where the caller has another way that costs `instead`, they are given up.
    """

    def __init__(
        self,
        problem: Problem,
        penalty: Regularizer,
        n_fits: float,
        instead: float = inf,
        patience: float = inf,
    ) -> None:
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
        self.is_single = penalty.is_separable and _suits_single(problem, n_fits)
        self.is_on_path = n_fits > 1 and penalty.selects
        self.spent = 0.0  # on sweeps over the columns; or on steps that a fresh Gram matrix would have saved
        self.patience, self.effort = patience, 0.0  # the most that one fit may cost, and what this one has
        self.left = 0.0  # the estimated fall that the last `minimum` did not reach
        self.pace = 0.0  # of sweeps: see `Descent`
        self.is_fresh = False  # whether the model was made at the last point
        self.sweeps_are_slow = False
        self.radius = inf  # of a trust region: the most that one column may move a linear predictor
        self.latest: Subproblem | None = None  # its Hessian is that at `anchor`
        self.store: PackedColumns | None = None
        can_sweep = rows.gather_cost() < self.gram_cost and not problem.quadratic.blocks
        if self.gram_cost >= (sweeping_cost(rows, width, n_fits) if can_sweep else inf):
            self.store = PackedColumns(gathered := rows.gathered(), problem.fit_intercept)
            if gathered is not rows:  # so that their source is not read again, least of all by two threads
                self.problem = Problem(gathered, problem.spec, problem.quadratic, problem.fit_intercept)

    def twin(self) -> Self:
        """For another thread. It shares the packed columns."""
        twin, rows = copy(self), self.problem.rows
        twin.penalty_kernel = self.penalty.kernel(rows.n_columns, self.problem.n_outputs)
        return twin

    @property
    def is_exact(self) -> bool:
        """Whether the model is the loss itself."""
        return self.store is None and self.problem.loss.is_least_squares

    @property
    def lacks_rank(self) -> bool:
        return isinstance(self.latest, GramModel) and self.latest.kernel.lacks_rank

    @property
    def has_given_up(self) -> bool:
        return self.sweeps_are_slow and self.store is not None

    def at(self, theta: Array, renew: bool, ceiling: float = inf) -> Point:
        """The loss and its gradient. With `renew`, and a loss under `ceiling`, the model is made there."""
        problem, is_limited = self.problem, self.radius < inf
        if is_limited and not problem.loss.has_flat_tail:  # Fisher's scoring keeps away from a domain's edge
            problem = problem.scoring
        order = gram_order(problem.n_outputs) + kernels.SINGLE * self.is_single
        point, second = problem.evaluate(theta, order if renew and not self.store else kernels.GRADIENT)
        # A row that has jammed right on the edge of its domain has no finite curvature.
        is_jammed = self.latest and problem.loss.has_domain and not kernels.all_finite(second)
        self.is_fresh = renew and point.value < ceiling and not is_jammed
        if not self.is_fresh:
            return point
        if self.is_single and not self.store and not _is_in_single_range(problem, second):
            self.is_single = False
            return self.at(theta, True)
        self.anchor, self.latest = theta, None  # the new model can have the old one's memory
        if self.store:
            self.latest = ColumnModel(problem, self.penalty_kernel, self.store, theta)
        else:
            lift = 0.0 if self.penalty.is_separable or self.penalty.bounds else LIFT
            free = self.penalty.free_columns()[: 0 if self.penalty.bounds else None]
            free = free[problem.quadratic.free[1 + free]]
            self.latest = GramModel(problem, self.penalty_kernel, second, lift, free)
            self.latest.kernel.is_single = self.is_single
            self.latest.kernel.is_on_path = self.is_on_path
        if is_limited and problem.loss.has_flat_tail:  # a column whose rows are far down it has no curvature
            reach = np.repeat(problem.reach, problem.n_outputs)
            self.latest.kernel.raise_diagonal(abs(point.gradient) * reach / self.radius)
        return point

    def minimum(
        self, point: Point, alpha: float, enough: float, frozen: bool = False, objective: float = inf
    ) -> tuple[Array, float]:
        """That of the model around `point` plus the penalty, and the fall that it promises.

        With `frozen`, the support may not grow, so that a concave penalty has a single minimum.
        """
        model = self.latest
        assert model
        model.expand(point.theta, point.gradient)
        model.kernel.penalize(alpha, frozen)
        run = kernels.Descent(enough, kernels.MOST_SWEEPS if self.store else kernels.MOST_CYCLES)
        run.most_gain, run.budget = OVERPROMISE * abs(objective), self.patience - self.effort
        run.is_rough = enough > ROUGH * abs(point.value)
        if self.store:
            run.budget, run.value, run.pace = min(run.budget, self.price), abs(point.value), self.pace
        target, self.left = self.descend(run), run.left
        has_diverged = not kernels.all_finite(target)  # as sweeps do where rounding has left H indefinite
        if self.turn_to_double(has_diverged):
            return self.minimum(point, alpha, enough, frozen, objective)
        if has_diverged:
            return point.theta, inf
        self.pace = run.next_pace() if self.store else 0.0
        self.spent += model.kernel.cost if self.store else 0
        return target, run.gained + model.kernel.intercept_gain

    def turn_to_double(self, has_diverged: bool = False) -> bool:
        """Make a Gram matrix in float64 if float32's rounding may have hidden a direction, and say so."""
        problem, was_fresh = self.problem, self.is_fresh
        if (
            self.store and self.latest
        ):  # sweeps see no valley, but terms that cancel show that they are in one
            is_deep = self.latest.kernel.squared_terms > CANCELLING * problem.null_value > 0
            is_needed = is_deep and problem.size**2 <= costs.LARGEST_MATRIX
        else:
            is_needed = self.is_single and (has_diverged or self.lacks_rank)
        if is_needed:
            self._buy_gram()
            self.at(self.anchor, True)
            self.is_fresh = was_fresh
        return is_needed

    def _buy_gram(self) -> None:
        """From now on, in float64 and whatever it costs."""
        self.store, self.is_single, self.spent = None, False, 0.0
        self.gram_cost = gram_cost(self.problem.rows, self.problem.n_outputs)

    def descend(self, run: "kernels.Descent") -> Array:
        """Minimise the latest model as it stands, and count the cost."""
        assert self.latest
        target = self.latest.minimise(run)
        self.effort += self.latest.kernel.cost + self.pass_cost + 3 * costs.PYTHON_STEP
        return target

    def should_renew(self, steps_left: float | None = None, is_far: bool = False) -> bool:
        """Whether a new model would repay its cost, with about `steps_left` to go, or else before a fit."""
        if self.store and self.latest:
            to_come = inf if steps_left is None else max(steps_left, 1) * self.latest.kernel.cost
            self.sweeps_are_slow = min(self.spent, 2 * to_come) > self.price
            self.sweeps_are_slow |= self.spent > OVERDUE * self.price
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
        is_rounded = problem.size**2 <= costs.LARGEST_MATRIX if self.store else self.is_single
        if is_rounded:
            self._buy_gram()
        return is_rounded or not self.is_fresh

    def limit_moves(self) -> bool:
        """After a step went much too far, give later models more curvature. Say whether that is a change."""
        loss = self.problem.loss
        can_limit = loss.has_flat_tail or (loss.has_domain and not (loss.is_convex or loss.has_edge))
        if self.radius < inf and not loss.has_flat_tail:  # scoring did no better
            self.radius, can_limit = inf, False
        if self.radius == LEAST_RADIUS or not can_limit:
            return False
        self.radius = LEAST_RADIUS
        return True

    def relax_moves(self, fully: bool) -> bool:
        """Widen the trust region, if there is one. Say whether that calls for a new model."""
        if self.radius == inf:
            return False
        self.radius = inf if fully or self.radius > MOST_RADIUS else WIDENING * self.radius
        return True
