"""Least squares under an even ridge or none, where there is no room for a matrix to factor."""

from dataclasses import replace

import numpy as np
from scipy.sparse.linalg import LinearOperator, lsmr

from fastglm._kernels import kernels
from fastglm.design.observations import Observations
from fastglm.solvers import costs
from fastglm.solvers.check import check_gap, goal_share
from fastglm.solvers.least_squares.dual import CentredOperator
from fastglm.solvers.least_squares.normal import DIRECT_TOL
from fastglm.solvers.linalg.conjugate import column_dots
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.sdca import fit_by_rows

PERFECT = 0.01  # times tol and the squares of y: the scale of a fit that leaves nothing
LIKE_UNITS = 1e3  # the ratio of the columns' lengths up to which an unscaled method is worth trying
PATIENCE, DIVERGED = 100, 1e10  # steps before a slow fall is judged; a gap over the least so far
LSMR_TOL, LSMR_PASSES = 1e-11, 2000


def fit_iteratively(problem: Problem, rows: Observations, settings: Settings) -> Fit | None:
    """By the method that suits the shape, or `None` where the targets are better taken one at a time."""
    pass_cost, is_wide = rows.pass_cost(1, kernels.GRADIENT), rows.n_columns > rows.n_rows
    is_thin = costs.VECTOR_WORK * rows.n_columns > pass_cost  # a vector costs more than a pass
    if problem.quadratic.scalar:  # the smooth solver does better on short rows and on dense columns
        is_long_and_sparse = costs.LONG_ROW < pass_cost / rows.n_rows < costs.SPARSE_ENTRY * rows.n_columns
        suits = is_wide and is_long_and_sparse and not is_thin
        return fit_by_conjugate_gradients(problem, rows, settings) if suits else None
    if not is_wide:
        return fit_by_lsmr(problem, rows) if _has_like_units(problem) else None
    if is_thin and problem.n_outputs > 1:
        return None
    fit = fit_by_rows(problem, settings) if is_thin else fit_by_conjugate_gradients(problem, rows, settings)
    return fit if fit and not fit.failure else fit_by_lsmr(problem, rows)


def fit_by_conjugate_gradients(problem: Problem, rows: Observations, settings: Settings) -> Fit | None:
    """Conjugate gradients on (A A' + ridge) duals = b (Craig 1955). The squared residual is twice the gap.

    With no ridge this needs rows that can be fitted exactly, and gives `None` if they cannot.
    """
    A, ridge = CentredOperator(problem, rows), problem.quadratic.scalar
    duals, residual, direction = np.zeros_like(A.b), A.b.copy(), A.b
    gaps = [gap := column_dots(residual, residual)]
    with np.errstate(all="ignore"):
        for n_iter in range(1, settings.max_iter + 1):
            product = A.times(A.transposed_times(direction)) + ridge * direction
            length = np.where(gap > 0, gap / column_dots(direction, product), 0)
            duals += length * direction
            residual -= length * product
            previous, gap = gap, column_dots(residual, residual)
            direction = residual + np.where(gap > 0, gap / previous, 0) * direction
            value = ridge / 2 * column_dots(duals, A.b) + settings.tol * PERFECT * gaps[0]
            goal = settings.tol * goal_share(rows.n_rows) * value
            gaps.append(np.minimum(gap, gaps[-1]))
            is_stuck = not ridge and n_iter > PATIENCE and (gaps[-1] > gaps[n_iter // 2] / 10).any()
            if is_stuck or not (gap <= DIVERGED * gaps[-1]).all():
                return None
            if (gap <= goal / 10).all():
                break
        z = rows.design.times(coef := A.transposed_times(duals))
        residual = A.b - A.centred(z) - ridge * duals  # rounding makes the running one drift
        return replace(A.checked(coef, z, residual, settings.tol), n_iter=n_iter)


def _has_like_units(problem: Problem) -> bool:
    squares = problem.evaluate(np.zeros(problem.size), kernels.DIAGONAL)[1][1 + problem.n_groups :]
    return squares.max() <= LIKE_UNITS**2 * squares.min(initial=np.inf, where=squares > 0)


def fit_by_lsmr(problem: Problem, rows: Observations) -> Fit:
    """LSMR (Fong and Saunders 2011), which finds the least norm at any shape and rank.

    Its own stopping rule depends on the columns' units. Unless a ridge or a perfect fit bounds the gap, the
    answer is only a start for Newton's method.
    """
    A, ridge = CentredOperator(problem, rows), problem.quadratic.scalar
    operator = LinearOperator(
        (rows.n_rows, rows.n_columns),
        lambda v: A.times(v.reshape(-1, 1)),
        lambda u: A.transposed_times(u.reshape(-1, 1)),
        dtype=float,
    )
    coefs = [lsmr(operator, b, ridge**0.5, LSMR_TOL, LSMR_TOL, 0, LSMR_PASSES)[0] for b in A.b.T]
    fit = A.fit(np.column_stack(coefs))
    point = problem.evaluate(problem.pack(fit.coef, fit.intercept))[0]
    gap = kernels.inner(point.gradient, point.gradient) / (2 * ridge) if ridge else point.value
    return replace(fit, failure=check_gap(problem, point.value, gap, DIRECT_TOL))
