"""How near the kernels come to this machine's memory and arithmetic limits: `python -m peers.limits`."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from benchmarks.common import best_time, dense, labels, sparse
from threadpoolctl import threadpool_limits

import fastglm as fg
from fastglm._kernels import kernels
from fastglm.design.matrix import Design
from fastglm.design.observations import LossSpec, Observations
from fastglm.families import Loss

threads = fg.build_info()["threads"]
X, square = dense(500_000, 100), dense(2000, 2000)
y, wide, scattered = labels(X).astype(float), X.reshape(-1, 1000), sparse(500_000, 100_000, 40)
with ThreadPoolExecutor(threads) as pool:
    bandwidth = X.nbytes / best_time(lambda: list(pool.map(np.max, np.array_split(X, threads))))
with threadpool_limits(threads):
    flops = 2 * 2000**3 / best_time(lambda: square @ square, 1)
print(f"{threads} threads: NumPy reads {bandwidth / 1e9:.0f} GB/s, and BLAS does {flops / 1e9:.0f} GFLOP/s.")
time.sleep(0.5)  # until its threads stop spinning


def one_pass(design, order):
    spec = LossSpec(Loss.named("binomial"), np.zeros(design.n_columns), 1)
    sums = Observations(design, y[: design.n_rows]).evaluator(spec)
    return lambda: sums(np.full(1 + design.n_columns, 0.01), order)


def show(name, job, n_bytes=0, n_flops=0, n_threads=threads):
    seconds = best_time(job)
    limit = n_bytes / bandwidth if n_bytes else n_flops / (flops * n_threads / threads)
    bound = "memory" if n_bytes else "arithmetic"
    print(f"| {name} | {1e3 * seconds:.0f} ms | {limit / seconds:.0%} of {bound} |")


model, signal = fg.LogisticRegression().fit(X[:5000], y[:5000]), X.ravel()[:200_000]
show("`predict_proba`, 500,000 x 100", lambda: model.predict_proba(X), X.nbytes)
show("loss and gradient, by rows", one_pass(Design(X), kernels.GRADIENT), X.nbytes)
show("loss and gradient, by columns", one_pass(Design(X.reshape(100, -1).T), kernels.GRADIENT), X.nbytes)
show("loss and gradient, float32", one_pass(Design(X.astype(np.float32)), kernels.GRADIENT), X.nbytes / 2)
stored = scattered.data.nbytes + scattered.indices.nbytes
show("loss and gradient, CSR of 20 million", one_pass(Design(sparse=scattered), kernels.GRADIENT), stored)
show("Hessian, 500,000 x 100", one_pass(Design(X), kernels.GRAM), n_flops=X.size * 100)
show("Hessian, 50,000 x 1,000", one_pass(Design(wide), kernels.GRAM), n_flops=X.size * 1000)
show("a shuffled epoch of SGD", lambda: fg.SGDClassifier(max_iter=1, tol=None).fit(X, y), X.nbytes)
show(
    "LMS, 200,000 samples, 512 taps, one core",
    lambda: fg.LMS(512, 1e-4).adapt(signal, signal),
    0,
    4 * 512 * 2e5,
    1,
)
