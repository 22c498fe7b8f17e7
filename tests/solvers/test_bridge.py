"""Newton's method for powers above 1, which takes over from coordinate descent."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.sparse_problems import fitted, problem, recorded_fits, violation

import fastglm as fg
from fastglm.solvers import costs


@pytest.fixture
def taken_over(monkeypatch, no_small_tables):
    return recorded_fits(monkeypatch, "fit_bridge")


@pytest.mark.parametrize("model", ["gaussian", "binomial", "poisson", "huber", "multinomial"])
@pytest.mark.parametrize(("shape", "density"), [((40, 250), 1.0), ((150, 120), 0.3)])
@pytest.mark.parametrize("power", [1.2, 1.5, 3, 8])
def test_it_meets_the_optimality_conditions(rng, monkeypatch, taken_over, model, shape, density, power):
    monkeypatch.setattr(costs, "before_interior_point", lambda *_: 1.0)
    X, y = problem(rng, *shape, model, density=density)
    options = {"penalty_factor": rng.uniform(0.5, 2, shape[1]), "sample_weight": rng.uniform(0.5, 2, len(y))}
    fit = fitted(X, y, 1e-3, model, l1_ratio=0, penalty=fg.Lp(power), **options)
    assert [own.failure for own in taken_over] == [None]
    assert violation(X, y, fit.coef_, fit.intercept_, 1e-3, model, power=power, **options) < 3e-3


@pytest.mark.parametrize("power", [4, 8])
def test_a_weak_power_shares_a_perfect_fit_among_the_columns(rng, power):
    """Sweeps fit the rows at once, and then hardly move. The optimum's slopes lie in the row space."""
    X, y = sp.random_array((400, 6000), density=0.01, format="csc", rng=rng), rng.standard_normal(400)
    model = fg.GLM(alpha=1e-6, penalty=fg.Lp(power), fit_intercept=False).fit(X, y)
    slopes = np.sign(model.coef_) * abs(model.coef_) ** (power - 1)
    in_row_space = X.T @ np.linalg.solve((X @ X.T).toarray(), X @ slopes)
    assert np.linalg.norm(slopes - in_row_space) < 0.05 * np.linalg.norm(slopes)
