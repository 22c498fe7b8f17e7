"""Parts that are piecewise polynomials of a number: `poly`, `cut`, `bs`, `cr` and `s`."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.formula import pieces
from fastglm.design.formula.distribution import Distribution, ValueCounts, code_values, quantiles
from fastglm.design.formula.expressions import Bands, Call, Constant, Expression, Lookup, blank_rows
from fastglm.design.formula.parts import Coded, OfNumber, Part, Rest, identity, times
from fastglm.design.formula.pieces import Pieces
from fastglm.design.schema import FrameView
from fastglm.design.schema.terms import Event

MOST_KNOTS = 1000
HIGHEST_DEGREE = 20
WIDEST_RANGE = 1e25  # of a spline, over the gap between two of its knots
FAINT = 1e-9  # a function's typical value, at which the others cannot make up for it without losing digits


class KnotRequest(NamedTuple):
    """What a formula says of the knots or breaks: their count with the outer two, and any that it gives."""

    size: int
    inner: list[float] | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Curve(OfNumber):
    """It is settled once it has seen the values of its variable."""

    _: KW_ONLY
    wanted: KnotRequest | None = field(default=None, compare=False)
    seen: Distribution | None = field(default=None, compare=False, repr=False)

    @property
    @abstractmethod
    def pieces(self) -> Pieces:
        """The functions that rows store."""

    @abstractmethod
    def placed(self, wanted: KnotRequest, tally: ValueCounts) -> Self:
        """This part, for a variable that takes these values."""

    @cached_property
    def basis(self) -> sp.csr_array:
        return identity(self.pieces.size)

    @property
    def width(self) -> int:
        return self.wanted.size if self.wanted else int(self.basis.shape[1])

    def names(self) -> list[str]:
        return [f"{self.text}[{k + 1}]" for k in range(self.width)]

    def learn(self, view: FrameView, rows: Array | None) -> Self:
        x = self.values(view, rows)
        if self.fill is not None:
            given = np.flatnonzero(~blank_rows(self.arithmetic, view))
            rows = given if rows is None else np.intersect1d(rows, given, True)
        return replace(self, seen=Distribution.of(x if rows is None else x[rows]))

    def merge(self, other: Self) -> Self:
        """A settled curve stays as it is."""
        return replace(self, seen=self.seen + other.seen) if self.seen and other.seen else self

    def settle(self, drops_base: bool) -> Part:
        if not (self.wanted and self.seen):
            return self
        tally = self.seen.tally
        self.refuse_few(len(tally.values), 1, "Leave the term out.")
        fill = None if self.fill is None else float(tally.values[0])  # a blank has an indicator besides
        return replace(self.placed(self.wanted, tally), fill=fill, wanted=None, seen=None)

    def refuse_few(self, found: float, needed: int, remedy: str) -> None:
        if found < needed:
            raise ValueError(
                f"{self.text} needs {needed} distinct values, but training has {found:.0f}. {remedy}"
            )

    def coded(self, view: FrameView, rows: Array | None, most_values: int) -> Coded:
        x = self.values(view, rows)
        if most_values and (coded := code_values(x, most_values)):
            return Coded(coded[1], [None], sp.csr_array(self.pieces.dense(coded[0]) @ self.basis))
        firsts, values = self.pieces.at(x)
        return Coded(firsts, list(values), self.basis)

    @cached_property
    def _dense_basis(self) -> Array:
        return self.basis.toarray()

    def at_event(self, event: Event) -> list[tuple[int, float]]:
        x, own = self.value_at(event), self.pieces
        band = own.breaks.searchsorted(x, "right")
        powers, first = own.powers[band], own.firsts[band]
        stored = ((x - own.origins[band]) / own.scale) ** np.arange(len(powers)) @ powers
        values = stored @ self._dense_basis[first : first + len(stored)]
        return [(k, value) for k, value in enumerate(values.tolist()) if value]

    def expression(self, table: Array, keys: tuple[Any, ...], rest: Rest) -> Expression:
        """Horner's rule, on coefficients that are looked up by band."""
        own, powers = self.pieces, np.moveaxis(self.pieces.combined(times(self.basis, table)), 0, -1)
        origin: Expression = Constant(float(own.origins[0]))
        if len(own.breaks):
            bands = Bands(self.argument, own.breaks, right=False)
            origin, keys = Lookup((bands,), own.origins[:, None]), (*keys, bands)
        else:
            powers = powers[..., 0]
        u = Call("/", (Call("-", (self.argument, origin)), Constant(float(own.scale))))
        total = rest(powers[-1], keys)
        for lower in powers[-2::-1]:
            total = Call("+", (rest(lower, keys), Call("*", (u, total))))
        return total


