"""Solve with the Hessian of a design with factors, by eliminating their levels (Frisch and Waugh 1933).

With the inner levels first, H = [[L, B], [B', G]]. What is left of the border is the Schur complement
S = G - B'L^-1 B, which is small and gets a Cholesky factor. That subtraction loses digits. A column of which
it leaves almost nothing is measured again on the rows, and is either null or kept in a QR factor.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import for_rows, run_all
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import LossSpec, Observations
from fastglm.families import Loss
from fastglm.solvers.effects.inner import OtherFactors, inverted
from fastglm.solvers.effects.levels import Levels
from fastglm.solvers.effects.sums import WIDEST_VECTOR, LevelSums, border_products, cells_of
from fastglm.solvers.linalg.conjugate import Iterate, column_dots
from fastglm.solvers.linalg.qr import ROUNDING, merge_triangles, pieces
from fastglm.solvers.problem import NotFiniteError, Problem

DOUBTFUL = 1e-9  # a pivot of S, beside the column's own squares, that may be only the error of S
TIGHT = 1e-7  # a tolerance of conjugate gradients whose square is well below that
SOLVE_NOISE = 1e-28  # of a squared residual, beside the squares of the column that it comes from
BLURRED = 1e4  # what conjugate gradients take from a column, over what they leave, if it may be dependent
REFINEMENTS = 2


class SchurFactor:
    """A generalised inverse of the Hessian of weighted least squares.

    Vectors have a row for each group of theta, and a column for each right side.
    """

    def __init__(
        self,
        squares: Problem,
        levels: Levels,
        tol: float,
        null: Array | None = None,
        start: Array | None = None,
        gradient: Array | None = None,
    ) -> None:
        """`tol` is that of conjugate gradients. An earlier factor on the same design may mark the places in
        the border that are `null`, and give its `start` for conjugate gradients. A `gradient` that `solve`
        will get shares their passes.
        """
        self.squares, self.levels, self.tol, self.start = squares, levels, tol, start
        self.gradient = gradient if squares.n_outputs == 1 else None
        self.converged: list[bool] = []  # whether each run of conjugate gradients has
        n_border, n_largest = len(levels.border), levels.firsts[1]
        products, self.others = _sum_up(squares, levels)
        kernels.mirror_lower(gram := products[:n_border, :n_border].copy())
        if not np.isfinite(gram).all():
            raise NotFiniteError
        gram = squares.quadratic.on(levels.border).add_to(gram)
        self.cross, ridge = products[n_border:], squares.quadratic.strengths[levels.inner]
        self.diagonal = np.append(gram.diagonal(), self.cross[:, 0] + ridge)[levels.places]
        self.inverses = inverted(self.diagonal[levels.inner[:n_largest]])
        self.largest = Design(self.cross[:n_largest, :n_border])
        self.is_held = np.zeros(n_border, bool) if null is None else null.copy()
        self.is_held[0] |= not squares.fit_intercept
        self._factor_border(gram - _weighted_gram(self.largest, self.inverses))
        self.is_null = self.is_held | (gram.diagonal() == 0)
        self.null = np.zeros((levels.n_groups, 0))  # directions of doubtful columns that change nothing
        self.extra = self.null  # those that do, each with a curvature of 1
        self.is_delicate = np.zeros(levels.n_groups, bool)  # the columns that needed QR
        if len(doubtful := np.flatnonzero(~self.is_kept & ~self.is_null)):
            self._measure(doubtful)

    @property
    def n_used(self) -> int:
        """The columns that have any curvature. It falls when rounding hides a tail."""
        n_islands = self.others.size - self.others.factor.rank if self.others else 0
        return int(np.count_nonzero(self.inverses) + np.count_nonzero(~self.is_null)) - n_islands

    @cached_property
    def scales(self) -> Array:
        return inverted(self.diagonal)[:, None]

    @cached_property
    def sizes(self) -> Array:
        """The length of each column before centring."""
        return np.hypot(np.sqrt(self.diagonal), self.diagonal[0] ** 0.5 * np.r_[0, self.squares.spec.centre])

    def _factor_border(self, reduced: Array) -> None:
        """From the border's square with the largest factor eliminated."""
        own, n_largest = self.diagonal[self.levels.border], self.largest.n_rows
        self.schur = reduced.copy()
        if self.others:
            self.cross[:, len(own)] = 0 if self.gradient is None else self.gradient[self.levels.inner]
            right = self.cross[n_largest:] - self.others.carried(self.cross[:n_largest])
            right = right[:, : len(own) + 1] * np.append(~self.is_held, True)
            floors = SOLVE_NOISE * np.append(own, 0 if self.gradient is None else self._size(self.gradient))
            solution, residual, _ = self._solve_others(right, self.tol, floors, self.start)
            self.start, self.ahead = solution, solution[:, -1:]
            self.carried, self.gamma = Design(right[:, :-1]), Design(solution[:, :-1])
            # In this form the error is of second order in that of gamma.
            explained = self.gamma.transposed_product(right).T[:-1]
            explained += self.gamma.transposed_product(residual)[:, :-1]
            self.schur -= (explained + explained.T) / 2
        self.schur[self.is_held] = self.schur[:, self.is_held] = 0
        centre = np.r_[0, self.squares.spec.centre][self.levels.border]
        floors = np.maximum(DOUBTFUL * own, (ROUNDING * centre) ** 2 * own[0])
        self.cholesky = kernels.Cholesky(self.schur, np.zeros(len(own)), 0, for_rows, floors)
        self.cholesky.write_upper(upper := np.zeros_like(self.schur))
        self.upper, self.is_kept = upper, upper.diagonal() > 0
        with np.errstate(all="ignore"):  # at most about this, in any pivot, beside that pivot
            taken = (reduced.diagonal() - self.schur.diagonal()) * ~self.is_held
            self.error = self.tol**2 * np.nan_to_num(taken / upper.diagonal() ** 2).max()
        if self.tol > TIGHT and self.error > BLURRED * self.tol**2:
            self.tol = TIGHT
            self._factor_border(reduced)

    def _solve_others(self, right: Array, tol: float, floors: Array, start: Array | None) -> Iterate:
        assert self.others
        self.converged.append((found := self.others.solve(right, tol, floors, start)).converged)
        return found

    def _size(self, right: Array) -> Array:
        """The squared length of each right side, with each group in the units of its curvature."""
        right = right.reshape(self.levels.n_groups, -1)
        return column_dots(right, self.scales * right)

    def _solve_kept(self, given: Array, tol: float | None) -> Array:
        levels, n_largest, right = self.levels, self.largest.n_rows, given.reshape(self.levels.n_groups, -1)
        largest, others = right[levels.inner[:n_largest]], right[levels.inner[n_largest:]]
        scaled = self.inverses[:, None] * largest
        border = right[levels.border] - self.largest.transposed_product(scaled)
        if not self.others:
            return self._completed(self.cholesky.solve(border), largest)
        others -= self.others.carried(largest)
        border = self.cholesky.solve(border - self.gamma.transposed_product(others))
        if tol is None:
            others = self.others.precondition(others) - self.gamma.times(border)
        else:
            start = self.ahead - self.gamma.times(border) if given is self.gradient else None
            others -= self.carried.times(border)
            others = self._solve_others(others, tol, SOLVE_NOISE * self._size(right), start).solution
        return self._completed(border, largest, others)

    def _completed(self, border: Array, largest: Array | float, others: Array | None = None) -> Array:
        """The whole solution, from the rest of it and the right side of the largest factor."""
        largest = largest - self.largest.times(border)
        if self.others and others is not None:
            parts = [border, self.others.largest_effects(largest, others), others]
        else:
            parts = [border, self.inverses[:, None] * largest]
        return np.concatenate(parts).take(self.levels.places, axis=0)

    def _partialled(self, border: Array) -> Array:
        """Directions of the border, with the effects that cancel as much of their moves as the levels can."""
        return self._completed(border, 0.0, -self.gamma.times(border) if self.others else None)

    def solve(self, right: Array, tol: float | None) -> Array:
        """To the tolerance of conjugate gradients. `None` takes no steps, and gives a preconditioner."""
        solution = self._solve_kept(right, tol)
        if self.extra.size:
            solution += self.extra @ (self.extra.T @ right.reshape(solution.shape))
        return solution.reshape(right.shape)

    def whitened(self, groups: Array) -> Array:
        """Y for which Y'Y is the inverse Hessian among these groups of the border."""
        units = np.zeros((len(self.schur), len(groups)))
        units[self.levels.places[groups], np.arange(len(groups))] = 1
        return np.vstack([Design(self.upper).times(self.cholesky.solve(units)), self.extra[groups].T])

    def thin_root(self, groups: Array) -> Array:
        """R with R'HR = I, for which R R' is the inverse Hessian among these groups of the border."""
        if not (len(groups) and (own := self.whitened(groups)).any()):
            return self.null[:, :0]
        kept, extra = np.vsplit(np.linalg.qr(own[:, own.any(axis=0)])[0], [len(self.upper)])
        return self._partialled(self.cholesky.solve(Design(self.upper.T).times(kept))) + self.extra @ extra

    def _measure(self, doubtful: Array) -> None:
        """Take from each doubtful column what the kept ones explain, and judge what is left on the rows."""
        squares, border = self.squares, np.eye(len(self.schur))[:, doubtful]
        directions = self._partialled(border - self.cholesky.solve(self.schur[:, doubtful]))
        for _ in range(REFINEMENTS):
            pulls, lengths = np.split(squares.rows.fold(partial(_products, squares, directions)), [-1])
            penalty = squares.quadratic.times(directions)
            is_open = lengths[0] + column_dots(directions, penalty) > self._rounding(directions) ** 2
            self.null = np.hstack([self.null, directions[:, ~is_open]])
            self.is_null[doubtful[~is_open]] = True
            if not is_open.any():
                return
            doubtful = doubtful[is_open]
            directions = directions[:, is_open] - self._solve_kept((pulls + penalty)[:, is_open], TIGHT)
        self._orthogonalise(doubtful, directions)

    def _rounding(self, directions: Array) -> Array:
        """The length that each direction's moves have if it is null."""
        return ROUNDING * self.sizes[self.levels.border] @ abs(directions[self.levels.border])

    def _orthogonalise(self, doubtful: Array, directions: Array) -> None:
        """Gram and Schmidt's method, twice over, on the R factor of the directions' moves."""
        quadratic, levels = self.squares.quadratic, self.levels
        penalty = np.vstack([
            quadratic.on(levels.border).root() @ directions[levels.border],
            np.sqrt(quadratic.strengths[levels.inner, None]) * directions[levels.inner],
        ])  # fmt: skip
        upper = self.squares.rows.fold(partial(_triangle, self.squares, directions), merge_triangles)
        upper, is_kept = merge_triangles(upper, penalty), np.zeros(len(doubtful), bool)
        for k in range(len(doubtful)):
            for _ in range(2):
                shares = upper[:, k] @ upper * is_kept
                upper[:, k] -= upper @ shares
                directions[:, k] -= directions @ shares
            if (length := np.linalg.norm(upper[:, k])) > self._rounding(directions[:, k]):
                upper[:, k], directions[:, k], is_kept[k] = (
                    upper[:, k] / length,
                    directions[:, k] / length,
                    True,
                )
        self.extra, self.null = directions[:, is_kept], np.hstack([self.null, directions[:, ~is_kept]])
        self.is_null[doubtful], self.is_delicate[levels.border[doubtful]] = ~is_kept, is_kept


