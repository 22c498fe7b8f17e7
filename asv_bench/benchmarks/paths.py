"""Sparse penalties, paths and cross-validation."""

import numpy as np

import fastglm as fg

from .common import dense, labels, ratio, relative_time, sparse, targets

SHAPES = {
    "tall": lambda: dense(50_000, 100),
    "wide": lambda: dense(300, 10_000),
    "sparse": lambda: sparse(5_000, 50_000, 40).tocsc(),
}


class Path:
    params = (list(SHAPES), ["gaussian", "binomial"])
    param_names = ("shape", "family")

    def setup(self, shape, family):
        self.X = SHAPES[shape]()
        self.y = (targets if family == "gaussian" else labels)(self.X[:, :: self.X.shape[1] // 20])
        self.alpha = fg.regularization_path(self.X, self.y, family, alphas=1).alphas[0] / 5

    def time_path(self, shape, family):
        fg.regularization_path(self.X, self.y, family, eps=0.1)

    def peakmem_path(self, shape, family):
        fg.regularization_path(self.X, self.y, family, eps=0.1)

    def time_one_fit(self, shape, family):
        fg.GLM(family, alpha=self.alpha, l1_ratio=1).fit(self.X, self.y)


class Wide:
    def setup(self):
        self.X = dense(1_000, 2_500)
        self.y, self.classes = targets(self.X), labels(self.X)

    def time_many_non_zeros(self):
        fg.ElasticNet(0.02).fit(self.X, self.y)

    def time_leave_one_out(self):
        fg.RidgeCV().fit(self.X, self.y)

    def time_ridge_path(self):
        fg.regularization_path(self.X, self.classes, "binomial", l1_ratio=0, alphas=20)


class Powers:
    params = ([0, 0.5, 1, 1.5],)
    param_names = ("p",)

    def setup(self, p):
        self.X = dense(500, 300)
        self.y = targets(self.X[:, :10])

    def time_fit(self, p):
        fg.GLM(alpha=0.02, penalty=fg.Lp(p)).fit(self.X, self.y)


class Softmax:
    def setup(self):
        self.X = dense(5_000, 50)
        self.y = labels(self.X[:, :10], 8)

    def time_lasso(self):
        fg.LogisticRegression(5, l1_ratio=1).fit(self.X, self.y)


class CrossValidation:
    params = (["RidgeCV", "LassoCV", "LogisticRegressionCV"],)
    param_names = ("estimator",)

    def setup(self, name):
        self.X, self.model = dense(30_000, 50), getattr(fg, name)()
        self.y = (labels if name == "LogisticRegressionCV" else targets)(self.X)

    def time_fit(self, name):
        self.model.fit(self.X, self.y)

    def peakmem_fit(self, name):
        self.model.fit(self.X, self.y)


class Reference:
    def setup(self):
        self.X = dense(2_000, 40)
        self.y, self.alphas = targets(self.X), np.geomspace(0.3, 0.003, 20)

    @ratio
    def track_path(self):
        return relative_time(
            lambda: fg.regularization_path(self.X, self.y, alphas=self.alphas),
            lambda: fg.reference.elastic_net_path(self.X, self.y, self.alphas, tol=1e-6),
        )

    @ratio
    def track_leave_one_out(self):
        return relative_time(
            lambda: fg.RidgeCV(self.alphas).fit(self.X, self.y),
            lambda: fg.reference.leave_one_out_errors(self.X, self.y, self.alphas),
        )
