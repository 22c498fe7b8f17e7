"""Files and pickles of format 1, which held `vars(model)`, as documents of the present format."""

import sys
from dataclasses import fields
from importlib import import_module
from itertools import pairwise
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fastglm.design.schema import Categorical, Categories, Numeric, Schema, Term
from fastglm.families import Loss
from fastglm.families.margins import LOSSES, link_of
from fastglm.inference.covariance import Uncertainty
from fastglm.inference.fitted import Fitted
from fastglm.penalties import POSITIVE, ElasticNetPenalty, Lp
from fastglm.penalties.quadratic import Quadratic
from fastglm.persistence import values
from fastglm.persistence.records import build
from fastglm.solvers.sgd.state import Rule, State

# What pickles name, by module. A class that is no longer there resolves to the public one, or else to `Old`.
OLD_NAMES = {
    "design.columns": "Categories Columns Factor",
    "design.sequences": "Pairs Vocabulary",
    "estimators.bayesian": "BayesianRidge",
    "estimators.crf": "CRF Tagger",
    "estimators.cross_validated": "ElasticNetCV GLMCV LassoCV LogisticRegressionCV",
    "estimators.filters": "FilterState LMS NLMS RLS",
    "estimators.glm": "GLM GammaRegressor PoissonRegressor TweedieRegressor",
    "estimators.inference": "_read_new_rows",
    "estimators.lasso": "ElasticNet Lasso",
    "estimators.least_squares": "LinearRegression Ridge",
    "estimators.logistic": "LogisticRegression",
    "estimators.path": "RegularizationPath",
    "estimators.resampling": "BiasVariance",
    "estimators.ridge_cv": "RidgeCV",
    "estimators.sgd": "SGDClassifier SGDRegressor",
    "inference.fitted": "Fitted",
    "inference.intervals": "Uncertainty",
    "inference.summary": "Summary Term WaldTest",
    "penalties": "Lp Penalty",
    "solvers.digest": "Digest Solved",
    "solvers.online": "Rule State",
    "solvers.solve": "Task",
}
# The private classes that files name.
OLD_TAGS = {
    "CRFPairs", "CRFTagger", "Columns", "Digest", "Factor", "FilterState", "Loss", "Penalty", "SGDRule",
    "SGDState", "Solved", "Task",
}  # fmt: skip
OLD_CLOCK = [
    "rows", "next_tick", "n_centred", "tallied", "step", "intercept_rate", "breadth", "shrink", "threshold",
    "ridge", "threshold_lag", "ridge_lag", "mass", "intercept_mass", "nonzeros", "weight", "bend", "damping",
    "recent", "has_level", "null_loss",
]  # fmt: skip


class Old(SimpleNamespace):
    """The fields of an object whose class has gone. Those of a tuple were only a cache, and are dropped."""

    def __new__(cls, *items: Any, **named: Any) -> "Old":
        return super().__new__(cls)


def supply_old_names(public: dict[str, type]) -> None:
    for path, names in OLD_NAMES.items():
        try:
            module = import_module(name := f"fastglm.{path}")
        except ModuleNotFoundError:
            module = sys.modules[name] = ModuleType(name)
        for name in names.split():
            vars(module).setdefault(name, Old if name in OLD_TAGS else public.get(name, Old))


class Reader(values.Reader):
    def decode(self, node: Any) -> Any:
        if type(node) is dict:
            ((tag, content),) = node.items()
            if tag in OLD_TAGS:
                return Old(**self.decode_each(content))
            if tag == "Categories":
                return Categories(**self.decode_each(content))
            if tag in ("CRFVocabulary", "parameter"):  # a list of names; and a name that is no longer needed
                return self.decode(content)
        return super().decode(node)


def upgrade(kind: type, old: dict[str, Any], most: int = sys.maxsize) -> dict[str, Any]:
    """The document of an estimator's parameters and attributes. No count may be above `most`."""
    state = dict(old)
    parameters = {field.name: state.pop(field.name) for field in fields(kind) if field.name in state}
    keys = None
    if "_settings" in state:
        keys = _sgd(state, most)
    elif "_columns" in state:
        keys = _batch(state, parameters, most)
    elif "_tagger" in state:
        keys = _crf(state.pop("_tagger"))
    elif "_state" in state:
        keys = _fields(state.pop("_state"), "weights history record names")
    return {"parameters": parameters, "state": state, "model": keys}


def _fields(old: Any, names: str) -> dict[str, Any]:
    return {name: getattr(old, name) for name in names.split()}


def _schema(old: Any, most: int = sys.maxsize) -> Any:
    """It listed the factors with their positions. The other columns were numbers."""
    keys, start, options, terms = old.names or range(old.count), 0, old.categories, list[Term]()
    for own in old.factors:
        factor = Categorical(keys[own.position], own.levels, own.base, options.missing, options.unseen)
        terms, start = [*terms, Numeric(keys[start : own.position]), factor], own.position + 1
    terms = [term for term in (*terms, Numeric(keys[start:])) if term.inputs]
    schema = Schema(old.count, old.names, terms, options, getattr(old, "labels", None))
    return Schema.from_document(schema.document(), most)


def _penalty(old: Any) -> Any:
    penalty = ElasticNetPenalty(old.l1_ratio) if old.power == 1 else Lp(old.power)
    bounds = POSITIVE if old.positive else None
    fields = {"penalty": penalty, "bounds": bounds, "scales": None, "fixed": None}
    return build("Regularizer", _fields(old, "alpha factors") | fields)


