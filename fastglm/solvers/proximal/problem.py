"""A penalised loss as a function of any set of the columns, and fits that use few of them."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from typing import Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.design.subsets import selector, transposed_times
from fastglm.families import Loss
from fastglm.penalties import Regularizer
from fastglm.solvers import costs
from fastglm.solvers.linalg.cholesky import ALIASED
from fastglm.solvers.linalg.qr import by_cholesky
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.proximal.feasible import feasible_start
from fastglm.solvers.proximal.newton import ProximalNewton
from fastglm.solvers.proximal.subproblem import SubproblemCache
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.curvature import gram_order
from fastglm.solvers.smooth.lbfgs import Point
from fastglm.solvers.smooth.newton import fit_smooth

FEWEST_CANDIDATES = 96  # coefficients that a working set may add: fewer would save nothing
NULL_TOL, NULL_ITERATIONS = 1e-16, 1000  # the null model sets the first alpha, so it is fitted to rounding
EDGE_ITERATIONS = 15  # where it may jam against the edge of the domain, and is only a start
VALLEY = 1e5  # a condition number, at which the gain of a sweep is too small to show what is left
MOST_COMPARED = 128  # columns whose Gram matrix is worth making to find that number


@dataclass(slots=True)
class PathPoint:
    """A fit whose `coef` has rows for `columns` alone. The other coefficients are zero."""

    alpha: float
    columns: Array
    fit: Fit
    exact: Point | None = None  # the loss and its gradient in `columns`, where a Gram matrix gave them
    lacks_rank: bool = False  # whether the last Gram matrix may have lost a direction among the non-zeros
    is_swept: bool = False  # whether there was no Gram matrix

    @classmethod
    def of(cls, alpha: float, columns: Array, fit: Fit) -> Self:
        """From a fit on a copy of the columns, which knows them by their places in it."""
        fit.separating = None if fit.separating is None else columns[fit.separating]
        return cls(alpha, columns, fit)

    @property
    def support(self) -> Array:
        return self.columns[self.fit.coef.any(axis=1)]

    def on(self, columns: Array) -> Array:
        """The coefficients of other columns, which are in order and include the support."""
        if columns is self.columns or (len(columns) == len(self.columns) and (columns == self.columns).all()):
            return self.fit.coef
        coef, kept = np.zeros((len(columns), self.fit.coef.shape[1])), self.fit.coef.any(axis=1)
        coef[np.searchsorted(columns, self.columns[kept])] = self.fit.coef[kept]
        return coef

    def moved_to(self, columns: Array) -> Self:
        return type(self)(self.alpha, columns, replace(self.fit, coef=self.on(columns)))


class PenalizedProblem:
    """The loss on all the rows plus a penalty, at any alpha."""

    def __init__(
        self, rows: Rows, loss: Loss, penalty: Regularizer, fit_intercept: bool, settings: Settings
    ) -> None:
        self.rows, self.loss, self.penalty, self.fit_intercept = rows, loss, penalty, fit_intercept
        self.settings = settings
        self.everything, self.required = np.arange(rows.n_columns), penalty.required_columns(rows.n_columns)
        self.steepest = 0.0  # the largest slope of a gathered row, among all the `gradients` so far
        self.last_gradient: tuple[PathPoint, Array] | None = None  # of a lone point, by column and output

    def restrict(self, columns: Array) -> Self:
        """The same, with a copy of these columns alone."""
        rows = self.rows.map(selector(columns))
        return type(self)(rows, self.loss, self.penalty.restrict(columns), self.fit_intercept, self.settings)

    def smooth_part(self, columns: Array, ridge: float = 0.0) -> Problem:
        """The loss and the fixed quadratic, on a copy of these columns or on `everything` in place."""
        rows = self.rows if columns is self.everything else self.rows.map(selector(columns))
        fixed = self.penalty.fixed and self.penalty.fixed.on(np.r_[0, 1 + columns])
        quadratic = Regularizer(ridge, fixed=fixed).quadratic(len(columns))
        return Problem.of(rows, self.loss, quadratic, self.fit_intercept)

    def with_ridge(self, alpha: float) -> Problem:
        """The loss and all of the squared penalty at this alpha, with the rows together if they have room."""
        rows = self.rows.gathered() if self.rows.can_gather else self.rows
        quadratic = self.penalty.at(alpha).quadratic(rows.n_columns)
        return Problem.of(rows, self.loss, quadratic, self.fit_intercept)

    def objective(self, point: PathPoint, alpha: float) -> float:
        columns = self.penalty.whole_blocks(point.support)
        columns = columns if len(columns) < len(self.everything) / 4 else self.everything
        smooth, coef = self.smooth_part(columns), point.on(columns)
        loss = smooth.evaluate(smooth.pack(coef, point.fit.intercept))[0].value
        return loss + self.penalty.restrict(columns).at(alpha).value(coef)

    @property
    def kinkless(self) -> Array:
        """The columns in which the objective is smooth, but for their bounds."""
        penalty = self.penalty
        is_smooth = penalty.is_ridge or (penalty.is_convex and not penalty.selects)
        return self.everything if is_smooth else penalty.free_columns()

    @cached_property
    def valley(self) -> Array:
        """The `kinkless` columns, if they are nearly collinear. Of many, only the fullest count.

        Sweeps make no headway along such a valley, and have no duality gap to notice it by.
        """
        if len(columns := self.kinkless) > MOST_COMPARED:
            squares = self.smooth_part(columns).weighted_squares()
            sums = squares.evaluate(np.zeros(squares.size), kernels.DIAGONAL)[1][1 + squares.size :]
            fullness = np.sqrt(sums) / np.where(squares.reach[1:] > 0, squares.reach[1:], 1)
            # A heavy tail makes a column look empty, so the free and the dense ones go first.
            is_dense = columns < self.rows.sample(1).design.n_dense
            priority = 1 * is_dense + np.isin(columns, self.penalty.free_columns())
            columns = np.sort(columns[np.lexsort((fullness, priority))[-MOST_COMPARED:]])
        if len(columns) < 2:
            return columns[:0]
        squares = self.smooth_part(columns).weighted_squares()
        gram = squares.evaluate(np.zeros(squares.size), kernels.GRAM)[1].reshape(squares.size, -1)
        return columns if by_cholesky(squares, gram)[2] > VALLEY else columns[:0]

    @cached_property
    def gathers_freely(self) -> bool:
        """Whether having the rows together costs less than a pass, so that copies of columns pay."""
        return self.rows.gather_cost() <= self.rows.pass_cost(1, kernels.GRADIENT) / 2

    @property
    def lacks_null(self) -> bool:
        """Whether the empty model is outside the loss's domain, for want of an intercept or by bounds."""
        return self.loss.has_domain and not (self.fit_intercept and self._emptiest)

    @cached_property
    def null(self) -> PathPoint:
        """The fit at an infinite alpha: that of the unpenalised columns. If there is none, it is a start."""
        if not self.lacks_null and self._emptiest:
            return self._emptiest
        fit = fit_smooth(self.smooth_part(self.everything, self.penalty.alpha), self._null_settings)
        return PathPoint(inf, self.everything, replace(fit, coef=self.penalty.clip(fit.coef)))

    @property
    def _null_settings(self) -> Settings:
        max_iter = EDGE_ITERATIONS if self.loss.has_edge else NULL_ITERATIONS
        return replace(self.settings, on_step=None, tol=NULL_TOL, max_iter=max_iter)

    @cached_property
    def _emptiest(self) -> PathPoint | None:
        """With each penalised coefficient as near to zero as it may be, if such a fit is in the domain."""
        columns = self.penalty.free_columns() if self.penalty.bounds is None else self.required
        problem = self.smooth_part(columns)
        if self.penalty.bounds is None or not len(columns):
            return PathPoint.of(inf, columns, fit_smooth(problem, self._null_settings))
        limit = self.penalty.restrict(columns).at_infinity(len(columns))
        solver = ProximalNewton(SubproblemCache(problem, limit, 1), self._null_settings)
        try:
            outcome = solver.solve(0.0, feasible_start(problem, limit))
        except NotFiniteError:
            if not self.loss.has_domain:
                raise
            return None
        return PathPoint.of(inf, columns, solver.as_fit(outcome))

    @cached_property
    def null_scores(self) -> Array:
        return self.scores([self.null])[:, 0]

    def alpha_max(self) -> float:
        """The least alpha at which every penalised coefficient is zero, for a penalty that selects."""
        return float(self.null_scores.max(initial=0))

    def gradients(self, points: list[PathPoint], selected: Rows | None = None) -> Array:
        """The slope of the loss by column, fit and output, from one pass.

        The points have the same columns, and `selected` is the rows with those columns alone. The columns
        count as centred, since a large mean would magnify what is left of the intercept's slope.
        """
        rows, select = self.rows, selector(points[0].columns)
        slopes_of = partial(_slopes, self.loss, points)

        def products(block: Observations) -> Array:
            slopes = slopes_of(select(block))
            return np.vstack([slopes.sum(axis=0), transposed_times(block.design, slopes)])

        if self.gathers_freely:  # each row's slope can be centred, so that X needs no centre
            block = rows.gathered()
            slopes = slopes_of(selected.gathered() if selected else select(block))
            if self.fit_intercept:
                mean = np.einsum("ik->k", slopes) / block.total_weight()
                slopes -= mean if block.weights is None else np.outer(block.weights, mean)
            self.steepest = max(self.steepest, slopes.max(), -slopes.min())
            gradients = transposed_times(block.design, slopes)
        else:
            sums = rows.fold(products)
            gradients = sums[1:] - self.fit_intercept * np.outer(rows.centre(), sums[0])
        if not kernels.all_finite(gradients.ravel()):
            raise NotFiniteError
        self.last_gradient = (points[0], gradients) if len(points) == 1 else None
        return gradients.reshape(rows.n_columns, len(points), -1)

    def scores(self, points: list[PathPoint], selected: Rows | None = None) -> Array:
        """The threshold at which each column would enter each fit."""
        pull = self.penalty.pull(self.gradients(points, selected))
        if self.penalty.is_convex:
            return self.penalty.score(pull)
        return self.penalty.score(pull, np.column_stack([self.curvatures(point) for point in points]))

    def curvatures(self, point: PathPoint) -> Array:
        """Of the loss in each column, if the intercept follows it."""
        rows = self.rows.map(lambda b: Observations(b.design.without_duplicates(), b.y, b.weights, b.offset))
        problem = Problem.of(rows, self.loss, 0.0, self.fit_intercept)
        theta = problem.pack(point.on(self.everything), point.fit.intercept)
        sums, squares = problem.evaluate(theta, kernels.DIAGONAL)[1].reshape(2, -1)
        with np.errstate(over="ignore", invalid="ignore"):  # the fit refuses such a column
            spread = squares[1:] - self.fit_intercept * sums[1:] ** 2 / max(sums[0], 1e-300)
        return np.where(spread > ALIASED * squares[1:], spread, 0)

    @cached_property
    def patience(self) -> float:
        """What descent may cost at one alpha before a method that factors takes over, if one can."""
        rows, width, penalty = self.rows, self.loss.n_outputs, self.penalty
        may_separate = self.loss.has_flat_tail and (not penalty.alpha or self.null.fit.separating is not None)
        size, one_pass = (1 + rows.n_columns) * width, rows.pass_cost(width, kernels.GRADIENT)
        is_wide = rows.n_rows <= rows.n_columns
        is_pinned = penalty.bounds and np.any(np.equal(penalty.bounds.lower, penalty.bounds.upper))
        n_entries = max(width * rows.n_rows**2, 4 * one_pass / width) if is_wide else size**2
        if (
            may_separate
            or is_pinned
            or not (penalty.has_kinks_at_zero_alone or penalty.is_bridge)
            or n_entries > costs.LARGEST_MATRIX
        ):
            return inf
        if is_wide:
            factors = costs.row_factors(rows.n_rows, width, one_pass) + rows.gather_cost()
        else:
            factors = rows.pass_cost(width, gram_order(width)) + costs.cholesky(size)
        return costs.before_interior_point(factors, one_pass, size)

    def shares_gram(self) -> bool:
        """Whether ridge fits do better with one Gram matrix between them than each on its own."""
        rows, width = self.rows, self.loss.n_outputs
        size, one_pass = (1 + rows.n_columns) * width, rows.pass_cost(width, kernels.GRADIENT)
        affordable = costs.hessian_fits(size**2, one_pass) and costs.cholesky(size) < costs.ridge_fit(
            one_pass
        )
        is_repaid = rows.pass_cost(width, gram_order(width)) < costs.PASSES_A_RIDGE_PATH_GRAM * one_pass
        return affordable and (self.loss.is_least_squares or is_repaid)

    def takes_all(self, n_fits: int) -> bool:
        """Whether the Gram matrix of all the columns costs less than working sets would."""
        rows, width = self.rows, self.loss.n_outputs
        if self.lacks_null or rows.n_columns * width <= 2 * FEWEST_CANDIDATES or not self.penalty.holds_zeros:
            return True
        one_pass = rows.pass_cost(width, kernels.GRADIENT)
        if not costs.hessian_fits(((1 + rows.n_columns) * width) ** 2, one_pass):
            return False
        if not self.gathers_freely:  # a pass over fewer columns would read as much
            return True
        gram = rows.pass_cost(width, gram_order(width)) + costs.GRAM_ENTRY * rows.n_columns**2
        n_passes = costs.PASSES_A_SCREENED_FIT + n_fits * costs.PASSES_A_SCREENED_ALPHA
        return self.loss.is_least_squares and gram < n_passes * one_pass


def predictors(block: Observations, points: list[PathPoint], response: int = kernels.IDENTITY) -> Array:
    """The linear predictors by row, fit and output. The block has the columns that the points have."""
    coef = np.ascontiguousarray(np.concatenate([point.fit.coef for point in points], axis=1))
    intercept = np.concatenate([point.fit.intercept for point in points])
    z = block.design.predictor(coef, intercept, None, response).reshape(block.n_rows, len(points), -1)
    if block.offset is not None:
        z += block.offset.reshape(block.n_rows, 1, -1)
    return z


def _slopes(loss: Loss, points: list[PathPoint], block: Observations) -> Array:
    """The derivative of each row's weighted loss in its predictors, for the fits side by side."""
    if loss.is_logistic and loss.is_canonical and loss.n_outputs == 1 and block.offset is None:
        slopes = predictors(block, points, kernels.LOGIT)[:, :, 0]  # the chances come from the same pass
        slopes -= block.y[:, None]
    else:
        slopes = loss.slopes(block.y, predictors(block, points)).reshape(block.n_rows, -1)
    if block.weights is None:
        return slopes
    return np.where(block.weights[:, None] > 0, slopes, 0) * block.weights[:, None]
