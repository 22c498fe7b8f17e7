"""Least squares, at the shapes on which each of its routes is the quick one."""

import numpy as np
import scipy.sparse as sp

import fastglm as fg

from .common import counts, dense, labels, sparse, targets


class Routes:
    params = (["dual", "conjugate gradients", "LSMR"],)
    param_names = ("route",)

    def setup(self, route):
        self.model = fg.LinearRegression() if route == "LSMR" else fg.Ridge(0.01)
        shapes = {"conjugate gradients": (8000, 40_000, 100), "LSMR": (30_000, 5000, 10)}
        self.X = sparse(*shapes[route]) if route in shapes else dense(500, 10_000)
        self.y = targets(self.X)

    def time_fit(self, route):
        self.model.fit(self.X, self.y)


class RowSpacePath:
    """A ridge path on wide data, which runs in the span of the rows."""

    def setup(self):
        self.X = dense(200, 20_000)
        self.y = labels(self.X)

    def time_path(self):
        fg.regularization_path(
            self.X, self.y, family="binomial", l1_ratio=0, alphas=np.geomspace(10, 0.01, 30)
        )


class LeaveOneOut:
    """Few penalties get a Cholesky factor each, and many share one eigendecomposition."""

    params = ([3, 30],)
    param_names = ("n_alphas",)

    def setup(self, n_alphas):
        self.X = dense(1000, 3000)
        self.y = targets(self.X)

    def time_fit(self, n_alphas):
        fg.RidgeCV(np.geomspace(0.1, 100, n_alphas)).fit(self.X, self.y)


class DependentColumns:
    """A repeated column, which a Gram matrix finds among few columns and random probes among many."""

    params = ([100, 6000],)
    param_names = ("n_columns",)

    def setup(self, n_columns):
        X = sparse(60_000, n_columns, 10)
        self.X, self.y = sp.hstack([X, X[:, [0]]], "csr"), 1 + counts(X)

    def time_fit(self, n_columns):
        fg.GLM("poisson").fit(self.X, self.y)
