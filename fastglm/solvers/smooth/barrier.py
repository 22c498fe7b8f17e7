"""An optimum at which some rows' means lie on the edge of their range, as when a risk reaches 1.

Newton steps jam against such an edge, so near that rounding decides which side of it a row is on. Moving each
y a little towards the mean of y adds a logarithmic barrier to the loss. This is the interior-point method of
Fiacco and McCormick (1968): it follows the optimum while that share shrinks.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf

import numpy as np

from fastglm.design.observations import Observations, Rows
from fastglm.penalties import Regularizer
from fastglm.solvers import check
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.separation import Tails

SHARES = np.logspace(-1, -13, 13)  # below which a row's distance from the edge would be rounding
SURE_SHARE = 1e-9  # below which a fit that fails leaves the one before it standing
TRIAL_ITERATIONS = 25  # in which an optimum inside the range is usually found
UNEVEN = 100  # gaps: the loss that it can leave to a separated row that lies near the others
ON_THE_WAY = 1e-3  # the tolerance of a fit that is only the next one's start, over its share


def fit_up_to_edge(
    problem: Problem,
    penalty: Regularizer,
    settings: Settings,
    fit_to: Callable[[Rows, Settings, Fit | None], Fit],
    start: Fit | None,
) -> Fit:
    """The optimum, wherever it lies. `fit_to` finds one that is inside the range, from a start.

    `problem` has the loss and the squared part of the `penalty`.
    """
    trial = fit_to(problem.rows, replace(settings, max_iter=min(settings.max_iter, TRIAL_ITERATIONS)), start)
    if not trial.failure or trial.n_iter >= settings.max_iter:
        return trial
    fit, gap = _follow_barrier(problem, settings, fit_to)
    free = penalty.unchecked_columns(fit.coef, fit.coef)
    tails = Tails.at(problem, problem.pack(fit.coef, fit.intercept), settings.tol, free, slack=UNEVEN * gap)
    separation = tails.separation() if tails else None  # which the barrier has kept finite
    return replace(
        fit, n_iter=trial.n_iter + fit.n_iter, separating=separation.columns if separation else None
    )


def _follow_barrier(problem: Problem, settings: Settings, fit_to: Callable[..., Fit]) -> tuple[Fit, float]:
    """The last fit, and its duality gap."""
    rows, weight = problem.rows, problem.rows.total_weight()
    mean = rows.fold(lambda block: block.weighted_sum(block.y)) / weight
    mean = mean if 0 < mean != 1 else 0.5  # else every y may lie on the edge itself
    # The duality gap over the share: the weight of the barrier, summed over the rows.
    gap = weight * (1 - mean if problem.loss.has_classes else mean)
    fit, value, fall, n_iter = None, inf, inf, 0
    for share in SHARES:
        is_last = share == SHARES[-1] or check.is_within(problem, value, share * gap, settings.tol)
        tol = settings.tol if is_last else max(settings.tol, ON_THE_WAY * share)
        inner = fit_to(rows.map(partial(_moved_inside, mean, share)), replace(settings, tol=tol), fit)
        new_value = problem.evaluate(problem.pack(inner.coef, inner.intercept))[0].value
        n_iter += inner.n_iter
        # The gap falls tenfold with the share, so the last fit is a ninth of its own fall above the minimum.
        left = fall / 9
        if fit and not fit.failure and (inner.failure or new_value == inf):
            if share < SURE_SHARE or check.is_within(problem, value, left, settings.tol):
                break  # rounding has come early, as it does for rows of great weight
            excess = abs(new_value - (value - left))
            if new_value < value and check.is_within(problem, new_value, excess, settings.tol):
                inner, is_last = replace(inner, failure=None), True  # it stalled, but at that minimum
        fit, value, fall = inner, new_value, abs(value - new_value)
        if is_last:
            break
    assert fit
    return replace(fit, n_iter=n_iter), share * gap


def _moved_inside(mean: float, share: float, block: Observations) -> Observations:
    return block.with_targets(block.y + share * (mean - block.y), block.offset)
