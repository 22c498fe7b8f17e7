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
from fastglm.estimators.base import LinearModel, parameters
from fastglm.exceptions import warn
from fastglm.fitting.online import OnlineModel
from fastglm.inputs.checks import check_choice, check_count, check_flag, check_number
from fastglm.inputs.tables import learn_schema, open_table, read_recipe
from fastglm.inputs.targets import read_numbers, read_weights, refuse_zero_weights
from fastglm.inputs.training import is_nonzero
from fastglm.solvers import sgd as online
from fastglm.solvers.sgd import Rows, Rule, State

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

    def _fit(
        self, rows: Rows, columns: Schema, state: State, start: tuple[Any, Any], classes: Array | None = None
    ) -> Self:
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
        self.loss_history_ = history.losses
        self._adopt(state, columns, classes, is_nonzero(rows.offsets))
        return self

    def _adopt(self, state: State, columns: Schema, classes: Array | None, has_offset: bool) -> None:
        self._settings: list[Any] | None = list(_parameter_reader(self.__class__)(self))
        self._fitted = OnlineModel(type(self).__name__, columns, state, classes, has_offset)
        self._state = state

    def _dump(self, state: dict[str, Any]) -> dict[str, Any]:
        fitted, resume, _ = state.pop("_fitted"), state.pop("_state"), state.pop("_settings")
        keys = {"columns": fitted.schema, "classes": fitted.classes, "has_offset": fitted.has_offset}
        return keys | {"resume": resume}

    def _restore(self, keys: dict[str, Any], state: dict[str, Any]) -> None:
        self._adopt(keys["resume"], keys["columns"], keys["classes"], keys["has_offset"])
        self._settings = None  # the parameters may have changed since the last update

    def _warm_weights(
        self, columns: Schema, coef: Any, intercept: Any, same_classes: bool
    ) -> tuple[Any, Any]:
        """The weights that `fit` starts from: those given, else the last fit's if it had the same layout."""
        if (
            check_flag("warm_start", self.warm_start)
            and same_classes
            and self.__sklearn_is_fitted__()
            and self._fitted.schema == columns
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
            return self._fitted.design(X).without_duplicates(), self._fitted.schema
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

    def _partial_fit(self, rows: Rows, columns: Schema, n_outputs: int, classes: Array | None = None) -> Self:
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
                self.loss_history_, self.validation_loss_history_ = [], []
        except online.NotFiniteError:
            columns.refuse_non_finite(rows.design)
            raise
        had_offset = self.__sklearn_is_fitted__() and self._fitted.has_offset
        has_offset = had_offset or is_nonzero(rows.offsets)
        if not unchanged or state is not self._state or has_offset != had_offset:
            self._adopt(state, columns, classes, has_offset)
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
            or not self._fitted.schema.is_plain
            or self.early_stopping
            or not self._is_unchanged()
        ):
            return False
        loss = kernels.learn_event(self._state, X, y)
        if loss is not None:
            self._note_chunk(loss, 1.0)
        return loss is not None

    def _fitted_state(self) -> State:
        assert isinstance(self._fitted, OnlineModel)
        return self._fitted.state

    def _assign(self, **changes: Any) -> None:
        state, fitted = self._fitted_state().copy(), self._fitted
        _set_weights(state, fitted.schema, changes.get("coef"), changes.get("intercept"))
        self._adopt(state, fitted.schema, changes.get("classes", fitted.classes), fitted.has_offset)
        self._settings = None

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
