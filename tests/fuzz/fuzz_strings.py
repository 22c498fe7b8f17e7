"""Feed sliced, nested and damaged Arrow columns to the string reader.

A sound column must be read as Arrow itself reads it. A damaged one must work or raise ValueError, and never
crash. Run `PYTHONPATH=tests python -m fuzz.fuzz_strings SECONDS [SEED]`.
"""

import sys
import time
from collections import Counter

import numpy as np
import pyarrow as pa

from fastglm.design.schema import Hashed, Schema
from fastglm.inputs.tables import open_table

LETTERS = list("ab\0 é𝄞")
HASHED = Schema(1, ["a"], [Hashed([("a",), ("a", "a")], 20)])


def draw_array(rng):
    lengths = rng.integers(rng.choice([2, 14, 40]), size=rng.integers(1, rng.choice([4, 300])))
    texts = [
        None if rng.random() < 0.1 else "".join(LETTERS[k] for k in rng.integers(6, size=n)) for n in lengths
    ]
    array = pa.array(texts, [pa.string(), pa.large_string(), pa.string_view()][rng.integers(3)])
    if rng.random() < 0.3:
        kind = rng.choice(["int8", "uint16", "int32", "int64"])
        array = pa.DictionaryArray.from_arrays(
            rng.integers(min(len(array), 99), size=200).astype(kind), array
        )
    if rng.random() < 0.3:
        starts = np.sort(rng.integers(len(array) + 1, size=len(array) + 1))
        array = (pa.ListArray if rng.random() < 0.5 else pa.LargeListArray).from_arrays(starts, array)
    return array


def damage(array, rng):
    """Change bytes of the offsets, views or indices in place, but for the last, which gives the size."""
    while hasattr(array, "values") and rng.random() < 0.5:
        array = array.values
    places = np.frombuffer(array.buffers()[1], np.uint8)
    if (count := min(len(places), 4 * len(array)) - 8) > 0:
        places[rng.integers(count, size=3)] = rng.choice([0, 1, 13, 127, 128, 255], 3)


def read(table):
    design, view = HASHED.encode(open_table(table)), open_table(table)
    levels, codes = view.factorized("a") if view.column("a").kind != "lists" else ([], [])
    return design.csr.indices.tolist(), [levels[code] for code in codes]


def main(seconds, seed=0):
    rng, outcomes, end = np.random.default_rng(seed), Counter(), time.monotonic() + seconds
    while time.monotonic() < end:
        array = draw_array(rng)
        first, middle = sorted(rng.integers(len(array), size=2))
        table = pa.table({"a": pa.chunked_array([array[first:middle], array[middle:]])})
        rows = table.to_pylist()
        hashes, texts = read(table)
        assert hashes == HASHED.encode(open_table(rows)).csr.indices.tolist()
        assert not texts or texts == [row["a"] for row in rows]
        damage(array, rng)
        try:
            read(table)
            outcomes["read"] += 1
        except ValueError:
            outcomes["refused"] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
