"""The true Hessian, for Newton's method: by Cholesky, by QR, or by conjugate gradients (Hestenes and Stiefel
1952) where there is no room for a matrix.
"""

from collections.abc import Sequence
from functools import partial
from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.families.base import LONGEST_MOVE
from fastglm.solvers import costs
from fastglm.solvers.linalg.conjugate import Operator, conjugate_gradients
from fastglm.solvers.problem import Problem
from fastglm.solvers.smooth import curvature
from fastglm.solvers.smooth.lbfgs import Curvature, Point

LOOSE, TIGHT = 0.03, 1e-7  # residuals of conjugate gradients, over the first
FEW_CG_STEPS, MOST_CG_STEPS = 300, 3000  # for a loose solve; a tight one may take ten times as many
ROUNDING = 1e-29  # of a squared slope, beside the value times the curvature


class Hessian:
    """Gives points of a problem their true curvature."""

    may_lose_step = False  # to rounding, in a way that the decrement does not show

    def __init__(self, uses_qr: bool = False) -> None:
        self.uses_qr = uses_qr
        self.converged: Sequence[bool] = ()  # of the last solves that a factor could have replaced

    def has_room(self, problem: Problem, n_entries: int) -> bool:
        return costs.hessian_fits(n_entries, 4 * problem.pass_cost())

    @property
    def is_last_resort(self) -> bool:
        """Whether conjugate gradients have failed, so that a far larger factor is worth its cost."""
        return not all(self.converged)

    def at(self, problem: Problem, theta: Array, is_far: bool = False) -> Point:
        """The value, gradient and curvature. Where the optimum `is_far`, the curvature may be rough."""
        whole, block = curvature.gram_order(problem.n_outputs), problem.n_groups**2
        may_resort = problem.size**2 <= costs.LAST_RESORT_MATRIX and not is_far
        is_whole = self.has_room(problem, problem.size**2) or (may_resort and self.is_last_resort)
        has_blocks = self.has_room(problem, block) and problem.n_outputs * block <= costs.LARGEST_MATRIX
        order = whole if is_whole else kernels.CLASS_BLOCKS if has_blocks else kernels.DIAGONALS
        point, second = problem.evaluate(theta, kernels.GRADIENT if self.uses_qr else order)
        if point.value == inf:
            return point
        if self.uses_qr:
            point.curvature = curvature.by_qr(problem, point, whole if is_whole else kernels.CLASS_BLOCKS)
        else:
            point.curvature = curvature.from_sums(problem, second, order)
        if point.curvature.rough and may_resort and not is_whole:
            each = costs.iteration(problem.pass_cost() + has_blocks * problem.n_outputs * block, problem.size)
            most = max(costs.cholesky(problem.size) / each, FEW_CG_STEPS)
            point.curvature = preconditioned_by(point.curvature, problem, theta, is_far, most)
            self.converged = point.curvature.converged
        elif point.curvature.rough:
            point.curvature = preconditioned_by(point.curvature, problem, theta, is_far)
        return point

    def refine(self, problem: Problem, point: Point, step: Array) -> bool:
        """Turn to QR if the objective slopes along a direction that Newton's `step` cannot have followed."""
        found, decrement = point.curvature, -kernels.inner(step, point.gradient)
        if self.uses_qr or not (found and (found.lacks_rank or found.is_lost_along(step, decrement))):
            return False
        if not self.has_room(problem, problem.n_groups**2):
            return False
        left = point.gradient + hessian_product(problem, point.theta)(step)
        diagonal = problem.evaluate(point.theta, kernels.DIAGONAL)[1][problem.n_groups :]
        rounding = ROUNDING * abs(point.value) * (diagonal + problem.quadratic.diagonal)
        # A few heavy rows can set that scale, and hide the others' slope. So where QR is cheap, it judges.
        if costs.is_qr_cheap(problem.rows.n_rows, problem.n_groups, problem.loss.is_convex):
            rounding *= 0
        self.uses_qr = bool((left.reshape(problem.n_groups, -1) ** 2 > rounding[:, None]).any())
        return self.uses_qr


def preconditioned_by(
    rough: Curvature, problem: Problem, theta: Array, is_far: bool, most: float = inf
) -> Curvature:
    """The true curvature, by at `most` so many steps of conjugate gradients."""
    times, precondition = _on_column(hessian_product(problem, theta)), _on_column(rough.solve)
    tol, max_iter = (LOOSE, MOST_CG_STEPS) if is_far else (TIGHT, 10 * MOST_CG_STEPS)
    max_iter = int(min(max_iter, most, problem.size + FEW_CG_STEPS))  # with no rounding, `size` would do

    def solve(gradient: Array) -> Array:
        found = conjugate_gradients(times, precondition, gradient[:, None], tol, max_iter)
        outcomes.append(found.converged)
        return found.solution[:, 0]

    outcomes: list[bool] = []
    return Curvature(solve, is_far, rough.lacks_rank, converged=outcomes)


def _on_column(operator: Operator) -> Operator:
    return lambda column: operator(column.ravel())[:, None]


def hessian_product(problem: Problem, theta: Array) -> Operator:
    """The function v -> H v, which takes one pass."""
    if problem.n_outputs == 1:
        squares = problem.weighted_squares(partial(problem.row_curvatures, theta))
        return lambda v: squares.evaluate(v)[0].gradient
    rows = problem.rows.map(partial(_with_chances, problem, theta))

    def times(v: Array) -> Array:
        product = rows.fold(partial(_softmax_product, problem.spec.centre, v.reshape(problem.n_groups, -1)))
        product[0] *= problem.fit_intercept
        return product.ravel() + problem.quadratic.times(v)

    return times


def _with_chances(problem: Problem, theta: Array, block: Observations) -> Observations:
    chances = block.design.predictor(*problem.unpack(theta), block.offset, problem.loss.response)
    own = np.arange(len(chances)), block.y.astype(np.intp)
    chances[own] = chances[own].clip(1 / LONGEST_MOVE)  # as the kernels do, where the loss has gone straight
    chances /= chances.sum(axis=1, keepdims=True)
    return Observations(block.design.with_sparse_centred(problem.spec.centre), chances, block.weights)


def _softmax_product(centre: Array, v: Array, block: Observations) -> Array:
    """[1 X]' (diag(p) - p p') [1 X] v, where the block's y holds the probabilities p."""
    n_dense = block.design.n_dense
    moves = block.design.predictor(v[1:], v[0] - centre[:n_dense] @ v[1 : 1 + n_dense])
    for _ in range(2):  # the second takes off the rounding of a large move that the likely classes share
        moves -= np.einsum("ik,ik->i", block.y, moves)[:, None]
    moves *= block.y if block.weights is None else block.y * block.weights[:, None]
    return np.vstack([np.einsum("ik->k", moves), block.design.transposed_product(moves, centre)])
