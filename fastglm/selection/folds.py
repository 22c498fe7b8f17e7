"""Training and test rows as views of the data, and the losses of fits on rows that they have not seen."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.model_selection import KFold, check_cv

from fastglm._kernels import kernels
from fastglm._typing import Array, Table
from fastglm.design.observations import Observations
from fastglm.design.subsets import selector
from fastglm.inputs.training import Training
from fastglm.solvers.costs import FEW_COLUMNS
from fastglm.solvers.path import PathSolver
from fastglm.solvers.proximal.problem import PathPoint, predictors
from fastglm.solvers.proximal.summed_rows import SummedRows

MOST_SUMMED_FOLDS, MOST_GRAM_ENTRIES = 50, 2**24  # of the folds whose Gram matrices are kept, and in all
PREDICTORS_AT_ONCE, FEWEST_ROWS = 2**19, 64
SEED = 0  # of shuffled folds, so that a fit can be repeated
Split = tuple[Array, Array]  # the numbers of the training rows, and of the test rows


def make_splits(cv: Any, training: Training, X: Table, groups: Any, shuffle: bool) -> list[Split]:
    """The splitter's folds, less the rows of weight 0. With `shuffle`, a count gives shuffled ones."""
    rows, classes = training.rows.gathered(), training.targets.classes
    y = rows.y if classes is None else classes[rows.y.astype(np.intp)]
    if isinstance(cv, list | tuple | np.ndarray) and any(map(np.isscalar, cv)):
        raise ValueError(
            "cv must list pairs of row numbers. For each row's fold, use PredefinedSplit(folds)."
        )
    splitter = check_cv(cv, rows.y, classifier=classes is not None)
    counted = rows.weight_of_each() > 0
    if cv is None or isinstance(cv, int | np.integer):
        if groups is not None:
            raise ValueError("groups needs a splitter that uses them, such as cv=GroupKFold(5).")
        if shuffle:
            splitter = KFold(splitter.n_splits, shuffle=True, random_state=SEED)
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


def _row_numbers(part: Any, counted: Array) -> Array:
    part = np.asarray(part)
    try:
        numbers = np.arange(len(counted))[part if len(part) else []]
    except IndexError as error:
        raise ValueError(f"cv must give pairs of arrays of row numbers: {error}") from None
    return np.sort(numbers[counted[numbers]])


def training_rows(whole: PathSolver, splits: list[Split], n_fits: int) -> Callable[[int], Observations]:
    """The function from a split's number to its training rows.

    In k-fold least squares, those are the other splits' test rows, so one pass sums every Gram matrix.
    """
    rows, size = whole.rows.gathered(), 1 + whole.rows.n_columns
    is_least_squares = whole.task.loss.is_least_squares and whole.task.n_targets == 1
    has_room = len(splits) <= MOST_SUMMED_FOLDS and len(splits) * size**2 <= MOST_GRAM_ENTRIES
    is_shared = is_least_squares and has_room and whole.problem.takes_all(n_fits * len(splits))
    if not (is_shared and _is_k_fold(splits, rows.n_rows)):
        return lambda k: rows.take(splits[k][0])
    problem = whole.problem.smooth_part(whole.problem.everything)
    theta = problem.null_start()
    parts = [rows.take(test).evaluator(problem.spec)(theta, kernels.GRAM) for _, test in splits]

    def summed(k: int) -> Observations:
        with np.errstate(all="ignore"):  # the solver judges sums that are not finite
            sums = np.sum(parts[:k] + parts[k + 1 :], axis=0)
        return SummedRows(rows.take(splits[k][0]), problem.spec.centre, theta, sums)

    return summed


def _is_k_fold(splits: list[Split], n_rows: int) -> bool:
    tested = np.bincount(np.concatenate([test for _, test in splits]), minlength=n_rows)
    covered = (np.bincount(np.concatenate(split), minlength=n_rows) for split in splits)
    return all(np.array_equal(counts, tested) for counts in covered)


def held_out_predictors(test: Observations, fits: list[PathPoint]) -> Iterator[tuple[Observations, Array]]:
    """A few thousand test rows at a time, with their predictors by row, fit and output."""
    columns = fits[0].columns
    if len(columns) > FEW_COLUMNS or any(point.columns is not columns for point in fits):
        used = np.zeros(test.n_columns, bool)
        for point in fits:
            used[point.support] = True
        columns = np.flatnonzero(used | (used.mean() > 0.5))
        fits = [point.moved_to(columns) for point in fits]
    if len(columns) < test.n_columns:
        test = selector(columns)(test)
    step = max(PREDICTORS_AT_ONCE // (len(fits) * len(fits[0].fit.intercept)), FEWEST_ROWS)
    for first in range(0, test.n_rows, step):
        some = test.take(np.arange(first, min(first + step, test.n_rows)))
        yield some, predictors(some, fits)
