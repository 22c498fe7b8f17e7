"""Summaries, diagnostics, Bayesian ridge and plots."""

import numpy as np

import fastglm as fg

from .common import counts, dense, labels, ratio, relative_time, targets


class Summary:
    params = (["nonrobust", "HC1", "HC3", "cluster"],)
    param_names = ("cov_type",)

    def setup(self, cov_type):
        self.X = dense(100_000, 50)
        self.y = counts(self.X)
        self.groups = np.arange(len(self.y)) % 1000 if cov_type == "cluster" else None
        self.model = fg.GLM("poisson").fit(self.X, self.y)

    def time_summary(self, cov_type):
        self.model.summary(self.X, self.y, cov_type, self.groups)

    def peakmem_summary(self, cov_type):
        self.time_summary(cov_type)

    @ratio
    def track_summary(self, cov_type):
        X, mean = np.c_[np.ones(len(self.y)), self.X], self.model.predict(self.X)
        return relative_time(
            lambda: self.time_summary(cov_type),
            lambda: fg.reference.covariance(X, mean - self.y, mean, cov_type, self.groups),
        )


class Rows:
    def setup(self):
        self.X = dense(100_000, 20)
        self.y, self.labels = targets(self.X), labels(self.X, 4)
        self.model = fg.LinearRegression().fit(self.X, self.y)
        self.softmax = fg.LogisticRegression(alpha=0).fit(self.X, self.labels)
        self.table = self.model.summary(self.X, self.y)

    def time_diagnostics(self):
        self.model.diagnostics(self.X, self.y)

    def time_predict_interval(self):
        self.table.predict_interval(self.X)

    def time_softmax_summary(self):
        self.softmax.summary(self.X, self.labels)


class Explain:
    """A tariff of 200,000 policies, with a spline and an interaction."""

    def setup(self):
        import pandas as pd
        from matplotlib.figure import Figure

        rng, n, self.new_figure = np.random.default_rng(0), 200_000, Figure
        self.X = pd.DataFrame(
            {name: rng.integers(0, size, n) for name, size in {"a": 20, "b": 6, "c": 3}.items()}
        )
        self.X = self.X.astype("category").assign(age=rng.integers(18, 90, n), x=rng.normal(size=n))
        self.X["y"] = rng.poisson(np.exp(0.2 * self.X.x - self.X.age / 40))
        self.model = fg.GLM("poisson", formula="y ~ a + b * c + bs(age, df=6) + x").fit(self.X)

    def time_anova(self):
        self.model.anova(self.X)

    def time_marginal_effects(self):
        self.model.marginal_effects(self.X)

    def time_rating_table(self):
        self.model.rating_table(self.X)

    def time_plots(self):
        axes = self.new_figure().subplots(1, 7)
        fg.plot.effects(self.model, self.X, ax=axes[3:])
        fg.plot.lift(self.model, self.X, ax=axes[0])
        fg.plot.lorenz_curve(self.model, self.X, ax=axes[1])
        fg.plot.actual_vs_expected(self.model, self.X, by="age", ax=axes[2])


class OwnFamily:
    class Counts(fg.Tweedie):
        """A subclass runs unfused."""

    def setup(self):
        self.X = dense(200_000, 50)
        self.y = counts(self.X)

    def time_fit(self):
        fg.GLM(self.Counts(1)).fit(self.X, self.y)


class BayesianRidge:
    params = (["400 x 10", "50000 x 50", "200 x 1000"],)
    param_names = ("shape",)

    def setup(self, shape):
        self.X = dense(*map(int, shape.split(" x ")))
        self.y = targets(self.X)
        self.model = fg.BayesianRidge().fit(self.X, self.y)

    def time_fit(self, shape):
        self.model.fit(self.X, self.y)

    def peakmem_fit(self, shape):
        self.time_fit(shape)

    def time_predict_std(self, shape):
        self.model.predict(self.X, return_std=True)

    @ratio
    def track_fit(self, shape):
        return relative_time(
            lambda: self.time_fit(shape), lambda: fg.reference.bayesian_ridge(self.X, self.y, 1e-4)
        )


class Plots:
    def setup(self):
        from matplotlib.figure import Figure

        self.X, self.new_figure = dense(1_000_000, 1), Figure
        self.y = targets(self.X)
        self.model = fg.LinearRegression().fit(self.X, self.y)

    def time_residuals(self):
        figure = self.new_figure()
        fg.plot.residuals(self.model, self.X, self.y, ax=figure.add_subplot())
        figure.draw_without_rendering()
