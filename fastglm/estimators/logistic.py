"""Logistic regression: two classes, softmax and one-vs-rest."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from math import inf
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit

from fastglm._typing import Array
from fastglm.estimators.base import parameters
from fastglm.estimators.batch import SOLVERS
from fastglm.estimators.linear import LinearClassifier
from fastglm.estimators.penalized import PenalizedModel
from fastglm.estimators.training import Targets
from fastglm.families import Binomial, Loss, Softmax
from fastglm.inputs.checks import check_choice, check_flag, check_number
from fastglm.inputs.targets import read_labels, refuse_many_classes, weigh_classes
from fastglm.penalties import Penalty
from fastglm.solvers.dispatch import Task
from fastglm.solvers.problem import Fit

LOG_LOSS = Loss(Binomial(), "logit")


@parameters
class LogisticModel(LinearClassifier, PenalizedModel):
    """Minimises the weighted sum of the log loss, plus a penalty."""

    _: KW_ONLY
    class_weight: Mapping[Any, float] | str | None = None
    multi_class: str = "multinomial"
    threshold: float = 0.5
    solver: str = "auto"
    random_state: Any = None
    dual: bool = False
    intercept_scaling: float = 1.0

    def _penalty(self) -> Penalty:
        raise NotImplementedError

    def _read_targets(self, y: ArrayLike, n_rows: int, weights: Array | None) -> Targets:
        classes, codes = read_labels(y, n_rows)
        if weights is not None:  # a row of weight 0 is a dropped row, and so is a class of such rows
            present = np.bincount(codes.astype(np.intp), weights) > 0
            if not present.all():
                classes, codes = classes[present], (np.cumsum(present) - 1.0).clip(0)[codes.astype(np.intp)]
        if len(classes) < 2:
            raise ValueError(
                f"y has one class only, {classes.tolist()[0]!r}. A classifier needs two or more."
            )
        refuse_many_classes(len(classes))
        if (of_class := weigh_classes(self.class_weight, classes, codes, weights)) is not None:
            if np.count_nonzero(of_class) < 2:
                raise ValueError("class_weight leaves one class at most. A classifier needs two or more.")
            weights = of_class[codes.astype(np.intp)] * (1 if weights is None else weights)
        return Targets(codes, weights, classes)

    def _task(self, targets: Targets, total_weight: float) -> Task:
        assert targets.classes is not None
        check_choice("solver", self.solver, SOLVERS)
        check_choice("multi_class", self.multi_class, ("multinomial", "auto", "ovr"))
        task = Task(LOG_LOSS, self._penalty(), check_flag("fit_intercept", self.fit_intercept))
        n_classes = len(targets.classes)
        if self._threshold_log_odds() and n_classes > 2:
            raise ValueError(f"threshold applies to two classes, but y has {n_classes}.")
        if n_classes > 2 and self.multi_class == "ovr":
            task.n_targets, task.one_vs_rest = n_classes, True
        elif n_classes > 2:
            task.loss = Loss(Softmax(n_classes), "logit")
        return task

    def _attributes(self, fit: Fit, task: Task, targets: Targets, coef: Array) -> dict[str, Any]:
        return {
            "classes_": targets.classes,
            "coef_": coef,
            "intercept_": fit.intercept,
            "n_iter_": np.array([fit.n_iter]),
            "solver_": task.method,
            "_one_vs_rest": task.one_vs_rest,
        }

    def _is_one_vs_rest(self) -> bool:
        return vars(self)["_one_vs_rest"]

    def _threshold_log_odds(self) -> float:
        return 0.0 if self.threshold == 0.5 else logit(check_number("threshold", self.threshold, 0, 1))


@parameters
class LogisticRegression(LogisticModel):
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
    penalty_factor, positive, fit_intercept, tol, max_iter, warm_start, categories, n_jobs, verbose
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

    def _alpha(self) -> float:
        if self.C is None:
            return 1.0 if self.alpha is None else check_number("alpha", self.alpha, 0)
        if self.alpha is not None:
            raise ValueError("Give alpha or C, which is 1 / alpha, but not both.")
        return 0.0 if inf == self.C else 1 / check_number("C", self.C, 0, above=True)

    def _penalty(self) -> Penalty:
        return self._mixture(self._alpha(), self.l1_ratio)
