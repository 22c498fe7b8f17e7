"""Predictor-corrector continuation (Park and Hastie 2007): each fit of a path starts from those before it."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, repeat
from math import inf, log, prod

import numpy as np

from fastglm._threads import checkpoint
from fastglm._typing import Array
from fastglm.solvers.check import check_steps
from fastglm.solvers.proximal.best_subset import improve_subset
from fastglm.solvers.proximal.feasible import feasible_start
from fastglm.solvers.proximal.newton import SLOW, Outcome, ProximalNewton
from fastglm.solvers.proximal.nonconvex import search_supports
from fastglm.solvers.proximal.problem import PathPoint
from fastglm.solvers.result import Fit
from fastglm.solvers.smooth.lbfgs import Point

MOST_AT_ONCE = 100  # exact fits in one call of the kernel
MOST_UNCHECKED = 16  # fits that share the passes of the check
TRAIL = 3  # earlier fits that lead to the next
LEAST_RATIO, MOST_RATIO = 1.001, 1.3  # between neighbouring alphas, for a polynomial through their points
LARGEST_WEIGHT = 7  # of a point in that polynomial, beyond which it magnifies the point's error too much
START_PRECISION = 0.01  # the share of the goal to which the model is minimised for a start


class Continuation:
    """The solver's problem has these `columns`, which include the supports of the fits that are `done`."""

    def __init__(self, solver: ProximalNewton, columns: Array, done: Sequence[PathPoint]) -> None:
        self.solver, self.columns = solver, columns
        self.problem, self.penalty = solver.problem, solver.penalty
        optima = [(old.alpha, self._theta_of(old)) for old in done]
        self.optima = deque(optima or [(inf, feasible_start(self.problem, self.penalty))], TRAIL)
        self.safe = self.optima[-1][1]  # where the loss is finite, as it need not be after an unchecked step
        self.trail: deque[tuple[float, Point]] = deque(maxlen=TRAIL)  # evaluated points near the optima

    def fits(
        self, alphas: Sequence[float], tried: Sequence[PathPoint] = (), most_used: float = inf
    ) -> Iterator[PathPoint]:
        """The optimum at each alpha, until one has over `most_used` columns.

        The first few may have been `tried` on fewer columns.
        """
        solver, waiting = self.solver, list[tuple[float, Outcome]]()
        # The check of a single fit also looks for separation, among the columns that nothing holds.
        defers = len(alphas) > 1 and alphas[-1] > 0 and not len(self.penalty.free_columns())
        for k, alpha in enumerate(alphas):
            if solver.models.is_exact and not self.penalty.counts:
                yield from chain(self._checked(waiting), self._exact_fits(alphas[k:]))
                return
            earlier = tried[k] if k < len(tried) else None
            outcome = self._optimum(alpha, self._start(alpha, earlier), defers)
            self.optima.append((alpha, outcome.theta))
            self.safe = (outcome.unchecked or outcome).theta
            if outcome.last:
                self.trail.append((alpha, outcome.last))
            n_iter = outcome.n_iter + (earlier.fit.n_iter if earlier else 0)
            waiting.append((alpha, outcome._replace(n_iter=n_iter)))
            is_crowded = most_used < inf and solver.coef_of(outcome.theta).any(axis=1).sum() > most_used
            if is_crowded or outcome.failure == SLOW:
                break
            if len(waiting) == MOST_UNCHECKED or not outcome.unchecked:
                yield from self._checked(waiting)
                waiting = []
        yield from self._checked(waiting)

    def _checked(self, outcomes: list[tuple[float, Outcome]]) -> Iterator[PathPoint]:
        """A fit that the check refuses goes on from where it ended."""
        solver, steps = self.solver, [outcome.unchecked for _, outcome in outcomes if outcome.unchecked]
        failures = iter(check_steps(self.problem, steps, solver.settings.tol) if steps else ())
        for alpha, outcome in outcomes:
            if outcome.unchecked and next(failures):
                rest = solver.solve(alpha, outcome.unchecked.theta)
                outcome = rest._replace(n_iter=outcome.n_iter + rest.n_iter)
            point = PathPoint.of(alpha, self.columns, solver.as_fit(outcome))
            point.lacks_rank, point.is_swept = solver.models.lacks_rank, solver.models.store is not None
            yield point

    def _exact_fits(self, alphas: Sequence[float]) -> Iterator[PathPoint]:
        solver = self.solver
        while alphas:
            checkpoint()
            outcome = solver.solve_exactly(alphas[0], self.optima[-1][1])
            fit, exact = solver.as_fit(outcome), solver.exact_point(outcome.theta)
            yield PathPoint(alphas[0], self.columns, fit, exact, solver.models.lacks_rank)
            if outcome.failure == SLOW or not (alphas := alphas[1:]):
                return
            thetas, n_iters = solver.follow_exactly(alphas[:MOST_AT_ONCE])
            if len(thetas):
                coefs, intercepts = self.problem.unpack(thetas.T)
                fits = map(Fit, coefs.T[:, :, None], intercepts[:, None], n_iters.tolist())
                yield from map(PathPoint, alphas, repeat(self.columns), fits)
            alphas = alphas[len(thetas) :]

    def _optimum(self, alpha: float, theta: Array, defers: bool) -> Outcome:
        if self.penalty.at(alpha).is_convex:
            return self.solver.solve(alpha, self.safe, guess=theta, defers=defers)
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
        return self._ahead_of_optima(alpha) if is_smooth else self.optima[-1][1]

    def _ahead_on_trail(self, alpha: float) -> Point | None:
        """The point and the gradient that the trail leads to, for a model whose minimum costs little."""
        if self.solver.models.store or not (weights := _weights([old for old, _ in self.trail], alpha)):
            return None
        points = [point for _, point in self.trail][-len(weights) :]
        theta = np.einsum("k,kj", weights, [point.theta for point in points])
        gradient = np.einsum("k,kj", weights, [point.gradient for point in points])
        return Point(theta, points[-1].value, gradient) if self.solver.is_feasible(theta) else None

    def _ahead_of_optima(self, alpha: float) -> Array:
        """Where the last optima lead. No coefficient passes through a kink."""
        theta, first = self.optima[-1][1], self.problem.n_outputs
        if not (weights := _weights([old for old, _ in self.optima], alpha)):
            return theta
        ahead = np.einsum("k,kj", weights, [old for _, old in self.optima][-len(weights) :])
        ahead[first:] *= self.penalty.keeps_course(theta[first:], ahead[first:])
        return self.solver.clip(ahead)


def _weights(alphas: list[float], alpha: float) -> list[float]:
    """Those of the last few `alphas` in Lagrange's polynomial in log(alpha), or none if they lie badly."""
    if len(alphas) < 2:
        return []
    if all(LEAST_RATIO * b < a < MOST_RATIO * b for a, b in pairwise([*alphas, alpha])):
        places = [log(earlier / alpha) for earlier in alphas]
        weights = [prod(b / (b - a) for b in places if b != a) for a in places]
        if max(weights) <= LARGEST_WEIGHT:
            return weights
    return _weights(alphas[1:], alpha)
