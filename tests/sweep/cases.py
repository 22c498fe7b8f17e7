"""One problem, as fastglm is given it and as the checker sees it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

import fastglm as fg
from sweep.checker import penalties
from sweep.checker.losses import Loss
from sweep.checker.objective import Objective

# Each with how often it is drawn.
LOSSES = {
    Loss("tweedie", "identity", 0): 4,
    Loss("tweedie", "log", 0): 0.5,
    Loss("binomial", "logit"): 5,
    Loss("binomial", "probit"): 1,
    Loss("binomial", "cloglog"): 1,
    Loss("binomial", "log"): 0.4,
    Loss("binomial", "identity"): 0.2,
    Loss("tweedie", "log", 1): 3,
    Loss("tweedie", "identity", 1): 0.4,
    Loss("tweedie", "log", 1.5): 1.5,
    Loss("tweedie", "log", 2): 2,
    Loss("tweedie", "inverse", 2): 0.4,
    Loss("tweedie", "identity", 2): 0.3,
    Loss("tweedie", "log", 3): 0.5,
    Loss("negative binomial", "log", 2): 1,
    Loss("huber", "identity", 1.345): 1.5,
    Loss("softmax", "logit"): 2.5,
}
LARGEST_SCALE = 1e30  # whose eighth power is a double
FAMILIES = {"tweedie": fg.Tweedie, "negative binomial": fg.NegativeBinomial, "huber": fg.Huber}


def pick(rng, choices):
    """One of a list, or one of the keys of a dict whose values are frequencies."""
    odds = np.array(list(choices.values())) if isinstance(choices, dict) else np.ones(len(choices))
    return list(choices)[rng.choice(len(choices), p=odds / odds.sum())]


def log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def take(table, rows):
    return None if table is None else table.iloc[rows] if isinstance(table, pd.DataFrame) else table[rows]


@dataclass(frozen=True)
class Case:
    loss: Loss
    table: Any  # an array, a sparse matrix or a frame
    y: np.ndarray
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None
    options: dict = field(default_factory=dict)  # of `fg.GLM`
    tags: dict = field(default_factory=dict)  # for the report

    @property
    def family(self):
        """As fastglm names it."""
        if self.loss.family in FAMILIES:
            return FAMILIES[self.loss.family](self.loss.shape)
        return {"binomial": "binomial", "softmax": "multinomial"}[self.loss.family]

    @property
    def total_weight(self):
        return len(self.y) if self.weights is None else self.weights.sum()

    @property
    def factors(self):
        """The names of the columns that hold levels."""
        is_frame = isinstance(self.table, pd.DataFrame)
        return list(self.table.select_dtypes(exclude=["number", "bool"])) if is_frame else []

    def having(self, **options):
        return replace(self, options=self.options | options)

    def on(self, rows):
        """The case on some rows. The others get no weight, so that the levels stay."""
        weights = np.isin(np.arange(len(self.y)), rows) * (1.0 if self.weights is None else self.weights)
        return replace(self, weights=weights)

    def matrix(self):
        """The numbers that the coefficients multiply."""
        if not self.factors:
            is_sparse = sp.issparse(self.table)
            return sp.csr_array(self.table, dtype=float) if is_sparse else np.asarray(self.table, float)
        drops_base = self.options.get("alpha") == 0
        spared = None if self.options.get("fit_intercept", True) else self.factors[0]
        blocks = []
        for name, column in self.table.items():
            if name in self.factors:
                codes = pd.Categorical(column).remove_unused_categories().codes
                dummies = sp.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
                blocks.append(dummies[:, int(drops_base and name != spared) :])
            else:
                blocks.append(sp.csr_array(column.to_numpy(float)[:, None]))
        X = sp.hstack(blocks, "csr")
        return X.toarray() if X.shape[1] <= 100 else X

    def penalty(self, X):
        """What the options add to the sum of the losses."""
        options, n_columns = self.options, X.shape[1]
        factors = options.get("penalty_factor", np.ones(n_columns))[:, None]
        strength = options["alpha"] * self.total_weight * factors
        scales = self._deviations(X)[:, None] if options.get("standardize") else 1.0
        low, high = (np.reshape(end, (-1, 1)) for end in options.get("bounds", (-np.inf, np.inf)))
        low = np.maximum(low, 0.0 if options.get("positive") else -np.inf)
        if isinstance(penalty := options.get("penalty"), fg.Lp):
            return penalties.Power(
                strength * np.minimum(scales, LARGEST_SCALE) ** penalty.p, penalty.p, low, high
            )
        if isinstance(penalty, fg.GroupLasso):
            sizes = np.bincount(penalty.groups)[penalty.groups, None]
            return penalties.Groups(strength * scales * np.sqrt(sizes), penalty.groups, low, high)
        l1, l2 = strength * scales * options["l1_ratio"], strength * scales**2 * (1 - options["l1_ratio"])
        return penalties.ElasticNet(l1, l2, low, high)

    def _deviations(self, X):
        shares = (np.ones(len(self.y)) if self.weights is None else self.weights) / self.total_weight
        X = X.toarray() if sp.issparse(X) and np.prod(X.shape) < 1e7 else X  # which keeps more digits
        means = shares @ X
        variances = shares @ X**2 - means**2 if sp.issparse(X) else shares @ (X - means) ** 2
        return np.sqrt(np.where(variances > (1e-12 if sp.issparse(X) else 1e-24) * means**2, variances, 1))

    def objective(self):
        X, n_rows = self.matrix(), len(self.y)
        weights = np.ones(n_rows) if self.weights is None else self.weights
        offset = np.zeros(n_rows) if self.offset is None else self.offset
        fit_intercept = self.options.get("fit_intercept", True)
        return Objective(X, self.y, weights, offset, self.loss, self.penalty(X), fit_intercept)
