"""Classification and regression by stochastic gradient descent."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastglm._kernels import kernels
from fastglm._typing import Array, Table
from fastglm.estimators.base import LinearClassifier, LinearRegressor, parameters
from fastglm.estimators.sgd_base import SGDModel
from fastglm.families import Tweedie
from fastglm.families.margins import DISTANCES, LOG_LINKED, MARGINS
from fastglm.fitting.sgd import check_classes
from fastglm.inputs.checks import check_choice, check_number
from fastglm.inputs.tables import is_dask
from fastglm.inputs.targets import Labels, Numbers

PARAMETERS = """penalty : {"l2", "l1", "elasticnet", None}
        Half the sum of the coefficients' squares, the sum of their sizes, or a mix.
    alpha : float
        The weight of the penalty beside the mean loss.
    l1_ratio : float
        The share of L1 in the elastic net.
    fit_intercept : bool
        Whether to learn an intercept, which is not penalised.
    max_iter : int
        The most epochs that `fit` runs.
    tol : float or None
        An epoch makes progress if it lowers the best loss by `tol` times the first epoch's loss.
        `None` runs all `max_iter` epochs.
    shuffle : bool
        Whether each epoch of `fit` takes the rows in a new random order. `partial_fit` never shuffles.
    verbose : bool
        Whether `fit` shows a progress bar.
    epsilon : float
        The width of the Huber and epsilon-insensitive losses, in the units of y.
    n_jobs : int or None
        The threads for prediction and for setting up a fit. Updates are sequential.
    random_state : int, RandomState, Generator or None
        Seeds the shuffle and the rows held out for early stopping.
    learning_rate : {"auto", "constant", "invscaling", "adaptive"}
        "auto" (or "optimal") needs no scaling of the data and no tuning, and cannot diverge. The others are
        the textbook rule with a step of `eta0`, of `eta0 / t ** power_t`, or of `eta0` divided by 5
        whenever progress stops.
    eta0, power_t : float
        See `learning_rate`.
    early_stopping : bool
        Whether to judge progress by the loss on rows that are held out from training.
    validation_fraction : float
        The share of the rows to hold out.
    n_iter_no_change : int
        How many epochs in a row without progress end the fit.
    warm_start : bool
        Whether `fit` starts from the last fit's weights, if the columns and classes are the same.
    average : bool, int or None
        Whether the model is an average of the iterates; an integer is the first row to count. `None`
        averages under `learning_rate="auto"`, whose average favours recent iterates, and not otherwise.
    categories : Categories or None
        How to encode a frame's categorical columns. A stream adds levels as they come, or with `hash_bits`
        shares a fixed number of coefficients among them.
    missing_numbers : {"error", "indicator"}
        Whether a missing number is refused, or counts as 0 and has a coefficient of its own.
    formula : str or None
        The terms of the model, such as `"click ~ log(price) + site * hour"`. With a left side, y is optional.
    half_life : float or None
        Under `learning_rate="auto"`, the number of rows after which a row counts half as much, so that the
        model follows a target that moves. `None` never forgets."""

ATTRIBUTES = """loss_history_ : list of float
        For each epoch or `partial_fit` call, the mean of the rows' losses just before they were learned.
    validation_loss_history_ : list of float
        With `early_stopping`, the mean loss on the held-out rows after each epoch.
    n_iter_ : int
        The epochs of the last call.
    t_ : float
        The number of updates so far, plus one."""


def _documented(estimator: Any) -> None:
    estimator.__doc__ = (estimator.__doc__ or "").format(parameters=PARAMETERS, attributes=ATTRIBUTES)


def _single(X: Table, y: Any) -> Any:
    """The only item of a list or a vector, or None. A dict may have the item itself."""
    if type(X) is dict and type(y) in (int, float, str, bool):
        return y
    items = y.tolist() if type(y) is np.ndarray and y.shape == (1,) else y
    return items[0] if type(items) is list and len(items) == 1 else None


class _IfProbabilities:
    """A method that only some losses have. scikit-learn's `available_if` would cost an event a quarter."""

    def __init__(self, method: Callable[..., Array]) -> None:
        self.method = method

    def __get__(self, model: "SGDClassifier | None", owner: type | None = None) -> Any:
        if model is not None and model.loss != "log_loss" and model.loss != "modified_huber":
            raise AttributeError(
                f"Probabilities need loss='log_loss' or 'modified_huber', not {model.loss!r}."
            )
        return self.method.__get__(model, owner)


