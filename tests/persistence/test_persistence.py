"""save and load."""

import datetime as dt
import enum
import json
import os
import pickle
import re
import subprocess
import sys
import tracemalloc
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import zoo
from helpers.zoo import FRAME, LABELS, X, Y
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics, model_selection
from sklearn.base import BaseEstimator, clone

import fastglm as fg
from fastglm.persistence import container, values

FILES = sorted(zoo.SAVED.glob("*/*.fastglm"))
NAMES = [path.stem for path in FILES if path.parent.name == f"format-{container.VERSION}"]
NAMES.remove("groups")  # which is no estimator


@pytest.fixture(scope="module")
def models():
    return zoo.models()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("models") / "model"


def reloaded(model, path):
    model.save(path)
    return fg.load(path)


def test_every_estimator_has_a_saved_file(models):
    public = [getattr(fg, name) for name in fg.__all__]
    estimators = {kind for kind in public if isinstance(kind, type) and issubclass(kind, BaseEstimator)}
    assert {type(model) for model in models.values()} == estimators
    assert sorted(models) == sorted(NAMES)


@pytest.mark.parametrize("saved", FILES, ids=lambda saved: f"{saved.parent.name}/{saved.stem}")
@pytest.mark.parametrize("is_pickle", [False, True])
def test_kept_files_open_and_give_the_answers_that_they_gave(saved, is_pickle):
    pickled = saved.with_name("models.pickle")
    model = pickle.loads(pickled.read_bytes())[saved.stem] if is_pickle else fg.load(saved)
    found, expected = zoo.answers(model), json.loads(saved.with_suffix(".json").read_text())
    assert found.pop("labels", None) == expected.pop("labels", None)
    assert found.keys() == expected.keys()
    if saved.stem.startswith("sgd") and saved.parent.name == "format-1":  # it goes on under today's rule
        del expected["after more rows"]
    for key in expected:
        assert_allclose(found[key], expected[key], rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_or_pickled_model_goes_on_exactly_as_one_that_was_not(models, path, name):
    model = models[name]
    before = pickle.dumps(model)
    loaded = reloaded(model, path)
    assert pickle.dumps(model) == before
    assert (type(loaded), vars(loaded).keys()) == (type(model), vars(model).keys())
    assert re.sub("0x[0-9A-F]+", "", repr(loaded)) == re.sub("0x[0-9A-F]+", "", repr(model))
    assert reloaded(clone(model), path).get_params().keys() == model.get_params().keys()
    assert zoo.answers(loaded) == zoo.answers(pickle.loads(before)) == zoo.answers(model)
    assert_array_equal(getattr(loaded, "coef_names_", 0), getattr(model, "coef_names_", 0))


@given(st.lists(st.text(), min_size=2, max_size=300))
def test_a_crf_keeps_attributes_of_any_name(path, names):
    words = [[[name] for name in names]]
    model = fg.CRF().fit(words, [[k % 2 for k in range(len(names))]])
    loaded = reloaded(model, path)
    assert loaded.state_features_ == model.state_features_
    assert loaded.predict_marginals(words)[0] == model.predict_marginals(words)[0]


def test_a_loaded_model_gives_a_summary(path):
    model = fg.PoissonRegressor(0).fit(FRAME, Y)
    assert_array_equal(reloaded(model, path).summary(FRAME, Y).std_error, model.summary(FRAME, Y).std_error)


def test_a_stream_of_sparse_rows_can_be_saved_after_any_row(rng, path):
    rows = (rng.random((150, 6)) < np.linspace(0.9, 0.1, 150)[:, None]) * (3 + rng.random((150, 6)))
    model, saved = fg.SGDRegressor(penalty="elasticnet"), fg.SGDRegressor(penalty="elasticnet")
    for row in rows:
        model.partial_fit(row[None], [row.sum()])
        saved = reloaded(saved.partial_fit(row[None], [row.sum()]), path)
    assert_array_equal(saved.coef_, model.coef_)


DAYS = [dt.date(2024, 1, day) for day in (1, 2, 3)]
LEVELS = {
    "text": ["", 'naïve "☃"\n\0x', "\U0001f600"],
    "integers": [-1, 0, 2**62],
    "floats": [0.1, 2.0, np.inf],
    "dates": DAYS,
    "times": [dt.time(hour) for hour in (1, 2, 3)],
    "timestamps": pd.date_range("2024-03-30", periods=3, tz="Europe/Paris").tolist(),
    "durations": pd.to_timedelta([1, 2, 3], "ns").tolist(),
    "periods": pd.period_range("2024-01", periods=3, freq="M").tolist(),
    "intervals": pd.interval_range(0.0, 1.5, 3).tolist(),
    "decimals": [Decimal("0.10"), Decimal(2), Decimal("3e5")],
    "bytes": [b"a", b"b", b"\xff"],
    "uuids": [uuid.UUID(int=k) for k in range(3)],
    "tuples": [("a", 1), ("a", 2), ("b", 1)],
}


@pytest.mark.parametrize("kind", LEVELS)
def test_labels_and_levels_keep_their_types(path, kind):
    levels, codes = np.fromiter(LEVELS[kind], object), np.arange(120) % 3
    frame = FRAME.assign(kind=pd.Categorical.from_codes(codes, pd.Index(levels, tupleize_cols=False)))
    y = LABELS if kind == "floats" else levels[np.digitize(Y, [2, 5])]
    model = fg.LogisticRegression(categories=fg.Categories({"kind": levels[1]})).fit(frame, y)
    loaded = reloaded(model, path)
    assert_array_equal(loaded.predict_proba(frame), model.predict_proba(frame))
    assert [(type(c), c) for c in loaded.classes_] == [(type(c), c) for c in model.classes_]
    assert loaded.coef_names_.tolist() == model.coef_names_.tolist()


def test_a_missing_level_and_a_polars_frame(path):
    frame = pl.DataFrame({"a": X[:, 0], "kind": ["p", None, "q"] * 40})
    model = fg.Ridge(categories=fg.Categories(missing="level")).fit(frame, Y)
    assert_array_equal(reloaded(model, path).predict(frame[:, ::-1]), model.predict(frame))


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
    | st.dates() | st.datetimes().map(lambda time: time.replace(fold=0)) | st.timedeltas()
    | st.decimals() | st.fractions()
)  # fmt: skip
KEYS = st.text() | st.integers() | st.tuples(st.dates())


