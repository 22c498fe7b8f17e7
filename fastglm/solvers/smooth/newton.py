"""Damped Newton's method with the true Hessian at every step: the plain, safe way to a smooth optimum.

It goes on until the check passes. A row far down a tail lets go of a column by one e-fold a step.
"""

from dataclasses import dataclass, replace
from math import inf

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers import check
from fastglm.solvers.check import NewtonStep
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.hessian import Hessian
from fastglm.solvers.smooth.lbfgs import Point, search_line
from fastglm.solvers.smooth.quasi_newton import fit_by_lbfgs
from fastglm.solvers.smooth.separation import Separation, find_separation
from fastglm.solvers.smooth.start import plain_start

FAR_DECREMENT = 1e-4  # of the objective: beyond it, a rough Newton step does as well
LONGEST_TAIL = 800  # steps: more e-folds than a double has
ROUNDING = 1e-13  # of the objective
UNSEEN = 1e4  # a fall, over that rounding, too small for a line search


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


def fit_by_newton(
    problem: Problem, settings: Settings, warm: Array | None = None, hessian: Hessian | None = None
) -> Fit:
    """The optimum, or under separation a point at the infimum. `hessian` may know the design's structure."""
    hessian, theta, tol = hessian or Hessian(), plain_start(problem, warm), settings.tol
    separation: Separation | None = None
    n_iter, n_waits, next_search, is_far = 0, 0, 0, False
    while n_iter < settings.max_iter:
        n_iter += 1
        point = hessian.at(problem, theta, is_far)
        assert point.curvature
        if settings.on_step:
            settings.on_step(point.value)
        step = -point.curvature.solve(point.gradient)
        decrement = -kernels.inner(step, point.gradient)
        newton = NewtonStep(theta, point.value, step, decrement, theta)
        if not point.curvature.rough and check.is_resolved(problem, newton, decrement, tol):
            failure = check.check_step(problem, _excusing(newton, separation), tol)
            may_hide_tail = point.curvature.lacks_rank and not separation
            if (failure and n_waits >= next_search) or (not failure and may_hide_tail):
                separation = find_separation(problem, theta, step, tol, hessian=hessian) or separation
                failure = check.check_step(problem, _excusing(newton, separation), tol)
                next_search = 2 * n_waits + 1
            if not (failure or separation) and hessian.refine(problem, point):
                continue
            if not failure:
                theta = _last_step(problem, point, step) if separation else theta + step
                break
            if (n_waits := n_waits + 1) > LONGEST_TAIL:
                break
        lower = _take_step(problem, point, step, decrement)
        if lower is None and not point.curvature.rough and not hessian.refine(problem, point):
            failure = "no step along its direction lowers the objective"
            break
        is_far = lower is not None and point.value - lower.value > FAR_DECREMENT * lower.value
        theta = lower.theta if lower else theta
    else:
        failure = f"it reached max_iter={settings.max_iter}"
    return Fit(*problem.unpack(theta), n_iter, failure, separation.columns if separation else None)


def _excusing(newton: NewtonStep, separation: Separation | None) -> NewtonStep:
    return newton._replace(excused=separation.direction) if separation else newton


def _take_step(problem: Problem, point: Point, step: Array, decrement: float) -> Point | None:
    """Where the fall would be lost in rounding, a whole step need only do no harm."""
    rounding = ROUNDING * (abs(point.value) + problem.null_value)
    if (
        decrement <= UNSEEN * rounding
        and (whole := problem.evaluate(point.theta + step)[0]).value <= point.value + rounding
    ):
        return whole
    return search_line(_Line(problem), point, step, decrement, False)


def _last_step(problem: Problem, point: Point, step: Array) -> Array:
    """The check has not looked at the separated rows, which the step could bring back."""
    return (
        point.theta + step
        if problem.evaluate(point.theta + step)[0].value <= point.value < inf
        else point.theta
    )
