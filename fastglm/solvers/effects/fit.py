"""Newton's method for any family, with each step found by eliminating the levels."""

from dataclasses import replace
from functools import partial
from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.solvers import check, costs
from fastglm.solvers.certain import Certain
from fastglm.solvers.effects.levels import Levels
from fastglm.solvers.effects.redundancy import Redundancy
from fastglm.solvers.effects.schur import TIGHT, SchurFactor
from fastglm.solvers.effects.start import start_from_y
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.hessian import Hessian, preconditioned_by
from fastglm.solvers.smooth.lbfgs import Curvature, Point
from fastglm.solvers.smooth.newton import fit_by_newton

# Tolerances of conjugate gradients. A step leaves its square of the gain to the next step.
LOOSE = 1e-3
FIRST_STEP, FOR_ERRORS = 1e-5, 1e-4  # of least squares: for its first step, and for the slopes' covariance
SIX_DIGITS, MOST_SLOPES_KEPT = 1e-6, 256
FEW_ROWS = 1024  # which as a rule show that a step was long


def fit_effects(
    problem: Problem, levels: Levels, settings: Settings, warm: Array | None = None
) -> Fit | None:
    """The optimum of a smooth problem whose design has these `levels`."""

    def fit_rest(rows: Rows) -> Fit:
        rest = _Remembering(rows, problem.spec, problem.quadratic, problem.fit_intercept)
        hessian = LevelHessian(rest, levels)
        start = start_from_y(rest, levels, hessian.solve_squares) if warm is None else warm
        return hessian.settled(fit_by_newton(rest, settings, start, hessian))

    return Certain.of_levels(problem, levels.factors).fit(fit_rest, settings.tol)


class _Remembering(Problem):
    """Newton's method asks for the gradient again where its line search has just found it."""

    latest: tuple[Point, Array] | None = None

    def evaluate(self, theta: Array, order: int = kernels.GRADIENT) -> tuple[Point, Array]:
        if order != kernels.GRADIENT:
            return super().evaluate(theta, order)
        if not (self.latest and self.latest[0].theta is theta):
            self.latest = super().evaluate(theta)
        # A copy, since the point's curvature will refer to this problem, and a cycle would keep its memory.
        return replace(self.latest[0]), self.latest[1]


