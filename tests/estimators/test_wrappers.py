"""scikit-learn's ensembles, selectors and metadata routing."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.ensemble import BaggingClassifier
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastglm as fg


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize("n_common", [1, 2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced", {1: 2}])
def test_bagging_when_a_bag_lacks_a_class(n_common, class_weight):
    X, y = (part[: 50 * n_common] for part in load_iris(return_X_y=True))
    y[0] = n_common
    bags = BaggingClassifier(
        fg.LogisticRegression(class_weight=class_weight), 30, oob_score=True, random_state=0
    )
    assert bags.fit(X, y).oob_score_ > 0.85


def test_bagging_of_sgd_when_a_bag_lacks_a_class():
    X, y = load_iris(return_X_y=True)
    y[0] = 3
    assert (
        BaggingClassifier(fg.SGDClassifier(), 30, oob_score=True, random_state=0).fit(X, y).oob_score_ > 0.85
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_one_class_with_weight_gets_a_warning(n_classes):
    X, y = (part[: 50 * n_classes] for part in load_iris(return_X_y=True))
    with pytest.warns(UserWarning, match="Only one class"):
        assert fg.LogisticRegression().fit(X, y, 1.0 * (y == 1)).predict_proba(X)[:, 1].min() > 0.999


@pytest.mark.parametrize("n_classes", [3, 4])
@pytest.mark.parametrize(
    "model",
    [
        fg.LogisticRegression(0),
        fg.LogisticRegression(multi_class="ovr", class_weight="balanced"),
        fg.LogisticRegressionCV(Cs=2, cv=2, scoring="f1_macro"),
    ],
    ids=repr,
)
def test_a_class_of_weight_zero_has_no_chance_and_changes_no_other(rng, tmp_path, model, n_classes):
    X, y = rng.normal(size=(120, 2)), np.array(list("abcd"))[np.arange(120) % n_classes]
    kept, target = y != "b", "a" if n_classes == 4 and model.multi_class == "ovr" else None
    dropped = clone(model).fit(X[kept], y[kept])
    model.fit(X, y, 1 * kept).save(tmp_path / "model")
    models = [model, fg.load(tmp_path / "model")]
    if not hasattr(model, "cv"):
        models.append(clone(model).fit_batches(lambda: [(X, y, 1 * kept)]))
    for fitted in models:
        assert fitted.classes_.tolist() == sorted(set(y))
        assert fitted.coef_.shape == (n_classes, 2)
        assert_allclose(fitted.predict_proba(X), np.insert(dropped.predict_proba(X), 1, 0, axis=1), atol=1e-7)
        assert_array_equal(fitted.predict(X), dropped.predict(X))
    table = model.summary(X, y, sample_weight=1 * kept, target=target)
    assert_allclose(table.std_error, dropped.summary(X[kept], y[kept], target=target).std_error, rtol=1e-5)


@pytest.mark.parametrize("kind", [fg.LogisticRegressionCV, fg.LassoCV, fg.RidgeCV, fg.GLMCV])
def test_groups_are_routed_to_a_splitter_that_takes_them(rng, kind):
    X, groups = rng.normal(size=(120, 2)), np.arange(120) % 6
    y, model = X[:, 0] > rng.normal(size=120), kind(alphas=[1.0, 0.1], cv=GroupKFold(3))
    expected = clone(model).fit(StandardScaler().fit_transform(X), y, groups=groups).scores_
    with config_context(enable_metadata_routing=True):
        assert_array_equal(
            make_pipeline(StandardScaler(), model).fit(X, y, groups=groups)[-1].scores_, expected
        )
        for inner in model, clone(model).set_params(cv=2):
            cross_validate(inner, X, y, cv=GroupKFold(2), params={"groups": groups}, error_score="raise")


def test_a_selector_on_a_frame_with_levels(rng):
    frame = pd.DataFrame({"town": rng.choice(list("abc"), 200), "noise": rng.normal(size=200)})
    frame = frame.assign(x=rng.normal(size=200), other=rng.choice(list("pq"), 200))
    selector = SelectFromModel(fg.Lasso(0.05), importance_getter="feature_importances_")
    selector.fit(frame, frame.x + 3 * (frame.town == "b") - 3 * (frame.town == "c"))
    assert selector.get_feature_names_out().tolist() == ["town", "x"]
    coef = selector.estimator_.coef_
    assert_allclose(selector.estimator_.feature_importances_, [np.linalg.norm(coef[:3]), 0, coef[4], 0])
