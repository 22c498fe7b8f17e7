"""Models in files that hold data alone. docs/saving.md describes the format."""

import os
from dataclasses import fields
from functools import cache, cached_property
from typing import Any

import fastglm
from fastglm._typing import Array
from fastglm.estimators.base import Estimator
from fastglm.exceptions import warn
from fastglm.persistence import container
from fastglm.persistence.records import Unsaved
from fastglm.persistence.values import Reader, UnsavableError, Writer

Path = str | os.PathLike[str]


@cache
def _estimators() -> dict[str, type[Estimator]]:
    public = {name: getattr(fastglm, name) for name in fastglm.__all__}
    return {
        name: kind for name, kind in public.items() if isinstance(kind, type) and issubclass(kind, Estimator)
    }


def save(model: Estimator, path: Path) -> None:
    """See `Estimator.save`."""
    name = type(model).__name__
    if _estimators().get(name) is not type(model):
        raise ValueError(f"{name} is a subclass that load could not rebuild without running code. Pickle it.")
    given = {field.name: getattr(model, field.name) for field in fields(model)}  # type: ignore[arg-type]
    writer, left_out, parameters, state = Writer(), [], {}, {}
    for key, value in given.items():
        try:
            parameters[key] = writer.encode_or_undo(value)
        except UnsavableError:
            parameters[key] = writer.encode(Unsaved(key, type(value).__name__))
            left_out.append(key)
    writer.refer_to(given, left_out)
    for key, value in vars(model).items():
        if key == "_metadata_request":  # scikit-learn's routing
            left_out.append("metadata requests")
        elif key not in given:
            try:
                state[key] = writer.encode_attribute(value)
            except UnsavableError as error:
                raise ValueError(f"The attribute {key} cannot be saved: {error}") from None
    document = {"fastglm": fastglm.__version__, "estimator": name, "parameters": parameters, "state": state}
    _rebuild(document, writer.arrays)  # a file that would not load must not replace one that does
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


def _rebuild(document: Any, arrays: list[Array]) -> Estimator:
    reader = Reader(arrays)
    try:
        if (kind := _estimators().get(document["estimator"])) is None:
            raise ValueError(f"this version has no estimator {document['estimator']!r:.60}")
        reader.parameters = {key: reader.decode(value) for key, value in document["parameters"].items()}
        model = kind(**reader.parameters)
        for key, value in document["state"].items():
            is_fixed = hasattr(kind, key) and not isinstance(getattr(kind, key), cached_property)
            if key in vars(model) or is_fixed:
                raise ValueError(f"it would replace {kind.__name__}.{key}")
            setattr(model, key, reader.decode_attribute(value))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(
            f"its contents are no valid model ({type(error).__name__}: {error!s:.200})."
        ) from None
    return model
