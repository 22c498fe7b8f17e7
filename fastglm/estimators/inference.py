"""`summary` and `diagnostics`, for every estimator that is fitted to its optimum."""

from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.design.batches import BatchedRows
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows
from fastglm.design.schema import Schema
from fastglm.estimators.training import SAME_DATA, TrainingReader
from fastglm.families import Loss, NegativeBinomial
from fastglm.inference.analysis import Analysis
from fastglm.inference.diagnostics import Diagnostics, diagnose
from fastglm.inference.fitted import Fitted
from fastglm.inference.information import information
from fastglm.inference.summarize import COV_TYPES, Request, summarize
from fastglm.inference.summary import Summary
from fastglm.inputs.checks import check_choice, check_flag, check_number
from fastglm.inputs.tables import NamingBadValues, match_schema, open_table
from fastglm.inputs.targets import read_labels, read_offset, read_weights
from fastglm.solvers.dispatch import one_target


class Inference(TrainingReader):
    """Standard errors and residuals. A model keeps no training data, so both methods take them again."""

    tol: float | None
    converged_: bool
    _total_weight: float
    _separating: Array | None

    @threaded
    def summary(
        self,
        X: Table,
        y: ArrayLike,
        cov_type: str = "nonrobust",
        groups: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        weight_type: str = "frequency",
        dispersion: str | float | None = None,
        use_t: bool | None = None,
        target: Any = None,
    ) -> Summary:
        """The table of estimates, standard errors, tests and measures of fit.

        Parameters
        ----------
        X, y, sample_weight, offset
            The training data, as they were passed to `fit`. Other data are refused where that can be told.
        cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster"}
            The inverse of the expected information; or a sandwich that allows for unequal variances, or for
            correlation within `groups`.
        groups : array of shape (n_samples,), optional
            The label of each row's cluster.
        weight_type : {"frequency", "precision"}
            Whether a row of weight 3 is three observations, or one with a third of the variance.
        dispersion : {"pearson", "deviance"} or float, optional
            The statistic to estimate it from, or its known value. By default it is 1 for counts and classes,
            and else Pearson's estimate.
        use_t : bool, optional
            Student's t or the normal distribution. By default t, for least squares with "nonrobust" only.
        target : int or class, optional
            Where several models were fitted side by side: the column of y, or the one-vs-rest class.
        """
        check_choice("cov_type", cov_type, COV_TYPES)
        if (cov_type == "cluster") != (groups is not None):
            raise ValueError("cov_type='cluster' and groups, a label for each row, must be given together.")
        use_t = None if use_t is None else check_flag("use_t", use_t)
        rows, is_weighted = self._training_rows(X, y, sample_weight, offset, groups)
        analysis = self._analyse(rows, weight_type, dispersion, target)
        notes = [WEIGHT_NOTES[weight_type]] if is_weighted else []
        if getattr(self, "class_weight", None) is not None and cov_type == "nonrobust":
            notes.append("Class weights are not counts: use cov_type='HC0' with weight_type='precision'.")
        model, family = type(self).__name__, self._fitted_task.loss.family
        request = Request(
            model,
            self._columns,
            getattr(self, "classes_", None),
            cov_type,
            None if groups is None else _grouped(analysis.rows, groups),
            use_t,
            isinstance(family, NegativeBinomial) and family.theta is None,
            partial(_read_new_rows, self._columns, model, analysis.fitted.loss.n_outputs),
            notes,
        )
        return summarize(analysis, request)

    @threaded
    def diagnostics(
        self,
        X: Table,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        weight_type: str = "frequency",
        dispersion: str | float | None = None,
        target: Any = None,
    ) -> Diagnostics:
        """The residuals, leverage and Cook's distance of each training row. See `summary` for the options."""
        rows, _ = self._training_rows(X, y, sample_weight, offset)
        return diagnose(self._analyse(rows, weight_type, dispersion, target))

    def _has_summary(self) -> bool:
        """Whether the fit is one that standard errors can describe."""
        return self._fitted_task.penalty.is_quadratic

    def _analyse(self, rows: Rows, weight_type: str, dispersion: Any, target: Any) -> Analysis:
        if not self._has_summary():
            raise ValueError(
                "An L1 or Lp penalty, or positive=True, chooses or bends the coefficients, so standard "
                "errors, p-values and leverage would mislead. Choose the columns on one part of the rows, "
                "and fit them with no penalty on the rest; or use a ridge penalty or BayesianRidge."
            )
        check_choice("weight_type", weight_type, WEIGHT_NOTES)
        if isinstance(dispersion, str):
            check_choice("dispersion", dispersion, ("pearson", "deviance"))
        elif dispersion is not None:
            dispersion = check_number("dispersion", dispersion, 0, above=True)
        if not abs((weight := rows.total_weight()) - self._total_weight) <= 1e-9 * weight:
            raise ValueError(
                f"These are not the training data: those had {self._total_weight:,.10g} rows by weight, and "
                f"these have {weight:,.10g}. {SAME_DATA}"
            )
        task, k = self._fitted_task, self._target_index(target)
        fitted = self._fitted(rows, k, weight_type == "precision")
        rows = one_target(rows, task, k)[0] if task.n_targets > 1 else rows.map(_flat)
        with NamingBadValues(self._columns, rows, NOT_FINITE):
            analysis = Analysis(rows, fitted, information(rows, fitted), dispersion, self._separating)
        if self._separating is not None and task.one_vs_rest and not analysis.is_running_off():
            analysis.separating = None  # that was another class
        if analysis.is_at_optimum(self.tol or 0.0):
            return analysis
        if not self.converged_ and self._separating is None:
            raise ValueError(
                "The fit did not converge, and standard errors hold at the optimum only. Raise max_iter."
            )
        raise ValueError(
            "The coefficients are not the optimum for these rows, so they are not the training data, or "
            f"the fit had too large a tol. {SAME_DATA}"
        )

    def _target_index(self, target: Any) -> int:
        task = self._fitted_task
        choices = self.classes_.tolist() if task.one_vs_rest else list(range(task.n_targets))  # type: ignore[attr-defined]
        if target is None and task.n_targets == 1:
            return 0
        if np.ndim(target) or target not in choices:
            raise ValueError(
                f"{type(self).__name__} fitted one model for each of the targets {choices}. Choose one with "
                f"target=, not {target!r}."
            )
        return choices.index(target)

    def _fitted(self, rows: Rows, k: int, precision_weights: bool = False) -> Fitted:
        task = self._fitted_task
        loss = Loss(getattr(self, "family_", task.loss.family), task.loss.link)
        if (coef := self._design_coef()).shape != (rows.n_columns, task.n_outputs):
            raise ValueError("The shape of coef_ does not fit the columns of X.")
        outputs = slice(k, k + loss.n_outputs)
        ridge = np.zeros(1 + rows.n_columns)
        ridge[1:] = task.penalty.ridge
        if task.n_targets > 1:  # ridge may have an alpha for each
            alphas = np.ravel(getattr(self, "alpha_", getattr(self, "alpha", 0)))
            ridge[1:] = (task.penalty.at(alphas[k]) if len(alphas) == task.n_targets else task.penalty).ridge
        return Fitted(
            loss,
            np.ascontiguousarray(coef[:, outputs]),
            (np.zeros(coef.shape[1]) + self.intercept_)[outputs],
            ridge,
            task.fit_intercept,
            rows.centre() if task.fit_intercept else np.zeros(rows.n_columns),
            precision_weights,
        )


