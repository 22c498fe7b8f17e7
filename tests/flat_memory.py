"""A check that many small calls leak nothing."""

import gc
import sys
from pathlib import Path

import numpy as np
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
    in_use = [_in_use()]
    for tenth in np.array_split(range(n_calls), 10):
        for i in tenth.tolist():
            call(i)
        in_use.append(_in_use())
    # A leak grows in every tenth, whereas the system may add a huge page in any one.
    blocks, pages = np.median(np.diff(in_use, axis=0), axis=0)
    assert blocks < 100
    assert pages < 25
