"""Pictures of the formulas themselves, which need no data."""

from collections.abc import Iterable

import numpy as np

from fastglm.families import Huber, Loss
from fastglm.inputs.checks import check_choice, check_number
from fastglm.plot.canvas import GUIDE, Axes, axes


def sigmoid(links: str | Iterable[str] = "logit", *, ax: Axes | None = None) -> Axes:
    """The probability as a function of the linear predictor, for "logit", "probit" or "cloglog"."""
    names = [links] if isinstance(links, str) else list(links)
    names = [check_choice("links", name, ("logit", "probit", "cloglog")) for name in names]
    ax, z = axes(ax), np.linspace(-6, 6, 241)
    for name in names:
        ax.plot(z, Loss.named("binomial", name).mean(z), label=name)
    ax.axhline(0.5, **GUIDE)
    ax.axvline(0, **GUIDE)
    ax.set(xlabel="linear predictor", ylabel="probability")
    ax.legend(loc="upper left")
    return ax


def losses(kind: str = "classification", *, delta: float = 1.0, ax: Axes | None = None) -> Axes:
    """The usual losses: of the margin for "classification", or of the residual for "regression".

    The logistic loss is in bits, so that like the others it is 1 at a margin of 0. `delta` is Huber's.
    """
    z = np.linspace(-3, 3, 601)
    if check_choice("kind", kind, ("classification", "regression")) == "regression":
        huber = Loss.named(Huber(delta)).terms(0 * z, z).loss
        curves = {"squared": z**2 / 2, "absolute": abs(z), f"Huber, delta = {delta:g}": huber}
    else:
        logistic = Loss.named("binomial").terms(np.ones_like(z), z).loss / np.log(2)
        curves = {"logistic": logistic, "hinge": (1 - z).clip(0), "squared": (1 - z) ** 2, "0-1": z < 0}
    ax = axes(ax)
    for name, values in curves.items():
        ax.plot(z, values, label=name, color="black" if name == "0-1" else None)
    xlabel = "residual" if kind == "regression" else "margin: the linear predictor times the label, ±1"
    ax.set(xlabel=xlabel, ylabel="loss", ylim=(-0.1, 4.5))
    ax.legend()
    return ax


def lp_balls(powers: Iterable[float] = (0.5, 1, 2, 4), *, ax: Axes | None = None) -> Axes:
    """The curves `|w1| ** p + |w2| ** p = 1`. Corners on the axes are what make a fit sparse."""
    powers = [p if p == np.inf else check_number("powers", p, 0) for p in np.ravel(list(powers)).tolist()]
    ax, angles = axes(ax), np.linspace(0, 2 * np.pi, 801)
    rays = np.array([np.cos(angles), np.sin(angles)]).round(12)
    rays /= abs(rays).max(axis=0)
    for p in powers:
        radii = (abs(rays) ** p).sum(axis=0) ** (-1 / p) if p else (rays == 0).any(axis=0)
        ax.plot(*(rays * radii), label=f"p = {p:g}")
    ax.axhline(0, **GUIDE)
    ax.axvline(0, **GUIDE)
    ax.set(
        xlabel="$w_1$",
        ylabel="$w_2$",
        aspect="equal",
        xlim=(-1.15, 2.3),
        xticks=[-1, 0, 1],
        yticks=[-1, 0, 1],
    )
    ax.legend(loc="upper right")
    return ax
