"""A case as a formula with smooth, shrunk and monotone terms.

Its fit must be the optimum under the strengths that it reports, and those must be where REML is level.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import scipy.sparse as sp

from fastglm.fitting.steps import MANY_LEVELS
from sweep.cases import Case, log_uniform, pick

MOST_COLUMNS, MOST_LEVELS, ROWS_A_COLUMN = 6, 400, 25
# Singular values of columns of length 1: of a dependent one, and of one that QR and a Gram matrix tell apart.
DEPENDENT, APART, APART_IN_GRAM = 1e-13, 1e-9, 1e-5
MOST_SLOPE = 0.1  # of REML in the log of a strength, in degrees of freedom


@dataclass(frozen=True)
class Expanded(Case):
    """The table is a formula's design, and `ridge` is what its smooth terms add to each column."""

    ridge: np.ndarray | None = None

    def penalty(self, X):
        own = super().penalty(X)
        return replace(own, l2=own.l2 + self.ridge[:, None])


def with_formula(rng, case):
    """The case on a few of its columns, or None if none of them can be smoothed or shrunk."""
    table = case.table[:, :MOST_COLUMNS].toarray() if sp.issparse(case.table) else case.table
    frame = pd.DataFrame(table).iloc[:, : min(MOST_COLUMNS, len(case.y) // ROWS_A_COLUMN)]
    frame = frame.set_axis([f"x{j}" for j in range(frame.shape[1])], axis=1)
    case, terms, monotone = replace(case, table=frame), [], {}
    for name, count in (frame if case.weights is None else frame[case.weights > 0]).nunique().items():
        if name in case.factors:
            terms += [pick(rng, {f"re({name})": 3, name: 1})] * (count <= MOST_LEVELS)
        elif count < 8:
            terms.append(name)
        else:
            terms.append(pick(rng, {f"s({name}, k={min(count, 10)})": 4, f"bs({name}, df=4)": 1, name: 1}))
            if terms[-1][0] != "s" and case.loss.family != "softmax" and rng.random() < 0.5:
                monotone[name] = pick(rng, ["increasing", "decreasing"])
    if not any(term.startswith(("s(", "re(")) for term in terms):
        return None
    alpha = pick(rng, {0.0: 3, log_uniform(rng, 0.1, 10) / len(case.y): 1})
    options = {
        "formula": " + ".join(terms),
        "monotone": monotone,
        "alpha": alpha,
        "l1_ratio": pick(rng, [0, 0.5, 1]),
    }
    return replace(case, options=options, tags=case.tags | options)


def expanded(case, fitted):
    """The case on the design of a fitted record, in the order of its coefficients."""
    schema, own = fitted.schema, fitted.penalty
    X = schema.to_user(fitted.design(case.table).dense_rows(0, len(case.y)))
    options = {key: case.options[key] for key in ("alpha", "l1_ratio")}
    options["penalty_factor"] = 1.0 * ~schema.to_user(schema.is_smooth)
    if own.bounds:
        options["bounds"] = schema.to_user(own.bounds.lower), schema.to_user(own.bounds.upper)
    return Expanded(
        case.loss,
        X,
        case.y,
        case.weights,
        case.offset,
        options,
        ridge=schema.to_user(own.fixed.strengths[1:]),
    )


def reml_slope(case, coef, intercept):
    """The steepest slope of the working model's REML, for a canonical link and no other penalty."""
    is_canonical = case.loss[:2] == ("binomial", "logit") or case.loss in [
        ("tweedie", "identity", 0),
        ("tweedie", "log", 1),
    ]
    if not is_canonical or case.options["alpha"] or "bounds" in case.options:
        return 0.0
    objective, ridge = case.objective(), np.r_[0, case.ridge]
    point, w = objective.at(coef, intercept), np.r_[0, coef.ravel()]
    rows = np.vstack([objective.A * np.sqrt(objective.weights * point.curvatures), np.diag(np.sqrt(ridge))])
    left, sizes, _ = np.linalg.svd(rows / np.linalg.norm(rows, axis=0).clip(1e-300), full_matrices=False)
    rank = np.count_nonzero(sizes > (APART if len(ridge) < MANY_LEVELS else APART_IN_GRAM))
    if rank < np.count_nonzero(sizes > DEPENDENT):  # a column may count as dependent, or not
        return 0.0
    freedom = 1 - (left[-len(ridge) :, :rank] ** 2).sum(axis=1)  # of a penalised column
    dispersion = 1.0
    if case.loss.is_gaussian:
        count = len(objective.y) if (objective.weights % 1).any() else objective.weights.sum()
        dispersion = max(2 * point.value / (count - rank + np.count_nonzero(ridge)), 1e-300)
        if point.value < 1e-12 * objective.weights[:, 0] @ objective.y**2:  # an exact fit
            return 0.0
    slopes = pd.Series(freedom - ridge * w**2 / dispersion).groupby(ridge).sum()
    # Where a term is as good as unpenalised already, a still weaker penalty would change nothing.
    is_free = (pd.Series(1 - freedom).groupby(ridge).sum() < 1e-6) & (slopes < 0)
    return abs(slopes.mask(is_free, 0)[slopes.index > 0]).max()
