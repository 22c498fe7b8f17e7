"""Read a Poisson model of insurance claims: rate ratios, a test of a whole column, and residuals."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import fastglm as fg

rng = np.random.default_rng(0)
n = 2000
fleets = pd.DataFrame(
    {
        "region": rng.choice(["east", "north", "south", "west"], n),
        "vehicle age": rng.uniform(0, 15, n),
        "trained drivers": rng.random(n) < 0.4,
    }
)
exposure = rng.uniform(20, 200, n)  # vehicle-years
log_rate = (
    -2.5 + 0.25 * (fleets.region == "north") + 0.03 * fleets["vehicle age"] - 0.2 * fleets["trained drivers"]
)
claims = rng.poisson(exposure * np.exp(log_rate) * rng.gamma(10, 0.1, n))  # fleets also differ in unseen ways

model = fg.GLM("poisson").fit(fleets, claims, offset=np.log(exposure))
# The counts vary more than Poisson counts do, so estimate the dispersion and let it widen the intervals.
table = model.summary(fleets, claims, offset=np.log(exposure), dispersion="pearson")
print(table)

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
fg.plot.coefficients(table, ratios=True, ax=left).set_title("Effects on the claim rate")
fg.plot.residuals(model, fleets, claims, offset=np.log(exposure), ax=right).set_title("Residuals")
plt.show()
