"""What a summary and diagnostics both start from, once the rows are known to be those of the fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.families import Loss
from fastglm.inference.fitted import Fitted
from fastglm.inference.information import Information, information
from fastglm.inference.likelihood import Spread, spread
from fastglm.solvers.smooth.separation import FAR

RUNNING_OFF = 0.01  # a move of a predictor that no converged fit has left to make
VANISHED = 1e-9  # a curvature at the end of a tail
CONVERGED = 1e-4  # the decrement, in dispersions, that is a hundredth of a standard error
PREDICTOR_ROUNDING, LOSS_ROUNDING = 1e-12, 1e-13  # relative to the terms that are summed


@dataclass
class Analysis:
    rows: Rows
    fitted: Fitted
    information: Information
    dispersion: str | float | None  # see `spread`
    is_separated: bool = False  # whether some coefficients have no finite optimum
    target: int = 0  # among the models that were fitted side by side
    has_weights: bool = False
    absorbed: Sequence[int] = ()  # the terms that a table leaves out
    n_dropped: float = 0.0  # observations in absorbed levels whose outcomes are all alike

    @cached_property
    def predicted(self) -> Rows:
        """The rows with their linear predictors as offsets."""
        return self.rows.map(self.fitted.predicted)

    @cached_property
    def spread(self) -> Spread:
        rows = self.rows if self.fitted.loss.is_least_squares else self.predicted
        return spread(rows, self.fitted, self.information, self.dispersion)

    @property
    def objective(self) -> float:
        theta = self.fitted.theta
        return self.information.value + np.vdot(theta, self.fitted.quadratic.times(theta)) / 2

    @cached_property
    def pinned(self) -> Information:
        """The information of the rows that are not separated. Its null space is what cannot be estimated."""
        return self._of_columns_alone(True) if self.is_separated else self.information

    @cached_property
    def dependencies(self) -> Array:
        """The directions that change no row's predictor."""
        return (self._of_columns_alone(False) if self.is_separated else self.information).null

    def _of_columns_alone(self, drops_separated: bool) -> Information:
        """With equal weights, which no tail has driven to zero."""
        fitted = self.fitted
        blank = replace(fitted, coef=0 * fitted.coef, intercept=0 * fitted.intercept)
        step = blank.moved_by(self.information.step)

        def alike(block: Observations) -> Observations:
            counted = np.ones(block.n_rows) if block.weights is None else np.sign(block.weights)
            is_out = _separated(block, fitted, step) & drops_separated
            if fitted.is_softmax:
                return Observations(block.design, block.y, counted, -FAR * is_out)
            return Observations(block.design, np.zeros(block.n_rows), counted * ~is_out[:, 0])

        loss = fitted.loss if fitted.is_softmax else Loss.named("gaussian")
        # Softmax's QR mixes the columns, and would leave rounding where a class has no rows.
        return information(
            self.rows.map(alike), replace(blank, loss=loss), np.inf if fitted.is_softmax else None
        )

    def is_at_optimum(self, tol: float) -> bool:
        """Whether a Newton step would gain no more than a fit to `tol` may leave.

        On other rows from the same source, it would move each coefficient by more than its standard error.
        """
        at_fit, count = self.information, self.spread.n_observations
        decrement = -kernels.inner(at_fit.step, at_fit.gradient)
        objective = abs(self.objective)
        dispersion = 2 * objective / min(count, self.rows.n_rows)
        if self.is_separated:  # the loss may be on its way to zero
            dispersion = max(dispersion, self.rows.total_weight() / self.rows.n_rows)
        excess = decrement - min(max(10 * tol * objective, CONVERGED * dispersion), dispersion)
        return (
            excess <= 0 or excess <= self._rounding_of_predictors() + LOSS_ROUNDING * self._cancelling_terms()
        )

    def _rounding_of_predictors(self) -> float:
        """The decrement that it can cause."""
        fitted = self.fitted
        sizes = self.information.sizes.reshape(-1, len(fitted.ridge)).max(axis=0)
        lengths = sizes + sizes[0] * abs(np.append(0, fitted.centre))
        size = kernels.inner(lengths, abs(fitted.theta).max(axis=1))
        return (PREDICTOR_ROUNDING * (size + sizes[0] * fitted.loss.has_flat_tail)) ** 2

    def _cancelling_terms(self) -> float:
        """The size of the terms whose difference is the loss. A perfect fit leaves only their rounding."""
        loss = self.fitted.loss
        if not loss.is_fused:
            return self.rows.total_weight() + self._scaled_squares()
        return 0.0 if loss.has_units or loss.has_classes else self._scaled_squares()

    def _scaled_squares(self) -> float:
        family = self.fitted.loss.family
        low, high = family.mean_bounds

        def of_block(block: Observations) -> float:
            y = block.y
            with np.errstate(all="ignore"):
                return block.weighted_sum(np.where((y > low) & (y < high), y**2 / family.variance(y), 0))

        return self.rows.fold(of_block)


def _separated(block: Observations, fitted: Fitted, step: Fitted) -> Array:
    """By row and output: whether Newton's step sends it further down a tail, or it is already at the end."""
    moves = block.design.predictor(step.coef, step.intercept)
    terms = fitted.terms(fitted.predicted(block))
    if not fitted.is_softmax:
        return (abs(moves) > RUNNING_OFF) | (terms.expected[:, None] < VANISHED)
    moves -= np.take_along_axis(moves, block.y.astype(np.intp)[:, None], 1)
    return (moves < -RUNNING_OFF) | (terms.mean < VANISHED)
