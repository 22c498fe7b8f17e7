"""The block of the Hessian among the levels of the inner factors.

The largest factor's own block is diagonal, so it is eliminated exactly. Conjugate gradients solve for the
others. Where the levels are well connected their diagonal preconditions them, and elsewhere an approximate
Cholesky factor, which keeps them quick however weak the links are.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows, run_all, sum_rows
from fastglm._typing import Array
from fastglm.solvers.effects.sums import WIDEST_VECTOR, Cells, Grouping, padded
from fastglm.solvers.linalg.conjugate import Iterate, column_dots, conjugate_gradients

QUICK_STEPS, MOST_STEPS = 30, 2000  # with the factors apart, and then with their pairs too
WELL_LINKED, MIXING_STEPS = 20, 8  # cells a level, and the steps in which the diagonal must prove itself
CELL_COST = 2.0  # nanoseconds for each of a cell's levels, in a sweep with one right side
LONGEST_WALK = 4  # over what the diagonal foresees
WEAKEST_BASE = 1e-9  # its share of a factor's weight, below which rounding could pass for it


def inverted(values: Array) -> Array:
    """Reciprocals, with 0 for a value that is too small to have one."""
    return np.divide(1, values, np.zeros(values.shape), where=values > np.finfo(float).tiny)


class Diagonal:
    """A preconditioner for each level alone, and for all of a factor's together against its base."""

    def __init__(self, block: "OtherFactors") -> None:
        codes, weights = block.cells.codes, block.cells.weights
        sums = sum(np.bincount(1 + own, weights, 1 + block.size) for own in codes.T)
        self.entries, self.sizes = (sums + np.append(0, block.ridge))[1:, None], np.diff(block.firsts[1:])
        self.inverses = inverted(self.entries)
        self.rank = int(np.count_nonzero(self.inverses))
        self.members = np.eye(len(self.sizes)).repeat(self.sizes, axis=0) * (self.inverses > 0)
        self.bases = column_dots(self.members, block.times(self.members))

    def solve(self, right: Array) -> Array:
        shifts = np.einsum("jf,jk->fk", self.members, right) / self.bases[:, None]
        return self.inverses * right + shifts.repeat(self.sizes, axis=0) * (self.inverses > 0)

    def suffices(self, block: "OtherFactors") -> bool:
        """Whether a few steps nearly solve C x = diagonal at every level, and x is about what it foresees.

        x is the time that a random walk takes to reach a base. An island has none, and a part behind a weak
        link has a much longer one.
        """
        if not (self.bases > WEAKEST_BASE * column_dots(self.members, self.entries * self.members)).all():
            return False
        floor = self.entries.min(initial=np.inf, where=self.inverses > 0) / 4
        found = conjugate_gradients(block.times, self.solve, self.entries, 0, MIXING_STEPS, floor)
        is_foreseen = (found.solution <= LONGEST_WALK * self.solve(self.entries)).all()
        return bool(is_foreseen and (abs(found.residual) <= self.entries / 2).all())


