"""What users and estimators can choose about the encoding of levels."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from numbers import Integral
from typing import Any, Literal

MOST_HASH_BITS = 30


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
    hash_bits : int, optional
        If given, the levels of all the columns share `2 ** hash_bits` coefficients, by a hash of their text.
        Any text is then a level, and so is a blank. A column may also hold lists of tokens.
    columns : list of column names
        Columns that hold levels whatever they look like: integer IDs, codes, or dates as text.
    """

    base: Mapping[Any, Any] = field(default_factory=dict)
    missing: Literal["error", "level"] = "error"
    unseen: Literal["error", "zero"] = "error"
    hash_bits: int | None = None
    columns: Collection[Any] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.base, Mapping):
            raise ValueError(f"base must map column names to levels, not {self.base!r}.")
        if self.missing not in ("error", "level"):
            raise ValueError(f"missing must be 'error' or 'level', not {self.missing!r}.")
        if self.unseen not in ("error", "zero"):
            raise ValueError(f"unseen must be 'error' or 'zero', not {self.unseen!r}.")
        if (bits := self.hash_bits) is not None:
            if not isinstance(bits, Integral) or isinstance(bits, bool) or not 0 < bits <= MOST_HASH_BITS:
                raise ValueError(f"hash_bits must be an integer from 1 to {MOST_HASH_BITS}, not {bits!r}.")
            if self.base:
                raise ValueError("Hashed levels have no base. Give either base or hash_bits.")
        if not isinstance(self.columns, Collection) or isinstance(self.columns, str | Mapping):
            raise ValueError(f"columns must be a list of column names, not {self.columns!r}.")
        object.__setattr__(self, "columns", tuple(self.columns))


class Bases(Enum):
    """Which categorical columns drop their first level, unless the user names one to drop."""

    NONE = auto()
    ALL = auto()
    ALL_BUT_FIRST = auto()  # whose levels then do the work of the intercept

    @classmethod
    def of(cls, is_penalised: bool, has_intercept: bool) -> "Bases":
        return cls.NONE if is_penalised else cls.ALL if has_intercept else cls.ALL_BUT_FIRST
