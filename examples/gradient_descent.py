"""House prices by the normal equations and by gradient descent, and how the learning rate decides."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import fastglm as fg

rng = np.random.default_rng(0)
houses = pd.DataFrame({"area (100 m²)": rng.uniform(0.4, 2.6, 60)})
price = pd.Series(200 + 90 * houses["area (100 m²)"] + rng.normal(0, 25, 60), name="price (thousands)")

# The normal equations give the optimum at once. Gradient descent walks there from zero.
exact = fg.LinearRegression().fit(houses, price)
walked = fg.GLM(solver="gd", learning_rate=0.45).fit(houses, price)
print(f"normal equations: {exact.intercept_:.1f} + {exact.coef_[0]:.1f} * area")
print(f"gradient descent: {walked.intercept_:.1f} + {walked.coef_[0]:.1f} * area, in {walked.n_iter_} steps")

# Too small a rate crawls. Too large a rate overshoots by more at each step.
crawled = fg.GLM(solver="gd", learning_rate=0.002, max_iter=walked.n_iter_, tol=None).fit(houses, price)
print(f"at a rate of 0.002: {crawled.intercept_:.1f} + {crawled.coef_[0]:.1f} * area, in as many steps")
try:
    fg.GLM(solver="gd", learning_rate=0.6).fit(houses, price)
except fg.DivergenceError as error:
    print(error)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.7), layout="constrained")
fg.plot.fitted_curve(exact, houses, price, ax=left).set_title("The fit, with a 95% band")
fg.plot.cost_contours(walked, houses, price, ax=middle).set_title("The way there, at a rate of 0.45")
fg.plot.learning_rates(exact, houses, price, [0.002, 0.03, 0.45, 0.6], 40, ax=right).set_title("Other rates")
plt.show()
