"""QR factorisations, for columns so nearly collinear that their Gram matrix cannot tell them apart."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from fastglm._kernels import kernels
from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers.problem import Problem
from fastglm.solvers.quasi_newton import Curvature

ROUNDING = 2e-14  # what is left of a column that others explain, over its size before centring


@dataclass
class Factor:
    """R'R = X'WX + ridge, in which `kept` are the columns that no others explain."""

    upper: Array
    kept: Array

    def null_space(self) -> Array:
        """A column for each column that was left out: itself, less the kept ones that make it up."""
        if self.kept.all():
            return np.zeros((len(self.kept), 0))
        sizes = np.sqrt(np.einsum("ij,ij->j", self.upper, self.upper))
        left_out = np.flatnonzero(~self.kept & (sizes > 0))
        basis = np.zeros((len(sizes), len(left_out)))
        if len(left_out):
            rows = self.upper[self.upper.any(axis=1)]
            basis[self.kept] = -np.linalg.solve(rows[:, self.kept], rows[:, left_out])
            # Raw units would magnify the rounding in the columns that take no part.
            basis[abs(basis) * sizes[:, None] < 1e-10 * sizes[left_out]] = 0
            basis[left_out, np.arange(len(left_out))] = 1
        return basis / sizes[left_out]


def by_qr(problem: Problem, start: Array) -> tuple[Factor, Array]:
    """The factor and the solution from a QR factorisation of [1 X y]."""
    size, centre, level = len(problem.ridge), problem.summand.centre, start[: problem.n_outputs]
    both = merge_triangles(
        problem.rows.fold(
            lambda block: triangle_of(block, centre, level, problem.fit_intercept), merge_triangles
        ),
        np.sqrt(problem.ridge)[:, None] * np.eye(size, size + len(level)),
    )
    upper, targets = both[:size, :size], both[:size, size:]
    uncentred = np.hypot(np.sqrt(np.einsum("ij,ij->j", upper, upper)), upper[0, 0] * np.r_[0, centre])
    uncentred[uncentred == 0] = 1
    scaled = upper / uncentred
    scaled[0, 0] *= 2  # so that the intercept is the first pivot
    pivoted, order = scipy.linalg.qr(scaled, mode="r", pivoting=True)
    kept = np.zeros(size, bool)
    kept[order[abs(pivoted.diagonal()) > ROUNDING]] = True
    rotation, square = np.linalg.qr(upper[:, kept])
    theta = start.reshape(size, -1).copy()
    theta[kept] += scipy.linalg.solve_triangular(square, rotation.T @ targets)
    echelon = np.zeros_like(upper)
    echelon[kept] = rotation.T @ upper
    return Factor(echelon, kept), theta.ravel()


def triangle_of(block: Observations, centre: Array, level: Array, fit_intercept: bool) -> Array:
    """The R factor of the weighted [1, X - centre, y - level], from a few thousand rows at a time."""
    size = 1 + len(centre)
    design, step = block.design.with_sparse_centred(centre), max(4 * size, 2**18 // size)
    y = block.y_less_offset()
    upper = np.zeros((0, size + len(level)))
    for first in range(0, block.n_rows, step):
        checkpoint()
        X = design.dense_rows(first, first + step, centre)
        rows = np.column_stack([np.full(len(X), float(fit_intercept)), X, y[first : first + step] - level])
        if block.weights is not None:
            rows *= np.sqrt(block.weights[first : first + step, None])
        upper = merge_triangles(upper, rows)
    return upper


def merge_triangles(a: Array, b: Array) -> Array:
    """The R factor of the rows of `a` and `b` together."""
    return np.asarray(np.linalg.qr(np.vstack([a, b]), mode="r"))


def curvature_by_qr(problem: Problem, theta: Array) -> Curvature:
    """The Hessian of a problem with one output, as R'R."""
    coef, intercept = problem.unpack(theta)

    def reweighted(block: Observations) -> Observations:
        z = block.design.predictor(coef, intercept, block.offset)[:, 0]
        terms = problem.loss.terms(block.y, z)
        weights = terms.expected if problem.summand.curvature == kernels.EXPECTED else terms.positive
        weights[~((weights > 0) & (weights < np.inf))] = 0  # rounding can put a row past the edge of a domain
        if block.weights is not None:
            weights = weights * block.weights
        return Observations(block.design, block.y, weights)

    working = Problem(problem.rows.map(reweighted), problem.summand, problem.ridge, problem.fit_intercept)
    factor = by_qr(working, np.zeros_like(theta))[0]
    square = np.triu(factor.upper[np.ix_(factor.kept, factor.kept)])

    def solve(gradient: Array) -> Array:
        step = np.zeros_like(gradient)
        step[factor.kept] = scipy.linalg.cho_solve((square, False), gradient[factor.kept])
        return step

    return Curvature(solve, rough=False)
