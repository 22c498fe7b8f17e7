"""The squared part of a penalty, as an operator: a ridge, or the roughness of a spline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Self

import numpy as np

from fastglm._typing import Array

ROUNDING = 1e-12  # an eigenvalue this far below a block's largest is zero

Block = tuple[Array, Array]  # some groups, and a symmetric, positive semi-definite matrix on them


@dataclass(eq=False)
class Quadratic:
    """The penalty `theta' S theta / 2` on each output, where S is `diag(strengths)` plus the `blocks`.

    S has a row for each group of coefficients: the intercept, which is never penalised, then each column.
    """

    strengths: Array
    blocks: Sequence[Block] = ()

    @classmethod
    def of(cls, n_columns: int, ridge: Array | float, blocks: Sequence[tuple[Array, Array]] = ()) -> Self:
        """From a strength for all columns or for each, and pairs of columns and their matrix."""
        strengths = np.zeros(1 + n_columns)
        strengths[1:] = ridge
        return cls(strengths, [(np.add(1, columns), matrix) for columns, matrix in blocks])

    def plus(self, strengths: Array) -> Self:
        return type(self)(self.strengths + strengths, self.blocks)

    def on(self, groups: Array) -> Self:
        """The penalty of some groups, in ascending order, with the others held at zero."""
        blocks = []
        for own, matrix in self.blocks:
            kept = np.isin(own, groups)
            blocks.append((np.searchsorted(groups, own[kept]), matrix[np.ix_(kept, kept)]))
        return type(self)(self.strengths[groups], blocks)

    def times(self, theta: Array) -> Array:
        """S theta, for a `theta` that is flat or has a row for each group."""
        by_group = theta.reshape(len(self.strengths), -1)
        product = self.strengths[:, None] * by_group
        for groups, matrix in self.blocks:
            product[groups] += matrix @ by_group[groups]
        return product.reshape(theta.shape)

    def add_to(self, gram: Array) -> Array:
        """Add S to a Gram matrix, in place, and return that."""
        np.einsum("jj->j", gram)[:] += self.strengths
        for groups, matrix in self.blocks:
            gram[np.ix_(groups, groups)] += matrix
        return gram

    def root(self) -> Array:
        """Rows R for which R'R = S."""
        parts = [np.diag(np.sqrt(self.strengths))]
        for groups, matrix in self.blocks:
            values, vectors = np.linalg.eigh(matrix)
            values[values < ROUNDING * values.max(initial=0)] = 0
            parts.append(rows := np.zeros((len(groups), len(self.strengths))))
            rows[:, groups] = (vectors * np.sqrt(values)).T
        return np.vstack(parts)

    @cached_property
    def diagonal(self) -> Array:
        diagonal = self.strengths.copy() if self.blocks else self.strengths
        for groups, matrix in self.blocks:
            diagonal[groups] += matrix.diagonal()
        return diagonal

    @property
    def free(self) -> Array:
        """Whether each group goes unpenalised."""
        return self.diagonal == 0

    @property
    def weakest(self) -> float:
        """At most the least curvature that it gives any direction of the columns."""
        return float(self.strengths[1:].min(initial=inf))

    @property
    def is_scalar(self) -> bool:
        """Whether it is one ridge on every column, whose strength is then `scalar` and may be 0."""
        return not self.blocks and self.weakest == self.strengths.max()

    @property
    def scalar(self) -> float:
        return float(self.strengths[-1])
