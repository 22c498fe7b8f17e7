"""A loss summed over rows plus a ridge penalty, as a function of centred coefficients."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from math import inf, isfinite
from operator import attrgetter
from typing import Any

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.factored import Factored
from fastglm.design.matrix import Design
from fastglm.design.moments import null_predictor
from fastglm.design.observations import LossSpec, Observations, Rows, widest
from fastglm.families import Loss
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers.smooth.lbfgs import Point

NULL_SAMPLE = 1024  # rows, which are enough for a scale


class NotFiniteError(ValueError):
    """The sums at the starting point are not finite. The caller may be able to name the column at fault."""

    def __init__(self, cause: str = "The sums of squares overflow: X or y is too large. Rescale it.") -> None:
        super().__init__(cause)


class Problem:
    """sum(weight * loss(y, z)) + theta' S theta / 2, with z = theta[0] + (x - centre) @ theta[1:].

    `theta` is flat, with `n_outputs` numbers for the intercept and then for each column. `quadratic` is S,
    with a row for each of those groups.
    """

    def __init__(self, rows: Rows, spec: LossSpec, ridge: Quadratic | Array, fit_intercept: bool) -> None:
        self.rows, self.spec, self.fit_intercept = rows, spec, fit_intercept
        self.quadratic = ridge if isinstance(ridge, Quadratic) else Quadratic(ridge)
        self.n_groups = 1 + rows.n_columns
        self.loss, self.n_outputs = spec.loss, spec.n_outputs
        self.size = self.n_groups * self.n_outputs
        self.sums = rows.evaluator(spec)

    @classmethod
    def of(
        cls, rows: Rows, loss: Loss, ridge: Quadratic | Array | float, fit_intercept: bool, n_targets: int = 1
    ) -> "Problem":
        centre = rows.centre() if fit_intercept else np.zeros(rows.n_columns)
        quadratic = ridge if isinstance(ridge, Quadratic) else Quadratic.of(rows.n_columns, ridge)
        spec = LossSpec(loss, centre, loss.n_outputs * n_targets)
        return cls(rows, spec, quadratic, fit_intercept)

    def on_sample(self, count: int) -> "Problem":
        """Nearly the same function, from fewer rows."""
        return Problem(self.rows.sample(count), self.spec, self.quadratic, self.fit_intercept)

    @cached_property
    def scoring(self) -> "Problem":
        """The same function, with Fisher's expected curvature."""
        spec = replace(self.spec, curvature=kernels.EXPECTED)
        return Problem(self.rows, spec, self.quadratic, self.fit_intercept)

    def evaluate(self, theta: Array, order: int = kernels.GRADIENT) -> tuple[Point, Array]:
        """The value and the gradient, and the second-order sums of the loss."""
        sums = self.sums(theta, order)
        value = kernels.add_ridge(sums, self.quadratic.strengths, theta)
        for groups, matrix in self.quadratic.blocks:
            own = theta.reshape(self.n_groups, -1)[groups]
            sums[1 : 1 + self.size].reshape(self.n_groups, -1)[groups] += (pull := matrix @ own)
            value += np.vdot(own, pull) / 2
        if not self.fit_intercept:
            sums[1 : 1 + self.n_outputs] = 0
        point = Point(theta, value if isfinite(value) else inf, sums[1 : 1 + self.size])
        return point, sums[1 + self.size :]

    def pack(self, coef: Array, intercept: Array) -> Array:
        """The `theta` of coefficients on the raw columns."""
        at_centre = intercept + np.einsum("j,jk", self.spec.centre, coef) if self.fit_intercept else 0
        return np.concatenate([np.zeros(self.n_outputs) + at_centre, coef.ravel()])

    def unpack(self, theta: Array) -> tuple[Array, Array]:
        """The coefficients and the intercepts on the raw columns."""
        groups, centre = theta.reshape(self.n_groups, -1), self.spec.centre
        if theta.shape == (self.n_groups,):
            return groups[1:], theta[:1] - kernels.inner(centre, theta[1:])
        return groups[1:], groups[0] - np.einsum("j,jk", centre, groups[1:])

    def centred(self, theta: Array) -> Array:
        """Under softmax, a number added to a column in every class changes no loss. The ridge wants none."""
        if self.loss.n_outputs == 1:
            return theta
        groups = theta.reshape(self.n_groups, -1)
        return (groups - groups.mean(axis=1, keepdims=True)).ravel()

    @cached_property
    def reach(self) -> Array:
        """How far the values of each column lie from its centre, at most; 1 for the intercept."""
        if (extents := self.rows.extents) is None or extents.shape[1] < self.rows.n_columns:
            extents = self.rows.fold(lambda block: block.design.extents(), widest)
        return np.r_[1, abs(extents - self.spec.centre).max(axis=0)]

    def move_bounds(self, *steps: Array) -> Array:
        """The most that each step can do to a linear predictor: infinite, where it takes a pass to tell."""
        if (extents := self.rows.extents) is None:
            return np.full(len(steps), inf)
        sizes, known = abs(np.array(steps)).reshape(len(steps), self.n_groups, -1), extents.shape[1]
        reach = abs(extents - self.spec.centre[:known]).max(axis=0)
        rest = self.rows.rest_size * sizes[:, 1 + known :].max(axis=1, initial=0)
        return (sizes[:, 0] + np.einsum("j,ijk->ik", reach, sizes[:, 1 : 1 + known]) + rest).max(axis=1)

    def row_moves(self, step: Array, block: Observations) -> Array:
        """For each row, the most that a step changes any of its linear predictors."""
        return block.design.predictor(*self.unpack(step), response=kernels.LARGEST_SIZE)[:, 0]

    def largest_move(self, step: Array) -> float:
        """Infinite for a step that overflows, as one can where rows have no curvature."""
        try:
            return self.rows.fold(lambda block: float(self.row_moves(step, block).max()), max)
        except FloatingPointError:
            return inf

    def pass_cost(self, order: int = kernels.GRADIENT) -> float:
        return self.rows.pass_cost(self.n_outputs, order)

    def row_curvatures(self, theta: Array, block: Observations) -> Array:
        """Each row's weight in the Hessian: for softmax, the mean over the classes."""
        if self.loss.is_least_squares:
            return np.ones(block.n_rows) if block.weights is None else block.weights
        is_compact = isinstance(block.design, Factored)  # which the kernel would expand
        if self.loss.is_fused and self.n_outputs == 1 and not is_compact:
            out = np.empty(block.n_rows)
            kernel = partial(block.batch(self.spec).write_curvatures, theta, self.spec.curvature, out)
            for_rows(kernel, block.n_rows, block.design.row_cost())
            return out
        z = block.design.predictor(*self.unpack(theta), block.offset)
        terms = self.loss.terms(block.y, z if self.n_outputs > 1 else z[:, 0])
        weights = terms.expected if self.spec.curvature == kernels.EXPECTED else terms.positive
        weights = weights.reshape(len(z), -1).mean(axis=1)
        weights[~((weights > 0) & (weights < inf))] = 0  # rounding can put a row past the edge of a domain
        return weights if block.weights is None else weights * block.weights

    def weighted_squares(
        self, weigh: Callable[[Observations], Any] = attrgetter("weights"), width: int = 1
    ) -> "Problem":
        """Least squares with these weights and targets of 0, whose gradient is a product with a Hessian."""
        rows = self.rows.map(lambda b: Observations(b.design, np.zeros((b.n_rows, width)), weigh(b)))
        spec = replace(self.spec, loss=Loss.named("gaussian"), n_outputs=width)
        return Problem(rows, spec, self.quadratic, self.fit_intercept)

    @cached_property
    def null_value(self) -> float:
        """About the loss of the best constant, with no offset: the scale of y."""
        some = self.rows.sample(NULL_SAMPLE)
        constant = Observations(Design(np.empty((some.n_rows, 0))), some.y, some.weights)
        null = Problem(constant, replace(self.spec, centre=np.zeros(0)), Quadratic.of(0, 0.0), True)
        value = null.evaluate(null.null_start())[0].value
        one_row = (
            self.rows.total_weight() / self.rows.n_rows * self.loss.has_classes
        )  # even of a single class
        return max(abs(value), one_row) if value < inf else 0.0

    def null_start(self) -> Array:
        """Zero coefficients, and about the best intercepts for them."""
        theta = np.zeros(self.size)
        if self.fit_intercept:
            theta[: self.n_outputs] = null_predictor(self.rows, self.loss)
        return theta
