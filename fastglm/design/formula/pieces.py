"""Piecewise polynomials, and the bases of splines (de Boor 1978; Wood 2017, section 5.3)."""

from functools import partial
from itertools import pairwise
from math import factorial
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.interpolate import BSpline

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array

SLIVER = 1e-12  # of the first band, which its tangent takes over: as at the other end, zeros are then exact


class Pieces(NamedTuple):
    """`size` functions of x, of which only a few neighbours are non-zero between two breaks.

    With b the count of `breaks` up to x and u = (x - origins[b]) / scale, function `firsts[b] + r` is
    `sum(powers[b, d, r] * u ** d)`.
    """

    breaks: Array
    origins: Array
    scale: float
    firsts: Array
    powers: Array
    size: int

    def at(self, x: Array) -> tuple[Array, Array]:
        """The first non-zero function at each x, and a row of values for it and for each neighbour."""
        firsts, values = np.empty(len(x), np.int32), np.empty((self.powers.shape[2], len(x)))
        kernel = partial(kernels.write_pieces, *self[:5], np.ascontiguousarray(x), firsts, values)
        for_rows(kernel, len(x), 2 + self.powers[0].size / 2)
        return firsts, values

    def dense(self, x: Array) -> Array:
        """Every function at each x."""
        firsts, values = self.at(x)
        out = np.zeros((len(x), self.size))
        np.put_along_axis(out, firsts[:, None] + np.arange(len(values)), values.T, axis=1)
        return out

    def means(self, x: Array, counts: Array) -> Array:
        """The mean of each function over ascending x, repeated `counts` times, from each band's moments."""
        sums, edges = np.zeros(self.size), [0, *x.searchsorted(self.breaks), len(x)]
        for band, (start, stop) in enumerate(pairwise(edges)):
            u, weights = (x[start:stop] - self.origins[band]) / self.scale, counts[start:stop].astype(float)
            own = slice(self.firsts[band], self.firsts[band] + self.powers.shape[2])
            for coefficients in self.powers[band]:
                sums[own] += weights.sum() * coefficients
                weights *= u
        return sums / counts.sum()

    def combined(self, coef: Array) -> Array:
        """`powers[b, d, ...]` of the sum of the functions, each times its row of `coef`."""
        rows = self.firsts[:, None] + np.arange(self.powers.shape[2])
        return np.einsum("bdr,br...->bd...", self.powers, coef[rows])


def b_splines(knots: Array, degree: int) -> Pieces:
    """The B-splines on ascending knots. Beyond the outer two, each goes on along its tangent."""
    order, middle, scale = degree + 1, knots[len(knots) // 2], knots[-1] - knots[0]
    breaks, padded = np.unique(knots), np.pad(knots, degree, "edge")
    size, origins = len(padded) - order, np.r_[knots[0], breaks]
    firsts = np.minimum(padded.searchsorted(origins, "right"), size) - order
    # Functions `order` apart are never non-zero together, so one spline can stand for all of them.
    combs, places = np.eye(order)[np.arange(size) % order], (padded - middle) / scale
    # Each band is measured from its inner end. From a far-out value, the others would lose their digits.
    lower = np.arange(1, breaks.searchsorted(middle) + 1)
    origins[lower] = breaks[lower]
    taylor = _taylor(BSpline(places, combs, degree), (origins - middle) / scale)
    mirrored = _taylor(BSpline(-places[::-1], combs[::-1], degree), (middle - origins[lower]) / scale)
    taylor[lower] = mirrored * (-1) ** np.arange(order)[:, None]
    powers = np.take_along_axis(taylor, (firsts[:, None, None] + np.arange(order)) % order, axis=2)
    powers[[0, -1], 2:] = 0
    breaks[0] += max(SLIVER * (breaks[1] - breaks[0]), abs(np.spacing(breaks[0])))
    return Pieces(breaks, origins, scale, firsts.astype(np.int32), powers, size)


def _taylor(spline: BSpline, x: Array) -> Array:
    """The coefficients of its polynomial to the right of each x."""
    return np.stack([spline(x, d) / factorial(d) for d in range(spline.k + 1)], axis=1)


def orthogonal_powers(u: Array, counts: Array, degree: int) -> Array:
    """The coefficients of R's `poly`: orthonormal over the rows, by Stieltjes's three-term recurrence."""
    powers = np.zeros((degree + 1, degree + 2))  # the last column stands for the polynomial before the first
    powers[0, 0] = counts.sum() ** -0.5
    previous, current, norm = np.zeros(len(u)), np.full(len(u), powers[0, 0]), 0.0
    for d in range(degree):
        shift = counts @ (u * current**2)
        following = (u - shift) * current - norm * previous
        powers[:, d + 1] = np.roll(powers[:, d], 1) - shift * powers[:, d] - norm * powers[:, d - 1]
        norm = np.sqrt(counts @ following**2)
        powers[:, d + 1] /= norm
        previous, current = current, following / norm
    return powers[:, 1:-1]


def natural_coefficients(cubics: Pieces) -> Array:
    """From the values of a natural cubic spline at its knots to its coefficients on the B-splines."""
    knots = np.r_[cubics.origins[0], cubics.breaks[1:]]
    gaps = np.diff(knots) / cubics.scale
    ends = np.zeros((2, cubics.size))  # no second derivative: the first two differences have one slope
    outer_gaps = np.r_[gaps, 0][:2], np.r_[0, gaps][::-1][:2]
    for end, (near, far) in zip((ends[0], ends[1, ::-1]), outer_gaps, strict=True):
        end[:3] = 1, -1 - near / (near + far), near / (near + far)
    conditions = np.vstack([cubics.dense(knots), ends])
    return np.linalg.solve(conditions, np.eye(cubics.size, len(knots)))


def _curvature_factor(gaps: Array) -> Array:
    """L, where the integral of the squared second derivative is |L'g|² for its values g at inner knots.

    L L'g is also the change of slope, between the chords on the two sides of each of those knots.
    """
    return np.linalg.cholesky(np.diag((gaps[:-1] + gaps[1:]) / 3) + np.diag(gaps[1:-1] / 6, -1))


def roughness_root(knots: Array) -> Array:
    """R, where that integral is |R f|² for the values f at the knots, on a range of length one."""
    gaps = np.diff(knots) / np.ptp(knots)
    bends = np.diff(np.diff(np.eye(len(knots)), axis=0) / gaps[:, None], axis=0)
    return scipy.linalg.solve_triangular(_curvature_factor(gaps), bends, lower=True)


def wiggles(knots: Array) -> Array:
    """The values at the knots of a straight line, then of curves whose roughness is |coef|².

    They are orthogonal, and the smoothest come first (Demmler and Reinsch 1975).
    """
    line, gaps = (knots - knots[0]) / np.ptp(knots), np.diff(knots) / np.ptp(knots)
    slopes = np.cumsum(_curvature_factor(gaps), axis=0)
    curves = np.pad(np.cumsum(slopes * gaps[1:, None], axis=0), ((2, 0), (0, 0)))
    straight = np.linalg.qr(np.vander(line, 2))[0]
    shapes, sizes, _ = np.linalg.svd(curves - straight @ (straight.T @ curves), full_matrices=False)
    return np.column_stack([line, shapes * np.copysign(sizes, np.cos(np.arange(len(knots))) @ shapes)])
