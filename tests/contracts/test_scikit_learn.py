"""The estimators work inside scikit-learn's tools."""

from helpers.models import SMOOTH
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastglm as fg


@parametrize_with_checks(SMOOTH)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_pipeline_and_grid_search(data):
    search = GridSearchCV(make_pipeline(StandardScaler(), fg.Ridge()), {"ridge__alpha": [1, 1e6]}).fit(*data)
    assert search.best_params_ == {"ridge__alpha": 1}
