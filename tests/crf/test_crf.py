import itertools
import pickle
from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers.storages import STORAGES, patchy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import fastglm as fg
from fastglm import reference
from fastglm.crf.sequences import LabelledSequences, PairRule
from fastglm.crf.tokens import read_sequences

EVERYTHING = {"all_possible_states": True, "all_possible_transitions": True}


def problem(rng, lengths, n_labels, n_attributes=6):
    """A matrix and labels for each sequence. The attributes run from common to rare."""
    X = patchy(rng, sum(lengths), n_attributes, np.geomspace(0.9, 0.05, n_attributes))
    y = rng.gumbel(X @ rng.standard_normal((n_attributes, n_labels))).argmax(axis=1)
    return np.split(X, np.cumsum(lengths)[:-1]), np.split(y, np.cumsum(lengths)[:-1])


def by_kernels(X, y, states, transitions):
    """The loss, its gradient, the marginals and the best paths."""
    sequences = read_sequences(X, None)
    data = LabelledSequences(
        sequences, np.concatenate(y).astype(np.int32), len(transitions), PairRule(0, True, True)
    )
    weights = np.vstack([transitions, states]).ravel()
    loss, gradient, _ = data.sums(weights, True)
    return (
        loss,
        gradient,
        sequences.marginals(data.pairs, weights),
        sequences.best_paths(data.pairs, weights),
    )


def by_enumeration(X, y, states, transitions):
    n_labels = len(transitions)
    paths = np.array(list(itertools.product(range(n_labels), repeat=len(X))))
    hot = np.eye(n_labels)[paths]
    counts = np.hstack([hot[:, :-1].transpose(0, 2, 1) @ hot[:, 1:], X.T @ hot]).reshape(len(paths), -1)
    scores = counts @ np.vstack([transitions, states]).ravel()
    chances, gold = np.exp(scores - logsumexp(scores)), (paths == y).all(axis=1).argmax()
    marginals = np.einsum("p,ptj", chances, hot).T
    return (
        logsumexp(scores) - scores[gold],
        chances @ counts - counts[gold],
        marginals,
        paths[scores.argmax()],
    )


