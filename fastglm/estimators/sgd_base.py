"""What the two estimators that learn by stochastic gradient descent share."""

from dataclasses import fields, replace
from functools import cache, partial
from math import inf
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from fastglm._kernels import kernels
from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.design.observations import counted_rows
from fastglm.design.schema import Bases, Categories, Schema
from fastglm.estimators.base import parameters
from fastglm.estimators.linear import LinearModel
from fastglm.exceptions import warn
from fastglm.inputs.checks import check_choice, check_count, check_flag, check_number
from fastglm.inputs.tables import learn_schema, open_table, read_recipe
from fastglm.inputs.targets import read_numbers, read_offset, read_weights, refuse_zero_weights
from fastglm.solvers import sgd as online
from fastglm.solvers.sgd import Rows, Rule, State

FEW_ROWS = 4  # so few are predicted from the state, without working out every coefficient
LONGEST_HISTORY = 100_000  # so that an endless stream does not fill memory


_parameter_reader: Any = cache(lambda estimator: attrgetter(*(field.name for field in fields(estimator))))


@parameters
class SGDModel(LinearModel):
    """A linear model that learns from one row at a time. Subclasses document the parameters."""

    loss: str
    penalty: str | None = "l2"
    alpha: float = 1e-4
    l1_ratio: float = 0.15
    fit_intercept: bool = True
    max_iter: int = 1000
    tol: float | None = 1e-3
    shuffle: bool = True
    verbose: bool | int = False
    epsilon: float = 0.1
    n_jobs: int | None = None
    random_state: Any = None
    learning_rate: str = "auto"
    eta0: float = 0.01
    power_t: float = 0.5
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 5
    warm_start: bool = False
    average: bool | int | None = None
    categories: Categories | None = None

    def _loss_code(self, n_outputs: int) -> tuple[int, int, float]:
        raise NotImplementedError

    def _rule(self, n_outputs: int) -> Rule:
        """The checked parameters of a step."""
        alpha = check_number("alpha", self.alpha, 0)
        penalty = check_choice("penalty", self.penalty, ("l2", "l1", "elasticnet", None))
        l1_share = float(penalty == "l1")
        if penalty == "elasticnet":
            l1_share = check_number("l1_ratio", self.l1_ratio, 0, 1)
        alpha *= penalty is not None
        rates = ("auto", "optimal", "constant", "invscaling", "adaptive")
        adaptive = check_choice("learning_rate", self.learning_rate, rates) in ("auto", "optimal")
        eta0 = check_number("eta0", self.eta0, 0, above=not adaptive)
        if not adaptive and eta0 * alpha * (1 - l1_share) >= 1:
            raise ValueError(f"eta0={eta0:g} and alpha={alpha:g} would shrink the weights past 0. Lower one.")
        average = adaptive if self.average is None else self.average
        loss = self._loss_code(n_outputs)
        return Rule(
            loss=loss,
            has_classes=self.__sklearn_tags__().estimator_type == "classifier",
            negative=0.0 if loss[0] == kernels.BINOMIAL else -1.0,
            has_intercept=check_flag("fit_intercept", self.fit_intercept),
            l1=alpha * l1_share,
            l2=alpha * (1 - l1_share),
            adaptive=adaptive,
            eta0=eta0,
            power_t=check_number("power_t", self.power_t, 0) * (self.learning_rate == "invscaling"),
            average_from=check_count("average", int(average) if average is np.True_ else average or 0, 0)
            or inf,
        )

    def _schedule(self) -> online.Schedule:
        return online.Schedule(
            max_iter=check_count("max_iter", self.max_iter),
            tol=None if self.tol is None else check_number("tol", self.tol, 0),
            patience=check_count("n_iter_no_change", self.n_iter_no_change),
            slows_down=self.learning_rate == "adaptive",
            shuffle=check_flag("shuffle", self.shuffle),
            verbose=bool(self.verbose),
            random=_generator(self.random_state),
        )

    def _fit(self, rows: Rows, columns: Schema, state: State, start: tuple[Any, Any], **fitted: Any) -> Self:
        """Run epochs on a fresh state, from the weights `start` where they are not None."""
        schedule = self._schedule()
        refuse_zero_weights(rows.weights)
        if schedule.shuffle:
            rows.design = online.ready_to_shuffle(rows.design)
        state.claim_memory(rows.design)
        if start[0] is not None or start[1] is not None:
            _set_weights(state, columns, *start)
        picks = counted_rows(rows.weights)
        validate = None
        if check_flag("early_stopping", self.early_stopping):
            share = check_number("validation_fraction", self.validation_fraction, 0, 1, above=True)
            picks, held_out = online.hold_out(rows, picks, share, state.rule.has_classes, schedule.random)
            validate = partial(online.mean_loss, state, held_out)
        try:
            history = online.run_epochs(state, rows, picks, schedule, validate)
        except online.NotFiniteError:
            columns.refuse_non_finite(rows.design)
            raise
        if schedule.tol is not None and not history.converged:
            message = (
                f"The loss was still falling after max_iter={self.max_iter} epochs. Raise max_iter or tol."
            )
            warn(message, ConvergenceWarning)
        self.validation_loss_history_, self.n_iter_ = history.held_out_losses, len(history.losses)
        self._adopt(state, columns, loss_history_=history.losses, **fitted)
        return self

    def _adopt(self, state: State, columns: Schema, **fitted: Any) -> None:
        settings = list(_parameter_reader(self.__class__)(self))
        self.__dict__.update(fitted, _state=state, _columns=columns, _settings=settings)

    def _warm_weights(
        self, columns: Schema, coef: Any, intercept: Any, same_classes: bool
    ) -> tuple[Any, Any]:
        """The weights that `fit` starts from: those given, else the last fit's if it had the same layout."""
        if (
            check_flag("warm_start", self.warm_start)
            and same_classes
            and vars(self).get("_columns") == columns
        ):
            coef = self.coef_ if coef is None else coef
            intercept = self.intercept_ * bool(self.fit_intercept) if intercept is None else intercept
        return coef, intercept

    def _bases(self) -> Bases:
        is_penalised = self.penalty is not None and check_number("alpha", self.alpha, 0) > 0
        return Bases.of(is_penalised, check_flag("fit_intercept", self.fit_intercept))

    def _open_stream(self, X: Table) -> tuple[Design, Schema]:
        """The design of a chunk. The first one sets the columns, with every level that its types declare."""
        if "_state" in vars(self):
            return self._design(X).without_duplicates(), self._columns
        recipe = replace(read_recipe(self.categories), is_stream=True)
        design, columns = learn_schema(open_table(X), recipe, self._bases())
        return design.without_duplicates(), columns

    def _open_table(self, X: Table, sample_weight: ArrayLike | None) -> tuple[Design, Schema, Array | None]:
        table = open_table(X)
        weights = read_weights(sample_weight, table.n_rows)
        refuse_zero_weights(weights)
        design, columns = learn_schema(table, read_recipe(self.categories), self._bases(), weights)
        return design.without_duplicates(), columns, weights

    def _is_unchanged(self) -> bool:
        """Whether the model is fitted, and its parameters are still those that it checked."""
        return "_state" in vars(self) and list(_parameter_reader(self.__class__)(self)) == self._settings

    def _partial_fit(self, rows: Rows, columns: Schema, n_outputs: int, **fitted: Any) -> Self:
        unchanged = self._is_unchanged()
        if self.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit.")
        try:
            if "_state" in vars(self):
                state = self._state if unchanged else self._state.under(self._rule(n_outputs))
                state, loss = online.learn_chunk(state, rows)
            else:
                state = State.fresh(self._rule(n_outputs), rows.design.n_columns, n_outputs)
                state.claim_memory(rows.design)
                loss = online.learn_in_steps(state, rows)
                fitted |= {"loss_history_": [], "validation_loss_history_": []}
        except online.NotFiniteError:
            columns.refuse_non_finite(rows.design)
            raise
        if not unchanged or state is not self._state:
            self._adopt(state, columns, **fitted)
        self._note_chunk(loss, rows.total_weight())
        return self

    def _note_chunk(self, loss: float, weight: float) -> None:
        self.n_iter_ = 1
        if weight:
            self.loss_history_.append(loss / weight)
            if len(self.loss_history_) > LONGEST_HISTORY:
                del self.loss_history_[: LONGEST_HISTORY // 2]

    def _learn_event(self, X: Table, y: float) -> bool:
        """The short way through `partial_fit` for one plain row with a checked target. Say if it worked."""
        if (
            type(X) is not np.ndarray
            or not self._columns.is_plain
            or self.early_stopping
            or not self._is_unchanged()
        ):
            return False
        loss = kernels.learn_event(self._state, X, y)
        if loss is not None:
            self._note_chunk(loss, 1.0)
        return loss is not None

    def _respond(self, X: Table | Design, offset: ArrayLike | None, response: int) -> Array:
        columns = self._fitted_columns()
        state = self._state
        plain = type(X) is np.ndarray and offset is None and columns.is_plain
        if plain and (out := kernels.predict_event(state, X, response)) is not None:
            return out
        design = X if isinstance(X, Design) else self._design(X)
        if (
            design.n_rows <= FEW_ROWS
            or design.n_rows * (design.n_dense + design.nonzeros_a_row) < design.n_columns / 4
        ):
            offsets = read_offset(offset, design.n_rows, state.n_outputs)
            if (out := kernels.predict_few(state, design.matrix, offsets, response)) is not None:
                return out
        return super()._respond(design, offset, response)

    def _fitted_state(self) -> State:
        self._fitted_columns()
        return self._state

    @property  # type: ignore[override]
    def coef_(self) -> Array:
        """The coefficients, read-only. To change them, assign a new array."""
        state = self._fitted_state()
        coef = self._columns.to_user(state.coef())
        coef.flags.writeable = False  # reordering makes a copy
        return coef if state.rule.has_classes else coef[0]

    @coef_.setter
    def coef_(self, coef: ArrayLike) -> None:
        self._replace_weights(coef, None)

    @property  # type: ignore[override]
    def intercept_(self) -> Array:
        """The intercept of each output, read-only. To change it, assign a new array."""
        intercepts = self._fitted_state().intercepts()
        intercepts.flags.writeable = False
        return intercepts

    @intercept_.setter
    def intercept_(self, intercept: ArrayLike) -> None:
        self._replace_weights(None, intercept)

    def _replace_weights(self, coef: ArrayLike | None, intercept: ArrayLike | None) -> None:
        state = self._fitted_state().copy()
        _set_weights(state, self._columns, coef, intercept)
        self._state = state

    @property
    def t_(self) -> float:
        """The number of updates so far, plus one."""
        return self._fitted_state().n_updates + 1


def _generator(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.Generator):
        return random_state
    if not isinstance(random_state, int | np.integer):
        random_state = check_random_state(random_state).randint(2**31 - 1)
    return np.random.default_rng(check_count("random_state", random_state, 0))


def _set_weights(state: State, columns: Schema, coef: ArrayLike | None, intercept: ArrayLike | None) -> None:
    """Put users' weights into the state. `None` keeps those that it has."""
    shape = state.n_outputs, len(state.records)
    state.set_weights(
        state.coef() if coef is None else columns.to_design(_read_weights("coef", coef, shape)),
        state.intercepts() if intercept is None else _read_weights("intercept", intercept, shape[:1]),
    )


def _read_weights(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Array:
    array = np.array(values, ndmin=len(shape))
    if array.shape != shape:
        raise ValueError(f"The {name} must have shape {shape}, not {np.shape(values)}.")
    return read_numbers(array.ravel(), name, array.size).reshape(shape)
