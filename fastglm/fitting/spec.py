"""What an estimator's parameters ask for: checked before any data is read, then spread over its columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from numbers import Real
from typing import Any, Self

import numpy as np

from fastglm._typing import Array
from fastglm.design.formula.monotone import monotone_signs
from fastglm.design.formula.parser import parse
from fastglm.design.formula.recipe import FormulaRecipe
from fastglm.design.moments import standard_deviations
from fastglm.design.observations import Rows
from fastglm.design.schema import Categories, Key, Recipe, Schema
from fastglm.families import Loss, Softmax
from fastglm.inputs.checks import check_choice, check_flag, check_number
from fastglm.inputs.training import Reading, Targets, Training
from fastglm.penalties import POSITIVE, Bounds, ElasticNetPenalty, GroupLasso, Regularizer
from fastglm.penalties.base import Penalty
from fastglm.solvers.dispatch import Task, solve
from fastglm.solvers.result import Fit, Settings

Reader = Callable[[str, Any], Array]  # hears a parameter's name, and one value or a flat list of them
DEFAULT_RECIPE = Recipe()
TRENDS = {"increasing": 1, "decreasing": -1}


@dataclass(slots=True)
class Spec:
    """A model to fit. `task` completes it with what only the data can tell."""

    reading: Reading
    loss: Loss
    penalty: Regularizer
    penalty_factor: Any  # as the user gave it
    fit_intercept: bool
    settings: Settings
    verbose: bool
    bounds: Any = None  # as the user gave them
    standardize: bool = False
    is_mean: bool = False  # whether the penalty stands beside the mean of the loss, and not its sum
    alphas: list[float] | None = None  # where each target has a strength of its own
    least_share: float = 1.0  # the weakest multiple of the penalty that will be solved for
    keeps_target_axis: bool = False  # whether `coef_` has a row even for a y of one column
    one_vs_rest: bool = False  # for more than two classes; else softmax
    threshold: float = 0.0  # of the log-odds, above which the second of two classes is predicted
    by_descent: bool = False
    learning_rate: float | None = None
    solver: Callable[[Rows, Task, Settings, Fit | None], Fit] = solve

    def task(self, schema: Schema, targets: Targets) -> Task:
        """The problem on the summed loss and the design's columns."""
        penalty = self.penalty.times(targets.total_weight) if self.is_mean else self.penalty
        penalty = by_design_column(penalty, self.penalty_factor, self.bounds, schema)
        if self.solver is not solve:
            schema.refuse_smooth_terms(self.reading.name)
        if schema.smooth_terms:
            penalty = _sparing_smooths(penalty, schema)
        if isinstance(recipe := self.reading.recipe, FormulaRecipe) and recipe.trends:
            signs = monotone_signs(schema, recipe.trends)
            penalty = penalty.within(Bounds(np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)))
        count = targets.n_outputs
        task = Task(self.loss, penalty, self.fit_intercept, count, False, self.by_descent, self.learning_rate)
        if self.alphas and len(self.alphas) != count:
            raise ValueError(f"alpha has {len(self.alphas)} values, but y has {count} targets.")
        if targets.classes is None or count == 1:
            return task
        if self.threshold:
            raise ValueError(f"threshold applies to two classes, but y has {count}.")
        if self.one_vs_rest:
            return replace(task, one_vs_rest=True)
        return replace(task, loss=Loss(Softmax(count), "logit"), n_targets=1)

    def task_on(self, training: Training) -> Task:
        """`task`, with the scales of these rows if the columns are to be standardised."""
        task = self.task(training.schema, training.targets)
        if self.standardize and task.penalty.alpha:
            task.penalty = replace(task.penalty, scales=standard_deviations(training.rows))
        return task

    def times(self, alpha: float) -> Self:
        """The same model under a multiple of the penalty."""
        return replace(self, penalty=self.penalty.times(alpha))

    def weakest_ridge(self, schema: Schema, targets: Targets) -> Array | float:
        """The least that the penalty adds to the diagonal of the Gram matrix."""
        return self.times(0 if self.standardize else self.least_share).task(schema, targets).penalty.ridge


