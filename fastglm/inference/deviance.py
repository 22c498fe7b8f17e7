"""The deviance of a model and of its baseline; Pearson's statistic, dispersion and log-likelihood."""

from functools import partial
from math import nan
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import sum_rows
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import selector
from fastglm.families import LINKS, Loss
from fastglm.families.base import Terms
from fastglm.inference.fitted import TINY, Fitted, squared_lengths
from fastglm.inference.information import Information
from fastglm.solvers.linalg.qr import pieces
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Settings
from fastglm.solvers.smooth.newton import fit_smooth

NO_FREEDOM = 1e-9  # residual degrees of freedom that are only rounding
LEVEL = 1e-14  # a Newton decrement, beside the loss, that is only rounding


class Spread(NamedTuple):
    """How far the observations lie from the fit."""

    n_observations: float
    df_residual: float
    deviance: float
    pearson_chi2: float
    dispersion: float
    is_estimated: bool
    curvature: float = 1.0  # the mean of an M-estimator's loss, which scales its deviance

    @property
    def has_freedom(self) -> bool:
        return self.df_residual > NO_FREEDOM


def spread(
    predicted: Rows, fitted: Fitted, information: Information, dispersion: str | float | None
) -> Spread:
    """`dispersion` is a known value, "pearson", "deviance", or `None` for what the family implies.

    Least squares needs no predictions here, so it may pass the plain rows.
    """
    family = fitted.loss.family

    def sums(block: Observations) -> Array:
        runs = () if fitted.loss.is_least_squares else pieces(block, len(Terms._fields) * fitted.n_runs)
        pearson = sum(run.weighted_sum(pearson_squares(run, fitted)) for run in runs)
        return np.array([fitted.count(block), fitted.loss.saturated_sum(block.y, block.weights), pearson])

    count, saturated, pearson = predicted.fold(sums)
    df, deviance = count - information.rank, max(2 * (information.value - saturated), 0)
    if fitted.loss.is_least_squares:
        pearson = deviance
    if dispersion is None and not family.has_dispersion:
        dispersion = 1.0
    if isinstance(dispersion, float):
        return Spread(count, df, deviance, pearson, dispersion, False)
    curvature = 1.0
    if df <= NO_FREEDOM:
        estimate = nan
    elif dispersion is None and not family.has_variance:
        squares, curvature = _huber_squares(predicted, fitted, information.rank / count)
        estimate = squares / df
    else:
        estimate = (deviance if dispersion == "deviance" else pearson) / (df * fitted.n_runs)
    return Spread(count, df, deviance, pearson, estimate, True, curvature)


def pearson_residuals(terms: Terms) -> Array:
    """Under softmax, with a column for each class."""
    return -terms.slope / np.sqrt(np.maximum(terms.mean, TINY))


def pearson_squares(predicted: Observations, fitted: Fitted) -> Array:
    """(y - mean)² / variance(mean), in a form that stays accurate where the mean rounds to a bound."""
    if fitted.is_softmax:
        return squared_lengths(pearson_residuals(fitted.terms(predicted)))
    terms = fitted.terms(predicted, fitted.loss.for_information)
    return terms.slope**2 / np.maximum(terms.expected, TINY)


def _huber_squares(predicted: Rows, fitted: Fitted, parameters_a_row: float) -> tuple[float, float]:
    """The sum of the squared slopes, scaled as in Huber's small-sample covariance; and the mean curvature."""

    def sums(block: Observations) -> Array:
        terms = fitted.loss.family.terms(block.y, fitted.terms(block).mean, LINKS["identity"])
        slopes, curvatures = np.nan_to_num([terms.slope, terms.observed])
        copies = fitted.copies(block) * (fitted.shares(block) > 0)
        moments = [np.sum(copies * curvatures**power) for power in range(3)]
        return np.array([block.weighted_sum(slopes**2), *moments])

    squares, count, first, second = predicted.fold(sums)
    mean, variance = first / count, second / count - (first / count) ** 2
    return ((1 + parameters_a_row * variance / mean**2) ** 2 * squares / mean**2 if mean > 0 else nan), mean


def log_likelihood(rows: Rows, fitted: Fitted, spread: Spread) -> float:
    """That of a perfect fit, less the scaled deviance over two. NaN where the family has no density."""
    family, dispersion = fitted.loss.family, spread.dispersion
    if not family.has_dispersion:
        dispersion = 1.0
    elif fitted.loss.is_least_squares and spread.is_estimated:
        dispersion = spread.deviance / spread.n_observations  # its maximum-likelihood value
    if not dispersion > 0:
        return np.inf if dispersion == 0 and family.has_variance else nan

    def at_perfect_fit(block: Observations) -> float:
        densities = fitted.loss.peak_log_density(block.y, dispersion / fitted.precisions(block))
        return block.n_rows * np.mean(fitted.copies(block) * densities) if block.n_rows else 0.0

    return rows.fold(lambda block: at_perfect_fit(block.counted())) - spread.deviance / (2 * dispersion)


def null_loss(rows: Rows, loss: Loss, has_intercept: bool = True) -> float:
    """The least summed loss of an intercept and the offset."""
    problem = Problem.of(rows.map(selector(np.zeros(0, int))), loss, 0.0, has_intercept)
    point, second = problem.evaluate(problem.null_start(), kernels.DIAGONAL)
    if kernels.inner(point.gradient, point.gradient) <= LEVEL * point.value * second[0]:
        return point.value
    return problem.evaluate(fit_smooth(problem, Settings(), point.theta).intercept)[0].value


def explained_deviance(loss: Loss, y: Array, z: Array, weights: Array | None, offset: Array | None) -> float:
    """D², averaged over the columns of y and z. A constant target scores 1 if it is predicted, else 0."""
    scores, no_columns = [], Design(np.empty((len(y), 0)))
    for k in range(y.shape[1]):
        own = None if offset is None else offset.reshape(y.shape)[:, k].copy()
        rows = Observations(no_columns, np.ascontiguousarray(y[:, k]), weights, own)
        left, whole = _deviances(loss, rows, np.ascontiguousarray(z[:, k]))
        scores.append(1 - left / whole if whole > 0 else float(left == 0))
    return sum(scores) / len(scores)


def _deviances(loss: Loss, rows: Observations, z: Array) -> tuple[float, float]:
    """At the linear predictors z, and of the best model that has only an intercept and the offset."""
    y, weights, offset = rows.y, rows.weights, rows.offset
    if not loss.is_least_squares:
        left = Problem.of(rows.with_targets(y, z), loss, 0.0, True).evaluate(np.zeros(1))[0].value
        is_constant = offset is None and y[0] == y[-1] and np.ptp(y) == 0
        saturated = loss.saturated_sum(y, weights)
        return 2 * (left - saturated), 0.0 if is_constant else 2 * (null_loss(rows, loss) - saturated)

    def deviations(z: Array | None, shift: float) -> list[float]:
        """The weighted sums of y - z - shift, and of its square."""
        return sum_rows(partial(kernels.add_deviations, y, z, shift, weights), 2, len(y), 0.4).tolist()

    row = 0 if weights is None else weights.argmax()
    level = y[row] - (0 if offset is None else offset[row])  # so that a constant leaves exactly 0
    level += deviations(offset, level)[0] / rows.total_weight()
    return deviations(z, 0)[1], deviations(offset, level)[1]
