"""The record of a fit. Predictions, scores, summaries, plots, files and exports read nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastglm._kernels import kernels
from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.design.schema import Schema, Term
from fastglm.design.schema.encoding import FewRows
from fastglm.design.schema.frames import as_event
from fastglm.families import Family, Loss, Softmax
from fastglm.inputs.batch import refuse_other_order
from fastglm.inputs.tables import match_schema, open_table
from fastglm.inputs.targets import read_offset
from fastglm.penalties import Regularizer

NEVER = -1e30  # the intercept of a class whose probability is 0


class Optimum(NamedTuple):
    """What a summary must know of a batch fit, since the parameters may have changed after it."""

    total_weight: float
    converged: bool
    separating: Array | None  # the design columns whose coefficients have no finite optimum
    tol: float
    class_weight: Mapping[Any, float] | str | None
    alphas: list[float] | None  # where each target has a penalty strength of its own
    estimates_shape: bool  # whether the family's parameter was fitted too
    slope_root: Array | None = None  # see `Fit`. With the rank, it spares a summary the elimination.
    rank: int | None = None  # of the centred X


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A model of `X @ coef.T + intercept`. It holds no training data."""

    name: str  # the estimator's, for messages
    schema: Schema
    family: Family
    link: str
    penalty: Regularizer  # on the summed loss, by design column
    coef: Array  # `coef_`: in the order of the user's columns, and read without a copy if in Fortran order
    intercept: Array | float
    classes: Array | None
    fit_intercept: bool
    has_offset: bool
    optimum: Optimum | None = None  # None for a stream, which has none
    absent: Array | None = None  # labels whose training rows all had weight 0

    @cached_property
    def loss(self) -> Loss:
        return Loss(self.family, self.link)

    @property
    def n_outputs(self) -> int:
        """The linear predictors of a row."""
        return len(np.atleast_2d(self.coef))

    @property
    def n_targets(self) -> int:
        """The models that were fitted side by side: one for each column of y, or each one-vs-rest class."""
        return self.n_outputs // self.loss.n_outputs

    @property
    def one_vs_rest(self) -> bool:
        return self.classes is not None and len(self.classes) > 2 and self.loss.n_outputs == 1

    @property
    def for_all_labels(self) -> "FittedModel":
        """The model with an output for each absent label too, since ensembles expect one for each of y's."""
        return self if self.absent is None else self._widened

    @cached_property
    def _widened(self) -> "FittedModel":
        assert self.classes is not None and self.absent is not None
        coef, intercept, count = self.coef, np.asarray(self.intercept), len(self.absent)
        if len(coef) == 1:  # softmax of 0 and the log-odds gives the same chances
            coef, intercept = np.vstack([0 * coef, coef]), np.append(0, intercept)
        order = np.argsort(labels := np.concatenate([self.classes, self.absent]))
        return replace(
            self,
            family=self.family if self.one_vs_rest else Softmax(len(labels)),
            coef=np.pad(coef, [(0, count), (0, 0)])[order],
            intercept=np.pad(intercept, (0, count), constant_values=NEVER)[order],
            classes=labels[order],
            absent=None,
        )

    def offset_to_score(self, offset: ArrayLike | None) -> ArrayLike | None:
        """The given offset. A score that forgot it would rank models wrongly, and nothing would show that."""
        if offset is None and self.has_offset:
            raise ValueError(
                f"{self.name} was fitted with an offset, so score needs one too. Pass offset=, or offset=0 "
                "for none. In a search, route it with set_score_request(offset=True)."
            )
        return offset

    def design_coef(self) -> Array:
        """A copy of `coef` as solvers hold it: a row for each design column, a column for each output."""
        return self.schema.to_design(np.array(self.coef, np.float64, ndmin=2)).T

    def coef_by_term(self) -> list[tuple[Term, Array]]:
        """Each term with its coefficients: a row for each of its names, and a column for each output."""
        coef, terms = np.array(self.coef, np.float64, ndmin=2).T, self.schema.terms
        if len(coef) != self.schema.width:
            raise ValueError("The shape of coef_ does not fit the columns of X.")
        return list(zip(terms, np.split(coef, np.cumsum([term.width for term in terms])[:-1]), strict=True))

    def design(self, X: Table | Design) -> Design:
        """X, encoded as the training table was."""
        return X if isinstance(X, Design) else match_schema(open_table(X), self.schema, self.name)

    def _design_and_coef(self, X: Table | Design) -> tuple[Design, Array]:
        """A few rows of a frame read only their own coefficients, however many other levels there are."""
        schema, coef = self.schema, np.asarray(self.coef)
        if type(X) is np.ndarray or coef.shape[-1:] != (schema.width,):
            return self.design(X), schema.to_design(coef)
        event = X if type(X) is dict else schema.names and as_event(X)
        if event and (row := schema.event(event)) is not None:
            few = FewRows(row, 1, None)
        elif event and schema.names and (found := schema.formula_event(event)):
            few = FewRows(found[0], 1, found[1])
        elif FewRows.suit(design := self.design(X)) and not schema.is_plain:
            few = FewRows(design.matrix, design.n_rows, design.offset)
        else:
            return design, schema.to_design(coef)
        return few, coef.take(schema.user_columns(few.columns), -1)

    def respond(self, X: Table | Design, offset: ArrayLike | None, response: int = kernels.IDENTITY) -> Array:
        """A function of the linear predictors, with a column for each output."""
        design, coef = self._design_and_coef(X)
        coef = np.ascontiguousarray(coef.T if coef.ndim == 2 else coef[:, None], np.float64)
        intercept = np.array(self.intercept, np.float64, ndmin=1)
        if len(intercept) != coef.shape[1]:
            intercept = np.broadcast_to(intercept, coef.shape[1]).copy()
        if offset is not None or design.offset is not None:
            refuse_other_order(X, offset=offset)
            offset = read_offset(offset, design.n_rows, len(intercept), design.offset)
        try:
            return design.predictor(coef, intercept, offset, response)
        except FloatingPointError:
            self.schema.refuse_non_finite(self.design(X))
            raise ValueError("The linear predictor overflows: X or the coefficients are too large.") from None

    def mean(self, X: Table | Design, offset: ArrayLike | None) -> Array:
        """The predicted mean of y, with a column for each target if `coef` has a row for each."""
        mean = self.respond(X, offset, self.loss.response)
        return mean if np.ndim(self.coef) == 2 else mean[:, 0]

    def probabilities(self, X: Table | Design, offset: ArrayLike | None) -> Array:
        """The probability of each class."""
        if self.classes is None or len(self.classes) == 2:
            return self.respond(X, offset, kernels.TWO_CLASSES)
        response = kernels.ONE_VS_REST_CLASSES if self.one_vs_rest else kernels.SOFTMAX_CLASSES
        return self.respond(X, offset, response)

    def labels(self, X: Table | Design, offset: ArrayLike | None, threshold: float) -> Array:
        """The likeliest class; of two, the second wherever the linear predictor is above `threshold`."""
        assert self.classes is not None
        if len(self.classes) > 2:
            return self.classes.take(self.respond(X, offset, kernels.LIKELIEST_CLASS)[:, 0].astype(np.intp))
        return self.classes.take(self.respond(X, offset)[:, 0] > threshold)
