"""Which columns may enter a fit as alpha falls: a forecast of the likely ones, and a bound on all.

A column at zero enters once the threshold falls below its score: for the lasso, the size of its gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Self

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.design.subsets import absolute_sums
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.problem import PathPoint, PenalizedProblem

NEAR = 0.8  # of the threshold: where no trend is known, the score of a column that may yet enter
TREND_FITS = 4  # that show a trend
LEAST_ERROR = 0.03  # of a forecast score, as a share of the threshold
HEADROOM = 2  # over the steepest slope of a row so far: a half becomes the most that a class can have
FEWEST_ALPHAS, FEWEST_SPARSE = 5, 10_000  # that repay a copy of the columns that pass the safe screen


@dataclass
class StrongRule:
    """The sequential strong rule (Tibshirani et al. 2012), tightened by the trend in each score."""

    columns: Array
    scores: Array
    threshold: float  # of the fit that has these scores
    trend: Array | None = None  # of the scores, as the threshold falls by 1
    violators: Array = field(default_factory=lambda: np.arange(0))  # places of columns that a fit lacked

    @classmethod
    def after(cls, columns: Array, scores: Array, thresholds: Array, violators: Array) -> Self:
        """From the scores by column and fit, at falling thresholds."""
        earlier = max(len(thresholds) - TREND_FITS, 0)
        fall, last = thresholds[earlier] - thresholds[-1], scores[:, -1].copy()
        trend = (last - scores[:, earlier]) / fall if fall > 0 else None
        return cls(columns, last, thresholds[-1], trend, violators)

    def candidates(self, threshold: float, taken: Array, most: int, error: float) -> Array:
        """At most `most` columns besides those `taken`: the nearest to entering at `threshold`.

        A trend may be wrong by `error` times the fall in the threshold.
        """
        fall = max(self.threshold - threshold, 0.0)
        if self.trend is None:
            scores, cutoff = self.scores.copy(), min(threshold - fall, NEAR * threshold)
        else:
            scores = np.maximum(self.scores + fall * self.trend, self.scores - fall)
            cutoff = threshold - max(error * fall, LEAST_ERROR * threshold)
        # The violators go ahead of all the others.
        scores[self.violators] = np.maximum(self.scores[self.violators], self.threshold) + 2 * fall + 1e-300
        scores[np.searchsorted(self.columns, taken)] = 0
        near = np.flatnonzero(scores > max(cutoff, 0))
        return self.columns[near if len(near) <= most else near[np.argpartition(scores[near], -most)[-most:]]]


class SafeScreen:
    """The `columns` that can enter at any of the `alphas`, and the problem on those `listed`.

    A column's gradient is x's, for the slopes s of the rows, and |x's| <= sum(|x|) max(|s|). In a wide sparse
    matrix, most columns are so rare that this stays below the last threshold, and no check needs to read
    them. The list holds for rows whose slopes are `covered`, and grows when they get steeper.
    """

    def __init__(self, whole: PenalizedProblem, alphas: Sequence[float], start: PathPoint) -> None:
        self.whole, rows, penalty = whole, whole.rows, whole.penalty
        self.columns, self.listed, self.covered = whole.everything, whole, inf
        applies = (
            len(alphas) >= FEWEST_ALPHAS and penalty.selects and penalty.is_convex and whole.steepest > 0
        )
        if applies and rows.n_columns >= (design := rows.gathered().design).n_dense + FEWEST_SPARSE:
            sizes = absolute_sums(design)
            pull = np.broadcast_to(sizes[:, None, None], (len(sizes), 1, whole.loss.n_outputs))
            self.most_scores = penalty.score(pull.clip(max=1e100))[:, 0]  # for slopes of 1
            self.most_scores[penalty.whole_blocks(np.r_[start.support, whole.required])] = inf
            self.threshold = alphas[-1]
            self._cover(whole.steepest)

    def _cover(self, steepest: float) -> None:
        whole, covered = self.whole, HEADROOM * steepest
        columns = np.flatnonzero(self.most_scores >= self.threshold / covered)
        if not 0 < len(columns) <= len(whole.everything) / 2:
            self.columns, self.listed, self.covered = whole.everything, whole, inf
        else:
            self.columns, self.listed, self.covered = columns, whole.restrict(columns), covered

    def smooth_part(self, columns: Array) -> Problem:
        """The loss on some of the listed columns."""
        places = columns if self.listed is self.whole else np.searchsorted(self.columns, columns)
        return self.listed.smooth_part(places)

    def scores(self, points: list[PathPoint], selected: Rows) -> Array:
        """By listed column and fit. `selected` has the points' columns."""
        scores = self.listed.scores(points, selected)
        if self.listed.steepest > self.covered:
            self._cover(self.listed.steepest)
            return self.listed.scores(points, selected)
        return scores
