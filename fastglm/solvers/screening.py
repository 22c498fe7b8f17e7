"""Fit on a working set of columns, then check that every other column would stay at zero.

Along a path, one working set serves several penalties, and one pass over X checks them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import is_worth_copying
from fastglm.families import Loss
from fastglm.penalties import Penalty
from fastglm.solvers.best_subset import improve_subset
from fastglm.solvers.newton import fit_smooth
from fastglm.solvers.optimality import Columnwise, SparseFit
from fastglm.solvers.planner import hessian_fits
from fastglm.solvers.problem import Fit, Problem
from fastglm.solvers.proximal import ProximalNewton, gram_order
from fastglm.solvers.quasi_newton import Settings

BATCH = 8  # penalties that one pass checks
FEWEST_CANDIDATES = 96
ROUGH = 1e-2  # the tolerance on a working set that is sure to grow
MARGIN = 0.6  # of the fall in the threshold, by which a forecast may be wrong


@dataclass
class Forecast:
    """Which columns will enter as the threshold falls, from their entry `levels` at the `known` one."""

    levels: Array
    known: float
    trend: Array | None = None  # of the levels, as the threshold falls by 1
    overdue: Array | None = None  # columns that an earlier fit lacked

    @classmethod
    def after(cls, each: Array, thresholds: Array, overdue: Array) -> "Forecast":
        earlier = max(len(thresholds) - 4, 0)
        fall = thresholds[earlier] - thresholds[-1]
        levels = each[:, -1].copy()
        return cls(levels, thresholds[-1], (levels - each[:, earlier]) / fall if fall > 0 else None, overdue)

    def candidates(self, threshold: float, taken: Array, most: int) -> Array:
        """At most `most` columns besides those `taken`: the nearest to entering at `threshold`."""
        fall = max(self.known - threshold, 0.0)
        if self.trend is None:
            levels, cutoff = self.levels.copy(), min(threshold - fall, 0.8 * threshold)
        else:
            levels = np.maximum(self.levels + fall * self.trend, self.levels - fall)
            cutoff = threshold - max(MARGIN * fall, 0.05 * threshold)
        if self.overdue is not None:
            levels[self.overdue] = np.maximum(self.levels[self.overdue], self.known) + 2 * fall + 1e-300
        levels[taken] = 0
        near = np.flatnonzero(levels > max(cutoff, 0))
        return near if len(near) <= most else near[np.argpartition(levels[near], -most)[-most:]]


class Screen(Columnwise):
    """Fits of one loss, under a penalty at any strength."""

    def __init__(
        self, rows: Rows, loss: Loss, penalty: Penalty, fit_intercept: bool, settings: Settings
    ) -> None:
        super().__init__(rows, loss, fit_intercept, settings.n_jobs)
        self.penalty, self.settings = penalty, settings
        self.free = np.flatnonzero(penalty.factor_of_each(rows.n_columns) == 0)
        self.lacks_null = loss.has_domain and not fit_intercept  # a predictor of zero is outside the domain

    @cached_property
    def null(self) -> SparseFit:
        """The fit of the unpenalised columns."""
        settings = replace(self.settings, on_step=None, tol=1e-16, max_iter=1000)
        if self.lacks_null:
            fit = fit_smooth(self.problem(self.everything, self.penalty.alpha), settings)
            return SparseFit(inf, self.everything, replace(fit, coef=self._allowed(fit.coef)))
        problem = self.problem(self.free)
        if self.penalty.positive and len(self.free):
            solver = ProximalNewton(problem, settings, 1)
            return SparseFit(
                inf, self.free, solver.solve(Penalty(0.0, positive=True), problem.null_start())[1]
            )
        fit = fit_smooth(problem, settings)
        fit.separating = None if fit.separating is None else self.free[fit.separating]
        return SparseFit(inf, self.free, fit)

    def _allowed(self, coef: Array) -> Array:
        return coef.clip(0) if self.penalty.positive else coef

    @cached_property
    def null_levels(self) -> Array:
        return self._entry_strengths([self.null], None)[:, 0]

    def largest_strength(self) -> float:
        """The least strength at which every penalised coefficient is zero."""
        return float(self.null_levels.max(initial=0))

    def is_empty_at(self, alpha: float) -> bool:
        return bool(np.isin(next(self.trace([alpha])).support, self.free).all())

    def fit(self, start: Fit | None) -> Fit:
        """The optimum at the penalty's own alpha."""
        penalty, near = self.penalty, None
        if start is not None:
            near = SparseFit(inf, self.everything, replace(start, coef=self._allowed(start.coef)))
        alphas = [penalty.alpha]
        if 0 < penalty.power < 1 and penalty.strength and not near and not self.lacks_null:
            # The good local optima lie along the path from the empty model.
            top = max(self.largest_strength() / penalty.l1_ratio, penalty.alpha)
            alphas = np.geomspace(top, penalty.alpha, 12).tolist()
        *_, last = self.trace(alphas, near or self._from_sample())
        if penalty.power == 0 or not penalty.alpha:  # nothing bounds the coefficients that are in use
            self._check_separation(last, last.support)
        elif penalty.positive:
            self._check_separation(last, np.intersect1d(last.support, self.free))
        return last.moved_to(self.everything).fit

    def _check_separation(self, sparse: SparseFit, columns: Array) -> None:
        if len(columns) and not self.loss.is_least_squares:
            separating = fit_smooth(self.problem(columns), replace(self.settings, on_step=None)).separating
            if separating is not None:
                sparse.fit.separating = columns[separating]

    def _from_sample(self) -> SparseFit | None:
        """A start that saves most of the passes, where rows far outnumber the coefficients."""
        count, size = self.rows.n_rows // 16, (1 + self.rows.n_columns) * self.loss.n_outputs
        if (
            self.loss.is_least_squares
            or self.loss.has_domain
            or self.penalty.power < 1
            or count < max(30 * size, 2000)
        ):
            return None
        settings = replace(self.settings, tol=1e-4, max_iter=20, on_step=None)
        sample = Screen(self.rows.sample(count), self.loss, self.penalty, self.fit_intercept, settings)
        *_, last = sample.trace([self.penalty.alpha])
        return last

    def shares_gram(self) -> bool:
        """Whether ridge fits do better with one Gram matrix between them than each on its own."""
        rows, width = self.rows, self.loss.n_outputs
        size, one_pass = (1 + rows.n_columns) * width, rows.pass_cost(width, kernels.GRADIENT)
        affordable = hessian_fits(size**2, one_pass) and size**3 / 200 < 5 * one_pass + 1e5
        return affordable and (
            self.loss.is_least_squares or rows.pass_cost(width, gram_order(width)) < 20 * one_pass
        )

    def takes_all(self, n_fits: int) -> bool:
        """Whether the Gram matrix of all the columns costs less than working sets would."""
        rows, width = self.rows, self.loss.n_outputs
        if self.lacks_null or rows.n_columns * width <= 2 * FEWEST_CANDIDATES:
            return True
        if not (self.penalty.selects or self.penalty.positive):
            return True
        one_pass = rows.pass_cost(width, kernels.GRADIENT)
        if not hessian_fits(((1 + rows.n_columns) * width) ** 2, one_pass):
            return False
        if not isinstance(rows, Observations):  # a pass over fewer columns would read as much
            return True
        gram = rows.pass_cost(width, gram_order(width)) + 10 * rows.n_columns**2
        return self.loss.is_least_squares and gram < (8 + n_fits / 2) * one_pass

    def trace(self, alphas: Sequence[float], start: SparseFit | None = None) -> Iterator[SparseFit]:
        """The optimum at each alpha, from the largest down."""
        done = [start] if start and self._is_usable(start) else []
        takes_all = self.takes_all(len(alphas))
        if not done and not (takes_all and self.loss.is_least_squares and not len(self.free)):
            done = [self.null]
            if self.penalty.selects and self.penalty.power and not self.lacks_null and len(alphas) > 1:
                top = self.largest_strength() * (1 - 1e-12) / self.penalty.l1_ratio
                yield from (replace(self.null, alpha=alpha) for alpha in alphas if alpha >= top)
                alphas = [alpha for alpha in alphas if alpha < top]
                done = [replace(self.null, alpha=top)]
        if takes_all:
            yield from self._fit_all(alphas, done)
        else:
            yield from self._screened(list(alphas), done)

    def _is_usable(self, start: SparseFit) -> bool:
        """Whether a warm start is better than none."""

        def objective(sparse: SparseFit) -> float:
            support = sparse.support
            support = support if len(support) < len(self.everything) / 4 else self.everything
            problem, coef = self.problem(support), sparse.on(support)
            loss = problem.evaluate(problem.pack(coef, sparse.fit.intercept))[0].value
            return loss + self.penalty.on(support).value(coef)

        return objective(start) <= objective(self.null)

    def _screened(self, alphas: list[float], done: list[SparseFit]) -> Iterator[SparseFit]:
        at_null = not len(done[-1].support) or done[-1].fit is self.null.fit
        levels = self.null_levels if at_null else self._entry_strengths(done[-1:], None)[:, 0]
        forecast = Forecast(levels, min(self.penalty.at(done[-1].alpha).threshold, levels.max()))
        kept, batch = self.free, max(min(BATCH, 2**20 // len(levels)) // self.loss.n_outputs, 1)
        n_wanting = np.count_nonzero(levels > self.penalty.at(alphas[0]).threshold) if alphas else 0
        tried: list[SparseFit] = []  # fits that the last check refused
        while alphas:
            supports = np.unique(np.concatenate([kept, *(sparse.support for sparse in done[-2:] + tried)]))
            count = 2 * batch if len(supports) < 32 else min(len(tried) + batch, 2 * batch)
            some = alphas[: count if len(alphas) > count + batch // 2 else None]
            thresholds = np.array([self.penalty.at(alpha).threshold for alpha in some])
            most = max(len(supports), FEWEST_CANDIDATES // self.loss.n_outputs, 8)
            if len(alphas) == 1 and tried and len(tried[0].support) > 0.93 * len(tried[0].columns):
                most *= 3  # nearly every candidate came in, so many more will
            columns = np.union1d(supports, forecast.candidates(thresholds[-1], supports, most))
            if len(columns) > 0.9 * len(self.everything):
                yield from self._fit_all(alphas, done, tried)
                return
            problem = self.problem(columns)
            is_rough = len(alphas) == 1 and int(n_wanting) > most
            is_rough &= self.penalty.power == 1 and (len(columns) > 1000 or not self.loss.is_least_squares)
            tried = list(self._fit_each(problem, columns, some, done, tried, is_rough))
            each = self._entry_strengths(tried, problem.rows)
            del problem  # so that the next copy can have its memory
            each[columns] = np.minimum(each[columns], thresholds)
            # With no threshold to compare with, leave out what rounding could cause.
            limits = np.where(thresholds > 0, thresholds * (1 + 1e-7), 1e-9 * levels.max())
            violators, refused = np.divmod(np.flatnonzero(each > limits[-1]), len(some))
            is_over = each[violators, refused] > limits[refused]
            n_right = 0 if is_rough else int(refused[is_over].min(initial=len(some)))
            n_wanting = np.count_nonzero(is_over)
            yield from tried[:n_right]
            done, tried, alphas = (done + tried[:n_right])[-2:], tried[n_right:], alphas[n_right:]
            kept = self.free if n_right else columns  # with no progress the set must grow, or it might cycle
            forecast = Forecast.after(each, thresholds, violators[is_over])
            del each

    def _fit_all(
        self, alphas: Sequence[float], done: list[SparseFit], tried: Sequence[SparseFit] = ()
    ) -> Iterator[SparseFit]:
        columns, rows = self.everything, self.rows
        is_read_often = len(alphas) > 4 and not self.loss.is_least_squares
        if is_read_often and isinstance(rows, Observations) and is_worth_copying(rows.design):
            columns = columns.copy()
        return self._fit_each(self.problem(columns), self.everything, alphas, done, tried)

    def _fit_each(
        self,
        problem: Problem,
        columns: Array,
        alphas: Sequence[float],
        done: list[SparseFit],
        tried: Sequence[SparseFit] = (),
        is_rough: bool = False,
    ) -> Iterator[SparseFit]:
        """The fits on these columns. Each starts from an earlier try, or else from the fits before it."""
        settings = replace(self.settings, tol=max(self.settings.tol, ROUGH)) if is_rough else self.settings
        penalty = self.penalty.on(columns)
        solver = ProximalNewton(problem, settings, len(alphas), penalty.power if penalty.strength else 1)
        latest = [(old.alpha, problem.pack(old.on(columns), old.fit.intercept)) for old in done]
        latest = latest or [(inf, problem.null_start())]
        if solver.is_exact and penalty.power:
            for first in range(0, len(alphas), 32):
                some = alphas[first : first + 32]
                fits = solver.solve_exactly(penalty, some, latest[-1][1])[1]
                yield from map(SparseFit, some, repeat(columns), fits)
            return
        extrapolates = self.penalty.power >= 1 and not (self.loss.has_domain or solver.is_exact)
        for k, alpha in enumerate(alphas):
            theta = latest[-1][1]
            if k < len(tried):
                theta = problem.pack(tried[k].on(columns), tried[k].fit.intercept)
            elif extrapolates:
                predicted = solver.predicted(penalty.at(alpha))
                theta = _extrapolate(latest, alpha, problem.n_outputs) if predicted is None else predicted
            theta, fit = solver.solve(penalty.at(alpha), theta)
            if penalty.power == 0 and alpha:
                theta, fit = improve_subset(solver, penalty.at(alpha), theta, fit)
            if problem.n_outputs > 1:
                fit.coef = _centred_across_classes(fit.coef, penalty)
            if done:
                fit.separating = self.null.fit.separating
                fit.n_iter += tried[k].fit.n_iter if k < len(tried) else 0
            latest = [latest[-1], (alpha, theta)]
            yield SparseFit(alpha, columns, fit)

    def _entry_strengths(self, fits: list[SparseFit], selected: Rows | None) -> Array:
        """The threshold at which each column would enter each fit. `selected` has the fits' columns."""
        curvature = None
        if self.penalty.power < 1:
            curvature = np.column_stack([self.curvatures(sparse) for sparse in fits])
        return self.penalty.entry_strength(self.gradients(fits, selected), curvature)


def _centred_across_classes(coef: Array, penalty: Penalty) -> Array:
    """Adding a number to a column in every class changes no probability. Where the penalty too is level
    in that direction, pick one of the tied optima: the same one whatever the route to it."""
    if penalty.positive:
        return coef
    if penalty.power == penalty.l1_ratio == 1:
        shift = np.sort(coef, axis=1)[:, (coef.shape[1] - 1) // 2]
    else:
        shift = np.zeros(len(coef))
    return coef - np.where(penalty.factor_of_each(len(coef)) > 0, shift, coef.mean(axis=1))[:, None]


def _extrapolate(latest: list[tuple[float, Array]], alpha: float, width: int) -> Array:
    """The line through the last two optima, at `alpha`. No coefficient changes its sign."""
    (far, older), (near, theta) = latest[0], latest[-1]
    if not alpha < near < min(far, 2 * alpha) or far == inf:
        return theta
    ahead = theta + min((near - alpha) / (far - near), 2) * (theta - older)
    ahead[width:] *= ahead[width:] * theta[width:] > 0
    return ahead
