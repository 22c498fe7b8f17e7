"""Estimators that choose their penalty by cross-validation."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import get_scorer

from fastglm._typing import Array, Table
from fastglm.design.schema import Schema
from fastglm.estimators.base import parameters
from fastglm.estimators.glm import FamilyRegressor
from fastglm.estimators.lasso import SparseLeastSquares
from fastglm.estimators.logistic import LogisticModel
from fastglm.estimators.path import MOST_ALPHAS, read_grid
from fastglm.estimators.penalized import read_amounts
from fastglm.estimators.selection import Candidates, CrossValidated, Trials
from fastglm.estimators.training import Targets
from fastglm.families import Family, Loss
from fastglm.inputs.checks import check_choice, check_count, check_flag
from fastglm.inputs.targets import read_numbers
from fastglm.penalties import Lp, Penalty
from fastglm.selection.scoring import DEVIANCE, as_scored, weight_option
from fastglm.solvers.path import PathSolver
from fastglm.solvers.problem import Fit


def _read_ratios(name: str, given: Any) -> Array:
    ratios = read_amounts(name, given)
    if ratios.max() > 1:
        raise ValueError(f"{name} must lie between 0 and 1, not at {ratios.max():g}.")
    return ratios


def _grids(ratios: Array, alphas: Any, eps: Any, solver_at: Callable[[float], PathSolver]) -> Candidates:
    return Candidates(ratios, np.array([np.sort(read_grid(alphas, eps, solver_at(r)))[::-1] for r in ratios]))


@parameters
class GLMCV(FamilyRegressor, CrossValidated):
    """A `GLM` whose `alpha`, and `l1_ratio` if several are given, is chosen by cross-validation.

    Parameters
    ----------
    family, link, penalty
        As in `GLM`.
    alphas : int or array
        The strengths to try, or how many: see `regularization_path`.
    l1_ratio : float or array
        The mixtures to try, each with its own grid of alphas.
    eps : float, optional
        The last alpha of a grid over its first.
    cv : int, splitter or list of (train, test) row numbers, optional
        As in scikit-learn; five folds by default.
    scoring : str or callable, optional
        Any scikit-learn scorer. By default, minus the mean deviance of the test rows.
    rule : {"best", "1se"}
        Take the best mean score, or the largest alpha whose score is within one standard error of that.
    verbose : bool
        Whether to show a progress bar.
    penalty_factor, positive, fit_intercept, tol, max_iter, warm_start, categories, n_jobs
        As in `GLM`.

    Attributes
    ----------
    alpha_, l1_ratio_ : float
        The choice. `coef_` and the other attributes of `GLM` are from a fit of all the rows with it.
    alphas_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
    scores_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas)
    best_score_ : float
        The mean score of the choice.
    """

    family: str | Family = "gaussian"
    link: str | None = None
    _: KW_ONLY
    alphas: ArrayLike | int | None = 100
    l1_ratio: ArrayLike = 0.0
    penalty: Lp | None = None
    eps: float | None = None
    solver: str = "auto"

    def _loss(self) -> Loss:
        return Loss.named(self.family, self.link)

    def _ratios(self) -> Array:
        penalties = [self._mixture(1.0, r, self.penalty) for r in _read_ratios("l1_ratio", self.l1_ratio)]
        return np.array([penalty.l1_ratio for penalty in penalties])

    def _penalty(self) -> Penalty:
        return self._mixture(1.0, self._ratios()[0], self.penalty)

    def _candidates(self, solver_at: Callable[[float], PathSolver]) -> Candidates:
        return _grids(self._ratios(), self.alphas, self.eps, solver_at)

    def _default_scoring(self) -> str:
        return DEVIANCE

    def _report(self, trials: Trials, columns: Schema) -> dict[str, Any]:
        alphas = trials.candidates.alphas
        return {"alphas_": alphas if len(alphas) > 1 else alphas[0]}


@parameters
class SparseLeastSquaresCV(SparseLeastSquares, CrossValidated):
    """The lasso or the elastic net of one target, by cross-validation."""

    _: KW_ONLY
    alphas: ArrayLike | int | None = 100
    eps: float | None = 1e-3

    def _ratios(self) -> Array:
        raise NotImplementedError

    def _read_targets(self, y: ArrayLike, n_rows: int, weights: Array | None) -> Targets:
        return Targets(read_numbers(y, "y", n_rows), weights)

    def _penalty(self, total_weight: float) -> Penalty:
        return self._mixture(total_weight, self._ratios()[0])

    def _candidates(self, solver_at: Callable[[float], PathSolver]) -> Candidates:
        return _grids(self._ratios(), self.alphas, self.eps, solver_at)

    def _default_scoring(self) -> str:
        return "neg_mean_squared_error"

    def _report(self, trials: Trials, columns: Schema) -> dict[str, Any]:
        alphas, is_given = trials.candidates.alphas, not isinstance(self.alphas, Integral | None)
        report = {"alphas_": alphas[0] if is_given or len(alphas) == 1 else alphas}
        if self.scoring in (None, self._default_scoring()):
            report["mse_path_"] = np.squeeze(-np.moveaxis(trials.scores, 0, -1))
        return report

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags


@parameters
class ElasticNetCV(SparseLeastSquaresCV):
    """`ElasticNet` with `alpha`, and `l1_ratio` if several are given, chosen by cross-validation.

    It has the parameters and attributes of `GLMCV` and `ElasticNet`, and scores by squared error.

    Attributes
    ----------
    mse_path_ : ndarray of shape (n_alphas, n_folds) or (n_l1_ratios, n_alphas, n_folds)
        The mean squared error of each fold's test rows, unless another `scoring` is given.
    """

    _: KW_ONLY
    l1_ratio: ArrayLike = 0.5

    def _ratios(self) -> Array:
        return _read_ratios("l1_ratio", self.l1_ratio)


@parameters
class LassoCV(SparseLeastSquaresCV):
    """`Lasso` with `alpha` chosen by cross-validation. It is `ElasticNetCV` with `l1_ratio=1`."""

    def _ratios(self) -> Array:
        return np.ones(1)


@parameters
class LogisticRegressionCV(LogisticModel, CrossValidated):
    """`LogisticRegression` with `alpha` and `l1_ratio` chosen by cross-validation, on stratified folds.

    Parameters
    ----------
    alphas : int or array, optional
        The strengths to try, or how many to space geometrically from 1e4 to 1e-4; 10 by default.
    Cs : int or array, optional
        `1 / alphas`. Give one of the two at most.
    l1_ratios : array
    scoring : str or callable, optional
        Accuracy by default, as in scikit-learn. "neg_log_loss" tells penalties apart more finely.
    refit : bool
        If false, take each fold's best fit and average those, in place of a fit of all the rows.
    use_legacy_attributes : False
        Accepted for programs written for scikit-learn.
    cv, rule
        As in `GLMCV`. See `LogisticRegression` for the other parameters.

    Attributes
    ----------
    alpha_, C_, l1_ratio_, best_score_ : float
    alphas_, Cs_, l1_ratios_ : ndarray
    scores_, n_iter_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas)
    """

    _: KW_ONLY
    alphas: ArrayLike | int | None = None
    Cs: ArrayLike | int | None = None
    l1_ratios: ArrayLike = (0.0,)
    refit: bool = True
    use_legacy_attributes: bool = False

    def _penalty(self) -> Penalty:
        return self._mixture(1.0, _read_ratios("l1_ratios", self.l1_ratios)[0])

    def _alphas(self) -> Array:
        if self.Cs is not None and self.alphas is not None:
            raise ValueError("Give alphas or Cs, which is 1 / alphas, but not both.")
        name, given = ("alphas", self.alphas) if self.Cs is None else ("Cs", self.Cs)
        if given is None or isinstance(given, Integral):
            return np.logspace(4, -4, 10 if given is None else check_count(name, given, 1, MOST_ALPHAS))
        if self.Cs is None:
            return read_amounts(name, given)
        with np.errstate(divide="ignore"):
            return read_amounts("1 / Cs", 1 / np.asarray(given, float))

    def _candidates(self, solver_at: Callable[[float], PathSolver]) -> Candidates:
        ratios = _read_ratios("l1_ratios", self.l1_ratios)
        check_flag("refit", self.refit)
        check_choice("use_legacy_attributes", self.use_legacy_attributes, (False,))
        return Candidates(ratios, np.tile(self._alphas(), (len(ratios), 1)))

    def _default_scoring(self) -> str:
        return "accuracy"

    def _keeps_fits(self) -> bool:
        return True

    def _best_of_each_fold(self, trials: Trials) -> tuple[Array, ...]:
        """Indices into the scores."""
        folds = np.flatnonzero(~np.isnan(trials.scores).all(axis=(1, 2)))
        best = trials.usable_scores.transpose(0, 2, 1).reshape(len(folds), -1).argmax(axis=1)
        return folds, best % trials.scores.shape[1], best // trials.scores.shape[1]

    def _without_refit(self, trials: Trials, n_columns: int) -> Fit | None:
        if self.refit:
            return None
        everything = np.arange(n_columns)
        fits = [sparse.moved_to(everything).fit for sparse in trials.fits[self._best_of_each_fold(trials)]]
        return Fit(np.mean([f.coef for f in fits], axis=0), np.mean([f.intercept for f in fits], axis=0), 0)

    def _report(self, trials: Trials, columns: Schema) -> dict[str, Any]:
        ratios, alphas = trials.candidates
        paths = [[sparse.columns, sparse.fit.coef, sparse.fit.intercept] for sparse in trials.fits.ravel()]
        report = {"alphas_": alphas[0], "l1_ratios_": ratios, "n_iter_": trials.n_iter, "_paths": paths}
        if not self.refit:
            _, best_ratios, best_alphas = self._best_of_each_fold(trials)
            report |= {"alpha_": alphas[0, best_alphas].mean(), "l1_ratio_": ratios[best_ratios].mean()}
        return report

    @property
    def C_(self) -> float:
        """`1 / alpha_`."""
        self._fitted_columns()
        return 1 / vars(self)["alpha_"] if vars(self)["alpha_"] else np.inf

    @property
    def Cs_(self) -> Array:
        """`1 / alphas_`."""
        self._fitted_columns()
        with np.errstate(divide="ignore"):
            return 1 / vars(self)["alphas_"]

    @property
    def coefs_paths_(self) -> Array:
        """The coefficients by fold, l1_ratio, alpha and output, then the intercept. Built on each use."""
        columns, paths, size = self._fitted_columns(), vars(self)["_paths"], self.coef_.shape[1]
        dense, place = np.zeros((len(paths), len(self.coef_), size + 1)), columns.to_design(np.arange(size))
        for out, (support, coef, intercept) in zip(dense, paths, strict=True):
            out[:, place[support]], out[:, -1] = coef.T, intercept
        return dense[..., : size + bool(self.fit_intercept)].reshape(
            *vars(self)["scores_"].shape, len(self.coef_), -1
        )

    def score(
        self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> float:
        """The score by `scoring`: accuracy by default."""
        if self.scoring is None:
            return super().score(X, y, sample_weight, offset)
        scorer = get_scorer("neg_log_loss" if self.scoring == DEVIANCE else self.scoring)
        return scorer(as_scored(self, offset), X, y, **weight_option(scorer, sample_weight))
