"""Likelihood-ratio and F tests: of each term, and of one model against a larger one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastglm._typing import Array
from fastglm.design.formula.product import parts_of
from fastglm.design.moments import standard_deviations
from fastglm.design.observations import Observations
from fastglm.design.schema import Schema
from fastglm.design.subsets import selector
from fastglm.families import Loss
from fastglm.inference.analysis import Analysis
from fastglm.inference.deviance import log_likelihood, null_loss
from fastglm.inference.fitted import squared_lengths
from fastglm.inference.information import Freedom
from fastglm.inference.notes import notes_on_fit
from fastglm.inference.report import Report, Reported, make_frame, number, p_value
from fastglm.inference.wald import WaldTest, seen_contrasts
from fastglm.model import FittedModel
from fastglm.penalties import Regularizer
from fastglm.solvers.dispatch import Task, solve
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit, Settings

SPANNED = 1e-8  # the mean square that may be left of a sum of columns, each of which has a variance near 1


@dataclass(frozen=True, eq=False, repr=False)
class Anova(Reported):
    """What `anova` returns: a test in each row.

    Attributes
    ----------
    names : list of str
        The terms; or in a comparison, those that only the larger model has.
    deviance : ndarray
        How much the deviance, with any ridge penalty, rises without them.
    df : ndarray
        The coefficients that go, less any that are collinear. Under a penalty, an effective number.
    test : {"chi2", "F"}
        F if the dispersion is estimated.
    statistic, p_value : ndarray
    notes : list of str
    """

    title: str
    names: list[str]
    deviance: Array
    statistic: Array
    df: Array
    p_value: Array
    test: str
    notes: list[str]

    def to_frame(self, backend: str = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" frame. In pandas the names are the index."""
        columns = {name: getattr(self, name) for name in ("df", "deviance", "statistic", "p_value")}
        return make_frame({"name": np.array(self.names, object)} | columns, backend, "name")

    def _report(self) -> Report:
        header = ["", "df", "deviance", self.test.replace("2", "²"), "p value"]
        rows = zip(self.names, self.df, self.deviance, self.statistic, self.p_value, strict=True)
        lines = [[name, f"{df:.4g}", number(rise), number(s), p_value(p)] for name, df, rise, s, p in rows]
        return Report(self.title, [], [[header, *lines]], self.notes)


def drop_terms(analysis: Analysis) -> Anova:
    """Each term is tested among the others, but without the interactions that contain it (Fox's type II)."""
    _refuse_bounds(model := analysis.model)
    names, groups = model.schema.group_names(), model.schema.groups
    refits, containing = Refits(analysis, groups, {}), _containing(model.schema)
    absorbed = [model.schema.terms[k].label for k in analysis.options.absorbed]
    tested, rises, dfs = [k for k, name in enumerate(names) if name not in absorbed], [], []
    for k in tested:
        outer = containing.get(k, frozenset())
        rises.append(max(refits.rise(outer | {k}) - refits.rise(outer), 0))
        is_penalised = analysis.fitted.ridge[1:][groups == k].any()
        dfs.append(max(refits.df(outer | {k}) - refits.df(outer), int(is_penalised)))
    notes = ["A term is tested without the interactions that contain it."] * bool(containing)
    notes += ["A test is NaN where its refit did not converge."] * bool(np.isnan(rises).any())
    title, names = f"{model.name}: tests of dropping each term", [names[k] for k in tested]
    return _table(title, names, rises, dfs, analysis, notes)


def _refuse_bounds(*models: FittedModel) -> None:
    if any(model.penalty.bounds for model in models):
        raise ValueError("Within bounds, a change in deviance is not chi-squared. Use cross-validation.")


def _containing(schema: Schema) -> dict[int, frozenset[int]]:
    """For a group that is part of interactions, their groups."""
    parts: list[set[str]] = []
    for term in schema.terms:
        labels = None if term.is_columnwise else {part.label for part in parts_of(term)}
        parts += [labels] if labels else [{name} for name in term.names()]
    wider = [k for k, own in enumerate(parts) if len(own) > 1]
    found = {k: frozenset(j for j in wider if own < parts[j]) for k, own in enumerate(parts)}
    return {k: groups for k, groups in found.items() if groups}


