"""The fast route for a smooth problem: L-BFGS from the optimum of a sample, preconditioned by a Hessian.

Samples of growing size give the start, each fitted only as far as its own noise (Byrd, Chin, Nocedal and
Wu 2012).
"""

from dataclasses import replace
from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers import check, costs
from fastglm.solvers.check import NewtonStep
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.lbfgs import Point, Solution, minimize
from fastglm.solvers.smooth.preconditioner import POLISH, Preconditioner
from fastglm.solvers.smooth.start import inside_domain

PATIENCE, HESSIANS = 100, 10  # iterations, and as many more as would pay for factoring so many Hessians
MOST_ITERATIONS = 1500  # after which conjugate gradients do better
MOST_UNPENALISED = 120  # the same for a classifier with no ridge, whose rare columns need damping
SHORTER = 20  # a second try's last step, beside the first
SAMPLE_GROWTH, SMALLEST_SAMPLE = 8, 500
ROWS_A_COEFFICIENT, ROWS_A_COLUMN = 5, 20  # the fewest in a sample
SAMPLE_ITERATIONS = 30
NOISE_SHARE = 0.05  # of a sample's own error, which is its coefficients over its rows
STALE = 1.05  # the objective at a sample's last Hessian, over that at its optimum
MOST_EXPLAINED = 0.6  # the R² beyond which the first step grows no longer
LARGEST_REACH = 1e150  # whose square is a double


def fit_by_lbfgs(problem: Problem, settings: Settings, warm: Array | None = None) -> Fit:
    """The optimum if the check passes, and else a start for Newton's method."""
    preconditioner, point = _start(problem, warm)
    side = min(problem.rows.n_rows * problem.n_outputs, problem.size)
    patience = PATIENCE + HESSIANS * costs.cholesky(side) / costs.iteration(problem.pass_cost(), problem.size)
    may_separate = problem.loss.has_classes and not problem.quadratic.strengths.any()
    most = min(settings.max_iter, patience, MOST_UNPENALISED if may_separate else MOST_ITERATIONS)
    settings = replace(settings, max_iter=int(most))
    solution = minimize(preconditioner, point, settings)
    fit = _checked(preconditioner, solution, settings.tol)
    if fit.failure and fit.is_full_rank and not solution.point.curvature and fit.n_iter < settings.max_iter:
        # Its Hessian is too stale to vouch for so long a step. Another step costs less than a new one.
        solution.point.curvature, preconditioner.last_step = (
            solution.curvature,
            preconditioner.last_step / SHORTER,
        )
        n_iter, solution = fit.n_iter - 1, minimize(preconditioner, solution.point, settings.after(fit))
        fit = _checked(preconditioner, solution, settings.tol)
        fit.n_iter += n_iter
    return fit


def _checked(preconditioner: Preconditioner, solution: Solution, tol: float) -> Fit:
    problem, point, curvature = preconditioner.problem, solution.point, solution.curvature
    if solution.failure:
        return Fit(*problem.unpack(point.theta), solution.n_iter, solution.failure)
    has_hessian = not (curvature.rough or curvature.lacks_rank)
    gap = preconditioner.decrement_bound(point) / 2
    # A ridge may bound the gap, which saves the probe.
    is_bounded = gap <= tol * preconditioner.goal_share * point.value and preconditioner.polish >= POLISH
    if is_bounded or not has_hessian:
        failure = check.check_gap(problem, point.value, gap, tol)
        return Fit(*problem.unpack(point.theta), solution.n_iter, failure)
    assert curvature.anchor is not None
    # The last steps' corrections may stem from a far-out row, so the Hessian's own step is the evidence.
    step = solution.step if curvature.anchor is point.theta else -curvature.solve(point.gradient)
    decrement = -kernels.inner(step, point.gradient)
    if curvature.is_lost_along(step, decrement):
        return Fit(*problem.unpack(point.theta), solution.n_iter, "its Hessian is lost in rounding")
    newton = NewtonStep(point.theta, point.value, step, decrement, curvature.anchor, curvature.sample)
    failure = check.check_step(problem, newton, tol)
    if curvature.sample and not failure:
        failure = check.check_leap(problem, point, solution.step, tol)
    theta = point.theta if failure else problem.centred(solution.theta)
    return Fit(*problem.unpack(theta), solution.n_iter, failure, is_full_rank=True)


