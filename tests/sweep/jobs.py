"""The ways to hand a case to fastglm. Each returns the optima that fastglm then claims."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import fastglm as fg
from sweep import smooths
from sweep.cases import Case, take
from sweep.checker.losses import Loss

N_ALPHAS, N_FOLDS, N_TARGETS = 12, 3, 20
FAR_VALUE = 1e20  # as in a table of physical constants


class Claim(NamedTuple):
    case: Case
    coef: np.ndarray
    intercept: np.ndarray
    converged: bool


class WrongAnswerError(Exception):
    """Something besides the coefficients is wrong."""


def estimator(case):
    if case.loss.family == "softmax":
        return fg.LogisticRegression(**case.options | {"alpha": case.options["alpha"] * case.total_weight})
    return fg.GLM(case.family, case.loss.link, **case.options)


def _claim(case, model):
    return Claim(case, model.coef_, model.intercept_, model.converged_)


def _but_alpha(case):
    return {name: value for name, value in case.options.items() if name != "alpha"}


def fit(case):
    return [_claim(case, estimator(case).fit(case.table, case.y, case.weights, case.offset))]


def batches(case):
    cuts = (np.array([0, 0.001, 0.001, 0.2, 0.25, 0.9, 1]) * len(case.y)).astype(int)
    parts = case.table, case.y, case.weights, case.offset
    pieces = [tuple(take(part, slice(*cut)) for part in parts) for cut in pairwise(cuts)]
    return [_claim(case, estimator(case).fit_batches(lambda: pieces))]


def path(case):
    options = _but_alpha(case) | ({} if case.loss.family == "softmax" else {"link": case.loss.link})
    options |= {"sample_weight": case.weights, "offset": case.offset}
    found = fg.regularization_path(case.table, case.y, case.family, alphas=N_ALPHAS, **options)
    return [
        Claim(case.having(alpha=found.alphas[k]), found.coef(k), found.intercepts[k], found.converged[k])
        for k in (0, 1, N_ALPHAS // 2, N_ALPHAS - 1)
    ]


def cross_validation(case):
    """The final fit. The choice must be the best score, and that must be what separate fits would score."""
    if case.loss.family == "softmax":
        options = _but_alpha(case)
        model = fg.LogisticRegressionCV(l1_ratios=[options.pop("l1_ratio", 0)], alphas=5, **options)
        unit = case.total_weight  # its alpha is on the sum of the losses
    else:
        model, unit = fg.GLMCV(case.family, case.loss.link, alphas=N_ALPHAS, **_but_alpha(case)), 1
    rows = np.arange(len(case.y))
    splits = [(rows[rows % N_FOLDS != k], rows[rows % N_FOLDS == k]) for k in range(N_FOLDS)]
    try:
        model.set_params(cv=splits).fit(case.table, case.y, case.weights, case.offset)
    except ValueError as error:
        has_range = case.loss.has_edge or (case.loss.link in ("identity", "inverse") and case.loss.shape)
        has_far_rows = "far_rows" in case.tags.get("traits", ()) or abs(case.matrix()).max() > FAR_VALUE
        may_overflow = case.loss.link == "log" and has_far_rows
        if (has_range or may_overflow) and "No penalty has a finite score" in str(error):
            return []  # a held-out mean lies outside its range at every alpha, so no score can choose
        raise

    scores, chosen = model.scores_[:, 0], np.flatnonzero(model.alphas_ == model.alpha_)[0]
    if np.nanmean(scores[:, chosen]) < np.nanmax(np.nanmean(scores, axis=0)):
        raise WrongAnswerError("alpha_ does not have the best mean score")
    final = case.having(alpha=model.alpha_ / unit)
    if _has_one_answer(final):
        expected = _held_out_score(final, *splits[0])
        if np.isfinite(expected) and not np.isclose(scores[0, chosen], expected, 1e-2, 1e-9 * case.y.var()):
            raise WrongAnswerError(f"fold 0 scores {scores[0, chosen]:.6g}, but alone {expected:.6g}")
    return [_claim(final, model)]


def _has_one_answer(case):
    """Whether the optimum on a fold settles the predictions for its held-out rows."""
    is_strictly_penalised = case.options.get("l1_ratio", 1) < 1 and "penalty_factor" not in case.options
    has_every_column = not case.factors and len(case.y) > 10 * case.table.shape[1]
    is_plain_lasso = case.options.get("l1_ratio") == 1 and has_every_column
    is_one_output = case.loss.family != "softmax"
    return case.loss.is_convex and is_one_output and (is_strictly_penalised or is_plain_lasso)


def _held_out_score(case, train, test):
    """Minus the mean deviance, by the checker's losses."""
    training = case.on(train)
    model = estimator(case).fit(case.matrix(), case.y, training.weights, case.offset)
    if not model.converged_:  # such as a fold with one outcome alone, which has no optimum
        return np.nan
    held_out = case.on(test).having(alpha=1e-300)
    with np.errstate(all="ignore"):
        return -2 * held_out.objective().at(model.coef_, model.intercept_).value / held_out.total_weight


def groups(case):
    """A few uneven groups, whose rows are mixed."""
    rng = np.random.default_rng(len(case.y))
    labels = rng.choice(4, len(case.y), p=[0.6, 0.25, 0.1, 0.05])
    model = estimator(case)
    found = fg.fit_groups(model, case.table, case.y, labels, case.weights, case.offset)
    claims = []
    for k, label in enumerate(found.groups_):
        own = case.on(np.flatnonzero(labels == label))
        if case.loss.family == "softmax":  # its alpha is on the sum of the losses
            own = own.having(alpha=model.alpha / own.total_weight)
        if found.status_[k] != "too small":
            claims.append(Claim(own, found.coef_[k], found.intercept_[k], found.converged_[k]))
    return claims


def targets(case):
    """Least squares of many targets, whatever the case's own loss. The first is y, and the rest add noise."""
    options = {name: value for name, value in case.options.items() if name != "penalty"}
    case = replace(case, loss=Loss("tweedie", "identity"), offset=None, options={"l1_ratio": 1.0} | options)
    rng = np.random.default_rng(len(case.y))
    noise = rng.standard_normal((len(case.y), N_TARGETS)) * np.linspace(0, 2 * case.y.std(), N_TARGETS)
    Y = case.y[:, None] + noise
    model = fg.ElasticNet(**case.options).fit(case.table, Y, case.weights)
    return [
        Claim(replace(case, y=Y[:, k]), model.coef_[k], model.intercept_[k], model.converged_)
        for k in (0, 1, N_TARGETS - 1)
    ]


def smooth_terms(case):
    model = estimator(case).fit(case.table, case.y, case.weights, case.offset)
    claim = _claim(smooths.expanded(case, model._fitted), model)
    if model.converged_ and (slope := smooths.reml_slope(*claim[:3])) > smooths.MOST_SLOPE:
        raise WrongAnswerError(f"REML has a slope of {slope:.2g} at the chosen strengths")
    return [claim]


JOBS = {
    "fit": fit,
    "batches": batches,
    "path": path,
    "cv": cross_validation,
    "groups": groups,
    "smooths": smooth_terms,
    "targets": targets,
}
NEED_A_PENALTY = {"path", "cv"}
