"""Fits on one set of columns at a run of alphas, each started from those before it."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import inf, log, prod

import numpy as np

from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.penalties import Penalty
from fastglm.solvers.problem import Fit
from fastglm.solvers.proximal.best_subset import improve_subset
from fastglm.solvers.proximal.kkt import PathPoint
from fastglm.solvers.proximal.newton import Outcome, ProximalNewton
from fastglm.solvers.proximal.nonconvex import search_supports
from fastglm.solvers.smooth.lbfgs import Point


class Continuation:
    """The solver's problem has these `columns`, which include the supports of the fits that are `done`."""

    def __init__(self, solver: ProximalNewton, columns: Array, done: Sequence[PathPoint]) -> None:
        self.solver, self.columns = solver, columns
        self.problem, self.penalty = solver.problem, solver.models.penalty
        optima = [(old.alpha, self._theta_of(old)) for old in done] or [(inf, self.problem.null_start())]
        self.optima = deque(optima, 2)
        self.trail: deque[tuple[float, Point]] = deque(maxlen=3)  # evaluated points near the last optima

    def fits(self, alphas: Sequence[float], tried: Sequence[PathPoint] = ()) -> Iterator[PathPoint]:
        """The optimum at each alpha. The first few may have been `tried` on fewer columns."""
        for k, alpha in enumerate(alphas):
            if self.solver.models.is_exact and self.penalty.power:
                yield from self._exact_fits(alphas[k:])
                return
            yield self._fit(alpha, tried[k] if k < len(tried) else None)

    def _exact_fits(self, alphas: Sequence[float]) -> Iterator[PathPoint]:
        step = min(1 + 100_000 // self.problem.size**2, 100)  # small fits share the overhead of Python
        for first in range(0, len(alphas), step):
            checkpoint()
            some = alphas[first : first + step]
            thetas, endings = self.solver.solve_exactly(self.penalty, some, self.optima[-1][1])
            coefs, intercepts = self.problem.unpack(thetas.T)
            each = zip(some, coefs.T[:, :, None], intercepts[:, None], endings, strict=True)
            yield from [PathPoint(alpha, self.columns, Fit(w, b, *ending)) for alpha, w, b, ending in each]

    def _fit(self, alpha: float, tried: PathPoint | None) -> PathPoint:
        penalty = self.penalty.at(alpha)
        outcome = self._optimum(penalty, self._start(penalty, tried))
        self.optima.append((alpha, outcome.theta))
        if outcome.last:
            self.trail.append((alpha, outcome.last))
        fit = self.solver.as_fit(outcome)
        fit.n_iter += tried.fit.n_iter if tried else 0
        if self.problem.n_outputs > 1:
            fit.coef = _centred_across_classes(fit.coef, penalty)
        return PathPoint(alpha, self.columns, fit)

    def _optimum(self, penalty: Penalty, theta: Array) -> Outcome:
        if penalty.power >= 1 or not penalty.strength:
            return self.solver.solve(penalty, theta)
        outcome = search_supports(self.solver, penalty, theta)
        return improve_subset(self.solver, penalty, outcome) if penalty.power == 0 else outcome

    def _theta_of(self, sparse: PathPoint) -> Array:
        return self.problem.pack(sparse.on(self.columns), sparse.fit.intercept)

    def _start(self, penalty: Penalty, tried: PathPoint | None) -> Array:
        """Where the optimum is likely to lie. It costs no pass."""
        is_smooth = penalty.power >= 1 and not self.problem.loss.has_domain
        if is_smooth and (point := self._ahead_on_trail(penalty)):
            return self.solver.models.minimum(point, penalty, 0.01 * self.solver.rule.goal(point.value))[0]
        if tried:
            return self._theta_of(tried)
        return self._ahead_in_line(penalty.alpha) if is_smooth else self.optima[-1][1]

    def _ahead_on_trail(self, penalty: Penalty) -> Point | None:
        """The point and the gradient that the trail leads to, by Lagrange's polynomial in log(alpha)."""
        if len(self.trail) < 2 or self.solver.models.store or penalty.positive:
            return None
        alphas, points = zip(*self.trail, strict=True)
        if not all(1.001 * b < a < 1.3 * b for a, b in pairwise([*alphas, penalty.alpha])):
            return None
        places = [log(alpha / penalty.alpha) for alpha in alphas]
        shares = [prod(b / (b - a) for b in places if b != a) for a in places]
        if max(shares) > 4:
            return None
        theta = np.einsum("k,kj", shares, [point.theta for point in points])
        gradient = np.einsum("k,kj", shares, [point.gradient for point in points])
        return Point(theta, points[-1].value, gradient)

    def _ahead_in_line(self, alpha: float) -> Array:
        """The line through the last two optima, at `alpha`. No coefficient changes its sign."""
        (far, older), (near, theta) = self.optima[0], self.optima[-1]
        if not alpha < near < min(far, 2 * alpha) or far == inf:
            return theta
        ahead, first = theta + min((near - alpha) / (far - near), 2) * (theta - older), self.problem.n_outputs
        ahead[first:] *= ahead[first:] * theta[first:] > 0
        return ahead


def _centred_across_classes(coef: Array, penalty: Penalty) -> Array:
    """One of the tied optima of softmax: the same one whatever the route to it.

    Adding a number to a column in every class changes no probability, and the penalty too may be level there.
    """
    if penalty.positive:
        return coef
    shift = np.zeros(len(coef))
    if penalty.power == penalty.l1_ratio == 1:
        shift = np.sort(coef, axis=1)[:, (coef.shape[1] - 1) // 2]
    return coef - np.where(penalty.factor_of_each(len(coef)) > 0, shift, coef.mean(axis=1))[:, None]
