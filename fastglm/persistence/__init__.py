"""Models as documents of plain data, for files and for pickles. docs/saving.md describes the format."""

import inspect
import os
from dataclasses import fields
from functools import cached_property
from typing import Any

from fastglm._about import __version__
from fastglm._typing import Array
from fastglm.exceptions import warn
from fastglm.persistence import container, format_1
from fastglm.persistence.container import VERSION
from fastglm.persistence.records import Unsaved, from_plain, to_plain
from fastglm.persistence.values import Reader, UnsavableError, Writer

Path = str | os.PathLike[str]
Document = dict[str, Any]  # "parameters", "state" and "model", each of which maps names to values

WEIGHTS = {"coef_", "intercept_"}  # which are in the state, and properties of the class
MALFORMED = ArithmeticError, AttributeError, LookupError, MemoryError, RecursionError, TypeError, ValueError
_public: dict[str, type] = {}


def register(public: dict[str, Any]) -> None:
    """Let files and pickles know the public classes as `fastglm.Name`, wherever they are defined."""
    _public.update({name: kind for name, kind in public.items() if isinstance(kind, type)})
    for kind in _public.values():
        methods: list[Any] = [member for member in vars(kind).values() if inspect.isfunction(member)]
        for own in [kind, *methods]:
            if own.__qualname__.partition(".")[0] == kind.__name__:
                own.__module__ = "fastglm"
    for name in format_1.RESULTS:
        _public[name].__getstate__, _public[name].__setstate__ = _get_result, _set_result  # type: ignore[method-assign,assignment,attr-defined]
    format_1.supply_old_names(_public)


def _describe(model: Any) -> Document:
    state = dict(vars(model))
    parameters = {field.name: state.pop(field.name) for field in fields(model) if field.name in state}
    keys = model._dump(state) if model.__sklearn_is_fitted__() else None
    return {"parameters": parameters, "state": state, "model": keys}


def _fill(model: Any, document: Document) -> None:
    """The inverse of `_describe`. A parameter that the document lacks has its default."""
    state = dict(document["state"])
    vars(model).update({field.name: field.default for field in fields(model) if field.init})
    vars(model).update(document["parameters"])
    if document["model"] is not None:
        model._restore(document["model"], state)
    vars(model).update(state)


def get_state(self: Any) -> dict[str, Any]:
    """What a pickle holds: the document of a file, with parameters and attributes of any type."""
    document = _describe(self)
    return document | {"format": VERSION, "fastglm": __version__, "model": to_plain(document["model"])}


def set_state(self: Any, state: dict[str, Any]) -> None:
    if _format_of(state) == 1:
        _fill(self, format_1.upgrade(type(self), state))
    else:
        _fill(self, state | {"model": from_plain(state["model"])})


def _get_result(self: Any) -> dict[str, Any]:
    """What a pickle holds of a path or a summary."""
    own = {field.name: getattr(self, field.name) for field in fields(self)}
    return {"format": VERSION, "fastglm": __version__, "fields": to_plain(own)}


def _set_result(self: Any, state: dict[str, Any]) -> None:
    upgrade = format_1.RESULTS[type(self).__name__]
    self.__init__(**(upgrade(state) if _format_of(state) == 1 else from_plain(state["fields"])))


def _format_of(state: dict[str, Any]) -> int:
    version = state["format"] if {"format", "fastglm"} <= state.keys() else 1
    container.refuse_newer(version)
    return version


def save(self: Any, path: Path) -> None:
    """Write the parameters and all that was learned to one file at exactly `path`, for `fastglm.load`.

    The file holds arrays and JSON, and no pickle. An old file stays whole until the new one is.
    """
    name = type(self).__name__
    if _public.get(name) is not type(self):
        raise ValueError(f"{name} is a subclass that load could not rebuild without running code. Pickle it.")
    document, writer, left_out = _describe(self), Writer(), []
    if document["state"].pop("_metadata_request", None) is not None:  # scikit-learn's routing
        left_out.append("metadata requests")
    for key, value in document["parameters"].items():
        n_arrays = len(writer.arrays)
        try:
            document["parameters"][key] = writer.encode(value)
        except UnsavableError:
            del writer.arrays[n_arrays:]
            document["parameters"][key] = writer.encode(Unsaved(key, type(value).__name__))
            left_out.append(key)
    for part in document["state"], document["model"] or {}:
        for key, value in part.items():
            try:
                part[key] = writer.encode(value)
            except UnsavableError as error:
                raise ValueError(f"The model's {key} cannot be saved: {error}") from None
    document = {"fastglm": __version__, "estimator": name} | document
    _rebuild(VERSION, document, writer.arrays)  # a file that would not load must not replace one
    if left_out:
        warn(
            f"A file holds no code, so it is saved without {' and '.join(left_out)}. The loaded model "
            "predicts as this one does; set that again before you fit it."
        )
    container.write(path, document, writer.arrays)


def load(path: Path) -> Any:
    """The estimator that `save` wrote to `path`.

    Loading runs no code from the file. One that is cut, damaged, foreign or of a newer format raises
    `ValueError`.
    """
    try:
        return _rebuild(*container.read(path))
    except ValueError as error:
        raise ValueError(f"Cannot load {os.fspath(path)!r}: {error}") from None


def _is_fixed(kind: type, key: str) -> bool:
    """Whether the class has this attribute, and not as a public one that it works out once."""
    return hasattr(kind, key) and not (key.endswith("_") and isinstance(getattr(kind, key), cached_property))


def _rebuild(version: int, stored: Any, arrays: list[Array]) -> Any:
    reader = format_1.Reader(arrays) if version == 1 else Reader(arrays)
    try:
        kind: Any = _public.get(stored["estimator"])
        if not hasattr(kind, "_restore"):
            raise ValueError(f"this version has no estimator {stored['estimator']!r:.60}")
        parameters, state = reader.decode_each(stored["parameters"]), reader.decode_each(stored["state"])
        model = kind(**parameters)
        if version == 1:
            document = format_1.upgrade(kind, state | parameters, reader.most)
        else:
            keys = None if stored["model"] is None else reader.decode_each(stored["model"])
            document = {"parameters": parameters, "state": state, "model": keys}
        for key in document["state"].keys() - WEIGHTS:
            if key in parameters or _is_fixed(kind, key):
                raise ValueError(f"it would replace {kind.__name__}.{key}")
        _fill(model, document)
    except MALFORMED as error:
        raise ValueError(
            f"its contents are no valid model ({type(error).__name__}: {error!s:.200})."
        ) from None
    return model
