"""Separation: a direction along which the loss falls for ever (Albert and Anderson 1984).

Such a direction moves some rows down the flat tails of their losses and leaves every other row where it is.
So take the rows that a fit has sent far down a tail, project its course onto the null space of the others
(Geyer 2009), and test the result row by row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.design.subsets import select_columns
from fastglm.families import Loss
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers import check
from fastglm.solvers.check import NewtonStep
from fastglm.solvers.problem import Problem
from fastglm.solvers.smooth.hessian import Hessian, hessian_product

FAR = 1e4  # a linear predictor at the end of any tail
NEGLIGIBLE = 100  # goals: the loss that a row in a tail has left to lose
FAINT = 1e-7  # the weight of such a row in the projection, which then changes its move as little as it can
# Moves of a predictor, where a typical value of the direction's main column moves it by 1.
STILL, TAKES_PART = 3e-4, 0.01
CANCELLED = 1e-9  # of a coefficient of the course: what the projection leaves of it is rounding
UNDERFLOW = 1e-250  # a sum of squares that only rows of weight zero have given
MOST_ROUNDS, REFINEMENTS = 8, 3
FALLING = 0.25  # a decrement over the one before
LONGEST_TAIL = 800  # Newton steps: more e-folds than a double has


class Separation(NamedTuple):
    columns: Array  # whose coefficients have no finite optimum; none if only the intercept lacks one
    direction: Array  # a shift of theta that takes the separated rows to the ends of their tails


@dataclass
class Judge:
    """The check on each step of one Newton fit, which excuses the rows that are shown to be separated."""

    problem: Problem
    tol: float
    hessian: Hessian | None = None
    free: Array | None = None  # the columns that no penalty holds, if the ridge does not tell
    separation: Separation | None = None
    decrement: float = 0.0  # of the last step
    n_waits: int = 0  # steps that failed although they promised no gain

    @property
    def has_given_up(self) -> bool:
        return self.n_waits > LONGEST_TAIL

    def failure(self, newton: NewtonStep, lacks_rank: bool = False) -> str | None:
        """As `check_step`. A Hessian that `lacks_rank` may have lost a tail in its rounding."""
        problem = self.problem
        has_no_loss = problem.loss.has_classes and newton.value <= check.value_rounding(problem, 0)
        if has_no_loss and self._search(newton):
            return None
        is_falling, self.decrement = newton.decrement < FALLING * self.decrement, newton.decrement
        if is_falling and not check.is_within(
            problem, newton.value, newton.decrement / check.LAST_NEWTON_STEP, self.tol
        ):
            return check.STILL_FALLING  # and so not yet at the rounding, which it would take a pass to find
        if not (failure := self._check(newton)):
            if lacks_rank and not self.separation:
                self._search(newton)
        elif check.is_within(problem, newton.value, newton.decrement, max(self.tol, check.ROUNDING)):
            self.n_waits += 1
            if self.n_waits.bit_count() == 1 and self._search(newton):  # at ever longer intervals
                return self._check(newton)
        return failure

    def _check(self, newton: NewtonStep) -> str | None:
        excused = self.separation.direction if self.separation else None
        return check.check_step(self.problem, newton._replace(excused=excused), self.tol)

    def _search(self, newton: NewtonStep) -> bool:
        found = find_separation(self.problem, newton.theta, newton.step, self.tol, self.free, self.hessian)
        self.separation = _joined([self.separation, found])
        return found is not None


@dataclass
class Tails:
    """The rows that `theta` puts far down a tail, less those that a direction brings back beyond a limit."""

    problem: Problem
    free: Array  # the columns that no penalty holds
    theta: Array
    cutoff: float
    trials: Sequence[tuple[Array, float]] = ()

    def sides(self, block: Observations) -> Array:
        """By row and output, -1 or 1 for the tail that it is in, and else 0."""
        loss, z = self.problem.loss, block.design.predictor(*self.problem.unpack(self.theta), block.offset)
        weights = 1.0 if block.weights is None else block.weights[:, None]
        with np.errstate(all="ignore"):
            if loss.n_outputs > 1:
                sides = -1.0 * (weights * loss.terms(block.y, z).mean <= self.cutoff)
                sides[np.arange(len(z)), block.y.astype(np.intp)] = 0
            else:
                here, far = loss.terms(block.y, z[:, 0]).loss, np.full(len(z), FAR)
                to_low, to_high = (abs(loss.terms(block.y, end).loss - here)[:, None] for end in (-far, far))
                sides = np.where(weights * to_low <= self.cutoff, -1.0, weights * to_high <= self.cutoff)
        for direction, limit in self.trials:
            sides[sides * self._moves(direction, block) < -limit] = 0
        return sides

    def _moves(self, direction: Array, block: Observations) -> Array:
        """Of the predictors of the rows that count: under softmax, beside that of the row's own class."""
        moves = block.design.predictor(*self.problem.unpack(direction))
        if moves.shape[1] > 1:
            moves -= np.take_along_axis(moves, block.y.astype(np.intp)[:, None], 1)
        return moves if block.weights is None else moves * (block.weights > 0)[:, None]

    def largest_moves(self, direction: Array, block: Observations) -> Array:
        """Of a row down its tail, of one out of its tail, and of one that is in no tail."""
        sides, moves = self.sides(block), self._moves(direction, block)
        return np.array([(sides * moves).max(), -(sides * moves).min(), abs(moves * (sides == 0)).max()])

    def weighing(self, weight: float) -> Problem:
        """A problem on the free columns whose Hessian at zero counts these rows by `weight`, others by 1."""
        problem = self.problem
        loss = problem.loss if problem.n_outputs > 1 else Loss.named("gaussian")
        summand = replace(problem.summand, loss=loss, centre=problem.summand.centre[self.free])
        rows = problem.rows.map(partial(self._weighed, weight))
        return Problem(rows, summand, Quadratic.of(len(self.free), 0.0), problem.fit_intercept)

    def _weighed(self, weight: float, block: Observations) -> Observations:
        is_whole, in_tail = len(self.free) == block.n_columns, self.sides(block) != 0
        design = block.design if is_whole else select_columns(block.design, self.free)
        counted = np.ones(block.n_rows) if block.weights is None else np.sign(block.weights)
        if in_tail.shape[1] > 1:
            return Observations(design, block.y, counted, in_tail * (np.log(weight) if weight else -FAR))
        return Observations(design, np.zeros(block.n_rows), counted * np.where(in_tail[:, 0], weight, 1))


