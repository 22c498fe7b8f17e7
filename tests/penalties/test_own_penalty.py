"""Penalties that the kernels do not know."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from helpers.sparse_problems import fitted, problem
from numpy.testing import assert_allclose

import fastglm as fg


class Absolute(fg.Penalty):
    selects = True

    def value(self, w):
        return abs(w)

    def prox(self, w, step):
        return np.sign(w) * np.maximum(abs(w) - step, 0)


class Square(fg.Penalty):
    def value(self, w):
        return w**2 / 2

    def prox(self, w, step):
        return w / (1 + step)


@dataclass(frozen=True)
class Root(fg.Lp):
    """Its own `value` takes it off the kernels' formulas."""

    def value(self, w):
        return np.sqrt(abs(w))

    def prox(self, w, step):
        return fg.Lp(0.5).prox(w, step)

    selects, is_convex = True, False


@pytest.mark.parametrize(("own", "l1_ratio"), [(Absolute(), 1), (Square(), 0)])
@pytest.mark.parametrize("model", ["gaussian", "poisson", "multinomial"])
@pytest.mark.parametrize("options", [{}, {"bounds": (-0.1, 0.2), "standardize": True}])
def test_it_agrees_with_the_built_in_penalty(rng, curvature, own, l1_ratio, model, options):
    X, y = problem(rng, 80, 5, model, correlation=0.3)
    expected = fitted(X, y, 0.03, model, l1_ratio=l1_ratio, **options)
    assert_allclose(
        fitted(X, y, 0.03, model, penalty=own, **options).predict(X), expected.predict(X), atol=1e-4
    )


@pytest.mark.parametrize(("own", "l1_ratio"), [(Absolute(), 1), (Square(), 0)])
def test_paths_on_correlated_columns(rng, own, l1_ratio):
    X, y = problem(rng, 60, 200 if l1_ratio else 8, correlation=0.99)
    expected = fg.regularization_path(X, y, l1_ratio=l1_ratio, alphas=5)
    found = fg.regularization_path(X, y, penalty=own, alphas=5)
    assert_allclose(found.alphas, expected.alphas, rtol=1e-6)
    assert_allclose(found.coefs, expected.coefs, atol=1e-5)


@pytest.mark.parametrize("model", ["gaussian", "binomial"])
def test_a_subclass_gets_its_own_mathematics(rng, model):
    X, y = problem(rng, 80, 6, model, correlation=0.3)
    expected = fitted(X, y, 0.03, model, penalty=fg.Lp(0.5)).coef_
    assert_allclose(fitted(X, y, 0.03, model, penalty=Root(3)).coef_, expected, atol=1e-5)


def test_it_pickles_and_is_refused_by_a_file(rng, tmp_path):
    X, y = problem(rng, 40, 3)
    model = fitted(X, y, 0.1, penalty=Absolute())
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    with pytest.raises((TypeError, ValueError), match="Absolute"):
        model.save(tmp_path / "model")


def test_its_exception_reaches_the_caller(rng):
    class Fragile(Absolute):
        def prox(self, w, step):
            return super().prox(w, step) if step == 1 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        fitted(*problem(rng, 40, 3), 0.1, penalty=Fragile())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value": lambda self, w: abs(w).sum()}, "for each entry"),
        ({"value": lambda self, w: np.maximum(w, 0)}, "the same at w and -w"),
        ({"value": lambda self, w: 2 * abs(w)}, "must minimise"),
        ({"blocks": np.zeros(3, int)}, "each coefficient alone"),
    ],
)
def test_a_wrong_one_is_refused(rng, changes, message):
    with pytest.raises(ValueError, match=message):
        fitted(*problem(rng, 20, 3), 0.1, penalty=type("Wrong", (Absolute,), changes)())
