"""Where a smooth fit starts: a warm start if it is any good, and else the model with no columns."""

from math import inf

import numpy as np

from fastglm._typing import Array
from fastglm.design.moments import null_predictor
from fastglm.solvers.problem import NotFiniteError, Problem

ROWS_A_COEFFICIENT = 100  # in the sample that looks for a start inside a domain
LARGEST_TERM = 1e16  # of a linear predictor
LARGE_COEFFICIENT = 1e6  # from which that is worth a pass to find


def plain_start(problem: Problem, warm: Array | None) -> Array:
    """The better of `warm` and the null model. The loss is finite there."""
    starts = [problem.null_start()] + ([] if warm is None or _has_run_off(problem, warm) else [warm])
    values = [problem.evaluate(theta)[0].value for theta in starts]
    return starts[np.argmin(values)] if min(values) < inf else inside_domain(problem)


def _has_run_off(problem: Problem, theta: Array) -> bool:
    """Whether a step under separation has gone so far that the predictors are lost in rounding."""
    sizes = abs(theta.reshape(problem.n_groups, -1))
    is_suspect = problem.loss.has_flat_tail and sizes.max() > LARGE_COEFFICIENT
    return is_suspect and (problem.reach[:, None] * sizes).max() > LARGEST_TERM


def inside_domain(problem: Problem) -> Array:
    """With no intercept to start from: the coefficients whose predictor is nearest to the best constant."""
    if problem.loss.has_domain:
        rows = problem.rows.sample(ROWS_A_COEFFICIENT * problem.size)
        X = np.nan_to_num(rows.design.dense_rows(0, rows.n_rows), posinf=0, neginf=0)
        constant = np.full(len(X), null_predictor(problem.rows, problem.loss))
        theta = np.r_[0, np.linalg.lstsq(X, constant, rcond=None)[0]]
        if problem.evaluate(theta)[0].value < inf:
            return theta
    raise NotFiniteError(
        f"The loss is not finite at the start: the {problem.loss.link} link gives means that "
        f"{problem.loss.family} does not allow, or y or the offset is too large."
    )
