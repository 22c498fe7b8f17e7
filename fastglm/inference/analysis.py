"""What a summary and diagnostics both start from, once the rows are known to be those of the fit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.inference.fitted import Fitted
from fastglm.inference.information import Information, squares_problem
from fastglm.inference.likelihood import Spread, spread

RUNNING_OFF = 0.01  # a move of a predictor that no converged fit has left to make
CONVERGED = 1e-4  # the decrement, in dispersions, that is a hundredth of a standard error
PREDICTOR_ROUNDING, LOSS_ROUNDING = 1e-12, 1e-13  # relative to the terms that are summed


@dataclass
class Analysis:
    rows: Rows
    fitted: Fitted
    information: Information
    dispersion: str | float | None  # see `spread`
    separating: Array | None  # the design columns whose coefficients have no finite optimum

    @cached_property
    def predicted(self) -> Rows:
        """The rows with their linear predictors as offsets."""
        return self.rows.map(self.fitted.predicted)

    @cached_property
    def spread(self) -> Spread:
        rows = self.rows if self.fitted.loss.is_least_squares else self.predicted
        return spread(rows, self.fitted, self.information, self.dispersion)

    def is_running_off(self) -> bool:
        """Whether Newton's step still moves some predictor a long way, as it does under separation."""
        return squares_problem(self.rows, self.fitted).largest_move(self.information.step) > RUNNING_OFF

    def is_at_optimum(self, tol: float) -> bool:
        """Whether a Newton step would gain no more than a fit to `tol` may leave.

        On other rows from the same source, it would move each coefficient by more than its standard error.
        """
        at_fit, fitted, count = self.information, self.fitted, self.spread.n_observations
        decrement = -kernels.inner(at_fit.step, at_fit.gradient)
        objective = at_fit.value + np.einsum("j,jk,jk", fitted.ridge, fitted.theta, fitted.theta) / 2
        dispersion = 2 * (objective := abs(objective)) / min(count, self.rows.n_rows)
        if self.separating is not None:  # the loss may be on its way to zero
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
