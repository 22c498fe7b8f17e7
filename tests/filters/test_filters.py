import multiprocessing
import pickle
import signal
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers.memory import assert_flat_memory
from helpers.storages import STORAGES, patchy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import wavfile
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

import fastglm as fg
from fastglm import reference

FILTERS = [fg.LMS(5, 0.02, leakage=0.01), fg.NLMS(5), fg.RLS(5, forgetting=0.99)]
PATH = np.array([1.0, -0.5, 0.25, 0.1, 0.0])


@pytest.fixture(params=FILTERS, ids=lambda model: type(model).__name__)
def model(request):
    return clone(request.param)


def system(rng, n=500, noise=0.01):
    x = rng.standard_normal(n)
    return x, np.convolve(x, PATH)[:n] + noise * rng.standard_normal(n)


def assert_textbook(model, rule, x, d, *args, tol=1e-10):
    rows = reference.delay_line(x, model.n_taps)
    weights, errors = rule(rows, d, *args)
    for inputs in (x, rows):
        output, error = model.reset().adapt(inputs, d)
        assert_allclose(error, errors, rtol=tol, atol=tol)
        assert_array_equal(error, d - output)
        assert_allclose(model.coef_, weights, rtol=tol, atol=tol)
        assert_allclose(model.predict(inputs), rows @ model.coef_, rtol=tol, atol=tol)


@pytest.mark.parametrize("n_taps", [1, 2, 3, 7, 8, 9, 16, 17, 33, 130])
def test_kernels_follow_the_textbook(kernels, rng, n_taps):
    x, d = system(rng, 301)
    for leakage in (0.0, 0.3):
        step = 0.1 / n_taps
        assert_textbook(fg.LMS(n_taps, step, leakage), reference.lms, x, d, step, leakage)
        for eps in (None, 0.1):
            assert_textbook(fg.NLMS(n_taps, 0.7, eps, leakage), reference.nlms, x, d, 0.7, eps, leakage)
    for forgetting in (1.0, 0.995):
        assert_textbook(fg.RLS(n_taps, forgetting, 0.1), reference.rls, x, d, forgetting, 0.1, tol=1e-8)


@pytest.mark.parametrize("eps", [None, 0.0, 1e-20])
def test_a_whisper_after_a_bang(kernels, rng, eps):
    x = rng.standard_normal(1000) * np.repeat([0, 1e6, 1e-6, 0, 1], 200)
    d = np.convolve(x, PATH)[:1000] + 1e-7 * rng.standard_normal(1000)
    weights, errors = reference.nlms(reference.delay_line(x, 12), d, 0.5, eps)
    model = fg.NLMS(12, eps=eps)
    assert_allclose(model.adapt(x, d)[1][420:], errors[420:], atol=1e-9)
    assert_allclose(model.coef_, weights, atol=1e-9)


@given(st.sampled_from(FILTERS), st.lists(st.integers(0, 300), max_size=8), st.booleans())
def test_chunks_equal_the_whole(template, cuts, as_rows):
    x, d = system(np.random.default_rng(0), 300)
    x = reference.delay_line(x, 5) if as_rows else x
    whole, chunked = clone(template), clone(template)
    parts = zip(np.split(x, sorted(cuts)), np.split(d, sorted(cuts)), strict=True)
    errors = np.concatenate([chunked.adapt(*part)[1] for part in parts])
    assert_allclose(errors, whole.adapt(x, d)[1], atol=1e-11)
    assert_allclose(chunked.coef_, whole.coef_, atol=1e-12)


def test_one_sample_at_a_time(model, rng):
    x, d = system(rng, 60)
    expected = clone(model).adapt(x, d)[1]
    for inputs in (x.tolist(), reference.delay_line(x, 5)):
        model.reset()
        assert_allclose([model.adapt(*pair)[1] for pair in zip(inputs, d, strict=True)], expected, atol=1e-11)


def test_a_signal_longer_than_a_piece(model, rng):
    x, d = system(rng, 140_000)
    by_rows = clone(model).adapt(reference.delay_line(x, 5), d)[1]
    assert_allclose(model.adapt(x, d)[1], by_rows, atol=1e-10)
    assert_allclose(model.predict(x), np.convolve(x, model.coef_)[: len(x)], atol=1e-12)


@pytest.mark.parametrize("storage", STORAGES)
def test_every_storage_of_rows(model, rng, storage):
    X = patchy(rng, 60, 5)
    expected = clone(model).fit(X, X @ PATH)
    assert_array_equal(model.fit(STORAGES[storage](X), X @ PATH).coef_, expected.coef_)
    assert_array_equal(model.predict(STORAGES[storage](X)), expected.predict(X))


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda v, dtype=dtype: v.astype(dtype) for dtype in ("i2", ">i4", "f4", np.longdouble, object)),
        lambda v: v[:, None],
        lambda v: np.repeat(v, 2)[::2],
        lambda v: np.frombuffer(b"." + v.tobytes(), offset=1),
        lambda v: v.tolist(),
        pd.Series,
        pd.DataFrame,
    ],
)
def test_every_kind_of_signal(rng, convert):
    x, d = (np.round(5000 * values) for values in system(rng, 100))
    assert_array_equal(fg.NLMS(5).adapt(convert(x), convert(d)), fg.NLMS(5).adapt(x, d))


