"""Local optima under a concave penalty, for which the choice of support matters most.

On one support, the local linear approximation (Zou and Li 2008) converges. Thresholding proposes the next.
"""

from dataclasses import replace

import numpy as np

from fastglm._typing import Array
from fastglm.solvers.proximal.newton import Outcome, ProximalNewton

DAMPINGS = (1, 4, 16)  # multiples of the curvature, which make proposals ever more timid
WORTH_A_MOVE = 100  # goals, by which another support must be better


def search_supports(solver: ProximalNewton, alpha: float, theta: Array) -> Outcome:
    """Converge on the support, let the model propose another, and keep the better."""
    if solver.models.is_exact:
        return solver.solve_exactly(alpha, theta)
    best = solver.solve(alpha, theta, frozen=True)
    for n_iter in range(1, solver.settings.max_iter + 1):
        if not (better := _better_support(solver, alpha, best.theta)):
            return best._replace(n_iter=best.n_iter + n_iter)
        best = better
    return Outcome(best.theta, solver.settings.max_iter, solver.exhausted)


def _better_support(solver: ProximalNewton, alpha: float, theta: Array) -> Outcome | None:
    point, value = solver.penalized(alpha, solver.start(theta, True))
    goal = solver.rule.goal(value)
    precision = solver.rule.precision * goal
    # More curvature has the same minimum as less of the gradient and of the penalty.
    damped = [(replace(point, gradient=point.gradient / d), alpha / d, precision / d) for d in DAMPINGS]
    proposals = [solver.models.minimum(*arguments)[0] for arguments in damped]
    for proposal in proposals:
        if np.array_equal(proposal != 0, theta != 0) or solver.objective(alpha, proposal) > 2 * value:
            continue
        found = solver.solve(alpha, proposal, frozen=True)
        if solver.objective(alpha, found.theta) < value - WORTH_A_MOVE * goal:
            return found
    return None
