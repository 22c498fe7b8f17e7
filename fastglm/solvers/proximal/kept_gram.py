"""The Gram matrix of one dense working set, extended to the next by its new columns alone."""

from dataclasses import dataclass
from functools import partial
from typing import Self, TypeGuard

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import sum_rows
from fastglm._typing import Array
from fastglm.design.observations import Observations, Rows
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal.subproblem import row_curvatures

FEWEST_ROWS = 1000  # with fewer, it is as quick to sum the matrix again as to copy it


@dataclass
class KeptGram:
    """[1 X]' diag(h) [1 X], with X the centred `columns`, as a `Gram` model has left it."""

    columns: Array
    gram: Array
    h: Array

    @classmethod
    def of(cls, problem: Problem, columns: Array, second: Array, theta: Array) -> Self | None:
        """From the sums of a pass at `theta`, if they are worth keeping."""
        rows = problem.rows
        if (
            problem.n_outputs > 1
            or problem.loss.has_domain
            or rows.n_rows < FEWEST_ROWS
            or not _is_dense(rows)
        ):
            return None
        return cls(columns, second.reshape(len(theta), -1), row_curvatures(problem, rows, theta)[0])

    def extended(self, problem: Problem, columns: Array) -> "KeptGram | None":
        """The sums for a new model on the problem's `columns`, unless fresh ones are the better buy."""
        rows, size = problem.rows, 1 + len(columns)
        places = np.searchsorted(self.columns, columns).clip(max=len(self.columns) - 1)
        new = np.flatnonzero(self.columns[places] != columns)
        # A new column costs twice its share of the symmetric whole. And but for least squares, h is stale.
        if len(new) > (0.35 if problem.loss.is_least_squares else 0.15) * size or not _is_dense(rows):
            return None
        places = np.r_[0, 1 + places]
        gram = self.gram.take(places, axis=0).take(places, axis=1)
        if problem.fit_intercept and gram[0, 0] > 0:  # put back what eliminating the intercept took out
            gram[1:, 1:] += np.outer(gram[0, 1:] / gram[0, 0], gram[0, 1:])
        if len(new):
            summand, row_cost = problem.summand, size * (0.15 + 0.02 * len(new))
            kernel = partial(kernels.add_gram_columns, rows.design.matrix, summand.centre, new, self.h)
            sums = sum_rows(kernel, size * len(new), rows.n_rows, row_cost).reshape(size, -1)
            gram[:, 1 + new], gram[1 + new] = sums, sums.T
        return KeptGram(columns, gram, self.h)


def _is_dense(rows: Rows) -> TypeGuard[Observations]:
    return isinstance(rows, Observations) and 0 < rows.design.n_dense == rows.n_columns
