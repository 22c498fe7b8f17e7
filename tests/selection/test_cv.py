import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from helpers.sparse_problems import problem
from numpy.testing import assert_allclose
from scipy.stats import nbinom
from sklearn import linear_model as sk
from sklearn.base import clone
from sklearn.metrics import log_loss, make_scorer, mean_poisson_deviance
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastglm as fg

ALPHAS = [0.3, 0.03, 0.003]


@pytest.mark.parametrize("shape", [(120, 15), (40, 300)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LassoCV", {}),
        ("LassoCV", {"positive": True, "cv": TimeSeriesSplit(3)}),
        ("ElasticNetCV", {"l1_ratio": [0.3, 0.9], "fit_intercept": False}),
        (
            "ElasticNetCV",
            {"l1_ratio": [0.3, 0.9], "alphas": [0.05, 0.5], "cv": ShuffleSplit(3, random_state=0)},
        ),
    ],
)
@pytest.mark.skipif(sklearn.__version__.startswith("1.6."), reason="its alphas could not be a count")
def test_least_squares_agrees_with_scikit_learn(rng, shape, name, options):
    X, y = problem(rng, *shape)
    options, weights = {"alphas": 8, "eps": 0.03} | options, rng.uniform(0.5, 2, len(y))
    ours = getattr(fg, name)(**options).fit(X, y, weights)
    theirs = getattr(sk, name)(**options, tol=1e-11, max_iter=10**5).fit(X, y, weights)
    for attribute in "alphas_", "mse_path_", "alpha_", "coef_", "intercept_":
        assert np.shape(getattr(ours, attribute)) == np.shape(getattr(theirs, attribute))
        assert_allclose(getattr(ours, attribute), getattr(theirs, attribute), rtol=1e-6, atol=1e-7)
    assert ours.l1_ratio_ == getattr(theirs, "l1_ratio_", 1)
    assert ours.dual_gap_ < 1e-10


@pytest.mark.parametrize("model", ["binomial", "multinomial"])
@pytest.mark.parametrize("scoring", [None, "neg_log_loss", "roc_auc_ovr"])
def test_logistic_scores_are_those_of_separate_fits(rng, model, scoring):
    X, y = problem(rng, 150, 6, model)
    y = np.array(list("abcd"))[y.astype(int)]
    chosen = fg.LogisticRegressionCV(alphas=[0.5, 8], l1_ratios=[0, 1], cv=3, scoring=scoring).fit(X, y)
    for (i, j), _ in np.ndenumerate(chosen.scores_[0]):
        single = fg.LogisticRegression(chosen.alphas_[j], l1_ratio=chosen.l1_ratios_[i])
        assert_allclose(
            chosen.scores_[:, i, j],
            cross_val_score(single, X, y, cv=3, scoring=scoring or "neg_log_loss"),
            rtol=1e-5,
        )
    assert chosen.best_score_ == chosen.scores_.mean(axis=0).max()
    refit = fg.LogisticRegression(C=chosen.C_, l1_ratio=chosen.l1_ratio_).fit(X, y)
    assert_allclose(chosen.predict_proba(X), refit.predict_proba(X), atol=1e-8)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("model", ["binomial", "multinomial"])
@pytest.mark.parametrize("refit", [True, False])
def test_logistic_agrees_with_scikit_learn(rng, model, refit):
    X, y = problem(rng, 200, 5, model)
    options = {"Cs": 4, "cv": 3, "scoring": "neg_log_loss", "refit": refit}
    ours = fg.LogisticRegressionCV(**options).fit(X, y)
    theirs = sk.LogisticRegressionCV(**options, tol=1e-10, solver="newton-cg").fit(X, y)
    assert_allclose(ours.Cs_, theirs.Cs_)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-5)
    assert_allclose(ours.score(X, y), theirs.score(X, y), rtol=1e-5)
    if not isinstance(theirs.scores_, dict):  # as they are from 1.10 on
        assert_allclose(ours.scores_, theirs.scores_, rtol=1e-5)
        assert_allclose(ours.coefs_paths_, theirs.coefs_paths_, atol=1e-4)
        assert ours.n_iter_.shape == theirs.n_iter_.shape