def _sparing_smooths(penalty: Regularizer, schema: Schema) -> Regularizer:
    """The user's penalty and bounds on the other terms alone. A smooth's coefficients mean nothing apart."""
    is_smooth, bounds = schema.is_smooth, penalty.bounds
    if bounds:
        bounds = Bounds(np.where(is_smooth, -np.inf, bounds.lower), np.where(is_smooth, np.inf, bounds.upper))
    return replace(penalty, factors=penalty.factor_of_each(schema.width) * ~is_smooth, bounds=bounds)


def read_recipe(model: Any, monotone: Any = None) -> tuple[Recipe, bool]:
    """How an estimator's parameters say that X is read, and whether it has an intercept."""
    categories, formula = model.categories, model.formula
    has_intercept = check_flag("fit_intercept", model.fit_intercept)
    missing_numbers = check_choice("missing_numbers", model.missing_numbers, ("error", "indicator"))
    if categories is not None and not isinstance(categories, Categories):
        raise ValueError(f"categories must be None or a fastglm.Categories, not {categories!r}.")
    recipe = DEFAULT_RECIPE
    if categories or missing_numbers != "error":
        recipe = Recipe(categories or recipe.categories, missing_numbers == "indicator")
    if formula is None and monotone is None:
        return recipe, has_intercept
    if not isinstance(formula, str | None):
        raise ValueError(f"formula must be None or a string, not {formula!r}.")
    if not isinstance(monotone, Mapping | None):
        raise ValueError(f"monotone must map columns to 'increasing' or 'decreasing', not {monotone!r}.")
    has_intercept &= formula is None or parse(formula).has_intercept
    trends = {k: TRENDS[check_choice(f"monotone[{k!r}]", way, TRENDS)] for k, way in (monotone or {}).items()}
    recipe = FormulaRecipe(**vars(recipe), formula=formula, trends=trends, has_intercept=has_intercept)
    return recipe, has_intercept


def read_penalty(alpha: Any, l1_ratio: Any, form: Any, positive: Any) -> Regularizer:
    """The elastic net, unless the user gave another `form` as `penalty`."""
    alpha, ratio = check_number("alpha", alpha, 0), check_number("l1_ratio", l1_ratio, 0, 1)
    bounds = POSITIVE if check_flag("positive", positive) else None
    if form is None:
        return Regularizer(alpha, ElasticNetPenalty(ratio), bounds=bounds)
    if not isinstance(form, Penalty):
        raise ValueError(
            f"penalty must be None or a fastglm.Penalty, such as Lp(1) for the lasso, not {form!r}."
        )
    if 0 < ratio < 1:
        raise ValueError("Give penalty or l1_ratio, but not both: each one sets the form of the penalty.")
    if type(form).power_law is Penalty.power_law:
        _try_out(form)
    return Regularizer(alpha, form, bounds=bounds)


def _try_out(penalty: Penalty) -> None:
    """Refuse a user's penalty that the solver would misread."""
    name, w = type(penalty).__name__, np.array([[0.0], [0.5], [-0.5], [3.0], [-3.0]])
    if penalty.blocks is not None:
        raise ValueError(f"{name} has blocks, but a penalty of your own must act on each coefficient alone.")
    value, prox = np.asarray(penalty.value(w.copy())), np.asarray(penalty.prox(w.copy(), 1.0))
    if not (value.shape == prox.shape == w.shape and np.isfinite([value, prox]).all()):
        raise ValueError(f"{name}.value and {name}.prox must give a finite number for each entry of w.")
    if value[0] != 0 or value.min() < 0 or not np.allclose(value[1::2], value[2::2]):
        raise ValueError(f"{name}.value must be 0 at 0, never negative, and the same at w and -w.")
    trials = prox + np.array([0, -1e-3, 1e-3])
    if ((trials - w) ** 2 / 2 + penalty.value(trials)).argmin(axis=1).any():
        raise ValueError(f"{name}.prox(w, step) must minimise (v - w) ** 2 / 2 + step * value(v).")


