"""Classification and regression by stochastic gradient descent."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metaestimators import available_if

from fastglm._kernels import kernels
from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.estimators.base import LinearClassifier, LinearRegressor, parameters
from fastglm.estimators.sgd_base import SGDModel
from fastglm.families import Tweedie
from fastglm.inputs.checks import check_choice, check_number
from fastglm.inputs.dask import predict_lazily
from fastglm.inputs.tables import is_dask
from fastglm.inputs.targets import read_labels, read_numbers, read_offset, read_weights, weigh_classes
from fastglm.solvers.sgd import Rows, State

# The kernels' family, and its shape; None stands for `epsilon`.
DISTANCES: dict[str, tuple[int, float | None]] = {
    "squared_error": (kernels.TWEEDIE, 0.0),
    "huber": (kernels.HUBER, None),
    "epsilon_insensitive": (kernels.INSENSITIVE, None),
    "squared_epsilon_insensitive": (kernels.SQUARED_INSENSITIVE, None),
}
MARGINS: dict[str, tuple[int, float | None]] = {
    "hinge": (kernels.HINGE, 1.0),
    "squared_hinge": (kernels.SQUARED_HINGE, 1.0),
    "modified_huber": (kernels.MODIFIED_HUBER, 1.0),
    "perceptron": (kernels.HINGE, 0.0),
}
POWERS = {"poisson": 1.0, "gamma": 2.0, "tweedie": None}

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
        How to encode a frame's categorical columns."""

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


def _plain_loss(name: str, epsilon: float) -> tuple[int, int, float]:
    family, shape = (DISTANCES | MARGINS)[name]
    if shape is None:
        shape = check_number("epsilon", epsilon, 0, above=name == "huber")
    return family, kernels.IDENTITY, shape


def _single(y: Any) -> Any:
    """The only item of a list or a vector, or None."""
    items = y.tolist() if type(y) is np.ndarray and y.shape == (1,) else y
    return items[0] if type(items) is list and len(items) == 1 else None


