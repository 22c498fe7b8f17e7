"""The objective of a linear-chain CRF, for the quasi-Newton optimiser."""

from dataclasses import replace
from math import inf, isfinite

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.crf.sequences import LabelledSequences
from fastglm.solvers.result import Settings
from fastglm.solvers.smooth.lbfgs import Curvature, Point, Solution, minimize


class ChainObjective:
    """Minus the log-likelihood of the labels, plus `c1 * |w|_1 + c2 * |w|_2^2`."""

    polish, last_step = 1.0, inf

    def __init__(self, data: LabelledSequences, c1: float, c2: float) -> None:
        self.data, self.c1, self.c2 = data, c1, c2
        self.mean_squares, self.n_passes = data.mean_squares(), 0
        # With no bound from c2, the optimiser goes on to a ten-thousandth of its goal, which is overcautious.
        self.goal_share = 1.0 if c2 else 100.0

    def at(self, theta: Array, renew: bool) -> Point:
        self.n_passes += 1
        loss, gradient, variances = self.data.sums(theta, renew)
        kernels.add_multiple(gradient, 2 * self.c2, theta)
        value = loss + self.c2 * kernels.inner(theta, theta)
        point = Point(theta, value if isfinite(value) else inf, gradient)
        if self.c1 and isfinite(value):
            point.add_l1(self.c1)
        if renew and isfinite(value):
            point.curvature = self._curvature(variances)
        return point

    def _curvature(self, variances: Array) -> Curvature:
        """The geometric mean of the Hessian's diagonal and of one that knows only the attributes' units.

        Common attributes largely repeat each other, so the diagonal alone would hold them back too much.
        """
        diagonal = np.abs(variances) + self.mean_squares + 2 * self.c2
        units = self.data.sequences.n_tokens * (self.mean_squares + 2 * self.c2)
        inverse = 1 / (np.sqrt(diagonal) * np.sqrt(units))
        return Curvature(lambda right: inverse * right, rough=True)

    def should_renew(self, age: int, steps_left: float) -> bool:
        return age >= self.n_passes // 3

    def decrement_bound(self, point: Point) -> float:
        return kernels.inner(point.gradient, point.gradient) / (2 * self.c2) if self.c2 else inf

    def resolution(self, point: Point) -> float:
        return 1e-15 * (point.value + self.data.sequences.n_tokens)


def fit_chain(data: LabelledSequences, c1: float, c2: float, settings: Settings) -> Solution:
    objective = ChainObjective(data, c1, c2)
    start = objective.at(np.zeros(len(data.pairs.labels)), True)
    return minimize(objective, start, replace(settings, fewest_pairs=12))  # they cost little beside a pass
