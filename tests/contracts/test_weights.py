"""Weights count as copies of rows, and offsets as part of the predictor."""

import numpy as np
import pytest
from helpers.models import MODELS, SMOOTH, assert_same, fit, response, solution
from numpy.testing import assert_allclose
from sklearn.base import clone

import fastglm as fg


def test_a_row_of_weight_zero_is_absent(model, data, rng):
    (X, y), weights = data, rng.integers(3, size=60)
    kept = weights > 0
    expected = response(fit(clone(model), X[kept], y[kept], weights[kept]), X)
    fit(model, np.where(kept[:, None], X, 1e30), y, weights)
    assert_allclose(response(model, X), expected, atol=1e-5)


@pytest.mark.parametrize("model", [m for m in MODELS if not {"cv", "loss"} & set(m.get_params())], ids=repr)
def test_a_weight_is_copies_and_may_be_split(model, data, rng):
    (X, y), counts, model = data, rng.integers(0, 4, 60), clone(model)
    expected = response(model.fit(X.repeat(counts, 0), y.repeat(counts)), X)
    assert_allclose(response(model.fit(X, y, counts), X), expected, atol=1e-5)
    model.fit(np.r_[X, X], np.r_[y, y], np.r_[0.3 * counts, 0.7 * counts])
    assert_allclose(response(model, X), expected, atol=1e-5)


@pytest.mark.parametrize("model", SMOOTH, ids=repr, indirect=True)
def test_weights_are_copies(model, data, rng):
    X, y = data
    counts = rng.integers(0, 4, len(y))
    X[counts == 0] *= 1e30
    expected = solution(clone(model).fit(X.repeat(counts, 0), y.repeat(counts)))
    assert_allclose(solution(model.fit(X, y, counts)), expected, atol=1e-7)
    assert_allclose(
        solution(model.fit(np.r_[X, X], np.r_[y, y], np.r_[0.3 * counts, 0.7 * counts])), expected, atol=1e-7
    )


@pytest.mark.parametrize("model", [fg.LinearRegression(), fg.Ridge(), fg.RidgeCV()], ids=repr)
@pytest.mark.parametrize("width", [8, 90])
def test_an_offset_is_taken_from_a_column_of_targets(model, rng, width):
    X, (y, offset) = np.vander(rng.random(40), width), rng.random((2, 40))
    assert_same(clone(model), (X, y - offset), (X, y[:, None], None, offset))


@pytest.mark.parametrize("model", [fg.GLM("gamma"), fg.GLMCV("poisson", alphas=2)], ids=repr)
def test_y_may_be_out_of_range_where_the_weight_is_zero(model, rng):
    X, y, kept = rng.normal(size=(60, 2)), rng.gamma(2, size=60), np.arange(60) % 4 > 0
    spoiled, dropped = np.where(kept, y, -1), clone(model).fit(X[kept], y[kept])
    assert_allclose(model.fit(X, spoiled, kept).coef_, dropped.coef_, rtol=1e-6)
    assert model.score(X, spoiled, kept) == pytest.approx(dropped.score(X[kept], y[kept]))
    spoiled[5] = -1
    with pytest.raises(ValueError, match="in row 5"):
        model.fit(X, spoiled, kept)
