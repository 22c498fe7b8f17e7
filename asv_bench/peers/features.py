"""The jobs of the grid that go beyond one fit of a matrix: terms, constraints, streams and many models."""

from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
import sklearn.linear_model as sk
import statsmodels.api as sm
from scipy.optimize import lsq_linear
from scipy.special import expit
from sklearn.metrics import log_loss, mean_poisson_deviance

import fastglm as fg

from .jobs import DEPTH, Contest, as_float64, to_the_optimum
from .rivals import OPTIONAL
from .tables import Table

N_TARGETS, GROUP_ROWS, HASH_BITS = 200, 100, 20


def with_factors(table: Table, *counts: int) -> pd.DataFrame:
    """The first three columns, and a factor with each count of levels."""
    rng, frame = np.random.default_rng(3), pd.DataFrame(as_float64(table.X)[:, :3]).add_prefix("x")
    codes = (rng.integers(count, size=table.n_rows) for count in counts)
    return frame.assign(**{f"f{k}": pd.Categorical(own) for k, own in enumerate(codes)})


def many_targets(name: str, table: Table, **options) -> Contest:
    X, Y = table.X, np.random.default_rng(3).normal(table.y("real")[:, None], size=(table.n_rows, N_TARGETS))
    if name == "RidgeCV":
        ours, theirs = (partial(library.RidgeCV(**options).fit, X, Y) for library in (fg, sk))
        return Contest(ours, {"scikit-learn": [theirs]})
    alpha = table.largest_alpha * DEPTH

    def objective(model):
        errors = as_float64(X) @ model.coef_.T + model.intercept_ - Y
        return np.mean(errors**2) / 2 + alpha * abs(model.coef_).sum() / N_TARGETS

    peers = [("scikit-learn", lambda tol: sk.Lasso(alpha, precompute=True, tol=tol).fit(X, Y))]
    return to_the_optimum(partial(fg.Lasso(alpha).fit, X, Y), iter(peers), objective)


def groups(table: Table) -> Contest:
    """A logistic regression with alpha=1 for each run of rows. The peer is Newton's method in NumPy."""
    X, y, n_groups = table.X, table.y("class"), table.n_rows // GROUP_ROWS
    A = np.c_[as_float64(X), np.ones(len(y))].reshape(n_groups, GROUP_ROWS, -1)
    ridge, labels = np.diag([1.0] * table.n_columns + [0]), np.arange(len(y)) // GROUP_ROWS

    def ours():
        found = fg.fit_groups(fg.LogisticRegression(), X, y, labels)
        return np.c_[found.coef_, found.intercept_][..., None]

    def stacked(tol):
        w, step = np.zeros((n_groups, len(ridge), 1)), np.inf
        while np.mean(np.square(step)) > tol:
            p = expit(A @ w)
            gradient = A.mT @ (p - y.reshape(p.shape)) + ridge @ w
            w -= (step := np.linalg.solve(A.mT @ (A * p * (1 - p)) + ridge, gradient))
        return w

    def objective(w):
        return log_loss(y, expit(A @ w).ravel(), normalize=False) + np.sum(w * (ridge @ w)) / 2

    return to_the_optimum(ours, iter([("stacked NumPy", stacked)]), objective)


def bounds(table: Table) -> Contest:
    """Least squares with no intercept, and bounds that hold a fifth of the coefficients."""
    X, y = table.X, table.y("real")
    limit = np.quantile(abs(fg.GLM(fit_intercept=False).fit(X, y).coef_), 0.8)
    high = np.full(table.n_columns, limit)

    def glum(tol):
        options = {"lower_bounds": -high, "upper_bounds": high, "fit_intercept": False, "gradient_tol": tol}
        return OPTIONAL["glum"].GeneralizedLinearRegressor(alpha=0, **options).fit(X, y).coef_

    peers = [("SciPy", lambda tol: lsq_linear(as_float64(X), y, (-limit, limit), tol=tol).x)]
    return to_the_optimum(
        lambda: fg.GLM(bounds=(-limit, limit), fit_intercept=False).fit(X, y).coef_,
        iter(peers + [("glum", glum)] * ("glum" in OPTIONAL)),
        lambda coef: np.mean((as_float64(X) @ coef.clip(-limit, limit) - y) ** 2),
    )


def group_lasso(table: Table, size: int = 5) -> Contest:
    X, y, labels = table.X, table.y("real"), np.arange(table.n_columns) // size
    alphas, adelie = table.largest_alpha * np.geomspace(1, DEPTH, 50), OPTIONAL["adelie"]

    def ours():
        options = {"penalty": fg.GroupLasso(labels), "alphas": alphas, "fit_intercept": False}
        return fg.regularization_path(X, y, **options).coefs

    def peer(tol):
        options = {"intercept": False, "early_exit": False, "progress_bar": False, "tol": tol * 1e-4}
        starts, matrix = np.arange(0, len(labels), size), np.asfortranarray(as_float64(X))
        return adelie.grpnet(matrix, adelie.glm.gaussian(y), groups=starts, lmda_path=alphas, **options).betas

    def objective(coefs):
        coefs = coefs.toarray() if sp.issparse(coefs) else coefs
        norms = np.sqrt(np.bincount(labels) * (coefs**2 @ np.eye(labels[-1] + 1)[labels])).sum(axis=1)
        return np.sum(np.mean((as_float64(X) @ coefs.T - y[:, None]) ** 2, axis=0) / 2 + alphas * norms)

    return to_the_optimum(ours, iter([("adelie", peer)]), objective)


