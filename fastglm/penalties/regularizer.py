"""A penalty with its strength, its factors and its bounds: all that a fit adds to the loss."""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple, Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.penalties.base import Penalty
from fastglm.penalties.bounds import Bounds
from fastglm.penalties.elastic_net import ElasticNetPenalty
from fastglm.penalties.quadratic import Quadratic

STRONGEST = 1e300  # stands for an alpha whose product with the total weight overflows
RIDGE, UNBOUNDED = ElasticNetPenalty(0.0), Bounds()
NEARLY_EMPTY = 0.01  # the share of its size that a coefficient has where a path starts, if it is never zero
LARGEST_SQUARED = 1e150
DIFFERENCE = 1e-5  # the relative step for the slope of a penalty


class KernelSpec(NamedTuple):
    """What `kernels.PenaltyKernel` reads. Each vector is one number, or has one for each column."""

    factors: Array | float
    scales: Array | float
    ridges: Array | float
    lower: Array | float
    upper: Array | float
    power: float
    is_convex: bool
    has_kinks: bool
    custom: Penalty | None  # to be called for each coefficient, if it is no power law
    members: Array | None  # the coefficients of one block after another
    starts: Array | None


@dataclass(slots=True)
class Regularizer:
    """`alpha * sum(factors * penalty(scales * w))`, plus the `fixed` quadratic, for w within the `bounds`.

    `factors` and `scales` have a number for each column of the design, or are `None` for ones. Solvers count
    the `fixed` part with the loss, so `value` and `ridge` leave it out.
    """

    alpha: float
    penalty: Penalty = RIDGE
    factors: Array | None = None
    bounds: Bounds | None = None
    scales: Array | None = None
    fixed: Quadratic | None = None

    def __post_init__(self) -> None:
        self.alpha = min(self.alpha, STRONGEST)

    @property
    def is_ridge(self) -> bool:
        """Whether the squared part is all of the penalty, leaving aside the bounds."""
        law = self.penalty.power_law
        return not self.alpha or (law is not None and isinstance(law[0], float) and not law[0])

    @property
    def is_quadratic(self) -> bool:
        return self.bounds is None and self.is_ridge

    @property
    def is_convex(self) -> bool:
        return self.penalty.is_convex or not self.alpha

    @property
    def is_curved(self) -> bool:
        """Whether its own curvature changes with every coefficient."""
        return not self.is_ridge and (self.penalty.power_law is None or self.power > 1)

    @property
    def is_bridge(self) -> bool:
        """Whether it is a power above 1, other than a ridge, with no bounds."""
        return not self.is_ridge and self.power > 1 and self.bounds is None

    @property
    def is_separable(self) -> bool:
        """Whether it charges each coefficient alone."""
        return self.penalty.blocks is None

    @property
    def counts(self) -> bool:
        """Whether it charges for each non-zero, and shrinks none."""
        return self.power == 0

    @property
    def selects(self) -> bool:
        """Whether it sets coefficients to exactly zero, at any alpha above 0."""
        return self.penalty.selects

    @property
    def holds_zeros(self) -> bool:
        """Whether the penalty, or a bound, can hold coefficients at zero."""
        bounds = self.bounds
        return self.selects or bool(bounds and np.any(np.equal(bounds.lower, 0) | np.equal(bounds.upper, 0)))

    @property
    def threshold(self) -> float:
        """The `score` above which a column leaves zero."""
        return self.alpha if self.selects else 0.0

    @property
    def power(self) -> float:
        return (self.penalty.power_law or (1.0, 1.0))[1]

    def path_depth(self, lasso_depth: float) -> float:
        """The fall in alpha that admits as weak a column as the lasso's does. Scores go as |g| ** (2 - p)."""
        return lasso_depth ** (2 - self.power)

    @property
    def ridge(self) -> Array | float:
        """The multiple of `w ** 2 / 2`, for all columns or for each."""
        ridge = self.alpha * self.penalty.ridge
        weighted = ridge if self.factors is None else ridge * self.factors
        return weighted if self.scales is None else weighted * self.scales**2

    def quadratic(self, n_columns: int) -> Quadratic:
        """All of the squared part."""
        own = Quadratic.of(n_columns, self.ridge)
        return own if self.fixed is None else self.fixed.plus(own.strengths)

    def times(self, factor: float) -> Self:
        return self.at(self.alpha * factor)

    def at(self, alpha: float) -> Self:
        return type(self)(alpha, self.penalty, self.factors, self.bounds, self.scales, self.fixed)

    def within(self, bounds: Bounds) -> Self:
        """With these bounds besides its own."""
        return replace(self, bounds=bounds if self.bounds is None else self.bounds & bounds)

    def restrict(self, columns: Array) -> Self:
        """That of some columns, which are whole blocks in ascending order, with the others held at zero."""
        factors, scales = (None if each is None else each[columns] for each in (self.factors, self.scales))
        bounds = self.bounds and self.bounds.restrict(columns)
        fixed = self.fixed and self.fixed.on(np.r_[0, 1 + columns])
        return type(self)(self.alpha, self.penalty.restrict(columns), factors, bounds, scales, fixed)

    def factor_of_each(self, n_columns: int) -> Array:
        return np.ones(n_columns) if self.factors is None else self.factors

    def free_columns(self) -> Array:
        """Those that alpha leaves alone."""
        return np.arange(0) if self.factors is None else np.flatnonzero(self.factors == 0)

    def required_columns(self, n_columns: int) -> Array:
        """Those that no `score` answers for: free, bounded away from zero, or tied to others by a matrix."""
        if self.bounds is None and self.fixed is None:
            return self.free_columns()
        is_required = (self.factor_of_each(n_columns) == 0) | (self.clip(np.zeros(n_columns)) != 0)
        for groups, _ in self.fixed.blocks if self.fixed else ():
            is_required[groups - 1] = True
        return self.whole_blocks(np.flatnonzero(is_required))

    def unchecked_columns(self, coef: Array, course: Array) -> Array:
        """Those that could go on from `coef` along a `course` for ever, at no further charge."""
        is_free = self.alpha * self.factor_of_each(len(coef)) == 0
        if self.counts:
            is_free |= coef.any(axis=1)
        if self.fixed is not None:
            is_free &= self.fixed.free[1:]
        if self.bounds is not None:
            is_free &= np.isinf(self.bounds.clip(np.copysign(inf, np.where(course, course, coef)))).any(
                axis=1
            )
        return np.flatnonzero(is_free)

    def whole_blocks(self, columns: Array) -> Array:
        """These columns, and all that share a block with one of them."""
        if (blocks := self.penalty.blocks) is None:
            return columns
        is_used = np.zeros(len(blocks), bool)
        is_used[blocks[columns]] = True
        return np.flatnonzero(is_used[blocks])

    def clip(self, coef: Array) -> Array:
        """The nearest coefficients within the bounds."""
        return coef if self.bounds is None else self.bounds.clip(coef)

    def keeps_course(self, old: Array, new: Array) -> Array:
        """Whether each coefficient is away from zero, and meets no kink on its way to the `new` value."""
        return old * new > 0 if self.is_separable else old != 0

    def at_infinity(self, n_columns: int) -> "Regularizer":
        """The limit as alpha grows: bounds that pin each penalised column as near to zero as it may be."""
        is_free, nearest = self.factor_of_each(n_columns) == 0, self.clip(np.zeros(n_columns))
        lower, upper = (
            np.where(is_free, end, nearest) for end in (self.bounds or UNBOUNDED).of_each(n_columns)
        )
        return Regularizer(0.0, bounds=Bounds(lower, upper), fixed=self.fixed)

    def _scaled(self, coef: Array) -> Array:
        return coef if self.scales is None else coef * self.scales[:, None]

    def charges(self, coef: Array, base: Array | None = None) -> Array:
        """The penalty of each row of `coef`, which is a column's, at an alpha of 1; less that of a `base`."""
        w = self._scaled(coef)
        charges = self.penalty.value(w) if base is None else self.penalty.rise(w, self._scaled(base))
        if ridge := self.penalty.ridge:
            charges = charges + ridge / 2 * (w**2 if base is None else w**2 - self._scaled(base) ** 2)
        charges = charges[:, 0] if charges.shape[1] == 1 else charges.sum(axis=1)
        return charges if self.factors is None else np.where(self.factors > 0, charges, 0) * self.factors

    def value(self, coef: Array) -> float:
        return self.alpha * float(self.charges(coef).sum()) if self.alpha else 0.0

    def excess(self, coef: Array) -> float:
        """The `value` above its least. Bounds away from zero can cost enough to swamp the loss."""
        if not (self.alpha and self.bounds and self.bounds.excludes_zero):
            return self.value(coef)
        return self.alpha * float(self.charges(coef, self.clip(np.zeros_like(coef))).sum())

    @property
    def has_conjugate(self) -> bool:
        """Whether it is an elastic net, for which `maximiser` and `conjugate` hold."""
        return isinstance(self.penalty, ElasticNetPenalty)

    @property
    def has_kinks_at_zero_alone(self) -> bool:
        """Whether it is an elastic net, with no bounds but at 0."""
        if not self.has_conjugate:
            return False
        return not self.bounds or bool(
            np.isin(np.r_[self.bounds.lower, self.bounds.upper], [-inf, 0, inf]).all()
        )

    def strengths(self, n_columns: int) -> Array:
        """The multiple of `abs(w) ** power` in each column, for a power law."""
        weights = self.factor_of_each(n_columns) * (1 if self.scales is None else self.scales**self.power)
        return self.alpha * (self.penalty.power_law or (0.0,))[0] * weights

    def maximiser(self, v: Array) -> Array:
        """The w within the bounds that maximises `v'w - value(w)`. It may be infinite."""
        kinks, ridge = self.strengths(len(v))[:, None], np.reshape(self.ridge, (-1, 1))
        excess = v - v.clip(-kinks, kinks)
        with np.errstate(divide="ignore", over="ignore"):
            return self.clip(np.divide(excess, ridge, np.zeros_like(v), where=excess != 0))

    def conjugate(self, v: Array) -> float:
        """The most that `v'w - value(w)` can be."""
        w = self.maximiser(v)
        if not abs(w).max(initial=0) < LARGEST_SQUARED:
            return inf
        return kernels.inner(v.ravel(), w.ravel()) - self.value(w)

    def pull(self, gradient: Array) -> Array:
        """How hard the loss pulls each coefficient from zero, in a direction that the bounds allow."""
        return abs(gradient) if self.bounds is None else self.bounds.pull_from_zero(gradient)

    def score(self, pull: Array, curvature: Array | float = 1.0) -> Array:
        """The `threshold` below which a column would leave zero, by column and fit.

        `pull` is by column, fit and output. A concave penalty needs the `curvature`, by column and fit.
        """
        if not self.selects:
            return pull.max(axis=2)
        if self.scales is not None:
            pull = pull / self.scales[:, None, None]
            curvature = curvature if self.is_convex else curvature / self.scales[:, None] ** 2
        scores = self.penalty.score(pull, curvature)
        return scores if self.factors is None else scores / np.where(self.factors, self.factors, inf)[:, None]

    def alpha_max(self, gradient: Array, curvature: Array) -> Array:
        """For a penalty that does not select: the alpha at which each column that it holds is nearly empty.

        The `gradient`, by column and output, and the `curvature` are those of the loss at the null model.
        """
        pull = abs(gradient).max(axis=1)
        used = (self.factor_of_each(len(pull)) > 0) & (curvature > 0) & (pull > 0)
        # A column whose rows all lie far down a tail has a step too long to charge for, and needs no alpha.
        with np.errstate(over="ignore", invalid="ignore"):
            small = NEARLY_EMPTY * np.divide(pull, curvature, np.zeros_like(pull), where=used)[:, None]
            alphas = pull[used] / (self._radial_slopes(small)[used] / small[used, 0]).clip(1e-200)
        return alphas[np.isfinite(alphas)]

    def tangent(self, coef: Array) -> Quadratic:
        """The ridge that slopes as the penalty does at `coef`, as in reweighted least squares."""
        if self.is_ridge:
            return self.quadratic(len(coef))
        slopes, squares = self._radial_slopes(coef), np.square(coef).sum(axis=1)
        if (blocks := self.penalty.blocks) is not None:  # the scaled columns of a block have one ridge
            units = 1.0 if self.scales is None else self.scales**2
            slopes, squares = (np.bincount(blocks, own)[blocks] for own in (slopes, squares * units))
            slopes = slopes * units
        factors = slopes / squares.clip(1 / LARGEST_SQUARED)
        return Regularizer(self.alpha, factors=factors, fixed=self.fixed).quadratic(len(coef))

    def _radial_slopes(self, coef: Array) -> Array:
        """Each coefficient times the slope of its charge, summed by column."""
        rise = self.charges(coef * (1 + DIFFERENCE)) - self.charges(coef * (1 - DIFFERENCE))
        return rise / (2 * DIFFERENCE)

    def among_ties(self, coef: Array, intercept: Array) -> tuple[Array, Array]:
        """One of the tied optima of softmax: the same one whatever the route to it.

        Adding a number to a column in every class changes no probability, and the penalty too may be level.
        """
        if len(intercept) == 1:
            return coef, intercept
        intercept = intercept - intercept.mean()
        if self.bounds is not None or self.fixed is not None:
            return coef, intercept
        shift = np.zeros(len(coef)) if self.is_separable else coef.mean(axis=1)
        if self.is_separable and self.penalty.power_law == (1, 1):
            shift = np.sort(coef, axis=1)[:, (coef.shape[1] - 1) // 2]
        return coef - np.where(self.factor_of_each(len(coef)) > 0, shift, coef.mean(axis=1))[
            :, None
        ], intercept

    def kernel(self, n_columns: int, n_outputs: int) -> "kernels.PenaltyKernel":
        """What coordinate descent takes. It holds no alpha, so one serves a whole path."""
        penalty, bounds = self.penalty, self.bounds or UNBOUNDED
        multiples, power = penalty.power_law or (1.0, 1.0)
        factors = multiples if self.factors is None else multiples * self.factors
        spec = KernelSpec(
            factors,
            1.0 if self.scales is None else self.scales,
            self.at(1.0).ridge,
            bounds.lower,
            bounds.upper,
            power,
            penalty.is_convex,
            penalty.selects and power > 0,
            None if penalty.power_law else penalty,
            *_members(penalty.blocks, factors, n_outputs),
        )
        return kernels.PenaltyKernel(spec, n_columns, n_outputs)


def _members(blocks: Array | None, factors: Array | float, width: int) -> tuple[Array | None, Array | None]:
    """The coefficients of the penalised blocks, and where each block starts. A lone one needs no block."""
    if blocks is None:
        return None, None
    columns = np.flatnonzero((np.bincount(blocks)[blocks] * width > 1) & np.greater(factors, 0))
    columns = columns[np.argsort(blocks[columns], kind="stable")]
    starts = np.r_[np.flatnonzero(np.diff(blocks[columns], prepend=-1)), len(columns)]
    return ((1 + columns[:, None]) * width + np.arange(width)).ravel(), starts * width