def _are_ascending(knots: list[float]) -> bool:
    is_sorted = all(a <= b for a, b in pairwise(knots))
    return 2 <= len(knots) <= MOST_KNOTS + 2 and is_sorted and knots[0] < knots[-1]


@dataclass(frozen=True)
class Polynomial(Curve):
    """`powers[d][k]` is the coefficient of `((x - origin) / scale) ** d` in function k."""

    powers: list[list[float]] = field(default_factory=list)
    origin: float = 0.0
    scale: float = 1.0
    is_dense = True

    @cached_property
    def pieces(self) -> Pieces:
        powers, origins = np.array(self.powers, np.float64, ndmin=3), np.array([self.origin], np.float64)
        return Pieces(np.empty(0), origins, self.scale, np.zeros(1, np.int32), powers, powers.shape[2])

    def placed(self, wanted: KnotRequest, tally: ValueCounts) -> Self:
        x, degree = tally.values, wanted.size
        self.refuse_few(len(x), degree + 1, "Lower its degree.")
        origin = float(np.average(x, weights=tally.counts))
        scale = float(abs(x[[0, -1]] - origin).max())
        powers = pieces.orthogonal_powers((x - origin) / scale, tally.counts, degree)
        return replace(self, powers=powers.tolist(), origin=origin, scale=scale)


@dataclass(frozen=True)
class Cut(Curve):
    """An indicator of each band between two `breaks`. A value outside the outer two is refused."""

    breaks: list[float] = field(default_factory=list)
    right: bool = True
    is_cumulative: bool = False

    reference = 0

    def __post_init__(self) -> None:
        if not (self.wanted or _are_ascending(self.breaks)):
            raise ValueError(f"The breaks of {self.text} must ascend.")

    @cached_property
    def pieces(self) -> Pieces:
        inner, size = np.array(self.breaks[1:-1], np.float64), len(self.breaks) - 1
        inner = np.nextafter(inner, np.inf) if self.right else inner
        firsts = np.arange(size, dtype=np.int32)
        return Pieces(inner, np.zeros(size), 1.0, firsts, np.ones((size, 1, 1)), size)

    @cached_property
    def basis(self) -> sp.csr_array:
        return sp.csr_array(np.tri(self.pieces.size)) if self.is_cumulative else identity(self.pieces.size)

    def band_names(self) -> list[str]:
        """With the fewest digits, from six, that tell the breaks apart."""
        spellings = ([f"{x:.{digits}g}" for x in self.breaks] for digits in range(6, 18))
        ends = next(ends for ends in spellings if len(set(ends)) == len(set(self.breaks)))
        return [f"({low}, {high}]" if self.right else f"[{low}, {high})" for low, high in pairwise(ends)]

    def names(self) -> list[str]:
        return [f"{self.text}[{'>=' * self.is_cumulative}{band}]" for band in self.band_names()]

    def placed(self, wanted: KnotRequest, tally: ValueCounts) -> Self:
        """A band that no row has joins the one below it, or the first that has any."""
        x, breaks = tally.values, self.breaks
        if not breaks:
            self.refuse_few(len(x), 2, "Give its breaks.")
            breaks = [-np.inf, *np.linspace(x[0], x[-1], wanted.size)[1:-1].tolist(), np.inf]
        used = np.unique(np.searchsorted(breaks[1:-1], x, "left" if self.right else "right"))
        return replace(self, breaks=[breaks[0], *(breaks[k] for k in used[1:]), breaks[-1]])

    def coded(self, view: FrameView, rows: Array | None, most_values: int) -> Coded:
        x = self.values(view, rows)
        counted = x if rows is None else x[rows]
        for value in (counted.min(), counted.max()) if len(counted) else ():
            if not self.breaks[0] <= value <= self.breaks[-1]:
                raise ValueError(
                    f"{self.text} has no band for {value:g}. Let its breaks run from -Inf to Inf."
                )
        return Coded(self.pieces.at(x)[0], [None], self.basis)

    def value_at(self, event: Event) -> float:
        if not self.breaks[0] <= (x := super().value_at(event)) <= self.breaks[-1]:
            raise LookupError(self.text)
        return x

    def expression(self, table: Array, keys: tuple[Any, ...], rest: Rest) -> Expression:
        breaks, table = np.array(self.breaks), np.moveaxis(times(self.basis, table), 0, -1)
        open_end = 0 if self.right else -1  # which belongs to its band all the same
        is_finite = np.isfinite(breaks)
        breaks[open_end] = np.nextafter(breaks[open_end], -np.inf if self.right else np.inf)
        refused = [(0, 0)] * (table.ndim - 1) + [(int(is_finite[0]), int(is_finite[-1]))]
        bands = Bands(self.argument, breaks[is_finite], self.right)
        return rest(np.pad(table, refused, constant_values=np.nan), (*keys, bands))


