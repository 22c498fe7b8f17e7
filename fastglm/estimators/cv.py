"""Estimators that choose their penalty by cross-validation."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin

from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.estimators.base import LinearClassifier, LinearRegressor, parameters
from fastglm.estimators.cross_validated import CrossValidated, Found
from fastglm.estimators.glm import GLM
from fastglm.estimators.least_squares import ElasticNet, Ridge
from fastglm.estimators.logistic import LogisticRegression
from fastglm.families import Family
from fastglm.fitting.path import MOST_ALPHAS
from fastglm.fitting.spec import Spec, read_amounts
from fastglm.fitting.steps import Result, conclude
from fastglm.inputs.batch import read_from_table, refuse_other_order
from fastglm.inputs.checks import check_choice, check_count, check_flag
from fastglm.inputs.targets import class_codes
from fastglm.inputs.training import Training
from fastglm.penalties.base import Penalty
from fastglm.selection.leave_one_out import LeaveOneOut
from fastglm.selection.scoring import DEVIANCE, LOG_LOSS, SQUARED_ERROR, HeldOut, Metric
from fastglm.selection.search import Trials
from fastglm.solvers.path import PathSolver
from fastglm.solvers.result import Fit


@parameters
class GLMCV(LinearRegressor, CrossValidated):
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
        As in scikit-learn; five folds by default. A count of folds shuffles the rows, with a fixed seed.
    scoring : str or callable, optional
        Any scikit-learn scorer. By default, minus the mean deviance of the test rows.
    rule : {"best", "1se"}
        Take the best mean score, or the largest alpha whose score is within one standard error of that.
    verbose : bool
        Whether to show a progress bar.
    penalty_factor, standardize, positive, bounds, monotone, fit_intercept, tol, max_iter, warm_start
    formula, categories, missing_numbers, n_jobs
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
    penalty: Penalty | None = None
    eps: float | None = None
    solver: str = "auto"

    _plain_type, _default_scoring, _shuffles = GLM, DEVIANCE, True

    def _ratios(self) -> Array:
        ratios = super()._ratios()
        return ratios if self.penalty is None else np.where(ratios == 0, 1.0, ratios)

    def __sklearn_tags__(self) -> Any:
        return self._plain().__sklearn_tags__()


def _report_errors(model: CrossValidated, trials: Trials) -> dict[str, Any]:
    """scikit-learn's attributes for the lasso and the elastic net."""
    alphas, is_given = trials.alphas, not isinstance(model.alphas, Integral | None)
    report = {"alphas_": alphas[0] if is_given or len(alphas) == 1 else alphas}
    if model._scoring() == SQUARED_ERROR:
        report["mse_path_"] = np.squeeze(-np.moveaxis(trials.scores, 0, -1))
    return report


@parameters
class ElasticNetCV(LinearRegressor, CrossValidated):
    """`ElasticNet` with `alpha`, and `l1_ratio` if several are given, chosen by cross-validation.

    It has the parameters and attributes of `GLMCV` and `ElasticNet`, and scores by squared error.

    Attributes
    ----------
    mse_path_ : ndarray of shape (n_alphas, n_folds) or (n_l1_ratios, n_alphas, n_folds)
        The mean squared error of each fold's test rows, unless another `scoring` is given.
    """

    _: KW_ONLY
    alphas: ArrayLike | int | None = 100
    eps: float | None = 1e-3
    l1_ratio: ArrayLike = 0.5
    precompute: Any = "auto"
    selection: str = "cyclic"
    random_state: Any = None
    copy_X: bool = True

    _plain_type, _default_scoring, _report = ElasticNet, SQUARED_ERROR, _report_errors
    sparse_coef_ = ElasticNet.sparse_coef_


@parameters
class LassoCV(LinearRegressor, CrossValidated):
    """`Lasso` with `alpha` chosen by cross-validation. It is `ElasticNetCV` with `l1_ratio=1`."""

    _: KW_ONLY
    alphas: ArrayLike | int | None = 100
    eps: float | None = 1e-3
    precompute: Any = "auto"
    selection: str = "cyclic"
    random_state: Any = None
    copy_X: bool = True

    l1_ratio = 1.0
    _plain_type, _default_scoring, _report = ElasticNet, SQUARED_ERROR, _report_errors
    sparse_coef_ = ElasticNet.sparse_coef_


