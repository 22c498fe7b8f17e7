"""Levels, and other columns of one sign, whose outcomes all lie at one end of their range, as counts of 0 do.

Their effects have no finite optimum, and their rows say nothing of the other coefficients. So the fit leaves
those rows out (Correia, Guimarães and Zylkin 2021), and afterwards sends the effects down their tails.
Under softmax, the rows of a column lose their chance of each class that none of them has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows, widest
from fastglm.families import Loss
from fastglm.families.links import LINKS
from fastglm.solvers.check import TINY, is_within, resolution, value_rounding
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit
from fastglm.solvers.rivals import can_occur, is_own, without_rivals

TAIL = 30.0  # a linear predictor at which a mean is within 1e-13 of its bound
DEEPEST_TAIL = 1e6  # of a loss that falls much more slowly than its mean
LEAST_MOVE = 1e-8  # under softmax. A smaller one needs coefficients whose rounding spoils the other classes


class Round(NamedTuple):
    """Leaving out some levels' rows can leave others with one kind of outcome, so there may be several."""

    rows: Rows  # that were left before it
    direction: Array  # by intercept or raw column, and by output: it moves those rows alone, down their tails
    named: Array  # the groups of those levels


@dataclass
class Certain:
    problem: Problem
    rows: Rows  # with a weight of 0 on those of the levels, or with those classes out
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
            counts = rows.fold(partial(_count_outcomes, problem.loss))
            sides = np.subtract(*abs(np.sign(counts)))
            direction = (sides if problem.n_outputs == 1 else sides.clip(max=0)) * (units * free)[:, None]
            named = _moved_groups(direction)
            for run in factors if problem.fit_intercept else ():
                if free[own := slice(run.start, run.stop)].all():  # the base level moves with the intercept
                    side = np.subtract(*np.sign(counts[:, 0] - counts[:, own].sum(axis=1)))
                    direction[0] += side
                    direction[own] -= side
            if not (direction.any() and rows.fold(partial(_has_moved, direction), max)):
                break
            rounds.append(Round(rows, direction, named))
            rows = rows.map(partial(_without_moved, direction))
        return cls(problem, rows, rounds)

    def fit(self, fit_rest: Callable[[Rows], Fit], tol: float) -> Fit | None:
        """The fit of all the rows, from that of the rows that are left, unless rounding spoils it."""
        problem = self.problem
        fit = (
            fit_rest(self.rows)
            if self.rows.total_weight()
            else Fit(*problem.unpack(np.zeros(problem.size)), 1)
        )
        if not self.rounds:
            return fit
        raw, separating = self._sent_down(np.vstack([fit.intercept, fit.coef])), self._columns()
        if fit.separating is not None:
            separating = np.r_[np.setdiff1d(fit.separating, separating), separating]
        whole = replace(fit, coef=raw[1:], intercept=raw[0], separating=separating)
        return None if problem.n_outputs > 1 and self._is_spoilt(fit, whole, tol) else whole

    def _is_spoilt(self, rest: Fit, whole: Fit, tol: float) -> bool:
        """Under softmax, the rounding of a class that has gone far reaches the others, since they sum to 0.

        It may have excused the fit of the `rest`, or have raised the loss of the `whole` above that.
        """
        problem = self.problem
        left = Problem(self.rows, problem.spec, problem.quadratic, problem.fit_intercept)
        least = left.evaluate(theta := left.pack(rest.coef, rest.intercept))[0].value
        rise = problem.evaluate(problem.pack(whole.coef, whole.intercept))[0].value - least
        return not is_within(problem, least, max(rise, resolution(left, theta)), tol)

    def _columns(self) -> Array:
        """Those with no finite optimum: first the levels' own, then those that a certain base takes along."""
        named = [own.named for own in self.rounds]
        groups = np.concatenate(named + [_moved_groups(own.direction) for own in self.rounds])
        groups = groups[np.sort(np.unique(groups, return_index=True)[1])]
        return groups[groups > 0] - 1

    def _sent_down(self, raw: Array) -> Array:
        """The intercept and coefficients, with the rows that were left out at the ends of their tails."""
        depth = _tail_depth(self.problem)
        if raw.shape[1] > 1:  # nothing held the classes that were out, so they start level with the others
            stays = np.logical_and.reduce([own.direction == 0 for own in self.rounds])
            levels = (raw * stays).sum(axis=1) / stays.sum(axis=1).clip(1)
            raw = (raw - levels[:, None]) * stays
        for rows, direction, _ in reversed(self.rounds):
            raw = raw + rows.fold(partial(_distance_to_tail, depth, raw, direction), max) * direction
        return self.problem.centred(raw.ravel()).reshape(raw.shape)


def may_have_certain(problem: Problem) -> bool:
    is_one_target = problem.n_outputs == problem.loss.n_outputs
    return problem.loss.has_flat_tail and is_one_target and bool(problem.quadratic.free[1:].any())


def _count_outcomes(loss: Loss, block: Observations) -> Array:
    """By group and output, the sums over the rows with y above the lowest mean, and below the highest."""
    if loss.n_outputs > 1:
        flags = [own := is_own(block, loss.n_outputs), ~own & can_occur(block)]
    else:
        low, high = LINKS[loss.link].bounds
        flags = [block.y[:, None] > low, block.y[:, None] < high]
    counted = (1.0 * own * (block.weight_of_each() > 0)[:, None] for own in flags)
    return np.array([np.vstack([own.sum(axis=0), block.design.transposed_product(own)]) for own in counted])


def _moved_groups(direction: Array) -> Array:
    return np.flatnonzero(direction.any(axis=1))


def _predictor(raw: Array, block: Observations, offset: Array | None = None) -> Array:
    return block.design.predictor(raw[1:], raw[0], offset)


def _is_moved(moves: Array, block: Observations) -> Array:
    is_moved = moves != 0 if moves.shape[1] == 1 else (moves < -LEAST_MOVE) & can_occur(block)
    return is_moved & (block.weight_of_each() > 0)[:, None]


def _has_moved(direction: Array, block: Observations) -> bool:
    """A value that is tiny beside its column's largest can have a move that underflows."""
    return bool(_is_moved(_predictor(direction, block), block).any())


def _without_moved(direction: Array, block: Observations) -> Observations:
    is_moved = _is_moved(_predictor(direction, block), block)
    is_certain = is_moved[:, 0]
    if direction.shape[1] > 1:
        block = without_rivals(block, is_moved)
        is_certain = np.sum(can_occur(block), axis=1) == 1
    return Observations(block.design, block.y, ~is_certain * block.weight_of_each(), block.offset)


def _tail_depth(problem: Problem) -> float:
    """Where rows have no loss left to lose. Tweedie's falls only as the mean to the power 2 - p."""
    depth, least = TAIL, value_rounding(problem, 0) / problem.rows.total_weight()
    with np.errstate(all="ignore"):
        while depth < DEEPEST_TAIL and problem.n_outputs == 1:
            near, far = problem.loss.terms(np.zeros(2), np.array([-depth, -2 * depth])).loss
            if not near - far > least > 0:
                break
            depth *= 2
    return depth


def _distance_to_tail(depth: float, raw: Array, direction: Array, block: Observations) -> float:
    moves, z = _predictor(direction, block), _predictor(raw, block, block.offset)
    if z.shape[1] > 1:
        z -= z[is_own(block, z.shape[1])][:, None]
    moved = _is_moved(moves, block)
    return float(((depth - np.sign(moves[moved]) * z[moved]) / abs(moves[moved])).max(initial=0))
