"""What `anova` and `marginal_effects` return. Each prints as a table, and holds no training data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastglm._typing import Array
from fastglm.inference.report import Report, Reported, make_frame, number, p_value
from fastglm.inference.wald import Estimates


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


@dataclass(frozen=True, eq=False, repr=False)
class MarginalEffects(Estimates, Reported):
    """What `marginal_effects` returns.

    Attributes
    ----------
    names : list of str
        A number's name, or a level's as `region[north]`. Softmax repeats them by class, as "class: name".
    estimate, std_error, statistic, p_value : ndarray
        The last three are NaN for an effect that the data leave open.
    notes : list of str
    """

    title: str
    names: list[str]
    estimate: Array
    std_error: Array
    notes: list[str]
    _df_t: float | None

    def to_frame(self, level: float = 0.95, backend: str = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" frame. In pandas the names are the index."""
        return make_frame(self._frame_columns(level), backend, "name")

    def _report(self) -> Report:
        return Report(self.title, [], [self._grid({})], self.notes)
