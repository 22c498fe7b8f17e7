"""The covariance and the leverage of a generalised linear model, as the textbooks have them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def leverage(X: Array, curvature: Array) -> Array:
    """The diagonal of the hat matrix. X includes a column of ones; `curvature` is each row's information."""
    return curvature * np.einsum("ij,ij->i", X @ np.linalg.inv(X.T @ (curvature[:, None] * X)), X)


def covariance(
    X: Array, slope: Array, curvature: Array, cov_type: str = "nonrobust", groups: Array | None = None
) -> Array:
    """From the derivatives of each row's loss under a canonical link. "nonrobust" takes a dispersion of 1."""
    n, p = X.shape
    bread = np.linalg.inv(X.T @ (curvature[:, None] * X))
    if cov_type == "nonrobust":
        return bread
    scores, scale = slope[:, None] * X, n / (n - p) if cov_type == "HC1" else 1.0
    if cov_type in ("HC2", "HC3"):
        scores /= (1 - leverage(X, curvature)[:, None]) ** (0.5 if cov_type == "HC2" else 1)
    if groups is not None:
        labels, codes = np.unique(groups, return_inverse=True)
        scores = np.column_stack([np.bincount(codes, column) for column in scores.T])
        scale = len(labels) / (len(labels) - 1) * (n - 1) / (n - p)
    return scale * bread @ (scores.T @ scores) @ bread
