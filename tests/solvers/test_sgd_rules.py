"""The steps of stochastic gradient descent, against the reference, scikit-learn and the optimum."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.sgd_problems import KINDS, problem, stream, weights
from helpers.storages import STORAGES, patchy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import load_svmlight_files

import fastglm as fg
from fastglm import reference

ONCE = {"max_iter": 1, "tol": None, "shuffle": False}
MODES = [
    {},
    {"penalty": "elasticnet", "alpha": 0.03, "l1_ratio": 0.5},
    {"learning_rate": "constant", "alpha": 0.1},
    {"learning_rate": "invscaling", "penalty": "l1", "alpha": 0.05, "average": True},
    {"learning_rate": "constant", "eta0": 0.02, "alpha": 10.0, "average": 20},
]


def for_reference(kind, y):
    if kind in ("real", "binary"):
        return y, reference.squared_slope if kind == "real" else reference.logistic_slope
    return np.eye(10)[y], reference.softmax_slope if kind == "softmax" else reference.logistic_slope


@pytest.mark.parametrize("storage", ["rows", "float32", "csr"])
@pytest.mark.parametrize("kind", KINDS)
def test_kernels_follow_the_reference(kernels, kind, storage):
    model, X, y = problem(kind, 150, 19, max_iter=3, tol=None, shuffle=False, average=False, alpha=0.02)
    for l1_ratio in 0, 0.5:
        model.set_params(penalty="elasticnet", l1_ratio=l1_ratio).fit(STORAGES[storage](X), y)
        expected = reference.unit_free_sgd(
            X, *for_reference(kind, y), 0.02 * l1_ratio, 0.02 * (1 - l1_ratio), 3
        )
        assert_allclose(weights(model), np.c_[expected], atol=1e-10)
    for rate, power in ("constant", 0), ("invscaling", 0.4):
        model.set_params(penalty="l2", learning_rate=rate, power_t=0.4).fit(STORAGES[storage](X), y)
        expected = reference.textbook_sgd(X, *for_reference(kind, y), 0.01, power, 0.02, 3)
        assert_allclose(weights(model), np.c_[expected], atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [{}, {"penalty": "l1"}, {"penalty": None}, {"average": True}, {"average": 50}, {"fit_intercept": False}],
    ids=str,
)
@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("real", loss)
        for loss in ("squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive")
    ]
    + [("ovr", loss) for loss in ("log_loss", "hinge", "squared_hinge", "modified_huber", "huber")]
    + [("binary", loss) for loss in ("log_loss", "hinge", "perceptron", "squared_error")],
)
def test_textbook_rule_is_scikit_learns(kind, loss, options):
    options = {"loss": loss, "learning_rate": "invscaling", "eta0": 0.01, "alpha": 0.01, **ONCE, **options}
    model, X, y = problem(kind, **options)
    weight = np.linspace(0.5, 2, len(y))
    peer = getattr(linear_model, type(model).__name__)(**options).fit(X, y, sample_weight=weight)
    model.fit(X, y, sample_weight=weight)
    assert_allclose(weights(model), weights(peer), atol=1e-11)
    assert (model.coef_.shape, model.intercept_.shape) == (peer.coef_.shape, peer.intercept_.shape)
    assert (model.t_, model.n_iter_) == (peer.t_, peer.n_iter_)
    if hasattr(peer, "predict_proba"):
        assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=1e-10)


def test_long_runs_follow_the_reference(kernels):
    model, X, y = problem("binary", 900, max_iter=3, tol=None, shuffle=False, average=False)
    expected = reference.unit_free_sgd(X, y, reference.logistic_slope, l2=1e-4, epochs=3)
    assert_allclose(weights(model.fit(X, y)), np.c_[expected], atol=1e-10)


def test_rare_columns_follow_the_reference(kernels, rng):
    model, X, y = problem("real", 1500, max_iter=2, tol=None, shuffle=False, average=False)
    X[:, 1:4] *= rng.random((1500, 3)) < 0.01
    expected = reference.unit_free_sgd(X, y, reference.squared_slope, l2=1e-4, epochs=2)
    assert_allclose(weights(model.fit(X, y)), np.c_[expected], atol=1e-9)


@pytest.mark.parametrize("storage", ["rows", "csr"])
def test_average_is_exact_under_heavy_shrinkage(kernels, storage):
    model, X, y = problem("real", 120, learning_rate="constant", alpha=50.0, average=True, **ONCE)
    iterates = [
        np.c_[reference.textbook_sgd(X[:t], y[:t], reference.squared_slope, 0.01, l2=50)]
        for t in range(1, 121)
    ]
    assert_allclose(weights(model.fit(STORAGES[storage](X), y)), np.mean(iterates, axis=0), atol=1e-9)


@pytest.mark.parametrize("storage", STORAGES)
def test_storage_does_not_matter(storage):
    for kind, mode in ("real", 0), ("binary", 1), ("softmax", 0), ("ovr", 3):
        model, X, y = problem(kind, max_iter=3, tol=None, random_state=0, **MODES[mode])
        expected, stored = weights(model.fit(X, y)), STORAGES[storage](X)
        before = pickle.dumps(stored) if sp.issparse(stored) else np.array(stored).tobytes()
        assert_allclose(weights(model.fit(stored, y)), expected, atol=1e-10)
        assert before == (pickle.dumps(stored) if sp.issparse(stored) else np.array(stored).tobytes())


@pytest.mark.parametrize("shuffle", [False, True])
def test_storage_does_not_matter_for_a_large_table(kernels, rng, shuffle):
    model, X, y = problem("binary", 17003, max_iter=2, tol=None, random_state=0, shuffle=shuffle)
    wide = sp.hstack([sp.csr_array(X), sp.csr_array((len(y), 2000))], format="csr")
    for weight in None, 1.0 * (rng.random(len(y)) < 0.98):
        expected = model.fit(X, y, sample_weight=weight).coef_
        for stored in np.asfortranarray(X), sp.csr_array(X), wide:
            assert_allclose(model.fit(stored, y, sample_weight=weight).coef_[:, :11], expected, atol=1e-10)


@pytest.mark.parametrize("level", [2, 1.7e9])
@pytest.mark.parametrize("kind", ["real", "binary"])
def test_common_columns_among_many_rare_ones_are_centred_exactly(kernels, kind, level):
    model, X, y = problem(kind, 700, max_iter=3, tol=None, random_state=0)
    X[:, 0] += level
    wide = sp.hstack([sp.csr_array(X), sp.csr_array((len(y), 2000))], format="csr")
    expected = model.fit(X, y).coef_
    assert_allclose(model.fit(wide, y).coef_[..., :11], expected, atol=1e-10 if level == 2 else 1e-6)


@pytest.mark.parametrize("kind", ["binary", "softmax"])
def test_wide_rows_follow_the_reference(kernels, kind):
    model, X, y = problem(kind, 40, 2101, max_iter=2, tol=None, shuffle=False, average=False)
    y[:10] = np.arange(10) % (y.max() + 1)
    expected = reference.unit_free_sgd(X, *for_reference(kind, y), l2=1e-4, epochs=2)
    assert_allclose(weights(model.fit(X, y)), np.c_[expected], atol=1e-10)


def test_the_logistic_slope_is_exact_far_into_the_tails(kernels):
    model = fg.SGDClassifier(penalty=None, learning_rate="constant", eta0=1, fit_intercept=False, **ONCE)
    z, y = np.r_[np.linspace(-299, 299, 401), np.linspace(-2, 2, 99), -1e300, 1e300], np.arange(502) % 2
    steps = model.fit(sp.eye_array(502), y, offset=z).coef_[0]
    assert_allclose(steps, np.where(y, expit(-z), -expit(z)), rtol=1e-13, atol=1e-130)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_of_weight_zero_is_never_read(kernels, rng, bad):
    model, X, y = problem("real", 2000)
    kept = rng.random(2000) < 0.9
    expected = weights(problem("real")[0].partial_fit(X[kept], y[kept]))
    X[~kept] = bad
    assert_allclose(weights(model.partial_fit(X, y, 1.0 * kept)), expected, atol=1e-10)


def test_a_failed_sparse_chunk_leaves_the_columns_that_it_lacks():
    X = sp.csr_array(([1.0, np.inf], ([0, 1], [0, 1])), shape=(100, 11))
    model = fg.SGDRegressor().partial_fit(X[:1], [1.0])
    before = weights(model)
    with pytest.raises(ValueError, match="inf"):
        model.partial_fit(X, np.arange(100.0))
    assert_array_equal(weights(model), before)


@pytest.mark.parametrize("kind", KINDS)
@given(st.sampled_from(MODES), st.sets(st.integers(1, 299), max_size=12), st.booleans())
def test_chunks_equal_one_epoch(kind, mode, cuts, sparse):
    model, X, y = problem(kind, **mode, **ONCE)
    stream(model, sp.csr_array(X) if sparse else X, y, [0, *sorted(cuts), 300])
    assert_allclose(weights(model), weights(problem(kind, **mode, **ONCE)[0].fit(X, y)), atol=1e-9)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_single_rows_equal_one_epoch_and_survive_pickling(kind, mode):
    model, X, y = problem(kind, **mode, **ONCE)
    saved = pickle.dumps(stream(model, X, y, range(151)))
    model.predict(X), model.predict(X[:1]), model.coef_
    assert pickle.dumps(model) == saved
    resumed = stream(pickle.loads(saved), X, y, range(150, 301))
    assert_array_equal(weights(resumed), weights(stream(model, X, y, range(150, 301))))
    whole = problem(kind, **mode, **ONCE)[0].fit(X, y)
    assert_allclose(weights(model), weights(whole), atol=1e-9)
    assert_allclose(np.mean(model.loss_history_), whole.loss_history_[0])


@pytest.mark.parametrize(
    "loss", ["squared_error", "huber", "epsilon_insensitive", "poisson", "gamma", "tweedie"]
)
def test_every_regression_loss_streams_and_skips_zero_weights(kernels, rng, loss):
    _, X, y = problem("real")
    y, weight = np.exp(y / 3), rng.random(300) * (rng.random(300) < 0.7)
    kept = weight > 0
    model = fg.SGDRegressor(loss, max_iter=3, tol=None, random_state=0)
    expected = weights(model.fit(X[kept], y[kept], sample_weight=weight[kept]))
    assert_array_equal(weights(model.fit(X, y, sample_weight=weight)), expected)
    streamed = fg.SGDRegressor(loss).partial_fit(X[:99], y[:99], weight[:99])
    streamed.partial_fit(sp.csr_array(X[99:]), y[99:], weight[99:])
    expected = weights(model.set_params(**ONCE).fit(X[kept], y[kept], sample_weight=weight[kept]))
    assert_allclose(weights(streamed), expected, atol=1e-8)


def test_loss_history_scores_each_row_before_it_is_learned():
    model, X, y = problem("softmax", 60, learning_rate="constant", **ONCE)
    losses, streamed = [np.log(10)], problem("softmax", learning_rate="constant")[0]
    for i in range(59):
        streamed.partial_fit(X[i : i + 1], y[i : i + 1], classes=range(10))
        losses.append(-streamed.predict_log_proba(X[i + 1 : i + 2])[0, y[i + 1]])
    assert model.fit(X, y).loss_history_ == pytest.approx([np.mean(losses)])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("low", "high", "level"), [(0, 1000, 0), (0, 1000, 1e6), (1990, 2020, 0), (1.7e9, 1.7e9 + 100, 5)]
)
@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_raw_units_need_no_scaling(rng, loss, low, high, level, streamed):
    X = rng.uniform(low, high, (3000, 1))
    y = 3 * X[:, 0] + level + rng.standard_normal(3000)
    model = fg.SGDRegressor(loss, random_state=0)
    stream(model, X, y, range(0, 3001, 100)) if streamed else model.fit(X, y)
    assert model.coef_[0] == pytest.approx(3, abs=0.02)
    assert np.std(model.predict(X) - y) < 1.05


@given(st.lists(st.integers(-30, 30), min_size=12, max_size=12))
def test_units_change_nothing_without_a_penalty(exponents):
    model, X, y = problem("real", penalty=None, random_state=0)
    units, y_unit = 10.0 ** np.array(exponents[1:]), 10.0 ** exponents[0]
    expected = model.fit(X, y).coef_
    assert_allclose(model.fit(X * units, y * y_unit).coef_ * units / y_unit, expected, atol=1e-9)


@pytest.mark.parametrize(("loss", "family"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)])
@pytest.mark.parametrize("level", [-2, 9])
def test_log_link_reaches_the_batch_fit(rng, loss, family, level):
    X, offset = rng.uniform(0, [3500, 0.01], (20000, 2)), rng.standard_normal(20000) / 2
    mean = np.exp(X @ [0.001, -50] + offset + level)
    y = rng.gamma(2, mean / 2) if loss == "gamma" else rng.poisson(mean)
    model = fg.SGDRegressor(loss, penalty=None, random_state=0).fit(X, y, offset=offset)
    batch = fg.GLM(family=fg.Tweedie(family)).fit(X, y, offset=offset)
    assert_allclose(model.predict(X, offset), batch.predict(X, offset), rtol=0.05)
    assert model.score(X, y, offset=offset) == pytest.approx(batch.score(X, y, offset=offset), abs=1e-3)


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_mostly_zero_targets_keep_their_mean_in_one_pass(rng, loss):
    X = rng.standard_normal((40000, 3))
    y = rng.poisson(0.05 * np.exp(X @ [0.5, -0.3, 0])) * rng.gamma(2, 1e4, 40000)
    model = fg.SGDRegressor(loss).partial_fit(X, y)
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.15)
    assert_allclose(model.coef_, [0.5, -0.3, 0], atol=0.1)


@pytest.mark.parametrize("n_zeros", [1, 9, 300])
def test_a_table_may_start_with_counts_of_zero(kernels, rng, n_zeros):
    _, X, _ = problem("real")
    y = rng.poisson(2, 300) * (np.arange(300) >= n_zeros)
    expected = weights(stream(fg.SGDRegressor("poisson"), X, y, range(301)))
    assert_allclose(weights(fg.SGDRegressor("poisson").partial_fit(X, y)), expected, atol=1e-9)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_penalties_reach_the_optimum_with_exact_zeros(rng, l1_ratio):
    X = patchy(rng, 5000, 20, 0.3) * np.geomspace(0.5, 5, 20)
    y = X[:, ::5] @ [2, -1, 1, 0.5] + rng.standard_normal(5000)
    model = fg.SGDRegressor(penalty="elasticnet", alpha=0.1, l1_ratio=l1_ratio, random_state=0).fit(X, y)
    best = linear_model.ElasticNet(0.1, l1_ratio=l1_ratio) if l1_ratio else linear_model.Ridge(500)
    assert_allclose(model.coef_, best.fit(X, y).coef_, atol=0.02)
    assert np.sum(model.coef_ == 0) >= np.sum(best.coef_ == 0) - 1


def test_sorted_rows_are_mixed_well(rng):
    X = rng.standard_normal((40000, 5))
    y = X.sum(axis=1) + rng.logistic(size=40000) > 0
    order = np.lexsort((X[:, 0], y))
    model = fg.SGDClassifier(max_iter=2, tol=None, random_state=0).fit(X[order], y[order])
    assert_allclose(weights(model), weights(fg.LogisticRegression().fit(X, y)), atol=0.04)


@pytest.mark.parametrize("kind", ["binary", "softmax"])
def test_a_sample_of_a_long_shuffled_table_gives_its_scales(kernels, rng, kind):
    X = rng.normal([2000, 0, 5], [10, 1e-3, 1], (80_000, 3))
    y = np.digitize(
        (X - X.mean(0)) @ [0.1, 1e3, 1] + rng.logistic(size=len(X)), [0, 1 if kind == "softmax" else 99]
    )
    model = fg.SGDClassifier(penalty=None, max_iter=2, tol=None, random_state=0).fit(X, y)
    assert model._state["is_sampled"]
    assert model._state["tallied"] == pytest.approx(len(X), abs=1500)
    best = fg.LogisticRegression(alpha=0).fit(X, y)
    assert_allclose(model.predict_proba(X), best.predict_proba(X), atol=0.02)
    assert_allclose(weights(model), weights(clone(model).fit(sp.csr_array(X), y)), rtol=1e-7)


@pytest.mark.parametrize("n_rows", [1, 7, 16384, 20011])
def test_a_shuffle_has_each_row_once(kernels, n_rows):
    kernels.shuffle_rows(order := np.empty(n_rows, np.int64), 5)
    assert_array_equal(np.sort(order), np.arange(n_rows))


def test_a_tiny_first_value_does_no_harm(rng):
    X = patchy(rng, 4000, 5, 0.2)
    X[:3] = 1e-9 * rng.standard_normal((3, 5))
    y = X.sum(axis=1) + rng.standard_normal(4000)
    assert_allclose(fg.SGDRegressor(penalty=None).partial_fit(X, y).coef_, 1, atol=0.15)


def test_degenerate_columns_give_the_right_fitted_values(rng):
    x, dummies = rng.standard_normal(2000), np.eye(3)[rng.integers(3, size=2000)]
    rounding = np.where(rng.random(2000) < 0.5, 0.1 + 0.2, 0.3)
    X, truth = np.c_[x, x, 0 * x, np.full(2000, 7.7), rounding, dummies], 2 * x + dummies @ [1, 2, 3]
    model = fg.SGDRegressor(penalty=None, random_state=0).fit(X, truth + rng.normal(0, 0.1, 2000))
    assert_allclose(model.predict(X), truth, atol=0.03)
    assert_array_equal(model.coef_[2:4], 0)


def test_a9a_accuracy_matches_the_batch_fit(shared_data):
    X, y, X_test, y_test = load_svmlight_files([shared_data / "a9a/a9a", shared_data / "a9a/a9a.t"])
    batch = fg.LogisticRegression().fit(X, y).score(X_test, y_test)
    assert fg.SGDClassifier(random_state=0).fit(X, y).score(X_test, y_test) == pytest.approx(batch, abs=0.003)
