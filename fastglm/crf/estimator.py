"""The linear-chain conditional random field."""

from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from operator import eq
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from fastglm import persistence
from fastglm._kernels import kernels
from fastglm._threads import threaded
from fastglm._typing import Array
from fastglm.crf.objective import fit_chain
from fastglm.crf.sequences import LabelledSequences, PairRule, Pairs, Sequences
from fastglm.crf.tokens import MOST_LABELS, by_sequence, flat_labels, is_matrix, number_labels, read_sequences
from fastglm.estimators.base import parameters
from fastglm.exceptions import SeparationWarning, warn
from fastglm.fitting.progress import progress
from fastglm.inputs.checks import check_choice, check_count, check_flag, check_number
from fastglm.persistence.records import is_array
from fastglm.solvers.result import Settings

Features = dict[tuple[Any, Any], float]


@dataclass(eq=False)
class Tagger:
    """A fitted CRF."""

    classes: list[Any]
    vocabulary: "kernels.Vocabulary | None"  # None if the attributes came as a matrix
    pairs: Pairs
    weights: Array

    @property
    def n_attributes(self) -> int:
        return len(self.pairs.starts) - 1 - len(self.classes)

    def names(self) -> list[str] | None:
        return None if self.vocabulary is None else self.vocabulary.items(len(self.vocabulary))[0]

    @cached_property  # the dicts are many times larger than the model
    def features(self) -> tuple[Features, Features]:
        """The transition and the state weights that are not zero, by name."""
        names, n_labels = self.names(), len(self.classes)
        kept = np.flatnonzero(self.weights)
        entries = (part[kept].tolist() for part in (self.pairs.rows(), self.pairs.labels, self.weights))
        transitions, states = {}, {}
        for row, k, weight in zip(*entries, strict=True):
            if row < n_labels:
                transitions[self.classes[row], self.classes[k]] = weight
            else:
                states[names[row - n_labels] if names else row - n_labels, self.classes[k]] = weight
        return transitions, states


