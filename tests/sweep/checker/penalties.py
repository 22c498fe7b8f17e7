"""Penalties. Each takes coefficients `w` with a row for each column of X and a column for each output.

A penalty has three methods:

- `value(w)`, which is infinite where w is not allowed;
- `faces(w, gradient)`, the regions around w in which it is smooth and the loss's gradient may gain;
- `is_bounded(w)`, for each column of X: whether the penalty stays bounded as that coefficient runs off.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp


class Face(NamedTuple):
    """A box in which the penalty is smooth."""

    is_free: np.ndarray  # the coefficients that may move
    slope: np.ndarray
    curvature: sp.sparray  # positive semi-definite, over w.ravel()
    low: np.ndarray | float = -np.inf
    high: np.ndarray | float = np.inf


def _diagonal(values, w):
    return sp.diags_array(np.broadcast_to(values, w.shape).ravel())


def _is_outside(penalty, w):
    return (w < penalty.low).any() or (w > penalty.high).any()


def _may_move(penalty, w, gradient):
    return ((w > penalty.low) | (gradient < 0)) & ((w < penalty.high) | (gradient > 0))


@dataclass
class ElasticNet:
    """sum(l1 * abs(w) + l2 * w ** 2 / 2), between bounds. `l1` and `l2` are columns."""

    l1: np.ndarray
    l2: np.ndarray
    low: np.ndarray | float = -np.inf
    high: np.ndarray | float = np.inf

    def value(self, w):
        if _is_outside(self, w):
            return np.inf
        return (self.l1 * abs(w) + self.l2 * w**2 / 2).sum()

    def faces(self, w, gradient):
        side = np.where(w == 0, -np.sign(gradient), np.sign(w))
        slope = self.l1 * side + self.l2 * w
        low = np.maximum(self.low, np.where((self.l1 > 0) & (side >= 0), 0, -np.inf))
        high = np.minimum(self.high, np.where((self.l1 > 0) & (side <= 0), 0, np.inf))
        pull = -(gradient + slope)
        is_inside, is_free = (low < w) & (w < high), np.where(pull > 0, w < high, w > low)
        face = Face(is_inside | is_free, slope, _diagonal(self.l2, w), low, high)
        yield face
        if (entering := is_free & ~is_inside).any():
            # A step for many newcomers may push some the wrong way, so also try the keenest alone.
            is_inside.flat[np.argmax(abs(pull) * entering / (self.l1 + 1e-100))] = True
            yield face._replace(is_free=is_inside)

    def is_bounded(self, w):
        return ((self.l1 + self.l2 == 0) & np.isinf(self.low) & np.isinf(self.high))[:, 0]


@dataclass
class Power:
    """sum(strength * abs(w) ** p), between bounds. Below p = 1, only the present basin is searched."""

    strength: np.ndarray
    p: float
    low: np.ndarray | float = -np.inf
    high: np.ndarray | float = np.inf

    def value(self, w):
        return np.inf if _is_outside(self, w) else (self.strength * (w != 0) * abs(w) ** self.p).sum()

    def faces(self, w, gradient):
        p, size = self.p, np.where(w == 0, 1, abs(w))
        slope = self.strength * p * np.sign(w) * size ** (p - 1)
        may_move = _may_move(self, w, gradient + slope)
        if p > 1:
            # The curvature at 0 is 0 or infinite. Take it where the penalty would balance the gradient.
            balance = (abs(gradient) / (self.strength * p + 1e-300)) ** (1 / (p - 1))
            size = np.where(w == 0, balance, size).clip(1e-150, 1e150)
            curvature = self.strength * p * max(p - 1, 1) * size ** (p - 2)
            yield Face(may_move, slope, _diagonal(curvature, w), self.low, self.high)
        else:
            reach = np.where(self.strength * p > 0, abs(w) / 2, np.inf)
            is_free = may_move & ((w != 0) | (self.strength == 0))
            low, high = np.maximum(w - reach, self.low), np.minimum(w + reach, self.high)
            yield Face(is_free, slope, _diagonal(0.0, w), low, high)

    def is_bounded(self, w):
        is_flat = (self.strength[:, 0] == 0) | ((self.p == 0) & w.any(axis=1))
        return is_flat & np.ravel(np.isinf(self.low) & np.isinf(self.high))


@dataclass
class Groups:
    """sum(norm(strength[group] * w[group])), between bounds. `labels` number the groups."""

    strength: np.ndarray
    labels: np.ndarray
    low: np.ndarray | float = -np.inf
    high: np.ndarray | float = np.inf

    def _norms(self, v):
        return np.sqrt(np.bincount(self.labels, (v**2).sum(axis=1)))[self.labels, None]

    def value(self, w):
        squares = np.bincount(self.labels, ((self.strength * w) ** 2).sum(axis=1))
        return np.inf if _is_outside(self, w) else np.sqrt(squares).sum()

    def faces(self, w, gradient):
        yield self._face(w, w, gradient)
        pull = -gradient * _may_move(self, w, gradient) / np.where(self.strength, self.strength, np.inf)
        keenness = self._norms(pull) * (self._norms(self.strength * w) == 0)
        if keenness.max() > 1:  # the keenest group at zero is taken to have just left it
            size = 1e-3 * (abs(self.strength * w).max() or 1)
            nudge = size * pull / np.where(keenness == keenness.max(), self.strength, np.inf)
            yield self._face(w, w + nudge, gradient)

    def _face(self, w, near, gradient):
        norms = self._norms(self.strength * near)
        inverse = np.divide(1, norms, np.zeros_like(norms), where=norms > 0)
        slope = self.strength**2 * near * inverse
        places = np.arange(w.size), np.repeat(self.labels, w.shape[1])
        radial = sp.csr_array(((slope * np.sqrt(inverse)).ravel(), places))
        curvature = _diagonal(self.strength**2 * inverse, w) - radial @ radial.T
        is_free = ((norms > 0) | (self.strength == 0)) & _may_move(self, w, gradient + slope)
        return Face(is_free, slope, curvature, self.low, self.high)

    def is_bounded(self, w):
        return ((self.strength == 0) & np.isinf(self.low) & np.isinf(self.high))[:, 0]