@dataclass
class Refits:
    """The optimum without some groups of columns."""

    analysis: Analysis
    groups: Array
    rises: dict[frozenset[int], float]

    def _columns(self, dropped: frozenset[int]) -> Array:
        return np.flatnonzero(np.isin(self.groups, list(dropped)))

    def _parameters(self, dropped: frozenset[int]) -> Array:
        fitted = self.analysis.fitted
        return np.add.outer(len(fitted.ridge) * np.arange(fitted.n_runs), 1 + self._columns(dropped)).ravel()

    def df(self, dropped: frozenset[int]) -> float:
        freedom = Freedom.of(self._columns(dropped), self.analysis.fitted, self.analysis.information)
        n_seen = len(seen_contrasts(self.analysis.dependencies[self._parameters(dropped)]))
        return freedom.for_tests - (freedom.size - n_seen)

    def rise(self, dropped: frozenset[int]) -> float:
        """Of twice the objective."""
        if dropped and dropped not in self.rises:
            move, rise = self._by_wald(self._parameters(dropped))
            is_exact = self.analysis.fitted.loss.is_least_squares
            self.rises[dropped] = rise if is_exact else self._refitted(dropped, move)
        return self.rises.get(dropped, 0.0)

    def _by_wald(self, places: Array) -> tuple[Array, float]:
        """The move that zeroes these parameters and raises the quadratic model least, and that rise."""
        fitted, at_fit = self.analysis.fitted, self.analysis.information
        root, null = at_fit.root, at_fit.null
        estimate, contrasts = fitted.against_first_class(fitted.theta).ravel(), seen_contrasts(null[places])
        own = contrasts @ root[places]
        sizes = np.sqrt(squared_lengths(own))
        whitened = np.linalg.lstsq(own / sizes[:, None], -contrasts @ estimate[places] / sizes, rcond=0)[0]
        move = root @ whitened
        move -= null @ np.linalg.lstsq(null[places], (estimate + move)[places], rcond=None)[0]
        return move, whitened @ whitened

    def _refitted(self, dropped: frozenset[int], move: Array) -> float:
        analysis, fitted = self.analysis, self.analysis.fitted
        kept = np.delete(np.arange(len(self.groups)), self._columns(dropped))
        if not len(kept):
            return 2 * (null_loss(analysis.rows, fitted.loss, fitted.fit_intercept) - analysis.objective)
        rows, ridge, near = analysis.rows.map(selector(kept)), fitted.ridge[1 + kept], fitted.moved_by(move)
        coef = near.coef[kept] - (near.coef[kept].mean(axis=1, keepdims=True) if fitted.is_softmax else 0)
        penalty = Regularizer(1.0, factors=ridge) if ridge.any() else Regularizer(0.0)
        start = None if analysis.is_separated else Fit(coef, near.intercept, 0)
        fit = solve(rows, Task(fitted.loss, penalty, fitted.fit_intercept), Settings(), start)
        if fit.failure and fit.separating is None:
            return np.nan
        problem = Problem.of(rows, fitted.loss, ridge, fitted.fit_intercept)
        return 2 * (problem.evaluate(problem.pack(fit.coef, fit.intercept))[0].value - analysis.objective)


def compare(*analyses: Analysis) -> Anova:
    """The test of the smaller of two models within the other."""
    inner, outer = sorted(analyses, key=lambda own: own.information.rank)
    _refuse_bounds(small := inner.model, large := outer.model)
    both_estimate = inner.optimum.estimates_shape and outer.optimum.estimates_shape
    if small.link != large.link or not (both_estimate or small.family == large.family):
        raise ValueError("The two models must have the same family and link. Compare others by their AIC.")
    if not _may_be_nested(inner, outer):
        raise ValueError("The smaller model is not a special case of the larger. Compare them by their AIC.")
    rise = 2 * (inner.information.value - outer.information.value)
    if both_estimate:  # deviances under two thetas have different baselines
        low, high = (log_likelihood(own.rows, own.fitted, own.spread) for own in (inner, outer))
        rise = 2 * (high - low)
    shared, df = set(small.schema.group_names()), outer.information.rank - inner.information.rank
    name = " + ".join(name for name in large.schema.group_names() if name not in shared) or "the larger model"
    title = f"{large.name}: test against a smaller model"
    df = max(df, int(outer.fitted.ridge.any()))
    return _table(title, [name], [max(rise, 0)], [df], outer, [])


def _may_be_nested(inner: Analysis, outer: Analysis) -> bool:
    """Whether the larger model's columns span a random sum of the smaller's, and the change of offset."""
    small, large = inner.rows, outer.rows
    if not (isinstance(small, Observations) and isinstance(large, Observations)):
        return True
    if outer.model.schema.smooth_terms:  # their knots differ with k, and their test is approximate anyway
        return True
    probe = np.random.default_rng(0).uniform(1, 2, 1 + small.n_columns)
    coef = (probe[1:] / standard_deviations(small))[:, None]
    constant = probe[:1] - coef[:, 0] @ inner.fitted.centre if inner.fitted.fit_intercept else np.zeros(1)
    offsets = [np.zeros((small.n_rows, 1)) if b.offset is None else b.offset for b in (small, large)]
    change = np.subtract(*(own.reshape(small.n_rows, -1)[:, -1:] for own in offsets))
    y = small.design.predictor(coef, constant, change)[:, 0]
    task = Task(Loss.named("gaussian"), Regularizer(0.0), outer.fitted.fit_intercept)
    fit = solve(large.with_targets(y, None), task, Settings())
    residuals = y - large.design.predictor(np.ascontiguousarray(fit.coef), fit.intercept)[:, 0]
    return bool(large.weighted_sum(residuals**2) <= SPANNED * large.total_weight())


def _table(
    title: str, names: list[str], rises: list[float], dfs: list[float], largest: Analysis, notes: list[str]
) -> Anova:
    spread = largest.spread
    df_noise = spread.df_residual if spread.is_estimated else None
    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has no noise
        scaled = np.divide(rises, spread.dispersion * spread.curvature)
    tests = [WaldTest.of(chi2, df, df_noise) for chi2, df in zip(scaled, dfs, strict=True)]
    statistic, df, p_value = np.array(tests, np.float64).reshape(-1, 3).T
    notes = notes + notes_on_fit(largest)
    return Anova(title, names, np.array(rises), statistic, df, p_value, "F" if df_noise else "chi2", notes)
