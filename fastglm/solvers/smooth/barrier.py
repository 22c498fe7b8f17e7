"""An optimum at which some rows' means lie on the edge of their range, as when a risk reaches 1.

Newton steps jam against such an edge. Moving each y a little towards the mean of y adds a barrier to the
loss, so this is an interior-point method: it follows the optimum while that share shrinks.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fastglm.design.observations import Observations, Rows
from fastglm.families import Loss
from fastglm.solvers.problem import Fit

SHARES = np.logspace(-2, -10, 9)
NEAR = 1e-3  # a row whose variance is this share of a typical one may be held by the edge


def fit_up_to_edge(
    rows: Rows, loss: Loss, fit_to: Callable[[Rows, Fit | None], Fit], start: Fit | None
) -> Fit:
    """The optimum, wherever it lies. `fit_to` finds one that is inside the range, from a start."""
    fit = fit_to(rows, start)
    mean = rows.fold(lambda block: block.weighted_sum(block.y)) / rows.total_weight()
    typical = loss.family.variance(np.array(mean))
    if not typical or rows.fold(partial(_least_variance, loss, fit), min) > NEAR * typical:
        return fit
    inner, n_iter = None, fit.n_iter
    for share in SHARES:
        inner = fit_to(rows.map(partial(_moved_inside, mean, share)), inner)
        n_iter += inner.n_iter
    assert inner
    return replace(inner, n_iter=n_iter, separating=fit.separating)


def _moved_inside(mean: float, share: float, block: Observations) -> Observations:
    return block.with_targets(block.y + share * (mean - block.y), block.offset)


def _least_variance(loss: Loss, fit: Fit, block: Observations) -> float:
    z = block.design.predictor(np.ascontiguousarray(fit.coef), fit.intercept, block.offset)[:, 0]
    counted = True if block.weights is None else block.weights > 0
    return loss.family.variance(loss.terms(block.y, z).mean).min(initial=np.inf, where=counted)
