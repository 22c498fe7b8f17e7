"""Stochastic gradient descent, one dense row at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Slope = Callable[[Array, Array], Array]  # of a row's loss in its linear predictors z, given y and z


def squared_slope(y: Array, z: Array) -> Array:
    return z - y


def logistic_slope(y: Array, z: Array) -> Array:
    return (1 + np.tanh(z / 2)) / 2 - y


def softmax_slope(y: Array, z: Array) -> Array:
    chances = np.exp(z - z.max())
    return chances / chances.sum() - y


def soft(x: Array, threshold: float) -> Array:
    return x - np.clip(x, -threshold, threshold)


def textbook_sgd(
    X: Array, y: Array, slope: Slope, step: float, power_t: float = 0.0, l2: float = 0.0, epochs: int = 1
) -> tuple[Array, Array]:
    """The textbook rule, with a step of `step / t ** power_t`. Return the coefficients and the intercepts.

    y has a column for each output, such as an indicator of each class; the coefficients have a row for each.
    """
    y = y.reshape(len(X), -1)
    coef, intercept = np.zeros((y.shape[1], X.shape[1])), np.zeros(y.shape[1])
    for t in range(epochs * len(X)):
        x, rate = X[t % len(X)], step / (t + 1) ** power_t
        gradient = slope(y[t % len(X)], coef @ x + intercept)
        coef -= rate * (np.outer(gradient, x) + l2 * coef)
        intercept -= rate * gradient
    return coef, intercept


def unit_free_sgd(
    X: Array, y: Array, slope: Slope, l1: float = 0.0, l2: float = 0.0, epochs: int = 1
) -> tuple[Array, Array]:
    """The default rule, for the three slopes above. Return the last iterate, as `textbook_sgd` does.

    It is dual averaging: a weight is `soft(sums, threshold) / (scale + ridge)`. Gradients add to the sums,
    penalties to the threshold and the ridge, and the scale follows the column's variance. The rare columns
    of a wide table have a cheaper rule, which is not shown here.
    """
    y = y.reshape(len(X), -1)
    (n, p), n_outputs = X.shape, y.shape[1]
    columns = [Statistics() for _ in range(p)]
    sums, intercept = np.zeros((n_outputs, p)), y[0] * float(slope is squared_slope)
    centre, scale = np.zeros(p), np.full(p, np.inf)
    threshold = ridge = 0.0
    squares = count = curvature = breadth = step = intercept_rate = 1.0  # of recent rows
    tallied = nonzeros = next_tick = 0
    next_revision = 0.0

    def slowing(rows: float) -> float:
        return np.sqrt(1 + rows / (6 * breadth))

    def revise(j: int, at_once: bool) -> None:
        """Move a column's centre and scale, and keep the predictions."""
        column, old = columns[j], scale[j] + ridge
        if (column.rows < 8 and column.variance and not at_once) or not column.rows:
            return
        weight, share = soft(sums[:, j], threshold) / old, column.count / column.rows
        had_variance, shift = bool(column.variance), column.estimate(centre[j], at_once)
        if column.variance:
            scale[j] = column.variance * slowing(share * tallied)
            if at_once and had_variance:  # forget what far smaller values taught
                weight *= min(1, np.sqrt(8 * old / (scale[j] + ridge)))
            sums[:, j] = np.where(
                weight, weight * (scale[j] + ridge) + np.sign(weight) * threshold, sums[:, j]
            )
        intercept[:] += weight * shift
        centre[j] += shift

    for t in range(epochs * n):
        x, target, epoch = X[t % n], y[t % n], t // n
        if not epoch or t < 256:
            tallied, nonzeros = tallied + 1, nonzeros + int(np.count_nonzero(x))
            for j, column in enumerate(columns):
                if column.add(x[j], centre[j]):
                    revise(j, at_once=True)

        scaled = (x - centre) / (scale + ridge)
        z = soft(sums, threshold) @ scaled + intercept
        gradient, reach = slope(target, z), step * ((x - centre) @ scaled + intercept_rate)
        if slope is softmax_slope:  # no step may take z past the room that its row has
            miss = -gradient @ target
            gradient *= min(1, (2 + np.logaddexp.reduce(z) - z @ target) / 2 / (reach * miss + 1e-300))
            bend = miss**2 / (2 * n_outputs)
        else:
            room = abs(z - target) if slope is squared_slope else 2 + np.maximum(z * (1 - 2 * target), 0)
            bend = 1 if slope is squared_slope else gradient @ gradient
            gradient = np.clip(gradient, -room / reach, room / reach)
        sums -= step * np.outer(gradient, np.where(scale < np.inf, x - centre, 0))
        intercept -= step * intercept_rate * gradient
        threshold += step * l1
        squares, count = squares + min(bend, 4 * squares + curvature**2), count + 1

        if (rows := t + 1) >= next_tick:  # set the step for the next few rows, and apply their L2 penalty
            length, breadth = max(4 * (min(rows // 32, 128) // 4), 1), 1 + nonzeros / tallied
            if rows >= next_revision:
                for j in range(p):
                    revise(j, at_once=False)
                next_revision = rows + min(rows / 4, 1024)
            elif not epoch and rows > 256:
                for j, column in enumerate(columns):
                    if column.loud_count < column.count < 64:
                        revise(j, at_once=False)
            curvature, pace = max(np.sqrt(squares / count), 0.02), (1 - epoch / epochs) / np.sqrt(1 + epoch)
            step, intercept_rate = pace / (curvature * breadth), 1 / slowing(tallied)
            ridge, fading, next_tick = ridge + length * step * l2, rows / (rows + 3 * length), rows + length
            squares, count = squares * fading, count * fading
    coef = soft(sums, threshold) / (scale + ridge)
    return coef, intercept - coef @ centre


@dataclass
class Statistics:
    """Of one column about its centre. Outliers count little, and are forgotten if they came first."""

    rows: float = 0
    count: float = 0  # of the non-zeros
    total: float = 0.0
    squares: float = 0.0
    variance: float = 0.0  # for each non-zero
    loud_count: float = 0  # the count and the squares, when values were last as far out as is usual
    loud_squares: float = 0.0
    outliers: float = 0  # runs ahead of the count while outliers come often

    def add(self, x: float, centre: float) -> bool:
        """Say whether x shows that the variance is wrong, or not known yet."""
        self.rows, self.count = self.rows + 1, self.count + int(x != 0)
        value, limit = x - centre, 8 * np.sqrt(self.variance)
        if is_late := abs(value) > limit > 0 and self.count > 4:
            self.outliers = max(self.outliers, self.count) + 8
            if self.outliers - self.count < 7 * min(self.count / 2, 16):
                value = np.clip(value, -limit, limit) * (self.count >= 64)
                self.loud_count += self.count < 64
        self.total, self.squares = self.total + value, self.squares + value**2
        if is_late and abs(value) > limit:
            self.fade(1 / self.count)
        return abs(value) > limit

    def fade(self, share: float) -> None:
        kept = (share * part for part in (self.rows, self.count, self.total, self.squares))
        vars(self).update(vars(Statistics(*kept, variance=self.variance)))  # type: ignore[misc]

    def estimate(self, centre: float, at_once: bool) -> float:
        """Update the variance, and return how far the centre should move."""
        shift = self.total / self.rows
        scatter = self.squares - self.rows * shift**2
        self.total, self.squares = 0.0, scatter * (scatter > 1e-12 * self.squares)
        if self.squares and self.count:
            self.variance = scatter / max(self.count, 1) + 1e-20 * (centre + shift) ** 2
        elif at_once and self.variance:
            self.variance = shift**2
        before, run = self.loud_count, self.count - self.loud_count
        if run and 64 * (self.squares - self.loud_squares) * before >= self.loud_squares * run:
            self.loud_count, self.loud_squares = self.count, self.squares
        elif run and run >= (min(before, 4) if before < 64 else before):
            self.fade(0)
            return -centre if abs(centre + shift) < 8 * np.sqrt(self.variance) else shift
        return shift
