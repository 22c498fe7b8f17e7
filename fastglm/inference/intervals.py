"""Intervals for predictions, from the covariance of the coefficients."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logsumexp

from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.inference.fitted import Fitted, group_scores, row_norms
from fastglm.solvers.linalg.qr import pieces


@dataclass(frozen=True)
class Uncertainty:
    """A fit, with the root of its covariance and its null space, both on the centred columns."""

    fitted: Fitted
    root: Array
    null: Array  # scaled so that a row which the data leave open has a product with it far above 1

    def interval(self, design: Design, offset: Array | None, quantile: float, noise: Array | float) -> Array:
        """Limits on the linear predictor, taken through the link. `noise` adds to the variance."""
        fitted = self.fitted
        block = fitted.predicted(Observations(design, np.zeros(design.n_rows), None, offset))
        if fitted.is_softmax:
            parts = pieces(block, len(self.root))
            limits = np.concatenate([self._of_classes(piece, quantile) for piece in parts])
        else:
            assert block.offset is not None
            reach = quantile * np.sqrt(row_norms(design, fitted.centre, self.root) + noise)
            limits = fitted.loss.mean_interval(block.offset, reach)
        for null in np.split(self.null, max(fitted.loss.n_outputs - 1, 1)):
            limits[row_norms(design, fitted.centre, null) > 1] = np.nan
        return limits

    def _of_classes(self, predicted: Observations, quantile: float) -> Array:
        """By the delta method on each class's log-odds against the rest."""
        assert predicted.offset is not None
        z, rows, limits = predicted.offset, np.arange(predicted.n_rows), []
        for k in range(z.shape[1]):
            others = np.where(np.arange(z.shape[1]) == k, -np.inf, z)
            rest = logsumexp(others, axis=1)
            slopes = -np.exp(others - rest[:, None])
            slopes[:, k] = 1
            gradients = group_scores(predicted.design, self.fitted.centre, slopes[:, 1:], rows, len(rows))
            reach = quantile * np.linalg.norm(gradients @ self.root, axis=1)
            limits.append(expit((z[:, k] - rest)[:, None] + np.outer(reach, [-1, 1])))
        return np.stack(limits, axis=1)
