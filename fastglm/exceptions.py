"""The errors and warnings that are fastglm's own."""

import sys
import warnings
from collections.abc import Sequence

MOST_NAMED = 20  # columns or coefficients in a message


class DivergenceError(ArithmeticError):
    """A step size made the loss grow without bound. The model is as it was before the call."""


class SeparationWarning(UserWarning):
    """The likelihood has no maximum: some coefficients would grow without bound."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "fastglm":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listing(names: Sequence[str]) -> str:
    """The first names of a list that may be long, for a message."""
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more
