"""The present format: its manual page, its required keys, and pickles of it."""

import io
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import skops.io as skops
from helpers import zoo
from helpers.zoo import FRAME, X, Y
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

import fastglm as fg
from fastglm.design.schema import Term
from fastglm.persistence import container
from fastglm.persistence.records import RECORDS

MANUAL = (Path(__file__).parents[2] / "docs" / "saving.md").read_text()


@pytest.fixture(scope="module")
def models():
    return zoo.models()


def documented(heading):
    """The names in the first and the second column of each row of a table in the manual."""
    rows = MANUAL.partition(f"| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    return [[re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:3]] for row in rows]


def test_the_manual_lists_every_record_with_its_fields(models):
    expected = {tag: record.fields.split() for tag, record in RECORDS.items()}
    assert expected["Schema"] == list(models["ridge"]._fitted.schema.document())
    assert {tag: names for (tag,), names in documented("Record")} == expected


def terms_in(node):
    if isinstance(node, dict):
        yield from [node] if "kind" in node else []
        node = list(node.values())
    for part in node if isinstance(node, list) else []:
        yield from terms_in(part)


def test_the_manual_lists_every_kind_of_term_with_its_fields(models):
    schemas = [model._fitted.schema.document() for model in models.values() if hasattr(model, "coef_names_")]
    found = {term["kind"]: list(term)[1:] for schema in schemas for term in terms_in(schema["terms"])}
    assert found.keys() == {kind for kind, term in Term.kinds.items() if not term.__abstractmethods__} - {
        "Part"
    }
    assert {kind: names for kinds, names in documented("Term") for kind in kinds} == found


def test_every_key_is_documented_and_required(models, tmp_path):
    path, found = tmp_path / "model", set()
    for model in models.values():
        model.save(path)
        _, document, arrays = container.read(path)
        assert not [name for name in document["state"] if name.startswith("_")]
        for key in document["model"]:
            lacking = {name: value for name, value in document["model"].items() if name != key}
            body = b"".join(container.pieces(document | {"model": lacking}, arrays))
            path.write_bytes(body + container.checksum_of([body]))
            with pytest.raises(ValueError, match=key):
                fg.load(path)
        found |= document["model"].keys()
    assert found == {key for keys, _ in documented("Key of `model`") for key in keys}


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("fastglm."), f"{module}.{name} is private"
        return super().find_class(module, name)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_of_any_protocol_names_only_public_classes(models, protocol):
    path = fg.regularization_path(FRAME, Y, alphas=2)
    copies, path_copy = PublicOnly(io.BytesIO(pickle.dumps((models, path), protocol))).load()
    assert_array_equal(path_copy.names, path.names)
    for name, model in models.items():
        table = zoo.data_for(model)[0]
        assert list(copies[name].predict(table)[0:1].ravel()) == list(model.predict(table)[0:1].ravel())


@pytest.mark.parametrize(
    ("options", "cov_type"),
    [
        ({}, "nonrobust"),
        ({"formula": "s(a, k=5) + kind", "monotone": {"a": "increasing"}}, "nonrobust"),
        ({"formula": "a + b | kind"}, "HC1"),
        ({"formula": "a + C(lone)"}, "HC0"),
    ],
)
def test_a_pickled_result_names_only_public_classes(options, cov_type):
    frame = FRAME.assign(lone=np.arange(len(Y)) == 0) if "formula" in options else FRAME
    model = fg.GLM("gamma", **options).fit(frame, Y)
    table = model.summary(frame, Y, cov_type)
    results = [table, table.test("a"), table.column_tests, model.marginal_effects(frame, Y)]
    if not options:
        results += [model.diagnostics(frame, Y), fg.bias_variance(model, frame, Y, frame, Y, n_rounds=2)]
    results += [] if "monotone" in options else [model.anova(frame, Y)]
    copies = PublicOnly(io.BytesIO(pickle.dumps(results))).load()
    assert list(map(repr, copies)) == list(map(repr, results))
    if "|" not in options.get("formula", ""):
        assert_array_equal(copies[0].predict_interval(frame), table.predict_interval(frame))


def test_a_pickle_of_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="newer format"):
        fg.Ridge().__setstate__(fg.Ridge().__getstate__() | {"format": container.VERSION + 1})


def test_skops_needs_to_trust_only_public_classes(models):
    for model in models.values():
        content, table = skops.dumps(make_pipeline(model)), zoo.data_for(model)[0]
        untrusted = skops.get_untrusted_types(data=content)
        assert not [name for name in untrusted if re.match(r"fastglm\.\w+\.", name)]
        assert_array_equal(skops.loads(content, untrusted).predict(table), model.predict(table))


class Counts(fg.Tweedie):
    pass


class Noted(fg.GLM):
    def __init__(self, family="gaussian", note="a"):
        super().__init__(family)
        self.note = note


def test_code_of_the_user_pickles_and_is_refused_by_save(tmp_path):
    model = Noted(Counts(1.0), "b").fit(X, Y)
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.note, type(copy.family_)) == ("b", Counts)
    assert_array_equal(copy.summary(X, Y).std_error, model.summary(X, Y).std_error)
    with pytest.raises(ValueError, match=r"family cannot be saved: Counts is a class of your own.* Pickle"):
        fg.GLM(Counts(1.0)).fit(X, np.ceil(Y)).save(tmp_path / "model")


def test_a_pickle_keeps_attributes_that_a_file_may_not_set(tmp_path):
    model = fg.Ridge().fit(X, Y)
    model.score, model._note = None, "kept"
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.score, copy._note) == (None, "kept")
    with pytest.raises(ValueError, match=r"would replace Ridge\.score"):
        model.save(tmp_path / "model")
