"""The default rule of SGD on data as it comes: weights, outliers, heavy tails, wide tables and drift."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.sgd_problems import stream, weights
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize

import fastglm as fg

ONCE = {"max_iter": 1, "tol": None, "shuffle": False}


def words(rng, n_rows, n_columns=3000, length=12):
    """Counts of words with Zipf's frequencies: a wide table with a few common columns."""
    chances = 1 / np.arange(1, n_columns + 1)
    columns = rng.choice(n_columns, n_rows * length, p=chances / chances.sum())
    return sp.csr_array(
        (np.ones(len(columns)), (np.arange(len(columns)) // length, columns)), (n_rows, n_columns)
    )


@pytest.mark.parametrize("by_class", [(50, 1), (1, 20), (1e-3, 1e-5), (1, 1)])
@pytest.mark.parametrize("share", [0.25, 0.02])
def test_weighted_rows_give_unbiased_probabilities(rng, by_class, share):
    X = rng.standard_normal((50_000, 6))
    y = rng.random(len(X)) < share * 2 * expit(X[:, 0])
    weight = np.take(by_class, y.astype(int))
    model = fg.SGDClassifier(penalty=None).partial_fit(X, y, [False, True], weight)
    mean = np.average(model.predict_proba(X)[:, 1], weights=weight)
    assert mean == pytest.approx(np.average(y, weights=weight), rel=0.1)


@pytest.mark.parametrize("options", [{}, {"penalty": "l1"}, {"learning_rate": "constant", "average": True}])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("is_wide", [False, True])
def test_the_history_is_the_loss_of_the_model_that_predicts(rng, is_wide, n_classes, options):
    X = words(rng, 600) if is_wide else rng.standard_normal((600, 5))
    y = (X @ rng.standard_normal((X.shape[1], n_classes)) + rng.gumbel(size=(600, n_classes))).argmax(axis=1)
    model, losses = stream(fg.SGDClassifier(**options), X, y, [0, 500]), []
    whole = stream(fg.SGDClassifier(**options), X, y, [0, 500, 600])
    for i in range(500, 600):
        losses.append(-np.log(model.predict_proba(X[i : i + 1])[0, y[i]]))
        model.partial_fit(X[i : i + 1], y[i : i + 1])
    assert_allclose(model.loss_history_[1:], losses, rtol=1e-9)
    assert whole.loss_history_[1] == pytest.approx(np.mean(losses))


@pytest.mark.parametrize("places", [[0], [1], [9], [3000], [5, 800, 2000, 2001, 7000]], ids=str)
@pytest.mark.parametrize("size", [1e3, 1e7, 1e12])
def test_huge_values_do_not_silence_their_column(rng, places, size):
    X = rng.standard_normal((10_000, 2))
    y = X @ [2, 1] + rng.logistic(size=len(X)) > 0
    X[places, 0], y[places] = size, True
    assert_allclose(fg.SGDClassifier().partial_fit(X, y, [False, True]).coef_[0], [2, 1], atol=0.2)


def test_a_huge_value_does_not_silence_a_rare_column(rng):
    x = 1.0 * (rng.random(20_000) < 0.1)
    y = 3 * x + rng.logistic(size=len(x)) > 0
    x[np.flatnonzero(x * y)[10]] = 1e7
    X = sp.hstack([words(rng, 20_000), sp.csr_array(x[:, None])], "csr")
    assert fg.SGDClassifier(random_state=0).fit(X, y).coef_[0, -1] > 2.5


@pytest.mark.parametrize("n_tiny", [3, 40, 1000])
def test_a_column_may_change_its_scale(rng, n_tiny):
    X = rng.standard_normal((8000, 3))
    X[:n_tiny, 0] *= 1e-9
    y = X.sum(axis=1) + rng.standard_normal(len(X))
    assert_allclose(fg.SGDRegressor(penalty=None).partial_fit(X, y).coef_, 1, atol=0.1)


@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie"])
@pytest.mark.parametrize("spread", [1, 2.5])
def test_the_log_link_with_heavy_tailed_columns(rng, loss, spread):
    X = rng.standard_normal((10_000, 5))
    y = rng.gamma(2, np.exp(X @ [0.6, -0.5, 0.4, 0.3, 0]))
    X[:, [0, 4]] = np.exp(spread * X[:, [0, 4]])
    model = fg.SGDRegressor(loss, random_state=0).fit(X, y)
    assert model.score(X, y) > 0.8 * fg.GLM(model.family_, link="log").fit(X, y).score(X, y)


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "log_loss"])
@pytest.mark.parametrize("n_rows", [8, 300])
def test_a_default_fit_is_no_worse_than_a_constant(rng, loss, n_rows):
    for _ in range(10):
        X, y = rng.standard_cauchy((n_rows, 2)) ** 3, np.arange(n_rows) % 2
        if loss == "log_loss":
            assert (
                log_loss(y, fg.SGDClassifier(random_state=0).fit(X, y).predict_proba(X)) <= np.log(2) + 1e-12
            )
        else:
            assert fg.SGDRegressor(loss, random_state=0).fit(X, y).score(X, y) >= -1e-12


