"""Wald's test of linear hypotheses, and the text in which users state them."""

import re
from collections.abc import Mapping
from itertools import pairwise
from math import inf, nan
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy import special

from fastglm._typing import Array
from fastglm.inference.fitted import squared_lengths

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
    summand = re.compile(
        rf"\s*(?P<sign>[-+]?)\s*(?:(?:(?P<times>{NUMBER})\s*\*\s*)?(?P<name>{name})|(?P<constant>{NUMBER}))"
        rf"(?:\s*\*\s*(?P<again>{NUMBER}))?(?:\s*/\s*(?P<over>{NUMBER}))?\s*(?:(?P<equals>==?(?=.))|(?=[-+]|\Z))"
    )
    sides, start = [np.zeros(size + 1)], 0
    while start < len(text) or not text:
        found = summand.match(text, start)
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
