"""Families and links. Their losses are in the kernels; here are their domains, defaults and variances."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import special

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array

LINKS: dict[str, tuple[int, Callable[[Any], Any]]] = {  # the kernels' code, and mean -> predictor
    "identity": (kernels.IDENTITY, np.positive),
    "log": (kernels.LOG, np.log),
    "logit": (kernels.LOGIT, special.logit),
    "probit": (kernels.PROBIT, special.ndtri),
    "cloglog": (kernels.CLOGLOG, lambda mean: np.log(-np.log1p(-mean))),
    "inverse": (kernels.INVERSE, np.reciprocal),
}


class Family:
    """A distribution of y about its mean."""

    code: ClassVar[int]

    @property
    def shape(self) -> float:
        """The one number that the kernel's formula takes."""
        return 0.0

    @property
    def default_link(self) -> str:
        return "log"

    @property
    def bounds(self) -> tuple[float, float]:
        """The ends of the range of y."""
        return 0.0, inf

    def variance(self, mean: Array) -> Array:
        """The variance of y, over the dispersion."""
        return np.ones_like(mean)

    def check_targets(self, y: Array) -> None:
        low, high = self.bounds
        if (low > -inf and y.min(initial=low) < low) or (high < inf and y.max(initial=high) > high):
            row = np.flatnonzero((y < low) | (y > high))[0]
            allowed = f"at least {low:g}" if high == inf else f"between {low:g} and {high:g}"
            raise ValueError(f"y must be {allowed} for {self}, but it is {y[row]:g} in row {row}.")


def _check_shape(name: str, value: Any, low: float = 0.0) -> None:
    if not (isinstance(value, Real) and low < float(value) < inf):
        raise ValueError(f"{name} must be a {'positive' if low == 0 else 'finite'} number, not {value!r}.")


@dataclass(frozen=True)
class Tweedie(Family):
    """Variance proportional to `mean ** power`.

    Powers 0, 1, 2 and 3 are the Gaussian, Poisson, Gamma and inverse Gaussian families. A power between
    1 and 2 suits amounts that are often exactly zero, such as insurance claims.
    """

    power: float = 1.5
    code = kernels.TWEEDIE

    def __post_init__(self) -> None:
        _check_shape("power", self.power, -inf)

    @property
    def shape(self) -> float:
        return self.power

    @property
    def default_link(self) -> str:
        return "identity" if self.power == 0 else "log"

    @property
    def bounds(self) -> tuple[float, float]:
        return -inf if self.power <= 0 else 0.0, inf

    def variance(self, mean: Array) -> Array:
        return mean**self.power

    def check_targets(self, y: Array) -> None:
        if self.power >= 2 and y.min(initial=1) <= 0:
            raise ValueError(f"y must be positive for {self}, but it is {y.min():g} in row {y.argmin()}.")
        super().check_targets(y)

    def __str__(self) -> str:
        names = {0.0: "Gaussian", 1.0: "Poisson", 2.0: "Gamma", 3.0: "inverse Gaussian"}
        return f"the {names[self.power]} family" if self.power in names else repr(self)


@dataclass(frozen=True)
class Binomial(Family):
    """Outcomes 0 and 1, or proportions with the numbers of trials as weights."""

    code = kernels.BINOMIAL

    @property
    def default_link(self) -> str:
        return "logit"

    @property
    def bounds(self) -> tuple[float, float]:
        return 0.0, 1.0

    def variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def __str__(self) -> str:
        return "the binomial family"


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """Counts with variance `mean + mean ** 2 / theta`. With `theta=None` the fit estimates it."""

    theta: float | None = None
    code = kernels.NEGATIVE_BINOMIAL

    def __post_init__(self) -> None:
        if self.theta is not None:
            _check_shape("theta", self.theta)

    @property
    def shape(self) -> float:
        assert self.theta is not None, "theta is estimated before the loss is used"
        return self.theta

    def variance(self, mean: Array) -> Array:
        return mean + mean**2 / self.shape


