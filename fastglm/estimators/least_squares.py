"""Least squares for one target or several: plain, or under a ridge, a lasso or an elastic net."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin

from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.estimators.base import LinearRegressor, parameters
from fastglm.estimators.batch import SOLVERS, BatchModel
from fastglm.families import Loss
from fastglm.fitting.incremental import MOST_KEPT_BY_FIT, add_rows, sums_of
from fastglm.fitting.spec import Spec, read_penalty
from fastglm.fitting.steps import Result
from fastglm.inputs.checks import check_choice, check_number
from fastglm.inputs.targets import Numbers
from fastglm.solvers.dispatch import duality_gaps
from fastglm.solvers.least_squares.incremental import Solved, SufficientStats
from fastglm.solvers.least_squares.normal import singular_values

SQUARED_ERROR = Loss.named("gaussian")
ONE_TARGET, ANY_TARGETS = Numbers(SQUARED_ERROR.family), Numbers(SQUARED_ERROR.family, several=True)


class LeastSquares(MultiOutputMixin, LinearRegressor, BatchModel):
    """Minimises half the weighted sum of squared errors plus a ridge, and keeps the sums of its rows."""

    _resume: SufficientStats | Solved | None
    _own_keys = ("resume",)

    def _publish(self, result: Result) -> dict[str, Any]:
        """What a fit leaves for `partial_fit` to go on from."""
        fit, n_rows, weight = result.fit, result.training.rows.n_rows, result.training.targets.total_weight
        is_kept = fit.upper is not None and len(fit.coef) <= MOST_KEPT_BY_FIT
        return {"_resume": Solved.of(fit, n_rows, weight) if is_kept else None}

    @threaded
    def partial_fit(
        self,
        X: Table,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Add rows, and move to the exact optimum of all the rows so far. If this raises, nothing changes.

        It goes on from an earlier `fit` too. Levels may first appear in any chunk. Each call solves for all
        the coefficients, so large chunks are quicker. The parameters are those of `fit`.
        """
        model, seen = vars(self).get("_fitted"), vars(self).get("_resume")
        added = add_rows(self._spec(), model, seen, (X, y, sample_weight, offset))
        return self._adopt(added[0], _resume=added[1]) if added else self


@parameters
class LinearRegression(LeastSquares):
    """Ordinary least squares, as accurate as QR. y may have a column for each of several targets.

    Where columns are collinear or outnumber the rows, the coefficients are those of least norm.
    See `GLM` for the parameters.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,) or (n_targets, n_coefficients)
    intercept_ : float or ndarray of shape (n_targets,)
    rank_ : int
        The rank of the centred X. It and `singular_` are absent for a large sparse X and with bounds.
    singular_ : ndarray
        The singular values of the centred X; beyond 512 columns, to within 1e-8 of the largest.
    """

    _: KW_ONLY
    penalty_factor: ArrayLike | Mapping[Any, float] | None = field(default=None, init=False)
    standardize: bool = field(default=False, init=False)
    copy_X: bool = True  # X is never changed, so never copied

    def _spec(self) -> Spec:
        penalty = read_penalty(0.0, 0.0, None, self.positive)
        return self._shared_spec(ANY_TARGETS, SQUARED_ERROR, penalty, keeps_target_axis=True)

    def _publish(self, result: Result) -> dict[str, Any]:
        attributes, fit = super()._publish(result), result.fit
        if fit.rank is not None:
            attributes["rank_"] = fit.rank
        if fit.spectrum and not attributes["_resume"]:
            attributes["singular_"] = fit.spectrum()
        return attributes

    @cached_property
    def singular_(self) -> Array:
        """Worked out from the sums when first read, since they can cost as much as the fit."""
        if not (hasattr(self, "rank_") and self._resume):
            raise AttributeError("singular_ needs a fit by factorisation.")
        sums = sums_of(self._fitted, self._resume)
        root = sums.root
        if not self._fitted.fit_intercept:
            root = np.vstack([root, sums.weight**0.5 * sums.mean])
        return singular_values(root[:, : self._fitted.schema.width], sums.n_rows)


@parameters
class Ridge(LeastSquares):
    """Least squares with a squared penalty: `sum((y - X @ w - b) ** 2) + alpha * sum(w ** 2)`.

    `alpha` is one number, or one for each column of y. `solver` and `random_state` are accepted for programs
    written for scikit-learn, and change nothing. See `GLM` for the other parameters.
    """

    alpha: float | ArrayLike = 1.0
    _: KW_ONLY
    solver: str = "auto"
    random_state: Any = None
    copy_X: bool = True

    def _spec(self) -> Spec:
        check_choice("solver", self.solver, SOLVERS)
        alphas = [check_number("alpha", alpha, 0) for alpha in np.ravel(self.alpha).tolist() or [self.alpha]]
        penalty = read_penalty(max(alphas), 0.0, None, self.positive)
        spec = self._shared_spec(ANY_TARGETS, SQUARED_ERROR, penalty)
        if len(alphas) > 1:
            spec.alphas, spec.least_share = alphas, min(alphas) / (max(alphas) or 1)
        return spec


@parameters
class ElasticNet(MultiOutputMixin, LinearRegressor, BatchModel):
    """Least squares with a mixture of the lasso and ridge penalties. y may have several columns.

    It minimises `mean((y - X @ w - b) ** 2) / 2`, plus
    `alpha * (l1_ratio * sum(abs(w)) + (1 - l1_ratio) / 2 * sum(w ** 2))`.

    `precompute`, `selection`, `random_state` and `copy_X` are accepted for programs written for
    scikit-learn, and change nothing. See `GLM` for the other parameters.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,) or (n_targets, n_coefficients)
    intercept_ : float or ndarray of shape (n_targets,)
    dual_gap_ : float or ndarray of shape (n_targets,)
        A bound on how far the objective is above its minimum.
    n_iter_ : int or list of int
    """

    alpha: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.5
    precompute: Any = "auto"
    selection: str = "cyclic"
    random_state: Any = None
    copy_X: bool = True  # X is never changed, so never copied

    def _spec(self) -> Spec:
        check_choice("selection", self.selection, ("cyclic", "random"))
        penalty = read_penalty(self.alpha, self.l1_ratio, None, self.positive)
        return self._shared_spec(ANY_TARGETS, SQUARED_ERROR, penalty, is_mean=True)

    def _publish(self, result: Result) -> dict[str, Any]:
        fit, n_targets = result.fit, result.task.n_targets
        gaps = duality_gaps(result.training.rows, result.task, fit) / result.training.targets.total_weight
        if n_targets == 1:
            return {"dual_gap_": gaps[0]}
        return {"dual_gap_": gaps, "n_iter_": [fit.n_iter] * n_targets}

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a sparse matrix, with a row for each target."""
        return sp.csr_array(np.atleast_2d(self.coef_))


@parameters
class Lasso(ElasticNet):
    """Least squares that selects columns: `mean((y - X @ w - b) ** 2) / 2 + alpha * sum(abs(w))`.

    It is `ElasticNet` with `l1_ratio=1`.
    """

    l1_ratio: float = field(default=1.0, init=False)
