"""What this installation runs on."""

import platform
from importlib.metadata import version
from typing import Any

from fastglm._kernels import INSTRUCTION_SET, SUPPORTED
from fastglm._threads import thread_count

__version__ = version("fastglm")


def build_info() -> dict[str, Any]:
    """The instruction set in use, those that this machine supports, the default threads, and versions."""
    packages = ["fastglm", "numpy", "scipy", "scikit-learn", "narwhals"]
    return {
        "instruction_set": INSTRUCTION_SET,
        "supported_instruction_sets": list(SUPPORTED),
        "threads": thread_count(),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in packages},
    }
