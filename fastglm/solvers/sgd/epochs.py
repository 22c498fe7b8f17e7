"""Epochs of stochastic gradient descent: their order, their pace, and when they end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np
from scipy.special import logit

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.design.subsets import lies_by_rows
from fastglm.solvers import costs
from fastglm.solvers.sgd.state import State
from fastglm.solvers.sgd.stream import explain_failure

LEAST_STEP = 1e-6  # at which learning_rate="adaptive" ends
LEAST_PACE = 1e-9  # at which the default rule stops waiting for the loss to settle
UNSETTLED = 1.5  # times the best loss: more than chance moves it
SETTLING = (
    10  # a loss that falls so many times in one epoch had far rows in it, and is no measure of progress
)
EARLIER_SHARE = 0.25  # in the mean, earlier epochs count so much of their rows, and as one epoch at most
WIDE_PACE = 1.7  # later epochs of a wide table, whose rare columns need long steps to reach their optimum


@dataclass(frozen=True)
class Schedule:
    """How many epochs to run, and in what order."""

    max_iter: int
    tol: float | None
    patience: int  # epochs without progress before stopping
    slows_down: bool  # first divide the step by 5 each time, until it is tiny
    shuffle: bool
    random: np.random.Generator

    def order(self, n_rows: int, picks: Array | None = None) -> Array | None:
        """That of the next epoch, over the rows `picks` or all."""
        if not self.shuffle:
            return picks
        shuffled = np.empty(n_rows if picks is None else len(picks), np.int64)
        kernels.shuffle_rows(shuffled, self.random.bit_generator.random_raw())
        return shuffled if picks is None else picks[shuffled]


@dataclass
class History:
    losses: list[float] = field(default_factory=list)  # each epoch's progressive loss
    held_out_losses: list[float] = field(default_factory=list)
    converged: bool = False


def _ready_to_revisit(state: State, epoch: int, pace: float) -> None:
    if state["is_wide"]:
        state.set(pace=pace * WIDE_PACE, averaged=0)  # an older mean of the head would not match the tail
    else:
        earlier = state["rows"] * min(EARLIER_SHARE, 1 / epoch)
        state.set(pace=pace / (1 + epoch) ** 0.5, averaged=min(state["averaged"], earlier))


def run_epochs(
    learn: Callable[[int], tuple[State, float]],
    schedule: Schedule,
    validate: Callable[[], float] | None = None,
) -> History:
    """Call `learn(visit)` for the state and the mean loss, until that loss or `validate()` stops falling.

    The default steps fall by half after each epoch without progress. They also fall linearly to `max_iter`,
    which does for the tail's last iterate what averaging does for the head.
    """
    history = History()
    watched = history.held_out_losses if validate else history.losses
    state: Any = None
    best = unit = inf
    pace, stalled = 1.0, 0
    first = kernels.FIRST_VISIT if schedule.max_iter > 1 else kernels.ONLY_VISIT
    first = kernels.FIRST_SHUFFLED_VISIT if schedule.shuffle else first
    for epoch in range(schedule.max_iter):
        if epoch and state.rule.adaptive:
            _ready_to_revisit(state, epoch, pace * (1 - epoch / schedule.max_iter))
        state, loss = learn(kernels.LATER_VISIT if epoch else first)
        history.losses.append(loss)
        if validate:
            watched.append(validate())
        if schedule.tol is None:
            continue
        loss = watched[-1]
        unit = loss if loss < best / SETTLING else unit
        has_progress, best = loss < best - schedule.tol * unit, min(best, loss)
        is_settled = validate or not state.rule.adaptive or loss <= UNSETTLED * best or pace < LEAST_PACE
        stalled = 0 if has_progress else stalled + bool(is_settled)
        if state.rule.adaptive and not has_progress:
            pace /= 2
        if stalled >= schedule.patience:
            if not (schedule.slows_down and pace * state.rule.eta0 > LEAST_STEP):
                history.converged = True
                break
            pace, stalled = pace / 5, 0
            state.set(pace=pace)
    state.set(pace=1)
    return history


def ready_to_shuffle(design: Design) -> Design:
    """The design, with a copy of its dense part by rows where reading it in place would be far slower.

    A shuffled row of a table that lies by columns takes a page of memory from each column. That is bearable
    only with few columns, and with so many rows that the shuffle keeps them in runs.
    """
    dense, n_rows, n_dense = design.dense, design.n_rows, design.n_dense
    is_narrow = n_dense <= costs.SHUFFLED_IN_PLACE[n_rows >= kernels.MANY_ROWS]
    if is_narrow or lies_by_rows(dense) or n_rows * n_dense > costs.LARGEST_SHUFFLED_COPY:
        return design
    matrix, copy = Design(dense).matrix, np.empty((n_rows, n_dense))
    for_rows(lambda i, stop: kernels.write_dense(matrix, None, i, copy[i:stop]), n_rows, n_dense)
    return Design(copy, design.sparse)


def hold_out(
    rows: Observations, picks: Array | None, share: float, by_class: bool, random: np.random.Generator
) -> tuple[Array, Observations]:
    """Split `picks` at random, class by class if asked. Return the rows to train on, and the others' data."""
    picks = random.permutation(rows.n_rows if picks is None else picks)
    if by_class:
        picks = picks[np.argsort(rows.y[picks].astype(np.int16), kind="stable")]
    chosen = np.diff(np.floor(np.arange(len(picks) + 1) * share + 0.5)) > 0  # evenly spaced
    if chosen.all() or not chosen.any():
        raise ValueError(f"validation_fraction={share:g} of {len(picks)} samples leaves one side empty.")
    return np.sort(picks[~chosen]), rows.take(np.sort(picks[chosen]))


