"""A formula in every estimator, from every source, and after saving."""

import pickle
import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone, is_classifier
from sklearn.model_selection import KFold, cross_val_score

import fastglm as fg
from fastglm.design.factored import Factored
from fastglm.design.formula import distribution, product

TERMS = (
    "bs(age, df=5) * fuel + cr(power, df=4) + poly(power, 2):age + cut(age, 3) + C(doors) + log(power):area"
)
COUNTS = f"claims ~ {TERMS} + offset(log(years))"


def policies(n_rows=3000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n_rows),
            "power": rng.uniform(1, 9, n_rows),
            "fuel": rng.choice(["diesel", "petrol"], n_rows),
            "area": rng.choice(list("abcd"), n_rows),
            "doors": rng.integers(2, 6, n_rows),
            "years": rng.uniform(0.2, 2, n_rows),
            "start": pd.Timestamp("2020-01-01"),
        }
    )
    rate = np.exp(np.cos(frame.age / 12) / 2 + frame.power / 10 + (frame.fuel == "petrol") / 3)
    return frame.assign(claims=rng.poisson(rate * frame.years), has_claim=lambda frame: frame.claims > 1)


@pytest.fixture(scope="module")
def frame():
    return policies()


@pytest.fixture(scope="module")
def model(frame):
    return fg.GLM("poisson", formula=COUNTS).fit(frame)


