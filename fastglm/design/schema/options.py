"""What users and estimators can choose about the encoding of levels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal


@dataclass(frozen=True)
class Categories:
    """How to encode a frame's categorical and string columns.

    Parameters
    ----------
    base : mapping from column name to level
        The level that gets no coefficient. A column not named here drops its first level when the fit has
        no penalty, and keeps every level when it has one. With no intercept, the first column keeps them too.
    missing : {"error", "level"}
        Whether a missing value is refused or forms a level of its own.
    unseen : {"error", "zero"}
        Whether a level that training did not have is refused or adds nothing to the prediction.
    """

    base: Mapping[Any, Any] = field(default_factory=dict)
    missing: Literal["error", "level"] = "error"
    unseen: Literal["error", "zero"] = "error"

    def __post_init__(self) -> None:
        if not isinstance(self.base, Mapping):
            raise ValueError(f"base must map column names to levels, not {self.base!r}.")
        if self.missing not in ("error", "level"):
            raise ValueError(f"missing must be 'error' or 'level', not {self.missing!r}.")
        if self.unseen not in ("error", "zero"):
            raise ValueError(f"unseen must be 'error' or 'zero', not {self.unseen!r}.")


class Bases(Enum):
    """Which categorical columns drop their first level, unless the user names one to drop."""

    NONE = auto()
    ALL = auto()
    ALL_BUT_FIRST = auto()  # whose levels then do the work of the intercept

    @classmethod
    def of(cls, is_penalised: bool, has_intercept: bool) -> "Bases":
        return cls.NONE if is_penalised else cls.ALL if has_intercept else cls.ALL_BUT_FIRST
