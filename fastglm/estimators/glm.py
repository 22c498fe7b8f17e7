"""Generalised linear models of a number."""

from contextlib import suppress
from dataclasses import KW_ONLY
from typing import Any

from fastglm.estimators.base import LinearRegressor, parameters
from fastglm.estimators.batch import SOLVERS, BatchModel
from fastglm.families import Family, Loss, NegativeBinomial, Tweedie
from fastglm.fitting.spec import Spec, read_penalty
from fastglm.fitting.steps import Result
from fastglm.inputs.checks import check_choice, check_number
from fastglm.inputs.targets import Numbers
from fastglm.penalties.base import Penalty


class FamilyRegressor(LinearRegressor, BatchModel):
    """Minimises the weighted mean of half the unit deviance, plus a penalty."""

    family: str | Family
    alpha: float
    l1_ratio: float
    solver: str
    link: str | None = None
    penalty: Penalty | None = None
    learning_rate: float | None = None

    def _loss(self) -> Loss:
        return Loss.named(self.family, self.link)

    def _spec(self) -> Spec:
        loss, by_descent = self._loss(), check_choice("solver", self.solver, (*SOLVERS, "gd")) == "gd"
        penalty = read_penalty(self.alpha, self.l1_ratio, self.penalty, self.positive)
        spec = self._shared_spec(Numbers(loss.family), loss, penalty, is_mean=True, by_descent=by_descent)
        if self.learning_rate is not None:
            spec.learning_rate = check_number("learning_rate", self.learning_rate, 0, above=True)
        return spec

    def _publish(self, result: Result) -> dict[str, Any]:
        family = result.model.family
        attributes: dict[str, Any] = {"theta_": family.theta} if isinstance(family, NegativeBinomial) else {}
        if result.fit.history:
            losses, thetas = result.fit.history
            attributes["coef_history_"] = result.model.schema.to_user(thetas[:, 1:])
            attributes |= {"loss_history_": losses, "intercept_history_": thetas[:, 0]}
        return attributes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        with suppress(ValueError):  # a bad parameter is for `fit` to report
            tags.target_tags.positive_only = self._loss().family.bounds[0] == 0
        return tags


@parameters
class GLM(FamilyRegressor):
    """A generalised linear model: any family, link and penalty, fitted to its optimum.

    It minimises the weighted mean of half the unit deviance, plus
    `alpha * (l1_ratio * sum(abs(coef_)) + (1 - l1_ratio) / 2 * sum(coef_ ** 2))`.

    Parameters
    ----------
    family : str, Tweedie, NegativeBinomial or Huber
        "gaussian", "binomial", "poisson", "gamma" or "inverse_gaussian", or an instance.
    link : {"identity", "log", "logit", "probit", "cloglog", "inverse"}, optional
        By default identity for the Gaussian and Huber families, logit for the binomial, and else log.
    alpha : float
        The strength of the penalty.
    l1_ratio : float
        From 0 for ridge to 1 for the lasso.
    penalty : Penalty, optional
        `Lp(p)`, `GroupLasso()` or one of your own, in place of the penalty that `l1_ratio` mixes.
    penalty_factor : array or dict, optional
        What to multiply each column's penalty by; 0 leaves it unpenalised. Give one number for each column
        of X or for each coefficient, or a dict from their names, in which those left out have 1.
    standardize : bool
        Whether to penalise each column as if its standard deviation were 1. `coef_` stays in the units of X.
    positive : bool
        Whether to keep every coefficient at 0 or above.
    bounds : pair or dict, optional
        `(lower, upper)` for the coefficients: each is `None`, a number, or one for each column of X or for
        each coefficient. Or a dict from names to such pairs, as in `{"dose": (0, None)}`.
    solver : {"auto", "gd"}
        "gd" is batch gradient descent from zero, for teaching. scikit-learn's names mean "auto".
    learning_rate : float, optional
        The step of gradient descent. By default, one that is safe for the data.
    monotone : dict, optional
        "increasing" or "decreasing", by column: for a number, a spline or an ordered factor.
    fit_intercept : bool
    tol : float or None
        How far the objective may be from its minimum, relatively. With `None`, gradient descent takes
        `max_iter` steps and gives no warning.
    max_iter : int, optional
        The most iterations; 10,000 by default.
    warm_start : bool
        Whether to start from the last fit, if that had the same columns.
    formula : str, optional
        The terms to make of a frame's columns, as in `"claims ~ bs(age, df=6) + power * fuel"`.
    categories : Categories, optional
        Base levels, hashing, and what to do with missing values and unseen levels in a frame.
    missing_numbers : {"error", "indicator"}
        Whether a blank number is refused, or counts as 0 and gets a coefficient of its own.
    n_jobs : int, optional
        The threads to use; all usable cores by default. The result does not depend on it.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        One for each numeric column and each level; `coef_names_` names them.
    intercept_ : float
    n_iter_ : int
    converged_ : bool
    edf_ : dict
        The effective degrees of freedom of each term, where the formula has `s()` or `re()`.
    family_, link_
        The family and link that were fitted.
    theta_ : float
        The negative binomial's theta, given or estimated.
    loss_history_, coef_history_, intercept_history_ : ndarray
        For gradient descent, the objective and the coefficients after each step.
    """

    family: str | Family = "gaussian"
    link: str | None = None
    alpha: float = 0.0
    l1_ratio: float = 0.0
    penalty: Penalty | None = None
    _: KW_ONLY
    solver: str = "auto"
    learning_rate: float | None = None


@parameters
class PoissonRegressor(FamilyRegressor):
    """Poisson regression with the log link, for counts and rates.

    `GLM(family="poisson")` with scikit-learn's default penalty, `alpha=1`. See `GLM` for the rest.
    """

    family = "poisson"
    alpha: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.0
    solver: str = "auto"


@parameters
class GammaRegressor(FamilyRegressor):
    """Gamma regression with the log link, for positive amounts.

    `GLM(family="gamma")` with scikit-learn's default penalty, `alpha=1`. See `GLM` for the rest.
    """

    family = "gamma"
    alpha: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.0
    solver: str = "auto"


@parameters
class TweedieRegressor(FamilyRegressor):
    """Regression with variance proportional to `mean ** power`.

    `GLM(family=Tweedie(power))` with scikit-learn's defaults: `alpha=1`, and for `link="auto"` the identity
    where `power <= 0` and else the log. See `GLM` for the rest.
    """

    power: float = 0.0
    alpha: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.0
    link: str = "auto"
    solver: str = "auto"

    def _loss(self) -> Loss:
        family = Tweedie(self.power)
        automatic = "identity" if self.power <= 0 else "log"
        return Loss.named(family, automatic if self.link == "auto" else self.link)
