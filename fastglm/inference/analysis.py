"""What a summary and diagnostics both start from, once the rows are known to be those of the fit."""

from dataclasses import dataclass

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.inference.fitted import Fitted
from fastglm.inference.information import Information, information
from fastglm.inference.likelihood import Spread, spread


@dataclass
class Analysis:
    rows: Rows
    predicted: Rows  # with the linear predictors as offsets
    fitted: Fitted
    information: Information
    spread: Spread
    separating: Array | None  # the design columns whose coefficients have no finite optimum

    @classmethod
    def of(
        cls, rows: Rows, fitted: Fitted, dispersion: str | float | None, separating: Array | None
    ) -> "Analysis":
        predicted = rows.map(fitted.predicted)
        at_fit = information(rows, predicted, fitted)
        return cls(rows, predicted, fitted, at_fit, spread(predicted, fitted, at_fit, dispersion), separating)

    def is_at_optimum(self, tol: float) -> bool:
        """Whether a Newton step would gain no more than a fit to `tol` may leave.

        On other rows from the same source, it would move each coefficient by more than its standard error.
        """
        at_fit, fitted, count = self.information, self.fitted, self.spread.n_observations
        decrement = -kernels.inner(at_fit.step, at_fit.gradient)
        objective = at_fit.value + np.einsum("j,jk,jk", fitted.ridge, fitted.theta, fitted.theta) / 2
        dispersion = 2 * objective / min(count, self.rows.n_rows)
        if self.separating is not None:  # the loss may be on its way to zero
            dispersion = max(dispersion, self.rows.total_weight() / self.rows.n_rows)
        sizes = at_fit.sizes.reshape(-1, len(fitted.ridge)).max(axis=0)
        lengths = sizes + sizes[0] * abs(np.r_[0, fitted.centre])
        size = kernels.inner(lengths, abs(fitted.theta).max(axis=1))
        rounding = 1e-12 * (size + sizes[0] * (fitted.loss.link not in ("identity", "inverse")))
        return decrement <= np.clip(10 * tol * objective, 1e-4 * dispersion, dispersion) + rounding**2
