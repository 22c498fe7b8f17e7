"""The deviance of a model, and of the baseline that has only an intercept."""

from functools import partial

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import sum_rows
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import selector
from fastglm.families import Loss
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Settings
from fastglm.solvers.smooth.newton import fit_smooth

LEVEL = 1e-14  # a Newton decrement, beside the loss, that is only rounding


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
