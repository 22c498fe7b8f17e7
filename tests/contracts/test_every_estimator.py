"""What holds for one estimator holds for all: units, storages, degenerate data, levels and failures."""

import multiprocessing
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from contracts.test_cases import MODELS, response
from contracts.test_inputs import BAD_INPUT
from contracts.test_resources import peak_bytes
from helpers.storages import STORAGES, patchy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

import fastglm as fg

ALL = [
    *MODELS,
    fg.LinearRegression(),
    fg.ElasticNet(0.01),
    fg.GammaRegressor(0.01),
    fg.LassoCV(alphas=4, cv=3),
]


@pytest.fixture(params=ALL, ids=repr)
def model(request):
    return clone(request.param)


@pytest.fixture
def data(rng):
    X = patchy(rng, 60, 5)
    return X, 1 + np.digitize(X[:, 0] + rng.standard_normal(60), [-0.5, 0.5])


def fit(model, X, y, weights=None, offset=None):
    return model.fit(X, y, sample_weight=weights, offset=offset)


def test_every_storage_and_dtype_leaves_the_input_as_it_was(model, data):
    X, y = 1.0 * (data[0] > 0), data[1]
    expected = response(clone(model).fit(X, y), X)
    for name, storage in (STORAGES | {"integers": np.int8, "booleans": np.bool_}).items():
        before = pickle.dumps(stored := storage(X))
        assert_allclose(response(model.fit(stored, y), stored), expected, atol=1e-4, err_msg=name)
        assert pickle.dumps(stored) == before, name


def test_float32_far_from_zero_gives_the_answer_of_float64(model, data):
    X, y = np.float32(data[0] + 1e3), data[1]
    assert_allclose(clone(model).fit(X, y).coef_, model.fit(np.float64(X), y).coef_, atol=1e-6)


@pytest.mark.parametrize("size", [3500, 1e7, 1e100])
def test_a_large_column_is_fitted_and_hides_no_other(model, rng, size):
    X = rng.random((600, 2))
    y = 1 + (4 * X.sum(axis=1) + rng.logistic(size=600) / 2 > 4)
    fitted = response(model.fit(X * [size, 1], y), X * [size, 1]).reshape(600, -1)[:, -1]
    assert np.corrcoef(fitted, X[:, 0])[0, 1] > 0.5
    if "CV" not in repr(model) and not isinstance(model, fg.BayesianRidge):  # the penalty follows that column
        assert np.corrcoef(fitted, X[:, 1])[0, 1] > 0.5


@pytest.mark.parametrize("model", [m for m in ALL if not {"cv", "loss"} & set(m.get_params())], ids=repr)
def test_a_weight_is_copies_and_may_be_split(model, data, rng):
    (X, y), counts, model = data, rng.integers(0, 4, 60), clone(model)
    expected = response(model.fit(X.repeat(counts, 0), y.repeat(counts)), X)
    assert_allclose(response(model.fit(X, y, counts), X), expected, atol=1e-5)
    model.fit(np.r_[X, X], np.r_[y, y], np.r_[0.3 * counts, 0.7 * counts])
    assert_allclose(response(model, X), expected, atol=1e-5)


def test_one_row_gives_its_y_or_a_clear_error(model):
    if is_classifier(model) or "cv" in model.get_params():
        with pytest.raises(ValueError, match=r"one class|1 class|n_samples=1|one sample"):
            model.fit([[1, 2]], [3])
    else:
        assert_allclose(model.fit([[1, 2]], [3]).predict([[1, 2]]), 3, 1e-2)


def test_more_columns_than_rows(model, rng):
    X, y = rng.standard_normal((18, 90)), 1 + np.arange(18) % 2
    X[:, 0] += 6 * y
    fitted = response(model.fit(X, y), X).reshape(18, -1)[:, -1]
    assert fitted[y == 2].min() > fitted[y == 1].max()


def test_a_constant_y_is_fitted_or_is_a_single_class(model, data):
    if is_classifier(model):
        with pytest.raises(ValueError, match=r"one class|1 class"):
            model.fit(data[0], np.full(60, 2))
    else:
        assert_allclose(model.fit(data[0], np.full(60, 2)).predict(data[0]), 2, 1e-2)


def test_levels_are_matched_by_name(model, data, rng):
    frame = pd.DataFrame({"a": data[0][:, 0], "town": pd.Categorical(rng.choice(list("uvw"), 60))})
    expected, some = response(model.fit(frame, data[1]), frame), frame.town != "u"
    other = frame[some].assign(town=frame.town.cat.set_categories(["w", "v"]))
    assert_allclose(response(model, other), expected[some], 1e-12)
    for town, cause in ("x", "the level 'x'"), (None, "a missing value"):
        with pytest.raises(ValueError, match=f"Column 'town' has {cause}"):
            model.predict(frame.assign(town=["u"] * 59 + [town]))
    with pytest.raises(ValueError, match=r"NaN.* column 'a'"):
        model.predict(frame.assign(a=np.nan))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_input_is_named_and_changes_nothing(model, rng):
    X, y = patchy(rng, 70, 5), 1 + np.arange(70) % 2
    before = pickle.dumps(model.fit(X, y))
    for cause, spoil in BAD_INPUT[:2] + BAD_INPUT[3:]:  # a row of weight 0 need not be read
        with pytest.raises(ValueError, match=cause.replace("too large", "overflow")):
            fit(model, *spoil(X, y))
        if cause.startswith(("index", "indptr")):
            with pytest.raises(ValueError, match=cause):
                model.predict(spoil(X, y)[0])
    assert pickle.dumps(model) == before


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux alone")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_every_fit_works_after_a_fork(rng):
    X = rng.standard_normal((8000, 30))
    y = 1 + (X[:, 0] + rng.logistic(size=8000) > 0)

    def coefs():
        return np.concatenate([clone(model).fit(X, y).coef_.ravel() for model in ALL])

    expected = coefs()
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_array_equal(coefs(), expected))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "model",
    [
        fg.Lasso(0.001),
        fg.LogisticRegression(l1_ratio=0.5),
        fg.GLM(alpha=0.01, penalty=fg.Lp(0.5)),
        fg.LassoCV(alphas=3, eps=0.3, cv=2),
        fg.LogisticRegressionCV(Cs=[0.1, 1], cv=2),
        fg.RidgeCV(cv=2),
    ],
    ids=repr,
)
def test_a_million_sparse_columns_cost_a_few_vectors(rng, model):
    X = sp.csr_array((np.ones(5000), rng.integers(0, 10**6, 5000), np.arange(0, 5001, 10)), (500, 10**6))
    assert peak_bytes(lambda: model.fit(X, rng.integers(0, 2, 500))) < 20 * 8 * 10**6
