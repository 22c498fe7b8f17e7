"""From a table of motor policies to a tariff, its tests, its plots and its SQL."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import fastglm as fg

rng, n = np.random.default_rng(0), 300_000
policies = pd.DataFrame({"age": rng.integers(18, 85, n), "value": rng.lognormal(9.7, 0.4, n)})
policies["area"] = rng.choice(["city", "town", "village"], n, p=[0.3, 0.5, 0.2])
policies["fuel"], policies["years"] = rng.choice(["diesel", "petrol"], n), rng.uniform(0.1, 1, n)
risk = np.exp((18 - policies.age) / 8) + 0.4 * (policies.area == "city") + 0.2 * np.log(policies.value)
policies["claims"] = rng.poisson(policies.years * np.exp(risk - 4.4))
train, held_out = policies[:240_000], policies[240_000:]

# A policy that ran for half a year expects half the claims, so the log of its years is an offset.
terms = "cr(age, df=6) + cut(value, [0, 12e3, 20e3, Inf]) + area * fuel + offset(log(years))"
model = fg.GLM("poisson", formula=f"claims ~ {terms}").fit(train)

print(model.anova(train))  # fuel does nothing, alone or with the area
print(model.summary(train).test("area[town] = area[village]"))
print(model.marginal_effects(train, columns=["age", "area"]))
print(model.rating_table(train, base="heaviest", n_bands=8).round(3).to_string())
print(f"SELECT {model.to_sql()} AS expected_claims FROM policies")

figure, axes = plt.subplots(2, 3, figsize=(12, 6.5), layout="constrained")
fg.plot.effects(model, train, ax=axes[0])
fg.plot.lift(model, held_out, ax=axes[1, 0])
fg.plot.lorenz_curve(model, held_out, ax=axes[1, 1])
fg.plot.actual_vs_expected(model, held_out, by="age", n_bins=12, ax=axes[1, 2])
plt.show()
