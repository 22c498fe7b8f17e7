"""Small problems for stochastic gradient descent."""

from itertools import pairwise

import numpy as np
from helpers.storages import patchy

import fastglm as fg

KINDS = ["real", "binary", "softmax", "ovr"]


def problem(kind, n_rows=300, n_columns=11, **options):
    """A model and its data, with rare, common, shifted and empty columns."""
    rng = np.random.default_rng(0)
    X = patchy(rng, n_rows, n_columns, np.linspace(1, 0, n_columns))
    z = X @ rng.standard_normal((n_columns, 10)) + rng.standard_normal((n_rows, 10))
    X[:, 0] = np.float32(X[:, 0] + 2)
    if kind == "real":
        return fg.SGDRegressor(**options), X, z[:, 0]
    scheme = "ovr" if kind == "ovr" else "auto"
    return fg.SGDClassifier(multi_class=scheme, **options), X, z[:, : 2 if kind == "binary" else 10].argmax(1)


def weights(model):
    return np.c_[np.atleast_2d(model.coef_), model.intercept_]


def stream(model, X, y, edges):
    extra = {"classes": np.unique(y)} if isinstance(model, fg.SGDClassifier) else {}
    for start, stop in pairwise(edges):
        model.partial_fit(X[start:stop], y[start:stop], **extra)
    return model
