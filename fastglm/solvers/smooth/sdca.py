"""Stochastic dual coordinate ascent (Shalev-Shwartz and Zhang 2013): for least squares, Kaczmarz's method.

Under an even ridge the optimum is `X' duals`, where `ridge * duals + slopes = 0`, and a visit to a row solves
that row's equation. Common columns, which slow a gradient method, do no harm, and no vector is as long as the
coefficients. The intercept is the multiplier of the constraint that the duals sum to zero.
"""

from functools import partial

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows, sum_rows, using_threads
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers import check, costs
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit, Settings

INTERCEPT_SHARE = 0.02  # of a row's move. More would make the rows look alike.
PATIENCE = 6  # rounds, in which the gap must halve
HARD, SOLVED = 2, 0.02  # gaps of a row, over the mean gap
# Shares of the goal. The error lies in common columns, where a small gap leaves a large gradient.
POLISH, FINE_POLISH = 1e-2, 1e-5
EXACT_FIT = 1e-10  # of the first gap: with no ridge the loss ends at zero, and is no scale
FEWEST_COEFFICIENTS = 4096
LONG_ROW = 60  # non-zeros, with L-BFGS's vector work counted as such
# A typical row's square over the ridge: below the first L-BFGS needs few steps, above the second rows clash.
EASY, TANGLED = 0.03, 4


class SDCA:
    """The duals and the coefficients of a problem whose rows are sparse, with their sums of `squares`."""

    def __init__(self, problem: Problem, rows: Observations, squares: Array) -> None:
        width, self.ridge = problem.n_outputs, problem.quadratic.scalar
        self.theta, self.duals, self.gaps = problem.null_start(), np.zeros((rows.n_rows, width)), 0 * squares
        self.intercept, self.coef = self.theta[:width], self.theta[width:]
        self.kernel = kernels.RowAction(
            rows.batch(problem.spec), self.ridge, squares, self.duals, self.theta, self.gaps
        )
        self.share, self.square = INTERCEPT_SHARE * problem.fit_intercept, squares.mean()
        self.pull = self.share * self.square  # the square of the column that the intercept acts as
        self.visit_cost, self.rng = 70 + 2 * rows.design.row_cost(width), np.random.default_rng(0)

    def visit(self, rows: Array) -> Array:
        """The sums of the loss, the curvature and the gap that these rows had."""
        kernel = partial(self.kernel.visit, self.rng.permutation(rows), self.pull)
        with using_threads(1):  # each row's step starts from the one before
            return sum_rows(kernel, 3, len(rows), self.visit_cost)

    def visit_all(self) -> tuple[float, float]:
        """The objective, and twice the duality gap. Both are means over the visits, so they err high."""
        n_rows = len(self.duals)
        self.intercept += self.pull * np.einsum("ik->k", self.duals)
        loss, curvature, gap = self.visit(np.arange(n_rows))
        excess = np.einsum("ik->k", self.duals)
        self.pull = self.share * (self.square + self.ridge * n_rows / curvature)
        gap += self.ridge * self.pull / INTERCEPT_SHARE * (excess @ excess)
        if len(excess) > 1 and self.share:  # a rare class has less curvature: half its slopes' sizes
            gap += 2 * self.ridge * (excess**2 / (np.einsum("ik->k", abs(self.duals)) + check.TINY)).sum()
        return loss + self.ridge / 2 * kernels.inner(self.coef, self.coef), gap

    def visit_hardest(self) -> None:
        """Go back to the rows with the most gap, such as near copies, for at most one more epoch's work."""
        typical, budget = self.gaps.mean(), len(self.gaps)
        hard = np.flatnonzero(self.gaps > HARD * typical)
        while 0 < len(hard) < budget:
            self.visit(hard)
            budget -= len(hard) + len(self.gaps) // 100
            hard = hard[self.gaps[hard] > SOLVED * typical]


def suits_sdca(problem: Problem) -> bool:
    return problem.size > max(problem.rows.n_rows, FEWEST_COEFFICIENTS) and problem.rows.can_gather


def fit_by_rows(problem: Problem, settings: Settings) -> Fit | None:
    """The optimum, or a failure that may serve as a start; `None` where L-BFGS is likely to be quicker.

    With no ridge this needs rows that can be fitted exactly, and gives the coefficients of least norm.
    """
    if not suits_sdca(problem):
        return None
    rows = problem.rows.gathered()
    if (squares := _squares_if_suited(problem, rows)) is None:
        return None
    ascent, gaps = SDCA(problem, rows, squares), list[float]()
    polish = FINE_POLISH if costs.is_worth_polishing(problem.pass_cost()) else POLISH
    with np.errstate(all="ignore"):
        while True:
            value, gap = ascent.visit_all()
            if not np.isfinite(value + gap):
                return None
            if settings.on_step:
                settings.on_step(value)
            gaps.append(gap)
            goal = settings.tol * (
                check.goal_share(rows.n_rows) * value if ascent.ridge else EXACT_FIT * gaps[0]
            )
            is_stuck = len(gaps) > PATIENCE and gap > gaps[-1 - PATIENCE] / 2
            if gap <= polish * goal or is_stuck or len(gaps) >= settings.max_iter:
                break
            ascent.visit_hardest()
    return Fit(
        *problem.unpack(ascent.theta), len(gaps), check.check_gap(problem, value, gap / 2, settings.tol)
    )


def _squares_if_suited(problem: Problem, rows: Observations) -> Array | None:
    """Each row's sum of squares, if the problem is one for this method."""
    design, ridge = rows.design, problem.quadratic.scalar
    # Visits cannot share vector instructions, so they need long rows, or long vectors for L-BFGS.
    is_long = design.nonzeros_a_row + costs.VECTOR_WORK * problem.size / rows.n_rows > LONG_ROW
    if design.n_dense or not is_long:
        return None
    if not (problem.loss.is_convex and problem.quadratic.is_scalar) or problem.spec.centre.any():
        return None
    if not ridge and not problem.loss.is_least_squares:
        return None
    squares = np.empty(rows.n_rows)
    kernel = partial(kernels.write_row_squares, design.matrix, squares)
    for_rows(kernel, rows.n_rows, design.row_cost())
    typical = rows.weighted_sum(squares) / rows.n_rows
    is_easy = typical * problem.n_outputs < EASY * ridge
    is_tangled = rows.n_columns < rows.n_rows and typical > TANGLED * ridge
    return None if is_easy or is_tangled else squares
