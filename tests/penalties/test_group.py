import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers.sparse_problems import MODELS, breach, fitted, problem
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone

import fastglm as fg


def assert_optimal(X, y, alpha, model, labels, **options):
    found = fitted(X, y, alpha, model, penalty=fg.GroupLasso(labels), **options)
    assert found.converged_
    assert breach(X, y, found.coef_, found.intercept_, alpha, model, groups=labels, **options) < 5e-5
    return found


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("shape", [(150, 21), (45, 300)])
def test_every_family_keeps_or_drops_whole_groups(rng, kernels, curvature, model, shape):
    X, y = problem(rng, *shape, model)
    labels, weights = rng.permutation(shape[1]) // 3, rng.integers(3, size=len(y)) / 2
    family, link = MODELS[model][:2]
    options = {"link": link, "penalty": fg.GroupLasso(labels), "sample_weight": weights}
    top = fg.regularization_path(X, y, family, alphas=1, **options).alphas[0]
    found = assert_optimal(X, y, 0.4 * top, model, labels, sample_weight=weights)
    assert set(np.bincount(labels, np.atleast_2d(found.coef_).any(axis=0))) == {0, 3}


@given(st.integers(0, 2**32), st.sampled_from(["gaussian", "poisson", "multinomial"]), st.data())
def test_any_groups_in_raw_units_within_bounds(seed, model, data):
    rng, n_columns = np.random.default_rng(seed), data.draw(st.sampled_from([2, 9, 40, 220]))
    density, correlation = data.draw(st.sampled_from([(1, 0), (1, 0.99), (0.2, 0.5)]))
    X, y = problem(rng, 90, n_columns, model, raw=True, density=density, correlation=correlation)
    labels = rng.integers(1 + n_columns // data.draw(st.sampled_from([2, 20])), size=n_columns)
    options = {
        "penalty_factor": rng.uniform(0.2, 5, n_columns)[labels],
        "standardize": data.draw(st.booleans()),
    }
    options["bounds"] = data.draw(st.sampled_from([(-np.inf, np.inf), (0, np.inf), (-1e-3, 1e-2), (1e-6, 1)]))
    assert_optimal(X, y, 10 ** rng.uniform(-1.5, 0), model, labels, **options)


def test_orthonormal_groups_shrink_in_closed_form(rng):
    X, y = np.linalg.qr(rng.standard_normal((40, 9)))[0] * 40**0.5, rng.standard_normal(40)
    penalty = fg.GroupLasso([0, 0, 0, 0, 1, 1, 2, 2, 3])
    parts = np.split(X.T @ y / 40, [4, 6, 8])
    expected = np.concatenate([w * max(1 - 0.12 * len(w) ** 0.5 / np.linalg.norm(w), 0) for w in parts])
    assert 0 < np.count_nonzero(expected) < 9
    assert_allclose(fg.GLM(alpha=0.12, penalty=penalty, fit_intercept=False).fit(X, y).coef_, expected)
    assert_allclose(penalty.prox(np.concatenate(parts)[:, None], 0.12)[:, 0], expected)


def test_groups_of_one_are_the_lasso(rng):
    X, y = problem(rng, 60, 250)
    assert_allclose(
        fg.GLM(alpha=0.05, penalty=fg.GroupLasso()).fit(X, y).coef_, fg.Lasso(0.05).fit(X, y).coef_
    )


def test_every_way_to_give_groups(rng):
    X, y = problem(rng, 120, 3)
    frame = pd.DataFrame({"a": X[:, 0], "site": rng.choice(list("xyz"), 120), "b": X[:, 1], "c": X[:, 2]})
    dummies = np.c_[X[:, 0], pd.get_dummies(frame.site), X[:, 1:]]

    def coef(table, groups):
        return fg.GLM(alpha=0.02, penalty=fg.GroupLasso(groups)).fit(table, y).coef_

    assert_allclose(coef(frame, None), coef(dummies, [0, 1, 1, 1, 2, 3]), atol=1e-9)
    for groups in (
        ["p", "s", "b", "p"],
        [7, 1, 1, 1, 2.5, 7],
        {"a": 0, "c": 0},
        pd.Series({"c": "u", "a": "u"}),
    ):
        assert_allclose(coef(frame, groups), coef(dummies, [0, 1, 1, 1, 2, 0]), atol=1e-9)


def test_a_formula_gives_a_group_for_each_term(rng):
    frame = pd.DataFrame(rng.standard_normal((300, 2)), columns=["a", "b"]).eval("y = sin(2 * a)")
    found = fg.GLM(alpha=0.02, penalty=fg.GroupLasso(), formula="y ~ bs(a, df=5) + bs(b, df=5)").fit(frame)
    assert found.coef_[:5].all() and not found.coef_[5:].any()


@pytest.mark.parametrize("model", ["gaussian", "binomial", "multinomial"])
@pytest.mark.parametrize(("n_columns", "density"), [(400, 1), (12_000, 0.002)])
def test_a_path_starts_empty_and_stays_optimal(rng, model, n_columns, density):
    X, y = problem(rng, 80, n_columns, model, density=density)
    labels = np.arange(n_columns) // 4
    path = fg.regularization_path(X, y, model, alphas=20, eps=0.2, penalty=fg.GroupLasso(labels))
    assert path.n_nonzero[0] == 0 < path.n_nonzero[1]
    for k in 0, 1, 10, 19:
        assert breach(X, y, path.coef(k), path.intercepts[k], path.alphas[k], model, groups=labels) < 5e-5


def test_cross_validation_finds_the_groups(rng):
    X = rng.standard_normal((400, 24))
    z, penalty = X[:, 4:8].sum(axis=1), fg.GroupLasso(np.arange(24) // 4)
    search = fg.GLMCV(penalty=penalty, alphas=15, rule="1se").fit(X, rng.normal(z))
    assert np.flatnonzero(search.coef_).tolist() == [4, 5, 6, 7]
    search = fg.LogisticRegressionCV(penalty=penalty, alphas=[300, 25]).fit(X, rng.logistic(z) > 0)
    assert np.flatnonzero(search.coef_).tolist() == [4, 5, 6, 7]


def test_batches_give_the_same_optimum(rng):
    X, y = problem(rng, 200, 30, "poisson", density=0.3)
    model, X = fg.GLM("poisson", alpha=0.02, penalty=fg.GroupLasso(np.arange(30) % 7)), sp.csr_array(X)
    streamed = clone(model).fit_batches(lambda: [(X[:90], y[:90]), (X[90:], y[90:])])
    assert_allclose(streamed.coef_, model.fit(X, y).coef_, atol=1e-6)


@pytest.mark.parametrize("groups", [None, [1, 1, 2], np.array(list("aab")), {0: "a"}, pd.Series([1, 1, 2])])
def test_it_is_saved(rng, tmp_path, groups):
    X, y = problem(rng, 40, 3)
    model = fg.GLM(alpha=0.1, penalty=fg.GroupLasso(groups), bounds={1: (0, None)}, standardize=True).fit(
        X, y
    )
    model.save(tmp_path / "model")
    assert_allclose(clone(fg.load(tmp_path / "model")).fit(X, y).coef_, model.coef_)


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ([0, 1], {}, "2 values, but X has 3"),
        (2, {}, "1 values, but X has 3"),
        ([[0, 1], [2]], {}, "one label"),
        ([0, np.nan, 1], {}, "none missing"),
        ({"age": 1}, {}, "'age', which is no column"),
        ([0, 0, 1], {"penalty_factor": [1, 2, 3]}, "'x0' and 'x1' are in one group"),
        (None, {"l1_ratio": 0.5}, "not both"),
    ],
)
def test_bad_groups(rng, groups, options, message):
    with pytest.raises(ValueError, match=message):
        fg.GLM(alpha=0.1, penalty=fg.GroupLasso(groups), **options).fit(*problem(rng, 20, 3))


