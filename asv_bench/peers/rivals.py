"""The peers' ways to reach an optimum. Each is a function of a tolerance. Absent libraries are left out."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import scipy.sparse as sp
import sklearn.linear_model as sk

os.environ.setdefault("OMP_PROC_BIND", "false")  # else importing adelie pins every later thread to one core
OPTIONAL = {}
for module in (
    "adelie",
    "celer",
    "fereg",
    "glum",
    "liblinear.liblinearutil",
    "sklearnex.linear_model",
    "superglm",
):
    with suppress(ImportError):
        OPTIONAL[module.partition(".")[0]] = import_module(module)

Rivals = Iterator[tuple[str, Callable]]


@dataclass
class Model:
    """An estimator that fastglm and scikit-learn share, and the objective that it minimises."""

    name: str
    y_kind: str
    options: dict
    power: float | None = 0  # Tweedie's; None for log loss

    def strengths(self, n_rows: int) -> tuple[float, float]:
        """`alpha` on the mean loss, and the L1 share of it."""
        alpha = self.options.get("alpha", 0) / (n_rows if self.name in ("Ridge", "LogisticRegression") else 1)
        return alpha, 1 if self.name == "Lasso" else self.options.get("l1_ratio", 0)


def solvers(model: Model, X, n_outputs: int) -> list[str | None]:
    """Those of scikit-learn's solvers that suit the table."""
    has_room = X.shape[1] * n_outputs <= 2000  # for a Hessian
    if model.name == "Ridge":
        return ["sparse_cg" if sp.issparse(X) else "cholesky", "lsqr"]
    if model.power == 0:
        return [None]
    if model.options.get("l1_ratio"):
        return ["newton-cd-gram" if has_room else "newton-cd"]
    for_classes = ["newton-cg"] + ["saga"] * sp.issparse(X) if model.power is None else []
    return ["newton-cholesky"] * has_room + for_classes + ["lbfgs"]


def fits(model: Model, X, y, n_outputs: int) -> Rivals:
    """The likeliest to win come first, since their times bound those of the others."""

    def fit(estimator, tol, **settings):
        # SAGA cannot be stopped, and on the large tables 100 of its epochs outlast the time limit.
        settings |= {"tol": tol, "max_iter": 100 if settings.get("solver") == "saga" else 1000}
        known = estimator.get_params()
        return estimator.set_params(**{k: v for k, v in settings.items() if v and k in known}).fit(X, y)

    suits_liblinear = sp.issparse(X) or X.shape[0] <= 2000  # it is slow on tall arrays, and cannot be stopped
    if model.power is None and n_outputs == 1 and suits_liblinear and "liblinear" in OPTIONAL:
        for name, flags in liblinear_solvers(model.options).items():
            yield f"LIBLINEAR {name}", partial(liblinear, flags, X, y)
    for solver in solvers(model, X, n_outputs):
        estimator = getattr(sk, model.name)(**model.options)
        yield f"scikit-learn {solver or ''}".strip(), partial(fit, estimator, solver=solver)
    if model.power == 0:
        for library in ["celer"] + ["sklearnex"] * (not sp.issparse(X)):
            if hasattr(OPTIONAL.get(library), model.name):
                yield library, partial(fit, getattr(OPTIONAL[library], model.name)(**model.options))
    elif "glum" in OPTIONAL and n_outputs == 1 and X.shape[1] <= 2000:
        glum, (alpha, l1_ratio) = OPTIONAL["glum"], model.strengths(len(y))
        family = "binomial" if model.power is None else glum.TweedieDistribution(model.power)
        estimator = partial(glum.GeneralizedLinearRegressor, family=family, alpha=alpha, l1_ratio=l1_ratio)
        fit_intercept = model.options.get("fit_intercept", True)
        yield "glum", lambda tol: estimator(gradient_tol=tol, fit_intercept=fit_intercept).fit(X, y)


def liblinear_solvers(options: dict) -> dict[str, str]:
    """Their flags. -R leaves the intercept unpenalised, which the dual solver cannot do."""
    has_intercept = options.get("fit_intercept", True)
    codes = {"L1": 6} if options.get("l1_ratio") else ({} if has_intercept else {"dual": 7}) | {"primal": 0}
    shared = f"-c {1 / options['alpha']}" + " -B 1 -R" * has_intercept
    return {name: f"-s {code} {shared}" for name, code in codes.items()}


def liblinear(flags: str, X, y, tol: float) -> SimpleNamespace:
    library, rows = OPTIONAL["liblinear"], sp.csr_matrix(X, dtype=float)
    fitted = library.train(y.astype(float), rows, f"{flags} -e {tol} -q")
    coef, intercept = fitted.get_decfun(fitted.get_labels().index(1))
    return SimpleNamespace(coef_=np.array([coef]), intercept_=intercept)


def lasso_paths(X, y, alphas) -> Rivals:
    """Paths with no intercept, as a row of coefficients for each penalty."""

    def adelie(tol):
        library, target = OPTIONAL["adelie"], y.astype(X.dtype if hasattr(X, "dtype") else float)
        matrix = library.matrix.sparse(X.tocsc()) if sp.issparse(X) else np.asfortranarray(X)
        settings = {"intercept": False, "early_exit": False, "progress_bar": False, "tol": tol * 1e-4}
        return library.grpnet(matrix, library.glm.gaussian(target), lmda_path=alphas, **settings).betas

    yield "scikit-learn", lambda tol: sk.lasso_path(X, y, alphas=alphas, tol=tol)[1].T
    if "adelie" in OPTIONAL:
        yield "adelie", adelie