def _has_probabilities(model: "SGDClassifier") -> bool:
    if model.loss != "log_loss" and model.loss != "modified_huber":
        raise AttributeError(f"Probabilities need loss='log_loss' or 'modified_huber', not {model.loss!r}.")
    return True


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

    def _loss_code(self, n_outputs: int) -> tuple[int, int, float]:
        loss = check_choice("loss", self.loss, ("log_loss", *MARGINS, *DISTANCES))
        scheme = check_choice("multi_class", self.multi_class, ("auto", "multinomial", "ovr"))
        if loss == "log_loss":
            return (
                kernels.SOFTMAX if n_outputs > 1 and scheme != "ovr" else kernels.BINOMIAL,
                kernels.LOGIT,
                0.0,
            )
        if scheme == "multinomial":
            raise ValueError(f"multi_class='multinomial' needs loss='log_loss', not {loss!r}.")
        return _plain_loss(loss, self.epsilon)

    def _rows(self, design: Design, classes: Array, codes: Array, weights: Array | None, offset: Any) -> Rows:
        by_class = weigh_classes(self.class_weight, classes, codes, weights)
        if by_class is not None:
            weights = by_class[codes.astype(np.intp)] * (1 if weights is None else weights)
        return Rows(design, codes, weights, read_offset(offset, len(codes), _count_outputs(classes)))

    @threaded
    def fit(
        self,
        X: Table,
        y: ArrayLike,
        coef_init: ArrayLike | None = None,
        intercept_init: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Learn from scratch, or from the given weights. `offset` is added to the linear predictors."""
        design, columns, weights = self._open_table(X, sample_weight)
        classes, codes = read_labels(y, design.n_rows)
        if weights is not None and not weights.all():  # a class whose rows all weigh nothing is dropped too
            present = np.bincount(codes.astype(np.intp), weights, len(classes)) > 0
            classes, codes = classes[present], np.maximum(np.cumsum(present) - 1.0, 0)[codes.astype(np.intp)]
        rows, n_outputs = self._rows(design, classes, codes, weights, offset), _count_outputs(classes)
        same_classes = np.array_equal(classes, getattr(self, "classes_", ()))
        start = self._warm_weights(columns, coef_init, intercept_init, same_classes)
        state = State.fresh(self._rule(n_outputs), design.n_columns, n_outputs)
        return self._fit(rows, columns, state, start, classes)

    @threaded
    def partial_fit(
        self,
        X: Table,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Learn from each row once, in order. The first call needs all the `classes` of the stream."""
        known = self._stream_classes(classes)
        labels = known.tolist()
        if sample_weight is None and offset is None and self.class_weight is None and "_state" in vars(self):
            label = _single(y)
            if (
                type(label) in (int, float, str, bool)
                and label in labels
                and self._learn_event(X, labels.index(label))
            ):
                return self
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all of y, so partial_fit needs a dict of weights."
            )
        design, columns = self._open_stream(X)
        present, codes = read_labels(y, design.n_rows)
        place = {label: float(k) for k, label in enumerate(labels)}
        if unknown := [label for label in present.tolist() if label not in place]:
            raise ValueError(f"y has labels {unknown[:10]} that are not among the classes {labels}.")
        if len(present) < len(known):
            codes = np.array([place[label] for label in present.tolist()])[codes.astype(np.intp)]
        rows = self._rows(design, known, codes, read_weights(sample_weight, len(codes)), offset)
        return self._partial_fit(rows, columns, _count_outputs(known), known)

    def _stream_classes(self, classes: ArrayLike | None) -> Array:
        if "_state" not in vars(self):
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            return _sorted_classes(classes)
        if classes is not None:
            labels = self.classes_.tolist()
            if np.asarray(classes).tolist() != labels and _sorted_classes(classes).tolist() != labels:
                raise ValueError(f"classes={classes!r} is not the same as on earlier calls: {labels}.")
        if _count_outputs(self.classes_) != self._state.n_outputs:
            raise ValueError("classes_ no longer has the number of classes that the model learned.")
        return self.classes_

    @available_if(_has_probabilities)
    def predict_proba(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The probability of each class, in the order of `classes_`."""
        if is_dask(X):
            return predict_lazily(self, "predict_proba", X, offset)
        if self._fitted_state().rule.loss[0] == kernels.MODIFIED_HUBER:
            return _huber_probabilities(self._fitted.respond(X, offset))
        return self._fitted.probabilities(X, offset)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Table, offset: ArrayLike | None = None) -> Array:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X, offset))


def _sorted_classes(classes: Any) -> Array:
    classes = np.asarray(list(classes) if isinstance(classes, set | frozenset) else classes)
    if classes.ndim != 1:
        raise ValueError(f"classes must be a list of labels, not {classes!r}.")
    return read_labels(classes, len(classes))[0]


def _count_outputs(classes: Array) -> int:
    if len(classes) < 2:
        raise ValueError(f"A classifier needs at least two classes, but there is only one class: {classes}.")
    return 1 if len(classes) == 2 else len(classes)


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

    def _loss_code(self, n_outputs: int) -> tuple[int, int, float]:
        if check_choice("loss", self.loss, (*DISTANCES, *POWERS)) in DISTANCES:
            return _plain_loss(self.loss, self.epsilon)
        return kernels.TWEEDIE, kernels.LOG, POWERS[self.loss] or check_number("power", self.power, 1, 3)

    def _rows(self, design: Design, y: ArrayLike, weights: Array | None, offset: ArrayLike | None) -> Rows:
        targets = read_numbers(y, "y", design.n_rows)
        _, link, power = self._loss_code(1)
        if link == kernels.LOG:
            Tweedie(power).check_targets(targets if weights is None else np.where(weights, targets, 1))
        return Rows(design, targets, weights, read_offset(offset, design.n_rows))

    @threaded
    def fit(
        self,
        X: Table,
        y: ArrayLike,
        coef_init: ArrayLike | None = None,
        intercept_init: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Learn from scratch, or from the given weights. `offset` is added to the linear predictor."""
        design, columns, weights = self._open_table(X, sample_weight)
        rows = self._rows(design, y, weights, offset)
        start = self._warm_weights(columns, coef_init, intercept_init, True)
        return self._fit(rows, columns, State.fresh(self._rule(1), design.n_columns, 1), start)

    @threaded
    def partial_fit(
        self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Self:
        """Learn from each row once, in order."""
        if sample_weight is None and offset is None and "_state" in vars(self):
            target = _single(y)
            allowed = isinstance(target, (float, int)) and (target > 0 or self.loss in DISTANCES)
            if allowed and self._learn_event(X, target):
                return self
        design, columns = self._open_stream(X)
        rows = self._rows(design, y, read_weights(sample_weight, design.n_rows), offset)
        return self._partial_fit(rows, columns, 1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = isinstance(self.loss, str) and self.loss in POWERS
        return tags


_documented(SGDClassifier)
_documented(SGDRegressor)
