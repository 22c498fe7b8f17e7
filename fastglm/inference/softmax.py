"""Residuals and leverage for softmax, where a row has a vector of the one and a matrix of the other.

With p a row's probabilities, `B = diag(sqrt(p)) - p sqrt(p)'` turns its Pearson residuals into minus the
slopes of its loss, and `B B'` is the curvature.
"""

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.families import Terms
from fastglm.inference.fitted import TINY, Fitted


def pearson_residuals(terms: Terms) -> Array:
    return -terms.slope / np.sqrt(np.maximum(terms.mean, TINY))


def influence(predicted: Observations, fitted: Fitted, root: Array) -> tuple[Array, Array, Array]:
    """For each row: the eigenvalues of its block of the hat matrix, and in the basis of the eigenvectors,
    its Pearson residuals and B less the first class."""
    terms = fitted.terms(predicted)
    p, size = terms.mean, len(fitted.ridge)
    B = ((np.eye(p.shape[1]) - p[:, :, None]) * np.sqrt(p)[:, None, :])[:, 1:]
    X = predicted.design.with_sparse_centred(fitted.centre).dense_rows(0, len(p), fitted.centre)
    by_class = root.reshape(p.shape[1] - 1, size, -1)
    whitened = B.transpose(0, 2, 1) @ (by_class[:, :1] + X @ by_class[:, 1:]).transpose(1, 0, 2)
    hat = whitened @ whitened.transpose(0, 2, 1) * np.reshape(fitted.shares(predicted), (-1, 1, 1))
    leverages, basis = np.linalg.eigh(hat)
    return leverages.clip(0, 1), np.einsum("ikc,ik->ic", basis, pearson_residuals(terms)), B @ basis