def _batch(state: dict[str, Any], parameters: dict[str, Any], most: int) -> dict[str, Any]:
    """The old model did not note whether it had an offset, so its `score` goes on without one."""
    task, alphas = state.pop("_fitted_task"), np.ravel(state.get("alpha_", parameters.get("alpha", 0)))
    family = state.pop("family_", task.loss.family)
    optimum = {
        "total_weight": state.pop("_total_weight"),
        "converged": state["converged_"],
        "separating": state.pop("_separating"),
        "tol": parameters.get("tol") or 0.0,
        "class_weight": parameters.get("class_weight"),
        "alphas": alphas.tolist() if len(alphas) == task.n_targets > 1 else None,
        "estimates_shape": getattr(task.loss.family, "theta", 0) is None,
        "slope_root": None,
        "rank": None,
    }
    keys = {
        "columns": _schema(state.pop("_columns"), most),
        "family": family,
        "link": state.pop("link_", task.loss.link),
        "penalty": _penalty(task.penalty),
        "classes": state.pop("classes_", None),
        "absent": None,
        "fit_intercept": task.fit_intercept,
        "has_offset": False,
        "optimum": build("Optimum", optimum),
        "resume": _sums(state.pop("_seen", None)),
        "posterior": list(state.pop("_posterior", ())),
        "fold_fits": state.pop("_paths", None),
    }
    state.pop("_one_vs_rest", None)
    return keys


def _sums(old: Any) -> Any:
    if hasattr(old, "root"):
        return build("Sums", _fields(old, "n_rows weight mean root"))
    return old and build("Solved", _fields(old, "n_rows weight centre upper coef intercept"))


def _sgd(state: dict[str, Any], most: int) -> dict[str, Any]:
    old, _ = state.pop("_state"), state.pop("_settings")
    keys = {"columns": _schema(state.pop("_columns"), most), "classes": state.pop("classes_", None)}
    return keys | {"has_offset": False, "resume": build("SGDState", _sgd_state(old).document())}


def _sgd_state(old: Any) -> State:
    """The model that the old state served, and the steps that it had reached.

    A record was its centre, its scale, four statistics, then a gradient sum and a lag for each output.
    """
    code, link, shape = old.rule.loss
    loss, *_ = (
        name for name in LOSSES if LOSSES[name] in [(code, shape), (code, None)] and link_of(name) == link
    )
    kept = _fields(old.rule, "has_classes has_intercept adaptive l1 l2 eta0 power_t average_from")
    clock = SimpleNamespace(**dict(zip(OLD_CLOCK, old.totals[: len(OLD_CLOCK)].tolist(), strict=True)))
    last, lags = old.totals[len(OLD_CLOCK) :].reshape(2, -1)
    centres, scales = old.records[:, :2].T
    sums, sum_lags = np.split(old.records[:, 6:].T, 2)
    per_mass, per_row = (
        (1 / clock.mass, 1 / clock.intercept_mass) if clock.mass and clock.intercept_mass else (0, 0)
    )
    sums, threshold = sums - sum_lags * per_mass, clock.threshold - clock.threshold_lag * per_mass
    coef = (sums - sums.clip(-threshold, threshold)) / (scales + (clock.ridge - clock.ridge_lag * per_mass))
    coef *= clock.mass * per_row or clock.shrink
    if len(coef) != len(last) or (scales < 0).any():  # the kernels take a negative scale for a place
        raise ValueError("the parts of an SGDState do not fit together")

    state = State(Rule(loss, shape, half_life=np.inf, **kept), len(scales), len(last))
    state.set(rows=clock.rows, weight=clock.weight)
    if state.rule.adaptive:
        state.start_scales(np.where(scales == 1e100, 0, scales))  # which stood for a scale not known
        state.set(**_fields(clock, "tallied nonzeros breadth ridge threshold"))
        centred = np.flatnonzero(centres)
        counts, squares = old.records[centred, 2], old.records[centred, 4]
        state.start_head(centred, centres[centred], counts, squares)
        state.set(nonzeros=max(clock.nonzeros - counts.sum(), 0))
    state.set_weights(coef, last - lags * per_row - coef @ centres)
    state.set(averaged=clock.rows, mass=clock.intercept_mass, intercept_mass=clock.intercept_mass)
    return state


def _crf(tagger: Any) -> dict[str, Any]:
    names = tagger.vocabulary
    if isinstance(names, Old):  # a pickle has them in UTF-8, each filled up to whole words by bytes of 0xFF
        text, ends = names.text.tobytes(), np.flatnonzero(names.text.view(np.uint8)[7::8] == 0xFF)
        names = [text[a:b].rstrip(b"\xff").decode() for a, b in pairwise([0, *(8 * ends + 8).tolist()])]
    return _fields(tagger, "classes weights") | _fields(tagger.pairs, "starts labels") | {"attributes": names}


def _path(state: dict[str, Any]) -> dict[str, Any]:
    schema = _schema(state.pop("columns"))
    return state | {"schema": schema}


def _summary(state: dict[str, Any]) -> dict[str, Any]:
    for gone in "_read", "_terms", "std_error", "covariance", "column_tests":
        state.pop(gone, None)
    old, parts = state["_uncertainty"], "coef intercept fit_intercept centre precision_weights"
    loss, penalty = Loss(old.fitted.loss.family, old.fitted.loss.link), Quadratic(vars(old.fitted)["ridge"])
    fitted = Fitted(loss, quadratic=penalty, **_fields(old.fitted, parts))
    state |= {"_uncertainty": Uncertainty(fitted, old.root, old.null), "_has_all_terms": True}
    return state | {"_columns": _schema(state["_columns"])}


RESULTS = {"RegularizationPath": _path, "Summary": _summary}  # from an old pickle's state to the fields
