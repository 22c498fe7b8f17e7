"""The elastic net by cyclic coordinate descent, and best subset by trying every one."""

from collections.abc import Iterable
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def soft_threshold(value: float, threshold: float) -> float:
    return np.sign(value) * max(abs(value) - threshold, 0.0)


def elastic_net(
    X: Array,
    y: Array,
    alpha: float,
    l1_ratio: float = 1.0,
    weights: Array | None = None,
    start: Array | None = None,
    tol: float = 1e-10,
) -> tuple[Array, float]:
    """Minimise mean(weights * errors**2) / 2 + alpha * (l1_ratio |w|_1 + (1 - l1_ratio) |w|**2 / 2)."""
    shares = (np.ones(len(y)) if weights is None else weights) / len(y)
    x_mean, y_mean = np.average(X, axis=0, weights=shares), np.average(y, weights=shares)
    columns = np.ascontiguousarray((X - x_mean).T)
    w = np.zeros(len(columns)) if start is None else start.copy()
    residual, curvatures = y - y_mean - w @ columns, columns**2 @ shares
    largest, spread = np.inf, np.sqrt(shares @ (y - y_mean) ** 2)
    while largest > tol * spread:
        largest = 0.0
        for j in np.flatnonzero(curvatures):
            pull = columns[j] @ (shares * residual) + curvatures[j] * w[j]
            step = soft_threshold(pull, alpha * l1_ratio) / (curvatures[j] + alpha * (1 - l1_ratio)) - w[j]
            if step:
                w[j] += step
                residual -= step * columns[j]
                largest = max(largest, abs(step) * np.sqrt(curvatures[j]))
    return w, y_mean - x_mean @ w


def logistic_elastic_net(
    X: Array, y: Array, alpha: float, l1_ratio: float = 1.0, start: Array | None = None, tol: float = 1e-10
) -> tuple[Array, float]:
    """The same penalty on the mean log loss, by iteratively reweighted least squares."""
    w, b = np.zeros(X.shape[1]) if start is None else start, 0.0
    while True:
        z = X @ w + b
        mean = 1 / (1 + np.exp(-z))
        weights = np.maximum(mean * (1 - mean), 1e-6)
        w, b = elastic_net(X, z + (y - mean) / weights, alpha, l1_ratio, weights, w, tol)
        if abs(X @ w + b - z).max() <= 100 * tol:
            return w, b


def elastic_net_path(
    X: Array,
    y: Array,
    alphas: Iterable[float],
    l1_ratio: float = 1.0,
    family: str = "gaussian",
    tol: float = 1e-10,
) -> tuple[Array, Array]:
    """The coefficients and intercepts at each alpha, each fit starting from the one before."""
    w, coefs, intercepts = None, [], []
    for alpha in alphas:
        if family == "gaussian":
            w, b = elastic_net(X, y, alpha, l1_ratio, start=w, tol=tol)
        else:
            w, b = logistic_elastic_net(X, y, alpha, l1_ratio, start=w, tol=tol)
        coefs.append(w)
        intercepts.append(b)
    return np.array(coefs), np.array(intercepts)


def best_subset(X: Array, y: Array, alpha: float) -> tuple[Array, float]:
    """Minimise mean((y - X w - b)**2) / 2 + alpha * count_nonzero(w), by exhaustive search."""
    centred, target = X - X.mean(axis=0), y - y.mean()
    best, lowest = np.zeros(X.shape[1]), np.mean(target**2) / 2
    for size in range(1, X.shape[1] + 1):
        for subset in map(list, combinations(range(X.shape[1]), size) if alpha * size < lowest else ()):
            w = np.zeros(X.shape[1])
            w[subset] = np.linalg.lstsq(centred[:, subset], target, rcond=None)[0]
            if (value := np.mean((target - centred @ w) ** 2) / 2 + alpha * size) < lowest:
                best, lowest = w, value
    return best, float(np.mean(y - X @ best))


def leave_one_out_errors(X: Array, y: Array, alphas: Iterable[float]) -> Array:
    """Each row's error under a ridge fit to the others, with a column for each alpha, from the hat matrix."""
    U, singular, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    shrinkage = singular[:, None] ** 2 / (singular[:, None] ** 2 + np.fromiter(alphas, float))
    target = y - y.mean()
    residuals = target[:, None] - U @ (shrinkage * (U.T @ target)[:, None])
    return residuals / (1 - 1 / len(y) - U**2 @ shrinkage)
