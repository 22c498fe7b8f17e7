"""X as users pass it: an array, a sparse matrix or a frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import _safe_indexing, check_array

from fastglm._typing import Array, Table
from fastglm.design.arrays import checked_sparse, readable
from fastglm.design.matrix import Design
from fastglm.design.observations import Rows
from fastglm.design.schema import FrameView, Schema
from fastglm.design.schema.frames import RowsView, is_frame, take
from fastglm.solvers.problem import NotFiniteError


class NotNumbersError(ValueError, TypeError):
    """Bad input like any other, for which scikit-learn's conventions ask a TypeError."""


def is_dask(X: Any) -> bool:
    """Whether X is a Dask array or frame. An xarray only looks like one, and is read as an array."""
    kind = type(X)
    return kind is not np.ndarray and kind is not dict and hasattr(kind, "to_delayed")


def open_table(X: Table) -> Design | FrameView:
    """An array or a sparse matrix as a design; a frame as a view, which `Schema` can encode."""
    if type(X) is np.memmap or type(X) is np.matrix:
        X = np.asarray(X)
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "fiub":
        return Design(readable(X))
    if sp.issparse(X):
        _refuse_empty(X.shape)
        return Design(sparse=checked_sparse(X))
    if is_frame(X):
        _refuse_empty(X.shape)
        return FrameView(X)
    if rows := _as_rows(X):
        _refuse_empty((len(rows), len((view := RowsView(rows)).labels)))
        return view
    if is_dask(X):
        raise ValueError("X is a Dask collection, which this method does not take. Call its compute() first.")
    if np.ma.is_masked(X):
        raise ValueError("X has masked (missing) values. Fill them or drop their rows.")
    if isinstance(X, np.ndarray) and X.dtype.kind in "mM":
        raise ValueError(f"X holds {X.dtype}. Convert it to numbers.")
    if isinstance(X, str) or (isinstance(X, np.ndarray) and X.dtype.names):
        kind = "structured array" if isinstance(X, np.ndarray) else type(X).__name__
        raise NotNumbersError(f"X is a {kind}, not a table. Make a pandas or polars DataFrame of it.")
    try:
        return Design(readable(check_array(X, dtype=[np.float64, np.float32], ensure_all_finite=False)))
    except TypeError as error:
        raise NotNumbersError(f"X must be a table of numbers with no missing values: {error}") from None
    except ValueError as error:
        if "convert string" not in str(error):
            raise
        raise ValueError(f"X holds text ({error}). Pass a data frame, whose text becomes levels.") from None


def _as_rows(X: Table) -> Sequence[Mapping[Any, Any]] | None:
    """A dict is a row, and a list of dicts a table."""
    if isinstance(X, Mapping):
        are_series = all(isinstance(value, list | tuple) or getattr(value, "ndim", 0) for value in X.values())
        if are_series and any(np.asarray(value[:1]).dtype.kind == "f" for value in X.values()):
            raise NotNumbersError("X is a dict of columns, but a dict is one row. Make a DataFrame of it.")
        return [X]
    if not (isinstance(X, list | tuple) and X and isinstance(X[0], Mapping)):
        return None
    if odd := [kind for kind in set(map(type, X)) if not issubclass(kind, Mapping)]:
        raise ValueError(f"X is a list of dicts that also holds a {odd[0].__name__}.")
    return X


def _refuse_empty(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        what = "sample(s)" if shape[0] == 0 else "feature(s)"
        raise ValueError(f"Found array with 0 {what} (shape={shape}) while a minimum of 1 is required.")


def take_rows(X: Table, rows: Array) -> Table:
    """Some rows of X, as a table of the same kind, for an estimator or a scorer to read."""
    if is_frame(X):
        return take(X, rows)
    return _safe_indexing(sp.csr_array(X) if sp.issparse(X) else X, rows)


def match_schema(table: Design | FrameView, schema: Schema, model: str, rows: Array | None = None) -> Design:
    """The design of a table that must fit the `schema` of `model`. Only `rows` must have known levels."""
    check_columns(table, schema, model)
    return schema.encode(table, rows)


def check_columns(table: Design | FrameView, schema: Schema, model: str) -> None:
    if isinstance(table, Design):
        if not schema.takes_arrays:
            raise ValueError(
                f"{model} was trained on a frame with categorical columns or a formula, so X must be a frame."
            )
        count = table.n_columns
    elif isinstance(table, RowsView) and table.names and not schema.names:  # the order of keys is an accident
        raise ValueError(f"{model} was trained without column names, so it cannot match the keys of a dict.")
    else:
        count = schema.count if schema.names and table.names else len(table.labels)
    if count != schema.count:
        raise ValueError(
            f"X has {count} features, but {model} is expecting {schema.count} features as input."
        )


@dataclass(slots=True)
class NamingBadValues:
    """A context in which, if a sum is not finite, the error names the column that holds NaN or infinity."""

    schema: Schema
    rows: Rows
    otherwise: str | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and isinstance(error, NotFiniteError | FloatingPointError):
            self.rows.fold(lambda block: self.schema.refuse_non_finite(block.design), lambda a, b: None)
            raise ValueError(self.otherwise or str(error)) from None
