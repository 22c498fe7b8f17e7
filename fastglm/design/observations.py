"""Training data as the solvers see it: rows over which things can be summed."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from math import inf
from typing import Any, TypeVar

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import sum_rows
from fastglm._typing import Array
from fastglm.design.factored import Factored
from fastglm.design.matrix import Design
from fastglm.design.unfused import UnfusedBatch
from fastglm.families import Loss

Result = TypeVar("Result")

RUN = 8  # the fewest successive rows in a sample: one cache line of a matrix that lies by columns
LONG_PASS = 400_000  # nanoseconds, which is much more than the interpreter's steps around it
CACHED_SUMS = 2**20  # about as many as the processor's caches hold
NO_EXTENT = np.array([[inf], [-inf]])
GRAMS_FOR_DIAGONALS = {kernels.DIAGONAL: kernels.GRAM, kernels.DIAGONALS: kernels.CLASS_BLOCKS}


@dataclass(slots=True)
class LossSpec:
    """A loss on the predictor `theta[0] + (x - centre) @ theta[1:] + offset`, for each output."""

    loss: Loss
    centre: Array
    n_outputs: int
    curvature: int = kernels.POSITIVE


class Rows(ABC):
    """Blocks of observations, wherever they are kept."""

    n_rows: int
    n_columns: int
    extents: Array | None = None  # see `Design.extents`, of the first columns, if another pass has found them
    rest_size = 0.0  # then a bound on the sum of the magnitudes of a row's values in the other columns

    @abstractmethod
    def fold(
        self, compute: Callable[["Observations"], Result], combine: Callable[[Any, Any], Any] = operator.add
    ) -> Result:
        """`compute` on each block, with the results combined in order. This is one pass."""

    @abstractmethod
    def map(self, change: Callable[["Observations"], "Observations"]) -> "Rows":
        """The same rows, with other targets, offsets or weights."""

    @abstractmethod
    def sample(self, count: int) -> "Observations":
        """About `count` well-spread rows of positive weight, weighted to stand for all the rows."""

    @abstractmethod
    def centre(self) -> Array:
        """A typical value of each column: see `Design.centre`."""

    @abstractmethod
    def pass_cost(self, n_outputs: int, order: int) -> float:
        """Rough nanoseconds of one core's work for a pass that sums to this order."""

    @abstractmethod
    def total_weight(self) -> float:
        """The sum of the weights."""

    @abstractmethod
    def gathered(self) -> "Observations":
        """The rows as one block, for a method that visits single rows or columns."""

    @abstractmethod
    def gather_cost(self) -> float:
        """Rough nanoseconds for `gathered`, or infinity if it would take more memory than a fit may."""

    @property
    def can_gather(self) -> bool:
        return self.gather_cost() < inf

    def largest_sample(self) -> int:
        """The most rows that a sample can have and still cost much less than a pass."""
        return self.n_rows // 8

    def evaluator(self, spec: LossSpec) -> Callable[[Array, int], Array]:
        """The function from `theta` and an order to the loss, gradient and curvature, end to end."""
        return lambda theta, order: self.fold(lambda block: block.evaluator(spec)(theta, order))


