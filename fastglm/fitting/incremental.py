"""Exact least squares from one chunk of rows at a time."""

from dataclasses import replace

from fastglm._typing import Array, Data
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, counted_rows
from fastglm.design.schema import FrameView, Schema
from fastglm.design.schema.recoding import recoding
from fastglm.fitting.spec import Spec
from fastglm.fitting.steps import Result, solve
from fastglm.inputs.batch import open_rows
from fastglm.inputs.tables import NamingBadValues, match_schema
from fastglm.inputs.targets import is_nonzero, read_offset
from fastglm.inputs.training import Reading, Targets, Training
from fastglm.model import FittedModel
from fastglm.solvers.least_squares.incremental import MOST_COLUMNS, Solved, SufficientStats

MOST_KEPT_BY_FIT = 1024  # columns, whose factor adds 8 MB to the model


def sums_of(model: FittedModel, seen: SufficientStats | Solved | None) -> SufficientStats:
    """The sufficient statistics of the rows that a model was fitted to."""
    if seen is None:
        raise ValueError(
            "partial_fit cannot go on from this fit, which kept no sums. A fit keeps them if it solves "
            f"directly, with one alpha, for at most {MOST_KEPT_BY_FIT:,} columns and more rows. "
            "Give all the rows to partial_fit on a new model."
        )
    sums = seen if isinstance(seen, SufficientStats) else seen.digest(model.penalty.ridge)
    if len(sums.mean) != model.schema.width + model.n_targets:
        raise ValueError("The sums that partial_fit has kept do not fit the columns.")
    return sums


def add_rows(
    spec: Spec, model: FittedModel | None, seen: SufficientStats | Solved | None, data: Data
) -> tuple[Result, SufficientStats] | None:
    """The optimum and the sums of the earlier rows and of `data`, or `None` if that has no weight."""
    table, y, weights = open_rows(data, spec.reading.response)
    y, weights, *_ = spec.reading.y.read(y, n_rows := table.n_rows, weights)
    n_targets, counted, offset = y[0].size, counted_rows(weights), data[3]
    schema = _grown_schema(spec.reading, model.schema if model else None, table, counted)
    if model and model.n_targets != n_targets:
        raise ValueError(f"y has {n_targets} targets, but the earlier rows had {model.n_targets}.")
    if model and model.fit_intercept != spec.fit_intercept:
        raise ValueError("fit_intercept has changed since the earlier rows. Start again with a new model.")
    sums = sums_of(model, seen) if model else SufficientStats.empty(schema.width + n_targets)
    if model and schema != model.schema:
        sums = sums.recoded(*recoding(model.schema, schema, n_targets))
    design = match_schema(table, schema, spec.reading.name, counted)
    block = Observations(design, y, weights, read_offset(offset, n_rows, n_targets, design.offset))
    if not block.total_weight():
        return None
    targets = Targets(y.shape[1:], None, sums.weight + block.total_weight())
    with NamingBadValues(schema, block):
        sums = sums.including(block, spec.weakest_ridge(schema, targets))
    has_offset = is_nonzero(offset) or bool(model and model.has_offset)
    training = Training(sums.pseudo_rows(targets.shape), schema, targets, True, has_offset)
    return solve(training, spec, is_partial=True), sums


def _grown_schema(
    reading: Reading, earlier: Schema | None, table: Design | FrameView, counted: Array | None
) -> Schema:
    """The columns, with any new levels of this chunk."""
    draft = replace(reading.recipe, earlier=earlier).learn(table, counted)
    if earlier:
        if isinstance(table, Design):
            match_schema(table, earlier, reading.name)
        draft = earlier.merge(draft)
    schema = reading.recipe.schema(draft, reading.bases)
    schema.refuse_smooth_terms("partial_fit")
    if (width := schema.width) > MOST_COLUMNS:
        raise ValueError(
            f"partial_fit takes at most {MOST_COLUMNS:,} columns and levels, not {width:,}. "
            "Use fit_batches or SGDRegressor."
        )
    return schema
