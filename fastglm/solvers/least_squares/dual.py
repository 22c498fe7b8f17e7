"""Least squares with too many columns for their Gram matrix: the dual, or kernel, form of ridge.

The answer lies in the span of the centred rows, so it has the least norm (Saunders et al. 1998).
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers.check import check_gap, resolution
from fastglm.solvers.least_squares.normal import DIRECT_TOL, MOST_REFINEMENTS
from fastglm.solvers.linalg.cholesky import factorize
from fastglm.solvers.linalg.qr import ROUNDING, has_room_for_copy
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.result import Fit

DOUBTFUL_PIVOT, SOLVED = 1e-11, 1e-12  # beside its diagonal; a residual, beside y


class CentredOperator:
    """A = sqrt(W) (X - column means) and b = sqrt(W) (y - offset - its mean), without forming A."""

    def __init__(self, problem: Problem, rows: Observations) -> None:
        self.problem, self.rows = problem, rows
        self.centre = problem.spec.centre
        self.design = rows.design.with_sparse_centred(self.centre)
        self.weights = np.ones(rows.n_rows) if rows.weights is None else rows.weights
        self.root = np.sqrt(self.weights)[:, None]
        self.shares = self.weights * problem.fit_intercept / self.weights.sum()
        self.null = np.sqrt(self.shares)  # centring makes it a null vector of A A'
        self.y = rows.y_less_offset()
        self.b = self.centred(self.y)

    def centred(self, values: Array) -> Array:
        return self.root * (values - np.einsum("i,ik", self.shares, values))

    def times(self, coef: Array) -> Array:
        return self.centred(self.rows.design.times(coef))

    def transposed_times(self, values: Array) -> Array:
        scaled = self.root * values
        scaled -= self.shares[:, None] * scaled.sum(axis=0)
        return self.design.transposed_product(scaled, self.centre)

    def row_gram(self) -> Array:
        """A A'."""
        gram = self.design.row_products(self.centre)
        if not kernels.all_finite(gram.ravel()):
            raise NotFiniteError
        means = np.einsum("ij,j", gram, self.shares)
        gram -= means
        gram -= (means - kernels.inner(means, self.shares))[:, None]
        if self.rows.weights is not None:
            gram *= self.root
            gram *= self.root.T
        return gram

    def dense(self) -> Array:
        """A itself."""
        return self.centred(self.design.dense_rows(0, self.rows.n_rows, self.centre))

    def lift_null(self, gram: Array, lift: float) -> None:
        """gram += lift * null null', with no second square."""
        for row, share in zip(gram, lift * self.null, strict=True):
            kernels.add_multiple(row, share, self.null)

    def fit(self, coef: Array, z: Array | None = None, **details: Any) -> Fit:
        """These coefficients with their intercept. `z` is their `predictor`, where that is at hand."""
        coef = np.ascontiguousarray(coef)
        z = self.rows.design.times(coef) if z is None else z
        return Fit(coef, np.einsum("i,ik", self.shares, self.y - z), 1, **details)

    def checked(self, coef: Array, z: Array, residual: Array, tol: float, **details: Any) -> Fit:
        """`fit` of coef = A' duals. Half the squared `residual` of the duals is the duality gap."""
        errors = self.b - self.centred(z)
        value = (np.square(errors).sum() + self.problem.quadratic.scalar * np.square(coef).sum()) / 2
        failure = check_gap(self.problem, value, np.square(residual).sum() / 2, tol)
        return self.fit(coef, z, failure=failure, **details)


def fit_among_rows(problem: Problem, rows: Observations) -> Fit | None:
    """w = A'(A A' + ridge)^-1 b, refined; by the SVD of A if A A' is too ill-conditioned for that."""
    A, ridge = CentredOperator(problem, rows), problem.quadratic.scalar
    gram = A.row_gram()
    A.lift_null(gram, lift := gram.diagonal().mean())  # b has no part along it
    cholesky = factorize(gram, np.full(len(gram), ridge), 0, DOUBTFUL_PIVOT)

    def spectrum() -> Array:
        A.lift_null(unfilled := gram.copy(), -lift)
        return np.sqrt(np.linalg.eigvalsh(unfilled).clip(0))[::-1]

    dual, coef, residual = np.zeros_like(A.b), np.zeros((rows.n_columns, A.b.shape[1])), A.b
    for _ in range(MOST_REFINEMENTS):
        change = cholesky.solve(residual)
        dual += change
        coef += A.transposed_times(change)
        residual = A.b - A.centred(z := rows.design.times(coef)) - ridge * dual
        if (abs(residual).max(axis=0) <= SOLVED * abs(A.b).max(axis=0)).all():
            rank = cholesky.rank - problem.fit_intercept
            return A.checked(coef, z, residual, DIRECT_TOL, rank=rank, spectrum=spectrum)
    if not has_room_for_copy(rows):
        return None
    U, singular, Vt = scipy.linalg.svd(A.dense(), full_matrices=False)
    kept = singular > ROUNDING * singular[0]
    gains = singular[kept] / (singular[kept] ** 2 + ridge)
    coef = Vt[kept].T @ (gains[:, None] * (U[:, kept].T @ A.b))
    fit = A.fit(coef, rank=int(kept.sum()), spectrum=lambda: singular)
    # The SVD is exact but for what it cuts off. A column in small units shows that in its own slope.
    point, moments = problem.evaluate(problem.pack(fit.coef, fit.intercept), kernels.DIAGONAL)
    curvatures = moments[problem.n_groups :] + problem.quadratic.diagonal
    gains = point.gradient.reshape(problem.n_groups, -1)[curvatures > 0].T ** 2 / curvatures[curvatures > 0]
    gap = (gains.sum() - resolution(problem, point.theta)) / 2
    return replace(fit, failure=check_gap(problem, point.value, gap, DIRECT_TOL))
