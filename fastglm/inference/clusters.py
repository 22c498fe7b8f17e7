"""The meat of a sandwich for rows that are correlated within groups (Liang and Zeger 1986)."""

from typing import NamedTuple

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.inference.fitted import Fitted, group_scores
from fastglm.inference.sandwich import square_root


class Clusters(NamedTuple):
    rows: Rows  # with a second column in y, which holds a number that names each one's group
    names: Array  # those of the groups that have any weight, sorted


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
