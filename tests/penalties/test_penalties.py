from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers.sparse_problems import MODELS, fitted, problem, violation
from helpers.storages import STORAGES, patchy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import nnls
from sklearn import linear_model as sk
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks
from sweep.cases import Case
from sweep.checker.losses import Loss

import fastglm as fg
from fastglm.solvers import costs


def assert_optimal(X, y, alpha, model="gaussian", power=1, limit=2e-5, **options):
    found = fitted(X, y, alpha, model, **options | ({} if power == 1 else {"penalty": fg.Lp(power)}))
    assert violation(X, y, found.coef_, found.intercept_, alpha, model, power=power, **options) < limit
    return found


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("shape", [(150, 21), (40, 300)])
def test_every_family_reaches_the_optimum(rng, kernels, curvature, model, shape):
    X, y = problem(rng, *shape, model)
    found = assert_optimal(X, y, 0.03, model, sample_weight=rng.integers(3, size=len(y)) / 2)
    assert 0 < np.count_nonzero(found.coef_) < found.coef_.size


@pytest.mark.parametrize("model", ["gaussian", "poisson", "multinomial"])
@pytest.mark.parametrize("density", [0.1, 0.9])
@pytest.mark.parametrize("options", [{"l1_ratio": 0.5}, {"positive": True}, {"fit_intercept": False}])
def test_sparse_columns(rng, curvature, model, density, options):
    assert_optimal(*problem(rng, 120, 260, model, density=density), 0.02, model, **options)


@given(st.integers(0, 2**32), st.sampled_from(["gaussian", "binomial", "gamma", "multinomial"]), st.data())
def test_any_penalty_in_raw_units(seed, model, data):
    rng, n_columns = np.random.default_rng(seed), data.draw(st.sampled_from([1, 7, 33, 220]))
    X, y = problem(rng, 90, n_columns, model, raw=True, correlation=data.draw(st.sampled_from([0, 0.995])))
    options = {"l1_ratio": data.draw(st.sampled_from([0.3, 1])), "positive": data.draw(st.booleans())}
    assert_optimal(
        X, y, 10 ** rng.uniform(-1, 1), model, penalty_factor=rng.uniform(0.2, 5, n_columns), **options
    )


@pytest.mark.parametrize("name", STORAGES)
def test_storage_changes_nothing(rng, name):
    X = patchy(rng, 50, 230)
    y = X[:, :3].sum(axis=1) + rng.standard_normal(50) > 0
    for estimator in (
        fg.Lasso(0.04),
        fg.LogisticRegression(l1_ratio=1),
        fg.GLM(alpha=0.01, penalty=fg.Lp(0.5)),
    ):
        assert_allclose(
            clone(estimator).fit(STORAGES[name](X), y).coef_, estimator.fit(X, y).coef_, atol=1e-6
        )


def test_agrees_with_the_reference(rng):
    X, y = problem(rng, 80, 12, "binomial")
    for model, reference in (
        ("gaussian", fg.reference.elastic_net),
        ("binomial", fg.reference.logistic_elastic_net),
    ):
        coef, intercept = reference(X, y, 0.02, 0.7)
        found = fitted(X, y, 0.02, model, l1_ratio=0.7)
        assert_allclose([*found.coef_, found.intercept_], [*coef, intercept], atol=1e-6)


@pytest.mark.parametrize("n_targets", [None, 1, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lasso", {"alpha": 0.05}),
        ("ElasticNet", {"alpha": 0.05, "positive": True}),
        ("Ridge", {"positive": True}),
    ],
)
def test_agrees_with_scikit_learn(rng, name, options, n_targets):
    X, y = problem(rng, 60, 15)
    y, weights = y if n_targets is None else y[:, None] ** np.arange(1, n_targets + 1), rng.random(60)
    ours = getattr(fg, name)(**options).fit(X, y, weights)
    theirs = getattr(sk, name)(**options, tol=1e-12, max_iter=10**5).fit(X, y, weights)
    for attribute in {"coef_", "intercept_", "dual_gap_"} & vars(theirs).keys():
        assert np.shape(getattr(ours, attribute)) == np.shape(getattr(theirs, attribute))
        assert_allclose(getattr(ours, attribute), getattr(theirs, attribute), atol=2e-5)


