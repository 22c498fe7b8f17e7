"""Orthant-wise steps, which let the quasi-Newton optimiser take an L1 penalty (Andrew and Gao 2007).

The penalty is smooth while no sign changes. So a step stops each coefficient at zero, and one that is zero
leaves only downhill. Unlike in their method, the others may move against their own slope.
"""

from dataclasses import dataclass

import numpy as np

from fastglm._typing import Array


@dataclass(slots=True)
class OrthantL1:
    """An L1 penalty at one point."""

    strength: Array | float  # for each coefficient, or for all
    theta: Array
    smooth_gradient: Array  # of the rest of the objective

    def value(self) -> float:
        return float((self.strength * np.abs(self.theta)).sum())

    def least_gradient(self) -> Array:
        """The subgradient nearest to zero, which stands in for the gradient."""
        gradient = self.smooth_gradient
        held = np.clip(-gradient, -self.strength, self.strength)
        return gradient + (self.strength * np.sign(self.theta) + held * (self.theta == 0))

    def downhill(self, step: Array, gradient: Array) -> Array:
        """`step`, without the moves that would take a coefficient from zero uphill."""
        return step * ((self.theta != 0) | (step * gradient < 0) | (self.strength == 0))

    def stop_at_zero(self, step: Array) -> Array:
        crossing = (self.theta * (self.theta + step) < 0) & (self.strength != 0)
        return np.where(crossing, -self.theta, step)

    def moving(self, vector: Array) -> Array:
        """`vector`, with zeros for the coefficients that the penalty holds at zero."""
        return vector * ((self.theta != 0) | (self.strength == 0))
