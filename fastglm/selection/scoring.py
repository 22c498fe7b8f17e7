"""The scores of a path's fits on held-out rows. Higher is better."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from inspect import signature
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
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
from fastglm.solvers.proximal.kkt import PathPoint

DEVIANCE, SQUARED_ERROR = "deviance", "neg_mean_squared_error"
Scorer = Callable[[list[PathPoint]], Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class HeldOut(FittedModel):
    """A model with the offset of the rows that it is scored on, which a scorer cannot pass."""

    offset: ArrayLike | None
    X: Table
    encoded: Design | None  # X's design, which spares encoding it for each alpha

    @classmethod
    def of(cls, model: FittedModel, offset: Any, X: Table = None, encoded: Design | None = None) -> Self:
        own = {field.name: getattr(model, field.name) for field in fields(FittedModel)}
        return cls(**own, offset=offset, X=X, encoded=encoded)

    def respond(self, X: Table | Design, offset: ArrayLike | None, response: int = kernels.IDENTITY) -> Array:
        offset = self.offset if offset is None else offset
        return super().respond(self.encoded if X is self.X else X, offset, response)


@dataclass
class Scoring:
    """Common scores come from one product for many fits. Any other scorer is shown one model at a time."""

    scoring: Any
    show: Callable[[FittedModel], Any]  # gives an estimator that holds the model
    X: Table
    training: Training
    spec: Spec

    def __post_init__(self) -> None:
        assert isinstance(self.training.rows, Observations)
        self.rows, self.targets = self.training.rows, self.training.targets
        self.task = self.spec.task(self.training.schema, self.targets)
        if not (isinstance(self.scoring, str) or callable(self.scoring)):
            raise ValueError(
                f"scoring must be None, the name of a scorer or a callable, not {self.scoring!r}."
            )
        own = {DEVIANCE: -1.0}  # each is this multiple of a mean over the rows
        if self.task.loss.is_least_squares:
            own[SQUARED_ERROR] = -1.0
        elif self.task.one_vs_rest:
            own = {"accuracy": 1.0}
        elif self.targets.classes is not None:
            own |= {"neg_log_loss": -0.5, "accuracy": 1.0}
        self.multiple = own.get(self.scoring) if isinstance(self.scoring, str) else None
        self.scorer = None if self.multiple else get_scorer(self.scoring)

    def on(self, split: Split) -> Scorer:
        train, test = split
        if self.scorer and len(test):
            return self._by_scorer(test)
        if self.targets.classes is not None and self.scoring != "accuracy":
            # No penalty can predict a class that training lacked, and its infinite loss would hide the rest.
            test = test[np.isin(self.rows.y[test], np.unique(self.rows.y[train]))]
        if not len(test):
            return lambda fits: np.full(len(fits), np.nan)
        rows = self.rows.take(test)
        return lambda fits: self._mean_over(rows, fits) * (self.multiple or 1)

    def _mean_over(self, test: Observations, fits: list[PathPoint]) -> Array:
        total = np.zeros(len(fits))
        for some, z in held_out_predictors(test, fits):
            if self.scoring == "accuracy":
                values = 1.0 * (
                    (z.argmax(axis=2) if z.shape[2] > 1 else z[:, :, 0] > self.spec.threshold)
                    == some.y[:, None]
                )
            elif fits[0].fit.loss:  # each fit has a theta of its own
                values = np.empty(z.shape[:2])
                for k, loss in enumerate(point.fit.loss or self.task.loss for point in fits):
                    values[:, [k]] = loss.unit_deviances(some.y, z[:, [k]])
                    values[:, k] -= 2 * loss.peak_log_density(some.y)
            else:
                values = self.task.loss.unit_deviances(some.y, z)
            total += some.weighted_sum(values)
        return total / test.total_weight()

    def _by_scorer(self, test: Array) -> Scorer:
        rows, classes, scorer = self.rows, self.targets.classes, self.scorer
        assert scorer
        weights = None if rows.weights is None else rows.weights[test]
        if classes is not None and takes_weights(scorer):  # scorers of probabilities must see every class
            first = np.unique(rows.y, return_index=True)[1]
            if len(lacking := first[~np.isin(rows.y[first], rows.y[test])]):
                weights = np.r_[np.ones(len(test)) if weights is None else weights, np.zeros(len(lacking))]
                test = np.r_[test, lacking]
        held = rows.take(test)
        X = take_rows(self.X, test)
        y = held.y if classes is None else classes[held.y.astype(np.intp)]
        options, everything = weight_option(scorer, weights), np.arange(rows.n_columns)

        def score(point: PathPoint) -> float:
            model = record(self.training, self.spec, self.task, point.moved_to(everything).fit)
            return scorer(self.show(HeldOut.of(model, held.offset, X, held.design)), X, y, **options)

        return lambda fits: np.array([score(point) for point in fits], float)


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
