"""What every estimator that is fitted to its optimum shares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any, Self

from numpy.typing import ArrayLike

from fastglm._threads import threaded
from fastglm._typing import Table
from fastglm.design.schema import Bases, Categories
from fastglm.estimators.base import LinearModel, parameters
from fastglm.families import Loss
from fastglm.fitting.spec import Spec, read_recipe, unpenalised_factors
from fastglm.fitting.steps import Result, opened, solve, surveyed
from fastglm.inference.absorbed import absorbed_terms
from fastglm.inference.analysis import Analysis, Options
from fastglm.inference.anova import Anova, compare, drop_terms
from fastglm.inference.diagnostics import Diagnostics, diagnose
from fastglm.inference.effects.marginal import MarginalEffects, marginal_effects
from fastglm.inference.effects.rating import Portfolio, rating_table
from fastglm.inference.explain import analyse
from fastglm.inference.summarize import summarize
from fastglm.inference.summary import Summary
from fastglm.inputs.checks import check_count, check_flag, check_number
from fastglm.inputs.streams import Stream
from fastglm.inputs.targets import Labels, Numbers
from fastglm.inputs.training import Reading
from fastglm.model import FittedModel
from fastglm.penalties import Regularizer
from fastglm.solvers.result import Settings

LEAST_TOL = 1e-24

# scikit-learn's names for its routes to the optimum, which are accepted and change nothing.
SOLVERS = (
    "auto", "cholesky", "lbfgs", "liblinear", "lsqr", "newton-cd", "newton-cd-gram", "newton-cg",
    "newton-cholesky", "sag", "saga", "sparse_cg", "svd",
)  # fmt: skip


@parameters
class BatchModel(LinearModel):
    """A subclass turns its parameters into a `Spec`, and a `Result` into its attributes."""

    _: KW_ONLY
    formula: str | None = None
    fit_intercept: bool = True
    penalty_factor: ArrayLike | Mapping[Any, float] | None = None
    standardize: bool = False
    positive: bool = False
    bounds: Any = None
    monotone: Mapping[Any, str] | None = None
    tol: float | None = 1e-8
    max_iter: int | None = None
    warm_start: bool = False
    categories: Categories | None = None
    missing_numbers: str = "error"
    n_jobs: int | None = None
    verbose: bool | int = False

    def _spec(self) -> Spec:
        """The checked parameters."""
        raise NotImplementedError

    def _shared_spec(self, y: Numbers | Labels, loss: Loss, penalty: Regularizer, **own: Any) -> Spec:
        """The one place where the parameters above enter a spec. `own` are its other fields."""
        settings = Settings(0.0 if self.tol is None else check_number("tol", self.tol, 0))
        if not own.get("by_descent"):
            settings.tol = max(settings.tol, LEAST_TOL)
        if self.max_iter is not None:
            settings.max_iter = check_count("max_iter", self.max_iter)
        recipe, fit_intercept = read_recipe(self, self.monotone)
        bases = Bases.of(bool(penalty.alpha), fit_intercept)
        if self.penalty_factor is not None:
            unpenalised = partial(unpenalised_factors, self.penalty_factor, fit_intercept)
            recipe = replace(recipe, unpenalised=unpenalised)
        reading = Reading(type(self).__name__, y, recipe, bases)
        verbose = bool(self.verbose)
        own |= {"bounds": self.bounds, "standardize": check_flag("standardize", self.standardize)}
        return Spec(reading, loss, penalty, self.penalty_factor, fit_intercept, settings, verbose, **own)

    def _publish(self, result: Result) -> dict[str, Any]:
        """The fitted attributes that are this estimator's own."""
        return {}

    def _adopt(self, result: Result, **found: Any) -> Self:
        """Replace all that an earlier fit learned. It comes last, once nothing more can fail."""
        fit, converged = result.fit, result.model.optimum and result.model.optimum.converged
        attributes: dict[str, Any] = {"n_iter_": fit.n_iter, "converged_": converged, "solver_": fit.route}
        attributes |= self._publish(result) | found | ({"edf_": result.edf} if result.edf else {})
        kept = self.__dict__
        if "_fitted" in kept:
            kept = {name: value for name, value in kept.items() if name[0] == "_" or name[-1] != "_"}
        self.__dict__ = kept | attributes | {"_fitted": result.model}  # one step, which Ctrl-C cannot split
        return self

    def _last_fit(self) -> FittedModel | None:
        """The fit to start from."""
        return vars(self).get("_fitted") if check_flag("warm_start", self.warm_start) else None

    @threaded
    def fit(
        self,
        X: Table,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Find the coefficients that minimise the objective. If this raises, the model is as it was.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Read in place and never changed. It needs no scaling. A Dask array or frame stays where it is.
        y : array of shape (n_samples,)
            It may be left out if the formula has a left side.
        sample_weight : array of shape (n_samples,), optional
            A weight of 3 counts as three copies of the row, and 0 as none.
        offset : array of shape (n_samples,), optional
            A known part of the linear predictor, such as the log of the exposure.
        """
        spec = self._spec()
        with opened(spec, (X, y, sample_weight, offset)) as training:
            return self._adopt(solve(training, spec, self._last_fit()))

    @threaded
    def fit_batches(
        self,
        open_batches: Callable[[], Iterable[Any]],
        y: str | None = None,
        sample_weight: str | None = None,
        offset: str | None = None,
    ) -> Self:
        """`fit`, on data that comes in batches and need not fit in memory. It reaches the same optimum.

        Parameters
        ----------
        open_batches : callable
            Called once for each pass, it yields the same batches each time. A batch is `(X, y)`,
            `(X, y, sample_weight)` or `(X, y, sample_weight, offset)`, each as `fit` takes it.
        y, sample_weight, offset : str, optional
            Where each batch is one frame: the names of these columns. The other columns are X.
            A formula's left side can stand for `y`.
        """
        spec, last = self._spec(), self._last_fit()
        with surveyed(spec, Stream(open_batches, (y, sample_weight, offset))) as training:
            return self._adopt(solve(training, spec, last))

    @threaded
    def summary(
        self,
        X: Table,
        y: ArrayLike | None = None,
        cov_type: str = "nonrobust",
        groups: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        weight_type: str | None = None,
        dispersion: str | float | None = None,
        use_t: bool | None = None,
        target: Any = None,
        absorb: Sequence[str] | None = None,
    ) -> Summary:
        """The table of estimates, standard errors, tests and measures of fit.

        Parameters
        ----------
        X, y, sample_weight, offset
            The training data, as they were passed to `fit`. Other data are refused where that can be told.
        cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster"}
            The inverse of the expected information; or a sandwich that allows for unequal variances, or for
            correlation within `groups`.
        groups : array or frame of shape (n_samples,) or (n_samples, 2), optional
            The label of each row's cluster. Two columns cluster two ways.
        weight_type : {"frequency", "precision"}, optional
            Whether a row of weight 3 is three observations, or one with a third of the variance. By default
            the first, unless some weight is a fraction or the number of trials of a proportion.
        dispersion : {"pearson", "deviance"} or float, optional
            The statistic to estimate it from, or its known value. By default it is 1 for counts and classes,
            and else Pearson's estimate.
        use_t : bool, optional
            Student's t or the normal distribution. By default t, for least squares with "nonrobust" only.
        target : int or class, optional
            Where several models were fitted side by side: the column of y, or the one-vs-rest class.
        absorb : list of str, optional
            The factors whose levels the table leaves out, and of which there may be any number. By default
            those after `|` in the formula; and beyond 4,096 coefficients, each that has over 50 levels.
        """
        absorbed = absorbed_terms(self._fitted.schema, absorb)
        options = Options(weight_type, dispersion, target, cov_type, groups, use_t, absorbed)
        options = options._replace(reuses_root=cov_type == "nonrobust")
        return summarize(analyse(self._fitted, (X, y, sample_weight, offset), options))

    @threaded
    def diagnostics(
        self,
        X: Table,
        y: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        weight_type: str | None = None,
        dispersion: str | float | None = None,
        target: Any = None,
    ) -> Diagnostics:
        """The residuals, leverage and Cook's distance of each training row. See `summary` for the options."""
        options = Options(weight_type, dispersion, target)
        return diagnose(analyse(self._fitted, (X, y, sample_weight, offset), options))

    @threaded
    def anova(
        self,
        X: Table,
        y: ArrayLike | None = None,
        *,
        against: Any = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        weight_type: str | None = None,
        dispersion: str | float | None = None,
        target: Any = None,
    ) -> Anova:
        """A likelihood-ratio test of dropping each term; an F test if the dispersion is estimated.

        `against` is a larger or a smaller fitted model, or `(model, its_X)`, to test this one against.
        See `summary` for the other options.
        """

        def analysed(model: FittedModel, X: Table) -> Analysis:
            options = Options(weight_type, dispersion, target, absorbed=absorbed_terms(model.schema, None))
            return analyse(model, (X, y, sample_weight, offset), options)

        if against is None:
            return drop_terms(analysed(self._fitted, X))
        other, its_X = against if isinstance(against, tuple) and len(against) == 2 else (against, X)
        if not isinstance(other, BatchModel):
            raise ValueError(f"against must be a fitted model such as GLM, or (model, its_X), not {other!r}.")
        return compare(analysed(self._fitted, X), analysed(other._fitted, its_X))

    @threaded
    def marginal_effects(
        self,
        X: Table,
        y: ArrayLike | None = None,
        cov_type: str = "nonrobust",
        groups: ArrayLike | None = None,
        *,
        columns: str | Sequence[str] | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        weight_type: str | None = None,
        dispersion: str | float | None = None,
        use_t: bool | None = None,
        target: Any = None,
    ) -> MarginalEffects:
        """The average effect of each column of X, or of the named `columns`, on the mean of y.

        That of a number is a slope, and that of a level the change from the base. See `summary` for the rest.
        """
        options = Options(weight_type, dispersion, target, cov_type, groups, use_t)
        return marginal_effects(analyse(self._fitted, (X, y, sample_weight, offset), options), X, columns)

    @threaded
    def rating_table(
        self,
        X: Table,
        sample_weight: ArrayLike | None = None,
        *,
        y: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        base: str = "fitted",
        n_bands: int = 100,
        level: float | None = 0.95,
        cov_type: str = "nonrobust",
        groups: ArrayLike | None = None,
        weight_type: str | None = None,
        dispersion: str | float | None = None,
        backend: str = "pandas",
    ) -> Any:
        """A frame with the base rate, and the relativity, interval and exposure of each level or band.

        Parameters
        ----------
        X, sample_weight, y, offset
            The training data. Only intervals need y, and only under an estimated dispersion or a robust
            `cov_type`. After a fit with no weights, `sample_weight` is each row's exposure.
        base : {"fitted", "heaviest"}
            The level of each factor whose relativity is 1: the fit's base, or the one with the most exposure.
        n_bands : int
            The most rows for a number that enters through a curve or an interaction.
        level : float or None
            Of the intervals. See `summary` for their other options.
        backend : {"pandas", "polars", "pyarrow"}
        """
        options = Options(weight_type, dispersion, cov_type=cov_type, groups=groups)
        portfolio = Portfolio(self._fitted, (X, y, sample_weight, offset), options)
        return rating_table(portfolio, base, level, n_bands, backend)
