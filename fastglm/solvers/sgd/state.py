"""What stochastic gradient descent has learned. `_kernels/sgd/state.pxi` describes the arrays."""

import threading
from copy import copy
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from math import isfinite
from typing import Any, Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import LINE, aligned_zeros
from fastglm._typing import Array
from fastglm.families.margins import LOSSES, link_of

SPARE_COLUMNS = 1 / 8  # the share by which the records grow at least, so that new levels seldom cost a copy
COUNTERS = list(kernels.read_counters(np.zeros(kernels.N_COUNTERS)))
FIRST_COUNTERS = {
    "ridge": 1e-300,
    "shrink": 1,
    "mixing": 1,
    "breadth": 1,
    "pace": 1,
    "gain": 1,
    "tail_unit": 1,
}


@dataclass(frozen=True)
class Rule:
    """How a row changes the model."""

    loss: str
    shape: float  # the loss's margin, width or power
    has_classes: bool  # y is the index of a class
    has_intercept: bool
    adaptive: bool  # the default steps, else eta0 / t**power_t
    l1: float
    l2: float
    eta0: float
    power_t: float
    average_from: float  # the first row whose iterate is averaged
    half_life: float

    @cached_property
    def fields(self) -> tuple[Any, ...]:
        """What the kernels take."""
        return (LOSSES[self.loss][0], link_of(self.loss), self.shape), *astuple(self)[2:]

    def continues(self, other: "Rule") -> bool:
        """Whether a state that `other` built means the same under this rule."""
        free = {name: getattr(other, name) for name in ("l1", "l2", "eta0", "power_t", "half_life")}
        return replace(self, **free) == other


def _aligned_zeros(shape: tuple[int, int], order: Any = "C") -> Array:
    return aligned_zeros(shape[0] * shape[1]).reshape(shape, order=order)


def _unsoft(x: Array, threshold: Array | float, old: Array) -> Array:
    """What soft thresholding turns into x. Where x is zero, it is as near to waking as `old`."""
    return np.where(x, x + np.copysign(threshold, x), np.clip(old, -threshold, threshold))


def _tags(count: int) -> Array:
    """What stands for a scale in the records of the head's columns."""
    return kernels.FIRST_TAG * (1 + np.arange(count) * np.finfo(float).eps)


