"""A model for each group of a table."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastglm import persistence
from fastglm._kernels import kernels
from fastglm._threads import for_rows, threaded, using_threads
from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.estimators.batch import BatchModel
from fastglm.estimators.cross_validated import CrossValidated
from fastglm.fitting.groups import solve_groups
from fastglm.inference.report import make_frame
from fastglm.inputs.batch import refuse_other_order
from fastglm.inputs.groups import match_groups
from fastglm.inputs.targets import read_offset
from fastglm.model import FittedModel
from fastglm.persistence.records import keys_of, model_of


def fit_groups(
    estimator: BatchModel,
    X: Table,
    y: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> "GroupModels":
    """Fit the estimator to the rows of each group. Each fit reaches the optimum that it would alone.

    Parameters
    ----------
    estimator
        A batch estimator with a fixed penalty, such as `GLM`, `Ridge` or `LogisticRegression`. It is not
        changed.
    X, y, sample_weight, offset
        As in `GLM.fit`, and in memory. Levels and classes come from all the rows.
    groups : array of shape (n_samples,)
        The label of each row's group, in any order.
    """
    if not isinstance(estimator, BatchModel) or isinstance(estimator, CrossValidated):
        raise ValueError(
            "estimator must be a batch estimator with a fixed penalty, such as GLM(), Ridge() or "
            f"LogisticRegression(), not {estimator!r}."
        )
    fitted = GroupModels(estimator.n_jobs)
    with using_threads(estimator.n_jobs):
        fitted._shared, attributes = solve_groups(estimator._spec(), (X, y, sample_weight, offset), groups)
    vars(fitted).update(attributes)
    return fitted


@dataclass(eq=False)
class GroupModels:
    """The result of `fit_groups`. Each attribute has a row for each group.

    Attributes
    ----------
    groups_ : ndarray of shape (n_groups,)
        The labels, sorted.
    coef_ : ndarray of shape (n_groups, n_coefficients)
        For several targets, or more than two classes, (n_groups, n_outputs, n_coefficients).
    intercept_ : ndarray of shape (n_groups,) or (n_groups, n_outputs)
    status_ : ndarray of shape (n_groups,)
        "converged", "separated", "too small" or "not converged".
    n_rows_, n_iter_ : ndarray of shape (n_groups,)
    log_odds_threshold_ : float
        Above this, a classifier of two classes predicts the second.
    theta_ : ndarray of shape (n_groups,)
        The negative binomial's theta, if it was estimated.
    """

    n_jobs: int | None = None

    save, __getstate__, __setstate__ = persistence.save, persistence.get_state, persistence.set_state

    if TYPE_CHECKING:
        groups_: Array = field(init=False)
        coef_: Array = field(init=False)
        intercept_: Array = field(init=False)
        status_: Array = field(init=False)
        n_rows_: Array = field(init=False)
        log_odds_threshold_: float = field(init=False)
        _shared: FittedModel = field(init=False)  # has coefficients of 0: a group's predictor is its offset

    @property
    def converged_(self) -> Array:
        """Whether each group's status is "converged"."""
        return self.status_ == "converged"

    @property
    def coef_names_(self) -> Array:
        """The name of each coefficient, such as `age` or `region[north]`."""
        return self._shared.schema.coef_names()

    @property
    def classes_(self) -> Array:
        """The labels of a classifier, sorted."""
        if self._shared.classes is None:
            raise AttributeError("These models are no classifiers.")
        return self._shared.classes

    @threaded
    def predict(self, X: Table, groups: ArrayLike, offset: ArrayLike | None = None) -> Array:
        """What the estimator's `predict` gives for each row, under the model of that row's group.

        `groups` has a label for each row, or is one label for all of them.
        """
        if self._shared.classes is None:
            return self._shared.mean(*self._with_predictors(X, groups, offset))
        return self._shared.labels(*self._with_predictors(X, groups, offset), self.log_odds_threshold_)

    @threaded
    def predict_proba(self, X: Table, groups: ArrayLike, offset: ArrayLike | None = None) -> Array:
        """For a classifier, the probability of each class, in the order of `classes_`."""
        if self._shared.classes is None:
            raise ValueError("predict_proba needs a classifier. For these models, predict gives the mean.")
        return self._shared.probabilities(*self._with_predictors(X, groups, offset))

    def _with_predictors(self, X: Table, groups: ArrayLike, offset: ArrayLike | None) -> tuple[Design, Array]:
        refuse_other_order(X, groups=groups, offset=offset)
        design, schema, width = self._shared.design(X), self._shared.schema, self._shared.n_outputs
        codes, z = match_groups(groups, design.n_rows, self.groups_), np.empty((design.n_rows, width))
        coef = np.ascontiguousarray(schema.to_design(self.coef_), np.float64).reshape(-1, width, schema.width)
        intercept = np.ascontiguousarray(self.intercept_, np.float64).reshape(-1, width)
        kernel = partial(kernels.predict_by_group, design.matrix, codes, coef, intercept, z)
        for_rows(kernel, design.n_rows, width * design.row_cost())
        if not kernels.all_finite(z.ravel()):
            schema.refuse_non_finite(design)
            raise ValueError("The linear predictor overflows: X or the coefficients are too large.")
        z = z if width > 1 else z[:, 0]
        given = read_offset(offset, design.n_rows, width)
        return design, z if given is None else z + given

    def to_frame(self, backend: str = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" frame: group, status, n_rows, intercept, and each coefficient.

        With several outputs, a group has a row for each, which the column `output` names. In pandas, `group`
        is the index. A coefficient that has one of these names gets `coef:` before it.
        """
        width, classes = self._shared.n_outputs, self._shared.classes
        columns = {"group": self.groups_, "status": self.status_, "n_rows": self.n_rows_}
        columns = {name: np.repeat(values, width) for name, values in columns.items()}
        if width > 1:
            columns["output"] = np.tile(np.arange(width) if classes is None else classes, len(self.groups_))
        columns["intercept"] = self.intercept_.ravel()
        coefs = self.coef_.reshape(-1, self.coef_.shape[-1])
        for name, values in zip(self.coef_names_, coefs.T, strict=True):
            while name in columns:
                name = f"coef:{name}"
            columns[name] = values
        return make_frame(columns, backend, "group")

    def __repr__(self) -> str:
        counts = zip(*np.unique(self.status_, return_counts=True), strict=True)
        listed = ", ".join(f"{count:,} {status}" for status, count in counts)
        return f"<GroupModels of {len(self.groups_):,} groups: {listed}>"

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def _dump(self, state: dict[str, Any]) -> dict[str, Any]:
        return keys_of(state.pop("_shared"))

    def _restore(self, keys: dict[str, Any], state: dict[str, Any]) -> None:
        coef, intercept = np.zeros_like(state["coef_"][0]), np.zeros_like(state["intercept_"][0])
        self._shared = model_of(type(self).__name__, keys, coef, intercept)