def formula(table: Table) -> Contest:
    frame, y, text = with_factors(table, 10, 4), table.y("count"), "bs(x0, df=6) + x1 * x2 + f0 * f1"
    glum = partial(
        OPTIONAL["glum"].GeneralizedLinearRegressor, family="poisson", formula=text, drop_first=True
    )
    return to_the_optimum(
        partial(fg.GLM("poisson", formula=text).fit, frame, y),
        iter([("glum", lambda tol: glum(gradient_tol=tol).fit(frame, y))]),
        lambda model: mean_poisson_deviance(y, model.predict(frame)),
    )


def smooths(table: Table) -> Contest:
    """The bases differ, so the objectives are not compared."""
    frame, y, library = with_factors(table), table.y("count"), OPTIONAL["superglm"]

    def peer():
        splines = {name: library.Spline(kind="cr", k=10) for name in frame}
        return library.SuperGLM(family="poisson", discrete=True, features=splines).fit_reml(frame, y) or True

    ours = fg.GLM("poisson", formula=" + ".join(f"s({name}, k=10)" for name in frame))
    return Contest(partial(ours.fit, frame, y), {"superglm": [peer]})


def absorbed(table: Table) -> Contest:
    """The slopes and their errors, beside two factors of many levels."""
    frame = with_factors(table, table.n_rows // 10, table.n_rows // 100).assign(y=table.y("real"))
    text, coded = "y ~ x0 + x1 + x2 | f0 + f1", frame.astype({"f0": int, "f1": int})
    peer = {"fereg": [lambda: OPTIONAL["fereg"].feols(text, coded, vcov="iid").se()]}
    return Contest(lambda: fg.GLM(formula=text).fit(frame).summary(frame), peer)


def marginal_effects(table: Table) -> Contest:
    X, y = table.X, table.y("class")
    ours, theirs = fg.GLM("binomial").fit(X, y), sm.Logit(y, sm.add_constant(as_float64(X))).fit(disp=False)
    return Contest(partial(ours.marginal_effects, X, y), {"statsmodels": [theirs.get_margeff]})


def hashed_stream(table: Table) -> Contest:
    """One pass over eight columns of strings, with their hashing."""
    frame, y = with_factors(table, *[table.n_rows] * 8).iloc[:, 3:].astype(str), table.y("class")

    def peer():
        hashes = [pd.util.hash_pandas_object(frame[name], index=False) + k for k, name in enumerate(frame)]
        indices = (np.column_stack(hashes) % 2**HASH_BITS).astype(np.int32).ravel()
        starts = np.arange(0, len(indices) + 1, len(hashes), dtype=np.int32)
        X = sp.csr_array((np.ones(len(indices)), indices, starts), (len(y), 2**HASH_BITS))
        return sk.SGDClassifier("log_loss").partial_fit(X, y, [0, 1])

    def ours():
        return fg.SGDClassifier(categories=fg.Categories(hash_bits=HASH_BITS)).partial_fit(frame, y, [0, 1])

    return Contest(ours, {"pandas and scikit-learn": [peer]})


def plain(*peers: str, least_rows: int = 2000):
    """Dense tables of up to 50 columns and 100,000 rows, if these peers are installed."""

    def suits(table: Table) -> bool:
        is_plain = (
            not table.is_sparse and table.kind not in ("rare events", "sorted") and table.n_columns <= 50
        )
        return is_plain and least_rows <= table.n_rows <= 100_000 and set(peers) <= OPTIONAL.keys()

    return suits


def one_storage(*peers: str):
    """For jobs that make a frame of their own."""
    return lambda table: plain(*peers)(table) and not table.kind


FEATURE_JOBS = {
    "many lassos": (partial(many_targets, "Lasso"), plain(least_rows=100)),
    "many ridges": (partial(many_targets, "RidgeCV", alpha_per_target=True), plain(least_rows=100)),
    "groups": (groups, plain()),
    "bounds": (bounds, plain(least_rows=100)),
    "group lasso": (group_lasso, plain("adelie")),
    "marginal effects": (marginal_effects, one_storage()),
    "formula": (formula, one_storage("glum")),
    "smooths": (smooths, one_storage("superglm")),
    "absorbed": (absorbed, one_storage("fereg")),
    "hashed stream": (hashed_stream, one_storage()),
}
