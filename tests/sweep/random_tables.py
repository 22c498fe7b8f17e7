"""Generated tables of many shapes, each with a few of the traits that make real ones hard."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.special import expit

from sweep.cases import LOSSES, Case, log_uniform, pick, take


class Shape(NamedTuple):
    frequency: float
    rows: tuple[int, int]
    columns: tuple[int, int]
    levels: tuple[int, int] | None = None  # of a factor
    nonzeros: int | None = None  # in a row of a sparse matrix
    is_linked: bool = False  # whether each factor but the first nearly follows the one before


SHAPES = {
    "tiny": Shape(4, (20, 300), (1, 10)),
    "medium": Shape(5, (500, 20_000), (3, 60)),
    "tall": Shape(1.5, (40_000, 300_000), (2, 16)),
    "square": Shape(1, (400, 3000), (100, 500)),
    "wide": Shape(1, (30, 200), (300, 3000)),
    "levels": Shape(1.5, (2000, 40_000), (2, 6), levels=(20, 1200)),
    "many_levels": Shape(0.4, (15_000, 60_000), (2, 6), levels=(2500, 9000)),
    "panel": Shape(0.4, (6000, 20_000), (2, 6), levels=(800, 3000), is_linked=True),
    "sparse": Shape(0.8, (3000, 30_000), (100, 1400), nonzeros=10),
    "text": Shape(0.8, (300, 3000), (5000, 40_000), nonzeros=60),
}
TRAITS = [
    *("rare_dummies", "heavy_tails", "far_rows", "collinear", "correlated", "units", "large_means"),  # of X
    *("strong", "rare_class", "y_outliers", "y_units"),  # of y
    *("sorted", "weights", "zero_weights", "offset"),
]
STORAGES = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "float32": np.float32,
    "csr": sp.csr_array,
    "csc": sp.csc_array,
    "frame": lambda X: pd.DataFrame(X).add_prefix("x"),
}


def draw(seed, index, shapes=SHAPES):
    rng = np.random.default_rng([seed, index])
    loss, name = pick(rng, LOSSES), pick(rng, {name: SHAPES[name].frequency for name in shapes})
    shape, traits = SHAPES[name], sorted(map(str, rng.choice(TRAITS, rng.integers(5), replace=False)))
    n, p = int(log_uniform(rng, *shape.rows)), int(log_uniform(rng, *shape.columns))
    most_classes = 12 if name in ("tiny", "medium") else 6
    width = int(log_uniform(rng, 3, most_classes)) if loss.family == "softmax" else 1

    X, tame = _sparse(rng, n, p, shape.nonzeros, traits) if shape.nonzeros else _dense(rng, n, p, traits)
    z = tame @ (rng.standard_normal((p, width)) * (rng.random((p, 1)) < max(3 / p, rng.random())))
    z = (z - z.mean(axis=0)) / (z.std() or 1) * (4 if "strong" in traits else rng.uniform(0.2, 1.5))
    storage = pick(rng, ["csr", "csc"] if shape.nonzeros else ["frame"] if shape.levels else list(STORAGES))
    table, sort_keys = STORAGES[storage](X), [z[:, 0]]
    for k in range(pick(rng, [2, 2, 3] if shape.is_linked else [1, 1, 2]) if shape.levels else 0):
        n_levels = int(log_uniform(rng, *shape.levels))
        codes = _following(rng, n_levels, sort_keys[-1]) if k and shape.is_linked else _zipf(rng, n_levels, n)
        table[f"factor{k}"] = pd.Categorical(codes)
        z = z + 0.5 * rng.standard_normal((codes.max() + 1, width))[codes]
        sort_keys.append(codes)

    offset = None
    if "offset" in traits and width == 1 and _takes_any_offset(loss):
        offset = rng.standard_normal(n) * pick(rng, [0.5, 3])
        z = z + offset[:, None] * pick(rng, [1, 1, 0])
        offset += pick(rng, [0, 0, 12, -12])
    y = _targets(rng, loss, z, traits)
    weights = _weights(rng, y if width > 1 else y > 0, traits, may_be_zero=not shape.levels)
    if "sorted" in traits:
        order = np.argsort(pick(rng, [y, *sort_keys]), kind="stable")
        table, y, weights, offset = (take(part, order) for part in (table, y, weights, offset))
    return Case(loss, table, y, weights, offset, tags={"size": name, "storage": storage, "traits": traits})


def _takes_any_offset(loss):
    if loss.link == "log":
        return loss.shape > 0
    return loss.family == "huber" or loss.link not in ("identity", "inverse")


def _zipf(rng, n_values, size):
    odds = 1 / np.arange(1.0, n_values + 1) ** rng.uniform(0.5, 1.2)
    return rng.choice(n_values, size, p=odds / odds.sum())


def _following(rng, n_levels, codes):
    """Levels that these codes decide but for a few short moves: weakly connected, often with islands."""
    moves = (rng.random(len(codes)) < log_uniform(rng, 0.01, 0.5)) * rng.integers(-3, 4, len(codes))
    return (rng.integers(n_levels, size=codes.max() + 1)[codes] + moves) % n_levels


def _sparse(rng, n, p, nonzeros, traits):
    """X, and a tame version of it from which y is drawn."""
    count = int(n * log_uniform(rng, nonzeros / 3, nonzeros * 2))
    rows = _zipf(rng, n, count) if "far_rows" in traits else rng.integers(n, size=count)
    values = rng.lognormal(0, 2, count) if "heavy_tails" in traits else np.ones(count)
    X = sp.csr_array((values, (rows, _zipf(rng, p, count))), shape=(n, p))
    if "collinear" in traits:  # repeated documents
        X = X[rng.integers(n, size=n)]
    return X * log_uniform(rng, 1e-2, 1e2, p) if "units" in traits else X, X.log1p()


def _dense(rng, n, p, traits):
    X = rng.standard_normal((n, p))
    if "correlated" in traits:
        own = log_uniform(rng, 0.02, 0.5)
        X = own * X + (1 - own) * rng.standard_normal((n, 1))
    if "rare_dummies" in traits:
        for j in rng.choice(p, 1 + min(p // 4, 10), replace=False):
            X[:, j] = np.isin(np.arange(n), rng.integers(n, size=int(log_uniform(rng, 2, 60))))
    tame = X.copy()
    if "heavy_tails" in traits:
        for j in rng.choice(p, 1 + p // 3, replace=False):
            X[:, j] = np.expm1(X[:, j] * rng.uniform(1, 3)) if rng.random() < 0.7 else X[:, j] / rng.random(n)
    if "far_rows" in traits:
        for _ in range(rng.integers(1, 4)):
            rows = rng.integers(n, size=rng.integers(1, 4))
            X[rows, rng.integers(p)] = pick(rng, [99, -999, 99_999, 9_999_999])
    if "collinear" in traits and p > 2:
        X[:, -1] = X[:, 0] - X[:, 1] + pick(rng, [0, 1e-2, 1e-4, 1e-6]) * rng.standard_normal(n)
    if "large_means" in traits:
        X += (rng.random(p) < 0.4) * log_uniform(rng, 10, 1e5, p)
    return X * log_uniform(rng, 1e-4, 1e6, p) if "units" in traits else X, tame


def _targets(rng, loss, z, traits):
    n, width = z.shape
    rarity = np.log(max(12 / n, 3e-4)) * ("rare_class" in traits)
    if loss.family == "softmax":
        y = np.argmax(z + rarity * (np.arange(width) > 1) + rng.gumbel(size=z.shape), axis=1)
        y[rng.choice(n, width, replace=False)] = np.arange(width)
        return y
    z = z[:, 0].clip(-12, 12)
    if loss.family == "binomial":
        y = 1.0 * (rng.random(n) < expit(z + rarity - (loss.link == "log")))
        y[rng.choice(n, 2, replace=False)] = 0, 1
        return y
    mean = np.exp(z) if loss.link == "log" else np.logaddexp(0, z + 2)
    if loss.family == "huber" or loss.is_gaussian:
        y = (z if loss.link == "identity" else mean) + rng.standard_t(3, n) * log_uniform(rng, 0.01, 1)
    elif loss.family == "negative binomial":
        y = 1.0 * rng.poisson(mean * np.exp(rarity) * rng.gamma(2, 0.5, n))
    elif loss.shape == 1:
        y = 1.0 * rng.poisson(mean * np.exp(rarity))
    elif loss.shape < 2:
        y = rng.gamma(rng.poisson(np.sqrt(mean * np.exp(rarity))), np.sqrt(mean))
    else:
        y = rng.gamma(k := log_uniform(rng, 0.7, 20), mean / k)
    y[rng.integers(n)] += 1
    if "y_outliers" in traits:
        y[rng.integers(n, size=3)] = np.ceil(abs(y).mean() * log_uniform(rng, 10, 1e4, 3))
    has_units = "y_units" in traits and loss.family != "negative binomial"
    return y * log_uniform(rng, 1e-4, 1e6) if has_units else y


def _weights(rng, outcomes, traits, may_be_zero):
    if "weights" not in traits and "zero_weights" not in traits:
        return None
    weights = rng.lognormal(0, pick(rng, [1, 2.5, 4]) * ("weights" in traits), len(outcomes))
    is_dropped = (rng.random(len(outcomes)) < 0.3) & ("zero_weights" in traits) & may_be_zero
    is_dropped[np.unique(outcomes, return_index=True)[1]] = False
    return np.where(is_dropped, 0, weights)
