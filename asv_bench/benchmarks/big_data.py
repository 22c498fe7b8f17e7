"""Batches, Dask's local threads, the exact partial_fit, and saving. The reference is the fit in memory."""

import tempfile
from pathlib import Path

import dask.array as da
import pyarrow as pa

import fastglm as fg

from .common import dense, labels, ratio, relative_time, targets

MODELS = {"logistic": (fg.LogisticRegression, labels), "ridge": (fg.Ridge, targets)}


class Batches:
    params = (list(MODELS), ["array", "arrow"], [10_000, 100_000])
    param_names = ("model", "storage", "rows_a_batch")

    def setup(self, name, storage, length):
        self.model, X = MODELS[name][0](), dense(400_000, 30)
        self.y = MODELS[name][1](X)
        self.X = X if storage == "array" else pa.table({f"x{j}": column for j, column in enumerate(X.T)})
        self.batches = [(self.X[i : i + length], self.y[i : i + length]) for i in range(0, len(X), length)]

    def time_fit_batches(self, name, storage, length):
        self.model.fit_batches(lambda: self.batches)

    @ratio
    def track_fit_batches(self, name, storage, length):
        return relative_time(
            lambda: self.model.fit_batches(lambda: self.batches), lambda: self.model.fit(self.X, self.y)
        )


class LongStream:
    """A gigabyte, as copies of one batch."""

    def setup(self):
        self.X = dense(25_000, 50)
        self.y = targets(self.X)

    def peakmem_fit_batches(self):
        fg.Ridge().fit_batches(lambda: ((self.X.copy(), self.y) for _ in range(100)))


class Dask:
    params = (list(MODELS),)
    param_names = ("model",)

    def setup(self, name):
        self.model, self.X = MODELS[name][0](), dense(400_000, 30)
        self.y = MODELS[name][1](self.X)
        self.lazy = da.from_array(self.X, (50_000, -1), name=False), da.from_array(self.y, 50_000, name=False)

    def time_fit(self, name):
        self.model.fit(*self.lazy)

    @ratio
    def track_fit(self, name):
        return relative_time(lambda: self.model.fit(*self.lazy), lambda: self.model.fit(self.X, self.y))


class PartialFit:
    params = (1, 10_000)
    param_names = ("n_rows",)
    number = 1

    def setup(self, n_rows):
        self.X = dense(10_000, 100)
        self.y = targets(self.X)
        self.model = fg.Ridge().partial_fit(self.X, self.y)

    def time_partial_fit(self, n_rows):
        self.model.partial_fit(self.X[:n_rows], self.y[:n_rows])


class Saving:
    def setup(self):
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name) / "model"
        self.model = fg.SGDRegressor().partial_fit(dense(1, 200_000), [1.0])
        self.model.save(self.path)

    def teardown(self):
        self.folder.cleanup()

    def time_save(self):
        self.model.save(self.path)

    def time_load(self):
        fg.load(self.path)
