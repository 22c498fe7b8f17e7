"""Time a Parquet file to a trained click model, beside Vowpal Wabbit, and give both losses on later rows.

    python asv_bench/vowpal_wabbit.py clicks.parquet y

Numbers may have blanks; every other column but the 0/1 label is text. It needs polars and vowpalwabbit.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn.metrics import log_loss
from vowpalwabbit import Workspace

import fastglm as fg

BITS, BATCH = 22, 100_000  # the last batch is held out


def as_text(table: pl.LazyFrame, label: str) -> pl.LazyFrame:
    """Vowpal Wabbit's lines, made by polars: several times quicker than the converter that comes with it."""
    fields = [
        pl.format(f"{name}:{{}}", name).fill_null(f"{name}_blank")
        if kind.is_numeric()
        else pl.format(f"{name}={{}}", name)
        for name, kind in table.collect_schema().items()
        if name != label
    ]
    sign = pl.when(pl.col(label) > 0).then(pl.lit("1 |")).otherwise(pl.lit("-1 |"))
    return table.select(pl.concat_str([sign, *fields], separator=" ", ignore_nulls=True))


def main(path: str, label: str) -> None:
    table = pl.scan_parquet(path)
    n_rows = table.select(pl.len()).collect().item() - BATCH
    held_out = table.slice(n_rows).collect()

    start = time.perf_counter()
    categories = fg.Categories(hash_bits=BITS)
    model = fg.SGDClassifier(categories=categories, missing_numbers="indicator", max_iter=1, tol=None)
    model.fit_batches(
        lambda: (table.slice(k, min(BATCH, n_rows - k)).collect() for k in range(0, n_rows, BATCH)), label
    )
    seconds, loss = time.perf_counter() - start, log_loss(held_out[label], model.predict_proba(held_out))
    print(f"fastglm        {seconds:6.2f} s  log loss {loss:.4f}")

    with tempfile.TemporaryDirectory() as folder:
        text, start = Path(folder, "rows.vw"), time.perf_counter()
        as_text(table.head(n_rows), label).sink_csv(text, include_header=False, quote_style="never")
        converting = time.perf_counter() - start
        peer = Workspace(
            arg_list=["-d", str(text), "-b", str(BITS), "--loss_function", "logistic", "--quiet"]
        )
        seconds = time.perf_counter() - start
        z = np.array([peer.predict(line) for line in as_text(held_out.lazy(), label).collect().to_series()])
    loss = log_loss(held_out[label], expit(z))
    print(
        f"Vowpal Wabbit  {seconds:6.2f} s  log loss {loss:.4f}  ({converting:.2f} s of it to write its text)"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
