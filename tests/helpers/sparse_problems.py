"""Data for penalised fits, and their optimality conditions in NumPy."""

import numpy as np
import scipy.sparse as sp
from scipy.special import expit, softmax
from scipy.stats import norm

import fastglm as fg
from fastglm.solvers.proximal import solve

# The family and link, a draw of y given the predictor z, and the slope of the loss in z.
MODELS = {
    "gaussian": ("gaussian", None, lambda rng, z: rng.normal(z), lambda y, z: z - y),
    "binomial": ("binomial", None, lambda rng, z: 1.0 * (rng.logistic(z) > 0), lambda y, z: expit(z) - y),
    "probit": (
        "binomial",
        "probit",
        lambda rng, z: 1.0 * (rng.normal(z) > 0),
        lambda y, z: -(2 * y - 1) * np.exp(norm.logpdf(z) - norm.logcdf((2 * y - 1) * z)),
    ),
    "poisson": ("poisson", None, lambda rng, z: rng.poisson(np.exp(z)), lambda y, z: np.exp(z) - y),
    "gamma": ("gamma", None, lambda rng, z: rng.gamma(3, np.exp(z) / 3), lambda y, z: 1 - y * np.exp(-z)),
    "gamma inverse": ("gamma", "inverse", lambda rng, z: rng.gamma(3, np.exp(z / 3)), lambda y, z: y - 1 / z),
    "tweedie": (
        fg.Tweedie(1.5),
        None,
        lambda rng, z: rng.poisson(np.exp(z)) * rng.gamma(4, 0.25, len(z)),
        lambda y, z: np.exp(z / 2) - y * np.exp(-z / 2),
    ),
    "negative binomial": (
        fg.NegativeBinomial(2),
        None,
        lambda rng, z: rng.poisson(rng.gamma(2, np.exp(z) / 2)),
        lambda y, z: 2 * (np.exp(z) - y) / (2 + np.exp(z)),
    ),
    "huber": (
        fg.Huber(1),
        None,
        lambda rng, z: z + rng.standard_t(2, len(z)),
        lambda y, z: (z - y).clip(-1, 1),
    ),
    "multinomial": (
        "multinomial",
        None,
        lambda rng, z: rng.gumbel(np.outer(z, [-1, -0.3, 0.3, 1])).argmax(axis=1),
        lambda y, z: softmax(z, axis=1) - np.eye(z.shape[1])[y],
    ),
}


def problem(rng, n_rows, n_columns, model="gaussian", *, correlation=0.7, raw=False, density=1.0):
    """Correlated columns, five of which matter."""
    X = rng.standard_normal((n_rows, n_columns))
    for j in range(1, n_columns):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    if density < 1:
        X = abs(X) * (rng.random(X.shape) < density)
    used = rng.choice(n_columns, min(5, n_columns), replace=False)
    z = X[:, used] @ rng.standard_normal(len(used))
    y = MODELS[model][2](rng, (z - z.mean()) / (z.std() or 1))
    if raw:
        X = (X + (density == 1) * rng.uniform(0, 100, n_columns)) * 10 ** rng.uniform(-2, 3, n_columns)
    return X if density == 1 else sp.csc_array(X), y


def fitted(X, y, alpha, model="gaussian", sample_weight=None, offset=None, **options):
    """The model, with `alpha` on the mean loss."""
    if model == "multinomial":
        estimator = fg.LogisticRegression(alpha * (len(y) if sample_weight is None else sample_weight.sum()))
    else:
        estimator = fg.GLM(*MODELS[model][:2], alpha)
    return estimator.set_params(**{"l1_ratio": 1} | options).fit(X, y, sample_weight, offset)


def recorded_fits(monkeypatch, name):
    """A list that gets each fit of the method of this name, which takes over from descent."""
    fits, method = [], getattr(solve, name)

    def recorded(*args):
        fits.append((point := method(*args)).fit)
        return point

    monkeypatch.setattr(solve, name, recorded)
    return fits


def violation(X, y, coef, intercept, alpha, model="gaussian", l1_ratio=1.0, power=1, **options):
    """The largest breach of the optimality conditions.

    It is the slope that is left in a standardised column, over the typical size of the rows' slopes.
    """
    X = X.toarray() if sp.issparse(X) else np.asarray(X, float)
    w, weights = np.atleast_2d(coef), options.get("sample_weight", np.ones(len(y)))
    z = X @ w.T + intercept
    z = (z if len(w) > 1 else z[:, 0]) + options.get("offset", 0)
    slopes = MODELS[model][3](y, z).reshape(len(y), -1)
    shares, fit_intercept = weights / weights.sum(), options.get("fit_intercept", True)
    centred = X - fit_intercept * (shares @ X)
    strengths = alpha * np.asarray(options.get("penalty_factor", 1.0))
    pull = -(slopes.T * shares) @ centred - strengths * (1 - l1_ratio) * w
    slope = strengths * l1_ratio * power * np.sign(w) * np.where(w == 0, 1, abs(w)) ** (power - 1)
    at_zero = (pull if options.get("positive") else abs(pull)) - strengths * l1_ratio * (power == 1)
    assert not options.get("positive") or w.min() >= 0
    breach = np.where(w == 0, at_zero * (power >= 1), abs(pull - slope))
    spreads = np.sqrt(shares @ centred**2) + 1e-9 * abs(X).max(axis=0) + 1e-300
    worst = max((breach / spreads).max(), fit_intercept * abs(shares @ slopes).max())
    return worst / max(np.sqrt(shares @ slopes**2).max(), 1e-3)


def breach(X, y, coef, intercept, alpha, model, l1_ratio=1.0, groups=None, **options):
    """`violation`, for bounds and groups: the lasso is groups of one coefficient."""
    X = X.toarray() if sp.issparse(X) else X
    w, weights = np.atleast_2d(coef), options.get("sample_weight", np.ones(len(y)))
    low, high = options.get("bounds", (-np.inf, np.inf))
    assert ((low <= w) & (w <= high)).all()
    z, shares = X @ w.T + intercept, weights / weights.sum()
    slopes = MODELS[model][3](y, z if len(w) > 1 else z[:, 0]).reshape(len(y), -1)
    centred = X - shares @ X
    spreads = np.sqrt(shares @ centred**2) + 1e-300
    scales = spreads if options.get("standardize") else 1.0
    strengths = alpha * np.asarray(options.get("penalty_factor", 1.0))

    def norms(v):
        return abs(v) if groups is None else np.sqrt(np.bincount(groups, (v**2).sum(axis=0)))[groups]

    def allowed(pull):
        return np.where(pull > 0, w < high, w > low) * pull

    pull = -(slopes.T * shares) @ centred - strengths * (1 - l1_ratio) * scales**2 * w
    limits = strengths * l1_ratio * (1 if groups is None else np.sqrt(np.bincount(groups))[groups])
    sizes, keenness = norms(scales * w), norms(allowed(pull) / scales) + 1e-300
    left = allowed(pull - limits * scales**2 * w / np.where(sizes, sizes, 1))
    left *= np.where(sizes, 1, 1 - limits / np.maximum(keenness, limits))
    return max((abs(left) / spreads).max(), abs(shares @ slopes).max()) / np.sqrt(shares @ slopes**2).max()


def path_violation(X, y, path, model="gaussian", **options):
    points = range(len(path.alphas))
    return max(
        violation(X, y, path.coef(k), path.intercepts[k], path.alphas[k], model, **options) for k in points
    )
