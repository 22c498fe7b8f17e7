"""Local optima under a concave penalty, for which the choice of support matters most."""

from dataclasses import replace

import numpy as np

from fastglm._typing import Array
from fastglm.penalties import Penalty
from fastglm.solvers.proximal.newton import Outcome, ProximalNewton

DAMPINGS = (1, 4, 16)  # multiples of the curvature, which make proposals ever more timid


def search_supports(solver: ProximalNewton, penalty: Penalty, theta: Array) -> Outcome:
    """Converge on the support, let the model propose another, and keep the better."""
    if solver.models.is_exact:
        (theta,), (ending,) = solver.solve_exactly(penalty, [penalty.alpha], theta)
        return Outcome(theta, *ending)
    best = solver.solve(penalty, theta, frozen=True)
    for n_iter in range(1, solver.settings.max_iter + 1):
        if not (better := _better_support(solver, penalty, best.theta)):
            return best._replace(n_iter=best.n_iter + n_iter)
        best = better
    return Outcome(best.theta, solver.settings.max_iter, solver.exhausted)


def _better_support(solver: ProximalNewton, penalty: Penalty, theta: Array) -> Outcome | None:
    point, value = solver.penalized(penalty, solver.start(theta, True))
    goal = solver.rule.goal(value)
    # More curvature has the same minimum as less of the gradient and of the penalty.
    damped = [
        (replace(point, gradient=point.gradient / d), penalty.times(1 / d), 1e-4 * goal / d) for d in DAMPINGS
    ]
    proposals = [solver.models.minimum(*arguments)[0] for arguments in damped]
    for proposal in proposals:
        if np.array_equal(proposal != 0, theta != 0) or solver.objective(penalty, proposal) > 2 * value:
            continue
        found = solver.solve(penalty, proposal, frozen=True)
        if solver.objective(penalty, found.theta) < value - 100 * goal:
            return found
    return None
