"""A loss summed over rows plus a ridge penalty, as a function of centred coefficients."""

from dataclasses import replace
from functools import cached_property
from math import inf, isfinite
from typing import Any

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows, Summand
from fastglm.families import LINKS, Binomial, Loss, Softmax
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers.result import Fit  # noqa: F401
from fastglm.solvers.smooth.lbfgs import Point

NULL_SAMPLE = 4096  # rows, which are enough for a scale


class NotFiniteError(ValueError):
    """The sums at the starting point are not finite. The caller may be able to name the column at fault."""

    def __init__(self, cause: str = "The sums of squares overflow: X or y is too large. Rescale it.") -> None:
        super().__init__(cause)


class Problem:
    """sum(weight * loss(y, z)) + theta' S theta / 2, with z = theta[0] + (x - centre) @ theta[1:].

    `theta` is flat, with `n_outputs` numbers for the intercept and then for each column. `quadratic` is S,
    with a row for each of those groups.
    """

    def __init__(self, rows: Rows, summand: Summand, ridge: Quadratic | Array, fit_intercept: bool) -> None:
        self.rows, self.summand, self.fit_intercept = rows, summand, fit_intercept
        self.quadratic = ridge if isinstance(ridge, Quadratic) else Quadratic(ridge)
        self.ridge, self.n_groups = self.quadratic.strengths, 1 + rows.n_columns
        self.loss, self.n_outputs = summand.loss, summand.n_outputs
        self.size = self.n_groups * self.n_outputs
        self.sums = rows.summer(summand)

    @classmethod
    def of(
        cls, rows: Rows, loss: Loss, ridge: Quadratic | Array | float, fit_intercept: bool, n_targets: int = 1
    ) -> "Problem":
        centre = rows.centre() if fit_intercept else np.zeros(rows.n_columns)
        quadratic = ridge if isinstance(ridge, Quadratic) else Quadratic.of(rows.n_columns, ridge)
        # Fisher's curvature grows towards the edge of a domain, which keeps steps inside it. Where the
        # optimum may lie on that edge, the barrier that leads there needs its true curvature.
        curvature = kernels.EXPECTED if loss.has_domain and not loss.has_edge else kernels.POSITIVE
        summand = Summand(loss, centre, loss.n_outputs * n_targets, curvature)
        return cls(rows, summand, quadratic, fit_intercept)

    def on_sample(self, count: int) -> "Problem":
        """Nearly the same function, from fewer rows."""
        return Problem(self.rows.sample(count), self.summand, self.quadratic, self.fit_intercept)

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
        at_centre = intercept + np.einsum("j,jk", self.summand.centre, coef) if self.fit_intercept else 0
        return np.concatenate([np.zeros(self.n_outputs) + at_centre, coef.ravel()])

    def unpack(self, theta: Array) -> tuple[Array, Array]:
        """The coefficients and the intercepts on the raw columns."""
        groups, centre = theta.reshape(self.n_groups, -1), self.summand.centre
        if theta.shape == (self.n_groups,):
            return groups[1:], theta[:1] - kernels.inner(centre, theta[1:])
        return groups[1:], groups[0] - np.einsum("j,jk", centre, groups[1:])

    @cached_property
    def reach(self) -> Array:
        """How far the values of each column lie from its centre, at most; 1 for the intercept."""
        centre = self.summand.centre
        return np.r_[1, self.rows.fold(lambda block: abs(block.design.extents() - centre).max(0), np.maximum)]

    def largest_move(self, step: Array) -> float:
        """The most that a step changes any row's linear predictor."""
        coef, intercept = self.unpack(step)
        return self.rows.fold(lambda block: float(abs(block.design.predictor(coef, intercept)).max()), max)

    @cached_property
    def null_value(self) -> float:
        """About the loss of the best constant, with no offset: the scale of y."""
        some = self.rows.sample(NULL_SAMPLE)
        constant = Observations(Design(np.empty((some.n_rows, 0))), some.y, some.weights)
        null = Problem(constant, replace(self.summand, centre=np.zeros(0)), Quadratic.of(0, 0.0), True)
        value = null.evaluate(null.null_start())[0].value
        return abs(value) if value < inf else 0.0

    def null_start(self) -> Array:
        """Zero coefficients, and about the best intercepts for them."""
        theta = np.zeros(self.size)
        if self.fit_intercept:
            theta[: self.n_outputs] = self.null_predictor()
        return theta

    def null_predictor(self) -> Array | float:
        loss, n_classes = self.loss, self.n_outputs
        if isinstance(loss.family, Softmax):
            counts = self.rows.fold(
                lambda block: np.bincount(block.y.astype(np.intp), block.weights, n_classes)
            )
            logs = np.log(np.maximum(counts, 1e-12 * counts.sum()))
            return logs - logs.mean()
        weight, y, shift = self.rows.fold(lambda block: _null_sums(block, loss), _add_each)
        mean = y / weight
        if isinstance(loss.family, Binomial) or loss.link in ("logit", "probit", "cloglog"):
            mean = min(max(mean, 1e-9), 1 - 1e-9)
        elif loss.link == "log" or (loss.has_domain and not mean):
            mean = abs(mean) or 1.0
        if loss.has_domain:  # keep every row inside it
            sign = -1 if loss.link == "log" else 1
            shift = sign * self.rows.fold(lambda b: 0.0 if b.offset is None else (sign * b.offset).min(), min)
        else:
            shift = np.log(shift / weight) if loss.link == "log" and shift else shift / weight
        return LINKS[loss.link][1](mean) - shift


def _null_sums(block: Observations, loss: Loss) -> tuple[Any, ...]:
    """The sums of the weights, of y, and of the offset, which under a log link acts through its exp."""
    shift = 0.0
    if block.offset is not None:
        shift = block.weighted_sum(np.exp(block.offset.clip(max=600)) if loss.link == "log" else block.offset)
    return block.total_weight(), block.weighted_sum(block.y), shift


def _add_each(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(np.add, a, b))
