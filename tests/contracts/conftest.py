"""A fresh copy of each estimator, and a table that all of them take."""

import numpy as np
import pytest
from helpers.models import MODELS
from helpers.storages import patchy
from sklearn.base import clone


@pytest.fixture(params=MODELS, ids=repr)
def model(request):
    return clone(request.param)


@pytest.fixture
def data(rng):
    X = patchy(rng, 60, 4)
    return X, 1 + np.digitize(X[:, 0] + rng.standard_normal(60), [-0.5, 0.5])
