"""Pictures of models. Each function draws on `ax`, or on a new figure, and returns the axes.

matplotlib is imported when the first one is called.
"""

from fastglm.plot.calibration import actual_vs_expected, lift, lorenz_curve
from fastglm.plot.descent import cost_contours, cost_surface, learning_curve, learning_rates
from fastglm.plot.fits import decision_boundary, fitted_curve
from fastglm.plot.functions import losses, lp_balls, sigmoid
from fastglm.plot.inference import coefficients, residuals
from fastglm.plot.terms import effects
from fastglm.plot.tuning import bias_variance, cross_validation, regularization_path

__all__ = [
    "actual_vs_expected",
    "bias_variance",
    "coefficients",
    "cost_contours",
    "cost_surface",
    "cross_validation",
    "decision_boundary",
    "effects",
    "fitted_curve",
    "learning_curve",
    "learning_rates",
    "lift",
    "lorenz_curve",
    "losses",
    "lp_balls",
    "regularization_path",
    "residuals",
    "sigmoid",
]