@pytest.mark.parametrize("scoring", [None, "neg_mean_poisson_deviance"])
def test_offsets_groups_and_weights_reach_every_fold(rng, scoring):
    X, _ = problem(rng, 200, 8)
    offset, weights, groups = rng.normal(size=200), rng.uniform(0, 2, 200), rng.integers(9, size=200)
    y = rng.poisson(np.exp(offset + X[:, 0] / 2))
    chosen = fg.GLMCV("poisson", alphas=ALPHAS, l1_ratio=0.5, cv=GroupKFold(3), scoring=scoring)
    chosen.fit(X, y, weights, offset, groups)
    for fold, (train, test) in enumerate(GroupKFold(3).split(X, y, groups)):
        for k, alpha in enumerate(ALPHAS):
            single = fg.GLM("poisson", alpha=alpha, l1_ratio=0.5)
            mean = single.fit(X[train], y[train], weights[train], offset[train]).predict(
                X[test], offset[test]
            )
            expected = -mean_poisson_deviance(y[test], mean, sample_weight=weights[test])
            assert chosen.scores_[fold, 0, k] == pytest.approx(expected, rel=1e-6)


def test_a_callable_scorer_sees_the_model_and_the_frame(rng):
    X, y = problem(rng, 90, 4)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(level=rng.choice(list("xyz"), 90))

    def sparsest(model, rows, targets):
        assert list(rows.columns) == list(frame.columns)
        assert_allclose(model.predict(rows), model.predict(rows.copy()))
        return model.score(rows, targets) - np.count_nonzero(model.coef_)

    chosen = fg.LassoCV(alphas=[0.001, 10], scoring=sparsest).fit(frame, y)
    assert chosen.alpha_ == 10


def test_one_standard_error_rule(rng):
    X, y = problem(rng, 150, 30)
    best, cautious = (fg.LassoCV(alphas=30, rule=rule).fit(X, y) for rule in ("best", "1se"))
    means = best.mse_path_.mean(axis=1)
    limit = means.min() + best.mse_path_[means.argmin()].std(ddof=1) / np.sqrt(5)
    assert best.alpha_ < cautious.alpha_ == best.alphas_[means <= limit].max()


@pytest.mark.parametrize(
    ("estimator", "model"),
    [
        (fg.LassoCV(alphas=6), "gaussian"),
        (fg.RidgeCV(), "gaussian"),
        (fg.GLMCV("gamma", alphas=6, l1_ratio=1), "gamma"),
        (fg.LogisticRegressionCV(alphas=ALPHAS, l1_ratios=[1], scoring="neg_log_loss"), "multinomial"),
    ],
)
def test_a_weight_is_a_count_of_copies(rng, estimator, model):
    X, y = problem(rng, 120, 5, model)
    counts, folds = rng.integers(4, size=120), np.arange(120) % 3

    def on(labels):
        splits = [(np.flatnonzero(labels != k), np.flatnonzero(labels == k)) for k in range(3)]
        return clone(estimator).set_params(cv=splits)

    weighted = on(folds).fit(X, y, counts)
    repeated = on(folds.repeat(counts)).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(weighted.scores_, repeated.scores_, rtol=1e-5)
    assert_allclose(weighted.coef_, repeated.coef_, atol=1e-5)
    zeroed, dropped = (
        clone(estimator).fit(X, y, counts > 0),
        clone(estimator).fit(X[counts > 0], y[counts > 0]),
    )
    assert_allclose(zeroed.scores_, dropped.scores_, rtol=1e-5)


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("model", ["binomial", "multinomial"])
@pytest.mark.parametrize(
    "scoring",
    [None, "neg_log_loss", make_scorer(log_loss, greater_is_better=False, response_method="predict_proba")],
)
def test_a_fold_may_lack_a_class(rng, model, scoring, l1_ratio):
    X, y = problem(rng, 120, 4, model)
    y = np.where(y == 0, 1, y)
    y[:3] = 0
    chosen = fg.LogisticRegressionCV(alphas=ALPHAS, l1_ratios=[l1_ratio], cv=KFold(4), scoring=scoring).fit(
        X, y
    )
    assert np.isfinite(chosen.scores_).all()
    assert_allclose(chosen.coef_, fg.LogisticRegression(chosen.alpha_, l1_ratio=l1_ratio).fit(X, y).coef_)


def test_negative_binomial_compares_likelihoods(rng):
    X, y = problem(rng, 200, 3, "negative binomial")
    train, test = np.arange(150), np.arange(150, 200)
    chosen = fg.GLMCV(fg.NegativeBinomial(), alphas=ALPHAS[:2], l1_ratio=1, cv=[(train, test)]).fit(X, y)
    for score, alpha in zip(chosen.scores_.ravel(), ALPHAS, strict=False):
        single = fg.GLM(fg.NegativeBinomial(), alpha=alpha, l1_ratio=1).fit(X[train], y[train])
        chance = single.theta_ / (single.theta_ + single.predict(X[test]))
        assert score == pytest.approx(2 * nbinom.logpmf(y[test], single.theta_, chance).mean(), rel=1e-5)


