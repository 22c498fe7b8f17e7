"""The coefficients at every strength of a penalty."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from numbers import Integral
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from fastglm._typing import Array, Table
from fastglm.design.observations import Rows
from fastglm.design.schema import Schema
from fastglm.estimators.batch import _separation_message
from fastglm.estimators.glm import GLM
from fastglm.estimators.logistic import LogisticRegression
from fastglm.estimators.penalized import read_amounts
from fastglm.estimators.training import Targets
from fastglm.exceptions import SeparationWarning, warn
from fastglm.families import Family
from fastglm.inputs.checks import check_count, check_number
from fastglm.inputs.underflow import find_underflow
from fastglm.solvers.dispatch import Task
from fastglm.solvers.path import PathSolver
from fastglm.solvers.proximal.kkt import SparseFit

MOST_ALPHAS = 100_000
LARGEST_DENSE = 2**22  # coefficients in a path


@dataclass(frozen=True, eq=False)
class RegularizationPath:
    """The result of `regularization_path`.

    Attributes
    ----------
    alphas : ndarray of shape (n_alphas,)
    coefs : ndarray or sparse array of shape (n_alphas, n_coefficients)
        Sparse if X is, or if it would be large. For more than two classes, a row has the coefficients of
        one class after another.
    intercepts : ndarray of shape (n_alphas,) or (n_alphas, n_classes)
    n_iter, converged : ndarray of shape (n_alphas,)
    classes : ndarray or None
        The labels, for `family="multinomial"`.
    """

    alphas: Array
    coefs: Any
    intercepts: Array
    n_iter: Array
    converged: Array
    classes: Array | None
    columns: Schema

    @property
    def names(self) -> Array:
        """The name of each coefficient, such as `age` or `region[north]`."""
        return self.columns.to_user(self.columns.design_names())

    @property
    def n_nonzero(self) -> Array:
        """The count of non-zero coefficients at each alpha."""
        return np.asarray((self.coefs != 0).sum(axis=1))

    def coef(self, k: int) -> Array:
        """The coefficients at `alphas[k]`, dense, with a row for each class if there are more than two."""
        row = self.coefs[[k]].toarray()[0] if sp.issparse(self.coefs) else self.coefs[k]
        return row.reshape(*self.intercepts.shape[1:], -1)


def regularization_path(
    X: Table,
    y: ArrayLike,
    family: str | Family = "gaussian",
    l1_ratio: float = 1.0,
    alphas: ArrayLike | int | None = None,
    *,
    eps: float | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    **options: Any,
) -> RegularizationPath:
    """Fit `GLM(family, alpha=alpha, l1_ratio=l1_ratio, **options)` at each alpha, sharing the work.

    Parameters
    ----------
    X, y, sample_weight, offset
        As in `GLM.fit`.
    family : str or family
        As in `GLM`, or "multinomial" for softmax on class labels.
    l1_ratio : float
        From 0 for ridge to 1 for the lasso.
    alphas : array or int, optional
        The strengths, in any order, or how many to use (100 by default). A count gives geometric steps down
        from the alpha at which every penalised coefficient is just zero.
    eps : float, optional
        The last alpha of such a grid over its first. For the lasso and the elastic net it is 0.001, or 0.01
        if there are as many columns as rows.
    **options
        `link`, `penalty`, `penalty_factor`, `positive`, `fit_intercept`, `categories`, `tol`, `max_iter`,
        `n_jobs` and `verbose`, as in `GLM`.
    """
    tracer_type = _SoftmaxTracer if isinstance(family, str) and family == "multinomial" else _Tracer
    tracer = tracer_type(family, alpha=1.0, l1_ratio=l1_ratio, **options)
    tracer.alphas, tracer.eps, tracer.may_be_dense = alphas, eps, not sp.issparse(X)
    return tracer.fit(X, y, sample_weight, offset).path


class _Tracer(GLM):
    """Reads its input as `GLM` does, and then finds a path in place of one fit."""

    alphas: Any
    eps: Any
    may_be_dense: bool
    path: RegularizationPath

    def _fit_rows(self, rows: Rows, task: Task, targets: Targets, columns: Schema, **_: Any) -> Self:
        solver = PathSolver(rows, self._with_factors(task, columns), self._settings(task))
        grid = read_grid(self.alphas, self.eps, solver)
        order = np.argsort(-grid, kind="stable")
        trace: Iterable[SparseFit] = solver.trace(grid[order].tolist())
        if self.verbose:
            trace = tqdm(trace, "regularization_path", len(grid), unit="alpha")
        found = [
            sparse.moved_to(sparse.support) if len(sparse.columns) > 4096 else sparse for sparse in trace
        ]
        last = found[-1].moved_to(np.arange(rows.n_columns)).fit.coef
        weakest = replace(task, penalty=self._with_factors(task, columns).penalty.at(grid.min()))
        if cause := find_underflow(rows, weakest, last, columns):
            raise ValueError(cause)
        fits = [found[k] for k in np.argsort(order).tolist()]
        _warn_of_failures(fits, columns)
        intercepts = np.array([sparse.fit.intercept for sparse in fits])
        self.path = RegularizationPath(
            grid,
            stack_coefs(fits, columns, self.may_be_dense),
            intercepts[:, 0] if intercepts.shape[1] == 1 else intercepts,
            np.array([sparse.fit.n_iter for sparse in fits]),
            np.array([not sparse.fit.failure and sparse.fit.separating is None for sparse in fits]),
            targets.classes,
            columns,
        )
        return self


class _SoftmaxTracer(_Tracer):
    def _read_targets(self, y: ArrayLike, n_rows: int, weights: Array | None) -> Targets:
        return LogisticRegression()._read_targets(y, n_rows, weights)

    def _y_reader(self) -> None:
        return None

    def _task(self, targets: Targets, total_weight: float) -> Task:
        task = LogisticRegression(fit_intercept=self.fit_intercept)._task(targets, total_weight)
        return replace(task, penalty=self._penalty().times(total_weight))


def read_grid(alphas: Any, eps: Any, solver: PathSolver) -> Array:
    """The alphas that were given, or that many from where the path starts."""
    depth = None if eps is None else check_number("eps", eps, 0, 1, above=True)
    if alphas is None or isinstance(alphas, Integral):
        return solver.grid(100 if alphas is None else check_count("alphas", alphas, 1, MOST_ALPHAS), depth)
    return read_amounts("alphas", alphas)


def stack_coefs(fits: list[SparseFit], columns: Schema, may_be_dense: bool) -> Any:
    """A row for each fit, with one output after another, in the order of the user's columns."""
    size, width = len(columns.sources), len(fits[0].fit.intercept)
    place, blocks = columns.to_design(np.arange(size)), []
    for _, group in groupby(fits, lambda sparse: id(sparse.columns)):  # those of one working set
        run = list(group)
        indices = (place[run[0].columns, None] + size * np.arange(width)).ravel()
        blocks.append((indices, np.array([sparse.fit.coef for sparse in run]).reshape(len(run), -1)))
    if may_be_dense and len(fits) * size * width <= LARGEST_DENSE:
        dense, first = np.zeros((len(fits), size * width)), 0
        for indices, values in blocks:
            dense[first : first + len(values), indices] = values
            first += len(values)
        return dense
    starts = np.cumsum([0] + [sparse.fit.coef.size for sparse in fits])
    indices = np.concatenate([np.tile(indices, len(values)) for indices, values in blocks])
    values = np.concatenate([values.ravel() for _, values in blocks])
    coefs = sp.csr_array((values, indices, starts), shape=(len(fits), size * width))
    coefs.eliminate_zeros()
    coefs.sort_indices()
    return coefs


def _warn_of_failures(fits: list[SparseFit], columns: Schema) -> None:
    separating = [sparse.fit.separating for sparse in fits if sparse.fit.separating is not None]
    if separating:
        warn(_separation_message(separating[0], columns), SeparationWarning)
    elif failures := [sparse.fit.failure for sparse in fits if sparse.fit.failure]:
        message = f"The path did not converge at {len(failures)} of {len(fits)} alphas: {failures[0]}."
        warn(message, ConvergenceWarning)
