"""Many targets at once, against each alone."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.memory import peak_bytes
from helpers.storages import STORAGES, patchy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastglm as fg


def targets(rng, X, count):
    coef = rng.standard_normal((X.shape[1], count)) * (rng.random((X.shape[1], count)) < 0.3)
    return (
        X @ coef + rng.standard_normal((len(X), count)) * rng.uniform(0.1, 5, count) + 1e5 * rng.random(count)
    )


@pytest.mark.parametrize("shape", [(203, 7), (150, 70), (30, 80)])
@pytest.mark.parametrize(("storage", "count"), [("rows", 17), ("csr", 101)])
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"rule": "1se"}], ids=str)
def test_each_ridge_gets_the_alpha_that_it_would_alone(kernels, rng, shape, storage, count, options):
    X = patchy(rng, *shape)
    Y, weights, offset = targets(rng, X, count), rng.integers(3, size=len(X)), rng.random((len(X), count))
    model = fg.RidgeCV(np.logspace(-1, 3, 15), alpha_per_target=True, store_cv_results=True, **options)
    together = clone(model).fit(STORAGES[storage](X), Y, weights, offset)
    for k in 0, count // 2, count - 1:
        model.fit(X, Y[:, k], weights, offset[:, k])
        assert together.alpha_[k] == model.alpha_
        assert_allclose(together.scores_[k], model.scores_[0], 1e-8)
        assert_allclose(together.cv_results_[:, k], model.cv_results_, 1e-5, 1e-8)
        assert_allclose(together.predict(X)[:, k], model.predict(X), 1e-9, 1e-6)


def test_one_alpha_for_many_ridges_has_the_reference_score(rng):
    X, alphas = rng.standard_normal((60, 5)), [0.1, 10]
    Y = targets(rng, X, 20)
    errors = np.array([fg.reference.leave_one_out_errors(X, y, alphas) for y in Y.T])
    assert_allclose(fg.RidgeCV(alphas).fit(X, Y).scores_[0, 0], -np.mean(errors**2, axis=(0, 1)), 1e-8)


@pytest.mark.parametrize("shape", [(203, 7), (30, 80)])
@pytest.mark.parametrize(("storage", "count"), [("columns", 2), ("csr", 53)])
@pytest.mark.parametrize(
    "model",
    [fg.Lasso(0.1), fg.Lasso(0.01, positive=True), fg.ElasticNet(0.1), fg.ElasticNet(fit_intercept=False)],
    ids=repr,
)
def test_each_lasso_is_what_it_would_be_alone(kernels, rng, shape, storage, count, model):
    X = patchy(rng, *shape) * 2.0 ** rng.integers(-3, 9, shape[1])
    X[:, 1], X[:, 2] = 3, X[:, 2] + 1e4
    Y, weights, offset = targets(rng, X, count), rng.integers(3, size=len(X)), rng.random((len(X), count))
    model = clone(model).set_params(penalty_factor=np.r_[0, rng.uniform(0.5, 2, shape[1] - 1)])
    together = clone(model).fit(STORAGES[storage](X), Y, weights, offset)
    assert together.solver_ == "shared-gram"
    for k in 0, count - 1:
        model.fit(X, Y[:, k], weights, offset[:, k])
        assert_allclose(together.predict(X)[:, k], model.predict(X), 1e-7, 1e-4)


@pytest.mark.parametrize("storage", ["rows", "csr"])
@pytest.mark.parametrize(
    "model",
    [fg.Lasso(0.3), fg.Lasso(0.1, positive=True), fg.ElasticNet(0.5, fit_intercept=False), fg.Lasso(1e9)],
    ids=repr,
)
def test_wide_lassos_share_a_working_set(rng, storage, model):
    X = patchy(rng, 40, 1500) + 1e3 * (np.arange(1500) == 2)
    Y, weights = targets(rng, X[:, :9], 30) / 2, rng.integers(3, size=40)
    model = clone(model).set_params(penalty_factor=np.arange(1500) % 1499 > 0)
    together = clone(model).fit(STORAGES[storage](X), Y, weights)
    assert together.solver_ == "shared-gram"
    for k in 0, 29:
        assert_allclose(together.coef_[k], model.fit(X, Y[:, k], weights).coef_, 1e-4, 1e-4)
    X[5, 77] = np.nan
    with pytest.raises(ValueError, match=r"NaN.* column 77"):
        model.fit(X, Y)


def objectives(model, X, Y):
    size = abs(model.coef_)
    penalties = (model.l1_ratio * size + (1 - model.l1_ratio) / 2 * size**2).sum(axis=1)
    return np.mean((model.predict(X) - Y) ** 2, axis=0) / 2 + model.alpha * penalties


@pytest.mark.parametrize("options", [{"l1_ratio": 1}, {"l1_ratio": 1, "positive": True}, {}], ids=str)
def test_the_gap_bounds_the_distance_to_the_minimum(rng, options):
    X = rng.standard_normal((80, 60)) + 3 * rng.standard_normal((80, 1))
    Y = targets(rng, X, 40)
    rough, exact = (fg.ElasticNet(0.1, tol=tol, **options).fit(X, Y) for tol in (0.3, 1e-8))
    excess = objectives(rough, X, Y) - objectives(exact, X, Y)
    assert excess.max() > 1e-6
    assert (rough.dual_gap_ >= excess - 1e-9).all()
    assert (exact.dual_gap_ < 1e-6 * objectives(exact, X, Y)).all()


def test_a_target_that_the_gram_matrix_cannot_resolve_is_fitted_from_the_rows(rng):
    X = rng.standard_normal((300, 4))
    X[:, 1] = X[:, 0] + 1e-7 * X[:, 1]
    Y = np.c_[1e7 * (X[:, 1] - X[:, 0]), X[:, 2], np.ones(300)]
    assert_allclose(fg.Lasso(1e-14).fit(X, Y).predict(X), Y, atol=1e-4)


@pytest.mark.parametrize(
    "model", [fg.RidgeCV(np.arange(1, 30), alpha_per_target=True), fg.Lasso(0.1)], ids=["ridges", "lassos"]
)
def test_y_is_not_copied_and_threads_change_nothing(rng, model):
    X = rng.standard_normal((3000, 10))
    Y = targets(rng, X, 500)
    assert peak_bytes(lambda: model.set_params(n_jobs=1).fit(X, Y)) < Y.nbytes / 2
    assert_array_equal(model.coef_, clone(model).set_params(n_jobs=7).fit(X, Y).coef_)


def test_targets_of_equal_alphas_keep_their_places(rng):
    X, alphas = rng.standard_normal((50, 4)), [30, 1, 30, 5, 1, 30]
    Y = targets(rng, X, 6)
    alone = [fg.Ridge(alpha).fit(X, y).predict(X) for alpha, y in zip(alphas, Y.T, strict=True)]
    assert_allclose(fg.Ridge(alphas).fit(X, Y).predict(X).T, alone, 1e-10)


def test_many_ridges_on_folds_score_as_the_mean_of_each(rng):
    X = rng.standard_normal((60, 5))
    Y, model = targets(rng, X, 9), fg.RidgeCV(cv=3)
    assert_allclose(model.fit(X, Y).scores_, np.mean([model.fit(X, y).scores_ for y in Y.T], axis=0), 1e-8)


def test_targets_that_need_many_cycles_of_small_gains(rng):
    """The levels of a factor explain nearly all of a column, and add up to the intercept."""
    levels, year = np.arange(4000) // 20, np.arange(4000) % 20
    X = sp.csr_array(np.c_[rng.lognormal(15, 2, 200)[levels] * (1 + year / 100), np.eye(200)[levels]])
    Y = year[:, None] + 10 * rng.standard_normal((4000, 20))
    together, alone = fg.Lasso(2e-6).fit(X, Y), fg.Lasso(2e-6, tol=1e-12).fit(X, Y[:, :2])
    assert (objectives(together, X, Y)[:2] < objectives(alone, X, Y[:, :2]) * (1 + 1e-9)).all()
