"""A lower bound on a softmax objective: its minimum once the negligible chances are taken out of their rows.

An L1 penalty can be level along a direction that moves only such chances. Newton's step there is rounding
over almost no curvature, and the check refuses it. Without them, that direction changes no chance at all.
"""

from dataclasses import replace
from functools import partial

from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers import check
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.newton import SLOW, ProximalNewton
from fastglm.solvers.proximal.problem import PathPoint, PenalizedProblem
from fastglm.solvers.proximal.subproblem import SubproblemCache
from fastglm.solvers.rivals import without_rivals

NEGLIGIBLE = 1e-4  # of the goal: a weighted chance
MOST_STEPS = 20  # from an optimum, that of the relaxed problem takes two or three


def with_lower_bound(whole: PenalizedProblem, point: PathPoint) -> PathPoint:
    """A fit that has failed, as one that has passed if the bound closes its gap."""
    penalty, settings, fit = whole.penalty.at(point.alpha), whole.settings, point.fit
    has_stopped = fit.failure not in (None, SLOW) and fit.n_iter < settings.max_iter
    # The bound hides separation, so the null model must have answered for that.
    may_separate = not penalty.alpha or (penalty.bounds and len(penalty.free_columns()))
    if not (has_stopped and whole.loss.n_outputs > 1 and penalty.is_convex) or may_separate:
        return point
    problem, value = whole.smooth_part(whole.everything), whole.objective(point, point.alpha)
    theta = problem.pack(point.on(whole.everything), fit.intercept)
    least = NEGLIGIBLE * check.goal(problem, value, settings.tol)
    rows = problem.rows.map(partial(_without_chances, problem, theta, least))
    relaxed = Problem(rows, problem.spec, problem.quadratic, problem.fit_intercept)
    models = SubproblemCache(relaxed, whole.penalty, 1)
    solver = ProximalNewton(models, replace(settings, max_iter=MOST_STEPS, on_step=None))
    if (lowest := solver.solve(point.alpha, theta)).failure:
        return point
    bound = relaxed.evaluate(lowest.theta)[0].value + penalty.value(solver.coef_of(lowest.theta))
    if check.check_gap(problem, value, value - bound, settings.tol):
        return point
    return replace(point, fit=replace(fit, failure=None), lacks_rank=True)


def _without_chances(problem: Problem, theta: Array, least: float, block: Observations) -> Observations:
    chances = block.design.predictor(*problem.unpack(theta), block.offset, problem.loss.response)
    return without_rivals(block, chances * block.weight_of_each()[:, None] < least)
