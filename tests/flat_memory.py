"""A check that many small calls leak nothing."""

import gc
import sys
from pathlib import Path

import pytest

MEMORY_STATUS = Path("/proc/self/statm")


def _in_use():
    """Python's blocks, and the process's pages, which include what the kernels allocate."""
    gc.collect()
    return sys.getallocatedblocks(), int(MEMORY_STATUS.read_text().split()[1])


def assert_flat_memory(call, n_calls=100_000):
    """One object or 16 bytes lost in each `call(i)` would fail."""
    if not MEMORY_STATUS.exists():
        pytest.skip("needs Linux's account of memory")
    for i in range(1000):
        call(i)
    blocks, pages = _in_use()
    for i in range(n_calls):
        call(i)
    later_blocks, later_pages = _in_use()
    assert later_blocks - blocks < 1000
    assert later_pages - pages < 256
