"""Logistic regression: two classes, softmax and one-vs-rest."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from math import inf
from typing import Any

import numpy as np

from fastglm.estimators.base import LinearClassifier, parameters
from fastglm.estimators.batch import SOLVERS, BatchModel
from fastglm.families import Binomial, Loss
from fastglm.fitting.spec import Spec, read_penalty
from fastglm.fitting.steps import Result
from fastglm.inputs.checks import check_choice, check_number
from fastglm.inputs.targets import Labels
from fastglm.penalties.base import Penalty

LOG_LOSS = Loss(Binomial(), "logit")


@parameters
class LogisticRegression(LinearClassifier, BatchModel):
    """Logistic regression, and for more than two classes softmax: the maximum-entropy classifier.

    It minimises the weighted sum of the log loss, plus
    `alpha * (l1_ratio * sum(abs(coef_)) + (1 - l1_ratio) / 2 * sum(coef_ ** 2))`.

    Parameters
    ----------
    alpha : float, optional
        The strength of the penalty, 1 by default. 0 gives the maximum-likelihood fit.
    C : float, optional
        `1 / alpha`, which may be infinite. Give one of the two at most.
    l1_ratio : float
        From 0 for ridge to 1 for the lasso.
    class_weight : dict or "balanced", optional
        A weight for each class, which multiplies `sample_weight`.
    multi_class : {"multinomial", "ovr"}
        Softmax, or one model of each class against the rest.
    threshold : float
        With two classes, `predict` gives `classes_[1]` where its probability is above this.
    solver, random_state, dual, intercept_scaling
        Accepted for programs written for scikit-learn. They change nothing.
    penalty, penalty_factor, standardize, positive, bounds, monotone, fit_intercept, tol, max_iter, warm_start
    formula, categories, missing_numbers, n_jobs, verbose
        As in `GLM`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_coefficients) or (n_classes, n_coefficients)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    n_iter_ : ndarray of shape (1,)
    converged_ : bool
    """

    alpha: float | None = None
    _: KW_ONLY
    C: float | None = None
    l1_ratio: float = 0.0
    penalty: Penalty | None = None
    class_weight: Mapping[Any, float] | str | None = None
    multi_class: str = "multinomial"
    threshold: float = 0.5
    solver: str = "auto"
    random_state: Any = None
    dual: bool = False
    intercept_scaling: float = 1.0

    def _alpha(self) -> float:
        if self.C is None:
            return 1.0 if self.alpha is None else self.alpha
        if self.alpha is not None:
            raise ValueError("Give alpha or C, which is 1 / alpha, but not both.")
        return 0.0 if inf == self.C else 1 / check_number("C", self.C, 0, above=True)

    def _spec(self) -> Spec:
        check_choice("solver", self.solver, SOLVERS)
        scheme = check_choice("multi_class", self.multi_class, ("multinomial", "auto", "ovr"))
        penalty = read_penalty(self._alpha(), self.l1_ratio, self.penalty, self.positive)
        y, threshold = Labels(self.class_weight), self._log_odds()
        return self._shared_spec(y, LOG_LOSS, penalty, one_vs_rest=scheme == "ovr", threshold=threshold)

    def _publish(self, result: Result) -> dict[str, Any]:
        return {"n_iter_": np.array([result.fit.n_iter])}
