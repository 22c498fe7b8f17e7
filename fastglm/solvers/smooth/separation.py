"""Separation: a direction along which the loss falls for ever (Albert and Anderson 1984).

Such a direction moves some rows down the flat tails of their losses and leaves every other row where it is.
So take the rows that a fit has sent far down a tail, project its course onto the null space of the others
(Geyer 2009), and test the result row by row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.design.subsets import select_columns
from fastglm.families import Loss
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers import check, costs
from fastglm.solvers.check import NewtonStep
from fastglm.solvers.linalg.cholesky import ALIASED
from fastglm.solvers.problem import Problem
from fastglm.solvers.rivals import can_occur
from fastglm.solvers.smooth.curvature import UNDERFLOW
from fastglm.solvers.smooth.hessian import Hessian, hessian_product

DEEP, FAR = 100, 1e4  # linear predictors: beyond those of ordinary rows, and at the end of any tail
NEGLIGIBLE = 100  # goals: the loss that a row in a tail has left to lose
FAINT = 1e-7  # the weight of such a row in the projection, which then changes its move as little as it can
# Moves of a predictor, where a typical value of the direction's main column moves it by 1.
NO_PART, STILL, TAKES_PART = 1e-5, 3e-4, 0.01
QUITE_STILL = 1e-5  # where a factor of the Hessian makes the projection exact
CANCELLED = 1e-9  # of a coefficient of the course: what the projection leaves of it is rounding
NO_MOVE = 1e-6  # of any row, along a direction that is null
OWN_SCALE = 10  # the most that a direction's scale exceeds its largest move by
MOST_ROUNDS, REFINEMENTS = 8, 4
FALLING = 0.25  # a decrement over the one before
LONGEST_TAIL = 800  # Newton steps: more e-folds than a double has


class Separation(NamedTuple):
    columns: Array  # whose coefficients have no finite optimum; none if only the intercept lacks one


@dataclass
class Judge:
    """The check on each step of one Newton fit, which excuses the rows that are shown to be separated."""

    problem: Problem
    tol: float
    hessian: Hessian | None = None
    free: Array | None = None  # the columns that no penalty holds, if the ridge does not tell
    separation: Separation | None = None
    decrement: float = 0.0  # of the last step
    value: float = 0.0  # of the objective there
    n_waits: int = 0  # steps that failed although they promised no gain

    @property
    def has_given_up(self) -> bool:
        return self.n_waits > LONGEST_TAIL

    def failure(self, newton: NewtonStep, lacks_rank: bool = False) -> str | None:
        """As `check_step`. A Hessian that `lacks_rank` may have lost a tail in its rounding."""
        problem = self.problem
        has_no_loss = problem.loss.has_flat_tail and newton.value <= check.value_rounding(problem, 0)
        if has_no_loss and self.finds_separation(newton):
            return None
        previous, self.decrement, tol = self.decrement, newton.decrement, max(self.tol, check.ROUNDING)
        gain, self.value = self.value - newton.value, newton.value
        if newton.decrement < FALLING * previous:  # so not yet at the rounding, which takes a pass to find
            if not check.is_within(
                problem, newton.value, newton.decrement / check.LAST_NEWTON_STEP, self.tol
            ):
                return check.STILL_FALLING
        elif newton.decrement < previous and not check.is_within(
            problem, newton.value, min(gain, newton.decrement), tol
        ):
            return check.STILL_FALLING  # the bound on rounding is generous, and the last step still gained
        elif previous and not check.is_resolved(problem, newton, newton.decrement, tol):
            return check.STILL_FALLING  # a step that converges so slowly leaves most of its decrement
        if not (failure := check.check_step(problem, newton, self.tol)):
            if lacks_rank and not self.separation:
                self.finds_separation(newton)
        elif check.is_within(problem, newton.value, newton.decrement, tol):
            self.n_waits += 1
            is_due = self.n_waits.bit_count() == 1  # at ever longer intervals
            for tails in self._tails(newton) if is_due or self.separation else ():
                if self._only_tails_move(newton, tails) and (
                    self.separation or self._search(newton, [tails])
                ):
                    return None
        return failure

    def excuses_stall(self, newton: NewtonStep) -> bool:
        """Whether steps fail only because separation has left nothing but rounding to follow."""
        is_close = check.is_within(self.problem, newton.value, newton.decrement, self.tol)
        return is_close and self.finds_separation(newton)

    def finds_separation(self, newton: NewtonStep) -> bool:
        return self._search(newton, self._tails(newton))

    def _tails(self, newton: NewtonStep) -> list["Tails"]:
        """Those to project with. Nearly collinear columns hide faint rows from Cholesky, so QR comes next."""
        if not (tails := Tails.at(self.problem, newton.theta, self.tol, self.free, self.hessian)):
            return []
        is_small = costs.qr(self.problem.rows.n_rows, len(tails.free)) < costs.SMALL_ELIMINATION
        return (
            [tails, replace(tails, hessian=Hessian(uses_qr=True))] if self.n_waits and is_small else [tails]
        )

    def _only_tails_move(self, newton: NewtonStep, tails: "Tails") -> bool:
        """Whether the step passes without its part that moves only rows with no loss left to lose."""
        if not (found := tails.projected(newton.step)) or tails.leaves_plateau(found):
            return False
        return not check.check_step(self.problem, newton._replace(step=newton.step - found.part), self.tol)

    def _search(self, newton: NewtonStep, tries: list["Tails"]) -> bool:
        self.separation = next(filter(None, (t.separation(newton.step) for t in tries)), self.separation)
        return self.separation is not None


def _typical_values(others: Problem) -> tuple[Array, Array]:
    """The origin of each column, and how far from it the values lie in these rows, if it is in any.

    A far-out value must not set the scale, not even through a mean that the intercept takes back.
    """
    second = others.evaluate(np.zeros(others.size), kernels.DIAGONALS)[1]
    moments = second.reshape(2, others.n_groups, -1).sum(axis=2)
    means, squares = moments / (moments[1, 0] or 1)
    means *= others.fit_intercept & (squares - means**2 > ALIASED * squares)
    sizes = np.where(moments[1] > UNDERFLOW, np.sqrt(squares - means**2), others.reach)
    return np.r_[1, means[1:]], sizes[:, None]


class Projection(NamedTuple):
    """The part of a course that moves only rows in tails, with its largest moves at the typical scale."""

    part: Array
    scale: float  # the most that a typical value of a column moves a predictor
    down: float  # of a row down its tail
    back: float  # of a row out of its tail


@dataclass
class Tails:
    """The rows that `theta` puts far down a tail, less those that a direction brings back beyond a limit."""

    problem: Problem
    free: Array
    hessian: Hessian
    theta: Array
    cutoff: float
    trials: Sequence[tuple[Array, float]] = ()

    @classmethod
    def at(
        cls,
        problem: Problem,
        theta: Array,
        tol: float,
        free: Array | None = None,
        hessian: Hessian | None = None,
        slack: float = 0.0,
    ) -> Self | None:
        """Those of a fit that is within `tol`, and any `slack`, of the lowest objective, if there are any.

        `free` are the columns that no penalty holds, if the ridge does not tell.
        """
        if not problem.loss.has_flat_tail:
            return None
        free = np.flatnonzero(problem.quadratic.free[1:]) if free is None else free
        value = problem.evaluate(theta)[0].value
        cutoff = NEGLIGIBLE * (check.goal(problem, value, tol) + check.value_rounding(problem, value) + slack)
        tails = cls(problem, free, hessian or Hessian(), theta, cutoff)
        return tails if problem.rows.fold(lambda block: tails.sides(block).any(), max) else None

    def separation(self, step: Array | None = None) -> Separation | None:
        """What Newton's `step` shows, and `theta` itself, since rounding can hide a tail from the step."""
        courses = [self.theta] if step is None else [step, self.theta]
        found = [columns for course in courses if (columns := self._along(course)) is not None]
        return Separation(np.unique(np.concatenate(found))) if found else None

    def _along(self, course: Array) -> Array | None:
        """Project the course. While that brings rows back, hold the worst of them still and try again."""
        tails, problem = self, self.problem
        for n_rounds in range(MOST_ROUNDS):
            if not (found := tails.projected(course)) or found.down < TAKES_PART:
                return None
            if found.back <= STILL:
                effects = abs(found.part.reshape(problem.n_groups, -1)).max(axis=1) * problem.reach
                return np.flatnonzero(effects[1:] > TAKES_PART * effects.max())
            limit = found.scale * max(found.back / 2 / 4**n_rounds, STILL)
            tails = replace(tails, trials=[*tails.trials, (found.part, limit)])
        return None

    def projected(self, course: Array) -> Projection | None:
        """By iterative refinement, until the other rows stay still. `None` if nothing is left."""
        others, groups = self._weighing(0), np.r_[0, 1 + self.free]
        zero, whole = np.zeros(others.size), np.zeros((self.problem.n_groups, others.n_outputs))
        curvature = self.hessian.at(faint := self._weighing(FAINT), zero, True).curvature
        times = hessian_product(others, zero)
        assert curvature
        means, sizes = _typical_values(others)
        has_far_value = others.reach[:, None] > FAR * sizes  # which would magnify a negligible part
        leverage = np.divide(others.reach[:, None], sizes, np.zeros(sizes.shape), where=has_far_value)
        part, scale = (course := course.reshape(whole.shape)[groups]).copy(), np.inf
        if curvature.lacks_rank:  # a part along dependent columns moves no row, and must not set the scale
            whole[groups] = null = part - curvature.solve(hessian_product(faint, zero)(part.ravel())).reshape(
                part.shape
            )
            moves = self.problem.rows.fold(partial(self._largest_moves, whole.ravel()), np.maximum)
            part -= null * (moves.max() <= NO_MOVE * (abs(null) * sizes).max())
        # Small parts beside far-out values are mostly rounding. The last round takes them to be real.
        for prunes in [True] * (MOST_ROUNDS if curvature.rough else REFINEMENTS) + [False]:
            part -= curvature.solve(times(part.ravel())).reshape(part.shape)
            if others.n_outputs > 1:
                part -= np.median(part, axis=1, keepdims=True)
            is_left = abs(part) > CANCELLED * abs(course)
            effects = abs(part) * sizes * is_left
            if not (largest := max(effects[1:].max(initial=0), abs(means @ (part * is_left)).max())) > 0:
                return None
            whole[groups] = part * (effects > NO_PART * min(largest, scale) * has_far_value * prunes)
            moves = self.problem.rows.fold(partial(self._largest_moves, whole.ravel()), np.maximum)
            # Nearly collinear columns cancel, so that each moves a predictor far more than all together do.
            (down, back, other), rounding = moves, CANCELLED * (abs(part) * others.reach[:, None]).max()
            before, scale = scale, min(largest, max(OWN_SCALE * down, OWN_SCALE * back, rounding))
            # Far-out values that cancel would turn what the other rows have left into such moves.
            is_real = other * (leverage * (whole[groups] != 0)).max() <= max(down, back)
            are_still = other <= (STILL if curvature.rough else QUITE_STILL) * scale
            # A small move counts once it outlasts a refinement, which an error does not.
            if is_real and are_still and scale >= min(largest, before / 2):
                return Projection(whole.ravel(), scale, down / scale, back / scale)
        return None

    def leaves_plateau(self, found: Projection) -> bool:
        """Whether that part of a step brings rows back, and they had loss to lose after all."""
        if not (self.problem.loss.has_plateau and found.back > STILL):
            return False
        here, end = (self.problem.evaluate(self.theta + move)[0].value for move in (0, found.part))
        return end < here - self.cutoff

    def sides(self, block: Observations) -> Array:
        """By row and output, -1 or 1 for the tail that it is in, and else 0."""
        loss, z = self.problem.loss, block.design.predictor(*self.problem.unpack(self.theta), block.offset)
        weights = 1.0 if block.weights is None else block.weights[:, None]
        with np.errstate(all="ignore"):
            if loss.n_outputs > 1:
                sides = -1.0 * (weights * loss.terms(block.y, z).mean <= self.cutoff) * can_occur(block)
                sides[np.arange(len(z)), block.y.astype(np.intp)] = 0
            else:
                here, far = loss.terms(block.y, z[:, 0]).loss, np.full(len(z), FAR)
                low, high = (loss.terms(block.y, end).loss for end in (-far, far))
                # A Gaussian mean may go to 0 against its own y, for the sake of others that are negative.
                is_low = (low <= here + UNDERFLOW) | (low - here <= STILL * low)
                to_low, to_high = (weights * abs(here - end)[:, None] <= self.cutoff for end in (low, high))
                sides = np.where(
                    to_low & is_low[:, None], -1.0, to_high & (high <= here + UNDERFLOW)[:, None]
                )
        for direction, limit in self.trials:
            sides[sides * self.moves(direction, block) < -limit] = 0
        return sides

    def moves(self, direction: Array, block: Observations) -> Array:
        """Of the predictors of the rows that count: under softmax, beside that of the row's own class."""
        moves = block.design.predictor(*self.problem.unpack(direction))
        if moves.shape[1] > 1:
            moves -= np.take_along_axis(moves, block.y.astype(np.intp)[:, None], 1)
            moves *= can_occur(block)
        return moves if block.weights is None else moves * (block.weights > 0)[:, None]

    def _largest_moves(self, direction: Array, block: Observations) -> Array:
        """Of a row down its tail, of one out of its tail, and of one that is in no tail."""
        sides, moves = self.sides(block), self.moves(direction, block)
        return np.array([(sides * moves).max(), -(sides * moves).min(), abs(moves * (sides == 0)).max()])

    def _weighing(self, weight: float) -> Problem:
        """A problem on the free columns whose Hessian at zero counts these rows by `weight`, others by 1."""
        problem = self.problem
        loss = problem.loss if problem.n_outputs > 1 else Loss.named("gaussian")
        spec = replace(problem.spec, loss=loss, centre=problem.spec.centre[self.free])
        rows = problem.rows.map(partial(self._weighed, weight))
        return Problem(rows, spec, Quadratic.of(len(self.free), 0.0), problem.fit_intercept)

    def _weighed(self, weight: float, block: Observations) -> Observations:
        is_whole, in_tail = len(self.free) == block.n_columns, self.sides(block) != 0
        design = block.design if is_whole else select_columns(block.design, self.free)
        counted = np.ones(block.n_rows) if block.weights is None else np.sign(block.weights)
        # A far-out row counts for less, or it would outweigh the others in its column.
        depths = np.hypot(1, self.moves(self.theta, block) / DEEP)
        weights = np.where(in_tail, weight / depths / depths, 1)
        if weights.shape[1] == 1:
            return Observations(design, np.zeros(block.n_rows), counted * weights[:, 0])
        with np.errstate(divide="ignore"):
            return Observations(design, block.y, counted, np.log(weights * can_occur(block)).clip(-FAR))
