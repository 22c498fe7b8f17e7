"""Softmax, or multinomial logistic regression."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax, softmax

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.families.base import LONGEST_MOVE, FusedFamily, Terms
from fastglm.families.links import Link


@dataclass(frozen=True)
class Softmax(FusedFamily):
    """One of `n_classes` classes, with a linear predictor for each. y holds the index of the class."""

    n_classes: int
    code = kernels.SOFTMAX
    bounds = (0.0, 1.0)
    has_classes = True
    has_dispersion = False

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    def is_canonical(self, link: str) -> bool:
        return True

    is_convex = is_canonical

    def variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def terms(self, y: Array, z: Array, link: Link) -> Terms:
        """z has a column for each class, and so has all but the loss. Curvatures are the diagonal ones."""
        own, logs = (np.arange(len(y)), y.astype(np.intp)), log_softmax(z, axis=1)
        p = np.exp(logs)
        slope, curvature = p.copy(), self.variance(p)
        slope[own] -= 1
        positive = np.maximum(curvature, -slope / LONGEST_MOVE)  # where a row's own class is out of reach
        return Terms(p, -logs[own], slope, curvature, curvature, positive)

    def log_density(self, y: Array, mean: Array, dispersion: Array | float) -> Array | float:
        return 0.0 if mean is y else np.log(mean[np.arange(len(y)), y.astype(np.intp)]) / dispersion

    def __str__(self) -> str:
        return "softmax"


class SoftmaxMean:
    """`Mean` for classes along the last axis. The first is the reference, so it has no derivative."""

    def __init__(self, z: Array) -> None:
        self.p = softmax(z, axis=-1)
        self.contrast = np.eye(z.shape[-1])[:, 1:] - self.p[..., None, 1:]

    def at_fit(self) -> tuple[Array, Array]:
        return self.p, self.p[..., None] * self.contrast

    def along(self, move: Array) -> tuple[Array, Array]:
        rate = self.p * (move - np.sum(self.p * move, axis=-1, keepdims=True))
        return rate, rate[..., None] * self.contrast - self.p[..., None] * rate[..., None, 1:]
