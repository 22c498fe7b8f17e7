"""Frames: their levels, labels and order."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers.models import assert_same, response
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

import fastglm as fg


def test_a_frame_is_its_dummies_in_any_order(model, data, rng):
    X, y = data
    frame = pd.DataFrame({"a": X[:, 0], "town": rng.choice(list("uvw"), 60), "b": X[:, 1] > 0})
    assert_same(model, (pd.get_dummies(frame), y), (frame, y), 1e-4)
    assert_array_equal(response(model, frame.iloc[:, ::-1]), response(model, frame))


def test_levels_are_matched_by_name(model, data, rng):
    frame = pd.DataFrame({"a": data[0][:, 0], "town": pd.Categorical(rng.choice(list("uvw"), 60))})
    expected, some = response(model.fit(frame, data[1]), frame), frame.town != "u"
    other = frame[some].assign(town=frame.town.cat.set_categories(["w", "v"]))
    assert_allclose(response(model, other), expected[some], 1e-12)
    for town, cause in ("x", "the level 'x'"), (None, "a missing value"):
        with pytest.raises(ValueError, match=f"Column 'town' has {cause}"):
            model.predict(frame.assign(town=["u"] * 59 + [town]))
    with pytest.raises(ValueError, match=r"NaN.* column 'a'"):
        model.predict(frame.assign(a=np.nan))


def test_stray_spaces_are_named(model, data):
    X, y = data
    frame = pd.DataFrame({"a": X[:, 0], "town": ["u", "v", "v "] * 20})
    with pytest.warns(UserWarning, match="column 'town', the levels 'v' and 'v ' differ only in spaces"):
        model.fit(frame, y)
    model.fit(frame.astype({"town": "category"}), y)
    if is_classifier(model):
        with pytest.warns(UserWarning, match="labels ' no' and 'no' differ"):
            model.fit(X, ["no", " no", "yes"] * 20)


def test_rows_that_pandas_would_match_otherwise_are_refused(data):
    frame, y = pd.DataFrame(data[0]).sort_values(0), pd.Series(data[1])
    with pytest.raises(ValueError, match="X and y have the same index in another order"):
        fg.Ridge().fit(frame, y)
    expected = fg.Ridge().fit(*data).coef_
    for aligned in y.loc[frame.index], y.loc[frame.index].set_axis(range(1, 61)):
        assert_allclose(fg.Ridge().fit(frame, aligned).coef_, expected)


def test_a_few_numbers_and_a_word_are_levels(data):
    frame = pd.DataFrame({"rooms": ["1", "2", "3", "4", "5+"] * 12})
    assert len(fg.Ridge().fit(frame, data[1]).coef_) == 5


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


@pytest.mark.parametrize("factor", [{"town": 0, "site": 0}, [0, 1, 0]])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_an_unpenalised_factor_drops_its_base(rng, factor, fit_intercept):
    frame = pd.DataFrame({name: rng.choice(list("abc"), 90) for name in ("town", "kind", "site")})
    y, model = (
        rng.poisson(2, 90),
        fg.GLM("poisson", alpha=1e9, penalty_factor=factor, fit_intercept=fit_intercept),
    )
    plain = fg.GLM("poisson", fit_intercept=fit_intercept).fit(frame[["town", "site"]], y)
    for fitted in clone(model).fit(frame, y), model.fit_batches(lambda: [(frame, y)]):
        is_free = ["kind" not in name for name in fitted.coef_names_]
        assert fitted.coef_names_[is_free].tolist() == plain.coef_names_.tolist()
        assert_allclose(fitted.coef_[is_free], plain.coef_, atol=1e-6)
        assert len(fitted.coef_) == len(plain.coef_) + 3
