"""What a table says of its own assumptions."""

import numpy as np

from fastglm._typing import Array
from fastglm.exceptions import listing
from fastglm.inference.analysis import Analysis
from fastglm.model import FittedModel

FEW_CLUSTERS = 30
WEIGHT_NOTES = {
    "frequency": "Weights are frequencies: a row of weight 3 is three observations. For exposures or inverse "
    "variances, pass weight_type='precision'.",
    "precision": "Weights are precisions: a row of weight 3 is one observation with a third of the variance.",
}


def notes_on(analysis: Analysis, n_groups: int) -> list[str]:
    cov_type = analysis.options.cov_type
    if n_groups:
        notes = [f"Standard errors are robust to correlation within each of {n_groups:,} groups."]
        if n_groups < FEW_CLUSTERS:
            notes.append("With so few groups they tend to be too small.")
    elif cov_type == "nonrobust":
        notes = ["Standard errors assume independent rows with the family's variance."]
    else:
        notes = [f"Standard errors are robust to unequal variances ({cov_type})."]
    if labels := [analysis.model.schema.terms[k].label for k in analysis.options.absorbed]:
        notes.append(f"Absorbed: {', '.join(labels)}. Their effects are in coef_.")
    if count := analysis.n_dropped:
        notes.append(f"Left out: {count:,.10g} observations in levels with one outcome (separation).")
    notes += notes_on_fit(analysis)
    if analysis.optimum.class_weight is not None and cov_type == "nonrobust":
        notes.append("Class weights are not counts: use cov_type='HC0' with weight_type='precision'.")
    return notes


def notes_on_fit(analysis: Analysis) -> list[str]:
    model, is_smooth = analysis.model, analysis.model.schema.is_smooth
    notes = [] if model.classes is None else [_on_classes(model, analysis.options.target)]
    if is_smooth.any():
        notes.append(
            "Smooth terms have effective degrees of freedom. Their errors are the posterior's, and their "
            "tests are approximate, since both take the chosen smoothness as known."
        )
    if analysis.fitted.ridge[1:][~is_smooth].any():
        notes.append(
            "The ridge penalty shrinks the estimates, so tests are approximate and the degrees of freedom "
            "are effective ones. Fit with alpha=0 for classical inference."
        )
    if not analysis.spread.has_freedom:
        notes.append("No degrees of freedom are left for the residuals.")
    return notes + [WEIGHT_NOTES[analysis.fitted.weight_type]] * analysis.has_weights


def _on_classes(model: FittedModel, target: int) -> str:
    classes = np.asarray(model.classes).tolist()
    if model.loss.n_outputs > 1:
        return f"Each class is measured against the class {classes[0]}."
    if model.one_vs_rest:
        return f"The model is of the probability of the class {classes[target]}, against all others."
    return f"The model is of the probability of the class {classes[1]}, against the class {classes[0]}."


def listed(cause: str, names: list[str], marked: Array) -> str:
    return f"{cause}: {listing([names[j] for j in marked.nonzero()[0]])}."
