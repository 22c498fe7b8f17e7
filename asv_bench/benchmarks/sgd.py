"""Stochastic gradient descent."""

import numpy as np
import pyarrow as pa
from sklearn.base import clone

import fastglm as fg

from .common import counts, dense, labels, ratio, relative_time, sparse, targets

EPOCHS = {"max_iter": 3, "tol": None, "random_state": 0}
TABLES = {
    "rows": lambda: dense(100_000, 50),
    "float32": lambda: dense(100_000, 50, "float32"),
    "columns": lambda: dense(50, 100_000).T,
    "wide": lambda: dense(500, 5000),
    "wide columns": lambda: dense(1000, 3000).T,
    "narrow sparse": lambda: sparse(50_000, 120, 14),
    "sparse": lambda: sparse(50_000, 200_000, 30),
}
TASKS = {  # the model, and the maker of its y
    "squared": (fg.SGDRegressor(**EPOCHS), targets),
    "poisson": (fg.SGDRegressor("poisson", **EPOCHS), counts),
    "logistic": (fg.SGDClassifier(**EPOCHS), labels),
    "hinge L1": (fg.SGDClassifier("hinge", "l1", **EPOCHS), labels),
    "constant step": (fg.SGDClassifier(learning_rate="constant", **EPOCHS), labels),
    "softmax": (fg.SGDClassifier(**EPOCHS), lambda X: labels(X, 10)),
}


class Fit:
    params = (list(TASKS), list(TABLES))
    param_names = ("task", "table")

    def setup(self, task, table):
        model, make_y = TASKS[task]
        self.model, self.X = clone(model), TABLES[table]()
        self.y = make_y(self.X)

    def time_fit(self, task, table):
        self.model.fit(self.X, self.y)

    def peakmem_fit(self, task, table):
        self.model.fit(self.X, self.y)


class AgainstReference:
    def setup(self):
        self.X = dense(5000, 50)
        self.y, self.labels = targets(self.X), labels(self.X)
        self.options = {"learning_rate": "constant", "eta0": 0.001, "shuffle": False, **EPOCHS}

    def relative(self, model, y, slope):
        return relative_time(
            lambda: model.fit(self.X, y),
            lambda: fg.reference.textbook_sgd(self.X, y, slope, 0.001, l2=1e-4, epochs=3),
        )

    @ratio
    def track_regressor(self):
        return self.relative(fg.SGDRegressor(**self.options), self.y, fg.reference.squared_slope)

    @ratio
    def track_classifier(self):
        return self.relative(fg.SGDClassifier(**self.options), self.labels, fg.reference.logistic_slope)


class WideStream:
    params = ([1000, 50_000],)
    param_names = ("rows",)
    number = 1

    def setup(self, rows):
        self.X = sparse(rows, 1_000_000, 40)
        self.y = labels(self.X)
        self.model = fg.SGDClassifier().partial_fit(self.X, self.y, [0, 1])

    def time_partial_fit(self, rows):
        self.model.partial_fit(self.X, self.y)

    def peakmem_partial_fit(self, rows):
        self.model.partial_fit(self.X, self.y)

    def time_predict(self, rows):
        self.model.predict(self.X)


class RawStream:
    """100,000 events of ten strings and a number, in chunks."""

    params = ([None, 20], [1000, 100_000], [None, 10_000])
    param_names = ("hash_bits", "chunk", "half_life")

    def setup(self, hash_bits, chunk, half_life):
        rng = np.random.default_rng(0)
        columns = {f"c{j}": rng.zipf(1.3, 100_000).astype(str) for j in range(10)}
        frame = pa.table(columns | {"x": rng.standard_normal(100_000), "y": rng.integers(2, size=100_000)})
        self.batches = [frame[k : k + chunk] for k in range(0, 100_000, chunk)]
        categories = fg.Categories(hash_bits=hash_bits)
        self.model = fg.SGDClassifier(categories=categories, half_life=half_life, max_iter=1, tol=None)

    def time_fit_batches(self, hash_bits, chunk, half_life):
        self.model.fit_batches(lambda: self.batches, y="y")


class OneRow:
    params = (["dense", "sparse"],)
    param_names = ("row",)

    def setup(self, row):
        X = dense(1000, 100) if row == "dense" else sparse(1000, 1_000_000, 30)
        self.model = fg.SGDClassifier(**EPOCHS).fit(X, labels(X))
        self.row, self.label = X[:1], np.array([1])

    def time_predict_proba(self, row):
        self.model.predict_proba(self.row)

    def time_partial_fit(self, row):
        self.model.partial_fit(self.row, self.label)  # costs the same whatever the model has learned
