"""What the estimators that choose their penalty by cross-validation share."""

from dataclasses import KW_ONLY, fields, replace
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin
from sklearn.utils.metadata_routing import get_routing_for_object

from fastglm._threads import threaded
from fastglm._typing import Array, Table
from fastglm.design.schema.frames import as_array
from fastglm.estimators.base import parameters
from fastglm.estimators.batch import BatchModel
from fastglm.fitting.path import path_solver, read_grid
from fastglm.fitting.spec import Spec, read_amounts
from fastglm.fitting.steps import Result, opened, solve
from fastglm.inputs.batch import refuse_other_order
from fastglm.inputs.checks import check_choice
from fastglm.inputs.tables import NamingBadValues, is_dask
from fastglm.inputs.targets import Numbers
from fastglm.inputs.training import Training
from fastglm.model import FittedModel
from fastglm.selection.folds import make_splits
from fastglm.selection.scoring import Scoring
from fastglm.selection.search import Trials, cross_validate
from fastglm.solvers.path import PathSolver

Found = tuple[Result, dict[str, Any]]  # the final fit, and the attributes of the search


@parameters
class CrossValidated(BatchModel):
    """Fits a plain estimator on folds, with each of `_ratios` and each alpha of its `_grid`."""

    _: KW_ONLY
    cv: Any = None
    scoring: Any = None
    rule: str = "best"

    _plain_type: ClassVar[type[BatchModel]]
    _default_scoring: ClassVar[str]
    _keeps_fits: ClassVar[bool] = False
    _shuffles: ClassVar[bool] = False  # the folds of a `cv` that is a count

    def _ratios(self) -> Array:
        name = "l1_ratios" if hasattr(self, "l1_ratios") else "l1_ratio"
        if (ratios := read_amounts(name, getattr(self, name))).max() > 1:
            raise ValueError(f"{name} must lie between 0 and 1, not at {ratios.max():g}.")
        return ratios

    def _grid(self, solver: PathSolver) -> Array:
        """The alphas to try. `solver` has all the rows, at one l1_ratio."""
        return np.sort(read_grid(self.alphas, self.eps, solver))[::-1]

    def _report(self, trials: Trials) -> dict[str, Any]:
        """The attributes of the search that are this estimator's own."""
        return {"alphas_": trials.alphas if len(trials.alphas) > 1 else trials.alphas[0]}

    def _plain(self, l1_ratio: float = 0.0) -> BatchModel:
        """The plain estimator, with the parameters that it shares with this one."""
        given: dict[str, Any] = vars(self) | {"alpha": 1.0, "l1_ratio": l1_ratio, "verbose": False}
        names = [field.name for field in fields(self._plain_type) if field.init]
        return self._plain_type(**{name: given[name] for name in names if name in given})

    def _spec_at(self, l1_ratio: float) -> Spec:
        spec = self._plain(l1_ratio)._spec()
        if isinstance(y := spec.reading.y, Numbers):
            y = Numbers(y.family, several=isinstance(self, MultiOutputMixin))
        return replace(spec, reading=spec.reading._replace(name=type(self).__name__, y=y))

    def _spec(self) -> Spec:
        check_choice("rule", self.rule, ("best", "1se"))
        return self._spec_at(self._ratios()[0])

    def _publish(self, result: Result) -> dict[str, Any]:
        return self._plain()._publish(result)

    def _scoring(self) -> Any:
        return self._default_scoring if self.scoring is None else self.scoring

    def _shown(self, model: FittedModel) -> BatchModel:
        """An estimator for a scorer to ask."""
        plain = self._plain(self._ratios()[0])
        plain._fitted = model
        return plain

    @threaded
    def fit(
        self,
        X: Table,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Choose the penalty, and fit all the rows with it. If this raises, the model is as it was.

        Parameters
        ----------
        X, y, sample_weight, offset
            As in `GLM.fit`. The weights and the offset apply to the scores too.
        groups : array of shape (n_samples,), optional
            For a splitter that keeps groups together, such as `GroupKFold`.
        """
        if is_dask(X):
            self.fit_batches()
        refuse_other_order(X, groups=groups)
        groups = None if groups is None else as_array(groups)
        data = X, y, sample_weight, offset
        with opened(spec := self._spec(), data) as training, NamingBadValues(training.schema, training.rows):
            result, found = self._search(training, spec, X, groups)
        return self._adopt(result, **found)

    def fit_batches(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not available: folds need X in memory."""
        raise ValueError(
            f"{type(self).__name__} needs X in memory. For batches or Dask, fit one alpha at a time."
        )

    def get_metadata_routing(self) -> Any:
        """What scikit-learn may route here. `fit` asks for `groups` if its splitter does."""
        request = super().get_metadata_routing()
        if request.fit.requests.get("groups") is None:
            wanted = get_routing_for_object(self.cv).split.requests.get("groups", False)
            request.fit.add_request(param="groups", alias=wanted)
        return request

    def _search(self, training: Training, spec: Spec, X: Table, groups: Any) -> Found:
        """`spec` is that of the first ratio."""
        ratios = self._ratios()
        specs = [spec, *map(self._spec_at, ratios[1:])]
        splits = make_splits(self.cv, training, X, groups, self._shuffles)
        scoring = Scoring(self._scoring(), self._shown, X, training, specs[0])
        alphas = np.array([self._grid(path_solver(training, own)) for own in specs])
        trials = Trials(len(splits), specs, alphas, self._keeps_fits)
        cross_validate(trials, splits, scoring, bool(self.verbose))
        ratio, k = trials.choose(self.rule)
        alpha = float(alphas[ratio, k])
        found = {"alpha_": alpha, "l1_ratio_": float(ratios[ratio]), "scores_": trials.scores}
        found |= {"best_score_": trials.usable_scores[:, ratio, k].mean()} | self._report(trials)
        return self._refit(training, specs[ratio].times(alpha), trials), found

    def _refit(self, training: Training, spec: Spec, trials: Trials) -> Result:
        return solve(training, spec, self._last_fit())
