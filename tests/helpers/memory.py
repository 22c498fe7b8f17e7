"""The peak memory of a job, and a check that many small calls leak nothing."""

import ctypes
import gc
import platform
import sys
import tracemalloc

import pytest

FIELDS = [
    "arena",
    "ordblks",
    "smblks",
    "hblks",
    "hblkhd",
    "usmblks",
    "fsmblks",
    "uordblks",
    "fordblks",
    "keepcost",
]


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in FIELDS]


def _in_use(mallinfo2):
    """Python's blocks, and the bytes from malloc, which include what the kernels allocate."""
    gc.collect()
    info = mallinfo2()
    return sys.getallocatedblocks(), info.uordblks + info.hblkhd


def assert_flat_memory(call, n_calls=100_000):
    """One object or one allocation lost in each `call(i)` would fail."""
    if platform.libc_ver()[0] != "glibc" or not (mallinfo2 := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc's account of memory")
    mallinfo2.restype = MallocInfo
    for i in range(1000):
        call(i)
    blocks, n_bytes = _in_use(mallinfo2)
    for i in range(n_calls):
        call(i)
    later_blocks, later_bytes = _in_use(mallinfo2)
    assert later_blocks - blocks < 1000
    assert later_bytes - n_bytes < 4 * n_calls


def peak_bytes(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
