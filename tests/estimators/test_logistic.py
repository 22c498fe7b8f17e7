import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.linear_model as sk
from helpers.optimality import softmax_gradient, standard_errors_off
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.multiclass import OneVsRestClassifier

import fastglm as fg


def classes(rng, n_rows=300, n_columns=5, n_classes=2):
    X = rng.standard_normal((n_rows, n_columns))
    scores = X @ rng.standard_normal((n_columns, n_classes)) / np.sqrt(n_columns)
    return X, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


def tight(**options):
    return sk.LogisticRegression(solver="newton-cg", tol=1e-11, **options)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "options", [{}, {"fit_intercept": False}, {"class_weight": "balanced"}, {"class_weight": {0: 3}}]
)
def test_matches_scikit_learn(rng, n_classes, options):
    X, y = classes(rng, n_classes=n_classes)
    ours, peer = fg.LogisticRegression(**options).fit(X, y), tight(**options).fit(X, y)
    for name in "coef_", "intercept_", "classes_":
        assert_allclose(getattr(ours, name), getattr(peer, name), atol=1e-6, strict=True)
    for name in "decision_function", "predict_proba", "predict_log_proba", "predict":
        assert_allclose(getattr(ours, name)(X), getattr(peer, name)(X), atol=1e-5, strict=True)
    assert ours.score(X, y) == peer.score(X, y)


def test_matches_the_reference(kernels, rng):
    X, y = classes(rng, n_classes=3)
    assert_allclose(
        fg.LogisticRegression(C=0.5).fit(X, y).coef_, fg.reference.softmax_regression(X, y, 2)[0], 1e-5
    )
    assert_allclose(
        fg.LogisticRegression(2).fit(X, y > 0).coef_[0],
        fg.reference.logistic_regression(X, y > 0, 2)[0],
        1e-6,
    )
    assert_allclose(
        fg.LogisticRegression(C=np.inf).fit(X, y).coef_, fg.reference.softmax_regression(X, y, 0)[0], 1e-5
    )


def test_one_vs_rest(rng):
    X, y = classes(rng, n_classes=3)
    expected = OneVsRestClassifier(tight()).fit(X, y).predict_proba(X)
    assert_allclose(fg.LogisticRegression(multi_class="ovr").fit(X, y).predict_proba(X), expected, 1e-6)


@pytest.mark.parametrize("load", [load_wine, load_digits, load_breast_cancer])
def test_bundled_data_in_raw_units(load):
    X, y = load(return_X_y=True)
    model = fg.LogisticRegression().fit(X, y)
    if len(model.classes_) == 2:
        assert standard_errors_off(model, X, y, "binomial", "logit", 1) < 1e-4
    else:
        assert softmax_gradient(model, X, y, 1) < 1e-3


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_unix_time_beside_a_standard_column(rng, storage):
    X, y = classes(rng, 2000, 2)
    X[:, 0] = 1.7e9 + 1e6 * X[:, 0]
    assert (
        standard_errors_off(fg.LogisticRegression().fit(storage(X), y), X, y, "binomial", "logit", 1) < 1e-4
    )


@pytest.mark.parametrize(("shift", "scale"), [(1e4, 1), (0, 1e4), (1e100, 1e99), (0, 1e-100)])
def test_softmax_far_from_unit_scale(rng, shift, scale):
    X, y = classes(rng, n_classes=3)
    expected = fg.LogisticRegression(0).fit(X, y).predict_proba(X)
    X = shift + scale * X
    assert_allclose(fg.LogisticRegression(0).fit(X, y).predict_proba(X), expected, 1e-5)
    assert softmax_gradient(fg.LogisticRegression().fit(X, y), X, y, 1) < 1e-4


@pytest.mark.parametrize("sentinel", [1e6, 999_999_999, 1e15])
@pytest.mark.parametrize("alpha", [0, 1])
def test_one_huge_value_does_not_hide_its_column(rng, sentinel, alpha):
    X = rng.standard_normal((500, 2))
    y = rng.random(500) < expit(2 * X[:, 0])
    X[0, 0], y[0] = sentinel, True
    expected = fg.LogisticRegression(alpha).fit(X[1:], y[1:]).coef_
    assert_allclose(fg.LogisticRegression(alpha).fit(X, y).coef_, expected, 1e-5)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_many_more_columns_than_rows(rng, n_classes):
    X = sp.random_array((300, 6000), density=0.01, format="csr", random_state=rng) * 3
    y = rng.integers(0, n_classes, 300)
    assert_allclose(
        fg.LogisticRegression().fit(X, y).predict_proba(X), tight().fit(X, y).predict_proba(X), atol=1e-4
    )


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes"]), np.array(["no", "yes"], object), np.array([False, True]), np.array([-1, 1]),
        np.array([-5.0, 1e6]), np.array([2**60, 2**60 + 1]), np.array(["2020-01-01", "2021-01-01"], "M8[D]"),
        np.array([b"a", b"b"]), np.array([3, 7], object),
    ],
    ids=repr,
)  # fmt: skip
def test_labels_of_any_type(rng, labels):
    X, y = classes(rng)
    plain, model = fg.LogisticRegression().fit(X, y), fg.LogisticRegression().fit(X, labels[y])
    assert_array_equal(model.predict(X), labels[plain.predict(X)], strict=True)
    assert model.score(X, labels[y]) == plain.score(X, y)


@pytest.mark.parametrize("dtype", ["category", "string", "Int64", "boolean"])
def test_labels_in_a_series(rng, dtype):
    X, y = classes(rng)
    labels = pd.Series(y).astype(dtype)
    assert_allclose(fg.LogisticRegression().fit(X, labels).coef_, fg.LogisticRegression().fit(X, y).coef_)
    labels[3] = None
    with pytest.raises(ValueError, match=r"missing|NaN"):
        fg.LogisticRegression().fit(X, labels)


def test_threshold(rng):
    X, y = classes(rng)
    model = fg.LogisticRegression(threshold=0.8).fit(X, y)
    assert_array_equal(model.predict(X), model.predict_proba(X)[:, 1] > 0.8)


def test_a_class_of_weight_zero_is_dropped(rng):
    X, y = classes(rng, n_classes=3)
    model = fg.LogisticRegression().fit(X, y, y != 1)
    assert_allclose(
        model.predict_proba(X), fg.LogisticRegression().fit(X[y != 1], y[y != 1]).predict_proba(X), 1e-6
    )


def test_warm_start_after_the_classes_changed(rng):
    X, y = classes(rng, n_classes=4)
    model = fg.LogisticRegression(warm_start=True).fit(X, y)
    for other in y % 3, y % 2, 5 - y % 2:
        assert_allclose(model.fit(X, other).coef_, fg.LogisticRegression().fit(X, other).coef_, atol=1e-6)
