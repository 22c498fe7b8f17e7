"""The one check that ends every route: a route proposes a fit, and only this says that it is the optimum.

The evidence is a bound on the distance to the minimum, or a Newton step. Each function returns `None` where
the fit passes, and otherwise the reason why it does not.
"""

from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.families import Loss
from fastglm.families.base import Terms
from fastglm.solvers.problem import Problem
from fastglm.solvers.smooth.lbfgs import Point

MANY_ROWS = 1e4  # beyond which the goal is a fixed share of a standard error, not of the objective
# The largest decrement, in goals, of a last step. Newton's own removes nearly all of it. Fisher's scoring and
# its kin converge slowly where the true curvature is far lower than theirs, and then understate the distance.
LAST_NEWTON_STEP, LAST_SCORING_STEP = 20, 0.01
KEPT_CURVATURE = 0.6  # the share of a row's curvature that a step must leave; in a tail it leaves 1 / e
# Moves of a linear predictor that cannot take that much, under a log or logit link and under any other.
SAFE_EXPONENTIAL_MOVE, SAFE_MOVE = 0.2, 1e-3
HARMLESS = 0.2  # of such a move
PARABOLA = 1e-3  # of the change in slope along a step: how far from half-way it may be at the middle
HELD_BACK = 1e6  # the gain that a lent curvature may hide, over its part of the decrement
FAR_SHARE = 1e-2  # of all the squared moves: that of a row whose lent curvature may matter
LENT_SAMPLE = 256  # rows that show whether many are lent one
FEW = 0.3  # of the rows, whose moves it is quicker to find apart
TINY = 1e-300
ROUNDING = 1e-13  # of a predictor or the objective, relative to its terms
STILL_FALLING = "a Newton step would still lower the objective"
TOO_FAR = "its last step went too far"


class NewtonStep(NamedTuple):
    """The step to the minimum of a quadratic model, whose gradient is that of all the rows at `theta`."""

    theta: Array
    value: float  # of the objective, with all its penalties
    step: Array
    decrement: float  # twice the fall in value that the model promises
    anchor: Array  # the theta at which its Hessian was taken
    sample: Problem | None = None  # the rows that gave that Hessian, unless all did
    is_spent: bool = False  # whether a search along it has found nothing lower, so that nothing is held back

    @property
    def drift(self) -> Array:
        """From the anchor to the end of the step."""
        return self.theta + self.step - self.anchor


def goal_share(n_rows: int) -> float:
    """The share of `tol` times the objective that a fit may leave. The mean loss is half the dispersion."""
    return MANY_ROWS / n_rows if n_rows > MANY_ROWS else 1.0


def goal(problem: Problem, value: float, tol: float) -> float:
    """The Newton decrement to reach. The null deviance, never the start, gives a perfect fit its scale."""
    return tol * goal_share(problem.rows.n_rows) * (abs(value) + tol * problem.null_value)


def is_within(problem: Problem, value: float, excess: float, tol: float) -> bool:
    """`excess <= goal`, without finding the null deviance where it makes no difference."""
    return excess <= tol * goal_share(problem.rows.n_rows) * value < inf or (
        value < inf and excess <= goal(problem, value, tol)
    )


def last_step(loss: Loss) -> float:
    has_true_curvature = loss.is_convex or (loss.has_classes and not loss.has_domain)
    return LAST_NEWTON_STEP if has_true_curvature else LAST_SCORING_STEP


def safe_move(loss: Loss) -> float:
    """A move of a linear predictor that is too small to change its row's curvature much."""
    if loss.has_domain or not loss.has_flat_tail:
        return 0.0
    if loss.n_outputs > 1:  # two classes may move apart by twice as much
        return SAFE_EXPONENTIAL_MOVE / 2
    return SAFE_EXPONENTIAL_MOVE if loss.has_exponential_tail else SAFE_MOVE


def is_convex_along(problem: Problem, start: Point, end: Point) -> bool:
    """Whether the slopes at the two ends of a step bound the change in the loss, however it is rounded."""
    if problem.loss.is_convex:
        return True
    step = end.theta - start.theta
    middle = problem.evaluate(start.theta + step / 2)[0]
    low, half, high = (kernels.inner(point.gradient, step) for point in (start, middle, end))
    return abs(half - (low + high) / 2) < PARABOLA * (high - low)


