"""What the plots share: axes, text that stays text, and scatters of any size."""

from typing import Any, TypeAlias

import numpy as np

from fastglm._typing import Array
from fastglm.inference.report import printable

Axes: TypeAlias = Any  # matplotlib's, which may not be installed

GUIDE = {"color": "0.6", "linewidth": 0.8, "zorder": 0}
ABREAST, MOST_TICKS, LETTERS_ACROSS = 3, 25, 45
FEW_POINTS = 5000
CELLS = 250  # along each axis; a cell is smaller than a marker


def expect(given: Any, kind: type, what: str) -> None:
    if not isinstance(given, kind):
        raise ValueError(f"This plot {what}, not {type(given).__name__}.")


def axes(ax: Axes | None, projection: str | None = None) -> Axes:
    """`ax`, or the axes of a new figure."""
    if ax is not None:
        if projection and ax.name != projection:
            raise ValueError(f"This plot needs axes made with projection={projection!r}.")
        return ax
    return _figure().add_subplot(projection=projection)


def panels(count: int) -> Array:
    """So many axes on a new figure, three abreast."""
    n_rows, n_columns = -(-count // ABREAST), min(count, ABREAST)
    figure = _figure(figsize=(4 * n_columns, 3 * n_rows))
    return np.array([figure.add_subplot(n_rows, n_columns, 1 + k) for k in range(count)])


def _figure(**options: Any) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("fastglm.plot needs matplotlib. Install it with: pip install matplotlib") from error
    return pyplot.figure(layout="constrained", **options)


def ratio_axis(ax: Axes, which: str) -> None:
    """Make the axis "x" or "y" logarithmic, with plain numbers, and enough of them on a short span."""
    from matplotlib import ticker

    ax.set(**{f"{which}scale": "log"})
    axis = getattr(ax, f"{which}axis")
    low, high = axis.get_view_interval()
    if high < 1000 * low:
        axis.set_major_locator(ticker.AutoLocator() if high < 5 * low else ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    ax.minorticks_off()


def label_levels(ax: Axes, labels: list[str]) -> None:
    """Name the places 0, 1, 2... along x, or evenly spaced ones of very many."""
    if places := range(0, len(labels), 1 + len(labels) // MOST_TICKS):
        names = [text(labels[k]) for k in places]
        is_crowded = len(names) * max(map(len, names)) > LETTERS_ACROSS
        slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(places, names, **slanted if is_crowded else {})


def text(name: object) -> str:
    """A user's name for something, which matplotlib must not read as a formula."""
    return printable(str(name)).replace("$", r"\$")


def legend(ax: Axes, handles: list[Any], names: list[Any], **options: Any) -> None:
    """A legend of users' names. Given as labels, those that begin with an underscore could be hidden."""
    box = ax.legend(handles, ["-"] * len(handles), **options)
    for label, name in zip(box.get_texts(), names, strict=True):
        label.set_text(text(name))


def visible(x: Array, y: Array) -> Array:
    """The points worth drawing: of very many, one in each cell of a fine grid, so that no outlier is lost."""
    finite = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if len(finite) <= FEW_POINTS:
        return finite
    cells = np.full((CELLS + 1, CELLS + 1), -1)
    x, y = (x, y) if len(finite) == len(x) else (x[finite], y[finite])
    across, up = (((v - v.min()) * (CELLS / (np.ptp(v) or 1))).astype(np.intp) for v in (x, y))
    # A cell keeps its last point, so take them in an order that sorted data do not share.
    order = np.arange(len(x)) * 2_654_435_761 % len(x)
    cells[across[order], up[order]] = order
    return finite[cells[cells >= 0]]


def dots(count: int) -> dict[str, Any]:
    """The style of a scatter of so many points."""
    return {"s": 22 if count < 200 else 9 if count < 2000 else 3, "linewidths": 0, "rasterized": count > 2000}


def scatter(ax: Axes, x: Array, y: Array, color: str = "C0") -> None:
    shown = visible(x, y)
    ax.scatter(x[shown], y[shown], color=color, alpha=0.7, **dots(len(x)))
