"""The jobs of the grid. Each gives, for a table, fastglm's way to do it and the peers' ways."""

import copy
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
from sklearn.metrics import log_loss, mean_tweedie_deviance

import fastglm as fg

from .tables import Table

TOLERANCES = (1e-4, 1e-6, 1e-8)


@dataclass
class Contest:
    ours: Callable
    peers: dict[str, list[Callable]]  # each peer's settings, from the loosest
    objective: Callable | None = None  # of a result; a peer must come within 1e-6 of the best, relatively


def is_sparse(table: Table) -> bool:
    return table.kind in ("CSR", "CSC")


def as_float64(X):
    return X.astype(float) if sp.issparse(X) else np.asarray(X, float)


def fit(name, y_kind, solvers, table, *, power=0.0, **options) -> Contest:
    """A fit to the optimum, beside those of scikit-learn's `solvers` that suit the table's width."""
    X, y = table.X, table.y(y_kind)
    n_coefficients = table.n_columns * (table.n_classes if table.n_classes > 2 else 1)
    solvers = [s for s in solvers if n_coefficients <= 2000 or s not in ("newton-cholesky", "newton-cd-gram")]
    if "newton-cd-gram" in solvers:
        solvers = ["newton-cd-gram"]  # newton-cd takes ten times as long where both apply
    if name == "Ridge" and is_sparse(table):
        solvers = ["sparse_cg", "lsqr"]

    def peer(solver, tol):
        model = getattr(sk, name)(**options, **({"power": power} if name == "TweedieRegressor" else {}))
        settings = {"solver": solver, "tol": tol, "max_iter": 300}
        return model.set_params(**{k: v for k, v in settings.items() if v and k in model.get_params()}).fit(
            X, y
        )

    def objective(model):
        model = copy.copy(model)
        model.coef_, parameters = model.coef_.astype(float), model.get_params()
        l1_ratio = 1 if name == "Lasso" else parameters.get("l1_ratio", 0)
        penalty = l1_ratio * abs(model.coef_).sum() + (1 - l1_ratio) / 2 * (model.coef_**2).sum()
        alpha = options.get("alpha", 0) / (len(y) if name in ("Ridge", "LogisticRegression") else 1)
        if y_kind == "class":
            return log_loss(y, model.predict_proba(as_float64(X))) + alpha * penalty
        deviance = mean_tweedie_deviance(y, model.predict(as_float64(X)), power=power)
        return deviance / 2 + alpha * penalty + 1e-9 * y.var()  # a perfect fit has no scale of its own

    ours = getattr(fg, name)(**options, **({"power": power} if name == "TweedieRegressor" else {}))
    peers = {
        f"scikit-learn {s or ''}".strip(): [partial(peer, s, tol) for tol in TOLERANCES] for s in solvers
    }
    return Contest(lambda: ours.fit(X, y), peers, objective)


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
    alphas = abs((y - y.mean()) @ as_float64(X)).max() / len(y) * np.geomspace(1, 0.02, 50)

    def objective(coefs):
        coefs = coefs.toarray() if sp.issparse(coefs) else coefs
        squares = ((as_float64(X) @ coefs.T.astype(float) - y[:, None]) ** 2).mean(axis=0)
        return (squares / 2 + alphas * abs(coefs).sum(axis=1)).sum()

    def peer(tol):
        return sk.lasso_path(X, y, alphas=alphas, tol=tol)[1].T

    return Contest(
        lambda: fg.regularization_path(X, y, alphas=alphas, fit_intercept=False).coefs,
        {"scikit-learn": [partial(peer, tol) for tol in TOLERANCES]},
        objective,
    )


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
    return not is_sparse(table)


SMOOTH = ["lbfgs", "newton-cholesky"]
EPOCHS = {"max_iter": 3, "tol": None, "random_state": 0}

# name: (the contest on a table, the tables on which a peer does the same job in reasonable time and memory)
CLASSIFIER_JOBS = {
    "logistic": (partial(fit, "LogisticRegression", "class", [*SMOOTH, "newton-cg"], alpha=1), always),
    "logistic L1": (
        partial(fit, "LogisticRegression", "class", ["newton-cd-gram", "newton-cd"], alpha=5, l1_ratio=1),
        lambda table: table.n_classes < 100,
    ),
    "logistic CV": (
        partial(same_call, "LogisticRegressionCV", "class", cv=3, scoring="neg_log_loss"),
        lambda table: moderate(table) and table.n_classes < 100,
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
    "least squares": (partial(fit, "LinearRegression", "real", [None]), always),
    "ridge": (partial(fit, "Ridge", "real", ["cholesky", "lsqr"], alpha=1), always),
    "lasso": (partial(fit, "Lasso", "real", [None], alpha=0.02), always),
    "elastic net": (partial(fit, "ElasticNet", "real", [None], alpha=0.02), always),
    "Poisson": (partial(fit, "PoissonRegressor", "count", SMOOTH, power=1, alpha=1e-3), always),
    "Gamma": (partial(fit, "GammaRegressor", "amount", SMOOTH, power=2, alpha=1e-3), always),
    "Tweedie": (partial(fit, "TweedieRegressor", "count", SMOOTH, power=1.5, alpha=1e-3), always),
    "Bayesian ridge": (partial(same_call, "BayesianRidge", "real"), dense),
    "SGD regressor": (partial(same_call, "SGDRegressor", "real", **EPOCHS), always),
    "lasso path": (lasso_path, lambda table: table.n_rows < 10**7 and table.n_columns < 10**6),
    "ridge CV": (partial(same_call, "RidgeCV", "real"), lambda table: table.n_columns < 10**6),
    "lasso CV": (partial(same_call, "LassoCV", "real", cv=3, eps=0.02), lambda table: table.n_rows < 10**7),
    "predict": (partial(same_call, "Ridge", "real", method="predict"), always),
    "R²": (partial(same_call, "Ridge", "real", method="score"), always),
    "summary": (summary, moderate),
    "save, load": (save_and_load, lambda table: table.n_columns != 50),
}
