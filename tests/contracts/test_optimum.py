"""The optimum, for every mixture of loss, penalty and storage."""

import numpy as np
import pytest
from helpers.optimality import draw, variance_of
from helpers.storages import STORAGES, patchy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import xlogy

import fastglm as fg
from fastglm.reference.batch import LINKS


@pytest.mark.parametrize(
    ("family", "link"), [("binomial", "log"), ("binomial", "identity"), ("poisson", "identity")]
)
@pytest.mark.parametrize("alpha", [0, 1e-3])
@pytest.mark.parametrize("seed", range(3))
def test_an_optimum_that_several_rows_hold_at_the_edge(family, link, alpha, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((200, 4))
    y = rng.poisson(np.exp(2 * X[:, 0])).clip(0, 1 if family == "binomial" else None)

    def chances(theta):
        mean = LINKS[link].mean(theta[0] + X @ theta[1:])
        return np.r_[mean, 1 - mean] if family == "binomial" else mean

    def objective(theta):
        p = chances(theta).clip(1e-12)
        loss = -xlogy(np.r_[y, 1 - y], p) if family == "binomial" else p - xlogy(y, p) - y + xlogy(y, y)
        return loss.sum() / len(y) + alpha * abs(theta[1:]).sum()

    model = fg.GLM(family, link, alpha, l1_ratio=1)
    path = fg.regularization_path(X, y, family, link=link, alphas=[0.1, alpha])
    found = [np.r_[path.intercepts[1], path.coefs[1]], np.r_[model.fit(X, y).intercept_, model.coef_]]
    model.fit_batches(lambda: [(X[:50], y[:50]), (X[50:], y[50:])])
    for theta in *found, np.r_[model.intercept_, model.coef_]:
        assert 0 <= chances(theta).min() < 1e-6
        best = minimize(objective, theta, constraints={"type": "ineq", "fun": chances}, tol=1e-13)
        assert objective(theta) <= best.fun * (1 + 1e-7)


@pytest.mark.parametrize("family", ["poisson", fg.Tweedie(1.5), fg.NegativeBinomial(2)], ids=str)
@pytest.mark.parametrize("counts", [[3, 0, 5, 7], [300, 0, 5, 7000]])
def test_an_empty_cell_of_a_saturated_model_is_separation(family, counts):
    with pytest.warns(fg.SeparationWarning, match="coefficients of 'x0' have"):
        fg.GLM(family).fit(np.eye(4)[:, 1:], counts)


FAMILIES = ["poisson", "gamma", "inverse_gaussian", fg.Tweedie(1.5), fg.NegativeBinomial(3), fg.Huber(0.2)]


LOSSES = [(family, link) for family in ["gaussian", *FAMILIES] for link in ("identity", "log", "inverse")]
LOSSES += [(family, link) for family in ("gaussian", "binomial") for link in ("logit", "probit", "cloglog")]


@pytest.mark.parametrize(("family", "link"), LOSSES, ids=str)
@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sampled_from(list(STORAGES)), st.sampled_from([0, 0.5, 1]), st.booleans())
def test_any_loss_penalty_and_storage_reach_the_optimum(family, link, seed, storage, l1_ratio, positive):
    rng = np.random.default_rng(seed)
    X = patchy(rng, 300, rng.choice([1, 4, 9]))
    y = draw(rng, family, link, X[:, 0] - X[:, -1] / 2)
    X *= 2.0 ** rng.integers(-10, 10, X.shape[1])
    weights, offset = rng.integers(1, 4, 300) / 2, rng.random(300) / 50
    alpha, factors = 10 ** rng.uniform(-4, 0), rng.choice([0, 0.5, 1, 3], X.shape[1])
    model = fg.GLM(family, link, alpha, l1_ratio, positive=positive, penalty_factor=factors)
    coef = model.fit(STORAGES[storage](X), y, weights, offset).coef_

    z, shares = X @ coef + model.intercept_ + offset, weights / weights.sum()
    mean, centred = LINKS[link].mean(z), X - shares @ X
    is_huber = isinstance(family, fg.Huber)
    variance = np.maximum(abs(mean - y) / family.delta, 1) if is_huber else variance_of(family)(mean)
    slopes = LINKS[link].slope(z) * (mean - y) / variance
    pull, bound = (
        -(shares * slopes) @ centred - alpha * factors * (1 - l1_ratio) * coef,
        alpha * factors * l1_ratio,
    )
    breach = np.where(coef == 0, (pull if positive else abs(pull)) - bound, abs(pull - bound * np.sign(coef)))
    worst = max((breach / np.sqrt(shares @ centred**2)).max(), abs(shares @ slopes))
    assert worst < 1e-4 * np.sqrt(shares @ slopes**2)
    assert not positive or coef.min() >= 0
