"""Levels that a stream appends to a schema."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers.frames import TABLES
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fastglm.design.schema import Bases, Categories, Recipe, Schema
from fastglm.inputs.tables import open_table

RECIPE = Recipe(Categories(missing="level", columns=["shop", "town"]), is_stream=True)


def view_of(rows, kind="polars"):
    town, shop = map(list, zip(*rows, strict=True))
    return open_table(TABLES[kind]({"town": town, "x": [2.0] * len(rows), "shop": shop}))


def started(rows, bases=Bases.NONE):
    return RECIPE.schema(RECIPE.learn(view_of(rows), None), bases)


def named(schema, view):
    """The names of the columns in which each row has a 1."""
    design, names = schema.encode(view), schema.design_names()
    return [set(names[row == 1]) for row in design.dense_rows(0, design.n_rows)]


rows = st.lists(st.tuples(st.none() | st.text("ab", max_size=3), st.integers(0, 9)), min_size=1, max_size=5)


@given(
    st.lists(rows, min_size=2, max_size=5),
    st.sampled_from([kind for kind in TABLES if "dictionary" not in kind]),
)
def test_old_columns_keep_their_places_and_users_see_the_levels_in_order(chunks, kind):
    schema = started(chunks[0])
    for k, chunk in enumerate(chunks[1:]):
        before, view = schema, view_of(chunk, kind)
        schema = schema.grown(view)
        assert_array_equal(schema.design_names()[: before.width], before.design_names())
        expected = [{f"town[{'missing' if a is None else a}]", f"shop[{b}]"} for a, b in chunk]
        assert named(schema, view) == expected
        assert schema.grown(view) is schema
        schema = pickle.loads(pickle.dumps(schema)) if k % 2 else Schema.from_document(schema.document(), 9)
        assert named(schema, view) == expected
    whole = started([row for chunk in chunks for row in chunk])
    assert_array_equal(schema.to_user(schema.design_names()), whole.to_user(whole.design_names()))
    assert schema == whole


def test_a_growth_that_is_given_up_leaves_no_trace():
    schema = started([("a", 1)]).grown(view_of([("b", 1)]))
    one, other = schema.grown(view_of([("c", 2)])), schema.grown(view_of([("d", 3)]))
    assert named(one, view_of([("c", 2)])) == [{"town[c]", "shop[2]"}]
    assert list(other.design_names()[schema.width :]) == ["town[d]", "shop[3]"]
    for old in schema, other:
        assert old.event({"town": "c", "x": 0.0, "shop": 1}) is None
        with pytest.raises(ValueError, match="level 'c'"):
            old.encode(view_of([("c", 1)]))


def test_a_base_stays_and_rows_of_weight_zero_bring_nothing():
    view = view_of([("b", 1), ("a", 2), ("z", 3)])
    schema = started([("b", 1)], Bases.ALL).grown(view, np.arange(2))
    assert list(schema.design_names()) == ["x", "town[a]", "shop[2]"]
    assert_array_equal(schema.encode(view, np.arange(2)).dense_rows(0, 3), [[2, 0, 0], [2, 1, 1], [2, 0, 0]])


def test_many_levels_in_ranges_of_rows(rng):
    ids = rng.integers(10**6, size=40_000)
    view = open_table(pd.DataFrame({"town": ids.astype(str), "x": 2.0, "shop": 1}))
    schema = started([("a", 1)]).grown(view)
    names, encoding = schema.design_names(), schema.open(view)
    for start, stop in (0, 40_000), (129, 30_001):
        columns = 1 + encoding.design(start, stop).csr.indices[::2]
        assert list(names[columns]) == [f"town[{k}]" for k in ids[start:stop]]


@pytest.mark.parametrize(("row", "column"), [((5, 1), "town"), (("a", "1"), "shop")])
def test_codes_of_another_type_are_no_new_levels(row, column):
    with pytest.raises(ValueError, match=f"'{column}' held .* but now holds"):
        started([("a", 1)]).grown(view_of([row]))


def test_a_damaged_document_is_refused():
    document = started([("a", 1)]).grown(view_of([("b", 2), ("c", 2)])).document()
    for numbers in [0, 1, 1], [0, 1, 9], [-1, 1, 2], [0, 1]:
        document["terms"][0]["numbers"] = np.array(numbers, np.int32)
        with pytest.raises(ValueError, match=r"grown factor|do not fit"):
            Schema.from_document(document, 9)
