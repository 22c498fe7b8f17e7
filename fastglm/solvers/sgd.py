"""Stochastic gradient descent: its state, one chunk of a stream, and epochs over a table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, isfinite
from typing import Any, NoReturn, Self

import numpy as np
from tqdm.auto import tqdm

from fastglm._kernels import kernels
from fastglm._threads import LONGEST_CALL, checkpoint, for_rows
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.subsets import lies_by_rows
from fastglm.exceptions import DivergenceError

CACHE_LINE = 64
PAGE = 4096
LARGEST_COPY = 2**27  # numbers


class NotFiniteError(ValueError):
    """X holds NaN, infinity or numbers whose squares overflow. The caller can name the column."""


@dataclass(frozen=True)
class Rule:
    """How a row changes the model."""

    loss: tuple[int, int, float]  # the kernels' family, link and shape
    has_classes: bool  # y is the index of a class
    negative: float  # an output's target for the rows of other classes
    has_intercept: bool
    l1: float
    l2: float
    adaptive: bool  # the default steps, else eta0 / t**power_t
    eta0: float
    power_t: float
    average_from: float  # the first row whose iterate is averaged

    def continues(self, other: "Rule") -> bool:
        """Whether a state that `other` built means the same under this rule."""
        return replace(self, l1=other.l1, l2=other.l2, eta0=other.eta0, power_t=other.power_t) == other


@dataclass(slots=True)
class Rows:
    """Training data, with contiguous float64 arrays. Rows of weight 0 are passed over."""

    design: Design
    y: Array
    weights: Array | None = None
    offsets: Array | None = None

    def total_weight(self, picks: Array | None = None) -> float:
        if self.weights is None:
            return self.design.n_rows if picks is None else len(picks)
        return float((self.weights if picks is None else self.weights[picks]).sum())


def ready_to_shuffle(design: Design) -> Design:
    """The design, with a copy of its dense part by rows where reading it in place would be far slower.

    A shuffled row of a table that lies by columns takes a page of memory from each column. That is bearable
    only with few columns, and with so many rows that the shuffle keeps them in runs.
    """
    dense, n_rows, n_dense = design.dense, design.n_rows, design.n_dense
    is_narrow = n_dense <= (100 if n_rows >= kernels.MANY_ROWS else 8)
    if lies_by_rows(dense) or is_narrow or n_rows * n_dense > LARGEST_COPY:
        return design
    matrix, copy = Design(dense).matrix, np.empty((n_rows, n_dense))
    for_rows(lambda i, stop: kernels.write_dense(matrix, None, i, copy[i:stop]), n_rows, n_dense)
    return Design(copy, design.sparse)


def _aligned_zeros(n_rows: int, width: int) -> Array:
    """Zeros that start on a cache line, so that a record of eight numbers takes one line and not two."""
    memory = np.zeros(n_rows * width + CACHE_LINE // 8)
    start = -memory.ctypes.data % CACHE_LINE // 8
    return memory[start : start + n_rows * width].reshape(n_rows, width)


@dataclass
class State:
    """All that has been learned. `sgd/state.pxi` describes the arrays."""

    rule: Rule
    records: Array  # a row for each column of the design
    centred: Array
    totals: Array  # the clock, then the intercepts and their lags

    @classmethod
    def fresh(cls, rule: Rule, n_columns: int, n_outputs: int) -> Self:
        records = _aligned_zeros(n_columns, kernels.PULLS + 2 * n_outputs)
        state = cls(
            rule, records, np.zeros(n_columns, np.int32), np.zeros(kernels.CLOCK_SIZE + 2 * n_outputs)
        )
        kernels.start_clock(state)
        return state

    def claim_memory(self, design: Design) -> None:
        """Touch the pages of a fresh state on all threads, if learning would touch them on one.

        The system hands pages out at their first use, which can take longer than an epoch.
        """
        records = self.records
        if design.n_rows * design.nonzeros_a_row * PAGE > records.nbytes:
            for_rows(lambda start, stop: records[start:stop:8].fill(0), len(records), records.shape[1] / 4)

    def copy(self) -> "State":
        records = _aligned_zeros(*self.records.shape)
        records[:] = self.records
        return State(self.rule, records, np.array(self.centred), np.array(self.totals))

    def under(self, rule: Rule) -> "State":
        """This state to go on with `rule`: the same arrays if they suit it, else only the same weights."""
        if rule.continues(self.rule):
            return replace(self, rule=rule)
        state = State.fresh(rule, len(self.records), self.n_outputs)
        state.set_weights(self.coef(), self.intercepts() * rule.has_intercept)
        return state

    @property
    def n_outputs(self) -> int:
        return (len(self.totals) - kernels.CLOCK_SIZE) // 2

    @property
    def n_updates(self) -> float:
        return float(self.totals[0])

    def coef(self) -> Array:
        """A read-only row of coefficients for each output. They are kept until the clock moves."""
        then, coef = vars(self).get("_shown", (None, None))
        if then != (now := self.totals.tobytes()):
            kernels.read_coefficients(self, coef := np.empty((len(self.records), self.n_outputs)))
            coef.flags.writeable = False
            vars(self)["_shown"] = now, coef
        return coef.T

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).copy().items() if name != "_shown"}

    def intercepts(self) -> Array:
        kernels.read_intercepts(self, intercepts := np.empty(self.n_outputs))
        return intercepts

    def set_weights(self, coef: Array, intercepts: Array) -> None:
        kernels.write_weights(self, np.ascontiguousarray(coef), np.ascontiguousarray(intercepts))
        vars(self).pop("_shown", None)


def _row_cost(design: Design, n_outputs: int) -> float:
    """Rough nanoseconds."""
    return 30 + (design.n_dense + 4 * design.nonzeros_a_row) * (1 + n_outputs / 2)


def learn_chunk(state: State, rows: Rows) -> tuple[State, float]:
    """Learn from rows in their order. Return the new state and the summed loss.

    A short chunk changes `state` itself. If an error or Ctrl-C ends the call, `state` is as it was.
    """
    design = rows.design
    short = design.n_rows == 1 or design.n_rows * _row_cost(design, state.n_outputs) < LONGEST_CALL
    if not (short and state.records.flags.writeable):
        state = state.copy()
        return state, learn_in_steps(state, rows)
    loss = kernels.learn_chunk(state, rows)
    if not isfinite(loss):
        _explain_failure(state.rule, rows)
    return state, loss


def learn_in_steps(state: State, rows: Rows, order: Array | None = None, seen_before: bool = False) -> float:
    """One pass, in calls short enough for Ctrl-C to be answered. If it fails, the state is lost."""
    n_rows = rows.design.n_rows if order is None else len(order)
    step, loss = int(4 * LONGEST_CALL / _row_cost(rows.design, state.n_outputs)) + 1, 0.0
    for start in range(0, n_rows, step):
        checkpoint()
        loss += kernels.learn_rows(state, rows, order, start, min(start + step, n_rows), seen_before)
        if not isfinite(loss):
            _explain_failure(state.rule, rows)
    return loss


def _explain_failure(rule: Rule, rows: Rows) -> NoReturn:
    longest = kernels.longest_row(rows.design.matrix, rows.weights)
    if rule.adaptive or not isfinite(longest):
        raise NotFiniteError(
            "X, y, the weights or the offsets hold numbers so large that the loss overflows."
        )
    family, link, power = rule.loss
    curvature = 1.0 if family == kernels.TWEEDIE else 2.0
    if link == kernels.LOG:  # at the start, where the mean is 1, and at the largest target
        largest = max(float(rows.y.max()), 1.0)
        curvature = max(largest, largest ** (2 - power))
    raise DivergenceError(
        f"The loss grew without bound with eta0={rule.eta0:g}. A step of {1 / (curvature * longest):.2g} or "
        "less is safe for these rows, and learning_rate='auto' is safe for any."
    )


@dataclass(frozen=True)
class Schedule:
    """How many epochs to run, and in what order."""

    max_iter: int
    tol: float | None
    patience: int  # epochs without progress before stopping
    slows_down: bool  # first divide the step by 5 each time, until it is tiny
    shuffle: bool
    verbose: bool
    random: np.random.Generator


@dataclass
class History:
    losses: list[float]  # each epoch's mean of the rows' losses just before they were learned
    held_out_losses: list[float]
    converged: bool = False


def run_epochs(
    state: State, rows: Rows, picks: Array | None, schedule: Schedule, validate: Callable[[], float] | None
) -> History:
    """Learn from the rows `picks` until the training loss, or else `validate()`, stops falling."""
    history, first_rule = History([], []), state.rule
    watched = history.held_out_losses if validate else history.losses
    total_weight, best, stalled = rows.total_weight(picks), inf, 0
    shuffled = np.empty(rows.design.n_rows if picks is None else len(picks), np.int64)
    epochs = tqdm(range(schedule.max_iter), unit="epoch") if schedule.verbose else range(schedule.max_iter)
    for epoch in epochs:
        order = picks
        if schedule.shuffle:
            kernels.shuffle_rows(shuffled, schedule.random.bit_generator.random_raw())
            order = shuffled if picks is None else picks[shuffled]
        history.losses.append(learn_in_steps(state, rows, order, epoch > 0) / total_weight)
        if validate:
            watched.append(validate())
        if isinstance(epochs, tqdm):
            epochs.set_postfix(loss=watched[-1], refresh=False)
        if schedule.tol is None:
            continue
        stalled = 0 if watched[-1] < best - schedule.tol * watched[0] else stalled + 1
        best = min(best, watched[-1])
        if stalled >= schedule.patience:
            if not (schedule.slows_down and state.rule.eta0 > 1e-6):
                history.converged = True
                break
            state.rule, stalled = replace(state.rule, eta0=state.rule.eta0 / 5), 0
    state.rule = first_rule
    return history


def hold_out(
    rows: Rows, picks: Array | None, share: float, by_class: bool, random: np.random.Generator
) -> tuple[Array, Rows]:
    """Split `picks` at random, class by class if asked. Return the rows to train on, and the others' data."""
    picks = random.permutation(rows.design.n_rows if picks is None else picks)
    if by_class:
        picks = picks[
            np.argsort(rows.y[picks].astype(np.int16 if rows.y.max() < 2**15 else int), kind="stable")
        ]
    chosen = np.diff(np.floor(np.arange(len(picks) + 1) * share + 0.5)) > 0  # evenly spaced
    if chosen.all() or not chosen.any():
        raise ValueError(f"validation_fraction={share:g} of {len(picks)} samples leaves one side empty.")
    held = np.sort(picks[chosen])
    weights, offsets = (None if part is None else part[held] for part in (rows.weights, rows.offsets))
    return np.sort(picks[~chosen]), Rows(rows.design.take(held), rows.y[held], weights, offsets)


def mean_loss(state: State, rows: Rows) -> float:
    """The model's loss on rows that it does not learn from."""
    try:
        z = rows.design.predictor(state.coef().T, state.intercepts(), rows.offsets)
    except FloatingPointError:
        _explain_failure(state.rule, rows)
    return kernels.summed_loss(state.rule, rows.y, z, rows.weights) / rows.total_weight()
