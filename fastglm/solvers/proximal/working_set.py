"""Fit on a working set of columns, then check that every other column would stay at zero.

Along a path, one working set serves several penalties, and one pass over X checks them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import is_worth_copying
from fastglm.solvers.proximal.kkt import Columnwise, PathPoint
from fastglm.solvers.proximal.newton import ProximalNewton
from fastglm.solvers.proximal.screening import SafeScreen, StrongRule
from fastglm.solvers.proximal.subproblem import SubproblemCache, gram_cost, sweeping_cost
from fastglm.solvers.proximal.warm_start import Continuation

FEWEST_CANDIDATES = 96


class WorkingSet(NamedTuple):
    columns: Array
    alphas: list[float]
    effort: float  # in typical fits
    is_rough: bool = False  # whether it is sure to grow, and so only has to show which columns come next
    most_used: float = inf  # columns in a fit, beyond which the next alpha would surely want others
    instead: float = inf  # the cost of another way, at which slow sweeps are given up


class WorkingSetPolicy:
    """Working sets for a run of alphas, from a `forecast` at their start."""

    def __init__(self, whole: Columnwise, forecast: StrongRule, n_violators: int) -> None:
        self.whole, self.rows, self.width = whole, whole.rows, whole.loss.n_outputs
        self.forecast = forecast
        self.n_violators = n_violators  # columns that would enter, by the last check
        self.fewest_wanting = inf  # by any check since the last one that a fit passed
        self.required = whole.free  # in the next working set, besides the supports of the fits so far
        self.sweeps_are_slow = False

    def learn(self, columns: Array, forecast: StrongRule, has_passed: bool) -> None:
        """From the check of a working set with these `columns`."""
        self.forecast, self.n_violators = forecast, len(forecast.violators)
        is_nearer = self.n_violators < self.fewest_wanting and self.whole.penalty.power == 1
        self.required = self.whole.free if has_passed or is_nearer else columns  # or the sets might cycle
        self.fewest_wanting = inf if has_passed else min(self.n_violators, self.fewest_wanting)

    def next(self, alphas: list[float], done: list[PathPoint], tried: list[PathPoint]) -> WorkingSet | None:
        """The next working set, or `None` if it might as well have every column from now on."""
        used = _union(self.required, *(sparse.support for sparse in done + tried))
        if len(alphas) == 1:
            return self._for_one(alphas, used, tried)
        return self._for_several(self._batch(alphas, len(used), len(tried)), used)

    def _for_several(self, alphas: list[float], used: Array) -> WorkingSet | None:
        room = self._room(len(used), FEWEST_CANDIDATES)
        plan = self._with_candidates(alphas, used, room)
        if plan and len(plan.columns) == len(used) + room and not self.whole.loss.is_least_squares:
            return plan._replace(most_used=len(used) + 0.6 * room)  # there were more candidates than room
        return plan

    def _for_one(self, alphas: list[float], used: Array, tried: list[PathPoint]) -> WorkingSet | None:
        rows, is_convex = self.rows, self.whole.penalty.power == 1
        share = self._likely_share(len(used)) if tried and is_convex else 0
        if share > (0.6 if self.whole.loss.is_least_squares else 0.75):
            return None
        if share > 0.3 and not self.sweeps_are_slow:  # sweeps over all columns need no copy and no check
            by_gram = gram_cost(rows, self.width, share)
            if sweeping_cost(rows, self.width, share) < by_gram:
                return WorkingSet(self.whole.everything, alphas, share, instead=by_gram)
        # The Gram matrix of so many columns costs about as much as the pass that checks them.
        n_cheap = int(sqrt(1.5 * rows.pass_cost(1, kernels.GRADIENT) / (0.01 * rows.n_rows + 10)))
        room = self._room(len(used), max(min(n_cheap, self.n_violators), FEWEST_CANDIDATES))
        all_came_in = tried and len(used) > 0.93 * len(tried[0].columns)
        if all_came_in and not len(used) < rows.n_rows < len(used) + 3 * room:  # see `_likely_share`
            room *= 3
        plan = self._with_candidates(alphas, used, room)
        return (
            plan._replace(effort=0.2, is_rough=True)
            if plan and is_convex and self.n_violators > room
            else plan
        )

    def _likely_share(self, n_used: int) -> float:
        """Of the columns, that the optimum will use; or 0 where a jump to all of them would not help."""
        rows, n_likely = self.rows, n_used + self.n_violators
        sees_all = isinstance(rows, Observations) and len(self.forecast.columns) == rows.n_columns
        # With more columns than rows a face lacks rank, and sheds them one at a time.
        return n_likely / rows.n_columns if sees_all and n_likely < rows.n_rows else 0

    def _batch(self, alphas: list[float], n_used: int, n_tried: int) -> list[float]:
        """As many alphas as a forecast can cover and one check can hold in memory, with no few left over."""
        batch = 12 if self.whole.loss.is_least_squares else 8  # where fits cost less, risk more of them
        batch = max(min(batch, 2**20 // len(self.forecast.columns)) // self.width, 1)
        count = 2 * batch if n_used < 32 else min(n_tried + batch, 2 * batch)
        return alphas[:count] if len(alphas) > count + batch // 2 else alphas

    def _room(self, n_used: int, fewest_coefficients: int) -> int:
        """How many columns may join the `n_used`."""
        return max(n_used, fewest_coefficients // self.width, 8)

    def _with_candidates(self, alphas: list[float], used: Array, room: int) -> WorkingSet | None:
        threshold = self.whole.penalty.at(alphas[-1]).threshold
        columns = _union(used, self.forecast.candidates(threshold, used, room))
        if len(columns) > 0.9 * self.rows.n_columns:
            return None
        return WorkingSet(columns, alphas, len(alphas) * (10 if self.sweeps_are_slow else 1))


def _union(*columns: Array) -> Array:
    """Several times as fast as `np.unique`, which hashes."""
    joined = np.sort(np.concatenate(columns))
    return joined[np.diff(joined, prepend=-1) > 0]


ROUGH = 1e-2  # the tolerance on a working set that is sure to grow


def fit_on_all(
    whole: Columnwise, alphas: Sequence[float], done: Sequence[PathPoint], tried: Sequence[PathPoint] = ()
) -> Iterator[PathPoint]:
    """The optimum at each alpha, with every column in the working set."""
    rows, is_read_often = whole.rows, len(alphas) > 4 and not whole.loss.is_least_squares
    copies = is_read_often and isinstance(rows, Observations) and is_worth_copying(rows.design)
    problem = whole.problem(whole.everything.copy() if copies else whole.everything)
    solver = ProximalNewton(SubproblemCache(problem, whole.penalty, len(alphas)), whole.settings)
    return Continuation(solver, whole.everything, done).fits(alphas, tried)


class WorkingSets:
    """The optima at falling `alphas`, from a `start` at which the columns have these entry `levels`."""

    def __init__(self, whole: Columnwise, alphas: Sequence[float], start: PathPoint, levels: Array) -> None:
        self.whole, self.penalty, self.alphas = whole, whole.penalty, list(alphas)
        self.done = [start]  # the last two fits that passed the check
        self.tried: list[PathPoint] = []  # those that the last check refused
        self.rounding = 1e-9 * levels.max()  # of a level, where there is no threshold to compare with
        self.shortlist = SafeScreen(whole, alphas, start)
        listed, threshold = self.shortlist.columns, min(self.penalty.at(start.alpha).threshold, levels.max())
        n_violators = int(np.count_nonzero(levels > self.penalty.at(alphas[0]).threshold))
        self.plans = WorkingSetPolicy(whole, StrongRule(listed, levels[listed], threshold), n_violators)

    def __iter__(self) -> Iterator[PathPoint]:
        while self.alphas and (plan := self.plans.next(self.alphas, self.done, self.tried)):
            fits, selected, are_rough = self._fit(plan)
            n_right = self._check(fits, selected, are_rough)
            del selected  # so that the next copy can have its memory
            yield from fits[:n_right]
            self.done, self.tried = (self.done + fits[:n_right])[-2:], fits[n_right:]
            self.alphas = self.alphas[n_right:]
        if self.alphas:
            yield from fit_on_all(self.whole, self.alphas, self.done, self.tried)

    def _fit(self, plan: WorkingSet) -> tuple[list[PathPoint], Rows, bool]:
        """The plan's fits, the rows with its columns alone, and whether the fits stopped short."""
        problem, settings = self.shortlist.problem(plan.columns), self.whole.settings
        models = SubproblemCache(problem, self.penalty.on(plan.columns), plan.effort, plan.instead)
        if is_rough := plan.is_rough and not models.is_exact:
            max_iter = 1 if problem.loss.is_least_squares else settings.max_iter
            settings = replace(settings, tol=max(settings.tol, ROUGH), max_iter=max_iter)
        fits, run = [], Continuation(ProximalNewton(models, settings), plan.columns, self.done)
        for sparse in run.fits(plan.alphas, self.tried):
            fits.append(sparse)
            if len(sparse.support) > plan.most_used:
                break
        self.plans.sweeps_are_slow |= models.sweeps_are_slow
        return fits, problem.rows, is_rough or models.has_given_up

    def _check(self, fits: list[PathPoint], selected: Rows, are_rough: bool) -> int:
        """How many fits, from the first, are optimal among all the columns."""
        columns = fits[0].columns
        if columns is self.whole.everything and not are_rough:
            return len(fits)
        levels, listed = self.shortlist.entry_levels(fits, selected), self.shortlist.columns
        thresholds = np.array([self.penalty.at(sparse.alpha).threshold for sparse in fits])
        limits = np.where(thresholds > 0, thresholds * (1 + 1e-7), self.rounding)
        inside = np.searchsorted(listed, columns)
        levels[inside] = np.minimum(levels[inside], thresholds)  # the solver has answered for these
        violators, refused = np.divmod(np.flatnonzero(levels > limits), len(fits))
        n_right = 0 if are_rough else int(refused.min(initial=len(fits)))
        self.plans.learn(columns, StrongRule.after(listed, levels, thresholds, violators), n_right > 0)
        return n_right
