"""All that least squares needs to know of its rows, in space that does not grow with them.

`Scatter` holds centred sums of products: quick to gather and to merge, but they square the condition number.
`SufficientStats` holds a square root of those sums, which QR can update as accurately as the data allows.
In both, the columns are those of X followed by those of y, less the offset.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.linalg import lapack, solve_triangular

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import LossSpec, Observations
from fastglm.families import Loss
from fastglm.solvers import costs
from fastglm.solvers.linalg.cholesky import ALIASED, estimate_condition
from fastglm.solvers.linalg.qr import merge_triangles, triangle_of
from fastglm.solvers.problem import NotFiniteError
from fastglm.solvers.result import Fit

MOST_COLUMNS = 4096  # their sums take 134 MB
ALWAYS_SUMMED = 1024  # columns, whose sums take 8 MB
LEAST_PIVOT = 1e-15  # of sums whose diagonal is 1
SAFE_CONDITION = 1e6  # below it, sums of products give ten digits or more


def most_summed(numbers_a_row: float) -> float:
    """The most columns whose products are worth summing. Among many levels, nearly all would be zero."""
    return min(max(ALWAYS_SUMMED, costs.SPARSEST_SUMMED * numbers_a_row), MOST_COLUMNS)


def _targets(block: Observations) -> tuple[Array, Array]:
    """y less the offset, as a matrix, and about its mean: exactly that where it is constant."""
    y = block.y_less_offset()
    return y, y[0] + block.weighted_sum(y - y[0]) / block.total_weight()


@dataclass(frozen=True)
class Scatter:
    n_rows: int
    weight: float
    mean: Array
    products: Array  # X'[X y] about the mean
    squares: (
        Array  # of each target about its mean. Targets are fitted apart, so their products are not needed.
    )
    magnitudes: Array  # the sums of squares of X as they were added up, which set the size of the rounding

    @classmethod
    def of(cls, block: Observations) -> Self:
        """The sums of a block whose total weight is positive."""
        (y, level), centre, p = _targets(block), block.centre(), block.n_columns
        theta = np.zeros((1 + p, len(level)))
        theta[0] = level
        spec = LossSpec(Loss.named("gaussian"), centre, len(level))
        sums = block.evaluator(spec)(theta.ravel(), kernels.GRAM)
        if not kernels.all_finite(sums):
            raise NotFiniteError
        gram = sums[1 + theta.size :].reshape(1 + p, -1)
        cross = -sums[1 : 1 + theta.size].reshape(theta.shape)
        weight, totals = gram[0, 0], np.concatenate([gram[0, 1:], cross[0]])
        products = np.hstack([gram[1:, 1:], cross[1:]]) - np.outer(totals[:p], totals / weight)
        squares = block.weighted_sum((y - level) ** 2) - totals[p:] ** 2 / weight
        mean = np.concatenate([centre, level]) + totals / weight
        return cls(block.n_rows, weight, mean, products, squares, gram.diagonal()[1:].copy())

    @property
    def n_targets(self) -> int:
        return len(self.squares)

    def __add__(self, other: "Scatter") -> "Scatter":
        """Chan, Golub and LeVeque's update: the sums within each part, and those between the two."""
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share, p = other.weight / weight, len(self.magnitudes)
        with np.errstate(over="ignore", invalid="ignore"):  # `is_safe` judges
            products = np.outer(gap[:p], pull := gap * (self.weight * share))
            magnitudes = self.magnitudes + other.magnitudes + products.diagonal()
            squares = self.squares + other.squares + gap[p:] * pull[p:]
            products += self.products
            products += other.products
        return Scatter(
            self.n_rows + other.n_rows, weight, self.mean + share * gap, products, squares, magnitudes
        )

    def recoded(self, M: Any, constant: Array) -> "Scatter":
        """The sums of `[X y] @ M + constant`."""
        of_X = M[: -self.n_targets, : -self.n_targets]
        products, magnitudes = of_X.T @ self.products @ M, self.magnitudes @ abs(of_X)
        return replace(self, mean=self.mean @ M + constant, products=products, magnitudes=magnitudes)

    def is_safe(self, ridge: Array | float) -> bool:
        """Whether the sums, with this penalty on each column, are accurate enough to solve from."""
        p = len(self.magnitudes)
        if not p or not (np.isfinite(self.products).all() and np.isfinite(self.squares).all()):
            return False
        if self.products[self.magnitudes == 0].any():  # a column varies, but its squares have vanished
            return False
        diagonal = ridge + (self.magnitudes == 0.0)  # a constant column has no rounding
        cholesky = kernels.Cholesky(np.ascontiguousarray(self.products[:p, :p]), diagonal, ALIASED)
        sizes = np.sqrt(self.magnitudes + diagonal)
        return cholesky.rank == p and estimate_condition(cholesky, sizes) <= SAFE_CONDITION

    def digest(self) -> "SufficientStats":
        """A square root by pivoted Cholesky, which is stable for singular sums too."""
        p = len(self.magnitudes)
        sizes = np.sqrt(np.where(self.magnitudes > 0, self.magnitudes, 1))
        upper, order, rank, _ = lapack.dpstrf(self.products[:p, :p] / sizes / sizes[:, None], tol=LEAST_PIVOT)
        upper, order = np.triu(upper[:rank]), order - 1
        rows = np.zeros((rank + 1, len(self.mean)))
        rows[:rank, order] = upper * sizes[order]
        if rank:
            cross = (self.products[:p, p:] / sizes[:, None])[order[:rank]]
            rows[:rank, p:] = solve_triangular(upper[:, :rank], cross, trans="T")
        rows[rank, p:] = np.sqrt((self.squares - (rows[:, p:] ** 2).sum(axis=0)).clip(0))
        return SufficientStats(self.n_rows, self.weight, self.mean, rows)


