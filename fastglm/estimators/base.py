"""What every estimator that takes a table shares."""

import os
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.design.schema import Schema
from fastglm.inputs.tables import match_schema, open_table

Model = TypeVar("Model")


@dataclass_transform(eq_default=False)
def parameters(estimator: type[Model]) -> type[Model]:
    """Write the `__init__` that scikit-learn asks for, which only stores, from the annotated fields."""
    return dataclass(eq=False, repr=False)(estimator)


class Estimator(BaseEstimator):
    """The root of every fastglm estimator."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters and all that was learned to one file at exactly `path`, for `fastglm.load`.

        The file holds arrays and JSON, and no pickle. An old file stays whole until the new one is.
        """
        from fastglm import persistence  # which knows every estimator, and so imports this module

        persistence.save(self, path)


class TableEstimator(Estimator):
    """An estimator that remembers the columns of its training table and holds later tables to them."""

    _columns: Schema  # set together with the coefficients, once nothing more can fail

    @property
    def n_features_in_(self) -> int:
        """The number of columns of X."""
        return self._fitted_columns().count

    @property
    def feature_names_in_(self) -> Array:
        """The names of the columns of X, if it was a frame that had them."""
        if (names := self._fitted_columns().names) is None:
            raise AttributeError(f"{type(self).__name__} was not trained on a frame with column names.")
        return np.array(names, object)

    @property
    def coef_names_(self) -> Array:
        """The name of each coefficient, such as `age` or `region[north]`."""
        columns = self._fitted_columns()
        return columns.to_user(columns.design_names())

    def _fitted_columns(self) -> Schema:
        try:
            return self._columns
        except AttributeError:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.") from None

    def _design(self, X: Table | Design) -> Design:
        """X, encoded as the training table was."""
        columns = self._fitted_columns()
        if isinstance(X, Design):
            return X
        return match_schema(open_table(X), columns, type(self).__name__)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_columns")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