def excess_on_text(rng, is_scaled, loss, **options):
    """The objective over scikit-learn's, less 1."""
    counts = words(rng, 3000, 10_000, 80)
    scaled = normalize(counts @ sp.diags_array(np.log(3000 / (1 + (counts > 0).sum(axis=0)) + 1)))
    X, y = (
        scaled if is_scaled else counts,
        scaled @ rng.standard_normal(10_000) * 10 + rng.logistic(size=3000) > 0,
    )
    X.indices, X.indptr, found = X.indices.astype(np.int32), X.indptr.astype(np.int32), []
    for module in fg, linear_model:
        model = module.SGDClassifier(loss, tol=None, random_state=0, **options).fit(X, y)
        z = model.decision_function(X) * (2 * y - 1)
        losses = np.logaddexp(0, -z) if loss == "log_loss" else np.maximum(1 - z, 0)
        found.append(losses.mean() + model.alpha / 2 * (model.coef_**2).sum())
    return found[0] / found[1] - 1


@pytest.mark.parametrize("n_epochs", [1, 2, 3, 5, 20])
@pytest.mark.parametrize("alpha", [1e-4, 1e-5])
def test_a_weak_penalty_on_text_ends_no_higher_than_scikit_learn(rng, alpha, n_epochs):
    assert excess_on_text(rng, True, "log_loss", alpha=alpha, max_iter=n_epochs) < 0


@pytest.mark.parametrize("n_epochs", [5, 20])
@pytest.mark.parametrize("loss", ["log_loss", "hinge"])
@pytest.mark.parametrize(("is_scaled", "alpha"), [(True, 1e-3), (True, 1e-4), (True, 1e-7), (False, 1e-3)])
def test_so_does_any_penalty(rng, is_scaled, alpha, loss, n_epochs):
    assert excess_on_text(rng, is_scaled, loss, alpha=alpha, max_iter=n_epochs) < 0


@pytest.mark.parametrize("options", [{}, {"penalty": "elasticnet", "alpha": 1e-3}, {"half_life": 2}], ids=str)
@pytest.mark.parametrize("n_classes", [2, 5])
def test_a_wide_table_gives_one_model_in_any_chunks_and_storage(kernels, rng, n_classes, options):
    late = (np.arange(1000) > 100) * rng.normal(50, 1, 1000)  # it joins the common columns on the way
    X = sp.hstack([sp.csr_array(late[:, None]), words(rng, 1000, 800)], "csr")
    y = (X @ rng.standard_normal((801, n_classes)) / 50 + rng.gumbel(size=(1000, n_classes))).argmax(axis=1)
    model = fg.SGDClassifier(**options, **ONCE).fit(X, y)
    assert model._state["is_wide"]
    wide_indices = sp.csr_array((X.data.astype(float), X.indices.astype(np.int64), X.indptr), X.shape)
    for table in X.toarray(), wide_indices:
        streamed = stream(fg.SGDClassifier(**options), table, y, [0, 1, 2, 17, 18, 400, 1000])
        assert_allclose(weights(streamed), weights(model), atol=1e-7)


@pytest.mark.parametrize(("n_columns", "density"), [(128, 0.02), (128, 0.2), (129, 0.2)])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_sparse_rows_give_the_dense_model_whether_or_not_they_are_spread(
    kernels, rng, n_columns, density, n_classes
):
    """The sparsest table proves wide on the way, which ends the spreading."""
    X, y = sp.random_array((900, n_columns), density=density, rng=rng), rng.integers(n_classes, size=900)
    model = fg.SGDClassifier(max_iter=2, tol=None, random_state=0)
    dense = weights(model.fit(X.toarray(), y))
    assert_allclose(weights(model.fit(X.tocsr(), y)), dense, atol=1e-7)
    assert model._state["is_wide"] == (density < 0.1)


def test_a_common_column_of_a_wide_table_is_centred_even_if_it_comes_late(rng):
    year = (np.arange(20_000) > 200) * rng.uniform(1990, 2020, 20_000)
    X = sp.hstack([sp.csr_array(year[:, None]), words(rng, 20_000)], "csr")
    y = np.where(year, 0.3 * (year - 2005), 0) + rng.standard_normal(20_000)
    assert fg.SGDRegressor().partial_fit(X, y).coef_[0] == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_half_life_follows_a_target_that_moves(rng, is_wide):
    X = words(rng, 65_000, 500, 3) if is_wide else rng.standard_normal((65_000, 5))
    z = X @ (2 * rng.standard_normal(X.shape[1])) * np.where(np.arange(65_000) < 60_000, 1, -1)
    y, edges = z + rng.logistic(size=65_000) > 0, [0, 64_000, 65_000]
    follows, stays = (
        stream(fg.SGDClassifier(half_life=h), X, y, edges).loss_history_[-1] for h in (500, None)
    )
    assert follows < log_loss(y, expit(z)) + (0.3 if is_wide else 0.02) < 0.8 * stays


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_half_life_goes_on_for_ever(rng, is_wide):
    X = words(rng, 60_000, 500, 3) if is_wide else rng.standard_normal((60_000, 3))
    y = X @ rng.standard_normal(X.shape[1]) + rng.standard_normal(60_000)
    losses = stream(fg.SGDRegressor(half_life=20), X, y, range(0, 60_001, 10_000)).loss_history_
    assert max(losses) < 1.15 * min(losses)


