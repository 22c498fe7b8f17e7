"""Leave-one-out errors of ridge regression with one factor of many levels.

With that factor's diagonal block D eliminated, the inverse Hessian is D^-1 on its levels plus R R', where R
has a column for each of the other columns.
"""

from dataclasses import replace

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers import costs
from fastglm.solvers.effects.levels import MANY_COLUMNS, Levels, find_levels
from fastglm.solvers.effects.schur import TIGHT, SchurFactor
from fastglm.solvers.linalg.conjugate import column_dots
from fastglm.solvers.linalg.qr import pieces
from fastglm.solvers.problem import Problem


def one_large_factor(problem: Problem) -> Levels | None:
    """The levels with only the largest factor eliminated, if the other columns are few enough for that."""
    if problem.n_groups <= MANY_COLUMNS or not (levels := find_levels(problem)):
        return None
    levels = replace(levels, n_inner=1)
    has_room = len(levels.border) * problem.n_groups <= costs.LARGEST_MATRIX
    return levels if has_room and 4 * len(levels.border) < problem.n_groups else None


def errors_left_out(problem: Problem, rows: Observations, levels: Levels) -> Array:
    """y less its prediction from the other rows, by row and target."""
    factor, theta = SchurFactor(problem, levels, TIGHT), problem.null_start()
    for _ in range(2):  # the second step refines the first
        theta = theta - factor.solve(problem.evaluate(theta)[0].gradient, TIGHT)
    inverses, root = np.zeros((problem.n_groups, 1)), problem.unpack(factor.thin_root(levels.border))
    inverses[levels.inner, 0] = factor.inverses
    moves = (piece.design.predictor(*root).T for piece in pieces(rows, len(levels.border)))
    leverages = rows.design.times(inverses[1:])[:, 0] + np.concatenate([column_dots(m, m) for m in moves])
    leverages *= 1 if rows.weights is None else rows.weights
    return (rows.y_less_offset() - rows.design.predictor(*problem.unpack(theta))) / (1 - leverages[:, None])
