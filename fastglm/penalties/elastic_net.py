"""The elastic net (Zou and Hastie 2005), with the lasso and ridge as its ends."""

from dataclasses import dataclass

from fastglm.penalties.base import PowerLaw


@dataclass(frozen=True)
class ElasticNetPenalty(PowerLaw):
    """`l1_ratio * abs(w) + (1 - l1_ratio) / 2 * w ** 2`."""

    l1_ratio: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.l1_ratio <= 1:
            raise ValueError(f"l1_ratio must be a number from 0 to 1, not {self.l1_ratio!r}.")

    @property
    def power_law(self) -> tuple[float, float]:
        return float(self.l1_ratio), 1.0

    @property
    def ridge(self) -> float:
        return 1.0 - self.l1_ratio
