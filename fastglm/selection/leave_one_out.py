"""Choosing the strength of a ridge by the exact error that each row would have if it were left out."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer

from fastglm._typing import Array
from fastglm.fitting.spec import Spec
from fastglm.fitting.steps import Result, conclude, solve
from fastglm.inputs.training import Training
from fastglm.selection.scoring import DEVIANCE, SQUARED_ERROR, Predicted, weight_option
from fastglm.solvers.least_squares.leave_one_out import leave_one_out
from fastglm.solvers.problem import Problem


class LeaveOneOut:
    """The errors by row, target and alpha. Alphas are multiples of the spec's penalty."""

    def __init__(self, training: Training, spec: Spec, alphas: Array, scoring: Any) -> None:
        rows, task = training.rows.gathered(), spec.task_on(training)
        self.training, self.spec, self.alphas, self.scoring = training, spec, alphas, scoring
        self.rows, self.kept = rows.counted(), np.flatnonzero(rows.weight_of_each())
        if len(self.kept) < 2:
            raise ValueError("Leave-one-out needs two rows or more, but there is one sample.")
        if not alphas.all():
            raise ValueError("For leave-one-out, alphas must be above 0. Pass cv=5 to try 0.")
        problem = Problem.of(self.rows, task.loss, task.penalty.ridge, task.fit_intercept, task.n_targets)
        self.errors, self.squares, self.fit_at = leave_one_out(problem, self.rows, alphas)

    def choose(self, rule: str, apart: bool) -> tuple[Array, list[int]]:
        """The scores by alpha and the place of the choice: for all the targets, or for each `apart`."""
        if rule == "1se" and self.scoring is not None:
            raise ValueError("With leave-one-out, rule='1se' needs a score for each row: leave scoring=None.")
        groups = (slice(k, k + 1) for k in range(len(self.squares))) if apart else [slice(None)]
        if self.scoring is None:
            scores = -(self.squares if apart else self.squares.mean(axis=0, keepdims=True)) / len(self.kept)
        else:
            scores = np.array([self._scores(targets) for targets in groups])
        if not np.isfinite(scores).any(axis=1).all():
            raise ValueError(
                "No alpha has a finite leave-one-out score: some row decides a coefficient alone."
            )
        best = np.fmax(scores, -np.inf).argmax(axis=1).tolist()
        return scores, best if rule == "best" else list(map(self._within_one_error, scores, best, groups))

    def _scores(self, targets: slice) -> Array:
        rows, errors = self.rows, self.errors()[:, targets]
        scorer = get_scorer(SQUARED_ERROR if self.scoring == DEVIANCE else self.scoring)
        y = rows.y.reshape(len(errors), -1)[:, targets]
        options, shape = weight_option(scorer, rows.weights), y.shape[: 1 + (y.shape[1] > 1)]
        predictions = ((y - errors[..., k]).reshape(shape) for k in range(errors.shape[2]))
        return np.array([scorer(Predicted(), own, y.reshape(shape), **options) for own in predictions])

    def _within_one_error(self, scores: Array, best: int, targets: slice) -> int:
        squares = (self.errors()[:, targets, best] ** 2).mean(axis=1) * self.rows.weight_of_each()
        error = squares.std(ddof=1) / len(squares) ** 0.5
        return int(np.argmax(np.where(scores >= scores[best] - error, self.alphas, -1)))

    def by_row(self) -> Array:
        """Each row's weighted squared error, or with a `scoring`, its prediction."""
        errors, n_rows = self.errors(), self.training.rows.n_rows
        results = np.full((n_rows, *errors.shape[1:]), 0.0 if self.scoring is None else np.nan)
        y, weights = self.rows.y.reshape(*errors.shape[:2], 1), self.rows.weight_of_each()[:, None, None]
        results[self.kept] = errors**2 * weights if self.scoring is None else y - errors
        return results.reshape(n_rows, *self.training.targets.shape, -1)

    def refit(self, best: list[int]) -> Result:
        """The fit of all the rows, from the factorisation in hand if that can give it."""
        training, chosen = self.training, self.alphas[best].tolist()
        spec = replace(self.spec.times(max(chosen)), alphas=chosen if len(chosen) > 1 else None)
        if fit := self.fit_at(np.resize(best, len(self.squares))):
            fit.route = "leave-one-out"
            return conclude(training, spec, spec.task_on(training), fit)
        return solve(training, spec)
