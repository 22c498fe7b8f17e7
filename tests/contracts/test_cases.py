"""Data as users hold it, in every kind of estimator, and the optimum for every mixture of the pieces."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
import statsmodels.formula.api as smf
from helpers.optimality import draw, variance_of
from helpers.storages import STORAGES, patchy
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import xlogy
from sklearn.base import clone, is_classifier
from sklearn.exceptions import UndefinedMetricWarning

import fastglm as fg
from fastglm.reference.batch import LINKS

MODELS = [
    fg.GLM(fg.NegativeBinomial()),
    fg.GLM(alpha=0.01, penalty=fg.Lp(0.5)),
    fg.Lasso(0.01),
    fg.LogisticRegression(l1_ratio=0.5),
    fg.BayesianRidge(),
    fg.RidgeCV(),
    fg.RidgeCV(cv=3),
    fg.ElasticNetCV(alphas=4, cv=3),
    fg.LogisticRegressionCV(Cs=[0.1, 1], cv=3),
    fg.GLMCV("poisson", alphas=4, cv=3),
    fg.SGDRegressor(random_state=0),
    fg.SGDClassifier(random_state=0),
]


@pytest.fixture(params=MODELS, ids=repr)
def model(request):
    return clone(request.param)


@pytest.fixture
def data(rng):
    X = patchy(rng, 60, 4)
    return X, 1 + np.digitize(X[:, 0] + rng.standard_normal(60), [-0.5, 0.5])


def response(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def fit(model, X, y, weights=None, offset=None):
    return model.fit(X, y, sample_weight=weights, offset=offset)


def assert_same(model, one, other, atol=1e-5):
    """Two sets of arguments to `fit` give the same fitted values."""
    expected = response(fit(clone(model), *one), one[0])
    assert_allclose(response(fit(model, *other), other[0]).ravel(), expected.ravel(), atol=atol)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("storage", [sp.csc_array, np.matrix, STORAGES["float32"], STORAGES["polars"]])
def test_storage(model, data, storage):
    assert_same(model, data, (storage(data[0]), data[1]))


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


@pytest.mark.parametrize("model", [fg.LinearRegression(), fg.Ridge(), fg.RidgeCV()], ids=repr)
@pytest.mark.parametrize("width", [8, 90])
def test_an_offset_is_taken_from_a_column_of_targets(model, rng, width):
    X, (y, offset) = np.vander(rng.random(40), width), rng.random((2, 40))
    assert_same(clone(model), (X, y - offset), (X, y[:, None], None, offset))


def test_a_row_of_weight_zero_is_absent(model, data, rng):
    (X, y), weights = data, rng.integers(3, size=60)
    kept = weights > 0
    expected = response(fit(clone(model), X[kept], y[kept], weights[kept]), X)
    fit(model, np.where(kept[:, None], X, 1e30), y, weights)
    assert_allclose(response(model, X), expected, atol=1e-5)


def test_unix_time_is_as_good_as_time_from_zero(model, data):
    assert_same(model, data, (data[0] + [1.7e9, 0, 0, 0], data[1]), 0.02 if "SGD" in repr(model) else 1e-4)


def test_redundant_columns_in_any_storage(model, data):
    X, y = data
    X = np.c_[np.full(60, 0.7), X, X[:, 0], np.eye(3)[np.arange(60) % 3], np.zeros(60)]
    assert_same(model, (X, y), (sp.csr_array(X), y), 1e-4)
    assert abs(model.coef_).max() < 5


def test_a_frame_is_its_dummies_in_any_order(model, data, rng):
    X, y = data
    frame = pd.DataFrame({"a": X[:, 0], "town": rng.choice(list("uvw"), 60), "b": X[:, 1] > 0})
    assert_same(model, (pd.get_dummies(frame), y), (frame, y), 1e-4)
    assert_array_equal(response(model, frame.iloc[:, ::-1]), response(model, frame))


def test_a_warm_start_after_the_columns_and_classes_changed(model, data):
    fewer = data[0][:, :2], data[1].clip(max=2)
    assert_same(model.set_params(warm_start=True).fit(*data), fewer, fewer)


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


def test_stray_spaces_are_named(model, data):
    X, y = data
    frame = pd.DataFrame({"a": X[:, 0], "town": ["u", "v", "v "] * 20})
    with pytest.warns(UserWarning, match="column 'town', the levels 'v' and 'v ' differ only in spaces"):
        model.fit(frame, y)
    model.fit(frame.astype({"town": "category"}), y)
    if is_classifier(model):
        with pytest.warns(UserWarning, match="labels ' no' and 'no' differ"):
            model.fit(X, ["no", " no", "yes"] * 20)


def test_rows_that_pandas_would_match_otherwise_are_named(data):
    frame, y = pd.DataFrame(data[0]).sort_values(0), pd.Series(data[1])
    with pytest.warns(UserWarning, match="X and y have the same index in another order") as caught:
        fg.Ridge().fit(frame, y)
    assert caught[0].filename == __file__
    expected = fg.Ridge().fit(*data).coef_
    for aligned in y.loc[frame.index], y.loc[frame.index].set_axis(range(1, 61)):
        assert_allclose(fg.Ridge().fit(frame, aligned).coef_, expected)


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


def test_a_few_numbers_and_a_word_are_levels(data):
    frame = pd.DataFrame({"rooms": ["1", "2", "3", "4", "5+"] * 12})
    assert len(fg.Ridge().fit(frame, data[1]).coef_) == 5


@pytest.mark.parametrize("classifier", [fg.LogisticRegression, fg.SGDClassifier])
def test_a_missing_label_in_a_list_is_no_class(data, classifier):
    with pytest.raises(ValueError, match="missing labels"):
        classifier().fit(data[0], [np.nan] + ["yes", "no"] * 29 + ["no"])


@pytest.mark.parametrize("labels", [range(4), ["a", 0, 1, "b"], [("a", 1), ("a", 2), ("b", 1), ("b", 2)]])
def test_labels_that_are_not_names_are_never_misread(data, labels, tmp_path):
    frame, y = pd.DataFrame(data[0], columns=labels), data[1]
    shuffled = frame.iloc[:, [1, 0, 2, 3]]
    model = fg.Ridge().fit(frame, y).partial_fit(frame, y)
    assert_allclose(model.predict(frame), model.predict(data[0]))
    model.save(tmp_path / "model")
    for call in (
        lambda: fg.load(tmp_path / "model").predict(shuffled),
        lambda: model.partial_fit(shuffled, y),
        lambda: model.fit_batches(lambda: [(frame, y), (shuffled, y)]),
        lambda: fg.SGDRegressor().partial_fit(frame, y).partial_fit(shuffled, y),
    ):
        with pytest.raises(ValueError, match="another order"):
            call()


def test_levels_stand_in_for_a_missing_intercept(rng):
    frame = pd.DataFrame({"g": rng.choice(list("uvw"), 90), "h": rng.choice(list("pq"), 90)})
    y = 5 + rng.standard_normal(90)
    expected = smf.ols("y ~ 0 + g + h", frame.assign(y=y)).fit()
    model = fg.LinearRegression(fit_intercept=False)
    for fitted in (
        clone(model).fit(frame, y),
        clone(model).fit_batches(lambda: [(frame[:2], y[:2]), (frame[2:], y[2:])]),
        clone(model).partial_fit(frame[:2], y[:2]).partial_fit(frame[2:], y[2:]),
    ):
        assert_allclose(fitted.coef_, expected.params)
        assert_allclose(fitted.summary(frame, y).std_error, expected.bse)
    online = fg.SGDRegressor(penalty=None, fit_intercept=False, random_state=0).fit(frame, y)
    assert_allclose(online.predict(frame), expected.fittedvalues, atol=0.3)


def test_one_row_has_no_share_explained(data):
    X, y = data
    with pytest.warns(UndefinedMetricWarning):
        assert np.isnan(fg.Ridge().fit(X, y).score(X[:1], y[:1]))


def test_a_source_that_returns_nothing_is_named():
    with pytest.raises(ValueError, match="open_batches"):
        fg.Ridge().fit_batches(lambda: None)


def test_fold_numbers_are_not_splits(data):
    with pytest.raises(ValueError, match="PredefinedSplit"):
        fg.LassoCV(cv=np.arange(60) % 3).fit(*data)


@pytest.mark.parametrize(
    ("family", "link"), [("binomial", "log"), ("binomial", "identity"), ("poisson", "identity")]
)
@pytest.mark.parametrize("alpha", [0, 1e-3])
@pytest.mark.parametrize("seed", range(3))
def test_an_optimum_that_several_rows_hold_at_the_edge(family, link, alpha, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((200, 4))
    y = rng.poisson(np.exp(2 * X[:, 0])).clip(0, 1 if family == "binomial" else None)

    def chances(theta):
        mean = LINKS[link].mean(theta[0] + X @ theta[1:])
        return np.r_[mean, 1 - mean] if family == "binomial" else mean

    def objective(theta):
        p = chances(theta).clip(1e-12)
        loss = -xlogy(np.r_[y, 1 - y], p) if family == "binomial" else p - xlogy(y, p) - y + xlogy(y, y)
        return loss.sum() / len(y) + alpha * abs(theta[1:]).sum()

    model = fg.GLM(family, link, alpha, l1_ratio=1)
    path = fg.regularization_path(X, y, family, link=link, alphas=[0.1, alpha])
    found = [np.r_[path.intercepts[1], path.coefs[1]], np.r_[model.fit(X, y).intercept_, model.coef_]]
    model.fit_batches(lambda: [(X[:50], y[:50]), (X[50:], y[50:])])
    for theta in *found, np.r_[model.intercept_, model.coef_]:
        assert 0 <= chances(theta).min() < 1e-6
        best = minimize(objective, theta, constraints={"type": "ineq", "fun": chances}, tol=1e-13)
        assert objective(theta) <= best.fun * (1 + 1e-7)


@pytest.mark.parametrize("family", ["poisson", fg.Tweedie(1.5), fg.NegativeBinomial(2)], ids=str)
@pytest.mark.parametrize("counts", [[3, 0, 5, 7], [300, 0, 5, 7000]])
def test_an_empty_cell_of_a_saturated_model_is_separation(family, counts):
    with pytest.warns(fg.SeparationWarning, match="coefficients of 'x0' have"):
        fg.GLM(family).fit(np.eye(4)[:, 1:], counts)


FAMILIES = ["poisson", "gamma", "inverse_gaussian", fg.Tweedie(1.5), fg.NegativeBinomial(3), fg.Huber(0.2)]
LOSSES = [(family, link) for family in ["gaussian", *FAMILIES] for link in ("identity", "log", "inverse")]
LOSSES += [(family, link) for family in ("gaussian", "binomial") for link in ("logit", "probit", "cloglog")]


@pytest.mark.parametrize(("family", "link"), LOSSES, ids=str)
@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sampled_from(list(STORAGES)), st.sampled_from([0, 0.5, 1]), st.booleans())
def test_any_loss_penalty_and_storage_reach_the_optimum(family, link, seed, storage, l1_ratio, positive):
    rng = np.random.default_rng(seed)
    X = patchy(rng, 300, rng.choice([1, 4, 9]))
    y = draw(rng, family, link, X[:, 0] - X[:, -1] / 2)
    X *= 2.0 ** rng.integers(-10, 10, X.shape[1])
    weights, offset = rng.integers(1, 4, 300) / 2, rng.random(300) / 50
    alpha, factors = 10 ** rng.uniform(-4, 0), rng.choice([0, 0.5, 1, 3], X.shape[1])
    model = fg.GLM(family, link, alpha, l1_ratio, positive=positive, penalty_factor=factors)
    coef = model.fit(STORAGES[storage](X), y, weights, offset).coef_

    z, shares = X @ coef + model.intercept_ + offset, weights / weights.sum()
    mean, centred = LINKS[link].mean(z), X - shares @ X
    is_huber = isinstance(family, fg.Huber)
    variance = np.maximum(abs(mean - y) / family.delta, 1) if is_huber else variance_of(family)(mean)
    slopes = LINKS[link].slope(z) * (mean - y) / variance
    pull, bound = (
        -(shares * slopes) @ centred - alpha * factors * (1 - l1_ratio) * coef,
        alpha * factors * l1_ratio,
    )
    breach = np.where(coef == 0, (pull if positive else abs(pull)) - bound, abs(pull - bound * np.sign(coef)))
    worst = max((breach / np.sqrt(shares @ centred**2)).max(), abs(shares @ slopes))
    assert worst < 1e-4 * np.sqrt(shares @ slopes**2)
    assert not positive or coef.min() >= 0
