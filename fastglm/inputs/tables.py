"""Checks and conversions of what users pass: tables, targets, labels, weights and options."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp
from narwhals.dependencies import is_pandas_dataframe, is_pandas_series
from numpy.typing import ArrayLike
from sklearn.utils import _safe_indexing, check_array, column_or_1d

from fastglm._kernels import kernels
from fastglm._typing import Array, Table
from fastglm.design.arrays import checked_sparse, readable
from fastglm.design.matrix import Design
from fastglm.design.observations import Rows, counted_rows
from fastglm.design.schema.columns import Bases, Categories, Columns, Sheet
from fastglm.design.schema.frames import as_frame, warn_of_stray_spaces
from fastglm.exceptions import warn
from fastglm.solvers.problem import NotFiniteError

MOST_CLASSES = 10_000
DEFAULT_CATEGORIES = Categories()


class NotNumbersError(ValueError, TypeError):
    """Bad input like any other, for which scikit-learn's conventions ask a TypeError."""


def is_dask(X: Any) -> bool:
    return type(X) is not np.ndarray and hasattr(type(X), "__dask_graph__")


def open_table(X: Table) -> Design | Sheet:
    """An array or a sparse matrix as a design; a frame as a sheet, which `Columns` can encode."""
    if type(X) is np.memmap or type(X) is np.matrix:
        X = np.asarray(X)
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "fiub":
        return Design(readable(X))
    if sp.issparse(X):
        _refuse_empty(X.shape)
        return Design(sparse=checked_sparse(X))
    if (frame := as_frame(X)) is not None:
        _refuse_empty(frame.shape)
        return Sheet(frame)
    if is_dask(X):
        raise ValueError("X is a Dask collection, which this method does not take. Call its compute() first.")
    if np.ma.is_masked(X):
        raise ValueError("X has masked (missing) values. Fill them or drop their rows.")
    if isinstance(X, np.ndarray) and X.dtype.kind in "mM":
        raise ValueError(f"X holds {X.dtype}. Convert it to numbers.")
    if isinstance(X, Mapping | str) or (isinstance(X, np.ndarray) and X.dtype.names):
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


