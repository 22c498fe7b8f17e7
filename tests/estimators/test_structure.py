"""The shape of the estimators: few classes, and one record that parameters no longer reach."""

from pathlib import Path

import numpy as np
import pytest
from helpers.zoo import LABELS, X, Y, models
from sklearn.base import BaseEstimator

import fastglm as fg

PUBLIC = [getattr(fg, name) for name in fg.__all__]


@pytest.mark.parametrize("kind", [k for k in PUBLIC if isinstance(k, type) and issubclass(k, BaseEstimator)])
def test_at_most_four_of_our_classes_stand_above_an_estimator(kind):
    assert len([above for above in kind.__mro__[1:] if above.__module__.startswith("fastglm")]) <= 4


@pytest.mark.parametrize(
    ("model", "y", "target", "later"),
    [
        (
            fg.GLM("poisson", alpha=0.1),
            Y,
            None,
            {"family": "binomial", "alpha": 0, "tol": 1, "link": "logit"},
        ),
        (fg.Ridge([1, 30]), np.c_[Y, -Y], 0, {"alpha": [30, 1], "fit_intercept": False}),
        (fg.LogisticRegression(class_weight={"low": 2}), LABELS, None, {"class_weight": None}),
        (fg.LogisticRegression(multi_class="ovr"), LABELS, "low", {"multi_class": "multinomial"}),
    ],
)
def test_parameters_set_after_the_fit_change_no_summary(model, y, target, later):
    before = str(model.fit(X, y).summary(X, y, target=target))
    assert str(model.set_params(**later).summary(X, y, target=target)) == before


def test_solver_names_a_route_of_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "mathematics.md").read_text("utf-8")
    fitted = [*models().values(), fg.LogisticRegressionCV(Cs=2, refit=False).fit(X, LABELS)]
    assert all(
        f"`{model.solver_}`" in manual and model.solver_ for model in fitted if hasattr(model, "summary")
    )