def test_dual_gap_bounds_the_distance_to_the_optimum(rng, monkeypatch, no_small_tables):
    monkeypatch.setattr(costs, "hessian_fits", lambda *sizes: False)
    X, y = problem(rng, 60, 40, correlation=0.95)
    rough, exact = (fg.ElasticNet(0.01, tol=tol).fit(X, y) for tol in (0.5, 1e-16))

    def objective(model):
        return np.mean((y - model.predict(X)) ** 2) / 2 + 0.005 * np.sum(
            abs(model.coef_) + model.coef_**2 / 2
        )

    assert exact.dual_gap_ < 1e-7 < objective(rough) - objective(exact) <= rough.dual_gap_
    assert (exact.sparse_coef_ != sp.csr_array(exact.coef_[None])).nnz == 0


@pytest.mark.parametrize("shape", [(80, 20), (60, 300)])
@pytest.mark.parametrize(
    ("alpha", "l1_ratio", "n_free", "bounds"),
    [
        (0, 1, 0, (0, None)),
        (0.02, 1, 3, None),
        (0.02, 0.5, 3, (0, None)),
        (0.02, 0, 0, (-0.1, 0.1)),
        (0.02, 1, 0, None),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_dual_gap_is_a_bound_with_free_and_bounded_columns(
    rng, curvature, shape, alpha, l1_ratio, n_free, bounds
):
    X, y = problem(rng, *shape, correlation=0.95)
    factors = 1.0 * (np.arange(shape[1]) >= n_free)
    model = fg.ElasticNet(alpha, l1_ratio=l1_ratio, penalty_factor=factors, bounds=bounds)
    rough, exact = (
        clone(model).set_params(max_iter=1, tol=0.1).fit(X, y),
        model.set_params(tol=1e-14).fit(X, y),
    )

    def objective(found):
        charges = l1_ratio * abs(found.coef_) + (1 - l1_ratio) / 2 * found.coef_**2
        return np.mean((y - found.predict(X)) ** 2) / 2 + alpha * factors @ charges

    assert objective(rough) - objective(exact) <= rough.dual_gap_ + 1e-14
    assert exact.dual_gap_ < 1e-6


def test_a_nearly_perfect_fit_is_refined_against_the_rows(rng):
    X = rng.standard_normal((300, 1)) + 1e-5 * rng.standard_normal((300, 4))
    y = X @ [3e4, -2e4, 1e4, -2e4] + 1e-6 * rng.standard_normal(300)
    least = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())[1][0]
    found = fg.LinearRegression(bounds=(-1e6, 1e6)).fit(X, y)
    assert ((y - found.predict(X)) ** 2).sum() == pytest.approx(least, rel=1e-5)


@pytest.mark.parametrize("far", [1e5, 1e9, 1e14])
@pytest.mark.parametrize("model", ["binomial", "probit", "poisson", "negative binomial"])
@pytest.mark.parametrize(
    "options",
    [
        {"l1_ratio": 0.5},
        {"bounds": (-2, 2), "l1_ratio": 0},
        {"penalty": fg.Lp(1.5)},
        {"penalty": fg.GroupLasso([0, 0, 1])},
    ],
)
def test_a_far_row_that_is_fitted_perfectly_changes_nothing(rng, curvature, far, model, options):
    X = rng.standard_normal((400, 3))
    y = MODELS[model][2](rng, X @ [-1, 0.5, 0.2])
    X[0, 0], y[0], weights = far, 0, np.r_[0, np.ones(399)]
    expected = fitted(X, y, 0.01 / 399, model, weights, **options)
    assert_allclose(fitted(X, y, 0.01 / 400, model, **options).coef_, expected.coef_, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_far_rows_that_wall_in_a_softmax_fit(seed):
    X, y = problem(rng := np.random.default_rng(seed), 300, 8, "multinomial", correlation=0.95)
    X[:3, 0], X[3:5, 4] = 9_999_999, -99_999
    case = Case(Loss("softmax", "logit"), X, y).having(alpha=10 ** rng.uniform(-6, -3), l1_ratio=1)
    found = fitted(X, y, case.options["alpha"], "multinomial")
    assert found.n_iter_ < 300
    assert case.objective().shortfall(found.coef_, found.intercept_).gap < 1e-8


@pytest.mark.parametrize("n_rows", [300, 40_000])
def test_a_far_row_along_a_path_and_in_folds(rng, n_rows):
    X = rng.standard_normal((n_rows, 3))
    y = rng.logistic(X @ [1, -1, 0.5]) > 0
    X[0, 0], y[0], alphas = 999_999_999, True, np.geomspace(0.1, 1e-3, 25)
    expected = fg.regularization_path(X[1:], y[1:], "binomial", alphas=alphas * n_rows / (n_rows - 1))
    assert_allclose(fg.regularization_path(X, y, "binomial", alphas=alphas).coefs, expected.coefs, atol=1e-4)
    assert fg.GLMCV("binomial", alphas=alphas[-3:], cv=3).fit(X, y).coef_[0] > 0.5


@pytest.mark.parametrize("shape", [(80, 20), (40, 300)])
def test_non_negative_least_squares(rng, shape):
    X, y = problem(rng, *shape, raw=True)
    found = fg.LinearRegression(positive=True).fit(X, y)
    assert found.coef_.min() >= 0
    expected = nnls((X - X.mean(axis=0)) / X.std(axis=0), y - y.mean())[1]
    assert np.linalg.norm(y - found.predict(X)) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("power", [0.3, 0.8, 1.2, 1.5, 2, 4])
@pytest.mark.parametrize("model", ["gaussian", "binomial"])
def test_any_power_is_stationary(rng, curvature, model, power):
    found = assert_optimal(*problem(rng, 100, 12, model), 0.02, model, power)
    assert found.coef_.any()
    assert found.coef_.all() == (power > 1)


def test_a_bridge_penalty_balances_even_minute_coefficients(rng):
    X, y = problem(rng, 100, 4)
    assert assert_optimal(X * [1, 1e-3, 1e-5, 1e3], y, 10, power=1.5).coef_.all()


@pytest.mark.parametrize("power", [0, 0.25, 0.5, 0.9, 1.1, 3])
def test_one_column_gets_the_global_optimum(power):
    x, grid = np.array([-1.0, 1.0]), np.linspace(0, 3, 30_001)
    for slope in np.linspace(0.1, 3, 12):
        found = fg.GLM(alpha=0.6, penalty=fg.Lp(power)).fit(x[:, None], -slope * x).coef_[0]
        values = (grid - slope) ** 2 / 2 + 0.6 * grid**power * (grid > 0)
        assert -found == pytest.approx(grid[values.argmin()], abs=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_best_subset_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    X, y = problem(rng, 25, 9, correlation=[0.6, 0.99][seed % 2], raw=seed % 3 == 0)
    alpha = 10 ** rng.uniform(-2.3, -1)
    found, (coef, intercept) = (
        fg.GLM(alpha=alpha, penalty=fg.Lp(0)).fit(X, y),
        fg.reference.best_subset(X, y, alpha),
    )
    assert_allclose(found.predict(X), X @ coef + intercept, atol=1e-7)


@pytest.mark.parametrize("model", ["binomial", "poisson"])
def test_best_subset_of_a_glm_matches_exhaustive_search(rng, model):
    X, y = problem(rng, 80, 7, model, correlation=0.95)

    def objective(estimator, columns):
        z = columns @ estimator.coef_ + estimator.intercept_
        losses = (np.logaddexp(0, z) if model == "binomial" else np.exp(z)) - y * z
        return losses.mean() + 0.005 * np.count_nonzero(estimator.coef_)

    subsets = [X[:, list(subset)] for size in range(1, 8) for subset in combinations(range(7), size)]
    lowest = min(objective(fg.GLM(model).fit(columns, y), columns) for columns in subsets)
    assert objective(fg.GLM(model, alpha=0.005, penalty=fg.Lp(0)).fit(X, y), X) == pytest.approx(lowest)


def test_best_subset_finds_the_signal_among_many_columns(rng):
    X = problem(rng, 100, 1500)[0]
    y = X[:, [5, 700, 701]] @ [1, 2, -2] + 0.1 * rng.standard_normal(100)
    assert np.flatnonzero(fg.GLM(alpha=0.01, penalty=fg.Lp(0)).fit(X, y).coef_).tolist() == [5, 700, 701]


@pytest.mark.parametrize("model", ["gaussian", "binomial", "multinomial"])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_degenerate_columns(rng, curvature, model, storage):
    X, y = problem(rng, 150, 4, model)
    time, dummies = 1.7e9 + 1e6 * X[:, 0], np.eye(3)[rng.integers(3, size=150)]
    X = np.column_stack([np.full(150, 0.1), np.zeros(150), time, X[:, 1:], X[:, 1], dummies])
    found = assert_optimal(storage(X), y, 0.002, model)
    assert not found.coef_[..., :2].any()
    assert_optimal(storage(X), y, 0.002, model, penalty_factor=np.r_[0, 0, 0, 0, 1, 1, 0, 0, 0, 0])


@pytest.mark.parametrize("power", [0, 0.5, 1, 1.5])
def test_nothing_to_learn(rng, power):
    estimator = fg.GLM(alpha=0.1, penalty=fg.Lp(power))
    for X, y in ([[1.0, 2.0]], [3.0]), (rng.random((5, 300)), np.full(5, 3.0)):
        assert not estimator.fit(X, y).coef_.any()
        assert estimator.intercept_ == pytest.approx(3)


def test_a_step_into_a_flat_tail_is_undone(rng):
    X, y = problem(rng, 400, 6, "binomial")
    X[:, 5] = np.arange(400) == 0
    warm = fitted(X, y, 0.001, "binomial", warm_start=True)
    expected = warm.coef_.copy()
    warm.coef_[5] = 70 * (1 - 2 * y[0])
    warm.set_params(alpha=1e-5).fit(X, y, np.r_[0.1, np.ones(399)])
    assert_allclose(warm.set_params(alpha=0.001).fit(X, y).coef_, expected, atol=1e-4)


def test_unpenalised_columns_can_separate(rng):
    X, y = problem(rng, 80, 3, "binomial")
    frame = pd.DataFrame(X, columns=list("abc")).assign(leak=y)
    for options in {"l1_ratio": 1, "penalty_factor": {"leak": 0}}, {"penalty": fg.Lp(0)}, {"alpha": 0}:
        for positive in False, True:
            with pytest.warns(fg.SeparationWarning, match="leak"):
                fg.GLM("binomial", alpha=0.05, positive=positive).set_params(**options).fit(frame, y)


def test_extreme_strengths(rng):
    X, y = problem(rng, 30, 300)
    assert not fg.Lasso(1e308).fit(X, y).coef_.any()
    interpolating = fg.Lasso(1e-9).fit(X, y)
    assert np.count_nonzero(interpolating.coef_) == 29
    assert_allclose(interpolating.predict(X), y, atol=1e-6)


def test_factors_follow_a_frame(rng):
    X, y = problem(rng, 90, 2)
    frame = pd.DataFrame({"level": rng.choice(list("xyz"), 90), "a": X[:, 0], "b": X[:, 1]})
    dummies = np.column_stack([pd.get_dummies(frame.level), X])
    expected = fg.ElasticNet(0.02, penalty_factor=[0.1, 0.1, 0.1, 1, 9]).fit(dummies, y).coef_
    by_level = {"level": 5, "level[x]": 0.1, "level[y]": 0.1, "level[z]": 0.1, "b": 9}
    for factors in [0.1, 1, 9], [0.1, 0.1, 0.1, 1, 9], pd.Series({"b": 9, "level": 0.1}), by_level:
        assert_allclose(fg.ElasticNet(0.02, penalty_factor=factors).fit(frame, y).coef_, expected, atol=1e-10)


def test_ridge_factors_are_column_scales(rng):
    (X, y), factors = problem(rng, 30, 90), rng.uniform(0.5, 4, 90)
    scaled = fg.Ridge().fit(X / np.sqrt(factors), y)
    assert_allclose(
        fg.Ridge(penalty_factor=factors).fit(X, y).coef_, scaled.coef_ / np.sqrt(factors), atol=1e-7
    )


def test_warm_start_survives_any_change(rng):
    X, y = problem(rng, 90, 250, "multinomial")
    warm = fg.LogisticRegression(3, l1_ratio=1, warm_start=True)
    for columns, labels, positive in [
        (X, y, False), (X, y, True), (1e3 * X, y, False), (X, y % 3, False), (X[:, :9], y % 3, False),
    ]:  # fmt: skip
        cold = clone(warm.set_params(positive=positive)).fit(columns, labels)
        assert_allclose(
            warm.fit(columns, labels).predict_proba(columns), cold.predict_proba(columns), atol=1e-4
        )


def test_one_vs_rest_and_tall_data(rng):
    X, y = problem(rng, 40_000, 6, "multinomial")
    X[:, 5] = np.arange(40_000) % 9973 == 0  # a sample of the rows misses this column
    found = fg.LogisticRegression(0.2, l1_ratio=1, multi_class="ovr").fit(X, y)
    for k in range(4):
        assert violation(X, y == k, found.coef_[k], found.intercept_[k], 0.2 / len(y), "binomial") < 2e-5


@pytest.mark.parametrize("model", ["gaussian", "binomial"])
@pytest.mark.parametrize(("n_columns", "density"), [(20, 1), (5000, 0.01)])
def test_batches_give_the_same_optimum(rng, curvature, model, n_columns, density):
    X, y = problem(rng, 300, n_columns, model, density=density)
    estimator = fg.GLM(model, alpha=0.01, l1_ratio=0.9)
    streamed = clone(estimator).fit_batches(lambda: ((X[k : k + 100], y[k : k + 100]) for k in (0, 100, 200)))
    assert_allclose(streamed.coef_, estimator.fit(X, y).coef_, atol=1e-5)


def test_max_iter_is_reported(rng):
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        assert not fitted(*problem(rng, 90, 300, "poisson"), 0.01, "poisson", max_iter=1).converged_


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1_ratio": 1.5}, "l1_ratio must be"),
        ({"penalty": "l1"}, r"Lp\(1\)"),
        ({"penalty": fg.Lp(0), "l1_ratio": 0.5}, "not both"),
        ({"penalty_factor": [1, 1]}, "2 values, but X has 3"),
        ({"penalty_factor": [1, -1, 1]}, "at least 0"),
        ({"penalty_factor": [1, np.nan, 1]}, "finite"),
        ({"penalty_factor": {"age": 0}}, "'age', which is no column"),
        ({"positive": "yes"}, "positive must be"),
        ({"l1_ratio": 1, "solver": "gd"}, "Gradient descent"),
    ],
)
def test_bad_parameters(rng, options, message):
    with pytest.raises(ValueError, match=message):
        fg.GLM(alpha=0.1, **options).fit(*problem(rng, 20, 3))


@pytest.mark.parametrize("p", [-1, np.nan, np.inf, "1"])
def test_bad_power(p):
    with pytest.raises(ValueError, match="p must be"):
        fg.Lp(p)


@pytest.mark.parametrize("storage", [np.asarray, np.asfortranarray, sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_outside_the_working_set_is_named(rng, storage, bad):
    X, y = problem(rng, 30, 900)
    X[7, 555] = bad
    with pytest.raises(ValueError, match="column 555"):
        fg.Lasso().fit(storage(X), y)


@parametrize_with_checks(
    [fg.Lasso(), fg.ElasticNet(), fg.LogisticRegression(l1_ratio=0.5), fg.GLM(alpha=0.01, penalty=fg.Lp(1.5))]
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
