"""From the sums over the training rows to a table in the user's own columns and units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.design.schema import Schema
from fastglm.inference import likelihood, sandwich
from fastglm.inference.analysis import Analysis
from fastglm.inference.clusters import cluster_meat
from fastglm.inference.deviance import null_loss
from fastglm.inference.gaps import Gaps, find_gaps
from fastglm.inference.intervals import Uncertainty
from fastglm.inference.summary import Summary

COV_TYPES = ("nonrobust", *sandwich.LEVERAGE_POWERS, "cluster")
FEW_CLUSTERS = 30
MOST_NAMED = 20  # coefficients in a note


@dataclass
class Request:
    """Which table the user asked for, and how to label it."""

    model: str
    columns: Schema
    classes: Array | None
    cov_type: str
    grouped: Rows | None  # see `cluster_meat`
    use_t: bool | None
    estimates_theta: bool
    read: Callable[..., Any]  # new rows, as `Summary.predict_interval` takes them
    notes: list[str]


class TableOrder:
    """Which of the parameters the table shows, and in which order."""

    def __init__(self, analysis: Analysis, request: Request) -> None:
        self.fitted = analysis.fitted
        self.size, self.first = len(self.fitted.ridge), int(self.fitted.fit_intercept)
        self.n_runs = self.fitted.n_runs
        self.places = np.arange(1 - self.first, self.size)
        self.places[self.first :] = request.columns.to_user(self.places[self.first :])
        self.names = ["intercept"] * self.first + list(
            request.columns.to_user(request.columns.design_names())
        )
        if self.fitted.is_softmax and request.classes is not None:
            self.names = [f"{label}: {name}" for label in request.classes[1:] for name in self.names]

    def by_run(self, parameters: Array) -> Array:
        return parameters.reshape(self.n_runs, self.size, parameters.size // (self.n_runs * self.size))

    def shown(self, by_run: Array) -> Array:
        return by_run.take(self.places, axis=1).reshape(len(self.names), -1 if by_run.size else 0)

    def uncentred(self, parameters: Array) -> Array:
        """The same directions on the raw columns, where only the intercept differs."""
        by_run = self.by_run(parameters).copy()
        by_run[:, 0] -= np.einsum("j,kjr->kr", self.fitted.centre, by_run[:, 1:])
        return by_run


def summarize(analysis: Analysis, request: Request) -> Summary:
    rows, fitted, information, spread = analysis.rows, analysis.fitted, analysis.information, analysis.spread
    order = TableOrder(analysis, request)
    has_intercept = information.has_constant or not fitted.loss.is_least_squares
    null_deviance = spread.deviance + 2 * (null_loss(rows, fitted.loss, has_intercept) - information.value)
    root, n_groups, gaps = _covariance_root(analysis, request)
    estimate = np.concatenate([fitted.intercept[None], fitted.coef]).T
    if fitted.is_softmax:
        estimate = estimate[1:] - estimate[0]
    null, unbounded = _null_on_raw_columns(analysis, order), _unbounded(analysis, order)
    aliased = null.any(axis=1) & ~unbounded
    use_t = request.use_t
    if use_t is None:
        use_t = fitted.loss.is_least_squares and spread.is_estimated and request.cov_type == "nonrobust"
    family = str(fitted.loss.family).removeprefix("the ")
    table = Summary(
        title=f"{request.model}: {family}" + ("" if fitted.is_softmax else f", {fitted.loss.link} link"),
        names=order.names,
        estimate=order.shown(estimate)[:, 0],
        estimable=~(aliased | unbounded),
        n_observations=float(spread.n_observations),
        df_residual=float(spread.df_residual),
        deviance=float(spread.deviance),
        null_deviance=float(null_deviance),
        pearson_chi2=float(spread.pearson_chi2),
        dispersion=float(spread.dispersion),
        log_likelihood=float(likelihood.log_likelihood(rows, fitted, spread)),
        cov_type=request.cov_type,
        weight_type=fitted.weight_type,
        use_t=bool(use_t),
        notes=_notes(analysis, request, n_groups),
        _n_parameters=float(information.rank + request.estimates_theta),
        _df_null=float(spread.n_observations - has_intercept * order.n_runs),
        _df_tests=float(n_groups - 1 if n_groups else spread.df_residual),
        _root=order.shown(order.uncentred(root)),
        _null=np.concatenate([null, np.arange(len(null))[:, None] == unbounded.nonzero()[0]], axis=1),
        _columns=request.columns,
        _uncertainty=Uncertainty(fitted, root, _null_probe(analysis, order), gaps),
        _read=request.read,
        _gaps=gaps and Gaps(*(order.shown(order.uncentred(part)) for part in (gaps.whole, gaps.unmeasured))),
    )
    lone = "a single cluster" if n_groups else "a row of leverage 1"
    causes = {
        f"No robust error (it rests on {lone}, or on residuals that are all 0)": (
            table.estimable & np.isnan(table.std_error) & bool(gaps)
        ),
        "Cannot be estimated (constant or collinear columns)": aliased,
        "Cannot be estimated (separation, so no finite optimum)": unbounded,
    }
    table.notes.extend(
        _listed(cause, order.names, marked) for cause, marked in causes.items() if marked.any()
    )
    return table


def _covariance_root(analysis: Analysis, request: Request) -> tuple[Array, int, Gaps | None]:
    """The root of the covariance on the centred columns, the number of clusters if any, and its gaps."""
    fitted, root, spread = analysis.fitted, analysis.information.root, analysis.spread
    if request.cov_type == "nonrobust":
        return root * spread.dispersion**0.5, 0, None
    count, df, n_groups, clusters = spread.n_observations, spread.df_residual, 0, None
    if not spread.has_freedom:
        return root * np.nan, 0, None
    if request.grouped is not None:
        meat, clusters = cluster_meat(request.grouped, fitted, root)
        n_groups = len(clusters.names)
        scale = n_groups / (n_groups - 1) * (count - 1) / df
    else:
        power = sandwich.LEVERAGE_POWERS[request.cov_type]
        meat = sandwich.independent_meat(analysis.predicted, fitted, analysis.information, power)
        scale = count / df if request.cov_type == "HC1" else 1.0
    root = sandwich.bread(analysis.rows, fitted, root) @ meat * scale**0.5
    return root, n_groups, find_gaps(analysis, meat, clusters)


def _null_on_raw_columns(analysis: Analysis, order: TableOrder) -> Array:
    centred = analysis.information.null
    if not centred.size:
        return np.zeros((len(order.names), 0))
    null, sizes = order.uncentred(centred), abs(order.by_run(centred))
    rounding = 1e-10 * np.einsum("j,kjr->kr", np.r_[1, abs(analysis.fitted.centre)], sizes)
    null[:, 0][abs(null[:, 0]) <= rounding] = 0
    return order.shown(null)


def _null_probe(analysis: Analysis, order: TableOrder) -> Array:
    """The null space, in units of a millionth of a typical row's terms."""
    information = analysis.information
    if not information.null.size:
        return information.null
    sizes = order.by_run(information.sizes)
    typical = (sizes / np.maximum(sizes[:, :1], 1e-300)).ravel() + 1e-6 * np.tile(
        np.r_[0, abs(analysis.fitted.centre)], order.n_runs
    )
    return information.null / np.maximum(1e-6 * typical @ abs(information.null), 1e-100)


