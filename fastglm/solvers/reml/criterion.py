"""REML for a weighted least-squares model, from its Gram matrix (Wood 2011; Wood and Fasiolo 2017).

With the penalty S = sum(exp(rho[j]) R_j'R_j), the criterion is half of

    squares / dispersion + log |H + S| - sum(rank[j] * rho[j]),

where `squares` is the penalised sum of squares at its minimum. An unknown dispersion is profiled out.
Newton's method finds rho.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.solvers.reml.elimination import Elimination, Gram

REACH = 18.0  # of rho, past the log of the greatest curvature: it leaves no freedom, to eight digits
LONGEST_STEP = 4.0  # of rho
LEVEL = 1e-6  # a slope in rho that counts as none; it is about the error in the degrees of freedom
MOST_STEPS, MOST_HALVINGS = 200, 12
EXACT_FIT = 1e-24  # squares below this share of the fitted values' are rounding


class Trial(NamedTuple):
    """The criterion at one rho."""

    rho: Array
    value: float
    coef: Array
    squares: float
    system: Elimination


@dataclass
class Criterion:
    """For the squares `residual + 2 gradient'd + d' gram d`, where d is the coefficients less `theta`."""

    gram: Gram
    gradient: Array
    theta: Array
    residual: float
    n_observations: float | None  # `None` if the dispersion is 1
    roots: list[sp.csr_array]  # on the border, each of full row rank
    shrinks_inner: bool  # whether one more strength, the last, is a ridge on the inner levels

    def __post_init__(self) -> None:
        size, counts = len(self.gram.border), [root.shape[0] for root in self.roots]
        self.root = sp.vstack([sp.csr_array((0, size)), *self.roots], "csr")
        self.owners = np.repeat(np.arange(len(counts)), counts)  # the strength of each row of the root
        self.ranks = np.array(counts + [len(self.gram.inner)] * self.shrinks_inner)
        self.fitted_squares = self.gram.square(self.theta)
        self.transposed = self.root.T.tocsr()
        self.middle, self.high = np.array([_log_range(c) for c in self._curvatures()]).T
        system = self.gram.plus(*self.penalty(self.middle))
        self.kept = system.kept
        self.n_free = self.kept.sum() + np.count_nonzero(system.inverse) - self.ranks.sum()

    def _curvatures(self) -> list[Array]:
        """For each strength, what the data give to its columns, over what a strength of one does."""
        diagonal = self.gram.border.diagonal()
        sizes = [np.bincount(root.indices, root.data**2, len(diagonal)) for root in self.roots]
        return [diagonal[own > 0] / own[own > 0] for own in sizes] + [self.gram.inner] * self.shrinks_inner

    def penalty(self, rho: Array) -> tuple[Array, float]:
        """S on the border, and the ridge on the inner levels."""
        weighted = self.transposed.copy()
        weighted.data *= np.exp(rho)[self.owners[weighted.indices]]
        return (weighted @ self.root).toarray(), float(np.exp(rho[-1])) * self.shrinks_inner

    def _pulls(self, rho: Array, coef: Array) -> Array:
        """A column for each strength: its part of S times the coefficients."""
        size, pulls = len(self.gram.border), np.zeros((len(self.owners), len(rho)))
        pulls[np.arange(len(self.owners)), self.owners] = self.root @ coef[:size]
        inner = np.outer(coef[size:], (np.arange(len(rho)) == len(self.roots)) * self.shrinks_inner)
        return np.vstack([self.transposed @ pulls, inner]) * np.exp(rho)

    def at(self, rho: Array) -> Trial:
        system = self.gram.plus(*self.penalty(rho), self.kept)
        step = -system.solve(self.gradient + self._pulls(rho, self.theta).sum(axis=1))
        coef = self.theta + step
        squares = self.residual + 2 * step @ self.gradient + self.gram.square(step)
        squares += (coef @ self._pulls(rho, coef)).sum()
        if self.n_observations is not None:
            squares = max(squares, EXACT_FIT * self.fitted_squares, np.finfo(float).tiny)
        fit = squares if self.n_observations is None else self._residual_df * np.log(squares)
        value = (fit + system.log_determinant - self.ranks @ rho) / 2
        return Trial(rho, value if (system.kept == self.kept).all() else inf, coef, squares, system)

    @property
    def _residual_df(self) -> float:
        return max((self.n_observations or 0) - self.n_free, 1.0)

    def derivatives(self, trial: Trial) -> tuple[Array, Array]:
        """The gradient and the Hessian in rho."""
        pulls = self._pulls(trial.rho, trial.coef)
        sizes, moves = trial.coef @ pulls, pulls.T @ trial.system.solve(pulls)
        precision = 1.0 if self.n_observations is None else self._residual_df / trial.squares
        traces, products = self._traces(trial)
        hessian = np.diag(precision * sizes + traces) - 2 * precision * moves - products
        if self.n_observations is not None:
            hessian -= np.outer(precision * sizes, sizes / trial.squares)
        return (precision * sizes + traces - self.ranks) / 2, hessian / 2

    def _traces(self, trial: Trial) -> tuple[Array, Array]:
        """tr(V S_j) and tr(V S_j V S_k), where V = (H + S)^-1."""
        system, strengths, count = trial.system, np.exp(trial.rho), len(self.roots)
        starts = np.cumsum(self.ranks)[:count] - self.ranks[:count]
        half = self.root @ system.covariance
        whole = self.root @ half.T
        traces, products = np.zeros(len(strengths)), np.zeros((len(strengths),) * 2)
        traces[:count] = np.bincount(self.owners, whole.diagonal())
        products[:count, :count] = np.add.reduceat(np.add.reduceat(whole**2, starts, 0), starts, 1)
        if self.shrinks_inner:  # its block of V is D + D cross C cross' D, for the inverse diagonal D
            inverse, covariance = system.inverse, system.covariance
            spread, cubed = self.gram.cross_square(inverse**2), self.gram.cross_square(inverse**3)
            turned = covariance @ spread
            traces[-1] = inverse.sum() + turned.trace()
            products[-1, -1] = inverse @ inverse + (2 * covariance * cubed + turned * turned.T).sum()
            shared = np.bincount(self.owners, np.einsum("ij,ij->i", half @ spread, half))
            products[-1, :-1] = products[:-1, -1] = shared
        return traces * strengths, products * np.outer(strengths, strengths)

    def minimum(self, start: Array) -> Trial:
        """Newton's method, with the Hessian's eigenvalues made positive and a step halved until it gains."""
        # Far out the criterion is level, and would hold a start there even if new weights want it back.
        trial, high = self.at(start.clip(max=self.high + REACH / 4)), self.high + REACH
        for _ in range(MOST_STEPS):
            slopes, hessian = self.derivatives(trial)
            moves = (slopes > LEVEL) | ((slopes < -LEVEL) & (trial.rho < high))
            if not moves.any():
                break
            values, vectors = np.linalg.eigh(hessian[np.ix_(moves, moves)])
            step = np.zeros(len(slopes))
            step[moves] = -vectors @ (slopes[moves] @ vectors / abs(values).clip(LEVEL / LONGEST_STEP))
            step *= min(LONGEST_STEP / abs(step).max(), 1)
            tries = (self.at((trial.rho + step / 2**k).clip(max=high)) for k in range(MOST_HALVINGS))
            if not (better := next((new for new in tries if new.value < trial.value), None)):
                break
            trial = better
        return trial


def _log_range(curvatures: Array) -> tuple[float, float]:
    """The median and the greatest. Strengths there leave half and little of the freedom."""
    logs = np.sort(np.log(curvatures[curvatures > 0])) if (curvatures > 0).any() else np.zeros(1)
    return logs[len(logs) // 2], logs[-1]
