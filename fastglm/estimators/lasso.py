"""Least squares with the lasso and elastic-net penalties."""

from dataclasses import KW_ONLY, field
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import MultiOutputMixin

from fastglm.estimators.base import LinearRegressor, parameters
from fastglm.estimators.batch import BatchModel
from fastglm.estimators.least_squares import ANY_TARGETS, SQUARED_ERROR
from fastglm.fitting.parameters import read_penalty
from fastglm.fitting.spec import Spec
from fastglm.fitting.steps import Result
from fastglm.inputs.checks import check_choice
from fastglm.solvers.dispatch import duality_gaps


@parameters
class SparseLeastSquares(MultiOutputMixin, LinearRegressor, BatchModel):
    """Minimises half the weighted mean of the squared errors, plus a penalty."""

    alpha: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.5
    precompute: Any = "auto"
    selection: str = "cyclic"
    random_state: Any = None
    copy_X: bool = True  # X is never changed, so never copied

    def _spec(self) -> Spec:
        check_choice("selection", self.selection, ("cyclic", "random"))
        penalty = read_penalty(self.alpha, self.l1_ratio, None, self.positive)
        return self._shared_spec(ANY_TARGETS, SQUARED_ERROR, penalty, is_mean=True)

    def _publish(self, result: Result) -> dict[str, Any]:
        fit, n_targets = result.fit, result.task.n_targets
        gaps = duality_gaps(result.training.rows, result.task, fit) / result.training.targets.total_weight
        if n_targets == 1:
            return {"dual_gap_": gaps[0]}
        return {"dual_gap_": gaps, "n_iter_": [fit.n_iter] * n_targets}

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a sparse matrix, with a row for each target."""
        return sp.csr_array(np.atleast_2d(self.coef_))


@parameters
class ElasticNet(SparseLeastSquares):
    """Least squares with a mixture of the lasso and ridge penalties. y may have several columns.

    It minimises `mean((y - X @ w - b) ** 2) / 2`, plus
    `alpha * (l1_ratio * sum(abs(w)) + (1 - l1_ratio) / 2 * sum(w ** 2))`.

    `precompute`, `selection`, `random_state` and `copy_X` are accepted for programs written for
    scikit-learn, and change nothing. See `GLM` for the other parameters.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,) or (n_targets, n_coefficients)
    intercept_ : float or ndarray of shape (n_targets,)
    dual_gap_ : float or ndarray of shape (n_targets,)
        A bound on how far the objective is above its minimum.
    n_iter_ : int or list of int
    """


@parameters
class Lasso(SparseLeastSquares):
    """Least squares that selects columns: `mean((y - X @ w - b) ** 2) / 2 + alpha * sum(abs(w))`.

    It is `ElasticNet` with `l1_ratio=1`.
    """

    l1_ratio: float = field(default=1.0, init=False)
