"""Ordinary and ridge least squares, for one target or several."""

from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.estimators.base import parameters
from fastglm.estimators.batch import SOLVERS, BatchModel
from fastglm.estimators.incremental import IncrementalModel, is_kept
from fastglm.estimators.linear import LinearRegressor
from fastglm.estimators.penalized import PenalizedModel
from fastglm.estimators.training import Targets
from fastglm.families import Loss
from fastglm.inputs.checks import check_choice, check_flag, check_number
from fastglm.inputs.targets import read_numbers
from fastglm.penalties import Penalty
from fastglm.solvers.dispatch import Task, solve_each
from fastglm.solvers.least_squares.normal import singular_values
from fastglm.solvers.problem import Fit
from fastglm.solvers.smooth.lbfgs import Settings


@parameters
class LeastSquares(LinearRegressor, BatchModel):
    """Minimises half the weighted sum of squared errors, plus a penalty."""

    _: KW_ONLY
    copy_X: bool = True  # X is never changed, so never copied

    def _penalty(self, total_weight: float) -> Penalty:
        raise NotImplementedError

    def _read_targets(self, y: ArrayLike, n_rows: int, weights: Array | None) -> Targets:
        return Targets(read_numbers(y, "y", n_rows, several=True), weights)

    def _task(self, targets: Targets, total_weight: float) -> Task:
        fit_intercept, n_targets = check_flag("fit_intercept", self.fit_intercept), len(targets.y[:1].ravel())
        return Task(Loss.named("gaussian"), self._penalty(total_weight), fit_intercept, n_targets)

    def _attributes(self, fit: Fit, task: Task, targets: Targets, coef: Array) -> dict[str, Any]:
        intercept = fit.intercept if targets.y.ndim == 2 else fit.intercept[0]
        return {"coef_": coef if len(coef) > 1 else coef[0], "intercept_": intercept, "n_iter_": fit.n_iter}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@parameters
class LinearRegression(LeastSquares, IncrementalModel):
    """Ordinary least squares, as accurate as QR. y may have a column for each of several targets.

    Where columns are collinear or outnumber the rows, the coefficients are those of least norm.
    See `GLM` for the parameters.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,) or (n_targets, n_coefficients)
    intercept_ : float or ndarray of shape (n_targets,)
    rank_ : int
        The rank of the centred X. It and `singular_` are absent for a large sparse X and with `positive`.
    singular_ : ndarray
        The singular values of the centred X; beyond 512 columns, to within 1e-8 of the largest.
    """

    _: KW_ONLY
    positive: bool = False

    def _penalty(self, total_weight: float) -> Penalty:
        return Penalty(0.0, positive=check_flag("positive", self.positive))

    def _attributes(self, fit: Fit, task: Task, targets: Targets, coef: Array) -> dict[str, Any]:
        attributes = super()._attributes(fit, task, targets, coef)
        if targets.y.ndim == 2:
            attributes["coef_"] = coef
        if fit.spectrum:
            attributes |= {"rank_": fit.rank} | ({} if is_kept(fit) else {"singular_": fit.spectrum()})
        return attributes

    @cached_property
    def singular_(self) -> Array:
        """Worked out from the digest when first read, since they can cost as much as the fit."""
        if not hasattr(self, "rank_"):
            raise AttributeError("singular_ needs a fit by factorisation.")
        digest, n_columns = self._digest(self._fitted_task), len(self._columns.sources)
        root = digest.root
        if not self._fitted_task.fit_intercept:
            root = np.vstack([root, digest.weight**0.5 * digest.mean])
        return singular_values(root[:, :n_columns], digest.n_rows)


@parameters
class Ridge(LeastSquares, PenalizedModel, IncrementalModel):
    """Least squares with a squared penalty: `sum((y - X @ w - b) ** 2) + alpha * sum(w ** 2)`.

    `alpha` is one number, or one for each column of y. `solver` and `random_state` are accepted for programs
    written for scikit-learn, and change nothing. See `GLM` for the other parameters.
    """

    alpha: float | ArrayLike = 1.0
    _: KW_ONLY
    solver: str = "auto"
    random_state: Any = None

    def _alphas(self) -> list[float]:
        return [check_number("alpha", alpha, 0) for alpha in np.ravel(self.alpha).tolist() or [self.alpha]]

    def _penalty(self, total_weight: float) -> Penalty:
        check_choice("solver", self.solver, SOLVERS)
        return self._mixture(max(self._alphas()), 0.0)

    def _weakest_ridge(self, task: Task) -> Array | float:
        return task.penalty.at(min(self._alphas())).ridge

    def _solve(self, rows: Rows, task: Task, settings: Settings, start: Fit | None) -> Fit:
        alphas = self._alphas()
        if len(alphas) == 1:
            return super()._solve(rows, task, settings, start)
        if len(alphas) != task.n_targets:
            raise ValueError(f"alpha has {len(alphas)} values, but y has {task.n_targets} targets.")
        return solve_each(rows, task, settings, start, alphas)

    def _attributes(self, fit: Fit, task: Task, targets: Targets, coef: Array) -> dict[str, Any]:
        solver = "cholesky" if fit.spectrum else "lbfgs"
        return super()._attributes(fit, task, targets, coef) | {"solver_": solver}
