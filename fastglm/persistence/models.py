"""The keys of a document that describe a fitted record. Its weights are in the state, as `coef_` is."""

from typing import Any

from fastglm.design.schema import Schema
from fastglm.families import Loss
from fastglm.model import FittedModel, Optimum

SAME_NAMES = "family", "link", "penalty", "classes", "absent", "fit_intercept", "has_offset", "optimum"
FIELDS = {"columns": "schema"} | {name: name for name in SAME_NAMES}  # by key


def keys_of(model: FittedModel) -> dict[str, Any]:
    return {key: getattr(model, field) for key, field in FIELDS.items()}


def fields_of(keys: dict[str, Any]) -> dict[str, Any]:
    """The fields of the record, all of which must be there."""
    Loss.named(keys["family"], keys["link"])
    if not (isinstance(keys["columns"], Schema) and isinstance(keys["optimum"], Optimum)):
        raise ValueError("columns and optimum must be records of those kinds")
    return {field: keys[key] for key, field in FIELDS.items()}
