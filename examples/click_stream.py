"""Learn clicks from a folder of Parquet files, with a checkpoint after each file, and resume after a stop."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import fastglm as fg


def write_log(folder, n_days=6, n_rows=20_000):
    """A file for each day. New ads keep appearing, and some prices are blank."""
    rng = np.random.default_rng(0)
    for day in range(n_days):
        ad, price = rng.zipf(1.3, n_rows) % (500 * (day + 1)), rng.lognormal(size=n_rows)
        click = np.sin(ad) - 0.3 * price - 1 + rng.logistic(size=n_rows) > 0
        price = pa.array(price, mask=rng.random(n_rows) < 0.1)
        table = pa.table({"ad": np.char.add("ad-", ad.astype(str)), "price": price, "click": click})
        pa.parquet.write_table(table, folder / f"day-{day}.parquet")


def train(files, checkpoint):
    """Learn the files that the checkpoint has not had. The model's own count of rows says which those are."""
    if checkpoint.exists():
        model = fg.load(checkpoint)
        n_learned = int(model.t_) - 1
    else:
        model = fg.SGDClassifier(categories=fg.Categories(hash_bits=20), missing_numbers="indicator")
        n_learned = 0
    n_rows = 0
    for file in map(pa.parquet.ParquetFile, files):
        n_rows += file.metadata.num_rows
        if n_rows > n_learned:
            for batch in file.iter_batches():
                table = pa.table(batch)
                model.partial_fit(table.drop_columns("click"), table["click"], classes=[False, True])
            model.save(checkpoint)  # which replaces the file whole, or not at all
            print(f"{n_rows:7,} rows: progressive loss {model.loss_history_[-1]:.4f}")
    return model


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    write_log(folder)
    files = sorted(folder.glob("*.parquet"))

    train(files[:4], folder / "clicks.fastglm")
    print("Stopped. The next run goes on from the checkpoint.")
    model = train(files, folder / "clicks.fastglm")

print("Chance of a click:", model.predict_proba({"ad": "ad-2", "price": None})[0, 1].round(3))