@dataclass(frozen=True)
class Huber(Family):
    """Squared error for residuals within `delta`, in the units of y, and absolute error beyond."""

    delta: float = 1.345
    code = kernels.HUBER

    def __post_init__(self) -> None:
        _check_shape("delta", self.delta)

    @property
    def shape(self) -> float:
        return self.delta

    @property
    def default_link(self) -> str:
        return "identity"

    @property
    def bounds(self) -> tuple[float, float]:
        return -inf, inf


@dataclass(frozen=True)
class Softmax(Family):
    """One of `n_classes` classes, with a linear predictor for each. y holds the index of the class."""

    n_classes: int
    code = kernels.SOFTMAX

    @property
    def default_link(self) -> str:
        return "logit"


FAMILIES: dict[str, Family] = {
    "gaussian": Tweedie(0),
    "binomial": Binomial(),
    "poisson": Tweedie(1),
    "gamma": Tweedie(2),
    "inverse_gaussian": Tweedie(3),
}


class Terms(NamedTuple):
    """Values for each row. Derivatives are in the linear predictor."""

    mean: Array
    loss: Array
    slope: Array
    observed: Array  # the second derivative
    expected: Array  # its mean over y
    positive: Array  # the second derivative, raised where a Newton step needs it


@dataclass(frozen=True)
class Loss:
    """A family with its link: the loss of one row, as a function of y and the linear predictor."""

    family: Family
    link: str

    @classmethod
    def named(cls, family: str | Family, link: str | None = None) -> "Loss":
        if isinstance(family, str) and family in FAMILIES:
            family = FAMILIES[family]
        if not isinstance(family, Family):
            raise ValueError(
                f"family must be one of {list(FAMILIES)}, or an instance of Tweedie, NegativeBinomial or "
                f"Huber, not {family!r}."
            )
        if link is not None and not (isinstance(link, str) and link in LINKS):
            raise ValueError(f"link must be None or one of {list(LINKS)}, not {link!r}.")
        return cls(family, link or family.default_link)

    @property
    def code(self) -> tuple[int, int, float]:
        """What the kernels take."""
        return self.family.code, LINKS[self.link][0], self.family.shape

    @property
    def n_outputs(self) -> int:
        return self.family.n_classes if isinstance(self.family, Softmax) else 1

    @property
    def is_least_squares(self) -> bool:
        return self.link == "identity" and self.family == FAMILIES["gaussian"]

    @property
    def is_convex(self) -> bool:
        """Whether the loss is known to curve upwards everywhere, as it does with most default links."""
        if isinstance(self.family, Tweedie) and not 1 <= self.family.power <= 2:
            return self.is_least_squares
        return self.link == self.family.default_link and not isinstance(self.family, Huber)

    @property
    def has_domain(self) -> bool:
        """Whether some linear predictors give a mean that the family does not allow."""
        if self.link in ("identity", "inverse"):
            return self.link == "inverse" or not (isinstance(self.family, Huber) or self.is_least_squares)
        return self.link == "log" and isinstance(self.family, Binomial)

    @property
    def has_edge(self) -> bool:
        """Whether a finite predictor gives a mean at an end of the range of y, with a finite loss."""
        if isinstance(self.family, Binomial):
            return self.has_domain
        is_tweedie = isinstance(self.family, Tweedie) and 1 <= self.family.power < 2
        return self.link == "identity" and (is_tweedie or isinstance(self.family, NegativeBinomial))

    def terms(self, y: Array, z: Array) -> Terms:
        """Each row's loss and its derivatives, unweighted. Not for softmax."""
        if len(y) != len(z):
            raise ValueError(f"There are {len(y)} targets and {len(z)} predictors.")
        out = np.empty((len(Terms._fields), len(y)))
        for_rows(partial(kernels.row_terms, self.code, y, z, out), len(y), 5)
        return Terms(*out)

    def saturated(self, y: Array) -> Array:
        """Each row's loss at a perfect fit, which the deviance leaves out."""
        return special.entr(y) + special.entr(1 - y) if isinstance(self.family, Binomial) else 0 * y