@given(
    st.recursive(
        SCALARS, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner), max_leaves=8
    )
)
def test_plain_values_come_back_as_they_were(path, value):
    assert repr(reloaded(fg.Ridge(random_state=value), path).random_state) == repr(value)


@given(
    numpy_st.arrays(
        numpy_st.scalar_dtypes() | numpy_st.unicode_string_dtypes(endianness="="),
        numpy_st.array_shapes(min_dims=0, min_side=0),
    ),
    st.booleans(),
)
def test_arrays_come_back_as_they_were(path, array, transposed):
    array = array.T if transposed else array
    found = reloaded(fg.Ridge(random_state=array), path).random_state
    assert (found.shape, found.dtype) == (array.shape, array.dtype.newbyteorder("="))
    assert found.tobytes() == array.astype(found.dtype).tobytes()
    assert found.flags.writeable and found.flags.aligned


def test_other_parameters(path):
    factors = pd.Series({"a": 2.0, "kind": 0.5})
    model = fg.RidgeCV(range(1, 4), penalty_factor=factors, tol=np.float32(1e-6))
    loaded = reloaded(model, path)
    assert type(loaded.tol) is np.float32
    assert_array_equal(loaded.fit(FRAME, Y).coef_, model.fit(FRAME, Y).coef_)


@pytest.mark.parametrize("name", values.SPLITTERS)
def test_splitters_give_the_same_folds(path, name):
    options = {"PredefinedSplit": [np.arange(12) % 3], "LeavePOut": [2], "LeavePGroupsOut": [2]}.get(name, [])
    splitter = getattr(model_selection, name)(*options)
    if "Shuffle" in name or "Repeated" in name:
        splitter.random_state = np.random.RandomState(1)
    loaded, y = reloaded(fg.LassoCV(cv=splitter), path).cv, np.arange(12) % 2
    groups = np.arange(12) // 2 if "Group" in name else None
    found, expected = ([test.tolist() for _, test in cv.split(y, y, groups)] for cv in (loaded, splitter))
    assert found == expected


