"""Exact least squares from one chunk of rows at a time."""

from dataclasses import replace

from numpy.typing import ArrayLike

from fastglm._typing import Array, Table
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


def sums_left_by(result: Result) -> Solved | None:
    """What a fit leaves for `add_rows` to go on from."""
    fit, rows = result.fit, result.training.rows
    if fit.upper is None or len(fit.coef) > MOST_KEPT_BY_FIT:
        return None
    return Solved.of(fit, rows.n_rows, result.training.targets.total_weight)


def digest_of(model: FittedModel, seen: SufficientStats | Solved | None) -> SufficientStats:
    """The digest of the rows that a model was fitted to."""
    if seen is None:
        raise ValueError(
            "partial_fit cannot go on from this fit, which kept no sums. A fit keeps them if it solves "
            f"directly, with one alpha, for at most {MOST_KEPT_BY_FIT:,} columns and more rows. "
            "Give all the rows to partial_fit on a new model."
        )
    digest = seen if isinstance(seen, SufficientStats) else seen.digest(model.penalty.ridge)
    if len(digest.mean) != model.schema.width + model.n_targets:
        raise ValueError("The sums that partial_fit has kept do not fit the columns.")
    return digest


def add_rows(
    spec: Spec,
    before: tuple[FittedModel, SufficientStats] | None,
    X: Table,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    offset: ArrayLike | None,
) -> tuple[Result, SufficientStats] | None:
    """The optimum and the digest of the earlier rows and these, or `None` if these have no weight."""
    table, y, weights = open_rows(X, y, sample_weight, offset, spec.reading.response)
    y, weights, *_ = spec.reading.y.read(y, n_rows := table.n_rows, weights)
    n_targets, counted = y[0].size, counted_rows(weights)
    schema = _grown_schema(spec.reading, before[0].schema if before else None, table, counted)
    digest = _carried_over(*before, spec, schema, n_targets) if before else None
    design = match_schema(table, schema, spec.reading.name, counted)
    block = Observations(design, y, weights, read_offset(offset, n_rows, n_targets, design.offset))
    if not block.total_weight():
        return None
    digest = digest or SufficientStats.empty(schema.width + n_targets)
    targets = Targets(y.shape[1:], None, digest.weight + block.total_weight())
    with NamingBadValues(schema, block):
        digest = digest.including(block, spec.weakest_ridge(schema, targets))
    has_offset = is_nonzero(offset) or bool(before and before[0].has_offset)
    training = Training(digest.pseudo_rows(targets.shape), schema, targets, True, has_offset)
    return solve(training, spec, is_partial=True), digest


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


def _carried_over(
    model: FittedModel, digest: SufficientStats, spec: Spec, schema: Schema, n_targets: int
) -> SufficientStats:
    """The digest of the earlier rows, in the new columns."""
    if model.n_targets != n_targets:
        raise ValueError(f"y has {n_targets} targets, but the earlier rows had {model.n_targets}.")
    if model.fit_intercept != spec.fit_intercept:
        raise ValueError("fit_intercept has changed since the earlier rows. Start again with a new model.")
    return digest if schema == model.schema else digest.recoded(*recoding(model.schema, schema, n_targets))
