"""Python values as JSON and arrays, and back.

JSON's own values stand for themselves. Anything else is an object with one key, which names a kind from a
fixed list: reading never imports or calls what a file names.
"""

import datetime
import decimal
import fractions
import uuid
from collections.abc import Callable, Mapping
from math import isfinite
from operator import index
from typing import Any

import numpy as np

from fastglm._typing import Array
from fastglm.families import Family
from fastglm.persistence import foreign
from fastglm.persistence.container import DTYPE, check_shape
from fastglm.persistence.records import RECORDS, build, take_apart

PLAIN = {type(None), bool, int, str}

# The type, the simpler values that a value of it is taken apart into, and what builds it from those.
Kind = tuple[type, Callable[[Any], Any], Callable[..., Any]]
KINDS: dict[str, Kind] = {
    "float": (float, lambda x: [repr(x)], float),
    "complex": (complex, lambda x: [x.real, x.imag], complex),
    "bytes": (bytes, lambda x: [x.hex()], bytes.fromhex),
    "tuple": (tuple, list, lambda *items: items),
    "set": (set, list, lambda *items: set(items)),
    "frozenset": (frozenset, list, lambda *items: frozenset(items)),
    "dict": (
        dict,
        lambda x: [list(x), list(x.values())],
        lambda *lists: dict(zip(*map(list.__iter__, lists), strict=True)),
    ),
    "date": (datetime.date, lambda x: [x.isoformat()], datetime.date.fromisoformat),
    "time": (datetime.time, lambda x: [x.isoformat()], datetime.time.fromisoformat),
    "datetime": (datetime.datetime, lambda x: [x.isoformat()], datetime.datetime.fromisoformat),
    "timedelta": (datetime.timedelta, lambda x: [x.days, x.seconds, x.microseconds], datetime.timedelta),
    "decimal": (decimal.Decimal, lambda x: [str(x)], lambda text: decimal.Decimal(str.strip(text))),
    "fraction": (
        fractions.Fraction,
        lambda x: [*x.as_integer_ratio()],
        lambda a, b: fractions.Fraction(index(a), index(b)),
    ),
    "uuid": (uuid.UUID, lambda x: [x.hex], lambda text: uuid.UUID(text)),
}
TAGS = {kind[0]: tag for tag, kind in KINDS.items()}


class UnsavableError(ValueError):
    """A value has a type that a file cannot hold."""


class Writer:
    def __init__(self) -> None:
        self.arrays: list[Array] = []

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN or (kind is float and isfinite(value)):
            return value
        if kind is list or kind is range:
            return list(value) if set(map(type, value)) <= PLAIN else [self.encode(item) for item in value]
        if kind is dict and set(map(type, value)) == {str}:
            return {"map": {name: self.encode(part) for name, part in value.items()}}
        if kind in TAGS:
            return {TAGS[kind]: self.encode(KINDS[TAGS[kind]][1](value))}
        if record := take_apart(value):
            return {record[0]: {name: self.encode(part) for name, part in record[1].items()}}
        if isinstance(value, np.ndarray | np.generic):
            return self._encode_array(value)
        if isinstance(value, Mapping):
            return self.encode(dict(value))
        if found := foreign.take_apart(value):
            return {found[0]: self.encode(found[1])}
        if isinstance(value, Family):
            raise UnsavableError(
                f"{kind.__name__} is a class of your own, and a file holds no code. Pickle the model instead."
            )
        raise UnsavableError(
            f"it holds a {kind.__name__}. Use strings, numbers or dates for labels and levels."
        )

    def _encode_array(self, value: Any) -> Any:
        array = np.asarray(value)
        if not DTYPE.fullmatch(array.dtype.newbyteorder("<").str if array.dtype.kind != "T" else ""):
            return {"objects": [list(array.shape), self.encode(array.ravel().tolist())]}
        self.arrays.append(array)
        return {"scalar" if isinstance(value, np.generic) else "array": len(self.arrays) - 1}


class Reader:
    def __init__(self, arrays: list[Array]) -> None:
        self.unused = dict(enumerate(arrays))  # each serves once
        self.most = 2**16 + sum(array.size for array in arrays)

    def decode_each(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(node) for name, node in nodes.items()}

    def decode(self, node: Any) -> Any:
        if type(node) is list:
            return node if set(map(type, node)).isdisjoint((list, dict)) else [self.decode(n) for n in node]
        if type(node) is not dict:
            return node
        ((tag, content),) = node.items()
        if tag == "array":
            return self.unused.pop(content)
        if tag == "scalar":
            return self.unused.pop(content).reshape(())[()]
        if tag in RECORDS:
            return build(tag, self.decode_each(content), self.most)
        if tag == "map":
            return self.decode_each(content)
        if type(content) is not list:
            raise ValueError(f"{tag!r:.60} must hold a list")
        if tag == "objects":
            shape, items = self.decode(content)
            check_shape(shape, max(len(items), 1))
            return np.fromiter(list.__iter__(items), object, len(items)).reshape(shape)
        return (KINDS[tag][2] if tag in KINDS else foreign.BUILDERS[tag])(*self.decode(content))
