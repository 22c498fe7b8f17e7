"""Text that is probably not a factor: numbers, dates, IDs, and levels that were typed in two ways."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

from fastglm.exceptions import warn

FEW_LEVELS = 12  # so few dates, doses or names are a factor as likely as not
MOST_SAMPLED = 500  # levels whose spelling is looked at
MOST_FOLDED = 10_000  # among more levels, as among generated IDs, some differ only in case by chance
STRAY_SHARE = 0.1  # of the levels, which may be unlike the others
ID_SHARE = 2 / 3  # levels for each row; a panel of two waves has a half
MOST_UNITS = 3  # as in "900 g", "1.2 kg"

PLAIN_INTEGER = re.compile(r"-?\d+")
LETTERED_CODE = re.compile(r"[A-Za-z]\d+|\d+[A-Za-z]")  # as where family 136 is followed by 136A
SPELLED_NUMBER = re.compile(r"\s*[-+(\u2212]?[$€£]?\s*\.?\d[\d.,'\s]*([eE][-+]?\d+)?\s*[%$€£)]?\s*")
SPELLED_MISSING = {"", "-", ".", "?", "#n/a", "n/a", "na", "nan", "none", "null"}
UNIT = r"([^\d\s.,+-][^\d]{0,11}[23]?)"
UNIT_AFTER = re.compile(rf"[-+\u2212<>~$€£]?\s*\.?\d[\d.,']*\s*{UNIT}")
UNIT_BEFORE = re.compile(r"([A-Z]{3} |[^\w\s#]\s?)-?\d[\d.,']*")
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
NAMED_DAY = rf"(\d\d?[- ]?{MONTH}|{MONTH} \d\d?,?)[- ]?\d{{2,4}}"
DAY = rf"\d{{4}}([-/.]\d\d?){{2}}|(\d\d?[-/.]){{2}}(\d\d){{1,2}}|{NAMED_DAY}"
TIME = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?( ?(z|[a-z]{3,4}|[-+]\d\d:?(\d\d)?))?"
DATE = re.compile(
    rf"([a-z]{{3,9}},? )?({DAY})([t ,]+{TIME})?|{TIME}|\d{{4}}(-[01]\d|[- ]?q[1-4])", re.IGNORECASE
)

IF_LEVELS = (
    "If each value is a level, give the column a categorical type or name it in Categories(columns=...)."
)


def check_text(name: Any, levels: list[str], n_rows: int | None) -> None:
    """Refuse or warn of the distinct strings of a training column. A stream has no count of its rows."""
    sample = [level for level in levels[:: 1 + len(levels) // MOST_SAMPLED] if not _is_spelled_missing(level)]
    warn_of_twins(f"In column {name!r}, the levels", levels)
    if _most(sample, SPELLED_NUMBER.fullmatch, 2 * STRAY_SHARE):
        _refuse_spelled_numbers(name, levels)
    if len(levels) <= FEW_LEVELS:
        return
    sample = [level.strip() for level in sample]
    if dates := _most(sample, DATE.fullmatch):
        cause, remedy = f"dates or times as text, such as {dates[0][0]!r}", "Derive numbers from them."
    elif amounts := _amounts(sample):
        cause, remedy = f"numbers with a unit, such as {amounts[0][0]!r}", "Convert it to numbers."
    elif n_rows and len(levels) > ID_SHARE * n_rows:
        cause, remedy = f"a different text in most of its {n_rows:,} rows, as an ID does", "Drop it."
    else:
        return
    warn(f"Column {name!r} holds {cause}, and so makes {len(levels):,} levels. {remedy} {IF_LEVELS}")


def _is_spelled_missing(level: str) -> bool:
    return level.strip().lower() in SPELLED_MISSING


def _most(texts: list[str], match: Callable[[str], Any], stray_share: float = STRAY_SHARE) -> list[Any]:
    """The matches, if all but a few of the texts have one."""
    matches = list(filter(None, map(match, texts)))
    return matches if len(texts) - len(matches) <= stray_share * len(texts) else []


def _amounts(texts: list[str]) -> list[Any]:
    matches = _most(texts, UNIT_AFTER.fullmatch) or _most(texts, UNIT_BEFORE.fullmatch)
    return matches if len({match[1].lower() for match in matches}) <= MOST_UNITS else []


def _refuse_spelled_numbers(name: Any, levels: list[str]) -> None:
    """Text such as "1,5", or "12" beside "n/a" or a stray word, is more likely a bad parse than levels."""
    if not (odd := [level for level in levels if not PLAIN_INTEGER.fullmatch(level)]):
        return
    present = [level for level in odd if not _is_spelled_missing(level)]
    words = [level for level in present if not SPELLED_NUMBER.fullmatch(level)]
    if len(words) > STRAY_SHARE * (len(levels) - len(odd) + len(present)):
        return
    strays = words or [level for level in odd if _is_spelled_missing(level)]
    message = (
        f"Column {name!r} holds numbers as text, {'and also' if strays else 'such as'} "
        f"{(strays or odd)[0]!r}. If it is a quantity, convert it to numbers. {IF_LEVELS}"
    )
    if not all(map(LETTERED_CODE.fullmatch, odd)):
        raise ValueError(message)
    warn(message)


def _folded(text: str) -> str:
    if text.isdigit():
        return text.lstrip("0") or "0"
    if text.isascii() and text.isalnum():
        return text.lower()
    return unicodedata.normalize("NFKC", " ".join(text.split()).removesuffix(".") or text).casefold()


def warn_of_twins(subject: str, texts: list[str]) -> None:
    """Of distinct texts, "yes" and "Yes " are more likely one that was typed twice."""
    keys = list(map(_folded if len(texts) <= MOST_FOLDED else str.strip, texts))
    if keys != texts and len(set(keys)) < len(texts):
        seen: dict[str, str] = {}
        a, b = next((a, b) for key, b in zip(keys, texts, strict=True) if (a := seen.setdefault(key, b)) != b)
        how = (
            "spaces" if a.split() == b.split() else "case" if a.lower() == b.lower() else "how they are typed"
        )
        warn(f"{subject} {a!r} and {b!r} differ only in {how}, and are kept apart.")