@pytest.mark.parametrize("bits", values.BIT_GENERATORS.values())
@pytest.mark.parametrize("kind", [np.random.Generator, np.random.RandomState])
def test_a_random_generator_goes_on_where_it_was(path, kind, bits):
    generator = kind(bits(5))
    generator.standard_normal(3)
    loaded = reloaded(fg.SGDRegressor(random_state=generator), path).random_state
    assert_array_equal(loaded.standard_normal(9), generator.standard_normal(9))


def test_a_named_scorer_is_kept(path):
    loaded = reloaded(fg.RidgeCV(scoring=metrics.get_scorer("neg_mean_absolute_error")), path)
    assert loaded.fit(X, Y).best_score_ == fg.RidgeCV(scoring="neg_mean_absolute_error").fit(X, Y).best_score_


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scoring", lambda model, X, y: 0.0),
        ("scoring", metrics.make_scorer(metrics.mean_pinball_loss, alpha=0.9)),
        ("cv", model_selection.KFold(2).split(X)),
    ],
)
def test_code_among_the_parameters_is_left_out_and_must_be_set_again(path, name, value):
    model = fg.LassoCV(alphas=2, **{name: value}).fit(X, Y)
    with pytest.warns(UserWarning, match=f"saved without {name}") as caught:
        loaded = reloaded(model, path)
    assert caught[0].filename == __file__
    assert_array_equal(reloaded(loaded, path).predict(X), model.predict(X))
    with pytest.raises(ValueError, match=f"not saved: set {name} again"):
        loaded.fit(X, Y)


def test_what_cannot_be_saved_is_refused_and_the_old_file_stays(path):
    class Mine(fg.Ridge):
        pass

    Colour = enum.IntEnum("Colour", "red green")
    fg.Ridge(7).save(path)
    with pytest.raises(ValueError, match="Mine is a subclass"):
        Mine().save(path)
    with pytest.raises(ValueError, match="classes cannot be saved: it holds a Colour"):
        fg.LogisticRegression().fit(X, np.array(list(Colour), object)[1 * (Y > 3)]).save(path)
    assert fg.load(path).alpha == 7


# The file


@pytest.mark.parametrize("name", ["model", "model.npz", "ü .bin", "m" * 250])
def test_the_file_is_at_exactly_the_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    fg.Ridge(3).save(name)
    assert os.listdir() == [name]
    assert fg.load(name).alpha == 3


@pytest.mark.skipif(os.name != "posix", reason="modes, links and pipes")
def test_modes_and_links_are_kept_and_what_is_no_file_is_left_alone(tmp_path):
    real, link, pipe = tmp_path / "real", tmp_path / "link", tmp_path / "pipe"
    real.touch(0o600)
    link.symlink_to(real)
    os.mkfifo(pipe)
    fg.Ridge(3).save(link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777, fg.load(real).alpha) == (True, 0o600, 3)
    for other in pipe, tmp_path:
        with pytest.raises(ValueError, match="not a file"):
            fg.Ridge().save(other)
    with pytest.raises(FileNotFoundError, match=r"absent.model"):
        fg.Ridge().save(tmp_path / "absent" / "model")


@pytest.mark.parametrize("n_taps", [3, 200_000])
def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, n_taps):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    fg.LMS(n_taps, initial_weights=np.ones(n_taps)).save(tmp_path / "model")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fg.LMS(n_taps, initial_weights=np.zeros(n_taps)).save(tmp_path / "model")
    assert (os.listdir(tmp_path), fg.load(tmp_path / "model").initial_weights.sum()) == (["model"], n_taps)


STALLED_SAVE = """
import os, sys, numpy, fastglm
def stall(descriptor):
    print("half written", flush=True)
    sys.stdin.read()
os.fsync = stall
fastglm.LMS(10**6, initial_weights=numpy.ones(10**6)).save(sys.argv[1])
"""


