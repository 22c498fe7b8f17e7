"""Rows whose least-squares sums are known, so that no pass is needed to find them again."""

from collections.abc import Callable

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import LossSpec, Observations


class SummedRows(Observations):
    """The `sums` are the loss, its gradient and the Gram matrix at `theta`, around that `centre`.

    They serve for a Gram matrix at any theta. A gradient alone is still taken from the rows, since that is
    how a solver corrects the Gram matrix's rounding.
    """

    def __init__(self, rows: Observations, centre: Array, theta: Array, sums: Array) -> None:
        super().__init__(rows.design, rows.y, rows.weights, rows.offset)
        self._centre, self.theta, self.sums = centre, theta, sums

    def centre(self) -> Array:
        return self._centre

    def pass_cost(self, n_outputs: int, order: int) -> float:
        return super().pass_cost(n_outputs, kernels.GRADIENT if order == kernels.GRAM else order)

    def evaluator(self, spec: LossSpec) -> Callable[[Array, int], Array]:
        from_rows = super().evaluator(spec)
        if not np.array_equal(spec.centre, self._centre):
            return from_rows
        return lambda theta, order: self._at(theta) if order == kernels.GRAM else from_rows(theta, order)

    def _at(self, theta: Array) -> Array:
        sums, step, size = self.sums.copy(), theta - self.theta, len(theta)
        gradient, gram = sums[1 : 1 + size], sums[1 + size :].reshape(size, size)
        change = np.einsum("jk,k", gram, step)
        sums[0] += kernels.inner(step, gradient + change / 2)
        gradient += change
        return sums
