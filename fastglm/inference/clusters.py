"""The meat of a sandwich for rows that are correlated within groups (Liang and Zeger 1986)."""

from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from fastglm._typing import Array
from fastglm.design.batches import BatchedRows
from fastglm.design.observations import Observations, Rows
from fastglm.inference.fitted import Fitted, group_scores
from fastglm.inference.sandwich import square_root
from fastglm.inputs.targets import read_labels


class Clusters(NamedTuple):
    rows: Rows  # with a second column in y, which holds a number that names each one's group
    names: Array  # those of the groups that have any weight, sorted


def with_groups(rows: Rows, groups: Any) -> Rows:
    """The rows, with a number for each one's group as a second column of y."""
    if isinstance(rows, BatchedRows):
        return rows.map_with_batch(
            lambda block, batch: _beside_y(_group_numbers(batch.groups, block.n_rows, hashed=True), block)
        )
    return rows.map(partial(_beside_y, _group_numbers(groups, rows.n_rows)))


def _group_numbers(groups: Any, n_rows: int, *, hashed: bool = False) -> Array:
    """A number for each row's label; if `hashed`, the one that it has in every other batch."""
    labels = np.asarray(groups)
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"groups must have one label for each of {n_rows:,} rows, not shape {labels.shape}.")
    if labels.dtype.kind in "fiub" and abs(labels).max() < 2**53:
        return labels.ravel()
    try:
        if labels.dtype.kind in "fmM" and np.isnan(labels).any():
            raise ValueError
        names, numbers = read_labels(labels.ravel(), n_rows)
    except ValueError:
        raise ValueError("groups has missing labels, or labels of mixed types.") from None
    if not hashed:
        return numbers
    hashes = [
        int.from_bytes(blake2b(repr(name).encode(), digest_size=7).digest()) >> 3 for name in names.tolist()
    ]
    return np.array(hashes, np.float64)[numbers.astype(np.intp)]


def _beside_y(groups: Array, block: Observations) -> Observations:
    return block.with_targets(np.column_stack([block.y, groups]), block.offset)


def cluster_meat(grouped: Rows, fitted: Fitted, root: Array) -> tuple[Array, Clusters]:
    """As `independent_meat`, for independent groups."""

    def of_block(block: Observations) -> tuple[Array, Array]:
        slopes = fitted.slopes(fitted.predicted(block.with_targets(block.y[:, 0], block.offset)))
        if block.weights is not None:
            slopes *= block.weights[:, None]
        names, groups = np.unique(block.y[:, 1], return_inverse=True)
        scores = group_scores(block.design, fitted.centre, slopes, groups, len(names))
        present = np.bincount(groups, block.weights) > 0
        return (names, scores) if present.all() else (names[present], scores[present])

    names, scores = grouped.fold(of_block, _merge_groups)
    if len(scores) < 2:
        raise ValueError("groups holds a single group. Clustered standard errors need two or more.")
    meat = np.zeros((root.shape[1], root.shape[1]))
    for some in np.array_split(scores, 1 + scores.size // 2**20):
        whitened = some @ root
        meat += whitened.T @ whitened
    return square_root(meat), Clusters(grouped, names)


def _merge_groups(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    names = np.union1d(a[0], b[0])
    scores = np.zeros((len(names), a[1].shape[1]))
    for own_names, own_scores in a, b:
        scores[names.searchsorted(own_names)] += own_scores
    return names, scores
