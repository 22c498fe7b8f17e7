"""The design matrix of a table, put together from what its terms give."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastglm._kernels import kernels
from fastglm._threads import for_rows
from fastglm._typing import Array
from fastglm.design.factored import Factored
from fastglm.design.matrix import Design
from fastglm.design.schema.terms import Entries, Term
from fastglm.design.schema.view import FrameView


def assemble(terms: list[Term], view: FrameView, rows: Array | None) -> Design:
    dense = [column for term in terms if term.is_dense for column in term.encode(view, rows)]
    slots, bases, width = [], [], 0
    for term in terms:
        if not term.is_dense and (own := term.encode(view, rows)):
            count = term.width if own[0].basis is None else own[0].basis.shape[0]
            slots += [_placed(entries, width, count) for entries in own]
            bases.append(count if own[0].basis is None else own[0].basis)
            width += count
    sparse = _sparse(slots, view.n_rows, width) if slots else None
    return Factored.of(Design(dense or np.empty((view.n_rows, 0)), sparse), bases)


def _placed(entries: Entries, first: int, width: int) -> Entries:
    """The entries as the kernel takes them, with columns that count from the first sparse one."""
    table = entries.table
    if not -width <= table.min() <= table.max() < width:
        raise ValueError("A term has made a column that it does not have.")
    values, scales = (None if v is None else np.ascontiguousarray(v, np.float64) for v in entries[2:4])
    table = np.where(table < 0, table - first, table + first).astype(np.int32)
    return Entries(np.ascontiguousarray(entries.codes), table, values, scales)


def _sparse(slots: list[Entries], n_rows: int, width: int) -> Any:
    """The CSR matrix with one entry a row for each slot."""
    are_ones = all(slot.values is None and slot.scales is None for slot in slots)
    shape = n_rows, len(slots)
    indices, values = np.empty(shape, np.int32), np.empty(shape, np.float32 if are_ones else np.float64)
    for_rows(partial(kernels.write_entries, slots, indices, values), *shape)
    starts = np.arange(0, indices.size + 1, len(slots), dtype=np.int32 if indices.size < 2**31 else np.int64)
    return sp.csr_array((values.ravel(), indices.ravel(), starts), shape=(n_rows, width))
