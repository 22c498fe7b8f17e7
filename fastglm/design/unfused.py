"""Sums over rows for a family that is written in NumPy: predictors, then its terms, then X'r and X'DX."""

from dataclasses import dataclass

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.families import Loss

RUN = 16_384  # rows whose NumPy temporaries stay in the cache, and repay the interpreter's time


@dataclass(slots=True)
class UnfusedBatch:
    """Stands in for `kernels.Batch`. The loss of `products` is not used."""

    products: "kernels.Batch"
    loss: Loss
    y: Array
    weights: Array | None

    def add_sums(
        self,
        theta: Array,
        order: int,
        kind: int,
        start: int,
        stop: int,
        sums: Array,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        for first in range(start, stop, RUN):
            last = min(first + RUN, stop)
            self.products.write_predictors(theta, first, last, z := np.empty(last - first))
            terms = self.loss.terms(self.y[first:last], z)
            curvatures = {kernels.OBSERVED: terms.observed, kernels.EXPECTED: terms.expected}
            given = np.array([terms.loss, terms.slope, curvatures.get(kind, terms.positive)], np.float64)
            if self.weights is not None:  # a row of weight 0 counts for nothing, even outside the domain
                weights = self.weights[first:last]
                given[:, weights == 0] = 0
                with np.errstate(over="ignore"):
                    given *= weights
            self.products.add_sums(theta, order, kind, first, last, sums, share, given)
