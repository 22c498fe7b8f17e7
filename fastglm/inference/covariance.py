"""The covariance of a fit's coefficients, of the kind that the user chose."""

from typing import Any, NamedTuple

import numpy as np

from fastglm._typing import Array
from fastglm.inference import sandwich
from fastglm.inference.analysis import Analysis
from fastglm.inference.clusters import cluster_meat, with_groups
from fastglm.inference.gaps import Gaps, find_gaps
from fastglm.inference.intervals import Uncertainty
from fastglm.inputs.checks import check_choice, check_flag

COV_TYPES = ("nonrobust", *sandwich.LEVERAGE_POWERS, "cluster")
OPEN = 1e-6  # a row's part along a null direction, beside a typical row's terms, that is more than rounding
LEAST_SIZE = 1e-100  # for a column of zeros, so that any value in it is far above typical


class Errors(NamedTuple):
    """The arguments that choose standard errors, as the user gave them."""

    cov_type: str = "nonrobust"
    groups: Any = None
    use_t: bool | None = None

    def check(self) -> None:
        check_choice("cov_type", self.cov_type, COV_TYPES)
        if (self.cov_type == "cluster") != (self.groups is not None):
            raise ValueError("cov_type='cluster' and groups, a label for each row, must be given together.")
        if self.use_t is not None:
            check_flag("use_t", self.use_t)


def uncertainty_of(analysis: Analysis, errors: Errors) -> Uncertainty:
    errors.check()
    fitted, spread, use_t = analysis.fitted, analysis.spread, errors.use_t
    if errors.cov_type == "nonrobust":
        root, gaps, n_groups = analysis.information.root * spread.dispersion**0.5, None, 0
    else:
        root, gaps, n_groups = _robust(analysis, errors)
    if use_t is None:
        use_t = fitted.loss.is_least_squares and spread.is_estimated and errors.cov_type == "nonrobust"
    df = float(n_groups - 1 if n_groups else spread.df_residual)
    null, sizes = analysis.pinned.null, fitted.by_run(analysis.pinned.sizes)[:, :, 0]
    typical = (
        sizes / np.where(sizes[:, :1] > 0, sizes[:, :1], 1) + OPEN * np.r_[0, abs(fitted.centre)]
    ).ravel()
    probe = null / np.maximum(OPEN * typical @ abs(null), LEAST_SIZE)
    return Uncertainty(fitted, root, probe, gaps, typical, df if use_t else None, n_groups)


def _robust(analysis: Analysis, errors: Errors) -> tuple[Array, Gaps | None, int]:
    """The root of a sandwich, its gaps, and the number of clusters if there are any."""
    fitted, root, spread = analysis.fitted, analysis.information.root, analysis.spread
    count, df, n_groups, clusters = spread.n_observations, spread.df_residual, 0, None
    if not spread.has_freedom:
        return root * np.nan, None, 0
    if errors.groups is not None:
        meat, clusters = cluster_meat(with_groups(analysis.rows, errors.groups), fitted, root)
        n_groups = len(clusters.names)
        scale = n_groups / (n_groups - 1) * (count - 1) / df
    else:
        power = sandwich.LEVERAGE_POWERS[errors.cov_type]
        meat = sandwich.independent_meat(analysis.predicted, fitted, analysis.information, power)
        scale = count / df if errors.cov_type == "HC1" else 1.0
    root = sandwich.bread(analysis.rows, fitted, root) @ meat * scale**0.5
    return root, find_gaps(analysis, meat, clusters), n_groups