class Observations(Rows):
    """One block in memory. Its vectors are contiguous float64; for softmax, y holds class indices."""

    def __init__(
        self, design: Design, y: Array, weights: Array | None = None, offset: Array | None = None
    ) -> None:
        self.design, self.y, self.weights, self.offset = design, y, weights, offset
        self.n_rows, self.n_columns = design.n_rows, design.n_columns

    def fold(
        self, compute: Callable[["Observations"], Result], combine: Callable[[Any, Any], Any] = operator.add
    ) -> Result:
        return compute(self)

    def map(self, change: Callable[["Observations"], "Observations"]) -> "Observations":
        return change(self)

    def with_targets(self, y: Array, offset: Array | None) -> "Observations":
        offset = None if offset is None else np.ascontiguousarray(offset)
        return Observations(self.design, np.ascontiguousarray(y, np.float64), self.weights, offset)

    def y_less_offset(self) -> Array:
        """What least squares fits, with a column for each target."""
        y = self.y.reshape(self.n_rows, -1)
        return y if self.offset is None else y - self.offset.reshape(y.shape)

    def take(self, rows: Array) -> "Observations":
        """Some of the rows. X is not copied."""
        weights, offset = (None if v is None else v[rows] for v in (self.weights, self.offset))
        return Observations(self.design.take(rows), self.y[rows], weights, offset)

    def counted(self) -> "Observations":
        """Without the rows of weight 0."""
        return self if (rows := counted_rows(self.weights)) is None else self.take(rows)

    def weight_of_each(self) -> Array:
        return np.ones(self.n_rows) if self.weights is None else self.weights

    def gathered(self) -> "Observations":
        return self

    def gather_cost(self) -> float:
        return 0.0

    def total_weight(self) -> float:
        return self.n_rows if self.weights is None else float(self.weights.sum())

    def weighted_sum(self, values: Array) -> Any:
        """The sum over the rows of `values`, which has one or a row of them for each."""
        return np.add.reduce(values) if self.weights is None else np.einsum("i,i...", self.weights, values)

    def sample(self, count: int) -> "Observations":
        counted = counted_rows(self.weights)
        rows = spread_rows(self.n_rows if counted is None else len(counted), count)
        sample = self.take(rows if counted is None else counted[rows])
        scale = self.total_weight() / sample.total_weight()
        sample.weights = np.full(sample.n_rows, scale) if sample.weights is None else sample.weights * scale
        return sample

    def centre(self) -> Array:
        counted = counted_rows(self.weights)
        return (self.design if counted is None else self.design.take(counted)).centre()

    def pass_cost(self, n_outputs: int, order: int) -> float:
        cost = 2 * self.design.row_cost(n_outputs)
        if order in (kernels.DIAGONAL, kernels.DIAGONALS):
            cost += 2 * self.design.row_cost(kernels.gram_count(order, n_outputs))
        elif order != kernels.GRADIENT:
            dense, sparse = self.design.n_dense, self.design.nonzeros_a_row
            n_grams = kernels.gram_count(order, n_outputs)
            vectors = 1 if n_grams == 1 else 2 + n_grams / 8
            product = 0.0055 if order >= kernels.SINGLE else 0.01
            cost += product * dense**2 * (1 if n_grams == 1 else 8 * vectors)
            pair = 0.25 if self.n_columns < 700 else 1.5  # once the sums leave the cache
            cost += sparse * (1 + pair * sparse + 0.1 * dense) * vectors
        return self.n_rows * cost

    def batch(self, spec: LossSpec) -> "kernels.Batch":
        """What the kernels take."""
        matrix, code = self.design.with_sparse_centred(spec.centre).matrix, spec.loss.code
        return kernels.Batch(matrix, self.y, self.weights, self.offset, spec.centre, code, spec.n_outputs)

    def evaluator(self, spec: LossSpec) -> Callable[[Array, int], Array]:
        design = self.design
        if isinstance(design, Factored) and not spec.centre[design.n_dense :].any():
            return self._factored_evaluator(design, spec)
        return self._kernel_evaluator(spec)

    def _factored_evaluator(self, design: Factored, spec: LossSpec) -> Callable[[Array, int], Array]:
        """Sum over the inner design, unless it has too many columns for the sums that are wanted."""
        n_outputs, size = spec.n_outputs, 1 + design.inner.n_columns
        centre = np.r_[spec.centre[: design.n_dense], np.zeros(size - 1 - design.n_dense)]
        rows = Observations(design.inner, self.y, self.weights, self.offset)
        inner = rows.evaluator(replace(spec, centre=centre))
        expanded = cache(partial(self._kernel_evaluator, spec))

        def sums(theta: Array, order: int) -> Array:
            needed = GRAMS_FOR_DIAGONALS.get(order, order)
            wanted = kernels.second_order_size(order, 1 + self.n_columns, n_outputs)
            if kernels.second_order_size(needed, size, n_outputs) > max(CACHED_SUMS, 2 * wanted):
                return expanded()(theta, order)
            total = inner(design.inner_coef(theta.reshape(-1, n_outputs)).ravel(), needed)
            gradient, second = total[1 : 1 + size * n_outputs], total[1 + size * n_outputs :]
            if order != kernels.GRADIENT:
                second = design.outer_sums(design.outer_sums(second.reshape(size, size, -1)).swapaxes(0, 1))
                second = second if order == needed else np.r_[second[0], np.einsum("jjk->jk", second)]
            return np.concatenate([total[:1], design.outer_sums(gradient.reshape(size, -1)), second], None)

        return sums

    def _kernel_evaluator(self, spec: LossSpec) -> Callable[[Array, int], Array]:
        batch: kernels.Batch | UnfusedBatch
        if spec.loss.is_fused:
            batch = self.batch(spec)
        else:
            products = self.batch(replace(spec, loss=Loss.named("gaussian")))
            batch = UnfusedBatch(products, spec.loss, self.y, self.weights)
        n_outputs = spec.n_outputs
        size, n_rows = 1 + self.n_columns, self.n_rows
        first_second = 1 + size * n_outputs
        is_probed = spec.loss.is_canonical and spec.loss.has_flat_tail
        finds_extents = is_probed and self.pass_cost(1, kernels.GRADIENT) > LONG_PASS
        plans: dict[int, tuple[int, int, float, int]] = {}  # for each order, how to sum it

        def plan(order: int) -> tuple[int, int, float, int]:
            count = first_second + kernels.second_order_size(order, size, n_outputs)
            # Each share of a Gram matrix reads the rows again, so it must have much to do besides.
            least_columns = 64 if kernels.gram_count(order, n_outputs) == 1 else 4
            most_shares = self.design.n_dense // least_columns if order >= kernels.GRAM else 1
            return count, n_rows, self.pass_cost(n_outputs, order) / (n_rows or 1), most_shares

        def sums(theta: Array, order: int) -> Array:
            if order not in plans:
                plans[order] = plan(order)
            kernel = partial(batch.add_sums, theta, order, spec.curvature)
            if finds_extents and self.extents is None:
                total = self._sums_with_extents(kernel, plans[order])
            else:
                total = sum_rows(kernel, *plans[order])
            if order >= kernels.GRAM:
                kernels.mirror_gram(total[first_second:], size, self.design.n_dense)
            return total

        return sums

    def _sums_with_extents(self, kernel: Callable[..., Any], plan: tuple[int, int, float, int]) -> Array:
        """They cost little while the rows are in the cache, and often spare the check a pass."""
        found: list[Array] = []
        sizes: list[float] = []

        def of_rows(*arguments: Any, **share: Any) -> None:
            found.append(own := NO_EXTENT.repeat(self.design.n_dense, axis=1))
            sizes.append(kernel(*arguments, **share, extents=own))

        total = sum_rows(of_rows, *plan)
        self.extents, self.rest_size = widest(*found), max(sizes)
        return total


def widest(*extents: Array) -> Array:
    """Those of some blocks together."""
    lows, highs = np.stack(extents, axis=1)
    return np.array([lows.min(axis=0), highs.max(axis=0)])


def counted_rows(weights: Array | None) -> Array | None:
    """The rows of positive weight, or `None` for all."""
    return None if weights is None or weights.all() else np.flatnonzero(weights)


def spread_rows(n_rows: int, count: int) -> Array:
    """About `count` rows: a short run from each stretch, at a place that no period in the data can match."""
    run = RUN * min(1 + count // 8192, 8)
    n_runs = max(count // run, 1)
    if n_runs * run >= n_rows:
        return np.arange(n_rows)
    runs, stretch = np.arange(n_runs), n_rows / n_runs
    starts = runs * stretch + (runs * 0.6180339887498949 % 1) * (stretch - run)
    return (starts.astype(np.int64)[:, None] + np.arange(run)).ravel()
