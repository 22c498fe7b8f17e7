"""Intervals for predictions, from the covariance of the coefficients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logsumexp

from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.inference.fitted import Fitted, group_scores, row_norms, squared_lengths
from fastglm.inference.gaps import Gaps
from fastglm.solvers.linalg.qr import pieces


def _of_contrasts(contrasts: Any, root: Array) -> Array:
    return squared_lengths(contrasts @ root)


@dataclass(frozen=True)
class Uncertainty:
    """A fit, with the root of its covariance and its null space, both on the centred columns."""

    fitted: Fitted
    root: Array
    null: Array  # scaled so that a row which the data leave open has a product with it far above 1
    gaps: Gaps | None = None
    typical: Array | None = None  # the size of each column's values
    df: float | None = None  # of Student's t, if tests use that
    n_groups: int = 0

    def std_errors(self, contrasts: Any) -> Array:
        """Of `contrasts @ parameters`, for a dense or sparse matrix on the raw columns."""
        assert self.typical is not None

        def of_root(root: Array) -> Array:
            return squared_lengths(contrasts @ self.fitted.uncentred(root).reshape(len(root), -1))

        n_rows = abs(contrasts) @ (1 / np.where(self.typical > 0, self.typical, np.inf))  # that it amounts to
        is_open = of_root(self.null) > n_rows**2 if self.null.size else False
        return np.where(is_open, np.nan, np.sqrt(self.variances(of_root)))

    def variances(self, of_root: Callable[[Array], Array]) -> Array:
        """Those that `of_root` finds from a root of the covariance, and NaN where the data give none."""
        variances = of_root(self.root)
        return np.where(self.gaps.spoil(variances, of_root), np.nan, variances) if self.gaps else variances

    def interval(self, design: Design, offset: Array | None, quantile: float, noise: Array | float) -> Array:
        """Limits on the linear predictor, taken through the link. `noise` adds to the variance."""
        fitted = self.fitted
        block = fitted.predicted(Observations(design, np.zeros(design.n_rows), None, offset))
        if fitted.is_softmax:
            parts = pieces(block, len(self.root))
            limits = np.concatenate([self._of_classes(piece, quantile) for piece in parts])
        else:
            assert block.offset is not None
            reach = quantile * np.sqrt(self.variances(partial(row_norms, design, fitted.centre)) + noise)
            limits = fitted.loss.mean_interval(block.offset, reach)
        for null in np.split(self.null, fitted.n_runs):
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
            reach = quantile * np.sqrt(self.variances(partial(_of_contrasts, gradients)))
            limits.append(expit((z[:, k] - rest)[:, None] + np.outer(reach, [-1, 1])))
        return np.stack(limits, axis=1)