def words(rng, n_sequences=60):
    """Tokens as dicts, with labels that depend on the word and on the label before."""
    X, y = [], []
    for length in rng.integers(1, 9, n_sequences):
        word = rng.integers(12, size=length).tolist()
        X.append(
            [
                {"word": f"w{w}", "odd": w % 2 == 1, "size": w / 8, "near": [f"w{word[t - 1]}"]}
                for t, w in enumerate(word)
            ]
        )
        y.append(["ABC"[k] for k in (np.array(word) // 4 + (rng.random(length) < 0.1)) % 3])
    return X, y


@pytest.mark.parametrize("scale", [1, 30, 1e4])
@pytest.mark.parametrize(("length", "n_labels"), [(1, 3), (2, 1), (7, 2), (4, 5), (3, 9), (2, 35)])
def test_kernels_equal_enumeration(kernels, rng, length, n_labels, scale):
    (X,), (y,) = problem(rng, [length], n_labels)
    X[:, 0] = rng.standard_normal(length)  # no ties between paths
    weights = scale * rng.standard_normal((6, n_labels)), scale * rng.standard_normal((n_labels, n_labels))
    for found, expected in zip(by_kernels([X], [y], *weights), by_enumeration(X, y, *weights), strict=True):
        assert_allclose(found, expected, rtol=1e-10, atol=1e-10)


def assert_reference(X, y, states, transitions, tol):
    loss, gradient, marginals, paths = by_kernels(X, y, states, transitions)
    X, y = [part for part in X if len(part)], [part for part in y if len(part)]
    expected = reference.crf_loss(X, y, states, transitions)
    assert loss == pytest.approx(expected[0], rel=1e-10, abs=tol)
    assert_allclose(gradient, np.vstack([expected[2], expected[1]]).ravel(), rtol=tol, atol=tol)
    scores = [part @ states for part in X]
    assert_allclose(
        marginals, np.vstack([reference.forward_backward(s, transitions)[1] for s in scores]), atol=tol
    )
    best = [np.array(reference.viterbi(s, transitions)) for s in scores]
    found = np.split(paths, np.cumsum([len(part) for part in X])[:-1])
    least = reference.crf_loss(X, best, states, transitions)[0]
    assert reference.crf_loss(X, found, states, transitions)[0] == pytest.approx(least, abs=tol)


@pytest.mark.parametrize("n_labels", [2, 7, 22, 50])
def test_kernels_follow_the_reference(kernels, rng, n_labels):
    X, y = problem(rng, [0, 30, 1, 0, 0, 2, 45, 0], n_labels)
    assert_reference(
        X, y, rng.standard_normal((6, n_labels)), rng.standard_normal((n_labels, n_labels)), 1e-9
    )


@given(
    st.integers(0, 10**6),
    st.integers(1, 12),
    st.sampled_from([1, 99, 101, 3000]),
    st.sampled_from([1, 400, 3000]),
)
def test_large_weights_neither_overflow_nor_underflow(seed, n_labels, transition_scale, state_scale):
    rng = np.random.default_rng(seed)
    X, y = problem(rng, [25, 3], n_labels)
    transitions = 1000 + transition_scale * rng.choice([-1.0, 1.0], (n_labels, n_labels))
    assert_reference(X, y, state_scale * rng.standard_normal((6, n_labels)), transitions, 1e-7)


@pytest.mark.parametrize("stickiness", [3.0, 1e6])
def test_a_sequence_of_100_000_tokens(stickiness):
    n, transitions = 100_000, stickiness * np.eye(3)
    loss, _, marginals, path = by_kernels(
        [np.ones((n, 1))], [np.zeros(n, int)], np.full((1, 3), 800.0), transitions
    )
    assert loss == pytest.approx(np.log(3) + (n - 1) * np.log1p(2 * np.exp(-stickiness)), abs=1e-3)
    assert_allclose(marginals, 1 / 3)
    assert len(set(path)) == 1


@pytest.mark.parametrize(("c1", "c2"), [(0, 1), (0, 0.01), (0.5, 0.1), (2, 0)])
@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("units", [1, [1e4, 1, 1e-4, 1, 100, 1]], ids=["standard", "raw"])
def test_the_fit_is_the_optimum(rng, c1, c2, everything, units):
    X, y = problem(rng, rng.integers(1, 8, 40), 4)
    X = [part * units for part in X]
    model = fg.CRF(c1, c2, **dict.fromkeys(EVERYTHING, everything)).fit(X, y)
    weights, seen = np.zeros((10, 4)), np.zeros((10, 4), bool)
    for first, features in ((0, model.transition_features_), (4, model.state_features_)):
        for (row, label), weight in features.items():
            weights[first + row, label] = weight
    for part, labels in zip(X, y, strict=True):
        seen[labels[:-1], labels[1:]] = True
        seen[4:] |= (part != 0).T @ np.eye(4, dtype=bool)[labels]
    loss, states, transitions = reference.crf_loss(X, y, weights[4:], weights[:4])
    assert model.objective_ == pytest.approx(loss + c1 * abs(weights).sum() + c2 * (weights**2).sum())
    slope = np.vstack([transitions, states]) + 2 * c2 * weights
    violation = np.where(weights, abs(slope + c1 * np.sign(weights)), abs(slope) - c1)
    violation[4:] /= np.maximum(units, 1).reshape(-1, 1)
    assert violation[seen | everything].max() < 5e-3
    assert not weights[~(seen | everything)].any()


def test_single_tokens_are_softmax_regression(rng):
    X, y = map(np.concatenate, problem(rng, [200], 3))
    model = fg.CRF(c2=0.5, tol=1e-12, **EVERYTHING).fit(X, y, lengths=[1] * 200)
    softmax = LogisticRegression(fit_intercept=False, solver="newton-cg", tol=1e-10).fit(X, y)
    assert_allclose(
        model.predict_marginals(X, [1] * 200), softmax.predict_proba(X)[:, model.classes_], atol=1e-6
    )
    untied = X.any(axis=1)
    assert_array_equal(model.predict(X, [1] * 200)[untied], softmax.predict(X)[untied])


@pytest.mark.parametrize("options", [{"c2": 1}, {"c1": 0.3, "c2": 0.1}, {"c2": 0.3, **EVERYTHING}])
def test_it_agrees_with_crfsuite(rng, options):
    peer = pytest.importorskip("sklearn_crfsuite").CRF(**options, delta=1e-12, epsilon=1e-8)
    X, y = words(rng)
    model, peer = fg.CRF(**options).fit(X, y), peer.fit(X, y)
    assert model.classes_ == peer.classes_
    for name in ("state_features_", "transition_features_"):
        ours, theirs = getattr(model, name), getattr(peer, name)
        assert_allclose(
            *zip(*((ours.get(k, 0), theirs.get(k, 0)) for k in {*ours, *theirs}), strict=True), atol=3e-3
        )
    X, y = words(rng)
    assert model.predict(X).tolist() == peer.predict(X).tolist()
    assert model.score(X, y) == peer.score(X, y)
    assert model.predict_marginals(X)[3][0] == pytest.approx(peer.predict_marginals(X)[3][0], abs=1e-3)


@pytest.mark.parametrize(
    "spell",
    [
        lambda w: (f"word:{w}", "bias"),
        lambda w: np.array([f"word:{w}", "bias"]),
        lambda w: [f"word:{w}".encode(), "bias"],
        lambda w: {"word": w, "bias": True},
        lambda w: {"word": np.str_(w), "bias": np.True_},
        lambda w: OrderedDict(word={w: 1}, bias=np.float32(1)),
        lambda w: {"word": {w}, "bias": 1.0},
    ],
)
def test_every_spelling_of_a_token(spell):
    text, y = [["a", "é", "a"], [], ["é", "a"]], [["X", "Y", "X"], [], ["Y", "Y"]]
    expected = fg.CRF().fit([[[f"word:{w}", "bias"] for w in line] for line in text], y)
    model = fg.CRF().fit((tuple(spell(w) for w in line) for line in text), pd.Series(map(np.array, y)))
    assert model.state_features_ == expected.state_features_


@pytest.mark.parametrize("storage", [s for s in STORAGES if s not in ("lists", "pandas", "polars", "arrow")])
def test_every_storage_of_a_matrix(rng, storage):
    X, y = problem(rng, lengths := [5, 0, 20, 9], 3)
    expected, stored = fg.CRF().fit(X, y), STORAGES[storage](np.vstack(X))
    model = fg.CRF().fit(stored, np.concatenate(y), lengths)
    assert model.state_features_ == pytest.approx(expected.state_features_, abs=1e-6)
    assert_array_equal(model.predict(stored, lengths), np.concatenate(expected.predict(X)))
    assert model.score(stored, y, lengths) == expected.score(X, y)


@given(st.lists(st.text("a:é\0😀", max_size=20), max_size=30), st.integers(0, 2000))
def test_names_are_numbered_as_a_dict_would(names, n_more):
    names = [*names, *map(str, range(n_more)), *names]
    number = {name: k for k, name in enumerate(dict.fromkeys(names))}
    sequences = read_sequences([[names]], None)
    vocabulary = sequences.vocabulary
    assert vocabulary.items(len(vocabulary))[0] == list(number)
    assert sequences.indices.tolist() == [number[name] for name in names]
    asked = [{name: 2.0, name + "a": 3.0} for name in names]
    sequences = read_sequences([asked], None, vocabulary)
    known = [[(number[name], value) for name, value in token.items() if name in number] for token in asked]
    assert np.diff(sequences.starts).tolist() == list(map(len, known))
    if names:
        assert list(zip(sequences.indices, sequences.values, strict=True)) == list(itertools.chain(*known))


def test_a_stored_zero_is_no_sighting():
    X = sp.csr_array(([1.0, 0.0, 1.0], [0, 1, 1], [0, 2, 3]))
    assert set(fg.CRF().fit(X, ["a", "b"], [2]).state_features_) == {(0, "a"), (1, "b")}
    assert X.nnz == 3


def test_min_freq():
    model = fg.CRF(min_freq=2).fit([[["a"], ["b"]], [["a"], ["c"]]], [["X", "Y"]] * 2)
    assert [*model.state_features_, *model.transition_features_] == [("a", "X"), ("X", "Y")]


def test_empty_sequences_and_unseen_attributes(rng):
    model = fg.CRF().fit(*words(rng))
    assert model.predict([]).tolist() == []
    assert model.predict([[], []]).tolist() == model.predict_marginals([[], []]).tolist() == [[], []]
    known = [{"word": "w1"}, {}, {"word": "w9"}]
    strange = [token | {"new": 3.0} for token in known]
    assert model.predict_marginals_single(strange) == model.predict_marginals_single(known)
    assert model.predict([[], strange, []]).tolist() == [[], model.predict_single(known), []]
    assert fg.CRF().fit([[["a"], ["b"]]], [[7, 7]]).predict_single([["c"]]) == [7]


def test_threads_do_not_change_the_result(rng):
    X, y = words(rng, 2000)
    one, two = (fg.CRF(tol=1e-3, n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 2))
    assert one.state_features_ == two.state_features_
    assert two.predict(X).tolist() == [one.predict_single(sequence) for sequence in X]


def test_pickle_grid_search_and_progress(rng, capsys):
    X, y = words(rng)
    model = GridSearchCV(fg.CRF(), {"c1": [1000, 0.1]}, cv=2).fit(X, y).best_estimator_
    assert model.c1 == 0.1
    saved = pickle.dumps(model)
    assert pickle.loads(saved).state_features_ == model.state_features_
    assert pickle.dumps(model) == saved
    assert pickle.loads(saved).predict_marginals(X).tolist() == model.predict_marginals(X).tolist()
    model.set_params(verbose=True).fit(X, y)
    assert "objective=" in capsys.readouterr().err


def test_stopping_short_is_reported(rng):
    with pytest.warns(ConvergenceWarning, match="max_iterations=2"):
        assert not fg.CRF(max_iterations=2).fit(*words(rng)).converged_
    with pytest.warns(fg.SeparationWarning, match="'a', 'b'"):
        assert fg.CRF(c2=0).fit([[["a"], ["b"]]], [["X", "Y"]]).predict_single([["b"]]) == ["Y"]


LOOP = {}
LOOP["self"] = LOOP


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[["a"]], [["a"], ["b"]]], [["X"], ["X"]]), "Sequence 1 has 2 tokens, but 1 labels"),
        (([[["a"]]], [["X"], ["X"]]), "X has 1 sequences, but y has 2"),
        (([[["a"]]], ["X"]), "labels of sequence 0 must be a list"),
        (([["the", "cat"]], [["X", "Y"]]), "Sequence 0, token 0: a token must be a list"),
        (([{"word": "a"}], [["X"]]), "Sequence 0 must be a list of tokens"),
        (([[{"a": 1}, {"a": None}]], [["X", "Y"]]), "token 1: 'a' must be a string, a number"),
        (([[{"a": 1j}]], [["X"]]), "'a' must be a string, a number"),
        (([[{"a": np.ones(3)}]], [["X"]]), "'a' must be a string, a number"),
        (([[{"a": np.nan}]], [["X"]]), "'a' is NaN"),
        (([[{"a": 1e200}]], [["X"]]), "beyond"),
        (([[LOOP]], [["X"]]), "nested"),
        (([[[0.5, 2.0]]], [["X"]]), "must be a string, not 0.5"),
        (([[["a"]], [["a"]]], [["X"], [None]]), "sequence 1 has None"),
        (([[["a"], ["a"]]], [["1", 1]]), "mixes"),
        (([[["a"]] * 3000], [range(3000)]), "limit is 2,048"),
        (([[]], [[]]), "no tokens"),
        (([[[]]], [["X"]]), "no attributes"),
        (([[["a"]]], [["X"]], [1]), "lengths goes only"),
        ((np.eye(2), [0, 1]), "pass lengths"),
        ((np.eye(2), [0, 1], [3, -1]), "pass lengths"),
        ((np.eye(2), [0, 1], [3]), "add up to 3"),
        ((np.eye(2), [0], [2]), "y has 1 labels"),
        ((np.eye(2) * 1j, [0, 1], [2]), "Complex"),
        ((np.full((2, 2), np.nan), [0, 1], [2]), "NaN"),
        ((sp.csr_array(([1.0], [5], [0, 1]), shape=(1, 2)), [0], [1]), "broken"),
        (([np.eye(2), np.eye(3)], [[0, 1], [0, 1, 1]]), "same number of columns"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(arguments, message):
    model = fg.CRF().fit([[["a"], ["b"]]], [["X", "Y"]])
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("option", [{"c1": -1}, {"c2": None}, {"algorithm": "ap"}, {"max_iterations": 0}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fg.CRF(**option).fit([[["a"]]], [["X"]])


def test_prediction_needs_what_training_had():
    with pytest.raises(NotFittedError):
        fg.CRF().predict([[["a"]]])
    model = fg.CRF().fit(np.eye(2), [0, 1], [2])
    with pytest.raises(ValueError, match="3 columns"):
        model.predict(np.eye(3), [3])
    with pytest.raises(ValueError, match="learned from a matrix"):
        model.predict([[["a"]]])
    with pytest.raises(ValueError, match="labels such as '0'"):
        model.score(np.eye(2), ["0", "1"], [2])


def chunking(path):
    """CoNLL-2000, with the attributes of CRFsuite's chunking tutorial."""
    spans = {0: [(k, 1) for k in range(-2, 3)] + [(-1, 2), (0, 2)]}
    spans[1] = [(k, size) for size in (1, 2, 3) for k in range(-2, 4 - size)]
    X, y = [], []
    for block in path.read_text().strip().split("\n\n"):
        *columns, labels = zip(*map(str.split, block.splitlines()), strict=True)
        tokens = [[] for _ in labels]
        for c, column in enumerate(columns):
            for k, size in spans[c]:
                for t in range(max(-k, 0), min(len(labels), len(labels) - k - size + 1)):
                    tokens[t].append(f"{c},{k}={'|'.join(column[t + k : t + k + size])}")
        tokens[0].append("__BOS__")
        tokens[-1].append("__EOS__")
        X.append(tokens)
        y.append(labels)
    return X, y


def test_the_published_chunking_accuracy(shared_data):
    model = fg.CRF(tol=1e-5).fit(*chunking(shared_data / "conll2000/train.txt"))
    assert model.score(*chunking(shared_data / "conll2000/test.txt")) == pytest.approx(0.9598, abs=0.001)
