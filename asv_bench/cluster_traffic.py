"""The bytes and the time of each pass of a logistic fit on two Dask worker processes.

    python asv_bench/cluster_traffic.py ROWS PARTITIONS

Bytes are all those on the loopback interface, with TCP headers and Dask's own messages, so run nothing else.
"""

import sys
from time import perf_counter

import dask
import dask.array as da
import psutil
from distributed import Client, wait

import fastglm as fg

N_COLUMNS = 100


def loopback_bytes():
    return sum(
        c.bytes_sent for name, c in psutil.net_io_counters(pernic=True).items() if name.startswith("lo")
    )


def main(n_rows, n_partitions):
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        rng, length = da.random.default_rng(0), n_rows // n_partitions
        X = rng.standard_normal((n_rows, N_COLUMNS), chunks=(length, -1))
        X, y = client.persist([X, X.sum(axis=1) / 5 > rng.logistic(size=n_rows, chunks=length)])
        wait([X, y])
        fg.Ridge().fit(X[: 4 * length], y[: 4 * length])  # the workers import fastglm
        marks = []

        def one_pass(*graph, **options):
            results = client.get(*graph, **options)
            marks.append((perf_counter(), loopback_bytes()))
            return results

        with dask.config.set(scheduler=one_pass):
            marks.append((perf_counter(), loopback_bytes()))
            fg.LogisticRegression().fit(X, y)
        for k in range(1, len(marks)):
            seconds, count = (new - old for new, old in zip(marks[k], marks[k - 1], strict=True))
            print(f"pass {k}: {seconds:6.3f} s {count:12,} bytes")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
