"""Residuals, leverage and influence of each training row."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.inference import softmax
from fastglm.inference.analysis import Analysis
from fastglm.inference.fitted import Fitted
from fastglm.inference.likelihood import Spread, pearson_squares
from fastglm.inference.report import make_frame
from fastglm.inference.sandwich import inflation, leverage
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
            columns |= (
                {name: values} if values.ndim == 1 else {f"{name}[{k}]": v for k, v in enumerate(values.T)}
            )
        return make_frame(columns, backend)


def diagnose(analysis: Analysis) -> Diagnostics:
    fitted, root, spread = analysis.fitted, analysis.information.root, analysis.spread
    rank = analysis.information.rank

    def of_block(block: Observations) -> list[Diagnostics]:
        if fitted.is_softmax:
            parts = pieces(block, len(root) * fitted.loss.n_outputs)
            return [_of_softmax(piece, fitted, root, spread, rank) for piece in parts]
        return [_of_one_output(block, fitted, root, spread, rank)]

    parts = analysis.predicted.fold(of_block)
    if len(parts) == 1:
        return parts[0]
    return Diagnostics(
        *(np.concatenate([getattr(p, field.name) for p in parts]) for field in fields(Diagnostics))
    )


def _of_one_output(
    block: Observations, fitted: Fitted, root: Array, spread: Spread, rank: float
) -> Diagnostics:
    terms, precisions = fitted.terms(block), fitted.precisions(block)
    response, leverages = block.y - terms.mean, leverage(block, fitted, root)
    pearson = np.copysign(np.sqrt(precisions * pearson_squares(block, fitted)), response)
    unit_deviance = 2 * (terms.loss - fitted.loss.saturated(block.y)).clip(0)
    deviance = np.copysign(np.sqrt(precisions * unit_deviance), response)
    gain = _undefined_at_one(inflation(leverages, 1))
    deleted = pearson**2 * gain
    influence = _influence(deviance, deleted, deleted * leverages, deleted * leverages * gain, spread, rank)
    return Diagnostics(terms.mean.copy(), response, pearson, deviance, leverages, *influence)


def _of_softmax(block: Observations, fitted: Fitted, root: Array, spread: Spread, rank: float) -> Diagnostics:
    terms, precisions = fitted.terms(block), fitted.precisions(block) * np.ones(block.n_rows)
    leverages, residuals, _ = softmax.influence(block, fitted, root)
    gain = _undefined_at_one(inflation(leverages, 1))
    deleted = precisions[:, None] * residuals**2 * gain
    sums = (part.sum(axis=1) for part in (deleted, deleted * leverages, deleted * leverages * gain))
    deviance = np.sqrt(2 * precisions * terms.loss)
    influence = _influence(deviance, next(sums), next(sums), next(sums), spread, rank)
    pearson = softmax.pearson_residuals(terms) * np.sqrt(precisions)[:, None]
    return Diagnostics(terms.mean, -terms.slope, pearson, deviance, leverages.sum(axis=1), *influence)


def _undefined_at_one(gain: Array) -> Array:
    return np.where(gain > 0, gain, np.nan)


def _influence(
    deviance: Array, deleted: Array, pull: Array, move: Array, spread: Spread, rank: float
) -> tuple[Array, Array, Array]:
    """Both studentised residuals and Cook's distance.

    With Pearson residual r and leverage h, `deleted` is r² / (1 - h), the fall in Pearson's statistic without
    the row; `pull` is h times that; and `move` is `pull / (1 - h)`.
    """
    dispersion, df = spread.dispersion, spread.df_residual
    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit leaves 0 / 0
        without = np.maximum(dispersion * df - deleted, 0) / (df - 1) if spread.is_estimated else dispersion
        return (
            np.copysign(np.sqrt(deleted / dispersion), deviance),
            np.copysign(np.sqrt((deviance**2 + pull) / without), deviance),
            move / (dispersion * rank),
        )
