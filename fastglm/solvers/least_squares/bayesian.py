"""Bayesian ridge: the precisions that make the data likeliest, and their posterior (MacKay 1992).

With y ~ N(X w, 1 / alpha) and w ~ N(0, 1 / lambda), everything depends on X through its singular values,
so after one factorisation a trial of the precisions costs a few operations a column.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from math import copysign, exp, log, pi
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.optimize import brentq

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.solvers import costs
from fastglm.solvers.least_squares.dual import CentredOperator
from fastglm.solvers.least_squares.normal import fit_least_squares, gram_at_null
from fastglm.solvers.linalg.qr import ROUNDING
from fastglm.solvers.problem import NotFiniteError, Problem
from fastglm.solvers.result import Fit, Settings

MOST_DIRECTIONS = 10_000
MOST_ENTRIES = 2**28  # in the directions
VAGUE, LEAST = 1e-6, 1e-32  # beside the data's own variance: a default rate, and a sum of squares
WIDEST = 1e250  # variance, or precision
GRAM_ROUNDING, RESOLVED = 1e-15, 1e-8  # of an eigenvalue, beside their sum; beside itself, to be of use
FEW_DIRECTIONS = 32


class Prior(NamedTuple):
    """What is known of one precision: a Gamma prior and a first guess, or the value itself."""

    shape: float
    rate: float | None  # `None` is vague, in the units of the data
    start: float | None
    value: float | None

    def best(self, count: float, squares: float, variance: float) -> float:
        """The likeliest precision of `count` numbers with these `squares`. `variance` sets the units."""
        spread = max(squares + 2 * self.rate_for(variance), LEAST * variance)
        return self.value or max(count + 2 * self.shape, LEAST) / spread

    def rate_for(self, variance: float) -> float:
        return VAGUE * variance if self.rate is None else self.rate


class Spectrum(NamedTuple):
    """The centred and weighted X is U diag(sqrt(eigenvalues)) V'."""

    directions: Array  # V
    eigenvalues: Array
    targets: Array  # U'y
    unexplained: float  # the sum of squares that least squares leaves
    x_mean: Array
    y_mean: float
    rounding: float = 0.0  # in each eigenvalue


@dataclass(slots=True)
class Posterior(Fit):
    noise_precision: float = 1.0
    weight_precision: float = 1.0
    directions: Array = field(default_factory=lambda: np.empty((0, 0)))
    variances: Array = field(default_factory=lambda: np.empty(0))  # along them; the prior's, across them
    x_mean: Array = field(default_factory=lambda: np.empty(0))
    scores: list[float] = field(default_factory=list)


class _OutOfTrialsError(Exception):
    """Ends the search from inside the root finder."""


