"""fit_batches, against the fit in memory."""

import re
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import scipy.sparse as sp
from helpers.batches import CUTS, Batches, N, assert_same_fit, policies, table
from helpers.storages import STORAGES
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone

import fastglm as fg
from fastglm.solvers import check

MODELS = [
    (fg.LinearRegression(), "real"),
    (fg.LinearRegression(fit_intercept=False), "two targets"),
    (fg.Ridge(300), "real"),
    (fg.Ridge([1, 900]), "two targets"),
    (fg.Ridge(300, penalty_factor=[0, 1, 2, 1, 1], positive=True), "real"),
    (fg.Lasso(0.1), "two targets"),
    (fg.ElasticNet(0.1), "real"),
    (fg.BayesianRidge(), "real"),
    (fg.GLM(alpha=0.01, penalty=fg.Lp(0)), "real"),
    (fg.GLM("poisson", alpha=0.05, penalty=fg.Lp(0.5)), "count"),
    (fg.LogisticRegression(300, l1_ratio=1), "binary"),
    (fg.LogisticRegression(300, l1_ratio=0.5), "labels"),
    (fg.GLM(alpha=0.1), "real"),
    (fg.GLM(fg.Huber()), "real"),
    (fg.GLM(solver="gd", max_iter=5, tol=None, learning_rate=0.1), "real"),
    (fg.GLM("binomial", "probit"), "binary"),
    (fg.GLM(fg.NegativeBinomial()), "count"),
    (fg.GLM("gamma", "inverse", alpha=0.1), "amount"),
    (fg.PoissonRegressor(0.01), "count"),
    (fg.GammaRegressor(0), "amount"),
    (fg.TweedieRegressor(1.5, 0.1), "count"),
    (fg.LogisticRegression(class_weight="balanced"), "binary"),
    (fg.LogisticRegression(class_weight={"bee": 3}), "labels"),
    (fg.LogisticRegression(multi_class="ovr"), "labels"),
]


