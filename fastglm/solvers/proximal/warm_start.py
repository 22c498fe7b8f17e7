"""Predictor-corrector continuation (Park and Hastie 2007): each fit of a path starts from those before it."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import inf, log, prod

import numpy as np

from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.solvers.proximal.best_subset import improve_subset
from fastglm.solvers.proximal.newton import Outcome, ProximalNewton, feasible_start
from fastglm.solvers.proximal.nonconvex import search_supports
from fastglm.solvers.proximal.problem import PathPoint
from fastglm.solvers.result import Fit
from fastglm.solvers.smooth.lbfgs import Point

MOST_AT_ONCE, ENTRIES_AT_ONCE = 100, 100_000  # small exact fits share the overhead of Python
LEAST_RATIO, MOST_RATIO = 1.001, 1.3  # between neighbouring alphas, for a polynomial through their points
LARGEST_WEIGHT = 4  # of a point in that polynomial, beyond which it magnifies the point's error too much
START_PRECISION = 0.01  # the share of the goal to which the model is minimised for a start


class Continuation:
    """The solver's problem has these `columns`, which include the supports of the fits that are `done`."""

    def __init__(self, solver: ProximalNewton, columns: Array, done: Sequence[PathPoint]) -> None:
        self.solver, self.columns = solver, columns
        self.problem, self.penalty = solver.problem, solver.penalty
        optima = [(old.alpha, self._theta_of(old)) for old in done]
        self.optima = deque(optima or [(inf, feasible_start(self.problem, self.penalty))], 2)
        self.trail: deque[tuple[float, Point]] = deque(maxlen=3)  # evaluated points near the last optima

    def fits(self, alphas: Sequence[float], tried: Sequence[PathPoint] = ()) -> Iterator[PathPoint]:
        """The optimum at each alpha. The first few may have been `tried` on fewer columns."""
        for k, alpha in enumerate(alphas):
            if self.solver.models.is_exact and not self.penalty.counts:
                yield from self._exact_fits(alphas[k:])
                return
            yield self._fit(alpha, tried[k] if k < len(tried) else None)

    def _exact_fits(self, alphas: Sequence[float]) -> Iterator[PathPoint]:
        step = min(1 + ENTRIES_AT_ONCE // self.problem.size**2, MOST_AT_ONCE)
        for first in range(0, len(alphas), step):
            checkpoint()
            some = alphas[first : first + step]
            outcomes = [self.solver.solve_exactly(alpha, self.optima[-1][1]) for alpha in some]
            coefs, intercepts = self.problem.unpack(np.array([outcome.theta for outcome in outcomes]).T)
            each = zip(some, coefs.T[:, :, None], intercepts[:, None], outcomes, strict=True)
            points = [
                PathPoint(alpha, self.columns, Fit(w, b, *outcome[1:3])) for alpha, w, b, outcome in each
            ]
            points[-1].exact = self.solver.exact_point(outcomes[-1].theta)
            yield from points

    def _fit(self, alpha: float, tried: PathPoint | None) -> PathPoint:
        outcome = self._optimum(alpha, self._start(alpha, tried))
        self.optima.append((alpha, outcome.theta))
        if outcome.last:
            self.trail.append((alpha, outcome.last))
        fit = self.solver.as_fit(outcome)
        fit.n_iter += tried.fit.n_iter if tried else 0
        return PathPoint.of(alpha, self.columns, fit)

    def _optimum(self, alpha: float, theta: Array) -> Outcome:
        if self.penalty.at(alpha).is_convex:
            return self.solver.solve(alpha, self.optima[-1][1], guess=theta)
        outcome = search_supports(self.solver, alpha, theta)
        return improve_subset(self.solver, alpha, outcome) if self.penalty.counts else outcome

    def _theta_of(self, point: PathPoint) -> Array:
        return self.problem.pack(point.on(self.columns), point.fit.intercept)

    def _start(self, alpha: float, tried: PathPoint | None) -> Array:
        """Where the optimum is likely to lie. It costs no pass."""
        is_smooth = self.penalty.is_convex and not self.problem.loss.has_domain
        if is_smooth and (point := self._ahead_on_trail(alpha)):
            return self.solver.models.minimum(
                point, alpha, START_PRECISION * self.solver.rule.goal(point.value)
            )[0]
        if tried:
            return self._theta_of(tried)
        return self._ahead_in_line(alpha) if is_smooth else self.optima[-1][1]

    def _ahead_on_trail(self, alpha: float) -> Point | None:
        """The point and the gradient that the trail leads to, by Lagrange's polynomial in log(alpha)."""
        if len(self.trail) < 2 or self.solver.models.store:
            return None
        alphas, points = zip(*self.trail, strict=True)
        if not all(LEAST_RATIO * b < a < MOST_RATIO * b for a, b in pairwise([*alphas, alpha])):
            return None
        places = [log(earlier / alpha) for earlier in alphas]
        weights = [prod(b / (b - a) for b in places if b != a) for a in places]
        theta = np.einsum("k,kj", weights, [point.theta for point in points])
        if max(weights) > LARGEST_WEIGHT or not self.solver.is_feasible(theta):
            return None
        return Point(
            theta, points[-1].value, np.einsum("k,kj", weights, [point.gradient for point in points])
        )

    def _ahead_in_line(self, alpha: float) -> Array:
        """The line through the last two optima, at `alpha`. No coefficient passes through a kink."""
        (far, older), (near, theta) = self.optima[0], self.optima[-1]
        if not alpha < near < min(far, 2 * alpha) or far == inf:
            return theta
        ahead, first = theta + min((near - alpha) / (far - near), 2) * (theta - older), self.problem.n_outputs
        ahead[first:] *= self.penalty.keeps_course(theta[first:], ahead[first:])
        return self.solver.clip(ahead)