@dataclass(frozen=True)
class Spline(Curve):
    """B-splines on `knots`, which include the outer two. With no constant, that at `base` is left out."""

    knots: list[float] = field(default_factory=list)
    degree: int = 3
    has_constant: bool = True
    is_cumulative: bool = False
    base: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        if not (self.wanted or (_are_ascending(self.knots) and np.isfinite(np.ptp(self.knots)))):
            raise ValueError(f"The knots of {self.text} must ascend, over a finite range.")
        if not self.wanted and np.ptp(self.knots) / WIDEST_RANGE > np.diff(np.unique(self.knots)).min():
            raise ValueError(
                f"The range of {self.text} is over {WIDEST_RANGE:g} times the gap between two of its knots. "
                "Take a logarithm, or remove the far-out values."
            )
        if self.degree not in range(HIGHEST_DEGREE + 1):
            raise ValueError(f"The degree of {self.text} must be from 0 to {HIGHEST_DEGREE}.")
        if self.base and self.base not in range(len(self.knots) + self.degree - 1):
            raise ValueError(f"The base of {self.text} must be one of its functions.")

    @property
    def reference(self) -> int | None:
        return self.base * (not self.is_cumulative) if self.has_constant else None

    @cached_property
    def pieces(self) -> Pieces:
        return pieces.b_splines(np.array(self.knots, np.float64), self.degree)

    @cached_property
    def basis(self) -> sp.csr_array:
        """A spline rises if its coefficients on the B-splines do."""
        if not self.is_cumulative:
            basis = np.eye(self.pieces.size)
            return sp.csr_array(basis if self.has_constant else np.delete(basis, self.base, axis=1))
        basis = np.tri(self.pieces.size)
        basis[:, 1:] -= basis[self.base, 1:]
        return sp.csr_array(basis[:, not self.has_constant :])

    def settle(self, drops_base: bool) -> Part:
        """Beside a constant any function may be the base. A far-out value can make the first a poor one."""
        spline = super().settle(drops_base)
        if not (drops_base and self.seen and type(spline) is Spline and spline.knots):
            return spline
        x, counts = self.seen.tally.values, self.seen.tally.counts
        n_first = max(x.searchsorted(spline.knots[1]), 1)
        typical = quantiles(x[:n_first], counts[:n_first], np.array([0.5]))
        is_faint = spline.pieces.dense(typical)[0, 0] < FAINT
        return replace(spline, base=int(spline.pieces.means(x, counts).argmax())) if is_faint else spline

    def placed(self, wanted: KnotRequest, tally: ValueCounts) -> Self:
        """Knots that ties put on one another are kept only as far as they add a function."""
        low, inner, high = self.chosen_knots(wanted, tally.values, tally.counts)
        inner, repeats = np.unique(inner[(low < inner) & (inner < high)], return_counts=True)
        return replace(self, knots=[low, *inner.repeat(repeats.clip(max=self.degree + 1)).tolist(), high])

    def chosen_knots(self, wanted: KnotRequest, x: Array, counts: Array) -> tuple[float, Array, float]:
        given = np.array(wanted.inner or [], np.float64)
        low = float(given.min(initial=x[0])) if wanted.low is None else wanted.low
        high = float(given.max(initial=x[-1])) if wanted.high is None else wanted.high
        is_inside = (low <= x) & (x <= high)
        if wanted.inner is None and wanted.size > 2:
            self.refuse_few(is_inside.sum(), 2, "Give its knots and bounds.")
            shares = np.linspace(0, 1, wanted.size)[1:-1]
            return low, quantiles(x[is_inside], counts[is_inside], shares), high
        if not (low < high and ((low <= given) & (given <= high)).all()):
            raise ValueError(
                f"The bounds of {self.text}, {low:g} and {high:g}, must differ and hold its knots."
            )
        return low, given, high


