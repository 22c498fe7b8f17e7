"""The weighted least-squares model that agrees with a GLM near one fit."""

from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import helmert

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.solvers.dispatch import Task
from fastglm.solvers.effects.levels import Levels
from fastglm.solvers.effects.sums import border_products
from fastglm.solvers.linalg.cholesky import softmax_hessian, upper_factor
from fastglm.solvers.linalg.qr import weighted_factor, whitened_sums
from fastglm.solvers.problem import Problem
from fastglm.solvers.reml.elimination import Elimination, Gram
from fastglm.solvers.result import Fit
from fastglm.solvers.smooth.curvature import gram_order

WIDEST_BORDER = 5000  # coefficients in the dense part of the Gram matrix
WIDEST_BY_QR = 600  # and in one that is factored by QR, which takes ten times as long
LARGEST_CROSS = 2**28  # numbers between those and the levels of the factor that is eliminated
SPARSE_SHARE = 0.1  # of those, below which SciPy's sparse products beat the dense ones
FIRST_THETA = 1.0  # of a negative binomial that has not been fitted yet


class Sums(NamedTuple):
    """At `theta`: the loss, and in the order of the Gram matrix, its gradient and the information."""

    theta: Array
    loss: float
    gradient: Array
    gram: Gram


@dataclass
class WorkingModel:
    """A GLM with its coefficients in the order of a `Gram`: those of the `factor` come last."""

    problem: Problem
    factor: range | None  # design columns of which a row has one at most
    by_class: bool = False  # or else softmax is in orthonormal contrasts, since a shared shift means nothing

    def __post_init__(self) -> None:
        n_groups, n_outputs = self.problem.n_groups, self.problem.n_outputs
        self.contrasts = np.eye(n_outputs) if self.by_class or n_outputs == 1 else helmert(n_outputs).T
        self.width = width = self.contrasts.shape[1]
        inner = range(1 + self.factor.start, 1 + self.factor.stop) if self.factor else range(0)
        self.groups, self.inner = np.delete(np.arange(n_groups), inner), np.asarray(inner, np.intp)
        self.order = (np.r_[self.groups, self.inner][:, None] * width + np.arange(width)).ravel()
        self.size = len(self.groups) * width
        if self.size > (most := min(WIDEST_BORDER, LARGEST_CROSS // (len(inner) + 1))):
            raise ValueError(
                f"A model with s() or re() may have {most:,} coefficients besides those of its largest "
                f"factor, not {self.size:,}."
            )

    @classmethod
    def of(cls, rows: Rows, task: Task, fit: Fit | None, factor: range | None) -> "WorkingModel":
        loss = (fit and fit.loss) or task.loss
        problem = Problem.of(
            rows, loss.with_shape(FIRST_THETA) if loss.estimates_shape else loss, 0.0, task.fit_intercept
        )
        spec = replace(problem.spec, curvature=kernels.EXPECTED)
        problem = Problem(rows, spec, problem.quadratic, task.fit_intercept)
        return cls(problem, factor if problem.n_outputs == 1 else None)

    def at(self, theta: Array) -> Sums:
        problem, size, width, n_outputs = self.problem, self.size, self.width, self.problem.n_outputs
        if self.factor:
            point = problem.evaluate(theta)[0]
            products = problem.rows.fold(partial(self._level_sums, theta))[:, :size]
            border, cross = np.tril(products[:size]) + np.tril(products[:size], -1).T, products[size:]
        else:
            point, second = problem.evaluate(theta, gram_order(n_outputs))
            border = self._square(second.reshape(problem.n_groups, problem.n_groups, -1))
            cross = np.empty((0, size))
        inner = cross[:, 0].copy()
        if not problem.fit_intercept:
            border[:width] = border[:, :width] = cross[:, 0] = 0
        is_sparse = np.count_nonzero(cross) < SPARSE_SHARE * cross.size
        gram = Gram(border, sp.csr_array(cross) if is_sparse else cross, inner)
        return Sums(
            theta, point.value if np.isfinite(border).all() else inf, self.reduced(point.gradient), gram
        )

    @property
    def can_use_qr(self) -> bool:
        return not self.factor and self.size <= WIDEST_BY_QR

    def with_root(self, sums: Sums) -> Sums:
        """With the Gram matrix from a QR factorisation of the rows."""
        factor, n_outputs = weighted_factor(self.problem, sums.theta), self.problem.n_outputs
        root = factor.upper[factor.kept]
        if n_outputs > 1:
            pairs = whitened_sums(self.problem, sums.theta, factor.inverse_root(), kernels.FULL_HESSIAN)
            root = upper_factor(self._square(pairs)) @ np.kron(root, np.eye(self.width))
        return sums._replace(gram=sums.gram._replace(root=root))

    def _square(self, pairs: Array) -> Array:
        """The information, from the sums for each pair of classes."""
        size, (n_outputs, width) = len(pairs), self.contrasts.shape
        square = softmax_hessian(pairs, n_outputs)
        if width < n_outputs:
            half = square.reshape(-1, n_outputs) @ self.contrasts
            square = (self.contrasts.T @ half.reshape(size, n_outputs, -1)).reshape(size * width, -1)
        return square

    def reduced(self, values: Array) -> Array:
        """From the order of `theta` to that of the Gram matrix."""
        return (values.reshape(self.problem.n_groups, -1) @ self.contrasts).ravel()[self.order]

    def expanded(self, values: Array) -> Array:
        """From the order of the Gram matrix to that of `theta`."""
        return (values[np.argsort(self.order)].reshape(-1, self.width) @ self.contrasts.T).ravel()

    def at_fit(self, fit: Fit) -> Sums:
        return self.at(self.problem.pack(fit.coef, fit.intercept))

    def _level_sums(self, theta: Array, block: Observations) -> Array:
        levels = Levels([range(self.inner[0], self.inner[-1] + 1)], 1, self.problem.n_groups, cost=0.0)
        weighted = Observations(block.design, block.y, self.problem.row_curvatures(theta, block))
        return border_products(levels, self.problem.spec.centre, weighted)

    def pearson(self, theta: Array) -> tuple[float, float]:
        """Pearson's statistic, and the count of observations: whole weights are copies of a row."""

        def of_block(block: Observations) -> Array:
            z = block.design.predictor(*self.problem.unpack(theta), block.offset)[:, 0]
            terms = self.problem.loss.terms(block.y.ravel(), z)
            counts = (
                terms.expected > 0 if block.weights is None else (terms.expected > 0) & (block.weights > 0)
            )
            slopes = np.where(counts, terms.slope, 0)  # that of a row of weight 0 may be too large to square
            squares = np.divide(slopes**2, terms.expected, np.zeros(len(z)), where=counts)
            n_fractions = 0 if block.weights is None else np.count_nonzero(block.weights % 1)
            return np.array([block.weighted_sum(squares), np.count_nonzero(counts), n_fractions])

        squares, n_rows, n_fractions = self.problem.rows.fold(of_block)
        return squares, n_rows if n_fractions else self.problem.rows.total_weight()

    def root(self, columns: Array, root: Array | None) -> sp.csr_array:
        """On the border, for every output."""
        own = sp.eye_array(len(columns), format="coo") if root is None else sp.coo_array(root)
        places, width = self.groups.searchsorted(1 + columns), self.width
        rows, places = ((at[:, None] * width + np.arange(width)).ravel() for at in (own.row, places[own.col]))
        return sp.csr_array((own.data.repeat(width), (rows, places)), (own.shape[0] * width, self.size))

    def by_column(self, values: Array) -> Array:
        """The sum over the outputs for each design column."""
        return np.bincount(self.order // self.width, values)[1:]


def degrees_of_freedom(rows: Rows, task: Task, fit: Fit, factor: range | None) -> Array:
    """Of each design column. One that a penalty holds at zero, or a bound at its limit, has none."""
    model, penalty = replace(WorkingModel.of(rows, task, fit, factor), by_class=True), task.penalty
    sums, width = model.at_fit(fit), model.problem.n_outputs
    is_held = (fit.coef == 0) & penalty.selects & (penalty.factor_of_each(len(fit.coef)) > 0)[:, None]
    is_held |= penalty.bounds.holds(fit.coef) if penalty.bounds else False
    head, tail = np.split(np.r_[np.ones(width), ~is_held.ravel()][model.order], [model.size])
    quadratic, size = penalty.quadratic(rows.n_columns), len(model.groups)
    S = np.kron(quadratic.on(model.groups).add_to(np.zeros((size, size))), np.eye(width)) * np.outer(
        head, head
    )

    def system(sums: Sums) -> Elimination:
        border, cross, inner, root = sums.gram
        root = None if root is None else root * head
        free = Gram(border * np.outer(head, head), cross * tail[:, None] * head, inner * tail, root)
        return free.plus(S, quadratic.strengths[model.inner])

    found = system(sums)
    if model.can_use_qr and not found.is_accurate:
        found = system(model.with_root(sums))
    return model.by_column(found.degrees_of_freedom())