NOT_FINITE = f"The loss is not finite on these rows. {SAME_DATA}"
WEIGHT_NOTES = {
    "frequency": "Weights are frequencies: a row of weight 3 is three observations. For exposures, numbers "
    "of trials or inverse variances, pass weight_type='precision'.",
    "precision": "Weights are precisions: a row of weight 3 is one observation with a third of the variance.",
}


def _flat(block: Observations) -> Observations:
    return block if block.y.ndim == 1 else block.with_targets(block.y.ravel(), block.offset)


def _grouped(rows: Rows, groups: Any) -> Rows:
    """The rows, with a number for each one's group as a second column of y."""
    if isinstance(rows, BatchedRows):
        return rows.map_with_batch(
            lambda block, batch: _with_groups(_group_numbers(batch.groups, block.n_rows, hashed=True), block)
        )
    return rows.map(partial(_with_groups, _group_numbers(groups, rows.n_rows)))


def _group_numbers(groups: Any, n_rows: int, *, hashed: bool = False) -> Array:
    """A number for each row's label; if `hashed`, the one that it has in every other batch."""
    labels = np.asarray(groups)
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"groups must have one label for each of {n_rows:,} rows, not shape {labels.shape}.")
    if labels.dtype.kind in "fiub" and abs(labels).max() < 2**53:
        return labels.ravel()
    try:
        if labels.dtype.kind in "fmM" and np.isnan(labels).any():
            raise ValueError
        names, numbers = read_labels(labels.ravel(), n_rows)
    except ValueError:
        raise ValueError("groups has missing labels, or labels of mixed types.") from None
    if not hashed:
        return numbers
    hashes = [
        int.from_bytes(blake2b(repr(name).encode(), digest_size=7).digest()) >> 3 for name in names.tolist()
    ]
    return np.array(hashes, np.float64)[numbers.astype(np.intp)]


def _with_groups(groups: Array, block: Observations) -> Observations:
    return block.with_targets(np.column_stack([block.y, groups]), block.offset)


def _read_new_rows(
    columns: Schema,
    model: str,
    n_outputs: int,
    X: Table,
    offset: ArrayLike | None,
    weights: ArrayLike | None,
) -> tuple[Design, Array | None, Array | None]:
    design = match_schema(open_table(X), columns, model)
    n_rows = design.n_rows
    return design, read_offset(offset, n_rows, n_outputs), read_weights(weights, n_rows)
