"""Exact leave-one-out errors of ridge regression at several penalties (Allen 1974).

The work lies among the columns or among the rows, whichever are fewer. There, a few penalties get a Cholesky
factor each. Many penalties, or ill-conditioned ones, share one eigendecomposition. So do many targets, whose
errors are summed without being kept.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.linalg import blas, lapack

from fastglm._kernels import kernels
from fastglm._threads import for_rows, quiet_blas, run_all
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers import costs
from fastglm.solvers.effects.leverage import errors_left_out, one_large_factor
from fastglm.solvers.least_squares.dual import CentredOperator
from fastglm.solvers.least_squares.many_targets import squared_residuals, sum_targets
from fastglm.solvers.least_squares.normal import gram_at_null
from fastglm.solvers.linalg.cholesky import REFINABLE, WELL_CONDITIONED, if_well_conditioned
from fastglm.solvers.linalg.qr import by_cholesky, by_qr, has_room_for_copy, inverse_of
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit

LARGEST_SIDE = 12_000
LEAST_LEFT = 1e-3  # 1 - leverage, below which the subtraction costs a Cholesky factor too many digits
SIX_DIGITS = 1e9  # the condition number up to which the smallest eigenvalue keeps them
BLOCK = 96  # vectors in one triangular solve


class LeaveOneOut(NamedTuple):
    errors: Callable[[], Array]  # y less its prediction from the other rows, by row, target and alpha
    squares: Array  # their weighted sums over the rows
    fit_at: Callable[[Array], Fit | None]  # from the index of each target's alpha; `None` to fit afresh

    @classmethod
    def of(cls, errors: Array, rows: Observations, fit_at: Callable[[Array], Fit | None]) -> "LeaveOneOut":
        weighted = errors if rows.weights is None else errors * rows.weights[:, None, None]
        return cls(lambda: errors, np.einsum("itk,itk->tk", weighted, errors), fit_at)


def leave_one_out(problem: Problem, rows: Observations, alphas: Array) -> LeaveOneOut:
    """The errors when the penalty is each alpha times that of the problem. Every weight is positive."""
    if levels := one_large_factor(problem):
        errors = np.stack([errors_left_out(_at(problem, alpha), rows, levels) for alpha in alphas], axis=2)
        return LeaveOneOut.of(errors, rows, lambda choice: None)
    if min(rows.n_rows, rows.n_columns) > LARGEST_SIDE:
        raise ValueError(
            f"Leave-one-out needs at most {LARGEST_SIDE:,} rows or at most as many columns. Pass cv=5."
        )
    side: AmongRows | AmongColumns
    if rows.n_columns >= rows.n_rows and problem.quadratic.is_scalar and problem.quadratic.scalar == 1:
        side = AmongRows(problem, rows)
    elif rows.n_columns <= LARGEST_SIDE:
        side = AmongColumns(problem, rows)
    else:
        raise ValueError(
            f"With penalty_factor, leave-one-out takes {LARGEST_SIDE:,} columns at most. Pass cv=5."
        )
    has_room = not _are_many(problem) or rows.y.size * len(alphas) <= costs.SMALL_MATRIX
    if has_room and len(side.gram) >= costs.SMALLEST_FACTORED and len(alphas) <= side.most_factors():
        each = run_all([partial(side.by_factor, alpha) for alpha in alphas])
        if all(each):
            errors, solutions = (np.stack(part, axis=2) for part in zip(*each, strict=True))
            return LeaveOneOut.of(errors, rows, lambda choice: side.fit(_chosen(solutions, choice)))
    return side.by_spectrum(alphas)


def _at(problem: Problem, alpha: float) -> Problem:
    ridge = Quadratic(alpha * problem.quadratic.strengths)
    return Problem(problem.rows, problem.spec, ridge, problem.fit_intercept)


def _are_many(problem: Problem) -> bool:
    return problem.n_outputs >= costs.MANY_TARGETS


class AmongColumns:
    """With G = [1 X]'W[1 X] and F the penalty, the error is the residual over 1 - w x'(G + alpha F)^-1 x."""

    def __init__(self, problem: Problem, rows: Observations) -> None:
        self.problem, self.rows = problem, rows
        self.design = rows.design.with_sparse_centred(problem.spec.centre)
        if _are_many(problem):
            self.gram, self.shift, self.pull, _ = sum_targets(problem)
        else:
            point, self.gram = gram_at_null(problem)
            self.shift = point.theta[: problem.n_outputs]
            self.pull = -point.gradient.reshape(len(self.gram), -1)
        self.start = np.r_[self.shift, np.zeros(problem.size - problem.n_outputs)]

    @cached_property
    def y(self) -> Array:
        return self.rows.y_less_offset() - self.shift

    def most_factors(self) -> float:
        """Each factor needs a triangular product with X, where the eigenvectors need one full product."""
        n_rows, size = self.rows.n_rows, len(self.gram)
        full_product = n_rows * self.design.row_cost(size) / (costs.TILED_PRODUCT * size / 3)
        return (2 * costs.FACTORS_A_SPECTRUM * size**2 + full_product) / (size**2 + n_rows * size)

    def fit(self, steps: Array) -> Fit:
        return Fit(*self.problem.unpack(self.start + steps.ravel()), 1)

    def _with_ones(self, start: int, stop: int) -> Array:
        dense = self.design.dense_rows(start, stop, self.problem.spec.centre)
        return np.column_stack([np.ones(stop - start), dense])

    def by_factor(self, alpha: float) -> tuple[Array, Array] | None:
        """The errors and the steps from the start, by target, unless they would be inaccurate."""
        factor, _, condition = by_cholesky(_at(self.problem, alpha), self.gram.copy())
        if condition > WELL_CONDITIONED:
            return None
        rows, steps = self.rows, factor.solve(self.pull)
        leverages = _inverse_forms(factor, self._with_ones, rows.n_rows)
        leverages *= 1 if rows.weights is None else rows.weights
        residuals = self.y - rows.design.predictor(*self.problem.unpack(steps))
        return (residuals / (1 - leverages[:, None]), steps) if 1 - leverages.max() > LEAST_LEFT else None

    def by_spectrum(self, alphas: Array) -> LeaveOneOut:
        """A basis V in which V'(G + middle F)V = I and V'FV is diagonal inverts G + alpha F for every alpha.

        Unlike the eigenvectors of G, it is accurate in any units.
        """
        middle = float(np.sqrt(alphas.min()) * np.sqrt(alphas.max()))
        at_middle = _at(self.problem, middle)
        _, factor, condition = by_cholesky(at_middle, self.gram)
        if condition > REFINABLE / 10:
            factor = by_qr(at_middle, self.start)[0]
        kept = factor.kept
        # All by SciPy: NumPy has another BLAS, and the threads of one would spin while the other works.
        with quiet_blas(len(kept)):
            inverse = inverse_of(np.triu(factor.upper[kept][:, kept]))
            scaled = inverse * np.sqrt(at_middle.quadratic.strengths[kept, None])
            shares, rotation, has_failed = lapack.dsyevd(blas.dsyrk(1, scaled, trans=1), lower=False)
            if has_failed:
                raise ValueError("The eigenvectors of the Gram matrix were not found. Give cv a splitter.")
            basis = np.zeros((len(kept), len(inverse)))
            basis[kept] = blas.dtrmm(1, inverse, rotation)
        gains = 1 / (1 + np.outer(shares.clip(0, 1), alphas / middle - 1))
        pulls = Design(basis.T).times(self.pull)

        def fit_at(choice: Array) -> Fit | None:
            if condition * max(middle / alphas[choice].min(), 1) > WELL_CONDITIONED:
                return None
            return self.fit(Design(basis).times(pulls * gains[:, choice]))

        errors = partial(self._errors, basis, gains, pulls)
        if not _are_many(self.problem):
            return LeaveOneOut.of(errors(), self.rows, fit_at)
        return LeaveOneOut(cache(errors), self._squares(basis, gains, pulls), fit_at)

    def _squares(self, basis: Array, gains: Array, pulls: Array) -> Array:
        """With u = basis'[1 x], on so many rows at a time that their u takes little room."""
        rows, y, step = self.rows, self.rows.y_less_offset(), costs.SMALL_MATRIX // len(basis)
        weights = np.ones(rows.n_rows) if rows.weights is None else rows.weights
        squares = np.zeros((y.shape[1], gains.shape[1]))
        for start in range(0, rows.n_rows, step):
            some = slice(start, start + step)
            U = Design(self._with_ones(start, min(start + step, rows.n_rows))).times(basis)
            leverages = weights[some, None] * Design(U * U).times(gains)
            with np.errstate(divide="ignore"):
                scales = weights[some, None] / (1 - leverages) ** 2
            squares += squared_residuals(U, scales, y[some], self.shift, gains, pulls)
        return squares

    def _errors(self, basis: Array, gains: Array, pulls: Array) -> Array:
        design, rows, spec = self.design, self.rows, self.problem.spec
        steps = pulls[:, :, None] * gains[:, None]
        errors = np.empty((rows.n_rows, *steps.shape[1:]))
        factors = basis, gains, np.ascontiguousarray(steps.reshape(len(steps), -1))
        kernel = partial(
            kernels.write_leave_one_out, design.matrix, spec.centre, factors, self.y, rows.weights, errors
        )
        row_cost = design.row_cost(len(basis)) + costs.TILED_PRODUCT * len(basis) * (
            gains.shape[1] + steps[0].size
        )
        for_rows(kernel, rows.n_rows, row_cost)
        return errors