@parameters
class RidgeCV(MultiOutputMixin, LinearRegressor, CrossValidated):
    """`Ridge` with `alpha` chosen by exact leave-one-out, which costs about three fits for all the alphas.

    Parameters
    ----------
    alphas : array
        The strengths to try. For leave-one-out they must be above 0.
    cv : int, splitter or list of (train, test) row numbers, optional
        Folds to use in place of leave-one-out, which leaves out each row with all of its weight.
    scoring : str or callable, optional
        By default, minus the mean squared error for leave-one-out, and R² on folds.
    store_cv_results : bool
        Whether to keep `cv_results_`. Only for leave-one-out.
    alpha_per_target : bool
        Whether each column of y gets its own alpha. Only for leave-one-out.
    gcv_mode
        Accepted for programs written for scikit-learn. It changes nothing.
    rule
        As in `GLMCV`. See `Ridge` for the other parameters.

    Attributes
    ----------
    alpha_, best_score_ : float or ndarray of shape (n_targets,)
    alphas_ : ndarray of shape (n_alphas,)
    scores_ : ndarray of shape (n_folds, 1, n_alphas)
        Leave-one-out counts as one fold, or with `alpha_per_target` as one for each target.
    cv_results_ : ndarray of shape (n_samples, n_alphas) or (n_samples, n_targets, n_alphas)
        Each row's weighted squared error, or with a `scoring`, its prediction.
    """

    alphas: ArrayLike = (0.1, 1.0, 10.0)
    _: KW_ONLY
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False
    copy_X: bool = True

    l1_ratio = 0.0
    _plain_type, _default_scoring = Ridge, "r2"

    def _spec(self) -> Spec:
        check_choice("gcv_mode", self.gcv_mode, (None, "auto", "svd", "eigen"))
        for name in "store_cv_results", "alpha_per_target":
            if check_flag(name, getattr(self, name)) and self.cv is not None:
                raise ValueError(f"{name}=True needs leave-one-out, which is cv=None.")
        return super()._spec()

    def _grid(self, solver: PathSolver) -> Array:
        return read_amounts("alphas", self.alphas)

    def _publish(self, result: Result) -> dict[str, Any]:
        return {}

    def _search(self, training: Training, spec: Spec, X: Table, groups: Any) -> Found:
        if self.cv is not None:
            return super()._search(training, spec, X, groups)
        if self.positive or self.bounds is not None or self.monotone or groups is not None:
            raise ValueError(
                "Leave-one-out takes neither positive=True, bounds, monotone nor groups. Give cv a splitter."
            )
        if smooth := training.schema.smooth_terms:
            raise ValueError(f"Leave-one-out does not take {smooth[0].label}. Give cv a splitter, such as 5.")
        alphas = read_amounts("alphas", self.alphas)
        search = LeaveOneOut(training, spec, alphas, self.scoring)
        apart = self.alpha_per_target and training.targets.n_outputs > 1
        scores, best = search.choose(self.rule, apart)
        found: dict[str, Any] = {"alpha_": alphas[best], "best_score_": scores[np.arange(len(best)), best]}
        found = found if apart else {name: float(values[0]) for name, values in found.items()}
        found |= {"alphas_": alphas, "scores_": scores[:, None]}
        if self.store_cv_results:
            found["cv_results_"] = search.by_row()
        return search.refit(best), found


