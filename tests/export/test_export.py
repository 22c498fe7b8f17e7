"""SQL and ONNX give what `predict` gives, and nothing where it refuses."""

import datetime
import json
import sqlite3

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sqlglot
from helpers.engines import ENGINES, by_duckdb, by_sqlite, check, run_onnx
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr
from sklearn.base import is_classifier

import fastglm as fg

HOSTILE = ["o'er", 'say "x"', "a\\", "`; --", "é☃ ]%s {0}\n", "') OR 1=1 /*"]


@pytest.fixture
def frame(rng):
    columns = {"age": rng.uniform(20, 70, 300), "n": rng.integers(1, 6, 300), "z": rng.random(300) < 0.5}
    return pd.DataFrame(columns | {"town": rng.choice(HOSTILE[:3], 300), "fuel": rng.choice(["d", "p"], 300)})


@pytest.fixture
def y(frame, rng):
    return 0.2 + frame.age.to_numpy() / 200 + 0.1 * (frame.fuel == "d").to_numpy() + rng.uniform(0, 0.2, 300)


@pytest.mark.parametrize("link", fg.families.LINKS)
def test_every_link(frame, y, link):
    model = fg.GLM("binomial", link).fit(frame, y)
    rows = pd.concat([frame[:20], frame[:60].assign(age=np.linspace(-3000, 3000, 60))])
    assert np.isfinite(check(model, rows)).all()


@pytest.mark.parametrize("run", ENGINES)
def test_the_tail_of_the_probit_keeps_its_digits(run):
    X = pd.DataFrame({"x": np.linspace(-30, 8, 200)})
    model = fg.GLM("binomial", "probit").fit(X[-2:], [0.3, 0.6])
    model.coef_, model.intercept_ = np.ones(1), 0.0
    assert_allclose(run(model, X), ndtr(X.x), rtol=1e-11)


@pytest.mark.parametrize(
    "model",
    [
        fg.LogisticRegression(),
        fg.Lasso(0.01),
        fg.RidgeCV(),
        fg.BayesianRidge(),
        fg.SGDRegressor("poisson", random_state=0),
        fg.SGDClassifier(random_state=0),
        fg.SGDClassifier("modified_huber", random_state=0),
    ],
    ids=repr,
)
def test_every_kind_of_estimator(frame, y, model):
    y, numbers = y > 0.55 if is_classifier(model) else y, frame[["age", "n"]].set_axis(["x0", "x1"], axis=1)
    assert np.isfinite(check(model.fit(frame, y), frame)).all()
    assert np.isfinite(check(model.fit(numbers.to_numpy(float), y), numbers)).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("unseen", ["error", "zero"])
@pytest.mark.parametrize(("missing", "was_seen"), [("error", False), ("level", False), ("level", True)])
@pytest.mark.parametrize("levels", [HOSTILE[:4], [3, -1, 2**40, 7], [0.1, 2.0, -1e-9, 5.5]], ids=str)
def test_unseen_and_missing_levels(rng, levels, missing, was_seen, unseen):
    def table(values):
        return pd.DataFrame({"x": np.linspace(0, 1, len(values)), "f": pd.Categorical(values)})

    model = fg.GLM(categories=fg.Categories(missing=missing, unseen=unseen))
    model.fit(table(values := (levels[:3] + [None] * was_seen) * 3), rng.random(len(values)))
    new = table([*levels, None, levels[0]])
    new.loc[5, "x"] = np.nan
    is_refused = [False] * 3 + [unseen == "error", not was_seen and "error" in (missing, unseen), True]
    assert np.isnan(check(model, new)).tolist() == is_refused


TEXTS = st.sampled_from(HOSTILE) | st.text(
    st.characters(min_codepoint=1, codec="utf-8"), min_size=1, max_size=3
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=15, deadline=None)
@given(st.lists(TEXTS, min_size=4, max_size=4, unique_by=lambda text: text.strip().lower()))
def test_names_and_levels_stay_text(texts):
    frame = pd.DataFrame({texts[0]: [1.0, 2, 4, 3], texts[1]: pd.Categorical(texts)})
    frame = frame.assign(v10=[1.0, 0, 0, 1], mean=[2.0, 0, 1, 1])  # names that the graph would use
    assert np.isfinite(check(fg.Ridge().fit(frame, [1, 5, 2, 3]), frame)).all()