def _start(problem: Problem, warm: Array | None) -> tuple[Preconditioner, Point]:
    """The first of a warm start, a sample's optimum and the null model that is no worse than the last."""
    if warm is not None:
        preconditioner = Preconditioner(problem, is_near=True)
        if _beats_null(problem, point := preconditioner.at(warm, True)):
            return preconditioner, point
    if sampled := fit_samples(problem):
        preconditioner, point = _from_sample(problem, sampled)
        if _beats_null(problem, point, sampled.point.value):
            return preconditioner, point
    preconditioner, point = _from_null(problem, problem.null_start())
    return preconditioner, point if point.value < inf else preconditioner.at(inside_domain(problem), True)


def _from_null(problem: Problem, null: Array) -> tuple[Preconditioner, Point]:
    """From here Newton's step is a least-squares fit of the labels, which falls short of the log-odds.

    Discriminant analysis has the same direction, and is longer by 1 / (1 - R²).
    """
    preconditioner = Preconditioner(problem, is_near=False)
    point = preconditioner.at(null, True)
    if problem.loss.is_logistic and point.curvature and not point.curvature.rough:
        solve, n_contrasts = point.curvature.solve, problem.n_outputs - 1 or 1
        explained = kernels.inner(point.gradient, solve(point.gradient)) / problem.rows.total_weight()
        stretch = 1 / (1 - min(explained / n_contrasts, MOST_EXPLAINED))
        point.curvature.solve = lambda gradient: solve(gradient) * stretch
    return preconditioner, point


def _beats_null(problem: Problem, point: Point, expected: float = 0.0) -> bool:
    """A value about as low as a sample's optimum, or its null model, saves the pass that would tell."""
    if problem.rows.n_rows > SMALLEST_SAMPLE:
        value = point.value / STALE
        if value <= expected or value <= problem.null_value:
            return True
    return point.value < problem.evaluate(problem.null_start())[0].value


def _from_sample(problem: Problem, sampled: Solution) -> tuple[Preconditioner, Point]:
    """The sample's curvature will do for the first steps, if ours would take all the rows."""
    preconditioner = Preconditioner(problem, is_near=True)
    order, n_rows, _ = preconditioner.estimate
    borrows = n_rows == problem.rows.n_rows and order != kernels.DIAGONALS
    point = preconditioner.at(sampled.theta, not borrows)
    if borrows:
        point.curvature = replace(sampled.curvature, rough=True)
    return preconditioner, point


def fit_samples(problem: Problem) -> Solution | None:
    """About the optimum of the largest sample, or `None` if the rows are too few for one."""
    if (largest := problem.rows.largest_sample()) < SMALLEST_SAMPLE or problem.loss.has_domain:
        return None
    fewest = max(ROWS_A_COEFFICIENT * problem.size, ROWS_A_COLUMN * problem.n_groups, SMALLEST_SAMPLE)
    samples, solution = [], None
    while largest >= fewest:
        samples.append(problem.on_sample(largest))
        largest //= SAMPLE_GROWTH
    for sample in map(_with_weak_prior, reversed(samples)):
        if solution:
            preconditioner, point = _from_sample(sample, solution)
        if not solution or not _beats_null(sample, point, solution.point.value):
            preconditioner, point = _from_null(sample, samples[0].null_start())
        if point.value == inf:
            return None
        preconditioner.polish, preconditioner.last_step = inf, check.LAST_NEWTON_STEP
        noise = problem.size / min(sample.rows.n_rows, check.MANY_ROWS)
        solution = minimize(preconditioner, point, Settings(NOISE_SHARE * noise, SAMPLE_ITERATIONS))
        if preconditioner.renewed_at > STALE * solution.point.value:  # the next sample may borrow it
            solution.curvature = preconditioner.at(solution.point.theta, True).curvature or solution.curvature
    return solution


def _with_weak_prior(sample: Problem) -> Problem:
    """A rare column may separate a sample. The prior keeps its effect on the predictor moderate."""
    if (variance := sample.loss.predictor_variance) < inf:
        precisions = np.r_[0, np.minimum(sample.reach[1:], LARGEST_REACH) ** 2] / variance
        sample.quadratic = sample.quadratic.plus(precisions * sample.rows.total_weight() / sample.rows.n_rows)
    return sample
