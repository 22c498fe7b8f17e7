"""Raw units, redundant columns, and tables that are too small or too plain."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.models import SMOOTH, assert_same, response
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.exceptions import UndefinedMetricWarning

import fastglm as fg


def test_unix_time_is_as_good_as_time_from_zero(model, data):
    assert_same(model, data, (data[0] + [1.7e9, 0, 0, 0], data[1]), 0.02 if "SGD" in repr(model) else 1e-4)


@pytest.mark.parametrize("size", [3500, 1e7, 1e100])
def test_a_large_column_is_fitted_and_hides_no_other(model, rng, size):
    X = rng.random((600, 2))
    y = 1 + (4 * X.sum(axis=1) + rng.logistic(size=600) / 2 > 4)
    fitted = response(model.fit(X * [size, 1], y), X * [size, 1]).reshape(600, -1)[:, -1]
    assert np.corrcoef(fitted, X[:, 0])[0, 1] > 0.5
    if "CV" not in repr(model) and not isinstance(model, fg.BayesianRidge):  # the penalty follows that column
        assert np.corrcoef(fitted, X[:, 1])[0, 1] > 0.5


@pytest.mark.parametrize("model", SMOOTH, ids=repr, indirect=True)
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


def test_redundant_columns_in_any_storage(model, data):
    X, y = data
    X = np.c_[np.full(60, 0.7), X, X[:, 0], np.eye(3)[np.arange(60) % 3], np.zeros(60)]
    assert_same(model, (X, y), (sp.csr_array(X), y), 1e-4)
    assert abs(model.coef_).max() < 5


def test_one_row_gives_its_y_or_a_clear_error(model):
    if is_classifier(model) or "cv" in model.get_params():
        with pytest.raises(ValueError, match=r"one class|1 class|n_samples=1|one sample"):
            model.fit([[1, 2]], [3])
    else:
        assert_allclose(model.fit([[1, 2]], [3]).predict([[1, 2]]), 3, 1e-2)


@pytest.mark.parametrize("model", SMOOTH, ids=repr, indirect=True)
def test_one_row(model):
    if isinstance(model, fg.LogisticRegression):
        with pytest.raises(ValueError, match="one class"):
            model.fit([[1, 2]], [3])
    else:
        assert_allclose(model.fit([[1, 2]], [3]).predict([[1, 2], [5, 5]]), 3)


def test_one_row_has_no_share_explained(data):
    X, y = data
    with pytest.warns(UndefinedMetricWarning):
        assert np.isnan(fg.Ridge().fit(X, y).score(X[:1], y[:1]))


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


def test_a_warm_start_after_the_columns_and_classes_changed(model, data):
    fewer = data[0][:, :2], data[1].clip(max=2)
    assert_same(model.set_params(warm_start=True).fit(*data), fewer, fewer)
