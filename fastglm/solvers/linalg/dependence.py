"""Unpenalised columns that others explain leave many equal optima. This picks the one that the manual names.

A column that earlier ones explain gets 0, and so does one that is constant but for rounding. Least squares,
and any model on a small table with under two rows a column, gets the coefficients of least norm instead.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.subsets import selector
from fastglm.solvers import check, costs
from fastglm.solvers.linalg.cholesky import REFINABLE
from fastglm.solvers.linalg.conjugate import column_dots, conjugate_gradients
from fastglm.solvers.linalg.null_space import MOST_PROBES, NullSpace, by_probes
from fastglm.solvers.linalg.qr import ROUNDING, by_cholesky, by_qr
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit

SMALL_TABLE = 2**22  # numbers
FAR_CENTRE = 1e4  # a term at the centre this many times the predictor there may be that of a constant
UNSEEN_MOVE = 1e-7  # of the predictors, beside their size
UNSEEN_RISE = 1e-9  # of the objective
FEW_FREE = 0.5  # share of the columns that go unpenalised
PROBE_TOL, PROBE_PASSES = 1e-12, 500


@dataclass
class Dependencies:
    """Those of one design under one ridge, which fits to other targets share."""

    found: tuple[NullSpace | None, bool] | None = None

    def null_space(self, problem: Problem, sizes: Array) -> tuple[NullSpace | None, bool]:
        self.found = self.found or _null_space(problem.weighted_squares(), sizes)
        return self.found


def settle_dependent(problem: Problem, fit: Fit, refit: Callable[[Problem], Fit], known: Dependencies) -> Fit:
    """The same optimum, with the coefficients that the manual names.

    `refit` solves a problem with fewer columns, where `fit` has leant on the rounding in dependent ones.
    """
    if not problem.quadratic.free[1:].any():
        return fit
    theta = problem.pack(fit.coef, fit.intercept).reshape(problem.n_groups, -1)
    may_be_constant = abs(problem.spec.centre * fit.coef.T).max() > FAR_CENTRE * abs(theta[0]).max()
    if fit.is_full_rank and not may_be_constant:
        return fit
    squares = problem.weighted_squares()
    sizes = np.sqrt(squares.evaluate(np.zeros(squares.size), kernels.DIAGONAL)[1][squares.size :])
    is_constant = sizes <= ROUNDING * sizes[0] * abs(np.r_[0, problem.spec.centre])
    if theta[is_empty := (sizes == 0) & problem.quadratic.free].any():  # as a warm start may have left them
        theta[is_empty] = 0
        coef, intercept = problem.unpack(theta)
        fit = replace(fit, coef=coef, intercept=intercept)
    if (theta[is_constant & problem.quadratic.free] != 0).any():
        return _refit_without(problem, np.flatnonzero(is_constant & problem.quadratic.free), refit)
    return fit if fit.is_full_rank else _along_null_space(problem, fit, sizes * ~is_constant, refit, known)


def _along_null_space(
    problem: Problem, fit: Fit, sizes: Array, refit: Callable[[Problem], Fit], known: Dependencies
) -> Fit:
    rows, outputs = problem.rows, problem.weighted_squares(width=problem.n_outputs)
    theta = problem.pack(fit.coef, fit.intercept).reshape(problem.n_groups, -1)
    unseen = UNSEEN_MOVE**2 * outputs.evaluate(theta.ravel())[0].value

    def moved_to(other: Array, rounded: Array | None = None) -> Fit | None:
        if outputs.evaluate((other - theta).ravel())[0].value > unseen:
            return None
        # Beside the predictors of separated rows, even a move that ruins the others is unseen. At an edge,
        # rounding alone can raise the loss, and the barrier judges that.
        before, after = (problem.evaluate(point.ravel())[0].value for point in (theta, other))
        highest = before * (1 + UNSEEN_RISE) + check.value_rounding(problem, before)
        if after > highest and not problem.loss.has_edge:
            return None
        coef, intercept = problem.unpack(other)
        return replace(fit, coef=coef, intercept=intercept, rounded=rounded)

    is_small_and_wide = rows.n_rows < 2 * rows.n_columns and rows.n_rows * rows.n_columns <= SMALL_TABLE
    if is_small_and_wide and problem.quadratic.free.all():
        return moved_to(_in_row_space(problem, theta)) or fit
    if problem.loss.is_least_squares and rows.n_rows < rows.n_columns:  # its routes keep to the row space
        return fit
    free = np.flatnonzero(problem.quadratic.free)
    if len(free) < FEW_FREE * problem.n_groups:  # a dependency lies among them, and they are quick to clear
        null = _null_space(_on_groups(problem, free).weighted_squares(), sizes[free])[0]
        if null is not None and not len(null.last):
            return fit
    null, is_certain = known.null_space(problem, sizes)
    if null is None or not len(null.last):
        return fit
    rounded = null.rounded_columns()
    settled = moved_to(null.of_least_norm(theta), rounded) if problem.loss.is_least_squares else None
    settled = settled or moved_to(null.without_last(theta), rounded)
    if settled or not is_certain or problem.loss.has_edge:  # where a fit from the start would crawl
        return settled or fit
    return replace(_refit_without(problem, null.last, refit), rounded=rounded)


def _in_row_space(problem: Problem, theta: Array) -> Array:
    """The same predictors from the smallest coefficients."""
    rows = problem.rows.gathered()
    X = rows.design.dense_rows(0, rows.n_rows)[slice(None) if rows.weights is None else rows.weights > 0]
    mean = X.mean(axis=0) * problem.fit_intercept
    coef = np.linalg.lstsq(X - mean, (X - mean) @ theta[1:], rcond=ROUNDING)[0]
    return np.vstack([theta[0] + (mean - problem.spec.centre) @ (theta[1:] - coef), coef])


def _null_space(squares: Problem, sizes: Array) -> tuple[NullSpace | None, bool]:
    """The dependencies, unless there is no room to find them, and whether they are certain."""
    rows, size = squares.rows, squares.size
    factoring = rows.pass_cost(1, kernels.GRAM) + costs.cholesky(size)
    n_passes = factoring / (rows.pass_cost(costs.PROBES, kernels.GRADIENT) + costs.PYTHON_STEP)
    has_room = size**2 <= costs.LARGEST_MATRIX
    if (n_passes > costs.PROBING_PASSES or not has_room) and np.count_nonzero(sizes) <= rows.n_rows:
        max_iter = int(min(n_passes, PROBE_PASSES)) if has_room else PROBE_PASSES
        if null := _by_probes(squares, sizes, max_iter):
            return null, False
    if not has_room:
        return None, False
    gram = squares.evaluate(np.zeros(size), kernels.GRAM)[1].reshape(size, size)
    _, factor, condition = by_cholesky(squares, gram)
    can_afford_qr = costs.qr(rows.n_rows, size) < costs.QR_BUDGET * max(factoring, costs.SMALL_ELIMINATION)
    if condition > REFINABLE and can_afford_qr:
        factor = by_qr(squares, np.zeros(size))[0]
    return NullSpace.of_factor(factor, squares.spec.centre), condition <= REFINABLE or can_afford_qr


def _by_probes(squares: Problem, sizes: Array, max_iter: int) -> NullSpace | None:
    """With the columns scaled to length 1, conjugate gradients find all of a vector but its null part."""
    sizes = np.sqrt(sizes**2 + squares.quadratic.diagonal)
    sizes[0] *= squares.fit_intercept
    scales = np.divide(1, sizes, np.zeros_like(sizes), where=sizes > 0)[:, None]

    def null_part(probes: Array) -> Array | None:
        wide = squares.weighted_squares(width=probes.shape[1])

        def times(vectors: Array) -> Array:
            return scales * wide.evaluate((scales * vectors).ravel())[0].gradient.reshape(vectors.shape)

        found = conjugate_gradients(times, np.copy, times(probes), PROBE_TOL, max_iter)
        parts = (probes - found.solution) * (scales > 0)
        is_small = column_dots(parts, parts).mean() < MOST_PROBES  # which is about the null space's size
        return parts if found.converged and is_small else None

    basis = by_probes(null_part, len(sizes))[0]
    return None if basis is None else NullSpace.of(basis * scales, sizes)


def _on_groups(problem: Problem, groups: Array) -> Problem:
    """With only these groups of coefficients, of which the intercept is the first."""
    spec = replace(problem.spec, centre=problem.spec.centre[groups[1:] - 1])
    rows = problem.rows.map(selector(groups[1:] - 1))
    return Problem(rows, spec, problem.quadratic.on(groups), problem.fit_intercept)


def _refit_without(problem: Problem, groups: Array, refit: Callable[[Problem], Fit]) -> Fit:
    """The optimum with these groups of coefficients at 0."""
    kept = np.setdiff1d(np.arange(problem.n_groups), groups[groups > 0])
    columns = kept[1:] - 1
    fit = refit(_on_groups(problem, kept))
    coef = np.zeros((problem.rows.n_columns, problem.n_outputs))
    coef[columns] = fit.coef
    named = [None if found is None else columns[found] for found in (fit.separating, fit.rounded)]
    return replace(fit, coef=coef, separating=named[0], rounded=named[1])
