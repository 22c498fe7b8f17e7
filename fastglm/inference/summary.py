"""The table of a fit: estimates, their covariance, tests and intervals."""

from dataclasses import dataclass
from functools import cached_property
from math import log, nan
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from fastglm._typing import Array, Table
from fastglm.design.schema import Categorical, Schema
from fastglm.design.schema.terms import name_of
from fastglm.inference.covariance import Uncertainty
from fastglm.inference.fitted import squared_lengths
from fastglm.inference.gaps import Gaps
from fastglm.inference.information import Freedom
from fastglm.inference.report import Grid, Report, Reported, make_frame, number, p_value
from fastglm.inference.wald import (
    UNSEEN,
    Estimates,
    WaldTest,
    chi_square,
    quantile,
    read_equations,
    seen_contrasts,
)
from fastglm.inputs.batch import open_rows
from fastglm.inputs.tables import match_schema
from fastglm.inputs.targets import read_offset

COLLINEAR = 1e-12  # the share of an estimate's error that others leave, if they determine it
COLLINEAR_IF_ROBUST = 1e-6  # the same where a sandwich, which is a matrix of squares, has gaps


class Group(NamedTuple):
    """The coefficients of one term, or of one plain column."""

    positions: Array  # in the table, with a row for each class
    inputs: list[str]
    is_whole: bool  # whether it is tested as a whole in the printed table
    lacks_base: bool  # every level has a coefficient, so only their differences matter


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Estimates, Reported):
    """What `summary` returns. It prints as a table, and holds no training data.

    Attributes
    ----------
    names : list of str
        "intercept", then `coef_names_`. Softmax repeats them for each class but the first, as "class: name".
    estimate, std_error, statistic, p_value : ndarray
        The last three are NaN where `estimable` is false.
    estimable : ndarray of bool
        False for a coefficient that is collinear with others, or that separation drives to infinity.
    covariance : ndarray
    column_tests : dict from column name to WaldTest
        For each factor and each term of several coefficients, which under softmax is every column.
    edf : dict from term to float
        The effective degrees of freedom of each smooth term. The printed table omits their coefficients.
    deviance, null_deviance, pearson_chi2, dispersion : float
    log_likelihood, aic, bic : float
        NaN for a family with no density. A dispersion does not count as a parameter; an estimated theta does.
    r_squared, adjusted_r_squared : float
        The share of the null deviance that the model explains.
    noise_variance : float or None
        For least squares, the maximum-likelihood variance: `deviance / n_observations`.
    n_observations, df_residual : float
    cov_type, weight_type : str
    use_t : bool
        Whether tests and intervals use Student's t, and not the normal distribution.
    notes : list of str
    """

    title: str
    names: list[str]
    estimate: Array
    estimable: Array
    n_observations: float
    df_residual: float
    deviance: float
    null_deviance: float
    pearson_chi2: float
    dispersion: float
    log_likelihood: float
    cov_type: str
    weight_type: str
    use_t: bool
    notes: list[str]
    _n_parameters: float
    _df_null: float
    _df_tests: float
    _root: Array  # root @ root.T is the covariance
    _null: Array  # directions in which the estimate could move unseen
    _columns: Schema
    _uncertainty: Uncertainty
    _has_all_terms: bool  # else some are absorbed
    _gaps: Gaps | None = None
    _smooths: dict[str, Freedom] | None = None

    @cached_property
    def _groups(self) -> dict[str, Group]:
        fitted, groups = self._uncertainty.fitted, {}
        positions = np.arange(len(self.names)).reshape(fitted.n_runs, -1)
        start = positions.shape[1] - self._columns.width  # past the intercept, if the table has one
        for term in self._columns.terms:
            own, start = positions[:, start : start + term.width], start + term.width
            if term.is_columnwise:
                for k, name in enumerate(term.names()):
                    groups[name] = Group(own[:, [k]], [name], fitted.is_softmax and len(own) > 1, False)
            else:
                is_factor = isinstance(term, Categorical)
                lacks_base = isinstance(term, Categorical) and fitted.fit_intercept and not term.base
                inputs = list(map(name_of, term.inputs))
                is_whole = is_factor or term.is_smooth or own.size > 1
                groups[term.label] = Group(own, inputs, is_whole, lacks_base)
        return groups

    @cached_property
    def std_error(self) -> Array:
        variances = squared_lengths(self._root)
        is_unknown = self._gaps.leaves_unknown(variances, squared_lengths) if self._gaps else False
        return np.where(self.estimable & np.logical_not(is_unknown), np.sqrt(variances), nan)

    @cached_property
    def covariance(self) -> Array:
        known = ~np.isnan(self.std_error)
        return np.where(np.outer(known, known), self._root @ self._root.T, nan)

    @property
    def _df_t(self) -> float | None:
        return self._df_tests if self.use_t else None

    @property
    def edf(self) -> dict[str, float]:
        return {name: freedom.effective for name, freedom in (self._smooths or {}).items()}

    @property
    def aic(self) -> float:
        return 2 * self._n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return log(self.n_observations) * self._n_parameters - 2 * self.log_likelihood

    @property
    def r_squared(self) -> float:
        return 1 - self.deviance / self.null_deviance if self.null_deviance > 0 else nan

    @property
    def adjusted_r_squared(self) -> float:
        return 1 - (1 - self.r_squared) * self._df_null / self.df_residual if self.df_residual > 0 else nan

    @property
    def noise_variance(self) -> float | None:
        return self.deviance / self.n_observations if self._uncertainty.fitted.loss.is_least_squares else None

    @property
    def ratio_name(self) -> str | None:
        """What the exponential of a coefficient is, if the link gives it a meaning."""
        return self._uncertainty.fitted.loss.ratio_name

    def ratios(self, level: float = 0.95) -> Array:
        """Each odds or rate ratio, `exp(estimate)`, with its lower and upper limit, as three columns."""
        if not self.ratio_name:
            link = self._uncertainty.fitted.loss.link
            raise ValueError(f"Under the {link} link a coefficient is not the logarithm of a ratio.")
        logs = np.column_stack([np.where(self.estimable, self.estimate, nan), self.conf_int(level)])
        with np.errstate(over="ignore"):
            return np.exp(logs)

    def test(self, *hypotheses: str) -> WaldTest:
        """Wald's test that all the hypotheses hold.

        The name of a term, a column of X or a coefficient says that it has no effect. An equation such as
        `"race[2] = race[3]"` or `"2 * dose - age = 0.5"` is a contrast.
        """
        if not hypotheses:
            raise ValueError("Name the columns or coefficients to test, or state a contrast such as 'a = b'.")
        texts = list(map(str, hypotheses))
        named = [group for text in texts for group in self._named(text)]
        stated = [self._stated(text) for text in texts if not self._named(text)]
        rows = np.concatenate([self._no_effect(named), *stated])
        rows, df = _independent(rows) if stated else rows, 0.0
        if self._smooths and self.cov_type == "nonrobust":  # a penalty leaves fewer degrees of freedom
            tested = [name for name in self._smooths if any(self._groups[name] is own for own in named)]
            df = sum(self._smooths[name].for_tests - self._smooths[name].size for name in tested)
        return WaldTest.of(self._chi_square(rows), max(len(rows) + df, 1) if df else len(rows), self._df_t)

    def _named(self, name: str) -> list[Group]:
        if name in self._groups:
            return [self._groups[name]]
        if name in self.names:
            return [Group(np.array([[self.names.index(name)]]), [], False, False)]
        return [group for group in self._groups.values() if name in group.inputs]

    def _no_effect(self, groups: list[Group]) -> Array:
        """Equations, as from `read_equations`, on the combinations that no unseen direction changes."""
        tested = np.unique(np.concatenate([np.zeros(0, int), *(group.positions.ravel() for group in groups)]))
        shifts = [np.isin(tested, levels) for g in groups if g.lacks_base for levels in g.positions]
        contrasts = seen_contrasts(np.column_stack([self._null[tested], *shifts]))
        rows = np.zeros((len(contrasts), len(self.names) + 1))
        rows[:, tested] = contrasts
        return rows

    def _stated(self, text: str) -> Array:
        bases = [f"{term.label}[{level}]" for term in self._columns.factors for level in term.base]
        places = dict.fromkeys(bases) | {name: place for place, name in enumerate(self.names)}
        rows = read_equations(text, places, len(self.names))
        if not rows[:, :-1].any(axis=1).all():
            raise ValueError(f"The hypothesis {text!r} says nothing of any coefficient.")
        if (abs(rows[:, :-1] @ self._null) > UNSEEN * (abs(rows[:, :-1]) @ abs(self._null))).any():
            raise ValueError(f"The data cannot estimate the contrast {text!r}: see the table's notes.")
        return rows

    def _chi_square(self, rows: Array) -> float:
        used = np.flatnonzero(rows[:, :-1].any(axis=0))
        contrasts = rows[:, used]
        root, singular = contrasts @ self._root[used], COLLINEAR_IF_ROBUST if self._gaps else COLLINEAR
        chi2 = chi_square(contrasts @ self.estimate[used] + rows[:, -1], root, singular)
        if self._gaps:
            variances = squared_lengths(root)
            unknown = self._gaps.leaves_unknown(variances, lambda own: squared_lengths(contrasts @ own[used]))
            chi2 = nan if unknown.any() or len(rows) > self._df_tests else chi2
        return chi2

    @cached_property
    def column_tests(self) -> dict[str, WaldTest]:
        return {name: self.test(name) for name, group in self._groups.items() if group.is_whole}

    def predict_interval(
        self,
        X: Table,
        level: float = 0.95,
        kind: str = "mean",
        *,
        offset: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Array:
        """The lower and the upper limit for each row of X, along the last axis.

        Parameters
        ----------
        X : table with the training columns
        level : float
        kind : {"mean", "observation"}
            The interval for the mean of y, or under least squares for a new y. The mean of a classifier is
            the probability of `classes_[1]`, and for softmax that of each class.
        offset : array of shape (n_samples,), optional
        sample_weight : array of shape (n_samples,), optional
            The precision of each new observation.

        A row whose mean the training data leave open gets NaN.
        """
        reach = quantile(level, self._df_t)
        if kind not in ("mean", "observation"):
            raise ValueError(f"kind must be 'mean' or 'observation', not {kind!r}.")
        if kind == "observation" and self.noise_variance is None:
            raise ValueError("An interval for a new observation needs least squares. Use kind='mean'.")
        if not self._has_all_terms:
            raise ValueError(
                "An interval for a prediction needs the errors of the levels. Pass absorb=[] to summary."
            )
        table, _, weights = open_rows((X, None, sample_weight, offset))
        design = match_schema(table, self._columns, self.title.partition(":")[0])
        offsets = read_offset(offset, design.n_rows, self._uncertainty.fitted.loss.n_outputs, design.offset)
        noise: Array | float = 0.0
        if kind == "observation":
            with np.errstate(divide="ignore"):
                noise = self.dispersion if weights is None else self.dispersion / weights
        try:
            return self._uncertainty.interval(design, offsets, reach, noise)
        except FloatingPointError:
            self._columns.refuse_non_finite(design)
            raise ValueError("The linear predictor overflows: X is too large.") from None

    def to_frame(self, level: float = 0.95, backend: str = "pandas") -> Any:
        """The coefficients as a "pandas", "polars" or "pyarrow" frame. In pandas the names are the index."""
        columns = self._frame_columns(level)
        if self.ratio_name:
            columns |= dict(zip(("ratio", "ratio_lower", "ratio_upper"), self.ratios(level).T, strict=True))
        return make_frame(columns, backend, "name")

    def _report(self) -> Report:
        share = "R²" if self.noise_variance is not None else "D²"
        pairs = [
            ("Observations", self.n_observations, "Log-likelihood", self.log_likelihood),
            ("Residual df", self.df_residual, "AIC", self.aic),
            ("Deviance", self.deviance, "BIC", self.bic),
            ("Null deviance", self.null_deviance, share, self.r_squared),
            ("Dispersion", self.dispersion, f"Adjusted {share}", self.adjusted_r_squared),
        ]
        facts = [[a, number(x, ",.7g"), f"  {b}", number(y, ",.7g")] for a, x, b, y in pairs]
        header, *lines = self._grid({self.ratio_name: self.ratios()[:, 0]} if self.ratio_name else {})
        hidden = {place for name in self.edf for place in self._groups[name].positions.ravel().tolist()}
        grids = [[header, *(line for place, line in enumerate(lines) if place not in hidden)]]
        grids += [self._term_grid()] if self.column_tests else []
        return Report(self.title, facts, grids, self.notes)

    def _term_grid(self) -> Grid:
        edf = self.edf
        grid = [["whole term", "F" if self.use_t else "chi²", "df", "p value", "edf"]]
        for name, (statistic, df, p) in self.column_tests.items():
            grid.append([name, number(statistic), f"{df:.4g}", p_value(p), number(edf.get(name, nan), ".3f")])
        return grid if edf else [line[:-1] for line in grid]


def _independent(rows: Array) -> Array:
    """The equations that do not follow from the others."""
    rows = rows / np.linalg.norm(rows[:, :-1], axis=1, keepdims=True)
    upper, order = scipy.linalg.qr(rows[:, :-1].T, mode="r", pivoting=True)
    rank = np.count_nonzero(abs(np.diagonal(upper)) > UNSEEN)
    if np.linalg.matrix_rank(rows, UNSEEN * abs(rows).max()) > rank:
        raise ValueError("The hypotheses contradict each other.")
    return rows[order[:rank]]
