"""The deviance of a model, and of the baseline that has only an intercept."""

from dataclasses import dataclass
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


@dataclass(slots=True)
class Target:
    """One column of y, under a loss."""

    loss: Loss
    y: Array
    weights: Array | None

    def deviance(self, z: Array) -> float:
        """The weighted sum of the unit deviances at the linear predictors z."""
        if self.loss.is_least_squares:
            return self._deviations(z, 0)[1]
        problem = Problem.of(self._rows(z), self.loss, 0.0, True)
        return self._deviance_of(problem.evaluate(np.zeros(problem.size))[0].value)

    def null_deviance(self, offset: Array | None) -> float:
        """The deviance of the best model that has only an intercept and the offset."""
        y, weights = self.y, self.weights
        if offset is None and y[0] == y[-1] and np.ptp(y) == 0:
            return 0.0
        if self.loss.is_least_squares:
            row, total = (0, len(y)) if weights is None else (weights.argmax(), weights.sum())
            level = y[row] - (0 if offset is None else offset[row])  # so that a constant leaves exactly 0
            return self._deviations(offset, level + self._deviations(offset, level)[0] / total)[1]
        return self._deviance_of(null_loss(self._rows(offset), self.loss))

    def _deviations(self, z: Array | None, shift: float) -> list[float]:
        """The weighted sums of y - z - shift, and of its square."""
        kernel = partial(kernels.add_deviations, self.y, z, shift, self.weights)
        return sum_rows(kernel, 2, len(self.y), 0.4).tolist()

    def _rows(self, offset: Array | None) -> Observations:
        return Observations(Design(np.empty((len(self.y), 0))), self.y, self.weights, offset)

    def _deviance_of(self, loss: float) -> float:
        return 2 * (loss - self.loss.saturated_sum(self.y, self.weights))


def null_loss(rows: Rows, loss: Loss, has_intercept: bool = True) -> float:
    """The least summed loss of an intercept and the offset."""
    problem = Problem.of(rows.map(selector(np.zeros(0, int))), loss, 0.0, has_intercept)
    point, second = problem.evaluate(problem.null_start(), kernels.DIAGONAL)
    if kernels.inner(point.gradient, point.gradient) <= LEVEL * point.value * second[0]:
        return point.value
    return problem.evaluate(fit_smooth(problem, Settings(), point.theta).intercept)[0].value


def explained_deviance(loss: Loss, y: Array, z: Array, weights: Array | None, offset: Array | None) -> float:
    """D², averaged over the columns of y and z. A constant target scores 1 if it is predicted, else 0."""
    scores = []
    for k in range(y.shape[1]):
        target = Target(loss, np.ascontiguousarray(y[:, k]), weights)
        left = target.deviance(np.ascontiguousarray(z[:, k]))
        whole = target.null_deviance(None if offset is None else offset.reshape(y.shape)[:, k].copy())
        scores.append(1 - left / whole if whole > 0 else float(left == 0))
    return sum(scores) / len(scores)
