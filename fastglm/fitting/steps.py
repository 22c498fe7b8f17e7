"""The steps of a batch fit: open the data, give smooth terms their penalty by REML, solve, and record."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastglm._typing import Array, Data
from fastglm.design.batches import Source
from fastglm.design.formula.product import Product
from fastglm.design.observations import Observations
from fastglm.design.schema import Categorical, Schema
from fastglm.exceptions import SeparationWarning, listing, warn
from fastglm.fitting.progress import counting_rows, progress
from fastglm.fitting.spec import Spec
from fastglm.inputs.dask import Partitions
from fastglm.inputs.tables import NamingBadValues, is_dask
from fastglm.inputs.targets import Labels
from fastglm.inputs.training import Training, read_training, survey_training
from fastglm.inputs.underflow import find_underflow
from fastglm.model import FittedModel, Optimum
from fastglm.solvers.dispatch import Task, solve_each
from fastglm.solvers.reml.strengths import Strengths, choose_strengths
from fastglm.solvers.reml.working import degrees_of_freedom
from fastglm.solvers.result import Fit

# The spread of an offset under the log link: exposures that differ by a factor of 1e13, and of nearly 1e308.
WIDEST_USUAL_OFFSET, WIDEST_OFFSET = 30, 700
OFFSETS_SEEN = 10_000  # of rows that come in batches
MANY_LEVELS = 200  # from which a factor is kept out of the dense Gram matrix


class Result(NamedTuple):
    """A fitted model, with what the solver was asked and what it answered."""

    model: FittedModel
    training: Training
    task: Task
    fit: Fit
    edf: dict[str, float] | None = None  # by term, of a model that has smooth ones


def opened(spec: Spec, data: Data) -> AbstractContextManager[Training]:
    """The training data, in memory or in Dask."""
    if is_dask(data[0]):
        return surveyed(spec, Partitions(data))
    return nullcontext(_with_sound_offset(read_training(spec.reading, data).dense_if_full(), spec))


@contextmanager
def surveyed(spec: Spec, source: Source) -> Iterator[Training]:
    """The training data of a source. Within this context, `verbose` shows its passes in place of steps."""
    wants_sums = spec.loss.is_least_squares and not spec.by_descent
    with counting_rows(spec.reading.name, source) if spec.verbose else nullcontext():
        spec.verbose = False
        training = survey_training(spec.reading, source, spec.weakest_ridge if wants_sums else None)
        yield _with_sound_offset(training, spec)


def _with_sound_offset(training: Training, spec: Spec) -> Training:
    """The training data, with a warning or an error if its offset looks like an exposure, not its log."""
    if not ((training.has_offset or training.schema.offset) and spec.loss.is_multiplicative):
        return training
    rows = training.rows if isinstance(training.rows, Observations) else training.rows.sample(OFFSETS_SEEN)
    if rows.offset is None:
        return training
    offset = rows.offset if rows.weights is None else rows.offset[rows.weights > 0]
    low, high = offset.min(), offset.max()
    if low >= 0 and high - low > WIDEST_USUAL_OFFSET:
        message = (
            f"The offset runs from {low:.3g} to {high:.3g}, which under the log link multiplies the means by "
            f"exp({low:.3g}) to exp({high:.3g}). If it is an exposure, give its logarithm."
        )
        if high - low > WIDEST_OFFSET:
            raise ValueError(message)
        warn(message)
    return training


def solve(
    training: Training, spec: Spec, last: FittedModel | None = None, *, is_partial: bool = False
) -> Result:
    """The optimum, from the `last` fit if that suits. With `is_partial`, more rows may follow."""
    rows, schema, settings = training.rows, training.schema, spec.settings
    task = spec.task_on(training)
    start = _warm_start(last, training) if last else None
    showing = progress(spec.reading.name, settings) if spec.verbose else nullcontext()
    with NamingBadValues(schema, rows), showing:
        task, strengths = with_strengths(training, task)
        start = strengths.fit if strengths else start
        if spec.alphas:
            fit = solve_each(rows, task, settings, start, spec.alphas)
        else:
            fit = spec.solver(rows, task, settings, start)
    result = conclude(training, spec, task, fit, is_partial=is_partial)
    return result._replace(edf=freedom_by_term(training, task, strengths, fit)) if strengths else result


def _warm_start(last: FittedModel, training: Training) -> Fit | None:
    """The last fit, if it has the same columns and classes and was not separated."""
    schema, targets = training.schema, training.targets
    has_classes = targets.classes is None or np.array_equal(targets.classes, np.asarray(last.classes))
    if not (last.optimum and last.optimum.separating is None and last.schema == schema and has_classes):
        return None
    if (coef := last.design_coef()).shape != (schema.width, targets.n_outputs):
        return None
    return Fit(coef, np.zeros(targets.n_outputs) + last.intercept, 0)


def conclude(training: Training, spec: Spec, task: Task, fit: Fit, *, is_partial: bool = False) -> Result:
    """The result of a fit, with a warning if that is no optimum."""
    if cause := find_underflow(training.rows, task, fit.coef, training.schema):
        if not is_partial:  # else later rows may be larger
            raise ValueError(cause)
        fit.failure = cause.rstrip(".")
    if fit.rounded is not None:
        names = listing(list(map(repr, training.schema.design_names()[fit.rounded])))
        warn(
            f"The columns {names} differ from a sum of earlier ones only by rounding, as high raw powers of "
            "a year do, so they add nothing to the fit. Centre the numbers before taking powers."
        )
    if fit.separating is not None:
        if len(fit.separating) or training.targets.classes is None:  # the reader has warned of a single class
            warn_of_separation(fit.separating, training.schema)
    elif fit.failure and spec.settings.tol:
        warn(f"{spec.reading.name} did not converge: {fit.failure}.", ConvergenceWarning)
    return Result(record(training, spec, task, fit), training, task, fit)


def record(training: Training, spec: Spec, task: Task, fit: Fit) -> FittedModel:
    """The model that a fit describes, with scikit-learn's shapes for the coefficients."""
    targets, y, loss = training.targets, spec.reading.y, fit.loss or task.loss
    coef, has_classes = training.schema.to_user(fit.coef.T), targets.classes is not None
    optimum = Optimum(
        total_weight=targets.total_weight,
        converged=not fit.failure and fit.separating is None,
        separating=fit.separating,
        tol=spec.settings.tol,
        class_weight=y.class_weight if isinstance(y, Labels) else None,
        alphas=spec.alphas,
        estimates_shape=fit.loss is not None,
        slope_root=fit.slope_root,
        rank=fit.rank,
    )
    return FittedModel(
        spec.reading.name,
        training.schema,
        loss.family,
        loss.link,
        task.penalty,
        coef if has_classes or len(coef) > 1 or (targets.shape and spec.keeps_target_axis) else coef[0],
        fit.intercept if has_classes or targets.shape else fit.intercept[0],
        targets.classes,
        task.fit_intercept,
        training.has_offset,
        optimum,
        None if training.has_offset else targets.absent,  # an offset has columns for the others alone
    )


def warn_of_separation(separating: Array, schema: Schema) -> None:
    message = "Every y lies at one end of its range, so the intercept has no finite optimum."
    if len(separating):
        names = listing(list(map(repr, schema.design_names()[separating])))
        message = (
            f"Some outcomes are predicted perfectly (separation), so the coefficients of {names} have "
            "no finite optimum. Add a penalty, merge rare levels, or drop these columns."
        )
    warn(message, SeparationWarning)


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
    names = schema.group_names()  # a term may have no columns
    return dict(zip(names, np.bincount(schema.groups, by_column, len(names)).tolist(), strict=True))


def _large_factor(schema: Schema) -> range | None:
    factors = [
        range(place[0], place[-1] + 1)
        for term, place in zip(schema.terms, schema.places, strict=True)
        if len(place) >= MANY_LEVELS
        and (term.is_factor if isinstance(term, Product) else isinstance(term, Categorical))
    ]
    return max(factors, key=len, default=None)
