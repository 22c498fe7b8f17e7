"""Fits under a penalty that is not a plain ridge: where they start, and which columns they work on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.penalties import Penalty
from fastglm.solvers.problem import Fit
from fastglm.solvers.proximal.kkt import Columnwise, PathPoint
from fastglm.solvers.proximal.newton import ProximalNewton
from fastglm.solvers.proximal.subproblem import SubproblemCache
from fastglm.solvers.proximal.working_set import FEWEST_CANDIDATES, WorkingSets, fit_on_all
from fastglm.solvers.smooth.curvature import gram_order
from fastglm.solvers.smooth.newton import fit_smooth
from fastglm.solvers.smooth.preconditioner import hessian_fits


class Screen(Columnwise):
    """Fits of one loss, under a penalty at any strength."""

    @property
    def lacks_null(self) -> bool:
        """Whether a predictor of zero is outside the domain of the loss."""
        return self.loss.has_domain and not self.fit_intercept

    @cached_property
    def null(self) -> PathPoint:
        """The fit of the unpenalised columns."""
        settings = replace(self.settings, on_step=None, tol=1e-16, max_iter=1000)
        if self.lacks_null:
            fit = fit_smooth(self.problem(self.everything, self.penalty.alpha), settings)
            return PathPoint(inf, self.everything, replace(fit, coef=self._allowed(fit.coef)))
        problem = self.problem(self.free)
        if self.penalty.positive and len(self.free):
            bound = Penalty(0.0, positive=True)
            solver = ProximalNewton(SubproblemCache(problem, bound, 1), settings)
            return PathPoint(inf, self.free, solver.as_fit(solver.solve(bound, problem.null_start())))
        fit = fit_smooth(problem, settings)
        fit.separating = None if fit.separating is None else self.free[fit.separating]
        return PathPoint(inf, self.free, fit)

    def _allowed(self, coef: Array) -> Array:
        return coef.clip(0) if self.penalty.positive else coef

    @cached_property
    def null_levels(self) -> Array:
        return self.entry_levels([self.null])[:, 0]

    def largest_strength(self) -> float:
        """The least strength at which every penalised coefficient is zero."""
        return float(self.null_levels.max(initial=0))

    def is_empty_at(self, alpha: float) -> bool:
        return bool(np.isin(next(self.trace([alpha])).support, self.free).all())

    def fit(self, start: Fit | None) -> Fit:
        """The optimum at the penalty's own alpha."""
        penalty, near = self.penalty, None
        if start is not None:
            near = PathPoint(inf, self.everything, replace(start, coef=self._allowed(start.coef)))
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

    def _check_separation(self, sparse: PathPoint, columns: Array) -> None:
        if len(columns) and not self.loss.is_least_squares:
            separating = fit_smooth(self.problem(columns), replace(self.settings, on_step=None)).separating
            if separating is not None:
                sparse.fit.separating = columns[separating]

    def _from_sample(self) -> PathPoint | None:
        """A start that saves most of the passes, where rows far outnumber the coefficients."""
        count, size = self.rows.n_rows // 16, (1 + self.rows.n_columns) * self.loss.n_outputs
        can_gain = not (self.loss.is_least_squares or self.loss.has_domain) and self.penalty.power >= 1
        if not can_gain or count < max(30 * size, 2000):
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
            self.loss.is_least_squares or rows.pass_cost(width, gram_order(width)) < 60 * one_pass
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

    def trace(self, alphas: Sequence[float], start: PathPoint | None = None) -> Iterator[PathPoint]:
        """The optimum at each alpha, from the largest down."""
        if start and self._is_usable(start):
            return self._from(start, alphas)
        if self.loss.is_least_squares and not len(self.free) and self.takes_all(len(alphas)):
            return fit_on_all(self, alphas, [])  # the Gram matrix is all that it needs
        penalty, null = self.penalty, self.null
        if len(alphas) == 1 or not (penalty.selects and penalty.power) or self.lacks_null:
            return self._from(null, alphas)
        top = self.largest_strength() * (1 - 1e-12) / penalty.l1_ratio
        empty = [replace(null, alpha=alpha) for alpha in alphas if alpha >= top]
        return chain(empty, self._from(replace(null, alpha=top), alphas[len(empty) :]))

    def _from(self, start: PathPoint, alphas: Sequence[float]) -> Iterator[PathPoint]:
        fits: Iterable[PathPoint] = []
        if alphas and self.takes_all(len(alphas)):
            fits = fit_on_all(self, alphas, [start])
        elif alphas:
            is_null = start.fit is self.null.fit or not len(start.support)
            levels = self.null_levels if is_null else self.entry_levels([start])[:, 0]
            fits = WorkingSets(self, alphas, start, levels)
        for sparse in fits:
            sparse.fit.separating = self.null.fit.separating  # no penalty holds the free columns
            yield sparse

    def _is_usable(self, start: PathPoint) -> bool:
        """Whether a warm start is better than none."""

        def objective(sparse: PathPoint) -> float:
            support = sparse.support
            support = support if len(support) < len(self.everything) / 4 else self.everything
            problem, coef = self.problem(support), sparse.on(support)
            loss = problem.evaluate(problem.pack(coef, sparse.fit.intercept))[0].value
            return loss + self.penalty.on(support).value(coef)

        return objective(start) <= objective(self.null)