def value_rounding(problem: Problem, value: float) -> float:
    """A change in the objective that may be no more than rounding."""
    return ROUNDING * (abs(value) + problem.null_value)


def resolution(problem: Problem, theta: Array) -> float:
    """The decrement that rounding alone can cause. It takes a pass."""
    diagonal = problem.evaluate(theta, kernels.DIAGONAL)[1][problem.n_groups :]
    squares = np.einsum("jk,jk->j", *[theta.reshape(problem.n_groups, -1)] * 2)
    squares[0] += problem.loss.has_flat_tail  # the link's own rounding
    return ROUNDING**2 * kernels.inner(diagonal, squares)


def is_resolved(problem: Problem, newton: NewtonStep, decrement: float, tol: float) -> bool:
    """Whether a decrement meets the goal, or is as small as doubles can make it."""
    return is_within(problem, newton.value, decrement, tol) or decrement <= resolution(problem, newton.theta)


def check_gap(problem: Problem, value: float, gap: float, tol: float) -> str | None:
    """Judge a fit whose objective is known to be at most `gap` above the minimum."""
    if problem.loss.has_flat_tail and value <= ROUNDING * problem.rows.total_weight():
        return "a gap cannot tell a perfect fit from separation"
    return None if is_within(problem, value, gap, tol) else "the duality gap stayed open"


def check_step(problem: Problem, newton: NewtonStep, tol: float) -> str | None:
    """Judge the fit at the end of a Newton step.

    The step changes each row's slope by its curvature times its move, and the new slopes sum to a zero
    gradient. If each is a slope that the row can have, they are a dual point, and its duality gap is about
    the decrement (Bach 2010). A row far down the tail of its loss can hold nearly all of a column's
    curvature and so keep the decrement small. Its new slope is then zero or beyond, and the fit fails.
    """
    return check_steps(problem, [newton], tol)[0]


def check_steps(problem: Problem, steps: list[NewtonStep], tol: float) -> list[str | None]:
    """`check_step` of each, in the passes that one would take."""
    most, probed = last_step(problem.loss), steps[0].sample or problem
    failures = [
        None if is_resolved(problem, own, own.decrement / most, tol) else STILL_FALLING for own in steps
    ]
    if problem.loss.is_least_squares or all(failures):
        return failures
    harmless = safe_move(problem.loss)  # the drift that cannot make a row a suspect
    if harmless and problem.loss.is_canonical and probed.rows.extents is not None:
        harmless = float(_harmless_drift(probed.move_bounds(*(own.step for own in steps)).max(), harmless))
        if probed.move_bounds(*(own.drift for own in steps)).max() <= harmless:
            return failures
    errors = probed.rows.fold(partial(_model_errors, probed, steps, harmless))
    if harmless and not problem.loss.is_canonical:
        some = probed.rows.sample(LENT_SAMPLE)
        errors += [_lent_error(probed, newton, some) for newton in steps]
    for k, error in enumerate(errors.tolist()):
        gap = steps[k].decrement + error
        if not (failures[k] or (gap < inf and is_resolved(problem, steps[k], gap / LAST_NEWTON_STEP, tol))):
            failures[k] = "some rows lie so far out that its steps cannot be trusted"
    return failures


def check_leap(problem: Problem, point: Point, step: Array, tol: float) -> str | None:
    """Judge a last step that only a sample has vouched for. A far row that it lacks may leave its tail."""
    if problem.move_bounds(step)[0] <= safe_move(problem.loss):
        return None
    promised = point.value + kernels.inner(point.gradient, step) / 2
    excess = problem.evaluate(point.theta + step)[0].value - promised - value_rounding(problem, point.value)
    return None if is_within(problem, point.value, excess, tol) else TOO_FAR


def _harmless_drift(move: Any, safe: float) -> Any:
    """The drift up to which a move stays small, even times the most that curvature can have fallen by."""
    e_folds = np.log(HARMLESS * safe) - np.log(np.maximum(move, TINY))
    return np.fmax(safe, e_folds * safe / SAFE_EXPONENTIAL_MOVE)


