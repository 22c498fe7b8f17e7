"""Price motor insurance from a data frame: how often claims come, how large they are, and their product."""

import numpy as np
import pandas as pd

import fastglm as fg

rng = np.random.default_rng(0)
n = 300_000
policies = pd.DataFrame(
    {
        "age": rng.integers(18, 85, n),
        "car_value": rng.lognormal(9.7, 0.4, n).round(-2),
        "area": rng.choice(["city", "town", "village"], n, p=[0.3, 0.5, 0.2]),
        "has_garage": rng.random(n) < 0.4,
    }
)
years = rng.uniform(0.1, 1, n)
area_effect = policies.area.map({"city": 0.4, "town": 0, "village": -0.3}).to_numpy(float)
true_rate = np.exp(-1.5 - 0.015 * policies.age + area_effect - 0.2 * policies.has_garage)
true_size = 1500 * np.exp(policies.car_value / 50_000)
claims = rng.poisson(true_rate * years)
cost = rng.gamma(2 * claims, true_size / 2)

from_town = fg.Categories(base={"area": "town"})

# A policy that ran for half a year expects half the claims: the log of its exposure is an offset.
frequency = fg.GLM("poisson", categories=from_town).fit(policies, claims, offset=np.log(years))

# The mean of several claims is more precise than one claim, so their number is the weight.
some = claims > 0
severity = fg.GLM("gamma", categories=from_town).fit(policies[some], cost[some] / claims[some], claims[some])

# A Tweedie model takes the yearly cost, zeros and all, in one fit.
premium = fg.GLM(fg.Tweedie(1.5), categories=from_town).fit(policies, cost / years, years)

print("What each unit, or each level against its base, multiplies by:")
factors = {"frequency": frequency.coef_, "severity": severity.coef_, "premium": premium.coef_}
print(np.exp(pd.DataFrame(factors, index=frequency.coef_names_)).round(5))

prices = {
    "true": true_rate * true_size,
    "frequency x severity": frequency.predict(policies) * severity.predict(policies),
    "Tweedie": premium.predict(policies),
}
print("\nMean yearly price:")
print(pd.DataFrame(prices).groupby(policies.area).mean().round())
