"""What comes with each row of X: targets, labels, weights and offsets."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.utils import column_or_1d

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.arrays import all_finite
from fastglm.design.schema.frames import as_array
from fastglm.design.schema.text import warn_of_twins
from fastglm.exceptions import warn
from fastglm.families import Family
from fastglm.inputs.checks import check_number

MOST_CLASSES = 10_000
FEW_LABELS = 1000  # beyond which two comparisons are quicker than ranking them


class UnknownLabelError(ValueError):
    """y has a label that is not among the known classes."""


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
    if not all_finite(array.ravel()):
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


def read_weights(sample_weight: ArrayLike | None, n_rows: int, *, is_chunk: bool = False) -> Array | None:
    """Weights that are not negative. Only in one chunk of the rows may they all be zero."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n_rows, sample_weight)
    weights = read_numbers(sample_weight, "sample_weight", n_rows)
    if weights.min(initial=0) < 0:
        raise ValueError(f"sample_weight must not be negative, but it is in row {np.argmin(weights)}.")
    if not is_chunk:
        refuse_zero_weights(weights)
    return weights


def refuse_zero_weights(weights: Array | None) -> None:
    if weights is not None and not weights.any():
        raise ValueError("sample_weight must contain at least one non-zero number: all weights are zero.")


def read_offset(
    offset: ArrayLike | None, n_rows: int, n_outputs: int = 1, own: Array | None = None
) -> Array | None:
    """What is added to each of a row's linear predictors: the given offset, plus the formula's `own`."""
    if own is not None and n_outputs > 1:
        own = np.repeat(own[:, None], n_outputs, axis=1)
    if offset is None:
        return own
    shape = (n_rows,) if n_outputs == 1 else (n_rows, n_outputs)
    if isinstance(offset, Real):
        offset = np.full(shape, offset)
    array = read_numbers(offset, "offset", n_rows, several=n_outputs > 1)
    if array.shape != shape:
        raise ValueError(
            f"offset must have a column for each of {n_outputs} outputs, not shape {array.shape}."
        )
    return array if own is None else own + array


def is_nonzero(offset: ArrayLike | None) -> bool:
    return offset is not None and bool(np.asarray(offset, np.float64).any())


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
    if len(classes) > MOST_CLASSES:
        raise ValueError(f"y has {len(classes):,} classes; the limit is {MOST_CLASSES:,}. Is it a quantity?")
    if len(classes) > 1 and isinstance(classes[0], str):
        warn_of_twins("The labels", classes.tolist())
    return classes, codes.astype(np.float64, copy=False)


def class_codes(y: Any, n_rows: int, classes: Array, rows: Array | None = None, advice: str = "") -> Array:
    """Each row's index into the known `classes`, as a float64. Only `rows` must have one; others get 0."""
    is_long = n_rows > FEW_LABELS and type(y) is np.ndarray and y.shape == (n_rows,)
    if is_long and len(classes) == 2 and y.dtype.kind in "fiub":
        is_second = y == classes[1]
        if np.count_nonzero(is_second) + np.count_nonzero(y == classes[0]) == n_rows:
            return is_second.astype(np.float64)
    labels, codes = read_labels(y, n_rows)
    if labels.tolist() == (known := classes.tolist()):
        return codes
    index = {label: k for k, label in enumerate(known)}
    places = np.array([index.get(label, -1) for label in labels.tolist()], float)[codes.astype(np.intp)]
    if (places if rows is None else places[rows]).min(initial=0) < 0:
        unknown = [label for label in labels.tolist() if label not in index]
        raise UnknownLabelError(
            f"No class has the label {unknown[0]!r}. The classes are {known}, and y also has the labels "
            f"{unknown[:10]}.{advice}"
        )
    return places.clip(0)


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


class Read(NamedTuple):
    """y and the weights as solvers take them."""

    y: Array
    weights: Array | None
    classes: Array | None = None
    absent: Array | None = None  # the labels whose rows all have weight 0


class Numbers(NamedTuple):
    """y holds a number in the family's range for each row, or with `several`, a row of them."""

    family: Family
    several: bool = False

    def read(self, y: ArrayLike, n_rows: int, weights: Array | None) -> Read:
        numbers = read_numbers(y, "y", n_rows, several=self.several)
        if weights is not None and not weights.all():  # such a row is absent, so its y need not be in range
            try:
                self.family.check_targets(numbers.ravel())
            except ValueError:
                numbers = np.where(weights, numbers.T, np.clip(1.0, *self.family.bounds)).T
        self.family.check_targets(numbers.ravel())
        return Read(numbers, weights)


class Labels(NamedTuple):
    """y holds a class for each row."""

    class_weight: Mapping[Any, float] | str | None = None

    def read(self, y: ArrayLike, n_rows: int, weights: Array | None) -> Read:
        classes, codes = read_labels(y, n_rows)
        if len(classes) < 2:
            raise ValueError(
                f"y has only one class, {classes.tolist()[0]!r}. A classifier needs two or more."
            )
        if weights is None and self.class_weight is None:
            return Read(codes, None, classes)
        places = codes.astype(np.intp)
        present = np.bincount(places, weights) > 0
        if (count := int(present.sum())) == 1:  # as in a small bag of an ensemble
            warn(
                "Only one class has rows of positive weight, so the model predicts that class for every row."
            )
        if (of_class := weigh_classes(self.class_weight, classes, codes, weights)) is not None:
            if int(np.count_nonzero(of_class[present])) < min(count, 2):
                raise ValueError("class_weight leaves one class at most. A classifier needs two or more.")
            weights = of_class[places] * (1 if weights is None else weights)
        present[present.argmin()] |= count == 1  # a fit needs two classes, and two separate cleanly
        if present.all():
            return Read(codes, weights, classes)
        # A row of weight 0 is a dropped row, so the fit leaves out a class of such rows.
        return Read((np.cumsum(present) - 1.0).clip(0)[places], weights, classes[present], classes[~present])
