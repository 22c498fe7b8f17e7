"""Small tables and groups under L1, group and Lp penalties and bounds, which one kernel fits."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.sparse_problems import fitted, problem
from numpy.testing import assert_allclose

import fastglm as fg
from fastglm.fitting import groups

PENALTIES = [
    {},
    {"l1_ratio": 0.5, "fit_intercept": False},
    {"positive": True, "standardize": True},
    {"l1_ratio": 0, "bounds": (-0.1, 0.3)},
    {"penalty": fg.GroupLasso([0, 0, 1, 2, 1, 2, 3])},
    {"penalty": fg.Lp(1.5), "penalty_factor": np.arange(1, 8) / 4},
]


@pytest.mark.parametrize("model", ["gaussian", "binomial", "probit", "poisson", "gamma", "tweedie"])
@pytest.mark.parametrize("density", [1, 0.3])
@pytest.mark.parametrize("options", PENALTIES)
def test_the_kernel_finds_the_optimum_of_proximal_newton(rng, kernels, only_routes, model, density, options):
    X, y = problem(rng, 90, 7, model, density=density)
    if density < 1:
        X = sp.csr_array(X * (np.arange(7) != 2))  # the kernel leaves out a column that no row uses
        X.eliminate_zeros()
    data = X, y, 0.03, model, rng.integers(3, size=90) / 2, rng.random(90) / 4
    small = fitted(*data, **options)
    only_routes("proximal-newton")
    large = fitted(*data, **options)
    assert small.solver_ == "small-newton"
    assert_allclose(np.r_[small.intercept_, small.coef_], np.r_[large.intercept_, large.coef_], atol=2e-5)
    for corner in 0, -0.1, 0.3:
        assert np.array_equal(small.coef_ == corner, large.coef_ == corner)


@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_the_duality_gap_closes(rng, l1_ratio):
    model = fg.ElasticNet(0.05, l1_ratio=l1_ratio).fit(*problem(rng, 30, 50))
    assert model.solver_ == "small-newton"
    assert 0 <= model.dual_gap_ < 1e-10


@pytest.mark.parametrize("offset", [0, 12, 20])
def test_an_intercept_that_runs_off_is_reported(rng, offset):
    X, model = rng.standard_normal((100, 2)), fg.GLM("binomial", alpha=0.1, l1_ratio=1)
    with pytest.warns(fg.SeparationWarning, match="the intercept has no finite optimum"):
        model.fit(X, np.zeros(100), offset=offset + 3 * rng.standard_normal(100))


def test_groups_under_a_lasso_are_fitted_in_the_kernel(rng, monkeypatch):
    X, y = problem(rng, 600, 6, "binomial", density=0.1)
    labels, model = rng.integers(12, size=600), fg.GLM("binomial", alpha=0.005, l1_ratio=1)
    monkeypatch.setattr(groups, "_solve_alone", None)
    found = fg.fit_groups(model, X, y, labels)
    for k in range(12):
        assert_allclose(found.coef_[k], model.fit(X[labels == k], y[labels == k]).coef_, atol=1e-5)


@pytest.mark.parametrize("family", ["gamma", "inverse_gaussian", fg.Tweedie(1.5)])
@pytest.mark.parametrize("unit", [1e-12, 1e12, 1e18])
def test_a_far_start_for_want_of_an_intercept_does_not_loosen_the_goal(rng, family, unit):
    codes = np.arange(120) % 3
    y = unit * rng.gamma(4, 1 + codes)
    model = fg.GLM(family, "log", fit_intercept=False).fit(np.eye(3)[codes], y)
    assert_allclose(np.exp(model.coef_), np.bincount(codes, y) / 40, 1e-5)


@pytest.mark.parametrize(("family", "link"), [("gamma", "log"), ("binomial", "cloglog")])
@pytest.mark.parametrize("slope", [8, 12, 20])
def test_an_offset_that_a_column_cancels_changes_only_its_coefficient(rng, family, link, slope):
    X = rng.standard_normal((200, 2))
    y = rng.gamma(4, size=200) if family == "gamma" else rng.integers(2, size=200)
    model, offset = fg.GLM(family, link), slope * X[:, 0]
    expected = model.fit(X, y).coef_ - [slope, 0]
    assert_allclose(model.fit(X, y, offset=offset).coef_, expected, atol=1e-4)
    assert_allclose(
        fg.fit_groups(model, X, y, np.zeros(200, int), offset=offset).coef_[0], expected, atol=1e-4
    )
