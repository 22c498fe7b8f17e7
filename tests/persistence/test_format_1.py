"""Pickles of version 0.1.0, which wrote the two in tests/saved/format-1 and the answers beside them."""

import json
import pickle
from dataclasses import fields

import numpy as np
import pytest
from helpers import zoo
from helpers.zoo import FRAME, X, Y
from numpy.testing import assert_allclose
from sklearn.base import clone, is_regressor

import fastglm as fg
from fastglm.persistence import container

FOLDER = zoo.SAVED / "format-1"
NAMES = sorted(path.stem for path in FOLDER.glob("*.fastglm"))
ANSWERS = json.loads((FOLDER / "others.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.fixture(scope="module")
def models():
    return unpickled("models")


@pytest.fixture(scope="module", params=["as read", "pickled again"])
def others(request):
    return (
        unpickled("others") if request.param == "as read" else pickle.loads(pickle.dumps(unpickled("others")))
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_model_is_the_one_in_the_file(models, tmp_path, name):
    model, from_file = models[name], fg.load(FOLDER / f"{name}.fastglm")
    assert vars(model).keys() == vars(from_file).keys()
    assert clone(model).get_params().keys() == {field.name for field in fields(model) if field.init}
    model.save(tmp_path / "new")
    assert zoo.answers(model) == zoo.answers(from_file) == zoo.answers(fg.load(tmp_path / "new"))


@pytest.mark.parametrize("name", ["ridge", "poisson", "negative-binomial", "bayesian", "glm-cv", "softmax"])
def test_an_old_model_gives_the_summary_of_a_new_one(name):
    old = fg.load(FOLDER / f"{name}.fastglm")
    new = fg.GLM("poisson", alpha=old.alpha_) if name == "glm-cv" else clone(old)
    data = zoo.data_for(old)
    found, expected = old.summary(*data), new.fit(*data).summary(*data)
    assert_allclose(found.std_error, expected.std_error, rtol=1e-4)
    assert found.aic == pytest.approx(expected.aic, nan_ok=True)
    assert old.score(*data) == pytest.approx(new.score(*data), rel=1e-4)
    assert not is_regressor(old) or old.link_ == new.link_


@pytest.mark.parametrize("name", ["summary", "softmax summary"])
def test_a_pickled_summary(others, name):
    table, expected = others[name], ANSWERS[name]
    assert table.names == expected["names"]
    assert_allclose(table.std_error, expected["std_error"])
    assert_allclose(table.predict_interval(FRAME[:2]), expected["interval"])
    assert (table.aic, table.column_tests["kind"].p_value) == pytest.approx(
        (expected["aic"], expected["p_value"])
    )
    assert table.names[-1] in str(table)


def test_other_pickles(others):
    assert_allclose(others["pipeline"].predict_proba(X[:2]), ANSWERS["pipeline"])
    assert others["path"].names.tolist() == ANSWERS["path"]["names"]
    assert others["path"].coef(3).tolist() == ANSWERS["path"]["coef"]
    assert others["diagnostics"].leverage[:3].tolist() == ANSWERS["diagnostics"]
    assert list(others["bias-variance"]) == ANSWERS["bias-variance"]
    table = others["ridge-each"].summary(X, np.c_[Y, -Y], target=0)
    assert_allclose(table.std_error, ANSWERS["ridge-each"])
    categories = fg.Categories({"kind": "q"}, "level", "zero")
    assert others["categories"] == categories
    unfitted = fg.GLM(fg.Tweedie(1.2), penalty=fg.Lp(0.5), categories=categories)
    assert others["unfitted"].get_params() == unfitted.get_params()


@pytest.mark.parametrize("damage", ["scale", "loss"])
def test_a_damaged_state_of_sgd_never_reaches_a_kernel(tmp_path, damage):
    _, document, arrays = container.read(FOLDER / "sgd-regressor.fastglm")
    state = document["state"]["_state"]["SGDState"]
    if damage == "scale":
        arrays[state["records"]["array"]][0, 1] = -1e9
    else:
        state["rule"]["SGDRule"]["loss"]["tuple"][0] = 99
    body = b"".join(container.pieces(document, arrays, 1))
    (tmp_path / "model").write_bytes(body + container.checksum_of([body]))
    with pytest.raises(ValueError, match="no valid model"):
        fg.load(tmp_path / "model")
