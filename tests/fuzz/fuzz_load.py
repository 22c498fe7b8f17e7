"""Mutate saved models, load them and use them: PYTHONPATH=tests python -m fuzz.fuzz_load SECONDS [FIRST_SEED]

Most mutants get a right checksum, as a file made on purpose would. `load` must give a model or raise
ValueError, in little memory. A model that loads may raise anything when it is used, but must not crash.
Each seed is listed in a file before its mutant is tried, so that a crash can be repeated.
"""

import copy
import faulthandler
import json
import random
import sys
import tempfile
import time
import tracemalloc
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from helpers import zoo

import fastglm as fg
from fastglm.persistence import container, values

NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    4,
    7,
    100,
    624,
    625,
    10**5,
    2**31,
    -(2**31),
    2**53,
    2**63,
    10**30,
    0.5,
    1e300,
    -1e300,
]
ODDITIES = [None, True, False, "", "a", [], {}, [[]], {"float": ["nan"]}, {"Softmax": {"n_classes": 3}}]
TAGS = [*values.KINDS, *values.RECORDS, *values.BUILDERS, "array", "scalar", "objects"]


def places(node):
    """Each container in a JSON tree with each of its keys. A long list counts by its ends."""
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
    for key in keys if len(keys) < 40 else (keys[0], keys[-1]):
        yield node, key
        yield from places(node[key])


def mutated_array(array, draw):
    choice = draw.randrange(6)
    if choice < 2 and array.size and array.dtype.kind in "fi":
        array = array.copy()
        odd = [*NUMBERS, np.nan, np.inf, array.flat[draw.randrange(array.size)]]
        array.flat[draw.randrange(array.size)] = np.array(draw.choice(odd), float).astype(array.dtype)
        return array
    if choice == 2:
        return np.zeros_like(array)
    if choice == 3:
        return array.astype(draw.choice(["f4", "f8", "i4", "i8", "u1", "?", "U3"]))
    if choice == 4:
        return draw.choice([array.T, array.ravel(), array[None], array[..., None]])
    shape = list(array.shape) or [1]
    axis = draw.randrange(len(shape))
    shape[axis] = draw.choice(
        [0, 1, 2, 3, shape[axis] // 2, shape[axis] + 1, shape[axis] + 2, 9 * shape[axis]]
    )
    return np.resize(array, shape)


def mutate(document, arrays, corpus, draw):
    choice = draw.randrange(11)
    if choice == 10:  # change a length in most arrays that have it, so that they still agree
        old, new = draw.randrange(1, 6), draw.choice([0, 1, 2, 3, 4, 9, 40])
        for k, array in enumerate(arrays):
            if draw.random() < 0.8:
                arrays[k] = np.resize(array, [new if n == old else n for n in array.shape])
        return
    if choice < 4 and arrays:
        k = draw.randrange(len(arrays))
        with suppress(ValueError):
            arrays[k] = mutated_array(arrays[k], draw)
        return
    other = draw.choice(corpus)[0]
    parent, key = draw.choice(
        list(places([document["state"], document["parameters"], document.get("model")]))
    )
    if choice == 4:
        document["estimator"] = other["estimator"]
        document["parameters"] = {}
    elif choice == 5:
        del parent[key]
    elif choice == 6:  # the same part of another model, or else any part
        donors = list(places(other))
        donor, place = draw.choice([(d, k) for d, k in donors if k == key] or donors)
        parent[key] = copy.deepcopy(donor[place])
    elif choice == 7:
        parent[key] = draw.choice(
            [{draw.choice(TAGS): draw.choice([parent[key], [parent[key]]])}, *copy.deepcopy(ODDITIES)]
        )
    else:
        parent[key] = (
            not parent[key] if isinstance(parent[key], bool) else draw.choice(NUMBERS[: draw.choice([8, 99])])
        )


def mutant(corpus, draw):
    """The bytes of a file, and the data that its original takes."""
    document, arrays, version, data = draw.choice(corpus)
    document, arrays = copy.deepcopy(document), list(arrays)
    for _ in range(draw.choice([1, 1, 2, 3])):
        mutate(document, arrays, corpus, draw)
    header, text, *rest = container.pieces(document, arrays, version)
    if draw.random() < 0.05:  # a table that lies about the arrays
        parent, key = draw.choice(list(places((tree := json.loads(text))["arrays"])))
        parent[key] = draw.choice([*NUMBERS, "O", "<U0", "|V8", "<M8[0s]", "<U999999", [0, 10**9]])
        text = json.dumps(tree).encode()
        header = container.HEADER.pack(container.MAGIC, version, len(text))
    body = bytearray(b"".join([header, text, *rest]))
    for _ in range(draw.choice([0] * 9 + [3])):
        body[draw.randrange(len(body))] = draw.randrange(256)
    return body + container.checksum_of([body]), data


def use(model, X, y):
    """Call all that reaches a kernel, through each of its routes."""
    tables = [X, X[:1], X[:3]] + ([sp.csr_array(X), sp.csr_array(X[:1])] if np.ndim(y) and X is zoo.X else [])
    for name in "coef_", "intercept_", "coef_names_", "sigma_", "coefs_paths_", "state_features_":
        with suppress(Exception):
            getattr(model, name)
    for name in "predict", "predict_proba", "predict_marginals", "score", "partial_fit", "summary", "fit":
        for table in tables[: int(not hasattr(model, "cv")) if name in ("summary", "fit") else None]:
            with suppress(Exception):
                count = table.shape[0] if hasattr(table, "shape") else len(table)
                if name == "fit":
                    model.set_params(max_iter=3, warm_start=True, verbose=False)
                getattr(model, name)(table, *([] if name.startswith("predict") else [y[:count]]))
    for table in tables:
        with suppress(Exception):
            model.predict(table, zoo.GROUPS[: len(table)])  # of `fit_groups`
    if X is zoo.FRAME:
        for table in X.iloc[0].to_dict(), zoo.BLANKS.assign(kind="new"):
            with suppress(Exception):
                model.predict(table)
    with suppress(Exception):
        model.random_state.rand(700)


def fuzz(seconds, seed, folder):
    """Return how many mutants there were, and how many of them loaded."""
    corpus, path = [], folder / "mutant"
    for saved in sorted(zoo.SAVED.glob("*/*.fastglm")):
        version, document, arrays = container.read(saved)
        corpus.append((document, arrays, version, zoo.data_for(fg.load(saved))))
    first, n_loaded, end = seed, 0, time.monotonic() + seconds
    while time.monotonic() < end or seed < first + 50:
        with open(folder / "seeds", "a") as log:
            print(seed, file=log)
        content, data = mutant(corpus, random.Random(seed))
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        seed, model = seed + 1, None
        tracemalloc.start()
        with suppress(ValueError):
            model = fg.load(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        reserves = b'"n_columns"' in content  # SGD's zeros for the columns that it has not seen
        assert reserves or peak < 2**20 + 50 * len(content), f"seed {seed - 1} took {peak} bytes"
        if model is not None:
            n_loaded += 1
            use(model, *data)
    return seed - first, n_loaded


if __name__ == "__main__":
    faulthandler.enable()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        print(f"The seeds are listed in {name}/seeds", flush=True)
        counts = fuzz(float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0, Path(name))
    print("{} mutants, of which {} loaded".format(*counts))
