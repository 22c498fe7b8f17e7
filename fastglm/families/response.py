"""How the means move with the linear predictors, which lie along the last axis.

Each method gives values, and along one more axis their derivatives in each predictor. Under softmax the first
class is the reference, so its predictor is left out of that axis.
"""

import numpy as np
from scipy.special import softmax

from fastglm._typing import Array
from fastglm.families.links import Link


class Response:
    def __init__(self, link: Link, z: Array) -> None:
        self.mean = link.mean(z)

    def at_fit(self) -> tuple[Array, Array]:
        """The means."""
        return self.mean.value, self.mean.first[..., None]

    def along(self, move: Array) -> tuple[Array, Array]:
        """The rate at which the means change as the predictors `move`."""
        rate = self.mean.first * move
        return rate, (rate * self.mean.bend)[..., None]


class SoftmaxResponse(Response):
    def __init__(self, z: Array) -> None:
        self.p = softmax(z, axis=-1)
        self.contrast = np.eye(z.shape[-1])[:, 1:] - self.p[..., None, 1:]

    def at_fit(self) -> tuple[Array, Array]:
        return self.p, self.p[..., None] * self.contrast

    def along(self, move: Array) -> tuple[Array, Array]:
        rate = self.p * (move - np.sum(self.p * move, axis=-1, keepdims=True))
        return rate, rate[..., None] * self.contrast - self.p[..., None] * rate[..., None, 1:]
