"""Newton's method with step halving in the kernels, for tables on which the interpreter would take longer.

A fit passes by the rule of `check.py`, on a Hessian of all its rows. It is separated if a step proves that
(Albert and Anderson 1984). Any other is left unsettled, as is one too large for the kernel's room.
"""

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.families import LINKS, Loss
from fastglm.solvers import check
from fastglm.solvers.linalg.cholesky import ALIASED
from fastglm.solvers.result import Fit, Settings

MOST_STEPS = 50  # separation takes about 25
POLISH = 1e-2  # of the largest last step: one more costs a single table little


def is_in_kernel(loss: Loss) -> bool:
    return loss.is_fused and loss.n_outputs == 1 and not loss.estimates_shape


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
    newton = kernels.GroupNewton if width == 1 else kernels.GroupSoftmax
    return newton(kernels.GroupRows(batch, order, most_rows, fit_intercept), factor, rule)


def fit_small(
    rows: Observations, loss: Loss, ridge: Array | float, fit_intercept: bool, settings: Settings
) -> Fit | None:
    """The optimum, or `None` if the table needs more care."""
    rule = newton_rule(loss, settings, False)
    rule["last_step"] *= POLISH
    coef, intercept = np.zeros((1, 1, rows.n_columns)), np.zeros((1, 1))
    n_iter, outcome = np.zeros((1, 1), np.int32), np.zeros((1, 1), np.int8)
    kernel = newton_kernel(rows, loss, fit_intercept, rule, None, rows.n_rows)
    kernel.fit(coef[0, 0] + ridge, np.array([0, rows.n_rows]), coef, intercept, n_iter, outcome)
    return Fit(coef[0].T, intercept[0], n_iter.item()) if outcome.item() == kernels.CONVERGED else None
