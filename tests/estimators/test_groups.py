"""fit_groups, against a fit of each group alone."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from helpers.memory import peak_bytes
from helpers.optimality import draw
from helpers.storages import STORAGES, patchy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import fastglm as fg
from fastglm.fitting import groups as fitting


@pytest.fixture
def data(rng):
    """Five uneven groups, whose rows are mixed."""
    X, groups = patchy(rng, 900, 4), rng.choice([7, -2, 40, 3, 11], 900, p=[0.4, 0.2, 0.2, 0.1, 0.1])
    return X, X[:, 0] * np.sin(groups) - X[:, 1] / 2, groups


@pytest.fixture
def kernel_only(monkeypatch):
    """No group may be left to the usual solvers."""
    monkeypatch.setattr(fitting, "solve", None)


def assert_as_alone(model, X, y, groups, weights=None, offset=None, tol=2e-5):
    found = fg.fit_groups(model, X, y, groups, weights, offset)
    assert_array_equal(found.groups_, np.unique(groups))
    assert found.converged_.all()
    for k, label in enumerate(found.groups_):
        own = groups == label
        weights_of, offset_of = (None if part is None else part[own] for part in (weights, offset))
        alone = clone(model).fit(X[own], y[own], weights_of, offset_of)
        assert_allclose(found.coef_[k], np.squeeze(alone.coef_), tol, tol)
        assert_allclose(found.intercept_[k], np.squeeze(alone.intercept_), tol, tol)
        for method in ["predict"] + ["predict_proba"] * hasattr(alone, "classes_"):
            expected = getattr(alone, method)(X[own], offset=offset_of)
            assert_allclose(1.0 * getattr(found, method)(X, groups, offset)[own], 1.0 * expected, tol, tol)
    return found


LOSSES = [("gaussian", "identity"), ("gaussian", "log"), ("poisson", "log"), ("poisson", "identity")]
LOSSES += [("binomial", link) for link in ("logit", "probit", "cloglog")]
LOSSES += [("gamma", "log"), ("gamma", "inverse"), ("inverse_gaussian", "log"), (fg.Tweedie(1.5), "log")]
LOSSES += [(fg.NegativeBinomial(3), "log"), (fg.Huber(0.3), "identity")]


@pytest.mark.parametrize(("family", "link"), LOSSES, ids=str)
def test_every_family_is_fitted_in_the_kernel(kernels, kernel_only, rng, data, family, link):
    X, signal, groups = data
    y = draw(rng, family, link, signal)
    assert_as_alone(fg.GLM(family, link), X, y, groups)
    ridge = fg.GLM(family, link, 0.1, penalty_factor=[0, 1, 2, 1])
    assert_as_alone(
        ridge, X * [1e4, 1, 1, 1] + [0, 9, 0, 0], y, groups, rng.integers(3, size=900), signal / 50
    )


@pytest.mark.parametrize("width", [1, 2, 3, 8, 9, 17, 40])
def test_any_width_and_length(kernels, kernel_only, rng, width):
    groups = np.repeat(np.arange(11), np.arange(1, 12) ** 2)
    X = rng.standard_normal((len(groups), width))
    assert_as_alone(fg.Ridge(0.5), X, X[:, 0] + rng.standard_normal(len(X)), groups, tol=1e-9)


@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (fg.LogisticRegression(threshold=0.7), 2),
        (fg.LogisticRegression(class_weight="balanced"), 2),
        (fg.LogisticRegression(class_weight="balanced"), 3),
        (fg.LogisticRegression(0), 3),
        (fg.LogisticRegression(multi_class="ovr", class_weight={1: 3}), 3),
        (fg.LogisticRegression(fit_intercept=False), 2),
        (fg.LogisticRegression(l1_ratio=1), 2),
        (fg.Lasso(0.05), 9),
        (fg.GLM("poisson", alpha=0.1, standardize=True), 9),
        (fg.BayesianRidge(), 9),
        (fg.LinearRegression(positive=True), 9),
        (fg.GLM(alpha=0.01, penalty=fg.Lp(0.5)), 9),
    ],
    ids=str,
)
def test_other_estimators(rng, data, model, n_classes):
    X, signal, groups = data
    y = np.digitize(signal + rng.logistic(size=900), np.linspace(-3, 3, n_classes + 1)[1:-1])
    assert_as_alone(model, X, y, groups, rng.integers(3, size=900))


@pytest.mark.parametrize("options", [{"alpha": 0}, {"alpha": 3}, {"fit_intercept": False}], ids=str)
def test_softmax_is_fitted_in_the_kernel(kernels, kernel_only, rng, data, options):
    X, signal, groups = data
    y = np.digitize(signal + rng.logistic(size=900), [-1, 0, 1])
    assert_as_alone(fg.LogisticRegression(**options), np.c_[X, 2 * X[:, 0]], y, groups, rng.random(900))


def test_a_group_that_lacks_a_class_is_separated(kernels, kernel_only, rng, data):
    X, _, groups = data
    y = rng.integers(3 - (groups == 7))
    with pytest.warns(fg.SeparationWarning, match=r"1 of 5 groups \(7\)"):
        found = fg.fit_groups(fg.LogisticRegression(), X, y, groups)
    two = fg.LogisticRegression(0.5).fit(X[groups == 7], y[groups == 7])  # softmax halves the penalty
    assert_allclose(found.predict_proba(X, 7), np.c_[two.predict_proba(X), np.zeros(900)], atol=1e-5)


@pytest.mark.parametrize("alpha", [1, [1, 90]])
def test_several_targets(data, alpha):
    X, signal, groups = data
    found = assert_as_alone(fg.Ridge(alpha), X, np.c_[signal, signal**2], groups)
    assert found.to_frame().output.tolist() == [0, 1] * 5


def test_each_group_has_its_own_theta(rng, data):
    X, signal, groups = data
    y, model = rng.poisson(rng.gamma(2, np.exp(signal))), fg.GLM(fg.NegativeBinomial())
    found = assert_as_alone(model, X, y, groups)
    assert found.theta_[0] == pytest.approx(model.fit(X[groups == -2], y[groups == -2]).theta_)


def test_a_family_of_ones_own(rng, data):
    class Counts(fg.Family):
        bounds = 0, np.inf

        def deviance(self, y, mean):
            return 2 * (y * np.log(np.maximum(y, 1e-300) / mean) - y + mean)

        def variance(self, mean):
            return mean

    X, signal, groups = data
    y = rng.poisson(np.exp(signal))
    own, built_in = (fg.fit_groups(fg.GLM(family), X, y, groups) for family in (Counts(), "poisson"))
    assert_allclose(own.coef_, built_in.coef_, atol=1e-5)


def test_every_storage_and_thread_count(kernel_only, data):
    X, y, groups = data
    expected = fg.fit_groups(fg.Ridge(), X, y, groups)
    for name, storage in STORAGES.items():
        found = fg.fit_groups(fg.Ridge(), storage(X), y, groups)
        assert_allclose(found.coef_, expected.coef_, atol=1e-10, err_msg=name)
        assert_allclose(found.predict(storage(X), groups), expected.predict(X, groups), 1e-8, err_msg=name)
    X, y, groups = np.tile(X, (30, 1)), np.tile(y, 30) > 0, np.arange(27_000) % 97
    one, many = (fg.fit_groups(fg.LogisticRegression(n_jobs=n), X, y, groups) for n in (1, 5))
    assert_array_equal(one.coef_, many.coef_)


NAMES = np.array(list("edcba"))
LABELS = {
    "small integers": lambda codes: codes.astype(np.int8) * 31,
    "large integers": lambda codes: codes.astype(np.uint64) * 2**61,
    "floats": lambda codes: codes / 2,
    "months": lambda codes: codes.astype("M8[M]"),
    "strings": lambda codes: NAMES[codes],
    "a list": lambda codes: NAMES[codes].tolist(),
    "pandas text": lambda codes: pd.Series(NAMES[codes]),
    "categories": lambda codes: pd.Series(pd.Categorical(NAMES[codes], list("zedcba"))),
    "nullable": lambda codes: pd.Series(codes, dtype="Int64"),
    "polars": lambda codes: pl.Series(NAMES[codes]).cast(pl.Categorical),
    "arrow": lambda codes: pa.chunked_array([NAMES[codes]]),
}


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("order", ["mixed", "ascending", "descending"])
def test_labels_of_any_kind_in_any_order(data, kind, order, tmp_path):
    X, y, codes = *data[:2], np.unique(data[2], return_inverse=True)[1]
    codes = {"mixed": codes, "ascending": np.sort(codes), "descending": np.sort(codes)[::-1]}[order]
    groups = LABELS[kind](codes)
    fg.fit_groups(fg.Ridge(), X, y, groups).save(tmp_path / "models")
    found = fg.load(tmp_path / "models")
    assert_array_equal(found.groups_, np.unique(np.asarray(groups)))
    assert_allclose(found.predict(X, groups), fg.fit_groups(fg.Ridge(), X, y, codes).predict(X, codes))
    assert found.predict(X[:9], np.asarray(groups)[0])[0] == found.predict(X, groups)[0]


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(1, 9), st.integers(0, 2)), min_size=1, max_size=9))
def test_any_runs_of_labels_and_weights(runs):
    labels, lengths, weights = np.transpose([*runs, (0, 1, 1)])
    groups, weights = labels.repeat(lengths), weights.repeat(lengths)
    y = np.sin(np.arange(len(groups)))
    found = fg.fit_groups(fg.Ridge(), np.zeros((len(y), 1)), y, groups, weights)
    assert_array_equal(found.groups_, np.unique(groups[weights > 0]))
    means = [np.average(y, weights=weights * (groups == label)) for label in found.groups_]
    assert_allclose(found.intercept_, means, atol=1e-12)


@pytest.mark.parametrize(
    "model", [fg.GLM("poisson"), fg.PoissonRegressor(0.1), fg.LinearRegression()], ids=repr
)
def test_a_frame_whose_groups_have_a_few_of_many_levels(kernels, kernel_only, rng, model):
    shop = rng.integers(100, size=12_000)
    frame = pd.DataFrame({"item": pd.Categorical(3 * shop + rng.integers(5, size=12_000))})
    frame = frame.assign(price=rng.random(12_000), size=shop / 7)
    y = rng.poisson(5 + 5 * frame.price)
    found = fg.fit_groups(model, frame, y, shop)
    for own in shop == 0, shop == 57:
        expected = clone(model).fit(frame[own], y[own]).predict(frame[own])
        assert_allclose(found.predict(frame.iloc[:, ::-1], shop)[own], expected, 1e-5)
    assert_array_equal(found.to_frame()["price"], found.coef_[:, -2])
    assert not found.coef_[:, -1].any()


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_dependent_columns_get_what_they_would_alone(kernel_only, rng, data, family):
    X, signal, groups = data
    X = np.c_[X, X[:, 0] - 2 * X[:, 1], 3 * X[:, 0], groups]
    assert_as_alone(fg.GLM(family), X, draw(rng, family, "log", signal), groups)


def test_a_formula_with_a_response_a_spline_and_an_offset(kernel_only, rng, data):
    X, signal, groups = data
    frame = pd.DataFrame({"x": X[:, 0], "years": rng.uniform(1, 9, 900), "kind": rng.choice(list("uv"), 900)})
    frame["claims"] = rng.poisson(frame.years * np.exp(signal))
    formula = "claims ~ bs(x, knots=[0], lower_bound=-4, upper_bound=4) + kind + offset(log(years))"
    found = fg.fit_groups(model := fg.GLM("poisson", formula=formula), frame, groups=groups)
    own = frame[groups == 7]
    assert_allclose(found.predict(own, 7), model.fit(own).predict(own), 1e-5)


def test_hard_and_large_groups_go_to_the_usual_solvers(rng):
    groups = np.r_[np.zeros(30_000), 1 + np.arange(900) % 3]
    X = rng.standard_normal((len(groups), 2))
    y = rng.poisson(np.exp(X[:, 0]))
    X[groups == 1, 1] = X[groups == 1, 0] + 1e-6 * X[groups == 1, 1]
    X[-1, 0], y[-1] = -1e9, 0
    assert_as_alone(fg.GLM("poisson"), X, y, groups, tol=1e-4)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_separated_and_small_groups_are_flagged_and_spoil_no_other(kernels, kernel_only, rng, link):
    groups = np.repeat(["all ones", "fine", "full", "partly", "tiny"], [60, 60, 60, 60, 2])
    X = np.c_[rng.standard_normal(242), np.arange(242) % 10 == 0]
    y = np.select(
        [groups == "all ones", groups == "full", X[:, 1] > 0],
        [True, X[:, 0] > 0, (groups == "partly") | (np.arange(242) % 20 == 0)],
        rng.random(242) < 0.5,
    )
    with (
        pytest.warns(fg.SeparationWarning, match=r"3 of 5 groups \('all ones', 'full', 'partly'\)"),
        pytest.warns(ConvergenceWarning, match=r"\('tiny'\), there are fewer rows"),
    ):
        found = fg.fit_groups(fg.GLM("binomial", link), X, y, groups)
    assert found.status_.tolist() == ["separated", "converged", "separated", "separated", "too small"]
    assert found.converged_.tolist() == [False, True, False, False, False]
    assert_allclose(found.coef_[1], fg.GLM("binomial", link).fit(X[60:120], y[60:120]).coef_, atol=1e-5)
    assert_allclose(found.predict(X, groups)[groups == "full"], y[groups == "full"], atol=1e-6)


def test_separation_is_found_after_a_step_that_underflows():
    with pytest.warns(fg.SeparationWarning):
        found = fg.fit_groups(
            fg.GLM("binomial", alpha=1), np.eye(3), [0, 0, 1], [1, 2, 2], offset=[9.5, 0, 0]
        )
    assert found.status_.tolist() == ["separated", "converged"]


def test_a_small_group_counts_only_its_own_levels():
    frame = pd.DataFrame({"x": np.sin(np.arange(12)), "kind": list("aabb" + "cdef" + "gggg")})
    with pytest.warns(ConvergenceWarning, match="fewer rows"):
        found = fg.fit_groups(fg.GLM(), frame, np.arange(12), np.arange(12) // 4)
    assert found.status_.tolist() == ["converged", "too small", "converged"]


def test_a_smooth_term_does_not_make_a_group_too_small(rng):
    frame = pd.DataFrame({"x": rng.random(108), "y": rng.standard_normal(108)})
    found = fg.fit_groups(fg.GLM(formula="y ~ s(x, k=10)"), frame, groups=np.arange(108) < 8)
    assert found.converged_.all()


def test_too_few_iterations_are_flagged(data):
    X, signal, groups = data
    with pytest.warns(ConvergenceWarning, match="5 of 5 groups.*did not converge"):
        assert not fg.fit_groups(fg.GLM("poisson", max_iter=1), X, np.exp(signal), groups).converged_.any()


def test_saving_pickling_and_frames(data, tmp_path):
    X, signal, groups = data
    frame = pd.DataFrame({"status": X[:, 0], "kind": np.where(X[:, 1] > 0, "u", "v")})
    found = fg.fit_groups(fg.LogisticRegression(threshold=0.8), frame, np.where(signal > 0, "y", "n"), groups)
    found.save(tmp_path / "models")
    for copy in fg.load(tmp_path / "models"), pickle.loads(pickle.dumps(found)):
        assert_array_equal(copy.predict(frame, groups), found.predict(frame, groups))
        assert_array_equal(copy.predict_proba(frame, groups), found.predict_proba(frame, groups))
        pd.testing.assert_frame_equal(copy.to_frame(), found.to_frame())
        assert repr(copy) == "<GroupModels of 5 groups: 5 converged>"
    names = ["group", "status", "n_rows", "intercept", "coef:status", "kind[u]", "kind[v]"]
    assert found.to_frame("polars").columns == found.to_frame("pyarrow").column_names == names
    assert found.to_frame().loc[7, "n_rows"] == sum(groups == 7)


def test_bad_input_is_named(data):
    X, y, groups = data
    spoiled = np.where(np.arange(900)[:, None] == 5, [0, 0, np.nan, 0], X)
    for cause, arguments in [
        ("fixed penalty", (fg.LassoCV(), X, y, groups)),
        ("fixed penalty", (fg.SGDRegressor(), X, y, groups)),
        ("fixed penalty", (fg.GLM, X, y, groups)),
        (f"In group {groups[5]}.*NaN.* column 2", (fg.GLM(), spoiled, y, groups)),
        ("900 rows and groups has 899", (fg.GLM(), X, y, groups[1:])),
        ("1d array", (fg.GLM(), X, y, np.c_[groups, groups])),
        ("not None", (fg.GLM(), X, y, None)),
        ("missing labels", (fg.GLM(), X, y, spoiled[:, 2] * 0)),
        ("missing labels", (fg.GLM(), X, y, ["a"] * 899 + [np.nan])),
        ("missing labels", (fg.GLM(), X, y, pd.Series(["a"] * 899 + [None]))),
        ("missing labels", (fg.GLM(), X, y, [1] * 899 + [pd.NA])),
        ("the limit is", (fg.Ridge(), sp.csr_array((900, 10**6)), y, np.arange(900))),
    ]:
        with pytest.raises(ValueError, match=cause):
            fg.fit_groups(*arguments)
    found = fg.fit_groups(fg.GLM(), X, y, groups)
    for cause, arguments in [
        ("label 8, which has no model", (X, groups + (groups == 7))),
        ("label '7', which has no model", (X, "7")),
        ("NaN.* column 2", (spoiled, groups)),
        ("expecting 4", (X[:, 1:], groups)),
    ]:
        with pytest.raises(ValueError, match=cause):
            found.predict(*arguments)
    found.coef_ = found.coef_[:2]
    with pytest.raises(ValueError, match="shapes of coef_"):
        found.predict(X, groups)


def test_x_is_not_copied(rng):
    X, groups = rng.standard_normal((100_000, 40)), rng.integers(500, size=100_000)
    assert peak_bytes(lambda: fg.fit_groups(fg.Ridge(), X, groups / 2, groups)) < X.nbytes / 6
