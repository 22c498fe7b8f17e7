"""Python values as JSON and arrays, and back.

JSON's own values stand for themselves. Anything else is an object with one key, which names a kind from a
fixed list: reading never imports or calls what a file names.
"""

import datetime
import decimal
import fractions
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from math import isfinite
from operator import index
from typing import Any

import numpy as np

from fastglm._typing import Array
from fastglm.crf.sequences import Vocabulary
from fastglm.design.schema import Schema
from fastglm.persistence import foreign
from fastglm.persistence.container import DTYPE, check_shape
from fastglm.persistence.records import RECORDS, checked, vocabulary_of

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
    "CRFVocabulary": (Vocabulary, Vocabulary.names, vocabulary_of),
}
TAGS = {kind[0]: tag for tag, kind in KINDS.items()}
RECORD_TAGS = {kind: tag for tag, kind in RECORDS.items()}


class UnsavableError(ValueError):
    """A value has a type that a file cannot hold."""


class Writer:
    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.parameter_names: dict[int, str] = {}  # by the id of the value

    def refer_to(self, parameters: Mapping[str, Any], left_out: Collection[str]) -> None:
        """Note the parameters that must be the same object in an attribute, once they are loaded."""
        for name, value in parameters.items():
            if name in left_out or _is_mutable(value):
                self.parameter_names[id(value)] = name

    def encode_attribute(self, value: Any) -> Any:
        """An attribute may be a list of the parameters as they last were."""
        if type(value) is not list:
            return self.encode(value)
        names = self.parameter_names
        return [{"parameter": names[id(item)]} if id(item) in names else self.encode(item) for item in value]

    def encode_or_undo(self, value: Any) -> Any:
        count = len(self.arrays)
        try:
            return self.encode(value)
        except UnsavableError:
            del self.arrays[count:]
            raise

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN or (kind is float and isfinite(value)):
            return value
        if kind is list or kind is range:
            return list(value) if set(map(type, value)) <= PLAIN else [self.encode(item) for item in value]
        if kind in TAGS:
            return {TAGS[kind]: self.encode(KINDS[TAGS[kind]][1](value))}
        if kind is Schema:
            return {"Schema": self.encode(value.document())}
        if kind in RECORD_TAGS:
            return {RECORD_TAGS[kind]: {f.name: self.encode(getattr(value, f.name)) for f in fields(value)}}
        if isinstance(value, np.ndarray | np.generic):
            return self._encode_array(value)
        if isinstance(value, Mapping):
            return self.encode(dict(value))
        if found := foreign.take_apart(value):
            return {found[0]: self.encode(found[1])}
        raise UnsavableError(
            f"it holds a {kind.__name__}. Use strings, numbers or dates for labels and levels."
        )

    def _encode_array(self, value: Any) -> Any:
        array = np.asarray(value)
        if not DTYPE.fullmatch(array.dtype.newbyteorder("<").str if array.dtype.kind != "T" else ""):
            return {"objects": [list(array.shape), self.encode(array.ravel().tolist())]}
        self.arrays.append(array)
        return {"scalar" if isinstance(value, np.generic) else "array": len(self.arrays) - 1}


def _is_mutable(value: Any) -> bool:
    return isinstance(value, dict | list | np.ndarray | np.random.RandomState | np.random.Generator)


class Reader:
    def __init__(self, arrays: list[Array]) -> None:
        self.unused = dict(enumerate(arrays))  # each serves once
        self.most = 2**16 + sum(array.size for array in arrays)
        self.parameters: dict[str, Any] = {}

    def decode_attribute(self, node: Any) -> Any:
        """Nothing is built from a parameter that is named here, so naming it often costs no memory."""
        if type(node) is not list:
            return self.decode(node)
        return [
            self.parameters[n["parameter"]] if type(n) is dict and "parameter" in n else self.decode(n)
            for n in node
        ]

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
        if tag == "Schema":
            return Schema.from_document(self.decode(content), self.most)
        if tag == "Factor":
            return [self.decode(content[name]) for name in ("position", "levels", "base")]
        if tag == "Columns":
            schema = Schema.of_factors(**{name: self.decode(n) for name, n in content.items()})
            return Schema.from_document(schema.document(), self.most)
        if tag in RECORDS:
            return checked(RECORDS[tag](**{name: self.decode(n) for name, n in content.items()}), self.most)
        if type(content) is not list:
            raise ValueError(f"{tag!r:.60} must hold a list")
        if tag == "objects":
            shape, items = self.decode(content)
            check_shape(shape, max(len(items), 1))
            return np.fromiter(list.__iter__(items), object, len(items)).reshape(shape)
        return (KINDS[tag][2] if tag in KINDS else foreign.BUILDERS[tag])(*self.decode(content))
