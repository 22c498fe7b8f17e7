"""The meat of a sandwich for rows that are correlated within groups (Liang and Zeger 1986).

With two ways of grouping, it is the sum of their meats less that of their intersections (Cameron, Gelbach
and Miller 2011).
"""

from dataclasses import replace
from functools import partial, reduce
from hashlib import blake2b
from typing import Any, NamedTuple, Self

import numpy as np

from fastglm._typing import Array
from fastglm.design.batches import BatchedRows
from fastglm.design.observations import Observations, Rows
from fastglm.design.schema.frames import as_array, as_frame
from fastglm.design.schema.text import warn_of_twins
from fastglm.inference.fitted import Fitted, group_scores
from fastglm.inputs.groups import sorted_codes

ALIKE = 1e-9  # the variance of marks that are all one mark, beside their squared mean
MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


class Clusters(NamedTuple):
    rows: Rows  # with a second column in y, which holds a number that names each one's group
    names: Array  # those of the groups that have any weight, sorted

    @classmethod
    def of_each_row(cls, rows: Rows) -> Self:
        """The names are left out. Rows of different batches share one only by chance."""

        def apart(block: Observations) -> Observations:
            return _beside_y(np.random.default_rng(abs(hash(block.y.sum()))).random(block.n_rows), block)

        return cls(rows.map(apart), np.zeros(0))

    def confines(self) -> Array:
        """For the intercept and each column, whether its non-zeros all lie in one group.

        Mark each group with an arbitrary number m. Then sum(x) sum(x m²) = sum(x m)².
        """

        def moments(block: Observations) -> Array:
            marks = 1 + _mixed(_bits(block.y[:, 1])) / 2.0**64
            counted = np.sign(block.weight_of_each())
            powers = np.column_stack([counted, counted * marks, counted * marks**2])
            return np.vstack([np.einsum("ik->k", powers), block.design.transposed_product(powers)])

        total, first, second = self.rows.fold(moments).T
        return abs(total * second - first**2) < ALIKE * first**2


def with_groups(rows: Rows, groups: Any) -> list[Rows]:
    """For each way of grouping, the rows with a number for each one's group as a second column of y.

    After two ways come their intersections.
    """
    if not isinstance(rows, BatchedRows):
        return [rows.map(partial(_beside_y, numbers)) for numbers in _ways(groups, rows.n_rows)]

    def of_way(k: int, block: Observations, batch: Any) -> Observations:
        return _beside_y(_ways(batch.groups, block.n_rows, hashed=True)[k], block)

    n_ways = 3 if groups.shape[1:] == (2,) else 1
    kept = _beside_y(np.zeros(rows.kept.n_rows), rows.kept)  # the sample has no groups, but takes each `map`
    return [replace(rows.map_with_batch(partial(of_way, k)), kept=kept) for k in range(n_ways)]


def _ways(groups: Any, n_rows: int, *, hashed: bool = False) -> list[Array]:
    frame = as_frame(groups)
    shape = frame.shape if frame else (labels := as_array(groups)).shape
    if shape not in ((n_rows,), (n_rows, 1), (n_rows, 2)):
        raise ValueError(
            f"groups must have one label for each of {n_rows:,} rows, or two, not shape {shape}."
        )
    series = [as_array(column.to_native()) for column in frame.iter_columns()] if frame else []
    columns = series or labels.reshape(n_rows, -1).T
    ways = [_group_numbers(column, hashed) for column in columns]
    if len(ways) == 2:  # 53 bits of a hash, which a double holds exactly
        ways.append((_mixed(_mixed(_bits(ways[0])) + _bits(ways[1])) >> np.uint64(11)).astype(float))
    return ways


def _bits(numbers: Array) -> Array:
    return (numbers.astype(float) + 0.0).view(np.uint64)


def _mixed(bits: Array) -> Array:
    for _ in range(2):
        bits = (bits ^ bits >> np.uint64(32)) * MIXER
    return bits


def _group_numbers(labels: Array, hashed: bool) -> Array:
    """A number for each row's label; if `hashed`, the one that it has in every other batch."""
    if labels.dtype.kind in "fiub" and abs(labels).max() < 2**53:
        return labels
    names, numbers = sorted_codes(labels)
    if isinstance(names[0], str):
        warn_of_twins("The groups", names.tolist())
    if not hashed:
        return numbers
    digests = [blake2b(repr(name).encode(), digest_size=7).digest() for name in names.tolist()]
    return np.array([int.from_bytes(digest) >> 3 for digest in digests], np.float64)[numbers]


def _beside_y(groups: Array, block: Observations) -> Observations:
    return block.with_targets(np.column_stack([block.y, groups]), block.offset)


def cluster_squares(grouped: Rows, fitted: Fitted, root: Array) -> tuple[Array, Array]:
    """`root.T @ meat @ root` for one way of grouping from `with_groups`, and the names of its groups."""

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
    whitened = (some @ root for some in np.array_split(scores, 1 + scores.size // 2**20))
    return reduce(np.add, (some.T @ some for some in whitened)), names


def _merge_groups(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    names = np.union1d(a[0], b[0])
    scores = np.zeros((len(names), a[1].shape[1]))
    for own_names, own_scores in a, b:
        scores[names.searchsorted(own_names)] += own_scores
    return names, scores