@parameters
class CRF(BaseEstimator):
    """A linear-chain conditional random field, which labels each token of a sequence.

    It minimises CRFsuite's objective: minus the summed log-likelihood, plus ``c1 * |w|_1 + c2 * |w|_2^2``.

    Parameters
    ----------
    c1, c2 : float, default=0.0 and 1.0
        The strengths of the L1 and the L2 penalty.
    all_possible_states : bool, default=False
        Give a weight to every attribute with every label, not only to the pairs seen in training.
    all_possible_transitions : bool, default=False
        The same for each label after each label.
    min_freq : float, default=0
        A pair seen fewer times gets no weight.
    tol : float, default=1e-8
        How far above its minimum the objective may end, as a share of it.
    max_iterations : int, optional
        Stop after this many steps, with a warning. 10,000 by default.
    algorithm : "lbfgs"
        The only choice; accepted because code written for sklearn-crfsuite passes it.
    n_jobs : int, optional
        Threads. All usable cores by default. The result does not depend on it.
    verbose : bool, default=False
        Show a progress bar with the objective.

    Attributes
    ----------
    classes_ : list
        The labels, in order of first appearance.
    state_features_ : dict
        ``{(attribute, label): weight}``, without the weights that are zero.
    transition_features_ : dict
        ``{(label, next_label): weight}``, likewise.
    objective_ : float
    n_iter_ : int
    converged_ : bool
    """

    c1: float = 0.0
    c2: float = 1.0
    _: KW_ONLY
    all_possible_states: bool = False
    all_possible_transitions: bool = False
    min_freq: float = 0
    tol: float = 1e-8
    max_iterations: int | None = None
    algorithm: str = "lbfgs"
    n_jobs: int | None = None
    verbose: bool | int = False

    save, __getstate__, __setstate__ = persistence.save, persistence.get_state, persistence.set_state

    @cached_property
    def _tagger(self) -> Tagger:
        """A fit sets this attribute."""
        raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    @threaded
    def fit(self, X: Any, y: Any, lengths: ArrayLike | None = None) -> Self:
        """Find the weights that minimise the objective. If this raises, the model is as it was.

        Parameters
        ----------
        X : list of sequences, or a matrix with a row for each token
            A sequence is a list of tokens, or a matrix. A token is a list of attribute strings, or a dict
            of strings, numbers and booleans.
        y : list of lists of labels
            Strings or integers. If X is one matrix, y may also be one flat list.
        lengths : array of int, optional
            If X is one matrix, the number of rows of each sequence.
        """
        c1, c2 = check_number("c1", self.c1, 0, 1e100), check_number("c2", self.c2, 0, 1e100)
        rule, settings = self._pair_rule(), self._settings()
        sequences = read_sequences(X, lengths)
        classes, codes = number_labels(flat_labels(y, sequences, flat_allowed=is_matrix(X)), sequences.bounds)
        if not classes:
            raise ValueError("X has no tokens to learn from.")
        data = LabelledSequences(sequences, codes, len(classes), rule)
        if not len(data.pairs.labels):
            raise ValueError("Nothing would get a weight: X has no attributes, or min_freq is too high.")
        with progress(type(self).__name__, settings) if self.verbose else nullcontext():
            solution = fit_chain(data, c1, c2, settings)
        tagger = Tagger(classes, sequences.vocabulary, data.pairs, solution.theta)
        separating = [] if c1 or c2 else data.separating_attributes()[:5].tolist()
        if separating:
            names = tagger.names() or range(sequences.n_attributes)
            warn(
                f"Attributes such as {[names[a] for a in separating]} go with one label only, so their "
                "weights have no finite optimum. Set c1 or c2 above 0.",
                SeparationWarning,
            )
        elif solution.failure:
            reason = solution.failure.replace("max_iter=", "max_iterations=")
            warn(f"{type(self).__name__} did not converge: {reason}.", ConvergenceWarning)
        self._tagger, self.objective_, self.n_iter_ = tagger, solution.point.value, solution.n_iter
        self.converged_ = not (separating or solution.failure)
        return self

    @threaded
    def predict(self, X: Any, lengths: ArrayLike | None = None) -> Array:
        """The most probable labels: a list for each sequence, or if X is one matrix, a label for each row."""
        sequences = self._read(X, lengths)
        labels = self._best_labels(sequences)
        return np.array(labels) if is_matrix(X) else by_sequence(labels, sequences.bounds)

    @threaded
    def predict_single(self, sequence: Any) -> list[Any]:
        """The most probable labels of one sequence."""
        return self._best_labels(self._read([sequence], None))

    @threaded
    def predict_marginals(self, X: Any, lengths: ArrayLike | None = None) -> Array:
        """For each sequence, a list with ``{label: probability}`` for each token.

        If X is one matrix: an array with a row for each token and a column for each of `classes_`.
        """
        sequences, tagger = self._read(X, lengths), self._tagger
        marginals = sequences.marginals(tagger.pairs, tagger.weights)
        if is_matrix(X):
            return marginals
        dicts = [dict(zip(tagger.classes, row.tolist(), strict=True)) for row in marginals]
        return by_sequence(dicts, sequences.bounds)

    @threaded
    def predict_marginals_single(self, sequence: Any) -> list[dict[Any, float]]:
        """``{label: probability}`` for each token of one sequence."""
        return self.predict_marginals([sequence])[0]

    @threaded
    def score(self, X: Any, y: Any, lengths: ArrayLike | None = None) -> float:
        """The share of tokens that `predict` labels rightly."""
        sequences = self._read(X, lengths)
        if not (labels := flat_labels(y, sequences, flat_allowed=is_matrix(X))):
            raise ValueError("X has no tokens to score.")
        found, _ = number_labels(labels, sequences.bounds)
        if isinstance(found[0], str) != isinstance(self.classes_[0], str):
            raise ValueError(f"y has labels such as {labels[0]!r}, but the CRF learned {self.classes_[0]!r}.")
        return float(sum(map(eq, labels, self._best_labels(sequences))) / len(labels))

    @property
    def classes_(self) -> list[Any]:
        return list(self._tagger.classes)

    @property
    def transition_features_(self) -> Features:
        return self._tagger.features[0]

    @property
    def state_features_(self) -> Features:
        return self._tagger.features[1]

    def _best_labels(self, sequences: Sequences) -> list[Any]:
        tagger = self._tagger
        paths = sequences.best_paths(tagger.pairs, tagger.weights)
        return list(map(tagger.classes.__getitem__, paths.tolist()))

    def _read(self, X: Any, lengths: ArrayLike | None) -> Sequences:
        tagger = self._tagger
        sequences = read_sequences(X, lengths, tagger.vocabulary)
        if not sequences.n_tokens:
            sequences.n_attributes = tagger.n_attributes
        elif sequences.vocabulary is not tagger.vocabulary:
            learned = "a matrix" if tagger.vocabulary is None else "named attributes"
            raise ValueError(f"The CRF learned from {learned}, so X must be the same.")
        elif sequences.n_attributes != tagger.n_attributes:
            raise ValueError(
                f"X has {sequences.n_attributes} columns, but the CRF learned from {tagger.n_attributes}."
            )
        return sequences

    def _pair_rule(self) -> PairRule:
        return PairRule(
            check_number("min_freq", self.min_freq, 0),
            check_flag("all_possible_states", self.all_possible_states),
            check_flag("all_possible_transitions", self.all_possible_transitions),
        )

    def _settings(self) -> Settings:
        check_choice("algorithm", self.algorithm, ("lbfgs",))
        settings = Settings(check_number("tol", self.tol, 0, above=True))
        if self.max_iterations is not None:
            settings.max_iter = check_count("max_iterations", self.max_iterations)
        return settings

    def _dump(self, state: dict[str, Any]) -> dict[str, Any]:
        """The attributes are saved as names, so that the hash table is no part of the format."""
        tagger = state.pop("_tagger")
        matrix = {"starts": tagger.pairs.starts, "labels": tagger.pairs.labels, "weights": tagger.weights}
        return {"classes": tagger.classes, "attributes": tagger.names()} | matrix

    def _restore(self, keys: dict[str, Any], state: dict[str, Any]) -> None:
        classes, starts, labels, weights = (keys[key] for key in ("classes", "starts", "labels", "weights"))
        are_arrays = is_array(starts, 1, np.int64) and is_array(labels, 1, np.int32) and is_array(weights, 1)
        if not (are_arrays and 0 < len(classes) <= min(MOST_LABELS, len(starts) - 1)):
            raise ValueError("the parts of a CRF do not fit together")
        kernels.check_compressed(weights, labels, starts, len(starts) - 1, len(classes))
        self._tagger = Tagger(classes, None, Pairs(len(classes), starts, labels), weights)
        if keys["attributes"] is not None:
            named = read_sequences([[list(map(str.__str__, keys["attributes"]))]], None)
            self._tagger.vocabulary = named.vocabulary
            if named.n_attributes != self._tagger.n_attributes:
                raise ValueError("the attributes of a CRF do not fit its weights")

    def __sklearn_is_fitted__(self) -> bool:
        return "_tagger" in vars(self)
