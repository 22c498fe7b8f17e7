"""A table as text, as HTML and as a frame."""

from html import escape
from math import isnan
from textwrap import fill
from typing import Any, NamedTuple

import narwhals as nw

from fastglm._typing import Array

Grid = list[list[str]]


def make_frame(columns: dict[str, Array], backend: str, index: str | None = None) -> Any:
    if backend not in ("pandas", "polars", "pyarrow"):
        raise ValueError(f"backend must be 'pandas', 'polars' or 'pyarrow', not {backend!r}.")
    frame = nw.from_dict(columns, backend=nw.Implementation.from_string(backend))  # type: ignore[arg-type]
    return (nw.maybe_set_index(frame, index) if index else frame).to_native()


class Report(NamedTuple):
    title: str
    facts: Grid  # two names and their values in each row
    grids: list[Grid]  # each under a row of headings
    notes: list[str]


class Reported:
    """A result that prints as its report."""

    def _report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._report())

    def _repr_html_(self) -> str:
        return as_html(self._report())


def as_text(report: Report) -> str:
    facts, *grids = ([list(map(printable, row)) for row in grid] for grid in (report.facts, *report.grids))
    blocks = [report.title, "\n".join(_aligned(facts, "<><>"))]
    for grid in grids:
        header, *lines = _aligned(grid, "<" + ">" * (len(grid[0]) - 1))
        blocks.append("\n".join([header, "-" * len(header), *lines]))
    blocks.append("\n".join(fill(printable(note), 100, subsequent_indent="  ") for note in report.notes))
    return "\n\n".join(filter(None, blocks))


def as_html(report: Report) -> str:
    def row(cells: list[str], tags: list[str]) -> str:
        return (
            "<tr>" + "".join(f"<{t}>{_markup(c)}</{t}>" for c, t in zip(cells, tags, strict=True)) + "</tr>"
        )

    parts = [f"<p><b>{_markup(report.title)}</b></p>"]
    if report.facts:
        parts += ["<table>", *(row(cells, ["th", "td"] * 2) for cells in report.facts), "</table>"]
    for header, *lines in report.grids:
        parts += ["<table><thead>", row(header, ["th"] * len(header)), "</thead><tbody>"]
        parts += [row(cells, ["th"] + ["td"] * (len(cells) - 1)) for cells in lines] + ["</tbody></table>"]
    parts += [f"<p>{_markup(note)}</p>" for note in report.notes]
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])  # a $ is not TeX


def printable(text: str) -> str:
    """Line breaks and terminal escapes in a name are spelled out."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _markup(text: str) -> str:
    return escape(printable(text))


def _aligned(grid: Grid, sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return [
        "   ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)
        ).rstrip()
        for row in grid
    ]


def number(value: float, form: str = ".5g") -> str:
    return "-" if isnan(value) else format(value, form)


def p_value(value: float) -> str:
    return "<1e-300" if value < 1e-300 else number(value, ".1e" if value < 1e-3 else ".4f")
