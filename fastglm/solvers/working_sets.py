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
from fastglm.design.observations import Observations
from fastglm.design.subsets import is_worth_copying
from fastglm.solvers.continuation import Continuation
from fastglm.solvers.forecast import Forecast
from fastglm.solvers.kept_gram import KeptGram
from fastglm.solvers.optimality import Columnwise, SparseFit
from fastglm.solvers.proximal import ProximalNewton
from fastglm.solvers.renewal import Models, gram_cost, sweeping_cost
from fastglm.solvers.shortlist import Shortlist

FEWEST_CANDIDATES = 96
ROUGH = 1e-2  # the tolerance on a working set that is sure to grow


def fit_on_all(
    whole: Columnwise, alphas: Sequence[float], done: Sequence[SparseFit], tried: Sequence[SparseFit] = ()
) -> Iterator[SparseFit]:
    """The optimum at each alpha, with every column in the working set."""
    rows, is_read_often = whole.rows, len(alphas) > 4 and not whole.loss.is_least_squares
    copies = is_read_often and isinstance(rows, Observations) and is_worth_copying(rows.design)
    problem = whole.problem(whole.everything.copy() if copies else whole.everything)
    solver = ProximalNewton(Models(problem, whole.penalty, len(alphas)), whole.settings)
    return Continuation(solver, whole.everything, done).fits(alphas, tried)


class Plan(NamedTuple):
    """One working set."""

    columns: Array
    alphas: list[float]
    effort: float  # in typical fits
    most_used: float = inf  # columns in a fit, beyond which the next would surely want others
    is_rough: bool = False  # whether it only has to show which columns come next
    instead: float = inf  # the cost of another way, at which slow sweeps are given up


