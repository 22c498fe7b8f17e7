"""Damped Newton's method with the true Hessian at every step: the plain, safe way to a smooth optimum.

It goes on until the check passes. A row far down a tail lets go of a column by one e-fold a step.
"""

from dataclasses import dataclass, replace
from math import inf, sqrt
from sys import float_info

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers import check
from fastglm.solvers.check import NewtonStep
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.damping import Damping
from fastglm.solvers.smooth.hessian import Hessian
from fastglm.solvers.smooth.lbfgs import AT_EDGE, FLAT, WOLFE, Point, search_line
from fastglm.solvers.smooth.quasi_newton import fit_by_lbfgs
from fastglm.solvers.smooth.separation import Judge
from fastglm.solvers.smooth.start import LARGE_COEFFICIENT, plain_start

FAR_DECREMENT = 1e-4  # of the objective: beyond it, a rough Newton step does as well
UNSEEN = 1e4  # a fall, over the objective's rounding, that is too small for a line search
MOST_STALLS = 8  # steps in a row that promise a gain and bring none
POOR = 1e-3  # of the decrement: a gain that casts doubt on the Hessian
SORTED = 0.1  # of the null deviance


def fit_smooth(problem: Problem, settings: Settings, warm: Array | None = None) -> Fit:
    """The optimum of a smooth problem: by L-BFGS, and where that fails the check, by Newton's method."""
    fit = fit_by_lbfgs(problem, settings, warm)
    if not fit.failure or fit.n_iter >= settings.max_iter:
        return fit
    rest = fit_by_newton(problem, settings.after(fit), problem.pack(fit.coef, fit.intercept))
    return replace(rest, n_iter=fit.n_iter + rest.n_iter)


@dataclass
class _Line:
    """A problem as the line search asks for it."""

    problem: Problem

    def at(self, theta: Array, renew: bool) -> Point:
        return self.problem.evaluate(theta)[0]


@dataclass
class _Progress:
    """Counts the steps in a row that promise a gain and bring none."""

    problem: Problem
    tol: float
    lowest: float = inf
    n_stalls: int = 0

    @property
    def has_stalled(self) -> bool:
        return self.n_stalls >= MOST_STALLS

    def note(self, newton: NewtonStep, lower: Point | None, is_rough: bool) -> None:
        """If the true Hessian's step finds nothing lower, there is no other to try."""
        if lower and not check.is_within(self.problem, lower.value, self.lowest - lower.value, self.tol):
            self.lowest, self.n_stalls = lower.value, 0
        elif not (lower and check.is_within(self.problem, newton.value, newton.decrement, self.tol)):
            self.n_stalls += 1 if lower or is_rough else MOST_STALLS


