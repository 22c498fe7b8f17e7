"""Fits along a run of penalties, each starting from the one before."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import selector
from fastglm.families import NegativeBinomial
from fastglm.penalties import STRONGEST, Penalty
from fastglm.solvers.dispatch import Task, one_target, solve
from fastglm.solvers.linalg.row_space import RowSpace, turning_pays
from fastglm.solvers.problem import Fit, Problem
from fastglm.solvers.proximal.kkt import PathPoint
from fastglm.solvers.proximal.problem import Screen
from fastglm.solvers.smooth.lbfgs import Settings


class PathSolver:
    """A task at any multiple of its penalty. The `alphas` here are those multiples."""

    def __init__(self, rows: Rows, task: Task, settings: Settings) -> None:
        self.rows, self.task, self.settings = rows, task, settings
        family = task.loss.family
        self.estimates_theta = isinstance(family, NegativeBinomial) and family.theta is None

    @cached_property
    def screen(self) -> Screen:
        rows, task, loss = self.rows, self.task, self.task.loss
        if self.estimates_theta:  # that of the unpenalised columns, from which a path starts
            free = task.penalty.free_columns()
            null_task = replace(task, penalty=Penalty(0.0))
            loss = solve(rows.map(selector(free)), null_task, self.settings).loss or loss
        return Screen(rows, loss, task.penalty, task.fit_intercept, self.settings)

    def _of_each_target(self) -> list["PathSolver"]:
        rows, task = self.rows, self.task
        return [PathSolver(*one_target(rows, task, k), self.settings) for k in range(task.n_targets)]

    def grid(self, count: int, depth: float | None) -> Array:
        """Alphas in geometric steps, down to `depth` times the one at which every coefficient is just zero.

        A penalty that sets nothing to zero starts where every coefficient is nearly so.
        """
        penalty, is_tall = self.task.penalty, self.rows.n_rows > self.rows.n_columns
        tops = self._tops()
        top = tops.max(initial=0) or 1e-15
        if depth is None and penalty.selects:
            depth = (1e-3 if is_tall else 1e-2) ** (2 - penalty.power)
        elif depth is None:  # far enough to free a typical column, however large the largest is
            typical = np.median(tops) / top if len(tops) else 1
            depth = (1e-5 if is_tall else 1e-4) * min(typical, 0.01)
        return top * np.geomspace(1, depth, count)

    def _tops(self) -> Array:
        """Alphas at which to start: the grid takes the largest."""
        if self.task.n_targets > 1:
            return np.concatenate([solver._tops() for solver in self._of_each_target()])
        penalty, screen = self.task.penalty, self.screen
        if screen.lacks_null:
            raise ValueError(f"With the {screen.loss.link} link and no intercept, give the alphas yourself.")
        if penalty.selects:
            top = screen.largest_strength()
            # With a concave penalty, that is only where no column would enter by one quadratic step.
            while penalty.power < 1 and 0 < top < STRONGEST and not screen.is_empty_at(top):
                top *= 1.1
            return np.array([top / penalty.strength])
        # The alpha at which each coefficient is a hundredth of what it would be alone and unpenalised.
        curvatures, factors = screen.curvatures(screen.null), penalty.factor_of_each(self.rows.n_columns)
        pulls = abs(screen.gradients([screen.null])).max(axis=(1, 2))
        used = (factors > 0) & (curvatures > 0) & (pulls > 0)
        small, power = 0.01 * pulls[used] / curvatures[used], penalty.power if penalty.l1_ratio else 2
        slopes = power * penalty.strength * small ** (power - 1) + penalty.squared_strength * small
        return pulls[used] / (slopes * factors[used]).clip(1e-200)

    def trace(self, alphas: Sequence[float]) -> Iterator[PathPoint]:
        """The optimum at each alpha. They must not rise."""
        if self.task.n_targets > 1:
            return self._side_by_side(alphas)
        space = self._row_space(alphas)
        return self._in_row_space(space, alphas) if space else self._one_by_one(alphas)

    def _side_by_side(self, alphas: Sequence[float]) -> Iterator[PathPoint]:
        everything = np.arange(self.rows.n_columns)
        for fits in zip(*(solver.trace(alphas) for solver in self._of_each_target()), strict=True):
            whole = Fit.side_by_side([sparse.moved_to(everything).fit for sparse in fits])
            yield PathPoint(fits[0].alpha, everything, whole)

    def _row_space(self, alphas: Sequence[float]) -> RowSpace | None:
        rows, task = self.rows, self.task
        is_even_ridge = task.penalty.is_quadratic and task.penalty.factors is None and alphas[-1] > 0
        if not is_even_ridge or task.loss.has_domain or not isinstance(rows, Observations):
            return None
        if not turning_pays(rows, task.loss.n_outputs, len(alphas)):
            return None
        return RowSpace.of(Problem.of(rows, task.loss, 0.0, task.fit_intercept), rows)

    def _in_row_space(self, space: RowSpace, alphas: Sequence[float]) -> Iterator[PathPoint]:
        everything = np.arange(self.rows.n_columns)
        trace = PathSolver(space.rows, self.task, self.settings).trace(alphas)
        at_once = min(1 + 2**21 // (len(everything) * self.task.loss.n_outputs), 24)
        while some := list(islice(trace, at_once)):
            for sparse, fit in zip(some, space.turned_back([sparse.fit for sparse in some]), strict=True):
                yield PathPoint(sparse.alpha, everything, fit)

    def _one_by_one(self, alphas: Sequence[float]) -> Iterator[PathPoint]:
        """The fits that gain from sharing their work, and then each of the rest from the one before."""
        task, everything = self.task, np.arange(self.rows.n_columns)
        strengths = [min(alpha * task.penalty.alpha, STRONGEST) for alpha in alphas]
        n_shared, fit = 0, None
        is_plain = not (self.estimates_theta or task.loss.has_edge)
        if is_plain and (not task.penalty.is_quadratic or self.screen.shares_gram()):
            n_shared = sum(strength > 0 or task.penalty.positive for strength in strengths)
            for sparse in self.screen.trace(strengths[:n_shared]):
                yield sparse
            fit = sparse.moved_to(everything).fit if 0 < n_shared < len(alphas) else None
        for strength in strengths[n_shared:]:
            fit = solve(self.rows, replace(task, penalty=task.penalty.at(strength)), self.settings, fit)
            yield PathPoint(strength, everything, fit)
