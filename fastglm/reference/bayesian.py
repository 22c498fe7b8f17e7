"""Bayesian ridge by MacKay's fixed-point iteration."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def bayesian_ridge(X: Array, y: Array, tol: float = 1e-10) -> tuple[Array, Array, float, float]:
    """The posterior mean and covariance, and the likeliest precisions of the noise and of the weights."""
    X, y = X - X.mean(axis=0), y - y.mean()
    U, singular, Vt = np.linalg.svd(X, full_matrices=False)
    pull, alpha, lam = singular * (U.T @ y), 1 / float(y.var()), 1.0
    for _ in range(10_000):
        ratio = lam / alpha
        coef = Vt.T @ (pull / (singular**2 + ratio))
        gamma = np.sum(singular**2 / (singular**2 + ratio))  # the effective number of weights
        alpha, lam = (len(y) - gamma) / np.sum((y - X @ coef) ** 2), gamma / float(coef @ coef)
        if abs(lam / alpha - ratio) < tol * ratio:
            break
    return coef, np.linalg.inv(lam * np.eye(len(coef)) + alpha * X.T @ X), alpha, lam
