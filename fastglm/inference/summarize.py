"""From the sums over the training rows to a table in the user's own columns and units."""

from dataclasses import replace

import numpy as np

from fastglm._typing import Array
from fastglm.inference.analysis import Analysis
from fastglm.inference.covariance import uncertainty_of
from fastglm.inference.deviance import log_likelihood, null_loss
from fastglm.inference.fitted import unit_columns
from fastglm.inference.gaps import Gaps
from fastglm.inference.information import Freedom
from fastglm.inference.notes import listed, notes_on
from fastglm.inference.summary import Summary

CANCELLED = 1e-10  # an intercept's part in a dependency, beside the terms that make it, that is only rounding


class TableOrder:
    """Which of the parameters the table shows, and in which order."""

    def __init__(self, analysis: Analysis) -> None:
        model, fitted, absorbed = analysis.model, analysis.fitted, analysis.options.absorbed
        self.fitted, schema, first = fitted, model.schema, int(fitted.fit_intercept and not absorbed)
        shown = [k for k in range(len(schema.terms)) if k not in absorbed]
        self.schema = replace(schema, terms=[schema.terms[k] for k in shown]) if absorbed else schema
        places = [1 + np.array(schema.places[k], int) for k in shown]
        self.places = np.concatenate([np.arange(first), *places])
        self.names = ["intercept"] * first + [name for k in shown for name in schema.terms[k].names()]
        if fitted.is_softmax and model.classes is not None:
            self.names = [f"{label}: {name}" for label in model.classes[1:] for name in self.names]

    def shown(self, by_run: Array) -> Array:
        return by_run.take(self.places, axis=1).reshape(len(self.names), by_run[0, 0].size)

    def root(self, centred: Array) -> Array:
        return self.shown(self.fitted.uncentred(centred))

    def null(self, centred: Array) -> Array:
        if not centred.size:
            return np.zeros((len(self.names), 0))
        fitted = self.fitted
        null, sizes = fitted.uncentred(centred), abs(fitted.by_run(centred))
        rounding = CANCELLED * np.einsum("j,kjr->kr", np.r_[1, abs(fitted.centre)], sizes)
        null[:, 0][abs(null[:, 0]) <= rounding] = 0
        return self.shown(null)


def summarize(analysis: Analysis) -> Summary:
    rows, fitted, information, spread = analysis.rows, analysis.fitted, analysis.information, analysis.spread
    model, order, uncertainty = analysis.model, TableOrder(analysis), uncertainty_of(analysis)
    has_intercept = information.has_constant or not fitted.loss.is_least_squares
    estimate = fitted.against_first_class(np.concatenate([fitted.intercept[None], fitted.coef]))
    null_rise = 2 * (null_loss(rows, fitted.loss, has_intercept) - information.value)
    null, gaps, n_groups = order.null(analysis.pinned.null), uncertainty.gaps, uncertainty.n_groups
    on_bound = np.zeros(len(null), bool)
    if fitted.held is not None:  # no test may rest on them
        on_bound = np.tile(np.isin(order.places - 1, fitted.held), fitted.n_runs)
        null = np.hstack([null, unit_columns(len(null), np.flatnonzero(on_bound))])
    family = str(fitted.loss.family).removeprefix("the ")
    table = Summary(
        title=f"{model.name}: {family}" + ("" if fitted.is_softmax else f", {fitted.loss.link} link"),
        names=order.names,
        estimate=order.shown(estimate)[:, 0],
        estimable=np.count_nonzero(null, axis=1) == 0,
        n_observations=float(spread.n_observations),
        df_residual=float(spread.df_residual),
        deviance=float(spread.deviance),
        null_deviance=float(spread.deviance + null_rise),
        pearson_chi2=float(spread.pearson_chi2),
        dispersion=float(spread.dispersion),
        log_likelihood=float(log_likelihood(rows, fitted, spread)),
        cov_type=analysis.options.cov_type,
        weight_type=fitted.weight_type,
        use_t=uncertainty.df is not None,
        notes=notes_on(analysis, n_groups),
        _n_parameters=float(information.rank + analysis.optimum.estimates_shape),
        _df_null=float(spread.n_observations - has_intercept * fitted.n_runs),
        _df_tests=float(n_groups - 1 if n_groups else spread.df_residual),
        _root=order.root(uncertainty.root),
        _null=null,
        _columns=order.schema,
        _uncertainty=uncertainty,
        _has_all_terms=not analysis.options.absorbed,
        _gaps=gaps and Gaps(order.root(gaps.whole), order.root(gaps.unmeasured)),
        _smooths={
            term.label: Freedom.of(np.asarray(place), fitted, information)
            for term, place in zip(model.schema.terms, model.schema.places, strict=True)
            if term.is_smooth
        },
    )
    aliased = np.count_nonzero(order.null(analysis.dependencies), axis=1) > 0
    lone = "cluster" if n_groups else "row of leverage 1"
    causes = {
        f"No robust error (it rests on a single {lone}, or on residuals that are all 0)": (
            table.estimable & np.isnan(table.std_error) & bool(gaps)
        ),
        "Cannot be estimated (constant or collinear columns)": aliased,
        "Cannot be estimated (separation, so no finite optimum)": ~(table.estimable | aliased | on_bound),
        "On a bound, so without a standard error; the other errors take them as known": on_bound,
    }
    table.notes.extend(listed(cause, order.names, marked) for cause, marked in causes.items() if marked.any())
    return table
