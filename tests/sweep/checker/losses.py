"""Half the unit deviance of each row, its slope in the predictor z, and a positive curvature."""

from typing import NamedTuple

import numpy as np
from scipy import special


class Loss(NamedTuple):
    family: str  # "tweedie", "binomial", "negative binomial", "huber" or "softmax"
    link: str
    shape: float = 0.0  # the power, theta or delta

    def terms(self, y, z):
        """z and the derivatives have a column for each output. Softmax's curvature is its probabilities."""
        if self.family == "softmax":
            return _softmax(y, z)
        if self.family == "huber":
            found = _huber(y, z[:, 0], self.shape)
        elif self.family == "binomial" and self.link in CHANCES:
            found = _binomial(y, *CHANCES[self.link](z[:, 0]))
        elif self.family == "negative binomial":
            found = _log_negative_binomial(y, z[:, 0], self.shape)
        elif self.family == "tweedie" and self.link == "log" and self.shape:
            found = _log_tweedie(y, z[:, 0], self.shape)
        else:
            found = self._from_the_mean(y, z[:, 0])
        return found[0], found[1][:, None], found[2][:, None]

    def _from_the_mean(self, y, z):
        mean = {"identity": np.positive, "log": np.exp, "inverse": np.reciprocal}[self.link](z)
        slope = {"identity": 1.0, "log": mean, "inverse": -mean * mean}[self.link]
        if self.family == "binomial":
            loss, variance = special.rel_entr(y, mean) + special.rel_entr(1 - y, 1 - mean), mean * (1 - mean)
        elif self.shape == 0:
            loss, variance = (y - mean) ** 2 / 2, np.ones_like(z)
        else:
            loss = (
                special.kl_div(y, mean) if self.shape == 1 else _log_tweedie(y, np.log(mean), self.shape)[0]
            )
            variance = mean**self.shape
        return loss, (mean - y) * slope / variance, slope * slope / variance

    @property
    def is_gaussian(self):
        return self.family == "tweedie" and self.shape == 0

    @property
    def has_flat_tail(self):
        return self.link not in ("identity", "inverse")

    @property
    def has_edge(self):
        if self.family == "binomial":
            return self.link in ("log", "identity")
        is_count = self.family == "negative binomial" or (self.family == "tweedie" and 1 <= self.shape < 2)
        return is_count and self.link == "identity"

    @property
    def has_dispersion(self):
        return self.family == "huber" or (self.family == "tweedie" and self.shape != 1)

    @property
    def is_convex(self):
        if self.family != "tweedie":
            return True
        return self.shape in {"identity": (0, 1), "log": (1, 1.5, 2), "inverse": (2,)}[self.link]

    def open_sides(self, y):
        """+1 or -1 for a row whose loss falls for ever as z goes that way, and else 0."""
        if not self.has_flat_tail:
            return np.zeros(len(y))
        return (y == 1) * float(self.family == "binomial" and self.link != "log") - (y == 0)


def _softmax(y, z):
    logs, rows = special.log_softmax(z, axis=1), np.arange(len(y))
    chances = np.exp(logs)
    slopes = chances.copy()
    slopes[rows, y] -= 1
    return -logs[rows, y], slopes, chances


def _huber(y, z, delta):
    size = abs(z - y)
    loss = np.where(size <= delta, size**2 / 2, delta * (size - delta / 2))
    return loss, (z - y).clip(-delta, delta), np.where(size <= delta, 1, 1e-4 * delta / size)


# Each gives the loss, slope and curvature of a success, and those of a failure.
def _logit(z):
    p, q = special.expit(z), special.expit(-z)
    return (-special.log_expit(z), -q, p * q), (-special.log_expit(-z), p, p * q)


def _probit(z):
    a, b = (np.sqrt(2 / np.pi) / special.erfcx(side * z / np.sqrt(2)) for side in (-1, 1))  # Mills ratios
    success = -special.log_ndtr(z), -a, (a * (a + z)).clip(0, 1)
    return success, (-special.log_ndtr(-z), b, (b * (b - z)).clip(0, 1))


def _cloglog(z):
    rate = np.exp(z.clip(max=600))
    a = 1 / special.exprel(rate)
    success = -np.where(z < -30, z, np.log(-np.expm1(-rate))), -a, (a * (a + rate - 1)).clip(0)
    return success, (rate, rate, rate)


CHANCES = {"logit": _logit, "probit": _probit, "cloglog": _cloglog}


def _binomial(y, success, failure):
    loss, slope, curvature = (y * s + (1 - y) * f for s, f in zip(success, failure, strict=True))
    return loss - special.entr(y) - special.entr(1 - y), slope, curvature


def _log_tweedie(y, z, power):
    up, down = np.exp((2 - power) * z), np.where(y > 0, y * np.exp((1 - power) * z), 0)
    if power == 1:
        loss = special.xlogy(y, y) - y * z - y + up
    elif power == 2:
        loss = down - 1 - np.log(y) + z
    else:
        loss = y ** (2 - power) / ((1 - power) * (2 - power)) - down / (1 - power) + up / (2 - power)
    return loss, up - down, np.maximum((2 - power) * up + (power - 1) * down, 1e-3 * up)


def _log_negative_binomial(y, z, theta):
    odds = z - np.log(theta)
    share = special.expit(odds)
    loss = special.xlogy(y, y) - y * z - (y + theta) * (np.log1p(y / theta) - np.logaddexp(0, odds))
    return loss, (y + theta) * share - y, (y + theta) * share * (1 - share)
