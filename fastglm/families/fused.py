"""Families whose formulas are in the kernels, `losses.pxi`, where they share a pass with X."""

from functools import partial
from math import inf, nan
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.families.base import Family, Terms
from fastglm.families.links import LINKS, Link


class FusedFamily(Family):
    """A subclass that names no kernel `code` of its own may change any formula, so it runs in NumPy."""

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
            peaks[inside] = self._peak(
                y[inside], np.take(dispersion, inside) if np.ndim(dispersion) else dispersion
            )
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
