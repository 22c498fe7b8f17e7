"""The fitted record of a model that goes on learning."""

import numpy as np
from numpy.typing import ArrayLike

from fastglm._kernels import kernels
from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.design.schema import Schema
from fastglm.families import Binomial, Family, Softmax, Tweedie
from fastglm.inputs.targets import read_offset
from fastglm.model import FittedModel
from fastglm.penalties import ElasticNetPenalty, Regularizer
from fastglm.solvers.sgd import State

FEW_ROWS = 4  # so few are predicted from the state, without working out every coefficient


class OnlineModel(FittedModel):
    """Its weights are those of the state of SGD, as that is now. They are read-only."""

    state: State

    def __init__(
        self, name: str, schema: Schema, state: State, classes: Array | None, has_offset: bool
    ) -> None:
        rule, (code, link_code, shape) = state.rule, state.rule.loss
        family: Family = Softmax(state.n_outputs) if code == kernels.SOFTMAX else Binomial()
        if not rule.has_classes:
            family = Tweedie(shape if link_code == kernels.LOG else 0)
        link = "logit" if rule.has_classes else "log" if link_code == kernels.LOG else "identity"
        penalty = Regularizer(rule.l1 + rule.l2, ElasticNetPenalty(rule.l1 / (rule.l1 + rule.l2 or 1)))
        vars(self).update(name=name, schema=schema, family=family, link=link, penalty=penalty, state=state)
        vars(self).update(classes=classes, fit_intercept=rule.has_intercept, has_offset=has_offset)

    @property
    def coef(self) -> Array:  # type: ignore[override]
        coef = self.schema.to_user(self.state.coef())
        coef.flags.writeable = False  # reordering makes a copy
        return coef if self.state.rule.has_classes else coef[0]

    @property
    def intercept(self) -> Array:  # type: ignore[override]
        intercepts = self.state.intercepts()
        intercepts.flags.writeable = False
        return intercepts

    def mean(self, X: Table | Design, offset: ArrayLike | None) -> Array:
        return self.respond(X, offset, self.state.rule.loss[1])[:, 0]

    def respond(self, X: Table | Design, offset: ArrayLike | None, response: int = kernels.IDENTITY) -> Array:
        state, is_plain = self.state, type(X) is np.ndarray and offset is None and self.schema.is_plain
        if is_plain and (out := kernels.predict_event(state, X, response)) is not None:
            return out
        design = self.design(X)
        n_entries = design.n_rows * (design.n_dense + design.nonzeros_a_row)
        if design.n_rows <= FEW_ROWS or n_entries < design.n_columns / 4:
            offsets = read_offset(offset, design.n_rows, state.n_outputs)
            if (out := kernels.predict_few(state, design.matrix, offsets, response)) is not None:
                return out
        return super().respond(design, offset, response)
