"""Links: the maps between the mean of y and the linear predictor z."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array


class Mean(NamedTuple):
    """The mean at each linear predictor. Its methods add an axis for the derivatives in that predictor."""

    value: Array
    first: Array  # its derivative
    bend: Array  # its second derivative over its first

    def at_fit(self) -> tuple[Array, Array]:
        """The means."""
        return self.value, self.first[..., None]

    def along(self, move: Array) -> tuple[Array, Array]:
        """The rate at which the means change as the predictors `move`."""
        rate = self.first * move
        return rate, (rate * self.bend)[..., None]


class Link(NamedTuple):
    code: int  # the kernels'
    predictor: Callable[[Any], Any]  # of a mean
    bounds: tuple[float, float]  # of the means that it gives
    predictor_variance: float  # of a weak prior on z; infinite where z has units

    @property
    def has_flat_tail(self) -> bool:
        """Whether the mean nears a bound exponentially, so that a loss can level off far from its optimum."""
        return self.bounds[0] > -inf

    def mean(self, z: Array) -> Mean:
        out, flat = np.empty((len(Mean._fields), z.size)), np.ascontiguousarray(z, np.float64).ravel()
        for_rows(partial(kernels.row_means, self.code, flat, out), z.size, 2)
        return Mean(*out.reshape(len(out), *z.shape))


LINKS = {
    "identity": Link(kernels.IDENTITY, np.positive, (-inf, inf), inf),
    "log": Link(kernels.LOG, np.log, (0, inf), 1),
    "logit": Link(kernels.LOGIT, special.logit, (0, 1), 4),
    "probit": Link(kernels.PROBIT, special.ndtri, (0, 1), 4),
    "cloglog": Link(kernels.CLOGLOG, lambda mean: np.log(-np.log1p(-mean)), (0, 1), 4),
    "inverse": Link(kernels.INVERSE, np.reciprocal, (-inf, inf), inf),
}
