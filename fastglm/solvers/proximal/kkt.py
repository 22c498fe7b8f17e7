"""Fits that use few columns, and the slope of the loss in all the others."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.special import softmax

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import selector, transposed_times
from fastglm.families import Loss
from fastglm.penalties import Penalty
from fastglm.solvers.problem import Fit, NotFiniteError, Problem
from fastglm.solvers.smooth.lbfgs import Settings


@dataclass(slots=True)
class PathPoint:
    """A fit whose `coef` has rows for `columns` alone. The other coefficients are zero."""

    alpha: float
    columns: Array
    fit: Fit

    @property
    def support(self) -> Array:
        return self.columns[self.fit.coef.any(axis=1)]

    def on(self, columns: Array) -> Array:
        """The coefficients of other columns, which are in order and include the support."""
        if columns is self.columns or (len(columns) == len(self.columns) and (columns == self.columns).all()):
            return self.fit.coef
        coef, kept = np.zeros((len(columns), self.fit.coef.shape[1])), self.fit.coef.any(axis=1)
        coef[np.searchsorted(columns, self.columns[kept])] = self.fit.coef[kept]
        return coef

    def moved_to(self, columns: Array) -> Self:
        return type(self)(self.alpha, columns, replace(self.fit, coef=self.on(columns)))


class Columnwise:
    """A penalised loss, as a function of any set of the columns."""

    def __init__(
        self, rows: Rows, loss: Loss, penalty: Penalty, fit_intercept: bool, settings: Settings
    ) -> None:
        self.rows, self.loss, self.penalty, self.fit_intercept = rows, loss, penalty, fit_intercept
        self.settings = settings
        self.everything, self.free = np.arange(rows.n_columns), penalty.free_columns()
        self.steepest = 0.0  # the largest slope of a row in memory, among all the `gradients` so far

    def on(self, columns: Array) -> "Columnwise":
        """The same, with a copy of these columns alone."""
        rows = self.rows.map(selector(columns))
        return Columnwise(rows, self.loss, self.penalty.on(columns), self.fit_intercept, self.settings)

    def problem(self, columns: Array, ridge: float = 0.0) -> Problem:
        """The loss on a copy of these columns, or on `everything` in place."""
        whole = columns is self.everything
        rows = self.rows if whole else self.rows.map(selector(columns))
        return Problem.of(rows, self.loss, ridge, self.fit_intercept)

    def gradients(self, fits: list[PathPoint], selected: Rows | None = None) -> Array:
        """The slope of the loss by column, fit and output, from one pass.

        The fits have the same columns, and `selected` is the rows with those columns alone. The columns
        count as centred, since a large mean would magnify what is left of the intercept's slope.
        """
        rows, select = self.rows, selector(fits[0].columns)
        slopes_of = partial(_slopes, self.loss, fits)

        def products(block: Observations) -> Array:
            slopes = slopes_of(select(block))
            return np.vstack([slopes.sum(axis=0), transposed_times(block.design, slopes)])

        if isinstance(rows, Observations):
            slopes = slopes_of(selected if isinstance(selected, Observations) else select(rows))
            if self.fit_intercept:
                level = np.einsum("ik->k", slopes) / rows.total_weight()
                slopes -= level if rows.weights is None else np.outer(rows.weights, level)
            self.steepest = max(self.steepest, slopes.max(), -slopes.min())
            gradients = transposed_times(rows.design, slopes)
        else:
            sums = rows.fold(products)
            gradients = sums[1:] - self.fit_intercept * np.outer(rows.centre(), sums[0])
        if not kernels.all_finite(gradients.ravel()):
            raise NotFiniteError
        return gradients.reshape(rows.n_columns, len(fits), -1)

    def entry_levels(self, fits: list[PathPoint], selected: Rows | None = None) -> Array:
        """The threshold at which each column would enter each fit."""
        curvature = (
            np.column_stack([self.curvatures(sparse) for sparse in fits]) if self.penalty.power < 1 else None
        )
        return self.penalty.entry_strength(self.gradients(fits, selected), curvature)

    def curvatures(self, sparse: PathPoint) -> Array:
        """Of the loss in each column, if the intercept follows it."""
        rows = self.rows.map(lambda b: Observations(b.design.without_duplicates(), b.y, b.weights, b.offset))
        problem = Problem.of(rows, self.loss, 0.0, self.fit_intercept)
        theta = problem.pack(sparse.on(self.everything), sparse.fit.intercept)
        sums, squares = problem.evaluate(theta, kernels.DIAGONAL)[1].reshape(2, -1)
        with np.errstate(over="ignore", invalid="ignore"):  # the fit refuses such a column
            spread = squares[1:] - self.fit_intercept * sums[1:] ** 2 / max(sums[0], 1e-300)
        return np.where(spread > 1e-13 * squares[1:], spread, 0)


def predictors(block: Observations, fits: list[PathPoint]) -> Array:
    """The linear predictors by row, fit and output. The block has the columns that the fits have."""
    coef = np.ascontiguousarray(np.concatenate([sparse.fit.coef for sparse in fits], axis=1))
    intercept = np.concatenate([sparse.fit.intercept for sparse in fits])
    z = block.design.predictor(coef, intercept).reshape(block.n_rows, len(fits), -1)
    if block.offset is not None:
        z += block.offset.reshape(block.n_rows, 1, -1)
    return z


def _slopes(loss: Loss, fits: list[PathPoint], block: Observations) -> Array:
    """The derivative of each row's weighted loss in its predictors, for the fits side by side."""
    z = predictors(block, fits)
    if loss.n_outputs > 1:
        slopes = softmax(z, axis=2)
        slopes[np.arange(len(z)), :, block.y.astype(np.intp)] -= 1
    else:
        slopes = loss.terms(np.repeat(block.y, len(fits)), z.ravel()).slope
    slopes = slopes.reshape(len(z), -1)
    if block.weights is None:
        return slopes
    return np.where(block.weights[:, None] > 0, slopes, 0) * block.weights[:, None]
