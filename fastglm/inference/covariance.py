"""The covariance of a fit's coefficients, of the kind that the user chose, and the intervals from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logsumexp

from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.inference import sandwich
from fastglm.inference.absorbed import AbsorbedAnalysis
from fastglm.inference.analysis import Analysis, Options
from fastglm.inference.clusters import Clusters, cluster_squares, with_groups
from fastglm.inference.fitted import Fitted, group_scores, row_norms, squared_lengths
from fastglm.inference.gaps import Gaps, find_gaps
from fastglm.solvers.linalg.qr import pieces

OPEN = 1e-6  # a row's part along a null direction, beside a typical row's terms, that is more than rounding
LEAST_SIZE = 1e-100  # for a column of zeros, so that any value in it is far above typical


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
        return (
            np.where(self.gaps.leaves_unknown(variances, of_root), np.nan, variances)
            if self.gaps
            else variances
        )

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


def uncertainty_of(analysis: Analysis) -> Uncertainty:
    fitted, spread, options = analysis.fitted, analysis.spread, analysis.options
    if options.cov_type == "nonrobust":
        root, gaps, n_groups = analysis.information.root * spread.dispersion**0.5, None, 0
    else:
        root, gaps, n_groups = _robust(analysis, options)
    if (use_t := options.use_t) is None:
        use_t = fitted.loss.is_least_squares and spread.is_estimated and options.cov_type == "nonrobust"
    df = float(n_groups - 1 if n_groups else spread.df_residual)
    null, sizes = analysis.pinned.null, fitted.by_run(analysis.pinned.sizes)[:, :, 0]
    typical = sizes / np.where(sizes[:, :1] > 0, sizes[:, :1], 1)  # each column's root mean square
    typical = (typical + OPEN * np.r_[0, abs(fitted.centre)]).ravel()
    probe = null / np.maximum(OPEN * typical @ abs(null), LEAST_SIZE)
    return Uncertainty(fitted, root, probe, gaps, typical, df if use_t else None, n_groups)


def _robust(analysis: Analysis, options: Options) -> tuple[Array, Gaps | None, int]:
    """The root of a sandwich, its gaps, and the number of clusters if there are any."""
    spread, absorbed = analysis.spread, analysis if isinstance(analysis, AbsorbedAnalysis) else None
    if not (spread.has_freedom and analysis.information.root.size):
        return analysis.information.root * np.nan, None, 0
    scored, lift = absorbed.for_sandwich(options.cov_type) if absorbed else (analysis, None)
    fitted, root = scored.fitted, scored.information.root
    count, df = spread.n_observations, spread.df_residual
    bread, n_groups, ways = sandwich.bread(scored.rows, fitted, root), 0, []
    bread = bread if lift is None else lift @ bread
    if options.groups is not None:
        found = [cluster_squares(rows, fitted, root) for rows in with_groups(scored.rows, options.groups)]
        squares = found[0][0] if len(found) == 1 else found[0][0] + found[1][0] - found[2][0]
        names = [own for _, own in found[:2]]  # the third way is the intersection of the first two
        ways = list(map(Clusters, with_groups(analysis.rows, options.groups), names))
        n_groups, df = min(map(len, names)), absorbed.df_between(ways) if absorbed else df
        scale = n_groups / (n_groups - 1) * (count - 1) / df
        if absorbed and len(ways) > 1:  # only the slopes' part has to be made positive
            span = np.linalg.qr(absorbed.shown(bread).T)[0]
            squares = span @ (span.T @ squares @ span) @ span.T
        meat = sandwich.square_root(squares)
    else:
        power = sandwich.LEVERAGE_POWERS[options.cov_type]
        meat = sandwich.independent_meat(scored.predicted, fitted, scored.information, power)
        scale = count / df if options.cov_type == "HC1" else 1.0
    root = bread @ meat
    if len(ways) > 1 and not absorbed:
        root = _with_variances(root, bread, squares, fitted)
    gaps = absorbed.gaps(scored, meat, ways) if absorbed else find_gaps(analysis, meat, ways)
    return root * scale**0.5, gaps, n_groups


def _with_variances(root: Array, bread: Array, squares: Array, fitted: Fitted) -> Array:
    """Scale each coefficient to its variance by the two-way formula, wherever that is positive.

    That sandwich can be indefinite, as it is along the clusters' own dummies, and `root` lacks that part.
    """
    raw, raw_bread = fitted.uncentred(root), fitted.uncentred(bread)
    wanted = np.einsum("kjr,kjr->kj", raw_bread @ squares, raw_bread)
    found = np.einsum("kjr,kjr->kj", raw, raw)
    ratios = np.divide(wanted, found, np.ones_like(found), where=(wanted > 0) & (found > 0))
    raw *= np.sqrt(ratios)[:, :, None]
    raw[:, 0] += np.einsum("j,kjr->kr", fitted.centre, raw[:, 1:])
    return raw.reshape(root.shape)
