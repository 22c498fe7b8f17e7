"""Starts that lie within the bounds, and inside the domain of the loss."""

from functools import partial
from math import inf

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog

from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.moments import null_predictor
from fastglm.design.observations import Observations
from fastglm.design.packed import by_columns
from fastglm.families import LINKS
from fastglm.penalties.regularizer import UNBOUNDED, Regularizer
from fastglm.solvers.problem import NotFiniteError, Problem


def feasible_start(problem: Problem, penalty: Regularizer) -> Array:
    """The coefficients that are nearest to zero within the bounds, and about the best intercepts for them."""
    coef = penalty.clip(np.zeros((problem.rows.n_columns, problem.n_outputs)))
    if not coef.any():
        return problem.null_start()
    rows = problem.rows.map(partial(as_offset, coef))
    return problem.pack(coef, np.zeros(problem.n_outputs) + null_predictor(rows, problem.loss))


def as_offset(coef: Array, block: Observations) -> Observations:
    z = block.design.predictor(coef, np.zeros(coef.shape[1]), block.offset)
    return block.with_targets(block.y, z[:, 0] if z.shape[1] == 1 else z)


def inside_domain(problem: Problem, penalty: Regularizer) -> Array:
    """A start at which the loss is finite. If the usual one is not, that is a linear programme."""
    for start in feasible_start, _clear_of_edges:
        if problem.evaluate(theta := start(problem, penalty))[0].value < inf:
            return theta
    raise NotFiniteError(
        f"No coefficients were found{' within the bounds' * bool(penalty.bounds)} for which the "
        f"{problem.loss.link} link gives every row a mean that {problem.loss.family} allows."
    )


def _clear_of_edges(problem: Problem, penalty: Regularizer) -> Array:
    """The theta whose predictors have the widest margin inside the domain, up to that of the mean of y."""
    rows, loss = problem.rows, problem.loss
    block = rows.gathered().counted() if rows.can_gather else rows.sample(rows.largest_sample())
    with np.errstate(divide="ignore"):
        low, high = np.sort(LINKS[loss.link].predictor(np.maximum(loss.family.mean_bounds, 0.0)))
    design, ones = block.design, np.ones((block.n_rows, 1))
    typical = null_predictor(block.with_targets(block.y, None), loss)
    dense = [Design(design.dense, None, design.picks).dense_rows(0, block.n_rows)] if design.n_dense else []
    A = sp.hstack([ones * problem.fit_intercept, *dense, by_columns(design)], "csr")
    offset = np.zeros(block.n_rows) if block.offset is None else block.offset
    if not (np.isfinite(A.data).all() and np.isfinite(offset + typical).all()):
        raise NotFiniteError
    sides = [(sign, edge) for sign, edge in ((-1, low), (1, high)) if abs(edge) < inf]
    limits = np.column_stack((penalty.bounds or UNBOUNDED).of_each(rows.n_columns))
    found = linprog(
        np.r_[np.zeros(problem.size), -1],
        sp.vstack([sp.hstack([sign * A, ones]) for sign, _ in sides]),
        np.concatenate([sign * (edge - offset) for sign, edge in sides]),
        bounds=[(-inf, inf), *limits, (-inf, min(typical - low, high - typical))],
    )
    solution = np.zeros(problem.size + 1) if found.x is None else found.x
    return problem.pack(penalty.clip(solution[1:-1, None]), solution[:1])
