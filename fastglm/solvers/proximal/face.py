"""Newton's method on the coefficients that are smooth where they stand (Lawson and Hanson 1974).

A Gram matrix loses a direction along which columns differ by under 1e-8 of their length, and sweeps lose it
far sooner. The smooth solver notices a slope there, and turns to QR.
"""

from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from fastglm._typing import Array
from fastglm.design.subsets import selector
from fastglm.penalties import Regularizer
from fastglm.solvers.check import is_within
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.proximal.feasible import as_offset
from fastglm.solvers.proximal.problem import PathPoint, PenalizedProblem
from fastglm.solvers.result import Fit
from fastglm.solvers.smooth.newton import fit_by_newton
from fastglm.solvers.smooth.wide import RowSpaceHessian, is_wide_ridge

SEEN = 0.02  # of the fall along a valley: the least that shows while the other coefficients are held
VANISHING = 1e-70  # a coefficient whose square is near the least that a tangent ridge divides by
MOST_HALVINGS = 30
SINGLE_ROUNDS = 12  # after which each holds twice as many coefficients as the last


def lower_on_face(whole: PenalizedProblem, point: PathPoint) -> PathPoint | None:
    """A point that is lower by more than the check allows, or separated, where a fit may have missed that."""
    may_miss = point.lacks_rank or point.is_swept
    if point.fit.failure:  # at an edge, Newton's method jams too
        may_miss = whole.penalty.is_convex and not whole.loss.has_domain
    if point.fit.separating is not None or not may_miss:
        return None
    loose = whole.valley if point.is_swept else whole.kinkless
    if not (point.is_swept or whole.penalty.is_separable or whole.penalty.bounds):
        loose = np.union1d(loose, whole.penalty.whole_blocks(point.support))  # a norm has no kink away from 0
    if not len(loose):
        return None
    penalty, start = whole.penalty.at(point.alpha), point.moved_to(whole.everything).fit
    try:
        fit, face = _refit(whole, penalty, start, loose)
    except NotFiniteError:  # a face may lie wholly outside the domain of the loss
        return None
    if not face or fit.n_iter == start.n_iter:
        return None
    if fit.separating is not None:  # rows so far down their tails would hide that from the next fit
        return PathPoint(point.alpha, whole.everything, fit)
    value, tol = whole.objective(point, point.alpha), whole.settings.tol
    for _ in range(MOST_HALVINGS if penalty.is_curved else 1):  # a power above 2 outgrows its tangent ridge
        lower = PathPoint(point.alpha, whole.everything, fit)
        fall = value - whole.objective(lower, point.alpha)
        if fall >= 0 or is_within(face, value, -fall, tol):
            break
        fit = replace(fit, coef=(fit.coef + start.coef) / 2, intercept=(fit.intercept + start.intercept) / 2)
    return lower if fall > 0 and not is_within(face, value, fall / SEEN, tol) else None


def _refit(
    whole: PenalizedProblem, penalty: Regularizer, fit: Fit, loose: Array
) -> tuple[Fit, Problem | None]:
    """The optimum in the `loose` columns with the others held, and the last face that was fitted."""
    is_loose, face = np.isin(whole.everything, loose), None
    if penalty.is_curved:  # no ridge is tangent to it at zero
        is_loose &= (abs(fit.coef).max(axis=1) > VANISHING) | (penalty.factor_of_each(len(is_loose)) == 0)
    for n_rounds in count():  # each but the last brings a coefficient to its bound, and late ones several
        if penalty.bounds:
            is_loose &= ~penalty.bounds.holds(fit.coef).any(axis=1)
        if not len(loose := np.flatnonzero(is_loose)):
            break
        rows = whole.rows.map(partial(as_offset, fit.coef * ~is_loose[:, None])).map(selector(loose))
        face = Problem.of(
            rows, whole.loss, penalty.restrict(loose).tangent(fit.coef[loose]), whole.fit_intercept
        )
        hessian = RowSpaceHessian.of(face) if is_wide_ridge(face) else None
        found = fit_by_newton(
            face, whole.settings.after(fit), face.pack(fit.coef[loose], fit.intercept), hessian
        )
        step, wanted = np.zeros_like(fit.coef), fit.coef.copy()
        step[loose], wanted[loose] = found.coef - fit.coef[loose], found.coef
        end = penalty.clip(wanted)
        shares = np.divide(end - fit.coef, step, np.ones_like(step), where=end != wanted)
        n_held = 1 << max(n_rounds - SINGLE_ROUNDS, 0)
        length = np.sort(shares[shares < 1])[:n_held].max(initial=shares.min())
        coef = np.where(shares <= length, end, penalty.clip(fit.coef + length * step))
        intercept = fit.intercept + length * (found.intercept - fit.intercept)
        fit = replace(fit, coef=coef, intercept=intercept, n_iter=fit.n_iter + found.n_iter)
        if not length < 1:
            running = None if found.separating is None else loose[found.separating]
            if running is not None and np.isin(running, penalty.unchecked_columns(coef, coef)).all():
                fit.separating = running
            break
    return fit, face
