"""QR factorisations, block by block (Demmel et al. 2012), for columns that no Gram matrix tells apart."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import dtrtri

from fastglm._kernels import kernels
from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.solvers import costs
from fastglm.solvers.linalg.cholesky import REFINABLE, estimate_condition, factorize
from fastglm.solvers.problem import Problem

ROUNDING = 2e-14  # what is left of a column that others explain, over its size before centring
NEARLY_CONSTANT = 1e3 * ROUNDING  # a column's spread over its centre, below which only QR can judge it
NULL_LENGTH = 1e-13  # of X times a direction that changes nothing, over the size of its columns
NO_PART = 1e-10  # of a column in a dependency, beside the dependent one
LONG_RUN = 100  # rows, over which the rounding of equal terms starts to add up
PIECE = 2**19  # numbers, which stay in the cache


def inverse_of(upper: Array) -> Array:
    """That of a triangle. LAPACK would print an error for an empty one."""
    return dtrtri(upper)[0] if upper.size else upper


@dataclass
class RFactor:
    """R'R = X'WX + ridge, in which `kept` are the columns that no others explain."""

    upper: Array
    kept: Array

    def inverse_root(self) -> Array:
        """A column for each kept one, such that `root @ root.T` inverts R'R."""
        if self.kept.all():
            return np.ascontiguousarray(inverse_of(self.upper))
        root = np.zeros((len(self.kept), np.count_nonzero(self.kept)))
        root[self.kept] = inverse_of(self.upper[np.ix_(self.kept, self.kept)])
        return root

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
            basis[abs(basis) * sizes[:, None] < NO_PART * sizes[left_out]] = 0
            # Nearly collinear columns magnify it further, so solve again without those that it explains.
            noise = ROUNDING / 2 * np.linalg.norm(self.inverse_root(), axis=1)[:, None] * sizes[left_out]
            for k in np.flatnonzero(((basis != 0) & (abs(basis) < noise)).any(axis=0)):
                used, basis[:, k] = abs(basis[:, k]) > noise[:, k], 0
                rotation, square = np.linalg.qr(rows[:, used])
                basis[used, k] = -np.linalg.solve(square, rotation.T @ rows[:, left_out[k]])
            basis[left_out, np.arange(len(left_out))] = 1
        return basis / sizes[left_out]


def by_cholesky(problem: Problem, gram: Array) -> tuple["kernels.Cholesky", RFactor, float]:
    """Factor `gram`, in place. The condition number is infinite where only QR can tell the rank."""
    sizes = np.sqrt(problem.quadratic.add_to(gram).diagonal())
    cholesky = factorize(gram, np.zeros(len(gram)), not problem.fit_intercept)
    gram[:] = 0
    cholesky.write_upper(gram)
    factor, condition = RFactor(gram, gram.diagonal() > 0), estimate_condition(cholesky, sizes)
    nearly_constant = (sizes[1:] > 0) & (sizes[1:] < NEARLY_CONSTANT * sizes[0] * abs(problem.spec.centre))
    if nearly_constant.any() or (condition <= REFINABLE and not _is_null(problem, factor.null_space())):
        condition = np.inf
    return cholesky, factor, condition


def _is_null(problem: Problem, directions: Array) -> bool:
    """Whether X times each direction is mere rounding, which the Gram matrix is too coarse to tell."""
    if not (count := directions.shape[1]):
        return True
    coef, intercept = problem.unpack(directions)

    def squares(block: Observations) -> float:
        parts = pieces(block, count)
        return sum(part.weighted_sum(part.design.predictor(coef, intercept) ** 2).sum() for part in parts)

    penalty = np.vdot(directions, problem.quadratic.times(directions))
    return problem.rows.fold(squares) + penalty < NULL_LENGTH**2 * count


def by_qr(problem: Problem, start: Array) -> tuple[RFactor, Array]:
    """The factor and the solution from a QR factorisation of [1 X y]."""
    size, centre, level = problem.n_groups, problem.spec.centre, start[: problem.n_outputs]
    merge = partial(merge_triangles, n_targets=len(level))
    both = problem.rows.fold(lambda block: triangle_of(block, centre, level, problem.fit_intercept), merge)
    both = merge(both, np.pad(problem.quadratic.root(), ((0, 0), (0, len(level)))))
    upper, targets = both[:size, :size], both[:size, size:]
    uncentred = np.hypot(np.sqrt(np.einsum("ij,ij->j", upper, upper)), upper[0, 0] * np.r_[0, centre])
    uncentred[uncentred**2 == 0] = 1  # a column whose squares vanish is left out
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
    echelon[np.ix_(kept, kept)] = square  # with no rounding below the diagonal
    return RFactor(echelon, kept), theta.ravel()


