"""Working sets (Johnson and Guestrin 2015): fit on a few columns, and check that the others stay at zero.

Along a path, one working set serves several alphas, and one pass over X checks them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, takewhile, zip_longest
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import run_all
from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.design.subsets import is_worth_copying
from fastglm.solvers import costs
from fastglm.solvers.proximal.newton import ProximalNewton
from fastglm.solvers.proximal.problem import FEWEST_CANDIDATES, PathPoint, PenalizedProblem
from fastglm.solvers.proximal.screening import SafeScreen, StrongRule
from fastglm.solvers.proximal.subproblem import SubproblemCache, gram_cost, sweeping_cost
from fastglm.solvers.proximal.warm_start import TRAIL, Continuation

SLACK = 1e-7  # the share by which a score may pass its threshold
ROUNDING = 1e-11  # a cosine between a column and the null model's slopes that is no reason to enter
ROUGH_TOL, ROUGH_EFFORT = 1e-2, 0.2  # on a working set that is sure to grow
INTERIM_TOL = 2e-3  # of sweeps on one that is likely to
# Shares of all the columns: in a working set, and in the likely optimum, beyond which it takes them all.
NEARLY_ALL, MOST_OF_SQUARES, MOST_OF_OTHERS, MOST_SWEPT = 0.9, 0.6, 0.75, 0.3
CROWDED = 0.6  # the share of the room for candidates that may fill before the next alpha would want others
ALL_CAME_IN = 0.93  # the share of a working set in use that shows it to have been far too small
RARE_COLUMNS = 1 / 8  # for each row: so many sparse ones add little to the cost of a step
UNSETTLED = 0.01  # of the columns in use: violators that leave a working set likely to lack some more
BATCH = 8  # alphas for one check
MOST_SCORES = 2**20  # in one check
# Errors of a trend in scores. The path of least squares is straight in pieces, and a block's score is a mean.
COLUMN_TREND_ERROR, SQUARES_TREND_ERROR, BLOCK_TREND_ERROR = 0.3, 0.15, 0.1
SMALL_SUPPORT = 32  # columns, with which fits cost so little that a batch is doubled
FEWEST_SHARED = 4  # alphas that two threads take in turn
SLOW_EFFORT = 10  # typical fits that one costs, once sweeps have proved slow


class WorkingSet(NamedTuple):
    columns: Array
    alphas: list[float]
    effort: float  # in typical fits
    is_rough: bool = False  # whether it is sure to grow, and so only has to show which columns come next
    may_grow: bool = False  # whether it is likely to
    most_used: float = inf  # columns in a fit, beyond which the next alpha would surely want others
    instead: float = inf  # the cost of another way, at which slow sweeps are given up


class WorkingSetPolicy:
    """The columns, the alphas and the effort of each working set. Only speed depends on these choices."""

    def __init__(self, whole: PenalizedProblem, rule: StrongRule, n_violators: int) -> None:
        self.whole, self.rows, self.width = whole, whole.rows, whole.loss.n_outputs
        self.rule = rule
        self.n_violators = n_violators  # by the last check
        self.fewest_violators = inf  # by any check since the last one that a fit passed
        self.required = whole.required  # in the next working set, besides the supports of the fits so far
        self.sweeps_are_slow = False

    def learn(self, columns: Array, rule: StrongRule, has_passed: bool) -> None:
        """From the check of a working set with these `columns`."""
        self.rule, self.n_violators = rule, len(rule.violators)
        is_nearer = self.n_violators < self.fewest_violators and self.whole.penalty.is_convex
        self.required = self.whole.required if has_passed or is_nearer else columns  # or the sets might cycle
        self.fewest_violators = inf if has_passed else min(self.n_violators, self.fewest_violators)

    def next(self, alphas: list[float], done: list[PathPoint], tried: list[PathPoint]) -> WorkingSet | None:
        """The next working set, or `None` if it might as well have every column from now on."""
        used = self._union(self.required, *(point.support for point in done + tried))
        if len(alphas) == 1:
            return self._for_one(alphas, used, tried)
        return self._for_several(self._batch(alphas, len(used), len(tried)), used)

    def _for_several(self, alphas: list[float], used: Array) -> WorkingSet | None:
        room = self._room(len(used), FEWEST_CANDIDATES)
        chosen = self._with_candidates(alphas, used, room)
        if chosen and len(chosen.columns) >= len(used) + room and not self.whole.loss.is_least_squares:
            return chosen._replace(most_used=len(used) + CROWDED * room)
        return chosen

    def _for_one(self, alphas: list[float], used: Array, tried: list[PathPoint]) -> WorkingSet | None:
        rows, is_convex = self.rows, self.whole.penalty.is_convex
        share = self._likely_share(len(used)) if tried and is_convex else 0
        if share > (MOST_OF_SQUARES if self.whole.loss.is_least_squares else MOST_OF_OTHERS):
            return None
        is_unsettled = self.n_violators > UNSETTLED * max(len(used), FEWEST_CANDIDATES)
        if share > MOST_SWEPT and is_unsettled and not self.sweeps_are_slow:  # they need no copy or check
            by_gram = gram_cost(rows, self.width, share)
            if sweeping_cost(rows, self.width, share) < by_gram:
                return WorkingSet(self.whole.everything, alphas, share, instead=by_gram)
        # The Gram matrix of so many columns costs about as much as the pass that checks them.
        entry_cost = costs.GRAM_ENTRY_A_ROW * rows.n_rows + costs.GRAM_ENTRY
        n_cheap = int(sqrt(1.5 * (one_pass := rows.pass_cost(1, kernels.GRADIENT)) / entry_cost))
        room = self._room(len(used), max(min(n_cheap, self.n_violators), FEWEST_CANDIDATES))
        all_came_in = tried and len(used) > ALL_CAME_IN * len(tried[0].columns)
        if all_came_in and not len(used) < rows.n_rows < len(used) + 3 * room:  # see `_likely_share`
            is_sparse = one_pass < costs.SPARSE_ENTRY * rows.n_rows * rows.n_columns
            room = max(3 * room, int(RARE_COLUMNS * rows.n_rows) * is_sparse)
        chosen = self._with_candidates(alphas, used, room)
        if chosen and is_convex and self.n_violators > room:
            return chosen._replace(effort=ROUGH_EFFORT, is_rough=True)
        is_nearer = self.n_violators <= self.fewest_violators
        return chosen and chosen._replace(may_grow=is_convex and is_unsettled and is_nearer)

    def _likely_share(self, n_used: int) -> float:
        """Of the columns, that the optimum will use; or 0 where a jump to all of them would not help."""
        rows, n_likely = self.rows, n_used + self.n_violators
        sees_all = self.whole.gathers_freely and len(self.rule.columns) == rows.n_columns
        # With more columns than rows a face lacks rank, and sheds them one at a time.
        return n_likely / rows.n_columns if sees_all and n_likely < rows.n_rows else 0

    def _batch(self, alphas: list[float], n_used: int, n_tried: int) -> list[float]:
        """As many alphas as the rule can cover and one check can hold in memory, with no few left over."""
        batch = max(min(BATCH, MOST_SCORES // len(self.rule.columns)) // self.width, 1)
        count = 2 * batch if n_used < SMALL_SUPPORT else min(n_tried + batch, 2 * batch)
        return alphas[:count] if len(alphas) > count + batch // 2 else alphas

    def _room(self, n_used: int, fewest_coefficients: int) -> int:
        """How many columns may join the `n_used`."""
        return max(n_used, fewest_coefficients // self.width, 8)

    def _with_candidates(self, alphas: list[float], used: Array, room: int) -> WorkingSet | None:
        penalty = self.whole.penalty.at(alphas[-1])
        error = SQUARES_TREND_ERROR if self.whole.loss.is_least_squares else COLUMN_TREND_ERROR
        error = error if penalty.is_separable else BLOCK_TREND_ERROR
        columns = self._union(used, self.rule.candidates(penalty.threshold, used, room, error))
        if len(columns) > NEARLY_ALL * self.rows.n_columns:
            return None
        return WorkingSet(columns, alphas, len(alphas) * (SLOW_EFFORT if self.sweeps_are_slow else 1))

    def _union(self, *columns: Array) -> Array:
        """In whole blocks. Sorting is several times as fast as `np.unique`, which hashes."""
        joined = np.sort(np.concatenate(columns))
        return self.whole.penalty.whole_blocks(joined[np.diff(joined, prepend=-1) > 0])


def fit_on_all(
    whole: PenalizedProblem,
    alphas: Sequence[float],
    done: Sequence[PathPoint],
    tried: Sequence[PathPoint] = (),
) -> Iterator[PathPoint]:
    """The optimum at each alpha, with every column in the working set."""
    is_read_often = len(alphas) > 4 and not whole.loss.is_least_squares
    copies = is_read_often and whole.gathers_freely and is_worth_copying(whole.rows.gathered().design)
    problem = whole.smooth_part(whole.everything.copy() if copies else whole.everything)
    solver = ProximalNewton(
        SubproblemCache(problem, whole.penalty, len(alphas), patience=whole.patience), whole.settings
    )
    return Continuation(solver, whole.everything, done).fits(alphas, tried)


class WorkingSetSolver:
    """The optima at falling `alphas`, from a `start` at which the columns have these `scores`."""

    def __init__(
        self, whole: PenalizedProblem, alphas: Sequence[float], start: PathPoint, scores: Array
    ) -> None:
        self.whole, self.penalty, self.alphas = whole, whole.penalty, list(alphas)
        self.done = [start]  # the last few fits that passed the check
        self.tried: list[PathPoint] = []  # those that the last check refused
        self.effort = 0.0  # on the first of the alphas so far
        self.screen = SafeScreen(whole, alphas, start)
        listed, threshold = self.screen.columns, min(self.penalty.at(start.alpha).threshold, scores.max())
        n_violators = int(np.count_nonzero(scores > self.penalty.at(alphas[0]).threshold))
        self.policy = WorkingSetPolicy(whole, StrongRule(listed, scores[listed], threshold), n_violators)

    def __iter__(self) -> Iterator[PathPoint]:
        while self.alphas and (chosen := self.policy.next(self.alphas, self.done, self.tried)):
            points, selected, are_rough = self._fit(chosen)
            if self.effort > self.whole.patience and points[0].fit.failure:
                yield points[0]
                return
            n_right = self._check(points, selected, are_rough)
            self.effort *= not n_right
            del selected  # so that the next copy can have its memory
            yield from points[:n_right]
            self.done, self.tried = (self.done + points[:n_right])[-TRAIL:], points[n_right:]
            self.alphas = self.alphas[n_right:]
        if self.alphas:
            yield from fit_on_all(self.whole, self.alphas, self.done, self.tried)

    def _fit(self, chosen: WorkingSet) -> tuple[list[PathPoint], Rows, bool]:
        """The working set's fits, the rows with its columns alone, and whether the fits stopped short."""
        problem, settings = self.screen.smooth_part(chosen.columns), self.whole.settings
        models = SubproblemCache(
            problem,
            self.penalty.restrict(chosen.columns),
            chosen.effort,
            chosen.instead,
            self.whole.patience - self.effort,
        )
        is_rough = chosen.is_rough or (chosen.may_grow and models.store is not None)
        if is_rough := is_rough and not (models.is_exact or problem.loss.has_domain):
            max_iter = 1 if problem.loss.is_least_squares else settings.max_iter
            tol = max(settings.tol, ROUGH_TOL if chosen.is_rough else INTERIM_TOL)
            settings = replace(settings, tol=tol, max_iter=max_iter)
        # Sweeps keep one core busy, so a second takes every other alpha.
        caches = [models, models.twin()] if models.store and len(chosen.alphas) >= FEWEST_SHARED else [models]

        def follow(k: int) -> list[PathPoint]:
            solver, own = ProximalNewton(caches[k], settings, is_rough), slice(k, None, len(caches))
            path = Continuation(solver, chosen.columns, self.done)
            return list(path.fits(chosen.alphas[own], self.tried[own], chosen.most_used))

        each = run_all([partial(follow, k) for k in range(len(caches))])
        points = list(takewhile(bool, chain.from_iterable(zip_longest(*each))))
        self.effort += models.effort * (len(points) == 1)
        self.policy.sweeps_are_slow |= any(cache.sweeps_are_slow for cache in caches)
        return points, problem.rows, is_rough or models.has_given_up

    def _check(self, points: list[PathPoint], selected: Rows, are_rough: bool) -> int:
        """How many fits, from the first, are optimal among all the columns."""
        columns = points[0].columns
        if columns is self.whole.everything and not are_rough:
            return len(points)
        if self.whole.loss.has_edge and points[0].fit.failure and not are_rough:
            return 1  # more columns cannot free a fit that is jammed against the edge, so the barrier follows
        scores, listed = self.screen.scores(points, selected), self.screen.columns
        thresholds = np.array([self.penalty.at(point.alpha).threshold for point in points])
        limits = thresholds * (1 + SLACK)
        if not thresholds.all():
            limits = np.where(thresholds > 0, limits, self._rounding[listed])
        inside = np.searchsorted(listed, columns)
        scores[inside] = np.minimum(scores[inside], thresholds)  # the solver has answered for these
        violators, refused = np.divmod(np.flatnonzero(scores > limits), len(points))
        n_right = 0 if are_rough else int(refused.min(initial=len(points)))
        self.policy.learn(columns, StrongRule.after(listed, scores, thresholds, violators), n_right > 0)
        return n_right

    @cached_property
    def _rounding(self) -> Array:
        """The score that rounding can give each column, for where there is no threshold to compare with."""
        null = self.whole.null
        smooth = self.whole.smooth_part(null.columns)
        loss = smooth.evaluate(smooth.pack(null.fit.coef, null.fit.intercept))[0].value
        curvatures = self.whole.curvatures(null)
        pull = ROUNDING * np.sqrt(abs(loss) * np.where(curvatures > 0, curvatures, 1e100))
        if self.alphas[-1]:  # a ridge spreads a fit that is nearly perfect over columns with the least pull
            pull *= np.equal(self.penalty.at(1.0).ridge, 0)
        return self.penalty.score(pull[:, None, None], curvatures[:, None])
