"""Checks and conversions of what the CRF takes: sequences of tokens, matrices with lengths, and labels."""

from collections.abc import Iterable, Mapping
from itertools import chain, pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.crf.sequences import Sequences
from fastglm.design.arrays import checked_sparse
from fastglm.design.schema.frames import as_frame

MOST_LABELS = 2048
LARGEST_VALUE = 1e100


def is_matrix(X: Any) -> bool:
    return sp.issparse(X) or (isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "fiubc")


def _is_collection(items: Any) -> bool:
    return isinstance(items, Iterable) and not isinstance(items, (str, bytes, Mapping, set, frozenset))


def as_list(items: Any, name: str, content: str) -> list[Any]:
    if type(items) is list:
        return items
    if not _is_collection(items) or sp.issparse(items) or as_frame(items) is not None:
        raise ValueError(f"{name} must be a list of {content}, not {type(items).__name__}.")
    for method in ("to_list", "tolist"):  # these give plain Python values
        if hasattr(items, method):
            return getattr(items, method)()
    return list(items)


def _bounds(lengths: Any) -> Array:
    return np.concatenate(([0], lengths)).astype(np.int64).cumsum()


def read_sequences(X: Any, lengths: ArrayLike | None, known: "kernels.Vocabulary | None" = None) -> Sequences:
    """X, with only the `known` attributes if it names them. Without those, it makes a vocabulary."""
    if is_matrix(X):
        return _read_matrix(X, lengths)
    if lengths is not None:
        raise ValueError("lengths goes only with one matrix that has a row for each token.")
    X = as_list(X, "X", "sequences")
    if X and is_matrix(X[0]):
        if not all(is_matrix(part) and part.shape[1] == X[0].shape[1] for part in X):
            raise ValueError("If one sequence is a matrix, all must be, with the same number of columns.")
        return _read_matrix(sp.vstack([_as_csr(part) for part in X]), [part.shape[0] for part in X])
    X = [
        tokens if type(tokens) is list else as_list(tokens, f"Sequence {s}", "tokens")
        for s, tokens in enumerate(X)
    ]
    vocabulary, bounds = kernels.Vocabulary() if known is None else known, _bounds(list(map(len, X)))
    values, indices, starts = kernels.AttributeReader(vocabulary, known is None).read(X)
    return Sequences(_checked(values), indices, starts, len(vocabulary), bounds, vocabulary)


def _as_csr(X: Any) -> Any:
    if not sp.issparse(X):
        if np.ma.is_masked(X):
            raise ValueError("X has masked (missing) values.")
        X = sp.csr_array(X if X.dtype.kind == "c" else X.astype(np.float64, copy=False))
    return checked_sparse(X).tocsr()


def _read_matrix(X: Any, lengths: ArrayLike | None) -> Sequences:
    X, sizes = _as_csr(X), np.asarray(lengths)
    n_tokens, n_columns = X.shape
    is_vector = sizes.ndim == 1 and sizes.dtype.kind in "iuf"
    if not (is_vector and ((sizes >= 0) & (sizes == sizes.round())).all()):
        raise ValueError("With a matrix X, pass lengths: the number of rows, 0 or more, of each sequence.")
    if (total := sizes.sum(dtype=np.float64)) != n_tokens:
        raise ValueError(f"lengths add up to {total:.0f}, but X has {n_tokens} rows.")
    if n_columns >= 2**31:
        raise ValueError(f"X has {n_columns:,} columns; the limit is {2**31 - 1:,}.")
    if not X.data.all() or kernels.merge_duplicates(X.indices, X.indptr, None) >= 0:
        X = X.astype(np.float64, copy=True)  # a stored zero must not count as a sighting
        X.has_canonical_format = X.has_sorted_indices = False
        X.sum_duplicates()
        X.eliminate_zeros()
    values, indices = X.data[: X.nnz], np.ascontiguousarray(X.indices[: X.nnz], np.int32)
    values = None if (values == 1).all() else np.ascontiguousarray(values, np.float64)
    return Sequences(_checked(values), indices, X.indptr.astype(np.int64), n_columns, _bounds(sizes))


def _checked(values: Array | None) -> Array | None:
    if values is not None and not max(-values.min(initial=0), values.max(initial=0)) <= LARGEST_VALUE:
        raise ValueError(f"X contains NaN, infinity or a value beyond {LARGEST_VALUE:g}.")
    return values


def flat_labels(y: Any, sequences: Sequences, *, flat_allowed: bool) -> list[Any]:
    """One label for each token, from a list of them for each sequence."""
    y, lengths = as_list(y, "y", "label sequences"), np.diff(sequences.bounds).tolist()
    if flat_allowed and not (y and _is_collection(y[0])):
        if len(y) != sequences.n_tokens:
            raise ValueError(f"X has {sequences.n_tokens} rows, but y has {len(y)} labels.")
        return y
    if len(y) != len(lengths):
        raise ValueError(f"X has {len(lengths)} sequences, but y has {len(y)}.")
    y = [as_list(labels, f"The labels of sequence {s}", "labels") for s, labels in enumerate(y)]
    for s, (labels, length) in enumerate(zip(y, lengths, strict=True)):
        if len(labels) != length:
            raise ValueError(f"Sequence {s} has {length} tokens, but {len(labels)} labels.")
    return list(chain.from_iterable(y))


def number_labels(labels: list[Any], bounds: Array) -> tuple[list[Any], Array]:
    """The distinct labels in order of first appearance, and each token's index into them."""
    try:
        distinct = list(dict.fromkeys(labels))
    except TypeError as error:
        raise ValueError(f"Labels must be strings or integers: {error}.") from None
    classes = [label.item() if isinstance(label, np.generic) else label for label in distinct]
    for label, plain in zip(distinct, classes, strict=True):
        if not (isinstance(plain, (str, int)) or (isinstance(plain, float) and plain.is_integer())):
            place = next(t for t, other in enumerate(labels) if other is label)
            s = bounds.searchsorted(place, "right") - 1
            raise ValueError(f"Labels must be strings or integers, but sequence {s} has {label!r}.")
    if len({isinstance(label, str) for label in classes}) > 1:
        raise ValueError("y mixes strings and numbers as labels. Use one or the other.")
    if len(classes) > MOST_LABELS:
        raise ValueError(f"y has {len(classes):,} distinct labels; the limit is {MOST_LABELS:,}.")
    code = {label: k for k, label in enumerate(distinct)}
    return classes, np.fromiter(map(code.__getitem__, labels), np.int32, len(labels))


def by_sequence(items: list[Any], bounds: Array) -> Array:
    """An object array with the list of each sequence's items."""
    parts = (items[start:stop] for start, stop in pairwise(bounds.tolist()))
    return np.fromiter(parts, object, len(bounds) - 1)
