"""The scores of a path's fits on held-out rows. Higher is better."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import entr, log_expit, log_softmax

from fastglm._typing import Array, Table
from fastglm.design.observations import Observations
from fastglm.fitting.spec import Spec
from fastglm.fitting.steps import record
from fastglm.inputs.tables import take_rows
from fastglm.inputs.training import Training
from fastglm.model import FittedModel
from fastglm.selection.folds import Split, held_out_predictors
from fastglm.selection.scorers import HeldOut, Metric, takes_weights
from fastglm.solvers.proximal.problem import PathPoint

DEVIANCE, SQUARED_ERROR, LOG_LOSS = "deviance", "neg_mean_squared_error", "neg_log_loss"
Scorer = Callable[[list[PathPoint]], Array]
ByRow = Callable[[Array, Array, list[PathPoint]], Array]  # from y and the predictors, by row and fit


@dataclass
class Scoring:
    """Common scores come from one product for many fits. Any other scorer is shown one model at a time."""

    scoring: Any
    show: Callable[[FittedModel], Any]  # gives an estimator that holds the model
    X: Table
    training: Training
    spec: Spec

    def __post_init__(self) -> None:
        self.rows, self.targets = self.training.rows.gathered(), self.training.targets
        self.task = self.spec.task(self.training.schema, self.targets)
        if not (isinstance(self.scoring, str) or callable(self.scoring)):
            raise ValueError(
                f"scoring must be None, the name of a scorer or a callable, not {self.scoring!r}."
            )
        loss, is_classifier = self.task.loss, self.targets.classes is not None
        own: dict[str, ByRow] = {DEVIANCE: self._minus_deviances}
        if loss.is_least_squares:
            own[SQUARED_ERROR] = self._minus_deviances
        if loss.has_classes:
            own[LOG_LOSS] = self._log_likelihoods
        if is_classifier:
            own["accuracy"] = self._hits
        self.by_row = own.get(self.scoring) if isinstance(self.scoring, str) else None
        self.metric = None if self.by_row else Metric(self.scoring, self.show)

    def on(self, split: Split) -> Scorer:
        train, test = split
        if self.targets.classes is not None and self.scoring in (DEVIANCE, LOG_LOSS):
            # No penalty can predict a class that training lacked, and its infinite loss would hide the rest.
            test = test[np.isin(self.rows.y[test], np.unique(self.rows.y[train]))]
        if not len(test):
            return lambda fits: np.full(len(fits), np.nan)
        return (
            self._by_metric(self.metric, test) if self.metric else partial(self._mean, self.rows.take(test))
        )

    def _mean(self, test: Observations, fits: list[PathPoint]) -> Array:
        assert self.by_row
        parts = held_out_predictors(test, fits)
        sums = [some.weighted_sum(self.by_row(some.y, z, fits)) for some, z in parts]
        return np.sum(sums, axis=0) / test.total_weight()

    def _minus_deviances(self, y: Array, z: Array, fits: list[PathPoint]) -> Array:
        if self.task.one_vs_rest:  # by the probabilities as `predict_proba` scales them
            logs = log_softmax(log_expit(z), axis=2)
            return 2 * logs[np.arange(len(y)), :, y.astype(np.intp)]
        if not fits[0].fit.loss:
            return -self.task.loss.unit_deviances(y, z)
        losses = [point.fit.loss or self.task.loss for point in fits]  # each has a theta of its own
        deviances = np.hstack([loss.unit_deviances(y, z[:, [k]]) for k, loss in enumerate(losses)])
        return 2 * np.column_stack([loss.peak_log_density(y) for loss in losses]) - deviances

    def _log_likelihoods(self, y: Array, z: Array, fits: list[PathPoint]) -> Array:
        halves = self._minus_deviances(y, z, fits) / 2
        return halves if self.targets.classes is not None else halves - (entr(y) + entr(1 - y))[:, None]

    def _hits(self, y: Array, z: Array, fits: list[PathPoint]) -> Array:
        predicted = z.argmax(axis=2) if z.shape[2] > 1 else z[:, :, 0] > self.spec.threshold
        return 1.0 * (predicted == y[:, None])

    def _by_metric(self, metric: Metric, test: Array) -> Scorer:
        rows = self.rows
        weights = None if rows.weights is None else rows.weights[test]
        is_of_classes = self.targets.classes is not None or (
            metric.needs_classes and np.isin(rows.y, (0, 1)).all()
        )
        if is_of_classes and takes_weights(metric.scorer):  # scorers of probabilities must see every class
            first = np.unique(rows.y, return_index=True)[1]
            if len(lacking := first[~np.isin(rows.y[first], rows.y[test])]):
                weights = np.r_[np.ones(len(test)) if weights is None else weights, np.zeros(len(lacking))]
                test = np.r_[test, lacking]
        held, X, everything = rows.take(test), take_rows(self.X, test), np.arange(rows.n_columns)
        offset = held.offset
        if offset is not None and rows.design.offset is not None:  # the model adds its formula's part itself
            held.design.offset = rows.design.offset[test]
            offset = (offset.T - held.design.offset).T

        def score(point: PathPoint) -> float:
            model = record(self.training, self.spec, self.task, point.moved_to(everything).fit)
            return metric(HeldOut.of(model, offset, X, held.design), X, held.y, weights)

        return lambda fits: np.array([score(point) for point in fits], float)