def test_a_process_killed_while_saving_leaves_the_old_file_whole(tmp_path):
    fg.Ridge(3).save(path := tmp_path / "model")
    command = [sys.executable, "-c", STALLED_SAVE, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline().strip() == b"half written"
        child.kill()
    assert max(file.stat().st_size for file in tmp_path.iterdir()) > 10**5
    assert fg.load(path).alpha == 3


def test_a_cut_or_a_change_anywhere_is_refused(tmp_path):
    whole = (zoo.SAVED / "format-1" / "lms.fastglm").read_bytes()
    for k in range(0, len(whole), 3):
        for content in whole[:k], whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :], whole + whole[k:]:
            (path := tmp_path / f"{k}-{len(content)}").write_bytes(content)
            with pytest.raises(ValueError, match="Cannot load"):
                fg.load(path)


def test_foreign_and_newer_files_are_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "pickle").write_bytes(pickle.dumps(Trap()))
    np.savez(tmp_path / "arrays.npz", np.array([Trap()]))
    for name in "pickle", "arrays.npz":
        with pytest.raises(ValueError, match="not a file that fastglm's save wrote"):
            fg.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "newer").write_bytes(container.HEADER.pack(container.MAGIC, container.VERSION + 1, 0))
    with pytest.raises(ValueError, match="newer format"):
        fg.load(tmp_path / "newer")


def forge(path, version, state="{}", arrays="[]", estimator='"Ridge"'):
    head = f'"estimator":{estimator},"parameters":{{"alpha":[1]}},"model":null'
    text = f'{{{head},"state":{state},"arrays":{arrays}}}'
    body = container.HEADER.pack(container.MAGIC, version, len(text)) + text.encode()
    path.write_bytes(body + container.checksum_of([body]))
    return path


FORGERIES = {
    "a function as the estimator": {"estimator": '"load"'},
    "a name from another module": {"state": '{"a_":{"os.system":["true"]}}'},
    "a splitter that is none": {"state": '{"a_":{"splitter":["cross_val_score",{}]}}'},
    "a method": {"state": '{"predict":1}'},
    "the class": {"state": '{"__class__":1}'},
    "deep nesting": {"state": '{"a_":' + "[" * 20_000 + "]" * 20_000 + "}"},
    "a huge array": {"arrays": '[{"dtype":"<f8","shape":[10000000000],"order":"C"}]'},
    "a huge empty array": {"arrays": '[{"dtype":"<f8","shape":[10000000000,0],"order":"C"}]'},
    "an array of pointers": {"arrays": '[{"dtype":"|O","shape":[0],"order":"C"}]'},
    "huge objects": {"state": '{"a_":{"objects":[[10000000000,0],[]]}}'},
    "a copy of a parameter": {"state": '{"a_":{"dict":[{"parameter":"alpha"},[1]]}}'},
    "a huge number": {"state": '{"a_":{"fraction":["1e999999999",1]}}'},
    "huge columns": {"state": '{"_columns":{"Columns":{"count":10000000000}}}'},
    "a generator past its end": {
        "state": '{"a_":{"Generator":[{"dict":[["bit_generator","state"],["MT19937",'
        f'{{"dict":[["pos","key"],[999999999,{[1] * 624}]]}}]]}}]}}}}'
    },
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_file_is_refused_in_little_memory(path, forgery, version):
    assert isinstance(fg.load(forge(path, version)), fg.Ridge)
    forge(path, version, **FORGERIES[forgery])
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"malformed|no valid model"):
        fg.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21


def test_states_that_would_lead_a_kernel_astray_are_refused(path):
    sgd = fg.SGDRegressor().partial_fit(X, Y)
    sgd._state.head[0, 1] = 0  # two places for one column
    with pytest.raises(ValueError, match="do not fit together"):
        sgd.save(path)
    softmax = fg.LogisticRegression().fit(X, LABELS)
    softmax.classes_ = softmax.classes_[:2]
    with pytest.raises(ValueError, match="shapes of coef_"):
        reloaded(softmax, path).predict_proba(X)
    with pytest.raises(ValueError, match="between 0 and 1 for softmax"):
        reloaded(fg.GLM(fg.families.Softmax(2)), path).fit(X, Y + 1e6)


def test_mutated_files_are_refused_or_harmless():
    run = subprocess.run(
        [sys.executable, "-m", "fuzz.fuzz_load", "1"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    n_mutants, n_loaded = map(int, re.findall(r"(\d+) mutants, of which (\d+)", run.stdout)[0])
    assert 0 < n_loaded < n_mutants
