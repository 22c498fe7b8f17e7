"""A generalised linear model at every strength of its penalty."""

from contextlib import nullcontext
from typing import Any

import scipy.sparse as sp
from numpy.typing import ArrayLike

from fastglm._threads import using_threads
from fastglm._typing import Table
from fastglm.estimators.glm import GLM
from fastglm.families import Family
from fastglm.fitting.path import RegularizationPath, trace_path
from fastglm.fitting.steps import opened
from fastglm.inputs.tables import NamingBadValues
from fastglm.inputs.targets import Labels


def regularization_path(
    X: Table,
    y: ArrayLike | None = None,
    family: str | Family = "gaussian",
    l1_ratio: float = 1.0,
    alphas: ArrayLike | int | None = None,
    *,
    eps: float | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    **options: Any,
) -> RegularizationPath:
    """Fit `GLM(family, alpha=alpha, l1_ratio=l1_ratio, **options)` at each alpha, sharing the work.

    Parameters
    ----------
    X, y, sample_weight, offset
        As in `GLM.fit`.
    family : str or family
        As in `GLM`, or "multinomial" for softmax on class labels.
    l1_ratio : float
        From 0 for ridge to 1 for the lasso.
    alphas : array or int, optional
        The strengths, in any order, or how many to use (100 by default). A count gives geometric steps down
        from the alpha at which every penalised coefficient is just zero.
    eps : float, optional
        The last alpha of such a grid over its first. For the lasso and the elastic net it is 0.001, or 0.01
        if there are as many columns as rows.
    **options
        The other parameters of `GLM`, such as `link`, `penalty`, `standardize` and `bounds`.
    """
    has_labels = isinstance(family, str) and family == "multinomial"
    model = GLM("binomial" if has_labels else family, alpha=1.0, l1_ratio=l1_ratio, **options)
    spec = model._spec()
    spec.least_share = 0.0
    if has_labels:
        spec.reading = spec.reading._replace(y=Labels())
    with (
        using_threads(model.n_jobs) if model.n_jobs is not None else nullcontext(),
        opened(spec, (X, y, sample_weight, offset)) as training,
        NamingBadValues(training.schema, training.rows),
    ):
        return trace_path(training, spec, alphas, eps, may_be_dense=not sp.issparse(X))
