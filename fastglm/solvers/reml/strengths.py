"""Choose the strengths of a GLM's smooth terms by REML on its working least-squares model.

Each round takes the Gram matrix at the current fit, minimises the criterion on it, and moves to the
penalised optimum of that model. This is performance iteration (Gu 1992), as in mgcv's `bam`.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.penalties import Regularizer
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers.dispatch import Task, solve
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.reml.criterion import Criterion, Trial
from fastglm.solvers.reml.working import Sums, WorkingModel
from fastglm.solvers.result import Fit, Settings
from fastglm.solvers.smooth.barrier import inner_mean, moved_inside
from fastglm.solvers.smooth.quasi_newton import fit_samples
from fastglm.solvers.smooth.start import plain_start

MOST_ROUNDS, QUICK_ROUNDS = 100, 12  # after the latter a solver takes each step, since Fisher's may swing
FIRST_RADIUS = 32.0  # the longest step in the log of a strength
LONGEST_FALL = 5.0  # and downwards: rows that are badly fitted make a working model promise far too much
GROWTH = 1.2  # of that step, while a strength keeps its course
SLIGHT_STEP = 0.2  # a turn after a shorter one is no swing, and must not bring a strength to a halt
LATE_ROUND = 40  # from which they may be circling a leap of the fit, from one local optimum to another
OFF_EDGE = 1e-3  # the share of the way to their mean that y moves, under a link with an edge
SETTLED = 1e-6  # the last step's share of the squares: the weights then move by about a thousandth
SHORT_MOVE = 0.05  # and the most that it moves any one linear predictor
NO_GAIN = 1e-4  # a fall in the criterion, which is a log likelihood, that counts as none
WORTH_GOING_ON = 0.01  # and one that is worth more rounds
NULL_SLACK = 1.2  # for the error of the null model's loss, which comes from a sample
START_ROWS = 4096  # in the sample that sets the first strengths

Penalised = tuple[Array, Any]  # design columns, and the root of their penalty: `None` is the identity


class Strengths(NamedTuple):
    penalty: Quadratic  # of the smooth terms
    fit: Fit | None  # near enough for a start, unless rows so far down their tails would hide separation
    degrees_of_freedom: Array  # of each design column, with no other penalty and no bounds
    is_settled: bool


class Components:
    """The sets of columns that each have a strength: the `smooths`, and those under the task's own penalty.

    A ridge on standardised columns stands in for that penalty, so the result is the same all along a path.
    """

    def __init__(self, model: WorkingModel, task: Task, smooths: Sequence[Penalised], sums: Sums) -> None:
        self.n_columns, inner, width = model.problem.rows.n_columns, model.inner - 1, model.width
        is_penalised = (task.penalty.factor_of_each(self.n_columns) > 0) & (task.penalty.alpha > 0)
        self.sets = [own for own in smooths if own[0][0] not in inner[:1]]
        self.shrinks_inner = len(self.sets) < len(smooths) or bool(is_penalised[inner].any())
        sizes = np.zeros(self.n_columns)
        sizes[model.groups[1:] - 1] = np.sqrt(sums.gram.border.diagonal()[width::width])
        if len(others := np.flatnonzero(is_penalised & (sizes > 0))):
            self.sets.append((others, sp.diags_array(sizes[others])))
        self.roots = [model.root(*own) for own in self.sets]
        self.sets += [(inner, None)] * self.shrinks_inner
        self.is_smooth = np.array([not is_penalised[columns].any() for columns, _ in self.sets])

    def criterion(self, model: WorkingModel, sums: Sums) -> Criterion:
        has_dispersion = model.problem.loss.family.has_dispersion
        residual, count = model.pearson(sums.theta) if has_dispersion else (0.0, None)
        theta = model.reduced(sums.theta)
        return Criterion(sums.gram, sums.gradient, theta, residual, count, self.roots, self.shrinks_inner)

    def penalty(self, strengths: Array) -> Quadratic:
        ridge, blocks = np.zeros(self.n_columns), []
        for (columns, root), strength in zip(self.sets, strengths, strict=True):
            if isinstance(root, np.ndarray):
                blocks.append((columns, strength * root.T @ root))
            else:
                ridge[columns] = strength * (1 if root is None else root.diagonal() ** 2)
        return Quadratic.of(self.n_columns, ridge, blocks)


def choose_strengths(rows: Rows, task: Task, smooths: Sequence[Penalised], factor: range | None) -> Strengths:
    """`factor` is the columns of a large factor, if the model has one. Bounds play no part."""
    if task.loss.has_edge:  # a row on the edge would have an infinite weight in the working model
        rows = moved_inside(rows, task.loss, inner_mean(rows), OFF_EDGE)
    model = WorkingModel.of(rows, task, None, factor)
    (components, rho), is_separated = _first_strengths(model, task, smooths), False

    def refit(start: Fit | None) -> Fit:
        nonlocal is_separated
        penalty = Regularizer(0.0, fixed=components.penalty(np.exp(rho)))
        found = solve(rows, replace(task, penalty=penalty, by_descent=False), Settings(), start)
        is_separated |= found.separating is not None
        return found

    # The working model's step knows nothing of a domain or of theta, so there a solver takes each step.
    needs_solver = task.loss.has_domain or task.loss.estimates_shape
    fit, last = _sampled_fit(model, components.penalty(np.exp(rho)), task) or refit(None), None
    radius, move = np.full(len(rho), FIRST_RADIUS), np.zeros(len(rho))
    for n_rounds in range(MOST_ROUNDS):
        model = WorkingModel.of(rows, task, fit, factor) if fit.loss else model
        sums = model.at_fit(fit)
        if not fit.route and not _has_gained(model, components.penalty(np.exp(rho)), sums, last):
            sums = model.at_fit(fit := refit(last and Fit(*model.problem.unpack(last.theta), 0)))
        criterion, last = components.criterion(model, sums), sums
        here = criterion.at(rho)
        if model.can_use_qr and not here.system.is_accurate:
            here = (criterion := components.criterion(model, model.with_root(sums))).at(rho)
        trial = criterion.minimum(rho)
        # The strengths and the weights can chase one another, so each turn halves a strength's longest step.
        step = trial.rho - rho
        last_length = radius if n_rounds < QUICK_ROUNDS else np.fmax(abs(move), radius.clip(max=SLIGHT_STEP))
        radius = np.where(move * step < 0, last_length / 2, (GROWTH * radius).clip(max=FIRST_RADIUS))
        allowed = step.clip(-radius.clip(max=inf if task.loss.is_least_squares else LONGEST_FALL), radius)
        lowest, is_held_back = trial.value, (allowed != step) & (move * step >= 0)
        if (allowed != step).any():
            trial = criterion.at(rho + allowed)
        least_gain = NO_GAIN if n_rounds < LATE_ROUND else WORTH_GOING_ON
        is_level = bool(fit.route) and here.value - trial.value <= least_gain
        # A step that was cut short can leave the fit as it is, on the way to one that would not.
        is_on_the_way = is_held_back.any() and trial.value - lowest > WORTH_GOING_ON
        if is_settled := not is_on_the_way and (is_level or _is_short(model, criterion, trial, sums)):
            break
        rho, move = trial.rho, trial.rho - rho
        fit = refit(fit) if needs_solver or n_rounds >= QUICK_ROUNDS else _fit_at(model, trial)
    penalty = components.penalty(np.exp(trial.rho) * components.is_smooth)
    freedom = model.by_column(trial.system.degrees_of_freedom())
    start = None if is_separated else fit if fit.route else _fit_at(model, trial)
    return Strengths(penalty, start, freedom, is_settled)


def _fit_at(model: WorkingModel, trial: Trial) -> Fit:
    return Fit(*model.problem.unpack(model.expanded(trial.coef)), 0)


def _first_strengths(
    model: WorkingModel, task: Task, smooths: Sequence[Penalised]
) -> tuple[Components, Array]:
    """Those that leave about half of each term's freedom at the null model."""
    if not task.penalty.alpha:  # else the size of every column is needed
        model = WorkingModel(model.problem.on_sample(START_ROWS), model.factor)
    sums = model.at(plain_start(model.problem, None))
    if sums.loss == inf:
        raise NotFiniteError
    components = Components(model, task, smooths, sums)
    return components, components.criterion(model, sums).middle


