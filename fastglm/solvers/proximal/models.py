"""Quadratic models of the loss, and their minimum under a penalty by coordinate descent.

The two forms are the covariance updates and the naive updates of Friedman, Hastie and Tibshirani (2010).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from math import inf, log1p

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.design.packed import PackedColumns
from fastglm.solvers.linalg.cholesky import softmax_hessian
from fastglm.solvers.problem import NotFiniteError, Problem

MOST_CYCLES, MOST_SWEEPS = (
    200,
    1000,
)  # over a Gram matrix and over columns, before the loss is consulted again
HELD_PERIOD = 10  # sweeps, of which one visits the coefficients that are held at a kink or a bound
NEARLY = 3  # times what descent may leave: from here on, every sweep visits them
LAST_SHARE, FORCING = 0.01, 3  # the most of its gain that it may leave: outright, and over gain / value
NEGLIGIBLE = 1e-12  # of the gain that would end descent: one coefficient does not move for less
LONGEST_TAIL = 1000  # steps, for which gains that have stopped falling are taken to go on
FADING = 0.7  # of the memory of a slow descent, by each later one


@dataclass(slots=True)
class Descent:
    """What a run of steps has `gained`, and an estimate of what is `left`."""

    enough: float  # that it may leave
    most_steps: int = MOST_CYCLES
    budget: float = inf  # for the kernel's cost
    value: float = inf  # of the loss, if the run may also leave about the error of the model
    pace: float = 0.0  # steps that earlier runs needed for an e-fold: slow directions stay hidden for so long
    n_steps: int = 0
    gained: float = 0.0
    left: float = inf
    totals: list[float] = field(default_factory=lambda: [0.0])

    def note(self, gain: float) -> None:
        """Estimate what is left by Aitken's extrapolation, from the last two thirds of the run."""
        self.n_steps += 1
        gain, totals, pace = gain if gain > 0 else 0.0, self.totals, self.pace
        self.gained += gain
        totals.append(self.gained)
        self.left = gain * (pace * max(pace / self.n_steps, 1) if pace else LONGEST_TAIL)
        if gain and (span := self.n_steps // 3):
            late, early = totals[-1] - totals[-1 - span], totals[-1 - span] - totals[-1 - 2 * span]
            ahead = late * (min(late / (early - late), LONGEST_TAIL) if late < early else LONGEST_TAIL)
            self.left = max(ahead, self.left) if pace else ahead

    def is_within(self, multiple: float = 1.0) -> bool:
        share = min(FORCING * self.gained / self.value, LAST_SHARE) if self.value else LAST_SHARE
        return not self.left > multiple * max(self.enough, share * self.gained)

    def next_pace(self) -> float:
        e_folds = log1p(self.gained / self.left) if self.left else inf
        return max(self.n_steps / max(e_folds, 1), FADING * self.pace, 1)


class Subproblem(ABC):
    """A curvature, which may be kept for many gradients."""

    kernel: "kernels.Quadratic"

    def expand(self, theta: Array, gradient: Array) -> None:
        """Make the model that of a loss with this gradient at `theta`."""
        self.kernel.expand(theta, gradient)

    @abstractmethod
    def minimise(self, run: Descent) -> Array:
        """The minimum of the model plus the kernel's penalty."""


class GramModel(Subproblem):
    """The Hessian in full, from the second-order sums of a pass, which it overwrites."""

    kernel: "kernels.GramModel"

    def __init__(self, problem: Problem, penalty: "kernels.PenaltyKernel", second: Array) -> None:
        if not kernels.all_finite(second):
            raise NotFiniteError
        self.kernel = kernels.GramModel(hessian(problem, second), problem.fit_intercept, penalty)
        self.size = problem.size

    def minimise(self, run: Descent) -> Array:
        """Cycles of a few sweeps and an exact solve on the non-zeros."""
        kernel, out = self.kernel, np.empty(self.size)
        while run.n_steps < run.most_steps and kernel.cost <= run.budget:
            run.note(kernel.improve(NEGLIGIBLE * run.enough))
            if not run.left or (run.n_steps > 1 and run.is_within()):
                break
            if run.n_steps > 1:
                checkpoint()
        kernel.write_solution(out)
        return out


class ColumnModel(Subproblem):
    """The Hessian as the columns and a weight for each row."""

    kernel: "kernels.ColumnModel"

    def __init__(
        self, problem: Problem, penalty: "kernels.PenaltyKernel", store: PackedColumns, theta: Array
    ) -> None:
        self.kernel = kernels.ColumnModel(store, row_curvatures(problem, store.source, theta), penalty)
        self.size = problem.size
        self.shift = store.means - np.r_[0, problem.spec.centre]  # from the one centre to the other
        if (ridge := problem.quadratic).diagonal.any():
            majorant = ridge.strengths.copy()  # sums of absolute values bound a block from above
            for groups, matrix in ridge.blocks:
                majorant[groups] += abs(matrix).sum(axis=1)
            self.kernel.add_diagonal(np.repeat(majorant, problem.n_outputs))

    def expand(self, theta: Array, gradient: Array) -> None:
        groups = gradient.reshape(len(self.shift), -1)
        super().expand(self._shift_intercepts(theta.copy(), 1), groups - np.outer(self.shift, groups[0]))

    def minimise(self, run: Descent) -> Array:
        kernel, out = self.kernel, np.empty(self.size)
        while run.n_steps < run.most_steps and kernel.cost <= run.budget:
            visits_held = run.n_steps % HELD_PERIOD == 0 or run.is_within(NEARLY)
            run.note(kernel.improve(NEGLIGIBLE * run.enough, visits_held))
            if visits_held and run.is_within():
                break
            checkpoint()
        kernel.write_solution(out)
        return self._shift_intercepts(out, -1)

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
