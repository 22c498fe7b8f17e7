"""A model of one output with the rows that it was fitted to, as tariffs and plots of terms need them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, counted_rows
from fastglm.design.schema import FrameView
from fastglm.exceptions import warn
from fastglm.inference import explain
from fastglm.inference.analysis import Options
from fastglm.inference.covariance import Errors, Uncertainty, uncertainty_of
from fastglm.inference.fitted import TINY
from fastglm.inference.wald import quantile
from fastglm.inputs.batch import open_rows, refuse_other_order
from fastglm.inputs.tables import match_schema
from fastglm.inputs.targets import read_offset, read_weights, refuse_zero_weights
from fastglm.inputs.training import Targets, Training
from fastglm.model import FittedModel


@dataclass
class Portfolio:
    """The fields are as the user gave them. y may be absent: expected information does not depend on it."""

    model: FittedModel
    X: Table
    y: ArrayLike | None
    sample_weight: ArrayLike | None
    offset: ArrayLike | None
    options: Options
    errors: Errors

    def __post_init__(self) -> None:
        model = self.model
        if model.n_outputs > 1:
            raise ValueError(f"This needs one target or two classes, but {model.name} has {model.n_outputs}.")
        self.errors.check()
        table, _, weights = open_rows(self.X, self.y, self.sample_weight, self.offset)
        refuse_other_order(self.X, groups=self.errors.groups)
        n_rows = table.n_rows
        refuse_zero_weights(weights)
        self.design: Design = match_schema(table, model.schema, model.name, counted_rows(weights))
        self.view = model.schema.matched(table) if isinstance(table, FrameView) else None
        offset, is_log = read_offset(self.offset, n_rows, 1, self.design.offset), model.loss.is_multiplicative
        self.exposure = np.ones(n_rows) if weights is None else weights
        is_unweighted_fit = model.optimum and model.optimum.total_weight == n_rows != self.exposure.sum()
        if is_unweighted_fit and weights is not None:  # so they can only be the exposure
            self.sample_weight = None
            if model.has_offset and self.offset is None and is_log:
                self.offset = np.log(weights + TINY)
        elif is_log and offset is not None:
            self.exposure = self.exposure * np.exp(offset)

    def effects(self, contrasts: Any, level: float | None) -> Array:
        """The `contrasts` of the intercept and the coefficients, and their limits, as three columns."""
        model = self.model
        estimate = contrasts @ np.r_[np.ravel(model.intercept), model.design_coef()[:, 0]]
        reach = np.full(len(estimate), np.nan)
        if level is not None and quantile(level, None) and self.uncertainty:
            reach = quantile(level, self.uncertainty.df) * self.uncertainty.std_errors(contrasts)
        return np.column_stack([estimate, estimate - reach, estimate + reach])

    @cached_property
    def uncertainty(self) -> Uncertainty | None:
        model, response, view = self.model, self.model.schema.response, self.view
        try:
            if model.has_offset and self.offset is None:
                raise ValueError("The model was fitted with an offset: pass it as offset=.")
            if self.y is not None or (response and view and all(map(view.has, response.inputs))):
                training = explain.training_of(model, self.X, self.y, self.sample_weight, self.offset)
                return uncertainty_of(explain.analyse(model, training, self.options), self.errors)
            analysis = explain.analyse_unchecked(model, self._without_y(), self.options)
            return uncertainty_of(analysis, self.errors)
        except ValueError as error:
            warn(f"There are no intervals, for which level=None does not ask. {error}")
            return None

    def _without_y(self) -> Training:
        """With the predictions in its place."""
        model, design, dispersion = self.model, self.design, self.options.dispersion
        is_estimated = model.family.has_dispersion if dispersion is None else isinstance(dispersion, str)
        is_reweighted = model.optimum and model.optimum.class_weight is not None
        is_robust = self.errors.cov_type != "nonrobust"
        if explain.has_summary(model) and (is_estimated or is_reweighted or is_robust):
            raise ValueError("The errors of this model depend on y: pass it as y=.")
        weights = read_weights(self.sample_weight, design.n_rows)
        offset = read_offset(self.offset, design.n_rows, 1, design.offset)
        means = model.respond(design, self.offset, model.loss.response)[:, 0]
        rows = Observations(design, means, weights, offset)
        targets = Targets((), model.classes, rows.total_weight())
        return Training(rows, model.schema, targets, weights is not None, offset is not None)
