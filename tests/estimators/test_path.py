import tracemalloc
from itertools import product

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers.sparse_problems import MODELS, path_violation, problem
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn import linear_model as sk

import fastglm as fg


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("shape", "options"), [((120, 15), {}), ((50, 400), {"raw": True}), ((90, 300), {"density": 0.1})]
)
def test_every_point_is_optimal(rng, model, shape, options):
    X, y = problem(rng, *shape, model, **options)
    weights, (family, link) = rng.integers(3, size=len(y)) / 2, MODELS[model][:2]
    path = fg.regularization_path(X, y, family, alphas=25, eps=0.03, link=link, sample_weight=weights)
    assert path_violation(X, y, path, model, sample_weight=weights) < 2e-5
    assert path.n_nonzero[0] == 0 < path.n_nonzero[1]
    assert path.converged.all()


@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize("model", ["gaussian", "binomial"])
def test_a_path_that_fills_the_rows(rng, kernels, model, layout):
    X, y = problem(rng, 70, 600, model, correlation=0.95)
    path = fg.regularization_path(np.asarray(X, order=layout), y, model, alphas=60, eps=1e-4)
    assert path_violation(X, y, path, model) < 2e-5
    assert 30 < path.n_nonzero[-1] < 70


@pytest.mark.parametrize("model", ["gaussian", "poisson"])
@pytest.mark.parametrize("n_columns", [8, 300])
@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0.4, "positive": True}, {"fit_intercept": False}])
def test_the_grid_starts_where_penalised_columns_are_just_zero(rng, model, n_columns, options):
    X, y = problem(rng, 100, n_columns, model)
    X[:, 3] += y / 4
    factors = np.r_[0, 0, rng.uniform(0.5, 2, n_columns - 2)]
    options = options | {"penalty_factor": factors, "offset": rng.normal(0, 0.3, 100)}
    path = fg.regularization_path(X, y, model, alphas=3, eps=0.999, **options)
    assert np.count_nonzero(path.coefs[:2, 2:], axis=1).tolist() == [0, 1]
    assert options.get("positive") or path.coefs[0, :2].all()
    assert path_violation(X, y, path, model, **options) < 2e-6


@pytest.mark.parametrize("power", [0, 0.5, 1.5, 2, 3])
def test_other_powers(rng, power):
    X, y = problem(rng, 100, 10, "binomial")
    path = fg.regularization_path(X, y, "binomial", alphas=15, penalty=fg.Lp(power))
    assert path_violation(X, y, path, "binomial", power=power) < 2e-5
    assert abs(path.coefs[0]).max() < 0.02 * abs(path.coefs[-1]).max()


@pytest.mark.parametrize("family", ["gaussian", "poisson", fg.NegativeBinomial()])
@pytest.mark.parametrize("l1_ratio", [0, 0.6])
def test_points_are_the_fits_of_glm_in_the_order_given(rng, family, l1_ratio):
    X, y = problem(rng, 150, 2, "negative binomial")
    frame = pd.DataFrame({"level": rng.choice(list("xyz"), 150), "a": X[:, 0], "b": X[:, 1]})
    alphas = [0.01, 5, 0.1, 0.1]
    path = fg.regularization_path(frame, y, family, l1_ratio, alphas)
    assert path.alphas.tolist() == alphas
    for k, alpha in enumerate(alphas):
        single = fg.GLM(family, alpha=alpha, l1_ratio=l1_ratio).fit(frame, y)
        assert_allclose([*path.coef(k), path.intercepts[k]], [*single.coef_, single.intercept_], atol=1e-5)
    assert path.names.tolist() == single.coef_names_.tolist()


def test_alpha_zero_is_the_unpenalised_fit(rng):
    X, y = problem(rng, 60, 5)
    assert_allclose(
        fg.regularization_path(X, y, alphas=[0.1, 0]).coefs[1], fg.LinearRegression().fit(X, y).coef_
    )


