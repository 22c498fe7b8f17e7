"""Prediction and scoring for every model that has `coef_` and `intercept_`."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import UndefinedMetricWarning

from fastglm._kernels import kernels
from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.estimators.base import TableEstimator
from fastglm.exceptions import warn
from fastglm.families import LINKS, Loss
from fastglm.inference.deviance import explained_deviance
from fastglm.inputs.dask import gather, predict_lazily
from fastglm.inputs.tables import is_dask
from fastglm.inputs.targets import read_labels, read_numbers, read_offset, read_weights, refuse_zero_weights


class LinearModel(TableEstimator):
    """A model of `X @ coef_.T + intercept_`. A `coef_` in Fortran order is read without a copy."""

    coef_: Array
    intercept_: Array | float

    def _respond(self, X: Table | Design, offset: ArrayLike | None, response: int) -> Array:
        """A function of the linear predictors, with a column for each output."""
        design = self._design(X)
        coef = self._columns.to_design(np.asarray(self.coef_, np.float64))
        coef = np.ascontiguousarray(coef.T) if coef.ndim == 2 else np.ascontiguousarray(coef)[:, None]
        intercept = np.array(self.intercept_, np.float64, ndmin=1)
        if len(intercept) != coef.shape[1]:
            intercept = np.broadcast_to(intercept, coef.shape[1]).copy()
        if offset is not None:
            offset = read_offset(offset, design.n_rows, len(intercept))
        try:
            return design.predictor(coef, intercept, offset, response)
        except FloatingPointError:
            self._columns.refuse_non_finite(design)
            raise ValueError("The linear predictor overflows: X or the coefficients are too large.") from None

    def _predictors(self, X: Table | Design, offset: ArrayLike | None = None) -> Array:
        return self._respond(X, offset, kernels.IDENTITY)


class LinearRegressor(RegressorMixin, LinearModel):
    """A linear model of the mean of y, through a link."""

    def _fitted_loss(self) -> Loss:
        """The family and link that `predict` and `score` use."""
        return Loss.named("gaussian")

    @threaded
    def predict(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The predicted mean of y for each row, with `offset` added to the linear predictor."""
        if is_dask(X):
            return predict_lazily(self, "predict", X, offset)
        design = self._design(X)
        mean = self._respond(design, offset, LINKS[self._fitted_loss().link][0])
        return mean if np.ndim(self.coef_) == 2 else mean[:, 0]

    @threaded
    def score(
        self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> float:
        """D², the share of the deviance that the model explains: R² for least squares.

        The baseline has only an intercept and the offset. The scores of several targets are averaged.
        """
        if is_dask(X):
            z, y, sample_weight, offset = gather(
                predict_lazily(self, "_predictors", X, offset), y, sample_weight, offset
            )
        else:
            z = self._predictors(self._design(X), offset)
        targets = read_numbers(y, "y", len(z), several=True).reshape(len(z), -1)
        if targets.shape != z.shape:
            raise ValueError(f"y has {targets.shape[1]} columns, but the model has {z.shape[1]} targets.")
        weights = read_weights(sample_weight, len(z))
        refuse_zero_weights(weights)
        offsets = read_offset(offset, *z.shape)
        loss = self._fitted_loss()
        loss.family.check_targets(targets.ravel())
        if len(z) < 2:
            warn("D² is not defined for one row.", UndefinedMetricWarning)
            return np.nan
        return explained_deviance(loss, targets, z, weights, offsets)


class LinearClassifier(ClassifierMixin, LinearModel):
    """A linear model of log-odds: one for two classes, else one for each class."""

    classes_: Array

    def _is_one_vs_rest(self) -> bool:
        """Whether each of several classes was fitted against the rest, and not by softmax."""
        return False

    @threaded
    def decision_function(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The log-odds of `classes_[1]`; with more than two classes, a score for each class."""
        if is_dask(X):
            return predict_lazily(self, "decision_function", X, offset)
        z = self._respond(X, offset, kernels.IDENTITY)
        return z[:, 0] if z.shape[1] == 1 else z

    @threaded
    def predict_proba(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The probability of each class, in the order of `classes_`."""
        if is_dask(X):
            return predict_lazily(self, "predict_proba", X, offset)
        design = self._design(X)
        if len(self.classes_) == 2:
            response = kernels.TWO_CLASSES
        else:
            response = kernels.ONE_VS_REST_CLASSES if self._is_one_vs_rest() else kernels.SOFTMAX_CLASSES
        return self._respond(design, offset, response)

    def predict_log_proba(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X, offset))

    @threaded
    def predict(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The likeliest class. With a `threshold`, `classes_[1]` wherever its probability is above that."""
        if is_dask(X):
            return predict_lazily(self, "predict", X, offset)
        if len(getattr(self, "classes_", ())) > 2:
            return self.classes_.take(self._respond(X, offset, kernels.LIKELIEST_CLASS)[:, 0].astype(np.intp))
        z = self._respond(X, offset, kernels.IDENTITY)
        return self.classes_.take(z[:, 0] > self._threshold_log_odds())

    def _threshold_log_odds(self) -> float:
        return 0.0

    @threaded
    def score(
        self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> float:
        """The share of the rows, by weight, whose class is predicted."""
        predicted = self.predict(X, offset)
        if is_dask(X):
            predicted, y, sample_weight = gather(predicted, y, sample_weight)
        labels, codes = read_labels(y, len(predicted))
        if isinstance(labels[0], str) != isinstance(self.classes_[0], str):
            raise ValueError(
                f"y holds labels such as {labels[0]!r}, but the classes are {self.classes_.tolist()}."
            )
        weights = read_weights(sample_weight, len(predicted))
        refuse_zero_weights(weights)
        return float(np.average(predicted == labels.take(codes.astype(np.intp)), weights=weights))
