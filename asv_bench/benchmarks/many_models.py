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