@pytest.mark.parametrize(
    "estimator",
    [
        fg.LinearRegression(), fg.Ridge(), fg.Lasso(0.01), fg.ElasticNet(0.01), fg.BayesianRidge(),
        fg.RidgeCV(), fg.LassoCV(alphas=3, cv=2), fg.GLMCV("poisson", alphas=3, cv=2),
        fg.PoissonRegressor(0.01), fg.GLM(fg.Huber()), fg.LogisticRegression(),
        fg.LogisticRegressionCV(Cs=2, cv=2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)  # fmt: skip
def test_a_formula_is_its_columns_written_out(estimator, frame):
    y = "has_claim" if is_classifier(estimator) else "claims"
    ours = clone(estimator).set_params(formula=f"{y} ~ {TERMS} + offset(log(years))").fit(frame)
    X, offset = ours._fitted.design(frame).dense_rows(0, len(frame)), np.log(frame.years)
    plain = clone(estimator).fit(X, frame[y], offset=offset)
    method = "predict_proba" if is_classifier(estimator) else "predict"
    assert_allclose(getattr(ours, method)(frame), getattr(plain, method)(X, offset=offset), 1e-4, 1e-4)
    assert ours.score(frame) == pytest.approx(plain.score(X, frame[y], offset=offset), abs=1e-3)


def test_a_path(frame):
    path = fg.regularization_path(frame, family="poisson", l1_ratio=0.5, alphas=[0.1, 0.01], formula=COUNTS)
    last = fg.GLM("poisson", alpha=0.01, l1_ratio=0.5, formula=COUNTS).fit(frame)
    assert_array_equal(path.names, last.coef_names_)
    assert_allclose(path.coefs[1], last.coef_, atol=1e-4)


@pytest.mark.parametrize("scoring", [None, "neg_mean_poisson_deviance"])
def test_the_offset_travels_with_the_rows(frame, scoring):
    own = fg.GLM("poisson", formula="age + fuel + offset(log(years))")
    found = cross_val_score(own, frame, frame.claims, cv=KFold(2), scoring=scoring)[0]
    test, train = frame[:1500], frame[1500:]
    plain = fg.GLM("poisson").fit(train[["age", "fuel"]], train.claims, offset=np.log(train.years))
    mean = plain.predict(test[["age", "fuel"]], np.log(test.years))
    deviance = 2 * np.mean(test.claims * np.log(test.claims.clip(1e-300) / mean) - test.claims + mean)
    expected = (
        -deviance if scoring else plain.score(test[["age", "fuel"]], test.claims, None, np.log(test.years))
    )
    assert found == pytest.approx(expected)


def test_a_scorer_that_copies_the_rows_sees_the_offset_once(frame):
    def scorer(copies):
        return lambda model, X, y: -np.mean((model.predict(X.copy() if copies else X) - y) ** 2)

    search = fg.GLMCV("poisson", alphas=[0.1], cv=2, formula="claims ~ age + offset(log(years))")
    assert_allclose(
        *(search.set_params(scoring=scorer(copies)).fit(frame).scores_ for copies in (False, True))
    )


def test_offsets_add(model, frame):
    assert_allclose(model.predict(frame, offset=np.full(len(frame), np.log(2))), 2 * model.predict(frame))


def test_a_y_that_contradicts_the_left_side_is_refused(frame):
    model = fg.LinearRegression(formula="log(power) ~ age")
    assert_allclose(clone(model).fit(frame, np.log(frame.power)).coef_, clone(model).fit(frame).coef_)
    with pytest.raises(ValueError, match=r"y differs from the formula's left side, log\(power\)"):
        model.fit(frame, frame.power)


def test_prediction_needs_only_the_inputs_and_reuses_the_knots(model, frame):
    assert model.feature_names_in_.tolist() == ["age", "power", "fuel", "area", "doors", "years"]
    few = frame.loc[[7, 3], model.feature_names_in_[::-1]]
    for table in few, pl.from_pandas(few), pa.Table.from_pandas(few):
        assert_allclose(model.predict(table), model.predict(frame)[[7, 3]])


@pytest.mark.parametrize("term", ["bs(power, df=6)", "cr(power, df=5)", "bs(power, df=3, degree=1)"])
def test_a_spline_goes_on_along_its_tangent(term, frame):
    model = fg.LinearRegression(formula=f"claims ~ {term}").fit(frame)
    for end, side in (frame.power.min(), -1), (frame.power.max(), 1):
        steps = side * np.array([-1e-6, 0, 1, 100])
        slopes = np.diff(model.predict(pd.DataFrame({"power": end + steps}))) / np.diff(steps)
        assert_allclose(slopes, slopes[0], rtol=1e-4)


def test_bands(frame):
    model = fg.LinearRegression(formula="claims ~ 0 + cut(age, [18, 30, 30.5, 79])").fit(frame)
    assert [name.partition(")")[2] for name in model.coef_names_] == ["[(18, 30.5]]", "[(30.5, 79]]"]
    assert_allclose(model.coef_, frame.claims.groupby(frame.age > 30).mean())
    with pytest.raises(ValueError, match="no band for 80"):
        model.predict(pd.DataFrame({"age": [80]}))


def test_tied_quantiles_leave_no_empty_column(frame):
    frame = frame.assign(bonus=frame.age.clip(60))
    design = fg.LinearRegression(formula="claims ~ bs(bonus, df=8)").fit(frame)._fitted.design(frame)
    assert np.linalg.matrix_rank(design.dense_rows(0, len(frame))) == design.n_columns


def test_bad_values_name_their_column(model, frame):
    with pytest.raises(ValueError, match=r"NaN .* in column 'power'"):
        model.predict(frame.assign(power=frame.power.where(frame.index != 5)))
    with pytest.raises(ValueError, match=r"offset\(log\(years\)\) is not finite in row 0, where years is 0"):
        model.predict(frame.assign(years=0))
    with pytest.raises(ValueError, match="'area' has the level 'z'"):
        model.predict(frame.assign(area="z"))


def test_rows_of_no_weight_place_no_knots(model, frame):
    junk = frame[:50].assign(age=500, years=0.0, area="z")
    weighted = clone(model).fit(
        pd.concat([junk, frame]), sample_weight=np.r_[np.zeros(50), np.ones(len(frame))]
    )
    assert_allclose(weighted.predict(frame), model.predict(frame), rtol=1e-6)


@pytest.mark.parametrize("family", ["poisson", "gaussian"])
def test_batches_and_dask_give_the_same_model(frame, family):
    frame = frame.sort_values(["area", "age"])
    whole, spread = fg.GLM(family, formula=COUNTS).fit(frame), dd.from_pandas(frame, 3, sort=False)
    streamed = clone(whole).fit_batches(lambda: (frame[k : k + 700] for k in range(0, len(frame), 700)))
    assert_allclose(streamed.predict(frame), whole.predict(frame), 1e-6, 1e-6)
    assert_allclose(clone(whole).fit(spread).predict(spread).compute(), whole.predict(frame), 1e-6, 1e-6)
    assert whole.score(spread) == pytest.approx(whole.score(frame))


def test_past_the_limit_of_values_batches_place_nearly_the_same_knots(monkeypatch):
    monkeypatch.setattr(distribution, "MOST_VALUES", 2000)
    x = np.random.default_rng(0).lognormal(size=50_000)
    pieces = map(distribution.Distribution.of, np.split(x, 100))
    values, counts, distinct = sum(pieces, next(pieces)).tally
    assert len(values) < 5000
    for repeats in counts, distinct:
        knots = distribution.quantiles(values, repeats, np.linspace(0, 1, 9))
        assert_allclose(np.searchsorted(np.sort(x), knots) / len(x), np.linspace(0, 1, 9), atol=0.01)
        assert knots[[0, -1]].tolist() == [x.min(), x.max()]


def test_partial_fit_keeps_the_knots_of_its_first_chunk(frame):
    formula = "claims ~ bs(power, knots=[3, 6], lower_bound=0, upper_bound=10):fuel + area + offset(years)"
    frame, model = frame.sort_values("area", ascending=False), fg.LinearRegression(formula=formula)
    for k in range(0, len(frame), 1000):
        model.partial_fit(frame[k : k + 1000])
    assert_allclose(model.predict(frame), clone(model).fit(frame).predict(frame), atol=1e-8)


def test_saving(model, frame, tmp_path):
    model.save(tmp_path / "model")
    for copy in fg.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict(frame), model.predict(frame))
        assert copy.score(frame) == model.score(frame)
        assert copy._fitted.schema == model._fitted.schema


def test_lookups_give_the_same_design(model, frame, monkeypatch):
    usual = model._fitted.design(frame)
    monkeypatch.setattr(product, "ROWS_FOR_LOOKUPS", 0)
    design = model._fitted.design(frame)
    assert isinstance(design, Factored)
    assert design.nonzeros_a_row < usual.nonzeros_a_row
    assert_allclose(design.dense_rows(0, len(frame)), usual.dense_rows(0, len(frame)), atol=1e-13)


def test_a_fit_takes_less_than_a_third_of_the_dense_design():
    frame = policies(100_000).astype({"fuel": "category", "area": "category"})
    model = fg.GLM(
        "poisson", formula="claims ~ bs(age, df=40) + cr(power, df=80) + power * C(doors) + area * fuel"
    )
    tracemalloc.start()
    model.fit(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(frame) * len(model.coef_) / 3


def test_a_term_of_over_ten_million_coefficients_is_refused():
    frame = pd.DataFrame({"a": np.arange(4000), "b": np.arange(4000), "y": 1.0})
    with pytest.raises(ValueError, match=r"C\(a\):C\(b\) would make 16,000,000 coefficients"):
        fg.Ridge(formula="y ~ C(a) * C(b)").fit(frame)


def test_a_penalty_keeps_every_level_but_a_named_base(frame):
    names = fg.Ridge(formula="claims ~ fuel + C(doors, base=4) + fuel:age").fit(frame).coef_names_
    assert names.tolist() == [
        "fuel[diesel]", "fuel[petrol]", "doors[2]", "doors[3]", "doors[5]",
        "fuel[diesel]:age", "fuel[petrol]:age",
    ]  # fmt: skip


def test_absorbed_factors_give_the_same_fit(frame):
    absorbed = fg.LinearRegression(formula="claims ~ power + area | doors + area:fuel").fit(frame)
    written = fg.LinearRegression(formula="claims ~ power + C(doors) + area:fuel").fit(frame)
    assert [term.label for term in absorbed._fitted.schema.terms if term.absorbed] == ["doors", "area:fuel"]
    assert len(absorbed.coef_) == len(written.coef_)
    assert_allclose(absorbed.predict(frame), written.predict(frame))


def test_factors_and_their_crosses_are_hashed(frame):
    model = fg.Ridge(formula="claims ~ fuel * C(doors) + age:fuel", categories=fg.Categories(hash_bits=10))
    product, hashed = model.fit(frame)._fitted.schema.terms
    assert (product.label, hashed.features) == ("age:fuel", [("fuel",), ("doors",), ("fuel", "doors")])
    exact = clone(model).set_params(categories=None).fit(frame)
    assert_allclose(model.predict(frame), exact.predict(frame), atol=1e-5)


def test_a_blank_has_an_indicator_and_places_no_knot(frame):
    formula, is_blank = "claims ~ log(power) + bs(power, df=5) + cut(power, [1, 4, 9])", frame.index % 4 == 0
    model = fg.LinearRegression(formula=formula, missing_numbers="indicator")
    blanked = frame.assign(power=frame.power.mask(is_blank))
    predicted = model.fit(blanked).predict(blanked)
    assert_allclose(predicted[is_blank], frame.claims[is_blank].mean())
    assert_allclose(predicted[~is_blank], clone(model).fit(frame[~is_blank]).predict(frame[~is_blank]))
    with pytest.raises(ValueError, match=r"NaN .* in column 'power'"):
        model.set_params(formula="claims ~ age + offset(power)").fit(blanked)


@pytest.mark.parametrize("bits", [None, 12])
def test_a_stream_brings_new_levels_to_an_interaction(frame, bits, tmp_path):
    spline = "bs(age, knots=[40], lower_bound=0, upper_bound=90)"
    formula = f"claims ~ area * fuel + power:area + {spline} + offset(years)"
    frame = pd.concat([frame[frame.area == "c"][:100], frame])
    whole = fg.SGDRegressor(
        formula=formula, categories=fg.Categories(hash_bits=bits), shuffle=False, max_iter=1, tol=None
    )
    streamed = clone(whole).partial_fit(frame[:100]).partial_fit(frame[100:103])
    streamed.save(tmp_path / "model")
    streamed = fg.load(tmp_path / "model").partial_fit(frame[103:])
    assert sorted(streamed.coef_names_) == sorted(whole.fit(frame).coef_names_)
    assert_allclose(streamed.predict(frame), whole.predict(frame), atol=1e-4)
    assert streamed.predict(frame.iloc[5].to_dict()) == pytest.approx(streamed.predict(frame)[5])
    assert streamed.score(frame) > 0


@pytest.mark.parametrize("term", ["bs(x, df=6)", "bs(x, df=8, degree=4)", "cr(x, df=5)", "s(x)"])
@pytest.mark.parametrize("far", [9_999_999, 1e14, 1e20])
def test_a_far_out_value_below_the_others_gives_the_mirror_image_of_one_above(rng, term, far):
    x = np.r_[far, rng.uniform(size=300)]
    y = np.sin(6 * x) + 0.1 * rng.standard_normal(len(x))
    frames = [pd.DataFrame({"x": side * x}) for side in (1, -1)]
    above, below = (fg.GLM(formula=term).fit(frame, y).predict(frame) for frame in frames)
    assert_allclose(below, above, atol=1e-3)


@pytest.mark.parametrize("monotone", [None, {"x": "increasing"}])
@pytest.mark.parametrize("term", ["bs(x, df=5)", "bs(x, df=6, include_intercept=True)", "g + g:bs(x, df=5)"])
def test_a_class_beside_a_far_out_value_below_the_others(rng, term, monotone):
    """Its row is far down a tail, so the others alone set the coefficient of the function that it holds."""
    x = np.r_[-1e7, -1e7, rng.uniform(size=2000)]
    y = rng.random(len(x)) < expit(100 * (x.clip(0, 0.4) - 0.3) ** 3)
    y[:2], g = False, np.resize(["a", "b"], len(x))
    below, above = (pd.DataFrame({"x": side * x, "g": g}) for side in (1, -1))
    found = fg.GLM("binomial", formula=term, monotone=monotone).fit(below, y)
    mirrored = fg.GLM("binomial", formula=term, monotone=monotone and {"x": "decreasing"}).fit(above, y)
    assert_allclose(found.predict(below), mirrored.predict(above), atol=1e-4)
    assert_array_equal(pickle.loads(pickle.dumps(found)).predict(below), found.predict(below))


def test_a_spline_with_no_constant_beside_it_is_zero_at_a_far_out_value_below_the_others(rng):
    frame = pd.DataFrame({"x": np.r_[-1e7, rng.uniform(size=200)]})
    predictions = fg.GLM(formula="0 + bs(x, df=5)").fit(frame, np.ones(201)).predict(frame)
    assert_allclose(predictions, np.arange(201) > 0, atol=1e-6)


def test_a_spline_over_dozens_of_orders_of_magnitude_is_refused():
    frame = pd.DataFrame({"x": np.logspace(-50, 50, 200)})
    with pytest.raises(ValueError, match=r"range of s\(x\) is over 1e\+25 times the gap"):
        fg.GLM(formula="s(x)").fit(frame, np.arange(200.0))
