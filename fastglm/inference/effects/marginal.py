"""Average marginal effects, with standard errors by the delta method."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from fastglm._typing import Array, Table
from fastglm.design.formula.parts import OfNumber
from fastglm.design.formula.product import parts_of
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows, counted_rows
from fastglm.design.schema import FrameView, Schema
from fastglm.inference.analysis import Analysis
from fastglm.inference.covariance import uncertainty_of
from fastglm.inference.effects.variables import (
    Chosen,
    Grid,
    Scenario,
    Share,
    Variable,
    is_step,
    named,
    variables_of,
)
from fastglm.inference.fitted import Fitted
from fastglm.inference.notes import listed, notes_on
from fastglm.inference.report import Report, Reported, make_frame
from fastglm.inference.wald import Estimates
from fastglm.inputs.tables import open_table
from fastglm.solvers.linalg.qr import pieces

STEP = 1e-5  # of a central difference, beside the column's spread: it leaves ten digits

# An `Effects` array holds sums over the rows, by effect and class. Along its last two axes are the gradient
# in each run's intercept and coefficients, and then the effect itself, which is the same for each run.
Effects = Array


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


def marginal_effects(analysis: Analysis, X: Table, columns: Any) -> MarginalEffects:
    model, fitted, uncertainty = analysis.model, analysis.fitted, uncertainty_of(analysis)
    variables = variables_of(model.schema)
    chosen = [own for own in variables.values() if not (own.is_shrunk or own.is_absorbed)]
    chosen = chosen if columns is None else named(variables, columns)
    if not chosen:
        raise ValueError("There is no column to take the effect of. Name some with columns=.")
    predicted = analysis.rows.map(Observations.counted).map(fitted.predicted)
    averages = Averages(model.schema, fitted, predicted, _view(model.schema, X, analysis.rows))
    names, parts = zip(*map(averages.of, chosen), strict=True)
    labels, sums = [name for own in names for name in own], np.concatenate(parts) / predicted.total_weight()
    if fitted.is_softmax and model.classes is not None:
        labels = [f"{label}: {name}" for label in model.classes for name in labels]
    sums = sums.swapaxes(0, 1).reshape(len(labels), fitted.n_runs, -1)
    std_error = uncertainty.std_errors(sums[:, :, :-1].reshape(len(labels), -1))
    notes = notes_on(analysis, uncertainty.n_groups)
    if (is_open := np.isnan(std_error)).any():
        notes.append(listed("The data give no error, or the terms no slope, for", labels, is_open))
    title = f"{model.name}: average marginal effects on the mean"
    return MarginalEffects(title, labels, sums[:, 0, -1].copy(), std_error, notes, uncertainty.df)


def _view(schema: Schema, X: Table, rows: Rows) -> FrameView | None:
    """The rows of positive weight, if X is a frame in memory."""
    if not (isinstance(rows, Observations) and isinstance(table := open_table(X), FrameView)):
        return None
    return schema.matched(table if (counted := counted_rows(rows.weights)) is None else table.take(counted))


@dataclass
class Averages:
    """The effects of each variable, summed over the `predicted` rows."""

    schema: Schema
    fitted: Fitted
    predicted: Rows
    view: FrameView | None

    def of(self, variable: Variable) -> tuple[list[str], Effects]:
        key, offset = variable.key, self.schema.offset
        offset = offset if offset and key in offset.inputs else None
        if variable.is_plain and not offset:
            return [variable.name], self._of_plain_number(variable)
        is_number = not (variable.factor or variable.is_cut)

        def takes(term: Any) -> bool:  # a band has no slope
            has_steps = any(is_step(part) and key in part.inputs for part in parts_of(term))
            return key in term.inputs and not (is_number and has_steps)

        share = replace(Share.of(self.schema, [key], takes), offset=offset)
        if is_number:
            return [variable.name], self._of_number(variable, share)
        if variable.factor:
            grid = variable.levels(self.view)
        else:
            grid = variable.coded(view := self._in_memory(variable)[1], np.ones(view.n_rows), 0)[0]
        at_levels = self._at_levels_alone if share.inputs == [key] and not offset else self._at_levels
        sums, base = at_levels(variable, share, grid), grid.base or 0
        names = [f"{variable.name}[{label}]" for k, label in enumerate(grid.labels) if k != base]
        return names, np.delete(sums - sums[base], base, axis=0)

    def _in_memory(self, variable: Variable) -> tuple[Observations, FrameView]:
        if not self.view:
            raise ValueError(
                f"The effect of {variable.name} passes through an interaction or a function, for which X "
                "must be in memory. Call its compute(), or name other columns."
            )
        return self.predicted.gathered(), self.view

    def _sum(self, of_piece: Callable[[Observations], Effects], width: int) -> Effects:
        """Over all the rows, in pieces if each takes `width` numbers."""
        rows = self.predicted
        return rows.fold(lambda b: reduce(np.add, map(of_piece, pieces(b, width) if width > 1 else [b])))

    @cached_property
    def _of_predictors(self) -> Effects:
        """The effects of adding to each run's predictor."""
        loss, units = self.fitted.loss, np.eye(self.fitted.loss.n_outputs)[-self.fitted.n_runs :]

        def of_piece(piece: Observations) -> Effects:
            response = loss.response_at(_predictors(piece))
            return np.array([_summed(piece.design, piece.weights, *response.along(unit)) for unit in units])

        return self._sum(of_piece, loss.n_outputs**2)

    def _of_plain_number(self, variable: Variable) -> Effects:
        """Its coefficient times the effect of the predictor itself, which one pass finds for all."""
        fitted, column = self.fitted, variable.column
        assert column is not None
        sums = np.tensordot(fitted.against_first_class(fitted.coef[[column]])[:, 0], self._of_predictors, 1)
        sums[:, :, 1 + column] += self._of_predictors[:, :, 0, -1].T
        return sums[None]

    def _of_number(self, variable: Variable, share: Share) -> Effects:
        """The slopes of its terms come from a central difference, and all else from the chain rule."""
        (block, view), fitted = self._in_memory(variable), self.fitted
        x = view.numbers(variable.key).astype(np.float64)
        step: Array | float = STEP * (x.std() or 1)
        arguments = [part.x.strip("`") for part in variable.parts if isinstance(part, OfNumber)]
        if share.offset or set(arguments) - {variable.key}:  # stay clear of a logarithm's pole
            step = np.where(x == 0, step, np.minimum(step, STEP * abs(x)))
        ends = x + step, x - step
        try:
            above, below = (share.design(Scenario(len(x), {variable.key: Chosen(end)}, view)) for end in ends)
        except ValueError:  # some row is at the end of a domain, as 0 is for a square root, and has no slope
            return np.full((1, fitted.loss.n_outputs, fitted.n_runs, 2 + block.n_columns), np.nan)
        width = (ends[0] - ends[1])[:, None]
        slopes = (share.predictor(above, fitted.coef) - share.predictor(below, fitted.coef)) / width
        response = fitted.loss.response_at(_predictors(block))
        sums = _summed(block.design, block.weights, *response.along(slopes))
        per_width = block.weight_of_each() / width[:, 0]
        rises = [_summed(own, per_width, *response.at_fit()) for own in (above, below)]
        sums[:, :, 1 + share.columns] += (rises[0] - rises[1])[:, :, 1:-1]
        return sums[None]

    def _at_levels(self, variable: Variable, share: Share, grid: Grid) -> Effects:
        """The means with every row at each level in turn."""
        (block, view), fitted, found = self._in_memory(variable), self.fitted, []
        rest = _predictors(block) - share.predictor(share.design(view), fitted.coef)
        for level in range(len(grid.labels)):
            chosen = {variable.key: grid.at(np.full(view.n_rows, level, np.int32))}
            design = share.design(Scenario(view.n_rows, chosen, view))
            means = fitted.loss.response_at(rest + share.predictor(design, fitted.coef)).at_fit()
            found.append(sums := _summed(block.design, block.weights, *means))
            sums[:, :, 1 + share.columns] = _summed(design, block.weights, *means)[:, :, 1:-1]
        return np.array(found)

    def _at_levels_alone(self, variable: Variable, share: Share, grid: Grid) -> Effects:
        """The same, where a level moves every row's predictor alike."""
        fitted, levels = self.fitted, np.arange(len(grid.labels))
        scenario = Scenario(len(levels), {variable.key: grid.at(levels)})
        shifts = share.predictor(share.design(scenario), fitted.coef)
        without = np.zeros_like(fitted.coef)  # what takes the variable's own terms out of the predictor
        without[share.columns] = -fitted.coef[share.columns]
        loss = fitted.loss  # under two links, the sums at every level follow from those at one
        moves = np.zeros((1, 1)) if loss.is_multiplicative or loss.is_additive else shifts

        def of_piece(piece: Observations) -> Effects:
            z = _predictors(piece) + piece.design.predictor(without, 0 * fitted.intercept)
            return _summed(piece.design, piece.weights, *loss.response_at(z[:, None] + moves).at_fit())

        sums = self._sum(of_piece, moves.size * fitted.n_runs)
        if loss.is_multiplicative:
            sums = sums * np.exp(shifts)[:, :, None, None]
        elif loss.is_additive:
            sums = sums.repeat(len(shifts), axis=0)
            sums[:, :, 0, -1] += shifts * self.predicted.total_weight()
        columns = share.contrasts(scenario, len(without))[:, 1 + share.columns].toarray()
        sums[..., 1 + share.columns] = sums[..., :1] * columns[:, None, None]
        return sums


def _predictors(predicted: Observations) -> Array:
    assert predicted.offset is not None
    return predicted.offset.reshape(predicted.n_rows, -1)


def _summed(design: Design, weights: Array | None, values: Array, slopes: Array) -> Effects:
    """From each row's values, and their `slopes` in the predictors along a last axis."""
    flat = slopes.reshape(design.n_rows, -1)
    flat = flat if weights is None else flat * weights[:, None]
    totals = values.sum(axis=0) if weights is None else np.tensordot(weights, values, 1)
    totals = np.broadcast_to(totals[..., None], slopes.shape[1:]).ravel()
    sums = np.vstack([flat.sum(axis=0), design.transposed_product(flat), totals])
    return sums.T.reshape(*slopes.shape[1:], -1)
