"""Covariances that hold when the family's variance is wrong: bread @ meat @ bread.

The bread is the inverse of the observed curvature, and the meat is the sum of the squared scores.
"""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.inference.deviance import pearson_residuals
from fastglm.inference.fitted import Fitted, group_scores, reweighted, row_norms
from fastglm.inference.information import Information, sums_at_fit, whitened_gram
from fastglm.solvers.linalg.qr import pieces

# Each residual is divided by (1 - leverage) ** power.
LEVERAGE_POWERS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0}
WHOLE_LEVERAGE = 1 - 1e-10  # 1, but for rounding
ROUNDING = 1e-14  # of an eigenvalue, beside the largest
FLAT = 1e-10  # an observed curvature, beside the expected one, that counts as none


def bread(rows: Rows, fitted: Fitted, root: Array) -> Array:
    """The B for which `B @ root.T` inverts the observed curvature, as `root @ root.T` does the expected."""
    if fitted.loss.is_canonical:  # the two are the same
        return root
    observed = sums_at_fit(rows, fitted, fitted.loss, kernels.GRAM, kernels.OBSERVED)[2]
    whitened = root.T @ fitted.quadratic.add_to(observed.reshape(len(root), -1)) @ root
    curvatures, directions = np.linalg.eigh(whitened)
    if curvatures.min(initial=1) < FLAT:
        raise ValueError(
            "The loss is flat in some direction at the fit, so the robust covariance is not defined. For "
            "Huber's loss, too few residuals are within delta: raise it."
        )
    return root @ (directions / curvatures) @ directions.T


def leverage(predicted: Observations, fitted: Fitted, root: Array) -> Array:
    """The diagonal of the hat matrix."""
    expected = fitted.terms(predicted, fitted.loss.for_information).expected
    norms = row_norms(predicted.design, fitted.centre, root)
    return np.minimum(norms * expected * fitted.shares(predicted), 1)


def softmax_influence(predicted: Observations, fitted: Fitted, root: Array) -> tuple[Array, Array, Array]:
    """By row: the eigenvalues of its block of the hat matrix; and its Pearson residuals and B in their basis.

    With p a row's probabilities, `B = diag(sqrt(p)) - p sqrt(p)'` turns its Pearson residuals into minus the
    slopes of its loss, and `B B'` is the curvature. The first class is left out of B.
    """
    terms = fitted.terms(predicted)
    p, size = terms.mean, len(fitted.ridge)
    B = ((np.eye(p.shape[1]) - p[:, :, None]) * np.sqrt(p)[:, None, :])[:, 1:]
    X = predicted.design.with_sparse_centred(fitted.centre).dense_rows(0, len(p), fitted.centre)
    by_class = root.reshape(p.shape[1] - 1, size, -1)
    whitened = B.transpose(0, 2, 1) @ (by_class[:, :1] + X @ by_class[:, 1:]).transpose(1, 0, 2)
    hat = whitened @ whitened.transpose(0, 2, 1) * np.reshape(fitted.shares(predicted), (-1, 1, 1))
    leverages, basis = np.linalg.eigh(hat)
    return leverages.clip(0, 1), np.einsum("ikc,ik->ic", basis, pearson_residuals(terms)), B @ basis


def inflation(leverages: Array, power: float) -> Array:
    """(1 - leverage) ** -power. A row that is fitted exactly whatever its y has no residual to inflate."""
    return np.where(leverages < WHOLE_LEVERAGE, 1 - leverages, np.inf) ** -power


def independent_meat(predicted: Rows, fitted: Fitted, at_fit: Information, power: float) -> Array:
    """An M for which M M' is `root.T @ meat @ root`, where each observation is independent."""
    root = at_fit.root
    if fitted.is_softmax:
        return square_root(predicted.fold(lambda block: _softmax_meat(block, fitted, at_fit, power)))

    def by_squared_slope(block: Observations) -> Observations:
        slopes = fitted.terms(block).slope
        if power:
            slopes *= inflation(leverage(block, fitted, root), power)
        return reweighted(block, slopes**2 * fitted.precisions(block))

    return square_root(whitened_gram(predicted.map(by_squared_slope), fitted, at_fit))


def _softmax_meat(predicted: Observations, fitted: Fitted, at_fit: Information, power: float) -> Array:
    root = at_fit.root
    meat = np.zeros(2 * [root.shape[1] if at_fit.needs_qr else len(root)])
    for piece in pieces(predicted, len(root) * (fitted.loss.n_outputs if power else 1)):
        if power:
            leverages, residuals, B = softmax_influence(piece, fitted, root)
            slopes = np.einsum("ikc,ic->ik", B, residuals * inflation(leverages, power))
        else:
            slopes = fitted.slopes(piece)
        if piece.weights is not None:
            slopes *= np.sqrt(piece.weights * fitted.precisions(piece))[:, None]
        scores = group_scores(piece.design, fitted.centre, slopes, np.arange(piece.n_rows), piece.n_rows)
        scores = scores @ root if at_fit.needs_qr else scores
        meat += scores.T @ scores
    return meat if at_fit.needs_qr else root.T @ meat @ root


def square_root(meat: Array) -> Array:
    variances, directions = np.linalg.eigh(meat)
    return directions * np.sqrt(np.where(variances > ROUNDING * variances.max(initial=0), variances, 0))
