"""The adaptive filters."""

import numpy as np

import fastglm as fg

from .common import dense, ratio, relative_time, targets

# Each makes the filter, and the options with which its reference does the same.
FILTERS = {
    "LMS": lambda n_taps: (fg.LMS(n_taps, 0.1 / n_taps), fg.reference.lms, [0.1 / n_taps]),
    "NLMS": lambda n_taps: (fg.NLMS(n_taps, 0.5), fg.reference.nlms, [0.5]),
    "RLS": lambda n_taps: (fg.RLS(n_taps, 0.9999, 0.01), fg.reference.rls, [0.9999, 0.01]),
}


class Signal:
    params = (list(FILTERS), [32, 512])
    param_names = ("filter", "n_taps")

    def setup(self, name, n_taps):
        self.model, self.rule, self.options = FILTERS[name](n_taps)
        n_samples = 2**24 // n_taps**2 if name == "RLS" else 50_000
        self.x = dense(n_samples, 1)[:, 0]
        self.d = np.convolve(self.x, [1.0, -0.5, 0.25])[:n_samples]

    def time_fit(self, name, n_taps):
        self.model.fit(self.x, self.d)

    def peakmem_fit(self, name, n_taps):
        self.model.fit(self.x, self.d)

    @ratio
    def track_fit(self, name, n_taps):
        rows = fg.reference.delay_line(self.x, n_taps)
        return relative_time(
            lambda: self.model.fit(self.x, self.d), lambda: self.rule(rows, self.d, *self.options)
        )


class Calls:
    def setup(self):
        self.X = dense(50_000, 32)
        self.d = targets(self.X)
        self.signal = self.X[:, 0].copy()
        self.model = fg.NLMS(32).fit(self.X, self.d)

    def time_fit_rows(self):
        self.model.fit(self.X, self.d)

    def time_predict_signal(self):
        self.model.predict(self.signal)

    def time_adapt_one_sample(self):
        self.model.adapt(0.5, 0.25)  # costs the same whatever the filter has learned