class PseudoRows(Observations):
    """A few rows that have the sums of many."""

    def pass_cost(self, n_outputs: int, order: int) -> float:
        """At least the size of the Gram matrix, which tells the solvers that it is known to fit in memory."""
        return max(super().pass_cost(n_outputs, order), (1 + self.n_columns) ** 2)


@dataclass(frozen=True)
class SufficientStats:
    n_rows: int
    weight: float
    mean: Array
    root: Array  # root' root is the scatter about the mean, but for the products of two targets

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(0, 0.0, np.zeros(width), np.zeros((0, width)))

    def scatter(self, n_columns: int) -> Scatter:
        products, squares = (
            self.root[:, :n_columns].T @ self.root,
            np.square(self.root[:, n_columns:]).sum(axis=0),
        )
        return Scatter(self.n_rows, self.weight, self.mean, products, squares, products.diagonal().copy())

    def recoded(self, M: Any, constant: Array) -> "SufficientStats":
        return replace(self, mean=self.mean @ M + constant, root=self.root @ M)

    def including(self, block: Observations, ridge: Array | float) -> "SufficientStats":
        """With the rows of a block too: by their sums where these are safe, and else by QR."""
        if not block.total_weight():
            return self
        if block.n_rows > 4 * (1 + block.n_columns):
            scatter = Scatter.of(block)
            if self.weight:
                scatter = self.scatter(block.n_columns) + scatter
            if scatter.is_safe(ridge):
                return scatter.digest()
        centre, level = block.centre(), _targets(block)[1]
        origin = np.concatenate([centre, level])
        old = np.zeros((1 + len(self.root), 1 + len(origin)))
        old[0, 0], old[0, 1:], old[1:, 1:] = 1, self.mean - origin, self.root
        old[0] *= self.weight**0.5
        with np.errstate(all="ignore"):
            upper = merge_triangles(old, triangle_of(block, centre, level, True), len(level))
        if not np.isfinite(upper).all():
            raise NotFiniteError
        weight, mean = self.weight + block.total_weight(), origin + upper[0, 1:] / upper[0, 0]
        return SufficientStats(self.n_rows + block.n_rows, weight, mean, upper[1:, 1:].copy())

    def pseudo_rows(self, y_shape: tuple[int, ...]) -> PseudoRows:
        """Rows of equal weight with this mean and this scatter, so with the same optimum under any penalty.

        They are the mean plus `root`, reflected so that each column sums to zero.
        """
        p = len(self.mean) - int(np.prod(y_shape))
        m = max(1 + len(self.root), min(self.n_rows, 1 + p), 2)
        rows = np.zeros((m, len(self.mean)))
        rows[1 : 1 + len(self.root)] = self.root
        normal = np.full(m, m**-0.5)  # of the reflection that swaps the first axis and the constant vector
        normal[0] -= 1
        rows -= np.outer(normal, rows.sum(axis=0) / (m**0.5 - 1))
        rows *= (m / self.weight) ** 0.5
        rows += self.mean
        y = np.ascontiguousarray(rows[:, p:]).reshape(m, *y_shape)
        return PseudoRows(Design(rows[:, :p]), y, np.full(m, self.weight / m))


@dataclass(frozen=True)
class Solved:
    """What a direct fit leaves at no cost: upper' upper is the Gram matrix of [1, X - centre], + ridge."""

    n_rows: int
    weight: float
    centre: Array
    upper: Array
    coef: Array
    intercept: Array

    @classmethod
    def of(cls, fit: Fit, n_rows: int, weight: float) -> Self:
        assert fit.upper is not None and fit.centre is not None
        return cls(n_rows, weight, fit.centre, fit.upper, fit.coef.copy(), fit.intercept.copy())

    def digest(self, ridge: Array | float) -> SufficientStats:
        """The digest of the rows that were fitted, but for a constant in the objective.

        A fit with no intercept knows no mean. Its digest has the mean 0, and serves only such fits.
        """
        p, top, root = len(self.centre), self.upper[0], self.upper[1:, 1:]
        mean = self.centre + top[1:] / (top[0] or 1)
        mean = np.concatenate([mean, self.intercept + mean @ self.coef])
        digest = SufficientStats(self.n_rows, self.weight, mean, np.hstack([root, root @ self.coef]))
        if not np.any(ridge):
            return digest
        scatter = digest.scatter(p)
        scatter.products[range(p), range(p)] -= ridge
        return scatter.digest()
