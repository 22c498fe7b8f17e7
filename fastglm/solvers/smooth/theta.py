"""The negative binomial's theta, by Brent's method on the slope of the profile likelihood."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.families import Loss
from fastglm.solvers.result import Fit

POISSON_LIKE = 1e12  # the theta of counts that vary no more than Poisson counts do
LARGEST_MEAN = 1e100  # whose square is still a double


def fit_with_theta(rows: Rows, loss: Loss, fit_at: Callable[[Loss, Fit | None], Fit]) -> Fit:
    """Find where the likelihood, with the coefficients refitted by `fit_at`, is level in log(theta)."""

    def refit(theta: float, start: Fit | None) -> Fit:
        shaped = loss.with_shape(theta)
        is_finite = start and start.separating is None  # so far out, the loss would look level
        return replace(fit_at(shaped, start if is_finite else None), loss=shaped)

    def total(term: Callable[[Array, Array], Array], fit: Fit) -> float:
        def of_block(block: Observations) -> float:
            mean = block.design.predictor(fit.coef, fit.intercept, block.offset, loss.response)[:, 0]
            return block.weighted_sum(term(block.y, mean.clip(0, LARGEST_MEAN)))

        return rows.fold(of_block)

    latest = poisson = refit(POISSON_LIKE, None)
    excess = total(lambda y, mean: (y - mean) ** 2 - y, poisson)  # twice the slope in 1 / theta, at 0
    if excess <= 0:
        return poisson

    @cache
    def slope(log_theta: float) -> float:
        nonlocal latest
        t = float(np.exp(log_theta))
        latest = refit(t, latest)
        return t * total(
            lambda y, m: digamma(y + t) - digamma(t) - np.log1p(m / t) + (m - y) / (m + t), latest
        )

    near = np.log(total(lambda y, mean: mean**2, poisson) / excess)  # the method of moments
    stride = 0.5 if slope(near) > 0 else -0.5
    while slope(near + stride) * stride > 0:
        near, stride = near + stride, stride * 1.5
        if abs(near) > np.log(POISSON_LIKE):
            return poisson
    return refit(float(np.exp(brentq(slope, near, near + stride, xtol=1e-8))), latest)
