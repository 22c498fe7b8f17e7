"""One fit, or a path, under a penalty that is not a plain ridge: where it starts, and on which columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from math import inf

import numpy as np

from fastglm._typing import Array
from fastglm.solvers.proximal.bridge import fit_bridge, has_open_gap
from fastglm.solvers.proximal.face import lower_on_face
from fastglm.solvers.proximal.interior import fit_interior
from fastglm.solvers.proximal.kkt import gap_from_gradient
from fastglm.solvers.proximal.problem import PathPoint, PenalizedProblem
from fastglm.solvers.proximal.relaxed import with_lower_bound
from fastglm.solvers.proximal.working_set import WorkingSetSolver, fit_on_all
from fastglm.solvers.result import Fit

CONCAVE_STEPS = 12  # alphas on the way from the empty model to one fit under a concave penalty
SAMPLE_SHARE, ROWS_A_COEFFICIENT, FEWEST_SAMPLED = 16, 30, 2000  # a start is fitted to one row in so many
MOST_FACES = 100  # on which a fit goes on by QR
FAR_START = 0.5  # of the objective: a method that took over and left less may try again from there
SAMPLE_TOL, SAMPLE_ITERATIONS = 1e-4, 20


def fit_penalized(problem: PenalizedProblem, start: Fit | None) -> Fit:
    """The optimum at the penalty's own alpha."""
    penalty, near = problem.penalty, None
    if start is not None:
        near = PathPoint(inf, problem.everything, replace(start, coef=penalty.clip(start.coef)))
    alphas = [penalty.alpha]
    if penalty.selects and not (penalty.is_convex or penalty.counts or near or problem.lacks_null):
        # The good local optima lie along the path from the empty model.
        alphas = np.geomspace(max(problem.alpha_max(), penalty.alpha), penalty.alpha, CONCAVE_STEPS).tolist()
    *_, last = trace(problem, alphas, near or _from_sample(problem))
    fit = last.moved_to(problem.everything).fit
    fit.gap = _gap_at_hand(problem, last, fit.coef)
    return fit


def _gap_at_hand(problem: PenalizedProblem, point: PathPoint, coef: Array) -> float | None:
    """The duality gap, if the fit has left all that it takes."""
    penalty, checked = problem.penalty, problem.last_gradient
    if (
        not (point.exact and penalty.has_conjugate and penalty.alpha)
        or penalty.fixed
        or len(problem.required)
    ):
        return None
    if point.columns is problem.everything:
        return gap_from_gradient(penalty, coef, point.exact.value, point.exact.gradient[1:, None])
    if checked and checked[0] is point:
        return gap_from_gradient(penalty, coef, point.exact.value, checked[1])
    return None


def _from_sample(problem: PenalizedProblem) -> PathPoint | None:
    """A start that saves most of the passes, where rows far outnumber the coefficients."""
    rows, loss, penalty = problem.rows, problem.loss, problem.penalty
    count, size = rows.n_rows // SAMPLE_SHARE, (1 + rows.n_columns) * loss.n_outputs
    can_gain = penalty.is_convex and not (loss.is_least_squares or loss.has_domain)
    if not can_gain or count < max(ROWS_A_COEFFICIENT * size, FEWEST_SAMPLED):
        return None
    settings = replace(problem.settings, tol=SAMPLE_TOL, max_iter=SAMPLE_ITERATIONS, on_step=None)
    sample = PenalizedProblem(rows.sample(count), loss, penalty, problem.fit_intercept, settings)
    return next(trace(sample, [penalty.alpha]))


def trace(
    problem: PenalizedProblem, alphas: Sequence[float], start: PathPoint | None = None
) -> Iterator[PathPoint]:
    """The optimum at each alpha, from the largest down."""
    own = problem.penalty.alpha
    if start and problem.objective(start, own) <= problem.objective(problem.null, own):
        return _trace_from(problem, start, alphas)
    penalty = problem.penalty
    if problem.loss.is_least_squares and not len(penalty.free_columns()) and problem.takes_all(len(alphas)):
        return _trace_from(problem, None, alphas)  # the Gram matrix is all that it needs
    null = problem.null
    starts_empty = penalty.selects and len(problem.required) == len(penalty.free_columns())
    if len(alphas) == 1 or not starts_empty or penalty.counts or problem.lacks_null:
        return _trace_from(problem, null, alphas)
    top = problem.alpha_max() * (1 - 1e-12)  # a grid's first alpha may have been rounded down
    empty = [replace(null, alpha=alpha) for alpha in alphas if alpha >= top]
    return chain(empty, _trace_from(problem, replace(null, alpha=top), alphas[len(empty) :]))


def _trace_from(
    problem: PenalizedProblem, start: PathPoint | None, alphas: Sequence[float]
) -> Iterator[PathPoint]:
    """By descent. A method that factors takes over a fit that is slow or fails, if one can."""
    separating = problem.null.fit.separating if problem.loss.has_flat_tail else None
    n_faces = n_spent = 0  # faces that have lowered the fit at the first of the alphas, and its steps so far
    take_over, patience = fit_bridge if problem.penalty.is_bridge else fit_interior, problem.patience
    while alphas:
        for point in map(partial(with_lower_bound, problem), _descend_from(problem, start, alphas)):
            has_failed = point.fit.failure and point.fit.n_iter < problem.settings.max_iter
            is_stuck = problem.patience < inf and (has_failed or has_open_gap(problem, point))
            start = with_lower_bound(problem, take_over(problem, point)) if is_stuck else point
            objective = partial(problem.objective, alpha=point.alpha)
            may_go_on = is_stuck and start.fit.failure and start.fit.n_iter < problem.settings.max_iter
            if may_go_on and (lowest := objective(start := min(point, start, key=objective))) < inf:
                if not 0 < lowest < FAR_START * objective(point):
                    problem.patience = inf  # descent must go on, however slowly
                break
            start.fit.n_iter += n_spent
            start.lacks_rank |= n_faces > 0  # the Gram matrix has lost a direction once already
            if n_faces < MOST_FACES and (lower := lower_on_face(problem, start)):
                start, n_faces, n_spent = lower, n_faces + 1, lower.fit.n_iter
                if lower.fit.separating is not None:
                    separating, n_faces = lower.fit.separating, MOST_FACES
                break
            if separating is not None:
                start.fit.separating = separating  # no alpha holds the free columns
            yield start
            alphas, n_faces, n_spent = alphas[1:], 0, 0
            if is_stuck or problem.patience > patience:
                problem.patience = patience
                break


def _descend_from(
    problem: PenalizedProblem, start: PathPoint | None, alphas: Sequence[float]
) -> Iterable[PathPoint]:
    if not start or problem.takes_all(len(alphas)):
        return fit_on_all(problem, alphas, [start] if start else [])
    is_null = start.fit is problem.null.fit or not len(start.support)
    is_jammed = problem.loss.has_edge and start.fit.failure  # a row on the edge has no slope to score by
    scores = problem.null_scores if is_null or is_jammed else problem.scores([start])[:, 0]
    return WorkingSetSolver(problem, alphas, start, scores)
