"""One pass of stochastic gradient descent over some rows."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import pairwise
from math import isfinite
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, NoReturn

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._threads import LONGEST_CALL, checkpoint, run_all, using_threads
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.exceptions import DivergenceError
from fastglm.solvers import costs
from fastglm.solvers.sgd.state import Rule, State

PIECES_AHEAD = 6  # of the one that is being learned, so that they stay in the shared cache


class Chunk(NamedTuple):
    """Rows of a stream, which are encoded a piece at a time."""

    design: Callable[[int, int], Design]  # of the rows from a start to a stop
    n_entries: float  # about how many numbers a row has
    is_dense: bool
    y: Array
    weights: Array | None
    offset: Array | None

    @classmethod
    def of(cls, design: Design, y: Array, weights: Array | None, offset: Array | None) -> "Chunk":
        n_entries, is_dense = design.n_dense + design.nonzeros_a_row, design.n_dense == design.n_columns
        return cls(
            lambda start, stop: _some_rows(design, start, stop), n_entries, is_dense, y, weights, offset
        )

    @property
    def weight(self) -> float:
        return len(self.y) if self.weights is None else float(self.weights.sum())

    def pieces(self, n_outputs: int) -> list[slice]:
        """The first are short, since nothing is learned until one is ready."""
        n_rows, ends = len(self.y), [0]
        longest = int(costs.SGD_PIECE / costs.sgd_row(self.n_entries, n_outputs)) + 1
        while not self.is_dense:
            size = min(1 + longest // 10 + ends[-1] // 2, longest)
            if n_rows - ends[-1] <= 1.5 * size:
                break
            ends.append(ends[-1] + size)
        return [slice(start, stop) for start, stop in pairwise([*ends, n_rows])]

    def read(self, rows: slice) -> Observations:
        weights, offset = (None if part is None else part[rows] for part in (self.weights, self.offset))
        return Observations(
            self.design(rows.start, rows.stop).without_duplicates(), self.y[rows], weights, offset
        )


def _some_rows(design: Design, start: int, stop: int) -> Design:
    """A view of them. SciPy's slices and its constructor would copy."""
    if stop - start == design.n_rows:
        return design
    dense, X = design.dense, design.csr
    if dense is not None:
        dense = [column[start:stop] for column in dense] if isinstance(dense, list) else dense[start:stop]
    part, span = sp.csr_array((stop - start, X.shape[1])), slice(X.indptr[start], X.indptr[stop])
    part.data, part.indices, part.indptr = (
        X.data[span],
        X.indices[span],
        X.indptr[start : stop + 1] - span.start,
    )
    return Design(dense, part)


def learn_rows(state: State, rows: Observations, order: Array | None, visit: int) -> float:
    """Return the summed loss. Ctrl-C is answered between calls. After a failure, the state is lost."""
    design, loss = rows.design, 0.0
    n_rows = design.n_rows if order is None else len(order)
    step = int(4 * LONGEST_CALL / costs.sgd_row(design.n_dense + design.nonzeros_a_row, state.n_outputs)) + 1
    for start in range(0, n_rows, step):
        checkpoint()
        stop = min(start + step, n_rows)
        loss += kernels.learn_rows(state, rows, order, start, stop, visit)
        if not isfinite(loss):
            explain_failure(state, rows)
    return loss


def learn_chunk(state: State, chunk: Chunk, journal: Any, visit: int) -> float:
    """`learn_rows` in their order. All cores ready pieces, and the one that finds the next learns it."""
    pieces, is_over = chunk.pieces(state.n_outputs), False
    ready, losses, ends = dict[int, Observations](), list[float](), [SimpleQueue[None]() for _ in pieces]
    saving, learning = threading.Lock(), threading.Lock()

    def work(k: int) -> None:
        if k >= PIECES_AHEAD:
            _wait_for(ends[k - PIECES_AHEAD])
        with using_threads(1) if len(pieces) > 1 else nullcontext():
            rows = chunk.read(pieces[k])
        with saving:
            if journal and not is_over:
                journal.save(rows.design.matrix)
        ready[k] = rows
        while (piece := ready.pop(k := len(losses), None)) is not None:  # only one thread can take it
            with learning:
                losses.append(0.0 if is_over else learn_rows(state, piece, None, visit))
            ends[k].put(None)

    try:
        run_all([partial(work, k) for k in range(len(pieces))])
    finally:
        is_over = True
        with saving, learning:  # after Ctrl-C, another core may still be at work
            pass
    return sum(losses)


def _wait_for(end: SimpleQueue[None]) -> None:
    """Or until the job fails."""
    while True:
        with suppress(Empty):
            return end.get(timeout=0.01)
        checkpoint()


@contextmanager
def undoable(state: State, rule: Rule, n_columns: int, chunk: Chunk) -> Iterator[Any]:
    """Ready the state for a chunk, and give the journal for `learn_chunk`.

    If an error or Ctrl-C ends this context, the state is as it was.
    """
    before, journal = (state.rule, state.n_columns, state.records), None
    try:
        state.rule = rule
        state.widen(n_columns)
        yield (journal := kernels.start_journal(state, int(chunk.n_entries * len(chunk.y))))
    except BaseException:
        if journal:
            journal.restore()
        state.rule, n_columns, state.records = before
        state.widen(n_columns)
        raise


def _longest_row(rows: Observations) -> float:
    """The largest weighted sum of a row's squares, with 1 for the intercept."""
    design = rows.design
    with np.errstate(over="ignore", invalid="ignore"):
        lengths: Any = sum(np.square(design.dense_column(j), dtype=float) for j in range(design.n_dense))
        if design.sparse is not None:
            lengths += design.csr.astype(float).power(2) @ np.ones(design.n_columns - design.n_dense)
        lengths = np.ones(rows.n_rows) + (lengths if design.picks is None else lengths[design.picks])
        return float(np.max(lengths if rows.weights is None else (lengths * rows.weights)[rows.weights > 0]))


def explain_failure(state: State, rows: Observations) -> NoReturn:
    if (rule := state.rule).adaptive or not isfinite(longest := _longest_row(rows)):
        raise FloatingPointError(
            "X, y, the weights or the offsets hold numbers so large that the loss overflows."
        )
    family, link, power = rule.fields[0]
    curvature = 1.0 if family == kernels.TWEEDIE else 2.0
    if link == kernels.LOG:  # at the start, where the mean is 1, and at the largest target
        largest = max(float(np.max(rows.y)), 1.0)
        curvature = max(largest, largest ** (2 - power))
    raise DivergenceError(
        f"The loss grew without bound with eta0={rule.eta0:g}. A step of {1 / (curvature * longest):.2g} or "
        "less is safe for these rows, and learning_rate='auto' is safe for any."
    )
