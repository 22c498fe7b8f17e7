"""Fit claim frequencies from a folder of Parquet files, a batch at a time, and save the model."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

import fastglm as fg

RISKS = {"coast": 1.0, "city": 1.5, "hills": 0.8}


def write_policies(folder, rows_a_file=50_000):
    """A file for each region, so that no batch has all the levels."""
    rng = np.random.default_rng(0)
    for region, risk in RISKS.items():
        age, years = rng.integers(18, 85, rows_a_file), rng.uniform(0.1, 1, rows_a_file)
        claims = rng.poisson(years * 0.4 * risk * 0.99**age)
        columns = {"age": age, "region": [region] * rows_a_file, "log_years": np.log(years), "claims": claims}
        pa.parquet.write_table(pa.table(columns), folder / f"{region}.parquet")


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    write_policies(folder)
    dataset = pa.dataset.dataset(folder)

    model = fg.PoissonRegressor(alpha=0, categories=fg.Categories(base={"region": "coast"}), verbose=True)
    model.fit_batches(dataset.to_batches, y="claims", offset="log_years")

    model.save(folder / "frequency.fastglm")
    model = fg.load(folder / "frequency.fastglm")

for column, coefficient in zip(model.coef_names_, model.coef_, strict=True):
    print(f"{column:14} multiplies the rate of claims by {np.exp(coefficient):.3f}")
print(
    "A year in the city at 30:", model.predict(pa.table({"age": [30], "region": ["city"]})).round(2), "claims"
)
