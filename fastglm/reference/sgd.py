"""Stochastic gradient descent, one dense row at a time."""

from collections.abc import Callable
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

    It is dual averaging: a weight is `soft(pull, threshold) / (stiffness + ridge)`. Gradients add to the
    pull, penalties to the threshold and the ridge, and the stiffness follows the column's mean square.
    """
    y = y.reshape(len(X), -1)
    (n, p), n_outputs = X.shape, y.shape[1]
    bound = 1 if slope is squared_slope else 0.25 if slope is logistic_slope else 0.5  # on the curvature
    pull, intercept = np.zeros((n_outputs, p)), y[0] * float(slope is squared_slope)
    centre, stiffness, grown, limit = np.zeros(p), np.full(p, np.inf), np.zeros(p), np.zeros(p)
    threshold = ridge = 0.0
    recent = np.zeros(3)  # fading sums: of 1, of the squared slopes, and of the shares of steps taken
    next_tick = 0

    def stiffening(count: Any) -> float:
        return np.sqrt(1 + count / (10 * breadth))

    for t in range(epochs * n):
        if t == next_tick:  # set the step for the next few rows, and apply their penalties
            length, seen = min(256, t // 4 + 1), min(t, n)
            breadth = 1 + np.count_nonzero(X[:seen]) / max(seen, 1)
            bend, damping = recent[1:] / recent[0] if t else (1, 1)
            curvature = max(bend, 0.01) / n_outputs**0.5 if t and slope is not squared_slope else 1
            step = stiffening(seen) / stiffening(t) / (curvature * breadth)
            intercept_rate, span = 1 / stiffening(seen), length * step * damping
            threshold, ridge = threshold + span * l1, ridge + span * l2
            recent, next_tick = recent * t / (t + 3 * length), t + length

        # In the first epoch, a column whose sum of squares has grown gets a new centre and stiffness.
        grown += (X[t % n] - centre) ** 2
        for j in np.flatnonzero(grown > limit) if t < n else ():
            column = X[: t + 1, j]
            common = np.count_nonzero(column) > len(column) / 2
            new_centre, count = (column.mean(), len(column)) if common else (0.0, np.count_nonzero(column))
            squares = ((column - new_centre) ** 2).sum()
            old, new = stiffness[j] + ridge, squares / count * stiffening(count) + ridge
            weight = soft(pull[:, j], threshold) / old
            if squares:
                weight *= min(1, np.sqrt(count * old / new))  # forget what far smaller values taught
                pull[:, j] = np.where(weight, weight * new + np.sign(weight) * threshold, pull[:, j])
            intercept += weight * (new_centre - centre[j])
            centre[j], stiffness[j] = new_centre, new - ridge if squares else np.inf
            grown[j], limit[j] = squares, squares * (1.7183 + 8 / count)

        u = X[t % n] - centre
        scaled = u / (stiffness + ridge)
        gradient = slope(y[t % n], soft(pull, threshold) @ scaled + intercept)
        share = 1 / (1 + step * (u @ scaled + intercept_rate) * bound)  # so that no step overshoots
        pull -= share * step * np.outer(gradient, u)
        intercept -= share * step * intercept_rate * gradient
        recent += np.array([1, gradient @ gradient, share])
    coef = soft(pull, threshold) / (stiffness + ridge)
    return coef, intercept - coef @ centre
