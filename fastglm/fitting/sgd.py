"""From what users pass to stochastic gradient descent: a table, or one chunk of a stream."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastglm._kernels import kernels
from fastglm._typing import Array, Data
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, counted_rows
from fastglm.design.schema import Key, Schema
from fastglm.exceptions import warn
from fastglm.fitting.online import OnlineModel
from fastglm.fitting.progress import showing_loss
from fastglm.inputs.batch import open_rows
from fastglm.inputs.tables import NamingBadValues, check_columns
from fastglm.inputs.targets import Labels, class_codes, is_nonzero, read_labels, read_offset, weigh_classes
from fastglm.inputs.training import Reading, Training
from fastglm.inputs.underflow import TINY
from fastglm.solvers.sgd import epochs
from fastglm.solvers.sgd.epochs import History, Schedule
from fastglm.solvers.sgd.state import Rule, State
from fastglm.solvers.sgd.stream import Chunk, learn_chunk, learn_rows, undoable


def check_classes(classes: Any) -> Array:
    """The labels of a stream, sorted."""
    classes = np.asarray(list(classes) if isinstance(classes, set | frozenset) else classes)
    if classes.ndim != 1:
        raise ValueError(f"classes must be a list of labels, not {classes!r}.")
    classes = read_labels(classes, len(classes))[0]
    if len(classes) < 2:
        raise ValueError(f"A classifier needs at least two classes, but there is only one class: {classes}.")
    return classes


def declared_factors(has_intercept: bool, draft: Schema) -> list[Key]:
    """Those that drop a base with no penalty. The first level of any other depends on the first chunk."""
    factors = draft.factors[0 if has_intercept else 1 :]
    return [term.column for term in factors if term.seen and not (term.seen.is_text or term.is_chosen)]


def find_underflow(state: State, schema: Schema) -> str | None:
    """A column that is too small to learn from. A penalty rightly holds such a column at zero."""
    if not state.rule.adaptive or state.rule.l1 or state.rule.l2 or not len(columns := state.tiny_columns()):
        return None
    name = schema.design_names()[columns[0]]
    return (
        f"Column {name!r} has no value above {TINY:g} in size, so its squares vanish. Rescale it or drop it."
    )


def with_absent_classes(training: Training) -> Training:
    """Give an output to each label whose rows all have weight 0, as a stream does to one yet to come."""
    targets, rows = training.targets, training.rows
    if targets.absent is not None and targets.classes is not None and isinstance(rows, Observations):
        classes = np.sort(np.concatenate([targets.classes, targets.absent]))
        rows.y = np.searchsorted(classes, targets.classes).astype(float)[rows.y.astype(np.intp)]
        if rows.offset is not None:
            rows.offset = read_offset(rows.offset, rows.n_rows, len(classes))
        training.targets = targets._replace(classes=classes, absent=None)
    return training


def fit_table(
    state: State, training: Training, schedule: Schedule, held_out: float, verbose: bool
) -> History:
    """Epochs over rows in memory, less the share that is `held_out` to judge progress."""
    training.schema.refuse_smooth_terms("SGD")
    rows = training.rows.gathered()
    design = rows.design.without_duplicates()
    design = epochs.ready_to_shuffle(design) if schedule.shuffle else design
    rows = Observations(design, rows.y, rows.weights, rows.offset)
    picks, validate = counted_rows(rows.weights), None
    if held_out:
        picks, others = epochs.hold_out(rows, picks, held_out, state.rule.has_classes, schedule.random)
        validate = partial(epochs.mean_loss, state, others)
    weight = rows.total_weight() - (others.total_weight() if held_out else 0)

    def learn(visit: int) -> tuple[State, float]:
        loss = learn_rows(state, rows, schedule.order(rows.n_rows, picks), visit) / weight
        show(1, loss)
        return state, loss

    with NamingBadValues(training.schema, rows), showing_loss(verbose, unit="epoch") as show:
        history = epochs.run_epochs(learn, schedule, validate)
        if state.rule.adaptive and history.converged:
            epochs.beat_constant(state, rows)
    if cause := find_underflow(state, training.schema):
        raise ValueError(cause)
    return history


@dataclass(slots=True)
class Learner:
    """How a stream's chunks are read and learned."""

    reading: Reading
    rule: Rule
    classes: Array | None
    n_outputs: int

    def _targets(self, y: Any, n_rows: int, weights: Array | None) -> tuple[Array, Array | None]:
        """y and the weights, as the kernels take them."""
        if self.classes is None or not isinstance(self.reading.y, Labels):
            return self.reading.y.read(y, n_rows, weights).y, weights
        codes = class_codes(y, n_rows, self.classes)
        if (of_class := weigh_classes(self.reading.y.class_weight, self.classes, codes, weights)) is not None:
            weights = of_class[codes.astype(np.intp)] * (1 if weights is None else weights)
        return codes, weights

    def _read(self, schema: Schema | None, data: Data) -> tuple[Schema, Chunk]:
        """The schema with the levels that a chunk brings, and the chunk. The first one sets the columns."""
        recipe = self.reading.recipe
        table, y, weights = open_rows(data, (schema or recipe).response)
        y, weights = self._targets(y, table.n_rows, weights)
        counted, offset_with = (
            counted_rows(weights),
            partial(read_offset, data[3], table.n_rows, self.n_outputs),
        )
        if schema:
            check_columns(table, schema, self.reading.name)
            schema = schema.grown(table, counted)
        else:
            schema = recipe.schema(recipe.learn(table, counted), self.reading.bases)
            schema.refuse_smooth_terms("SGD")
        if isinstance(table, Design) or schema.is_plain:
            return schema, Chunk.of(schema.encode(table), y, weights, offset_with(None))
        encoding = schema.open(table, counted)
        offset, n_entries = offset_with(encoding.offset), len(encoding.dense) + encoding.n_features
        return schema, Chunk(encoding.design, n_entries, not encoding.n_features, y, weights, offset)

    def learn(
        self,
        model: OnlineModel | None,
        data: Data,
        adopt: Callable[[OnlineModel, float, Chunk], None] | None = None,
        visit: int = kernels.ONLY_VISIT,
    ) -> tuple[OnlineModel, float, Chunk]:
        """Learn a chunk `(X, y, weights, offset)`. Return the record, the summed loss, and the chunk as read.

        Where there is an `adopt` to take these, `model` stays as it was if an error or Ctrl-C comes first.
        """
        schema, chunk = self._read(model.schema if model else None, data)
        state = model.state.under(self.rule) if model else State(self.rule, schema.width, self.n_outputs)
        n_rows = int(state["rows"])
        has_offset = bool(model and model.has_offset) or is_nonzero(data[3])
        is_same = model and model.schema is schema and model.state.rule is self.rule
        with undoable(state, self.rule, schema.width, chunk) as journal:
            try:
                loss = learn_chunk(state, chunk, journal if model and adopt else None, visit)
            except FloatingPointError as error:
                schema.refuse_non_finite(chunk.design(0, len(chunk.y)))
                raise ValueError(str(error)) from None
            has_doubled = int(state["rows"]).bit_length() > n_rows.bit_length()  # a look costs every column
            if has_doubled and (cause := find_underflow(state, schema)):
                warn(cause, ConvergenceWarning)  # later rows may be larger
            if not (model and is_same and model.has_offset == has_offset):
                model = OnlineModel(self.reading.name, schema, state, self.classes, has_offset)
            if adopt:
                adopt(model, loss, chunk)
        return model, loss, chunk
