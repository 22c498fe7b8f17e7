"""Find the people and places in sentences with a CRF.

python examples/tagging.py                       on generated sentences
python examples/tagging.py train.txt test.txt    on CoNLL files: a word a line, its label last
"""

import random
import re
import sys
import time
from pathlib import Path

import fastglm as fg

Sentence = list[tuple[str, str]]  # words with their labels

PATTERNS = [
    "PER flew to LOC on Monday",
    "Yesterday PER met PER in LOC",
    "The train from LOC was late",
    "LOC is where PER grew up",
    "PER is who we asked about LOC",
    "We wrote to PER on Friday",
]


def generate(count: int, rng: random.Random) -> list[Sentence]:
    """Names are random syllables, so only their context tells a person from a place."""

    def fill(slot: str) -> Sentence:
        if slot not in ("PER", "LOC"):
            return [(slot, "O")]
        names = ["".join(rng.choices(["ka", "lo", "mi", "ran", "su", "tel", "vo"], k=4)) for _ in range(2)]
        return [(names[0].title(), f"B-{slot}"), (names[1].title(), f"I-{slot}")][: rng.randint(1, 2)]

    return [[pair for slot in rng.choice(PATTERNS).split() for pair in fill(slot)] for _ in range(count)]


def read_conll(path: str) -> list[Sentence]:
    blocks = re.split(r"\n\s*\n", Path(path).read_text(encoding="utf-8-sig").strip())
    return [[(fields[0], fields[-1]) for fields in map(str.split, block.splitlines())] for block in blocks]


def attributes(sentence: Sentence) -> list[dict[str, str | bool]]:
    padded = ["<start>"] * 2 + [word.lower() for word, _ in sentence] + ["<end>"] * 2
    return [
        {
            "suffix": word[-3:],
            "capital": word.istitle(),
            **{f"word[{k}]": padded[t + 2 + k] for k in range(-2, 3)},
        }
        for t, (word, _) in enumerate(sentence)
    ]


def encode(sentences: list[Sentence]) -> tuple[list, list]:
    return list(map(attributes, sentences)), [[label for _, label in sentence] for sentence in sentences]


def main() -> None:
    if len(sys.argv) not in (1, 3):
        sys.exit(__doc__)
    rng = random.Random(0)
    train, test = map(read_conll, sys.argv[1:]) if sys.argv[1:] else (generate(3000, rng), generate(500, rng))
    X, y = encode(train)
    start = time.perf_counter()
    crf = fg.CRF(c1=0.1, c2=0.1, all_possible_transitions=True).fit(X, y)
    print(f"Trained on {sum(map(len, X)):,} tokens in {time.perf_counter() - start:.2f} s")
    print(f"{crf.score(*encode(test)):.2%} of the test tokens are right\n")

    tokens = attributes(test[0])
    for (word, _), label, chances in zip(
        test[0], crf.predict_single(tokens), crf.predict_marginals_single(tokens), strict=True
    ):
        print(f"{word:16}{label:8}{chances[label]:.3f}")

    print("\nThe strongest attributes:")
    for (attribute, label), weight in sorted(crf.state_features_.items(), key=lambda item: -item[1])[:5]:
        print(f"{attribute:24}{label:8}{weight:+.2f}")


if __name__ == "__main__":
    main()
