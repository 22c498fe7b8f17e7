"""Solve with a Gram matrix H plus a penalty S.

One factor of many levels is eliminated exactly, since its block of H is diagonal. Where columns are too
nearly collinear for Cholesky, H comes as a root, and H + S is factored by QR (Wood 2011).
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.solvers.linalg.cholesky import estimate_condition, factorize, upper_factor
from fastglm.solvers.linalg.qr import inverse_of

ALIASED = 1e-11  # a pivot this small beside its diagonal marks a column that others explain
ILL_CONDITIONED = 1e9  # beyond which Cholesky leaves too few digits of the criterion


class Gram(NamedTuple):
    """The matrix [[border, cross'], [cross, diag(inner)]]. The inner block may be empty."""

    border: Array
    cross: Any  # an array, or a sparse one
    inner: Array
    root: Array | None = None  # R, for which R'R is the border, if the inner block is empty

    def square(self, v: Array) -> float:
        """v'Hv."""
        if self.root is not None:
            return np.square(self.root @ v).sum()
        head, tail = v[: len(self.border)], v[len(self.border) :]
        return head @ np.einsum("jk,k", self.border, head) + tail @ (
            2 * self.cross @ head + self.inner * tail
        )

    def plus(self, penalty: Array, ridge: Array | float, kept: Array | None = None) -> "Elimination":
        """With `penalty` on the border and `ridge` on each inner level.

        Border columns that are not `kept` stay at zero. By default those are the aliased ones.
        """
        return (Elimination if self.root is None else ByQR)(self, penalty, ridge, kept)

    def cross_square(self, weights: Array) -> Array:
        """cross' diag(weights) cross."""
        half = self.cross * np.sqrt(weights)[:, None]
        return (half.T @ half).toarray() if sp.issparse(half) else half.T @ half


class Elimination:
    """Solves with H + S, by Cholesky."""

    def __init__(self, gram: Gram, penalty: Array, ridge: Array | float, kept: Array | None) -> None:
        self.gram, self.penalty, self.ridge, diagonal = gram, penalty, ridge, gram.inner + ridge
        self.inverse = np.divide(1, diagonal, np.zeros(len(diagonal)), where=diagonal > 0)
        self.sizes = np.sqrt(gram.border.diagonal().clip(0) + penalty.diagonal())
        pivots = self._factorize(kept)
        self.kept = pivots > 0
        self.log_determinant = 2 * np.log(pivots[self.kept]).sum() + np.log(diagonal[diagonal > 0]).sum()

    def _factorize(self, kept: Array | None) -> Array:
        """The diagonal of a triangular root of the border's Schur complement."""
        schur = self.gram.border + self.penalty - self.gram.cross_square(self.inverse)
        wanted = schur.diagonal() > ALIASED * self.sizes**2 if kept is None else kept
        schur *= np.outer(wanted, wanted)
        self._factor = factorize(schur, np.zeros(len(schur)), 0, ALIASED * (kept is None))
        self._factor.write_upper(upper := np.zeros_like(schur))
        return upper.diagonal()

    def _solve_border(self, right: Array) -> Array:
        return self._factor.solve(right)

    @property
    def is_accurate(self) -> bool:
        has_all = (self.kept == (self.sizes > 0)).all()
        return bool(has_all and estimate_condition(self._factor, self.sizes) < ILL_CONDITIONED)

    @cached_property
    def covariance(self) -> Array:
        """The border's block of (H + S)^-1."""
        return self._solve_border(np.eye(len(self.kept)))

    def solve(self, right: Array) -> Array:
        head, tail, cross = right[: len(self.kept)], right[len(self.kept) :], self.gram.cross
        head = self._solve_border(head - cross.T @ (tail.T * self.inverse).T)
        return np.concatenate([head, ((tail - cross @ head).T * self.inverse).T])

    def degrees_of_freedom(self) -> Array:
        """The diagonal of (H + S)^-1 H."""
        border = self.kept - np.einsum("jk,jk->j", self.covariance, self.penalty)
        shared = (self.gram.cross * (self.gram.cross @ self.covariance)).sum(axis=1)
        return np.r_[border, (self.inverse > 0) - self.ridge * (self.inverse + self.inverse**2 * shared)]


class ByQR(Elimination):
    """From the roots of H and S, which keeps twice the digits."""

    is_accurate = True

    def _factorize(self, kept: Array | None) -> Array:
        assert self.gram.root is not None
        columns = np.flatnonzero(self.sizes > 0 if kept is None else kept)
        both = (
            np.vstack([self.gram.root, upper_factor(self.penalty.copy())])[:, columns] / self.sizes[columns]
        )
        upper, order = scipy.linalg.qr(both, mode="r", pivoting=True, check_finite=False)
        rank = np.count_nonzero(abs(upper.diagonal()) > ALIASED * (kept is None))
        columns = columns[order[:rank]]
        upper = upper[:rank, :rank] * self.sizes[columns]
        pivots, self._inverse_root = np.zeros(len(self.sizes)), np.zeros((len(self.sizes), rank))
        pivots[columns], self._inverse_root[columns] = abs(upper.diagonal()), inverse_of(upper)
        return pivots

    def _solve_border(self, right: Array) -> Array:
        return self._inverse_root @ (self._inverse_root.T @ right)