class LevelHessian(Hessian):
    """The curvature of a problem with factors, and of others on the same design."""

    def __init__(self, problem: Problem, levels: Levels) -> None:
        super().__init__()
        self.problem, self.levels = problem, levels
        self.tol = FOR_ERRORS if problem.loss.is_least_squares else LOOSE
        self.tol = TIGHT if costs.is_worth_polishing(levels.cost) else self.tol
        self.slope_root: Array | None = None
        self.redundancy: Redundancy | None = None  # from the first Hessian, in which every row counts
        self.is_null: Array | None = None
        self.start: Array | None = None  # for the next factor's conjugate gradients
        self.n_used = 0
        self.latest: tuple[Array, SchurFactor] | None = None  # with the theta at which it was taken

    def at(self, problem: Problem, theta: Array, is_far: bool = False) -> Point:
        if problem.n_groups != self.levels.n_groups:  # the search for separation, on the unpenalised columns
            return super().at(problem, theta, is_far)
        point = problem.evaluate(theta)[0]
        if point.value == inf:
            return point
        if problem.n_outputs > 1 and not problem.loss.is_least_squares:
            point.curvature = self._of_softmax(problem, theta, is_far)
            return point
        is_own, is_squares = problem is self.problem, problem.loss.is_least_squares
        if is_own and self.latest and not self._is_stale(theta - self.latest[0]):
            factor, tol = self.latest[1], LOOSE
        else:
            self.latest = None if is_own else self.latest  # to free its memory first
            squares = (
                problem if is_squares else problem.weighted_squares(partial(problem.row_curvatures, theta))
            )
            factor, tol = self._factor(problem, squares, point.gradient), FIRST_STEP if is_squares else LOOSE
            self.latest = (theta, factor) if is_own else self.latest
        solve = partial(factor.solve, tol=TIGHT if factor.tol == TIGHT else tol)
        point.curvature = Curvature(solve, False, factor.n_used < self.n_used, converged=factor.converged)
        return point

    def solve_squares(self, squares: Problem, gradient: Array) -> Array:
        """Divide by the Hessian of least squares on the same design."""
        return self._factor(self.problem, squares, gradient).solve(gradient, LOOSE)

    def refine(self, problem: Problem, point: Point, step: Array) -> bool:
        """A `SchurFactor` turns to QR by itself."""
        return False

    def _is_stale(self, drift: Array) -> bool:
        loss = self.problem.loss
        if loss.is_least_squares:
            return False
        few_then_all = self.problem.on_sample(FEW_ROWS), self.problem
        return not loss.is_canonical or any(
            own.largest_move(drift) > check.safe_move(loss) for own in few_then_all
        )

    def _factor(self, problem: Problem, squares: Problem, gradient: Array | None = None) -> SchurFactor:
        if problem is not self.problem:
            return SchurFactor(squares, self.levels, TIGHT)
        factor = SchurFactor(squares, self.levels, self.tol, self.is_null, self.start, gradient)
        self.start = factor.start
        if not self.redundancy:
            self.redundancy, self.is_null = Redundancy.of(factor), factor.is_null
            self.n_used = factor.n_used
            self.slope_root = _slope_root(factor, self.redundancy) if problem.loss.is_least_squares else None
        return factor

    def _of_softmax(self, problem: Problem, theta: Array, is_far: bool) -> Curvature:
        """Each class's own Hessian preconditions the whole one."""
        weighings = [partial(_class_curvatures, problem, theta, k) for k in range(problem.n_outputs)]
        factors = [self._factor(problem, problem.weighted_squares(weigh)) for weigh in weighings]

        def solve(gradient: Array) -> Array:
            parts = gradient.reshape(problem.n_groups, -1).T
            step = np.column_stack(
                [factor.solve(part, None) for factor, part in zip(factors, parts, strict=True)]
            )
            return (step - step.mean(axis=1, keepdims=True)).ravel()

        lacks_rank = any(factor.n_used < self.n_used for factor in factors)
        return preconditioned_by(Curvature(solve, True, lacks_rank), problem, theta, is_far)

    def settled(self, fit: Fit) -> Fit:
        """The same fit, with the coefficients that the manual names where the data leave them open."""
        problem, redundancy = self.problem, self.redundancy
        assert redundancy
        theta = problem.pack(fit.coef, fit.intercept).reshape(problem.n_groups, -1)
        rounded = redundancy.others.rounded_columns()
        is_least_norm = problem.loss.is_least_squares and rounded is None
        coef, intercept = problem.unpack(
            (redundancy.of_least_norm if is_least_norm else redundancy.without_last)(theta)
        )
        return replace(
            fit,
            coef=coef,
            intercept=intercept,
            rounded=rounded,
            slope_root=self.slope_root,
            rank=redundancy.rank - problem.fit_intercept,
        )


def _slope_root(factor: SchurFactor, redundancy: Redundancy) -> Array | None:
    """For `Fit.slope_root`: only where it is all that a summary needs, and right to six digits."""
    count = min(run.start for run in factor.levels.factors)
    is_open = redundancy.is_empty[1:count].any() or redundancy.others.takes_part(factor.sizes)[1:count].any()
    is_blurred = factor.extra.size or factor.error > SIX_DIGITS
    if is_open or is_blurred or factor.squares.quadratic.diagonal.any() or not 1 < count <= MOST_SLOPES_KEPT:
        return None
    return np.transpose(np.linalg.qr(factor.whitened(np.arange(1, count)), mode="r")).copy()


def _class_curvatures(problem: Problem, theta: Array, k: int, block: Observations) -> Array:
    """Each row's weight in the Hessian of class k."""
    chance = block.design.predictor(*problem.unpack(theta), block.offset, problem.loss.response)[:, k]
    return chance * (1 - chance) * (1.0 if block.weights is None else block.weights)
