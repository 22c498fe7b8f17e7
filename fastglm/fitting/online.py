"""The fitted record of a model that goes on learning."""

import numpy as np
from numpy.typing import ArrayLike

from fastglm._kernels import kernels
from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.design.schema import Schema
from fastglm.design.schema.frames import as_event
from fastglm.families import Binomial, Family, Softmax, Tweedie
from fastglm.inputs.batch import refuse_other_order
from fastglm.inputs.targets import read_offset
from fastglm.model import FittedModel
from fastglm.penalties import ElasticNetPenalty, Regularizer
from fastglm.solvers.sgd.state import State

FEW_ROWS = 4  # so few are predicted from the state, without working out every coefficient


class OnlineModel(FittedModel):
    """Its weights are those of the state of SGD, as that is now. They are read-only."""

    state: State

    def __init__(
        self, name: str, schema: Schema, state: State, classes: Array | None, has_offset: bool
    ) -> None:
        rule, (code, link_code, shape) = state.rule, state.rule.fields[0]
        family: Family = Softmax(state.n_outputs) if code == kernels.SOFTMAX else Binomial()
        if not rule.has_classes:
            family = Tweedie(shape if link_code == kernels.LOG else 0)
        link = "logit" if rule.has_classes else "log" if link_code == kernels.LOG else "identity"
        penalty = Regularizer(rule.l1 + rule.l2, ElasticNetPenalty(rule.l1 / (rule.l1 + rule.l2 or 1)))
        vars(self).update(name=name, schema=schema, family=family, link=link, penalty=penalty, state=state)
        vars(self).update(classes=classes, fit_intercept=rule.has_intercept, has_offset=has_offset)

    def copy(self, classes: Array | None) -> "OnlineModel":
        """With a state of its own, and these labels."""
        return OnlineModel(self.name, self.schema, self.state.copy(), classes, self.has_offset)

    @property
    def coef(self) -> Array:  # type: ignore[override]
        coef = self.schema.to_user(self.state.coef()[:, : self.schema.width])
        coef.flags.writeable = False  # reordering makes a copy
        return coef if self.state.rule.has_classes else coef[0]

    @property
    def intercept(self) -> Array:  # type: ignore[override]
        intercepts = self.state.intercepts()
        intercepts.flags.writeable = False
        return intercepts

    def mean(self, X: Table | Design, offset: ArrayLike | None) -> Array:
        return self.respond(X, offset, self.state.rule.fields[0][1])[:, 0]

    def event(self, X: Table | Design) -> "Array | kernels.Matrix | None":
        """X for the kernels' short way, if it is an array of plain numbers or a table of one row."""
        if type(X) is np.ndarray:
            return X if self.schema.is_plain else None
        if type(X) is dict:
            return self.schema.event(X)
        return self.schema.event(event) if self.schema.names and (event := as_event(X)) else None

    def _design_and_coef(self, X: Table | Design) -> tuple[Design, Array]:
        return self.design(X), self.state.coef()[:, : self.schema.width]

    def respond_to_event(self, X: Table | Design, response: int) -> Array | None:
        """`respond` the short way, or `None` if X must take the long one."""
        with self.state.lock:
            row = self.event(X)
            return None if row is None else kernels.predict_few(self.state, row, None, response)

    def respond(self, X: Table | Design, offset: ArrayLike | None, response: int = kernels.IDENTITY) -> Array:
        if offset is None and (out := self.respond_to_event(X, response)) is not None:
            return out
        refuse_other_order(X, offset=offset)
        with (state := self.state).lock:
            if self.schema.names and (event := as_event(X)) and (found := self.schema.formula_event(event)):
                offsets = read_offset(offset, 1, state.n_outputs, found[1])
                if (out := kernels.predict_few(state, found[0], offsets, response)) is not None:
                    return out
            design = self.design(X)
            n_entries = design.n_rows * (design.n_dense + design.nonzeros_a_row)
            if design.n_rows <= FEW_ROWS or n_entries < design.n_columns / 4:
                offsets = read_offset(offset, design.n_rows, state.n_outputs, design.offset)
                if (out := kernels.predict_few(state, design.matrix, offsets, response)) is not None:
                    return out
            return super().respond(design, offset, response)
