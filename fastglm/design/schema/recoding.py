"""Sums of squares move from one schema to another when levels are added, or a base is chosen."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.schema.categorical import Categorical
from fastglm.design.schema.schema import Schema
from fastglm.design.schema.terms import Columnwise


def is_recodable(schema: Schema) -> bool:
    """Whether the columns mean the same whatever other rows may come, as a spline's do not."""
    return all(isinstance(term, Columnwise | Categorical) for term in schema.terms)


def recoding(old: Schema, new: Schema, n_targets: int) -> tuple[Any, Array]:
    """The sparse M and the vector c for which [X y] in the new columns is [X y] @ M + c in the old."""
    by_name = bool(old.names and new.names)

    def columns(schema: Schema) -> dict[tuple[Any, ...], int]:
        found: dict[tuple[Any, ...], int] = {(None, k): schema.width + k for k in range(n_targets)}
        for term, place in zip(schema.terms, schema.places, strict=True):
            labels = [key if by_name else schema.position(key) for key in term.inputs]
            if isinstance(term, Categorical):
                meanings = [(*labels, level) for level in term.levels]
            elif term.is_columnwise:
                meanings = [(label, type(term)) for label in labels]
            else:  # it is settled, and stays as it is
                meanings = [(term.label, k) for k in range(term.width)]
            found |= zip(meanings, place, strict=True)
        return found

    sources, targets = columns(old), columns(new)
    entries = [(1.0, i, targets[key]) for key, i in sources.items() if key in targets]
    constant = np.zeros(len(targets))
    for factor in old.factors:  # a base level is one less the other levels
        label = factor.column if by_name else old.position(factor.column)
        if factor.base and (label, *factor.base) not in sources and (label, *factor.base) in targets:
            constant[j := targets[label, *factor.base]] = 1
            entries += [(-1.0, sources[label, level], j) for level in factor.levels]
    values, *places = zip(*entries, strict=True)
    return sp.csr_array((values, places), shape=(len(sources), len(targets))), constant