class AmongRows:
    """With K = A A', the error is the dual (K + alpha)^-1 b over the diagonal of that inverse.

    Centring makes `null` a null vector of K, which the inverse must leave out.
    """

    def __init__(self, problem: Problem, rows: Observations) -> None:
        self.problem, self.rows, self.A = problem, rows, CentredOperator(problem, rows)
        self.gram, self.null = self.A.row_gram(), self.A.null
        self.lift = 2 * abs(self.gram).sum(axis=0).max() or 1.0  # makes `null` the last eigenvector
        self.A.lift_null(self.gram, self.lift)

    def most_factors(self) -> float:
        return costs.FACTORS_A_SPECTRUM

    def fit(self, duals: Array) -> Fit:
        return self.A.fit(self.A.transposed_times(duals))

    def by_factor(self, alpha: float) -> tuple[Array, Array] | None:
        """The errors and the duals, by target, unless they would be inaccurate."""
        size = len(self.gram)
        if not (factor := if_well_conditioned(self.gram, alpha)):
            return None
        duals = factor.solve(self.A.b)
        whole = _inverse_forms(factor, lambda start, stop: np.eye(stop - start, size - start), size)
        diagonal = whole - self.null**2 / (self.lift + alpha)
        return (
            (duals / (diagonal[:, None] * self.A.root), duals)
            if (diagonal > LEAST_LEFT * whole).all()
            else None
        )

    def by_spectrum(self, alphas: Array) -> LeaveOneOut:
        squares, vectors = self._spectrum(alphas.min())
        gains = 1 / (squares[:, None] + alphas)
        pulls, diagonals = vectors.T @ self.A.b, vectors**2 @ gains

        def fit_at(choice: Array) -> Fit | None:
            if squares[-1] > WELL_CONDITIONED * (squares[0] + alphas[choice].min()):
                return None
            return self.fit(vectors @ (pulls * gains[:, choice]))

        def errors() -> Array:
            duals = vectors @ (pulls[:, :, None] * gains[:, None]).reshape(len(squares), -1)
            return duals.reshape(len(vectors), -1, len(alphas)) / (diagonals * self.A.root)[:, None]

        if not _are_many(self.problem):
            return LeaveOneOut.of(errors(), self.rows, fit_at)
        zeros = np.zeros(self.A.b.shape)
        sums = squared_residuals(vectors, diagonals**-2, zeros, zeros[0], gains, pulls)
        return LeaveOneOut(cache(errors), sums, fit_at)

    def _spectrum(self, least_alpha: float) -> tuple[Array, Array]:
        """The eigenvalues and eigenvectors of K, without `null`."""
        rows, fit_intercept = self.rows, self.problem.fit_intercept
        count = rows.n_rows - fit_intercept
        squares, vectors = np.linalg.eigh(self.gram)
        squares, vectors = squares[:count].clip(0), vectors[:, :count]
        if squares[-1] <= SIX_DIGITS * (squares[0] + least_alpha) or not has_room_for_copy(rows):
            return squares, vectors
        # K has lost the small columns beside the large, but the singular vectors of A have not.
        others = scipy.linalg.null_space(self.null[None]) if fit_intercept else np.eye(count)
        vectors, singular, _ = np.linalg.svd(np.transpose(np.linalg.qr(self.A.dense().T @ others, mode="r")))
        return singular**2, others @ vectors


def _chosen(values: Array, choice: Array) -> Array:
    """From values by row, target and alpha, those of each target's own alpha."""
    return np.ascontiguousarray(values[:, np.arange(len(choice)), choice])


def _inverse_forms(factor: "kernels.Cholesky", vectors: Callable[[int, int], Array], count: int) -> Array:
    """x'(U'U)^-1 x for `count` vectors, which come a range at a time."""
    forms = np.zeros(count)

    def add_block(start: int) -> None:
        stop = min(start + BLOCK, count)
        kernels.add_inverse_forms(factor, vectors(start, stop), forms[start:stop])

    run_all([partial(add_block, start) for start in range(0, count, BLOCK)])
    return forms
