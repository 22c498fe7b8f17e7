"""Estimate the speed-up of large jobs on 16 cores, by Amdahl's law: `python -m peers.cores [PATTERN]`.

Each job is cut up as for 16 threads, and its parts are timed one after another. A pass would then take as
long as its longest part, or a sixteenth of all of them. The estimate is an upper bound: it leaves out the
memory's bandwidth, the waking of threads, and what a part does while it holds the GIL or a lock.
"""

import re
import sys
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

import numpy as np
import pandas as pd
from benchmarks import crf, effects
from benchmarks.common import counts, dense, labels, sparse, targets
from threadpoolctl import threadpool_limits

import fastglm as fg
from fastglm import _threads

from .tables import Table

CORES = 16


@dataclass
class Timing:
    seconds: float = 0  # on one core
    passes: list[list["Timing"]] = field(default_factory=list)  # the parts of each

    @property
    def serial(self) -> float:
        return self.seconds - sum(part.seconds for parts in self.passes for part in parts)

    @property
    def estimate(self) -> float:
        return self.serial + sum(
            max(sum(part.seconds for part in parts) / CORES, *(part.estimate for part in parts))
            for parts in self.passes
        )


running: list[Timing] = []


def timed(task, timing: Timing):
    running.append(timing)
    start, result = perf_counter(), task()
    running.pop().seconds = perf_counter() - start
    return result


def run_in_turn(tasks):
    """Stands in for the pool."""
    if min(len(tasks), _threads.thread_count()) < 2 or not running:
        return [task() for task in tasks]
    running[-1].passes.append(parts := [Timing() for _ in tasks])
    return list(map(timed, tasks, parts))


def fit(model, draw, X):
    return partial(model.fit, X, draw(X))


def on_text(model, n_classes=2):
    table = Table(20_000, 50_000, "text", n_classes)
    return partial(model.fit, table.X, table.y("class"))


def path(family, draw, X):
    X = np.asfortranarray(X)
    y = draw(X[:, :30])
    alphas = abs((y - y.mean()) @ X).max() / len(y) * np.geomspace(1, 0.01, 100)
    return partial(fg.regularization_path, X, y, family=family, l1_ratio=1, alphas=alphas)


def on_frame(formula):
    rng, X = np.random.default_rng(0), dense(700_000, 4)
    factors = {
        f"f{k}": pd.Categorical(rng.integers(count, size=len(X))) for k, count in enumerate([2, 6, 11, 22])
    }
    frame = pd.DataFrame(X).add_prefix("x").assign(**factors)
    return partial(fg.GLM("poisson", formula=formula).fit, frame, counts(X))


def absorbed(layout):
    (case := effects.Effects()).setup(layout, "poisson")
    return partial(case.time_fit, layout, "poisson")


def many_targets(model):
    return fit(
        model,
        lambda X: np.random.default_rng(1).normal(targets(X)[:, None], size=(2000, 5000)),
        dense(2000, 50),
    )


def many_groups():
    X = dense(2_000_000, 5)
    return partial(fg.fit_groups, fg.GLM("binomial"), X, labels(X), np.arange(len(X)) // 200)


JOBS = {
    "logistic, 500,000 x 100": lambda: fit(fg.LogisticRegression(), labels, dense(500_000, 100)),
    "logistic, 50,000 x 500": lambda: fit(fg.LogisticRegression(), labels, dense(50_000, 500)),
    "logistic, 500,000 x 2,000, CSR": lambda: fit(fg.LogisticRegression(), labels, sparse(500_000, 2000, 20)),
    "logistic, text": lambda: on_text(fg.LogisticRegression()),
    "softmax, 20,000 x 16, 26 classes": lambda: fit(
        fg.LogisticRegression(), partial(labels, n_classes=26), dense(20_000, 16)
    ),
    "softmax, text, 20 classes": lambda: on_text(fg.LogisticRegression(), 20),
    "ridge, 500,000 x 100": lambda: fit(fg.Ridge(), targets, dense(500_000, 100)),
    "ridge CV, 100,000 x 100": lambda: fit(fg.RidgeCV(np.logspace(-2, 4, 20)), targets, dense(100_000, 100)),
    "lasso path, 100,000 x 200": lambda: path("gaussian", targets, dense(100_000, 200)),
    "lasso path, 500 x 20,000": lambda: path("gaussian", targets, dense(500, 20_000)),
    "logistic path, 5,000 x 1,000": lambda: path("binomial", labels, dense(5000, 1000)),
    "Poisson, a frame of 700,000 rows": lambda: on_frame(None),
    "Poisson, the same with smooths": lambda: on_frame("s(x0) + s(x1) + x2 + x3 + f0 + f1 + f2 + f3"),
    "Poisson, crossed factors": lambda: absorbed("crossed"),
    "Poisson, weakly connected factors": lambda: absorbed("weakly connected"),
    "5,000 lassos": lambda: many_targets(fg.Lasso(0.05)),
    "5,000 ridges, CV": lambda: many_targets(fg.RidgeCV(np.logspace(-1, 3, 10), alpha_per_target=True)),
    "10,000 groups": many_groups,
    "CRF": lambda: partial(fg.CRF().fit, *crf.text(2000)),
    "SGD, 500,000 x 100": lambda: fit(fg.SGDClassifier(max_iter=5, tol=None), labels, dense(500_000, 100)),
}


def measure(job) -> Timing:
    """The quicker of two runs."""
    with _threads.using_threads(CORES):
        for timing in (timings := [Timing(), Timing()]):
            timed(job, timing)
    return min(timings, key=lambda timing: timing.seconds)


def main() -> None:
    pool = _threads.run_all
    for name, module in list(sys.modules.items()):
        if name.startswith("fastglm") and vars(module).get("run_all") is pool:
            module.run_all = run_in_turn
    print(f"| Job | One core | Serial | Parts of a pass | Speed-up on {CORES} cores, at most |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in filter(re.compile("".join(sys.argv[1:])).search, JOBS):
        with threadpool_limits(1):
            found = measure(JOBS[name]())
        sizes = [len(parts) for parts in found.passes] or [1]
        shares = [sum(part.seconds for part in parts) for parts in found.passes] or [1]
        typical = np.quantile(sizes, 0.5, weights=shares, method="inverted_cdf")  # the median, by time
        print(
            f"| {name} | {1e3 * found.seconds:.0f} ms | {found.serial / found.seconds:.0%} | {typical} "
            f"| {found.seconds / found.estimate:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
