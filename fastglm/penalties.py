"""Penalties on the coefficients. The intercept is never penalised."""

from dataclasses import dataclass, replace
from typing import Self

from fastglm._typing import Array


@dataclass(slots=True)
class Penalty:
    """`alpha / 2 * sum(w**2)`."""

    alpha: float

    @property
    def ridge(self) -> Array | float:
        """The strength of the squared part, for all columns or for each."""
        return self.alpha

    def times(self, factor: float) -> Self:
        return replace(self, alpha=self.alpha * factor)
