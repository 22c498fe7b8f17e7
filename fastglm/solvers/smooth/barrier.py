"""An optimum at which some rows' means lie on the edge of their range, as when a risk reaches 1.

Newton steps jam against such an edge, so near that rounding decides which side of it a row is on. Moving each
y a little towards the mean of y adds a logarithmic barrier to the loss. This is the interior-point method of
Fiacco and McCormick (1968): it follows the optimum while that share shrinks.
"""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.families import Loss
from fastglm.penalties import Regularizer
from fastglm.solvers import check
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.lbfgs import AT_EDGE
from fastglm.solvers.smooth.separation import Tails
from fastglm.solvers.smooth.start import plain_start

SHARES = np.logspace(-1, -13, 13)  # below which a move of y would be rounding
# The shares from which the path may end early: at a fit that fails, and where rounding leaves no more room.
SURE_SHARE, CRAMPED_SHARE = 2e-8, 2e-6
# Shares of the way by which a fit may be drawn back from the edge: to the last fit, and to the null model.
TO_LAST, TO_NULL = np.logspace(-6, -0.125, 48), np.logspace(-16, -4, 97)
NEXT_ROOM = 10  # roundings between the rows and the edge, without which the next fit would jam
PROBES = 4  # sums that measure the terms of a predictor
ROUNDING, MOST_TERMS = np.finfo(float).eps, 80  # of a sum, beside its terms; it grows as their number's root
TRIAL_ITERATIONS = 25  # in which an optimum inside the range is usually found
UNEVEN = 100  # gaps: the loss that it can leave to a separated row that lies near the others
TINY_Y = 1e-12  # of the mean of y
TAIL_SHARE = 1e-3  # of a move away from a tail, which only has to keep separated rows finite
ON_THE_WAY = 1e-3  # the tolerance of a fit that is only the next one's start, over its share


def may_reach_edge(rows: Rows, loss: Loss) -> bool:
    """A gamma mean never reaches 0, but it may follow a tiny y to within the rounding of its predictor."""
    if loss.has_edge or not (loss.has_domain and loss.link == "identity"):
        return loss.has_edge
    return rows.fold(lambda block: block.counted().y.min(initial=inf), min) < TINY_Y * inner_mean(rows)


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
    barrier, n_tried = Barrier(problem, penalty, settings, fit_to), 0
    with suppress(NotFiniteError):  # as from a row right on the edge. Any other cause stops the barrier too.
        n_tried = (trial := fit_to(problem.rows, _brief(settings), start)).n_iter
        is_inside = not trial.failure and (
            problem.loss.has_edge or barrier.is_clear_of_edge(trial, NEXT_ROOM)
        )
        if is_inside or n_tried >= settings.max_iter:
            return trial
    fit, gap = barrier.follow()
    free = penalty.unchecked_columns(fit.coef, fit.coef)
    tails = Tails.at(problem, problem.pack(fit.coef, fit.intercept), settings.tol, free, slack=UNEVEN * gap)
    separation = tails.separation() if tails else None  # which the barrier has kept finite
    return replace(fit, n_iter=n_tried + fit.n_iter, separating=separation.columns if separation else None)


def _brief(settings: Settings) -> Settings:
    """For a fit that is likely to jam."""
    return replace(settings, max_iter=min(settings.max_iter, TRIAL_ITERATIONS))


class Stage(NamedTuple):
    """A point near the central path, with its objective under the true y."""

    share: float
    fit: Fit
    value: float


