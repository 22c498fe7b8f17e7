"""Training on noisy inputs is ridge regression.

Noise of variance s² on each input adds `s² * sum(w²)` to a row's expected squared error, so over n rows it
acts as `Ridge(alpha=n * s²)`.
"""

import matplotlib.pyplot as plt
import numpy as np

import fastglm as fg

rng = np.random.default_rng(0)
n, n_copies = 50, 400
X = rng.standard_normal((n, 4)) @ rng.standard_normal((4, 4))
y = X @ [3, -2, 1, 0] + rng.standard_normal(n)

spreads = np.geomspace(0.03, 10, 14)
copies, targets = np.tile(X, (n_copies, 1)), np.tile(y, n_copies)
noisy = np.array([fg.LinearRegression().fit(rng.normal(copies, s), targets).coef_ for s in spreads])
ridge = np.array([fg.Ridge(alpha=n * s**2).fit(X, y).coef_ for s in spreads])
print(f"Coefficients of up to {abs(ridge).max():.1f} differ by {abs(noisy - ridge).max():.3f} at most.")

figure, ax = plt.subplots(figsize=(6, 3.7), layout="constrained")
lines = ax.semilogx(spreads, ridge)
dots = ax.plot(spreads, noisy, "k.")
ax.legend([lines[0], dots[0]], ["Ridge(alpha=n * s²)", "least squares on noisy copies"])
ax.set(xlabel="s, the spread of the noise", ylabel="coefficient")
plt.show()
