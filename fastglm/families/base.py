"""What a family is: its formulas in NumPy, which give the loss of a row under any link, or in the kernels."""

from functools import partial
from math import inf, nan
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.families.links import LINKS, Link

LEAST_CURVATURE = 0.01  # of a Newton step, as a share of the expected one; the kernels use the same
LONGEST_MOVE = 1e4  # of a row's predictor in that step, where its loss has gone straight
SAFE_MEANS = 1e-80, 1e80  # whose cubes are still doubles
SAFE_CHANCE = 1 - 1e-10  # whose complement still has six digits
DIFFERENCE_STEP = 1e-5  # the relative step of a central difference with ten correct digits


class Terms(NamedTuple):
    """Values for each row. Derivatives are in the linear predictor."""

    mean: Array
    loss: Array
    slope: Array
    observed: Array  # the second derivative
    expected: Array  # its mean over y
    positive: Array  # the second derivative, raised where a Newton step needs it


class Family:
    """A distribution of y about its mean. Subclass it to fit a family of your own.

    Define `deviance`, and either `variance` or, for a robust loss that has no variance function,
    `derivatives`. Each takes and returns arrays with a value for each row, and may be called from several
    threads. Set `bounds` if y has any. `log_density` adds the likelihood and AIC to a summary.

    Attributes
    ----------
    bounds : (float, float)
        The ends of the range of y. By default it has none.
    default_link : str
        By default the logit between 0 and 1, the log above 0, and else the identity.
    has_dispersion : bool
        Whether a summary estimates a factor on the variance, as it does by default, or takes 1.
    """

    is_fused: ClassVar[bool] = False  # whether the kernels have its formulas
    has_dispersion: Any = True
    bounds: Any = (-inf, inf)
    n_outputs: Any = 1
    has_classes: ClassVar[bool] = False
    ratio_name: Any = "mean ratio"  # what the ratio of two means is called
    estimates_shape: Any = False  # whether the fit has to find a parameter of the family

    def deviance(self, y: Array, mean: Array) -> Array:
        """Twice each row's loss: 0 where the mean equals y."""
        raise NotImplementedError

    def variance(self, mean: Array) -> Array:
        """The variance of y, over the dispersion."""
        return np.ones_like(mean)

    def derivatives(self, y: Array, mean: Array) -> tuple[Array, Array]:
        """The first two derivatives of half the deviance in the mean. By default `variance` gives them."""
        low, high = self.mean_bounds
        step = DIFFERENCE_STEP * np.minimum(np.minimum(mean - low, high - mean), abs(mean) + 1)
        variance, rise = self.variance(mean), self.variance(mean + step) - self.variance(mean - step)
        slope = (mean - y) / variance
        return slope, (1 - slope * rise / (2 * step)) / variance

    def log_density(self, y: Array, mean: Array, dispersion: Array | float) -> Array | float:
        """The logarithm of each y's density or probability. By default NaN: the family has none."""
        return nan

    @property
    def default_link(self) -> str:
        low, high = self.bounds
        return "logit" if (low, high) == (0, 1) else "log" if low >= 0 else "identity"

    @property
    def mean_bounds(self) -> tuple[float, float]:
        return self.bounds

    @property
    def edges(self) -> tuple[float, ...]:
        """The bounds that a mean may reach with a finite loss."""
        return tuple(end for end in self.mean_bounds if abs(end) < inf)

    @property
    def has_variance(self) -> bool:
        """Whether the loss is a quasi-likelihood. If not, it is an M-estimator's, for errors of one law."""
        return type(self).variance is not Family.variance

    def is_canonical(self, link: str) -> bool:
        """Whether the observed and the expected curvature are known to be the same."""
        return False

    def is_convex(self, link: str) -> bool:
        """Whether the loss is known to curve upwards everywhere."""
        return False

    def saturated(self, y: Array) -> Array | float:
        """Each row's loss in `terms` at a perfect fit, which the deviance leaves out."""
        return 0.0

    def terms(self, y: Array, z: Array, link: Link) -> Terms:
        """Each row's loss and its derivatives, by the chain rule. A mean out of bounds has a loss of NaN."""
        held = z
        if link.has_flat_tail:  # the formulas see only means that doubles resolve
            highest = SAFE_CHANCE if link.bounds[1] == 1 else SAFE_MEANS[1]
            held = z.clip(link.predictor(SAFE_MEANS[0]), link.predictor(highest))
        mean, first, bend = link.mean(held)
        low, high = self.mean_bounds
        with np.errstate(all="ignore"):
            rise, curvature = self.derivatives(y, mean)
            slope, square = rise * first, first * first
            loss = self.deviance(y, mean) / 2
            loss[(mean <= low) | (mean >= high)] = nan
            observed = curvature * square + slope * bend
            if self.has_variance:
                expected = square / self.variance(mean)
            else:  # the weight of reweighted least squares
                expected = square * np.where(mean == y, curvature, rise / (mean - y))
            if len(far := np.flatnonzero(z != held)):  # a rising loss goes on straight, a falling one fades
                beyond, rate = (z - held)[far], abs(bend[far])
                is_falling = slope[far] * beyond < 0
                fade = np.where(is_falling, np.exp(-rate * abs(beyond)), 1)
                loss[far] += slope[far] * np.where(is_falling, np.sign(beyond) * (1 - fade) / rate, beyond)
                for derivative in slope, observed, expected:
                    derivative[far] *= fade
            least = np.maximum(LEAST_CURVATURE * expected, abs(slope) * (link.has_flat_tail / LONGEST_MOVE))
            positive = np.maximum(observed, least)
        return Terms(mean, loss, slope, observed, expected, positive)

    def check_targets(self, y: Array) -> None:
        """Raise ValueError for a y that the family cannot have given."""
        low, high = self.bounds
        if (low > -inf and y.min(initial=low) < low) or (high < inf and y.max(initial=high) > high):
            row = np.flatnonzero((y < low) | (y > high))[0]
            allowed = f"at least {low:g}" if high == inf else f"between {low:g} and {high:g}"
            raise ValueError(f"y must be {allowed} for {self}, but it is {y[row]:g} in row {row}.")

    def check_formulas(self) -> None:
        """Raise ValueError unless the derivatives are those of the deviance, at a few points."""
        name, (low, high) = type(self).__name__, self.mean_bounds
        if type(self).deviance is Family.deviance and type(self).terms is Family.terms:
            raise ValueError(f"The family {name} must define deviance(y, mean).")
        if self.edges and not self.has_variance:
            raise ValueError(f"The family {name} has bounds, so it must define variance(mean).")
        start = low if low > -inf else min(high - 4, -1.0)
        y, mean = start + min(high - start, 4) * np.array([[0.25, 0.75, 0.5], [0.31, 0.13, 0.93]])
        step = DIFFERENCE_STEP * (mean - start)
        below, at, above = (self.terms(y, mean + move, LINKS["identity"]) for move in (-step, 0, step))
        for derivative, rise in (at.slope, above.loss - below.loss), (at.observed, above.slope - below.slope):
            if not np.allclose(derivative, rise / (2 * step), 1e-3, 1e-5 * abs(at.slope).max()):
                raise ValueError(
                    f"The formulas of the family {name} disagree. Half its deviance must have the slope "
                    "(mean - y) / variance(mean), or the two derivatives that derivatives(y, mean) returns. "
                    "If you override one of these methods, override the other to match, and set its bounds."
                )

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class FusedFamily(Family):
    """A family whose formulas are in `losses.pxi`, where they share a pass with X.

    A subclass that names no kernel `code` of its own may change any formula, so it runs in NumPy.
    """

    code: ClassVar[int]

    def __init_subclass__(cls) -> None:
        cls.is_fused = "code" in vars(cls) and cls.__module__.startswith(__package__)

    @property
    def shape(self) -> float:
        """The one number that the kernel's formula takes."""
        return 0.0

    def terms(self, y: Array, z: Array, link: Link) -> Terms:
        return self._kernel_terms(y, z, link) if self.is_fused else super().terms(y, z, link)

    def deviance(self, y: Array, mean: Array) -> Array:
        return 2 * self._kernel_terms(y, mean, LINKS["identity"]).loss

    def log_density(self, y: Array, mean: Array, dispersion: Array | float) -> Array | float:
        if type(self).deviance.__module__.rpartition(".")[0] != __package__:
            return nan  # another deviance has another normalising constant
        low, high = self.bounds
        if (low == -inf or y.min(initial=inf) > low) and high == inf:
            peaks = self._peak(y, dispersion)
        else:  # at a bound, a y that equals its mean is certain
            inside, peaks = np.flatnonzero((y > low) & (y < high)), np.zeros(len(y))
            own = np.take(dispersion, inside) if np.ndim(dispersion) else dispersion
            peaks[inside] = self._peak(y[inside], own)
        return peaks if mean is y else peaks - self.deviance(y, mean) / (2 * dispersion)

    def _peak(self, y: Array, dispersion: Any) -> Array | float:
        """The log-density of y when the mean is y."""
        return nan

    def _kernel_terms(self, y: Array, z: Array, link: Link) -> Terms:
        out, code = np.empty((len(Terms._fields), len(y))), (self.code, link.code, self.shape)
        y, z = np.ascontiguousarray(y, np.float64), np.ascontiguousarray(z, np.float64)
        if y.shape != z.shape:
            raise ValueError(f"There are {len(y)} targets and {len(z)} predictors.")
        for_rows(partial(kernels.row_terms, code, y, z, out), len(y), 5)
        return Terms(*out)


def check_shape(name: str, value: Any, low: float = 0.0) -> None:
    if not (isinstance(value, Real) and low < float(value) < inf):
        raise ValueError(f"{name} must be a {'positive' if low == 0 else 'finite'} number, not {value!r}.")