@pytest.mark.parametrize("shape", [(60, 11), (25, 70), (12, 12), (12, 11), (30, 1), (150, 101), (101, 130)])
@pytest.mark.parametrize("storage", [np.asarray, sp.csc_array])
@pytest.mark.parametrize(
    "options",
    [{}, {"fit_intercept": False}, {"alpha_per_target": True}, {"scoring": "neg_mean_absolute_error"}],
)
def test_ridge_agrees_with_scikit_learn(rng, kernels, shape, storage, options):
    X, y = problem(rng, *shape)
    Y, weights = np.column_stack([y, rng.normal(size=len(y))]), rng.uniform(0.5, 2, len(y))
    for targets in y, Y:
        ours = fg.RidgeCV([0.1, 3, 100], store_cv_results=True, **options).fit(storage(X), targets, weights)
        theirs = sk.RidgeCV([0.1, 3, 100], store_cv_results=True, **options).fit(X, targets, weights)
        for attribute in "cv_results_", "alpha_", "best_score_", "coef_", "intercept_":
            if np.any(getattr(theirs, attribute)):
                assert np.shape(getattr(ours, attribute)) == np.shape(getattr(theirs, attribute))
            assert_allclose(getattr(ours, attribute), getattr(theirs, attribute), rtol=1e-7, atol=1e-9)


def test_ridge_on_folds_agrees_with_scikit_learn(rng):
    X, y = problem(rng, 80, 10)
    for targets in y, np.column_stack([y, X[:, 0]]):
        ours, theirs = fg.RidgeCV(cv=4).fit(X, targets), sk.RidgeCV(cv=4).fit(X, targets)
        assert (ours.alpha_, ours.best_score_) == pytest.approx((theirs.alpha_, theirs.best_score_))
        assert_allclose(ours.coef_, theirs.coef_, atol=1e-10)


@pytest.mark.parametrize("shape", [(30, 6), (12, 30), (75, 64), (64, 70)])
def test_leave_one_out_is_exact_in_raw_units(rng, shape):
    X, y = problem(rng, *shape)
    X[:, 0], X[:, 1], X[:, 2], X[:, 3] = 1.7e9 + 1e6 * X[:, 0], 1e-2 * X[:, 1], 5, X[:, 4]
    offset, alphas = rng.normal(size=len(y)), [1e-3, 1, 1e3]
    found = fg.RidgeCV(alphas, store_cv_results=True).fit(X, y, offset=offset).cv_results_
    for (row, k), square in np.ndenumerate(found):
        rest = np.arange(len(y)) != row
        mean, target = X[rest].mean(axis=0), (y - offset)[rest]
        A = np.vstack([X[rest] - mean, np.sqrt(alphas[k]) * np.eye(shape[1])])
        Q, R = np.linalg.qr(A)
        w = np.linalg.solve(R, Q[: len(target)].T @ (target - target.mean()))
        assert square == pytest.approx(
            ((y - offset)[row] - target.mean() - (X[row] - mean) @ w) ** 2, rel=1e-5
        )


@pytest.mark.parametrize("shape", [(200, 70), (71, 70), (70, 200)])
@pytest.mark.parametrize("heaviest", [1, 1e6])
def test_few_penalties_have_the_errors_that_they_have_among_many(rng, shape, heaviest):
    X, y = problem(rng, *shape)
    alphas, weights = np.geomspace(1e-3, 1e3, 41), np.r_[heaviest, rng.uniform(0.5, 2, len(y) - 1)]
    few, many = (fg.RidgeCV(a, store_cv_results=True).fit(X, y, weights) for a in (alphas[::20], alphas))
    assert_allclose(few.cv_results_, many.cv_results_[:, ::20], rtol=1e-5)


def test_leave_one_out_agrees_with_the_reference(rng):
    X, y = problem(rng, 3000, 40)
    alphas = np.logspace(0, 4, 13)
    squares = fg.reference.leave_one_out_errors(X, y, alphas) ** 2
    means, best = squares.mean(axis=0), squares.mean(axis=0).argmin()
    assert_allclose(-fg.RidgeCV(alphas).fit(X, y).scores_[0, 0], means)
    limit = means[best] + squares[:, best].std(ddof=1) / np.sqrt(3000)
    assert fg.RidgeCV(alphas, rule="1se").fit(X, y).alpha_ == alphas[means <= limit].max() > alphas[best]


