"""Bayesian linear regression with a Gaussian prior on the weights."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.design.observations import Rows
from fastglm.estimators.base import LinearRegressor, parameters
from fastglm.estimators.batch import BatchModel
from fastglm.estimators.least_squares import ONE_TARGET, SQUARED_ERROR
from fastglm.fitting.spec import Spec
from fastglm.fitting.steps import Result
from fastglm.inference.fitted import row_norms, squared_lengths
from fastglm.inputs.checks import check_flag, check_number
from fastglm.inputs.dask import predict_lazily
from fastglm.inputs.tables import is_dask
from fastglm.penalties import Regularizer
from fastglm.solvers.dispatch import Task
from fastglm.solvers.least_squares.bayesian import Posterior, Prior, fit_bayesian
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit, Settings


@parameters
class BayesianRidge(LinearRegressor, BatchModel):
    """The posterior of w, where `y ~ N(X @ w + b, 1 / alpha_)` and beforehand `w ~ N(0, 1 / lambda_)`.

    Its mean, which is also its mode, is the fit of `Ridge(alpha=lambda_ / alpha_)`. A precision that is not
    given is found by maximising the evidence, the likelihood with w integrated out.

    Parameters
    ----------
    noise_precision, weight_precision : float, optional
        Known values of `alpha_` and `lambda_`.
    alpha_1, lambda_1 : float
        The shapes of the Gamma priors on the two precisions.
    alpha_2, lambda_2 : float, optional
        Their rates. By default 1e-6 times the variance of y, and that over the mean variance of the columns,
        so that the units of y and of X do not matter.
    alpha_init, lambda_init : float, optional
        Where the search starts. By default, at the highest evidence on a grid.
    compute_score : bool
        Whether to keep the log evidence of each trial in `scores_`.
    tol : float
        The relative error allowed in `lambda_ / alpha_`.
    max_iter : int
        The most trials of the precisions.
    fit_intercept, formula, categories, missing_numbers, n_jobs, verbose
        As in `GLM`. `copy_X` and `warm_start` change nothing.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
    intercept_ : float
    alpha_, lambda_ : float
        The precisions of the noise and of the weights.
    sigma_ : ndarray of shape (n_coefficients, n_coefficients)
    scores_ : ndarray of shape (n_iter_ + 1,), or empty
    X_offset_, X_scale_ : ndarray of shape (n_coefficients,)
        The means of the columns, or zeros with no intercept; and ones.
    n_iter_ : int
    converged_ : bool
    """

    _: KW_ONLY
    noise_precision: float | None = None
    weight_precision: float | None = None
    alpha_1: float = 1e-6
    alpha_2: float | None = None
    lambda_1: float = 1e-6
    lambda_2: float | None = None
    alpha_init: float | None = None
    lambda_init: float | None = None
    compute_score: bool = False
    max_iter: int | None = 300
    copy_X: bool = True  # X is never changed, so never copied
    penalty_factor: ArrayLike | Mapping[Any, float] | None = field(default=None, init=False)
    standardize: bool = field(default=False, init=False)
    positive: bool = field(default=False, init=False)
    bounds: Any = field(default=None, init=False)
    monotone: Mapping[Any, str] | None = field(default=None, init=False)

    _own_keys = ("posterior",)

    def _spec(self) -> Spec:
        noise, weight = self._prior("alpha", "noise_precision"), self._prior("lambda", "weight_precision")
        keep_scores = check_flag("compute_score", self.compute_score)

        def solver(rows: Rows, task: Task, settings: Settings, start: Fit | None) -> Posterior:
            problem = Problem.of(rows, task.loss, 0.0, task.fit_intercept)
            fit = fit_bayesian(problem, noise, weight, settings, keep_scores)
            fit.route = "evidence"
            task.penalty = Regularizer(fit.weight_precision / fit.noise_precision)  # the ridge that it solved
            return fit

        return self._shared_spec(ONE_TARGET, SQUARED_ERROR, Regularizer(1.0), least_share=0.0, solver=solver)

    def _prior(self, symbol: str, known: str) -> Prior:
        def optional(name: str, above: bool = False) -> float | None:
            value = getattr(self, name)
            return None if value is None else check_number(name, value, 0, 1e250, above=above)

        shape = check_number(f"{symbol}_1", getattr(self, f"{symbol}_1"), 0)
        return Prior(shape, optional(f"{symbol}_2"), optional(f"{symbol}_init"), optional(known, above=True))

    def _publish(self, result: Result) -> dict[str, Any]:
        fit = result.fit
        assert isinstance(fit, Posterior)
        return {
            "alpha_": fit.noise_precision,
            "lambda_": fit.weight_precision,
            "scores_": np.array(fit.scores),
            "X_scale_": np.ones(len(fit.coef)),
            "_posterior": [fit.x_mean, fit.directions, fit.variances, 1 / fit.weight_precision],
        }

    def _covariance(self) -> tuple[Array, Array, float]:
        """The means of the columns; and R and c, for which the covariance is R R', or c I - R R' if c > 0."""
        x_mean, directions, variances, prior = vars(self)["_posterior"]
        if len(variances) == len(x_mean):
            return x_mean, directions * np.sqrt(variances), 0.0
        return x_mean, directions * np.sqrt(np.maximum(prior - variances, 0)), prior

    @property
    def X_offset_(self) -> Array:
        """The means of the columns."""
        return self._fitted.schema.to_user(vars(self)["_posterior"][0])

    @property
    def sigma_(self) -> Array:
        """The posterior covariance of the coefficients, which is formed when it is asked for."""
        schema, (_, root, prior) = self._fitted.schema, self._covariance()
        root = schema.to_user(root.T)
        return prior * np.eye(root.shape[1]) - root.T @ root if prior else root.T @ root

    @threaded
    def predict(  # type: ignore[override]
        self, X: Table, return_std: bool = False, offset: ArrayLike | None = None
    ) -> Array | tuple[Array, Array]:
        """The mean of a new y for each row; with `return_std`, also its standard deviation.

        That covers the noise and the weights. As in scikit-learn, the mean of y counts as known.
        """
        if not check_flag("return_std", return_std):
            return super().predict(X, offset)
        if is_dask(X):
            return super().predict(X, offset), predict_lazily(self, "_spread", X, None)
        design = self._fitted.design(X)
        return super().predict(design, offset), self._spread(design)

    def _spread(self, X: Table, offset: None = None) -> Array:
        """The standard deviation of a new y, which no offset changes."""
        design, (x_mean, root, prior) = self._fitted.design(X), self._covariance()
        centre = np.where(np.arange(len(x_mean)) < design.n_dense, x_mean, 0)  # the sparse part stays sparse
        variances = row_norms(design, centre, np.vstack([np.einsum("j,jr", centre - x_mean, root), root]))
        if prior:
            step = 1 + 2**18 // len(x_mean)
            rows = (design.dense_rows(i, i + step) - x_mean for i in range(0, design.n_rows, step))
            variances = np.maximum(prior * np.concatenate(list(map(squared_lengths, rows))) - variances, 0)
        return np.sqrt(variances + 1 / vars(self)["alpha_"])
