"""Huber's robust loss (Huber 1964)."""

from dataclasses import dataclass

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.families.base import FusedFamily, check_shape
from fastglm.families.links import LINKS


@dataclass(frozen=True)
class Huber(FusedFamily):
    """Squared error for residuals within `delta`, in the units of y, and absolute error beyond."""

    delta: float = 1.345
    code = kernels.HUBER

    def __post_init__(self) -> None:
        check_shape("delta", self.delta)

    @property
    def shape(self) -> float:
        return self.delta

    def derivatives(self, y: Array, mean: Array) -> tuple[Array, Array]:
        terms = self._kernel_terms(y, mean, LINKS["identity"])
        return terms.slope, terms.observed
