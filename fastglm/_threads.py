"""A thread pool for the kernels, which release the GIL.

Rows are cut into parts by the shape of the job alone and sums are added in order, so no result depends on
the number of threads. The pool is made of daemon threads and a queue, not a `ThreadPoolExecutor`: a trip
costs half as much, the caller works too, and jobs may nest or run while the interpreter shuts down.
"""

import os
import threading
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from numbers import Integral
from queue import SimpleQueue
from typing import Any, TypeVar, cast

import joblib
import numpy as np
from threadpoolctl import ThreadpoolController

from fastglm._kernels import kernels
from fastglm._typing import Array

Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])

# Costs are rough nanoseconds on one core.
SMALLEST_PART = 60_000  # less is not worth a trip through the pool
USUAL_PART = 150_000  # of more than two, whose turns with the interpreter then seldom collide
LONGEST_CALL = 50_000_000  # between calls, Python can answer Ctrl-C
MOST_PARTS = 32
WORK_A_SUM = 20  # the least that a part does for each of its sums, which it must clear and hand in
MOST_SUMS = 2**23  # of all the parts
LINE = 8  # numbers in a cache line
QUIET_SIDES = range(16, 500)  # of matrices that wake BLAS's threads for less time than they then spin

_n_jobs: ContextVar[int | None] = ContextVar("n_jobs", default=None)
_current = threading.local()  # `failures` of the jobs that this thread is working for


class _Pool:
    def __init__(self) -> None:
        self.offers: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.size = 0

    def offer(self, work: Sequence[Callable[[], None]]) -> None:
        while self.size < len(work):
            threading.Thread(target=self._serve, name="fastglm", daemon=True).start()
            self.size += 1
        for job in work:
            self.offers.put(job)

    def _serve(self) -> None:
        while True:
            self.offers.get()()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=partial(_Pool.__init__, _pool))  # a child has none of the threads

_usable_cores = cache(joblib.cpu_count)  # respects CPU affinity and cgroup quotas


def thread_count() -> int:
    """The threads to use. `None` is every usable core up to `OMP_NUM_THREADS`; -1 is all, -2 all but one."""
    if (n_jobs := _n_jobs.get()) is None:
        limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return max(1, min(int(limit), _usable_cores())) if limit.isdecimal() else _usable_cores()
    return n_jobs if n_jobs > 0 else max(1, _usable_cores() + 1 + n_jobs)


