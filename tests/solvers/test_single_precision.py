"""A Hessian whose products are in float32 serves only where their rounding cannot matter."""

import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import fastglm as fg
from fastglm.solvers.smooth import curvature, preconditioner

FIRST_COLUMNS = {
    "plain": lambda X: X[:, 0],
    "nearly collinear": lambda X: X[:, 1] + 1e-4 * X[:, 0],
    "huge": lambda X: 1e25 * X[:, 0],
    "tiny": lambda X: 1e-25 * X[:, 0],
}


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("kind", FIRST_COLUMNS)
def test_the_fit_is_that_of_float64(rng, monkeypatch, kind, n_classes):
    X = rng.standard_normal((20_000, 80 if n_classes == 2 else 20))
    y = rng.binomial(n_classes - 1, expit(X[:, 0] - X[:, 2]))
    X[:, 0], found, invert = FIRST_COLUMNS[kind](X), [], curvature.from_single_sums
    monkeypatch.setattr(curvature, "from_single_sums", lambda *sums: found.append(invert(*sums)) or found[-1])
    model = fg.LogisticRegression(0).fit(X, y)
    assert bool(found[-1]) == (kind == "plain")
    monkeypatch.setattr(preconditioner, "WORTH_SINGLE", 0)
    assert_allclose(model.predict_proba(X), fg.LogisticRegression(0).fit(X, y).predict_proba(X), atol=2e-5)
