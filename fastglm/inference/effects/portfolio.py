"""A model of one output with the rows that it was fitted to, as tariffs and plots of terms need them."""

from functools import cached_property
from typing import Any

import numpy as np

from fastglm._typing import Array, Data
from fastglm.design.observations import Observations, counted_rows
from fastglm.design.schema import FrameView
from fastglm.exceptions import warn
from fastglm.inference import explain
from fastglm.inference.analysis import Options
from fastglm.inference.covariance import Uncertainty, uncertainty_of
from fastglm.inference.fitted import TINY
from fastglm.inference.wald import quantile
from fastglm.inputs.batch import open_rows, refuse_other_order
from fastglm.inputs.tables import match_schema
from fastglm.inputs.targets import read_offset, read_weights, refuse_zero_weights
from fastglm.inputs.training import Targets, Training
from fastglm.model import FittedModel


class Portfolio:
    """y may be absent from the data, since the expected information does not depend on it."""

    def __init__(self, model: FittedModel, data: Data, options: Options) -> None:
        if model.n_outputs > 1:
            raise ValueError(f"This needs one target or two classes, but {model.name} has {model.n_outputs}.")
        self.model, self.data, self.options = model, data, options.checked()
        (X, y, _, offset), (table, _, weights) = data, open_rows(data)
        refuse_other_order(X, groups=options.groups)
        refuse_zero_weights(weights)
        self.design = match_schema(table, model.schema, model.name, counted_rows(weights))
        self.view = model.schema.matched(table) if isinstance(table, FrameView) else None
        total, is_log = read_offset(offset, table.n_rows, 1, self.design.offset), model.loss.is_multiplicative
        self.exposure = np.ones(table.n_rows) if weights is None else weights
        is_unweighted_fit = model.optimum and model.optimum.total_weight == table.n_rows
        if is_unweighted_fit and weights is not None and weights.sum() != table.n_rows:  # they are exposure
            stands_in = model.has_offset and offset is None and is_log
            self.data = X, y, None, np.log(weights + TINY) if stands_in else offset
        elif is_log and total is not None:
            self.exposure = self.exposure * np.exp(total)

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
        _, y, _, offset = self.data
        try:
            if model.has_offset and offset is None:
                raise ValueError("The model was fitted with an offset: pass it as offset=.")
            if y is not None or (response and view and all(map(view.has, response.inputs))):
                return uncertainty_of(explain.analyse(model, self.data, self.options))
            return uncertainty_of(explain.analyse_unchecked(model, self._without_y(), self.options))
        except ValueError as error:
            warn(f"There are no intervals, for which level=None does not ask. {error}")
            return None

    def _without_y(self) -> Training:
        """With the predictions in its place."""
        model, design, dispersion = self.model, self.design, self.options.dispersion
        is_estimated = model.family.has_dispersion if dispersion is None else isinstance(dispersion, str)
        is_reweighted = model.optimum and model.optimum.class_weight is not None
        is_robust = self.options.cov_type != "nonrobust"
        if explain.has_summary(model) and (is_estimated or is_reweighted or is_robust):
            raise ValueError("The errors of this model depend on y: pass it as y=.")
        _, _, sample_weight, offset = self.data
        weights = read_weights(sample_weight, design.n_rows)
        means = model.respond(design, offset, model.loss.response)[:, 0]
        offset = read_offset(offset, design.n_rows, 1, design.offset)
        rows = Observations(design, means, weights, offset)
        targets = Targets((), model.classes, rows.total_weight())
        return Training(rows, model.schema, targets, weights is not None, offset is not None)
