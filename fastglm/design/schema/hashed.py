"""The hashing trick (Weinberger et al. 2009): the levels of many columns share one set of coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.schema.frames import FrameView, Key
from fastglm.design.schema.options import MOST_HASH_BITS
from fastglm.design.schema.terms import Term, mixed_types


@dataclass(frozen=True)
class Hashed(Term):
    """Each feature is a column, or several to cross. It adds 1 to the column that its hash picks.

    With M for MurmurHash3_x86_32(bytes, seed), a value's hash is M(text, M(column name, 0)). The text is
    UTF-8, an integer's decimal digits, or the byte 0xFF for a blank. Crossing a hash a with the next, b,
    gives M(b as four little-endian bytes, a). The lowest `bits` pick the column.
    """

    features: list[tuple[Key, ...]]
    bits: int

    label = "hashed"

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 0 < self.bits <= MOST_HASH_BITS or not self.features:
            raise ValueError(f"A hashed term needs some columns, and from 1 to {MOST_HASH_BITS} bits.")
        if not all(type(keys) is tuple and 0 < len(keys) <= kernels.MOST_CROSSED for keys in self.features):
            raise ValueError(f"A hashed cross takes from 1 to {kernels.MOST_CROSSED} columns.")

    @property
    def inputs(self) -> Sequence[Key]:
        return list(dict.fromkeys(key for keys in self.features for key in keys))

    @property
    def width(self) -> int:
        return 1 << self.bits

    def names(self) -> list[str]:
        return [f"hashed[{k}]" for k in range(self.width)]

    def merge(self, other: Self) -> Self:
        if mixed := set(self.inputs) ^ set(other.inputs):
            raise mixed_types(min(mixed, key=str))
        return self

    def encode(self, view: FrameView, rows: Array | None) -> list["kernels.Feature"]:
        return [
            kernels.HashedFeature(self.bits, keys, [view.column(key).hashable() for key in keys])
            for keys in self.features
        ]

    def event_fields(self, fills: bool) -> list["kernels.Field"]:
        return [kernels.HashedField(self.bits, keys) for keys in self.features]
