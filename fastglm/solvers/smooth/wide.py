"""The Hessian of a wide table under a ridge: a square one in the span of its rows, and the ridge outside it.

Dividing each column by the root of its own ridge makes the ridge even, as that needs.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers import costs
from fastglm.solvers.linalg.row_space import RowSpace
from fastglm.solvers.problem import Problem
from fastglm.solvers.smooth.hessian import MOST_CG_STEPS, Hessian, preconditioned_by
from fastglm.solvers.smooth.lbfgs import Curvature, Point

STAND_IN = 1e-6  # of the weakest ridge: that of an unpenalised column, in a Hessian that is then rough
SMALLEST = 1e-100  # column, beside the largest, that can be scaled up without overflow
FEW_FREE = 20  # unpenalised columns beside a ridge, which conjugate gradients soon make up for


def is_wide_ridge(problem: Problem) -> bool:
    """Whether a Hessian in the span of the rows costs less than conjugate gradients may."""
    rows = problem.rows
    is_held = np.count_nonzero(problem.quadratic.free) <= FEW_FREE and not problem.quadratic.blocks
    if not (rows.n_columns > max(rows.n_rows, FEW_FREE) and is_held and rows.can_gather):
        return False
    square = costs.cholesky(rows.n_rows * problem.n_outputs)
    return square < MOST_CG_STEPS * costs.iteration(problem.pass_cost(), problem.size)


@dataclass
class RowSpaceHessian(Hessian):
    """Values and gradients come from X itself, so the digits that the basis loses cost only steps."""

    problem: Problem
    rows: Observations
    space: RowSpace
    scales: Array  # of the columns, which then all have the strongest one's ridge
    may_lose_step = True  # the rounding of its part outside the basis moves the predictors

    def __post_init__(self) -> None:
        super().__init__()
        self.inner: Curvature | None = None  # the latest, in the basis
        self.ridge = float(self.problem.quadratic.strengths.max())

    @classmethod
    def of(cls, problem: Problem) -> Self | None:
        rows, ridge = problem.rows.gathered(), problem.quadratic.strengths[1:]
        least = STAND_IN * ridge[ridge > 0].min()
        if not ridge.all():  # a stand-in would hold a column in small units still, unless it shrinks too
            sizes = problem.reach[1:] / (problem.reach[1:].max() or 1)
            least *= np.where(sizes > SMALLEST, sizes, 1) ** 2
        scales = np.sqrt(ridge.max() / np.maximum(ridge, least))
        design = rows.design if problem.quadratic.is_scalar else _scaled(rows.design, scales)
        scaled = Observations(design, rows.y, rows.weights, rows.offset)
        if not (space := RowSpace.of(scaled, problem.spec.centre * scales)):
            return None
        space.is_rough |= not ridge.all()
        return cls(problem, rows, space, scales[:, None])

    def has_room(self, problem: Problem, n_entries: int) -> bool:
        """It serves where iterating has been slow, so a factor is worth all the room that a fit may take."""
        return n_entries <= costs.LARGEST_MATRIX

    def at(self, problem: Problem, theta: Array, is_far: bool = False) -> Point:
        if problem.quadratic is not self.problem.quadratic:  # the search for separation, on the free columns
            return super().at(problem, theta, is_far)
        point, square = problem.evaluate(theta)[0], self._square(problem, theta)
        inner = self.inner = super().at(square, np.zeros(square.size), is_far).curvature
        if not inner:
            return point

        def solve(gradient: Array) -> Array:
            groups = gradient.reshape(problem.n_groups, -1)
            step = inner.solve(self._turned(groups, self.scales)).reshape(square.n_groups, -1)
            outside = self.space.outside(self.scales * groups[1:]) / self.ridge
            return np.r_[step[0], (self.scales * (self.space.basis_times(step[1:]) + outside)).ravel()]

        point.curvature = Curvature(solve, inner.rough, inner.lacks_rank, converged=inner.converged)
        if self.space.is_rough:
            point.curvature = preconditioned_by(point.curvature, problem, theta, is_far)
        return point

    def refine(self, problem: Problem, point: Point, step: Array) -> bool:
        square, gradient = self._square(problem, point.theta), self._turned(point.gradient, self.scales)
        turned = replace(point, theta=np.zeros(square.size), gradient=gradient, curvature=self.inner)
        return super().refine(square, turned, self._turned(step, 1 / self.scales))

    def _square(self, problem: Problem, theta: Array) -> Problem:
        """The problem, or a damped one, in the basis. Its origin is at `theta`, but for the ridge's pull."""
        rows = self.rows if problem is self.problem else problem.rows.gathered()
        z = rows.design.predictor(*problem.unpack(theta), rows.offset)
        turned = Observations(self.space.rows.design, rows.y, rows.weights, z)
        spec = replace(problem.spec, centre=np.zeros(turned.n_columns))
        ridge = Quadratic.of(turned.n_columns, self.ridge)
        return Problem(turned, spec, ridge, problem.fit_intercept)

    def _turned(self, vector: Array, scales: Array) -> Array:
        groups = vector.reshape(self.problem.n_groups, -1)
        return np.r_[groups[0], self.space.in_basis(scales * groups[1:]).ravel()]


def _scaled(design: Design, scales: Array) -> Design:
    """A copy of X, with each column times its scale."""
    n_dense = design.n_dense
    dense = np.column_stack([design.dense_column(j) * scales[j] for j in range(n_dense)]) if n_dense else None
    sparse = None if design.sparse is None else sp.csr_array(design.csr @ sp.diags_array(scales[n_dense:]))
    return Design(dense, sparse, design.picks)
