"""Ridge regression with its penalty chosen by exact leave-one-out, or on folds."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import get_scorer

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.schema import Schema
from fastglm.estimators.base import parameters
from fastglm.estimators.least_squares import LeastSquares
from fastglm.estimators.penalized import read_amounts
from fastglm.estimators.selection import Candidates, CrossValidated, Trials
from fastglm.estimators.training import Targets
from fastglm.inputs.checks import check_choice, check_flag
from fastglm.penalties import Penalty
from fastglm.selection.scoring import DEVIANCE, weight_option
from fastglm.solvers.dispatch import Task, solve_each
from fastglm.solvers.least_squares.leave_one_out import leave_one_out
from fastglm.solvers.path import PathSolver
from fastglm.solvers.problem import Problem


@parameters
class RidgeCV(LeastSquares, CrossValidated):
    """`Ridge` with `alpha` chosen by exact leave-one-out, which costs about three fits for all the alphas.

    Parameters
    ----------
    alphas : array
        The strengths to try. For leave-one-out they must be above 0.
    cv : int, splitter or list of (train, test) row numbers, optional
        Folds to use in place of leave-one-out, which leaves out each row with all of its weight.
    scoring : str or callable, optional
        By default, minus the mean squared error for leave-one-out, and R² on folds.
    store_cv_results : bool
        Whether to keep `cv_results_`. Only for leave-one-out.
    alpha_per_target : bool
        Whether each column of y gets its own alpha. Only for leave-one-out.
    gcv_mode
        Accepted for programs written for scikit-learn. It changes nothing.
    rule
        As in `GLMCV`. See `Ridge` for the other parameters.

    Attributes
    ----------
    alpha_, best_score_ : float or ndarray of shape (n_targets,)
    alphas_ : ndarray of shape (n_alphas,)
    scores_ : ndarray of shape (n_folds, 1, n_alphas)
        Leave-one-out counts as one fold, or with `alpha_per_target` as one for each target.
    cv_results_ : ndarray of shape (n_samples, n_alphas) or (n_samples, n_targets, n_alphas)
        Each row's weighted squared error, or with a `scoring`, its prediction.
    """

    alphas: ArrayLike = (0.1, 1.0, 10.0)
    _: KW_ONLY
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False

    def _penalty(self, total_weight: float) -> Penalty:
        check_choice("gcv_mode", self.gcv_mode, (None, "auto", "svd", "eigen"))
        for name in "store_cv_results", "alpha_per_target":
            if check_flag(name, getattr(self, name)) and self.cv is not None:
                raise ValueError(f"{name}=True needs leave-one-out, which is cv=None.")
        return self._mixture(1.0, 0.0)

    def _candidates(self, solver_at: Callable[[float], PathSolver]) -> Candidates:
        return Candidates(np.zeros(1), read_amounts("alphas", self.alphas)[None])

    def _default_scoring(self) -> str:
        return "r2"

    def _report(self, trials: Trials, columns: Schema) -> dict[str, Any]:
        return {"alphas_": trials.candidates.alphas[0]}

    def _fit_rows(self, rows: Rows, task: Task, targets: Targets, columns: Schema, **_: Any) -> Self:
        if self.cv is not None:
            return super()._fit_rows(rows, task, targets, columns)
        assert isinstance(rows, Observations)
        alphas = read_amounts("alphas", self.alphas)
        kept = np.arange(rows.n_rows) if rows.weights is None else np.flatnonzero(rows.weights)
        self._refuse_unless_closed_form(alphas, len(kept))
        counted = rows if len(kept) == rows.n_rows else rows.take(kept)
        ridge = self._with_factors(task, columns).penalty.ridge
        problem = Problem.of(counted, task.loss, ridge, task.fit_intercept, task.n_targets)
        errors, fit_at = leave_one_out(problem, counted, alphas)
        apart = self.alpha_per_target and task.n_targets > 1
        groups = [slice(k, k + 1) for k in range(task.n_targets)] if apart else [slice(None)]
        scores = np.array([self._scores(counted, errors, group) for group in groups])
        best = [self._choose(alphas, scores[k], counted, errors[:, group]) for k, group in enumerate(groups)]
        chosen, best_scores = alphas[best], scores[range(len(best)), best]
        found = {
            "alpha_": chosen if apart else float(chosen[0]),
            "alphas_": alphas,
            "scores_": scores[:, None],
        }
        found["best_score_"] = best_scores if apart else float(best_scores[0])
        if self.store_cv_results:
            results = np.full((rows.n_rows, *errors.shape[1:]), 0.0 if self.scoring is None else np.nan)
            y = counted.y.reshape(*errors.shape[:2], 1)
            results[kept] = _weighted_squares(counted, errors) if self.scoring is None else y - errors
            found["cv_results_"] = results.reshape(*rows.y.shape, -1)
        self._pending.fit = fit_at(np.resize(best, task.n_targets))
        if apart and not self._pending.fit:
            each = self._with_factors(task, columns), self._settings(task), None, chosen.tolist()
            self._pending.fit = solve_each(rows, *each)
        self._refit(rows, replace(task, penalty=task.penalty.times(chosen.max())), targets, columns)
        self.__dict__.update(found)
        return self

    def _refuse_unless_closed_form(self, alphas: Array, n_rows: int) -> None:
        if n_rows < 2:
            raise ValueError("Leave-one-out needs two rows or more, but there is one sample.")
        if not alphas.all():
            raise ValueError("For leave-one-out, alphas must be above 0. Pass cv=5 to try 0.")
        if self.positive or self._pending.groups is not None:
            raise ValueError("Leave-one-out takes neither positive=True nor groups. Give cv a splitter.")
        if check_choice("rule", self.rule, ("best", "1se")) == "1se" and self.scoring is not None:
            raise ValueError("With leave-one-out, rule='1se' needs a score for each row: leave scoring=None.")

    def _scores(self, rows: Observations, errors: Array, targets: slice) -> Array:
        errors = errors[:, targets]
        if self.scoring is None:
            weighted = errors if rows.weights is None else errors * rows.weights[:, None, None]
            return -np.einsum("itk,itk->k", weighted, errors) / errors[..., 0].size
        scorer = get_scorer("neg_mean_squared_error" if self.scoring == DEVIANCE else self.scoring)
        y = rows.y.reshape(len(errors), -1)[:, targets]
        options, shape = weight_option(scorer, rows.weights), y.shape[: 1 + (y.shape[1] > 1)]
        predictions = ((y - errors[..., k]).reshape(shape) for k in range(errors.shape[2]))
        return np.array(
            [scorer(_Predicted(), predicted, y.reshape(shape), **options) for predicted in predictions]
        )

    def _choose(self, alphas: Array, scores: Array, rows: Observations, errors: Array) -> int:
        if not np.isfinite(scores).any():
            raise ValueError(
                "No alpha has a finite leave-one-out score: some row decides a coefficient alone."
            )
        best = int(np.nanargmax(scores))
        if self.rule == "best":
            return best
        error = _weighted_squares(rows, errors[..., [best]]).mean(axis=1).std(ddof=1) / len(errors) ** 0.5
        return int(np.argmax(np.where(scores >= scores[best] - error, alphas, -1)))


def _weighted_squares(rows: Observations, errors: Array) -> Array:
    return errors**2 if rows.weights is None else errors**2 * rows.weights[:, None, None]


class _Predicted(RegressorMixin, BaseEstimator):
    """Hands a scorer the predictions that it is given as X."""

    def predict(self, predictions: Array) -> Array:
        return predictions