class State:
    """The arrays that the kernels change in place. Whoever reads or changes them holds `lock`."""

    def __init__(self, rule: Rule, n_columns: int, n_outputs: int) -> None:
        self.rule, self.n_columns, self.n_outputs, self.lock = rule, n_columns, n_outputs, threading.RLock()
        self.records = self._blank_records(n_columns)
        self.head = np.zeros((kernels.WEIGHTS + 2 * n_outputs, 0))
        self.totals = np.zeros(len(COUNTERS) + 2 * n_outputs)  # the counters, the intercepts, their means
        self.set(**FIRST_COUNTERS)
        self._shown: tuple[bytes, Array] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__.pop("view", None)
        super().__setattr__(name, value)

    @cached_property
    def view(self) -> "kernels.StateView":
        """What the kernels take. It lasts until an attribute is set."""
        return kernels.StateView(self.rule.fields, self.n_columns, self.totals, self.records, self.head)

    def _blank_records(self, count: int) -> Array:
        if count >= 2**31:
            raise ValueError(f"X has {count:,} columns; the limit for SGD is {2**31 - 1:,}.")
        if self.rule.adaptive:
            return _aligned_zeros((count, 1 + self.n_outputs))
        return _aligned_zeros((count, self.n_outputs * (1 + isfinite(self.rule.average_from))), "F")

    def __getitem__(self, counter: str) -> float:
        return float(self.totals[COUNTERS.index(counter)])

    def set(self, **counters: float) -> None:
        for name, value in counters.items():
            self.totals[COUNTERS.index(name)] = value

    def _move_records(self, count: int) -> None:
        old, self.records = self.records[:count], self._blank_records(count)
        self.records[: len(old)] = old

    def _move_head(self, count: int) -> None:
        old, self.head = (
            self.head[:, : int(self["n_head"])],
            _aligned_zeros((len(self.head), count + -count % LINE)),
        )
        self.head[:, : old.shape[1]] = old

    def copy(self) -> Self:
        with self.lock:
            state = copy(self)
            state.totals, state.lock = self.totals.copy(), threading.RLock()
            state._move_records(self.n_columns)
            state._move_head(self.head.shape[1])
        return state

    def under(self, rule: Rule) -> "State":
        """This state if it can go on with `rule`, else a new one with its weights."""
        if rule is self.rule or rule.continues(self.rule):
            return self
        state = State(rule, self.n_columns, self.n_outputs)
        state.set_weights(self.coef(), self.intercepts() * rule.has_intercept)
        return state

    def widen(self, n_columns: int) -> None:
        if n_columns > len(self.records):
            self._move_records(max(n_columns, int(self.n_columns * (1 + SPARE_COLUMNS))))
        self.n_columns, self._shown = n_columns, None

    def make_room(self, n_entries: int) -> None:
        """What a kernel pauses for: a head that can admit so many columns, and numbers that stay in range.

        The arrays are replaced, so that a journal of the old ones still holds.
        """
        if not self.rule.adaptive:
            self._absorb_shrink()
            return
        self._move_head(min(int(1.25 * self["n_head"]) + n_entries, self.n_columns))
        if self["gain"] > kernels.LARGEST_GAIN:
            self._move_records(len(self.records))
            gain, head = kernels.LARGEST_GAIN, self.head  # a power of two, which leaves the last bits
            self.records[self.records[:, 0] > 0] /= gain
            head[[kernels.SCALE, kernels.TAIL_SCALE]] /= gain
            head[kernels.RATE] *= gain
            self.set(**{name: self[name] / gain for name in ("gain", "threshold", "step", "tail_unit")})
            self.set(ridge=self["ridge"] / gain + 1e-300)
            self.set(**{name: self[name] * gain for name in ("intercept_rate", "tail_length_sum")})

    def _absorb_shrink(self) -> None:
        """Move a textbook rule's `shrink` into the sums, before it underflows."""
        self._shown, mass = None, self["intercept_mass"]
        mean, threshold = self.coef().T, self["threshold"] * self["shrink"]
        self._move_records(len(self.records))
        sums, lags = np.hsplit(self.records[: self.n_columns], [self.n_outputs])
        sums *= self["shrink"]
        if mass:
            lags[:] = (sums - _unsoft(mean, threshold, sums)) * mass
        self.set(shrink=1, threshold=threshold, mass=mass, threshold_lag=0)

    def coef(self) -> Array:
        """A read-only row of coefficients for each output. They are kept until the state changes."""
        with self.lock:
            if not self._shown or self._shown[0] != self.totals.tobytes():
                kernels.read_weights(
                    self, coef := np.empty((self.n_columns, self.n_outputs)), np.empty(self.n_outputs)
                )
                coef.flags.writeable = False
                self._shown = self.totals.tobytes(), coef
            return self._shown[1].T

    def intercepts(self) -> Array:
        with self.lock:
            kernels.read_weights(self, np.empty((0, self.n_outputs)), intercepts := np.empty(self.n_outputs))
        return intercepts

    def tiny_columns(self) -> Array:
        """Those that have had non-zeros, but none whose square is large enough to give a scale."""
        head, scales = self.head[:, : int(self["n_head"])], self.records[: self.n_columns, 0]
        lacks_scale = (head[kernels.COUNT] > 0) & (head[kernels.SCALE] < kernels.SMALLEST_SCALE)
        in_head = head[kernels.COLUMN, lacks_scale & (head[kernels.CENTRE] ** 2 < kernels.SMALLEST_SCALE)]
        in_tail = np.flatnonzero((scales > 0) & (scales < kernels.SMALLEST_SCALE))
        return np.concatenate([in_head.astype(np.intp), in_tail])

    def set_weights(self, coef: Array, intercepts: Array) -> None:
        """Go on from these weights, with the steps that the state has reached. The mean starts again."""
        records, threshold, n_outputs = self.records[: self.n_columns], self["threshold"], self.n_outputs
        if self.rule.adaptive:
            head = self.head[:, : int(self["n_head"])]
            scales = records[:, :1].clip(0)
            in_head = coef[:, head[kernels.COLUMN].astype(np.intp)]
            weights = head[kernels.WEIGHTS :][:n_outputs]
            weights[:] = _unsoft(in_head, threshold * head[kernels.RATE], weights)
            sums = _unsoft(coef.T * (scales + self["ridge"]), threshold, records[:, 1:])
            records[:, 1:] = np.where(scales > 0, sums, coef.T)
            intercepts = intercepts + in_head @ head[kernels.CENTRE]
        else:
            records[:, :n_outputs] = _unsoft(coef.T / self["shrink"], threshold, records[:, :n_outputs])
            records[:, n_outputs:] = 0
        self.totals[len(COUNTERS) :], self._shown = np.r_[intercepts, np.zeros(n_outputs)], None
        self.set(mass=0, intercept_mass=0, threshold_lag=0, averaged=0, mixing_step=0, mixing=1, has_level=1)

    def start_scales(self, scales: Array) -> None:
        """Give a blank state settled scales."""
        self.records[:, 0] = (scales.view(np.int64) & ~kernels.SCALE_NOTES).view(float)

    def start_head(self, columns: Array, centres: Array, counts: Array, squares: Array) -> None:
        """Fill an empty head with columns whose scales and statistics are known. Their weights are lost."""
        self._move_head(len(columns))
        head, scales = self.head[:, : len(columns)], self.records[columns, 0]
        head[[kernels.COLUMN, kernels.CENTRE, kernels.COUNT, kernels.SQUARES]] = (
            columns,
            centres,
            counts,
            squares,
        )
        head[kernels.SCALE], head[kernels.RATE] = scales, (scales > 0) / (scales + self["ridge"])
        head[kernels.MEAN_THRESHOLD] = self["threshold"] * head[kernels.RATE]
        head[kernels.LIMIT] = np.where(scales > 0, 1e150, 0)  # until the first revision
        self.records[columns, 0] = _tags(len(columns))
        self.set(n_head=len(columns))

    def document(self) -> dict[str, Any]:
        """The fields of a saved state. It has the records of only the columns that have been seen."""
        with self.lock:
            records, n_head = self.records[: self.n_columns], int(self["n_head"])
            in_tail = records[:, 0] != 0
            for field in records.T[1:]:
                in_tail |= field != 0
            in_tail[self.head[kernels.COLUMN, :n_head].astype(np.intp)] = False
            return {
                "rule": self.rule,
                "n_columns": self.n_columns,
                "counters": kernels.read_counters(self.totals),
                "intercepts": self.totals[len(COUNTERS) :].reshape(2, -1).copy(),
                "head": self.head[:, :n_head].copy(),
                "room": self.head.shape[1],  # it decides which rows go in blocks, and so how they round
                "columns": np.flatnonzero(in_tail).astype(np.min_scalar_type(self.n_columns)),
                "records": records[in_tail],
            }

    @classmethod
    def from_document(cls, fields: dict[str, Any]) -> Self:
        """The state, if it is safe for the kernels to follow."""
        rule, counters, head, records = (fields[name] for name in ("rule", "counters", "head", "records"))
        state = cls(rule, fields["n_columns"], fields["intercepts"].shape[1])
        columns = np.concatenate([fields["columns"], head[kernels.COLUMN]]).astype(np.int64)
        sizes = [value for name, value in counters.items() if name != "curvature_sum"]
        is_sound = (
            counters.keys() == set(COUNTERS)
            and (state.n_outputs == 1 or (state.n_outputs > 2 and rule.has_classes))
            and head.shape == (len(state.head), counters["n_head"] * rule.adaptive)
            and head.shape[1] == counters["n_head"]
            and records.shape == (len(fields["columns"]), state.records.shape[1])
            and 0 <= columns.min(initial=0) <= columns.max(initial=0) < max(state.n_columns, 1)
            and len(np.unique(columns)) == len(columns)
            and all(0 <= size < np.inf for size in [*sizes, rule.l1, rule.l2, 1 / rule.half_life])
            and (head[[kernels.VARIANCE, kernels.SCALE, kernels.COUNT, kernels.TAIL_SCALE]] >= 0).all()
            and (not rule.adaptive or (records[:, 0] >= 0).all())
        )
        if not (is_sound and rule.fields):
            raise ValueError("the parts of an SGDState do not fit together")
        state.set(**counters)
        state.totals[len(COUNTERS) :], state.head = fields["intercepts"].ravel(), head
        state.records[columns[: len(records)]] = records
        state.records[columns[len(records) :], 0] = _tags(head.shape[1])
        state._move_head(min(max(fields["room"], head.shape[1]), state.n_columns))
        return state