def _sampled_fit(model: WorkingModel, penalty: Quadratic, task: Task) -> Fit | None:
    """A start that takes no pass over all the rows."""
    if task.loss.estimates_shape or model.factor:
        return None
    problem = Problem(model.problem.rows, model.problem.spec, penalty, task.fit_intercept)
    sampled = fit_samples(problem)
    return Fit(*problem.unpack(sampled.theta), 0) if sampled else None


def _is_short(model: WorkingModel, criterion: Criterion, trial: Trial, sums: Sums) -> bool:
    """Whether the step to a trial's coefficients leaves the weights as they are."""
    step = trial.coef - criterion.theta
    squares = abs(sums.loss) if criterion.n_observations is None else trial.squares
    if criterion.gram.square(step) > SETTLED * squares:
        return False
    return (
        not model.problem.loss.has_flat_tail or model.problem.largest_move(model.expanded(step)) <= SHORT_MOVE
    )


def _has_gained(model: WorkingModel, penalty: Quadratic, new: Sums, old: Sums | None) -> bool:
    """Whether a point that no solver has checked beats the last one, or else the null model."""
    if old is None:
        return new.loss <= NULL_SLACK * model.problem.null_value
    now, before = (sums.loss + sums.theta @ penalty.times(sums.theta) / 2 for sums in (new, old))
    return bool(now <= before + SETTLED * abs(before))
