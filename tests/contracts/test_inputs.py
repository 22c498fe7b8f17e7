"""The same data gives the same model, and bad data a clear error, in every batch estimator."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from fuzz.fuzz_sparse import fuzz
from helpers.storages import STORAGES, patchy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastglm as fg

MODELS = [
    fg.GLM(),
    fg.GLM("gamma"),
    fg.LinearRegression(),
    fg.Ridge(),
    fg.LogisticRegression(),
    fg.LogisticRegression(multi_class="ovr"),
    fg.PoissonRegressor(),
    fg.GammaRegressor(),
    fg.TweedieRegressor(),
]


@pytest.fixture(params=MODELS, ids=repr)
def model(request):
    return clone(request.param)


@pytest.fixture
def data(rng):
    X = patchy(rng, 70, 5)
    return X, 1 + np.digitize(X[:, 0] + rng.standard_normal(70), [-0.5, 0.5])


def solution(model):
    return np.r_[np.ravel(model.coef_), model.intercept_]


def response(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


@parametrize_with_checks(MODELS)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_pipeline_and_grid_search(data):
    search = GridSearchCV(make_pipeline(StandardScaler(), fg.Ridge()), {"ridge__alpha": [1, 1e6]}).fit(*data)
    assert search.best_params_ == {"ridge__alpha": 1}


def test_every_storage(model, data):
    X, y = data
    expected = clone(model).fit(X, y)
    for name, storage in STORAGES.items():
        stored = storage(X)
        before = pickle.dumps(stored)
        assert_allclose(solution(model.fit(stored, y)), solution(expected), atol=1e-7, err_msg=name)
        assert_allclose(response(expected, stored), response(expected, X), 1e-12, err_msg=name)
        assert pickle.dumps(stored) == before, name


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, np.longdouble, object])
def test_every_dtype(model, data, dtype):
    X, y = (data[0] > 0.2).astype(float), data[1]
    expected = solution(clone(model).fit(X, y))
    assert_allclose(solution(model.fit(X.astype(dtype), y)), expected, atol=1e-7)
    if dtype not in (np.float16, object):
        assert_allclose(solution(model.fit(sp.csr_array(X.astype(dtype)), y)), expected, atol=1e-7)


def test_weights_are_copies(model, data, rng):
    X, y = data
    counts = rng.integers(0, 4, len(y))
    X[counts == 0] *= 1e30
    expected = solution(clone(model).fit(X.repeat(counts, 0), y.repeat(counts)))
    assert_allclose(solution(model.fit(X, y, counts)), expected, atol=1e-7)
    assert_allclose(
        solution(model.fit(np.r_[X, X], np.r_[y, y], np.r_[0.3 * counts, 0.7 * counts])), expected, atol=1e-7
    )


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_redundant_columns(model, data, storage):
    if "alpha" in model.get_params():
        model.set_params(alpha=0)
    X, y = data
    dummies = np.eye(3)[np.arange(len(y)) % 3]
    redundant = np.column_stack([np.full(len(y), 0.7), X, X[:, 0], dummies, np.zeros(len(y))])
    X = np.column_stack([X, dummies[:, 1:]])
    expected = response(clone(model).fit(X, y), X)
    assert_allclose(response(model.fit(storage(redundant), y), redundant), expected, 1e-5)
    assert abs(model.coef_).max() < 10


def test_one_row(model):
    if isinstance(model, fg.LogisticRegression):
        with pytest.raises(ValueError, match="one class"):
            model.fit([[1, 2]], [3])
    else:
        assert_allclose(model.fit([[1, 2]], [3]).predict([[1, 2], [5, 5]]), 3)


def spoiled(array, place, value):
    array = np.array(array, float)
    array[place] = value
    return array


def broken(X, name, place, value, storage=sp.csr_array):
    X = storage(X)
    getattr(X, name)[place] = value
    return X


BAD_INPUT = [
    ("NaN.* column 2", lambda X, y: (spoiled(X, (9, 2), np.nan), y)),
    ("infinity in column 4", lambda X, y: (sp.csc_array(spoiled(X, (69, 4), -np.inf)), y)),
    ("NaN.* column 2", lambda X, y: (spoiled(X, (0, 2), np.nan), y, np.arange(70))),
    ("too large", lambda X, y: (X * 1e200, y)),
    ("y contains NaN", lambda X, y: (X, spoiled(y, 3, np.nan))),
    ("70 rows and y has 69", lambda X, y: (X, y[1:])),
    ("2D", lambda X, y: (X[:, 0], y)),
    ("0 sample", lambda X, y: (X[:0], y[:0])),
    ("Complex", lambda X, y: (X * 1j, y)),
    ("masked", lambda X, y: (np.ma.masked_less(X, 0), y)),
    ("negative", lambda X, y: (X, y, spoiled(y, 3, -1))),
    ("all weights are zero", lambda X, y: (X, y, 0 * y)),
    ("offset", lambda X, y: (X, y, None, spoiled(y, 3, np.inf))),
    ("index outside", lambda X, y: (broken(X, "indices", 5, 5), y)),
    ("index outside", lambda X, y: (broken(X.astype(int), "indices", 5, -1, sp.csc_array), y)),
    ("indptr", lambda X, y: (broken(X, "indptr", 5, 10**6), y)),
    ("indptr", lambda X, y: (broken(X, "indptr", -1, 10**6, sp.csc_array), y)),
    ("index", lambda X, y: (broken(X, "row", 5, 10**6, sp.coo_array), y)),
]


def test_bad_input_is_named_and_changes_nothing(model, data):
    before = solution(model.fit(*data))
    for cause, spoil in BAD_INPUT:
        with pytest.raises(ValueError, match=cause):
            model.fit(*spoil(*data))
        assert_array_equal(solution(model), before)
    for cause, X in ("NaN.* column 1", [[0, np.nan, 0, 0, 0]]), ("expecting 5", data[0][:, 1:]):
        with pytest.raises(ValueError, match=cause):
            model.predict(X)
    model.coef_ = model.coef_[..., 1:]
    with pytest.raises(ValueError, match="coef_"):
        model.predict(data[0])


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (fg.GLM("normal"), "family"),
        (fg.GLM(link="sqrt"), "link"),
        (fg.GLM(alpha=-1), "alpha"),
        (fg.GLM(alpha=np.nan), "alpha"),
        (fg.GLM(solver="fast"), "solver"),
        (fg.GLM(max_iter=0), "max_iter"),
        (fg.GLM(tol="small"), "tol"),
        (fg.GLM(n_jobs=0), "n_jobs"),
        (fg.GLM(fit_intercept="no"), "fit_intercept"),
        (fg.GLM(categories={}), "categories"),
        (fg.GLM("binomial"), "between 0 and 1"),
        (fg.Ridge([1, 2]), "alpha"),
        (fg.TweedieRegressor(power="1"), "power"),
        (fg.LogisticRegression(1, C=1), "not both"),
        (fg.LogisticRegression(C=0), "C must"),
        (fg.LogisticRegression(class_weight={7: 1}), "class_weight"),
        (fg.LogisticRegression(threshold=0.3), "two classes"),
    ],
)
def test_bad_options(model, cause, data):
    with pytest.raises(ValueError, match=cause):
        model.fit(*data)


def test_damaged_sparse_matrices_never_crash():
    outcomes = fuzz(seconds=0)
    assert min(outcomes["accepted"], outcomes["refused"]) > 20
