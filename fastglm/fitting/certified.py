"""Least squares under an L1 penalty, with a bound on its distance from the minimum."""

from dataclasses import dataclass, fields
from functools import partial

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Rows
from fastglm.solvers.dispatch import Task, one_target, solve
from fastglm.solvers.proximal.duality import duality_gap, summed_once
from fastglm.solvers.proximal.problem import Screen
from fastglm.solvers.result import Fit, Settings


@dataclass(slots=True)
class CertifiedFit(Fit):
    gaps: Array | None = None  # of each target's mean objective


def solve_with_gap(rows: Rows, task: Task, settings: Settings, start: Fit | None) -> CertifiedFit:
    screen_of = partial(
        Screen, loss=task.loss, penalty=task.penalty, fit_intercept=task.fit_intercept, settings=settings
    )
    if task.n_targets == 1:
        only = summed_once(screen_of(rows))
        rows, screens = only.rows, iter([only])
    else:
        screens = (screen_of(one_target(rows, task, k)[0]) for k in range(task.n_targets))
    fit = solve(rows, task, settings, start)
    each = (Fit(fit.coef[:, k : k + 1], fit.intercept[k : k + 1], 0) for k in range(task.n_targets))
    gaps = np.array(list(map(duality_gap, screens, each))) / rows.total_weight()
    return CertifiedFit(**{field.name: getattr(fit, field.name) for field in fields(Fit)}, gaps=gaps)
