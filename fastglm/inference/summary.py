"""The table of a fit: estimates, their covariance, tests and intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf, log, nan
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike
from scipy import special

from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.design.schema import Schema
from fastglm.inference import report
from fastglm.inference.intervals import Uncertainty


class WaldTest(NamedTuple):
    """A test that several coefficients are all zero. The statistic is F if the table uses t, else chi²."""

    statistic: float
    df: int
    p_value: float


class Term(NamedTuple):
    """The coefficients of one column of X."""

    positions: Array  # in the table, with a row for each class
    is_categorical: bool
    lacks_base: bool  # every level has a coefficient, so only their differences matter


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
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
        For each categorical column, and for softmax each column.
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
    _read: Callable[[Table, ArrayLike | None, ArrayLike | None], tuple[Design, Array | None, Array | None]]

    @cached_property
    def _terms(self) -> dict[str, Term]:
        columns, fitted = self._columns, self._uncertainty.fitted
        first = int(fitted.fit_intercept)
        places = np.arange(len(self.names)).reshape(max(fitted.loss.n_outputs - 1, 1), -1)[:, first:]
        ends = np.cumsum(np.bincount(columns.groups, minlength=len(names := columns.group_names())))
        lacks_base = {factor.label: bool(first and not factor.base) for factor in columns.factors}
        return {
            name: Term(own, name in lacks_base, lacks_base.get(name, False))
            for name, own in zip(names, np.split(places, ends[:-1], axis=1), strict=True)
        }

    @cached_property
    def std_error(self) -> Array:
        return np.where(self.estimable, np.sqrt(np.einsum("jr,jr->j", self._root, self._root)), nan)

    @cached_property
    def covariance(self) -> Array:
        return np.where(np.outer(self.estimable, self.estimable), self._root @ self._root.T, nan)

    @property
    def statistic(self) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has no error
            return self.estimate / self.std_error

    @property
    def p_value(self) -> Array:
        lower = -abs(self.statistic)
        return 2 * (special.stdtr(self._df_tests, lower) if self.use_t else special.ndtr(lower))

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

    def _quantile(self, level: float) -> float:
        if not (isinstance(level, Real) and 0 < level < 1):
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
        tail = (1 - level) / 2
        return -(special.stdtrit(self._df_tests, tail) if self.use_t else special.ndtri(tail))

    def conf_int(self, level: float = 0.95) -> Array:
        """The lower and the upper confidence limit of each coefficient, as two columns."""
        return self.estimate[:, None] + np.outer(self.std_error, [-1, 1]) * self._quantile(level)

    @property
    def ratio_name(self) -> str | None:
        """What the exponential of a coefficient is, if the link gives it a meaning."""
        return self._uncertainty.fitted.loss.ratio_name

    def ratios(self, level: float = 0.95) -> Array:
        """Each odds or rate ratio, `exp(estimate)`, with its lower and upper limit, as three columns."""
        if not self.ratio_name:
            link = self._uncertainty.fitted.loss.link
            raise ValueError(f"Under the {link} link a coefficient is not the logarithm of a ratio.")
        with np.errstate(over="ignore"):
            return np.exp(
                np.column_stack([np.where(self.estimable, self.estimate, nan), self.conf_int(level)])
            )

    def test(self, *names: str) -> WaldTest:
        """Wald's test that the named columns of X, or single coefficients, all have no effect."""
        if unknown := [name for name in names if str(name) not in self._terms and name not in self.names]:
            raise ValueError(f"{unknown[0]!r} is neither a column of X nor a name in the table.")
        if not names:
            raise ValueError("Name the columns or coefficients to test.")
        terms = [self._terms.get(n) or Term(np.array([[self.names.index(n)]]), False, False) for n in names]
        tested = np.unique(np.concatenate([term.positions.ravel() for term in terms]))
        shifts = [np.isin(tested, levels) for term in terms if term.lacks_base for levels in term.positions]
        # Only the combinations that no unseen direction changes can be tested.
        unseen = np.column_stack([self._null[tested], *shifts]).astype(float)
        unseen = unseen[:, unseen.any(axis=0)]
        estimate, root = self.estimate[tested], self._root[tested]
        if unseen.size:
            contrasts = scipy.linalg.null_space((unseen / abs(unseen).max(axis=0)).T, 1e-9).T
            estimate, root = contrasts @ estimate, contrasts @ root
        df, errors = len(estimate), np.sqrt(np.einsum("jr,jr->j", root, root))
        if not (df and ((errors > 0) & (errors < inf)).all()):
            return WaldTest(nan, df, nan)
        upper = np.linalg.qr(root.T / errors, mode="r")
        if len(upper) < df or abs(np.diagonal(upper)).min() < 1e-12:  # there may be too few clusters
            return WaldTest(nan, df, nan)
        chi2 = float(np.sum(scipy.linalg.solve_triangular(upper, estimate / errors, trans="T") ** 2))
        if self.use_t:
            return WaldTest(chi2 / df, df, float(special.fdtrc(df, self._df_tests, chi2 / df)))
        return WaldTest(chi2, df, float(special.chdtrc(df, chi2)))

    @cached_property
    def column_tests(self) -> dict[str, WaldTest]:
        several = [name for name, t in self._terms.items() if t.is_categorical or len(t.positions) > 1]
        return {name: self.test(name) for name in several}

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
        quantile = self._quantile(level)
        if kind not in ("mean", "observation"):
            raise ValueError(f"kind must be 'mean' or 'observation', not {kind!r}.")
        if kind == "observation" and self.noise_variance is None:
            raise ValueError("An interval for a new observation needs least squares. Use kind='mean'.")
        design, offsets, weights = self._read(X, offset, sample_weight)
        noise: Array | float = 0.0
        if kind == "observation":
            with np.errstate(divide="ignore"):
                noise = self.dispersion if weights is None else self.dispersion / weights
        try:
            return self._uncertainty.interval(design, offsets, quantile, noise)
        except FloatingPointError:
            self._columns.refuse_non_finite(design)
            raise ValueError("The linear predictor overflows: X is too large.") from None

    def to_frame(self, level: float = 0.95, backend: str = "pandas") -> Any:
        """The coefficients as a "pandas", "polars" or "pyarrow" frame. In pandas the names are the index."""
        columns = {"name": np.array(self.names, object)}
        columns |= {name: getattr(self, name) for name in ("estimate", "std_error", "statistic", "p_value")}
        columns |= dict(zip(("lower", "upper"), self.conf_int(level).T, strict=True))
        if self.ratio_name:
            columns |= dict(zip(("ratio", "ratio_lower", "ratio_upper"), self.ratios(level).T, strict=True))
        return report.make_frame(columns, backend, "name")

    def __repr__(self) -> str:
        return report.as_text(self)

    def _repr_html_(self) -> str:
        return report.as_html(self)
