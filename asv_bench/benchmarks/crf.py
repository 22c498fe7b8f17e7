"""The conditional random field."""

import numpy as np

import fastglm as fg
from fastglm.crf.sequences import LabelledSequences, PairRule
from fastglm.crf.tokens import read_sequences

from .common import labels, ratio, relative_time, sparse

N_LABELS, LENGTH = 20, 25


def text(n_sequences):
    """Tokens that name the words around them, which follow Zipf's law, and labels that follow the words."""
    rng = np.random.default_rng(0)
    words = rng.zipf(1.3, (n_sequences, LENGTH + 4)) % 20_000
    X = [[{f"w{k}": str(line[t + k]) for k in range(5)} for t in range(LENGTH)] for line in words.tolist()]
    y = (words[:, 2:-2] + (rng.random((n_sequences, LENGTH)) < 0.1)) % N_LABELS
    return X, y.tolist()


class Fit:
    params = (0.0, 0.1)
    param_names = ("c1",)

    def setup(self, c1):
        self.X, self.y = text(400)

    def time_fit(self, c1):
        fg.CRF(c1).fit(self.X, self.y)

    def peakmem_fit(self, c1):
        fg.CRF(c1).fit(self.X, self.y)


class Tag:
    def setup(self):
        self.X, y = text(400)
        self.model = fg.CRF(tol=1e-3).fit(self.X, y)

    def time_predict(self):
        self.model.predict(self.X)

    def time_predict_single(self):
        self.model.predict_single(self.X[0])

    def time_predict_marginals(self):
        self.model.predict_marginals(self.X)


@ratio
def track_gradient():
    X = sparse(100 * LENGTH, 500, 10)
    y, starts = labels(X, N_LABELS).astype(np.int32), range(0, X.shape[0], LENGTH)
    parts, paths = [X[t : t + LENGTH] for t in starts], [y[t : t + LENGTH] for t in starts]
    sequences = read_sequences(parts, None)
    data = LabelledSequences(sequences, y, N_LABELS, PairRule(0, all_states=True, all_transitions=True))
    weights = np.random.default_rng(0).standard_normal((N_LABELS + X.shape[1], N_LABELS))
    return relative_time(
        lambda: data.sums(weights.ravel(), False),
        lambda: fg.reference.crf_loss(parts, paths, weights[N_LABELS:], weights[:N_LABELS]),
    )