@pytest.mark.parametrize("kind", [fg.NLMS, fg.RLS])
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_defaults_work_in_any_units(rng, kind, unit):
    x, d = system(rng)
    assert_allclose(kind(5).fit(x * unit, d * unit).coef_, kind(5).fit(x, d).coef_, atol=1e-10)
    assert_allclose(kind(5).fit(x * unit, d).coef_ * unit, PATH, atol=0.03)


def test_rls_is_weighted_ridge_regression(rng):
    X, d, start = rng.standard_normal((80, 4)), rng.standard_normal(80), np.arange(4.0)
    weights, penalty = 0.97 ** np.arange(80)[::-1], 0.97**80 * 2
    expected = np.linalg.solve(X.T * weights @ X + penalty * np.eye(4), X.T * weights @ d + penalty * start)
    assert_allclose(fg.RLS(4, 0.97, 2.0, start).fit(X, d).coef_, expected)


@pytest.mark.parametrize("delta", [None, 0.01])
def test_rls_outlasts_silence_and_a_pure_tone(rng, delta):
    model, tone = fg.RLS(5, 0.9, delta), np.sin(0.3 * np.arange(20_000))
    model.adapt(0 * tone, 0 * tone)
    assert np.std(model.adapt(tone, tone + 0.01 * rng.standard_normal(20_000))[1][100:]) < 0.02
    model.adapt(0 * tone, 0 * tone)
    assert_allclose(model.partial_fit(*system(rng)).coef_, PATH, atol=0.02)


def test_a_pickled_filter_goes_on_exactly(model, rng):
    x, d = system(rng)
    copy = pickle.loads(pickle.dumps(model.fit(x[:251], d[:251])))
    assert_array_equal(copy.adapt(x[251:], d[251:]), model.adapt(x[251:], d[251:]))


def test_fit_reset_and_initial_weights(model, rng):
    x, d = system(rng, noise=0)
    with pytest.raises(NotFittedError):
        model.predict(x)
    first = model.fit(x, d).coef_
    assert_array_equal(model.fit(x, d).coef_, first)
    assert not model.reset().coef_.any()
    started = clone(model).set_params(initial_weights=(start := PATH.copy()))
    assert_allclose(started.predict(x), d, atol=1e-12)
    assert_array_equal(started.fit(x, -d).reset().coef_, PATH)
    assert_array_equal(start, PATH)


def test_predict_can_resume_and_changes_nothing(model, rng):
    x, d = system(rng)
    before = pickle.dumps(model.fit(x[:300], d[:300]))
    assert_allclose(model.predict(x[300:], resume=True), model.predict(x)[300:], atol=1e-12)
    assert pickle.dumps(model) == before


def test_grid_search(rng):
    search = GridSearchCV(fg.LMS(5), {"step_size": [1e-4, 0.05]}).fit(*system(rng))
    assert search.best_params_ == {"step_size": 0.05}


@pytest.mark.parametrize(("kind", "step"), [(fg.LMS, 0.5), (fg.LMS, 1e200), (fg.NLMS, 2.2)])
@pytest.mark.parametrize("chunk", [1, 500])
def test_divergence_is_refused_while_still_finite(kernels, rng, kind, step, chunk):
    x, d = system(rng)
    model = kind(5, step).reset()
    with pytest.raises(fg.DivergenceError, match=r"step_size=[\d.]+ is safe"):
        for start in range(0, 500, chunk):
            before = pickle.dumps(model)
            model.adapt(x[start : start + chunk], d[start : start + chunk])
    assert pickle.dumps(model) == before
    assert np.abs(model.coef_).max() < 1e4
    model.set_params(step_size=model.safe_step_size(x))
    assert_allclose(model.partial_fit(x, d).coef_, PATH, atol=0.05)


@given(st.integers(0, 10_000), st.integers(1, 40))
def test_steps_below_twice_the_safe_one_are_accepted(seed, n_taps):
    x, d = np.random.default_rng(seed).standard_cauchy((2, 200))
    safe = fg.LMS(n_taps).safe_step_size(x)
    assert safe == pytest.approx(1 / (reference.delay_line(x, n_taps) ** 2).sum(axis=1).max())
    assert np.isfinite(fg.LMS(n_taps, 1.99 * safe).fit(x, d).coef_).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 40, 99])