def _refuse_empty(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        what = "sample(s)" if shape[0] == 0 else "feature(s)"
        raise ValueError(f"Found array with 0 {what} (shape={shape}) while a minimum of 1 is required.")


def take_rows(X: Table, rows: Array) -> Table:
    """Some rows of X, as a table of the same kind, for an estimator or a scorer to read."""
    if (frame := as_frame(X)) is not None:
        return frame[rows].to_native()
    return _safe_indexing(sp.csr_array(X) if sp.issparse(X) else X, rows)


def count_rows(table: Design | Sheet) -> int:
    return table.n_rows if isinstance(table, Design) else len(table.frame)


def read_categories(categories: Categories | None) -> Categories:
    if categories is not None and not isinstance(categories, Categories):
        raise ValueError(f"categories must be None or a fastglm.Categories, not {categories!r}.")
    return categories or DEFAULT_CATEGORIES


def learn_columns(
    table: Design | Sheet,
    categories: Categories | None,
    *,
    bases: Bases,
    weights: Array | None = None,
    keep_unused: bool = False,
) -> tuple[Design, Columns]:
    """The design of a training table, and its columns. Rows of weight 0 contribute no levels."""
    categories = read_categories(categories)
    if isinstance(table, Design):
        return table, Columns(table.n_columns, categories=DEFAULT_CATEGORIES)
    rows = counted_rows(weights)
    levels = table.levels(rows, keep_unused=keep_unused)
    columns = Columns.of(table, levels, categories, bases)
    return columns.encode(table, rows), columns


def match_columns(table: Design | Sheet, columns: Columns, model: str, rows: Array | None = None) -> Design:
    """The design of a table that must have the `columns` that `model` was trained on: see `encode`."""
    if isinstance(table, Design):
        if columns.factors:
            raise ValueError(
                f"{model} was trained on a frame with categorical columns, so X must be a frame."
            )
        count = table.n_columns
    else:
        count = columns.count if columns.names and table.names else len(table.labels)
    if count != columns.count:
        raise ValueError(
            f"X has {count} features, but {model} is expecting {columns.count} features as input."
        )
    return table if isinstance(table, Design) else columns.encode(table, rows)


@dataclass(slots=True)
class NamingBadValues:
    """A context in which, if a sum is not finite, the error names the column that holds NaN or infinity."""

    columns: Columns
    rows: Rows
    otherwise: str | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and isinstance(error, NotFiniteError | FloatingPointError):
            self.rows.fold(lambda block: self.columns.refuse_non_finite(block.design), lambda a, b: None)
            raise ValueError(self.otherwise or str(error)) from None


def warn_of_other_order(X: Table, **vectors: Any) -> None:
    """Rows are matched by position, which is doubtful if pandas would match them otherwise."""
    if type(X) is np.ndarray or not is_pandas_dataframe(X):
        return
    for name, vector in vectors.items():
        if not (is_pandas_series(vector) or is_pandas_dataframe(vector)) or X.index.equals(vector.index):
            continue
        if len(X) == len(vector) and vector.index.isin(X.index).all() and vector.index.is_unique:
            warn(
                f"X and {name} have the same index in another order, but rows are matched by position. Pass "
                f"{name}.loc[X.index] to match them by index, or {name}.to_numpy() if they are in step."
            )


def read_numbers(values: ArrayLike, name: str, n_rows: int, *, several: bool = False) -> Array:
    """A finite float64 for each row, or with `several`, a row of them."""
    array = read_array(values, name, n_rows, several)
    if array.dtype.kind in "cmM":
        raise ValueError(
            f"Complex data not supported, nor dates: {name} holds {array.dtype}, not real numbers."
        )
    try:
        array = np.ascontiguousarray(array, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers and no missing values: {error}") from None
    array = array if array.flags.aligned else array.copy()
    if not kernels.all_finite(array.ravel()):
        raise ValueError(
            f"{name} contains NaN or infinity, first in row {np.nonzero(~np.isfinite(array))[0][0]}."
        )
    return array


def read_array(values: Any, name: str, n_rows: int, several: bool = False) -> Array:
    if type(values) is not np.ndarray:
        if values is None:
            raise ValueError(f"This estimator requires {name} to be passed, but the target {name} is None.")
        if sp.issparse(values) or np.ma.is_masked(values):
            raise ValueError(f"{name} must be a dense array with no masked values.")
        if isinstance(values, str):
            raise ValueError(f"{name} must hold a value for each row. For a column, pass frame[{values!r}].")
        values = np.asarray(values)
    if values.ndim != 1 and not (several and values.ndim == 2 and values.shape[1]):
        if values.ndim != 2 or values.shape[1] != 1:
            raise ValueError(f"{name} should be a 1d array, got an array of shape {values.shape} instead.")
        values = column_or_1d(values, warn=name == "y")
    if len(values) != n_rows:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {n_rows} rows and {name} has {len(values)}."
        )
    return values


def read_weights(sample_weight: ArrayLike | None, n_rows: int) -> Array | None:
    """Weights that are not negative. They may all be zero here, as in one chunk of a stream."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n_rows, sample_weight)
    weights = read_numbers(sample_weight, "sample_weight", n_rows)
    if weights.min(initial=0) < 0:
        raise ValueError(f"sample_weight must not be negative, but it is in row {np.argmin(weights)}.")
    return weights


def refuse_zero_weights(weights: Array | None) -> None:
    if weights is not None and not weights.any():
        raise ValueError("sample_weight must contain at least one non-zero number: all weights are zero.")


def read_offset(offset: ArrayLike | None, n_rows: int, n_outputs: int = 1) -> Array | None:
    """A number to add to each row's linear predictor, or to each of its `n_outputs` predictors."""
    if offset is None:
        return None
    shape = (n_rows,) if n_outputs == 1 else (n_rows, n_outputs)
    if isinstance(offset, Real):
        offset = np.full(shape, offset)
    array = read_numbers(offset, "offset", n_rows, several=n_outputs > 1)
    if array.shape != shape:
        raise ValueError(
            f"offset must have a column for each of {n_outputs} outputs, not shape {array.shape}."
        )
    return array


def read_labels(y: ArrayLike, n_rows: int) -> tuple[Array, Array]:
    """The sorted classes of y, and each row's index into them as a float64."""
    labels = read_array(y, "y", n_rows)
    if labels.dtype.kind in "fiub" and (found := _small_integer_labels(labels)):
        return found
    if labels.dtype.kind == "U" and isinstance(y, list | tuple) and set(map(type, y)) != {str}:
        _object_labels(np.array(y, object).ravel())  # refuses a NaN among strings, which NumPy has made "nan"
    if labels.dtype.kind in "fc" and (read_numbers(labels, "y", n_rows) % 1).any():
        raise ValueError("Unknown label type: continuous. A classifier needs classes, not fractions.")
    if labels.dtype == object:
        classes, codes = _object_labels(labels)
    else:
        classes, codes = np.unique(labels, return_inverse=True)
    if len(classes) > 1 and isinstance(classes[0], str):
        warn_of_stray_spaces("The labels", classes.tolist())
    return classes, codes.astype(np.float64, copy=False)


def refuse_many_classes(count: int) -> None:
    if count > MOST_CLASSES:
        raise ValueError(f"y has {count:,} classes; the limit is {MOST_CLASSES:,}. Is it a quantity?")


def _small_integer_labels(labels: Array) -> tuple[Array, Array] | None:
    """`read_labels` by counting, which is many times quicker than sorting."""
    codes = np.empty(len(labels))
    classes = kernels.rank_small_integers(np.ascontiguousarray(labels, np.float64), codes)
    return None if classes is None else (np.array(classes, labels.dtype), codes)


def _object_labels(labels: Array) -> tuple[Array, Array]:
    """`read_labels` by hashing, since comparing Python objects to sort them is slow."""
    values = labels.tolist()
    try:
        classes = sorted(set(values))
    except TypeError:
        kinds = " and ".join(sorted({type(value).__name__ for value in values}))
        raise ValueError(f"y has missing labels or labels of mixed types: it holds {kinds}.") from None
    if any(label is None or (isinstance(label, float) and not label.is_integer()) for label in classes):
        raise ValueError("Unknown label type: y holds missing values or fractions, not classes.")
    code = {label: k for k, label in enumerate(classes)}
    codes = np.fromiter(map(code.__getitem__, values), np.float64, len(values))
    return np.fromiter(classes, object, len(classes)), codes


def weigh_classes(
    class_weight: Mapping[Any, float] | str | None, classes: Array, codes: Array, weights: Array | None
) -> Array | None:
    """The weight of each class, or `None` for equal weights."""
    if class_weight is None:
        return None
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(codes.astype(np.intp), weights, len(classes))
        return np.divide(
            totals.sum() / np.count_nonzero(totals), totals, np.zeros(len(classes)), where=totals > 0
        )
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict, not {class_weight!r}.")
    labels = classes.tolist()
    unknown = [label for label in class_weight if label not in labels]
    if unknown and any(label not in class_weight for label in labels):
        raise ValueError(f"class_weight names {unknown}, but the classes are {labels}.")
    return np.array([check_number(f"class_weight[{k!r}]", class_weight.get(k, 1.0), 0) for k in labels])


def check_number(
    name: str, value: Any, low: float = -inf, high: float = inf, *, above: bool = False
) -> float:
    """A finite number from `low` to `high`; with `above`, greater than `low`."""
    real = isinstance(value, (float, int, Real))
    if not (real and low <= value <= high and abs(value) < inf and not (above and value == low)):
        bounds = f"{'(' if above or low == -inf else '['}{low:g}, {high:g}{')' if high == inf else ']'}"
        raise ValueError(f"{name} must be a number in {bounds}, not {value!r}.")
    return float(value)


def check_count(name: str, value: Any, low: int = 1, high: float = inf) -> int:
    if not isinstance(value, (int, np.integer)) or not low <= value <= high:
        limit = "" if high == inf else f" and at most {high:,}"
        raise ValueError(f"{name} must be an integer of at least {low}{limit}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if not isinstance(value, (str, int, np.bool_, type(None))) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")
    return value


def check_flag(name: str, value: Any) -> bool:
    return value if type(value) is bool else bool(check_choice(name, value, (True, False)))
