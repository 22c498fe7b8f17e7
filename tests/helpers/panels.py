"""Tables with factors of many levels, and the same fits with every dummy written out."""

import itertools

import numpy as np
import pandas as pd


def workers_and_firms(rng, n_workers, n_firms, years=4, n_islands=1):
    """Workers who seldom move, and then to a nearby firm of their own island. Also a predictor for y."""
    size = n_firms // n_islands
    moves = (rng.random((n_workers, years)) < 0.4) * rng.integers(-2, 3, (n_workers, years))
    home = np.arange(n_workers)[:, None] % (size * n_islands)
    firm = home // size * size + (home + moves.cumsum(axis=1)) % size
    codes = {"worker": np.repeat(np.arange(n_workers), years), "firm": firm.ravel()}
    codes["year"] = np.tile(np.arange(years), n_workers)
    effect = sum(0.2 * rng.standard_normal(own.max() + 1)[own] for own in codes.values())
    x = rng.standard_normal((len(effect), 2)) + effect[:, None]
    frame = pd.DataFrame(
        {"a": x[:, 0], "b": x[:, 1]} | {name: pd.Categorical(own) for name, own in codes.items()}
    )
    return frame, x @ [0.3, -0.2] + effect


def dummies(frame, drop_first=True):
    """The dense matrix of a frame whose numbers come first."""
    return pd.get_dummies(frame, drop_first=drop_first).to_numpy(float)


def in_batches(X, y, *others):
    """Uneven batches, for `fit_batches`."""
    cuts = np.array([0, 0.1, 0.15, 0.6, 1]) * len(y)
    spans = [slice(int(a), int(b)) for a, b in itertools.pairwise(cuts)]
    return lambda: [tuple(part[span] for part in (X, y, *others)) for span in spans]