class Evidence:
    """The marginal likelihood of the two precisions, times their priors."""

    def __init__(self, spectrum: Spectrum, count: float, noise: Prior, weight: Prior) -> None:
        self.eigenvalues, self.squares = spectrum.eigenvalues, spectrum.targets**2
        self.unexplained, self.count, self.noise, self.weight = spectrum.unexplained, count, noise, weight
        x_variance = float(self.eigenvalues.sum()) / (count * max(len(spectrum.x_mean), 1))
        self.y_variance = float(self.squares.sum() + self.unexplained) / count or 1.0
        self.w_variance, self.rounding = self.y_variance / (x_variance or 1.0), spectrum.rounding
        if not all(1 / WIDEST < variance < WIDEST for variance in (self.w_variance, self.y_variance)):
            raise NotFiniteError("The precisions overflow: X or y is too large or too small. Rescale it.")

    def is_resolved(self, ratio: float) -> bool:
        """Whether rounding in the spectrum leaves eight digits of the posterior and of the residuals."""
        if not self.rounding:
            return True
        residuals = self.sums(ratio)[2] + 2 * self.noise.rate_for(self.y_variance)
        has_residuals = residuals > GRAM_ROUNDING / RESOLVED * self.count * self.y_variance
        return has_residuals and self.rounding < RESOLVED * (self.eigenvalues.min() + ratio)

    def sums(self, ratio: float) -> tuple[float, float, float]:
        """At `lambda / alpha`: the effective number of weights, their squares, and the residuals' squares."""
        gamma, weights, residuals = kernels.ridge_sums(self.eigenvalues, self.squares, ratio)
        return gamma, weights, residuals + self.unexplained

    def update(self, ratio: float) -> tuple[float, float]:
        """MacKay's next alpha and lambda."""
        gamma, weights, residuals = self.sums(ratio)
        alpha = self.noise.best(self.count - gamma, residuals, self.y_variance)
        return alpha, self.weight.best(gamma, weights, self.w_variance)

    def score(self, alpha: float, lam: float) -> float:
        _, weights, residuals = self.sums(lam / alpha)
        score = self.count * log(alpha / (2 * pi)) - alpha * residuals - lam * weights
        score -= np.log1p(self.eigenvalues * (alpha / lam)).sum()
        for prior, precision, variance in (
            (self.noise, alpha, self.y_variance),
            (self.weight, lam, self.w_variance),
        ):
            if prior.value is None:
                score += 2 * (prior.shape * log(precision) - prior.rate_for(variance) * precision)
        return float(score) / 2

    def start(self) -> tuple[float, float]:
        """Columns of unlike scale give the evidence several peaks, so look for the highest along a grid."""
        alpha, lam = self.noise.value or self.noise.start, self.weight.value or self.weight.start
        positive = self.eigenvalues[self.eigenvalues > 0]
        if self.noise.start or self.weight.start or (alpha and lam) or not len(positive):
            return alpha or 1 / self.y_variance, lam or 1 / self.w_variance
        ratios = np.exp(np.arange(log(positive.min()) - 1, log(positive.max()) + 3, 2))
        return max(map(self.update, ratios.tolist()), key=lambda pair: self.score(*pair))

    def maximise(self, settings: Settings) -> tuple[list[tuple[float, float]], bool]:
        """The precisions that were tried, the best last, and whether that one is a peak.

        An update depends on the last only through their ratio, so its fixed point is a root in one variable.
        """
        trials = [self.start()]

        @cache
        def change(log_ratio: float) -> float:
            if len(trials) > settings.max_iter:
                raise _OutOfTrialsError
            alpha, lam = self.update(exp(log_ratio))
            trials.append((alpha, lam))
            if settings.on_step:
                settings.on_step(-self.score(alpha, lam))
            return log(lam) - log(alpha) - log_ratio

        near = log(trials[0][1]) - log(trials[0][0])
        try:
            stride = 0.0
            while abs(slope := change(near)) > ROUNDING:
                stride = max(abs(slope), min(max(2 * abs(stride), 2 * abs(slope)), 1)) * copysign(1, slope)
                if change(near + stride) * slope <= 0:
                    root = brentq(change, near, near + stride, xtol=settings.tol, maxiter=10**6)
                    trials[-1] = self.update(exp(root))
                    break
                near += stride
        except _OutOfTrialsError:
            return trials, False
        return trials, True


def fit_bayesian(
    problem: Problem, noise: Prior, weight: Prior, settings: Settings, keep_scores: bool
) -> Posterior:
    """`problem` is least squares with no penalty."""
    for spectrum in _spectra(problem):
        evidence = Evidence(spectrum, problem.rows.total_weight(), noise, weight)
        trials, converged = evidence.maximise(settings)
        alpha, lam = trials[-1]
        if evidence.is_resolved(lam / alpha):
            break
    variances = 1 / (lam + alpha * spectrum.eigenvalues)
    along = alpha * variances * np.sqrt(spectrum.eigenvalues) * spectrum.targets
    coef = np.einsum("jr,r", spectrum.directions, along)
    directions = spectrum.directions
    if FEW_DIRECTIONS < len(coef) == len(variances):  # as a triangle, for half the work in `predict`
        directions = np.ascontiguousarray(scipy.linalg.rq(directions * np.sqrt(variances), mode="r"))
        variances = np.ones(len(coef))
    return Posterior(
        coef[:, None],
        np.array([spectrum.y_mean - kernels.inner(spectrum.x_mean, coef)]),
        len(trials) - 1,
        None if converged else f"the search for the precisions reached max_iter={settings.max_iter}",
        noise_precision=alpha,
        weight_precision=lam,
        directions=directions,
        variances=variances,
        x_mean=spectrum.x_mean,
        scores=[evidence.score(*trial) for trial in trials] if keep_scores else [],
    )


