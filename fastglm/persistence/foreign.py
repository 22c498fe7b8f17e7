"""Values from other libraries that parameters, labels and levels may hold."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

import numpy as np
from narwhals.dependencies import get_pandas
from sklearn import metrics, model_selection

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


def take_apart(value: Any) -> tuple[str, list[Any]] | None:
    """The tag of a value and what its builder takes, or `None` if it is of no known kind."""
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
