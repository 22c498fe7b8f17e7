"""Penalties on the coefficients. The intercept is never penalised."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

import numpy as np

from fastglm._typing import Array

HIGHEST_POWER = 100
STRONGEST = 1e300  # stands for an alpha whose product with the total weight overflows


@dataclass(frozen=True)
class Lp:
    """The penalty `alpha * sum(abs(coef_) ** p)`.

    `p=0` counts the non-zeros (best subset), `p=1` is the lasso, and `p=2` is ridge. Up to 1, it sets
    coefficients to exactly zero. From 1 on it is convex, and a fit finds the global optimum.
    """

    p: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.p, Real) and 0 <= float(self.p) <= HIGHEST_POWER):
            raise ValueError(f"p must be a number from 0 to {HIGHEST_POWER}, not {self.p!r}.")


@dataclass(slots=True)
class Penalty:
    """`alpha * sum(factors * (l1_ratio * abs(w) ** power + (1 - l1_ratio) / 2 * w ** 2))`.

    `factors` has a number for each column of the design, or is `None` for ones. With `positive`, no
    coefficient may be negative.
    """

    alpha: float
    l1_ratio: float = 0.0
    power: float = 1.0
    factors: Array | None = None
    positive: bool = False

    def __post_init__(self) -> None:
        self.alpha = min(self.alpha, STRONGEST)

    @property
    def strength(self) -> float:
        """The multiplier of `factors * abs(w) ** power`, unless that is a square."""
        return 0.0 if self.power == 2 else self.alpha * self.l1_ratio

    @property
    def threshold(self) -> float:
        """The strength of the part that holds coefficients at zero."""
        return self.strength if self.power <= 1 else 0.0

    @property
    def squared_strength(self) -> float:
        """The multiplier of `factors * w ** 2 / 2`."""
        return self.alpha * (1 + self.l1_ratio if self.power == 2 else 1 - self.l1_ratio)

    @property
    def ridge(self) -> Array | float:
        """The strength of the squared part, for all columns or for each."""
        return self.squared_strength if self.factors is None else self.squared_strength * self.factors

    @property
    def is_quadratic(self) -> bool:
        """Whether the squared part is all there is."""
        return not (self.strength or self.positive)

    @property
    def selects(self) -> bool:
        """Whether it sets coefficients to exactly zero, at any alpha above 0."""
        return self.l1_ratio > 0 and self.power <= 1

    def times(self, factor: float) -> Self:
        return replace(self, alpha=self.alpha * factor)

    def at(self, alpha: float) -> Self:
        return type(self)(alpha, self.l1_ratio, self.power, self.factors, self.positive)

    def on(self, columns: Array) -> Self:
        """The penalty of some of the columns."""
        return self if self.factors is None else replace(self, factors=self.factors[columns])

    def factor_of_each(self, n_columns: int) -> Array:
        return np.ones(n_columns) if self.factors is None else self.factors

    def free_columns(self) -> Array:
        """Those that it leaves alone."""
        return np.arange(0) if self.factors is None else np.flatnonzero(self.factors == 0)

    def value(self, coef: Array) -> float:
        """The penalty of `coef`, which has a row for each column."""
        sizes = abs(coef)
        if self.power != 1:
            with np.errstate(over="ignore"):
                sizes = sizes**self.power * (coef != 0)
        charges = self.strength * sizes
        if ridge := self.squared_strength:
            charges += ridge / 2 * coef**2
        return float(charges.sum() if self.factors is None else np.einsum("j,jk->", self.factors, charges))

    def entry_strength(self, gradient: Array, curvature: Array | None) -> Array:
        """The `threshold` below which a column at zero would move, by column and fit.

        `gradient` is that of the loss, by column, fit and output, and is overwritten. A power below 1 also
        needs the `curvature`, by column and fit.
        """
        sizes = np.negative(gradient, gradient).clip(0) if self.positive else np.abs(gradient, gradient)
        level = sizes[:, :, 0] if sizes.shape[2] == 1 else sizes.max(axis=2)
        if curvature is not None:
            p, reach = self.power, np.divide(level, curvature, np.zeros_like(level), where=curvature > 0)
            level = level * (reach * (2 - 2 * p) / (2 - p)) ** (1 - p) / (2 - p)
        if self.factors is not None:
            level /= np.where(self.factors > 0, self.factors, np.inf)[:, None]
        return level
