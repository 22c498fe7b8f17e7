"""What every estimator of a table shares: a fitted record, and the attributes and methods that read it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError, UndefinedMetricWarning

from fastglm import persistence
from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.exceptions import warn
from fastglm.families import Family
from fastglm.inference.deviance import explained_deviance
from fastglm.inputs.checks import check_number
from fastglm.inputs.dask import predict_lazily, predict_to_score
from fastglm.inputs.tables import is_dask
from fastglm.inputs.targets import Numbers, read_labels, read_numbers, read_offset, read_weights
from fastglm.model import FittedModel
from fastglm.persistence.records import keys_of, model_of

Model = TypeVar("Model")


@dataclass_transform(eq_default=False)
def parameters(estimator: type[Model]) -> type[Model]:
    """Write the `__init__` that scikit-learn asks for, which only stores, from the annotated fields.

    A subclass that takes no such parameter fixes it with `field(default=..., init=False)`.
    """
    return dataclass(eq=False, repr=False)(estimator)


class LinearModel(BaseEstimator):
    """A model of `X @ coef_.T + intercept_`, which holds later tables to the columns of its fit."""

    save, __getstate__, __setstate__ = persistence.save, persistence.get_state, persistence.set_state
    _own_keys: ClassVar[tuple[str, ...]] = ()  # of a saved model, each for the attribute `_key`

    @cached_property
    def _fitted(self) -> FittedModel:
        """A fit sets this attribute, once nothing more can fail."""
        raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    @property
    def coef_(self) -> Array:
        """The coefficients, in the order of `coef_names_`."""
        return self._fitted.for_all_labels.coef

    @coef_.setter
    def coef_(self, coef: Array) -> None:
        self._assign(coef=coef)

    @property
    def intercept_(self) -> Array | float:
        """The intercept, or that of each output."""
        return self._fitted.for_all_labels.intercept

    @intercept_.setter
    def intercept_(self, intercept: Array | float) -> None:
        self._assign(intercept=intercept)

    def _assign(self, **changes: Any) -> None:
        self._fitted = replace(self._fitted.for_all_labels, **changes)

    @property
    def n_features_in_(self) -> int:
        """The number of columns of X."""
        return self._fitted.schema.count

    @property
    def feature_names_in_(self) -> Array:
        """The names of the columns of X, if it was a frame that had them."""
        if (names := self._fitted.schema.names) is None:
            raise AttributeError(f"{type(self).__name__} was not trained on a frame with column names.")
        return np.array(names, object)

    @property
    def coef_names_(self) -> Array:
        """The name of each coefficient, such as `age` or `region[north]`."""
        return self._fitted.schema.coef_names()

    @property
    def feature_importances_(self) -> Array:
        """For each column of X, the Euclidean norm of the coefficients that it enters."""
        schema, totals = self._fitted.schema, np.zeros(self.n_features_in_)
        for term, coef in self._fitted.coef_by_term():
            own = (coef**2).sum(axis=1 if term.is_columnwise else None)
            totals[[schema.position(key) for key in term.inputs]] += own
        return np.sqrt(totals)

    def to_sql(self, dialect: str = "duckdb") -> str:
        """One SQL expression for the mean, or the second class's probability. It needs the `export` extra.

        It is NULL in a row that `predict` would refuse. `dialect` is any that sqlglot knows.
        """
        from fastglm.export.sql import to_sql

        return to_sql(self._fitted.for_all_labels, dialect)

    def to_onnx(self) -> Any:
        """An `onnx.ModelProto` for `predict`, or a classifier's `predict_proba`. It needs the `export` extra.

        Its input is "X" of shape (n, p), or for a frame one of shape (n,) for each column.
        """
        from fastglm.export.onnx import to_onnx

        return to_onnx(self._fitted.for_all_labels)

    def _dump(self, state: dict[str, Any]) -> dict[str, Any]:
        """Take the private attributes out of `state`, and give the keys of a saved model for them."""
        fitted = state.pop("_fitted")
        state |= {"coef_": fitted.coef, "intercept_": fitted.intercept}
        return keys_of(fitted) | {key: state.pop(f"_{key}") for key in self._own_keys}

    def _restore(self, keys: dict[str, Any], state: dict[str, Any]) -> None:
        """The inverse of `_dump`."""
        self._fitted = model_of(type(self).__name__, keys, state.pop("coef_"), state.pop("intercept_"))
        for key in self._own_keys:
            setattr(self, f"_{key}", keys[key])

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class LinearRegressor(RegressorMixin, LinearModel):
    """A linear model of the mean of y, through a link."""

    @property
    def family_(self) -> Family:
        """The family that was fitted."""
        return self._fitted.family

    @property
    def link_(self) -> str:
        """The name of the link that was fitted."""
        return self._fitted.link

    @threaded
    def predict(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The predicted mean of y for each row, with `offset` added to the linear predictor."""
        return predict_lazily(self, "predict", X, offset) if is_dask(X) else self._fitted.mean(X, offset)

    def _predictors(self, X: Table, offset: ArrayLike | None = None) -> Array:
        return self._fitted.respond(X, offset)

    @threaded
    def score(
        self,
        X: Table,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> float:
        """D², the share of the deviance that the model explains: R² for least squares.

        The baseline has only an intercept and the offset, which is required if the fit had one. The scores
        of several targets are averaged.
        """
        given = X, y, sample_weight, self._fitted.offset_to_score(offset)
        z, y, sample_weight, offset, own_offset = predict_to_score(self, "_predictors", *given)
        targets = read_numbers(y, "y", len(z), several=True).reshape(len(z), -1)
        if targets.shape != z.shape:
            raise ValueError(f"y has {targets.shape[1]} columns, but the model has {z.shape[1]} targets.")
        weights = read_weights(sample_weight, len(z))
        offsets = read_offset(offset, len(z), z.shape[1], own_offset)
        loss = self._fitted.loss
        targets = Numbers(loss.family, several=True).read(targets, len(z), weights).y
        if len(z) < 2:
            warn("D² is not defined for one row.", UndefinedMetricWarning)
            return np.nan
        return explained_deviance(loss, targets, z, weights, offsets)


class LinearClassifier(ClassifierMixin, LinearModel):
    """A linear model of log-odds: one for two classes, else one for each class."""

    threshold = 0.5

    @property
    def classes_(self) -> Array:
        """The labels, sorted."""
        return np.asarray(self._fitted.for_all_labels.classes)

    @classes_.setter
    def classes_(self, classes: Array) -> None:
        self._assign(classes=np.asarray(classes))

    def _log_odds(self) -> float:
        """Those of `threshold`."""
        return 0.0 if self.threshold == 0.5 else logit(check_number("threshold", self.threshold, 0, 1))

    @threaded
    def decision_function(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The log-odds of `classes_[1]`; with more than two classes, a score for each class."""
        if is_dask(X):
            return predict_lazily(self, "decision_function", X, offset)
        z = self._fitted.for_all_labels.respond(X, offset)
        return z[:, 0] if z.shape[1] == 1 else z

    @threaded
    def predict_proba(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The probability of each class, in the order of `classes_`."""
        if is_dask(X):
            return predict_lazily(self, "predict_proba", X, offset)
        return self._fitted.for_all_labels.probabilities(X, offset)

    def predict_log_proba(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X, offset))

    @threaded
    def predict(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The likeliest class. With a `threshold`, `classes_[1]` wherever its probability is above that."""
        if is_dask(X):
            return predict_lazily(self, "predict", X, offset)
        return self._fitted.for_all_labels.labels(X, offset, self._log_odds())

    @threaded
    def score(
        self,
        X: Table,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> float:
        """The share of the rows, by weight, whose class is predicted."""
        given = X, y, sample_weight, self._fitted.offset_to_score(offset)
        predicted, y, sample_weight, *_ = predict_to_score(self, "predict", *given)
        labels, codes = read_labels(y, len(predicted))
        if isinstance(labels[0], str) != isinstance(self.classes_[0], str):
            raise ValueError(
                f"y holds labels such as {labels[0]!r}, but the classes are {self.classes_.tolist()}."
            )
        weights = read_weights(sample_weight, len(predicted))
        return float(np.average(predicted == labels.take(codes.astype(np.intp)), weights=weights))