class OtherFactors:
    """C = H_oo - H_ol H_ll^-1 H_lo, the Schur complement of the largest factor (l) in the others (o).

    Vectors have a row for each level and a column for each right side.
    """

    def __init__(self, cells: Cells, firsts: Array, ridge: Array) -> None:
        """`firsts` are as in `Levels`. The `ridge` covers the largest factor too."""
        self.cells, self.firsts, (own_ridge, self.ridge) = cells, firsts, np.split(ridge, firsts[1:2])
        self.nested: OtherFactors | None = None  # the same among the others alone
        self.size, self.has_ridge = len(self.ridge), bool(self.ridge.any())
        counts, totals = (
            np.diff(cells.starts),
            np.add.reduceat(np.append(cells.weights, 0), cells.starts[:-1]),
        )
        self.inverses = inverted((totals * (counts > 0))[:-1] + own_ridge)
        # Groups are visited by size, so that the processor can foresee the ends of its loops. One with a
        # single cell and no ridge, such as a worker who never moves, adds nothing to C.
        self.groups = np.argsort(np.minimum(counts, 255).astype(np.uint8), kind="stable")
        self.linking = self.groups[((counts > 1) | np.append(own_ridge > 0, True))[self.groups]]
        is_dense = counts[self.linking].sum() >= WELL_LINKED * self.size
        self.factor: Diagonal | kernels.LaplacianFactor
        if is_dense and (diagonal := Diagonal(self)).suffices(self):
            self.factor = diagonal
            return
        # Levels with few neighbours go first, which keeps the factor thin; others nearly at random.
        degrees = np.bincount(1 + cells.codes.ravel(), minlength=1 + self.size)[1:]
        order = np.argsort(degrees * np.random.default_rng(0).uniform(1, 2, self.size)).astype(np.int32)
        self.factor = kernels.LaplacianFactor(
            tuple(cells), self.linking, self.inverses, own_ridge, self.ridge, order
        )

    def _elimination(
        self, visits: Array, width: int, *sides: Array | None
    ) -> tuple[Callable[..., None], float]:
        """The kernel for a range of those groups, and what one costs."""
        cells = self.cells
        kernel = partial(
            kernels.eliminate_groups, tuple(cells), visits, self.inverses, self.size, width, *sides
        )
        return kernel, CELL_COST * (1 + width / WIDEST_VECTOR) * cells.codes.size / len(self.groups)

    def _pull(self, visits: Array, width: int, right: Array | None, others: Array | None) -> Array:
        kernel, cost = self._elimination(visits, width, right, others, None)
        return sum_rows(kernel, self.size * width, len(visits), cost).reshape(self.size, width)

    def carried(self, right: Array) -> Array:
        """H_ol H_ll^-1 right."""
        wide = _widened(right)
        return self._pull(self.groups, wide.shape[1], wide, None)[:, : right.shape[1]]

    def largest_effects(self, right: Array, others: Array) -> Array:
        """H_ll^-1 (right - H_lo others)."""
        effects = np.empty_like(wide := _widened(right))
        kernel, cost = self._elimination(self.groups, wide.shape[1], wide, _widened(others), effects)
        for_rows(kernel, len(self.groups), cost)
        return effects[:, : right.shape[1]]

    def times(self, others: Array) -> Array:
        wide = _widened(others)
        product = self._pull(self.linking, wide.shape[1], None, wide)[:, : others.shape[1]]
        return product + self.ridge[:, None] * others if self.has_ridge else product

    def precondition(self, right: Array) -> Array:
        """About C^-1 right: for each factor apart, plus if `nested`, for all without the largest."""
        solution = self.factor.solve(_widened(right))[:, : right.shape[1]]
        if nested := self.nested:
            largest, others = np.split(right, nested.firsts[1:2])
            others = nested.precondition(others - nested.carried(largest))
            solution += np.vstack([nested.largest_effects(largest, others), others])
        return solution

    def nest(self) -> None:
        """Two other factors that nearly determine each other need a solve together (additive Schwarz)."""
        if len(self.firsts) > 3:
            firsts, by_cell = self.firsts[1:] - self.firsts[1], self.cells.codes.copy()
            by_cell[:, 1:] -= firsts[1] * (by_cell[:, 1:] >= 0)
            cells = Grouping.of_levels(by_cell, firsts).weighed(self.cells.weights)
            self.nested = OtherFactors(cells, firsts, self.ridge)
            self.nested.nest()

    def solve(self, right: Array, tol: float, floors: Array, start: Array | None = None) -> Iterate:
        """C^-1 right. Residuals below `floors` are rounding."""
        if start is not None:
            residual = right - self.times(start)
            least = column_dots(start, right + residual)  # of right' C^-1 right; positive if the start helps
            found = self.solve(np.where(least > 0, residual, right), tol, np.maximum(floors, tol**2 * least))
            return found._replace(solution=found.solution + start * (least > 0))
        if len(self.firsts) > 3 and not self.nested:
            if (found := self._iterate(right, tol, QUICK_STEPS, floors)).converged:
                return found
            self.nest()
        return self._iterate(right, tol, MOST_STEPS, floors)

    def _iterate(self, right: Array, tol: float, max_iter: int, floors: Array) -> Iterate:
        """With a thread for each vector of right sides."""
        width, wide, floors = right.shape[1], _widened(right), _widened(floors[None])[0]
        solve = partial(conjugate_gradients, self.times, self.precondition)
        strips = [slice(k, k + WIDEST_VECTOR) for k in range(0, width, WIDEST_VECTOR)]
        found = run_all([partial(solve, wide[:, k].copy(), tol, max_iter, floors[k]) for k in strips])
        solutions, residuals, converged = zip(*found, strict=True)
        return Iterate(np.hstack(solutions)[:, :width], np.hstack(residuals)[:, :width], all(converged))


def _widened(vectors: Array) -> Array:
    """With one column or whole vectors of them, as the kernels take it."""
    width = vectors.shape[1]
    if width in (1, padded(width)):
        return np.ascontiguousarray(vectors)
    wide = np.zeros((len(vectors), padded(width)))
    wide[:, :width] = vectors
    return wide