def _unbounded(analysis: Analysis, order: TableOrder) -> Array:
    """The coefficients that separation drives to infinity."""
    if analysis.separating is None:
        return np.zeros(len(order.names), bool)
    unbounded = np.zeros((order.n_runs, order.size), bool)
    unbounded[:, 1 + analysis.separating] = True
    unbounded[:, 0] = abs(order.uncentred(analysis.information.step)[:, 0, 0]) > 0.01
    if analysis.spread.deviance < 1e-6 * analysis.rows.total_weight() / analysis.rows.n_rows:
        unbounded[:] = True  # no row is left to say anything
    return order.shown(unbounded)[:, 0]


def _notes(analysis: Analysis, request: Request, n_groups: int) -> list[str]:
    fitted, spread = analysis.fitted, analysis.spread
    if n_groups:
        notes = [f"Standard errors are robust to correlation within each of {n_groups:,} groups."]
        if n_groups < FEW_CLUSTERS:
            notes.append("With so few groups they tend to be too small.")
    elif request.cov_type == "nonrobust":
        notes = ["Standard errors assume independent rows with the family's variance."]
    else:
        notes = [f"Standard errors are robust to unequal variances ({request.cov_type})."]
    if fitted.ridge.any():
        notes.append(
            "The ridge penalty shrinks the estimates, so tests are approximate and the degrees of freedom "
            "are effective ones. Fit with alpha=0 for classical inference."
        )
    if not spread.has_freedom:
        notes.append("No degrees of freedom are left for the residuals.")
    return notes + request.notes


def _listed(cause: str, names: list[str], marked: Array) -> str:
    found = [names[j] for j in marked.nonzero()[0]]
    more = f" and {len(found) - MOST_NAMED} more" if len(found) > MOST_NAMED else ""
    return f"{cause}: {', '.join(found[:MOST_NAMED])}{more}."