def beside_words(rng, x):
    return sp.hstack([words(rng, len(x)), sp.csr_array(x[:, None])], "csr")


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("size", [1e-9, 1e3, 1e12])
@pytest.mark.parametrize("first_row", [0, 3, 128, 500])
def test_a_rare_column_forgets_an_odd_first_value(rng, first_row, size, n_classes):
    x = 1.0 * (rng.random(6000) < 0.05) * (np.arange(6000) > first_row)
    y = (3 * x + rng.logistic(size=len(x)) > 1) * rng.integers(1, n_classes, len(x))
    found = []
    for x[first_row] in 1, size:
        y[first_row], X = 1, beside_words(np.random.default_rng(1), x)
        found.append(fg.SGDClassifier(penalty=None).partial_fit(X, y, range(n_classes)).coef_[:, -1])
    assert abs(found[0]).max() > 0.5
    assert_allclose(found[1], found[0], atol=0.35)


PLACES = {
    "two": [0, 1],
    "five": range(5),
    "early": [1, 6, 20, 30],
    "burst": range(25, 33),
    "last": range(-5, 0),
}


@pytest.mark.parametrize("places", PLACES)
@pytest.mark.parametrize(
    ("share", "is_wide"), [(1, False), (0.04, False), (0.016, False), (0.6, True), (0.04, True)]
)
@pytest.mark.parametrize("loss", ["log_loss", "hinge", "softmax", "poisson"])
def test_a_few_huge_values_change_a_coefficient_little(rng, loss, share, is_wide, places):
    x = rng.normal(1, 0.5, 4000) * (rng.random(4000) < share)
    y = rng.poisson(np.exp(-x)) if loss == "poisson" else 1 * (2 * x + rng.logistic(size=4000) > 1)
    y -= (loss == "softmax") * (y == 0) * rng.integers(2, size=4000)
    rows, found = np.flatnonzero(x)[PLACES[places]], []
    y[rows] = loss != "poisson"  # so that the optimum does not mind
    for x[rows] in 1, 1e3, 1e7, 1e30:
        X = beside_words(np.random.default_rng(1), x) if is_wide else x[:, None]
        kind = fg.SGDRegressor if loss == "poisson" else fg.SGDClassifier
        found.append(kind(loss.replace("softmax", "log_loss"), **ONCE).fit(X, y).coef_.ravel()[-1])
    assert abs(found[0]) > 0.4
    assert_allclose(found, found[0], rtol=0.3)


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_huge_value_may_come_in_any_row(rng, is_wide):
    x = 1.0 * (rng.random(1500) < (0.2 if is_wide else 0.6))
    y, others = 2 * x + rng.logistic(size=1500) > 1, words(rng, 1500)[:, : 3000 * is_wide]
    for row in range(140):
        column, labels = x.copy(), y.copy()
        column[[14, row]], labels[[14, row]] = 1e30, True
        model = fg.SGDClassifier(**ONCE).fit(
            sp.hstack([others, sp.csr_array(column[:, None])], "csr"), labels
        )
        assert model.coef_[0, -1] > 0.8
        assert abs(model.intercept_[0]) < 2


@pytest.mark.parametrize("place", [0, 1])
def test_a_column_of_a_dozen_values_forgets_a_huge_one(rng, place):
    X, rows = rng.standard_normal((4000, 3)) * [1, 1, 0], np.arange(100, 4000, 330)
    X[rows, 2] = 1
    y = X @ [1, 1, 4] + rng.logistic(size=4000) > 1
    X[rows[place], 2], y[rows[place]] = 1e7, True
    assert fg.SGDClassifier(shuffle=False).fit(X, y).coef_[0, 2] > 0.5  # silenced, it is 1e-7


@pytest.mark.parametrize("is_rare", [False, True])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_a_column_too_small_to_square_is_named(rng, is_rare, fit_intercept):
    x = rng.standard_normal(2000) * (rng.random(2000) < (0.05 if is_rare else 1))
    X, model = beside_words(rng, x * 1e-170), fg.SGDRegressor(penalty=None, fit_intercept=fit_intercept)
    with pytest.raises(ValueError, match="'x3000' has no value above 1e-150"):
        model.fit(X, x)
    with pytest.warns(ConvergenceWarning, match="'x3000' has no value above 1e-150"):
        model.partial_fit(X, x)
    for _ in range(5):
        model.partial_fit(beside_words(rng, x), x)
    assert model.coef_[-1] == pytest.approx(1, abs=0.1)
    assert fg.SGDRegressor(**ONCE).fit(X, x).coef_[-1] == pytest.approx(0)
