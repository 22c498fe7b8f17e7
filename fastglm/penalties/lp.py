"""Any power of the coefficients' sizes: the bridge penalty (Frank and Friedman 1993)."""

from dataclasses import dataclass
from numbers import Real

from fastglm.penalties.base import PowerLaw

HIGHEST_POWER = 100


@dataclass(frozen=True)
class Lp(PowerLaw):
    """The penalty `alpha * sum(abs(coef_) ** p)`.

    `p=0` counts the non-zeros (best subset), `p=1` is the lasso, and `p=2` is ridge. Up to 1, it sets
    coefficients to exactly zero. From 1 on it is convex, and a fit finds the global optimum.
    """

    p: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.p, Real) and 0 <= float(self.p) <= HIGHEST_POWER):
            raise ValueError(f"p must be a number from 0 to {HIGHEST_POWER}, not {self.p!r}.")

    @property
    def power_law(self) -> tuple[float, float]:
        return (0.0, 1.0) if self.p == 2 else (1.0, float(self.p))

    @property
    def ridge(self) -> float:
        return 2.0 if self.p == 2 else 0.0
