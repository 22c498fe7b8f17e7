"""Time each job on each table beside the fastest peer, and write the times to a CSV file."""

import argparse
import csv
import os
import re
import signal
import sys
import time
import traceback
import warnings
from math import inf

from benchmarks.common import best_time
from threadpoolctl import threadpool_limits

from .features import FEATURE_JOBS
from .jobs import CLASSIFIER_JOBS, REGRESSOR_JOBS, Contest
from .tables import Table, tables

SLACK = 1e-6
warmed_up: set[str] = set()  # peers. LIBLINEAR compiles code in its first run.


class OutOfTimeError(BaseException):
    """Not an `Exception`, which a peer's search over penalties would take for one failed fit."""


def give_up(*_):
    raise OutOfTimeError


def await_idle_threads() -> None:
    """The last job's BLAS threads may still be spinning."""
    for _ in range(20):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def timed(job, limit: float = 0):
    """The time of one run, and its result: `None` if it was stopped at the limit."""
    await_idle_threads()
    start = time.perf_counter()
    try:
        signal.setitimer(signal.ITIMER_REAL, limit)
        result = job()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except OutOfTimeError:
        result = None
    seconds = time.perf_counter() - start
    return seconds, None if 0 < limit <= seconds else result  # adelie catches the exception, and goes on


def best_of(job, first: float) -> float:
    """The first two runs may be of fresh memory, which counts in a short job."""
    return min(first, best_time(job, 0), best_time(job, 0.05)) if first < 0.3 else first


def run(contest: Contest) -> tuple[float, float, str]:
    """fastglm's time, and the time and name of the fastest peer that is as accurate."""
    ours, result = timed(contest.ours)
    ours = best_of(contest.ours, ours)
    mark = contest.objective(result) if contest.objective else None
    finished, unfinished = [], []
    for name, settings in contest.peers.items():
        limit = min([max(2, 5 * ours)] + [1.5 * seconds + 0.05 for seconds, _ in finished])
        for setting in settings:
            seconds, result = timed(setting, limit)
            excess = inf if result is None else 0 if mark is None else contest.objective(result) / mark - 1
            if excess < -SLACK:
                raise AssertionError(f"{name} found an objective lower than fastglm's by {-excess:.0e}")
            if excess <= SLACK or result is None or any(seconds > 2 * best for best, _ in finished):
                break
        if excess <= SLACK:
            seconds = seconds if name in warmed_up else min(seconds, timed(setting)[0])
            warmed_up.add(name)
            finished.append((best_of(setting, seconds), name))
        else:
            unfinished.append((seconds, name))
    seconds, name = min(finished or unfinished)
    return ours, seconds, name if finished else f"{name} (unfinished)"


def contests(table: Table, pattern: str):
    jobs = CLASSIFIER_JOBS | (REGRESSOR_JOBS | FEATURE_JOBS if table.n_classes == 2 else {})
    for name, (contest, suits) in jobs.items():
        if suits(table) and re.search(pattern, f"{name}: {table.name}"):
            yield name, contest


def run_cell(job: str, contest, table: Table, writer) -> bool:
    """Whether it ran. A failure is shown, and the other cells go on."""
    os.environ["OMP_NUM_THREADS"], start = str(table.threads or os.cpu_count()), time.perf_counter()
    print(f"{job:22} {table.name:34}", end=" ", flush=True)
    try:
        with threadpool_limits(table.threads), warnings.catch_warnings(action="ignore"):
            ours, theirs, peer = run(contest(table))
    except Exception:
        signal.setitimer(signal.ITIMER_REAL, 0)
        print("FAILED", traceback.format_exc(), sep="\n")
        return False
    writer.writerow([table.name, job, f"{ours:.3g}", f"{theirs:.3g}", peer])
    print(f"{theirs / ours:6.1f}x  {ours:9.3g} s  {peer}  [{time.perf_counter() - start:.1f} s]", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cells whose 'job: table' matches")
    parser.add_argument("--output", default="peers.csv")
    options = parser.parse_args()
    signal.signal(signal.SIGALRM, give_up)
    with open(options.output, "w", buffering=1, newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["table", "job", "fastglm", "peer", "peer's name"])
        waiting, ran = tables(), []
        while waiting:
            table = waiting.pop(0)  # and so free the last one
            ran += [
                run_cell(job, contest, table, writer) for job, contest in contests(table, options.pattern)
            ]
    sys.exit(None if all(ran) else f"{ran.count(False)} of {len(ran)} cells failed.")


main()