def find_separation(
    problem: Problem,
    theta: Array,
    step: Array | None = None,
    tol: float = 1e-8,
    free: Array | None = None,
    hessian: Hessian | None = None,
) -> Separation | None:
    """The separation that a fit has run into, if any. `theta` is within `tol` of the lowest objective.

    `step` is Newton's from there. `free` are the columns that no penalty holds, if the ridge does not tell.
    """
    if not problem.loss.has_flat_tail:
        return None
    free = np.flatnonzero(problem.quadratic.free[1:]) if free is None else free
    value = problem.evaluate(theta)[0].value
    cutoff = NEGLIGIBLE * (check.goal(problem, value, tol) + check.value_rounding(problem, value))
    tails = Tails(problem, free, theta, cutoff)
    if not problem.rows.fold(lambda block: tails.sides(block).any(), max):
        return None
    # Where rounding has hidden a tail from Newton's step, theta itself still shows the way that it went.
    courses = [theta] if step is None else [step, theta]
    return _joined([_along(tails, course, hessian or Hessian()) for course in courses])


def _joined(separations: list[Separation | None]) -> Separation | None:
    if not (found := [separation for separation in separations if separation]):
        return None
    columns, directions = zip(*found, strict=True)
    return Separation(np.unique(np.concatenate(columns)), np.sum(directions, axis=0))


def _along(tails: Tails, course: Array, hessian: Hessian) -> Separation | None:
    """Project the course. While that brings rows back, hold the worst of them still and try again."""
    problem = tails.problem
    for n_rounds in range(MOST_ROUNDS):
        for direction in _projections(tails, course, hessian):
            down, back, other = problem.rows.fold(partial(tails.largest_moves, direction), np.maximum)
            if other <= STILL:
                break
        else:
            return None
        if down < TAKES_PART:
            return None
        if back <= STILL:
            effects = abs(direction.reshape(problem.n_groups, -1)).max(axis=1) * problem.reach
            return Separation(np.flatnonzero(effects[1:] > TAKES_PART * effects.max()), direction * FAR)
        tails = replace(tails, trials=[*tails.trials, (direction, max(back / 2 / 4**n_rounds, STILL))])
    return None


def _projections(tails: Tails, course: Array, hessian: Hessian) -> Iterator[Array]:
    """Ever more exactly, a course without the parts that move other rows, at the scale of typical values."""
    others, groups = tails.weighing(0), np.r_[0, 1 + tails.free]
    zero, whole = np.zeros(others.size), np.zeros((tails.problem.n_groups, others.n_outputs))
    curvature, times = hessian.at(tails.weighing(FAINT), zero, True).curvature, hessian_product(others, zero)
    assert curvature
    # A far-out value must not set the scale, so a column is measured on the other rows if it has any there.
    squares = others.evaluate(zero, kernels.DIAGONAL)[1][others.n_groups :]
    sizes = np.where(squares > UNDERFLOW, np.sqrt(squares / (squares[0] or 1)), others.reach)
    part = (course := course.reshape(whole.shape)[groups]).copy()
    for _ in range(MOST_ROUNDS if curvature.rough else REFINEMENTS):
        part -= curvature.solve(times(part.ravel())).reshape(part.shape)
        if others.n_outputs > 1:
            part -= np.median(part, axis=1, keepdims=True)
        whole[groups] = np.where(abs(part) > CANCELLED * abs(course), part, 0)
        if not (effect := (abs(whole[groups]).max(axis=1) * sizes).max()) > 0:
            return
        yield whole.ravel() / effect