def _predictors(state: State, rows: Observations) -> Array:
    try:
        return rows.design.predictor(state.coef().T, state.intercepts(), rows.offset)
    except FloatingPointError:
        explain_failure(state, rows)


def mean_loss(state: State, rows: Observations) -> float:
    """The model's loss on rows that it does not learn from."""
    return (
        kernels.summed_loss(state.rule, rows.y, _predictors(state, rows), rows.weights) / rows.total_weight()
    )


def _constants(state: State, rows: Observations) -> list[Array]:
    """Intercepts, of which one is the best for a model with no columns: those of a mean and of a median."""
    (_, link, power), y, weights = state.rule.fields[0], rows.y, 1 if rows.weights is None else rows.weights
    offset = 0 if rows.offset is None else rows.offset
    if not state.rule.has_intercept:
        return [np.zeros(state.n_outputs)]
    if state.rule.has_classes:
        totals = np.bincount(y.astype(np.intp), rows.weights, max(state.n_outputs, 2))
        shares = (totals / totals.sum())[-state.n_outputs :].clip(1e-15, 1 - 1e-15)
        return (
            [np.log(shares), logit(shares)]
            if link == kernels.LOGIT
            else [2 * shares - 1, np.sign(shares - 0.5)]
        )
    if link == kernels.LOG:
        scales = weights * np.exp((1 - power) * (offset - np.mean(offset))) * np.ones_like(y)
        mean = scales @ y / (scales @ (np.exp(offset - np.mean(offset)) * np.ones_like(y)))
        return [np.log([max(mean, 1e-300)]) - np.mean(offset)]
    mean = np.average(y - offset, weights=rows.weights)
    return [np.array([mean])] + (
        [] if state.rule.loss == "squared_error" else [np.median([y - offset], axis=1)]
    )


def beat_constant(state: State, rows: Observations) -> None:
    """If the model's loss is above a constant's, draw its weights towards that until it is not."""

    def loss(z: Array) -> float:
        return kernels.summed_loss(state.rule, rows.y, np.broadcast_to(z, own.shape), rows.weights)

    own = _predictors(state, rows)
    offset = 0 if rows.offset is None else rows.offset.reshape(own.shape)
    least, constant = min(((loss(c + offset), c) for c in _constants(state, rows)), key=lambda pair: pair[0])
    if loss(own) <= least:
        return
    shares = (
        share
        for share in 0.5 ** np.arange(1, 11)
        if loss(share * own + (1 - share) * (constant + offset)) < least
    )
    share = next(shares, 0.0)
    state.set_weights(share * state.coef(), share * state.intercepts() + (1 - share) * constant)
