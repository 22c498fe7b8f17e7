"""Checks of estimators' parameters."""

from collections.abc import Collection
from math import inf
from numbers import Real
from typing import Any

import numpy as np


def check_number(
    name: str, value: Any, low: float = -inf, high: float = inf, *, above: bool = False
) -> float:
    """A finite number from `low` to `high`; with `above`, greater than `low`."""
    real = isinstance(value, (float, int, Real))
    if not (real and low <= value <= high and abs(value) < inf and not (above and value == low)):
        bounds = f"{'(' if above or low == -inf else '['}{low:g}, {high:g}{')' if high == inf else ']'}"
        raise ValueError(f"{name} must be a number in {bounds}, not {value!r}.")
    return float(value)


def check_count(name: str, value: Any, low: int = 1, high: float = inf) -> int:
    if not isinstance(value, (int, np.integer)) or not low <= value <= high:
        limit = "" if high == inf else f" and at most {high:,}"
        raise ValueError(f"{name} must be an integer of at least {low}{limit}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if not isinstance(value, (str, int, np.bool_, type(None))) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")
    return value


def check_flag(name: str, value: Any) -> bool:
    return value if type(value) is bool else bool(check_choice(name, value, (True, False)))
