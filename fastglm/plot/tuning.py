"""What the strength of a penalty does."""

from numbers import Real

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.estimators.cross_validated import CrossValidated
from fastglm.estimators.cv import RidgeCV
from fastglm.fitting.path import RegularizationPath
from fastglm.plot.canvas import GUIDE, Axes, axes, expect, legend, text
from fastglm.selection.bias_variance import BiasVariance
from fastglm.selection.scoring import DEVIANCE

N_NAMED = 10
MOST_CURVES = 500


def regularization_path(
    path: RegularizationPath, *, alpha: float | None = None, ax: Axes | None = None
) -> Axes:
    """Each coefficient along what `fastglm.regularization_path` returned, with a line at `alpha` if given.

    The ten that grow largest are named, and the next 490 are grey.
    """
    expect(path, RegularizationPath, "takes what fastglm.regularization_path returns")
    coefs = sp.csc_array(path.coefs)
    peaks, names = abs(coefs).max(axis=0).toarray().ravel(), path.names
    largest = np.argsort(-peaks, kind="stable")[: min(np.count_nonzero(peaks), MOST_CURVES)]
    curves, ax = coefs[:, largest].toarray(), axes(ax)
    if len(largest) > N_NAMED:
        ax.plot(path.alphas, curves[:, N_NAMED:], color="0.8", linewidth=0.7)
    if len(largest):
        classes, columns = np.divmod(largest[:N_NAMED], len(names))
        labels = names[columns].tolist()
        if len(peaks) > len(names) and path.classes is not None:
            labels = [f"{path.classes[k]}: {name}" for k, name in zip(classes, labels, strict=True)]
        legend(ax, ax.plot(path.alphas, curves[:, :N_NAMED]), labels, fontsize="small", ncols=2)
    ax.axhline(0, **GUIDE)
    if alpha is not None:
        ax.axvline(alpha, linestyle="--", **GUIDE)
    _alpha_axis(ax, path.alphas)
    ax.set(ylabel="coefficient")
    return ax


def cross_validation(model: CrossValidated, *, ax: Axes | None = None) -> Axes:
    """The mean score of a fitted CV estimator along alpha, with its standard error and a line at the choice.

    There is a curve for each l1_ratio. A score that is minus an error is drawn as that error.
    """
    expect(model, CrossValidated, "needs an estimator such as LassoCV")
    if not model.__sklearn_is_fitted__():
        raise ValueError(f"This {type(model).__name__} is not fitted yet. Call fit first.")
    found, name = vars(model), model._scoring()
    if np.ndim(found["alpha_"]):
        raise ValueError("This plot needs one alpha for all targets, not alpha_per_target=True.")
    if model.scoring is None and isinstance(model, RidgeCV) and model.cv is None:
        name = "neg_mean_squared_error"
    name = name if isinstance(name, str) else "score"
    sign = -1 if name.startswith("neg_") or name == DEVIANCE else 1
    scores = sign * np.ma.masked_invalid(found["scores_"])
    means, errors = scores.mean(axis=0), scores.std(axis=0, ddof=1) / np.sqrt(scores.count(axis=0))
    ax, grids = axes(ax), np.broadcast_to(found["alphas_"], means.shape)
    ratios = np.ravel(found.get("l1_ratios_", getattr(model, "l1_ratio", 1)))
    for alphas, mean, error, ratio in zip(grids, means, errors, ratios, strict=False):
        order, label = np.argsort(alphas), f"l1_ratio = {ratio:g}" if len(ratios) > 1 else None
        (line,) = ax.plot(alphas[order], mean[order], label=label)
        band = (mean - error)[order], (mean + error)[order]
        ax.fill_between(alphas[order], *band, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.axvline(found["alpha_"], linestyle="--", label=f"chosen: alpha = {found['alpha_']:.3g}", **GUIDE)
    _alpha_axis(ax, grids)
    ax.set(ylabel=f"cross-validated {name.removeprefix('neg_').replace('_', ' ')}")
    ax.legend()
    return ax


def _alpha_axis(ax: Axes, alphas: Array) -> None:
    """Logarithmic, with a linear stretch down to 0 if that is among the penalties."""
    if alphas.min() > 0:
        ax.set_xscale("log")
    elif alphas.max() > 0:
        ax.set_xscale("symlog", linthresh=alphas[alphas > 0].min())
    ax.set(xlabel="alpha")


def bias_variance(result: BiasVariance, *, ax: Axes | None = None) -> Axes:
    """What `fastglm.bias_variance` returned: curves along its `param_range`, or bars if it had none."""
    expect(result, BiasVariance, "takes what fastglm.bias_variance returns")
    parts = {
        "squared bias and noise": result.bias_squared,
        "variance": result.variance,
        "test error": result.error,
    }
    ax, values = axes(ax), result.param_range
    ax.set(ylabel="mean squared error")
    if values is None:
        names = [name.replace(" and", "\nand") for name in parts]
        ax.bar(names, list(parts.values()), color=["C0", "C1", "C2"])
        return ax
    if all(isinstance(value, Real) and np.isfinite(float(value)) for value in values):
        places = np.array(values, float)
        ax.set_xscale("log" if 0 < 50 * places.min() < places.max() else "linear")
    else:
        places = np.arange(len(values), dtype=float)
        ax.set_xticks(places, map(text, values))
    for name, heights in parts.items():
        ax.plot(np.sort(places), heights[np.argsort(places)], ".-", label=name)
    ax.axvline(places[result.error.argmin()], linestyle="--", **GUIDE)
    ax.set(
        xlabel=text(result.param_name),
        ylim=(0, min(1.05 * result.error.max(), 8 * result.error.min()) or None),
    )
    ax.legend()
    return ax
