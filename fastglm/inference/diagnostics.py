"""Residuals, leverage and influence of each training row."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.inference.analysis import Analysis
from fastglm.inference.deviance import Spread, pearson_residuals, pearson_squares
from fastglm.inference.fitted import Fitted
from fastglm.inference.information import Information
from fastglm.inference.report import make_frame
from fastglm.inference.sandwich import inflation, leverage, softmax_influence
from fastglm.solvers.linalg.qr import pieces


@dataclass(frozen=True)
class Diagnostics:
    """A value for each training row. Where a weight counts copies, they are those of one copy.

    For softmax, `fitted`, `response` and `pearson` have a column for each class, and the deviance and
    studentised residuals are lengths, which have no sign.

    Attributes
    ----------
    fitted : ndarray
        The predicted mean.
    response, pearson, deviance : ndarray
        `y - fitted`; that over the root of the family's variance; and the signed root of the unit deviance.
    leverage : ndarray
        The diagonal of the hat matrix.
    studentized : ndarray
        `pearson / sqrt(dispersion * (1 - leverage))`. NaN where the leverage is 1, as are the next two.
    studentized_external : ndarray
        The residual against a fit without the row: exact for least squares, and else to first order.
    cooks_distance : ndarray
        How far the coefficients move when the row is left out, in standard errors squared per coefficient.
    """

    fitted: Array
    response: Array
    pearson: Array
    deviance: Array
    leverage: Array
    studentized: Array
    studentized_external: Array
    cooks_distance: Array

    def to_frame(self, backend: str = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" frame. A value for each class becomes `fitted[0]` and so on."""
        columns: dict[str, Array] = {}
        for name, values in vars(self).items():
            names = [name] if values.ndim == 1 else [f"{name}[{k}]" for k in range(values.shape[1])]
            columns |= zip(names, np.atleast_2d(values.T), strict=True)
        return make_frame(columns, backend)


def diagnose(analysis: Analysis) -> Diagnostics:
    fitted, width = analysis.fitted, len(analysis.information.root) * analysis.fitted.loss.n_outputs
    own = partial(_of_block, fitted, analysis.information, analysis.spread)
    parts = analysis.predicted.fold(lambda b: list(map(own, pieces(b, width) if fitted.is_softmax else [b])))
    return Diagnostics(*(parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))))


def _of_block(fitted: Fitted, at_fit: Information, spread: Spread, block: Observations) -> list[Array]:
    """The fields of `Diagnostics`. Under softmax a row's terms add up over its several leverages."""
    terms, precisions = fitted.terms(block), fitted.precisions(block) * np.ones(block.n_rows)
    deviance = np.sqrt(precisions * 2 * (terms.loss - fitted.loss.saturated(block.y)).clip(0))
    if fitted.is_softmax:
        response, pearson = -terms.slope, pearson_residuals(terms) * np.sqrt(precisions)[:, None]
        leverages, residuals, _ = softmax_influence(block, fitted, at_fit.root)
        leverages, squares = leverages.T, precisions * residuals.T**2
    else:
        response, leverages = block.y - terms.mean, leverage(block, fitted, at_fit.root)[None]
        squares = precisions * pearson_squares(block, fitted)
        pearson, deviance = np.copysign(np.sqrt(squares), response), np.copysign(deviance, response)
    gain = inflation(leverages, 1)  # 1 / (1 - h), for the leverage h
    gain[gain == 0] = np.nan
    falls = squares * gain  # of Pearson's statistic, without the row
    fall, dispersion, df = falls.sum(axis=0), spread.dispersion, spread.df_residual
    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit leaves 0 / 0
        without = np.maximum(dispersion * df - fall, 0) / (df - 1) if spread.is_estimated else dispersion
        internal = np.copysign(np.sqrt(fall / dispersion), deviance)
        external = np.copysign(np.sqrt((deviance**2 + (falls * leverages).sum(axis=0)) / without), deviance)
        cooks = (falls * leverages * gain).sum(axis=0) / (dispersion * at_fit.rank)
    return [terms.mean.copy(), response, pearson, deviance, leverages.sum(axis=0), internal, external, cooks]
