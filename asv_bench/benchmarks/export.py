"""Writing a model of many levels as SQL and as ONNX."""

import numpy as np
import pandas as pd

import fastglm as fg


class Export:
    params = (["to_sql", "to_onnx"], [100, 10_000])
    param_names = ("method", "n_levels")

    def setup(self, method, n_levels):
        if not hasattr(fg.Ridge, method):
            raise NotImplementedError
        rng, sites = np.random.default_rng(0), np.arange(3 * n_levels) % n_levels
        frame = pd.DataFrame({"x": rng.normal(size=len(sites)), "site": pd.Categorical(sites)})
        self.export = getattr(fg.Ridge().fit(frame, rng.normal(size=len(sites))), method)
        self.export()

    def time_export(self, method, n_levels):
        self.export()