@pytest.mark.parametrize(("model", "kind"), MODELS, ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_sorted_uneven_and_empty_batches_give_the_fit_in_memory(rng, model, kind, weighted):
    X, y = table(rng, kind)
    order = np.argsort(y.reshape(N, -1)[:, 0], kind="stable")
    X, y, weights, offset = X[order], y[order], None, None
    if weighted:
        weights = rng.integers(0, 4, N) * (np.arange(N) >= 40.0)
        offset = rng.random((N, 3) if kind == "labels" else y.shape) / 5
    fitted = clone(model).fit_batches(Batches(X, y, weights, offset))
    expected = clone(model).fit(X, y, weights, offset)
    assert_same_fit(fitted, expected)
    assert vars(fitted).keys() == vars(expected).keys()
    assert_array_equal(getattr(fitted, "classes_", 0), getattr(expected, "classes_", 0))


@pytest.mark.parametrize("storage", STORAGES)
def test_a_batch_may_have_any_storage(rng, storage):
    X, y = table(rng, "binary", 6000)
    items = [(STORAGES[storage](X[i : i + 2000]), y[i : i + 2000]) for i in range(0, 6000, 2000)]
    for model in fg.LogisticRegression(), fg.Ridge():
        assert_allclose(model.fit_batches(lambda: items).coef_, clone(model).fit(X, y).coef_, atol=1e-5)


@pytest.mark.parametrize("model", [fg.Ridge(), fg.PoissonRegressor()], ids=str)
def test_small_batches_of_a_memory_map_beside_a_refilled_y(rng, model):
    X, y = table(rng, "count")
    mapped, buffers = STORAGES["memory map"](X), np.empty((2, 300))

    def batches():
        for k in range(N // 300):
            buffers[k % 2] = y[300 * k : 300 * (k + 1)]
            yield mapped[300 * k : 300 * (k + 1)], buffers[k % 2]

    assert_same_fit(model.fit_batches(batches), clone(model).fit(X, y))
    assert_array_equal(model.coef_, clone(model).set_params(n_jobs=1).fit_batches(batches).coef_)


def test_storages_weights_and_offsets_may_differ_between_batches(rng):
    X, y = table(rng, "count")
    weights, offset = np.repeat([1.0, 2, 1], N // 3), np.repeat([0, 0, 0.5], N // 3)
    items = [
        (X[:4000], y[:4000]),
        (sp.csr_array(X[4000:8000]), y[4000:8000], 2),
        (X[8000:], y[8000:], None, 0.5),
    ]
    for model in fg.PoissonRegressor(0), fg.Ridge():
        assert_same_fit(model.fit_batches(lambda: items), clone(model).fit(X, y, weights, offset))


@pytest.mark.parametrize("n_rows", [1500, 11_000, 60_000])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_logistic_fit_of_100_raw_columns_takes_at_most_8_passes(rng, n_rows, is_sorted):
    X = rng.standard_normal((n_rows, 100), np.float32).cumsum(axis=1)
    y = rng.random(n_rows) < expit(X @ rng.standard_normal(100) / 40)
    order = np.lexsort([X[:, 0], y]) if is_sorted else np.arange(n_rows)
    X, y = (X * 10 ** rng.uniform(-2, 3, 100) + 50)[order], y[order]
    batches = Batches(X, y, cuts=np.linspace(0, n_rows, 8).astype(int))
    model, expected = fg.LogisticRegression().fit_batches(batches), fg.LogisticRegression().fit(X, y)
    assert batches.n_passes <= 8
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=2e-4)


@pytest.mark.parametrize(
    "model", [fg.LinearRegression(), fg.Ridge(5), fg.GLM(), fg.Lasso(0.01, tol=1e-14)], ids=str
)
def test_least_squares_takes_one_pass(rng, model):
    X, y = table(rng, "real")
    X = np.c_[X * [1e7, 1e-3, 1, 1, 1], 1.7e9 + 100 * np.arange(N), np.full(N, 0.1)]
    batches = Batches(X, y)
    assert_allclose(model.fit_batches(batches).coef_, clone(model).fit(X, y).coef_, rtol=1e-9, atol=1e-20)
    assert batches.n_passes == 1


def hard_tables(rng):
    X, y = table(rng, "real")
    dummies = np.eye(3)[rng.integers(0, 3, N)]
    yield np.c_[X, X[:, 0], dummies, np.zeros(N), np.full(N, 0.3)], y
    yield sp.csr_array(np.c_[X, np.full(N, 0.3)]), y
    yield np.vander(np.sort(rng.uniform(3, 9, N)), 9)[:, :-1], y


def test_collinear_columns_get_the_answer_that_they_get_in_memory(rng):
    for X, y in hard_tables(rng):
        expected, chunked = fg.LinearRegression().fit(X, y), fg.LinearRegression()
        for chunk in Batches(X, y, cuts=sorted(set(CUTS))).items:
            chunked.partial_fit(*chunk)
        for model in fg.LinearRegression().fit_batches(Batches(X, y)), chunked:
            assert_same_fit(model, expected, 1e-5)
            assert model.rank_ == expected.rank_


def test_a_million_sparse_columns(rng):
    X = sp.csr_array((np.ones(3 * N), rng.zipf(1.5, 3 * N) % 10**6, np.arange(0, 3 * N + 1, 3)), (N, 10**6))
    y = rng.random(N) < expit(X[:, [1]].toarray()[:, 0] - 1)
    model = fg.LogisticRegression(30).fit_batches(Batches(X, y, cuts=[0, 5000, N]))
    assert_allclose(model.coef_, clone(model).fit(X, y).coef_, atol=1e-4)


def test_a_column_and_a_class_that_the_sample_misses(rng):
    X, y = table(rng, "labels", 60_000)
    X[:, 3] = 0
    X[[500, 31_000, 31_001, 59_000], 3], y[[17, 44_444]] = 1, "wasp"
    model = fg.LogisticRegression(0.1).fit_batches(Batches(X, y, cuts=range(0, 60_001, 10_000)))

    def objective(fitted):
        own = fitted.predict_log_proba(X)[np.arange(len(y)), fitted.classes_.searchsorted(y)]
        return 0.05 * (fitted.coef_**2).sum() - own.sum()

    assert objective(model) == pytest.approx(objective(clone(model).fit(X, y)), rel=1e-9)


def test_a_lasso_whose_working_set_has_no_room_for_a_gram_matrix(rng, monkeypatch):
    X, y = table(rng, "binary")
    expected = fg.LogisticRegression(100, l1_ratio=1).fit(X, y)
    monkeypatch.setattr(fg.solvers.costs, "hessian_fits", lambda *sizes: False)
    assert_same_fit(clone(expected).fit_batches(Batches(X, y)), expected)


def test_bayesian_ridge_gets_the_whole_posterior_in_one_pass(rng):
    X, y = table(rng, "real")
    model, expected = fg.BayesianRidge().fit_batches(batches := Batches(X, y)), fg.BayesianRidge().fit(X, y)
    assert batches.n_passes == 1
    assert_allclose(model.predict(X, return_std=True), expected.predict(X, return_std=True), atol=1e-9)
    assert_allclose([model.alpha_, model.lambda_], [expected.alpha_, expected.lambda_])


def test_a_warm_start_at_the_optimum_takes_one_step(rng):
    X, y = table(rng, "labels")
    model = fg.LogisticRegression(warm_start=True).fit(X, y)
    assert model.fit_batches(Batches(X, y)).n_iter_ == 1


def test_cross_validation_is_refused():
    with pytest.raises(ValueError, match="needs X in memory"):
        fg.LassoCV().fit_batches(pytest.fail)


def test_separation_is_reported_at_the_caller(rng):
    X, y = table(rng, "binary")
    X[:, 3] = y & (np.arange(N) % 1000 == 0)
    with pytest.warns(fg.SeparationWarning, match="'x3'") as caught:
        fg.LogisticRegression(0).fit_batches(Batches(X, y))
    assert caught[0].filename == __file__


def test_memory_does_not_grow_with_the_rows(rng):
    X, y = table(rng, "binary", 20_000)

    def peak(n_batches):
        tracemalloc.start()
        fg.LogisticRegression().fit_batches(lambda: ((X.copy(), y) for _ in range(n_batches)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(150) < 1.5 * peak(50)


# Frames


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize(
    "model",
    [
        fg.PoissonRegressor(0),
        fg.PoissonRegressor(0.01),
        fg.Ridge(),
        fg.LinearRegression(),
        fg.LinearRegression(categories=fg.Categories({"region": "south"})),
    ],
    ids=str,
)
def test_levels_may_first_appear_in_any_batch(rng, library, model):
    frame, y = policies(rng)
    X = library(frame)
    expected = clone(model).fit(X, y)
    assert_same_fit(clone(model).fit_batches(Batches(X, y)), expected)
    if hasattr(model, "partial_fit") and not model.categories:
        chunked = clone(model)
        for chunk in Batches(X, y, cuts=sorted(set(CUTS))).items:
            chunked.partial_fit(*chunk)
        assert_same_fit(chunked, expected, 1e-8)


@pytest.mark.parametrize("model", [fg.PoissonRegressor(0), fg.LinearRegression()], ids=str)
def test_columns_are_matched_by_name_and_weightless_levels_are_dropped(rng, model):
    frame, y = policies(rng)
    weights = 1.0 * (frame.region != "east").to_numpy()
    batches = Batches(frame, y, weights)
    batches.items[4:] = [(X.iloc[:, ::-1], *rest) for X, *rest in batches.items[4:]]
    assert_same_fit(model.fit_batches(batches), clone(model).fit(frame, y, weights))


@pytest.mark.parametrize("model", [fg.Ridge(1e-3), fg.BayesianRidge(), fg.Lasso(0.01)], ids=str)
def test_levels_under_a_weak_penalty_still_take_one_pass(rng, model):
    frame, y = policies(rng)
    model.fit_batches(batches := Batches(frame, y))
    assert batches.n_passes == 1
    assert_allclose(model.predict(frame), clone(model).fit(frame, y).predict(frame), rtol=1e-7)


@pytest.mark.parametrize(("name", "digits"), [("Filip", 7), ("Longley", 10), ("Wampler3", 9)])
def test_nist_polynomials_in_chunks(shared_data, name, digits):
    path = shared_data / "nist_strd" / f"{name}.dat"
    certified = np.array(re.findall(r"^ +B\d+ +(\S+)", path.read_text(), re.MULTILINE), float)
    y, *columns = np.loadtxt(path, skiprows=60).T
    X = np.column_stack(columns if columns[1:] else [columns[0] ** k for k in range(1, len(certified))])
    batches, chunked = Batches(X, y, cuts=range(0, len(y) + 7, 7)), fg.LinearRegression()
    for chunk in batches.items:
        chunked.partial_fit(*chunk)
    for model, lost in (fg.LinearRegression().fit_batches(batches), 0), (chunked, 1):
        assert_allclose(np.r_[model.intercept_, model.coef_], certified, 10.0 ** (lost - digits))


def test_a_batch_of_missing_text_that_was_read_as_numbers(rng):
    frame, y = policies(rng)
    frame.loc[:39, "region"] = None
    batches = Batches(frame, y, cuts=[0, 40, N])
    batches.items[0] = (batches.items[0][0].assign(region=np.nan), y[:40])
    model = fg.PoissonRegressor(0, categories=fg.Categories(missing="level"))
    assert_same_fit(model.fit_batches(batches), clone(model).fit(frame, y))
    with pytest.raises(ValueError, match="'region' holds numbers in some batches"):
        fg.PoissonRegressor().fit_batches(batches)


def test_text_is_judged_on_all_its_batches():
    def fit(*levels):
        return fg.Ridge().fit_batches(lambda: [(pd.DataFrame({"a": [level]}), [1.0]) for level in levels])

    assert fit("1.5", "beta").coef_names_.tolist() == ["a[1.5]", "a[beta]"]
    with pytest.raises(ValueError, match="numbers as text"):
        fit("1.5", "2")


def test_batches_of_a_parquet_dataset_work_as_they_come(rng, tmp_path):
    frame, y = policies(rng)
    weights, offset = rng.random(N), rng.random(N)
    whole = pa.Table.from_pandas(frame.drop(columns="size").assign(claims=y, w=weights, o=offset))
    for k in range(3):
        pa.parquet.write_table(
            whole[4000 * k : 4000 * (k + 1)], tmp_path / f"{k}.parquet", row_group_size=1500
        )
    dataset = pa.dataset.dataset(tmp_path)
    model = fg.PoissonRegressor(0).fit_batches(dataset.to_batches, y="claims", sample_weight="w", offset="o")
    assert_same_fit(model, clone(model).fit(frame.drop(columns="size"), y, weights, offset))
    model = fg.LogisticRegression().fit_batches(
        lambda: ((b.select(["age"]), b["region"]) for b in dataset.to_batches())
    )
    assert_same_fit(model, clone(model).fit(frame[["age"]], frame.region))


def test_the_check_takes_no_pass_unless_a_row_is_far_out(rng, monkeypatch):
    X = rng.standard_normal((30_000, 3))
    y, probes, probe = rng.logistic(X[:, 0]) > 0, [], check._model_errors
    monkeypatch.setattr(check, "_model_errors", lambda *given: probes.append(1) or probe(*given))
    fg.LogisticRegression(alpha=0).fit_batches(Batches(X, y, cuts=[0, 10_000, 30_000]))
    assert not probes
    X[20_000, 1], y[20_000] = 9999999, True
    model = fg.LogisticRegression(alpha=0).fit_batches(Batches(X, y, cuts=[0, 10_000, 30_000]))
    assert probes
    assert_allclose(model.coef_, fg.LogisticRegression(alpha=0).fit(X, y).coef_, atol=1e-4)
