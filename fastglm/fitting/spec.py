"""What an estimator's parameters ask for, checked before any data is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastglm._typing import Array
from fastglm.design.formula.monotone import monotone_signs
from fastglm.design.formula.recipe import FormulaRecipe
from fastglm.design.moments import standard_deviations
from fastglm.design.observations import Rows
from fastglm.design.schema import Schema
from fastglm.families import Loss, Softmax
from fastglm.fitting.parameters import by_design_column
from fastglm.inputs.training import Reading, Targets, Training
from fastglm.penalties import Bounds, Regularizer
from fastglm.solvers.dispatch import Task, solve
from fastglm.solvers.result import Fit, Settings


@dataclass(slots=True)
class Spec:
    """A model to fit. `task` completes it with what only the data can tell."""

    reading: Reading
    loss: Loss
    penalty: Regularizer
    penalty_factor: Any  # as the user gave it
    fit_intercept: bool
    settings: Settings
    verbose: bool
    bounds: Any = None  # as the user gave them
    standardize: bool = False
    is_mean: bool = False  # whether the penalty stands beside the mean of the loss, and not its sum
    alphas: list[float] | None = None  # where each target has a strength of its own
    least_share: float = 1.0  # the weakest multiple of the penalty that will be solved for
    keeps_target_axis: bool = False  # whether `coef_` has a row even for a y of one column
    one_vs_rest: bool = False  # for more than two classes; else softmax
    threshold: float = 0.0  # of the log-odds, above which the second of two classes is predicted
    by_descent: bool = False
    learning_rate: float | None = None
    solver: Callable[[Rows, Task, Settings, Fit | None], Fit] = solve

    def task(self, schema: Schema, targets: Targets) -> Task:
        """The problem on the summed loss and the design's columns."""
        penalty = self.penalty.times(targets.total_weight) if self.is_mean else self.penalty
        penalty = by_design_column(penalty, self.penalty_factor, self.bounds, schema)
        if self.solver is not solve:
            schema.refuse_smooth_terms(self.reading.name)
        if schema.smooth_terms:
            penalty = _sparing_smooths(penalty, schema)
        if isinstance(recipe := self.reading.recipe, FormulaRecipe) and recipe.trends:
            signs = monotone_signs(schema, recipe.trends)
            penalty = penalty.within(Bounds(np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)))
        count = targets.n_outputs
        task = Task(self.loss, penalty, self.fit_intercept, count, False, self.by_descent, self.learning_rate)
        if self.alphas and len(self.alphas) != count:
            raise ValueError(f"alpha has {len(self.alphas)} values, but y has {count} targets.")
        if targets.classes is None or count == 1:
            return task
        if self.threshold:
            raise ValueError(f"threshold applies to two classes, but y has {count}.")
        if self.one_vs_rest:
            return replace(task, one_vs_rest=True)
        return replace(task, loss=Loss(Softmax(count), "logit"), n_targets=1)

    def task_on(self, training: Training) -> Task:
        """`task`, with the scales of these rows if the columns are to be standardised."""
        task = self.task(training.schema, training.targets)
        if self.standardize and task.penalty.alpha:
            task.penalty = replace(task.penalty, scales=standard_deviations(training.rows))
        return task

    def times(self, alpha: float) -> Self:
        """The same model under a multiple of the penalty."""
        return replace(self, penalty=self.penalty.times(alpha))

    def weakest_ridge(self, schema: Schema, targets: Targets) -> Array | float:
        """The least that the penalty adds to the diagonal of the Gram matrix."""
        return self.times(0 if self.standardize else self.least_share).task(schema, targets).penalty.ridge


def _sparing_smooths(penalty: Regularizer, schema: Schema) -> Regularizer:
    """The user's penalty and bounds on the other terms alone. A smooth's coefficients mean nothing apart."""
    is_smooth, bounds = schema.is_smooth, penalty.bounds
    if bounds:
        bounds = Bounds(np.where(is_smooth, -np.inf, bounds.lower), np.where(is_smooth, np.inf, bounds.upper))
    return replace(penalty, factors=penalty.factor_of_each(schema.width) * ~is_smooth, bounds=bounds)
