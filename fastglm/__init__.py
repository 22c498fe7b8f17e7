"""Fast linear, logistic and other generalised linear models."""

from fastglm import reference
from fastglm._about import __version__, build_info
from fastglm.design.columns import Categories
from fastglm.estimators.filters import LMS, NLMS, RLS
from fastglm.estimators.glm import GLM, GammaRegressor, PoissonRegressor, TweedieRegressor
from fastglm.estimators.least_squares import LinearRegression, Ridge
from fastglm.estimators.logistic import LogisticRegression
from fastglm.estimators.sgd import SGDClassifier, SGDRegressor
from fastglm.exceptions import DivergenceError, SeparationWarning
from fastglm.families import Huber, NegativeBinomial, Tweedie
from fastglm.inference.diagnostics import Diagnostics
from fastglm.inference.summary import Summary

__all__ = [
    "GLM",
    "LMS",
    "NLMS",
    "RLS",
    "Categories",
    "Diagnostics",
    "DivergenceError",
    "GammaRegressor",
    "Huber",
    "LinearRegression",
    "LogisticRegression",
    "NegativeBinomial",
    "PoissonRegressor",
    "Ridge",
    "SGDClassifier",
    "SGDRegressor",
    "SeparationWarning",
    "Summary",
    "Tweedie",
    "TweedieRegressor",
    "__version__",
    "build_info",
    "reference",
]
