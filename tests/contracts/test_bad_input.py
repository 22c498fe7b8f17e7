"""Bad input gets an error that names the cause, and leaves the model as it was."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from fuzz import fuzz_formulas, fuzz_sparse
from helpers.models import SMOOTH, fit, response, solution
from helpers.storages import patchy
from numpy.testing import assert_array_equal

import fastglm as fg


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
    ("infinity in column 3", lambda X, y: (sp.csc_array(spoiled(X, (59, 3), -np.inf)), y)),
    ("NaN.* column 2", lambda X, y: (spoiled(X, (0, 2), np.nan), y, np.arange(60))),
    ("too large", lambda X, y: (X * 1e200, y)),
    ("y contains NaN", lambda X, y: (X, spoiled(y, 3, np.nan))),
    ("60 rows and y has 59", lambda X, y: (X, y[1:])),
    ("2D", lambda X, y: (X[:, 0], y)),
    ("0 sample", lambda X, y: (X[:0], y[:0])),
    ("Complex", lambda X, y: (X * 1j, y)),
    ("masked", lambda X, y: (np.ma.masked_less(X, 0), y)),
    ("negative", lambda X, y: (X, y, spoiled(y, 3, -1))),
    ("all weights are zero", lambda X, y: (X, y, 0 * y)),
    ("offset", lambda X, y: (X, y, None, spoiled(y, 3, np.inf))),
    ("index outside", lambda X, y: (broken(X, "indices", 5, 4), y)),
    ("index outside", lambda X, y: (broken(X.astype(int), "indices", 5, -1, sp.csc_array), y)),
    ("indptr", lambda X, y: (broken(X, "indptr", 5, 10**6), y)),
    ("indptr", lambda X, y: (broken(X, "indptr", -1, 10**6, sp.csc_array), y)),
    ("index", lambda X, y: (broken(X, "row", 5, 10**6, sp.coo_array), y)),
]


@pytest.mark.parametrize("model", SMOOTH, ids=repr, indirect=True)
def test_bad_input_to_fit_and_predict_is_named(model, data):
    before = solution(model.fit(*data))
    for cause, spoil in BAD_INPUT:
        with pytest.raises(ValueError, match=cause):
            model.fit(*spoil(*data))
        assert_array_equal(solution(model), before)
    for cause, X in ("NaN.* column 1", [[0, np.nan, 0, 0]]), ("expecting 4", data[0][:, 1:]):
        with pytest.raises(ValueError, match=cause):
            model.predict(X)
    model.coef_ = model.coef_[..., 1:]
    with pytest.raises(ValueError, match="coef_"):
        model.predict(data[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_input_is_named_and_changes_nothing(model, rng):
    X, y = patchy(rng, 60, 4), 1 + np.arange(60) % 2
    before = pickle.dumps(model.fit(X, y))
    for cause, spoil in BAD_INPUT[:2] + BAD_INPUT[3:]:  # a row of weight 0 need not be read
        with pytest.raises(ValueError, match=cause.replace("too large", "overflow")):
            fit(model, *spoil(X, y))
        if cause.startswith(("index", "indptr")):
            with pytest.raises(ValueError, match=cause):
                model.predict(spoil(X, y)[0])
    assert pickle.dumps(model) == before


def test_what_is_not_numbers_is_named_and_changes_nothing(model, data):
    X, y = data
    before = response(model.fit(X, y), X)
    prices = X[:, 0].round(6).astype(str)
    for cause, table in [
        ("NaN.* column 2", np.where(np.eye(60, 4, 2), [0, 0, np.nan, 0], X)),
        ("missing", np.array([[1, pd.NA]] * 60)),
        ("datetime", np.arange(60).astype("M8[D]")[:, None]),
        ("unique column names", pd.DataFrame(X, columns=list("aabc"))),
        ("'price' holds numbers as text.*'unknown'", pd.DataFrame({"price": ["unknown", *prices[1:]]})),
        ("'rooms' holds numbers as text", pl.DataFrame({"rooms": ["rooms", *map(str, range(59))]})),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.fit(table, y)
    assert_array_equal(response(model, X), before)


def test_what_is_no_table_is_named(data):
    X, y = data
    for cause, arguments in [
        ("X is a dict", ({"a": X[:, 0]}, y)),
        ("X is a structured array", (np.rec.fromarrays(X.T), y)),
        ("X holds text.*data frame", ([[1, "a"]] * 60, y)),
        (r"frame\['price'\]", (X, "price")),
    ]:
        with pytest.raises(ValueError, match=cause):
            fg.Ridge().fit(*arguments)


@pytest.mark.parametrize("classifier", [fg.LogisticRegression, fg.SGDClassifier])
def test_a_missing_label_in_a_list_is_no_class(data, classifier):
    with pytest.raises(ValueError, match="missing labels"):
        classifier().fit(data[0], [np.nan] + ["yes", "no"] * 29 + ["no"])


def test_a_source_that_returns_nothing_is_named():
    with pytest.raises(ValueError, match="open_batches"):
        fg.Ridge().fit_batches(lambda: None)


def test_fold_numbers_are_not_splits(data):
    with pytest.raises(ValueError, match="PredefinedSplit"):
        fg.LassoCV(cv=np.arange(60) % 3).fit(*data)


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
    outcomes = fuzz_sparse.fuzz(seconds=0)
    assert min(outcomes["accepted"], outcomes["refused"]) > 20


def test_random_formulas_are_fitted_or_refused():
    assert fuzz_formulas.fuzz(seconds=0).keys() == {"fitted", "refused"}