def test_a_positive_group_of_dummies_and_one_huge_column(rng):
    """Steps that are all rounding must not be combined into a long one."""
    for _ in range(8):
        dummies = rng.random((94, 2)) < 0.5
        X = np.column_stack([1e5 * rng.standard_normal(94), dummies, ~dummies])
        y, penalty = rng.logistic(X[:, 0] / 1e5) > 0, fg.GroupLasso([0] * 5)
        path = fg.regularization_path(X, y, "binomial", penalty=penalty, positive=True, alphas=12)
        assert (path.coefs[1:, 0] > 0).all()


@pytest.mark.parametrize("seed", range(6))
def test_softmax_on_sparse_columns_in_large_units(seed):
    """Rounding gives a move that all the classes share a curvature far above the penalty's."""
    rng = np.random.default_rng(seed)
    X = (rng.standard_normal((20, 8)) + 10 ** rng.uniform(0, 4, 8)) * 10 ** rng.uniform(-1, 6, 8)
    model, y = fg.LogisticRegression(alpha=0.006, penalty=fg.GroupLasso([0] * 6 + [1] * 2)), np.arange(20) % 7
    found, centred = clone(model).fit(sp.csr_array(X), y), model.fit(X - X.mean(axis=0), y)
    assert found.converged_
    assert_allclose(found.predict_proba(X), centred.predict_proba(X - X.mean(axis=0)), atol=1e-3)
