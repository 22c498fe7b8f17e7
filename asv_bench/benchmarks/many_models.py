"""A model for each of many groups, or each of many targets."""

import numpy as np

import fastglm as fg

from .common import dense, labels


class Groups:
    params = (["sorted", "mixed"], [20, 2000])
    param_names = ("order", "rows_a_group")

    def setup(self, order, rows_a_group):
        self.X = dense(400_000, 5)
        self.y, self.groups = labels(self.X), np.arange(400_000) // rows_a_group
        if order == "mixed":
            np.random.default_rng(3).shuffle(self.groups)
        self.models = fg.fit_groups(fg.Ridge(), self.X, self.y, self.groups)

    def time_logistic(self, order, rows_a_group):
        fg.fit_groups(fg.GLM("binomial", alpha=0.01), self.X, self.y, self.groups)

    def time_predict(self, order, rows_a_group):
        self.models.predict(self.X, self.groups)


class Targets:
    params = ([(2000, 50), (200, 1000)],)
    param_names = ("shape",)

    def setup(self, shape):
        self.X = dense(*shape)
        self.Y = np.random.default_rng(1).normal(self.X[:, :10] @ dense(10, 1000))
        self.ridges = fg.RidgeCV(np.logspace(-1, 3, 10), alpha_per_target=True)

    def time_lassos(self, shape):
        fg.Lasso(0.2).fit(self.X, self.Y)

    def time_ridges(self, shape):
        self.ridges.fit(self.X, self.Y)

    def peakmem_ridges(self, shape):
        self.ridges.fit(self.X, self.Y)
