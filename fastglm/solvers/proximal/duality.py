"""The duality gap of least squares with the elastic net: a bound on the distance to its minimum."""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers.problem import Fit
from fastglm.solvers.proximal.kkt import Columnwise, PathPoint
from fastglm.solvers.proximal.problem import Screen
from fastglm.solvers.proximal.summed_rows import SummedRows
from fastglm.solvers.smooth.preconditioner import CHEAP


def summed_once(screen: Screen) -> Screen:
    """The screen, with its Gram matrix in hand if the fit needs all of it. The gap then takes no pass."""
    rows = screen.rows
    is_costly = isinstance(rows, Observations) and rows.pass_cost(1, kernels.GRADIENT) > CHEAP
    if not (is_costly and screen.penalty.strength and screen.takes_all(1)):
        return screen
    rows = SummedRows.of(screen.problem(screen.everything))
    return Screen(rows, screen.loss, screen.penalty, screen.fit_intercept, screen.settings)


def duality_gap(whole: Columnwise, fit: Fit) -> float:
    penalty, w = whole.penalty, fit.coef[:, 0]
    loss, gradient = _loss_and_gradient(whole, fit)
    gradient = gradient + penalty.ridge * w
    if not penalty.strength:  # strong convexity bounds the gap
        gradient[(w == 0) & (gradient > 0) & penalty.positive] = 0
        return float(np.sum(gradient**2 / np.where(penalty.ridge, penalty.ridge, np.inf))) / 2
    # The ridge part counts as extra rows, and the dual point is the residual, shrunk until it is feasible.
    ridge_part = float(np.sum(penalty.ridge * w**2)) / 2
    highest_level = penalty.entry_strength(gradient[:, None, None].copy(), None).max()
    shrink = penalty.strength / max(highest_level, penalty.strength)
    gap = (loss + ridge_part) * (1 - shrink) ** 2 + penalty.value(fit.coef) - ridge_part
    return max(gap + shrink * kernels.inner(np.ascontiguousarray(w), gradient), 0.0)


def _loss_and_gradient(whole: Columnwise, fit: Fit) -> tuple[float, Array]:
    sparse, is_summed = (
        PathPoint(whole.penalty.alpha, whole.everything, fit),
        isinstance(whole.rows, SummedRows),
    )
    if not is_summed and len(support := sparse.support) < whole.rows.n_columns / 8:
        sparse = sparse.moved_to(support)
    problem = whole.problem(sparse.columns)
    theta = problem.pack(sparse.fit.coef, fit.intercept)
    point = problem.evaluate(theta, kernels.SHARED if is_summed else kernels.GRADIENT)[0]
    if sparse.columns is whole.everything:
        return point.value, point.gradient[1:]
    return point.value, whole.gradients([sparse], problem.rows).ravel()
