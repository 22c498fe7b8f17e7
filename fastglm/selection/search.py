"""Cross-validation: a path of fits on each fold, and the choice among their scores."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from fastglm._kernels import kernels
from fastglm._threads import run_all, thread_count, using_threads
from fastglm._typing import Array
from fastglm.exceptions import warn
from fastglm.fitting.path import path_solver
from fastglm.fitting.spec import Spec
from fastglm.selection.folds import Split, training_rows
from fastglm.selection.scoring import Scoring
from fastglm.solvers.path import PathSolver
from fastglm.solvers.proximal.problem import PathPoint

SMALLEST_THREADED_FOLD = 200_000  # nanoseconds a pass; smaller folds would only contend for the interpreter
FITS_AT_ONCE, SMALL_FITS_AT_ONCE = 48, 100  # that one product scores
SMALL_FIT, MOST_HELD = 1000, 2**21  # coefficients of one fit, and of all those that wait for their scores


class Trials:
    """What cross-validation finds, by fold, l1_ratio and alpha."""

    def __init__(self, n_folds: int, specs: list[Spec], alphas: Array, keeps_fits: bool) -> None:
        """Each ratio has a spec, at `alpha=1`, and a row of `alphas`."""
        self.specs, self.alphas, self.keeps_fits = specs, alphas, keeps_fits
        self.scores = np.full(shape := (n_folds, *alphas.shape), np.nan)
        self.n_iter, self.fits = np.zeros(shape, int), np.empty(shape, object)  # of `PathPoint`, if kept

    @property
    def usable_scores(self) -> Array:
        """Without the folds that have no score at all."""
        scores = self.scores[~np.isnan(self.scores).all(axis=(1, 2))]
        if not len(scores):
            raise ValueError(
                "No fold has a score: each lacks test rows of a class that its training rows have, "
                "or the scorer gave NaN for it."
            )
        return np.where(np.isnan(scores), -np.inf, scores)

    def choose(self, rule: str) -> tuple[int, int]:
        """The ratio and alpha of the best mean score, or its strongest rival within one standard error."""
        scores = self.usable_scores
        means = scores.mean(axis=0)
        if means.max() == -np.inf:
            raise ValueError(
                "No penalty has a finite score in every fold. A held-out mean overflows where its row has a "
                "far-out value, and can leave the family's range under an identity or inverse link. Mend "
                "such values, or use another link, or scoring='r2'."
            )
        k, ratio = np.unravel_index(np.argmax(means.T), means.T.shape)
        if rule == "1se" and len(scores) > 1 and np.isfinite(means[ratio, k]):
            error = scores[:, ratio, k].std(ddof=1) / len(scores) ** 0.5
            near = means[ratio] >= means[ratio, k] - error
            k = np.argmax(np.where(near, self.alphas[ratio], -1))
        return int(ratio), int(k)

    def best_of_each_fold(self) -> tuple[Array, ...]:
        """Indices into the scores."""
        folds = np.flatnonzero(~np.isnan(self.scores).all(axis=(1, 2)))
        best = self.usable_scores.transpose(0, 2, 1).reshape(len(folds), -1).argmax(axis=1)
        return folds, best % self.scores.shape[1], best // self.scores.shape[1]


def cross_validate(trials: Trials, splits: list[Split], scoring: Scoring, verbose: bool) -> None:
    """Fit and score every penalty on every split."""
    training, first = scoring.training, trials.specs[0]
    rows_of = training_rows(path_solver(training, first), splits, trials.alphas.shape[1])
    failures: list[str] = []

    def try_fold(fold: int, bar: tqdm) -> None:
        own, score = training.on(rows_of(fold)), scoring.on(splits[fold])
        for ratio, spec in enumerate(trials.specs):
            for places, fits in _in_batches(path_solver(own, spec), trials.alphas[ratio]):
                trials.n_iter[fold, ratio, places] = [point.fit.n_iter for point in fits]
                trials.scores[fold, ratio, places] = score(fits)
                if trials.keeps_fits:
                    trials.fits[fold, ratio, places] = [point.moved_to(point.support) for point in fits]
                failures.extend(s.fit.failure for s in fits if s.fit.failure and s.fit.separating is None)
                bar.update(len(fits))

    # The threads take a fold each, or else share every pass. A user's scorer may not be thread-safe.
    is_large = training.rows.pass_cost(scoring.task.loss.n_outputs, kernels.GRADIENT) > SMALLEST_THREADED_FOLD
    with tqdm(desc=first.reading.name, total=trials.scores.size, unit="fit", disable=not verbose) as bar:
        folds = [partial(try_fold, fold, bar) for fold in range(len(splits))]
        n_apart = _count_apart(len(folds)) if is_large and not scoring.metric else 0
        run_all([using_threads(1)(fold) for fold in folds[:n_apart]])
        for fold in folds[n_apart:]:
            fold()
    if failures:
        share = f"{len(failures)} of the {trials.scores.size}"
        warn(f"{share} fits on folds did not converge: {failures[0]}.", ConvergenceWarning)


def _count_apart(n_folds: int) -> int:
    """The folds that get a thread each: all, but for a last round that would leave most threads idle."""
    n_left = n_folds % thread_count()
    return n_folds if n_left >= max(thread_count() / 2, 2) else n_folds - n_left


def _in_batches(solver: PathSolver, alphas: Array) -> Iterator[tuple[Array, list[PathPoint]]]:
    """The fits of a path, a few at a time, with their places among the `alphas`."""
    order = np.argsort(-alphas, kind="stable")
    trace = solver.trace(alphas[order].tolist())
    size = solver.rows.n_columns * solver.task.loss.n_outputs * solver.task.n_targets
    step = SMALL_FITS_AT_ONCE if size <= SMALL_FIT else FITS_AT_ONCE
    if not solver.task.penalty.selects:  # so each fit holds every coefficient
        step = min(max(MOST_HELD // size, 1), step)
    for first in range(0, len(order), step):
        yield order[first : first + step], list(islice(trace, step))
