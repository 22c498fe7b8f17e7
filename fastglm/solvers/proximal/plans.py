"""What the next working set is: its columns, its alphas, and how much work it deserves.

Only speed depends on these choices. A fit counts once it has passed a check of all the columns.
"""

from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.solvers.proximal.forecast import Forecast
from fastglm.solvers.proximal.kkt import Columnwise, SparseFit
from fastglm.solvers.proximal.renewal import gram_cost, sweeping_cost

FEWEST_CANDIDATES = 96


class Plan(NamedTuple):
    columns: Array
    alphas: list[float]
    effort: float  # in typical fits
    is_rough: bool = False  # whether it is sure to grow, and so only has to show which columns come next
    most_used: float = inf  # columns in a fit, beyond which the next alpha would surely want others
    instead: float = inf  # the cost of another way, at which slow sweeps are given up


class Plans:
    """Working sets for a run of alphas, from a `forecast` at their start."""

    def __init__(self, whole: Columnwise, forecast: Forecast, n_wanting: int) -> None:
        self.whole, self.rows, self.width = whole, whole.rows, whole.loss.n_outputs
        self.forecast = forecast
        self.n_wanting = n_wanting  # columns that would enter, by the last check
        self.fewest_wanting = inf  # by any check since the last one that a fit passed
        self.required = whole.free  # in the next working set, besides the supports of the fits so far
        self.sweeps_are_slow = False

    def learn(self, columns: Array, forecast: Forecast, has_passed: bool) -> None:
        """From the check of a working set with these `columns`."""
        self.forecast, self.n_wanting = forecast, len(forecast.overdue)
        is_nearer = self.n_wanting < self.fewest_wanting and self.whole.penalty.power == 1
        self.required = self.whole.free if has_passed or is_nearer else columns  # or the sets might cycle
        self.fewest_wanting = inf if has_passed else min(self.n_wanting, self.fewest_wanting)

    def next(self, alphas: list[float], done: list[SparseFit], tried: list[SparseFit]) -> Plan | None:
        """The next working set, or `None` if it might as well have every column from now on."""
        used = _union(self.required, *(sparse.support for sparse in done + tried))
        if len(alphas) == 1:
            return self._for_one(alphas, used, tried)
        return self._for_several(self._batch(alphas, len(used), len(tried)), used)

    def _for_several(self, alphas: list[float], used: Array) -> Plan | None:
        room = self._room(len(used), FEWEST_CANDIDATES)
        plan = self._with_candidates(alphas, used, room)
        if plan and len(plan.columns) == len(used) + room and not self.whole.loss.is_least_squares:
            return plan._replace(most_used=len(used) + 0.6 * room)  # there were more candidates than room
        return plan

    def _for_one(self, alphas: list[float], used: Array, tried: list[SparseFit]) -> Plan | None:
        rows, is_convex = self.rows, self.whole.penalty.power == 1
        share = self._likely_share(len(used)) if tried and is_convex else 0
        if share > (0.6 if self.whole.loss.is_least_squares else 0.75):
            return None
        if share > 0.3 and not self.sweeps_are_slow:  # sweeps over all columns need no copy and no check
            by_gram = gram_cost(rows, self.width, share)
            if sweeping_cost(rows, self.width, share) < by_gram:
                return Plan(self.whole.everything, alphas, share, instead=by_gram)
        # The Gram matrix of so many columns costs about as much as the pass that checks them.
        n_cheap = int(sqrt(1.5 * rows.pass_cost(1, kernels.GRADIENT) / (0.01 * rows.n_rows + 10)))
        room = self._room(len(used), max(min(n_cheap, self.n_wanting), FEWEST_CANDIDATES))
        all_came_in = tried and len(used) > 0.93 * len(tried[0].columns)
        if all_came_in and not len(used) < rows.n_rows < len(used) + 3 * room:  # see `_likely_share`
            room *= 3
        plan = self._with_candidates(alphas, used, room)
        return (
            plan._replace(effort=0.2, is_rough=True) if plan and is_convex and self.n_wanting > room else plan
        )

    def _likely_share(self, n_used: int) -> float:
        """Of the columns, that the optimum will use; or 0 where a jump to all of them would not help."""
        rows, n_likely = self.rows, n_used + self.n_wanting
        sees_all = isinstance(rows, Observations) and len(self.forecast.columns) == rows.n_columns
        # With more columns than rows a face lacks rank, and sheds them one at a time.
        return n_likely / rows.n_columns if sees_all and n_likely < rows.n_rows else 0

    def _batch(self, alphas: list[float], n_used: int, n_tried: int) -> list[float]:
        """As many alphas as a forecast can cover and one check can hold in memory, with no few left over."""
        batch = 12 if self.whole.loss.is_least_squares else 8  # where fits cost less, risk more of them
        batch = max(min(batch, 2**20 // len(self.forecast.columns)) // self.width, 1)
        count = 2 * batch if n_used < 32 else min(n_tried + batch, 2 * batch)
        return alphas[:count] if len(alphas) > count + batch // 2 else alphas

    def _room(self, n_used: int, fewest_coefficients: int) -> int:
        """How many columns may join the `n_used`."""
        return max(n_used, fewest_coefficients // self.width, 8)

    def _with_candidates(self, alphas: list[float], used: Array, room: int) -> Plan | None:
        threshold = self.whole.penalty.at(alphas[-1]).threshold
        columns = _union(used, self.forecast.candidates(threshold, used, room))
        if len(columns) > 0.9 * self.rows.n_columns:
            return None
        return Plan(columns, alphas, len(alphas) * (10 if self.sweeps_are_slow else 1))


def _union(*columns: Array) -> Array:
    """Several times as fast as `np.unique`, which hashes."""
    joined = np.sort(np.concatenate(columns))
    return joined[np.diff(joined, prepend=-1) > 0]
