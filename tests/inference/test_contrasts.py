"""Hypotheses that `Summary.test` reads from text."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import fastglm as fg


@pytest.fixture
def data(rng):
    X = pd.DataFrame({"a": rng.normal(size=200), "a - b": rng.normal(size=200)})
    return X.assign(race=pd.Categorical(rng.integers(1, 4, 200))), rng.poisson(np.exp(0.2 * X.a))


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    ("hypotheses", "rows", "values"),
    [
        (["race[2] = race[3]"], [[0, 0, 0, 1, -1]], [0]),
        (["race[2]-race[3]"], [[0, 0, 0, 1, -1]], [0]),
        (["race[1] == race[3]"], [[0, 0, 0, 0, 1]], [0]),
        (["race[1] = race[2] = race[3]"], [[0, 0, 0, 1, 0], [0, 0, 0, 0, 1]], [0, 0]),
        (["2 * a - race[2] / 4 + 1e-1 = -0.5 + intercept*3"], [[-3, 2, 0, -0.25, 0]], [-0.6]),
        (["a - b = a"], [[0, -1, 1, 0, 0]], [0]),
        (["race", "race[2] = race[3]", "a = .2"], np.eye(5)[[1, 3, 4]], [0.2, 0, 0]),
    ],
)
def test_contrasts_agree_with_statsmodels(data, family, hypotheses, rows, values):
    X, y = data
    A = sm.add_constant(pd.get_dummies(X, drop_first=True, dtype=float))
    peer = (sm.OLS(y, A) if family == "gaussian" else sm.GLM(y, A, sm.families.Poisson())).fit()
    expected = peer.wald_test((np.array(rows), np.array(values)), scalar=True)
    found = fg.GLM(family).fit(X, y).summary(X, y).test(*hypotheses)
    assert found == pytest.approx((expected.statistic, len(rows), expected.pvalue), rel=1e-5)


@pytest.mark.parametrize(
    ("hypotheses", "message"),
    [
        (["race[2] = race[7]"], r"'race\[7\]' is neither"),
        (["a * a = 1"], "is neither"),
        (["ab = 1"], "is neither"),
        (["a ="], "is neither"),
        (["a / 0"], "is neither"),
        ([""], "is neither"),
        (["a = a"], "says nothing"),
        (["a = 1", "a = 2"], "contradict"),
    ],
)
def test_what_is_no_hypothesis_is_refused(data, hypotheses, message):
    with pytest.raises(ValueError, match=message):
        fg.GLM().fit(*data).summary(*data).test(*hypotheses)


def test_only_an_estimable_contrast_of_collinear_columns(rng):
    x, y = rng.normal(size=(2, 50))
    X = np.c_[x, x]
    table = fg.GLM().fit(X, y).summary(X, y)
    assert table.test("x0 + x1") == pytest.approx(fg.GLM().fit(X[:, :1], y).summary(X[:, :1], y).test("x0"))
    with pytest.raises(ValueError, match="cannot estimate"):
        table.test("x0 = x1")
