"""Text that is not a factor gets a message, and factors get none."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers.frames import TABLES
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastglm as fg
from fastglm.design.schema.columns import read_column

pytestmark = pytest.mark.filterwarnings("error")

DAYS = pd.date_range("2024-01-01", periods=30, freq="25h")
FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y %H:%M", "%d %B %Y", "%b %d, %Y", "%Y-%m-%dT%H:%M:%SZ", "%H:%M"]
DOUBTFUL = [(list(DAYS.strftime(form)) * 5, "dates or times") for form in FORMATS]
DOUBTFUL += [
    ([form.format(k) for k in range(30)] * 5, "a unit") for form in ("{}.5 kg", "{}cm", "{} m2", "EUR {}")
]
DOUBTFUL += [([f"C{k:04}" for k in range(150)], "an ID"), ([str(10**6 + k) for k in range(150)], "an ID")]
DOUBTFUL += [(["yes", "no", twin] * 50, "differ only") for twin in ("Yes", " YES", "no\xa0")]
DOUBTFUL += [(["7", "007", "8"] * 50, "differ only"), (["\xe9", "e\u0301", "a"] * 50, "differ only")]
DOUBTFUL += [([*map(str, range(29)), "12A"] * 5, "numbers as text")]


@pytest.mark.parametrize(("values", "cause"), DOUBTFUL, ids=lambda x: x if isinstance(x, str) else x[-1])
def test_doubtful_text_is_named_unless_the_user_chose_it(values, cause):
    frame, y = pd.DataFrame({"odd": values}), np.arange(150)
    halves = [(frame[:70], y[:70]), (frame[70:], y[70:])]
    for call in lambda: fg.Ridge().fit(frame, y), lambda: fg.Ridge().fit_batches(lambda: halves):
        with pytest.warns(UserWarning, match=f"'odd'.*{cause}") as caught:
            call()
        assert len(caught) == 1
    fg.Ridge().fit(frame.astype("category"), y)
    fg.Ridge(categories=fg.Categories(columns=["odd"])).fit(frame, y)


@pytest.mark.parametrize(
    "levels",
    [
        ["10 mg", "20 mg", "40 mg"],
        ["2020-01-01", "2021-01-01"],
        [f"{k}-{k + 4}" for k in range(0, 100, 5)],
        [f"{k}{row}" for k in range(1, 9) for row in "ABCDEF"],
        [f"worker {k}" for k in range(3000)],
        [str(k) for k in range(10_000, 10_100)],
    ],
    ids=lambda levels: levels[0],
)
def test_a_factor_gets_no_message(levels):
    assert len(fg.Ridge().fit(pl.DataFrame({"f": levels * 2}), np.arange(2 * len(levels))).coef_) == len(
        levels
    )


def test_labels_typed_in_two_ways(rng):
    with pytest.warns(UserWarning, match="labels 'Yes' and 'yes' differ only in case"):
        fg.LogisticRegression().fit(rng.normal(size=(30, 1)), ["yes", "no", "Yes"] * 10)


@pytest.mark.parametrize("unseen", ["error", "zero"])
@pytest.mark.parametrize("kind", TABLES)
def test_codes_that_change_type(kind, unseen):
    model = fg.Ridge(categories=fg.Categories(unseen=unseen, columns=["zip"]))
    for then, now in (
        (["10", "20"], [10, 20]),
        ([10, 20], ["10", "20"]),
        (["10", "20"], [10.0]),
        ([10, 20], ["10"]),
    ):
        with pytest.raises(ValueError, match=r"'zip' held (text|int) in training, but now holds"):
            model.fit(TABLES[kind]({"zip": then}), [1, 2]).predict(TABLES[kind]({"zip": now}))
    assert_allclose(model.predict(TABLES[kind]({"zip": [10.0, 20.0]})), [1.25, 1.75])


@pytest.mark.parametrize("kind", TABLES)
def test_a_column_with_no_known_level_is_named(kind):
    options = fg.Categories(unseen="zero", missing="level")
    model = fg.Ridge(categories=options).fit(pd.DataFrame({"town": ["a", "b", None]}), [1, 2, 4])
    with pytest.warns(UserWarning, match="'town' has only levels that training did not have"):
        model.predict(TABLES[kind]({"town": ["A", "B", None]}))
    for towns in ["A"], ["A", "b"]:
        assert model.predict(TABLES[kind]({"town": towns}))[0] == model.intercept_


def test_a_level_named_missing():
    frame = pd.DataFrame({"why": ["missing", None, "late"] * 2})
    model = fg.Ridge(categories=fg.Categories(missing="level")).fit(frame, [1, 2, 3] * 2)
    assert list(model.coef_names_) == ["why[late]", "why[missing]", "why[<missing>]"]


@given(
    st.lists(st.none() | st.text(max_size=20), min_size=1, max_size=300), st.sampled_from(list(TABLES)[:-1])
)
def test_text_is_read_as_python_reads_it(values, kind):
    levels, codes = read_column("a", TABLES[kind]({"a": ["first", *values]})["a"]).factorized
    assert [levels[code] for code in codes[1:]] == values
    assert len(set(levels)) == len(levels)


def damaged_columns():
    def buffer(*numbers):
        return pa.py_buffer(np.array(numbers, np.int32))

    text, indices = pa.py_buffer(b"x" * 20), pa.array([0, 9])
    yield pa.Array.from_buffers(pa.string(), 2, [None, buffer(0, 10**9, 2), text])
    yield pa.Array.from_buffers(pa.string(), 2, [None, buffer(0, -5, 2), text])
    for view in (15, 0, 1, 0), (15, 0, 0, 6), (15, 0, 0, -1), (-1, 0, 0, 0):
        yield pa.Array.from_buffers(pa.string_view(), 2, [None, buffer(*view * 2), text])
    yield (coded := pa.DictionaryArray.from_arrays(indices, pa.array(["a"]), safe=False))
    yield pa.ListArray.from_arrays([0, 1, 2], coded)
    yield pa.Array.from_buffers(pa.list_(pa.int64()), 2, [None, buffer(0, 99, 2)], children=[indices])


@pytest.mark.parametrize("k", range(9))
def test_a_damaged_arrow_column_is_refused(k):
    table = pa.Table.from_batches([pa.record_batch([list(damaged_columns())[k]], ["a"])])
    with pytest.raises(ValueError, match="damaged"):
        fg.Ridge(categories=fg.Categories(hash_bits=4)).fit(table, [1, 2])


def test_a_spelled_blank_among_numbers_is_named():
    with pytest.raises(ValueError, match="numbers as text, and also 'N/A'"):
        fg.Ridge().fit(pd.DataFrame({"price": ["1033.87", "N/A", "2.5"]}), [1, 2, 3])


def test_a_closing_full_stop_makes_a_twin():
    with pytest.warns(UserWarning, match=r"'North' and 'North\.' differ only in how they are typed"):
        fg.Ridge().fit(pd.DataFrame({"region": ["North", "North.", "South"]}), [1, 2, 3])
