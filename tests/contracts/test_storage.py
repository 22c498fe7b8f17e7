"""The same data gives the same model, however it is stored."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from helpers.models import SMOOTH, assert_same, response, solution
from helpers.storages import STORAGES
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("storage", [sp.csc_array, np.matrix, STORAGES["float32"], STORAGES["polars"]])
def test_storage(model, data, storage):
    assert_same(model, data, (storage(data[0]), data[1]))


@pytest.mark.parametrize("model", SMOOTH, ids=repr, indirect=True)
def test_every_storage(model, data):
    X, y = data
    expected = clone(model).fit(X, y)
    for name, storage in STORAGES.items():
        stored = storage(X)
        before = pickle.dumps(stored)
        assert_allclose(solution(model.fit(stored, y)), solution(expected), atol=1e-7, err_msg=name)
        assert_allclose(response(expected, stored), response(expected, X), 1e-12, err_msg=name)
        assert pickle.dumps(stored) == before, name


def test_every_storage_and_dtype_leaves_the_input_as_it_was(model, data):
    X, y = 1.0 * (data[0] > 0), data[1]
    expected = response(clone(model).fit(X, y), X)
    for name, storage in (STORAGES | {"integers": np.int8, "booleans": np.bool_}).items():
        before = pickle.dumps(stored := storage(X))
        assert_allclose(response(model.fit(stored, y), stored), expected, atol=1e-4, err_msg=name)
        assert pickle.dumps(stored) == before, name


@pytest.mark.parametrize("model", SMOOTH, ids=repr, indirect=True)
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, np.longdouble, object])
def test_every_dtype(model, data, dtype):
    X, y = (data[0] > 0.2).astype(float), data[1]
    expected = solution(clone(model).fit(X, y))
    assert_allclose(solution(model.fit(X.astype(dtype), y)), expected, atol=1e-7)
    if dtype not in (np.float16, object):
        assert_allclose(solution(model.fit(sp.csr_array(X.astype(dtype)), y)), expected, atol=1e-7)


def test_float32_far_from_zero_gives_the_answer_of_float64(model, data):
    X, y = np.float32(data[0] + 1e3), data[1]
    assert_allclose(clone(model).fit(X, y).coef_, model.fit(np.float64(X), y).coef_, atol=1e-6)


VECTORS = [
    lambda v: pd.Series(v, index=np.arange(len(v))[::-1]).convert_dtypes(),
    lambda v: pd.Series(v, dtype="category"),
    lambda v: pd.DataFrame({"a": v}),
    lambda v: pl.DataFrame({"a": v}),
    pl.Series,
    pa.array,
]


@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_targets_weights_and_offsets_in_any_container(model, data, rng):
    X, y = data
    vectors = [y, rng.integers(1, 4, 60)] + [rng.random(60) / 4] * (not is_classifier(model))
    for container in VECTORS:
        assert_same(model, (X, *vectors), (X, *map(container, vectors)))
