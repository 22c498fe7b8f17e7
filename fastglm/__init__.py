"""Fast linear, logistic and other generalised linear models."""

from fastglm import reference
from fastglm._about import __version__, build_info
from fastglm.design.columns import Categories
from fastglm.exceptions import DivergenceError, SeparationWarning
from fastglm.families import Huber, NegativeBinomial, Tweedie

__all__ = [
    "Categories",
    "DivergenceError",
    "Huber",
    "NegativeBinomial",
    "SeparationWarning",
    "Tweedie",
    "__version__",
    "build_info",
    "reference",
]
