"""An optimum at which some rows' means lie on the edge of their range, as when a risk reaches 1.

Newton steps jam against such an edge, so near that rounding decides which side of it a row is on. Moving each
y a little towards the mean of y adds a logarithmic barrier to the loss. This is the interior-point method of
Fiacco and McCormick (1968): it follows the optimum while that share shrinks.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fastglm.design.observations import Observations, Rows
from fastglm.solvers.result import Fit, Settings

SHARES = np.logspace(-1, -10, 10)
TRIAL_ITERATIONS = 25  # in which an optimum inside the range is usually found
ON_THE_WAY = 1e-3  # the tolerance of a fit that is only the next one's start, over its share


def fit_up_to_edge(
    rows: Rows, settings: Settings, fit_to: Callable[[Rows, Settings, Fit | None], Fit], start: Fit | None
) -> Fit:
    """The optimum, wherever it lies. `fit_to` finds one that is inside the range, from a start."""
    fit = fit_to(rows, replace(settings, max_iter=min(settings.max_iter, TRIAL_ITERATIONS)), start)
    if not fit.failure or fit.n_iter >= settings.max_iter:
        return fit
    mean = rows.fold(lambda block: block.weighted_sum(block.y)) / rows.total_weight()
    mean = mean if 0 < mean != 1 else 0.5  # else every y may lie on the edge itself
    inner, n_iter = None, fit.n_iter
    for share in SHARES:
        own = (
            settings if share == SHARES[-1] else replace(settings, tol=max(settings.tol, ON_THE_WAY * share))
        )
        inner = fit_to(rows.map(partial(_moved_inside, mean, share)), own, inner)
        n_iter += inner.n_iter
    assert inner
    return replace(inner, n_iter=n_iter, separating=fit.separating)


def _moved_inside(mean: float, share: float, block: Observations) -> Observations:
    return block.with_targets(block.y + share * (mean - block.y), block.offset)
