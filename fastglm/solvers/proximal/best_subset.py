"""Best subset: improve a support by adding, dropping and swapping columns, with the rest refitted.

The search runs on the quadratic model, where each move has an exact gain. It goes on past a local optimum,
with recent moves forbidden to undo (Glover's tabu search), and the best supports that it meets are then tried
on the loss itself.
"""

from collections.abc import Iterator
from math import inf

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.solvers.proximal.models import hessian
from fastglm.solvers.proximal.newton import Outcome, ProximalNewton
from fastglm.solvers.proximal.nonconvex import search_supports
from fastglm.solvers.smooth.curvature import gram_order
from fastglm.solvers.smooth.lbfgs import Point

ALIASED = 1e-10  # of a column's squared length is left once others explain it
MOST_MEMBERS = 200  # of a support that is worth a search
MOST_COLUMNS = 400  # that a walk may visit
MOST_ROUNDS = 50  # of walks, each from the best support so far
SLACK = 1e-9  # of the objective, by which a support must be better
TINY, SMALL = 24, 64  # counts of columns for which longer walks, and more of them, cost little
NO_COLUMN = np.array([[1.0], [0], [0], [0]])  # its pivot, pull, price and bar
TENURE = 3  # moves for which a column that came or went stays so


class Tableau:
    """[H b] with the members' pivots swept out, for the model w'Hw / 2 - b'w + sum(prices * (w != 0))."""

    def __init__(self, H: Array, b: Array, prices: Array) -> None:
        self.table, self.prices = np.column_stack([H, b]), prices
        self.members, self.value = np.zeros(len(b), bool), 0.0

    def flip(self, j: int) -> None:
        """Add or drop column j. The members' block is then minus the inverse of theirs in H."""
        table, sign = self.table, -1 if self.members[j] else 1
        row, pivot = table[j].copy(), table[j, j]
        self.value += sign * self.prices[j] - row[-1] ** 2 / pivot / 2
        table -= np.outer(row[:-1] / pivot, row)
        table[j], table[:, j] = sign * row / pivot, sign * row[:-1] / pivot
        table[j, j] = -1 / pivot
        self.members[j] ^= True

    def include(self, columns: Array) -> None:
        for j in columns.tolist():
            if not self.members[j] and self.table[j, j] > ALIASED:
                self.flip(j)

    def best_move(self, barred: Array, record: float) -> list[int]:
        """The columns to flip. A barred one may take part only in a move that beats the `record`."""
        facts = np.array([self.table.diagonal(), self.table[:, -1], self.prices, barred])
        has_pivot = self.table.diagonal() < 0  # as every member does, unless rounding has lost it
        inside = np.flatnonzero(self.members & has_pivot & (self.prices > 0))
        outside = np.flatnonzero(~self.members)
        # Row 0 drops nothing, and column 0 adds nothing.
        pivot_in, pull_in, price_in, barred_in = np.concatenate([NO_COLUMN, facts[:, inside]], 1)[:, :, None]
        pivot_out, pull_out, price_out, barred_out = np.concatenate([NO_COLUMN, facts[:, outside]], 1)
        links = np.zeros((1 + len(inside), 1 + len(outside)))
        links[1:, 1:] = self.table[inside][:, outside]
        left, pull = pivot_out - links**2 / pivot_in, pull_out - links * (pull_in / pivot_in)
        change = np.where(left > ALIASED, price_out - pull**2 / 2 / np.maximum(left, ALIASED), inf)
        change -= price_in + pull_in**2 / pivot_in / 2
        forbidden = barred_in + barred_out > 0
        change[forbidden & (self.value + change >= record)] = change[0, 0] = inf
        drop, add = divmod(int(change.argmin()), change.shape[1])
        if change[drop, add] == inf:
            return []
        return [*inside[drop - 1 : drop].tolist(), *outside[add - 1 : add].tolist()]

    def wander(self, patience: int, slack: float) -> Iterator[tuple[bytes, float]]:
        """The supports along a walk that ends `patience` moves after its last record."""
        last_moved, record, n_moves, deadline = np.full(len(self.members), -inf), self.value, 0, patience
        yield self.members.tobytes(), self.value
        while n_moves < min(deadline, patience + 4 * len(last_moved)):
            checkpoint()
            n_moves += 1
            move = self.best_move(last_moved >= n_moves - TENURE - n_moves // 7 % 3, record - slack)
            for j in move:
                self.flip(j)
                last_moved[j] = n_moves
            if self.value < record - slack:
                record, deadline = self.value, n_moves + patience
            yield self.members.tobytes(), self.value


def improve_subset(solver: ProximalNewton, alpha: float, best: Outcome) -> Outcome:
    """From a fit that no single coefficient can improve, one that no swap can."""
    problem, n_members = solver.problem, np.count_nonzero(best.theta)
    if solver.models.gram_cost == inf or n_members > MOST_MEMBERS or problem.size == problem.n_outputs:
        return best
    for _ in range(MOST_ROUNDS):
        theta = best.theta
        point, second = problem.evaluate(theta, gram_order(problem.n_outputs))
        if not kernels.all_finite(second):  # a row has jammed on the edge of its domain
            break
        value = solver.penalized(alpha, point).value
        slack = SLACK * value
        for start in _promising_starts(solver, alpha, point, hessian(problem, second), slack):
            if not np.array_equal(start != 0, theta != 0) and problem.evaluate(start)[0].value < 4 * value:
                solver.forget()
                found = search_supports(solver, alpha, start)
                if (new_value := solver.objective(alpha, found.theta)) < value - slack:
                    value, best = new_value, found
        if best.theta is theta:
            break
    return best


def _promising_starts(
    solver: ProximalNewton, alpha: float, point: Point, H: Array, slack: float
) -> Iterator[Array]:
    """The model's minimum on each of the best supports that walks from here, from none and from all find."""
    problem, penalty = solver.problem, solver.penalty
    theta, gradient, width = point.theta, point.gradient, problem.n_outputs
    if not problem.fit_intercept:
        H[:width] = H[:, :width] = 0
    scales = np.sqrt(H.diagonal())
    scales = np.divide(1, scales, np.zeros(len(H)), where=scales > 0)
    b = (np.einsum("jk,k", H, theta) - gradient) * scales
    H = H * scales * scales[:, None]
    prices = alpha * np.repeat(np.r_[0, penalty.factor_of_each(problem.rows.n_columns)], width)
    near = np.arange(len(H))
    if len(H) > MOST_COLUMNS:  # keep those that are most like the residual or like a member
        likeness = abs(H[theta != 0]).max(axis=0, initial=0) + 2 * ((theta != 0) | (prices == 0))
        pulls = abs(gradient) * scales
        near = np.sort(np.argsort(np.maximum(likeness, pulls / (pulls.max() or 1)))[-MOST_COLUMNS:])
        H, b, prices = H[np.ix_(near, near)], b[near], prices[near]
    is_small = len(H) <= SMALL
    values: dict[bytes, float] = {}
    origins = [theta[near] != 0]
    if is_small:
        origins += [prices == 0] + [prices >= 0] * (len(H) < problem.rows.n_rows)
    for origin in origins:
        tableau = Tableau(H, b, prices)
        tableau.include(np.r_[np.flatnonzero(prices == 0), np.flatnonzero(origin)])
        values.update(tableau.wander(80 if len(H) <= TINY else 25 if is_small else 8, slack))
    n_tried = 12 if is_small and (penalty.bounds or not problem.loss.is_least_squares) else 2
    for key in sorted(values, key=values.__getitem__)[:n_tried]:
        members = np.flatnonzero(np.frombuffer(key, bool))
        start = np.zeros_like(theta)
        if len(members):
            factor = kernels.Cholesky(H[np.ix_(members, members)], np.zeros(len(members)), 1e-13)
            start[near[members]] = factor.solve(b[members]) * scales[near[members]]
        yield solver.clip(start)
