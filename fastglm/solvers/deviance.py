"""The deviance of a model, and of the baseline that has only an intercept."""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.families import Binomial, Loss
from fastglm.solvers.newton import fit_smooth
from fastglm.solvers.problem import Problem
from fastglm.solvers.quasi_newton import Settings


def _without_columns(
    loss: Loss, y: Array, weights: Array | None, offset: Array | None
) -> tuple[Problem, float]:
    """The problem of an intercept alone, and the loss of a perfect fit."""
    rows = Observations(Design(np.empty((len(y), 0))), y, weights, offset)
    saturated = rows.weighted_sum(loss.saturated(y)) if isinstance(loss.family, Binomial) else 0.0
    return Problem.of(rows, loss, 0.0, True, None), saturated


def _sum_of_squares(residuals: Array, weights: Array | None) -> float:
    return kernels.inner(residuals, residuals if weights is None else weights * residuals)


def deviance(loss: Loss, y: Array, z: Array, weights: Array | None) -> float:
    """The weighted sum of the unit deviances at the linear predictors z."""
    if loss.is_least_squares:
        return _sum_of_squares(y - z, weights)
    problem, saturated = _without_columns(loss, y, weights, z)
    return 2 * (problem.evaluate(np.zeros(problem.size))[0].value - saturated)


def null_deviance(loss: Loss, y: Array, weights: Array | None, offset: Array | None) -> float:
    """The deviance of the best model that has only an intercept and the offset."""
    if loss.is_least_squares:
        y = y if offset is None else y - offset
        return _sum_of_squares(y - np.average(y, weights=weights), weights)
    problem, saturated = _without_columns(loss, y, weights, offset)
    if offset is None and loss.family.bounds[0] == 0:
        theta = problem.null_start()
    else:
        theta = fit_smooth(problem, Settings()).intercept
    return 2 * (problem.evaluate(theta)[0].value - saturated)


def explained_deviance(loss: Loss, y: Array, z: Array, weights: Array | None, offset: Array | None) -> float:
    """D², averaged over the columns of y and z. A constant target scores 1 if it is predicted, else 0."""
    scores = []
    for k in range(y.shape[1]):
        target = np.ascontiguousarray(y[:, k])
        shift = None if offset is None else np.ascontiguousarray(offset.reshape(y.shape)[:, k])
        left = deviance(loss, target, np.ascontiguousarray(z[:, k]), weights)
        whole = 0.0 if shift is None and np.ptp(target) == 0 else null_deviance(loss, target, weights, shift)
        scores.append(1 - left / whole if whole > 0 else float(left == 0))
    return sum(scores) / len(scores)
