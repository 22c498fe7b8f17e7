"""The way back for rows that a step, or a warm start, has stranded on a plateau of their loss.

A loss that is not convex can level off as a mean leaves its y, as the inverse Gaussian's does. Far out there
the slope is lost in rounding, so the point passes for an optimum, or for separation.
"""

from functools import partial
from math import inf

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.families.links import LINKS
from fastglm.penalties import Regularizer
from fastglm.solvers import check
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit
from fastglm.solvers.smooth.separation import TAKES_PART, Tails

# The least distance of a plateau from the predictor of y: under a log or logit link, and under any other.
EXPONENTIAL_DEPTH, DEPTH = 12, 1


def may_strand_rows(problem: Problem, fit: Fit) -> bool:
    """Whether any row lies so far from its y that it could be on a plateau."""
    theta = problem.pack(fit.coef, fit.intercept)
    deepest = problem.rows.fold(lambda block: abs(_depths(problem, theta, block)).max(initial=0), max)
    return bool(deepest >= (EXPONENTIAL_DEPTH if problem.loss.has_exponential_tail else DEPTH))


def way_back(problem: Problem, penalty: Regularizer, fit: Fit, tol: float) -> Fit | None:
    """A lower point that differs only in rows on a plateau, if there is one.

    They go back together until the first meets its y, as in the ratio test of the simplex method.
    `problem` has the loss and the squared part of the `penalty`.
    """
    if not may_strand_rows(problem, fit):
        return None
    theta = problem.pack(fit.coef, fit.intercept)
    tails = Tails.at(problem, theta, tol, penalty.unchecked_columns(fit.coef, fit.coef))
    if not (tails and (found := tails.projected(theta))):
        return None
    length = problem.rows.fold(partial(_first_return, tails, found.part, TAKES_PART * found.scale), min)
    if length == inf:
        return None
    coef, intercept = problem.unpack(theta - length * found.part)
    coef = penalty.clip(coef)
    before, after = (problem.evaluate(point)[0].value for point in (theta, problem.pack(coef, intercept)))
    return Fit(coef, intercept, n_iter=1) if after < before - check.value_rounding(problem, before) else None


def _depths(problem: Problem, theta: Array, block: Observations) -> Array:
    """Each row's predictor less that of its y, or 0 if no mean reaches that y."""
    z = block.design.predictor(*problem.unpack(theta), block.offset)[:, 0]
    with np.errstate(all="ignore"):
        depths = z - LINKS[problem.loss.link].predictor(block.y)
    return np.where(np.isfinite(depths), depths, 0)


def _first_return(tails: Tails, direction: Array, least_move: float, block: Observations) -> float:
    """The shortest step against `direction` that brings the mean of a row in a tail to its y."""
    sides, moves = tails.sides(block)[:, 0], tails.moves(direction, block)[:, 0]
    depths = _depths(tails.problem, tails.theta, block)
    returns = (sides * moves > least_move) & (sides * depths > 0)
    return float((depths[returns] / moves[returns]).min(initial=inf))
