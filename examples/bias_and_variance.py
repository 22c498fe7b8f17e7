"""A penalty buys less variance with more bias. The test error is least in between."""

import matplotlib.pyplot as plt
import numpy as np

import fastglm as fg

rng = np.random.default_rng(0)
X, weights = rng.standard_normal((580, 25)), np.r_[3, -2, 1.5, -1, np.zeros(21)]
y = X @ weights + rng.normal(0, 2, len(X))
X, y, X_test, y_test = X[:80], y[:80], X[80:], y[80:]

alphas = np.geomspace(0.01, 3, 12)
result = fg.bias_variance(fg.Lasso(), X, y, X_test, y_test, param_range=alphas, n_rounds=30, random_state=0)
for alpha, error, bias_squared, variance in zip(alphas, *result, strict=True):
    print(f"alpha {alpha:5.2f}: error {error:5.2f} = bias² {bias_squared:5.2f} + variance {variance:4.2f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.7), layout="constrained")
fg.plot.bias_variance(result, ax=left).set_title("The lasso's error on new rows")
path = fg.regularization_path(X, y)
fg.plot.regularization_path(path, alpha=alphas[result.error.argmin()], ax=right).set_title("Its coefficients")
plt.show()