def _spectra(problem: Problem) -> Iterator[Spectrum]:
    """From a matrix of products, which is quick but squares the condition number; then from X itself."""
    rows = problem.rows
    is_wide = rows.n_columns > max(rows.n_rows, costs.FEW_COLUMNS) and rows.can_gather
    side = rows.n_rows if is_wide else rows.n_columns
    if side > MOST_DIRECTIONS or side * rows.n_columns > MOST_ENTRIES:
        raise ValueError(
            f"The posterior covariance needs {side:,} directions of {rows.n_columns:,} numbers. The limits "
            f"are {MOST_DIRECTIONS:,} directions and {MOST_ENTRIES:,} numbers in all. Use RidgeCV instead."
        )
    if is_wide:
        yield from _among_rows(CentredOperator(problem, rows.gathered()))
    else:
        yield _from_gram(problem)
        yield _from_triangle(problem)


def _from_gram(problem: Problem) -> Spectrum:
    point, gram = gram_at_null(problem)
    shift = gram[0, 1:] * (problem.fit_intercept / gram[0, 0])
    eigenvalues, V = np.linalg.eigh(gram[1:, 1:] - shift[:, None] * gram[0, 1:])
    rounding = GRAM_ROUNDING * gram.diagonal()[1:].sum()
    is_signal = eigenvalues > rounding
    pulls = np.einsum("jr,j", V, shift * point.gradient[0] - point.gradient[1:]) * is_signal
    targets = pulls / np.sqrt(np.where(is_signal, eigenvalues, 1))
    unexplained = 2 * point.value - kernels.inner(targets, targets)
    means = problem.spec.centre + shift, point.theta[0]
    return Spectrum(V, eigenvalues * is_signal, targets, unexplained, *means, rounding)


def _from_triangle(problem: Problem) -> Spectrum:
    """From the R of least squares, which has the singular values of X."""
    fit = fit_least_squares(problem)
    assert fit.upper is not None
    unexplained = 2 * problem.evaluate(problem.pack(fit.coef, fit.intercept))[0].value
    R, coef = fit.upper[1:, 1:], fit.coef[:, 0]
    x_mean = problem.spec.centre + fit.upper[0, 1:] / (fit.upper[0, 0] or 1)
    y_mean = fit.intercept[0] + np.einsum("j,j", x_mean, coef)
    # With its columns pivoted, the small singular values keep their digits whatever the columns' scales.
    targets, graded, order = scipy.linalg.qr_multiply(R, R @ coef, pivoting=True)
    U, singular, Vt = np.linalg.svd(graded)
    singular[fit.rank :] = 0
    return Spectrum(Vt.T[np.argsort(order)], singular**2, targets @ U, unexplained, x_mean, y_mean)


def _among_rows(A: CentredOperator) -> Iterator[Spectrum]:
    b, x_mean = A.b[:, 0], A.rows.design.transposed_product(A.shares[:, None])[:, 0]

    def spectrum(U: Array, eigenvalues: Array, V: Array, rounding: float) -> Spectrum:
        left = b - np.einsum("ir,r", U, targets := np.einsum("ir,i", U, b))
        y_mean = np.einsum("i,i", A.shares, A.y[:, 0])
        return Spectrum(V, eigenvalues, targets, kernels.inner(left, left), x_mean, y_mean, rounding)

    eigenvalues, U = np.linalg.eigh(A.row_gram())
    rounding, rank = GRAM_ROUNDING * eigenvalues.sum(), np.count_nonzero(A.weights) - A.problem.fit_intercept
    kept = (eigenvalues > max(rounding, 0)) & (np.arange(len(U))[::-1] < rank)
    if kept.any():
        eigenvalues, U = eigenvalues[kept], U[:, kept]
        V = A.transposed_times(np.ascontiguousarray(U / np.sqrt(eigenvalues)))
        if len(eigenvalues) < rank:  # a direction that was lost in rounding must count as one
            eigenvalues, U, V = (np.insert(a, a.shape[-1], 0, axis=-1) for a in (eigenvalues, U, V))
        yield spectrum(U, eigenvalues, V, rounding)
    V, singular, Ut = np.linalg.svd(A.dense().T, full_matrices=False)
    rank = min(rank, np.count_nonzero(singular > ROUNDING * singular[0]))
    yield spectrum(Ut[:rank].T, singular[:rank] ** 2, V[:, :rank], 0.0)
