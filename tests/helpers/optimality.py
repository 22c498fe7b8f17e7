"""How far a fitted model is from its optimum, worked out in NumPy alone."""

import numpy as np
from scipy.special import softmax

import fastglm as fg
from fastglm.reference.batch import LINKS


def variance_of(family):
    if isinstance(family, fg.NegativeBinomial):
        return lambda mean: mean + mean**2 / family.theta
    if family == "binomial":
        return lambda mean: np.maximum(mean * (1 - mean), 1e-300)
    power = {"gaussian": 0, "poisson": 1, "gamma": 2, "inverse_gaussian": 3}.get(family)
    return lambda mean: mean ** (family.power if power is None else power)


def standardised(X):
    """[1 X] on a well-conditioned basis, and the scale of each column."""
    centred = X - np.median(X, axis=0)
    scales = np.where(np.ptp(X, axis=0) > 0, np.abs(centred).max(axis=0), 1)
    return np.column_stack([np.ones(len(X)), centred / scales]), scales


def standard_errors_off(model, X, y, family, link, ridge=0.0, weights=1.0, offset=0.0):
    """The root of the Newton decrement, which bounds each coefficient's error in standard errors."""
    coef = np.ravel(model.coef_)
    z = X @ coef + model.intercept_ + offset
    mean, slope = LINKS[link].mean(z), LINKS[link].slope(z)
    if isinstance(family, fg.Huber):
        variance = np.maximum(abs(mean - y) / family.delta, 1)
    else:
        variance = variance_of(family)(mean)
    A, scales = standardised(X)
    gradient = (weights * slope / variance * (mean - y)) @ A + np.r_[0, ridge * coef / scales]
    hessian = (A.T * (weights * slope**2 / variance)) @ A + np.diag(np.r_[0, ridge / scales / scales])
    sizes = np.sqrt(hessian.diagonal()) + 1e-300
    step = np.linalg.lstsq(hessian / np.outer(sizes, sizes), gradient / sizes, rcond=1e-12)[0]
    dispersion = 1 if family in ("binomial", "poisson") else np.mean(weights * (y - mean) ** 2 / variance)
    return np.sqrt(abs(step @ (gradient / sizes)) / dispersion)


def softmax_gradient(model, X, y, ridge):
    """The largest entry of the gradient, over its standard deviation."""
    p = softmax(X @ model.coef_.T + model.intercept_, axis=1)
    A, scales = standardised(X)
    pull = np.vstack([np.zeros(p.shape[1]), ridge * model.coef_.T / scales[:, None]])
    gradient = A.T @ (p - (y[:, None] == model.classes_)) + pull
    return np.abs(
        gradient / np.sqrt((A**2).T @ (p * (1 - p)) + np.r_[0, ridge / scales / scales][:, None])
    ).max()


def draw(rng, family, link, signal):
    """A target of that family whose mean follows `signal`, which is about standard normal."""
    bounded = np.clip(signal, -3, 3)
    z = {"identity": 3 + bounded / 2, "inverse": 1 + bounded / 6}.get(link, signal / 2)
    if family == "binomial":
        z = {"identity": 0.5 + bounded / 12, "log": bounded / 6 - 1.2, "inverse": 3 + bounded / 4}.get(
            link, z
        )
        return (rng.random(len(z)) < LINKS[link].mean(z)).astype(float)
    mean = LINKS[link].mean(z)
    if family == "gaussian" or isinstance(family, fg.Huber):
        return mean + 0.2 * rng.standard_t(4, len(z))
    if family in ("gamma", "inverse_gaussian"):
        return mean * rng.gamma(8, 1 / 8, len(z))
    return rng.poisson(mean * rng.gamma(8, 1 / 8, len(z))).astype(float)
