"""Pick the solver for a family, a penalty and a shape of data."""

from dataclasses import dataclass, replace

import numpy as np

from fastglm._kernels import kernels
from fastglm.design.observations import Observations, Rows
from fastglm.design.schema import Bases
from fastglm.families import Loss, NegativeBinomial
from fastglm.penalties import Penalty
from fastglm.solvers.least_squares.dual import fit_among_rows
from fastglm.solvers.least_squares.krylov import fit_by_lsmr, fit_iteratively
from fastglm.solvers.least_squares.normal import fit_least_squares
from fastglm.solvers.problem import Fit, Problem
from fastglm.solvers.proximal.problem import Screen
from fastglm.solvers.smooth.barrier import fit_up_to_edge
from fastglm.solvers.smooth.gradient_descent import descend
from fastglm.solvers.smooth.lbfgs import Settings
from fastglm.solvers.smooth.newton import fit_smooth
from fastglm.solvers.smooth.preconditioner import hessian_fits
from fastglm.solvers.smooth.theta import fit_with_theta


@dataclass(slots=True)
class Task:
    """Minimise the summed loss plus the penalty."""

    loss: Loss
    penalty: Penalty
    fit_intercept: bool = True
    n_targets: int = 1  # the columns of y, which are fitted apart
    one_vs_rest: bool = False  # whether y is a class index, and target k is `y == k`
    by_descent: bool = False
    learning_rate: float | None = None

    @property
    def method(self) -> str:
        """scikit-learn's nearest name for how it is solved."""
        return "gd" if self.by_descent else "lbfgs" if self.penalty.is_quadratic else "newton-cd"

    @property
    def n_outputs(self) -> int:
        """The linear predictors of a row, over all the targets."""
        return self.loss.n_outputs * self.n_targets

    @property
    def bases(self) -> Bases:
        return Bases.of(bool(self.penalty.alpha), self.fit_intercept)


def solve(rows: Rows, task: Task, settings: Settings, start: Fit | None = None) -> Fit:
    """The optimum. `start` is a fit of the same shape to begin from."""
    loss = task.loss
    if isinstance(loss.family, NegativeBinomial) and loss.family.theta is None:
        return fit_with_theta(
            rows, loss.link, lambda at, near: solve(rows, replace(task, loss=at), settings, near)
        )
    if loss.has_edge and not task.by_descent:
        return fit_up_to_edge(rows, loss, lambda at, near: _solve_inside(at, task, settings, near), start)
    return _solve_inside(rows, task, settings, start)


def _solve_inside(rows: Rows, task: Task, settings: Settings, start: Fit | None) -> Fit:
    loss = task.loss
    if task.by_descent and not task.penalty.is_quadratic:
        raise ValueError("Gradient descent takes only a squared penalty, and no positive=True.")
    if loss.is_least_squares and task.penalty.is_quadratic and not task.by_descent:
        fit = _solve_directly(rows, task, settings)
        if fit and not fit.failure:
            return fit
        start = fit or start
    if task.n_targets > 1:
        return Fit.side_by_side([solve_target(rows, task, settings, start, k) for k in range(task.n_targets)])
    if not task.penalty.is_quadratic:
        return Screen(rows, loss, task.penalty, task.fit_intercept, settings).fit(start)
    problem = Problem.of(rows, loss, task.penalty.ridge, task.fit_intercept)
    if task.by_descent:
        return descend(problem, task.learning_rate, settings)
    return fit_smooth(problem, settings, problem.pack(start.coef, start.intercept) if start else None)


def one_target(rows: Rows, task: Task, k: int) -> tuple[Rows, Task]:
    """The problem of target k alone."""

    def target(block: Observations) -> Observations:
        y = block.y == k if task.one_vs_rest else block.y[:, k]
        return block.with_targets(y, None if block.offset is None else block.offset[:, k])

    return rows.map(target), replace(task, n_targets=1, one_vs_rest=False)


def solve_target(rows: Rows, task: Task, settings: Settings, start: Fit | None, k: int) -> Fit:
    own_start = start and Fit(start.coef[:, [k]], start.intercept[[k]], 0)
    return solve(*one_target(rows, task, k), settings, own_start)


def solve_each(rows: Rows, task: Task, settings: Settings, start: Fit | None, alphas: list[float]) -> Fit:
    """The optimum when each target has a penalty strength of its own."""
    tasks = [replace(task, penalty=task.penalty.at(alpha)) for alpha in alphas]
    return Fit.side_by_side([solve_target(rows, own, settings, start, k) for k, own in enumerate(tasks)])


def _solve_directly(rows: Rows, task: Task, settings: Settings) -> Fit | None:
    """Least squares by a factorisation, unless iterating is quicker and reaches the same answer."""
    problem = Problem.of(rows, task.loss, task.penalty.ridge, task.fit_intercept, task.n_targets)
    n_rows, size, ridge = rows.n_rows, len(problem.ridge), problem.ridge[1:]
    pass_cost, is_unique = rows.pass_cost(1, kernels.GRADIENT), ridge.all()

    def is_affordable(side: int) -> bool:
        quick = side**3 / 200 < 300 * pass_cost * task.n_targets + 1e6
        return hessian_fits(side**2, 4 * pass_cost) and (quick or not is_unique)

    in_memory = isinstance(rows, Observations) and size > 1 and np.ptp(ridge) == 0
    if is_affordable(size) and not (in_memory and size > max(n_rows, 64)):
        return fit_least_squares(problem)
    if not (isinstance(rows, Observations) and in_memory):
        return None
    if is_affordable(n_rows):
        return fit_among_rows(problem, rows) or fit_by_lsmr(problem, rows)
    return fit_iteratively(problem, rows, settings)
