"""Softmax rows that cannot have some of their rival classes. Their loss lies below the full one."""

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations

NEVER = -1e100  # the offset of a class that a row cannot have


def is_own(block: Observations, n_classes: int) -> Array:
    """By row and class."""
    return block.y[:, None] == np.arange(n_classes)


def can_occur(block: Observations) -> Array | bool:
    """By row and class."""
    return block.offset is None or block.offset > NEVER


def without_rivals(block: Observations, is_out: Array) -> Observations:
    """These rows, with no chance of the classes that are out. Each keeps its own."""
    offset = 0.0 if block.offset is None else block.offset
    return block.with_targets(block.y, np.where(is_out & ~is_own(block, is_out.shape[1]), NEVER, offset))
