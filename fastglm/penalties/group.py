"""The group lasso (Yuan and Lin 2006)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastglm._typing import Array
from fastglm.penalties.base import Penalty


@dataclass(frozen=True, eq=False)
class GroupLasso(Penalty):
    """The penalty `alpha * sum(sqrt(size) * norm(coef_[group]))`, which keeps or drops whole groups.

    Parameters
    ----------
    groups : array or dict, optional
        A label for each column of X or for each coefficient, or a dict from their names. By default, and for
        the columns that a dict leaves out, each term is a group: a number, a factor with all its levels, a
        spline or an interaction.
    """

    groups: Any = None

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and np.array_equal(self.groups, other.groups)

    def __hash__(self) -> int:
        return hash(type(self))

    @property
    def selects(self) -> bool:
        return True

    @cached_property
    def blocks(self) -> Array:
        return np.unique(self.groups, return_inverse=True)[1]

    @cached_property
    def _root_sizes(self) -> Array:
        """Of each column's group."""
        return np.sqrt(np.bincount(self.blocks))[self.blocks]

    @property
    def power_law(self) -> tuple[Array, float]:
        return self._root_sizes, 1.0

    def restrict(self, columns: Array) -> Self:
        return type(self)(self.blocks[columns])

    def _norms(self, w: Array) -> Array:
        """The norm of each column's group, over the first and last axes, divided by the root of its size."""
        squares = np.einsum("jfk,jfk->fj", w, w)
        sums = np.column_stack([np.bincount(self.blocks, row) for row in squares])
        return np.sqrt(sums)[self.blocks] / self._root_sizes[:, None]

    def value(self, w: Array) -> Array:
        """The columns of a group share its charge equally."""
        return self._norms(w[:, None])

    def rise(self, w: Array, base: Array) -> Array:
        """a - b = (a² - b²) / (a + b), which keeps a small member's charge beside a large one's."""
        squares = np.bincount(self.blocks, ((w - base) * (w + base)).sum(axis=1))[self.blocks, None]
        sums = (self.value(w) + self.value(base)) * self._root_sizes[:, None] ** 2
        return np.divide(squares, sums, np.zeros_like(sums), where=sums > 0)

    def prox(self, w: Array, step: Array | float) -> Array:
        norms = self._norms(w[:, None])
        return w * np.divide(norms - step, norms, np.zeros_like(norms), where=norms > step)

    def score(self, pull: Array, curvature: Array | float) -> Array:
        return self._norms(pull)
