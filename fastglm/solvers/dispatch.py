"""The routes to an optimum, in the order in which they are tried. `solver_` names the last that ran."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.families import Loss
from fastglm.penalties import Regularizer
from fastglm.solvers import costs
from fastglm.solvers.certain import Certain, may_have_certain
from fastglm.solvers.effects import levels
from fastglm.solvers.effects.fit import fit_effects
from fastglm.solvers.least_squares.dual import fit_among_rows
from fastglm.solvers.least_squares.krylov import fit_by_lsmr, fit_iteratively
from fastglm.solvers.least_squares.normal import fit_least_squares
from fastglm.solvers.linalg.dependence import Dependencies, settle_dependent
from fastglm.solvers.occupied import MANY_COLUMNS, narrowed, occupied_columns, on_columns, widened
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.kkt import duality_gap
from fastglm.solvers.proximal.many_targets import fit_together
from fastglm.solvers.proximal.problem import PenalizedProblem
from fastglm.solvers.proximal.solve import fit_penalized
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.barrier import fit_up_to_edge, may_reach_edge
from fastglm.solvers.smooth.gradient_descent import descend
from fastglm.solvers.smooth.newton import fit_by_newton, fit_smooth
from fastglm.solvers.smooth.plateau import may_strand_rows, way_back
from fastglm.solvers.smooth.quasi_newton import fit_by_lbfgs
from fastglm.solvers.smooth.sdca import fit_by_rows, suits_sdca
from fastglm.solvers.smooth.small import fit_small, is_in_kernel
from fastglm.solvers.smooth.theta import fit_with_theta
from fastglm.solvers.smooth.wide import RowSpaceHessian, is_wide_ridge


@dataclass(slots=True)
class Task:
    """Minimise the summed loss plus the penalty."""

    loss: Loss
    penalty: Regularizer
    fit_intercept: bool = True
    n_targets: int = 1  # the columns of y, which are fitted apart
    one_vs_rest: bool = False  # whether y is a class index, and target k is `y == k`
    by_descent: bool = False
    learning_rate: float | None = None

    @property
    def n_outputs(self) -> int:
        """The linear predictors of a row, over all the targets."""
        return self.loss.n_outputs * self.n_targets

    def on(self, rows: Rows, settings: Settings) -> PenalizedProblem:
        return PenalizedProblem(rows, self.loss, self.penalty, self.fit_intercept, settings)


class Job:
    """A task on some rows, as the routes see it."""

    def __init__(self, rows: Rows, task: Task, settings: Settings, start: Fit | None) -> None:
        self.rows, self.task, self.settings, self.start = rows, task, settings, start
        self.dependencies = Dependencies()
        self._problem: Problem | None = None

    @property
    def problem(self) -> Problem:
        """The loss with the squared part of the penalty."""
        if not self._problem:
            task = self.task
            self._problem = Problem.of(
                self.rows,
                task.loss,
                task.penalty.quadratic(self.rows.n_columns),
                task.fit_intercept,
                task.n_targets,
            )
        return self._problem

    @property
    def warm(self) -> Array | None:
        return self.problem.pack(self.start.coef, self.start.intercept) if self.start else None


class Route(NamedTuple):
    """A way to the optimum. `fit` may decline with `None`; one that fails the check starts the next."""

    name: str
    applies: Callable[[Job], bool]
    fit: Callable[[Job], Fit | None]
    is_last: bool = False  # whether its failure stands


def solve(rows: Rows, task: Task, settings: Settings, start: Fit | None = None) -> Fit:
    """The optimum. `start` is a fit of the same shape to begin from."""
    if task.loss.estimates_shape:
        return fit_with_theta(
            rows, task.loss, lambda at, near: solve(rows, replace(task, loss=at), settings, near)
        )
    penalty = task.penalty
    if (
        task.loss.n_outputs > 1
        and penalty.bounds
        and penalty.bounds.is_one_sided
        and not (penalty.alpha or penalty.fixed)
    ):
        # Adding a number to a column in every class changes no probability, so such bounds cost nothing.
        fit = solve(rows, replace(task, penalty=replace(penalty, bounds=None)), settings, start)
        return replace(fit, coef=penalty.bounds.shift_inside(fit.coef))
    job = Job(rows, task, settings, start)
    if task.by_descent:
        return _follow_routes(job)
    if may_reach_edge(rows, task.loss):
        return _up_to_edge(job)
    return _off_plateaus(job) if task.loss.has_plateau and task.n_targets == 1 else _follow_routes(job)


def _off_plateaus(job: Job) -> Fit:
    """Fit again for as long as stranded rows have a way back."""
    fit = _follow_routes(job)
    while job.settings.max_iter > 0:
        if not (back := way_back(job.problem, job.task.penalty, fit, job.settings.tol)):
            break
        job.start, job.settings, n_spent = back, job.settings.after(back), fit.n_iter + back.n_iter
        fit = _follow_routes(job)
        fit.n_iter += n_spent
    return fit


def _up_to_edge(job: Job) -> Fit:
    def fit_to(rows: Rows, settings: Settings, start: Fit | None) -> Fit:
        stage = Job(rows, job.task, settings, start)
        stage.dependencies = job.dependencies
        return _follow_routes(stage)

    return fit_up_to_edge(job.problem, job.task.penalty, job.settings, fit_to, job.start)


def _follow_routes(job: Job) -> Fit:
    n_spent, fit = 0, None
    for route in ROUTES:
        if not (route.applies(job) and (proposal := route.fit(job))):
            continue
        fit, job.settings = proposal, job.settings.after(proposal)
        fit.route, fit.n_iter = fit.route or route.name, (n_spent := n_spent + fit.n_iter)
        if not fit.failure or route.is_last or job.settings.max_iter <= 0:
            break
        if not (job.task.loss.has_plateau and may_strand_rows(job.problem, fit)):  # no step would free them
            job.start = fit
    assert fit
    return fit


def _on_occupied(job: Job) -> Fit | None:
    if (columns := occupied_columns(job.rows)) is None:
        return None
    task, start = replace(job.task, penalty=job.task.penalty.restrict(columns)), job.start
    fit = solve(on_columns(job.rows, columns), task, job.settings, start and narrowed(start, columns))
    return widened(fit, columns, job.rows.n_columns)


def _may_be_mostly_empty(job: Job) -> bool:
    task = job.task
    return (
        job.rows.n_columns >= MANY_COLUMNS
        and task.penalty.is_quadratic
        and not (task.penalty.fixed or task.by_descent)
    )


def _by_descent(job: Job) -> Fit:
    if not job.task.penalty.is_quadratic:
        raise ValueError("Gradient descent takes only a squared penalty, and no bounds.")
    return descend(job.problem, job.task.learning_rate, job.settings)


def _each_target(job: Job) -> Fit:
    targets = range(job.task.n_targets)
    return Fit.side_by_side([solve_target(job.rows, job.task, job.settings, job.start, k) for k in targets])


def _suits_shared_gram(job: Job) -> bool:
    task = job.task
    is_sparse_least_squares = task.loss.is_least_squares and not (
        task.penalty.is_quadratic or task.by_descent
    )
    return (
        task.n_targets > 1
        and is_sparse_least_squares
        and task.penalty.has_kinks_at_zero_alone
        and not task.penalty.fixed
    )


def _on_shared_gram(job: Job) -> Fit | None:
    if not (found := fit_together(job.problem, job.task.penalty, job.settings)):
        return None
    fit, passes = found
    assert isinstance(fit.gap, np.ndarray)
    for k in np.flatnonzero(~passes).tolist():
        own = solve_target(job.rows, job.task, job.settings, fit, k)
        fit.coef[:, k], fit.intercept[k] = own.coef[:, 0], own.intercept[0]
        fit.gap[k] = duality_gaps(*one_target(job.rows, job.task, k), own)[0]
        fit.failure, fit.n_iter = fit.failure or own.failure, max(fit.n_iter, own.n_iter)
    return fit


def _by_proximal_newton(job: Job) -> Fit:
    return fit_penalized(job.task.on(job.rows, job.settings), job.start)


def _is_least_squares(job: Job) -> bool:
    return job.task.loss.is_least_squares and job.task.penalty.is_quadratic and not job.task.by_descent


def _suits_levels(job: Job) -> bool:
    task = job.task
    is_smooth = task.penalty.is_quadratic and not task.by_descent
    return (
        job.rows.n_columns > levels.MANY_COLUMNS
        and is_smooth
        and (task.n_targets == 1 or _is_least_squares(job))
    )


def _by_levels(job: Job) -> Fit | None:
    found = levels.find_levels(job.problem)
    return fit_effects(job.problem, found, job.settings, job.warm) if found else None


def _can_factor(job: Job, side: int) -> bool:
    """Whether a matrix of this side fits, and is quicker than iterating or needed for the least norm."""
    pass_cost = job.rows.pass_cost(1, kernels.GRADIENT)
    is_quick = costs.cholesky(side) < costs.least_squares_by_iterating(pass_cost, job.task.n_targets)
    return costs.hessian_fits(side**2, 4 * pass_cost) and (is_quick or not job.problem.quadratic.weakest)


def _has_dual(job: Job) -> bool:
    """Whether it is least squares with its optimum in the span of the rows, which have room together."""
    is_even = _is_least_squares(job) and job.rows.n_columns > 0 and job.problem.quadratic.is_scalar
    return is_even and job.rows.can_gather


def _suits_normal_equations(job: Job) -> bool:
    size = 1 + job.rows.n_columns
    is_wide = size > max(job.rows.n_rows, costs.FEW_COLUMNS)
    return _is_least_squares(job) and _can_factor(job, size) and not (is_wide and _has_dual(job))


def _by_dual(job: Job) -> Fit | None:
    rows = job.rows.gathered()
    if _can_factor(job, rows.n_rows):
        return fit_among_rows(job.problem, rows) or fit_by_lsmr(job.problem, rows)
    return fit_iteratively(job.problem, rows, job.settings)


def _is_small(job: Job) -> bool:
    rows, task = job.rows, job.task
    if job.start or job.settings.on_step or task.loss.n_outputs > 1 or task.loss.has_domain:
        return False
    is_small = costs.is_small_table(rows.n_rows, rows.n_columns, task.penalty.is_quadratic)
    return is_small and is_in_kernel(task.loss, task.penalty, rows.n_columns)


def _by_small_newton(job: Job) -> Fit | None:
    task = job.task
    return fit_small(job.rows.gathered(), task.loss, task.penalty, task.fit_intercept, job.settings)


def _by_lbfgs(job: Job) -> Fit:
    fit = fit_by_lbfgs(job.problem, job.settings, job.warm)
    return fit if fit.failure else _settled(job, fit)


def _without_certain(job: Job) -> Fit | None:
    if not (certain := Certain.of_columns(job.problem)).rounds:
        return None
    fit = certain.fit(
        lambda rows: _follow_routes(Job(rows, job.task, job.settings, job.start)), job.settings.tol
    )
    return fit and replace(fit, route="")


def _in_row_space(job: Job) -> Fit | None:
    hessian = RowSpaceHessian.of(job.problem)
    return _settled(job, fit_by_newton(job.problem, job.settings, job.warm, hessian)) if hessian else None


def _by_newton(job: Job) -> Fit:
    return _settled(job, fit_by_newton(job.problem, job.settings, job.warm))


def _settled(job: Job, fit: Fit) -> Fit:
    return settle_dependent(job.problem, fit, partial(fit_smooth, settings=job.settings), job.dependencies)


ROUTES = [
    Route("occupied-columns", _may_be_mostly_empty, _on_occupied, is_last=True),
    Route("levels", _suits_levels, _by_levels),
    Route("normal-equations", _suits_normal_equations, lambda job: fit_least_squares(job.problem)),
    Route("dual", _has_dual, _by_dual),
    Route("shared-gram", _suits_shared_gram, _on_shared_gram, is_last=True),
    Route("each-target", lambda job: job.task.n_targets > 1, _each_target, is_last=True),
    Route("gd", lambda job: job.task.by_descent, _by_descent, is_last=True),
    Route("small-newton", _is_small, _by_small_newton),
    Route(
        "proximal-newton", lambda job: not job.task.penalty.is_quadratic, _by_proximal_newton, is_last=True
    ),
    Route("sdca", lambda job: suits_sdca(job.problem), lambda job: fit_by_rows(job.problem, job.settings)),
    Route("lbfgs", lambda job: True, _by_lbfgs),
    Route("certain-columns", lambda job: may_have_certain(job.problem), _without_certain, is_last=True),
    Route("row-space", lambda job: is_wide_ridge(job.problem), _in_row_space),
    Route("newton", lambda job: True, _by_newton),
]


def one_target(rows: Rows, task: Task, k: int | Array) -> tuple[Rows, Task]:
    """The problem of target k alone, or of those columns of y."""

    def target(block: Observations) -> Observations:
        y = block.y == k if task.one_vs_rest else block.y[:, k]
        return block.with_targets(y, None if block.offset is None else block.offset[:, k])

    return rows.map(target), replace(task, n_targets=np.size(k), one_vs_rest=False)


def solve_target(rows: Rows, task: Task, settings: Settings, start: Fit | None, k: int | Array) -> Fit:
    own_start = start and Fit(start.coef[:, np.ravel(k)], start.intercept[np.ravel(k)], 0)
    return solve(*one_target(rows, task, k), settings, own_start)


def duality_gaps(rows: Rows, task: Task, fit: Fit) -> Array:
    """For each target of least squares with the elastic net: the route's own, or else one from the rows."""
    if fit.gap is not None:
        return np.broadcast_to(fit.gap, task.n_targets)
    each = [rows] if task.n_targets == 1 else (one_target(rows, task, k)[0] for k in range(task.n_targets))
    fits = (Fit(fit.coef[:, [k]], fit.intercept[[k]], 0) for k in range(task.n_targets))
    return np.array(list(map(duality_gap, (task.on(own, Settings()) for own in each), fits)))


def solve_each(rows: Rows, task: Task, settings: Settings, start: Fit | None, alphas: list[float]) -> Fit:
    """The optimum when each target has a penalty strength of its own. Those of one strength go together."""
    order, fits = np.argsort(alphas, kind="stable"), []
    for targets in np.split(order, 1 + np.flatnonzero(np.diff(np.take(alphas, order)))):
        own = replace(task, penalty=task.penalty.at(alphas[targets[0]]))
        fits.append(solve_target(rows, own, settings, start, targets if len(targets) > 1 else targets[0]))
    fit, places = Fit.side_by_side([replace(fit, gap=None) for fit in fits]), np.argsort(order)
    return replace(fit, coef=fit.coef.take(places, axis=1), intercept=fit.intercept[places])