@dataclass
class Barrier:
    """The central path is nearly straight, so two of its points predict the next."""

    problem: Problem
    penalty: Regularizer
    settings: Settings
    fit_to: Callable[[Rows, Settings, Fit | None], Fit]

    def follow(self) -> tuple[Fit, float]:
        """The last fit, and its duality gap."""
        problem, tol, n_iter = self.problem, self.settings.tol, 0
        # The duality gap over the share: at least the weight of the barrier, summed over the rows.
        mean = inner_mean(problem.rows)
        gap = 2 * problem.rows.total_weight() * (1 - mean if problem.loss.has_classes else mean)
        gap = gap if problem.loss.has_edge else inf  # the loss of a tiny y falls at every stage
        path: list[Stage] = []  # the points that have passed the check
        last, is_cramped = None, False  # whether a point has had to be drawn back from the edge
        for share in SHARES:
            is_last = share == SHARES[-1] or bool(last and self._is_within(last, share * gap))
            guess = self._predicted(path, share) or last
            settings = _brief(self.settings) if is_cramped else self.settings
            settings = replace(settings, tol=tol if is_last else max(tol, ON_THE_WAY * share))
            rows = moved_inside(problem.rows, problem.loss, mean, share)
            fit = self.fit_to(rows, settings, guess and guess.fit)
            last, n_iter = self._stage(share, fit), n_iter + fit.n_iter
            is_too_near = last.fit.failure and not fit.failure
            drawn_back = self._drawn_back(share, fit, self._null_fit, TO_NULL) if is_too_near else None
            last = drawn_back or last
            if is_cramped and (last.fit.failure or last.value >= path[-1].value):
                last = self._extrapolated(path, inf) or path[-1]
                break
            is_cramped |= bool(drawn_back)
            if not last.fit.failure:
                path.append(last)
                if is_last and self._is_within(last, share * gap):
                    break
            has_room = share > SHARES[-1] and self.is_clear_of_edge(last.fit, NEXT_ROOM)
            sure = SURE_SHARE if has_room else CRAMPED_SHARE
            if (last.fit.failure or not has_room) and (finished := self._extrapolated(path, sure)):
                last = finished
                break
        assert last
        # Rows far down a tail can make their columns look dependent, so that a late fit drops them.
        lowest = min([last, *path], key=attrgetter("value"))
        lowest = last if not last.fit.failure and self._is_within(last, last.value - lowest.value) else lowest
        return replace(lowest.fit, n_iter=n_iter, failure=last.fit.failure), lowest.share * gap

    def is_clear_of_edge(self, fit: Fit, roundings: float) -> bool:
        return bool(
            self.problem.rows.fold(partial(_is_clear_of_edge, self.problem.loss, fit, roundings), min)
        )

    def _is_within(self, stage: Stage, excess: float) -> bool:
        return check.is_within(self.problem, stage.value, excess, self.settings.tol)

    def _stage(self, share: float, fit: Fit) -> Stage:
        """Its value is infinite if rounding could put a row past the edge."""
        problem = self.problem
        if not self.is_clear_of_edge(fit, 1):
            return Stage(share, replace(fit, failure=AT_EDGE), inf)
        value = problem.evaluate(problem.pack(fit.coef, fit.intercept))[0].value
        squared_part = np.vdot(fit.coef, np.reshape(self.penalty.ridge, (-1, 1)) * fit.coef) / 2
        return Stage(share, fit, value + self.penalty.value(fit.coef) - squared_part)

    @cached_property
    def _null_fit(self) -> Fit:
        return Fit(*self.problem.unpack(plain_start(self.problem, None)), 0)

    def _between(self, fit: Fit, other: Fit, length: float) -> Fit:
        """The point this share of the way to the `other` fit. Zeros stay, and so do the bounds."""
        coef = self.penalty.clip(np.where(fit.coef, fit.coef + length * (other.coef - fit.coef), 0))
        return replace(fit, coef=coef, intercept=fit.intercept + length * (other.intercept - fit.intercept))

    def _drawn_back(self, share: float, fit: Fit, inner: Fit, lengths: Array) -> Stage | None:
        """The first point on the way to an `inner` fit that is clear of the edge."""
        point = partial(self._between, fit, inner)
        first = bisect_left(lengths, True, key=lambda length: self.is_clear_of_edge(point(length), 1))
        return self._stage(share, point(lengths[first])) if first < len(lengths) else None

    def _on_line(self, path: list[Stage], share: float) -> Fit:
        """The point at this share of the line through the last two."""
        before, after = path[-2:]
        return self._between(after.fit, before.fit, (share - after.share) / (before.share - after.share))

    def _predicted(self, path: list[Stage], share: float) -> Stage | None:
        """That point, if it is lower than the last."""
        if len(path) < 2:
            return None
        stage = self._stage(share, self._on_line(path, share))
        return stage if stage.value < path[-1].value else None

    def _extrapolated(self, path: list[Stage], sure_share: float) -> Stage | None:
        """Where rounding ends the fits early: the end of that line, if it is near enough to the minimum."""
        if len(path) < 2:
            return None
        (before, after), end = path[-2:], self._on_line(path, 0)
        ways_back = [(after.fit, TO_LAST), (self._null_fit, TO_NULL)]
        ends = [self._drawn_back(after.share, end, *way) for way in ways_back]
        best = min(filter(None, [after, *ends]), key=attrgetter("value"))
        # The objective falls in step with the share, which gives its minimum.
        minimum = after.value - (before.value - after.value) * after.share / (before.share - after.share)
        return best if after.share < sure_share or self._is_within(best, abs(best.value - minimum)) else None


def inner_mean(rows: Rows) -> float:
    """The mean of y, unless every y may lie on the edge itself."""
    mean = rows.fold(lambda block: block.weighted_sum(block.y)) / rows.total_weight()
    return mean if 0 < mean != 1 else 0.5


def moved_inside(rows: Rows, loss: Loss, mean: float, share: float) -> Rows:
    """With each y moved this share of the way to the `mean`."""
    return rows.map(partial(_moved_inside, loss, mean, rows.total_weight() / rows.n_rows, share))


def _moved_inside(
    loss: Loss, mean: float, mean_weight: float, share: float, block: Observations
) -> Observations:
    """A share of each row's weight goes to a copy whose y is the mean.

    A light row gets the copy of a typical one, so that heavy rows cannot press it to the edge. It grows
    heavier where that would take more than the first share of its own weight.
    """
    shares = np.full(block.n_rows, share)
    if loss.has_flat_tail:  # on that side the barrier grows with a row's depth, which may be millions
        shares[block.y < mean] *= TAIL_SHARE
    if (weights := block.weights) is not None:
        copies = shares * np.maximum(weights, mean_weight)
        totals = weights + (copies - SHARES[0] * weights).clip(0)
        shares, weights = copies / totals, totals * (weights > 0)
    return Observations(block.design, block.y + shares * (mean - block.y), weights, block.offset)


def _is_clear_of_edge(loss: Loss, fit: Fit, roundings: float, block: Observations) -> bool:
    """Sums of the terms with scrambled signs tell how large the terms of each predictor are."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(fit.coef), PROBES))
    sizes = abs(block.design.times(fit.coef * signs)).max(axis=1) + abs(fit.intercept)
    # On centred columns, every row has the terms of a typical one.
    n_terms = (1 + block.design.row_lengths()).clip(max=min(1 + int(np.count_nonzero(fit.coef)), MOST_TERMS))
    margin = roundings * ROUNDING * np.sqrt(n_terms) * np.maximum(sizes, np.median(sizes))
    z = block.design.predictor(fit.coef, fit.intercept, block.offset)[:, 0]
    with np.errstate(all="ignore"):
        losses = loss.terms(block.y, z - margin).loss + loss.terms(block.y, z + margin).loss
    return bool(np.isfinite(losses if block.weights is None else losses[block.weights > 0]).all())
