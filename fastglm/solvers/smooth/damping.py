"""Levenberg and Marquardt's damping, on the predictors of a classifier: a least curvature for each row.

Rows in a tail have hardly any, so a step may bring them back from afar, and is then cut short. The least
curvature is that of a logarithmic barrier, so a row may move in proportion to its depth (Dikin 1967).
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers import check
from fastglm.solvers.check import NewtonStep
from fastglm.solvers.problem import Problem
from fastglm.solvers.smooth.hessian import Hessian
from fastglm.solvers.smooth.lbfgs import Point

CUT, FULL = 0.2, 0.4  # of the decrement: gains that call for more damping, and for less
RAISE, LOWER = 5, 3  # the factors by which it then changes
FIRST_DAMPING, LEAST_DAMPING = 0.1, 1e-9  # curvatures of a row
DEEPEST = 1e100  # a predictor whose square is a double


@dataclass
class Damping:
    problem: Problem
    share: float = 0.0  # the least curvature of a row that is in no tail
    latest: NewtonStep | None = None  # of the steps that it has damped

    def at(self, hessian: Hessian, theta: Array) -> Point:
        problem = self.problem
        if problem.n_outputs == 1:
            damped = problem.weighted_squares(partial(self._curvatures, theta))
        else:
            rows = problem.rows.map(partial(self._with_least_chances, theta))
            damped = Problem(rows, problem.spec, problem.quadratic, problem.fit_intercept)
        found = hessian.at(damped, np.zeros(problem.size), True).curvature
        return replace(problem.evaluate(theta)[0], curvature=found and replace(found, rough=True))

    def _curvatures(self, theta: Array, block: Observations) -> Array:
        z = block.design.predictor(*self.problem.unpack(theta), block.offset)[:, 0]
        return self.problem.row_curvatures(theta, block) + block.weight_of_each() * self._least(z)

    def _with_least_chances(self, theta: Array, block: Observations) -> Observations:
        z = block.design.predictor(*self.problem.unpack(theta), block.offset)
        z -= z.max(axis=1, keepdims=True)
        return block.with_targets(block.y, np.log(np.exp(z) + self._least(z)))

    def _least(self, depths: Array) -> Array:
        return self.share / (1 + depths.clip(-DEEPEST, DEEPEST) ** 2)

    def adapt(self, gain: float, newton: NewtonStep, tol: float) -> bool:
        """Raise it after a step that gained little of its promise, or lower it. Say if it is in use."""
        loss, self.latest = self.problem.loss, newton if self.share else self.latest
        if check.is_within(self.problem, newton.value, newton.decrement, tol):
            self.share = 0.0
        elif gain < CUT * newton.decrement and loss.has_classes and not loss.has_domain:
            self.share = min(RAISE * self.share, 1) or FIRST_DAMPING
        elif gain > FULL * newton.decrement:
            self.share = self.share / LOWER if self.share > LEAST_DAMPING else 0.0
        return self.share > 0
