"""Polynomial, Gaussian and sigmoid bases: least squares fits the noise, and a prior cures that."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import expit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures

import fastglm as fg

rng = np.random.default_rng(3)
X, X_test = np.linspace(-1, 1, 16)[:, None], np.linspace(-1, 1, 200)[:, None]
y, truth = np.sin(np.pi * X[:, 0]) + rng.normal(0, 0.25, len(X)), np.sin(np.pi * X_test[:, 0])

centres = np.linspace(-1, 1, 14)
bases = {
    "polynomial": PolynomialFeatures(14, include_bias=False),
    "Gaussian": FunctionTransformer(lambda x: np.exp(-0.5 * ((x - centres) / 0.25) ** 2)),
    "sigmoid": FunctionTransformer(lambda x: expit((x - centres) / 0.15)),
}

figure, panels = plt.subplots(1, 3, figsize=(12, 3.7), sharey=True, layout="constrained")
for ax, (name, basis) in zip(panels, bases.items(), strict=True):
    free = make_pipeline(basis, fg.LinearRegression()).fit(X, y)
    held = make_pipeline(basis, fg.BayesianRidge()).fit(X, y)  # the data choose the penalty
    errors = [np.mean((model.predict(X_test) - truth) ** 2) for model in (free, held)]
    print(f"{name:>10}: squared error {errors[0]:.3f} by least squares, {errors[1]:.3f} by Bayesian ridge")
    ax.plot(X_test, truth, "k:", label="truth")
    fg.plot.fitted_curve(held, X, y, label="Bayesian ridge", ax=ax)
    fg.plot.fitted_curve(free, X, y, label="least squares", band=None, points=False, ax=ax)
    ax.set(title=f"14 {name} functions", xlabel="x", ylim=(-2.2, 2.2))
plt.show()
