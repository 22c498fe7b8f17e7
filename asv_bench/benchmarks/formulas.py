"""Models written as formulas, on a table of policies."""

import numpy as np
import pandas as pd

import fastglm as fg

FORMULAS = {
    "factors": "fuel + garage + urban + lease",
    "splines": "bs(age, df=6) + bs(value, df=6) + bonus * brand + fuel * garage",
    "smooths": "s(age) + s(value) + s(bonus, by=fuel) + fuel + re(brand)",
    "credibility": "s(age) + re(district)",
}


def policies(n_rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    counts = {"fuel": 2, "garage": 2, "urban": 2, "lease": 2, "brand": 12, "district": n_rows // 50}
    codes = {name: rng.integers(count, size=n_rows) for name, count in counts.items()}
    frame = pd.DataFrame(codes, dtype="category").assign(
        age=rng.integers(18, 90, n_rows),
        bonus=rng.integers(50, 150, n_rows),
        value=rng.lognormal(size=n_rows),
        years=rng.uniform(0.1, 1, n_rows),
    )
    z = 10 / frame.age + frame.bonus / 100 + np.sin(codes["brand"]) / 5 + np.sin(codes["district"]) / 5
    return frame.assign(claims=rng.poisson(frame.years * np.exp(z - 2)))


class Formulas:
    params = (list(FORMULAS), [2000, 300_000])
    param_names = ("terms", "rows")

    def setup(self, terms, n_rows):
        self.frame = policies(n_rows)
        self.model = fg.GLM("poisson", formula=f"claims ~ {FORMULAS[terms]} + offset(log(years))").fit(
            self.frame
        )
        self.row = self.frame[:1].to_dict("records")[0]

    def time_fit(self, terms, n_rows):
        self.model.fit(self.frame)

    def time_predict(self, terms, n_rows):
        self.model.predict(self.frame)

    def time_predict_one_row(self, terms, n_rows):
        self.model.predict(self.row)

    def peakmem_fit(self, terms, n_rows):
        self.model.fit(self.frame)


class Monotone:
    def setup(self):
        self.frame = policies(100_000)

    def time_fit(self):
        monotone = {"age": "decreasing", "bonus": "increasing"}
        fg.GLM("poisson", formula="claims ~ s(age) + bs(bonus, df=8) + brand", monotone=monotone).fit(
            self.frame
        )