def _model_errors(problem: Problem, steps: list[NewtonStep], harmless: float, block: Observations) -> Array:
    """What the rows that drift far add to each decrement."""
    safe, may_lend = safe_move(problem.loss), not problem.loss.is_canonical
    drifts = problem.row_moves(np.column_stack([newton.drift for newton in steps]), block)
    if not (n_far := np.count_nonzero(is_far := (drifts > harmless) | may_lend)):
        return np.zeros(len(steps))
    if n_far < FEW * len(drifts):
        block, drifts = block.take(far := np.flatnonzero(is_far)), drifts[far]
    moves = problem.row_moves(np.column_stack([newton.step for newton in steps]), block)
    suspects = _suspects(moves, drifts, safe)
    if may_lend and safe:
        suspects = np.union1d(suspects, np.flatnonzero(moves**2 > FAR_SHARE * kernels.inner(moves, moves)))
    suspects = suspects if block.weights is None else suspects[block.weights[suspects] > 0]
    if not len(suspects):
        return np.zeros(len(steps))
    rows = block.take(suspects)
    return np.array([_model_error(problem, newton, rows) for newton in steps])


def _model_error(problem: Problem, newton: NewtonStep, rows: Observations) -> float:
    """It is infinite if a row's curvature would vanish."""
    loss, z = problem.loss, rows.design.predictor(*problem.unpack(newton.theta), rows.offset)
    move, drifts = (rows.design.predictor(*problem.unpack(change)) for change in (newton.step, newton.drift))
    if problem.n_outputs == 1:
        z, move, drifts = z[:, 0], move[:, 0], drifts[:, 0]
    here, anchor = loss.terms(rows.y, z), loss.terms(rows.y, z + move - drifts)
    if problem.n_outputs > 1:  # a move that all classes share changes nothing
        move -= np.einsum("ik,ik->i", here.mean, move)[:, None]
    with np.errstate(all="ignore"):
        # The move that gives, at today's curvature, the slope that the step counts on.
        needed = np.where(anchor.expected * move == 0, 0, move * (anchor.expected / here.expected))
        if not np.isfinite(needed).all():
            return inf
        if not (loss.terms(rows.y, z + needed).expected >= KEPT_CURVATURE * here.expected).all():
            return inf
        stale = here.positive * needed * (needed - move)
        end = loss.terms(rows.y, z + move)
        # A row that leaps from one tail to the other has no curvature at either end.
        is_steeper = ~(KEPT_CURVATURE * end.expected <= here.expected) | (
            loss.has_flat_tail & (abs(move) > 1)
        )
        has_climbed = _row_sums(is_steeper) + ~np.isfinite(end.loss)
        # An unforeseen fall, as from a plateau, discredits the step as much as a rise.
        rise = np.where(has_climbed, abs(end.loss - here.loss - _row_sums(here.slope * move)), 0)
        # A loss that has gone straight is lent a curvature, which holds its row back.
        if not newton.is_spent:
            lent = _lent(here)
            held = move * np.fmax(anchor.positive / here.positive, 1)  # it may have gone straight since
            rise += HELD_BACK * _row_sums(np.where(lent > 0, lent * held**2, 0))
        # The step removes most of a decrement, but none of these.
        error = float(rows.weighted_sum(_row_sums(stale).clip(0) + LAST_NEWTON_STEP * rise))
    return error if error < inf else inf


def _lent_error(problem: Problem, newton: NewtonStep, some: Observations) -> float:
    """Where many rows' losses have gone straight, their lent curvature slows the steps as scoring does."""
    if newton.is_spent:
        return 0.0
    z = some.design.predictor(*problem.unpack(newton.theta), some.offset)[:, 0]
    with np.errstate(all="ignore"):
        lent, moves = _lent(problem.loss.terms(some.y, z)), problem.row_moves(newton.step, some)
        part = float(some.weighted_sum(np.where(lent > 0, lent * moves**2, 0)))
    return LAST_NEWTON_STEP * part / LAST_SCORING_STEP


def _lent(terms: Terms) -> Array:
    return (terms.positive - terms.observed.clip(0)).clip(0)


def _suspects(moves: Array, drifts: Array, safe: float) -> Array:
    """The rows whose move is large, times the most that their drift can have cut their curvature by."""
    if not safe:
        return np.arange(len(moves))
    rows = np.flatnonzero(drifts > _harmless_drift(moves.max(), safe))
    return rows[drifts[rows] > _harmless_drift(moves[rows], safe)]


def _row_sums(values: Array) -> Array:
    return values.reshape(len(values), -1).sum(axis=1)
