"""Batch gradient descent as the textbooks have it: from zero, on the raw columns, at a fixed rate."""

from dataclasses import replace
from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.exceptions import DivergenceError
from fastglm.solvers import check
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.hessian import Hessian

LONGEST_HISTORY = 2**23  # numbers; beyond that, only every few steps' coefficients are kept
ROUNDING, OVERSHOOT, LAST_RISE = 1e-9, 1e3, 1.001  # over the first value: the rises that are not divergence


def descend(centred: Problem, learning_rate: float | None, settings: Settings) -> Fit:
    """theta -= learning_rate * gradient of the mean loss. With `tol=0`, take all `max_iter` steps."""
    raw = replace(centred.spec, centre=np.zeros_like(centred.spec.centre))
    problem = Problem(centred.rows, raw, centred.quadratic, centred.fit_intercept)
    total_weight, point = problem.rows.total_weight(), problem.evaluate(np.zeros(problem.size))[0]
    if point.value == inf:
        raise NotFiniteError(
            f"Gradient descent starts from zero, where the loss of {problem.loss.family} is not finite."
        )
    rate = learning_rate or _safe_rate(problem)
    values, thetas = [point.value], []
    stride, next_check, converged = 1 + settings.max_iter * problem.size // LONGEST_HISTORY, 0, False
    for step in range(1, settings.max_iter + 1):
        theta = point.theta.copy()
        kernels.add_multiple(theta, -rate / total_weight, point.gradient)
        point = problem.evaluate(theta)[0]
        # A quadratic that rises once rises for ever. Another loss may overshoot and recover.
        ceiling = (
            values[-1] + ROUNDING * values[0] if problem.loss.is_least_squares else OVERSHOOT * values[0]
        )
        if point.value > ceiling or (step == settings.max_iter and point.value > LAST_RISE * values[0]):
            raise DivergenceError(
                f"Gradient descent diverged at step {step} with learning_rate={rate:g}. A rate of "
                f"{min(_safe_rate(problem), rate / 2):.2g} or less is safe; scaled columns allow more."
            )
        values.append(point.value)
        if step % stride == 0:
            thetas.append(theta)
        if settings.on_step:
            settings.on_step(point.value)
        goal = settings.tol * (point.value + settings.tol * values[0])
        if step >= next_check and values[-2] - point.value <= goal and settings.tol:
            next_check = step + step // 10
            if converged := _is_optimum(centred, centred.pack(*problem.unpack(theta)), settings.tol):
                break
    failure = None if converged else f"gradient descent reached max_iter={settings.max_iter}"
    history = np.array(values[1:]) / total_weight, np.array(thetas).reshape(len(thetas), problem.size)
    return Fit(*problem.unpack(point.theta), step, failure, history=history)


def _safe_rate(problem: Problem) -> float:
    """One over the trace of the mean Hessian, which is at least its largest eigenvalue."""
    starts = np.zeros(problem.size), problem.null_start()
    traces = [problem.evaluate(theta, kernels.DIAGONAL)[1][problem.n_groups :].sum() for theta in starts]
    return problem.rows.total_weight() / (max(traces) + problem.quadratic.diagonal.max())


def _is_optimum(problem: Problem, theta: Array, tol: float) -> bool:
    """By the one check. A small fall in value alone may only mean that the rate is small."""
    point = Hessian().at(problem, theta)
    assert point.curvature
    step = -point.curvature.solve(point.gradient)
    newton = check.NewtonStep(theta, point.value, step, -kernels.inner(step, point.gradient), theta)
    # The step is not taken, so the decrement itself must meet the goal.
    return check.is_resolved(problem, newton, newton.decrement, tol) and not check.check_step(
        problem, newton, tol
    )