@contextmanager
def using_threads(n_jobs: int | None) -> Iterator[None]:
    """Hold every kernel that starts within this context to `n_jobs` threads."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or an integer other than 0, not {n_jobs!r}.")
    token = _n_jobs.set(n_jobs)
    try:
        yield
    finally:
        _n_jobs.reset(token)


def threaded(method: Method) -> Method:
    """Run a method under its object's `n_jobs`. With `None`, the caller's limit holds."""

    @wraps(method)
    def limited(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (n_jobs := self.n_jobs) is None:
            return method(self, *args, **kwargs)
        with using_threads(n_jobs):
            return method(self, *args, **kwargs)

    return cast(Method, limited)


_libraries = cache(ThreadpoolController)
_holding_blas = threading.Lock()  # its limit is the whole process's, so only one thread sets and restores it


@contextmanager
def quiet_blas(side: int) -> Iterator[None]:
    """Hold BLAS to one thread for small matrices. Its others would spin for 0.1 s, beside the next pass."""
    if side not in QUIET_SIDES or not _holding_blas.acquire(blocking=False):
        yield
        return
    try:
        with _libraries().limit(limits=1, user_api="blas"):
            yield
    finally:
        _holding_blas.release()


def checkpoint() -> None:
    """End this task if the job that it belongs to has failed or was interrupted."""
    if any(getattr(_current, "failures", ())):
        raise CancelledError


def run_all(tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """The result of each task, in order. The first exception ends the job and is raised here."""
    checkpoint()
    n_helpers = min(thread_count(), len(tasks)) - 1
    if n_helpers <= 0:
        return [task() for task in tasks]
    pending = deque(enumerate(tasks))
    results: list[Any] = [None] * len(tasks)
    failures: list[BaseException] = []
    watched = (*getattr(_current, "failures", ()), failures)

    def work(busy: threading.Lock) -> None:
        outer, _current.failures = getattr(_current, "failures", ()), watched
        with busy:
            try:
                while not failures and (item := _take(pending)):
                    results[item[0]] = item[1]()
            except BaseException as failure:
                failures.append(failure)
            finally:
                _current.failures = outer

    locks = [threading.Lock() for _ in range(n_helpers)]
    try:
        _pool.offer([partial(copy_context().run, work, lock) for lock in locks])
        work(threading.Lock())
        for lock in locks:
            with lock:  # a helper that has not started yet will find nothing to do
                pass
    except BaseException as interruption:
        failures.append(interruption)
    if failures:
        raise failures[0]
    finished = results.copy()
    results.clear()  # in a nested job, an offer that waits for a busy helper would keep them alive
    return finished


def overlapped(work: Callable[[Result], object], items: Iterable[Result]) -> None:
    """`work` on each item in turn, in another thread, while this one gets the next item.

    Items stay in the calling thread because their source, such as a database cursor, may be tied to it.
    """
    if thread_count() == 1:
        for item in items:
            checkpoint()
            work(item)
        return
    # Ctrl-C can land between any two lines, so the threads share no lock: only queues, which are atomic.
    jobs, outcomes = SimpleQueue[Callable[[], object] | None](), SimpleQueue[BaseException | None]()

    def serve() -> None:
        while job := jobs.get():
            try:
                job()
                outcomes.put(None)
            except BaseException as failure:
                outcomes.put(failure)

    def await_last() -> None:
        if failure := outcomes.get():
            raise failure

    outcomes.put(None)
    try:
        start_new_thread(copy_context().run, (serve,))  # `Thread.start` would wait on a lock
        for item in items:
            checkpoint()
            await_last()
            jobs.put(partial(work, item))
        await_last()
    finally:
        jobs.put(None)


def _take(pending: deque[Result]) -> Result | None:
    try:
        return pending.popleft()
    except IndexError:
        return None


def _cut(n_rows: int, most: float) -> list[range]:
    """At most `most` ranges of rows. Their count is a power of two, which most core counts divide."""
    n_parts = 1 << max(int(min(most, MOST_PARTS, n_rows)).bit_length() - 1, 0)
    return [range(n_rows * k // n_parts, n_rows * (k + 1) // n_parts) for k in range(n_parts)]


def _in_steps(kernel: Callable[..., object], rows: range, row_cost: float, *outputs: Array) -> None:
    """Call the kernel on these rows in turn, with pauses in which Python can answer Ctrl-C."""
    step = int(LONGEST_CALL / row_cost) + 1
    for start in rows[::step]:
        checkpoint()
        kernel(start, min(start + step, rows.stop), *outputs)


def for_rows(kernel: Callable[[int, int], object], n_rows: int, row_cost: float, least_rows: int = 1) -> None:
    """Call `kernel(start, stop)` on ranges that cover the rows."""
    if n_rows * row_cost < 2 * SMALLEST_PART:
        kernel(0, n_rows)
        return
    parts = _cut(n_rows, max(min(n_rows * row_cost / USUAL_PART, n_rows / least_rows), 2))
    run_all([partial(_in_steps, kernel, rows, row_cost) for rows in parts])


def aligned_zeros(size: int) -> Array:
    """Zeros that start on a cache line. A vector that lies across two lines is slower to add to."""
    room = np.zeros(size + LINE)
    first = kernels.first_aligned(room)
    return room[first : first + size]


def sum_rows(
    kernel: Callable[..., object], size: int, n_rows: int, row_cost: float, most_shares: int = 1
) -> Array:
    """The `size` sums to which `kernel(start, stop, sums)` adds the terms of a range of rows.

    Where threads outnumber the ranges, up to `most_shares` of them take the same range, each with
    `share=(index, count)`, and add to different sums.
    """
    cost = n_rows * row_cost
    if cost < 2 * SMALLEST_PART:
        kernel(0, n_rows, sums := np.zeros(size))
        return sums
    affordable = max(min(cost / WORK_A_SUM, MOST_SUMS) / size, 2 if cost > 2 * size else 1)
    parts = _cut(n_rows, min(max(cost / USUAL_PART, 2), affordable))
    shares = [kernel]
    if most_shares > 1 and (count := min(most_shares, thread_count() // len(parts))) > 1:
        shares = [partial(kernel, share=(index, count)) for index in range(count)]
    totals: dict[int, Array] = {}
    unfinished, queue, adding = [len(shares)] * len(parts), deque(range(1, len(parts))), threading.Lock()

    def sum_part(k: int, share: Callable[..., object]) -> None:
        """Parts are added in order as soon as they can be, so that later ones reuse their memory."""
        _in_steps(share, parts[k], row_cost, totals.setdefault(k, aligned_zeros(size)))
        with adding:
            unfinished[k] -= 1
            while queue and not (unfinished[0] or unfinished[queue[0]]):
                totals[0] += totals.pop(queue.popleft())

    with np.errstate(over="ignore", invalid="ignore"):  # the caller judges sums that are not finite
        run_all([partial(sum_part, k, share) for k in range(len(parts)) for share in shares])
    return totals.pop(0)
