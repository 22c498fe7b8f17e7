"""Levels whose outcomes all lie at one end of their range, as when every count is 0.

Their effects have no finite optimum, and their rows say nothing of the other coefficients. So the fit leaves
those rows out (Correia, Guimarães and Zylkin 2021), and afterwards sends the effects down their tails.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.families.links import LINKS
from fastglm.solvers.problem import Problem

TAIL = 30.0  # a linear predictor at which a mean is within 1e-13 of its bound


class Round(NamedTuple):
    """Leaving out some levels' rows can leave others with one kind of outcome, so there may be several."""

    rows: Rows  # that were left before it
    direction: Array  # of theta: it moves each row of its levels down the tail by 1 or more, and no other row
    named: Array  # the groups of those levels


@dataclass
class CertainLevels:
    problem: Problem
    rows: Rows  # with a weight of 0 on those of the levels
    rounds: list[Round]

    @classmethod
    def of(cls, problem: Problem, factors: list[range]) -> Self:
        rounds, rows, free = [], problem.rows, problem.quadratic.free
        while problem.loss.has_flat_tail and problem.n_outputs == 1 and free[1:].any():
            counts = rows.fold(partial(_count_outcomes, LINKS[problem.loss.link].bounds))
            sides, direction = np.subtract(*np.sign(counts).T), np.zeros(problem.n_groups)
            for run in factors:
                own = slice(run.start, run.stop)
                direction[own] = sides[own] * free[own]
            named = np.flatnonzero(direction)
            for run in factors if problem.fit_intercept else ():
                if free[own := slice(run.start, run.stop)].all():  # the base level moves with the intercept
                    side = np.subtract(*np.sign(counts[0] - counts[own].sum(axis=0)))
                    direction[0] += side
                    direction[own] -= side
            if not direction.any():
                break
            rounds.append(Round(rows, direction, named))
            rows = rows.map(partial(_without_moved, *problem.unpack(direction)))
        return cls(problem, rows, rounds)

    def columns(self) -> Array:
        """Those with no finite optimum: first the levels' own, then those that a certain base takes along."""
        named = [own.named for own in self.rounds]
        groups = np.concatenate(named + [np.flatnonzero(own.direction) for own in self.rounds])
        groups = groups[np.sort(np.unique(groups, return_index=True)[1])]
        return groups[groups > 0] - 1

    def sent_down(self, theta: Array) -> Array:
        """`theta`, with the rows that were left out at the ends of their tails."""
        for rows, direction, _ in reversed(self.rounds):
            distance = partial(_distance_to_tail, self.problem.unpack(theta), self.problem.unpack(direction))
            theta = theta + rows.fold(distance, max) * direction
        return theta


def _count_outcomes(bounds: tuple[float, float], block: Observations) -> Array:
    """For each group of theta, the rows with y above the lowest mean, and those with y below the highest."""
    counted = True if block.weights is None else block.weights > 0
    flags = [own & counted for own in (block.y > bounds[0], block.y < bounds[1])]
    sums = [block.design.transposed_product(own.astype(float)[:, None]) for own in flags]
    return np.vstack([list(map(np.count_nonzero, flags)), np.hstack(sums)])


def _without_moved(coef: Array, intercept: Array, block: Observations) -> Observations:
    is_still = block.design.predictor(coef, intercept)[:, 0] == 0
    weights = is_still * (1.0 if block.weights is None else block.weights)
    return Observations(block.design, block.y, weights, block.offset)


def _distance_to_tail(fit: tuple[Array, Array], direction: tuple[Array, Array], block: Observations) -> float:
    moves, z = block.design.predictor(*direction)[:, 0], block.design.predictor(*fit, block.offset)[:, 0]
    moved = moves != 0 if block.weights is None else (moves != 0) & (block.weights > 0)
    return float(((TAIL - np.sign(moves[moved]) * z[moved]) / abs(moves[moved])).max(initial=0))
