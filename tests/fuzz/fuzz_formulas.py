"""Fit random formulas, some of them mistyped: `PYTHONPATH=tests python -m fuzz.fuzz_formulas SECONDS [SEED]`.

Each must raise ValueError on purpose, or give a model that predicts the same from a frame, from one row as a
dict, and after `save` and `load`. It prints the others, and then exits with 1.
"""

import faulthandler
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal

import fastglm as fg

rng, N_ROWS = np.random.default_rng(0), 150
FRAME = pd.DataFrame(
    {
        "y": rng.poisson(2, N_ROWS),
        "x": rng.uniform(0.1, 3, N_ROWS),
        "z": rng.standard_normal(N_ROWS).astype(np.float32),
        "net pay": rng.integers(1, 4, N_ROWS),
        "one": 1.0,
        "a": rng.choice(["p", "q", "é"], N_ROWS),
        "b": pd.Categorical(rng.integers(7, size=N_ROWS), range(9), ordered=True),
        "flag": rng.random(N_ROWS) < 0.3,
    }
)
# A capital word stands for any of its alternatives.
GRAMMAR = {
    "FORMULA": ["y ~ SUM", "y ~ SUM", "SUM", "log1p(y) ~ SUM", "y ~ 0 + SUM", "y ~ SUM | FACTOR + FACTOR"],
    "SUM": ["TERM", "TERM + SUM", "TERM + SUM", "TERM * TERM", "TERM:TERM + SUM", "TERM / TERM", "MORE"],
    "MORE": ["(SUM) ** COUNT", "SUM - TERM", "TERM %in% TERM", "(SUM):TERM", "SUM - 1", ". - TERM"],
    "TERM": [
        *["NUMBER", "FACTOR", "FACTOR", "I(VALUE)", "C(`net pay`, base=COUNT)", "C(VALUE)", "offset(VALUE)"],
        *["poly(VALUE, COUNT)", "poly(VALUE, COUNT, raw=True)", "bs(VALUE, df=COUNT)", "cr(VALUE, df=COUNT)"],
        *["bs(VALUE, knots=LIST, degree=COUNT)", "bs(VALUE, df=5, lower_bound=CONSTANT)", "re(FACTOR)"],
        *["cr(VALUE, knots=LIST)", "cut(VALUE, COUNT)", "cut(VALUE, LIST)", "s(VALUE, k=COUNT, by=FACTOR)"],
        "s(VALUE)",
    ],
    "VALUE": [*["NUMBER"] * 6, "log(VALUE)", "exp(VALUE)", "VALUE * CONSTANT", "NUMBER / (VALUE)", "FACTOR"],
    "NUMBER": ["x", "x", "z", "z", "`net pay`", "one"],
    "FACTOR": ["a", "b", "flag"],
    "COUNT": [*"2334455", "0", "1", "19", "-1", "2.5", "1e9", "None"],
    "CONSTANT": ["0", "1", "2", "-1", "0.5", "1e-300", "1e300", "Inf"],
    "LIST": ["[1, 2]", "[-Inf, 1, Inf]", "[]", "c(CONSTANT, CONSTANT)", "[CONSTANT, CONSTANT, CONSTANT]"],
}
TYPOS = [*"()[]{}~|+-*/:^,.=`'\"%#\\ \n\0é1", "**", "lambda", "[[", "9" * 30]
MODELS = [fg.GLM, fg.Ridge, lambda **given: fg.GLM("poisson", alpha=0.01, **given), fg.SGDRegressor]


def expanded(text, draw):
    return re.sub(r"[A-Z]{3,}", lambda word: expanded(draw.choice(GRAMMAR[word[0]]), draw), text)


def draw_formula(draw):
    text = expanded("FORMULA", draw)
    for _ in range(draw.choice([0, 0, 0, 1, 3])):
        place = draw.randrange(len(text) + 1)
        text = text[:place] + draw.choice([*TYPOS, ""]) + text[place + draw.randrange(2) :]
    return text


def try_model(model, path):
    try:
        model.fit(FRAME, None if "~" in model.formula else FRAME.y)
    except ValueError as error:
        assert traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise"), error
        return "refused"
    expected = model.predict(FRAME)
    assert not np.isnan(expected).any()
    assert len(model.coef_names_) == len(model.coef_)
    assert_allclose(model.predict(FRAME.iloc[0].to_dict()), expected[:1], 1e-5, 1e-5)
    model.save(path)
    assert_array_equal(fg.load(path).predict(FRAME), expected)
    return "fitted"


def fuzz(seconds, seed=0):
    outcomes, end = Counter(), time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        while time.monotonic() < end or outcomes.total() < 60:
            draw = random.Random(own := seed + outcomes.total())
            model = draw.choice(MODELS)(formula=draw_formula(draw))
            try:
                outcomes[try_model(model, Path(folder, "model"))] += 1
            except Exception as error:
                print(f"seed {own}: {type(model).__name__} {model.formula!r}: {error!r:.300}", flush=True)
                outcomes["failed"] += 1
    return outcomes


if __name__ == "__main__":
    faulthandler.enable()
    print(found := fuzz(*map(int, sys.argv[1:])))
    sys.exit(found["failed"] > 0)
