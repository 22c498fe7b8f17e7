"""Quadratic models of the loss, and their minimum under a penalty by coordinate descent."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import softmax

from fastglm._kernels import kernels
from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.design.packed import PackedColumns
from fastglm.penalties import Penalty
from fastglm.solvers.linalg.cholesky import softmax_hessian
from fastglm.solvers.problem import NotFiniteError, Problem

MOST_CYCLES = 200  # of descent, before the loss itself is consulted again
LAST_SHARE = 3e-3  # of the gain so far, which a cycle of sweeps must beat to be followed by another


class Model(ABC):
    """A curvature, which may be kept for many gradients."""

    kernel: "kernels.Quadratic"

    def expand(self, theta: Array, gradient: Array) -> None:
        """Make the model that of a loss with this gradient at `theta`."""
        self.kernel.expand(theta, gradient)

    @abstractmethod
    def minimise(self, enough: float, budget: float, out: Array) -> float:
        """Write the minimum of the model plus the kernel's penalty; return the fall.

        Descent ends at a cycle that gains only `enough`, or once the kernel's cost passes the `budget`.
        """


class Gram(Model):
    """The Hessian in full, from the second-order sums of a pass, which it overwrites."""

    kernel: "kernels.GramModel"

    def __init__(self, problem: Problem, penalty: Penalty, second: Array) -> None:
        if not kernels.all_finite(second):
            raise NotFiniteError
        H, form = hessian(problem, second), _form_of(penalty, problem)
        self.kernel = kernels.GramModel(H, problem.n_outputs, problem.fit_intercept, *form)

    def minimise(self, enough: float, budget: float, out: Array) -> float:
        return self.descend(enough, MOST_CYCLES, out)[1] + self.kernel.intercept_gain()

    def descend(self, enough: float, most_cycles: int, out: Array) -> tuple[int, float, float]:
        """Cycles of a few sweeps and an exact solve on the non-zeros: their count, gain and last gain."""
        n_cycles, gained = 1, (gain := self.kernel.improve(1e-10 * enough))
        while gain > (enough if n_cycles > 1 else 0) and n_cycles < most_cycles:
            gain = self.kernel.improve(1e-10 * enough)
            n_cycles, gained = n_cycles + 1, gained + gain
            if gain > enough:
                checkpoint()
        self.kernel.write_solution(out)
        return n_cycles, gained, gain


class Columns(Model):
    """The Hessian as the columns and a weight for each row."""

    def __init__(self, problem: Problem, penalty: Penalty, store: PackedColumns, h: Array) -> None:
        self.kernel = kernels.ColumnModel(store, h, *_form_of(penalty, problem))
        self.shift = store.means - np.r_[0, problem.summand.centre]  # from the one centre to the other

    def expand(self, theta: Array, gradient: Array) -> None:
        groups = gradient.reshape(len(self.shift), -1)
        super().expand(self._shift_intercepts(theta.copy(), 1), groups - np.outer(self.shift, groups[0]))

    def minimise(self, enough: float, budget: float, out: Array) -> float:
        gained = 0.0
        for _ in range(MOST_CYCLES):
            gained += (gain := self.kernel.improve(1e-10 * enough))
            if not gain > max(enough, LAST_SHARE * gained) or self.kernel.cost > budget:
                break
            checkpoint()
        self.kernel.write_solution(out)
        self._shift_intercepts(out, -1)
        return gained

    def _shift_intercepts(self, theta: Array, sign: int) -> Array:
        groups = theta.reshape(len(self.shift), -1)
        groups[0] += sign * np.einsum("j,jk", self.shift, groups)
        return theta


def _form_of(penalty: Penalty, problem: Problem) -> tuple[Array, float, bool]:
    return penalty.factor_of_each(problem.rows.n_columns), penalty.power, penalty.positive


def hessian(problem: Problem, second: Array) -> Array:
    """The square matrix, from the sums of `gram_order`."""
    pairs = second.reshape(len(problem.ridge), len(problem.ridge), -1)
    return pairs[:, :, 0] if problem.n_outputs == 1 else softmax_hessian(pairs, problem.n_outputs)


def row_curvatures(problem: Problem, rows: Observations, theta: Array) -> Array:
    """The weighted curvature of each row's loss, as one row; for softmax, each class's weighted chances."""
    loss = problem.loss
    if loss.is_least_squares:
        h = np.ones(rows.n_rows)
    else:
        z = rows.design.predictor(*problem.unpack(theta), rows.offset)
        h = softmax(z, axis=1).T if loss.n_outputs > 1 else loss.terms(rows.y, z[:, 0]).positive
    if rows.weights is not None:
        h = np.where(rows.weights > 0, h, 0) * rows.weights
    return np.ascontiguousarray(np.atleast_2d(h))
