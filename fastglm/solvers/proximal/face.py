"""Newton's method on the coefficients that are smooth where they stand (Lawson and Hanson 1974).

A Gram matrix loses a direction along which columns differ by under 1e-8 of their length, and sweeps lose it
far sooner. The smooth solver notices a slope there, and turns to QR.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fastglm.design.subsets import selector
from fastglm.solvers.check import is_within
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.feasible import as_offset
from fastglm.solvers.proximal.problem import PathPoint, PenalizedProblem
from fastglm.solvers.smooth.newton import fit_by_newton

SEEN = 0.02  # of the fall along a valley: the least that shows while the other coefficients are held


def lower_on_face(whole: PenalizedProblem, point: PathPoint) -> PathPoint | None:
    """A point that is lower than a fit which has passed the check, by more than the check allows."""
    if point.fit.failure or point.fit.separating is not None or not (point.lacks_rank or point.is_swept):
        return None
    penalty = whole.penalty.at(point.alpha)
    loose = whole.valley if point.is_swept else whole.kinkless
    if not len(loose):
        return None
    fit, is_loose = point.moved_to(whole.everything).fit, np.isin(whole.everything, loose)
    while True:  # each round but the last brings a coefficient to its bound
        if penalty.bounds:
            is_loose &= ~penalty.bounds.holds(fit.coef).any(axis=1)
        if not len(loose := np.flatnonzero(is_loose)):
            break
        rows = whole.rows.map(partial(as_offset, fit.coef * ~is_loose[:, None])).map(selector(loose))
        face = Problem.of(
            rows, whole.loss, penalty.restrict(loose).quadratic(len(loose)), whole.fit_intercept
        )
        found = fit_by_newton(face, whole.settings.after(fit), face.pack(fit.coef[loose], fit.intercept))
        step, wanted = np.zeros_like(fit.coef), fit.coef.copy()
        step[loose], wanted[loose] = found.coef - fit.coef[loose], found.coef
        end = penalty.clip(wanted)
        shares = np.divide(end - fit.coef, step, np.ones_like(step), where=end != wanted)
        length = shares.min()
        coef = np.where(shares == length, end, penalty.clip(fit.coef + length * step))
        intercept = fit.intercept + length * (found.intercept - fit.intercept)
        fit = replace(fit, coef=coef, intercept=intercept, n_iter=fit.n_iter + found.n_iter)
        if not length < 1:
            break
    if fit.n_iter == point.fit.n_iter:
        return None
    lower, value = PathPoint(point.alpha, whole.everything, fit), whole.objective(point, point.alpha)
    fall = value - whole.objective(lower, point.alpha)
    return lower if fall > 0 and not is_within(face, value, fall / SEEN, whole.settings.tol) else None