@parameters
class SGDClassifier(SGDModel, LinearClassifier):
    """A linear classifier that learns from one row at a time: logistic regression by default.

    Parameters
    ----------
    loss : {{"log_loss", "hinge", "squared_hinge", "modified_huber", "perceptron"}}
        Or "squared_error", "huber" or an epsilon-insensitive loss, on targets of -1 and 1.
    {parameters}
    class_weight : dict, "balanced" or None
        Multiplies the weight of each row of a class.
    multi_class : {{"auto", "multinomial", "ovr"}}
        With more than two classes, softmax or one-vs-rest. "auto" is softmax for the log loss.

    Attributes
    ----------
    classes_ : ndarray
        The labels, sorted.
    coef_ : ndarray of shape (1, n_coefficients) or (n_classes, n_coefficients)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    {attributes}
    """

    loss: str = "log_loss"
    class_weight: Mapping[Any, float] | str | None = None
    multi_class: str = "auto"

    def _loss_name(self, n_outputs: int) -> str:
        loss = check_choice("loss", self.loss, (*MARGINS, *DISTANCES))
        scheme = check_choice("multi_class", self.multi_class, ("auto", "multinomial", "ovr"))
        if scheme == "multinomial" and loss != "log_loss":
            raise ValueError(f"multi_class='multinomial' needs loss='log_loss', not {loss!r}.")
        return "softmax" if loss == "log_loss" and n_outputs > 1 and scheme != "ovr" else loss

    def _y(self) -> Labels:
        return Labels(self.class_weight)

    def partial_fit(
        self,
        X: Table,
        y: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Learn from each row once, in order. The first call needs all the `classes` of the stream."""
        known, is_plain = self._stream_classes(classes), sample_weight is None and offset is None
        if is_plain and self.class_weight is None and self.__dict__.get("_checked"):
            label, labels = _single(X, y), known.tolist()
            is_known = type(label) in (int, float, str, bool) and label in labels
            if is_known and self._learn_event(X, labels.index(label)):
                return self
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all of y, so partial_fit needs a dict of weights."
            )
        return self._partial_fit(X, y, known, sample_weight, offset)

    def _stream_classes(self, classes: ArrayLike | None) -> Array:
        if "_state" not in self.__dict__:
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            return check_classes(classes)
        known: Any = self._fitted.classes
        if classes is not None:
            labels = known.tolist()
            if np.asarray(classes).tolist() != labels and check_classes(classes).tolist() != labels:
                raise ValueError(f"classes={classes!r} is not the same as on earlier calls: {labels}.")
        if len(known) != max(self._state.n_outputs, 2):
            raise ValueError("classes_ no longer has the number of classes that the model learned.")
        return known

    @_IfProbabilities
    def predict_proba(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The probability of each class, in the order of `classes_`."""
        model, state = self._fitted, self._state
        if state.rule.loss == "modified_huber" and not is_dask(X):
            return _huber_probabilities(model.respond(X, offset))
        is_event = type(X) in (dict, np.ndarray) and offset is None and state.n_outputs == 1
        if is_event and (out := model.respond_to_event(X, kernels.TWO_CLASSES)) is not None:
            return out  # each further call on the way would cost an event a twentieth
        return super().predict_proba(X, offset)

    predict_log_proba = _IfProbabilities(LinearClassifier.predict_log_proba)


def _huber_probabilities(z: Array) -> Array:
    """Zhang's (2004) estimate for the modified Huber loss. Classes share equally where all are ruled out."""
    chances = (np.clip(z, -1, 1) + 1) / 2
    if z.shape[1] == 1:
        return np.hstack([1 - chances, chances])
    chances[~chances.any(axis=1)] = 1
    return chances / chances.sum(axis=1, keepdims=True)


@parameters
class SGDRegressor(SGDModel, LinearRegressor):
    """A linear or generalised linear regression that learns from one row at a time.

    Parameters
    ----------
    loss : {{"squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive", "poisson", \
"gamma", "tweedie"}}
        The last three are half the unit deviance, with the log link.
    {parameters}
    power : float
        The Tweedie loss's variance is proportional to `mean ** power`. From 1 to 3.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
    intercept_ : ndarray of shape (1,)
    {attributes}
    """

    loss: str = "squared_error"
    power_t: float = 0.25
    power: float = 1.5

    def _loss_name(self, n_outputs: int) -> str:
        return check_choice("loss", self.loss, (*DISTANCES, *LOG_LINKED))

    def _loss_shape(self, name: str) -> float:
        return check_number("power", self.power, 1, 3) if name == "tweedie" else super()._loss_shape(name)

    def _y(self) -> Numbers:
        name = self._loss_name(1)
        return Numbers(Tweedie(self._loss_shape(name) if name in LOG_LINKED else 0))

    def partial_fit(
        self,
        X: Table,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Learn from each row once, in order."""
        if sample_weight is None and offset is None and self.__dict__.get("_checked"):
            target = _single(X, y)
            allowed = isinstance(target, (float, int)) and (target > 0 or self.loss in DISTANCES)
            if allowed and self._learn_event(X, target):
                return self
        return self._partial_fit(X, y, None, sample_weight, offset)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = isinstance(self.loss, str) and self.loss in LOG_LINKED
        return tags


_documented(SGDClassifier)
_documented(SGDRegressor)
