"""The coefficients at every strength of a penalty."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from fastglm._typing import Array
from fastglm.design.schema import Schema
from fastglm.exceptions import warn
from fastglm.fitting.spec import Spec, read_amounts
from fastglm.fitting.steps import warn_of_separation, with_strengths
from fastglm.inputs.checks import check_count, check_number
from fastglm.inputs.training import Training
from fastglm.inputs.underflow import find_underflow
from fastglm.solvers.path import PathSolver
from fastglm.solvers.proximal.problem import PathPoint

MOST_ALPHAS = 100_000
LARGEST_UNTRIMMED = 4096  # columns of a working set, above which only a fit's non-zeros are kept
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
    schema: Schema

    @property
    def names(self) -> Array:
        """The name of each coefficient, such as `age` or `region[north]`."""
        return self.schema.coef_names()

    @property
    def n_nonzero(self) -> Array:
        """The count of non-zero coefficients at each alpha."""
        return np.asarray((self.coefs != 0).sum(axis=1))

    def coef(self, k: int) -> Array:
        """The coefficients at `alphas[k]`, dense, with a row for each class if there are more than two."""
        row = self.coefs[[k]].toarray()[0] if sp.issparse(self.coefs) else self.coefs[k]
        return row.reshape(*self.intercepts.shape[1:], -1)


def path_solver(training: Training, spec: Spec) -> PathSolver:
    """The solver for multiples of the spec's penalty."""
    return PathSolver(training.rows, with_strengths(training, spec.task_on(training))[0], spec.settings)


def trace_path(
    training: Training, spec: Spec, alphas: Any, eps: Any, may_be_dense: bool
) -> RegularizationPath:
    """The fits at multiples of the spec's penalty: see `regularization_path`."""
    rows, schema, solver = training.rows, training.schema, path_solver(training, spec)
    grid = read_grid(alphas, eps, solver)
    order = np.argsort(-grid, kind="stable")
    trace: Iterable[PathPoint] = solver.trace(grid[order].tolist())
    if spec.verbose:
        trace = tqdm(trace, "regularization_path", len(grid), unit="alpha")
    found = [own.moved_to(own.support) if len(own.columns) > LARGEST_UNTRIMMED else own for own in trace]
    last = found[-1].moved_to(np.arange(rows.n_columns)).fit.coef
    if cause := find_underflow(rows, spec.times(grid.min()).task(schema, training.targets), last, schema):
        raise ValueError(cause)
    fits = [found[k] for k in np.argsort(order).tolist()]
    if separating := [point.fit.separating for point in fits if point.fit.separating is not None]:
        warn_of_separation(separating[0], schema)
    elif failures := [point.fit.failure for point in fits if point.fit.failure]:
        message = f"The path did not converge at {len(failures)} of {len(fits)} alphas: {failures[0]}."
        warn(message, ConvergenceWarning)
    intercepts = np.array([point.fit.intercept for point in fits])
    return RegularizationPath(
        grid,
        stack_coefs(fits, schema, may_be_dense),
        intercepts[:, 0] if intercepts.shape[1] == 1 else intercepts,
        np.array([point.fit.n_iter for point in fits]),
        np.array([not point.fit.failure and point.fit.separating is None for point in fits]),
        training.targets.classes,
        schema,
    )


def read_grid(alphas: Any, eps: Any, solver: PathSolver) -> Array:
    """The alphas that were given, or that many from where the path starts."""
    depth = None if eps is None else check_number("eps", eps, 0, 1, above=True)
    if alphas is None or isinstance(alphas, Integral):
        return solver.grid(100 if alphas is None else check_count("alphas", alphas, 1, MOST_ALPHAS), depth)
    return read_amounts("alphas", alphas)


def stack_coefs(fits: list[PathPoint], schema: Schema, may_be_dense: bool) -> Any:
    """A row for each fit, with one output after another, in the order of the user's columns."""
    size, width = schema.width, len(fits[0].fit.intercept)
    place, blocks = schema.to_design(np.arange(size)), []
    for _, group in groupby(fits, lambda point: id(point.columns)):  # those of one working set
        run = list(group)
        indices = (place[run[0].columns, None] + size * np.arange(width)).ravel()
        blocks.append((indices, np.array([point.fit.coef for point in run]).reshape(len(run), -1)))
    if may_be_dense and len(fits) * size * width <= LARGEST_DENSE:
        dense, first = np.zeros((len(fits), size * width)), 0
        for indices, values in blocks:
            dense[first : first + len(values), indices] = values
            first += len(values)
        return dense
    starts = np.cumsum([0] + [point.fit.coef.size for point in fits])
    indices = np.concatenate([np.tile(indices, len(values)) for indices, values in blocks])
    values = np.concatenate([values.ravel() for _, values in blocks])
    coefs = sp.csr_array((values, indices, starts), shape=(len(fits), size * width))
    coefs.eliminate_zeros()
    coefs.sort_indices()
    return coefs
