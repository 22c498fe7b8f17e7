"""The records that a document may hold, and what must be true of them before a kernel sees them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastglm import families
from fastglm.design.schema import Categories, Schema
from fastglm.families import Loss
from fastglm.inference.covariance import Uncertainty
from fastglm.inference.fitted import Fitted
from fastglm.inference.gaps import Gaps
from fastglm.inference.information import Freedom
from fastglm.model import FittedModel, Optimum
from fastglm.penalties import Bounds, ElasticNetPenalty, GroupLasso, Lp, Regularizer
from fastglm.penalties.base import Penalty
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers.least_squares.incremental import Solved, SufficientStats
from fastglm.solvers.sgd.state import Rule, State

MODEL_KEYS = "family", "link", "penalty", "classes", "absent", "fit_intercept", "has_offset", "optimum"


@dataclass(frozen=True, eq=False, repr=False)
class Unsaved:
    """Stands for a parameter that a file could not hold, such as a function. `fit` refuses it."""

    parameter: str
    kind: str

    def __repr__(self) -> str:
        return f"<a {self.kind} that was not saved: set {self.parameter} again>"


def is_array(array: Any, ndim: int, dtype: type = np.float64) -> bool:
    return isinstance(array, np.ndarray) and array.ndim == ndim and array.dtype == dtype


def _are_sound_sums(sums: SufficientStats, most: int) -> bool:
    are_arrays = is_array(sums.root, 2) and is_array(sums.mean, 1)
    return are_arrays and sums.mean.shape == sums.root.shape[1:] and sums.weight > 0


def _is_sound_optimum(optimum: Optimum, most: int) -> bool:
    root = optimum.slope_root
    return root is None or (is_array(root, 2) and len(set(root.shape)) == 1 and isinstance(optimum.rank, int))


def _is_sound_factor(solved: Solved, most: int) -> bool:
    vectors, matrices = (solved.centre, solved.intercept), (solved.upper, solved.coef)
    if not (all(is_array(v, 1) for v in vectors) and all(is_array(m, 2) for m in matrices)):
        return False
    p, n_targets = map(len, vectors)
    return solved.upper.shape == (1 + p, 1 + p) and solved.coef.shape == (p, n_targets) and solved.weight > 0


def _are_sound_bounds(bounds: Bounds, most: int) -> bool:
    return all(isinstance(limit, float) or is_array(limit, 1) for limit in (bounds.lower, bounds.upper))


def _is_sound_quadratic(quadratic: Quadratic, most: int) -> bool:
    return is_array(quadratic.strengths, 1) and all(
        is_array(groups, 1, np.int64) and is_array(matrix, 2) and matrix.shape == groups.shape * 2
        for groups, matrix in quadratic.blocks
    )


def _is_sound_regularizer(own: Regularizer, most: int) -> bool:
    are_vectors = all(each is None or is_array(each, 1) for each in (own.factors, own.scales))
    are_parts = isinstance(own.bounds, Bounds | None) and isinstance(own.fixed, Quadratic | None)
    return are_vectors and are_parts and isinstance(own.penalty, Penalty)


def _is_sound_softmax(family: families.Softmax, most: int) -> bool:
    return type(family.n_classes) is int and 0 < family.n_classes <= most


class Record(NamedTuple):
    kind: type
    fields: str  # the names in the format, which stay when the class changes
    is_sound: Callable[[Any, int], bool] | None = None  # hears the largest count that the file can justify


RECORDS = {
    "Binomial": Record(families.Binomial, ""),
    "Huber": Record(families.Huber, "delta"),
    "NegativeBinomial": Record(families.NegativeBinomial, "theta"),
    "Softmax": Record(families.Softmax, "n_classes", _is_sound_softmax),
    "Tweedie": Record(families.Tweedie, "power"),
    "Lp": Record(Lp, "p"),
    "ElasticNetPenalty": Record(ElasticNetPenalty, "l1_ratio"),
    "GroupLasso": Record(GroupLasso, "groups"),
    "Bounds": Record(Bounds, "lower upper", _are_sound_bounds),
    "Quadratic": Record(Quadratic, "strengths blocks", _is_sound_quadratic),
    "Regularizer": Record(Regularizer, "alpha penalty factors bounds scales fixed", _is_sound_regularizer),
    "Categories": Record(Categories, "base missing unseen hash_bits columns"),
    "Schema": Record(Schema, "count names labels offset response terms categories"),
    "Optimum": Record(
        Optimum,
        "total_weight converged separating tol class_weight alphas estimates_shape slope_root rank",
        _is_sound_optimum,
    ),
    "Sums": Record(SufficientStats, "n_rows weight mean root", _are_sound_sums),
    "Solved": Record(Solved, "n_rows weight centre upper coef intercept", _is_sound_factor),
    "SGDRule": Record(
        Rule, "loss shape has_classes has_intercept adaptive l1 l2 eta0 power_t average_from half_life"
    ),
    "SGDState": Record(State, "rule n_columns counters intercepts head room columns records"),
    "Unsaved": Record(Unsaved, "parameter kind"),
    # The parts of a pickled Summary.
    "Uncertainty": Record(Uncertainty, "fitted root null gaps typical df n_groups"),
    "Fitted": Record(Fitted, "loss coef intercept quadratic fit_intercept centre precision_weights held"),
    "Loss": Record(families.Loss, "family link"),
    "Gaps": Record(Gaps, "whole unmeasured"),
    "Freedom": Record(Freedom, "size effective for_tests"),
}
TAGS = {record.kind: tag for tag, record in RECORDS.items()}


def take_apart(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The tag and the fields of a value, if it is a record."""
    if (tag := TAGS.get(type(value))) is None:
        return None
    if type(value) in (Schema, State):
        return tag, value.document()
    return tag, {name: getattr(value, name) for name in RECORDS[tag].fields.split()}


