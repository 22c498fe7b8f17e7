"""The directions in which coefficients can move without changing a prediction, and where to stop on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastglm._typing import Array
from fastglm.solvers.linalg.qr import RFactor

NEGLIGIBLE = 1e-7  # a column's part in a dependency, beside the largest part
CANCELLING = 1e4  # a column's size over what the others leave of it, where its rounding starts to matter
FIRST_PROBES, MOST_PROBES = 8, 128
PROBE_NOISE = 1e-4  # what an inexact solve may leave of a probe, whose entries are about 1


@dataclass
class NullSpace:
    """A basis in echelon form. Direction k ends at coefficient `last[k]`, where it is 1 and the others 0."""

    basis: Array
    last: Array
    rounded: Array  # whether each direction is null only because the columns have too few digits

    @classmethod
    def of(cls, directions: Array, sizes: Array) -> Self:
        """From any basis, and the size of each column."""
        sizes = np.where(sizes > 0, sizes, 1)
        parts = np.ascontiguousarray(directions.T * sizes)
        ends, last = _ends(parts), np.zeros(len(parts), np.intp)
        for _ in parts:
            tied = np.flatnonzero(ends == ends.max())
            j = ends[tied[0]]
            k = tied[np.argmax(abs(parts[tied, j]) / abs(parts[tied]).max(axis=1))]
            last[k], ends[k] = j, -1
            parts[k] /= parts[k, j]
            others = np.flatnonzero((parts[:, j] != 0) & (np.arange(len(parts)) != k))
            parts[others] -= np.outer(parts[others, j], parts[k])
            open_ones = others[ends[others] >= 0]
            ends[open_ones] = _ends(parts[open_ones])
        return cls(parts.T / sizes[:, None] * sizes[last], last, np.zeros(len(last), bool))

    @classmethod
    def of_factor(cls, factor: RFactor, centre: Array) -> Self:
        """The dependencies among the columns of [1, X - centre], from their R factor."""
        sizes = np.linalg.norm(factor.upper, axis=0)
        null = cls.of(factor.null_space(), np.hypot(sizes, factor.upper[0, 0] * np.r_[0, centre]))
        if len(null.last):
            is_delicate = sizes * np.linalg.norm(factor.inverse_root(), axis=1) > CANCELLING
            null.mark_rounded(sizes, is_delicate)
        return null

    def takes_part(self, sizes: Array) -> Array:
        """By column and direction, whether the entry is more than noise."""
        parts = abs(self.basis) * sizes[:, None]
        return parts > NEGLIGIBLE * parts.max(axis=0)

    def mark_rounded(self, sizes: Array, is_delicate: Array) -> None:
        """Mark the columns that are made up of two or more that nearly cancel, as powers of a year do.

        Columns that are well apart explain another to 14 digits only if it was computed from them.
        """
        takes_part = self.takes_part(sizes)
        takes_part[self.last] = False
        self.rounded = takes_part[is_delicate].sum(axis=0) >= 2

    def rounded_columns(self) -> Array | None:
        """The columns of X that rounding alone has made dependent, if any."""
        return np.sort(self.last[self.rounded]) - 1 if self.rounded.any() else None

    def without_last(self, theta: Array) -> Array:
        """The same fit, with 0 for each column that earlier ones explain. Outputs lie across `theta`."""
        moved = theta - self.basis @ theta[self.last]
        moved[self.last] = 0
        return moved

    def of_least_norm(self, theta: Array) -> Array:
        """The same fit from the smallest coefficients. The intercept does not count."""
        if not len(self.last):
            return theta
        basis = self.basis / abs(self.basis[1:]).max(axis=0)
        return theta - basis @ np.linalg.lstsq(basis[1:], theta[1:], rcond=None)[0]


def _ends(parts: Array) -> Array:
    """The last entry of each row that is more than noise."""
    counts = abs(parts) > NEGLIGIBLE * abs(parts).max(axis=1, keepdims=True)
    return parts.shape[1] - 1 - counts[:, ::-1].argmax(axis=1)


def by_probes(null_part: Callable[[Array], Array | None], size: int) -> tuple[Array | None, int]:
    """An orthonormal basis of a null space, and its size, from the parts of random vectors that lie in it.

    Where `null_part` fails or the probes run out there is no basis, and the size is an estimate: the trace of
    that projection (Hutchinson 1989).
    """
    rng, parts, trace = np.random.default_rng(0), np.zeros((size, 0)), 0.0
    while parts.shape[1] < MOST_PROBES:
        probes = rng.standard_normal((size, max(parts.shape[1], FIRST_PROBES)))
        if (more := null_part(probes)) is None:
            break
        parts, trace = np.hstack([parts, more]), trace + np.einsum("jk,jk", probes, more)
        basis, singular, _ = np.linalg.svd(parts, full_matrices=False)
        if (count := int(np.count_nonzero(singular > PROBE_NOISE))) < parts.shape[1] - 1:
            return basis[:, :count], count
    return None, round(trace / max(parts.shape[1], 1))
