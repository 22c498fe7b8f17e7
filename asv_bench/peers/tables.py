"""The tables of the grid: a range of shapes, and one shape in each storage and with each difficulty."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfTransformer


@dataclass
class Table:
    n_rows: int = 100_000
    n_columns: int = 50
    kind: str = ""
    n_classes: int = 2
    threads: int | None = None
    targets: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def name(self) -> str:
        notes = [
            self.kind,
            f"{self.n_classes} classes" * (self.n_classes > 2),
            "one thread" * (self.threads == 1),
        ]
        return ", ".join([f"{self.n_rows:,} x {self.n_columns:,}", *filter(None, notes)])

    @property
    def is_sparse(self) -> bool:
        return self.kind in ("CSR", "CSC", "text")

    @property
    def n_outputs(self) -> int:
        return self.n_classes if self.n_classes > 2 else 1

    @cached_property
    def largest_alpha(self) -> float:
        """The lasso penalty that just keeps every coefficient at zero."""
        y = self.y("real")
        return abs((y - y.mean()) @ (self.X if self.is_sparse else np.asarray(self.X))).max() / len(y)

    @cached_property
    def _drawn(self):
        """X in standard units, with correlation 0.6 between dense neighbours, and standardised signals."""
        rng, n, p = np.random.default_rng(0), self.n_rows, self.n_columns
        if self.kind == "text":
            X = documents(rng, n, p)
        elif self.is_sparse:
            count = min(p // 5, 40)
            columns = (p * rng.random(n * count) ** 3).astype(np.int32)  # some columns are far commoner
            X = sp.csr_matrix((rng.standard_normal(n * count), columns, np.arange(n + 1) * count), (n, p))
            X.sum_duplicates()
        else:
            X = rng.standard_normal((p, n))
            for j in range(1, p):
                X[j] = 0.6 * X[j - 1] + 0.8 * X[j]
            X = np.ascontiguousarray(X.T)
        weights = rng.standard_normal((min(p, 3000 if self.kind == "text" else 30), self.n_classes))
        signals = X[:, : len(weights)] @ weights
        signals /= signals.std(axis=0)
        order = np.argsort(signals[:, 0]) if self.kind == "sorted" else slice(None)
        return X[order], signals[order]

    @cached_property
    def X(self):
        X, rng = self._drawn[0], np.random.default_rng(1)
        match self.kind:
            case "float32":
                return X.astype(np.float32)
            case "by columns":
                return np.asfortranarray(X)
            case "CSC":
                return X.tocsc()
            case "frame":
                return pd.DataFrame({f"x{j}": column for j, column in enumerate(X.T)})
            case "raw units":
                return (X + rng.uniform(0, 5, X.shape[1])) * 10 ** rng.uniform(-1, 2, X.shape[1])
        return X

    def y(self, kind: str) -> np.ndarray:
        if kind not in self.targets:
            self.targets[kind] = self._draw_y(kind)
        return self.targets[kind]

    def _draw_y(self, kind: str) -> np.ndarray:
        rng, signals = np.random.default_rng(2), self._drawn[1]
        signal = signals[:, 0] - 6 * (self.kind == "rare events")
        if kind == "class" and self.n_classes > 2:
            return rng.gumbel(1.5 * signals).argmax(axis=1)
        return {
            "class": lambda: (rng.logistic(signal) > 0).astype(int),
            "real": lambda: rng.normal(signal),
            "count": lambda: rng.poisson(np.exp(signal.clip(max=5) / 2)).astype(float),
            "amount": lambda: rng.gamma(2, np.exp(signal.clip(-9, 5) / 2)),
        }[kind]()


def documents(rng: np.random.Generator, n_rows: int, n_words: int) -> sp.csr_matrix:
    """Tf-idf of documents of uneven length. Words follow Zipf's law, and half come from one of 50 topics."""
    starts = np.r_[0, np.cumsum(5 + rng.lognormal(4.5, 0.8, n_rows).astype(int))]
    ranks = (n_words ** rng.random(starts[-1])).astype(int)
    topics = np.repeat(rng.integers(50, size=n_rows), np.diff(starts)) * rng.integers(2, size=len(ranks))
    counts = sp.csr_matrix((np.ones(len(ranks)), (ranks + 53 * topics) % n_words, starts), (n_rows, n_words))
    counts.sum_duplicates()
    return TfidfTransformer().fit_transform(counts)


def tables() -> list[Table]:
    shapes = [(100, 3), (2000, 20), (100_000, 50), (10_000_000, 3), (10_000, 1000), (500, 5000)]
    kinds = ["float32", "by columns", "CSR", "CSC", "frame", "sorted", "rare events", "raw units"]
    return [
        *(Table(*shape) for shape in shapes),
        Table(50_000, 1_000_000, "CSR"),
        Table(10_000, 50_000, "text"),
        Table(10_000, 50_000, "text", n_classes=20),
        *(Table(kind=kind) for kind in kinds),
        *(Table(20_000, n_classes=count) for count in (3, 10, 100)),
        Table(threads=1),
    ]
