"""A summary as text, as HTML and as a frame."""

from html import escape
from math import isnan
from textwrap import fill
from typing import TYPE_CHECKING, Any

import narwhals as nw

from fastglm._typing import Array

if TYPE_CHECKING:
    from fastglm.inference.summary import Summary

Grid = list[list[str]]


def make_frame(columns: dict[str, Array], backend: str, index: str | None = None) -> Any:
    if backend not in ("pandas", "polars", "pyarrow"):
        raise ValueError(f"backend must be 'pandas', 'polars' or 'pyarrow', not {backend!r}.")
    frame = nw.from_dict(columns, backend=nw.Implementation.from_string(backend))  # type: ignore[arg-type]
    return (nw.maybe_set_index(frame, index) if index else frame).to_native()


def as_text(table: "Summary") -> str:
    facts, *grids = ([list(map(printable, row)) for row in grid] for grid in _grids(table))
    blocks = [table.title, "\n".join(_aligned(facts, "<><>"))]
    for grid in grids:
        header, *lines = _aligned(grid, "<" + ">" * (len(grid[0]) - 1))
        blocks.append("\n".join([header, "-" * len(header), *lines]))
    if table.notes:
        blocks.append("\n".join(fill(printable(note), 100, subsequent_indent="  ") for note in table.notes))
    return "\n\n".join(blocks)


def as_html(table: "Summary") -> str:
    def row(cells: list[str], tags: list[str]) -> str:
        return (
            "<tr>" + "".join(f"<{t}>{_markup(c)}</{t}>" for c, t in zip(cells, tags, strict=True)) + "</tr>"
        )

    facts, *grids = _grids(table)
    parts = [f"<p><b>{_markup(table.title)}</b></p>"]
    parts += ["<table>", *(row(cells, ["th", "td"] * 2) for cells in facts), "</table>"]
    for header, *lines in grids:
        parts += ["<table><thead>", row(header, ["th"] * len(header)), "</thead><tbody>"]
        parts += [row(cells, ["th"] + ["td"] * (len(cells) - 1)) for cells in lines] + ["</tbody></table>"]
    parts += [f"<p>{_markup(note)}</p>" for note in table.notes]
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


def _number(value: float, form: str = ".5g") -> str:
    return "-" if isnan(value) else format(value, form)


def _p_value(value: float) -> str:
    return "<1e-300" if value < 1e-300 else _number(value, ".1e" if value < 1e-3 else ".4f")


def _grids(table: "Summary") -> list[Grid]:
    """The facts about the whole fit, then the coefficients, then the tests of whole columns if any."""
    share = "R²" if table.noise_variance is not None else "D²"
    facts = [
        ("Observations", table.n_observations, "Log-likelihood", table.log_likelihood),
        ("Residual df", table.df_residual, "AIC", table.aic),
        ("Deviance", table.deviance, "BIC", table.bic),
        ("Null deviance", table.null_deviance, share, table.r_squared),
        ("Dispersion", table.dispersion, f"Adjusted {share}", table.adjusted_r_squared),
    ]
    grids = [[[a, _number(x, ",.7g"), f"  {b}", _number(y, ",.7g")] for a, x, b, y in facts]]
    low, high = table.conf_int().T
    columns = {
        "estimate": map(_number, table.estimate),
        "std error": map(_number, table.std_error),
        "t" if table.use_t else "z": (
            _number(value, ".2f" if abs(value) < 1e5 else ".1e") for value in table.statistic
        ),
        "p value": map(_p_value, table.p_value),
        "2.5%": map(_number, low),
        "97.5%": map(_number, high),
    }
    if table.ratio_name:
        columns[table.ratio_name] = map(_number, table.ratios()[:, 0])
    grids.append([["", *columns], *map(list, zip(table.names, *columns.values(), strict=True))])
    if tests := table.column_tests:
        lines = [
            [name, _number(t.statistic), f"{t.df:.4g}", _p_value(t.p_value)] for name, t in tests.items()
        ]
        grids.append([["whole column", "F" if table.use_t else "chi²", "df", "p value"], *lines])
    return grids
