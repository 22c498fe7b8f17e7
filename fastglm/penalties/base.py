"""What a solver may ask of a penalty."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array

SEARCH_RANGE = 64  # doublings either way from a column's gradient, within which `score` looks for its answer


class Penalty(ABC):
    """A charge on each coefficient, which a model multiplies by `alpha`.

    A penalty of your own defines `value` and `prox`. It must be 0 at 0, and the same at `w` and `-w`.
    """

    @abstractmethod
    def value(self, w: Array) -> Array:
        """The charge on each entry of `w`."""

    @abstractmethod
    def prox(self, w: Array, step: Array | float) -> Array:
        """For each entry of `w`, the `v` that minimises `(v - w) ** 2 / 2 + step * value(v)`."""

    def rise(self, w: Array, base: Array) -> Array:
        """The `value` of `w` less that of `base`."""
        return self.value(w) - self.value(base)

    @property
    def is_convex(self) -> bool:
        """Whether `value` is convex. If not, a fit also searches among supports."""
        return True

    @property
    def selects(self) -> bool:
        """Whether it sets coefficients to exactly zero. Then paths start at zero, and use working sets."""
        return False

    @property
    def ridge(self) -> float:
        """The multiple of `w ** 2 / 2` that it charges besides `value`."""
        return 0.0

    @property
    def blocks(self) -> Array | None:
        """The number of each column's block, if columns enter and leave together."""
        return None

    @property
    def power_law(self) -> tuple[Array | float, float] | None:
        """`(c, p)` if a coefficient or a block's norm costs `c * abs(w) ** p`, which the kernels know."""
        return None

    def __init_subclass__(cls, **options: Any) -> None:
        """A class that brings its own mathematics does not inherit the shortcuts of its parent's."""
        super().__init_subclass__(**options)
        if {"value", "prox"} & vars(cls).keys():
            for name in {"power_law", "score"} - vars(cls).keys():
                setattr(cls, name, vars(Penalty)[name])

    def restrict(self, columns: Array) -> Self:
        """The penalty of some of the columns, which are whole blocks."""
        return self

    def score(self, pull: Array, curvature: Array | float) -> Array:
        """The least strength that holds each column at zero, by column and fit.

        For a convex penalty, that is how far the gradient lies outside the subdifferential, as a multiple of
        it. `pull` is the size of the loss's gradient, by column, fit and output.
        """
        pull = pull.max(axis=2)
        low, high = np.full_like(pull, -SEARCH_RANGE), np.full_like(pull, SEARCH_RANGE)
        reach = np.divide(pull, curvature, np.zeros_like(pull), where=np.greater(curvature, 0))
        for _ in range(50):
            middle = (low + high) / 2
            is_held = self.prox(reach, reach * 2**middle) == 0
            low, high = np.where(is_held, low, middle), np.where(is_held, middle, high)
        return pull * 2**high * (reach > 0)


class PowerLaw(Penalty):
    """`c * abs(w) ** p`."""

    @property
    @abstractmethod
    def power_law(self) -> tuple[float, float]: ...

    @property
    def is_convex(self) -> bool:
        return self.power_law[1] >= 1

    @property
    def selects(self) -> bool:
        c, p = self.power_law
        return c > 0 and p <= 1

    def value(self, w: Array) -> Array:
        c, p = self.power_law
        if p == 1:
            return c * abs(w)
        with np.errstate(over="ignore"):
            return c * abs(w) ** p * (w != 0)

    def prox(self, w: Array, step: Array | float) -> Array:
        c, p = self.power_law
        if p == 1:
            return w - np.clip(w, -c * step, c * step)
        return np.copysign(np.vectorize(kernels.shrink, "d")(1.0, abs(w), c * step, p), w)

    def score(self, pull: Array, curvature: Array | float) -> Array:
        (c, p), size = self.power_law, pull[:, :, 0] if pull.shape[2] == 1 else pull.max(axis=2)
        if p < 1:  # the strength at which the least non-zero minimum ties with zero
            reach = np.divide(size, curvature, np.zeros_like(size), where=np.greater(curvature, 0))
            size = size * (reach * (2 - 2 * p) / (2 - p)) ** (1 - p) / (2 - p)
        return size if c == 1 else size / c
