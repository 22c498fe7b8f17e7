"""The Hessian plus any diagonal, solved by conjugate gradients with a factor on the shorter side of X."""

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.packed import by_columns
from fastglm.solvers.linalg.cholesky import factorize
from fastglm.solvers.linalg.conjugate import Operator, conjugate_gradients
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.models import hessian, row_curvatures
from fastglm.solvers.smooth.curvature import UNDERFLOW, gram_order
from fastglm.solvers.smooth.hessian import hessian_product

FLOOR = 1e-12  # of the diagonal, which is added to it so that a factor keeps some digits
SHIFT_FLOOR = 1e-6  # the same for a free column under softmax, on the side of the rows
BELOW = 1e-4  # the most that the floor may be, over what is added where H has no rank left
REFINEMENTS = 2  # of a solution under such a lowered floor
TOLERANCE, MOST_PRODUCTS = 1e-4, 50  # of conjugate gradients
FREQUENT = 1 / 32  # the share of the rows from which a sparse column's products are quicker as a dense one's


class NewtonSystem:
    """H + diag(added), as of the last call to `factor`. `times` is the product with H alone."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.row_side = RowSide(problem) if problem.rows.n_rows < problem.n_groups else None

    def diagonal(self, theta: Array) -> Array:
        problem = self.problem
        squares = problem.evaluate(theta, kernels.DIAGONALS)[1][problem.size :]
        return squares + np.repeat(problem.quadratic.strengths, problem.n_outputs)

    def factor(self, theta: Array, added: Array) -> None:
        problem, diagonal = self.problem, self.diagonal(theta)
        self.times, self.added = hessian_product(problem, theta), added
        if self.row_side:
            floor = _floor(added, diagonal, problem.rows.n_rows * problem.n_outputs)
            floors = np.where((added == 0) & (problem.n_outputs > 1), SHIFT_FLOOR, floor)
            self.precondition = self.row_side.inverse(theta, added + floors * diagonal, floor < FLOOR)
        else:
            H = hessian(problem, problem.evaluate(theta, gram_order(problem.n_outputs))[1])
            n_held = problem.n_outputs * (not problem.fit_intercept)
            self.precondition = factorize(H, added + FLOOR * diagonal, n_held, 0).solve
        if problem.n_outputs > 1:
            is_free = problem.quadratic.free & ~added.reshape(problem.n_groups, -1).any(axis=1)
            squares = diagonal.reshape(problem.n_groups, -1) * is_free[:, None]
            self.precondition = _without_shifts(self.precondition, squares)

    def solve(self, right: Array) -> tuple[Array, bool]:
        """The solution, and whether it can be trusted."""

        def times(v: Array) -> Array:
            return self.times(v.ravel())[:, None] + self.added[:, None] * v

        found = conjugate_gradients(times, self.precondition, right[:, None], TOLERANCE, MOST_PRODUCTS)
        return found.solution[:, 0], found.converged


def _without_shifts(inverse: Operator, squares: Array) -> Operator:
    """Keep a free column from moving alike in every class, which changes nothing but the rounding.

    `squares` is the diagonal by column and class, or 0 for a column that something holds.
    """
    totals = squares.sum(axis=1, keepdims=True)
    shares = np.divide(squares, totals, np.zeros_like(squares), where=totals > UNDERFLOW)

    def solve(right: Array) -> Array:
        slopes = right.reshape(shares.shape)
        slopes = slopes - shares * slopes.sum(axis=1, keepdims=True)
        step = inverse(slopes.reshape(right.shape)).reshape(shares.shape)
        return (step - (shares * step).sum(axis=1, keepdims=True)).reshape(right.shape)

    return solve


def _floor(added: Array, diagonal: Array, rank: int) -> float:
    """Beyond the rank of H only `added` holds the coefficients, so the floor must lie well below it."""
    shares = np.divide(added, diagonal, np.ones_like(added), where=diagonal > UNDERFLOW)
    return min(FLOOR, BELOW * np.partition(shares, rank)[rank]) or FLOOR


class RowSide:
    """Woodbury's identity, which takes a matrix 1 / h + X diag(1 / added) X' for each output."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.rows, centre = problem, problem.rows.gathered(), problem.spec.centre
        design, n_rows = self.rows.design.with_sparse_centred(centre), self.rows.n_rows
        sparse, n_first = by_columns(design), 1 + design.n_dense
        is_rare = np.diff(sparse.indptr) <= FREQUENT * n_rows
        dense = [np.full(n_rows, float(problem.fit_intercept)), sparse[:, ~is_rare].toarray()]
        if design.n_dense:
            dense.insert(1, Design(design.dense, None, design.picks).dense_rows(0, n_rows, centre))
        self.dense, self.sparse = np.column_stack(dense), sparse[:, is_rare].tocsr()  # [1 X], centred
        self.order = np.r_[:n_first, n_first + np.argsort(is_rare, kind="stable")]  # of their columns

    def inverse(self, theta: Array, added: Array, refines: bool) -> Operator:
        problem, n_dense, width = self.problem, self.dense.shape[1], self.problem.n_outputs
        added = (added.reshape(-1, width) + problem.quadratic.strengths[:, None])[self.order]
        spreads = np.divide(1, added, np.zeros_like(added), where=added > UNDERFLOW)
        design, factors = Design(self.dense, self.sparse), []
        curvatures = row_curvatures(problem, self.rows, theta).clip(UNDERFLOW)
        for roots, h in zip(np.sqrt(spreads.T), curvatures, strict=True):
            scaled = Design(self.dense * roots[:n_dense], sp.csr_array(self.sparse * roots[n_dense:]))
            factors.append(factorize(scaled.row_products(np.zeros(len(roots))), 1 / h, 0, 0))
        if width > 1:  # a row's slopes must sum to zero over the classes, which takes one more multiplier
            identity = np.eye(design.n_rows)
            tie = factorize(np.sum([factor.solve(identity) for factor in factors], 0), 0 * identity[0], 0, 0)

        def slopes_for(moves: Array) -> Array:
            return np.column_stack([factor.solve(z) for factor, z in zip(factors, moves.T, strict=True)])

        def solve(right: Array) -> Array:
            step, explained = right.reshape(-1, width)[self.order] * spreads, 0
            for _ in range(1 + REFINEMENTS * refines):  # the first leaves the rounding of terms that cancel
                slopes = slopes_for(moves := design.times(step) - explained)
                if width > 1:
                    slopes = slopes_for(moves - tie.solve(slopes.sum(axis=1))[:, None])
                step -= spreads * design.transposed_product(slopes)
                explained += slopes / curvatures.T
            step[self.order] = step.copy()
            return step.reshape(right.shape)

        return solve
