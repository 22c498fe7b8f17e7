"""Integers as the levels of a factor, whether they lie close together or far apart."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastglm.design.schema.columns import read_column

OFFSETS = st.lists(st.none() | st.integers(0, 12), min_size=1, max_size=30)


@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [
        ("Int8", -128, 21),
        ("UInt16", 65_523, 1),
        ("Int32", -(2**31), 1),
        ("Int64", 1990, 1),
        ("Int64", -(10**9), 10**9),
        ("Int64", 2**53 - 6, 1),
        ("UInt64", 2**63 - 6, 1),
    ],
)
@given(offsets=OFFSETS)
def test_they_are_ranked(dtype, low, step, offsets):
    values = [None if k is None else low + step * k for k in offsets]
    levels, codes = read_column("id", pd.Series(values, dtype=dtype)).factorized
    assert levels == [*sorted(set(values) - {None}), None]
    assert [levels[code] for code in codes] == values


def test_a_dictionary_of_integers_keeps_its_own_order():
    column = read_column("id", pa.chunked_array([pa.DictionaryArray.from_arrays([0, 1, 2, 1], [7, 5, 6])]))
    assert column.declared == [7, 5, 6]
    assert np.array_equal(column.factorized[1], [0, 1, 2, 1])
