"""The batch solvers, and prediction."""

import warnings

import numpy as np
import pandas as pd

import fastglm as fg

from .common import counts, dense, labels, ratio, relative_time, sparse, targets


def positive(X):
    return np.exp(targets(X) / 2)


def log_linear(power, alpha):
    return lambda X, y: fg.reference.glm(X, y, lambda mean: mean**power, "log", alpha * len(y))


# Each is the estimator, the maker of its y, and the reference that minimises the same objective.
MODELS = {
    "LinearRegression": (fg.LinearRegression(), targets, fg.reference.least_squares),
    "Ridge": (fg.Ridge(), targets, lambda X, y: fg.reference.least_squares(X, y, 1)),
    "LogisticRegression": (fg.LogisticRegression(), labels, fg.reference.logistic_regression),
    "softmax": (fg.LogisticRegression(), lambda X: labels(X, 4), fg.reference.softmax_regression),
    "PoissonRegressor": (fg.PoissonRegressor(), counts, log_linear(1, 1)),
    "GammaRegressor": (fg.GammaRegressor(), positive, log_linear(2, 1)),
    "TweedieRegressor": (fg.TweedieRegressor(1.5), counts, log_linear(1.5, 1)),
    "GLM by descent": (
        fg.GLM(solver="gd", learning_rate=0.1, max_iter=50, tol=None),
        targets,
        lambda X, y: fg.reference.gradient_descent(X, y, 0.1, 50),
    ),
}


class Models:
    params = (list(MODELS),)
    param_names = ("model",)

    def setup(self, name):
        self.model, make_y, self.reference = MODELS[name]
        self.X = dense(40_000, 30)
        self.y = make_y(self.X)

    def time_fit(self, name):
        self.model.fit(self.X, self.y)

    def peakmem_fit(self, name):
        self.model.fit(self.X, self.y)

    @ratio
    def track_fit(self, name):
        return relative_time(lambda: self.model.fit(self.X, self.y), lambda: self.reference(self.X, self.y))


class Storages:
    params = (["small", "float32", "by columns", "sparse", "frame"],)
    param_names = ("storage",)

    def setup(self, storage):
        X = (
            sparse(50_000, 100_000, 20)
            if storage == "sparse"
            else dense(200 if storage == "small" else 200_000, 20)
        )
        self.y = labels(X)
        if storage == "frame":
            X = pd.DataFrame(X).add_prefix("x")
            X["level"] = pd.cut(X.pop("x0"), 5, labels=list("abcde"))
        elif storage in ("float32", "by columns"):
            X = X.astype(np.float32) if storage == "float32" else np.asfortranarray(X)
        self.X, self.model = X, fg.LogisticRegression().fit(X, self.y)

    def time_fit(self, storage):
        self.model.fit(self.X, self.y)

    def time_predict_proba(self, storage):
        self.model.predict_proba(self.X)


class LargeHessians:
    """Fits whose time goes to a dense Hessian, which is multiplied in float32."""

    params = ([(400, 2), (16, 20)],)
    param_names = ("columns and classes",)

    def setup(self, shape):
        self.X = dense(20_000, shape[0])
        self.y = labels(self.X, shape[1])

    def time_fit(self, shape):
        fg.LogisticRegression().fit(self.X, self.y)


class WideSparse:
    params = (["LinearRegression", "Ridge", "LogisticRegression", "softmax"],)
    param_names = ("model",)

    def setup(self, name):
        self.model, make_y, _ = MODELS[name]
        self.X = sparse(8000, 50_000, 80)
        self.y = make_y(self.X)

    def time_fit(self, name):
        self.model.fit(self.X, self.y)


class RareEvents:
    """Unpenalised counts on sparse amounts, most of whose columns have no event."""

    def setup(self):
        self.X = abs(sparse(5000, 300, 8))
        self.y = 1.0 * (np.arange(5000) < 12)

    def time_fit(self):
        with warnings.catch_warnings(action="ignore", category=fg.SeparationWarning):
            fg.GLM("poisson").fit(self.X, self.y)