@pytest.mark.parametrize("dialect", ["postgres", "mysql", "bigquery", "snowflake", "spark", "tsql"])
def test_other_dialects_read_back_the_same_names_and_levels(dialect):
    frame = pd.DataFrame(dict.fromkeys(HOSTILE, HOSTILE))
    tree = sqlglot.parse_one(f"SELECT {fg.Ridge().fit(frame, range(6)).to_sql(dialect)} FROM t", dialect)
    assert {column.name for column in tree.find_all(sqlglot.exp.Column)} == set(HOSTILE)
    assert {text.this for text in tree.find_all(sqlglot.exp.Literal) if text.is_string} == set(HOSTILE)


@pytest.mark.filterwarnings("ignore:The default date adapter")
@pytest.mark.parametrize("run", ENGINES)
@pytest.mark.parametrize("levels", [[True, False], [datetime.date(2024, 1, day) for day in (1, 2)]], ids=str)
def test_levels_of_other_types(run, levels):
    frame = pd.DataFrame({"f": pd.Categorical(levels * 2)})
    assert_allclose(run(fg.GLM().fit(frame, [1, 2, 1, 2]), frame.astype(object)), [1, 2, 1, 2])


FORMULAS = [
    "bs(age, df=6) + C(n) * fuel + offset(log(n))",
    "poly(age, 3):town + cr(n, df=3) + I(-(age - 3) ** 2 / sqrt(n)) + log1p(n) + exp(-n)",
    "cut(age, [20, 30, 50, 70]):fuel + age:n",
    "0 + bs(age, df=4):bs(n, df=3, degree=1)",
    "s(age, k=6, by=fuel) + re(town) + z",
    "age | town + fuel",
    "offset(age / 100)",
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("unseen", ["error", "zero"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_every_formula_term(frame, y, formula, unseen):
    model = fg.GLM("gamma", formula=formula, categories=fg.Categories(unseen=unseen)).fit(frame, y)
    odd = frame[:9].assign(age=[10, 20, 30, 50, 70, 90, np.nan, 40, 40], n=[1] * 8 + [9])
    odd.loc[7, "town"] = "new"
    found = check(model, pd.concat([odd, frame[:20]]))
    assert np.isnan(found[6]) and np.isfinite(found[9:]).all()


def test_nan_beside_null_falls_in_no_band(frame, y):
    model = fg.GLM(formula="cut(age, [0, 40, inf])").fit(frame, y)
    assert np.isnan(by_duckdb(model, pa.table({"age": [np.nan, None]}))).all()


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (fg.Ridge(), "predict"),
        (fg.LogisticRegression(), "predict_proba"),
        (fg.LogisticRegression(multi_class="ovr"), "predict_proba"),
        (fg.SGDClassifier("modified_huber", random_state=0), "predict_proba"),
        (fg.SGDClassifier("hinge", random_state=0), "predict"),
    ],
    ids=repr,
)
def test_several_outputs(frame, y, model, method):
    y = np.array(["a", "b", "c"])[np.digitize(y, [0.5, 0.6])] if is_classifier(model) else np.c_[y, -y]
    found, wanted = run_onnx(model.fit(frame, y), frame), getattr(model, method)(frame)
    (assert_allclose if wanted.dtype == float else assert_array_equal)(found, wanted)
    if is_classifier(model):
        assert json.loads(model.to_onnx().metadata_props[0].value) == ["a", "b", "c"]
    if method == "predict_proba":
        assert np.isnan(run_onnx(model, frame.assign(town="new"))).all()
    with pytest.raises(ValueError, match="one output"):
        model.to_sql()


def test_a_model_of_labels_alone_stops_at_a_refused_row(frame, y):
    model = fg.SGDClassifier("hinge", random_state=0).fit(frame, y > 0.55)
    assert_array_equal(run_onnx(model, frame), model.predict(frame))
    with pytest.raises(Exception, match="out of data bounds"):
        run_onnx(model, frame.assign(town="new"))
    with pytest.raises(ValueError, match="no probabilities"):
        model.to_sql()


def test_more_columns_than_an_engine_lets_a_sum_be_deep(rng):
    frame = pd.DataFrame(rng.normal(size=(3, 1200))).add_prefix("x")
    assert np.isfinite(check(fg.Ridge().fit(frame.to_numpy(), [1, 2, 4]), frame)).all()


def test_sqlite_does_not_take_an_absent_column_for_text(frame, y):
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        by_sqlite(fg.Ridge().fit(frame, y), frame.drop(columns="age"))


@pytest.mark.parametrize(
    ("columns", "method", "cause"),
    [
        ({"a": [1, 2], "A": [2, 0]}, "to_sql", "but for case"),
        ({"a": ["x\0y", "z"]}, "to_sql", "NUL"),
        ({"": [1, 2]}, "to_onnx", "empty name"),
        ({"a": pd.Categorical([2**60, 2**60 + 1])}, "to_onnx", "cannot tell apart"),
    ],
)
def test_what_cannot_be_exported_is_named(columns, method, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(fg.Ridge().fit(pd.DataFrame(columns), [1, 2]), method)()


@pytest.mark.parametrize(
    "formula", [None, "age + n:fuel + log(n)", "bs(age, df=4) + I(age / n) + cut(n, [0, 2, 9])"]
)
def test_missing_numbers(frame, y, formula):
    frame = frame.assign(age=frame.age.where(frame.n > 1), n=1.0 * frame.n)
    model = fg.GLM("gamma", formula=formula, missing_numbers="indicator").fit(frame, y)
    odd = frame[:4].assign(age=[np.nan, 25, 30, 40], n=[1, 2, np.nan, 3])
    wanted = check(model, pd.concat([odd, frame[:20]]))
    assert np.isfinite(wanted).all()
    with_nan = pa.table({name: pa.array(odd[name].to_numpy(), from_pandas=False) for name in odd})
    assert_allclose(by_duckdb(model, with_nan), wanted[:4])
    for run in by_sqlite, by_duckdb:
        assert np.isnan(run(model, odd.assign(age=np.inf))).all()


def test_missing_numbers_in_an_array(rng):
    X = np.where(rng.random((40, 3)) < [0, 0.3, 0.3], np.nan, rng.normal(size=(40, 3)))
    model = fg.Ridge(missing_numbers="indicator").fit(X, rng.normal(size=40))
    assert np.isfinite(check(model, pd.DataFrame(X[:, ::-1]).add_prefix("x"))).all()


def test_hashed_levels_are_refused(frame, y):
    model = fg.Ridge(categories=fg.Categories(hash_bits=4)).fit(frame, y)
    for export in model.to_sql, model.to_onnx:
        with pytest.raises(ValueError, match="hashed"):
            export()


def test_an_offset_is_never_filled(frame, y):
    model = fg.GLM("gamma", formula="age + offset(n)", missing_numbers="indicator").fit(frame, y)
    assert np.isnan(check(model, frame[:2].assign(age=np.nan, n=[1, np.nan]))).tolist() == [False, True]


def test_monotone_terms(frame, y):
    options = {"formula": "bs(age, df=5) + C(n)", "monotone": {"age": "increasing", "n": "decreasing"}}
    ordered = frame.assign(n=pd.Categorical(frame.n, ordered=True))
    assert np.isfinite(check(fg.GLM("gamma", **options).fit(ordered, y), ordered[:30])).all()


@pytest.mark.parametrize("formula", [None, "age:town + town:fuel + n"])
def test_a_stream_that_has_added_levels(frame, y, formula):
    first = (frame.town == HOSTILE[0]).to_numpy()
    model = fg.SGDRegressor(formula=formula, missing_numbers="indicator").partial_fit(frame[first], y[first])
    assert np.isfinite(check(model.partial_fit(frame, y), frame.assign(n=frame.n.where(frame.z))[:40])).all()
