"""Fast linear, logistic and other generalised linear models."""

from fastglm import persistence, plot, reference
from fastglm._about import __version__, build_info
from fastglm.crf.estimator import CRF
from fastglm.design.schema import Categories
from fastglm.estimators.bayesian import BayesianRidge
from fastglm.estimators.cv import GLMCV, ElasticNetCV, LassoCV, LogisticRegressionCV, RidgeCV
from fastglm.estimators.glm import GLM, GammaRegressor, PoissonRegressor, TweedieRegressor
from fastglm.estimators.groups import GroupModels, fit_groups
from fastglm.estimators.least_squares import ElasticNet, Lasso, LinearRegression, Ridge
from fastglm.estimators.logistic import LogisticRegression
from fastglm.estimators.path import regularization_path
from fastglm.estimators.sgd import SGDClassifier, SGDRegressor
from fastglm.exceptions import DivergenceError, SeparationWarning
from fastglm.families import Family, Huber, NegativeBinomial, Tweedie
from fastglm.filters.estimators import LMS, NLMS, RLS
from fastglm.fitting.path import RegularizationPath
from fastglm.inference.anova import Anova
from fastglm.inference.diagnostics import Diagnostics
from fastglm.inference.effects.marginal import MarginalEffects
from fastglm.inference.summary import Summary
from fastglm.inference.wald import WaldTest
from fastglm.penalties import GroupLasso, Lp
from fastglm.penalties.base import Penalty
from fastglm.persistence import load
from fastglm.selection.bias_variance import BiasVariance, bias_variance

__all__ = [
    "CRF",
    "GLM",
    "GLMCV",
    "LMS",
    "NLMS",
    "RLS",
    "Anova",
    "BayesianRidge",
    "BiasVariance",
    "Categories",
    "Diagnostics",
    "DivergenceError",
    "ElasticNet",
    "ElasticNetCV",
    "Family",
    "GammaRegressor",
    "GroupLasso",
    "GroupModels",
    "Huber",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "LogisticRegressionCV",
    "Lp",
    "MarginalEffects",
    "NegativeBinomial",
    "Penalty",
    "PoissonRegressor",
    "RegularizationPath",
    "Ridge",
    "RidgeCV",
    "SGDClassifier",
    "SGDRegressor",
    "SeparationWarning",
    "Summary",
    "Tweedie",
    "TweedieRegressor",
    "WaldTest",
    "__version__",
    "bias_variance",
    "build_info",
    "fit_groups",
    "load",
    "plot",
    "reference",
    "regularization_path",
]

persistence.register({name: globals()[name] for name in __all__})
