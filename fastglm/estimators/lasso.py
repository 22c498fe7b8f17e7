"""Least squares with the lasso and elastic-net penalties."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.estimators.base import parameters
from fastglm.estimators.least_squares import LeastSquares
from fastglm.estimators.penalized import PenalizedModel
from fastglm.estimators.training import Targets
from fastglm.inputs.checks import check_choice, check_number
from fastglm.penalties import Penalty
from fastglm.solvers.dispatch import Task, one_target
from fastglm.solvers.problem import Fit
from fastglm.solvers.proximal.duality import duality_gap, summed_once
from fastglm.solvers.proximal.problem import Screen
from fastglm.solvers.smooth.lbfgs import Settings


@dataclass(slots=True)
class CertifiedFit(Fit):
    gaps: Array | None = None  # of each target's mean objective


@parameters
class SparseLeastSquares(LeastSquares, PenalizedModel):
    """Minimises half the weighted mean of the squared errors, plus a penalty."""

    _: KW_ONLY
    precompute: Any = "auto"
    selection: str = "cyclic"
    random_state: Any = None

    def _task(self, targets: Targets, total_weight: float) -> Task:
        check_choice("selection", self.selection, ("cyclic", "random"))
        return super()._task(targets, total_weight)

    def _solve(self, rows: Rows, task: Task, settings: Settings, start: Fit | None) -> Fit:
        screen_of = partial(
            Screen, loss=task.loss, penalty=task.penalty, fit_intercept=task.fit_intercept, settings=settings
        )
        if task.n_targets == 1:
            only = summed_once(screen_of(rows))
            rows, screens = only.rows, iter([only])
        else:
            screens = (screen_of(one_target(rows, task, k)[0]) for k in range(task.n_targets))
        fit = super()._solve(rows, task, settings, start)
        each = (Fit(fit.coef[:, k : k + 1], fit.intercept[k : k + 1], 0) for k in range(task.n_targets))
        gaps = np.array(list(map(duality_gap, screens, each)))
        return CertifiedFit(fit.coef, fit.intercept, fit.n_iter, fit.failure, gaps=gaps / rows.total_weight())

    def _attributes(self, fit: Fit, task: Task, targets: Targets, coef: Array) -> dict[str, Any]:
        attributes = super()._attributes(fit, task, targets, coef)
        if isinstance(fit, CertifiedFit) and fit.gaps is not None:
            attributes["dual_gap_"] = fit.gaps if task.n_targets > 1 else fit.gaps[0]
        if task.n_targets > 1:
            attributes["n_iter_"] = [fit.n_iter] * task.n_targets
        return attributes

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a sparse matrix, with a row for each target."""
        self._fitted_columns()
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

    alpha: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.5

    def _penalty(self, total_weight: float) -> Penalty:
        return self._mixture(check_number("alpha", self.alpha, 0) * total_weight, self.l1_ratio)


@parameters
class Lasso(SparseLeastSquares):
    """Least squares that selects columns: `mean((y - X @ w - b) ** 2) / 2 + alpha * sum(abs(w))`.

    It is `ElasticNet` with `l1_ratio=1`.
    """

    alpha: float = 1.0

    def _penalty(self, total_weight: float) -> Penalty:
        return self._mixture(check_number("alpha", self.alpha, 0) * total_weight, 1.0)
