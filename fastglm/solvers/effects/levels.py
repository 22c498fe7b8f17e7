"""Find the factors among a design's columns, and choose which of them to keep out of the dense Hessian."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers import costs
from fastglm.solvers.problem import Problem

MANY_COLUMNS = 1024  # up to here least squares keeps a dense factor, from which `partial_fit` goes on
MOST_RUNS = 1024  # factors and other sparse columns


@dataclass(frozen=True)
class Levels:
    """Where the factors lie among the groups of theta, which are the intercept and then the columns.

    The first `n_inner` factors are the inner block of the Hessian. Every other group is in its border.
    """

    factors: list[range]  # runs of indicators of which a row has one at most, the longest first
    n_inner: int
    n_groups: int
    cost: float

    @classmethod
    def of(cls, factors: list[range], problem: Problem) -> Self:
        """With the inner factors that cost least."""
        factors, size = sorted(factors, key=len, reverse=True), problem.n_groups
        counts = np.cumsum(list(map(len, factors))).tolist()
        prices = [costs.elimination(problem.rows.n_rows, 1 + k, n, size - n) for k, n in enumerate(counts)]
        return cls(factors, 1 + int(np.argmin(prices)), size, min(prices))

    @cached_property
    def inner(self) -> Array:
        return np.concatenate([np.arange(run.start, run.stop) for run in self.factors[: self.n_inner]])

    @cached_property
    def border(self) -> Array:
        return np.delete(np.arange(self.n_groups), self.inner)

    @cached_property
    def places(self) -> Array:
        """Of each group, when the border comes first and then the inner levels."""
        places = np.empty(self.n_groups, np.int32)
        places[np.r_[self.border, self.inner]] = np.arange(self.n_groups)
        return places

    @cached_property
    def owners(self) -> Array:
        """Each group's inner factor, or -1, and its level. The smaller factors share one numbering."""
        owners, firsts = np.full((self.n_groups, 2), -1, np.int32), self.firsts
        for k, run in enumerate(self.factors[: self.n_inner]):
            owners[run.start : run.stop, 0] = k
            owners[run.start : run.stop, 1] = np.arange(len(run)) + (firsts[k] - firsts[1] if k else 0)
        return owners

    @cached_property
    def firsts(self) -> Array:
        """Where each inner factor begins among the inner levels, and where the last one ends."""
        return np.cumsum([0, *map(len, self.factors[: self.n_inner])], dtype=np.int32)


def find_levels(problem: Problem) -> Levels | None:
    """`None` if the design has no factors, or if other routes suit it better."""
    rows = problem.rows
    if rows.n_columns > 2 * rows.n_rows:
        return None
    clashes = rows.fold(_clashes, np.maximum)
    for groups, _ in problem.quadratic.blocks:
        clashes[groups] = groups
    if not (factors := _runs(clashes)):
        return None
    levels, pass_cost = Levels.of(factors, problem), rows.pass_cost(1, kernels.GRADIENT)
    # A ridge on every column makes iterating quick.
    budget = pass_cost * (costs.RIDGE_PASSES if problem.quadratic.weakest else costs.UNPENALISED_PASSES)
    pays = len(levels.factors[0]) > len(levels.border) and levels.cost < budget + costs.SMALL_ELIMINATION
    return levels if pays else None


def _clashes(block: Observations) -> Array:
    """For each group, the last earlier one that shares a row with it; itself, if it is no indicator."""
    design, found = block.design, []
    first = 1 + design.n_dense

    def scan(start: int, stop: int) -> None:
        found.append(clashes := np.full(1 + block.n_columns - first, -1, np.int32))
        kernels.mark_clashes(design.matrix, clashes, start, stop)

    if design.sparse is None:
        return np.arange(first)
    for_rows(scan, block.n_rows, design.nonzeros_a_row, max(4 * block.n_columns, block.n_rows // 16))
    return np.r_[:first, first + np.max(found, axis=0)]


def _runs(clashes: Array) -> list[range]:
    """The longest runs of indicators that never share a row, from the left; none if there are too many."""
    reach, runs = np.maximum.accumulate(clashes), list[range]()
    indicators = np.flatnonzero(clashes < np.arange(len(clashes)))
    while len(indicators):
        if len(runs) > MOST_RUNS:
            return []
        runs.append(range(indicators[0], reach.searchsorted(indicators[0])))
        indicators = indicators[len(runs[-1]) :]
    return runs
