"""A linear classifier draws a circle once it is given the squares of its inputs."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import fastglm as fg

rng = np.random.default_rng(0)
X = rng.uniform(-1.5, 1.5, (2200, 2))
y = np.where(np.hypot(*X.T) + rng.normal(0, 0.15, len(X)) < 1, "inside", "outside")
train, test = slice(200), slice(200, None)

figure, panels = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
for ax, degree, alpha in zip(panels, [1, 2, 9], [0.1, 0.1, 1e-7], strict=True):
    model = make_pipeline(PolynomialFeatures(degree, include_bias=False), fg.LogisticRegression(alpha=alpha))
    model.fit(X[train], y[train])
    title = f"degree {degree}: {model.score(X[test], y[test]):.0%} right on new points"
    print(title)
    fg.plot.decision_boundary(model, X[train], y[train], ax=ax).set_title(title)
plt.show()
