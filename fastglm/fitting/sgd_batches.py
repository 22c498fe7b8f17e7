"""Passes of stochastic gradient descent over batches that need not fit in memory."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, islice
from typing import Any

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array, Data
from fastglm.fitting.online import OnlineModel
from fastglm.fitting.progress import showing_loss
from fastglm.fitting.sgd import Learner, check_classes
from fastglm.inputs.batch import is_empty, naming_batch, open_rows
from fastglm.inputs.streams import Stream
from fastglm.inputs.survey import Classes
from fastglm.inputs.targets import Labels, Numbers, UnknownLabelError, read_array, weigh_classes
from fastglm.solvers.sgd.epochs import History, Schedule, run_epochs
from fastglm.solvers.sgd.state import State

NO_ROWS = (
    "A pass found no rows of positive weight. open_batches must start again each time that it is called."
)

Numbered = tuple[int, Data]  # a batch with its index


@dataclass
class Passes:
    """The batches of a source, and how to learn from them."""

    source: Stream
    start: Callable[[Array | None], tuple[Learner, OnlineModel | None]]  # given the classes
    schedule: Schedule
    verbose: bool

    def _open(self) -> Iterator[Numbered]:
        return ((index, data) for index, data in enumerate(self.source.items()) if not is_empty(data[0]))

    def _count_labels(self, batches: Iterator[Numbered]) -> Classes:
        """The labels of some batches, and the weight of each."""
        found = []
        for index, data in batches:
            with naming_batch(index):
                table, y, weights = open_rows(data, self.source.response)
                found.append(Classes.of(read_array(y, "y", table.n_rows), weights))
        if not found:
            raise ValueError(NO_ROWS)
        return reduce(Classes.joined, found)

    def _run(
        self, learner: Learner, model: OnlineModel | None, first_pass: Iterator[Numbered]
    ) -> tuple[OnlineModel, History]:
        def learn(visit: int) -> tuple[State, float]:
            nonlocal model
            loss = weight = 0.0
            for index, data in self._open() if visit == kernels.LATER_VISIT else first_pass:
                with naming_batch(index):
                    model, own, chunk = learner.learn(model, data, visit=visit)
                loss, weight = loss + own, weight + chunk.weight
                show(len(chunk.y), loss / (weight or 1))
            if not (model and weight):
                raise ValueError(NO_ROWS)
            return model.state, loss / weight

        with showing_loss(self.verbose, unit=" rows", unit_scale=True) as show:
            history = run_epochs(learn, replace(self.schedule, shuffle=False))
        assert model
        return model, history

    def fit(self, y: Numbers | Labels) -> tuple[OnlineModel, History]:
        """The first batch usually has every class. If not, or to balance them, a pass counts labels."""
        if isinstance(y, Numbers):
            return self._run(*self.start(None), self._open())
        is_balanced = y.class_weight == "balanced"
        if not is_balanced:
            batches = self._open()
            first = list(islice(batches, 1))
            if len(classes := self._count_labels(iter(first))[0]) > 1:
                with suppress(UnknownLabelError):
                    return self._run(*self.start(check_classes(classes)), chain(first, batches))
        classes, totals = self._count_labels(self._open())
        learner, model = self.start(check_classes(classes))
        if is_balanced:
            weights: Any = weigh_classes("balanced", classes, np.arange(len(classes)), totals)
            by_class = dict(zip(classes.tolist(), weights.tolist(), strict=True))
            learner.reading = learner.reading._replace(y=Labels(by_class))
        return self._run(learner, model, self._open())