@pytest.mark.parametrize("name", "xd")
def test_missing_values_are_refused(model, rng, value, place, name):
    data = dict(zip("xd", system(rng, 100), strict=True))
    before = pickle.dumps(model.fit(*data.values()))
    data[name][place] = value
    for x in (data["x"], reference.delay_line(data["x"], 5)):
        with pytest.raises(ValueError, match=f"{name} contains NaN or infinity, first in row {place}"):
            model.adapt(x, data["d"])
    if name == "x":
        with pytest.raises(ValueError, match="x contains NaN"):
            model.predict(data["x"])
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("x", "d", "message"),
    [
        ([1j, 2], [1, 2], "Complex"),
        ([1, 2], [1j, 2], "Complex"),
        (sp.csr_array(1j * np.ones((2, 5))), [1, 2], "Complex"),
        ([1, 2, 3], [1, 2], "x has 3 samples and d has 2"),
        (np.ones((3, 2)), [1, 2, 3], "n_taps=5"),
        ([1, 2], np.ones((2, 2)), "each channel"),
        (["a", "b"], [1, 2], "must hold numbers"),
        ([1, 2], None, "d must be"),
        (np.ma.masked_equal([1, 2], 1), [1, 2], "masked"),
        (np.full(80, 1e200), np.ones(80), "overflow"),
    ],
)
def test_bad_input_is_named(model, x, d, message):
    with pytest.raises(ValueError, match=message):
        model.adapt(x, d)
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (fg.LMS(0), "n_taps"),
        (fg.RLS(10**5), "at most 8,192"),
        (fg.LMS(step_size=-1), "step_size"),
        (fg.LMS(leakage=99), "leakage"),
        (fg.NLMS(eps="small"), "eps"),
        (fg.RLS(forgetting=0), "forgetting"),
        (fg.RLS(delta=0), "delta"),
        (fg.LMS(initial_weights=[1, 2]), "initial_weights"),
    ],
)
def test_bad_parameters_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.adapt([1.0], [1.0])


def test_changes_between_calls_are_refused(model, rng):
    frame = pd.DataFrame(rng.standard_normal((9, 5)), columns=list("abcde"))
    model.fit(frame, frame["a"])
    with pytest.raises(ValueError, match="columns"):
        model.predict(frame[list("edcba")])
    with pytest.raises(ValueError, match="Call reset"):
        model.set_params(n_taps=6).adapt(1.0, 1.0)


@pytest.mark.parametrize("kind", [fg.NLMS, fg.RLS])
def test_an_endless_signal_keeps_memory_flat(rng, kind):
    model, x = kind(5), rng.standard_normal(1000)
    assert_flat_memory(lambda i: model.adapt(x[i % 1000], x[i % 1000] / 2))


def test_an_interrupted_call_changes_nothing(rng):
    model, x = fg.RLS(300).reset(), rng.standard_normal(2_000_000)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        model.adapt(x, x)
    assert not model.coef_.any()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_adapts(model, rng):
    x, d = system(rng)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(model.fit, (x, d)).get(60).coef_, model.fit(x, d).coef_)


@pytest.mark.parametrize(("kind", "decibels"), [(fg.NLMS, -30), (fg.RLS, -60)])
def test_an_echo_path_learned_from_one_voice_cancels_another(shared_data, rng, kind, decibels):
    first, second = (
        np.concatenate([wavfile.read(file)[1] for file in sorted(shared_data.glob(f"speech/*{voice}*.wav"))])
        for voice in ("aew", "axb")
    )
    path = rng.standard_normal(128) * np.exp(-np.arange(128) / 30) / 8
    microphone = np.convolve(first, path)[: len(first)] + 3 * rng.standard_normal(len(first))
    model = kind(128).fit(first, microphone.round().astype(np.int16))
    echo = np.convolve(second, path)[: len(second)]
    assert 10 * np.log10(np.var(echo - model.predict(second)) / np.var(echo)) < decibels
    assert np.corrcoef(model.coef_, path)[0, 1] > 0.97


@pytest.mark.parametrize("ramp", [1, 300, 3000])
@pytest.mark.parametrize(("n_quiet", "level"), [(5, 1e-6), (4000, 3e-5), (4000, 1e-3), (300, 1e-100)])
@pytest.mark.parametrize("n_taps", [8, 64, 256])
def test_nlms_does_not_make_the_echo_louder_after_a_quiet_start(kernels, rng, n_taps, n_quiet, level, ramp):
    x = np.r_[np.full(n_quiet, level), np.geomspace(level, 0.2, ramp), np.full(4000, 0.2)]
    x *= rng.standard_normal(len(x))
    path = 0.2 * rng.standard_normal(n_taps) * np.exp(-np.arange(n_taps) / 10)
    d = np.convolve(x, path)[: len(x)] + 0.003 * rng.standard_normal(len(x))
    errors = fg.NLMS(n_taps).adapt(x, d)[1]
    assert errors @ errors < 0.5 * d @ d
    assert abs(errors).max() <= 2 * abs(d).max()
    if n_taps == 8:
        assert_allclose(errors, reference.nlms(reference.delay_line(x, 8), d, 0.5)[1], atol=1e-9)
