"""Sparse penalties, paths and cross-validation."""

from unittest.mock import patch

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


class SmallTable:
    """Mostly the interpreter's time."""

    def setup(self):
        self.X = dense(200, 10)
        self.y, self.classes = targets(self.X), labels(self.X)

    def time_lasso(self):
        fg.Lasso(0.02).fit(self.X, self.y)

    def time_logistic_lasso(self):
        fg.LogisticRegression(2, l1_ratio=1).fit(self.X, self.classes)

    def time_lasso_path(self):
        fg.regularization_path(self.X, self.y)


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


class WeakPenalty:
    """Nearly as many non-zeros as rows."""

    params = (["gaussian", "binomial"], [1.0, 0.5])
    param_names = ("family", "l1_ratio")

    def setup(self, family, l1_ratio):
        self.X = sparse(1_000, 20_000, 60)
        self.y = (targets if family == "gaussian" else labels)(self.X)

    def time_fit(self, family, l1_ratio):
        fg.GLM(family, alpha=1e-6, l1_ratio=l1_ratio).fit(self.X, self.y)


class WeakPower:
    """Sweeps would crawl, so Newton's method takes over."""

    params = ([1.5, 4],)
    param_names = ("p",)

    def setup(self, p):
        self.X = sparse(1_000, 20_000, 60)
        self.y = targets(self.X)

    def time_fit(self, p):
        fg.GLM(alpha=1e-7, penalty=fg.Lp(p)).fit(self.X, self.y)


class ShortColumns:
    """Columns of about ten rows each, as the levels of large factors are."""

    def setup(self):
        self.X = sparse(200_000, 60_000, 3)
        self.y = labels(self.X)

    def time_logistic_lasso(self):
        fg.LogisticRegression(l1_ratio=1).fit(self.X, self.y)


class Powers:
    params = ([0, 0.5, 1, 1.5],)
    param_names = ("p",)

    def setup(self, p):
        self.X = dense(500, 300)
        self.y = targets(self.X[:, :10])

    def time_fit(self, p):
        fg.GLM(alpha=0.02, penalty=fg.Lp(p)).fit(self.X, self.y)


class Constraints:
    def setup(self):
        if not hasattr(fg, "GroupLasso"):
            raise NotImplementedError  # asv then skips this commit
        self.wide, self.tall = dense(500, 2_000), dense(10_000, 300)
        self.classes, self.y = labels(self.wide[:, :20]), targets(self.tall)

    def time_group_path(self):
        penalty = fg.GroupLasso(np.arange(2_000) // 5)
        fg.regularization_path(self.wide, self.classes, "binomial", penalty=penalty, eps=0.05)

    def time_bounds(self):
        fg.GLM(bounds=(-0.05, 0.05)).fit(self.tall, self.y)

    def time_standardized_lasso(self):
        fg.Lasso(0.02, standardize=True).fit(self.tall, self.y)


def _lasso_path(X, **options):
    y = labels(X[:, :: X.shape[1] // 30])
    return lambda: fg.regularization_path(X, y, "binomial", **options)


def _one_fit(X, model, draw):
    y = draw(X)
    return lambda: model.fit(X, y)


# For each shortcut: a job that takes it, a name in fastglm.solvers, and the value that turns it off.
SHORTCUTS = {
    "safe screen": (
        lambda: _lasso_path(sparse(3_000, 1_000_000, 60).tocsc(), eps=0.1),
        "proximal.screening.FEWEST_SPARSE",
        np.inf,
    ),
    "sweeps over all columns": (
        lambda: _one_fit(dense(5_000, 3_000), fg.Lasso(0.018), targets),
        "proximal.working_set.MOST_SWEPT",
        np.inf,
    ),
    "extrapolation": (
        lambda: _lasso_path(dense(20_000, 150)),
        "proximal.warm_start.Continuation._start",
        lambda self, alpha, tried: self.optima[-1][1],
    ),
    "secant correction": (
        lambda: _one_fit(dense(20_000, 500), fg.LogisticRegression(30, l1_ratio=1), labels),
        "proximal.stopping.SLOW_RATE",
        np.inf,
    ),
    "sampled start": (
        lambda: _one_fit(dense(300_000, 50), fg.LogisticRegression(l1_ratio=1), labels),
        "proximal.solve.FEWEST_SAMPLED",
        np.inf,
    ),
    "float32 Hessian": (
        lambda: _one_fit(dense(20_000, 500), fg.Lasso(0.002), targets),
        "proximal.subproblem.WORTH_SINGLE",
        0,
    ),
    "row space": (
        lambda: _lasso_path(dense(300, 10_000), l1_ratio=0, alphas=30),
        "path.PathSolver._row_space",
        lambda self, alphas: None,
    ),
}


class Shortcuts:
    """The time with a shortcut over that without it. One whose ratio nears 1 no longer earns its code."""

    params = (list(SHORTCUTS),)
    param_names = ("shortcut",)

    def setup(self, name):
        make_job, target, value = SHORTCUTS[name]
        self.job = make_job()
        self.without = patch(f"fastglm.solvers.{target}", value)(self.job)
        try:
            self.without()
        except (AttributeError, ImportError):
            raise NotImplementedError from None  # asv then skips a commit that has other names

    @ratio
    def track_time_with_over_without(self, name):
        return relative_time(self.job, self.without)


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
