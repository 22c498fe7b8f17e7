"""Fitting to the optimum: the steps that every batch estimator shares."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from fastglm._threads import thread_count
from fastglm._typing import Array, Table
from fastglm.design.columns import Categories, Columns
from fastglm.design.observations import Observations, Rows
from fastglm.estimators import inputs
from fastglm.estimators.base import parameters
from fastglm.estimators.inference import Inference
from fastglm.exceptions import SeparationWarning
from fastglm.solvers.problem import Fit, NotFiniteError
from fastglm.solvers.quasi_newton import Settings
from fastglm.solvers.solve import Task, solve

# scikit-learn's names for its routes to the optimum, which are accepted and change nothing.
SOLVERS = (
    "auto", "cholesky", "lbfgs", "liblinear", "lsqr", "newton-cd", "newton-cd-gram", "newton-cg",
    "newton-cholesky", "sag", "saga", "sparse_cg", "svd",
)  # fmt: skip


class Targets(NamedTuple):
    """y as the solvers take it."""

    y: Array
    weights: Array | None
    classes: Array | None = None


@parameters
class BatchModel(Inference):
    """A subclass says what y is, which task its parameters set, and how the result is shown."""

    _: KW_ONLY
    fit_intercept: bool = True
    tol: float | None = 1e-8
    max_iter: int | None = None
    warm_start: bool = False
    categories: Categories | None = None
    n_jobs: int | None = None
    verbose: bool | int = False

    def _read_targets(self, y: ArrayLike, n_rows: int, weights: Array | None) -> Targets:
        raise NotImplementedError

    def _task(self, targets: Targets, total_weight: float) -> Task:
        raise NotImplementedError

    def _attributes(self, fit: Fit, task: Task, targets: Targets, coef: Array) -> dict[str, Any]:
        """The fitted attributes. `coef` has a row for each output, in the order of the user's columns."""
        raise NotImplementedError

    def fit(
        self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Self:
        """Find the coefficients that minimise the objective. If this raises, the model is as it was.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Read in place and never changed. It needs no scaling.
        y : array of shape (n_samples,)
        sample_weight : array of shape (n_samples,), optional
            A weight of 3 counts as three copies of the row, and 0 as none.
        offset : array of shape (n_samples,), optional
            A known part of the linear predictor, such as the log of the exposure.
        """
        table = inputs.open_table(X)
        n_rows = inputs.count_rows(table)
        weights = inputs.read_weights(sample_weight, n_rows)
        inputs.refuse_zero_weights(weights)
        targets = self._read_targets(y, n_rows, weights)
        task = self._task(targets, n_rows if targets.weights is None else targets.weights.sum())
        offset = inputs.read_offset(offset, n_rows, task.loss.n_outputs * task.n_targets)
        design, columns = inputs.learn_columns(
            table, self.categories, drop_base=not task.penalty.alpha, weights=targets.weights
        )
        try:
            return self._fit_rows(
                Observations(design, targets.y, targets.weights, offset), task, targets, columns
            )
        except (NotFiniteError, FloatingPointError) as error:
            columns.refuse_non_finite(design)
            raise ValueError(str(error)) from None

    def _fit_rows(self, rows: Rows, task: Task, targets: Targets, columns: Columns) -> Self:
        start = (
            self._warm_start(task, targets, columns)
            if inputs.check_flag("warm_start", self.warm_start)
            else None
        )
        settings = self._settings(task)
        if self.verbose:
            with self._progress(settings):
                fit = self._solve(rows, task, settings, start)
        else:
            fit = self._solve(rows, task, settings, start)
        attributes = self._attributes(fit, task, targets, columns.to_user(fit.coef.T))
        if fit.history:
            losses, thetas = fit.history
            attributes |= {"loss_history_": losses, "intercept_history_": thetas[:, 0]}
            attributes["coef_history_"] = columns.to_user(thetas[:, 1:])
        if fit.separating is not None:
            warnings.warn(_separation_message(fit.separating, columns), SeparationWarning, stacklevel=3)
        elif fit.failure and settings.tol:
            warnings.warn(
                f"{type(self).__name__} did not converge: {fit.failure}.", ConvergenceWarning, stacklevel=3
            )
        if self.__sklearn_is_fitted__():
            for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
                delattr(self, name)
        self.__dict__.update(
            attributes, converged_=not fit.failure and fit.separating is None, _columns=columns
        )
        self._fitted_task, self._total_weight, self._separating = task, rows.total_weight(), fit.separating
        return self

    def _solve(self, rows: Rows, task: Task, settings: Settings, start: Fit | None) -> Fit:
        return solve(rows, task, settings, start)

    def _settings(self, task: Task) -> Settings:
        settings = Settings(
            0.0 if self.tol is None else inputs.check_number("tol", self.tol, 0), n_jobs=self.n_jobs
        )
        if not task.by_descent:
            settings.tol = max(settings.tol, 1e-24)
        if self.max_iter is not None:
            settings.max_iter = inputs.check_count("max_iter", self.max_iter)
        if self.n_jobs is not None:
            thread_count(self.n_jobs)
        return settings

    @contextmanager
    def _progress(self, settings: Settings) -> Iterator[None]:
        with tqdm(desc=type(self).__name__, unit="step") as bar:

            def show(objective: float) -> None:
                bar.set_postfix(objective=f"{objective:.9g}", refresh=False)
                bar.update()

            settings.on_step = show
            yield

    def _warm_start(self, task: Task, targets: Targets, columns: Columns) -> Fit | None:
        """The last fit, if it has the same columns and classes."""
        if not self.__sklearn_is_fitted__() or columns != self._columns:
            return None
        if targets.classes is not None and not np.array_equal(targets.classes, self.classes_):  # type: ignore[attr-defined]
            return None
        coef = columns.to_design(np.atleast_2d(np.asarray(self.coef_, np.float64))).T
        if coef.shape != (len(columns.sources), task.loss.n_outputs * task.n_targets):
            return None
        return Fit(coef, np.zeros(coef.shape[1]) + self.intercept_, 0)


def _separation_message(separating: Array, columns: Columns) -> str:
    if not len(separating):
        return "Every y lies at one end of its range, so the intercept has no finite optimum."
    names = ", ".join(map(repr, columns.design_names()[separating[:20]]))
    more = f" and {len(separating) - 20} more" if len(separating) > 20 else ""
    return (
        f"Some outcomes are predicted perfectly (separation), so the coefficients of {names}{more} have no "
        "finite optimum. Add a penalty, merge rare levels, or drop these columns."
    )
