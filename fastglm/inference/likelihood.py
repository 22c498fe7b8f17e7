"""Deviance, Pearson's statistic, dispersion and log-likelihood."""

import operator
from collections.abc import Callable
from math import nan
from typing import Any, NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Result, Rows, counted_rows
from fastglm.families import LINKS
from fastglm.inference import softmax
from fastglm.inference.fitted import Fitted
from fastglm.inference.information import Information
from fastglm.solvers.problem import Problem
from fastglm.solvers.smooth.lbfgs import Settings
from fastglm.solvers.smooth.newton import fit_smooth


class Spread(NamedTuple):
    """How far the observations lie from the fit."""

    n_observations: float
    df_residual: float
    deviance: float
    pearson_chi2: float
    dispersion: float
    is_estimated: bool


def spread(
    predicted: Rows, fitted: Fitted, information: Information, dispersion: str | float | None
) -> Spread:
    """`dispersion` is a known value, "pearson", "deviance", or `None` for what the family implies.

    Least squares needs no predictions here, so it may pass the plain rows.
    """
    family = fitted.loss.family
    count, saturated, pearson = predicted.fold(lambda block: _spread_sums(block, fitted))
    df, deviance = count - information.rank, max(2 * (information.value - saturated), 0)
    if fitted.loss.is_least_squares:
        pearson = deviance
    if dispersion is None and not family.has_dispersion:
        dispersion = 1.0
    if isinstance(dispersion, float):
        return Spread(count, df, deviance, pearson, dispersion, False)
    if df <= 1e-9:
        estimate = nan
    elif dispersion is None and not family.has_variance:
        estimate = _huber_dispersion(predicted, fitted, information.rank / count) / df
    else:
        estimate = (deviance if dispersion == "deviance" else pearson) / (df * fitted.n_runs)
    return Spread(count, df, deviance, pearson, estimate, True)


def _spread_sums(block: Observations, fitted: Fitted) -> Array:
    saturated = fitted.loss.saturated_sum(block.y, block.weights)
    pearson = 0.0 if fitted.loss.is_least_squares else block.weighted_sum(pearson_squares(block, fitted))
    return np.array([fitted.count(block), saturated, pearson])


def pearson_squares(predicted: Observations, fitted: Fitted) -> Array:
    """(y - mean)² / variance(mean), in a form that stays accurate where the mean rounds to a bound."""
    if fitted.is_softmax:
        return (softmax.pearson_residuals(predicted) ** 2).sum(axis=1)
    _, _, slope, _, expected, _ = fitted.terms(predicted, fitted.loss.for_information)
    slope *= slope
    slope /= np.maximum(expected, 1e-300, out=expected)
    return slope


def _huber_dispersion(predicted: Rows, fitted: Fitted, parameters_a_row: float) -> float:
    """The sum of the squared slopes, scaled as in Huber's small-sample covariance of an M-estimate."""

    def sums(block: Observations) -> Array:
        terms = fitted.loss.family.terms(block.y, fitted.terms(block).mean, LINKS["identity"])
        slopes, curvatures = np.nan_to_num([terms.slope, terms.observed])
        copies = _copies(block, fitted) * (fitted.shares(block) > 0)
        moments = [np.sum(copies * curvatures**power) for power in range(3)]
        return np.array([block.weighted_sum(slopes**2), *moments])

    squares, count, first, second = predicted.fold(sums)
    mean, variance = first / count, second / count - (first / count) ** 2
    return (1 + parameters_a_row * variance / mean**2) ** 2 * squares / mean**2 if mean > 0 else nan


def _copies(block: Observations, fitted: Fitted) -> Array | float:
    """How many observations each row stands for."""
    return 1.0 if block.weights is None or fitted.precision_weights else block.weights


def log_likelihood(rows: Rows, fitted: Fitted, spread: Spread) -> float:
    """That of a perfect fit, less the scaled deviance over two. NaN where the family has no density."""
    family, dispersion = fitted.loss.family, spread.dispersion
    if not family.has_dispersion:
        dispersion = 1.0
    elif fitted.loss.is_least_squares and spread.is_estimated:
        dispersion = spread.deviance / spread.n_observations  # its maximum-likelihood value
    if not dispersion > 0:
        return np.inf if dispersion == 0 and family.has_variance else nan
    perfect = rows.fold(lambda block: _perfect_likelihood(block, fitted, dispersion))
    return perfect - spread.deviance / (2 * dispersion)


def _perfect_likelihood(block: Observations, fitted: Fitted, dispersion: float) -> float:
    """The log-likelihood with each mean at its y."""
    if (counted := counted_rows(block.weights)) is not None:
        block = block.take(counted)
    densities = fitted.loss.peak_log_density(block.y, dispersion / fitted.precisions(block))
    return np.sum(_copies(block, fitted) * densities)


def null_deviance(rows: Rows, fitted: Fitted, information: Information, deviance: float) -> float:
    """The deviance of an intercept and the offset. Least squares through the origin gets no intercept."""
    has_intercept = information.has_constant or not fitted.loss.is_least_squares
    problem = Problem.of(_WithoutColumns(rows), fitted.loss, 0.0, has_intercept)
    theta = problem.null_start()
    if not fitted.loss.is_least_squares:
        point, second = problem.evaluate(theta, kernels.DIAGONAL)
        if kernels.inner(point.gradient, point.gradient) <= 1e-14 * point.value * second[0]:
            return deviance + 2 * (point.value - information.value)
        theta = fit_smooth(problem, Settings(), theta).intercept
    return deviance + 2 * (problem.evaluate(theta)[0].value - information.value)


class _WithoutColumns(Rows):
    """The targets, weights and offsets of other rows."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self.n_rows, self.n_columns = rows, rows.n_rows, 0

    def fold(
        self, compute: Callable[[Observations], Result], combine: Callable[[Any, Any], Any] = operator.add
    ) -> Result:
        return self.rows.fold(lambda block: compute(_bare(block)), combine)

    def map(self, change: Callable[[Observations], Observations]) -> Rows:
        return _WithoutColumns(self.rows.map(change))

    def sample(self, count: int) -> Observations:
        return _bare(self.rows.sample(count))

    def centre(self) -> Array:
        return np.zeros(0)

    def pass_cost(self, n_outputs: int, order: int) -> float:
        return 6.0 * self.n_rows * n_outputs

    def total_weight(self) -> float:
        return self.rows.total_weight()


def _bare(block: Observations) -> Observations:
    return Observations(Design(np.empty((block.n_rows, 0))), block.y, block.weights, block.offset)
