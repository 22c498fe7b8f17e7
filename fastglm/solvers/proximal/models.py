"""Quadratic models of the loss, and their minimum under a penalty by coordinate descent.

The two forms are the covariance updates and the naive updates of Friedman, Hastie and Tibshirani (2010).
"""

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.design.packed import PackedColumns
from fastglm.solvers.linalg.cholesky import class_blocks, softmax_hessian
from fastglm.solvers.problem import NotFiniteError, Problem


class Subproblem:
    """A curvature, which may be kept for many gradients."""

    kernel: "kernels.Quadratic"

    def expand(self, theta: Array, gradient: Array) -> None:
        """Make the model that of a loss with this gradient at `theta`."""
        self.kernel.expand(theta, gradient)

    def minimise(self, run: "kernels.Descent") -> Array:
        """The minimum of the model plus the kernel's penalty."""
        return self.kernel.minimise(run, checkpoint)


class GramModel(Subproblem):
    """The Hessian in full, from the second-order sums of a pass, which it overwrites.

    Under softmax, rounding can bend the loss down along a move that all of a column's classes share. So that
    move gets a share `lift` of the column's curvature, or all that its faintest class has if it is `free`.
    """

    kernel: "kernels.GramModel"

    def __init__(
        self, problem: Problem, penalty: "kernels.PenaltyKernel", second: Array, lift: float, free: Array
    ) -> None:
        if not kernels.all_finite(second):
            raise NotFiniteError
        H = hessian(problem, second)
        if (width := problem.n_outputs) > 1:
            blocks = class_blocks(H, width)[1:]
            blocks += lift * blocks.max(axis=(1, 2), keepdims=True)
            blocks[free] += np.einsum("jkk->jk", blocks[free]).min(axis=1)[:, None, None] / width
        self.kernel = kernels.GramModel(H, problem.fit_intercept, penalty)


class ColumnModel(Subproblem):
    """The Hessian as the columns and a weight for each row."""

    kernel: "kernels.ColumnModel"

    def __init__(
        self, problem: Problem, penalty: "kernels.PenaltyKernel", store: PackedColumns, theta: Array
    ) -> None:
        self.kernel = kernels.ColumnModel(store, row_curvatures(problem, store.source, theta), penalty)
        self.shift = store.means - np.r_[0, problem.spec.centre]  # from the one centre to the other
        if (ridge := problem.quadratic).diagonal.any():
            majorant = ridge.strengths.copy()  # sums of absolute values bound a block from above
            for groups, matrix in ridge.blocks:
                majorant[groups] += abs(matrix).sum(axis=1)
            self.kernel.add_diagonal(np.repeat(majorant, problem.n_outputs))

    def expand(self, theta: Array, gradient: Array) -> None:
        groups = gradient.reshape(len(self.shift), -1)
        super().expand(self._shift_intercepts(theta.copy(), 1), groups - np.outer(self.shift, groups[0]))

    def minimise(self, run: "kernels.Descent") -> Array:
        return self._shift_intercepts(super().minimise(run), -1)

    def _shift_intercepts(self, theta: Array, sign: int) -> Array:
        groups = theta.reshape(len(self.shift), -1)
        groups[0] += sign * np.einsum("j,jk", self.shift, groups)
        return theta


def hessian(problem: Problem, second: Array) -> Array:
    """The square matrix, with the problem's own squared penalty, from the sums of `gram_order`."""
    pairs, width = second.reshape(problem.n_groups, problem.n_groups, -1), problem.n_outputs
    H = pairs[:, :, 0] if width == 1 else softmax_hessian(pairs, width)
    for k in range(width):
        problem.quadratic.add_to(H[k::width, k::width])
    return H


def row_curvatures(problem: Problem, rows: Observations, theta: Array) -> Array:
    """The weighted curvature of each row's loss, as one row; for softmax, each class's weighted chances."""
    if problem.n_outputs == 1:
        return problem.row_curvatures(theta, rows)[None]
    h = problem.loss.terms(rows.y, rows.design.predictor(*problem.unpack(theta), rows.offset)).mean.T
    if rows.weights is not None:
        h = np.where(rows.weights > 0, h, 0) * rows.weights
    return np.ascontiguousarray(h)
