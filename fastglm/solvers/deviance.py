"""The deviance of a model, and of the baseline that has only an intercept."""

from functools import partial

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import sum_rows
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


def _deviations(y: Array, z: Array | None, shift: float, weights: Array | None) -> list[float]:
    """The weighted sums of y - z - shift, and of its square."""
    return sum_rows(partial(kernels.add_deviations, y, z, shift, weights), 2, len(y), 0.4, None).tolist()


def deviance(loss: Loss, y: Array, z: Array, weights: Array | None) -> float:
    """The weighted sum of the unit deviances at the linear predictors z."""
    if loss.is_least_squares:
        return _deviations(y, z, 0, weights)[1]
    problem, saturated = _without_columns(loss, y, weights, z)
    return 2 * (problem.evaluate(np.zeros(problem.size))[0].value - saturated)


def null_deviance(loss: Loss, y: Array, weights: Array | None, offset: Array | None) -> float:
    """The deviance of the best model that has only an intercept and the offset."""
    if loss.is_least_squares:
        row, total = (0, len(y)) if weights is None else (weights.argmax(), weights.sum())
        level = y[row] - (0 if offset is None else offset[row])  # so that a constant y leaves exactly 0
        return _deviations(y, offset, level + _deviations(y, offset, level, weights)[0] / total, weights)[1]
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
        is_constant = shift is None and target[0] == target[-1] and np.ptp(target) == 0
        whole = 0.0 if is_constant else null_deviance(loss, target, weights, shift)
        scores.append(1 - left / whole if whole > 0 else float(left == 0))
    return sum(scores) / len(scores)
