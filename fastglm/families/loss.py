"""A family with its link. Solvers and inference ask it what they need, and never what it is."""

from dataclasses import dataclass, replace
from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.families.base import Family, FusedFamily, Terms
from fastglm.families.exponential import Binomial, Tweedie
from fastglm.families.huber import Huber
from fastglm.families.links import LINKS, Mean
from fastglm.families.softmax import SoftmaxMean

FAMILIES: dict[str, Family] = {
    "gaussian": Tweedie(0),
    "binomial": Binomial(),
    "poisson": Tweedie(1),
    "gamma": Tweedie(2),
    "inverse_gaussian": Tweedie(3),
}


@dataclass(frozen=True)
class Loss:
    """The loss of one row, as a function of y and the linear predictor z."""

    family: Family
    link: str

    @classmethod
    def named(cls, family: str | Family, link: str | None = None) -> "Loss":
        if isinstance(family, str) and family in FAMILIES:
            family = FAMILIES[family]
        if not isinstance(family, Family):
            raise ValueError(
                f"family must be one of {list(FAMILIES)}, or an instance of Tweedie, NegativeBinomial, Huber "
                f"or your own subclass of Family, not {family!r}."
            )
        link = family.default_link if link is None else link
        if not (isinstance(link, str) and link in LINKS):
            raise ValueError(f"link must be None or one of {list(LINKS)}, not {link!r}.")
        if not family.is_fused:
            family.check_formulas()
        return cls(family, link)

    @property
    def is_fused(self) -> bool:
        """Whether the kernels have the formulas. If not, they come from `terms`, and there is no `code`."""
        return self.family.is_fused

    @property
    def code(self) -> tuple[int, int, float]:
        """What the kernels take."""
        family = self.family
        if not (family.is_fused and isinstance(family, FusedFamily)):
            raise ValueError(f"This method has only the built-in families, not {type(family).__name__}.")
        return family.code, LINKS[self.link].code, family.shape

    @property
    def response(self) -> int:
        """The kernels' code for the map from predictors to means."""
        return kernels.SOFTMAX_CLASSES if self.n_outputs > 1 else LINKS[self.link].code

    @property
    def n_outputs(self) -> int:
        return self.family.n_outputs

    @property
    def has_classes(self) -> bool:
        return self.family.has_classes

    @property
    def has_units(self) -> bool:
        """Whether the loss grows as the square of y, whose sign is free."""
        return self.family.bounds[0] == -inf

    @property
    def is_least_squares(self) -> bool:
        return self.link == "identity" and self.family == FAMILIES["gaussian"]

    @property
    def outlier_charge(self) -> float | None:
        """If the loss is least squares once y has moved by the best shift, the price of a unit of shift."""
        return self.family.delta if type(self.family) is Huber and self.is_additive else None

    @property
    def is_logistic(self) -> bool:
        return self.link == "logit"

    @property
    def is_additive(self) -> bool:
        return self.link == "identity"

    @property
    def is_multiplicative(self) -> bool:
        return self.link == "log"

    @property
    def is_canonical(self) -> bool:
        return self.is_fused and self.family.is_canonical(self.link)

    @property
    def is_convex(self) -> bool:
        return self.is_fused and self.family.is_convex(self.link)

    @property
    def has_flat_tail(self) -> bool:
        return LINKS[self.link].has_flat_tail

    @property
    def has_exponential_tail(self) -> bool:
        """Whether a mean far down a tail nears its bound by one e-fold for each unit of the predictor."""
        return self.is_logistic or self.is_multiplicative

    @property
    def has_plateau(self) -> bool:
        """Whether a row's loss may level off as its mean leaves its y."""
        return self.has_flat_tail and not (self.is_convex or self.has_classes)

    @property
    def predictor_variance(self) -> float:
        return LINKS[self.link].predictor_variance

    @property
    def has_domain(self) -> bool:
        """Whether some linear predictors give no mean, or one that the family does not allow."""
        (lowest, highest), (low, high) = LINKS[self.link].bounds, self.family.mean_bounds
        return self.link == "inverse" or lowest < low or highest > high

    @property
    def has_edge(self) -> bool:
        """Whether a finite predictor gives a mean at an end of the range of y, with a finite loss."""
        if not self.has_domain:
            return False
        with np.errstate(all="ignore"):
            return bool(np.isfinite(LINKS[self.link].predictor(np.array(self.family.edges))).any())

    @property
    def estimates_shape(self) -> bool:
        """Whether the fit has to find the negative binomial's theta."""
        return self.family.estimates_shape

    def with_shape(self, theta: float) -> "Loss":
        return Loss(replace(self.family, theta=theta), self.link)  # type: ignore[type-var]

    @property
    def for_information(self) -> "Loss":
        """The loss whose expected curvature is the information: an M-estimator's errors have one variance."""
        return self if self.family.has_variance else Loss(FAMILIES["gaussian"], self.link)

    @property
    def ratio_name(self) -> str | None:
        """What the exponential of a coefficient is, if the link gives it a meaning."""
        names = {"log": self.family.ratio_name, "logit": "odds ratio", "cloglog": "hazard ratio"}
        return names.get(self.link)

    def mean(self, z: Array) -> Array:
        """Of one output."""
        return LINKS[self.link].mean(z).value

    def response_at(self, z: Array) -> Mean | SoftmaxMean:
        return SoftmaxMean(z) if self.n_outputs > 1 else LINKS[self.link].mean(z)

    def mean_interval(self, z: Array, reach: Array) -> Array:
        """The lowest and highest mean within `reach` of each predictor, as two columns."""
        ends = np.column_stack([z - reach, z + reach])
        if self.link == "inverse":  # it falls, and has a pole at 0
            ends = np.where(z[:, None] > 0, np.maximum(ends, 0.0), np.minimum(ends, -1e-320))[:, ::-1]
        return np.where(np.isnan(ends), np.nan, self.mean(ends)).clip(*self.family.bounds)

    def terms(self, y: Array, z: Array) -> Terms:
        """Each row's loss and its derivatives, unweighted."""
        return self.family.terms(y, z, LINKS[self.link])

    def slopes(self, y: Array, z: Array) -> Array:
        """The derivatives of the loss, in the shape of predictors by row, fit and output."""
        return self._of_fits(y, z).slope.reshape(z.shape)

    def unit_deviances(self, y: Array, z: Array) -> Array:
        """By row and fit, from predictors by row, fit and output. Infinite outside the family's domain."""
        if self.is_least_squares:  # of one or several targets
            errors = z - y.reshape(len(y), 1, -1)
            return np.einsum("ijk,ijk->ij", errors, errors) / z.shape[2]
        losses = self._of_fits(y, z).loss.reshape(len(y), -1) - np.reshape(self.saturated(y), (-1, 1))
        return np.where(np.isnan(losses), inf, 2 * losses)

    def _of_fits(self, y: Array, z: Array) -> Terms:
        flat = z.ravel() if self.n_outputs == 1 else z.reshape(-1, self.n_outputs)
        return self.terms(np.repeat(y, z.shape[1]), flat)

    def saturated(self, y: Array) -> Array | float:
        return self.family.saturated(y)

    def saturated_sum(self, y: Array, weights: Array | None) -> float:
        losses = self.saturated(y)
        return float(np.sum(losses if weights is None else losses * weights)) if np.ndim(losses) else 0.0

    def peak_log_density(self, y: Array, dispersion: Array | float = 1.0) -> Array | float:
        """The log-density of each y when the mean is y. Less the deviance over 2 dispersions, it is any."""
        if self.is_fused:
            return self.family.log_density(y, y, dispersion)
        low, high = self.family.mean_bounds
        with np.errstate(all="ignore"):
            return self.family.log_density(y, y.clip(low + 1e-80, np.nextafter(high, low)), dispersion)
