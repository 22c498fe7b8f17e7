"""From what users pass to the rows that solvers sum over, whether the data is in memory or in batches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from fastglm._typing import Array, Table
from fastglm.design.batches import Source
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows, counted_rows
from fastglm.design.schema import Categories, FrameView
from fastglm.estimators.linear import LinearClassifier, LinearModel
from fastglm.inputs.dask import Partitions
from fastglm.inputs.survey import Encoder, Survey, Surveyor
from fastglm.inputs.tables import is_dask, match_schema, open_table, read_recipe, warn_of_other_order
from fastglm.inputs.targets import read_offset, read_weights, refuse_zero_weights
from fastglm.solvers.dispatch import Task

SAME_DATA = "Pass the same X, y, sample_weight and offset as to fit."


class Targets(NamedTuple):
    """y as the solvers take it."""

    y: Array
    weights: Array | None
    classes: Array | None = None


class TrainingReader(LinearModel):
    """Reads training data, for a fit and again for its summary. A subclass says what y is."""

    categories: Categories | None
    _fitted_task: Task

    def _read_targets(self, y: ArrayLike, n_rows: int, weights: Array | None) -> Targets:
        raise NotImplementedError

    def _y_reader(self) -> Callable[[Array], Array] | None:
        """What checks a batch's y, or `None` for classes, which only all the batches together can tell."""
        return None if isinstance(self, LinearClassifier) else partial(_read_y, clone(self))

    def _open(
        self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[Design | FrameView, Targets]:
        table = open_table(X)
        n_rows = table.n_rows
        weights = read_weights(sample_weight, n_rows)
        refuse_zero_weights(weights)
        warn_of_other_order(X, y=y, sample_weight=sample_weight)
        return table, self._read_targets(y, n_rows, weights)

    def _survey(self, source: Source, wants_squares: bool) -> tuple[Survey, Targets, Array | None]:
        """The first pass, the targets of a few rows, and the weight of each class unless all are 1."""
        surveyor = Surveyor(self._y_reader(), read_recipe(self.categories), wants_squares)
        survey = source.fold(surveyor, surveyor.join)
        refuse_zero_weights(np.array([survey.weight]))
        if not survey.classes:
            return survey, Targets(survey.first_y, None), None
        labels, totals = survey.classes
        targets = self._read_targets(labels, len(labels), totals)  # one row stands for each class
        if targets.weights is None or np.array_equal(targets.weights, totals):
            return survey, targets, None
        class_weights = targets.weights[totals > 0] / totals[totals > 0]
        return replace(survey, weight=float(targets.weights.sum())), targets, class_weights

    def _training_rows(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        offset: ArrayLike | None,
        groups: Any = None,
    ) -> tuple[Rows, bool]:
        """The rows as `fit` saw them, and whether they have weights. Batches carry their `groups` along."""
        columns, task = self._fitted_columns(), self._fitted_task
        if is_dask(X):
            source = Partitions(X, y, sample_weight, offset, groups)
            survey, targets, class_weights = self._survey(source, False)
            self._refuse_other_targets(targets)
            encoder = Encoder(columns, task.n_outputs, self._y_reader(), targets.classes, class_weights)
            return survey.rows(source, encoder), sample_weight is not None or class_weights is not None
        table, targets = self._open(X, y, sample_weight)
        self._refuse_other_targets(targets)
        design = match_schema(table, columns, type(self).__name__, counted_rows(targets.weights))
        offset = read_offset(offset, design.n_rows, task.n_outputs)
        return Observations(design, targets.y, targets.weights, offset), targets.weights is not None

    def _refuse_other_targets(self, targets: Targets) -> None:
        task = self._fitted_task
        n_targets = task.n_targets if task.one_vs_rest else targets.y[0].size
        if n_targets != task.n_targets or not self._has_classes(targets):
            raise ValueError(f"y has other classes or columns than the training data. {SAME_DATA}")

    def _has_classes(self, targets: Targets) -> bool:
        """Whether the model was fitted to these classes, if there are any."""
        return targets.classes is None or np.array_equal(targets.classes, vars(self)["classes_"])

    def _design_coef(self) -> Array:
        """A copy of `coef_` as solvers hold it: a row for each design column, a column for each output."""
        return self._columns.to_design(np.array(self.coef_, np.float64, ndmin=2)).T


def _read_y(model: TrainingReader, y: Array) -> Array:
    return model._read_targets(y, len(y), None).y
