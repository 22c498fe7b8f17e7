"""The effects that the data leave open, which give the true rank and decide which coefficients are 0.

Two factors split the rows into islands that share no level. On each, a number can move from one factor to the
other (Abowd, Creecy and Kramarz 2002). A third factor can add other dependencies, which random probes find.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers.effects.schur import SOLVE_NOISE, SchurFactor
from fastglm.solvers.linalg.conjugate import conjugate_gradients
from fastglm.solvers.linalg.null_space import NullSpace, by_probes

PROBE_TOL = 1e-11


class Islands(NamedTuple):
    """For each island of two factors, a direction that is 1 on the levels of one and -1 on the other's."""

    directions: sp.csc_array
    last: Array  # for each, the group of theta that is to be 0


@dataclass
class Redundancy:
    """The null space of a Hessian."""

    islands: list[Islands]  # by factor: each one's directions are 0 on the factors after it
    others: NullSpace  # 0 at the islands' last levels
    is_empty: Array  # for each group of theta
    n_unlisted: int = 0  # about the count of the dependencies that only probes find, if they are too many

    @classmethod
    def of(cls, factor: SchurFactor) -> Self:
        is_empty = factor.diagonal == 0
        is_empty[0] = not factor.squares.fit_intercept
        found = cls(_islands(factor), NullSpace.of(factor.null[:, :0], factor.sizes), is_empty)
        probed, found.n_unlisted = found._by_probes(factor)
        directions = np.hstack([found._without_islands(factor.null), probed])
        found.others = NullSpace.of(directions, factor.sizes)
        found.others.mark_rounded(factor.sizes, factor.is_delicate)
        return found

    @property
    def rank(self) -> int:
        n_null = self.n_unlisted + len(self.others.last) + sum(len(islands.last) for islands in self.islands)
        return int(np.count_nonzero(~self.is_empty)) - n_null

    def _without_islands(self, theta: Array) -> Array:
        for directions, last in reversed(self.islands):
            theta = theta - directions @ theta[last]
        return theta

    def _by_probes(self, factor: SchurFactor) -> tuple[Array, int]:
        levels, others = factor.levels, factor.others
        largest, rest = np.split(levels.inner, [levels.firsts[1]])
        if not others or levels.n_inner < 3 or others.ridge.all():
            return factor.null[:, :0], 0

        def null_part(probes: Array) -> Array:
            probes = probes * ~self.is_empty[rest, None]
            floors = SOLVE_NOISE * factor.diagonal[rest] @ probes**2
            whole = np.zeros((levels.n_groups, probes.shape[1]))
            whole[rest] = probes - others.solve(others.times(probes), PROBE_TOL, floors).solution
            return self._without_islands(whole)[rest]

        basis, count = by_probes(null_part, len(rest))
        if basis is None or not count:
            return factor.null[:, :0], count
        directions = np.zeros((levels.n_groups, count))
        directions[rest], directions[largest] = basis, others.largest_effects(directions[largest], basis)
        return directions, 0

    def without_last(self, theta: Array) -> Array:
        """The same fit, with 0 for each column that earlier ones explain. Outputs lie across `theta`."""
        return self.others.without_last(self._without_islands(theta * ~self.is_empty[:, None]))

    def of_least_norm(self, theta: Array) -> Array:
        """The same fit from the smallest coefficients."""
        both = np.hstack([theta * ~self.is_empty[:, None], self.others.basis])
        if self.islands:
            Z = sp.hstack([islands.directions for islands in self.islands], "csc")
            counts = np.diff(Z.indptr)[:, None]
            shares = conjugate_gradients(
                lambda v: Z.T @ (Z @ v), lambda r: r / counts, Z.T @ both, PROBE_TOL, len(both)
            )
            both -= Z @ shares.solution
        theta, basis = np.hsplit(both, [theta.shape[1]])
        return replace(self.others, basis=basis).of_least_norm(theta)


def _islands(factor: SchurFactor) -> list[Islands]:
    """Those of each inner factor with the larger one that gives the most."""
    levels, others = factor.levels, factor.others
    if not others:
        return []
    n_used = np.count_nonzero(factor.diagonal[levels.inner[levels.firsts[1] :]])
    if levels.n_inner == 2 and others.factor.rank == n_used:
        return []
    cells, parts = others.cells, np.split(levels.inner, levels.firsts[1:2])
    largest, rest = (np.append(part, 0).astype(np.int32) for part in parts)  # the intercept is for no level
    groups = [largest.repeat(np.diff(cells.starts)), *rest.take(cells.codes).T]
    groups = groups if cells.weights.all() else [own[cells.weights > 0] for own in groups]
    found = [
        max((_of_pair(factor, groups, j, k) for j in range(k)), key=lambda islands: len(islands.last))
        for k in range(1, levels.n_inner)
    ]
    return [islands for islands in found if len(islands.last)]


def _of_pair(factor: SchurFactor, groups: list[Array], j: int, k: int) -> Islands:
    """An island can move unless a row has no level of one of the factors, or a level has a penalty."""
    levels, size = factor.levels, factor.levels.n_groups
    labels = kernels.label_islands(groups[j], groups[k], size)
    is_free = np.bincount(labels) > 1
    is_free[labels[0]] = is_free[labels[~factor.squares.quadratic.free]] = False
    members = np.flatnonzero(is_free[labels])
    numbers = (np.cumsum(is_free) - 1)[labels[members]]
    # With more factors the zeros must lie in the smaller one, so that no two islands share theirs.
    ends = levels.factors[k] if levels.n_inner > 2 else max(levels.factors[:2], key=min)
    is_end, last = (members >= ends.start) & (members < ends.stop), np.zeros(is_free.sum(), np.intp)
    np.maximum.at(last, numbers[is_end], members[is_end])
    return Islands(sp.csc_array((2.0 * is_end - 1, (members, numbers)), (size, len(last))), last)
