"""What comes with each row of X: targets, labels, weights and offsets."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.utils import column_or_1d

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.schema.frames import as_array
from fastglm.design.schema.text import warn_of_twins
from fastglm.inputs.checks import check_number

MOST_CLASSES = 10_000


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
        values = as_array(values)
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
        warn_of_twins("The labels", classes.tolist())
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
