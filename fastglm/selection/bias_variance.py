"""The bias and the variance of any estimator, from fits to resampled rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.parallel import Parallel, delayed

from fastglm._typing import Array, Table
from fastglm.inputs.checks import check_count
from fastglm.inputs.tables import take_rows
from fastglm.inputs.targets import read_labels, read_numbers


@dataclass(frozen=True)
class BiasVariance:
    """Means over the test rows, with `error = bias_squared + variance`. It unpacks in that order.

    Each is a number, or an array with one for each value in `param_range`.
    """

    error: Any
    bias_squared: Any
    variance: Any
    param_name: str | None = None
    param_range: list[Any] | None = None

    def __iter__(self) -> Any:
        return iter((self.error, self.bias_squared, self.variance))


def bias_variance(
    estimator: Any,
    X: Table,
    y: ArrayLike,
    X_test: Table,
    y_test: ArrayLike,
    *,
    param_range: Iterable[Any] | None = None,
    param_name: str = "alpha",
    n_rounds: int = 200,
    random_state: Any = None,
    n_jobs: int | None = None,
) -> BiasVariance:
    """Split the squared test error into squared bias and variance, over bootstrap samples of X and y.

    The bias is measured against `y_test`, so it includes the noise in that. For a classifier, the error is
    that of the class probabilities, summed over the classes: the Brier score.

    Parameters
    ----------
    estimator : any scikit-learn estimator or pipeline
        It is cloned, not changed.
    X, y, X_test, y_test
        The rows to resample, and the rows to predict.
    param_range : iterable, optional
        Values of `param_name` to try, each on the same samples.
    param_name : str
        A parameter of the estimator, or of exactly one step of a pipeline.
    n_rounds : int
        The number of samples.
    random_state : int or RandomState, optional
    n_jobs : int, optional
        The joblib workers that fit samples side by side.
    """
    n_rounds = check_count("n_rounds", n_rounds, 2)
    check_consistent_length(X, y)
    check_consistent_length(X_test, y_test)
    X, y, truth, classes = X.tocsr() if sp.issparse(X) else X, np.asarray(y), np.asarray(y_test), None
    if is_classifier(estimator):
        classes = np.union1d(read_labels(y, len(y))[0], read_labels(truth, len(truth))[0])
        truth = truth.reshape(-1, 1) == classes
    else:
        truth = read_numbers(truth, "y_test", len(truth), several=True).reshape(len(truth), -1)
    values, models = None if param_range is None else list(param_range), [estimator]
    if values is not None:
        if not values:
            raise ValueError("param_range is empty.")
        name = _full_name(estimator, param_name)
        models = [clone(estimator).set_params(**{name: value}) for value in values]
    seeds = check_random_state(random_state).randint(2**31, size=n_rounds)
    rounds = (delayed(_predictions)(models, X, y, X_test, classes, seed) for seed in seeds)
    mean, squares = np.zeros((len(models), *truth.shape)), np.zeros(len(models))
    for count, predictions in enumerate(Parallel(n_jobs, return_as="generator")(rounds), 1):
        if predictions.shape != mean.shape:
            raise ValueError(f"y_test has {truth.shape[1]} columns, but y has {predictions.shape[2]}.")
        change = predictions - mean  # Welford's update
        mean += change / count
        squares += np.einsum("mik,mik->m", change, predictions - mean)
    size = truth.size if classes is None else len(truth)
    bias_squared, variance = ((mean - truth) ** 2).sum(axis=(1, 2)) / size, squares / (n_rounds * size)
    if values is None:
        return BiasVariance(float(bias_squared[0] + variance[0]), float(bias_squared[0]), float(variance[0]))
    return BiasVariance(bias_squared + variance, bias_squared, variance, param_name, values)


def _full_name(estimator: Any, name: str) -> str:
    names = estimator.get_params()
    found = [name] if name in names else [full for full in names if full.endswith(f"__{name}")]
    if len(found) != 1:
        raise ValueError(
            f"param_name={name!r} must name one parameter of the estimator, but it matches {found}."
        )
    return found[0]


def _predictions(
    models: list[Any], X: Table, y: Array, X_test: Table, classes: Array | None, seed: int
) -> Array:
    """What each model predicts after a fit to one sample, with a column for each target or class."""
    rows = np.random.default_rng(seed).integers(len(y), size=len(y))
    sample, found = (take_rows(X, rows), y[rows]), []
    for model in models:
        fitted = clone(model).fit(*sample)
        if classes is not None and hasattr(fitted, "predict_proba"):  # the sample may lack a class
            found.append(fitted.predict_proba(X_test) @ (fitted.classes_[:, None] == classes))
        else:
            predicted = np.asarray(fitted.predict(X_test))
            predicted = predicted.reshape(len(predicted), -1)
            found.append(predicted if classes is None else predicted == classes)
    return np.array(found, np.float64)
