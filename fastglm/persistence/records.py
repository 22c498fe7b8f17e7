"""The dataclasses that a file may hold, and what must be true of them before a kernel sees them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastglm import families
from fastglm._kernels import kernels
from fastglm.crf.estimator import Tagger
from fastglm.crf.sequences import Pairs, Vocabulary
from fastglm.crf.tokens import MOST_LABELS
from fastglm.design.schema import Categories
from fastglm.filters.estimators import FilterState
from fastglm.penalties import Lp, Penalty
from fastglm.solvers import sgd as online
from fastglm.solvers.dispatch import Task
from fastglm.solvers.least_squares.incremental import Solved, SufficientStats


@dataclass(frozen=True, eq=False, repr=False)
class Unsaved:
    """Stands for a parameter that a file could not hold, such as a function. `fit` refuses it."""

    parameter: str
    kind: str

    def __repr__(self) -> str:
        return f"<a {self.kind} that was not saved: set {self.parameter} again>"


# The keys are part of the format: they stay when a class is renamed.
RECORDS: dict[str, type] = {
    "Binomial": families.Binomial,
    "CRFPairs": Pairs,
    "CRFTagger": Tagger,
    "Categories": Categories,
    "Digest": SufficientStats,
    "FilterState": FilterState,
    "Huber": families.Huber,
    "Loss": families.Loss,
    "Lp": Lp,
    "NegativeBinomial": families.NegativeBinomial,
    "Penalty": Penalty,
    "SGDRule": online.Rule,
    "SGDState": online.State,
    "Softmax": families.Softmax,
    "Solved": Solved,
    "Task": Task,
    "Tweedie": families.Tweedie,
    "Unsaved": Unsaved,
}


def vocabulary_of(*names: str) -> Vocabulary:
    """A file holds the names alone, so that the hash table is no part of the format."""
    vocabulary = Vocabulary()
    kernels.AttributeReader(vocabulary, True).read([[list(map(str.__str__, names))]])
    return vocabulary


def checked(record: Any, most: int) -> Any:
    """The record, if it holds together. Its file is too small for any count above `most`."""
    if isinstance(record, Task):
        sizes = record.n_targets, record.loss.n_outputs
        _require(record, all(type(size) is int and 0 < size <= most for size in sizes))
    elif isinstance(record, SufficientStats):
        _require(record, _is(record.root, 2) and _is(record.mean, 1))
        _require(record, record.mean.shape == record.root.shape[1:] and record.weight > 0)
    elif isinstance(record, Solved):
        _require(record, _is(record.centre, 1) and _is(record.intercept, 1) and record.weight > 0)
        p, n_targets = len(record.centre), len(record.intercept)
        _require(record, _is(record.upper, 2) and record.upper.shape == (1 + p, 1 + p))
        _require(record, _is(record.coef, 2) and record.coef.shape == (p, n_targets))
    elif isinstance(record, FilterState):
        _require(record, _is(record.weights, 1) and _is(record.history, 1) and _is(record.record, 1))
        _require(record, len(record.weights) == len(record.history) + 1)
    elif isinstance(record, online.State):
        _require(
            record, _is(record.records, 2) and _is(record.totals, 1) and _is(record.centred, 1, np.int32)
        )
        record = record.copy()  # which puts the records on cache lines
        _require(record, type(record.rule) is online.Rule and kernels.is_sound(record))
    elif isinstance(record, Tagger):
        _require(record, _is_sound_tagger(record))
    return record


def _is_sound_tagger(tagger: Tagger) -> bool:
    pairs, names = tagger.pairs, tagger.vocabulary
    if not (_is(pairs.starts, 1, np.int64) and _is(pairs.labels, 1, np.int32) and _is(tagger.weights, 1)):
        return False
    if not 0 < pairs.n_labels == len(tagger.classes) <= MOST_LABELS or tagger.n_attributes < 0:
        return False
    kernels.check_compressed(
        tagger.weights, pairs.labels, pairs.starts, len(pairs.starts) - 1, pairs.n_labels
    )
    return names is None or (type(names) is Vocabulary and names.size == tagger.n_attributes)


def _is(array: Any, ndim: int, dtype: type = np.float64) -> bool:
    return type(array) is np.ndarray and array.ndim == ndim and array.dtype == dtype


def _require(record: Any, holds: Any) -> None:
    if not holds:
        raise ValueError(f"the parts of a {type(record).__name__} do not fit together")
