"""Fits along a run of penalties, each starting from the one before."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.design.subsets import selector
from fastglm.penalties.regularizer import STRONGEST, Regularizer
from fastglm.solvers import costs
from fastglm.solvers.dispatch import Task, one_target, solve
from fastglm.solvers.linalg.row_space import RowSpace
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.problem import PathPoint, PenalizedProblem
from fastglm.solvers.proximal.solve import trace
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.barrier import may_reach_edge

# The last alpha of a grid over its first, with more rows than columns and with fewer.
LASSO_DEPTHS, RIDGE_DEPTHS = (1e-3, 1e-2), (1e-5, 1e-4)
TYPICAL_COLUMN = 0.01  # the most that a typical column's first alpha is taken to be, beside the largest
CONCAVE_GROWTH = 1.1  # of a first alpha at which a concave penalty still admits a column
MOST_TURNED, TURNED_ENTRIES = 24, 2**21  # fits, and their coefficients, that leave the row space together


class PathSolver:
    """A task at any multiple of its penalty. The `alphas` here are those multiples."""

    def __init__(self, rows: Rows, task: Task, settings: Settings) -> None:
        self.rows, self.task, self.settings = rows, task, settings

    @cached_property
    def problem(self) -> PenalizedProblem:
        rows, task, loss = self.rows, self.task, self.task.loss
        if loss.estimates_shape:  # that of the unpenalised columns, from which a path starts
            free = task.penalty.free_columns()
            null_task = replace(task, penalty=Regularizer(0.0))
            loss = solve(rows.map(selector(free)), null_task, self.settings).loss or loss
        return replace(task, loss=loss).on(rows, self.settings)

    def _of_each_target(self) -> list["PathSolver"]:
        rows, task = self.rows, self.task
        return [PathSolver(*one_target(rows, task, k), self.settings) for k in range(task.n_targets)]

    def grid(self, count: int, depth: float | None) -> Array:
        """Alphas in geometric steps, down to `depth` times the one at which every coefficient is just zero.

        A penalty that sets nothing to zero starts where every coefficient is nearly so.
        """
        penalty, is_wide = self.task.penalty, self.rows.n_rows <= self.rows.n_columns
        tops = self._tops()
        top = tops.max(initial=0) or 1e-15
        if depth is None and penalty.selects:
            depth = penalty.path_depth(LASSO_DEPTHS[is_wide])
        elif depth is None:  # far enough to free a typical column, however large the largest is
            typical = np.median(tops) / top if len(tops) else 1
            depth = RIDGE_DEPTHS[is_wide] * min(typical, TYPICAL_COLUMN)
        return top * np.geomspace(1, depth, count)

    def _tops(self) -> Array:
        """Alphas at which to start: the grid takes the largest."""
        if self.task.n_targets > 1:
            return np.concatenate([solver._tops() for solver in self._of_each_target()])
        penalty, problem = self.task.penalty, self.problem
        if problem.lacks_null:
            cause = "bounds that keep it from a constant" if problem.fit_intercept else "no intercept"
            raise ValueError(f"With the {problem.loss.link} link and {cause}, give the alphas yourself.")
        if not penalty.selects:
            gradient, curvature = problem.gradients([problem.null])[:, 0], problem.curvatures(problem.null)
            return penalty.alpha_max(gradient, curvature) / penalty.alpha
        top = problem.alpha_max()
        # With a concave penalty, that is only where no column would enter by one quadratic step.
        while not penalty.is_convex and 0 < top < STRONGEST and not self._is_empty_at(top):
            top *= CONCAVE_GROWTH
        return np.array([top / penalty.alpha])

    def _is_empty_at(self, alpha: float) -> bool:
        return bool(np.isin(next(trace(self.problem, [alpha])).support, self.problem.required).all())

    def trace(self, alphas: Sequence[float]) -> Iterator[PathPoint]:
        """The optimum at each alpha. They must not rise."""
        task = self.task
        if task.n_targets > len(alphas) and task.loss.is_least_squares and task.penalty.is_quadratic:
            return self._each_from_the_last(alphas, None)  # all the targets share each factorisation
        if task.n_targets > 1:
            return self._side_by_side(alphas)
        space = self._row_space(alphas)
        return self._in_row_space(space, alphas) if space else self._one_by_one(alphas)

    def _side_by_side(self, alphas: Sequence[float]) -> Iterator[PathPoint]:
        everything = np.arange(self.rows.n_columns)
        for fits in zip(*(solver.trace(alphas) for solver in self._of_each_target()), strict=True):
            whole = Fit.side_by_side([point.moved_to(everything).fit for point in fits])
            yield PathPoint(fits[0].alpha, everything, whole)

    def _row_space(self, alphas: Sequence[float]) -> RowSpace | None:
        task, penalty = self.task, self.task.penalty
        is_wide = self.rows.n_rows < self.rows.n_columns and self.rows.can_gather
        is_even_ridge = penalty.is_quadratic and penalty.fixed is None and np.ndim(penalty.ridge) == 0
        if not (is_even_ridge and alphas[-1] > 0) or task.loss.has_domain or not is_wide:
            return None
        if not costs.turning_pays(rows := self.rows.gathered(), task.loss.n_outputs, len(alphas)):
            return None
        space = RowSpace.of(rows, Problem.of(rows, task.loss, 0.0, task.fit_intercept).spec.centre)
        return None if not space or space.is_rough else space

    def _in_row_space(self, space: RowSpace, alphas: Sequence[float]) -> Iterator[PathPoint]:
        everything = np.arange(self.rows.n_columns)
        points = PathSolver(space.rows, self.task, self.settings).trace(alphas)
        at_once = min(1 + TURNED_ENTRIES // (len(everything) * self.task.loss.n_outputs), MOST_TURNED)
        while some := list(islice(points, at_once)):
            for point, fit in zip(some, space.turned_back([point.fit for point in some]), strict=True):
                yield PathPoint(point.alpha, everything, fit)

    def _one_by_one(self, alphas: Sequence[float]) -> Iterator[PathPoint]:
        """The fits that gain from sharing their work, and then each of the rest from the one before."""
        task, everything = self.task, np.arange(self.rows.n_columns)
        strengths = [min(alpha * task.penalty.alpha, STRONGEST) for alpha in alphas]
        n_shared, fit = 0, None
        is_plain = not (task.loss.estimates_shape or may_reach_edge(self.rows, task.loss))
        if is_plain and (not task.penalty.is_quadratic or self.problem.shares_gram()):
            n_shared = len(strengths) - (0 if task.penalty.bounds else strengths.count(0))
            for point in trace(self.problem, strengths[:n_shared]):
                yield point
            fit = point.moved_to(everything).fit if 0 < n_shared < len(alphas) else None
        yield from self._each_from_the_last(alphas[n_shared:], fit)

    def _each_from_the_last(self, alphas: Sequence[float], fit: Fit | None) -> Iterator[PathPoint]:
        task, everything = self.task, np.arange(self.rows.n_columns)
        for strength in (min(alpha * task.penalty.alpha, STRONGEST) for alpha in alphas):
            fit = solve(self.rows, replace(task, penalty=task.penalty.at(strength)), self.settings, fit)
            yield PathPoint(strength, everything, fit)