@dataclass(frozen=True)
class NaturalSpline(Spline):
    """A cubic spline that is straight at its ends, whose coefficients are its values at the knots.

    With no constant, each function has a mean of zero in training, where the B-splines had these `means`.
    """

    means: list[float] = field(default_factory=list)

    def at_knots(self, natural: Array) -> Array:
        """The value of each function at each knot. The first is the one that a constant can replace."""
        size = len(self.knots)
        # The inner coefficients on the B-splines fix the outer two, which rise if those do.
        return np.linalg.solve(natural[1:-1], np.tri(size)) if self.is_cumulative else np.eye(size)

    @cached_property
    def basis(self) -> sp.csr_array:
        natural = pieces.natural_coefficients(self.pieces)
        basis = natural @ self.at_knots(natural)
        return sp.csr_array(basis if self.has_constant else basis[:, 1:] - self.means @ basis[:, 1:])

    def placed(self, wanted: KnotRequest, tally: ValueCounts) -> Self:
        if wanted.inner is None:
            self.refuse_few(tally.distinct.sum(), wanted.size, "Ask for fewer knots, or use a factor.")
        low, inner, high = self.chosen_knots(wanted, tally.values, tally.distinct)
        spline = replace(self, knots=np.unique(np.r_[low, inner, high]).tolist(), wanted=None)
        if self.has_constant:
            return spline
        return replace(spline, means=spline.pieces.means(tally.values, tally.counts).tolist())


@dataclass(frozen=True)
class Smooth(NaturalSpline):
    """A natural spline under a penalty on its squared second derivative: mgcv's `s(x, bs="cr")`."""

    reference = None

    def at_knots(self, natural: Array) -> Array:
        if self.is_cumulative:
            return super().at_knots(natural)
        return np.column_stack([np.ones(len(self.knots)), pieces.wiggles(np.array(self.knots))])

    def roughness(self) -> tuple[Array, Array | None]:
        """The penalised functions, and R for which the penalty is |R coef|², or `None` for the identity."""
        if not self.is_cumulative:
            return np.arange(1 + self.has_constant, self.width), None
        at_knots = self.at_knots(pieces.natural_coefficients(self.pieces))[:, 1:]
        root = pieces.roughness_root(np.array(self.knots)) @ at_knots
        return np.arange(self.has_constant, self.width), root
