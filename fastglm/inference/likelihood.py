"""Deviance, Pearson's statistic, dispersion and log-likelihood."""

import operator
from collections.abc import Callable
from math import log, nan, pi
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaln, gammaln, log_wright_bessel, xlogy

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Result, Rows
from fastglm.families import FAMILIES, Binomial, Family, Huber, NegativeBinomial, Softmax, Tweedie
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


def has_free_dispersion(family: Family) -> bool:
    return isinstance(family, (Tweedie, Huber)) and family != FAMILIES["poisson"]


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
    if dispersion is None and not has_free_dispersion(family):
        dispersion = 1.0
    if isinstance(dispersion, float):
        return Spread(count, df, deviance, pearson, dispersion, False)
    if df <= 1e-9:
        estimate = nan
    elif dispersion is None and isinstance(family, Huber):
        estimate = _huber_dispersion(predicted, fitted, information.rank / count) / df
    else:
        estimate = (deviance if dispersion == "deviance" else pearson) / (
            df * max(fitted.loss.n_outputs - 1, 1)
        )
    return Spread(count, df, deviance, pearson, estimate, True)


def _spread_sums(block: Observations, fitted: Fitted) -> Array:
    saturated = 0.0
    if isinstance(fitted.loss.family, Binomial) and len(shares := _fractions(block.y)):
        some = _targets(block, shares)
        saturated = some.weighted_sum(fitted.loss.saturated(some.y))
    pearson = 0.0 if fitted.loss.is_least_squares else block.weighted_sum(pearson_squares(block, fitted))
    return np.array([fitted.count(block), saturated, pearson])


def _fractions(y: Array) -> Array:
    return np.flatnonzero((y > 0) & (y < 1))


def _targets(block: Observations, rows: Array) -> Observations:
    """The targets and weights of some rows."""
    weights = None if block.weights is None else block.weights[rows]
    return Observations(Design(np.empty((len(rows), 0))), block.y[rows], weights)


def pearson_squares(predicted: Observations, fitted: Fitted) -> Array:
    """(y - mean)² / variance(mean), in a form that stays accurate where the mean rounds to a bound."""
    if fitted.is_softmax:
        return (softmax.pearson_residuals(predicted) ** 2).sum(axis=1)
    _, _, slope, _, expected, _ = fitted.terms(predicted, fitted.variance_loss)
    slope *= slope
    slope /= np.maximum(expected, 1e-300, out=expected)
    return slope


def _huber_dispersion(predicted: Rows, fitted: Fitted, parameters_a_row: float) -> float:
    """The sum of the clipped residuals' squares, scaled as in Huber's small-sample covariance."""
    delta = fitted.loss.family.shape

    def sums(block: Observations) -> Array:
        size = np.nan_to_num(abs(block.y - fitted.terms(block).mean))
        inliers = np.sum((size <= delta) * (fitted.shares(block) > 0) * _copies(block, fitted))
        return np.array([block.weighted_sum(np.minimum(size, delta) ** 2), inliers, fitted.count(block)])

    squares, inliers, count = predicted.fold(sums)
    share = inliers / count
    return (1 + parameters_a_row * (1 - share) / share) ** 2 * squares / share**2 if share else nan


def _copies(block: Observations, fitted: Fitted) -> Array:
    """How many observations each row stands for."""
    return np.ones(block.n_rows) if block.weights is None or fitted.precision_weights else block.weights


def log_likelihood(rows: Rows, fitted: Fitted, spread: Spread) -> float:
    """That of a perfect fit, less the scaled deviance over two. NaN where the family has no density."""
    family, dispersion = fitted.loss.family, spread.dispersion
    if not has_free_dispersion(family):
        dispersion = 1.0
    elif fitted.loss.is_least_squares and spread.is_estimated:
        dispersion = spread.deviance / spread.n_observations  # its maximum-likelihood value
    if isinstance(family, Huber) or not dispersion > 0:
        return np.inf if dispersion == 0 and not isinstance(family, Huber) else nan
    perfect = rows.fold(lambda block: _perfect_likelihood(block, fitted, dispersion))
    return perfect - spread.deviance / (2 * dispersion)


def _perfect_likelihood(block: Observations, fitted: Fitted, dispersion: float) -> float:
    """The log-likelihood with each mean at its y. A y at an end of its range is certain, and adds 0."""
    family, y = fitted.loss.family, block.y
    if isinstance(family, Softmax):
        return 0.0
    if family == FAMILIES["gaussian"] and not fitted.precision_weights:
        return -0.5 * log(2 * pi * dispersion) * block.total_weight()
    counted = y < 1 if isinstance(family, Binomial) else np.True_
    counted = counted & (y > family.bounds[0]) & (True if block.weights is None else block.weights > 0)
    some = block if counted.all() else _targets(block, np.flatnonzero(counted))
    y, precision = some.y, fitted.precisions(some)
    densities: Array | float
    if isinstance(family, Binomial):
        densities = -precision * fitted.loss.saturated(y)
        if fitted.precision_weights:  # the weight is the number of trials, in whichever order they came
            densities -= np.log1p(precision) + betaln(precision * y + 1, precision * (1 - y) + 1)
    elif isinstance(family, NegativeBinomial):
        theta = family.shape
        ways = -np.log(y) - betaln(y, theta)
        densities = precision * (ways - theta * np.log1p(y / theta) - y * np.log1p(theta / y))
    elif family.shape == 1:
        densities = precision * (xlogy(y, y) - y - gammaln(y + 1))
    else:
        densities = _tweedie_at_mean(family.shape, y, dispersion / precision)
    return np.sum(_copies(some, fitted) * densities)


def _tweedie_at_mean(power: float, y: Array, dispersion: Array | float) -> Array | float:
    """The log-density at y of the Tweedie distribution whose mean is y."""
    if power in (0, 3):
        return -0.5 * (np.log(2 * np.pi * dispersion) + (power * np.log(y) if power else 0))
    if power == 2:
        return _log_stirling_ratio(1 / dispersion) - 0.5 * np.log(2 * np.pi * dispersion) - np.log(y)
    if not 1 < power < 2:
        return nan
    # A Poisson number of Gamma amounts. Their mixture is Wright's function, which overflows for very many.
    shape, count = (2 - power) / (power - 1), y ** (2 - power) / (dispersion * (2 - power))
    log_argument = np.log(count) + shape * np.log(count * shape)
    densities = -0.5 * np.log(2 * np.pi * dispersion * y**power)
    densities += power * (power - 3) / (24 * (2 - power) * count)  # the saddle-point series
    few = (count < 1e3) & (log_argument < 700)
    exact = log_wright_bessel(shape, 0, np.exp(log_argument[few]))
    densities[few] = exact - np.log(y[few]) - count[few] * (1 + shape)
    return densities


def _log_stirling_ratio(k: Array | float) -> Array:
    """log(Stirling's approximation / Gamma(k)), by its series where the difference would cancel."""
    return np.where(k > 1e4, -1 / (12 * k), (k - 0.5) * np.log(k) - k + 0.5 * np.log(2 * np.pi) - gammaln(k))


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
