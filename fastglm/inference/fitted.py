"""A fitted model as inference sees it, and what it says of each row of a block."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import LossSpec, Observations, Rows
from fastglm.families import Loss, Terms
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers.problem import Problem

TINY = 1e-300  # a divisor in place of 0
LEAST_BAND, MOST_BAND_WORK = 192, 2**33  # rows that repay packing a root; products between checks for Ctrl-C


@dataclass(frozen=True)
class Fitted:
    """The coefficients of one target, and the problem that they solve. It holds no data."""

    loss: Loss
    coef: Array  # a row for each design column, a column for each output
    intercept: Array
    quadratic: Quadratic  # the penalty on the summed loss
    fit_intercept: bool
    centre: Array
    precision_weights: bool = False  # else a weight counts copies of its row
    held: Array | None = None  # the design columns that lie on a bound, if any: they count as known

    @property
    def ridge(self) -> Array:
        """The penalty's diagonal part: 0 for the intercept, then a strength for each column."""
        return self.quadratic.strengths

    @property
    def is_softmax(self) -> bool:
        return self.loss.n_outputs > 1

    @property
    def weight_type(self) -> str:
        return "precision" if self.precision_weights else "frequency"

    @property
    def n_runs(self) -> int:
        """The sets of parameters: one, or one for each class but the first."""
        return max(self.loss.n_outputs - 1, 1)

    @property
    def absent_intercepts(self) -> slice:
        """The places among the parameters of the intercepts, if the model has none."""
        return slice(0) if self.fit_intercept else slice(None, None, len(self.ridge))

    @cached_property
    def theta(self) -> Array:
        """The coefficients on the centred columns, under a first row of intercepts."""
        return np.concatenate([[self.intercept + np.einsum("j,jk", self.centre, self.coef)], self.coef])

    def by_run(self, parameters: Array) -> Array:
        """Directions among the parameters, which are columns, by run, design column and direction."""
        size = len(self.ridge)
        return parameters.reshape(self.n_runs, size, parameters.size // (self.n_runs * size))

    def against_first_class(self, rows: Array) -> Array:
        """From a column for each output to a row for each run."""
        return (rows[:, 1:] - rows[:, :1] if self.is_softmax else rows).T

    def uncentred(self, parameters: Array) -> Array:
        """The same directions `by_run` on the raw columns, where only the intercept differs."""
        by_run = self.by_run(parameters).copy()
        by_run[:, 0] -= np.einsum("j,kjr->kr", self.centre, by_run[:, 1:])
        return by_run

    def moved_by(self, step: Array) -> "Fitted":
        moves = np.zeros(self.theta.shape)
        moves[:, -self.n_runs :] = self.uncentred(step)[:, :, 0].T
        return replace(self, coef=self.coef + moves[1:], intercept=self.intercept + moves[0])

    def problem(self, rows: Rows, loss: Loss | None = None) -> Problem:
        """The problem on these rows whose curvature is the information, or that of another loss."""
        loss = loss or self.loss.for_information
        spec = LossSpec(loss, self.centre, loss.n_outputs, kernels.EXPECTED)
        return Problem(rows, spec, self.quadratic, self.fit_intercept)

    def predicted(self, block: Observations) -> Observations:
        """The block with its linear predictors as its offset, which is what the methods below take."""
        z = block.design.predictor(self.coef, self.intercept, block.offset)
        return block.with_targets(block.y, z if self.is_softmax else z[:, 0])

    def terms(self, predicted: Observations, loss: Loss | None = None) -> Terms:
        """Each row's loss and derivatives. A row of weight 0 may be outside the domain, so it gets zeros."""
        assert predicted.offset is not None
        terms = (loss or self.loss).terms(predicted.y, predicted.offset)
        if predicted.weights is not None and not predicted.weights.all():
            for values in terms[1:]:
                values.T[(predicted.weights == 0) & ~np.isfinite(values.T)] = 0
        return terms

    def slopes(self, predicted: Observations) -> Array:
        """The derivatives of each row's loss, with a column for each run of parameters."""
        slopes = self.terms(predicted).slope
        return slopes[:, 1:] if self.is_softmax else slopes[:, None]

    def precisions(self, block: Observations) -> Array | float:
        """How many times more precise than a row of weight 1 each observation is."""
        return block.weights if self.precision_weights and block.weights is not None else 1.0

    def shares(self, block: Observations) -> Array | float:
        """The weight that goes with one observation: that of one copy, if weights count copies."""
        if block.weights is None:
            return 1.0
        return block.weights if self.precision_weights else np.minimum(block.weights, 1)

    def copies(self, block: Observations) -> Array | float:
        """How many observations each row stands for."""
        return 1.0 if block.weights is None or self.precision_weights else block.weights

    def count(self, block: Observations) -> float:
        """The number of observations."""
        if self.precision_weights and block.weights is not None:
            return float(np.count_nonzero(block.weights))
        return block.total_weight()


def row_norms(design: Design, centre: Array, root: Array) -> Array:
    """`x' root root' x` for each row x of [1, X - centre]."""
    out = np.zeros(design.n_rows)
    if root.shape[1]:
        matrix = design.with_sparse_centred(centre).matrix
        kernel = partial(kernels.write_row_norms, matrix, centre, np.ascontiguousarray(root), out)
        band = max(LEAST_BAND, min(3 * root.shape[1] // 2, MOST_BAND_WORK // root.size))

        def of_bands(first: int, last: int) -> None:
            kernel(first * band, min(last * band, design.n_rows))

        for_rows(of_bands, -(-design.n_rows // band), band * design.row_cost(root.shape[1]))
    return out


def group_scores(design: Design, centre: Array, slopes: Array, groups: Array, n_groups: int) -> Array:
    """Each group's sum of `slopes[i, m] * [1, X[i] - centre]`, in one row, an output after another."""
    out = np.zeros((n_groups, slopes.shape[1], 1 + design.n_columns))
    matrix = design.with_sparse_centred(centre).matrix
    kernel = partial(kernels.add_group_scores, matrix, centre, np.ascontiguousarray(slopes), groups, out)
    for_rows(kernel, design.n_rows, design.row_cost(slopes.shape[1]), 1)  # threads would share a group
    return out.reshape(n_groups, out.shape[1] * out.shape[2])


def reweighted(block: Observations, factors: Array) -> Observations:
    weights = factors if block.weights is None else factors * block.weights
    return Observations(block.design, block.y, weights, block.offset)


def squared_lengths(matrix: Array) -> Array:
    """Of each row."""
    return np.einsum("jr,jr->j", matrix, matrix)


def unit_columns(size: int, places: Array) -> Array:
    """Some columns of the identity matrix."""
    return 1.0 * np.equal.outer(np.arange(size), places)
