"""Python values as JSON and arrays, and back.

JSON's own values stand for themselves. Anything else is an object with one key, which names a kind from a
fixed list: reading never imports or calls what a file names.
"""

import datetime
import decimal
import fractions
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from inspect import signature
from math import isfinite
from operator import index
from typing import Any

import numpy as np
from narwhals.dependencies import get_pandas
from sklearn import metrics, model_selection

from fastglm._typing import Array
from fastglm.families import Family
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
SPLITTERS = {
    name: getattr(model_selection, name)
    for name in (
        "GroupKFold", "GroupShuffleSplit", "KFold", "LeaveOneGroupOut", "LeaveOneOut", "LeavePGroupsOut",
        "LeavePOut", "PredefinedSplit", "RepeatedKFold", "RepeatedStratifiedKFold", "ShuffleSplit",
        "StratifiedGroupKFold", "StratifiedKFold", "StratifiedShuffleSplit", "TimeSeriesSplit",
    )
}  # fmt: skip
BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_pandas = partial(import_module, "pandas")
PANDAS_PARTS: dict[str, Callable[[Any], list[Any]]] = {
    "Timestamp": lambda x: [x.isoformat()],
    "Timedelta": lambda x: [x.to_timedelta64()],
    "Period": lambda x: [x.ordinal, x.freqstr],
    "Interval": lambda x: [x.left, x.right, x.closed],
    "Series": lambda x: [x.tolist(), x.index.tolist()],
}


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
        if found := _take_apart_foreign(value):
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
        return (KINDS[tag][2] if tag in KINDS else BUILDERS[tag])(*self.decode(content))


def _take_apart_foreign(value: Any) -> tuple[str, list[Any]] | None:
    """The tag of a value from NumPy, pandas or scikit-learn, and what its builder takes."""
    kind = type(value)
    if kind is np.random.RandomState or kind is np.random.Generator:
        state = value.bit_generator.state if kind is np.random.Generator else value.get_state(legacy=False)
        return (kind.__name__, [state]) if state["bit_generator"] in BIT_GENERATORS else None
    if SPLITTERS.get(kind.__name__) is kind:
        held = vars(value) | getattr(value, "cvargs", {})
        return "splitter", [kind.__name__, {name: held[name] for name in signature(kind).parameters}]
    if kind is type(metrics.get_scorer("r2")):
        names = (name for name in metrics.get_scorer_names() if vars(metrics.get_scorer(name)) == vars(value))
        return next((("scorer", [name]) for name in names), None)
    is_of_pandas = kind.__name__ in PANDAS_PARTS and kind is getattr(get_pandas(), kind.__name__, None)
    return (kind.__name__, PANDAS_PARTS[kind.__name__](value)) if is_of_pandas else None


def _bit_generator(state: dict[str, Any]) -> Any:
    """NumPy trusts the positions in a state, and would read outside its buffers."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a random generator has an impossible state")
    generator = BIT_GENERATORS[state["bit_generator"]](0)
    generator.state = state
    return generator


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_bit_generator(state))
    generator.set_state(state)  # with the normal draw that it has in hand
    return generator


def _splitter(name: str, options: dict[str, Any]) -> Any:
    if name == "PredefinedSplit" and not isinstance(options["test_fold"], np.ndarray):
        raise ValueError("test_fold must be an array")
    return SPLITTERS[name](**options)


BUILDERS: dict[str, Callable[..., Any]] = {
    "RandomState": _random_state,
    "Generator": lambda state: np.random.Generator(_bit_generator(state)),
    "splitter": _splitter,
    "scorer": lambda name: metrics.get_scorer(str.strip(name)),
    "Timestamp": lambda text: _pandas().Timestamp(str.strip(text)),
    "Timedelta": lambda duration: _pandas().Timedelta(duration),
    "Period": lambda ordinal, freq: _pandas().Period(ordinal=ordinal, freq=str.strip(freq)),
    "Interval": lambda left, right, closed: _pandas().Interval(left, right, closed),
    "Series": lambda values, index: _pandas().Series(list.copy(values), list.copy(index)),
}
