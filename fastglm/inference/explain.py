"""From a fitted model and its training data, which it does not keep, to what every table starts from."""

from typing import Any

import numpy as np

from fastglm._typing import Data
from fastglm.design.observations import Observations, Rows
from fastglm.design.schema import Recipe
from fastglm.inference.absorbed import AbsorbedAnalysis
from fastglm.inference.analysis import Analysis, Options
from fastglm.inference.fitted import Fitted
from fastglm.inference.information import information
from fastglm.inputs.batch import refuse_other_order
from fastglm.inputs.dask import Partitions
from fastglm.inputs.tables import NamingBadValues, is_dask
from fastglm.inputs.targets import Labels, Numbers
from fastglm.inputs.training import Reading, Training, read_training, survey_training
from fastglm.model import FittedModel
from fastglm.solvers.dispatch import Task, one_target

SAME_WEIGHT = 1e-9  # the relative rounding of a total weight
SAME_DATA = "Pass the same X, y, sample_weight and offset as to fit."
NOT_FINITE = f"The loss is not finite on these rows. {SAME_DATA}"


def training_of(model: FittedModel, data: Data, groups: Any = None) -> Training:
    """The rows as the fit saw them. Batches carry their `groups` along."""
    assert model.optimum
    refuse_other_order(X := data[0], groups=groups)
    numbers = Numbers(model.family, several=model.loss.is_least_squares)
    kind = numbers if model.classes is None else Labels(model.optimum.class_weight)
    reading = Reading(model.name, kind, Recipe(model.schema.categories), known=model.schema)
    source = Partitions(data, groups) if is_dask(X) else None
    training = survey_training(reading, source) if source else read_training(reading, data)
    classes = training.targets.classes
    has_classes = classes is None or np.array_equal(classes, np.asarray(model.classes))
    if training.targets.n_outputs != model.n_outputs or not has_classes:
        raise ValueError(f"y has other classes or columns than the training data. {SAME_DATA}")
    return training


def has_summary(model: FittedModel) -> bool:
    """Whether the fit is one that standard errors can describe."""
    # `positive=True` chooses among all the columns. Under softmax, a bound holds no contrast of classes.
    bounds, is_softmax = model.penalty.bounds, model.loss.n_outputs > 1
    is_chosen = bounds and (bounds.is_uniform or (is_softmax and bounds.holds(model.design_coef()).any()))
    return model.optimum is not None and model.penalty.is_ridge and not is_chosen


def analyse(model: FittedModel, data: Data, options: Options) -> Analysis:
    """Of the training data, for which the coefficients must be the optimum."""
    training = training_of(model, data, options.groups)
    if (analysis := analyse_unchecked(model, training, options)).is_at_optimum():
        return analysis
    if options.reuses_root and analysis.optimum.slope_root is not None:  # that test is stricter than need be
        analysis = analyse_unchecked(model, training, options._replace(reuses_root=False))
        if analysis.is_at_optimum():
            return analysis
    if not (analysis.optimum.converged or analysis.is_separated):
        raise ValueError(
            "The fit did not converge, and standard errors hold at the optimum only. Raise max_iter."
        )
    raise ValueError(
        "The coefficients are not the optimum for these rows, so they are not the training data, or "
        f"the fit had too large a tol. {SAME_DATA}"
    )


def analyse_unchecked(model: FittedModel, training: Training, options: Options) -> Analysis:
    """Without asking whether the coefficients are the optimum for this y."""
    rows, optimum, weight_type = training.rows, model.optimum, options.weight_type
    if not (optimum and has_summary(model)):
        raise ValueError(
            "An L1, Lp or group penalty, positive=True, or a bound that binds under softmax, chooses or "
            "bends the coefficients, so standard errors, p-values and leverage would mislead. Choose the "
            "columns on one part of the rows, and fit them with no penalty on the rest; or use a ridge "
            "penalty or BayesianRidge."
        )
    if not abs((weight := rows.total_weight()) - optimum.total_weight) <= SAME_WEIGHT * weight:
        raise ValueError(
            f"These are not the training data: those had {optimum.total_weight:,.10g} rows by weight, and "
            f"these have {weight:,.10g}. {SAME_DATA}"
        )
    options = options.checked()._replace(target=(k := target_index(model, options.target)))
    are_precisions = _cannot_be_counts(model, rows) if weight_type is None else weight_type == "precision"
    fitted = of_target(model, rows, k, are_precisions)
    task = Task(model.loss, model.penalty, model.fit_intercept, model.n_targets, model.one_vs_rest)
    rows = one_target(rows, task, k)[0] if task.n_targets > 1 else rows.map(_flat)
    with NamingBadValues(model.schema, rows, NOT_FINITE):
        if options.absorbed:
            return AbsorbedAnalysis.of(model, rows, fitted, options, training.has_weights)
        return Analysis(model, rows, fitted, information(rows, fitted), options, training.has_weights)


def _cannot_be_counts(model: FittedModel, rows: Rows) -> bool:
    """Whether some weight is a fraction, or is the number of trials behind a proportion."""
    has_trials = model.family.bounds == (0, 1) and model.classes is None

    def of_block(block: Observations) -> bool:
        if (weights := block.weights) is None:
            return False
        return bool((weights != np.floor(weights)).any() or (has_trials and (weights * (block.y % 1)).any()))

    return rows.fold(of_block, max)


def target_index(model: FittedModel, target: Any) -> int:
    if target is None and model.n_targets == 1:
        return 0
    choices = np.asarray(model.classes if model.one_vs_rest else range(model.n_targets)).tolist()
    if np.ndim(target) or target not in choices:
        raise ValueError(
            f"{model.name} fitted one model for each of the targets {choices}. Choose one with "
            f"target=, not {target!r}."
        )
    return choices.index(target)


def of_target(model: FittedModel, rows: Rows, k: int, precision_weights: bool = False) -> Fitted:
    """The part of a model that predicts target k."""
    if len(coef := model.design_coef()) != rows.n_columns:
        raise ValueError("The shape of coef_ does not fit the columns of X.")
    outputs, alphas = slice(k, k + model.loss.n_outputs), model.optimum and model.optimum.alphas
    quadratic = (model.penalty.at(alphas[k]) if alphas else model.penalty).quadratic(rows.n_columns)
    bounds = model.penalty.bounds
    held = np.flatnonzero(bounds.holds(coef[:, k])) if bounds else np.arange(0)
    return Fitted(
        model.loss,
        np.ascontiguousarray(coef[:, outputs]),
        (np.zeros(coef.shape[1]) + model.intercept)[outputs],
        quadratic,
        model.fit_intercept,
        rows.centre() if model.fit_intercept else np.zeros(rows.n_columns),
        precision_weights,
        held=held if len(held) else None,
    )


def _flat(block: Observations) -> Observations:
    return block if block.y.ndim == 1 else block.with_targets(block.y.ravel(), block.offset)