def triangle_of(block: Observations, centre: Array, level: Array, fit_intercept: bool) -> Array:
    """The R factor of the weighted [1, X - centre, y - level], from a few thousand rows at a time."""
    size = 1 + len(centre)
    design, step = block.design.with_sparse_centred(centre), max(4 * size, PIECE // (2 * size + len(level)))
    y = block.y_less_offset()
    upper = np.zeros((0, size + len(level)))
    for first in range(0, block.n_rows, step):
        checkpoint()
        X = design.dense_rows(first, first + step, centre)
        rows = np.column_stack([np.full(len(X), float(fit_intercept)), X, y[first : first + step] - level])
        if block.weights is not None:
            rows *= np.sqrt(block.weights[first : first + step, None])
        upper = merge_triangles(upper, _turned(rows) if len(rows) > LONG_RUN else rows, len(level))
    return upper


def _turned(rows: Array) -> Array:
    """Rotate pairs of rows in place, each by its own angle, which leaves R as it is.

    Sums of many equal numbers, as of dummies, round the same way each time. That would hide a dependency.
    """
    half = len(rows) // 2
    angles, first, second = np.arange(half)[:, None], rows[:half], rows[half : 2 * half]
    cosines, sines = np.cos(angles), np.sin(angles)
    first[:], second[:] = cosines * first + sines * second, cosines * second - sines * first
    return rows


def has_room_for_copy(rows: Observations) -> bool:
    """Whether a dense copy of X is small, outright or beside the data."""
    return rows.n_rows * rows.n_columns <= costs.LARGEST_MATRIX + 4 * rows.pass_cost(1, kernels.GRADIENT)


def merge_triangles(a: Array, b: Array, n_targets: int = 0) -> Array:
    """The R factor of the rows of `a` and `b` together.

    If the last columns are many targets, one row of their residuals' lengths stands for their triangle.
    """
    rows = np.vstack([a, b])
    if 2 * n_targets <= rows.shape[1] + 1:
        return np.asarray(np.linalg.qr(rows, mode="r"))
    (rotation, upper), y = np.linalg.qr(rows[:, :-n_targets]), rows[:, -n_targets:]
    lengths = np.linalg.norm(y - rotation @ (explained := rotation.T @ y), axis=0)
    return np.block([[upper, explained], [np.zeros(upper.shape[1]), lengths]])


def weighted_factor(problem: Problem, theta: Array) -> RFactor:
    """The factor of the columns, with each row weighted by its curvature: for softmax, the classes' mean."""
    working = problem.weighted_squares(partial(problem.row_curvatures, theta))
    return by_qr(working, np.zeros(working.size))[0]


def whitened_sums(problem: Problem, theta: Array, root: Array, order: int) -> Array:
    """The second-order sums of the loss on the columns `[1, X - centre] @ root`, which are well apart."""
    coef, intercept = problem.unpack(theta)
    size, n_outputs = 1 + root.shape[1], problem.n_outputs
    turn, shift = problem.unpack(root)
    spec, zeros = replace(problem.spec, centre=np.zeros(size - 1)), np.zeros(size * n_outputs)

    def of_piece(piece: Observations) -> Array:
        X = piece.design.predictor(turn, shift)
        z = piece.design.predictor(coef, intercept, piece.offset)
        return Observations(Design(X), piece.y, piece.weights, z).evaluator(spec)(zeros, order)

    sums = problem.rows.fold(lambda block: reduce(np.add, map(of_piece, pieces(block, size + n_outputs))))
    return sums[1 + zeros.size :].reshape(size, size, -1)[1:, 1:].copy()


def pieces(block: Observations, width: int) -> Iterator[Observations]:
    """Runs of rows that are short enough to hold `width` numbers for each."""
    step = max(PIECE // width, 16)
    for start in range(0, block.n_rows, step):
        checkpoint()
        yield block if block.n_rows <= step else block.take(np.arange(start, min(start + step, block.n_rows)))
