"""Fitting to the optimum: the steps that every batch estimator shares."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from fastglm._threads import thread_count
from fastglm._typing import Array, Table
from fastglm.design.batches import Source
from fastglm.design.columns import Categories, Columns
from fastglm.design.observations import Observations, Rows
from fastglm.estimators import inputs
from fastglm.estimators.base import parameters
from fastglm.estimators.cluster import Partitions
from fastglm.estimators.inference import Inference
from fastglm.estimators.linear import LinearClassifier
from fastglm.estimators.streams import Stream
from fastglm.estimators.survey import Encoder, Survey, Surveyor
from fastglm.estimators.underflow import find_underflow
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


@contextmanager
def progress(name: str, settings: Settings) -> Iterator[None]:
    """Show a bar with the objective while a solver runs with these settings."""
    with tqdm(desc=name, unit="step") as bar:

        def show(objective: float) -> None:
            bar.set_postfix(objective=f"{objective:.9g}", refresh=False)
            bar.update()

        settings.on_step = show
        yield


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

    def _leftovers(self, fit: Fit, rows: Rows) -> dict[str, Any]:
        """Private attributes, for training that goes on from this fit."""
        return {}

    def _with_factors(self, task: Task, columns: Columns) -> Task:
        """The task, with each column's own share of the penalty."""
        return task

    def _weakest_ridge(self, task: Task) -> Array | float:
        """What the penalty adds to the diagonal of the Gram matrix, for every target."""
        return task.penalty.ridge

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
        if inputs.is_dask(X):
            with self._surveyed(Partitions(X, y, sample_weight, offset)) as found:
                return self._fit_rows(*found, show_steps=False)
        table = inputs.open_table(X)
        n_rows = inputs.count_rows(table)
        weights = inputs.read_weights(sample_weight, n_rows)
        inputs.refuse_zero_weights(weights)
        targets = self._read_targets(y, n_rows, weights)
        task = self._task(targets, n_rows if targets.weights is None else targets.weights.sum())
        offset = inputs.read_offset(offset, n_rows, task.loss.n_outputs * task.n_targets)
        design, columns = inputs.learn_columns(
            table, self.categories, bases=task.bases, weights=targets.weights
        )
        try:
            return self._fit_rows(
                Observations(design, targets.y, targets.weights, offset), task, targets, columns
            )
        except (NotFiniteError, FloatingPointError) as error:
            columns.refuse_non_finite(design)
            raise ValueError(str(error)) from None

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
        with self._surveyed(Stream(open_batches, (y, sample_weight, offset), self.n_jobs)) as found:
            return self._fit_rows(*found, show_steps=False)

    @contextmanager
    def _surveyed(self, source: Source) -> Iterator[tuple[Rows, Task, Targets, Columns]]:
        """Make the first pass over a source, and give what `_fit_rows` takes."""
        trial = self._task(Targets(np.zeros(1), None, np.arange(2)), 1.0)  # refuses bad parameters at once
        surveyor = self._surveyor(trial, trial.loss.is_least_squares and not trial.by_descent)
        with self._counting_rows(source):
            survey, targets, class_weights = self._survey(source, surveyor)
            task = self._task(targets, survey.weight)
            columns = survey.layout.columns(surveyor.categories, bases=task.bases)
            ridge = self._weakest_ridge(self._with_factors(task, columns))
            if survey.squares and (digest := survey.squares.digest(columns, ridge)):
                yield digest.stand_ins(targets.y.shape[1:]), task, targets, columns
                return
            n_outputs = task.loss.n_outputs * task.n_targets
            rows = survey.rows(
                source, Encoder(columns, n_outputs, surveyor.read_y, targets.classes, class_weights)
            )
            del survey  # with its pieces of the sample
            try:
                yield rows.if_all_kept() or rows, task, targets, columns
            except (NotFiniteError, FloatingPointError) as error:
                rows.fold(lambda block: columns.refuse_non_finite(block.design), lambda a, b: None)
                raise ValueError(str(error)) from None

    def _surveyor(self, task: Task, wants_squares: bool) -> Surveyor:
        read_y = None if isinstance(self, LinearClassifier) else partial(_read_y, clone(self))
        categories = inputs.read_categories(self.categories)
        return Surveyor(read_y, categories, wants_squares, self._settings(task).n_jobs)

    def _survey(self, source: Source, surveyor: Surveyor) -> tuple[Survey, Targets, Array | None]:
        """The first pass, the targets of a few rows, and the weight of each class unless all are 1."""
        survey = source.fold(surveyor, surveyor.join)
        inputs.refuse_zero_weights(np.array([survey.weight]))
        if not survey.classes:
            return survey, Targets(survey.first_y, None), None
        labels, totals = survey.classes
        targets = self._read_targets(labels, len(labels), totals)  # one row stands for each class
        if targets.weights is None or np.array_equal(targets.weights, totals):
            return survey, targets, None
        class_weights = targets.weights[totals > 0] / totals[totals > 0]
        return replace(survey, weight=float(targets.weights.sum())), targets, class_weights

    def _training_rows(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        offset: ArrayLike | None,
        groups: Any = None,
    ) -> tuple[Rows, bool]:
        if not inputs.is_dask(X):
            return super()._training_rows(X, y, sample_weight, offset)
        columns, task = self._fitted_columns(), self._fitted_task
        source, surveyor = Partitions(X, y, sample_weight, offset, groups), self._surveyor(task, False)
        survey, targets, class_weights = self._survey(source, surveyor)
        self._refuse_other_targets(targets)
        n_outputs = task.loss.n_outputs * task.n_targets
        encoder = Encoder(columns, n_outputs, surveyor.read_y, targets.classes, class_weights)
        return survey.rows(source, encoder), sample_weight is not None or class_weights is not None

    @contextmanager
    def _counting_rows(self, source: Source) -> Iterator[None]:
        if not self.verbose:
            yield
            return
        with tqdm(desc=type(self).__name__, unit=" rows", unit_scale=True) as bar:
            shown = 0

            def show(n_rows: int) -> None:
                nonlocal shown
                if shown != source.n_passes:
                    shown = source.n_passes
                    bar.set_description_str(f"{type(self).__name__}, pass {shown}", refresh=False)
                    bar.reset(source.first.n_rows or None)
                bar.update(n_rows)

            source.on_rows = show
            yield

    def _fit_rows(
        self,
        rows: Rows,
        task: Task,
        targets: Targets,
        columns: Columns,
        *,
        show_steps: bool = True,
        is_partial: bool = False,
    ) -> Self:
        task = self._with_factors(task, columns)
        start = (
            self._warm_start(task, targets, columns)
            if inputs.check_flag("warm_start", self.warm_start)
            else None
        )
        settings = self._settings(task)
        if self.verbose and show_steps:
            with progress(type(self).__name__, settings):
                fit = self._solve(rows, task, settings, start)
        else:
            fit = self._solve(rows, task, settings, start)
        if cause := find_underflow(rows, task, fit.coef, columns):
            if not is_partial:
                raise ValueError(cause)
            fit.failure = cause.rstrip(".")
        attributes = self._attributes(fit, task, targets, columns.to_user(fit.coef.T))
        attributes |= self._leftovers(fit, rows)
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

    def _warm_start(self, task: Task, targets: Targets, columns: Columns) -> Fit | None:
        """The last fit, if it has the same columns and classes and was not separated."""
        if not self.__sklearn_is_fitted__() or columns != self._columns or self._separating is not None:
            return None
        if targets.classes is not None and not np.array_equal(targets.classes, self.classes_):  # type: ignore[attr-defined]
            return None
        coef = columns.to_design(np.atleast_2d(np.asarray(self.coef_, np.float64))).T
        if coef.shape != (len(columns.sources), task.loss.n_outputs * task.n_targets):
            return None
        return Fit(coef, np.zeros(coef.shape[1]) + self.intercept_, 0)


def _read_y(model: BatchModel, y: Array) -> Array:
    return model._read_targets(y, len(y), None).y


def _separation_message(separating: Array, columns: Columns) -> str:
    if not len(separating):
        return "Every y lies at one end of its range, so the intercept has no finite optimum."
    names = ", ".join(map(repr, columns.design_names()[separating[:20]]))
    more = f" and {len(separating) - 20} more" if len(separating) > 20 else ""
    return (
        f"Some outcomes are predicted perfectly (separation), so the coefficients of {names}{more} have no "
        "finite optimum. Add a penalty, merge rare levels, or drop these columns."
    )
