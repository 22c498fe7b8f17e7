"""Hashed levels, against scikit-learn's MurmurHash3."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from helpers.frames import TABLES
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.utils import murmurhash3_32

import fastglm as fg
from fastglm.design.schema import Hashed, Schema
from fastglm.inputs.tables import open_table

BITS = 10


def by_hand(columns, features):
    def hashes(name, value):
        texts = [
            b"\xff" if x is None else str(x).encode() for x in (value if type(value) is list else [value])
        ]
        return [murmurhash3_32(text, murmurhash3_32(name, 0, True), True) for text in texts]

    X = np.zeros((len(next(iter(columns.values()))), 2**BITS))
    for i, names in product(range(len(X)), features):
        for first, *others in product(*(hashes(name, columns[name][i]) for name in names)):
            for other in others:
                first = murmurhash3_32(other.to_bytes(4, "little"), first, True)
            X[i, first % 2**BITS] += 1
    return X


def encoded(table, features):
    view = open_table(table)
    return Schema(len(view.names), view.names, [Hashed(features, BITS)]).encode(view).csr.toarray()


texts = st.none() | st.text(max_size=30)
integers = st.none() | st.integers(-(2**53) + 1, 2**53 - 1)


@given(st.lists(st.tuples(texts, integers, st.none() | st.lists(texts, max_size=3)), max_size=6))
def test_every_kind_of_table_has_the_published_hash(rows):
    rows = [("a text of over twelve bytes", 7, ["x"]), *rows]
    columns = dict(zip(["site", "user", "wörds"], map(list, zip(*rows, strict=True)), strict=True))
    features = [("site",), ("user",), ("wörds",), ("site", "user"), ("wörds", "site", "wörds")]
    expected = by_hand(columns, features)
    for kind, make in TABLES.items():
        assert_array_equal(encoded(make(columns), features), expected, kind)


def test_long_columns_on_every_build(rng, kernels):
    columns = {"site": ["s" * int(k % 40) + str(k) for k in rng.integers(999, size=700)]}
    columns["tags"] = [rng.integers(9, size=k).tolist() for k in rng.integers(4, size=700)]
    features = [("site",), ("tags",), ("site", "site")]
    for kind in "polars in pieces", "arrow in pieces":
        assert_array_equal(encoded(TABLES[kind](columns), features), by_hand(columns, features))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_of_every_size_are_their_digits(dtype):
    ids = [int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), 0, 10]
    array, expected = np.array(ids, dtype), by_hand({"id": ids}, [("id",)])
    tables = [make({"id": array}) for make in (pd.DataFrame, pl.DataFrame, pa.table)]
    for table in *tables, tables[0].astype("category"), [{"id": k} for k in ids]:
        assert_array_equal(encoded(table, [("id",)]), expected)


@pytest.fixture
def log(rng):
    return {
        "hour": rng.normal(size=300).tolist(),
        "site": rng.choice(np.array(["a", "1.5", "", None]), 300).tolist(),
        "user": rng.integers(40, size=300).tolist(),
        "words": [rng.choice(["x", "y", "z"], k).tolist() for k in rng.integers(4, size=300)],
    }


@pytest.mark.parametrize(
    "model", [fg.Ridge, fg.LogisticRegression, lambda **options: fg.Lasso(0.003, **options)]
)
def test_a_fit_equals_that_of_the_hashed_matrix(rng, log, model, tmp_path):
    y, frame = rng.integers(2, size=300), pl.DataFrame(log)
    X = sp.csr_array(np.c_[log["hour"], by_hand(log, [("site",), ("user",), ("words",)])])
    expected = model(tol=1e-14).fit(X, y)
    hashing = model(tol=1e-14, categories=fg.Categories(hash_bits=BITS, columns=["user"]))
    assert_allclose(hashing.fit(frame, y).coef_, expected.coef_, atol=1e-5)
    hashing.fit_batches(lambda: [(frame[:100], y[:100]), (frame[100:], y[100:])]).save(tmp_path / "model")
    for copy in fg.load(tmp_path / "model"), pickle.loads(pickle.dumps(hashing)):
        assert_allclose(copy.predict(pd.DataFrame(log)), expected.predict(X), atol=1e-4)
    assert list(hashing.coef_names_[:2]) == ["hour", "hashed[0]"]


def test_what_cannot_be_hashed_is_named(log):
    y = np.arange(300)
    with pytest.raises(ValueError, match=r"'words' holds lists.*hash_bits"):
        fg.Ridge().fit(pl.DataFrame(log).drop("site"), y)
    model = fg.Ridge(categories=fg.Categories(hash_bits=4)).fit(pl.DataFrame(log), y)
    for site in 1.5, 2.0**60:
        with pytest.raises(ValueError, match="'site' is hashed"):
            model.predict(pl.DataFrame(log | {"site": [site] * 300}))
    for options in (
        {"hash_bits": 0},
        {"hash_bits": 31},
        {"hash_bits": 4, "base": {"a": 1}},
        {"columns": "user"},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            fg.Categories(**options)


@pytest.mark.parametrize("model", [fg.Ridge(), fg.LogisticRegression(warm_start=True)], ids=str)
def test_a_fit_leaves_out_the_empty_columns(rng, model):
    frame = pl.DataFrame({"x": rng.normal(size=6000), "site": rng.integers(50, size=6000).astype(str)})
    y = rng.integers(3, size=6000)
    expected = clone(model).set_params(tol=1e-14).fit(frame, y).coef_
    model = clone(model).set_params(tol=1e-14, categories=fg.Categories(hash_bits=17))
    halves = [(frame[:3000], y[:3000]), (frame[3000:], y[3000:])]
    for coef in model.fit_batches(lambda: halves).coef_, model.fit(frame, y).coef_:
        for own, named in zip(np.atleast_2d(coef), np.atleast_2d(expected), strict=True):
            assert_allclose(np.sort(own[own != 0]), np.sort(named), atol=1e-5)
