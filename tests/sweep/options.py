"""The penalty and the other options of a case."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

import fastglm as fg
from sweep.cases import log_uniform, pick

# Each gives options of `fg.GLM`, which `Case.penalty` turns into the checker's penalty.
PENALTIES = {
    "none": lambda rng, case: {"alpha": 0.0, "l1_ratio": 0.0},
    "ridge": lambda rng, case: {"l1_ratio": 0.0},
    "lasso": lambda rng, case: {"l1_ratio": 1.0},
    "net": lambda rng, case: {"l1_ratio": 0.5},
    "bridge": lambda rng, case: {"penalty": fg.Lp(pick(rng, [1.1, 1.5, 2, 3, 8]))},
    "concave": lambda rng, case: {"penalty": fg.Lp(pick(rng, [0, 0.3, 0.5, 0.9]))},
    "groups": lambda rng, case: {"penalty": fg.GroupLasso(_labels(rng, case.matrix().shape[1]))},
}
FREQUENCIES = {"none": 3, "ridge": 3, "lasso": 2}  # the others have 1
BOUNDED = 0.15  # the share of the cases that have bounds
ADJUSTED = 0.12  # and of those that have several unpenalised columns


def with_options(rng, case, penalties):
    """The case under one of the named penalties, or None if it can take none of them."""
    n_rows, n_coefficients = case.matrix().shape
    unfit = {"none"} if n_rows <= 3 * n_coefficients else set()
    if case.loss.family == "softmax":
        unfit |= set(PENALTIES) - {"none", "ridge", "lasso", "net", "groups"}
    if not (choices := {name: FREQUENCIES.get(name, 1) for name in penalties if name not in unfit}):
        return None
    name, alpha = pick(rng, choices), log_uniform(rng, *pick(rng, [(0.1, 10), (1e-3, 1e4)])) / n_rows
    options = {"alpha": alpha} | PENALTIES[name](rng, case)
    if rng.random() < 0.07 and _is_valid_at_zero(case.loss):
        options["fit_intercept"] = False
    if rng.random() < 0.07:
        options["positive"] = True
    if rng.random() < 0.12 and options["alpha"] and not case.factors:
        is_penalised = np.arange(n_coefficients) != rng.integers(n_coefficients + 1)
        factors = log_uniform(rng, 0.1, 10, n_coefficients) * is_penalised
        options["penalty_factor"] = factors[options["penalty"].groups] if name == "groups" else factors
    if rng.random() < 0.1:
        options["standardize"] = True
    if rng.random() < BOUNDED and "positive" not in options:
        options["bounds"] = _bounds(rng, replace(case, options=options))
    if rng.random() < ADJUSTED and options["alpha"] and name != "groups":
        options["penalty_factor"] = _sparing_covariates(case.matrix())
    shown = {
        key: "given" if np.ndim(value) else f"{value:.3g}" if key == "alpha" else str(value)[:16]
        for key, value in options.items()
    }
    return replace(case, options=options, tags=case.tags | shown)


def _sparing_covariates(X):
    """Factors of 0 for the first two columns that are no dummies, and the last, which may be collinear."""
    factors, numbers = np.ones(X.shape[1]), np.flatnonzero((X * X != X).sum(axis=0))
    factors[np.r_[numbers[:2], numbers[-1:]]] = 0
    factors[0] = max(factors[0], not factors.any())
    return factors


def _labels(rng, n_columns):
    """Groups of neighbours, or of columns that lie anywhere."""
    labels = np.sort(rng.integers(1 + n_columns // pick(rng, [2, 5, 30]), size=n_columns))
    return np.unique(labels if rng.random() < 0.5 else rng.permutation(labels), return_inverse=True)[1]


def _bounds(rng, case):
    """Limits that are likely to bind: some at zero, some on one side alone, and a few that exclude zero."""
    X = case.matrix()
    reach = abs(X).max(axis=0)
    reach = reach.toarray() if sp.issparse(X) else reach
    sizes = log_uniform(rng, 0.03, 3, (2, X.shape[1])) / np.where(reach > 0, reach, 1)
    low, high = sizes * [[-1], [1]] * rng.choice([0, 1, np.inf], sizes.shape, p=rng.dirichlet([1, 2, 2]))
    if rng.random() < 0.3:
        j = rng.integers(X.shape[1])
        low[j], high[j] = np.sort(sizes[:, j] * pick(rng, [-1, 1]))
    return low, high


def _is_valid_at_zero(loss):
    """Whether a predictor of 0 gives a mean that the family allows."""
    if loss.link == "identity":
        return loss.is_gaussian or loss.family == "huber"
    return loss.link != "inverse" and (loss.family, loss.link) != ("binomial", "log")
