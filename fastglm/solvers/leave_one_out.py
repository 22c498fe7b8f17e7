"""Exact leave-one-out errors of ridge regression at many penalties, from one factorisation."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers.least_squares import by_cholesky
from fastglm.solvers.problem import Fit, NotFiniteError, Problem
from fastglm.solvers.qr import by_qr
from fastglm.solvers.wide import Centred

LARGEST_SIDE = 12_000
WELL_CONDITIONED = 1e7  # the factorisation then gives the coefficients to nine digits


class LeaveOneOut(NamedTuple):
    errors: Array  # y less its prediction from the other rows, by row, target and alpha
    fit_at: Callable[
        [Array], Fit | None
    ]  # the fit with this alpha's index for each target, if it is accurate


def leave_one_out(problem: Problem, rows: Observations, alphas: Array) -> LeaveOneOut:
    """The errors when the penalty is each alpha times that of the problem. Every weight is positive."""
    if min(rows.n_rows, rows.n_columns) > LARGEST_SIDE:
        raise ValueError(
            f"Leave-one-out needs at most {LARGEST_SIDE:,} rows or at most as many columns. Pass cv=5."
        )
    if rows.n_columns >= rows.n_rows and (problem.ridge[1:] == 1).all():
        return _among_rows(problem, rows, alphas)
    if rows.n_columns > LARGEST_SIDE:
        raise ValueError(
            f"With penalty_factor, leave-one-out takes {LARGEST_SIDE:,} columns at most. Pass cv=5."
        )
    return _among_columns(problem, rows, alphas)


def _among_columns(problem: Problem, rows: Observations, alphas: Array) -> LeaveOneOut:
    """The error is the residual over 1 - leverage.

    With G the Gram matrix and F the penalty, a basis V in which V'(G + middle F)V = I and V'FV is diagonal
    inverts G + alpha F for every alpha. Unlike the eigenvectors of G, it is accurate in any units.
    """
    size, middle = len(problem.ridge), float(np.sqrt(alphas.min()) * np.sqrt(alphas.max()))
    point, second = problem.evaluate(problem.null_start(), kernels.SHARED)
    if point.value == np.inf or not kernels.all_finite(second):
        raise NotFiniteError
    at_middle = Problem(rows, problem.summand, middle * problem.ridge, problem.fit_intercept)
    _, factor, condition = by_cholesky(at_middle, second.reshape(size, size))
    if condition > 1e10:
        factor = by_qr(at_middle, point.theta)[0]
    kept, rank = factor.kept, np.count_nonzero(factor.kept)
    inverse = scipy.linalg.lapack.dtrtri(np.triu(factor.upper[kept][:, kept]))[0]
    scaled = inverse * np.sqrt(at_middle.ridge[kept, None])
    shares, rotation = np.linalg.eigh(scaled.T @ scaled)
    basis = np.zeros((size, rank))
    basis[kept] = inverse @ rotation
    gains = 1 / (1 + np.outer(shares.clip(0, 1), alphas / middle - 1))
    steps = (basis.T @ -point.gradient.reshape(size, -1))[:, :, None] * gains[:, None]
    factors = basis, gains, np.ascontiguousarray(steps.reshape(rank, -1))

    level, centre = point.theta[: problem.n_outputs], problem.summand.centre
    y = rows.y_less_offset() - level
    errors = np.empty((rows.n_rows, problem.n_outputs, len(alphas)))
    design = rows.design.with_sparse_centred(centre)
    kernel = partial(kernels.write_leave_one_out, design.matrix, centre, factors, y, rows.weights, errors)
    for_rows(
        kernel,
        rows.n_rows,
        design.row_cost(size) + 0.03 * size * (len(alphas) + steps[0].size),
        problem.summand.n_jobs,
    )

    def fit_at(choice: Array) -> Fit | None:
        if condition * max(middle / alphas[choice].min(), 1) > WELL_CONDITIONED:
            return None
        step = np.einsum("jr,rt", basis, steps[:, np.arange(len(choice)), choice])
        return Fit(*problem.unpack(point.theta + step.ravel()), 1)

    return LeaveOneOut(errors, fit_at)


def _among_rows(problem: Problem, rows: Observations, alphas: Array) -> LeaveOneOut:
    """With K = A A', the error is (K + alpha)^-1 b over the diagonal of that inverse."""
    A = Centred(problem, rows)
    gram, null = A.row_gram(), np.sqrt(A.shares)
    # Centring makes `null` a null vector of K, which the inverse must leave out. Make it the last one.
    count = rows.n_rows - problem.fit_intercept
    squares, vectors = np.linalg.eigh(gram + np.outer(null, null * (2 * abs(gram).sum(axis=0).max() or 1)))
    squares, vectors = squares[:count].clip(0), vectors[:, :count]
    if 1e-9 * squares[-1] > squares[0] + alphas.min() and rows.n_rows * rows.n_columns <= 2**26:
        # K has lost the small columns beside the large, but the singular vectors of A have not.
        others = scipy.linalg.null_space(null[None]) if problem.fit_intercept else np.eye(count)
        centred = others.T @ A.centred(rows.design.dense_rows(0, rows.n_rows))
        vectors, singular, _ = np.linalg.svd(np.transpose(np.linalg.qr(centred.T, mode="r")))
        squares, vectors = singular**2, others @ vectors
    gains = 1 / (squares[:, None] + alphas)
    duals = vectors @ ((vectors.T @ A.b)[:, :, None] * gains[:, None]).reshape(count, -1)
    duals = duals.reshape(rows.n_rows, -1, len(alphas))

    def fit_at(choice: Array) -> Fit | None:
        if squares[-1] > WELL_CONDITIONED * (squares[0] + alphas[choice].min()):
            return None
        return A.fit(A.transposed_times(np.ascontiguousarray(duals[:, np.arange(len(choice)), choice])))

    return LeaveOneOut(duals / (vectors**2 @ gains * A.root)[:, None], fit_at)
