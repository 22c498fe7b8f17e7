"""Adaptive filters, a sample at a time. Each takes rows of regressors and returns (weights, errors)."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def delay_line(signal: Floats, n_taps: int) -> Floats:
    """The rows that a filter sees: the last `n_taps` samples, newest first, with silence before the start."""
    return np.lib.stride_tricks.sliding_window_view(np.r_[np.zeros(n_taps - 1), signal], n_taps)[:, ::-1]


def lms(X: Floats, d: Floats, step_size: float, leakage: float = 0.0) -> tuple[Floats, Floats]:
    """The Widrow-Hoff rule."""
    w, errors = np.zeros(X.shape[1]), np.empty(len(d))
    for t, x in enumerate(X):
        errors[t] = d[t] - w @ x
        w = (1 - step_size * leakage) * w + step_size * errors[t] * x
    return w, errors


def nlms(
    X: Floats, d: Floats, step_size: float, eps: float | None = None, leakage: float = 0.0
) -> tuple[Floats, Floats]:
    """LMS with the step divided by the input's energy: plus `eps`, or else at least 1% of its mean so far.

    Without `eps`, the weights start again if the input gets far louder and they have only learned noise.
    """
    w, errors = np.zeros(X.shape[1]), np.empty(len(d))
    energies = (X**2).sum(axis=1)
    means = np.cumsum(energies) / np.arange(1, len(d) + 1)
    divisors = np.maximum(energies, 0.01 * means) if eps is None else eps + energies
    for t, x in enumerate(X):
        is_onset = eps is None and step_size < 2 and t > 0 and energies[t] > (4 + 1000 / t) * means[t - 1] > 0
        if is_onset and abs(d[t] - w @ x) > 2 * abs(d[: t + 1]).max():
            w = 0 * w
        errors[t] = d[t] - w @ x
        w = (1 - step_size * leakage) * w + step_size * errors[t] * x / (divisors[t] or 1)
    return w, errors


def rls(X: Floats, d: Floats, forgetting: float, delta: float) -> tuple[Floats, Floats]:
    """Least squares, with the inverse P of the weighted X'X kept up by the Sherman-Morrison formula."""
    w, errors, P = np.zeros(X.shape[1]), np.empty(len(d)), np.eye(X.shape[1]) / delta
    for t, x in enumerate(X):
        errors[t] = d[t] - w @ x
        direction = P @ x
        spread = forgetting + x @ direction
        w = w + errors[t] * direction / spread
        P = (P - np.outer(direction, direction) / spread) / forgetting
    return w, errors
