"""Newton's method with step halving in the kernels, for tables on which the interpreter would take longer.

A fit passes by the rule of `check.py`, on a Hessian of all its rows. It is separated if a step proves that
(Albert and Anderson 1984). Any other is left unsettled, as is one too large for the kernel's room. Under
any other penalty than a ridge, the steps are proximal Newton's.
"""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.families import LINKS, Loss
from fastglm.penalties import Regularizer
from fastglm.solvers import check
from fastglm.solvers.linalg.cholesky import ALIASED
from fastglm.solvers.result import Fit, Settings

MOST_STEPS = 50  # separation takes about 25
POLISH = 1e-2  # of the largest last step: one more costs a single table little


def is_in_kernel(loss: Loss, penalty: Regularizer, n_columns: int) -> bool:
    if not loss.is_fused or loss.estimates_shape or loss.n_outputs > kernels.MOST_GROUP_COLUMNS:
        return False
    if penalty.is_quadratic:
        return not penalty.fixed
    is_held = (penalty.alpha or not loss.has_flat_tail) and not len(penalty.required_columns(n_columns))
    is_known = penalty.is_convex and penalty.penalty.power_law and not penalty.fixed
    return bool(is_held and is_known) and loss.n_outputs == 1 and n_columns < kernels.MOST_GROUP_COLUMNS


def newton_rule(loss: Loss, settings: Settings, is_mean: bool) -> dict[str, float]:
    """With `is_mean`, the total weight of a table multiplies its ridge."""
    lowest_mean, highest_mean = LINKS[loss.link].bounds
    return {
        "tol": settings.tol,
        "max_iter": min(settings.max_iter, MOST_STEPS),
        "last_step": check.last_step(loss),
        "many_rows": check.MANY_ROWS,
        "kept_curvature": check.KEPT_CURVATURE,
        "safe_move": check.safe_move(loss),
        "held_back": check.HELD_BACK,
        "rounding": check.ROUNDING,
        "aliased": ALIASED,
        "lowest_mean": lowest_mean,
        "highest_mean": highest_mean,
        "is_least_squares": loss.is_least_squares,
        "is_canonical": loss.is_canonical,
        "is_mean": is_mean,
    }


def newton_kernel(
    rows: Observations,
    loss: Loss,
    penalty: Regularizer,
    fit_intercept: bool,
    rule: dict[str, float],
    order: Array | None,
    most_rows: int,
) -> "kernels.GroupNewton":
    """The room in which one thread fits runs of these rows, in this `order`."""
    width = loss.n_outputs
    batch = kernels.Batch(rows.design.matrix, rows.y, rows.weights, rows.offset, None, loss.code, width)
    size = min((1 + rows.n_columns) * width, kernels.MOST_GROUP_COLUMNS)
    factor = kernels.Cholesky(np.zeros((size, size)), np.zeros(size), 0)
    parts = kernels.GroupRows(batch, order, most_rows, fit_intercept), factor, rule
    if penalty.is_quadratic:
        return (kernels.GroupNewton if width == 1 else kernels.GroupSoftmax)(*parts)
    (newton := kernels.GroupProximal(*parts)).penalize(penalty.kernel(rows.n_columns, 1), penalty.alpha)
    return newton


def fit_small(
    rows: Observations, loss: Loss, penalty: Regularizer, fit_intercept: bool, settings: Settings
) -> Fit | None:
    """The optimum, or `None` if the table needs more care."""
    rule = newton_rule(loss, settings, False)
    rule["last_step"] *= POLISH
    coef, intercept = np.zeros((1, 1, rows.n_columns)), np.zeros((1, 1))
    n_iter, outcome = np.zeros((1, 1), np.int32), np.zeros((1, 1), np.int8)
    kernel = newton_kernel(rows, loss, penalty, fit_intercept, rule, None, rows.n_rows)
    kernel.fit(coef[0, 0] + penalty.ridge, np.array([0, rows.n_rows]), coef, intercept, n_iter, outcome)
    if outcome.item() != kernels.CONVERGED:
        return None
    fit = Fit(coef[0].T, intercept[0], n_iter.item())
    if isinstance(kernel, kernels.GroupProximal) and loss.is_least_squares and penalty.alpha:
        fit.gap = kernel.duality_gap() if penalty.has_kinks_at_zero_alone else None
    return fit
