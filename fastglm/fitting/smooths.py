"""The step before a fit or a path of a model with s() or re(): REML gives those terms their penalty."""

from dataclasses import replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastglm.design.formula.product import Product
from fastglm.design.schema import Categorical, Schema
from fastglm.exceptions import warn
from fastglm.inputs.training import Training
from fastglm.penalties import Bounds, Regularizer
from fastglm.solvers.dispatch import Task
from fastglm.solvers.reml.strengths import Strengths, choose_strengths
from fastglm.solvers.reml.working import degrees_of_freedom
from fastglm.solvers.result import Fit

MANY_LEVELS = 200  # from which a factor is kept out of the dense Gram matrix


def sparing_smooths(penalty: Regularizer, schema: Schema) -> Regularizer:
    """The user's penalty and bounds on the other terms alone. A smooth's coefficients mean nothing apart."""
    is_smooth, bounds = schema.is_smooth, penalty.bounds
    if bounds:
        bounds = Bounds(np.where(is_smooth, -np.inf, bounds.lower), np.where(is_smooth, np.inf, bounds.upper))
    return replace(penalty, factors=penalty.factor_of_each(schema.width) * ~is_smooth, bounds=bounds)


def with_strengths(training: Training, task: Task) -> tuple[Task, Strengths | None]:
    """The task under the penalty of its smooth terms, if it has any."""
    schema = training.schema
    if not schema.smooth_terms:
        return task, None
    if task.n_targets > 1:
        schema.refuse_smooth_terms("a fit of several targets, or of one class against the rest")
    smooths = [
        (place[0] + columns, root)
        for term, place in zip(schema.terms, schema.places, strict=True)
        if isinstance(term, Product)
        for columns, root in term.penalised()
    ]
    found = choose_strengths(training.rows, task, smooths, _large_factor(schema))
    if not found.is_settled:
        warn("REML did not converge: the strengths of the smooth terms did not settle.", ConvergenceWarning)
    return replace(task, penalty=replace(task.penalty, fixed=found.penalty)), found


def freedom_by_term(training: Training, task: Task, found: Strengths, fit: Fit) -> dict[str, float]:
    """The effective degrees of freedom of each term."""
    schema, by_column = training.schema, found.degrees_of_freedom
    if task.penalty.alpha or task.penalty.bounds:  # which REML has left out
        by_column = degrees_of_freedom(training.rows, task, fit, _large_factor(schema))
    return dict(zip(schema.group_names(), np.bincount(schema.groups, by_column).tolist(), strict=True))


def _large_factor(schema: Schema) -> range | None:
    factors = [
        range(place[0], place[-1] + 1)
        for term, place in zip(schema.terms, schema.places, strict=True)
        if len(place) >= MANY_LEVELS
        and (term.is_factor if isinstance(term, Product) else isinstance(term, Categorical))
    ]
    return max(factors, key=len, default=None)