def by_design_column(penalty: Regularizer, factors: Any, bounds: Any, schema: Schema) -> Regularizer:
    """The penalty with the user's `penalty_factor`, `bounds` and groups, for each column of the design."""
    if factors is not None:
        penalty = replace(penalty, factors=_spread("penalty_factor", factors, schema, 1.0, read_amounts))
    if bounds is not None and (limits := _read_bounds(bounds, schema)):
        penalty = penalty.within(limits)
        _refuse_crossed(penalty, schema)
    if isinstance(penalty.penalty, GroupLasso):
        penalty = replace(penalty, penalty=GroupLasso(_read_groups(penalty.penalty.groups, schema)))
        _refuse_uneven_factors(penalty, schema)
    return penalty


def _spread(name: str, given: Any, schema: Schema, default: float, read: Reader) -> Array:
    """A value for each column of the design, from one for each input column or coefficient, or by name."""
    if _is_by_name(given):
        values = np.full(schema.width, default)
        places = _places_of(name, [key for key, _ in given.items()], schema)
        for key, value in sorted(given.items(), key=lambda item: -len(places[item[0]])):  # a level comes last
            if np.ndim(value):
                raise ValueError(f"{name}[{key!r}] must be one number, not {value!r}.")
            values[places[key]] = read(f"{name}[{key!r}]", value)
        return values
    values = read(name, given)
    if len(values) == schema.width:
        return schema.to_design(values)
    if len(values) == schema.count:
        return values[schema.sources]
    either = f" or {schema.width} coefficients" if schema.width != schema.count else ""
    raise ValueError(f"{name} has {len(values)} values, but X has {schema.count} columns{either}.")


def _places_of(name: str, keys: list[Any], schema: Schema) -> dict[Any, Array]:
    """The design columns that each key stands for: a term's, a coefficient's, or else an input column's."""
    places: dict[Any, Array] = {}
    kinds: list[tuple[Any, Array]] = [(schema.keys, schema.sources)]
    if not schema.is_plain:
        kinds[:0] = (schema.group_names(), schema.groups), (schema.design_names(), np.arange(schema.width))
    for names, numbers in kinds:
        wanted = set(keys).difference(places)
        order = np.argsort(numbers, kind="stable")
        starts = np.searchsorted(numbers[order], np.arange(len(names) + 1))
        places |= {key: order[starts[k] : starts[k + 1]] for k, key in enumerate(names) if key in wanted}
    if unknown := [key for key in keys if key not in places]:
        raise ValueError(f"{name} names {unknown[0]!r}, which is no column of X, term or coefficient.")
    return places


def _read_bounds(given: Any, schema: Schema) -> Bounds | None:
    """`None` if they bound nothing."""
    if _is_by_name(given):
        pairs = {key: _pair(f"bounds[{key!r}]", pair) for key, pair in given.items()}
        given = [{key: pair[end] for key, pair in pairs.items()} for end in (0, 1)]
    limits = []
    for end, none in zip(_pair("bounds", given), (-inf, inf), strict=True):
        read = partial(_read_limits, none)
        is_one = end is None or np.isscalar(end) or getattr(end, "shape", None) == ()
        own = read("bounds", end) if is_one else _spread("bounds", end, schema, none, read)
        limits.append(np.resize(own, schema.width))
    return None if all(np.isinf(limit).all() for limit in limits) else Bounds(*limits)


def _pair(name: str, given: Any) -> tuple[Any, Any]:
    if not (isinstance(given, tuple | list | np.ndarray) and np.iterable(given) and len(given) == 2):
        raise ValueError(f"{name} must be a pair (lower, upper), with None for no limit, not {given!r}.")
    return given[0], given[1]