class WorkingSets:
    """The optima at falling `alphas`, from a `start` at which the columns have these entry `levels`."""

    def __init__(self, whole: Columnwise, alphas: Sequence[float], start: SparseFit, levels: Array) -> None:
        self.whole, self.penalty, self.alphas = whole, whole.penalty, list(alphas)
        self.done = [start]  # the last two fits that passed the check
        self.tried: list[SparseFit] = []  # those that the last check refused
        self.required = whole.free  # in the next working set, besides the supports of those fits
        self.kept: KeptGram | None = None
        self.sweeps_are_slow = False
        self.shortlist = Shortlist(whole, alphas, start)
        self.rounding = 1e-9 * levels.max()  # of a level, where there is no threshold to compare with
        threshold = min(self.penalty.at(start.alpha).threshold, levels.max())
        self.forecast = Forecast(self.shortlist.columns, levels[self.shortlist.columns], threshold)
        self.n_wanting = int(np.count_nonzero(levels > self.penalty.at(alphas[0]).threshold))  # to enter
        self.fewest_wanting = inf  # at any check since the last one that a fit passed

    def __iter__(self) -> Iterator[SparseFit]:
        while self.alphas and (plan := self._plan()):
            fits, n_right = self._try(plan)
            yield from fits[:n_right]
            self.done, self.tried = (self.done + fits[:n_right])[-2:], fits[n_right:]
            self.alphas = self.alphas[n_right:]
        if self.alphas:
            yield from fit_on_all(self.whole, self.alphas, self.done, self.tried)

    def _plan(self) -> Plan | None:
        """The next working set, or `None` if it might as well have every column from now on."""
        whole, rows, width = self.whole, self.whole.rows, self.whole.loss.n_outputs
        used = _union(self.required, *(sparse.support for sparse in self.done + self.tried))
        is_last = len(self.alphas) == 1 and self.penalty.power == 1
        n_likely = len(used) + self.n_wanting
        if (
            is_last
            and self.tried
            and n_likely < rows.n_rows
            and self.shortlist.listed is whole
            and isinstance(rows, Observations)
        ):
            share = n_likely / rows.n_columns
            by_gram, by_sweeps = gram_cost(rows, width, share), sweeping_cost(rows, width, share)
            if share > 0.75:
                return None
            if share > 0.3 and by_sweeps < by_gram and not self.sweeps_are_slow:  # with no copy and no check
                return Plan(whole.everything, self.alphas, share, instead=by_gram)
        alphas, room = self._next_alphas(len(used)), self._room(len(used))
        columns = _union(used, self.forecast.candidates(self.penalty.at(alphas[-1]).threshold, used, room))
        if len(columns) > 0.9 * rows.n_columns:
            return None
        if is_last and self.n_wanting > room:
            return Plan(columns, alphas, 0.2, is_rough=True)
        most_used = (
            len(used) + 0.6 * room
            if len(columns) == len(used) + room and not whole.loss.is_least_squares
            else inf
        )
        return Plan(columns, alphas, len(alphas) * (10 if self.sweeps_are_slow else 1), most_used)

    def _next_alphas(self, n_used: int) -> list[float]:
        """Those of one working set: as many as a forecast can cover, and their slopes in memory."""
        batch = 12 if self.whole.loss.is_least_squares else 8  # where fits cost less, risk more of them
        batch = max(min(batch, 2**20 // len(self.forecast.levels)) // self.whole.loss.n_outputs, 1)
        count = 2 * batch if n_used < 32 else min(len(self.tried) + batch, 2 * batch)
        return self.alphas[: count if len(self.alphas) > count + batch // 2 else None]

    def _room(self, n_used: int) -> int:
        """How many columns may join the `n_used`."""
        rows, is_last = self.whole.rows, len(self.alphas) == 1
        # The Gram matrix of so many columns costs about as much as the pass that checks them.
        n_cheap = int(sqrt(1.5 * rows.pass_cost(1, kernels.GRADIENT) / (0.01 * rows.n_rows + 10)))
        fewest = max(min(n_cheap, self.n_wanting) * is_last, FEWEST_CANDIDATES)
        room = max(n_used, fewest // self.whole.loss.n_outputs, 8)
        all_came_in = is_last and self.tried and n_used > 0.93 * len(self.tried[0].columns)
        return 3 * room if all_came_in else room

    def _try(self, plan: Plan) -> tuple[list[SparseFit], int]:
        """The plan's fits, and how many of them, from the first, are optimal among all the columns."""
        problem, settings = self.shortlist.problem(plan.columns), self.whole.settings
        self.kept = self.kept and self.kept.extended(problem, plan.columns)
        gram = self.kept.gram if self.kept else None
        models = Models(problem, self.penalty.on(plan.columns), plan.effort, gram, plan.instead)
        if is_rough := plan.is_rough and not models.is_exact:
            max_iter = 1 if problem.loss.is_least_squares else settings.max_iter
            settings = replace(settings, tol=max(settings.tol, ROUGH), max_iter=max_iter)
        continuation = Continuation(ProximalNewton(models, settings), plan.columns, self.done)
        fits = []
        for sparse in continuation.fits(plan.alphas, self.tried):
            fits.append(sparse)
            if len(sparse.support) > plan.most_used:
                break
        is_rough |= models.has_given_up
        if plan.columns is self.whole.everything and not is_rough:
            return fits, len(fits)
        if models.summed:
            self.kept = KeptGram.of(problem, plan.columns, *models.summed)
        self.sweeps_are_slow |= models.sweeps_are_slow
        return fits, self._check(fits, self.shortlist.entry_levels(fits, problem.rows), is_rough)

    def _check(self, fits: list[SparseFit], levels: Array, is_rough: bool) -> int:
        """How many fits, from the first, no other column would enter, given the levels by column and fit."""
        listed, columns = self.shortlist.columns, fits[0].columns
        thresholds = np.array([self.penalty.at(sparse.alpha).threshold for sparse in fits])
        inside = np.searchsorted(listed, columns)
        levels[inside] = np.minimum(levels[inside], thresholds)
        limits = np.where(thresholds > 0, thresholds * (1 + 1e-7), self.rounding)
        wanting, refused = np.divmod(np.flatnonzero(levels > limits[-1]), len(fits))
        is_over = levels[wanting, refused] > limits[refused]
        n_right = 0 if is_rough else int(refused[is_over].min(initial=len(fits)))

        self.forecast = Forecast.after(listed, levels, thresholds, wanting[is_over])
        self.n_wanting = int(np.count_nonzero(is_over))
        has_progressed = n_right or (self.n_wanting < self.fewest_wanting and self.penalty.power == 1)
        self.required = self.whole.free if has_progressed else columns  # or else the sets might cycle
        self.fewest_wanting = inf if n_right else min(self.n_wanting, self.fewest_wanting)
        return n_right


def _union(*columns: Array) -> Array:
    """Several times as fast as `np.unique`, which hashes."""
    joined = np.sort(np.concatenate(columns))
    return joined[np.diff(joined, prepend=-1) > 0]
