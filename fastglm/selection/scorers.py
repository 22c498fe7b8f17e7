"""Showing a fitted model to one of scikit-learn's scorers, or to the user's own."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from inspect import signature
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer

from fastglm._kernels import kernels
from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.exceptions import warn
from fastglm.model import FittedModel

# The modules of scikit-learn's metrics that compare classes, and need no more of a label than its rank.
OF_CLASSES = "sklearn.metrics._classification", "sklearn.metrics._ranking"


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
        self.takes_ranks = is_of_classes and all(
            options.get(name) is None for name in ("pos_label", "labels")
        )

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
        return self.scorer(
            _Chances(), chances.clip(0, 1), y.astype(int), **weight_option(self.scorer, weights)
        )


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
