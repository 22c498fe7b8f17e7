"""Levels, and other columns of one sign, whose outcomes all lie at one end of their range, as counts of 0 do.

Their effects have no finite optimum, and their rows say nothing of the other coefficients. So the fit leaves
those rows out (Correia, Guimarães and Zylkin 2021), and afterwards sends the effects down their tails.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows, widest
from fastglm.families.links import LINKS
from fastglm.solvers.check import TINY, value_rounding
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit

TAIL = 30.0  # a linear predictor at which a mean is within 1e-13 of its bound
DEEPEST_TAIL = 1e6  # of a loss that falls much more slowly than its mean


class Round(NamedTuple):
    """Leaving out some levels' rows can leave others with one kind of outcome, so there may be several."""

    rows: Rows  # that were left before it
    direction: Array  # by intercept and raw column: it moves those rows alone, down their tails
    named: Array  # the groups of those levels


@dataclass
class Certain:
    problem: Problem
    rows: Rows  # with a weight of 0 on those of the levels
    rounds: list[Round]

    @classmethod
    def of_levels(cls, problem: Problem, factors: list[range]) -> Self:
        units = np.zeros(problem.n_groups)
        for run in factors:
            units[run.start : run.stop] = 1
        return cls._of(problem, units, factors)

    @classmethod
    def of_columns(cls, problem: Problem) -> Self:
        """It takes a pass to find those of one sign."""
        low, high = problem.rows.fold(lambda block: block.design.extents(), widest)
        ends = np.where((low >= 0) | (high <= 0), low + high, 0)
        return cls._of(problem, np.r_[0, np.divide(1, ends, np.zeros_like(ends), where=abs(ends) > TINY)])

    @classmethod
    def _of(cls, problem: Problem, units: Array, factors: Sequence[range] = ()) -> Self:
        """`units` raise the rows of each column of one sign by about 1 at most, and are 0 for the others."""
        rounds, rows, free = [], problem.rows, problem.quadratic.free
        while may_have_certain(problem):
            counts = rows.fold(partial(_count_outcomes, LINKS[problem.loss.link].bounds))
            direction = np.subtract(*abs(np.sign(counts)).T) * units * free
            named = np.flatnonzero(direction)
            for run in factors if problem.fit_intercept else ():
                if free[own := slice(run.start, run.stop)].all():  # the base level moves with the intercept
                    side = np.subtract(*np.sign(counts[0] - counts[own].sum(axis=0)))
                    direction[0] += side
                    direction[own] -= side
            if not (direction.any() and rows.fold(partial(_has_moved, direction), max)):
                break
            rounds.append(Round(rows, direction, named))
            rows = rows.map(partial(_without_moved, direction))
        return cls(problem, rows, rounds)

    def fit(self, fit_rest: Callable[[Rows], Fit]) -> Fit:
        """The fit of all the rows, from that of the rows that are left."""
        problem = self.problem
        fit = (
            fit_rest(self.rows)
            if self.rows.total_weight()
            else Fit(*problem.unpack(np.zeros(problem.size)), 1)
        )
        if not self.rounds:
            return fit
        raw, separating = self._sent_down(np.r_[fit.intercept, fit.coef[:, 0]]), self._columns()
        if fit.separating is not None:
            separating = np.r_[np.setdiff1d(fit.separating, separating), separating]
        return replace(fit, coef=raw[1:, None], intercept=raw[:1], separating=separating)

    def _columns(self) -> Array:
        """Those with no finite optimum: first the levels' own, then those that a certain base takes along."""
        named = [own.named for own in self.rounds]
        groups = np.concatenate(named + [np.flatnonzero(own.direction) for own in self.rounds])
        groups = groups[np.sort(np.unique(groups, return_index=True)[1])]
        return groups[groups > 0] - 1

    def _sent_down(self, raw: Array) -> Array:
        """The intercept and coefficients, with the rows that were left out at the ends of their tails."""
        depth = _tail_depth(self.problem)
        for rows, direction, _ in reversed(self.rounds):
            raw = raw + rows.fold(partial(_distance_to_tail, depth, raw, direction), max) * direction
        return raw


def may_have_certain(problem: Problem) -> bool:
    return problem.loss.has_flat_tail and problem.n_outputs == 1 and bool(problem.quadratic.free[1:].any())


def _count_outcomes(bounds: tuple[float, float], block: Observations) -> Array:
    """For each group of theta, its sums over the rows with y above the lowest mean, and below the highest."""
    counted = True if block.weights is None else block.weights > 0
    flags = [own & counted for own in (block.y > bounds[0], block.y < bounds[1])]
    sums = [block.design.transposed_product(own.astype(float)[:, None]) for own in flags]
    return np.vstack([list(map(np.count_nonzero, flags)), np.hstack(sums)])


def _predictor(raw: Array, block: Observations, offset: Array | None = None) -> Array:
    return block.design.predictor(raw[1:, None], raw[:1], offset)[:, 0]


def _has_moved(direction: Array, block: Observations) -> bool:
    """A value that is tiny beside its column's largest can have a move that underflows."""
    return bool(_predictor(direction, block)[block.weight_of_each() > 0].any())


def _without_moved(direction: Array, block: Observations) -> Observations:
    is_still = _predictor(direction, block) == 0
    weights = is_still * (1.0 if block.weights is None else block.weights)
    return Observations(block.design, block.y, weights, block.offset)


def _tail_depth(problem: Problem) -> float:
    """Where rows have no loss left to lose. Tweedie's falls only as the mean to the power 2 - p."""
    depth, least = TAIL, value_rounding(problem, 0) / problem.rows.total_weight()
    with np.errstate(all="ignore"):
        while depth < DEEPEST_TAIL:
            near, far = problem.loss.terms(np.zeros(2), np.array([-depth, -2 * depth])).loss
            if not near - far > least > 0:
                break
            depth *= 2
    return depth


def _distance_to_tail(depth: float, raw: Array, direction: Array, block: Observations) -> float:
    moves, z = _predictor(direction, block), _predictor(raw, block, block.offset)
    moved = moves != 0 if block.weights is None else (moves != 0) & (block.weights > 0)
    return float(((depth - np.sign(moves[moved]) * z[moved]) / abs(moves[moved])).max(initial=0))