def _sum_up(squares: Problem, levels: Levels) -> tuple[Array, OtherFactors | None]:
    """The border's products and the smaller factors' block: side by side, or in one pass."""
    rows, centre, ridge = squares.rows, squares.spec.centre, squares.quadratic.strengths[levels.inner]
    if levels.n_inner == 1 or rows.gather_cost() > 0:
        sums = rows.fold(partial(LevelSums.of, levels, centre))
        return sums.products, OtherFactors(sums.cells(), levels.firsts, ridge) if sums.parts else None
    block = rows.gathered()
    tasks: list[Callable[[], Any]] = [
        partial(border_products, levels, centre, block),
        lambda: OtherFactors(cells_of(levels, block), levels.firsts, ridge),
    ]
    return tuple(run_all(tasks))


def _weighted_gram(design: Design, weights: Array) -> Array:
    """X'WX."""
    size, spec = 1 + design.n_columns, LossSpec(Loss.named("gaussian"), np.zeros(design.n_columns), 1)
    sums = Observations(design, np.zeros(design.n_rows), weights).evaluator(spec)(
        np.zeros(size), kernels.GRAM
    )
    return sums[1 + size :].reshape(size, size)[1:, 1:]


def _moves(squares: Problem, directions: Array, block: Observations) -> Array:
    """[1, X - centre] directions."""
    return block.design.predictor(*squares.unpack(np.ascontiguousarray(directions)))


def _products(squares: Problem, directions: Array, block: Observations) -> Array:
    """The block's part of the Hessian times the directions, and in a last row their squared lengths."""
    centre, parts = squares.spec.centre, []
    design = block.design.with_sparse_centred(centre)
    for first in range(0, directions.shape[1], WIDEST_VECTOR):
        moves = _moves(squares, directions[:, first : first + WIDEST_VECTOR], block)
        pulls = moves if block.weights is None else moves * block.weights[:, None]
        parts.append(
            np.vstack(
                [pulls.sum(axis=0), design.transposed_product(pulls, centre), column_dots(moves, pulls)]
            )
        )
    return np.hstack(parts)


def _triangle(squares: Problem, directions: Array, block: Observations) -> Array:
    """The R factor of the block's weighted moves."""
    upper = np.zeros(2 * [directions.shape[1]])
    for piece in pieces(block, len(upper)):
        roots = 1 if piece.weights is None else np.sqrt(piece.weights)[:, None]
        upper = merge_triangles(upper, roots * _moves(squares, directions, piece))
    return upper