def fit_by_newton(
    problem: Problem, settings: Settings, warm: Array | None = None, hessian: Hessian | None = None
) -> Fit:
    """The optimum, or under separation a point at the infimum. `hessian` may know the design's structure."""
    hessian, theta = hessian or Hessian(), plain_start(problem, warm)
    judge, damping = Judge(problem, settings.tol, hessian, decrement=inf), Damping(problem)
    progress, n_iter, is_far = _Progress(problem, settings.tol), 0, False
    passed = None  # a point that passed the check, until QR saw a slope there
    doubted = None  # the separation that was found there, which nearly collinear columns can feign
    failure: str | None
    while n_iter < settings.max_iter:
        n_iter, theta = n_iter + 1, problem.centred(theta)
        point = damping.at(hessian, theta) if damping.share else hessian.at(problem, theta, is_far)
        if not point.curvature:
            failure = AT_EDGE
            break
        if settings.on_step:
            settings.on_step(point.value)
        step = -point.curvature.solve(point.gradient)
        is_solved = all(point.curvature.converged)  # else the step may understate the gain by any amount
        point.curvature.rough |= not is_solved
        newton = NewtonStep(theta, point.value, step, -kernels.inner(step, point.gradient), theta)
        if not point.curvature.rough:
            failure = judge.failure(newton, point.curvature.lacks_rank or doubted is not None)
            # Under separation, QR is worth its cost only where the Hessian is small enough to factor.
            is_small = point.curvature.diagonal is not None and not hessian.is_last_resort
            may_refine = is_small or not judge.separation
            if not failure and may_refine and hessian.refine(problem, point, step):
                passed, doubted, judge.separation = point, judge.separation, None
                continue
            if not failure or judge.has_given_up:
                # Else some rows' moves have not been checked, or the step may be mostly rounding.
                is_safe = not (failure or judge.separation or hessian.may_lose_step)
                theta = theta + step if is_safe else (_whole_step(problem, point, step) or point).theta
                break
        lower = _doubled(problem, point) or _take_step(problem, point, newton)
        progress.note(newton if is_solved else newton._replace(decrement=inf), lower, point.curvature.rough)
        gain = point.value - lower.value if lower else 0.0
        is_poor = not damping.adapt(gain, newton, settings.tol) and gain < POOR * newton.decrement
        may_refine = is_poor or progress.has_stalled
        if may_refine and hessian.is_last_resort:
            may_refine = not (judge.separation or judge.finds_separation(newton))
        if may_refine and hessian.refine(problem, point, step):
            progress.n_stalls = 0
        elif progress.has_stalled:
            # A slope that no step can follow is rounding, if only QR sees it or only tails have it.
            is_done = passed or any(map(judge.excuses_stall, filter(None, [newton, damping.latest])))
            if not (is_done or point.curvature.rough):
                is_done = not judge.failure(newton._replace(is_spent=True))
            judge.separation = judge.separation or doubted
            if is_done and not judge.separation:  # a tail may go on past what doubles can follow
                judge.finds_separation(newton)
            theta = passed.theta if passed and passed.value < point.value else theta
            failure = None if is_done else "no step along its direction lowers the objective"
            break
        is_far, theta = gain > FAR_DECREMENT * (point.value - gain), (lower or point).theta
        point.curvature = None  # frees its factor before the next is made
    else:
        failure = f"it reached max_iter={settings.max_iter}"
    return Fit(*problem.unpack(theta), n_iter, failure, judge.separation and judge.separation.columns)


def _take_step(problem: Problem, point: Point, newton: NewtonStep) -> Point | None:
    """Where the fall would be lost in rounding, a whole step need only flatten the slope and do no harm."""
    is_unseen = newton.decrement <= UNSEEN * check.value_rounding(problem, point.value)
    whole = _whole_step(problem, point, newton.step) if is_unseen else None
    if whole and kernels.inner(whole.gradient, newton.step) >= -WOLFE * newton.decrement:
        return whole
    found = search_line(_Line(problem), point, newton.step, newton.decrement, renew=False, short=1) or whole
    if found:
        return None if _gains_by_rounding(problem, point, found) else found
    # Large counts round the value further still. A convex loss cannot rise by more than its last slope.
    end = problem.evaluate(point.theta + newton.step)[0]
    is_flat = abs(kernels.inner(end.gradient, newton.step)) <= FLAT * newton.decrement
    return end if is_flat and end.value < inf and check.is_convex_along(problem, point, end) else None


def _gains_by_rounding(problem: Problem, point: Point, end: Point) -> bool:
    """Whether a step under separation has gone so far that its predictors' rounding can explain its gain."""
    before, after = (abs(own.theta[: problem.n_outputs]).max() for own in (point, end))
    if not (problem.loss.has_flat_tail and after - before > LARGE_COEFFICIENT):
        return False
    slopes = sqrt(abs(point.value) * problem.rows.total_weight() / problem.rows.n_rows)  # about their norm
    return point.value - end.value < float_info.epsilon * after * slopes


def _whole_step(problem: Problem, point: Point, step: Array) -> Point | None:
    end = problem.evaluate(point.theta + step)[0]
    return end if end.value <= point.value + check.value_rounding(problem, point.value) else None


def _doubled(problem: Problem, point: Point) -> Point | None:
    """Once every class is on its own side, twice the coefficients square the loss, where Newton crawls."""
    if not (problem.loss.has_classes and point.value < SORTED * problem.null_value):
        return None
    end = problem.evaluate(2 * point.theta)[0]
    return end if end.value < point.value / 3 else None
