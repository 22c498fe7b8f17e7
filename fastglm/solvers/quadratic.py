"""Quadratic models of the loss, and their minimum under a penalty by coordinate descent."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import softmax

from fastglm._kernels import kernels
from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.design.batches import gather
from fastglm.design.observations import Observations
from fastglm.design.subsets import by_columns
from fastglm.penalties import Penalty
from fastglm.solvers.curvature import softmax_hessian
from fastglm.solvers.problem import NotFiniteError, Problem

MOST_CYCLES = 200  # of sweeps and an acceleration, before the loss itself is consulted again


class Model(ABC):
    """A curvature, which may be kept for many gradients."""

    kernel: "kernels.Quadratic"
    frozen = False  # whether the support may not grow, so that a concave penalty has a single minimum

    def expand(self, theta: Array, gradient: Array) -> None:
        self.kernel.expand(theta, gradient)

    @abstractmethod
    def minimise(self, penalty: Penalty, goal: float, out: Array) -> float:
        """Write the minimum of the model plus the penalty, to well within `goal`; return the fall."""

    def _descend(self, penalty: Penalty, goal: float, share: float, out: Array) -> float:
        """Stop once a cycle gains only a `share` of what they all have, or of the goal."""
        self.kernel.penalize(penalty.strength, penalty.squared_strength, self.frozen)
        gained = 0.0
        for cycle in range(MOST_CYCLES):
            gained += (gain := self.kernel.improve(1e-10 * goal))
            if not gain > max(share * gained, 1e-4 * goal) and (cycle or not gain):
                break
            checkpoint()
        self.kernel.write_solution(out)
        return gained


def _description(problem: Problem, penalty: Penalty) -> tuple[Array, float, bool]:
    return penalty.factor_of_each(problem.rows.n_columns), penalty.power, penalty.positive


class Gram(Model):
    """The Hessian in full, from the second-order sums of a pass."""

    kernel: "kernels.GramModel"

    def __init__(self, problem: Problem, penalty: Penalty, second: Array) -> None:
        if not kernels.all_finite(second):
            raise NotFiniteError
        size, width = len(problem.ridge), problem.n_outputs
        H = second.reshape(size, -1) if width == 1 else softmax_hessian(second.reshape(size, size, -1), width)
        self.kernel = kernels.GramModel(H, width, problem.fit_intercept, *_description(problem, penalty))

    def minimise(self, penalty: Penalty, goal: float, out: Array) -> float:
        return self._descend(penalty, goal, 0.0, out) + self.kernel.intercept_gain()


class ColumnStore:
    """The columns of a problem, with the dense ones less their means."""

    def __init__(self, problem: Problem) -> None:
        rows = problem.rows
        self.rows = rows if isinstance(rows, Observations) else gather(rows)
        self.dense, self.csc, self.order = by_columns(self.rows.design)
        self.shift = -np.r_[0, problem.summand.centre]  # from the problem's centre to that of these columns
        if problem.fit_intercept:
            means = self.rows.weighted_sum(self.dense[1:].T) / self.rows.total_weight()
            spreads = np.ptp(self.dense[1:], axis=1)
            means = np.where(spreads > 0, means, self.dense[1:, 0])  # exact for a constant column
            self.dense[1:] -= means[:, None]
            self.shift[self.order[1 : len(self.dense)]] += means
        else:
            self.dense[0] = 0


class Columns(Model):
    """The Hessian as the columns and a weight for each row."""

    def __init__(self, problem: Problem, penalty: Penalty, store: ColumnStore, theta: Array) -> None:
        rows, n_jobs = store.rows, problem.summand.n_jobs
        z = rows.design.predictor(*problem.unpack(theta), rows.offset, n_jobs=n_jobs)
        h = softmax(z, axis=1).T if z.shape[1] > 1 else problem.loss.terms(rows.y, z[:, 0], n_jobs).positive
        if rows.weights is not None:
            h = np.where(rows.weights > 0, h, 0) * rows.weights
        h = np.ascontiguousarray(np.atleast_2d(h))
        self.kernel = kernels.ColumnModel(
            store.dense, store.csc, store.order, h, *_description(problem, penalty)
        )
        self.shift = store.shift

    def _shift_intercepts(self, theta: Array, sign: int) -> Array:
        groups = theta.reshape(len(self.shift), -1)
        groups[0] += sign * np.einsum("j,jk", self.shift, groups)
        return theta

    def expand(self, theta: Array, gradient: Array) -> None:
        groups = gradient.reshape(len(self.shift), -1)
        super().expand(self._shift_intercepts(theta.copy(), 1), groups - np.outer(self.shift, groups[0]))

    def minimise(self, penalty: Penalty, goal: float, out: Array) -> float:
        gained = self._descend(penalty, goal, 3e-3, out)
        self._shift_intercepts(out, -1)
        return gained
