"""What a summary and diagnostics both start from, once the rows are known to be those of the fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.families import Loss
from fastglm.inference.deviance import Spread, spread
from fastglm.inference.fitted import Fitted
from fastglm.inference.information import Information, information
from fastglm.inference.sandwich import LEVERAGE_POWERS
from fastglm.inputs.checks import check_choice, check_flag, check_number
from fastglm.model import FittedModel, Optimum
from fastglm.solvers.smooth.separation import FAR

RUNNING_OFF = 0.01  # a move of a predictor that no converged fit has left to make
VANISHED = 1e-9  # a curvature at the end of a tail
CONVERGED = 1e-4  # the decrement, in dispersions, that is a hundredth of a standard error
PREDICTOR_ROUNDING, LOSS_ROUNDING = 1e-12, 1e-13  # relative to the terms that are summed


class Options(NamedTuple):
    """The arguments that every table shares: see `summary`."""

    weight_type: str | None
    dispersion: str | float | None
    target: Any = None  # in an `Analysis`, its index among the models that were fitted side by side
    cov_type: str = "nonrobust"
    groups: Any = None
    use_t: bool | None = None
    absorbed: Sequence[int] = ()  # the terms that a summary leaves out
    reuses_root: bool = False  # whether what the fit has kept of the information may serve

    def checked(self) -> "Options":
        check_choice("weight_type", self.weight_type, ("frequency", "precision", None))
        check_choice("cov_type", self.cov_type, ("nonrobust", *LEVERAGE_POWERS, "cluster"))
        if (self.cov_type == "cluster") != (self.groups is not None):
            raise ValueError("cov_type='cluster' and groups, a label for each row, must be given together.")
        if self.use_t is not None:
            check_flag("use_t", self.use_t)
        if isinstance(self.dispersion, str):
            check_choice("dispersion", self.dispersion, ("pearson", "deviance"))
        elif self.dispersion is not None:
            return self._replace(dispersion=check_number("dispersion", self.dispersion, 0, above=True))
        return self


@dataclass
class Analysis:
    model: FittedModel
    rows: Rows
    fitted: Fitted
    information: Information
    options: Options
    has_weights: bool
    n_dropped: float = 0.0  # observations in absorbed levels whose outcomes are all alike

    @property
    def optimum(self) -> Optimum:
        assert self.model.optimum
        return self.model.optimum

    @property
    def is_separated(self) -> bool:
        """Whether some coefficients have no finite optimum."""
        return self.optimum.separating is not None

    @cached_property
    def predicted(self) -> Rows:
        """The rows with their linear predictors as offsets."""
        return self.rows.map(self.fitted.predicted)

    @cached_property
    def spread(self) -> Spread:
        rows = self.rows if self.fitted.loss.is_least_squares else self.predicted
        return spread(rows, self.fitted, self.information, self.options.dispersion)

    @property
    def objective(self) -> float:
        theta = self.fitted.theta.ravel()
        return self.information.value + kernels.inner(theta, self.fitted.quadratic.times(theta)) / 2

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
            counted = np.sign(block.weight_of_each())
            is_out = _separated(block, fitted, step) & drops_separated
            if fitted.is_softmax:
                return Observations(block.design, block.y, counted, -FAR * is_out)
            return Observations(block.design, np.zeros(block.n_rows), counted * ~is_out[:, 0])

        loss = fitted.loss if fitted.is_softmax else Loss.named("gaussian")
        # Softmax's QR mixes the columns, and would leave rounding where a class has no rows.
        safe_condition = np.inf if fitted.is_softmax else None
        return information(self.rows.map(alike), replace(blank, loss=loss), safe_condition)

    def is_at_optimum(self) -> bool:
        """Whether a Newton step would gain no more than the fit's `tol` may leave.

        On other rows from the same source, it would move each coefficient by more than its standard error.
        """
        at_fit, count = self.information, self.spread.n_observations
        decrement = -kernels.inner(at_fit.step, at_fit.gradient)
        objective = abs(self.objective)
        dispersion = 2 * objective / min(count, self.rows.n_rows)
        if self.is_separated:  # the loss may be on its way to zero
            dispersion = max(dispersion, self.rows.total_weight() / self.rows.n_rows)
        excess = decrement - min(max(10 * self.optimum.tol * objective, CONVERGED * dispersion), dispersion)
        return excess <= 0 or excess <= self._rounding()

    def _rounding(self) -> float:
        """The decrement that rounding can cause: of the predictors, and of terms that cancel in the loss."""
        fitted, loss = self.fitted, self.fitted.loss
        sizes = self.information.sizes.reshape(-1, len(fitted.ridge)).max(axis=0)
        lengths = sizes + sizes[0] * abs(np.append(0, fitted.centre))
        size = kernels.inner(lengths, abs(fitted.theta).max(axis=1))
        of_predictors = (PREDICTOR_ROUNDING * (size + sizes[0] * loss.has_flat_tail)) ** 2
        if loss.is_fused and (loss.has_units or loss.has_classes):  # their losses have no such terms
            return of_predictors
        low, high = loss.family.mean_bounds

        def scaled_squares(block: Observations) -> float:
            y = block.y
            with np.errstate(all="ignore"):
                return block.weighted_sum(np.where((y > low) & (y < high), y**2 / loss.family.variance(y), 0))

        cancelling = self.rows.fold(scaled_squares) + (0.0 if loss.is_fused else self.rows.total_weight())
        return of_predictors + LOSS_ROUNDING * cancelling


def _separated(block: Observations, fitted: Fitted, step: Fitted) -> Array:
    """By row and output: whether Newton's step sends it further down a tail, or it is already at the end."""
    moves = block.design.predictor(step.coef, step.intercept)
    terms = fitted.terms(fitted.predicted(block))
    if not fitted.is_softmax:
        return (abs(moves) > RUNNING_OFF) | (terms.expected[:, None] < VANISHED)
    moves -= np.take_along_axis(moves, block.y.astype(np.intp)[:, None], 1)
    return (moves < -RUNNING_OFF) | (terms.mean < VANISHED)
