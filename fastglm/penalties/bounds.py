"""Lower and upper limits on the coefficients."""

from dataclasses import dataclass
from math import inf
from typing import Self

import numpy as np

from fastglm._typing import Array


@dataclass(frozen=True, eq=False)
class Bounds:
    """Each limit is one number, or has a number for each column of the design. It holds for every output."""

    lower: Array | float = -inf
    upper: Array | float = inf

    def __and__(self, other: "Bounds") -> Self:
        return type(self)(np.maximum(self.lower, other.lower), np.minimum(self.upper, other.upper))

    @property
    def is_uniform(self) -> bool:
        """Whether it is one rule for any columns, as `POSITIVE` is, and not a limit for each."""
        return not (np.ndim(self.lower) or np.ndim(self.upper))

    @property
    def excludes_zero(self) -> bool:
        return bool(np.any(np.greater(self.lower, 0)) or np.any(np.less(self.upper, 0)))

    def of_each(self, n_columns: int) -> tuple[Array, Array]:
        return np.broadcast_to(self.lower, n_columns), np.broadcast_to(self.upper, n_columns)

    def restrict(self, columns: Array) -> Self:
        lower, upper = (np.take(end, columns) if np.ndim(end) else end for end in (self.lower, self.upper))
        return type(self)(lower, upper)

    def clip(self, coef: Array) -> Array:
        """The nearest coefficients within the limits. `coef` has a row for each column."""
        return np.clip(coef.T, self.lower, self.upper).T.copy()

    def holds(self, coef: Array) -> Array:
        """Whether each coefficient lies on a limit."""
        return (np.equal(coef.T, self.lower) | np.equal(coef.T, self.upper)).T

    @property
    def is_one_sided(self) -> bool:
        """Whether no column has two limits."""
        return bool((np.isinf(self.lower) | np.isinf(self.upper)).all())

    def shift_inside(self, coef: Array) -> Array:
        """Add to each row of `coef` the least that brings all of it within one-sided limits."""
        shift = (self.lower - coef.min(axis=1)).clip(0) - (coef.max(axis=1) - self.upper).clip(0)
        return self.clip(coef + shift[:, None])

    def pull_from_zero(self, gradient: Array) -> Array:
        """The size of each entry of a gradient, or 0 where a limit stops a coefficient from leaving zero."""
        downhill = np.where(gradient.T < 0, np.greater(self.upper, 0), np.less(self.lower, 0)).T
        return abs(gradient) * downhill


POSITIVE = Bounds(0.0)
