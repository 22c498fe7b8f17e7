"""Sequences of tokens with sparse attributes, and the sums that a linear-chain CRF takes over them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._threads import for_rows, sum_rows
from fastglm._typing import Array

MOST_WEIGHTS = 2**27


@dataclass(slots=True)
class Pairs:
    """What has a weight: row r has one for each of `labels[starts[r] : starts[r + 1]]`.

    The first `n_labels` rows stand for the previous label, and the others for the attributes.
    """

    n_labels: int
    starts: Array
    labels: Array

    def rows(self) -> Array:
        """The row of each weight."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))


@dataclass(slots=True)
class Sequences:
    """A CSR matrix with a row for each token. Sequence s is the rows from `bounds[s]` to `bounds[s + 1]`."""

    values: Array | None  # None if all are 1
    indices: Array
    starts: Array
    n_attributes: int
    bounds: Array
    vocabulary: "kernels.Vocabulary | None" = None  # numbers the attributes, if they have names

    @property
    def n_tokens(self) -> int:
        return len(self.starts) - 1

    def tokens(self) -> "kernels.Tokens":
        return kernels.Tokens(self.values, self.indices, self.starts, self.n_attributes)

    def token_cost(self, n_labels: int) -> float:
        return 30 + n_labels**2 / 8 + 4 * len(self.indices) / max(self.n_tokens, 1)

    def by_tokens(self, kernel: Callable[..., None], *inputs: object) -> Callable[..., None]:
        """Let a kernel that takes a range of sequences take those that start in a range of tokens."""
        return lambda start, stop, *outputs: kernel(
            *inputs, *self.bounds.searchsorted((start, stop)), *outputs
        )

    def best_paths(self, pairs: Pairs, weights: Array) -> Array:
        """Each token's label on the most probable path through its sequence."""
        paths = np.empty(self.n_tokens, np.int32)
        kernel = self.by_tokens(kernels.Chain(pairs, weights, self.bounds, self.tokens()).best_paths, paths)
        for_rows(kernel, self.n_tokens, self.token_cost(pairs.n_labels))
        return paths

    def marginals(self, pairs: Pairs, weights: Array) -> Array:
        """Each label's probability at each token."""
        out = np.empty((self.n_tokens, pairs.n_labels))
        kernel = self.by_tokens(kernels.Chain(pairs, weights, self.bounds, self.tokens()).marginals, out)
        for_rows(kernel, self.n_tokens, self.token_cost(pairs.n_labels))
        return out

    def count_pairs(self, labels: Array, n_labels: int) -> tuple[sp.csr_array, sp.csr_array]:
        """How often each label follows each label, and how often it goes with each attribute."""
        n = self.n_tokens
        follows = np.ones(n + 1, bool)
        follows[self.bounds] = False
        later = np.flatnonzero(follows)
        transitions = sp.csr_array((np.ones(len(later)), (labels[later - 1], labels[later])), (n_labels,) * 2)
        tokens, ones = np.arange(n, dtype=np.int32), np.ones(len(self.indices), np.float32)
        by_label = sp.csr_array((np.ones(n, np.float32), (labels, tokens)), (n_labels, n))
        starts = self.starts.astype(np.int32) if len(self.indices) < 2**31 else self.starts  # spares a copy
        present = sp.csr_array((ones, self.indices, starts), (n, self.n_attributes))
        return transitions, (by_label @ present).T.tocsr()

    def split(self, attributes: Array) -> tuple["kernels.Tokens", "kernels.Tokens"]:
        """The matrix without some columns, and those columns alone."""
        column = np.full(self.n_attributes, -1, np.int32)
        column[attributes] = np.arange(len(attributes))
        chosen = (column >= 0)[self.indices]
        others = np.flatnonzero(~chosen)
        starts = others.searchsorted(self.starts).astype(np.int64)
        values = (None, None) if self.values is None else (self.values[others], self.values[chosen])
        return (
            kernels.Tokens(values[0], self.indices[others], starts, self.n_attributes),
            kernels.Tokens(values[1], column[self.indices[chosen]], self.starts - starts, len(attributes)),
        )


@dataclass(slots=True)
class PairRule:
    """Which pairs get a weight."""

    min_count: float
    all_states: bool
    all_transitions: bool

    def choose(self, transitions: sp.csr_array, states: sp.csr_array) -> Pairs:
        parts = self._among(transitions, self.all_transitions), self._among(states, self.all_states)
        chosen = sp.vstack(parts, "csr")
        return Pairs(transitions.shape[0], chosen.indptr.astype(np.int64), chosen.indices.astype(np.int32))

    def _among(self, counts: sp.csr_array, everything: bool) -> sp.csr_array:
        if self.min_count or not everything:
            return counts >= max(self.min_count, 1)
        if (size := counts.shape[0] * counts.shape[1]) > MOST_WEIGHTS:
            raise ValueError(
                f"all_possible_states would need {size:,} weights; the limit is {MOST_WEIGHTS:,}."
            )
        return sp.csr_array(np.ones(counts.shape, bool))


class LabelledSequences:
    """Training data, with the pairs that get a weight."""

    def __init__(self, sequences: Sequences, labels: Array, n_labels: int, rule: PairRule) -> None:
        transitions, states = sequences.count_pairs(labels, n_labels)
        self.sequences, self.labels, self.pairs = sequences, labels, rule.choose(transitions, states)
        self.labels_seen = np.diff(states.indptr)  # with each attribute
        # A full row of weights pays for an attribute that is used often and has a fair share of the labels.
        common = (states.sum(axis=1) >= 16) & (32 * np.diff(self.pairs.starts[n_labels:]) >= n_labels)
        self.common = np.flatnonzero(common).astype(np.int64)
        self.parts = sequences.split(self.common)

    def mean_squares(self) -> Array | float:
        """For each weight, the mean square of its attribute's values other than 0."""
        X = self.sequences
        if X.values is None:
            return 1.0
        squares = np.bincount(X.indices, X.values**2, X.n_attributes)
        counts = np.bincount(X.indices, X.values != 0, X.n_attributes)
        means = np.divide(squares, counts, np.ones(X.n_attributes), where=squares > 1e-250)
        return np.r_[np.ones(self.pairs.n_labels), means][self.pairs.rows()]

    def separating_attributes(self) -> Array:
        """Those that have a weight, values of one sign and only ever one of several labels."""
        X, n_labels = self.sequences, self.pairs.n_labels
        found = (self.labels_seen == 1) & (np.diff(self.pairs.starts[n_labels:]) > 0) & (n_labels > 1)
        if X.values is not None:
            has_positive = np.bincount(X.indices, X.values > 0, X.n_attributes) > 0
            found &= has_positive != (np.bincount(X.indices, X.values < 0, X.n_attributes) > 0)
        return np.flatnonzero(found)

    def sums(self, weights: Array, variances: bool) -> tuple[float, Array, Array]:
        """Minus the log-likelihood, its gradient, and with `variances` a rough diagonal of its Hessian."""
        sequences, size = self.sequences, len(weights)
        chain = kernels.Chain(self.pairs, weights, sequences.bounds, *self.parts, self.common)
        kernel = sequences.by_tokens(chain.add_sums, self.labels, variances)
        cost = sequences.token_cost(self.pairs.n_labels)
        sums = sum_rows(kernel, 1 + (1 + variances) * size, sequences.n_tokens, cost)
        return float(sums[0]), sums[1 : 1 + size], sums[1 + size :]
