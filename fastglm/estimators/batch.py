"""Fitting to the optimum: the steps that every batch estimator shares."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.design.batches import Source
from fastglm.design.observations import Observations, Rows
from fastglm.design.schema import Categories, Schema
from fastglm.estimators.base import parameters
from fastglm.estimators.inference import Inference
from fastglm.estimators.progress import counting_rows, progress
from fastglm.estimators.training import Targets
from fastglm.exceptions import SeparationWarning, warn
from fastglm.inputs.checks import check_count, check_flag, check_number
from fastglm.inputs.dask import Partitions
from fastglm.inputs.streams import Stream
from fastglm.inputs.survey import Encoder
from fastglm.inputs.tables import NamingBadValues, is_dask, learn_schema, read_recipe
from fastglm.inputs.targets import read_offset
from fastglm.inputs.underflow import find_underflow
from fastglm.solvers.dispatch import Task, solve
from fastglm.solvers.problem import Fit
from fastglm.solvers.smooth.lbfgs import Settings

# scikit-learn's names for its routes to the optimum, which are accepted and change nothing.
SOLVERS = (
    "auto", "cholesky", "lbfgs", "liblinear", "lsqr", "newton-cd", "newton-cd-gram", "newton-cg",
    "newton-cholesky", "sag", "saga", "sparse_cg", "svd",
)  # fmt: skip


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

    def _task(self, targets: Targets, total_weight: float) -> Task:
        raise NotImplementedError

    def _attributes(self, fit: Fit, task: Task, targets: Targets, coef: Array) -> dict[str, Any]:
        """The fitted attributes. `coef` has a row for each output, in the order of the user's columns."""
        raise NotImplementedError

    def _leftovers(self, fit: Fit, rows: Rows) -> dict[str, Any]:
        """Private attributes, for training that goes on from this fit."""
        return {}

    def _with_factors(self, task: Task, columns: Schema) -> Task:
        """The task, with each column's own share of the penalty."""
        return task

    def _weakest_ridge(self, task: Task) -> Array | float:
        """What the penalty adds to the diagonal of the Gram matrix, for every target."""
        return task.penalty.ridge

    @threaded
    def fit(
        self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Self:
        """Find the coefficients that minimise the objective. If this raises, the model is as it was.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Read in place and never changed. It needs no scaling. A Dask array or frame stays where it is.
        y : array of shape (n_samples,)
        sample_weight : array of shape (n_samples,), optional
            A weight of 3 counts as three copies of the row, and 0 as none.
        offset : array of shape (n_samples,), optional
            A known part of the linear predictor, such as the log of the exposure.
        """
        if is_dask(X):
            with self._surveyed(Partitions(X, y, sample_weight, offset)) as found:
                return self._fit_rows(*found, show_steps=False)
        table, targets = self._open(X, y, sample_weight)
        y, weights = targets.y, targets.weights
        task = self._task(targets, len(y) if weights is None else weights.sum())
        offset = read_offset(offset, len(y), task.n_outputs)
        design, columns = learn_schema(table, read_recipe(self.categories), task.bases, weights)
        with NamingBadValues(columns, rows := Observations(design, y, weights, offset)):
            return self._fit_rows(rows, task, targets, columns)

    @threaded
    def fit_batches(
        self,
        open_batches: Callable[[], Iterable[Any]],
        y: str | None = None,
        sample_weight: str | None = None,
        offset: str | None = None,
    ) -> Self:
        """`fit`, on data that comes in batches and need not fit in memory. It reaches the same optimum.

        Parameters
        ----------
        open_batches : callable
            Called once for each pass, it yields the same batches each time. A batch is `(X, y)`,
            `(X, y, sample_weight)` or `(X, y, sample_weight, offset)`, each as `fit` takes it.
        y, sample_weight, offset : str, optional
            Where each batch is one frame: the names of these columns. The other columns are X.
        """
        with self._surveyed(Stream(open_batches, (y, sample_weight, offset))) as found:
            return self._fit_rows(*found, show_steps=False)

    @contextmanager
    def _surveyed(self, source: Source) -> Iterator[tuple[Rows, Task, Targets, Schema]]:
        """Make the first pass over a source, and give what `_fit_rows` takes."""
        trial = self._task(Targets(np.zeros(1), None, np.arange(2)), 1.0)
        self._settings(trial)  # so that bad parameters are refused before a long pass
        with counting_rows(type(self).__name__, source) if self.verbose else nullcontext():
            wants_squares = trial.loss.is_least_squares and not trial.by_descent
            survey, targets, class_weights = self._survey(source, wants_squares)
            task = self._task(targets, survey.weight)
            columns = read_recipe(self.categories).schema(survey.draft, task.bases)
            ridge = self._weakest_ridge(self._with_factors(task, columns))
            if survey.squares and (digest := survey.squares.digest(columns, ridge)):
                yield digest.pseudo_rows(targets.y.shape[1:]), task, targets, columns
                return
            encoder = Encoder(columns, task.n_outputs, self._y_reader(), targets.classes, class_weights)
            rows = survey.rows(source, encoder)
            del survey  # with its pieces of the sample
            with NamingBadValues(columns, rows):
                yield rows.if_all_kept() or rows, task, targets, columns

    def _fit_rows(
        self,
        rows: Rows,
        task: Task,
        targets: Targets,
        columns: Schema,
        *,
        show_steps: bool = True,
        is_partial: bool = False,
    ) -> Self:
        task = self._with_factors(task, columns)
        start, settings = self._warm_start(task, targets, columns), self._settings(task)
        with progress(type(self).__name__, settings) if self.verbose and show_steps else nullcontext():
            fit = self._solve(rows, task, settings, start)
        if cause := find_underflow(rows, task, fit.coef, columns):
            if not is_partial:  # else later rows may be larger
                raise ValueError(cause)
            fit.failure = cause.rstrip(".")
        attributes = self._attributes(fit, task, targets, columns.to_user(fit.coef.T))
        attributes |= self._leftovers(fit, rows) | _history(fit, columns)
        if fit.separating is not None:
            warn(_separation_message(fit.separating, columns), SeparationWarning)
        elif fit.failure and settings.tol:
            message = f"{type(self).__name__} did not converge: {fit.failure}."
            warn(message, ConvergenceWarning)
        if self.__sklearn_is_fitted__():
            for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
                delattr(self, name)
        self.__dict__.update(attributes)
        self._columns, self.converged_ = columns, not fit.failure and fit.separating is None
        self._fitted_task, self._total_weight, self._separating = task, rows.total_weight(), fit.separating
        return self

    def _solve(self, rows: Rows, task: Task, settings: Settings, start: Fit | None) -> Fit:
        return solve(rows, task, settings, start)

    def _settings(self, task: Task) -> Settings:
        settings = Settings(0.0 if self.tol is None else check_number("tol", self.tol, 0))
        if not task.by_descent:
            settings.tol = max(settings.tol, 1e-24)
        if self.max_iter is not None:
            settings.max_iter = check_count("max_iter", self.max_iter)
        return settings

    def _warm_start(self, task: Task, targets: Targets, columns: Schema) -> Fit | None:
        """The last fit, if it has the same columns and classes and was not separated."""
        if not (check_flag("warm_start", self.warm_start) and self.__sklearn_is_fitted__()):
            return None
        if columns != self._columns or not self._has_classes(targets) or self._separating is not None:
            return None
        if (coef := self._design_coef()).shape != (columns.width, task.n_outputs):
            return None
        return Fit(coef, np.zeros(task.n_outputs) + self.intercept_, 0)


def _history(fit: Fit, columns: Schema) -> dict[str, Array]:
    if not fit.history:
        return {}
    losses, thetas = fit.history
    coefs = columns.to_user(thetas[:, 1:])
    return {"loss_history_": losses, "intercept_history_": thetas[:, 0], "coef_history_": coefs}


def _separation_message(separating: Array, columns: Schema) -> str:
    if not len(separating):
        return "Every y lies at one end of its range, so the intercept has no finite optimum."
    names = ", ".join(map(repr, columns.design_names()[separating[:20]]))
    more = f" and {len(separating) - 20} more" if len(separating) > 20 else ""
    return (
        f"Some outcomes are predicted perfectly (separation), so the coefficients of {names}{more} have no "
        "finite optimum. Add a penalty, merge rare levels, or drop these columns."
    )
