"""Where Newton's method starts, for a family whose loss has a flat tail.

From the null model, a step would overshoot at every level with large counts, and then crawl back.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.families import Loss
from fastglm.families.links import LINKS
from fastglm.solvers.effects.levels import Levels
from fastglm.solvers.problem import Problem

MOST_MATCHED = 4  # factors, each of which takes a pass
NO_BASE = 1e-10  # of the total of y: what rounding may leave to a base that has no rows


def start_from_y(problem: Problem, levels: Levels, solve: Callable[[Problem, Array], Array]) -> Array | None:
    """The first step of reweighted least squares, from means halfway between each y and their mean.

    `solve` divides a gradient by the Hessian of a least-squares problem.
    """
    rows, loss = problem.rows, problem.loss
    if not loss.has_flat_tail or loss.has_domain or problem.n_outputs > 1:
        return None
    mean = rows.fold(lambda block: block.weighted_sum(block.y)) / rows.total_weight()
    spec, working = replace(problem.spec, loss=Loss.named("gaussian")), partial(_working_rows, loss, mean)
    squares = Problem(rows.map(working), spec, problem.quadratic, problem.fit_intercept)
    point = squares.evaluate(np.zeros(squares.size))[0]
    if point.value == inf:
        return None
    theta, is_poisson = -solve(squares, point.gradient), loss.is_multiplicative and loss.is_canonical
    return _match_totals(problem, theta, levels.factors[:MOST_MATCHED][::-1]) if is_poisson else theta


def _working_rows(loss: Loss, mean: float, block: Observations) -> Observations:
    link = LINKS[loss.link]
    with np.errstate(all="ignore"):  # the caller judges a sum that is not finite
        terms = loss.terms(block.y, z := link.predictor((block.y.clip(*link.bounds) + mean) / 2))
        z -= terms.slope / terms.expected
    return Observations(
        block.design, z, terms.expected * (1.0 if block.weights is None else block.weights), block.offset
    )


def _match_totals(problem: Problem, theta: Array, factors: list[range]) -> Array:
    """Scale each level's Poisson means to its total of y, a factor after another (Deming and Stephan 1940).

    Newton's method would take a Hessian for each e-fold that a level is off by.
    """
    totals = problem.rows.fold(_totals_of_y)
    for own in (slice(run.start, run.stop) for run in factors):
        excess, ridge = problem.evaluate(theta)[0].gradient, problem.quadratic.strengths[own]
        theta = theta.copy()
        theta[own] -= _log_ratio(excess[own], totals[own] + ridge)
        if problem.fit_intercept and not ridge.any():  # the base level moves with the intercept
            base = totals[0] - totals[own].sum()
            shift = _log_ratio(excess[0] - excess[own].sum(), base * (base > NO_BASE * totals[0]))
            theta[0] -= shift
            theta[own] += shift
    return theta


def _totals_of_y(block: Observations) -> Array:
    y = block.y * (1.0 if block.weights is None else block.weights)
    return np.append(y.sum(), block.design.transposed_product(y[:, None]))


def _log_ratio(excess: Array, totals: Array) -> Array:
    with np.errstate(all="ignore"):
        ratio = np.log1p(excess / totals)
    return np.where(np.isfinite(ratio), ratio, 0)
