"""What the benchmarks share: seeded data, and the time of a job as a ratio to the reference's."""

from collections.abc import Callable
from time import perf_counter

import numpy as np
import scipy.sparse as sp


def dense(n_rows: int, n_columns: int, dtype: str = "float64") -> np.ndarray:
    """Standard normal columns, made without a temporary that `peakmem_` would count."""
    return np.random.default_rng(0).standard_normal((n_rows, n_columns), dtype)


def sparse(n_rows: int, n_columns: int, nonzeros_a_row: int) -> sp.csr_array:
    """Rows of length about 1, with a non-zero in each of `nonzeros_a_row` equal bands of columns."""
    rng, band = np.random.default_rng(0), n_columns // nonzeros_a_row
    columns = rng.integers(band, size=(n_rows, nonzeros_a_row)) + band * np.arange(nonzeros_a_row)
    values = rng.standard_normal(columns.size) / np.sqrt(nonzeros_a_row)
    starts = nonzeros_a_row * np.arange(n_rows + 1)
    return sp.csr_array((values, columns.ravel(), starts), shape=(n_rows, n_columns))


def _predictors(X: np.ndarray | sp.csr_array, count: int) -> np.ndarray:
    scores = X @ np.random.default_rng(1).standard_normal((X.shape[1], count), X.dtype)
    return scores / scores.std()


def targets(X: np.ndarray | sp.csr_array) -> np.ndarray:
    """A linear function of X, plus noise."""
    return np.random.default_rng(2).normal(_predictors(X, 1)[:, 0])


def counts(X: np.ndarray | sp.csr_array) -> np.ndarray:
    """Draws from a Poisson model of X."""
    return np.random.default_rng(2).poisson(np.exp(_predictors(X, 1)[:, 0] / 2))


def labels(X: np.ndarray | sp.csr_array, n_classes: int = 2) -> np.ndarray:
    """Draws from a softmax model of X."""
    return np.random.default_rng(2).gumbel(2 * _predictors(X, n_classes)).argmax(axis=1)


def best_time(job: Callable[[], object], budget: float = 0.3) -> float:
    """The least seconds that a job took, in as many runs as start within the budget."""
    times, deadline = [], perf_counter() + budget
    while (start := perf_counter()) < deadline or not times:
        job()
        times.append(perf_counter() - start)
    return min(times)


def relative_time(job: Callable[[], object], reference: Callable[[], object]) -> float:
    """What a `track_` benchmark returns. asv takes lower as better, so it is not the speed-up."""
    return best_time(job) / best_time(reference)


def ratio(benchmark: Callable[..., float]) -> Callable[..., float]:
    """Label a `track_` benchmark that returns a `relative_time`."""
    benchmark.unit = "time / reference time"
    return benchmark
