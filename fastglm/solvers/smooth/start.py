"""Where Newton's method starts: a warm start, the optimum of a sample, or the model with no columns."""

from dataclasses import replace
from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.smooth.lbfgs import Point, Settings, Solution, minimize
from fastglm.solvers.smooth.preconditioner import Planner


def start(problem: Problem, warm: Array | None) -> tuple[Planner, Point]:
    """The best usable start, with its curvature."""
    if warm is not None:
        planner = Planner(problem, is_near=True)
        if (point := planner.at(warm, True)).value < problem.evaluate(problem.null_start())[0].value:
            return planner, point
    if sampled := _fit_samples(problem):
        planner, point = _from_sample(problem, sampled)
        if point.value < inf:
            return planner, point
    planner, point = _from_null(problem, problem.null_start())
    if point.value == inf and problem.loss.has_domain:
        point = planner.at(_inside_domain(problem), True)
    if point.value == inf:
        raise NotFiniteError(
            f"The loss is not finite at the start: the {problem.loss.link} link gives means that "
            f"{problem.loss.family} does not allow, or y or the offset is too large."
        )
    return planner, point


def _from_null(problem: Problem, null: Array) -> tuple[Planner, Point]:
    planner = Planner(problem, is_near=False)
    point = planner.at(null, True)
    if problem.loss.link == "logit" and point.curvature and not point.curvature.rough:
        # From here Newton's step is a least-squares fit of the labels, which falls short of the log-odds.
        # Discriminant analysis has the same direction, and is longer by 1 / (1 - R²).
        solve = point.curvature.solve
        n_contrasts = problem.n_outputs - 1 or 1
        explained = (
            kernels.inner(point.gradient, solve(point.gradient)) / problem.rows.total_weight() / n_contrasts
        )
        stretch = 1 / (1 - explained) if explained < 0.6 else 2.5
        point.curvature.solve = lambda gradient: solve(gradient) * stretch
    return planner, point


def _from_sample(problem: Problem, sampled: Solution) -> tuple[Planner, Point]:
    """The sample's curvature will do for the first steps, if ours would take all the rows."""
    planner = Planner(problem, is_near=True)
    borrow = planner.estimate.n_rows == problem.rows.n_rows and planner.estimate.order != kernels.DIAGONALS
    point = planner.at(sampled.theta, not borrow)
    if borrow:
        point.curvature = replace(sampled.curvature, rough=True)
    return planner, point


def _fit_samples(problem: Problem) -> Solution | None:
    """Fit ever larger samples of the rows, each only as far as its own noise."""
    size, largest = len(problem.ridge), problem.rows.largest_sample()
    if (
        largest < 500
        or largest < (fewest := max(5 * problem.size, 20 * size, 500))
        or problem.loss.has_domain
    ):
        return None
    counts = [largest]
    while counts[-1] // 8 >= fewest:
        counts.append(counts[-1] // 8)
    samples, solution = [problem.on_sample(count) for count in counts], None
    for sample in reversed(samples):
        count = sample.rows.n_rows
        if problem.loss.link != "identity":
            # A rare column may separate a sample. A weak prior keeps its effect on the predictor moderate.
            prior = np.r_[0, np.minimum(sample.reach[1:], 1e150) ** 2] / (
                1 if problem.loss.link == "log" else 4
            )
            sample.ridge = problem.ridge + prior * sample.rows.total_weight() / count
        planner, point = (
            _from_sample(sample, solution) if solution else _from_null(sample, samples[0].null_start())
        )
        if point.value == inf:
            return None
        planner.polish = inf
        solution = minimize(planner, point, Settings(problem.size / min(count, 1e4) / 20, 30))
        if planner.renewed_at > 1.05 * solution.point.value:  # the next sample may borrow this curvature
            solution.curvature = planner.at(solution.point.theta, True).curvature or solution.curvature
    return solution


def _inside_domain(problem: Problem) -> Array:
    """With no intercept to start from: the coefficients whose predictor is nearest to the best constant."""
    rows = problem.rows.sample(100 * problem.size)
    X = np.nan_to_num(rows.design.dense_rows(0, rows.n_rows), posinf=0, neginf=0)
    return np.r_[0, np.linalg.lstsq(X, np.full(len(X), problem.null_predictor()), rcond=None)[0]]
