"""What the two estimators that learn by stochastic gradient descent share."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import field, replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from fastglm._kernels import kernels
from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.design.schema import Categories, Schema
from fastglm.estimators.base import LinearModel, parameters
from fastglm.exceptions import warn
from fastglm.families.margins import LOSSES
from fastglm.fitting import sgd
from fastglm.fitting.online import OnlineModel
from fastglm.fitting.sgd_batches import Passes
from fastglm.fitting.spec import read_recipe
from fastglm.inputs.checks import check_choice, check_count, check_flag, check_number
from fastglm.inputs.streams import Stream
from fastglm.inputs.targets import Labels, Numbers, read_numbers
from fastglm.inputs.training import Reading, read_training
from fastglm.solvers.sgd.epochs import History, Schedule
from fastglm.solvers.sgd.state import Rule, State
from fastglm.solvers.sgd.stream import Chunk

LONGEST_HISTORY = 100_000  # so that an endless stream does not fill memory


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
    missing_numbers: str = "error"
    formula: str | None = None
    half_life: float | None = None

    if TYPE_CHECKING:  # else they would be parameters
        _fitted: OnlineModel = field(init=False)
        _state: State = field(init=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_checked" in self.__dict__:  # the last learner, for as long as the parameters stay as they were
            self.__dict__["_checked"] = None
        super().__setattr__(name, value)

    def _loss_name(self, n_outputs: int) -> str:
        raise NotImplementedError

    def _loss_shape(self, name: str) -> float:
        shape = LOSSES[name][1]
        return check_number("epsilon", self.epsilon, 0, above=name == "huber") if shape is None else shape

    def _y(self) -> Numbers | Labels:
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
        average_from = check_count("average", int(average) if average is np.True_ else average or 0, 0)
        if self.half_life is not None and not adaptive:
            raise ValueError("half_life needs learning_rate='auto'. A constant step follows drift by itself.")
        return Rule(
            loss=(loss := self._loss_name(n_outputs)),
            shape=self._loss_shape(loss),
            has_classes=isinstance(self._y(), Labels),
            has_intercept=read_recipe(self)[1],
            adaptive=adaptive,
            l1=alpha * l1_share,
            l2=alpha * (1 - l1_share),
            eta0=eta0,
            power_t=check_number("power_t", self.power_t, 0) * (self.learning_rate == "invscaling"),
            average_from=average_from or inf,
            half_life=inf if self.half_life is None else check_number("half_life", self.half_life, 1),
        )

    def _schedule(self) -> Schedule:
        return Schedule(
            max_iter=check_count("max_iter", self.max_iter),
            tol=None if self.tol is None else check_number("tol", self.tol, 0),
            patience=check_count("n_iter_no_change", self.n_iter_no_change),
            slows_down=self.learning_rate == "adaptive",
            shuffle=check_flag("shuffle", self.shuffle),
            random=_generator(self.random_state),
        )

    def _reading(self, is_stream: bool) -> Reading:
        recipe, has_intercept = read_recipe(self)
        is_penalised = self.penalty is not None and check_number("alpha", self.alpha, 0) > 0
        has_bases = not is_penalised and self.formula is None
        based = partial(sgd.declared_factors, has_intercept) if has_bases else None
        return Reading(
            type(self).__name__, self._y(), replace(recipe, is_stream=is_stream, unpenalised=based)
        )

    @threaded
    def fit(
        self,
        X: Table,
        y: ArrayLike | None = None,
        coef_init: ArrayLike | None = None,
        intercept_init: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Learn from scratch, or from the given weights. `offset` is added to the linear predictors."""
        reading = self._reading(is_stream=self.missing_numbers == "indicator")  # later rows may have blanks
        schedule = self._schedule()
        training = sgd.with_absent_classes(read_training(reading, (X, y, sample_weight, offset)))
        schema, classes, n_outputs = training.schema, training.targets.classes, training.targets.n_outputs
        state = State(self._rule(n_outputs), schema.width, n_outputs)
        if (last := self._warm_model(classes)) and last.schema == schema:
            _set_weights(state, schema, last.coef, last.intercept * state.rule.has_intercept)
        if coef_init is not None or intercept_init is not None:
            _set_weights(state, schema, coef_init, intercept_init)
        share = 0.0
        if check_flag("early_stopping", self.early_stopping):
            share = check_number("validation_fraction", self.validation_fraction, 0, 1, above=True)
        history = sgd.fit_table(state, training, schedule, share, bool(self.verbose))
        fitted = OnlineModel(type(self).__name__, schema, state, classes, training.has_offset)
        return self._conclude(fitted, history)

    def _warm_model(self, classes: Array | None) -> OnlineModel | None:
        """The last fit's record, if `warm_start` asks for it and its classes are these."""
        last = self.__dict__.get("_fitted") if check_flag("warm_start", self.warm_start) else None
        return last if last and np.array_equal(last.classes, classes) else None  # type: ignore[arg-type]

    def _conclude(self, fitted: OnlineModel, history: History) -> Self:
        if self.tol is not None and not history.converged:
            cause = f"The loss was still falling after max_iter={self.max_iter} epochs."
            warn(f"{cause} Raise max_iter or tol.", ConvergenceWarning)
        self._adopt(
            fitted,
            n_iter_=len(history.losses),
            loss_history_=history.losses,
            validation_loss_history_=history.held_out_losses,
        )
        return self

    def _adopt(self, fitted: OnlineModel, learner: sgd.Learner | None = None, **attributes: Any) -> None:
        self.__dict__.update(attributes, _fitted=fitted, _state=fitted.state, _checked=learner)

    def _learner(self, classes: Array | None) -> sgd.Learner:
        if self.early_stopping:
            raise ValueError("early_stopping needs all the rows, so it should be False in a stream.")
        n_outputs = 1 if classes is None or len(classes) == 2 else len(classes)
        return sgd.Learner(self._reading(is_stream=True), self._rule(n_outputs), classes, n_outputs)

    @threaded
    def _partial_fit(self, X: Table, y: Any, classes: Array | None, sample_weight: Any, offset: Any) -> Self:
        def adopt(fitted: OnlineModel, loss: float, chunk: Chunk) -> None:
            if not self.__sklearn_is_fitted__():
                self.__dict__.update(loss_history_=[], validation_loss_history_=[])
            self._adopt(fitted, learner)
            self._note_chunk(loss, chunk.weight)

        with self._state.lock if self.__sklearn_is_fitted__() else nullcontext():
            learner = self.__dict__.get("_checked") or self._learner(classes)
            learner.learn(self.__dict__.get("_fitted"), (X, y, sample_weight, offset), adopt)
        return self

    @threaded
    def fit_batches(
        self,
        open_batches: Callable[[], Iterable[Any]],
        y: str | None = None,
        sample_weight: str | None = None,
        offset: str | None = None,
    ) -> Self:
        """`fit`, on batches that need not fit in memory. Up to `max_iter` passes take the rows in order.

        Parameters
        ----------
        open_batches : callable
            Called once for each pass, it yields the batches. A batch is `(X, y)`, `(X, y, sample_weight)` or
            `(X, y, sample_weight, offset)`.
        y, sample_weight, offset : str, optional
            Where each batch is one frame: the names of these columns. The other columns are X.
        """

        def start(classes: Array | None) -> tuple[sgd.Learner, OnlineModel | None]:
            learner, last = self._learner(classes), self._warm_model(classes)
            return learner, last and last.copy(classes)

        source = Stream(open_batches, (y, sample_weight, offset))
        source.response = read_recipe(self)[0].response
        return self._conclude(*Passes(source, start, self._schedule(), bool(self.verbose)).fit(self._y()))

    def _note_chunk(self, loss: float, weight: float) -> None:
        self.__dict__["n_iter_"] = 1
        if weight:
            self.loss_history_.append(loss / weight)
            if len(self.loss_history_) > LONGEST_HISTORY:
                del self.loss_history_[: LONGEST_HISTORY // 2]

    def _learn_event(self, X: Table, y: float) -> bool:
        """The short way through `partial_fit` for one row with a checked target. Say if it worked."""
        model, state = self._fitted, self._state
        if type(X) is not np.ndarray and model.schema.categories.unseen == "zero":
            return False  # a new level would be lost
        with state.lock:
            loss = None if (row := model.event(X)) is None else kernels.learn_event(state, row, y)
        if loss is not None:
            self._note_chunk(loss, 1.0)
        return loss is not None

    def _dump(self, state: dict[str, Any]) -> dict[str, Any]:
        fitted, resume, _ = state.pop("_fitted"), state.pop("_state"), state.pop("_checked")
        keys = {"columns": fitted.schema, "classes": fitted.classes, "has_offset": fitted.has_offset}
        return keys | {"resume": resume}

    def _restore(self, keys: dict[str, Any], state: dict[str, Any]) -> None:
        schema, resume = keys["columns"], keys["resume"]
        if schema.width != resume.n_columns:
            raise ValueError("the state of SGD does not have the model's columns")
        fitted = OnlineModel(type(self).__name__, schema, resume, keys["classes"], keys["has_offset"])
        self._adopt(fitted)

    def _assign(self, **changes: Any) -> None:
        fitted = self._fitted.copy(changes.get("classes", self._fitted.classes))
        if "classes" not in changes:
            _set_weights(fitted.state, fitted.schema, changes.get("coef"), changes.get("intercept"))
        self._adopt(fitted)

    @property
    def t_(self) -> float:
        """The number of updates so far, plus one."""
        return self._fitted.state["rows"] + 1


def _generator(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.Generator):
        return random_state
    if not isinstance(random_state, int | np.integer):
        random_state = check_random_state(random_state).randint(2**31 - 1)
    return np.random.default_rng(check_count("random_state", random_state, 0))


def _set_weights(state: State, columns: Schema, coef: ArrayLike | None, intercept: ArrayLike | None) -> None:
    """Put users' weights into the state. `None` keeps those that it has."""
    shape = state.n_outputs, state.n_columns
    state.set_weights(
        state.coef() if coef is None else columns.to_design(_read_weights("coef", coef, shape)),
        state.intercepts() if intercept is None else _read_weights("intercept", intercept, shape[:1]),
    )


def _read_weights(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Array:
    array = np.array(values, ndmin=len(shape))
    if array.shape != shape:
        raise ValueError(f"The {name} must have shape {shape}, not {np.shape(values)}.")
    return read_numbers(array.ravel(), name, array.size).reshape(shape)
