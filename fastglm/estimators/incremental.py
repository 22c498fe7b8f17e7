"""Exact least squares from one chunk of rows at a time."""

from typing import Any, Self

from numpy.typing import ArrayLike

from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows, counted_rows
from fastglm.design.schema import Schema
from fastglm.design.schema.recoding import recoding
from fastglm.estimators.batch import BatchModel
from fastglm.estimators.training import Targets
from fastglm.inputs.tables import NamingBadValues, match_schema, open_table, read_recipe
from fastglm.inputs.targets import read_offset, read_weights
from fastglm.solvers.dispatch import Task
from fastglm.solvers.least_squares.incremental import MOST_COLUMNS, Solved, SufficientStats
from fastglm.solvers.problem import Fit

MOST_KEPT_BY_FIT = 1024  # columns, whose factor adds 8 MB to the model


def is_kept(fit: Fit) -> bool:
    """Whether the model keeps a digest of the rows of this fit."""
    return fit.upper is not None and len(fit.coef) <= MOST_KEPT_BY_FIT


class IncrementalModel(BatchModel):
    """A least-squares model that keeps a digest of the rows that it has seen."""

    _seen: SufficientStats | Solved | None

    def _leftovers(self, fit: Fit, rows: Rows) -> dict[str, Any]:
        return {"_seen": Solved.of(fit, rows.n_rows, rows.total_weight()) if is_kept(fit) else None}

    @threaded
    def partial_fit(
        self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Self:
        """Add rows, and move to the exact optimum of all the rows so far. If this raises, nothing changes.

        It goes on from an earlier `fit` too. Levels may first appear in any chunk. Each call solves for all
        the coefficients, so large chunks are quicker. The parameters are those of `fit`.
        """
        table = open_table(X)
        n_rows = table.n_rows
        weights = read_weights(sample_weight, n_rows)
        targets = self._read_targets(y, n_rows, weights)
        task = self._task(targets, 1.0)
        offset = read_offset(offset, n_rows, task.n_targets)
        counted = counted_rows(weights)
        columns, digest = self._so_far(table, counted, task)
        design = match_schema(table, columns, type(self).__name__, counted)
        block = Observations(design, targets.y, weights, offset)
        if not block.total_weight():
            return self
        ridge = self._weakest_ridge(self._with_factors(task, columns))
        with NamingBadValues(columns, block):
            digest = digest.including(block, ridge)
        self._fit_rows(
            digest.pseudo_rows(targets.y.shape[1:]), task, Targets(targets.y, None), columns, is_partial=True
        )
        self._seen = digest
        return self

    def _so_far(self, table: Any, counted: Array | None, task: Task) -> tuple[Schema, SufficientStats]:
        """The columns, with any new levels of this chunk, and the digest of the earlier rows in them."""
        recipe, is_fitted = read_recipe(self.categories), self.__sklearn_is_fitted__()
        draft = recipe.learn(table, counted)
        if is_fitted:
            if isinstance(table, Design):
                match_schema(table, self._columns, type(self).__name__)
            draft = self._columns.merge(draft)
        columns = recipe.schema(draft, task.bases)
        if (width := columns.width) > MOST_COLUMNS:
            raise ValueError(
                f"partial_fit takes at most {MOST_COLUMNS:,} columns and levels, not {width:,}. "
                "Use fit_batches or SGDRegressor."
            )
        if not is_fitted:
            return columns, SufficientStats.empty(width + task.n_targets)
        digest = self._digest(task)
        if columns != self._columns:
            digest = digest.recoded(*recoding(self._columns, columns, task.n_targets))
        return columns, digest

    def _digest(self, task: Task) -> SufficientStats:
        before, seen = self._fitted_task, self._seen
        if seen is None:
            raise ValueError(
                "partial_fit cannot go on from this fit, which kept no sums. A fit keeps them if it solves "
                f"directly, with one alpha, for at most {MOST_KEPT_BY_FIT:,} columns and more rows. "
                "Give all the rows to partial_fit on a new model."
            )
        if before.n_targets != task.n_targets:
            raise ValueError(f"y has {task.n_targets} targets, but the earlier rows had {before.n_targets}.")
        if before.fit_intercept != task.fit_intercept:
            raise ValueError(
                "fit_intercept has changed since the earlier rows. Start again with a new model."
            )
        digest = seen if isinstance(seen, SufficientStats) else seen.digest(before.penalty.ridge)
        if len(digest.mean) != self._columns.width + task.n_targets:
            raise ValueError("The sums that partial_fit has kept do not fit the columns.")
        return digest
