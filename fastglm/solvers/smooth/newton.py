"""Damped Newton's method with the true Hessian at every step: the plain, safe way to a smooth optimum.

It goes on until the check passes. A row far down a tail lets go of a column by one e-fold a step.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import inf
from operator import attrgetter

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers import check
from fastglm.solvers.check import NewtonStep
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.hessian import Hessian
from fastglm.solvers.smooth.lbfgs import AT_EDGE, WOLFE, Point, search_line
from fastglm.solvers.smooth.quasi_newton import fit_by_lbfgs
from fastglm.solvers.smooth.separation import Judge
from fastglm.solvers.smooth.start import plain_start

FAR_DECREMENT = 1e-4  # of the objective: beyond it, a rough Newton step does as well
UNSEEN = 1e4  # a fall, over the objective's rounding, that is too small for a line search
MOST_STALLS = 8  # steps in a row that promise a gain and bring none
POOR = 1e-3  # of the decrement: a gain that casts doubt on the Hessian
CUT = 0.05  # of the decrement: a gain that calls for more damping
FIRST_DAMPING, LEAST_DAMPING = 1e-3, 1e-9  # curvatures of a row
DEEPEST = 1e100  # a predictor whose square is a double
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
class Damping:
    """Levenberg and Marquardt's, on the predictors of a classifier: a least curvature for each row.

    Rows in a tail have hardly any, so a step may bring them back from afar, and is then cut short. The least
    curvature is that of a logarithmic barrier, so a row may move in proportion to its depth (Dikin 1967).
    """

    problem: Problem
    share: float = 0.0  # the least curvature of a row that is in no tail

    def at(self, hessian: Hessian, theta: Array) -> Point:
        problem = self.problem
        if problem.n_outputs == 1:
            damped = problem.weighted_squares(partial(self._curvatures, theta))
        else:
            rows = problem.rows.map(partial(self._with_least_chances, theta))
            damped = Problem(rows, problem.spec, problem.quadratic, problem.fit_intercept)
        found = hessian.at(damped, np.zeros(problem.size), True).curvature
        return replace(problem.evaluate(theta)[0], curvature=found and replace(found, rough=True))

    def _curvatures(self, theta: Array, block: Observations) -> Array:
        z = block.design.predictor(*self.problem.unpack(theta), block.offset)[:, 0]
        return self.problem.row_curvatures(theta, block) + block.weight_of_each() * self._least(z)

    def _with_least_chances(self, theta: Array, block: Observations) -> Observations:
        z = block.design.predictor(*self.problem.unpack(theta), block.offset)
        z -= z.max(axis=1, keepdims=True)
        return block.with_targets(block.y, np.log(np.exp(z) + self._least(z)))

    def _least(self, depths: Array) -> Array:
        return self.share / (1 + depths.clip(-DEEPEST, DEEPEST) ** 2)

    def adapt(self, gain: float, newton: NewtonStep, tol: float) -> bool:
        """Raise it after a step that gained little of its promise, and else lower it. Say if it is in use."""
        loss = self.problem.loss
        if check.is_within(self.problem, newton.value, newton.decrement, tol):
            self.share = 0.0
        elif gain < CUT * newton.decrement and loss.has_classes and not loss.has_domain:
            self.share = min(max(10 * self.share, FIRST_DAMPING), 1)
        else:
            self.share = self.share / 10 if self.share > LEAST_DAMPING else 0.0
        return self.share > 0


def fit_by_newton(
    problem: Problem, settings: Settings, warm: Array | None = None, hessian: Hessian | None = None
) -> Fit:
    """The optimum, or under separation a point at the infimum. `hessian` may know the design's structure."""
    hessian, theta = hessian or Hessian(), plain_start(problem, warm)
    judge, n_iter, is_far = Judge(problem, settings.tol, hessian, decrement=inf), 0, False
    lowest, n_stalls, passed, damped = inf, 0, None, None
    damping = Damping(problem)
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
        newton = NewtonStep(theta, point.value, step, -kernels.inner(step, point.gradient), theta)
        damped = newton if damping.share else damped
        if not point.curvature.rough:
            failure = judge.failure(newton, point.curvature.lacks_rank)
            if not failure and hessian.refine(problem, point, step):
                passed = point
                continue
            if not failure or judge.has_given_up:
                is_safe = not (failure or judge.separation)  # else some rows' moves have not been checked
                theta = theta + step if is_safe else (_whole_step(problem, point, step) or point).theta
                break
        lower = _doubled(problem, point) or _take_step(problem, point, newton)
        if lower and not check.is_within(problem, lower.value, lowest - lower.value, settings.tol):
            lowest, n_stalls = lower.value, 0
        elif not (lower and check.is_within(problem, point.value, newton.decrement, settings.tol)):
            n_stalls += 1 if lower or point.curvature.rough else MOST_STALLS
        gain = point.value - lower.value if lower else 0.0
        is_poor = not damping.adapt(gain, newton, settings.tol) and gain < POOR * newton.decrement
        if (is_poor or n_stalls >= MOST_STALLS) and hessian.refine(problem, point, step):
            n_stalls = 0
        elif n_stalls >= MOST_STALLS:
            # If only QR still sees a slope, and no step can follow it, that slope is rounding.
            is_done = passed or judge.excuses_stall(
                min(newton, damped or newton, key=attrgetter("decrement"))
            )
            theta = passed.theta if passed and passed.value < point.value else theta
            failure = None if is_done else "no step along its direction lowers the objective"
            break
        is_far = lower is not None and point.value - lower.value > FAR_DECREMENT * lower.value
        theta = lower.theta if lower else theta
    else:
        failure = f"it reached max_iter={settings.max_iter}"
    return Fit(*problem.unpack(theta), n_iter, failure, judge.separation and judge.separation.columns)


def _take_step(problem: Problem, point: Point, newton: NewtonStep) -> Point | None:
    """Where the fall would be lost in rounding, a whole step need only flatten the slope and do no harm."""
    is_unseen = newton.decrement <= UNSEEN * check.value_rounding(problem, point.value)
    whole = _whole_step(problem, point, newton.step) if is_unseen else None
    if whole and kernels.inner(whole.gradient, newton.step) >= -WOLFE * newton.decrement:
        return whole
    line = _Line(problem)
    return search_line(line, point, newton.step, newton.decrement, renew=False, short=1) or whole


def _whole_step(problem: Problem, point: Point, step: Array) -> Point | None:
    end = problem.evaluate(point.theta + step)[0]
    return end if end.value <= point.value + check.value_rounding(problem, point.value) else None


def _doubled(problem: Problem, point: Point) -> Point | None:
    """Once every class is on its own side, twice the coefficients square the loss, where Newton crawls."""
    if not (problem.loss.has_classes and point.value < SORTED * problem.null_value):
        return None
    end = problem.evaluate(2 * point.theta)[0]
    return end if end.value < point.value / 3 else None
