"""What every solver is told, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastglm._typing import Array
from fastglm.families import Loss


@dataclass(slots=True)
class Settings:
    tol: float = 1e-8
    max_iter: int = 10_000
    on_step: Callable[[float], object] | None = None  # hears the objective after each iteration
    fewest_pairs: int = 3  # of steps remembered, however long they are

    def after(self, fit: "Fit") -> "Settings":
        """With the iterations that are left once `fit` has had its own."""
        return replace(self, max_iter=self.max_iter - fit.n_iter)


@dataclass(slots=True)
class Fit:
    """What a solver found."""

    coef: Array  # a row for each column, a column for each output
    intercept: Array
    n_iter: int
    failure: str | None = None  # why it did not pass the check
    separating: Array | None = None  # the columns whose coefficients have no finite optimum
    rounded: Array | None = None  # the columns that rounding alone has made dependent on earlier ones
    loss: Loss | None = None  # where the fit estimated a parameter of the family
    rank: int | None = None
    slope_root: Array | None = (
        None  # of least squares: R R' is (X'WX)^-1 among the columns before the factors
    )
    spectrum: Callable[[], Array] | None = None  # finds the singular values of the centred X
    upper: Array | None = None  # of least squares: R, for which R'R is the centred [1 X]'W[1 X] + ridge
    centre: Array | None = None  # that of `upper`
    history: tuple[Array, Array] | None = None  # of gradient descent: the objective, and theta
    gap: Array | float | None = None  # bounds each target's distance to the minimum, where the route has one
    is_full_rank: bool = False  # whether a Hessian has shown that no column depends on others
    route: str = ""  # the name of the route that found it

    @classmethod
    def side_by_side(cls, fits: list["Fit"]) -> "Fit":
        """Fits of one output each, as one fit."""
        separating = [fit.separating for fit in fits if fit.separating is not None]
        gaps = [fit.gap for fit in fits if fit.gap is not None]
        return cls(
            np.hstack([fit.coef for fit in fits]),
            np.concatenate([fit.intercept for fit in fits]),
            max(fit.n_iter for fit in fits),
            next((fit.failure for fit in fits if fit.failure), None),
            np.unique(np.concatenate(separating)) if separating else None,
            rounded=fits[0].rounded,
            gap=np.array(gaps) if len(gaps) == len(fits) else None,
            route=fits[0].route,
        )