def _read_limits(none: float, name: str, given: Any) -> Array:
    entries = np.array(given, ndmin=1, dtype=None if hasattr(given, "dtype") else object)
    limits = _read_numbers(name, np.where(np.equal(entries, np.array(None)), none, entries))
    if len(bad := limits[np.isnan(limits) | (limits == -none)]):
        side = "an upper" if none > 0 else "a lower"
        raise ValueError(f"{name} has {bad[0]:g} as {side} limit. For no limit, give None or {none:g}.")
    return limits


def _refuse_crossed(penalty: Regularizer, schema: Schema) -> None:
    assert penalty.bounds
    lower, upper = penalty.bounds.of_each(schema.width)
    for j in np.flatnonzero(lower > upper)[:1]:
        raise ValueError(
            f"No coefficient of {schema.design_names()[j]!r} can be at least {lower[j]:g} and at most "
            f"{upper[j]:g}, as bounds, positive and monotone together ask."
        )


def _read_groups(given: Any, schema: Schema) -> Array:
    """The number of each design column's group."""
    if given is None:
        return schema.groups
    numbers: dict[Any, int] = {}

    def number(name: str, labels: Any) -> Array:
        labels = np.array(labels, object, ndmin=1)
        if labels.ndim > 1 or not all(isinstance(x, str | Real) and x == x for x in labels.tolist()):
            raise ValueError(
                f"{name} must give each column one label, a number or a string, with none missing."
            )
        return np.array([numbers.setdefault(label, len(numbers)) for label in labels.tolist()])

    groups = _spread("groups", given, schema, -1, number)
    return np.where(groups < 0, len(numbers) + schema.groups, groups)


def _refuse_uneven_factors(penalty: Regularizer, schema: Schema) -> None:
    blocks, factors = penalty.penalty.blocks, penalty.factor_of_each(schema.width)
    assert blocks is not None
    member = np.empty(schema.width, np.intp)
    member[blocks] = np.arange(schema.width)
    for j in np.flatnonzero(factors != factors[member[blocks]])[:1]:
        names = " and ".join(map(repr, schema.design_names()[[j, member[blocks[j]]]]))
        raise ValueError(f"{names} are in one group, so they must have the same penalty_factor.")


def _is_by_name(given: Any) -> bool:
    is_series = hasattr(given, "items") and all(isinstance(name, str) for name, _ in given.items())
    return is_series or isinstance(given, Mapping)


def unpenalised_factors(given: Any, has_intercept: bool, draft: Schema) -> list[Key]:
    """The categorical columns that `penalty_factor` frees as a whole, and that therefore need a base.

    With no intercept, the levels of the first do its work.
    """
    if _is_by_name(given):
        amounts = dict(given.items())
    else:
        values = read_amounts("penalty_factor", given)
        amounts = dict(zip(draft.keys, values, strict=True)) if len(values) == draft.count else {}
    free = [f for f in draft.factors if np.array_equal(amounts.get(f.column, 1), 0)]
    return [f.column for f in free if amounts.keys().isdisjoint(f.names())][not has_intercept :]


def read_amounts(name: str, given: Any) -> Array:
    """A copy of one or more finite numbers, none of them negative."""
    amounts = _read_numbers(name, given)
    if len(bad := amounts[~(np.isfinite(amounts) & (amounts >= 0))]):
        raise ValueError(f"{name} must hold finite numbers of at least 0, not {bad[0]:g}.")
    return amounts


def _read_numbers(name: str, given: Any) -> Array:
    try:
        numbers = np.array(given, np.float64, ndmin=1)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers, not {given!r}.") from None
    if numbers.ndim != 1 or not len(numbers):
        raise ValueError(f"{name} must be a flat list of one or more numbers, not of shape {numbers.shape}.")
    return numbers
