"""An offset is neither forgotten nor taken for an exposure."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.base import is_classifier
from sklearn.model_selection import GridSearchCV, KFold

import fastglm as fg


@pytest.fixture
def data(rng):
    X, offset = rng.normal(size=(200, 2)), rng.normal(size=200)
    return X, rng.poisson(np.exp(offset + X[:, 0] / 2)), offset


@pytest.mark.parametrize(
    "model",
    [
        fg.GLM("poisson"),
        fg.Ridge(),
        fg.LassoCV(alphas=2),
        fg.LogisticRegression(),
        fg.LogisticRegressionCV(Cs=2, scoring="roc_auc"),
        fg.SGDRegressor(),
        fg.SGDClassifier(),
    ],
    ids=repr,
)
def test_score_refuses_to_forget_the_offset(model, data):
    X, y, offset = data
    y = y > 0 if is_classifier(model) else y
    for fitted in model.fit(X, y, offset=offset), pickle.loads(pickle.dumps(model)):
        with pytest.raises(ValueError, match="offset=0 for none"):
            fitted.score(X, y)
        assert fitted.score(X, y, offset=0) == fitted.score(X, y, offset=0 * offset)
        assert fitted.score(X, y, offset=0) != fitted.score(X, y, offset=offset)
    assert model.fit(X, y, offset=0).score(X, y) == model.score(X, y, offset=0)


def test_streams_remember_an_offset(data):
    X, y, offset = data
    models = [
        kind().partial_fit(X, y).partial_fit(X, y, offset=offset) for kind in (fg.Ridge, fg.SGDRegressor)
    ]
    models = [model.partial_fit(X, y) for model in models]
    models += [model.fit_batches(lambda: [(X, y, None, offset)]) for model in (fg.Ridge(), fg.GLM("poisson"))]
    for model in models:
        with pytest.raises(ValueError, match="fitted with an offset"):
            model.score(X, y)


def test_a_search_routes_the_offset_and_a_scorer_has_it(data):
    X, y, offset = data
    with config_context(enable_metadata_routing=True):
        glm = fg.GLM("poisson").set_fit_request(offset=True).set_score_request(offset=True)
        search = GridSearchCV(glm, {"alpha": [0.1]}, cv=KFold(2)).fit(X, y, offset=offset)
    own = fg.GLMCV("poisson", alphas=[0.1], cv=KFold(2), scoring=lambda model, X, y: model.score(X, y))
    assert own.fit(X, y, offset=offset).best_score_ == pytest.approx(search.best_score_)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fit",
    [
        lambda X, y, offset: fg.GLM("poisson").fit(X, y, offset=offset),
        lambda X, y, offset: fg.GLM("gamma").fit_batches(lambda: [(X, y, None, offset)]),
        lambda X, y, offset: fg.GLM("poisson", formula="offset(o)").fit(pd.DataFrame({"o": offset}), y),
        lambda X, y, offset: fg.GLMCV("poisson", alphas=2).fit(X, y, offset=offset),
        lambda X, y, offset: fg.regularization_path(X, y, "poisson", alphas=2, offset=offset),
    ],
)
def test_an_exposure_without_its_logarithm_is_blamed(rng, fit):
    days, X = rng.uniform(1, 365, 100), rng.normal(size=(100, 1))
    y = 1 + rng.poisson(days / 50)
    fit(X, y, np.log(1e12 * days))
    with pytest.raises(UserWarning, match=r"The offset runs.* give its logarithm"):
        fit(X, y, days)
    with pytest.raises(ValueError, match=r"The offset runs.* give its logarithm"):
        fit(X, y, 24 * days)