@parameters
class LogisticRegressionCV(LinearClassifier, CrossValidated):
    """`LogisticRegression` with `alpha` and `l1_ratio` chosen by cross-validation, on stratified folds.

    Parameters
    ----------
    alphas : int or array, optional
        The strengths to try, or how many to space geometrically from 1e4 to 1e-4; 10 by default.
    Cs : int or array, optional
        `1 / alphas`. Give one of the two at most.
    l1_ratios : array
    scoring : str or callable, optional
        "neg_log_loss" by default. "accuracy" is coarser, and blind to rare classes.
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
    penalty: Penalty | None = None
    class_weight: Mapping[Any, float] | str | None = None
    multi_class: str = "multinomial"
    threshold: float = 0.5
    solver: str = "auto"
    random_state: Any = None
    dual: bool = False
    intercept_scaling: float = 1.0

    _plain_type, _default_scoring, _keeps_fits = LogisticRegression, LOG_LOSS, True
    _own_keys = ("fold_fits",)

    def _spec(self) -> Spec:
        check_flag("refit", self.refit)
        check_choice("use_legacy_attributes", self.use_legacy_attributes, (False,))
        return super()._spec()

    def _grid(self, solver: PathSolver) -> Array:
        if self.Cs is not None and self.alphas is not None:
            raise ValueError("Give alphas or Cs, which is 1 / alphas, but not both.")
        name, given = ("alphas", self.alphas) if self.Cs is None else ("Cs", self.Cs)
        if given is None or isinstance(given, Integral):
            return np.logspace(4, -4, 10 if given is None else check_count(name, given, 1, MOST_ALPHAS))
        if self.Cs is None:
            return read_amounts(name, given)
        with np.errstate(divide="ignore"):
            return read_amounts("1 / Cs", 1 / np.asarray(given, float))

    def _refit(self, training: Training, spec: Spec, trials: Trials) -> Result:
        if self.refit:
            return super()._refit(training, spec, trials)
        everything = np.arange(training.rows.n_columns)
        fits = [point.moved_to(everything).fit for point in trials.fits[trials.best_of_each_fold()]]
        mean = Fit(np.mean([f.coef for f in fits], axis=0), np.mean([f.intercept for f in fits], axis=0), 0)
        mean.route = "fold-average"
        return conclude(training, spec, spec.task_on(training), mean)

    def _report(self, trials: Trials) -> dict[str, Any]:
        ratios, alphas = self._ratios(), trials.alphas
        paths = [[point.columns, point.fit.coef, point.fit.intercept] for point in trials.fits.ravel()]
        report = {"alphas_": alphas[0], "l1_ratios_": ratios, "n_iter_": trials.n_iter, "_fold_fits": paths}
        if not self.refit:
            _, best_ratios, best_alphas = trials.best_of_each_fold()
            report |= {"alpha_": alphas[0, best_alphas].mean(), "l1_ratio_": ratios[best_ratios].mean()}
        return report

    @property
    def C_(self) -> float:
        """`1 / alpha_`."""
        return 1 / self.alpha_ if self.alpha_ else np.inf

    @property
    def Cs_(self) -> Array:
        """`1 / alphas_`."""
        with np.errstate(divide="ignore"):
            return 1 / self.alphas_

    @property
    def coefs_paths_(self) -> Array:
        """The coefficients by fold, l1_ratio, alpha and output, then the intercept. Built on each use."""
        fitted, paths = self._fitted, vars(self)["_fold_fits"]
        size, n_outputs = fitted.schema.width, len(paths[0][2])
        dense, place = np.zeros((len(paths), n_outputs, size + 1)), fitted.schema.to_design(np.arange(size))
        for out, (support, coef, intercept) in zip(dense, paths, strict=True):
            out[:, place[support]], out[:, -1] = coef.T, intercept
        return dense[..., : size + fitted.fit_intercept].reshape(*self.scores_.shape, n_outputs, -1)

    @threaded
    def score(
        self,
        X: Table,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> float:
        """The score by `scoring` if that is given, and else the accuracy."""
        if self.scoring is None:
            return super().score(X, y, sample_weight, offset)
        model = self._fitted.for_all_labels
        refuse_other_order(X, y=y, sample_weight=sample_weight, offset=offset)
        y = read_from_table(model.schema, X, y)[0]
        codes = class_codes(y, len(np.asarray(y)), self.classes_)
        metric = Metric(LOG_LOSS if self.scoring == DEVIANCE else self.scoring, self._shown)
        return metric(HeldOut.of(model, model.offset_to_score(offset)), X, codes, sample_weight)