def test_threads_and_storage_change_nothing(rng):
    X, y = problem(rng, 4000, 250, "binomial", density=0.2)
    estimator = fg.GLMCV("binomial", alphas=5, eps=0.1, l1_ratio=1, cv=3)
    serial = clone(estimator).set_params(n_jobs=1).fit(X, y)
    assert np.array_equal(serial.scores_, clone(estimator).set_params(n_jobs=3).fit(X, y).scores_)
    assert_allclose(estimator.fit(X.toarray(order="F"), y).scores_, serial.scores_, rtol=1e-5)


def test_progress_bar_and_pickle(rng, capsys):
    X, y = problem(rng, 60, 4, "binomial")
    chosen = fg.LogisticRegressionCV(verbose=True).fit(X, y)
    assert "50/50" in capsys.readouterr().err
    assert np.array_equal(pickle.loads(pickle.dumps(chosen)).coefs_paths_, chosen.coefs_paths_)


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (fg.LassoCV, {"alphas": [1, -1]}, "at least 0"),
        (fg.LassoCV, {"alphas": 0}, "alphas must be an integer"),
        (fg.LassoCV, {"rule": "min"}, "rule must be"),
        (fg.LassoCV, {"scoring": "nonsense"}, "scoring"),
        (fg.LassoCV, {"cv": []}, "no folds"),
        (fg.LassoCV, {"cv": [([0, 99], [1])]}, "row numbers"),
        (fg.LassoCV, {"cv": [([], [1])]}, "no training rows"),
        (fg.LassoCV, {"cv": [([0, 1], [])]}, "No fold has a score"),
        (fg.ElasticNetCV, {"l1_ratio": [0.5, 2]}, "between 0 and 1"),
        (fg.LogisticRegressionCV, {"alphas": 3, "Cs": 3}, "not both"),
        (fg.LogisticRegressionCV, {"Cs": [0]}, "Cs"),
        (fg.RidgeCV, {"alphas": [0, 1]}, "above 0"),
        (fg.RidgeCV, {"cv": 3, "alpha_per_target": True}, "needs leave-one-out"),
        (fg.RidgeCV, {"positive": True}, "positive"),
    ],
)
def test_a_refused_fit_changes_nothing(rng, estimator, options, message):
    X, y = problem(rng, 40, 3, "binomial")
    fitted = estimator().fit(X, y).set_params(**options)
    before = pickle.dumps(fitted)
    with pytest.raises(ValueError, match=message):
        fitted.fit(2 * X, y)
    assert pickle.dumps(fitted) == before


@pytest.mark.parametrize("estimator", [fg.LassoCV(), fg.RidgeCV(), fg.GLMCV(), fg.LogisticRegressionCV()])
def test_bad_data_is_named(rng, estimator):
    X, y = problem(rng, 40, 3, "binomial")
    with pytest.raises(ValueError, match="groups"):
        estimator.fit(X, y, groups=np.arange(40))
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match=r"NaN .* column 2"):
        estimator.fit(X, y)


@parametrize_with_checks(
    [
        fg.LassoCV(alphas=3, cv=3),
        fg.ElasticNetCV(alphas=3, cv=3),
        fg.RidgeCV(),
        fg.GLMCV("poisson", alphas=3, cv=3, l1_ratio=0.5),
        fg.LogisticRegressionCV(alphas=[10, 1], cv=3),
    ]
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_leave_one_out_is_exact_on_powers_of_one_column(rng):
    X, y = np.linspace(1, 30, 40)[:, None] ** np.arange(1, 11), rng.normal(size=40)
    found = fg.RidgeCV([1e-3], store_cv_results=True).fit(X, y).cv_results_[:, 0]
    others = [np.arange(40) != row for row in range(40)]
    errors = [y[~rest] - fg.Ridge(1e-3).fit(X[rest], y[rest]).predict(X[~rest]) for rest in others]
    assert_allclose(found, np.ravel(errors) ** 2, rtol=1e-4)


def test_the_ridge_grid_suits_raw_units(rng):
    X, y = problem(rng, 300, 6)
    X[:, 0] *= 1e6
    assert fg.GLMCV(alphas=30).fit(X, y).score(X, y) > 0.95 * fg.GLM().fit(X, y).score(X, y)


def test_no_finite_score_is_refused(rng):
    X, y = rng.standard_normal((30, 2)), rng.standard_normal(30)
    with pytest.raises(ValueError, match="finite score"):
        fg.GLMCV(scoring=lambda model, X, y: -np.inf).fit(X, y)
