"""Fit on a working set of columns, then check that every other column would stay at zero.

Along a path, one working set serves several penalties, and one pass over X checks them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import is_worth_copying
from fastglm.solvers.proximal.forecast import Forecast
from fastglm.solvers.proximal.kept_gram import KeptGram
from fastglm.solvers.proximal.kkt import Columnwise, SparseFit
from fastglm.solvers.proximal.newton import ProximalNewton
from fastglm.solvers.proximal.plans import Plan, Plans
from fastglm.solvers.proximal.renewal import Models
from fastglm.solvers.proximal.shortlist import Shortlist
from fastglm.solvers.proximal.warm_start import Continuation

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


class WorkingSets:
    """The optima at falling `alphas`, from a `start` at which the columns have these entry `levels`."""

    def __init__(self, whole: Columnwise, alphas: Sequence[float], start: SparseFit, levels: Array) -> None:
        self.whole, self.penalty, self.alphas = whole, whole.penalty, list(alphas)
        self.done = [start]  # the last two fits that passed the check
        self.tried: list[SparseFit] = []  # those that the last check refused
        self.kept: KeptGram | None = None
        self.rounding = 1e-9 * levels.max()  # of a level, where there is no threshold to compare with
        self.shortlist = Shortlist(whole, alphas, start)
        listed, threshold = self.shortlist.columns, min(self.penalty.at(start.alpha).threshold, levels.max())
        n_wanting = int(np.count_nonzero(levels > self.penalty.at(alphas[0]).threshold))
        self.plans = Plans(whole, Forecast(listed, levels[listed], threshold), n_wanting)

    def __iter__(self) -> Iterator[SparseFit]:
        while self.alphas and (plan := self.plans.next(self.alphas, self.done, self.tried)):
            fits, selected, are_rough = self._fit(plan)
            n_right = self._check(fits, selected, are_rough)
            del selected  # so that the next copy can have its memory
            yield from fits[:n_right]
            self.done, self.tried = (self.done + fits[:n_right])[-2:], fits[n_right:]
            self.alphas = self.alphas[n_right:]
        if self.alphas:
            yield from fit_on_all(self.whole, self.alphas, self.done, self.tried)

    def _fit(self, plan: Plan) -> tuple[list[SparseFit], Rows, bool]:
        """The plan's fits, the rows with its columns alone, and whether the fits stopped short."""
        problem, settings = self.shortlist.problem(plan.columns), self.whole.settings
        self.kept = self.kept and self.kept.extended(problem, plan.columns)
        gram = self.kept.gram if self.kept else None
        models = Models(problem, self.penalty.on(plan.columns), plan.effort, gram, plan.instead)
        if is_rough := plan.is_rough and not models.is_exact:
            max_iter = 1 if problem.loss.is_least_squares else settings.max_iter
            settings = replace(settings, tol=max(settings.tol, ROUGH), max_iter=max_iter)
        fits, run = [], Continuation(ProximalNewton(models, settings), plan.columns, self.done)
        for sparse in run.fits(plan.alphas, self.tried):
            fits.append(sparse)
            if len(sparse.support) > plan.most_used:
                break
        if models.summed:
            self.kept = KeptGram.of(problem, plan.columns, *models.summed)
        self.plans.sweeps_are_slow |= models.sweeps_are_slow
        return fits, problem.rows, is_rough or models.has_given_up

    def _check(self, fits: list[SparseFit], selected: Rows, are_rough: bool) -> int:
        """How many fits, from the first, are optimal among all the columns."""
        columns = fits[0].columns
        if columns is self.whole.everything and not are_rough:
            return len(fits)
        levels, listed = self.shortlist.entry_levels(fits, selected), self.shortlist.columns
        thresholds = np.array([self.penalty.at(sparse.alpha).threshold for sparse in fits])
        limits = np.where(thresholds > 0, thresholds * (1 + 1e-7), self.rounding)
        inside = np.searchsorted(listed, columns)
        levels[inside] = np.minimum(levels[inside], thresholds)  # the solver has answered for these
        overdue, refused = np.divmod(np.flatnonzero(levels > limits), len(fits))
        n_right = 0 if are_rough else int(refused.min(initial=len(fits)))
        self.plans.learn(columns, Forecast.after(listed, levels, thresholds, overdue), n_right > 0)
        return n_right
