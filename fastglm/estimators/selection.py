"""Choosing a penalty by cross-validation: the steps that every such estimator shares."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import check_cv
from tqdm.auto import tqdm

from fastglm._kernels import kernels
from fastglm._threads import run_all, thread_count, using_threads
from fastglm._typing import Array, Table
from fastglm.design.observations import Observations, Rows
from fastglm.design.schema import Schema
from fastglm.estimators.base import parameters
from fastglm.estimators.batch import BatchModel
from fastglm.estimators.penalized import PenalizedModel
from fastglm.estimators.training import Targets
from fastglm.exceptions import warn
from fastglm.inputs.checks import check_choice
from fastglm.selection.folds import Split, training_rows
from fastglm.selection.scoring import Scorer, Scoring
from fastglm.solvers.dispatch import Task
from fastglm.solvers.path import PathSolver
from fastglm.solvers.problem import Fit
from fastglm.solvers.proximal.kkt import SparseFit
from fastglm.solvers.smooth.lbfgs import Settings


class Candidates(NamedTuple):
    """The penalties to compare."""

    l1_ratios: Array
    alphas: Array  # a row for each ratio


@dataclass
class Trials:
    """What cross-validation found, by fold, l1_ratio and alpha."""

    candidates: Candidates
    scores: Array
    fits: Array  # of `SparseFit`, if the estimator keeps them
    n_iter: Array

    @property
    def usable_scores(self) -> Array:
        """Without the folds that have no score at all."""
        scores = self.scores[~np.isnan(self.scores).all(axis=(1, 2))]
        if not len(scores):
            raise ValueError("No fold has a score: each lacks test rows, or the scorer gave NaN for it.")
        return np.where(np.isnan(scores), -np.inf, scores)

    def choose(self, rule: str) -> tuple[int, int]:
        """The ratio and alpha of the best mean score, or its strongest rival within one standard error."""
        scores = self.usable_scores
        means = scores.mean(axis=0)
        if means.max() == -np.inf:
            raise ValueError(
                "No penalty has a finite score in every fold. With an identity or inverse link, the means of "
                "held-out rows can leave the family's range: use another link, or scoring='r2'."
            )
        k, ratio = np.unravel_index(np.argmax(means.T), means.T.shape)
        if rule == "1se" and len(scores) > 1 and np.isfinite(means[ratio, k]):
            error = scores[:, ratio, k].std(ddof=1) / len(scores) ** 0.5
            near = means[ratio] >= means[ratio, k] - error
            k = np.argmax(np.where(near, self.candidates.alphas[ratio], -1))
        return int(ratio), int(k)


@dataclass
class Pending:
    """What one call of `fit` passes from step to step."""

    X: Table
    groups: Any
    fit: Fit | None = None  # the final one, if choosing has already found it


@parameters
class CrossValidated(PenalizedModel):
    """A subclass's `_task` has the penalty of `alpha=1`, and `_candidates` says which multiples to try."""

    _: KW_ONLY
    cv: Any = None
    scoring: Any = None
    rule: str = "best"

    if TYPE_CHECKING:
        _pending: Pending = field(init=False)

    def _candidates(self, solver_at: Callable[[float], PathSolver]) -> Candidates:
        """`solver_at` gives the path of all the rows at an l1_ratio."""
        raise NotImplementedError

    def _default_scoring(self) -> str:
        raise NotImplementedError

    def _keeps_fits(self) -> bool:
        return False

    def _without_refit(self, trials: Trials, n_columns: int) -> Fit | None:
        return None

    def _report(self, trials: Trials, columns: Schema) -> dict[str, Any]:
        """The attributes that are this estimator's own."""
        return {}

    def fit(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Choose the penalty, and fit all the rows with it. If this raises, the model is as it was.

        Parameters
        ----------
        X, y, sample_weight, offset
            As in `GLM.fit`. The weights and the offset apply to the scores too.
        groups : array of shape (n_samples,), optional
            For a splitter that keeps groups together, such as `GroupKFold`.
        """
        worker = copy(self)
        worker._pending = Pending(X, groups)
        BatchModel.fit(worker, X, y, sample_weight, offset)
        del worker._pending
        self.__dict__ = worker.__dict__
        return self

    def _surveyed(self, source: Any) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} needs X in memory. For batches or Dask, fit one alpha at a time."
        )

    def _fit_rows(self, rows: Rows, task: Task, targets: Targets, columns: Schema, **_: Any) -> Self:
        assert isinstance(rows, Observations)
        rule = check_choice("rule", self.rule, ("best", "1se"))
        trials = self._cross_validate(rows, self._with_factors(task, columns), targets, columns)
        ratio, k = trials.choose(rule)
        l1_ratio, alpha = float(trials.candidates.l1_ratios[ratio]), float(trials.candidates.alphas[ratio, k])
        found = {"alpha_": alpha, "l1_ratio_": l1_ratio, "scores_": trials.scores}
        found |= {"best_score_": trials.usable_scores[:, ratio, k].mean()} | self._report(trials, columns)
        self._pending.fit = self._without_refit(trials, rows.n_columns)
        self._refit(rows, _at(task, l1_ratio, alpha), targets, columns)
        self.__dict__.update(found)
        return self

    def _refit(self, rows: Rows, task: Task, targets: Targets, columns: Schema) -> None:
        super()._fit_rows(rows, task, targets, columns, show_steps=False)

    def _solve(self, rows: Rows, task: Task, settings: Settings, start: Fit | None) -> Fit:
        return self._pending.fit or super()._solve(rows, task, settings, start)

    def _splits(self, rows: Observations, targets: Targets) -> list[Split]:
        """The splitter's folds, less the rows of weight 0."""
        X, groups, n_rows = self._pending.X, self._pending.groups, rows.n_rows
        y = rows.y if targets.classes is None else targets.classes[rows.y.astype(np.intp)]
        if isinstance(self.cv, list | tuple | np.ndarray) and any(map(np.isscalar, self.cv)):
            raise ValueError(
                "cv must list pairs of row numbers. For each row's fold, use PredefinedSplit(folds)."
            )
        splitter = check_cv(self.cv, rows.y, classifier=targets.classes is not None)
        counted = np.ones(n_rows, bool) if rows.weights is None else rows.weights > 0
        if self.cv is None or isinstance(self.cv, int | np.integer):
            if groups is not None:
                raise ValueError("groups needs a splitter that uses them, such as cv=GroupKFold(5).")
            kept = np.flatnonzero(counted)  # so that the folds are those of the data without the other rows
            return [(kept[train], kept[test]) for train, test in splitter.split(kept, rows.y[kept])]
        splits: list[Split] = []
        for split in splitter.split(X, rows.y if y.dtype == object else y, groups):
            train, test = (_row_numbers(part, counted) for part in split)
            if not len(train):
                raise ValueError(f"Fold {len(splits)} of cv has no training rows of positive weight.")
            splits.append((train, test))
        if not splits:
            raise ValueError("cv gave no folds. A generator of splits is used up by one fit: pass a list.")
        return splits

    def _cross_validate(self, rows: Observations, task: Task, targets: Targets, columns: Schema) -> Trials:
        settings, splits = self._settings(task), self._splits(rows, targets)
        name = self._default_scoring() if self.scoring is None else self.scoring
        scoring = Scoring(self, name, self._pending.X, rows, task, targets, columns)
        candidates = self._candidates(lambda ratio: PathSolver(rows, _at(task, ratio), settings))
        shape = (len(splits), *candidates.alphas.shape)
        trials = Trials(candidates, np.full(shape, np.nan), np.empty(shape, object), np.zeros(shape, int))
        whole = PathSolver(rows, _at(task, candidates.l1_ratios[0]), settings)
        training = training_rows(whole, splits, shape[2])
        failures: list[str] = []

        # The threads take a fold each, or else share every pass. Small folds would only contend for the
        # interpreter, and a user's scorer may not be thread-safe.
        at_once = rows.pass_cost(task.loss.n_outputs, kernels.GRADIENT) > 200_000 and not scoring.scorer
        at_once &= len(splits) >= max(thread_count() / 2, 2)

        def try_fold(fold: int, bar: Any) -> None:
            train, score = training(fold), scoring.on(splits[fold]) if len(splits[fold][1]) else None
            own = replace(
                task, penalty=task.penalty.at(self._task(targets, train.total_weight()).penalty.alpha)
            )
            for ratio, (l1_ratio, alphas) in enumerate(zip(*candidates, strict=True)):
                for places, fits in _in_batches(PathSolver(train, _at(own, l1_ratio), settings), alphas):
                    self._record(trials, (fold, ratio, places), fits, score)
                    failures.extend(s.fit.failure for s in fits if s.fit.failure and s.fit.separating is None)
                    bar.update(len(fits))

        with tqdm(
            desc=type(self).__name__, total=trials.scores.size, unit="fit", disable=not self.verbose
        ) as bar:
            folds = [partial(try_fold, fold, bar) for fold in range(len(splits))]
            if at_once:
                run_all([using_threads(1)(fold) for fold in folds])
            else:
                for fold in folds:
                    fold()
        if failures:
            message = (
                f"{len(failures)} of the {trials.scores.size} fits on folds did not converge: {failures[0]}."
            )
            warn(message, ConvergenceWarning)
        return trials

    def _record(
        self, trials: Trials, where: tuple[Any, ...], fits: list[SparseFit], score: Scorer | None
    ) -> None:
        trials.n_iter[where] = [sparse.fit.n_iter for sparse in fits]
        if score:
            trials.scores[where] = score(fits)
        if self._keeps_fits():
            trials.fits[where] = [sparse.moved_to(sparse.support) for sparse in fits]


def _at(task: Task, l1_ratio: float, alpha: float = 1.0) -> Task:
    return replace(task, penalty=replace(task.penalty, l1_ratio=float(l1_ratio)).times(alpha))


def _row_numbers(part: Any, counted: Array) -> Array:
    part = np.asarray(part)
    try:
        numbers = np.arange(len(counted))[part if len(part) else []]
    except IndexError as error:
        raise ValueError(f"cv must give pairs of arrays of row numbers: {error}") from None
    return np.sort(numbers[counted[numbers]])


def _in_batches(solver: PathSolver, alphas: Array) -> Iterator[tuple[Array, list[SparseFit]]]:
    """The fits of a path, a few at a time, with their places among the `alphas`."""
    order = np.argsort(-alphas, kind="stable")
    trace = solver.trace(alphas[order].tolist())
    size = solver.rows.n_columns * solver.task.loss.n_outputs * solver.task.n_targets
    step = 100 if size <= 1000 else 48 if solver.task.penalty.selects else min(max(2**21 // size, 1), 48)
    for first in range(0, len(order), step):
        yield order[first : first + step], list(islice(trace, step))