def build(tag: str, fields: dict[str, Any], most: int = sys.maxsize) -> Any:
    """The record, if it has exactly its fields and they hold together."""
    kind, names, is_sound = RECORDS[tag]
    if fields.keys() != set(names.split()):
        raise ValueError(f"a {tag} must have the fields {names.split()}")
    if kind is Schema:
        return Schema.from_document(fields, most)
    record = State.from_document(fields) if kind is State else kind(**fields)
    if is_sound and not is_sound(record, most):
        raise ValueError(f"the parts of a {tag} do not fit together")
    return record


def to_plain(value: Any) -> Any:
    """The value with each record or dict as `{tag: fields}`, so that a pickle names no private class."""
    if type(value) is list:
        return [to_plain(item) for item in value] if _nests(value) else value
    found = ("dict", value) if type(value) is dict else take_apart(value)
    return {found[0]: {name: to_plain(part) for name, part in found[1].items()}} if found else value


def from_plain(node: Any) -> Any:
    if type(node) is list:
        return [from_plain(item) for item in node] if _nests(node) else node
    if type(node) is not dict:
        return node
    ((tag, content),) = node.items()
    fields = {name: from_plain(part) for name, part in content.items()}
    return fields if tag == "dict" else build(tag, fields)


def _nests(items: list[Any]) -> bool:
    return any(kind in (list, dict) or kind in TAGS for kind in set(map(type, items)))


def keys_of(model: FittedModel) -> dict[str, Any]:
    """The keys of a document that describe a fitted record. Its weights are in the state, as `coef_` is."""
    return {"columns": model.schema} | {key: getattr(model, key) for key in MODEL_KEYS}


def model_of(name: str, keys: dict[str, Any], coef: Any, intercept: Any) -> FittedModel:
    """The inverse of `keys_of`. All the keys must be there."""
    Loss.named(keys["family"], keys["link"])
    if not (isinstance(keys["columns"], Schema) and isinstance(keys["optimum"], Optimum)):
        raise ValueError("columns and optimum must be records of those kinds")
    own = {key: keys[key] for key in MODEL_KEYS}
    return FittedModel(name, keys["columns"], coef=coef, intercept=intercept, **own)
