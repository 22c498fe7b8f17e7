"""The scores of a path's fits on held-out rows: ours, scikit-learn's or the user's. Higher is better."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from inspect import signature
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr, log_expit, log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer

from fastglm._kernels import kernels
from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.exceptions import warn
from fastglm.fitting.spec import Spec
from fastglm.fitting.steps import record
from fastglm.inputs.tables import take_rows
from fastglm.inputs.training import Training
from fastglm.model import FittedModel
from fastglm.selection.folds import Split, held_out_predictors
from fastglm.solvers.proximal.problem import PathPoint

# The modules of scikit-learn's metrics that compare classes, and need no more of a label than its rank.
OF_CLASSES = "sklearn.metrics._classification", "sklearn.metrics._ranking"
DEVIANCE, SQUARED_ERROR, LOG_LOSS = "deviance", "neg_mean_squared_error", "neg_log_loss"
Scorer = Callable[[list[PathPoint]], Array]
ByRow = Callable[[Array, Array, list[PathPoint]], Array]  # from y and the predictors, by row and fit


@dataclass(frozen=True, eq=False, kw_only=True)
class HeldOut(FittedModel):
    """A model with the offset of the rows that it is scored on, which a scorer cannot pass."""

    offset: ArrayLike | None
    X: Table
    encoded: Design | None  # X's design, which spares encoding it for each alpha

    @classmethod
    def of(cls, model: FittedModel, offset: Any, X: Table = None, encoded: Design | None = None) -> Self:
        own = {field.name: getattr(model, field.name) for field in fields(FittedModel)}
        own["absent"] = None  # folds are scored on the classes that have weight
        return cls(**own, offset=offset, X=X, encoded=encoded)

    def offset_to_score(self, offset: ArrayLike | None) -> ArrayLike | None:
        return self.offset if offset is None else offset

    def respond(self, X: Table | Design, offset: ArrayLike | None, response: int = kernels.IDENTITY) -> Array:
        return super().respond(self.encoded if X is self.X else X, self.offset_to_score(offset), response)


class Metric:
    """A scorer, as a function of a fitted record and of y as solvers take it."""

    def __init__(self, scoring: Any, show: Callable[[FittedModel], Any]) -> None:
        """`show` gives an estimator that holds a record."""
        self.scorer, self.show = get_scorer(scoring), show
        function, options = getattr(self.scorer, "_score_func", None), getattr(self.scorer, "_kwargs", {})
        is_of_classes = getattr(function, "__module__", None) in OF_CLASSES
        self.needs_classes = is_of_classes or getattr(self.scorer, "_response_method", "predict") != "predict"
        self.takes_ranks = is_of_classes and options.get("pos_label") is options.get("labels") is None

    def __call__(self, model: HeldOut, X: Table, y: Array, weights: Any) -> float:
        if model.classes is None and model.loss.has_classes and self.needs_classes:
            return self._of_proportions(model.mean(X, None), y, weights)
        if model.classes is not None:
            classes = np.arange(len(model.classes)) if self.takes_ranks else model.classes
            model, y = replace(model, classes=classes), classes[y.astype(np.intp)]
        return self.scorer(self.show(model), X, y, **weight_option(self.scorer, weights))

    def _of_proportions(self, chances: Array, y: Array, weights: Array | None) -> float:
        """A binomial row counts as a success of weight y, and a failure of weight 1 - y."""
        if not np.isin(y, (0, 1)).all():
            weights = np.concatenate([y, 1 - y]) * (1 if weights is None else np.tile(weights, 2))
            chances, y = np.tile(chances, 2), np.repeat([1, 0], len(y))
        options = weight_option(self.scorer, weights)
        return self.scorer(_Chances(), chances.clip(0, 1), y.astype(int), **options)


class Predicted(RegressorMixin, BaseEstimator):
    """Hands a scorer the predictions that it is given as X."""

    def predict(self, predictions: Array) -> Array:
        return predictions


class _Chances(ClassifierMixin, BaseEstimator):
    """Hands a scorer the probabilities of a success that it is given as X."""

    classes_ = np.arange(2)

    def predict_proba(self, chances: Array) -> Array:
        return np.column_stack([1 - chances, chances])

    def predict(self, chances: Array) -> Array:
        return (chances > 0.5).astype(int)


def takes_weights(scorer: Callable[..., float]) -> bool:
    accepted = signature(getattr(scorer, "_score_func", scorer)).parameters
    return "sample_weight" in accepted or any(p.kind == p.VAR_KEYWORD for p in accepted.values())


def weight_option(scorer: Callable[..., float], weights: Any) -> dict[str, Any]:
    if weights is None:
        return {}
    if not takes_weights(scorer):
        warn(f"The scorer {scorer!r} takes no sample_weight, so its scores are unweighted.")
        return {}
    return {"sample_weight": weights}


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
        if self.metric:
            return self._by_metric(self.metric, test)
        return partial(self._mean, self.rows.take(test))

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
        is_of_classes = metric.needs_classes and np.isin(rows.y, (0, 1)).all()
        if (is_of_classes or self.targets.classes is not None) and takes_weights(metric.scorer):
            # Scorers of probabilities must see every class, so a row of weight 0 stands for a missing one.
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
