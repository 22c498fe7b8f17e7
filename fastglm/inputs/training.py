"""From what users pass to the rows that solvers sum over, whether the data is in memory or in batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from fastglm._typing import Array, Data
from fastglm.design.batches import Source
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows, counted_rows
from fastglm.design.schema import Bases, Recipe, Schema, Term
from fastglm.inputs.batch import open_rows
from fastglm.inputs.survey import Encoder, Survey, Surveyor
from fastglm.inputs.tables import match_schema
from fastglm.inputs.targets import Labels, Numbers, is_nonzero, read_offset, refuse_zero_weights

# A sparse matrix with such long and full rows is no smaller than its dense copy, and far slower to square.
LONG_ROW, MOSTLY_FULL = 64, 0.66


class Reading(NamedTuple):
    """How a model reads its training data."""

    name: str  # the estimator's, for messages
    y: Numbers | Labels
    recipe: Recipe
    bases: Bases = Bases.NONE
    known: Schema | None = None  # a fitted model's schema, which X must match; else X gives a new one

    @property
    def response(self) -> Term | None:
        return (self.known or self.recipe).response


class Targets(NamedTuple):
    """What y turned out to be."""

    shape: tuple[int, ...]  # of one row
    classes: Array | None
    total_weight: float
    absent: Array | None = None  # labels that get no coefficients, but a probability of 0

    @property
    def n_outputs(self) -> int:
        """The linear predictors of a row."""
        if self.classes is None:
            return prod(self.shape)
        return 1 if len(self.classes) == 2 else len(self.classes)


@dataclass(slots=True)
class Training:
    """Training data as solvers take it."""

    rows: Rows
    schema: Schema
    targets: Targets
    has_weights: bool
    has_offset: bool

    def on(self, rows: Observations) -> "Training":
        """The same columns and targets, on some of the rows."""
        return replace(self, rows=rows, targets=self.targets._replace(total_weight=rows.total_weight()))

    def dense_if_full(self) -> "Training":
        """For a fit of many passes."""
        rows = self.rows.gathered()
        design = rows.design
        if (
            design.nonzeros_a_row <= max(LONG_ROW, MOSTLY_FULL * design.n_columns)
            or type(design) is not Design
        ):
            return self
        dense = Design(design.dense_rows(0, rows.n_rows))
        return replace(self, rows=Observations(dense, rows.y, rows.weights, rows.offset))


def read_training(reading: Reading, data: Data) -> Training:
    """Data in memory."""
    _, _, sample_weight, offset = data
    table, y, weights = open_rows(data, reading.response)
    refuse_zero_weights(weights)
    y, weights, classes, absent = reading.y.read(y, n_rows := table.n_rows, weights)
    if absent is not None and np.asarray(sample_weight).dtype == bool:  # a mask drops rows, as y[mask] does
        absent = None
    targets = Targets(y.shape[1:], classes, n_rows if weights is None else float(weights.sum()), absent)
    counted = counted_rows(weights)
    schema = reading.known or reading.recipe.schema(reading.recipe.learn(table, counted), reading.bases)
    design = match_schema(table, schema, reading.name, counted)
    rows = Observations(design, y, weights, read_offset(offset, n_rows, targets.n_outputs, design.offset))
    return Training(rows, schema, targets, weights is not None, is_nonzero(offset))


def survey_training(
    reading: Reading, source: Source, ridge_of: Callable[[Schema, Targets], Array | float] | None = None
) -> Training:
    """Data in batches, after a first pass over them.

    For least squares, `ridge_of` gives the least that the fit adds to the diagonal of the Gram matrix. If the
    sums of this pass are accurate enough for that, a few rows with the same sums stand for all.
    """
    numbers = reading.y if isinstance(reading.y, Numbers) else None
    surveyor = Surveyor(numbers, reading.recipe, ridge_of is not None, reading.known)
    source.response = reading.response
    survey = source.fold(surveyor, surveyor.join)
    refuse_zero_weights(np.array([survey.weight]))
    targets, class_weights = _targets_of(survey, reading.y)
    schema = reading.known or reading.recipe.schema(survey.draft, reading.bases)
    has_weights, has_offset = survey.has_weights or class_weights is not None, survey.has_offset
    sums = ridge_of and survey.squares and survey.squares.sufficient_stats(schema, ridge_of(schema, targets))
    if sums:
        return Training(sums.pseudo_rows(targets.shape), schema, targets, has_weights, has_offset)
    encoder = Encoder(schema, targets.n_outputs, numbers, targets.classes, class_weights)
    batched = replace(survey, weight=targets.total_weight).rows(source, encoder)
    rows = batched if reading.known else batched.if_all_kept() or batched  # only batches carry groups
    return Training(rows, schema, targets, has_weights, has_offset)


def _targets_of(survey: Survey, y: Numbers | Labels) -> tuple[Targets, Array | None]:
    """The targets, and the weight of each class unless all are 1."""
    if not survey.classes:
        return Targets(survey.first_y.shape[1:], None, survey.weight), None
    labels, totals = survey.classes
    _, weights, classes, absent = y.read(labels, len(labels), totals)  # one row stands for each class
    if weights is None or np.array_equal(weights, totals):
        return Targets((), classes, survey.weight, absent), None
    class_weights = (weights / np.where(totals, totals, 1))[np.isin(labels, np.asarray(classes))]
    return Targets((), classes, float(weights.sum()), absent), class_weights
