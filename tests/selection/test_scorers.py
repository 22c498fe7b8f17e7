"""Default folds and scores, and scorers on labels of any kind."""

import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.model_selection import KFold, cross_val_score

import fastglm as fg

ALPHAS = [100.0, 1.0]
LABELS = [["ham", "spam"], [1, 2], [-1.0, 5.0], [b"a", b"b"], [datetime.date(2024, 1, day) for day in (1, 2)]]


@pytest.fixture
def data(rng):
    X = rng.normal(size=(150, 3))
    return X, (X[:, 0] + rng.logistic(size=150) > 0.5).astype(int)


@pytest.mark.parametrize(
    "scoring", ["f1", "average_precision", "neg_brier_score", metrics.make_scorer(metrics.recall_score)]
)
def test_scores_do_not_depend_on_the_labels(data, scoring):
    (X, y), model = data, fg.LogisticRegressionCV(alphas=ALPHAS, cv=2, scoring=scoring)
    expected = [cross_val_score(fg.LogisticRegression(a), X, y, cv=2, scoring=scoring) for a in ALPHAS]
    score = metrics.get_scorer(scoring)(model.fit(X, y), X, y)
    for labels in LABELS:
        named = np.array(labels, object)[y]
        assert_allclose(model.fit(X, named).scores_[:, 0].T, expected, rtol=1e-6)
        assert model.score(X, named) == pytest.approx(score)
    with pytest.raises(ValueError, match="the label 'eggs'"):
        model.score(X, ["eggs"] * 150)


def test_a_scorer_that_names_labels_sees_them(data):
    X, y = data[0], np.array(["ham", "spam"])[data[1]]
    own = metrics.make_scorer(lambda y, predicted: np.mean((y == "ham") & (predicted == "ham")))
    for scoring in own, metrics.make_scorer(metrics.f1_score, pos_label="ham"):
        found = fg.LogisticRegressionCV(alphas=[1.0], cv=2, scoring=scoring).fit(X, y).scores_.ravel()
        assert_allclose(found, cross_val_score(fg.LogisticRegression(), X, y, cv=2, scoring=scoring))


def test_one_vs_rest_is_scored_by_the_log_loss_of_its_probabilities(data):
    X, y = data[0], data[1] + (data[0][:, 1] > 0)
    found = fg.LogisticRegressionCV(alphas=[1.0], cv=2, multi_class="ovr").fit(X, y).scores_.ravel()
    single = fg.LogisticRegression(multi_class="ovr")
    assert_allclose(found, cross_val_score(single, X, y, cv=2, scoring="neg_log_loss"), rtol=1e-6)


def test_the_default_score_sees_a_rare_event(rng):
    X = rng.normal(size=(3000, 5))
    y = 0.9 * X[:, 0] - 4.2 + rng.logistic(size=3000) > 0
    assert fg.LogisticRegressionCV(l1_ratios=[1]).fit(X, y).coef_[0, 0] > 0.4


@pytest.mark.parametrize("link", ["logit", "cloglog"])
@pytest.mark.parametrize(
    ("scoring", "metric"),
    [
        ("roc_auc", metrics.roc_auc_score),
        ("neg_log_loss", lambda y, p: -metrics.log_loss(y, p)),
        ("accuracy", lambda y, p: np.mean(y == (p > 0.5))),
    ],
)
def test_a_binomial_glm_takes_scorers_of_classes(data, link, scoring, metric):
    """Each row is two trials, which count as two rows."""
    (X, first), splits = data, list(KFold(2).split(data[0]))
    for y, outcomes in (first, [first]), ((first + first[::-1]) / 2, [first, first[::-1]]):
        found = fg.GLMCV("binomial", link, alphas=[0.01], cv=splits, scoring=scoring).fit(X, y).scores_
        for score, (train, test) in zip(found.ravel(), splits, strict=True):
            p = fg.GLM("binomial", link, 0.01).fit(X[train], y[train]).predict(X[test])
            trials = np.concatenate([outcome[test] for outcome in outcomes])
            assert score == pytest.approx(metric(trials, np.tile(p, len(outcomes))), rel=1e-6)


@pytest.mark.parametrize("cv", [None, 3])
def test_glmcv_shuffles_a_sorted_table_the_same_way_each_time(rng, cv):
    X = rng.normal(size=(600, 2))
    y = rng.poisson(np.exp(0.3 * X[:, 0] - 1))
    X, y = X[y.argsort()], np.sort(y)
    model = fg.GLMCV("poisson", alphas=10, cv=cv).fit(X, y)
    assert model.coef_[0] > 0.8 * fg.GLM("poisson").fit(X, y).coef_[0]
    folds = KFold(cv or 5, shuffle=True, random_state=0)
    assert_array_equal(model.scores_, fg.GLMCV("poisson", alphas=10, cv=folds).fit(X, y).scores_)
