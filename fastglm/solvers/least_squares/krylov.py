"""Least squares under an even ridge or none, where there is no room for a matrix to factor."""

from dataclasses import replace

import numpy as np
from scipy.sparse.linalg import LinearOperator, lsmr

from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers.least_squares.dual import CentredOperator
from fastglm.solvers.problem import Fit, Problem
from fastglm.solvers.smooth.lbfgs import Settings
from fastglm.solvers.smooth.preconditioner import dual_goal
from fastglm.solvers.smooth.sdca import fit_by_rows


def fit_iteratively(problem: Problem, rows: Observations, settings: Settings) -> Fit | None:
    """By the method that suits the shape, or `None` where the targets are better taken one at a time."""
    design, is_wide = rows.design, rows.n_columns > rows.n_rows
    # In a thin table, a vector of coefficients costs more than a pass.
    is_thin = not design.n_dense and 8 * rows.n_columns > design.nonzeros_a_row * rows.n_rows
    if problem.ridge[1]:  # the smooth solver does better on short rows, and on dense columns of any scale
        suits = is_wide and design.nonzeros_a_row > 60 and not (design.n_dense or is_thin)
        return fit_by_conjugate_gradients(problem, rows, settings) if suits else None
    if not is_wide:
        return fit_by_lsmr(problem, rows)
    if is_thin and problem.n_outputs > 1:
        return None
    fit = fit_by_rows(problem, settings) if is_thin else fit_by_conjugate_gradients(problem, rows, settings)
    return fit if fit and not fit.failure else fit_by_lsmr(problem, rows)


def fit_by_conjugate_gradients(problem: Problem, rows: Observations, settings: Settings) -> Fit | None:
    """Solve (A A' + ridge) duals = b. The squared residual is twice the duality gap.

    With no ridge this needs rows that can be fitted exactly, and gives `None` if they cannot.
    """
    A, ridge = CentredOperator(problem, rows), problem.ridge[1]
    duals, residual, direction = np.zeros_like(A.b), A.b.copy(), A.b
    gaps = [gap := _column_dots(residual, residual)]
    with np.errstate(all="ignore"):
        for n_iter in range(1, settings.max_iter + 1):
            product = A.times(A.transposed_times(direction)) + ridge * direction
            length = np.where(gap > 0, gap / _column_dots(direction, product), 0)
            duals += length * direction
            residual -= length * product
            previous, gap = gap, _column_dots(residual, residual)
            direction = residual + np.where(gap > 0, gap / previous, 0) * direction
            goal = dual_goal(problem, settings, ridge / 2 * _column_dots(duals, A.b), gaps[0])
            gaps.append(np.minimum(gap, gaps[-1]))
            is_stuck = not ridge and n_iter > 100 and (gaps[-1] > gaps[n_iter // 2] / 10).any()
            if is_stuck or not (gap <= 1e10 * gaps[-1]).all():
                return None
            if (gap <= goal / 10).all():
                break
        z = A.predictor(coef := A.transposed_times(duals))
        residual = A.b - A.centred(z) - ridge * duals  # rounding makes the running one drift
        failure = None if (_column_dots(residual, residual) <= goal).all() else "the gap stayed open"
    return replace(A.fit(coef, z, failure=failure), n_iter=n_iter)


def _column_dots(a: Array, b: Array) -> Array:
    return np.einsum("ik,ik->k", a, b)


def fit_by_lsmr(problem: Problem, rows: Observations) -> Fit:
    """For any shape and rank. A preconditioner would spoil the least norm, so Newton's method checks it."""
    A = CentredOperator(problem, rows)
    operator = LinearOperator(
        (rows.n_rows, rows.n_columns),
        lambda v: A.times(np.ascontiguousarray(v.reshape(-1, 1))),
        lambda u: A.transposed_times(u.reshape(-1, 1)),
        dtype=float,
    )
    damping = problem.ridge[1] ** 0.5
    solutions = [lsmr(operator, b, damping, 1e-11, 1e-11, 0, 2000)[:2] for b in A.b.T]
    failure = "LSMR stopped short" if any(reason == 7 for _, reason in solutions) else None
    return A.fit(np.column_stack([coef for coef, _ in solutions]), failure=failure)
