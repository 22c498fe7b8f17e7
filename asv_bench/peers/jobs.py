"""The jobs of the grid. Each gives, for a table, fastglm's way to do it and the peers' ways."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import scipy.sparse as sp
import sklearn.linear_model as sk
import statsmodels.api as sm
from scipy.special import log_expit, log_softmax
from sklearn.metrics import mean_tweedie_deviance

import fastglm as fg

from .rivals import Model, Rivals, fits, lasso_paths
from .tables import Table

TOLERANCES = (1e-3, 1e-4, 1e-6, 1e-8, 1e-10)
DEPTH = 0.02  # the weakest L1 penalty, over the one that keeps every coefficient at zero


@dataclass
class Contest:
    ours: Callable
    peers: dict[str, list[Callable]]  # each peer's settings, from the loosest
    objective: Callable | None = None  # of a result; a peer must come within 1e-6 of the best, relatively


def as_float64(X):
    return X.astype(float) if sp.issparse(X) else np.asarray(X, float)


def to_the_optimum(ours: Callable, rivals: Rivals, objective: Callable) -> Contest:
    return Contest(ours, {name: [partial(run, tol) for tol in TOLERANCES] for name, run in rivals}, objective)


def log_losses(z, y):
    if z.shape[1] == 1:
        return -log_expit(z[:, 0] * (2 * y - 1))
    return -log_softmax(z, axis=1)[np.arange(len(y)), y]


def fit(model: Model, table: Table) -> Contest:
    X, y = table.X, table.y(model.y_kind)
    alpha, l1_ratio = model.strengths(len(y))

    def objective(fitted):
        coef = fitted.coef_.astype(float)
        z = (as_float64(X) @ coef.T + fitted.intercept_).reshape(len(y), -1)
        penalty = alpha * (l1_ratio * abs(coef).sum() + (1 - l1_ratio) / 2 * (coef**2).sum())
        if model.power is None:
            return penalty + np.mean(log_losses(z, y))
        deviance = mean_tweedie_deviance(y, np.exp(z.clip(-99, 99)) if model.power else z, power=model.power)
        return deviance / 2 + penalty + 1e-9 * y.var()  # a perfect fit has no scale of its own

    ours = getattr(fg, model.name)(**model.options)
    return to_the_optimum(lambda: ours.fit(X, y), fits(model, X, y, table.n_outputs), objective)


def sparse_fit(name: str, table: Table, **options) -> Contest:
    return fit(Model(name, "real", options | {"alpha": table.largest_alpha * DEPTH}), table)


def same_call(name, y_kind, table, method="fit", **options) -> Contest:
    """One method of the estimators that share a name, with the same parameters."""
    X, y = table.X, table.y(y_kind)
    arguments = (X,) if method.startswith("predict") else (X, y)
    if method == "partial_fit" and y_kind == "class":
        arguments += (np.unique(y),)
    calls = []
    for library in fg, sk:
        model = getattr(library, name)(**options)
        if method in ("predict", "predict_proba", "score"):
            model.fit(X[:2000], y[:2000])
        calls.append(partial(getattr(model, method), *arguments))
    return Contest(calls[0], {"scikit-learn": [calls[1]]})


def lasso_path(table) -> Contest:
    X, y = table.X, table.y("real")
    alphas = table.largest_alpha * np.geomspace(1, DEPTH, 50)

    def objective(coefs):
        coefs = coefs.toarray() if sp.issparse(coefs) else coefs
        squares = ((as_float64(X) @ coefs.T.astype(float) - y[:, None]) ** 2).mean(axis=0)
        return (squares / 2 + alphas * abs(coefs).sum(axis=1)).sum()

    def ours():
        return fg.regularization_path(X, y, alphas=alphas, fit_intercept=False).coefs

    return to_the_optimum(ours, lasso_paths(X, y, alphas), objective)


def summary(table) -> Contest:
    X, y = table.X, table.y("count")
    dense = sm.add_constant(X.toarray() if sp.issparse(X) else as_float64(X))
    model = partial(sm.GLM, y, dense, sm.families.Poisson())
    return Contest(
        lambda: fg.GLM("poisson").fit(X, y).summary(X, y), {"statsmodels": [lambda: model().fit().bse]}
    )


def save_and_load(table) -> Contest:
    folder = tempfile.TemporaryDirectory()
    ours, theirs = (library.Ridge().fit(table.X[:200], table.y("real")[:200]) for library in (fg, sk))

    def round_trip(save, load, folder=folder):
        save(Path(folder.name, "model"))
        return load(Path(folder.name, "model"))

    peer = partial(round_trip, partial(joblib.dump, theirs), joblib.load)
    return Contest(partial(round_trip, ours.save, fg.load), {"joblib": [peer]})


def always(table):
    return True


def narrow(table):
    return table.n_columns <= 1000


def moderate(table):
    return narrow(table) and table.n_rows * table.n_columns < 10**7


def dense(table):
    return not table.is_sparse


def fit_of(name, y_kind, loss_power=0, **options):
    return partial(fit, Model(name, y_kind, options, loss_power))


EPOCHS = {"max_iter": 3, "tol": None, "random_state": 0}

# name: (the contest on a table, the tables on which a peer does the same job in reasonable time and memory)
CLASSIFIER_JOBS = {
    "logistic": (fit_of("LogisticRegression", "class", None, alpha=1), always),
    "logistic, no intercept": (
        fit_of("LogisticRegression", "class", None, alpha=0.01, fit_intercept=False),
        lambda table: table.is_sparse,
    ),
    "logistic L1": (fit_of("LogisticRegression", "class", None, alpha=5, l1_ratio=1), always),
    "logistic CV": (
        partial(same_call, "LogisticRegressionCV", "class", cv=3, scoring="neg_log_loss"),
        lambda table: table.n_rows < 10**7,
    ),
    "SGD classifier": (partial(same_call, "SGDClassifier", "class", loss="log_loss", **EPOCHS), always),
    "partial_fit": (
        partial(same_call, "SGDClassifier", "class", method="partial_fit", loss="log_loss"),
        always,
    ),
    "predict_proba": (partial(same_call, "LogisticRegression", "class", method="predict_proba"), always),
    "accuracy": (partial(same_call, "LogisticRegression", "class", method="score"), always),
}
REGRESSOR_JOBS = {
    "least squares": (fit_of("LinearRegression", "real"), always),
    "ridge": (fit_of("Ridge", "real", alpha=1), always),
    "lasso": (partial(sparse_fit, "Lasso"), always),
    "elastic net": (partial(sparse_fit, "ElasticNet", l1_ratio=0.5), always),
    "Poisson": (fit_of("PoissonRegressor", "count", 1, alpha=1e-3), always),
    "Gamma": (fit_of("GammaRegressor", "amount", 2, alpha=1e-3), always),
    "Tweedie": (fit_of("TweedieRegressor", "count", 1.5, power=1.5, alpha=1e-3), always),
    "Bayesian ridge": (partial(same_call, "BayesianRidge", "real"), dense),
    "SGD regressor": (partial(same_call, "SGDRegressor", "real", **EPOCHS), always),
    "lasso path": (lasso_path, lambda table: table.n_rows < 10**7),
    "ridge CV": (
        partial(same_call, "RidgeCV", "real"),
        lambda table: min(table.n_rows, table.n_columns) <= 5000,
    ),
    "lasso CV": (partial(same_call, "LassoCV", "real", cv=3, eps=0.02), lambda table: table.n_rows < 10**7),
    "predict": (partial(same_call, "Ridge", "real", method="predict"), always),
    "R²": (partial(same_call, "Ridge", "real", method="score"), always),
    "summary": (summary, moderate),
    "save, load": (save_and_load, lambda table: table.n_columns in (3, 5000, 10**6)),
}
