"""Generalised linear models by Newton's method and by gradient descent, for dense X.

Each function returns the coefficients and the intercept. `alpha` multiplies half the squared norm of the
coefficients, beside the *summed* loss.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_softmax, ndtr

Array = NDArray[Any]


class Link(NamedTuple):
    mean: Callable[[Array], Array]  # of the linear predictor
    slope: Callable[[Array], Array]  # its derivative


LINKS = {
    "identity": Link(lambda z: z, np.ones_like),
    "log": Link(np.exp, np.exp),
    "logit": Link(expit, lambda z: expit(z) * expit(-z)),
    "probit": Link(ndtr, lambda z: np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)),
    "cloglog": Link(lambda z: -np.expm1(-np.exp(z)), lambda z: np.exp(z - np.exp(z))),
    "inverse": Link(lambda z: 1 / z, lambda z: -1 / z**2),
}


def _with_ones(X: Array) -> Array:
    return np.column_stack([np.ones(len(X)), X])


def least_squares(X: Array, y: Array, alpha: float = 0.0) -> tuple[Array, Any]:
    """The normal equations, on centred columns."""
    centred = X - X.mean(axis=0)
    coef = np.linalg.solve(centred.T @ centred + alpha * np.eye(X.shape[1]), centred.T @ (y - y.mean(axis=0)))
    return coef, y.mean(axis=0) - X.mean(axis=0) @ coef


def logistic_gradient(X: Array, y: Array, coef: Array, intercept: float) -> tuple[float, Array]:
    """The summed log loss of y in {0, 1}, and its gradient with the intercept first."""
    z = X @ coef + intercept
    residual = expit(z) - y
    return np.sum(np.logaddexp(0, z) - y * z), np.r_[residual.sum(), residual @ X]


def glm(
    X: Array,
    y: Array,
    variance: Callable[[Array], Array],
    link: str,
    alpha: float = 0.0,
    start: float = 0.0,
    sample_weight: Array | float = 1.0,
    offset: Array | float = 0.0,
) -> tuple[Array, float]:
    """Fisher scoring, or reweighted least squares, from the intercept `start`. It has no line search."""
    A, ridge = _with_ones(X), alpha * np.r_[0, np.ones(X.shape[1])]
    theta = np.r_[start, np.zeros(X.shape[1])]
    for _ in range(100):
        z = A @ theta + offset
        mean, slope = LINKS[link].mean(z), LINKS[link].slope(z)
        gain = sample_weight * slope / variance(mean)
        gradient = (gain * (mean - y)) @ A + ridge * theta
        step = np.linalg.solve((A.T * (gain * slope)) @ A + np.diag(ridge), gradient)
        theta -= step
        if gradient @ step < 1e-14:
            break
    return theta[1:], theta[0]


def logistic_regression(X: Array, y: Array, alpha: float = 1.0) -> tuple[Array, float]:
    """The binomial family with the logit link, for y in {0, 1}."""
    return glm(X, y, lambda mean: mean * (1 - mean) + 1e-300, "logit", alpha)


def softmax_regression(X: Array, y: Array, alpha: float = 1.0) -> tuple[Array, Array]:
    """Newton's method for y in {0, ..., K - 1}, with a row of coefficients for each class."""
    A, chosen = _with_ones(X), np.eye(y.max() + 1)[y]
    n_classes, size = chosen.shape[1], A.shape[1]
    theta, ridge = np.zeros((n_classes, size)), alpha * np.r_[0, np.ones(size - 1)]
    for _ in range(100):
        p = np.exp(log_softmax(A @ theta.T, axis=1))
        gradient = ((p - chosen).T @ A + ridge * theta).ravel()
        spread = (p[:, :, None] * A[:, None, :]).reshape(len(A), -1)
        hessian = np.diag(np.tile(ridge, n_classes)) - spread.T @ spread
        for k in range(n_classes):
            own = slice(k * size, (k + 1) * size)
            hessian[own, own] += spread[:, own].T @ A
        step = np.linalg.lstsq(hessian, gradient, rcond=1e-12)[0]  # adding to every class changes nothing
        theta -= step.reshape(theta.shape)
        if gradient @ step < 1e-14:
            break
    return theta[:, 1:], theta[:, 0]


def gradient_descent(
    X: Array, y: Array, learning_rate: float, n_steps: int, link: str = "identity"
) -> tuple[Array, float]:
    """Steps down the mean loss from zero. With its canonical link, every family has this one gradient."""
    A = _with_ones(X)
    theta = np.zeros(A.shape[1])
    for _ in range(n_steps):
        theta -= learning_rate * (LINKS[link].mean(A @ theta) - y) @ A / len(y)
    return theta[1:], theta[0]
