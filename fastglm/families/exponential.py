"""The exponential families: Tweedie's, the binomial and the negative binomial."""

from dataclasses import dataclass
from math import inf, nan
from typing import Any

import numpy as np
from scipy.special import betaln, entr, gammaln, log_wright_bessel, xlogy

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.families.base import FusedFamily, check_shape

TWEEDIE_NAMES = {0.0: "Gaussian", 1.0: "Poisson", 2.0: "Gamma", 3.0: "inverse Gaussian"}
CANONICAL_LINKS = {0.0: "identity", 1.0: "log", 2.0: "inverse"}
MANY_AMOUNTS = 1e3  # from this Poisson mean on, the saddle-point series of a compound density is exact
LARGE_SHAPE = 1e4  # from here on, the error of Stirling's formula is one term of its series


@dataclass(frozen=True)
class Tweedie(FusedFamily):
    """Variance proportional to `mean ** power`.

    Powers 0, 1, 2 and 3 are the Gaussian, Poisson, Gamma and inverse Gaussian families. A power between
    1 and 2 suits amounts that are often exactly zero, such as insurance claims.
    """

    power: float = 1.5
    code = kernels.TWEEDIE

    def __post_init__(self) -> None:
        check_shape("power", self.power, -inf)

    @property
    def shape(self) -> float:
        return self.power

    @property
    def default_link(self) -> str:
        return "identity" if self.power == 0 else "log"

    @property
    def bounds(self) -> tuple[float, float]:
        return -inf if self.power <= 0 else 0.0, inf

    @property
    def mean_bounds(self) -> tuple[float, float]:
        return self.bounds if self.power >= 0 else (0.0, inf)

    @property
    def edges(self) -> tuple[float, ...]:
        return (0.0,) if 1 <= self.power < 2 else ()

    @property
    def has_dispersion(self) -> bool:
        return self.power != 1

    @property
    def ratio_name(self) -> str:
        return "rate ratio" if self.power == 1 else "mean ratio"

    def is_canonical(self, link: str) -> bool:
        return CANONICAL_LINKS.get(self.power) == link

    def is_convex(self, link: str) -> bool:
        return link == self.default_link and (self.power == 0 or 1 <= self.power <= 2)

    def variance(self, mean: Array) -> Array:
        return mean**self.power

    def check_targets(self, y: Array) -> None:
        if self.power >= 2 and y.min(initial=1) <= 0:
            raise ValueError(f"y must be positive for {self}, but it is {y.min():g} in row {y.argmin()}.")
        super().check_targets(y)

    def _peak(self, y: Array, dispersion: Any) -> Array | float:
        power = self.power
        if power == 1:  # many counts share few values, so each value is worked out once
            are_counts = (top := y.max(initial=0)) < len(y) / 4 and ((places := y.astype(np.intp)) == y).all()
            values = np.arange(top + 1) if are_counts else y
            peaks = xlogy(values, values) - values - gammaln(values + 1)
            return (peaks[places] if are_counts else peaks) / dispersion
        if power not in (0, 3) and not 1 < power <= 2:
            return nan
        saddle_point = -0.5 * (np.log(2 * np.pi * dispersion) + (power * np.log(y) if power else 0))
        if power == 2:
            return saddle_point + _log_stirling_ratio(1 / dispersion)
        if power in (0, 3):
            return saddle_point
        # A Poisson number of Gamma amounts. The mixture is Wright's function, which overflows for very many.
        shape, count = (2 - power) / (power - 1), y ** (2 - power) / (dispersion * (2 - power))
        log_argument = np.log(count) + shape * np.log(count * shape)
        densities = saddle_point + power * (power - 3) / (24 * (2 - power) * count)
        few = (count < MANY_AMOUNTS) & (log_argument < 700)
        exact = log_wright_bessel(shape, 0, np.exp(log_argument[few]))
        densities[few] = exact - np.log(y[few]) - count[few] * (1 + shape)
        return densities

    def __str__(self) -> str:
        name = self.is_fused and TWEEDIE_NAMES.get(self.power)
        return f"the {name} family" if name else repr(self)


def _log_stirling_ratio(k: Array | float) -> Array:
    """log(Stirling's approximation / Gamma(k)), by its series where the difference would cancel."""
    difference = (k - 0.5) * np.log(k) - k + 0.5 * np.log(2 * np.pi) - gammaln(k)
    return np.where(k > LARGE_SHAPE, -1 / (12 * k), difference)


@dataclass(frozen=True)
class Binomial(FusedFamily):
    """Outcomes 0 and 1, or proportions with the numbers of trials as weights."""

    code = kernels.BINOMIAL
    bounds = (0.0, 1.0)
    has_classes = True
    has_dispersion = False
    ratio_name = "risk ratio"

    def is_canonical(self, link: str) -> bool:
        return link == "logit"

    is_convex = is_canonical

    def variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def deviance(self, y: Array, mean: Array) -> Array:
        return super().deviance(y, mean) - 2 * _entropy(y)

    def saturated(self, y: Array) -> Array | float:
        return _entropy(y) if self.is_fused else 0.0  # the kernel's loss is the cross-entropy

    def _peak(self, y: Array, dispersion: Any) -> Array | float:
        trials = 1 / dispersion
        orders = -np.log1p(trials) - betaln(trials * y + 1, trials * (1 - y) + 1)
        return np.where(trials == 1, 0, orders) - trials * _entropy(y)

    def __str__(self) -> str:
        return "the binomial family" if self.is_fused else repr(self)


def _entropy(y: Array) -> Array | float:
    """Of a trial with the chance y."""
    return entr(y) + entr(1 - y) if ((y > 0) & (y < 1)).any() else 0.0


@dataclass(frozen=True)
class NegativeBinomial(FusedFamily):
    """Counts with variance `mean + mean ** 2 / theta`. With `theta=None` the fit estimates it."""

    theta: float | None = None
    code = kernels.NEGATIVE_BINOMIAL
    bounds = (0.0, inf)
    has_dispersion = False
    ratio_name = "rate ratio"

    def __post_init__(self) -> None:
        if self.theta is not None:
            check_shape("theta", self.theta)

    @property
    def estimates_shape(self) -> bool:
        return self.theta is None

    @property
    def shape(self) -> float:
        assert self.theta is not None, "theta is estimated before the loss is used"
        return self.theta

    def is_convex(self, link: str) -> bool:
        return link == "log"

    def variance(self, mean: Array) -> Array:
        return mean + mean**2 / self.shape

    def check_formulas(self) -> None:
        if self.theta is None:
            raise ValueError(
                f"{type(self).__name__} needs a theta: only NegativeBinomial itself estimates one."
            )
        super().check_formulas()

    def _peak(self, y: Array, dispersion: Any) -> Array | float:
        theta = self.shape
        orders = -np.log(y) - betaln(y, theta)
        return (orders - theta * np.log1p(y / theta) - y * np.log1p(theta / y)) / dispersion
