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
        title, facts, grids, notes = self._report()
        blocks = [title, "\n".join(_aligned(facts, "<><>"))]
        for grid in grids:
            header, *lines = _aligned(grid, "<" + ">" * (len(grid[0]) - 1))
            blocks.append("\n".join([header, "-" * len(header), *lines]))
        blocks.append("\n".join(fill(printable(note), 100, subsequent_indent="  ") for note in notes))
        return "\n\n".join(filter(None, blocks))

    def _repr_html_(self) -> str:
        def row(cells: list[str], tags: list[str]) -> str:
            return "<tr>" + "".join(map(_element, tags, cells)) + "</tr>"

        title, facts, grids, notes = self._report()
        parts = [f"<p>{_element('b', title)}</p>"]
        if facts:
            parts += ["<table>", *(row(cells, ["th", "td"] * 2) for cells in facts), "</table>"]
        for header, *lines in grids:
            parts += ["<table><thead>", row(header, ["th"] * len(header)), "</thead><tbody>"]
            parts += [row(cells, ["th"] + ["td"] * (len(cells) - 1)) for cells in lines]
            parts.append("</tbody></table>")
        parts += [_element("p", note) for note in notes]
        return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])  # a $ is not TeX


def printable(text: str) -> str:
    """Line breaks and terminal escapes in a name are spelled out."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(printable(text))}</{tag}>"


def _aligned(grid: Grid, sides: str) -> list[str]:
    grid = [list(map(printable, row)) for row in grid]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    forms = [f"{side}{width}" for side, width in zip(sides, widths, strict=False)]
    return ["   ".join(map(format, row, forms)).rstrip() for row in grid]


def number(value: float, form: str = ".5g") -> str:
    return "-" if isnan(value) else format(value, form)


def p_value(value: float) -> str:
    return "<1e-300" if value < 1e-300 else number(value, ".1e" if value < 1e-3 else ".4f")
