"""One fit for each group of a table. The kernel settles most groups, and the usual solvers the rest."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from fastglm._kernels import kernels
from fastglm._typing import Array, Data
from fastglm.design.grouping import Grouping
from fastglm.design.observations import Observations
from fastglm.design.schema import Schema
from fastglm.exceptions import SeparationWarning, warn
from fastglm.families import NegativeBinomial
from fastglm.fitting.spec import Spec
from fastglm.fitting.steps import Result, record, solve
from fastglm.inputs.batch import refuse_other_order
from fastglm.inputs.groups import read_groups
from fastglm.inputs.targets import Labels
from fastglm.inputs.training import Training, read_training
from fastglm.model import FittedModel
from fastglm.solvers.dispatch import Task
from fastglm.solvers.dispatch import solve as usual_solver
from fastglm.solvers.groups import GroupFits, fit_small_groups
from fastglm.solvers.result import Fit

MOST_COEFFICIENTS = 2**28
MOST_NAMED = 5  # groups in a message
WARNINGS = {  # by status
    "separated": (SeparationWarning, "some outcomes are predicted perfectly, so there is no finite optimum"),
    "too small": (ConvergenceWarning, "there are fewer rows than unpenalised coefficients"),
    "not converged": (ConvergenceWarning, "the fit did not converge"),
}


def solve_groups(spec: Spec, data: Data, groups: Any) -> tuple[FittedModel, dict[str, Any]]:
    """A record of the columns and classes, which the groups share; and the attributes of `GroupModels`."""
    reading = spec.reading
    balances = isinstance(reading.y, Labels) and reading.y.class_weight == "balanced"
    training = read_training(reading._replace(y=Labels()) if balances else reading, data)
    rows = training.rows.gathered()
    refuse_other_order(data[0], groups=groups)
    labels, grouping = read_groups(groups, rows.n_rows, rows.weights)
    if balances:
        rows.weights = _balanced_weights(rows, grouping)

    task = spec.task(training.schema, training.targets._replace(total_weight=1.0))
    if (count := len(labels) * task.n_outputs * rows.n_columns) > MOST_COEFFICIENTS:
        raise ValueError(
            f"{len(labels):,} groups would have {count:,} coefficients; the limit is {MOST_COEFFICIENTS:,}."
        )
    fits = GroupFits.unsettled(len(labels), task.n_outputs, rows.n_columns)
    if spec.solver is usual_solver and not (spec.alphas or spec.standardize or training.schema.smooth_terms):
        fit_small_groups(rows, grouping, task, spec.settings, spec.is_mean, fits)

    shapes = np.zeros(len(labels)) if task.loss.estimates_shape else None
    unsettled = np.flatnonzero((fits.outcomes == kernels.UNSETTLED).any(axis=1)).tolist()
    for g in tqdm(unsettled, "fit_groups", unit="group") if spec.verbose else unsettled:
        result = _solve_alone(spec, training.on(rows.take(grouping.rows(g))), labels[g])
        fit = result.fit
        fits.coef[g], fits.intercept[g], fits.n_iter[g] = fit.coef.T, fit.intercept, fit.n_iter
        passed = kernels.UNSETTLED if fit.failure else kernels.CONVERGED
        fits.outcomes[g] = passed if fit.separating is None else kernels.SEPARATED
        if shapes is not None and isinstance(family := result.model.family, NegativeBinomial):
            shapes[g] = family.theta

    status = np.full(len(labels), "converged", "U13")
    status[(fits.outcomes == kernels.UNSETTLED).any(axis=1)] = "not converged"
    status[(fits.outcomes == kernels.SEPARATED).any(axis=1)] = "separated"
    status[_are_too_small(rows, grouping, task, training.schema)] = "too small"
    _warn_of_flags(labels, status)
    shared = record(training, spec, task, Fit(np.zeros(fits.coef.shape[1:]).T, np.zeros(task.n_outputs), 0))
    shared = replace(shared, coef=np.zeros(fits.coef.shape[1 + (task.n_outputs == 1) :]), absent=None)
    outputs = slice(None) if task.n_outputs > 1 else 0
    return shared, {
        "groups_": labels,
        "coef_": training.schema.to_user(fits.coef[:, outputs]),
        "intercept_": fits.intercept[:, outputs],
        "status_": status,
        "n_rows_": grouping.sizes,
        "n_iter_": fits.n_iter.max(axis=1),
        "log_odds_threshold_": float(spec.threshold),
    } | ({} if shapes is None else {"theta_": shapes})


def _balanced_weights(rows: Observations, grouping: Grouping) -> Array:
    """Within each group, every class that occurs gets the same total."""
    members, groups = grouping.members()
    weights = rows.weight_of_each().copy()
    n_classes = int(rows.y.max()) + 1
    cells = groups * n_classes + rows.y[members].astype(np.intp)
    totals = np.bincount(cells, weights[members], (groups[-1] + 1) * n_classes).reshape(-1, n_classes)
    weights[members] *= (totals.sum(axis=1) / np.count_nonzero(totals, axis=1))[groups] / totals.flat[cells]
    return weights


def _solve_alone(spec: Spec, training: Training, label: Any) -> Result:
    try:
        with warnings.catch_warnings():
            for category in SeparationWarning, ConvergenceWarning:  # one warning will name all such groups
                warnings.simplefilter("ignore", category)
            return solve(training, replace(spec, verbose=False))
    except ValueError as error:
        raise ValueError(f"In group {np.asarray(label).tolist()!r}: {error}") from None


def _are_too_small(rows: Observations, grouping: Grouping, task: Task, schema: Schema) -> Array:
    """Whether each group has fewer rows than unpenalised coefficients, but for the levels that it lacks."""
    design, sizes = rows.design, grouping.sizes
    is_free = task.penalty.alpha * task.penalty.factor_of_each(design.n_columns) == 0
    is_free &= ~schema.is_smooth  # such terms have a penalty of their own
    counts = np.full(len(sizes), task.fit_intercept + np.count_nonzero(is_free[: design.n_dense]))
    free_sparse = np.flatnonzero(is_free[design.n_dense :])
    if len(free_sparse) and (is_doubtful := sizes < counts + len(free_sparse)).any():
        members, groups = grouping.members()
        members, groups = members[is_doubtful[groups]], groups[is_doubtful[groups]]
        places, columns = design.csr[members][:, free_sparse].nonzero()
        used = np.unique(groups[places] * len(free_sparse) + columns)
        counts += np.bincount(used // len(free_sparse), minlength=len(sizes))
    return sizes < counts


def _warn_of_flags(labels: Array, status: Array) -> None:
    for name, (category, cause) in WARNINGS.items():
        if len(flagged := labels[status == name]):
            named = ", ".join(map(repr, flagged[:MOST_NAMED].tolist()))
            named += ", ..." * (len(flagged) > MOST_NAMED)
            message = f"In {len(flagged):,} of {len(labels):,} groups ({named}), {cause}. See status_."
            warn(message + " A penalty helps." * (name != "not converged"), category)
