"""Least squares charges the square of a residual, so far points drag it. Huber and logistic loss resist."""

import matplotlib.pyplot as plt
import numpy as np

import fastglm as fg

rng = np.random.default_rng(0)
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.7), layout="constrained")

# Regression, where one value was recorded wrongly.
X = np.linspace(0, 10, 20)[:, None]
y = 1 + 0.5 * X[:, 0] + rng.normal(0, 0.3, len(X))
y[-2] = -8
for name, model in {"least squares": fg.LinearRegression(), "Huber": fg.GLM(fg.Huber(0.5))}.items():
    print(f"{name}: slope {model.fit(X, y).coef_[0]:.2f}, where the truth is 0.5")
    fg.plot.fitted_curve(model, X, y, band=None, label=name, ax=left)
left.set(title="One wrong value", xlabel="x")

# Classification, where some points lie far on the right side. Least squares charges them for being too right.
x = np.r_[rng.normal(-1.2, 1, 25), rng.normal(1.2, 1, 20), rng.normal(14, 0.5, 5)]
X, y = x[:, None], np.arange(50) >= 25
squares, logistic = fg.LinearRegression().fit(X, y), fg.LogisticRegression(alpha=0).fit(X, y)
print(f"least squares: boundary at {(0.5 - squares.intercept_) / squares.coef_[0]:.2f}, where 0 is best")
print(f"logistic: boundary at {-logistic.intercept_[0] / logistic.coef_[0, 0]:.2f}")
fg.plot.fitted_curve(squares, X, y, band=None, label="least squares", ax=middle)
fg.plot.fitted_curve(logistic, X, y, band=None, label="logistic", points=False, ax=middle)
middle.axhline(0.5, color="0.6", linewidth=0.8)
middle.set(title="Five easy points", xlabel="x", ylabel="class, or its probability")

fg.plot.losses(ax=right).set_title("Only the square rises again")
plt.show()
