"""The compiled loops. `kernels` is their build for the widest vectors that this machine runs."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from fastglm._kernels import baseline

# glibc keeps freed memory only up to twice the largest block that it has seen freed: see mallopt(3).
# Without this block, which is never touched, every step of a fit would fault its sums in anew.
np.empty(31 * 2**20, np.uint8)

SUPPORTED = ["baseline"] + [
    name
    for name, lanes in (("avx2", 4), ("avx512", 8))
    if lanes <= baseline.widest_supported() and find_spec(f"{__name__}.{name}")
]
INSTRUCTION_SET = os.environ.get("FASTGLM_ISA") or SUPPORTED[-1]
if INSTRUCTION_SET not in SUPPORTED:
    raise ImportError(f"FASTGLM_ISA is {INSTRUCTION_SET!r}, but this machine runs only {SUPPORTED}.")

if TYPE_CHECKING:
    kernels = baseline
else:
    kernels = import_module(f"{__name__}.{INSTRUCTION_SET}")