@pytest.mark.parametrize("model", ["gaussian", "binomial"])
def test_agrees_with_the_reference(rng, model):
    X, y = problem(rng, 60, 8, model)
    path = fg.regularization_path(X, y, model, 0.8, 6, eps=0.02)
    coefs, intercepts = fg.reference.elastic_net_path(X, y, path.alphas, 0.8, model)
    assert_allclose(np.c_[path.coefs, path.intercepts], np.c_[coefs, intercepts], atol=1e-5)


def test_default_grid_and_coefficients_are_those_of_scikit_learn(rng):
    X, y = problem(rng, 80, 20)
    alphas, coefs, _ = sk.lasso_path(X - X.mean(axis=0), y - y.mean(), tol=1e-12, max_iter=10**5)
    path = fg.regularization_path(X, y)
    assert_allclose(path.alphas, alphas)
    assert_allclose(path.coefs, coefs.T, atol=1e-8)


def test_golub_agrees_with_adelie(shared_data):
    adelie = pytest.importorskip("adelie")
    with np.load(shared_data / "golub/golub.npz") as golub:
        X, y = np.asfortranarray(golub["X"], float), 1.0 * (golub["y"] == "ALL")
    path = fg.regularization_path(X, y, "binomial")
    peer = adelie.grpnet(
        X,
        adelie.glm.binomial(y),
        lmda_path=path.alphas,
        tol=1e-14,
        irls_tol=1e-14,
        early_exit=False,
        progress_bar=False,
    )
    assert_allclose(
        expit(X @ path.coefs.T + path.intercepts), expit(X @ peer.betas.T + peer.intercepts), atol=2e-5
    )
    assert_allclose(path.coefs, peer.betas.toarray(), atol=1e-3 * abs(path.coefs).max())
    assert path_violation(X, y, path, "binomial") < 2e-5


def test_memory_is_for_the_non_zeros(rng):
    n_columns, columns = 1_000_000, np.r_[rng.integers(20, size=3000), rng.integers(10**6, size=3000)]
    X = sp.csc_array((rng.random(6000), (np.arange(6000) % 300, columns)), shape=(300, n_columns))
    tracemalloc.start()
    path = fg.regularization_path(X, X[:, :3].sum(axis=1) + rng.normal(size=300), eps=0.05)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert path.coefs.shape == (100, n_columns)
    assert path.coefs.nnz == path.n_nonzero.sum() > 100
    assert peak < 20 * 8 * n_columns


def test_a_constant_target_has_an_empty_path(rng):
    path = fg.regularization_path(rng.random((10, 3)), np.ones(10), alphas=3)
    assert not path.coefs.any()
    assert path.intercepts.tolist() == [1, 1, 1]


def test_progress_bar(rng, capsys):
    fg.regularization_path(*problem(rng, 30, 3), alphas=7, verbose=True)
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alphas": []}, "one or more"),
        ({"alphas": [np.nan]}, "finite"),
        ({"eps": 2}, "eps"),
        ({"family": "x"}, "family"),
    ],
)
def test_bad_parameters(rng, options, message):
    with pytest.raises(ValueError, match=message):
        fg.regularization_path(*problem(rng, 20, 3), **options)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        *product(["gaussian", "binomial", "multinomial"], ["plain", "raw", "sparse"]),
        *product(["gaussian", "binomial"], ["one huge column", "repeated row"]),
    ],
)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_ridge_path_on_wide_data(rng, model, kind, fit_intercept):
    X, y = problem(
        rng, 40, 300, model, raw=kind == "raw" and fit_intercept, density=0.3 if kind == "sparse" else 1
    )
    if kind == "one huge column":
        X[:, 0] *= 1e7
    elif kind == "repeated row":
        X[1] = X[0]
    options = {"l1_ratio": 0, "fit_intercept": fit_intercept, "sample_weight": rng.integers(3, size=40) / 2}
    path = fg.regularization_path(X, y, model, alphas=np.geomspace(100, 0.01, 26), **options)
    assert path_violation(X, y, path, model, **options) < 2e-5
