"""The linear-chain CRF.

`scores[t, j]` is the score of label j at token t, and `transitions[i, j]` that of label j after label i.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Labels = NDArray[np.intp]


def forward_backward(scores: Floats, transitions: Floats) -> tuple[float, Floats, Floats]:
    """log Z, each label's probability at each token, and the expected count of each transition."""
    alpha, beta = scores.copy(), np.zeros_like(scores)
    for t in range(1, len(scores)):
        alpha[t] += np.logaddexp.reduce(alpha[t - 1, :, None] + transitions, axis=0)
        beta[-1 - t] = np.logaddexp.reduce(transitions + scores[-t] + beta[-t], axis=1)
    log_z = np.logaddexp.reduce(alpha[-1])
    pairs = np.exp(alpha[:-1, :, None] + transitions + (scores + beta)[1:, None, :] - log_z)
    return log_z, np.exp(alpha + beta - log_z), pairs.sum(axis=0)


def viterbi(scores: Floats, transitions: Floats) -> list[int]:
    """The path with the highest score."""
    best, pointers = scores[0], []
    for row in scores[1:]:
        steps = best[:, None] + transitions
        pointers.append(steps.argmax(axis=0))
        best = steps.max(axis=0) + row
    path = [int(best.argmax())]
    for previous in reversed(pointers):
        path.append(int(previous[path[-1]]))
    return path[::-1]


def crf_loss(
    sequences: list[Floats], labels: list[Labels], states: Floats, transitions: Floats
) -> tuple[float, Floats, Floats]:
    """Minus the log-likelihood, and its gradients: the expected counts less the observed ones.

    A sequence is a matrix of tokens by attributes, and `states` one of attributes by labels.
    """
    loss, state_gradient, transition_gradient = 0.0, np.zeros_like(states), np.zeros_like(transitions)
    for X, y in zip(sequences, labels, strict=True):
        scores, observed = X @ states, np.eye(len(transitions))[y]
        log_z, marginals, pairs = forward_backward(scores, transitions)
        loss += log_z - (scores * observed).sum() - transitions[y[:-1], y[1:]].sum()
        state_gradient += X.T @ (marginals - observed)
        transition_gradient += pairs - observed[:-1].T @ observed[1:]
    return loss, state_gradient, transition_gradient
