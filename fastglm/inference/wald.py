"""Wald's test of linear hypotheses, and the text in which users state them."""

import re
from collections.abc import Mapping
from itertools import pairwise
from math import inf, nan
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy import special

from fastglm._typing import Array
from fastglm.inference import report
from fastglm.inference.fitted import squared_lengths

UNSEEN = 1e-9  # the part of a contrast along an unseen direction that is only rounding
NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


class WaldTest(NamedTuple):
    """A test of a hypothesis on the coefficients. The statistic is F if the table uses t, else chi²."""

    statistic: float
    df: float
    p_value: float

    @classmethod
    def of(cls, chi2: float, df: float, df_noise: float | None) -> "WaldTest":
        """An F test if the noise was estimated, on `df_noise` degrees of freedom."""
        if not df > 0:
            return cls(nan, df, nan)
        if df_noise is None:
            return cls(chi2, df, float(special.chdtrc(df, chi2)))
        return cls(chi2 / df, df, float(special.fdtrc(df, df_noise, chi2 / df)))


def quantile(level: float, df: float | None) -> float:
    """The standard errors on each side of an interval, by Student's t or, with no `df`, the normal law."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    tail = (1 - level) / 2
    return -(special.ndtri(tail) if df is None else special.stdtrit(df, tail))


class Estimates:
    """Tests and intervals for each of some estimates."""

    if TYPE_CHECKING:
        names: Any
        estimate: Any
        std_error: Any
        _df_t: Any  # of Student's t, or `None` for the normal distribution

    @property
    def statistic(self) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has no error
            return self.estimate / self.std_error

    @property
    def p_value(self) -> Array:
        lower = -abs(self.statistic)
        return 2 * (special.ndtr(lower) if self._df_t is None else special.stdtr(self._df_t, lower))

    def conf_int(self, level: float = 0.95) -> Array:
        """The lower and the upper confidence limit of each estimate, as two columns."""
        return self.estimate[:, None] + np.outer(self.std_error, [-1, 1]) * quantile(level, self._df_t)

    def _frame_columns(self, level: float) -> dict[str, Array]:
        columns = {"name": np.array(self.names, object)}
        columns |= {name: getattr(self, name) for name in ("estimate", "std_error", "statistic", "p_value")}
        return columns | dict(zip(("lower", "upper"), self.conf_int(level).T, strict=True))

    def _grid(self, more: Mapping[str, Array]) -> report.Grid:
        test, others = "z" if self._df_t is None else "t", [*self.conf_int().T, *more.values()]
        grid = [["", "estimate", "std error", test, "p value", "2.5%", "97.5%", *more]]
        columns = self.names, self.estimate, self.std_error, self.statistic, self.p_value, *others
        for name, estimate, error, statistic, p, *rest in zip(*columns, strict=True):
            tested = report.number(statistic, ".2f" if abs(statistic) < 1e5 else ".1e"), report.p_value(p)
            grid.append([name, *map(report.number, (estimate, error)), *tested, *map(report.number, rest)])
        return grid


def seen_contrasts(unseen: Array) -> Array:
    """A row for each combination of some parameters that none of the `unseen` directions changes."""
    if not (unseen := unseen[:, unseen.any(axis=0)]).size:
        return np.eye(len(unseen))
    return scipy.linalg.null_space((unseen / abs(unseen).max(axis=0)).T, UNSEEN).T


def chi_square(estimate: Array, root: Array, singular: float) -> float:
    """e' inv(root root') e. NaN if the others leave one less than `singular` of its error."""
    errors = np.sqrt(squared_lengths(root))
    if not (len(errors) and ((errors > 0) & (errors < inf)).all()):
        return nan
    upper = np.linalg.qr(root.T / errors, mode="r")
    if len(upper) < len(errors) or abs(np.diagonal(upper)).min() < singular:
        return nan
    return float(np.sum(scipy.linalg.solve_triangular(upper, estimate / errors, trans="T") ** 2))


def read_equations(text: str, places: Mapping[str, int | None], size: int) -> Array:
    """A row r for each equals sign, such that the text says `r[:-1] @ estimate + r[-1] = 0`.

    `places` has the position of each name among the `size` estimates, or `None` for a base level, which is 0.
    """
    names = sorted((name for name in places if name in text), key=len, reverse=True)  # they may hold any sign
    name = "|".join(map(re.escape, names)) or "(?!)"
    spec = re.compile(
        rf"\s*(?P<sign>[-+]?)\s*(?:(?:(?P<times>{NUMBER})\s*\*\s*)?(?P<name>{name})|(?P<constant>{NUMBER}))"
        rf"(?:\s*\*\s*(?P<again>{NUMBER}))?(?:\s*/\s*(?P<over>{NUMBER}))?\s*(?:(?P<equals>==?(?=.))|(?=[-+]|\Z))"
    )
    sides, start = [np.zeros(size + 1)], 0
    while start < len(text) or not text:
        found = spec.match(text, start)
        if not found or not float(found["over"] or 1):
            raise ValueError(
                f"{text[start:].strip()!r} is neither a column of X nor a name in the table, nor starts a "
                "hypothesis such as 'a = b' or '2 * a - b = 1'."
            )
        value = float(found["sign"] + (found["times"] or found["constant"] or "1"))
        if (place := places[found["name"]] if found["name"] else size) is not None:
            sides[-1][place] += value * float(found["again"] or 1) / float(found["over"] or 1)
        if found["equals"]:
            sides.append(np.zeros(size + 1))
        start = found.end()
    return np.array([left - right for left, right in pairwise(sides)] or sides)
