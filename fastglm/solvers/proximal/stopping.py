"""When proximal Newton stops: judged by the gain that each step promises, and how fast those gains fall."""

from math import inf, log

from fastglm.solvers.proximal.renewal import Models
from fastglm.solvers.smooth.preconditioner import CHEAP, goal_share


class StoppingRule:
    """A fit ends with a step that gains at most the goal, and would leave far less for the next."""

    def __init__(self, models: Models, tol: float) -> None:
        self.models, self.tol = models, tol
        self.share = tol * goal_share(models.problem.rows.n_rows)
        # Shares of the goal: what the last step may leave, and what minimising a model may leave.
        self.polish = 1 if tol > 1e-3 else 1e-5 if models.pass_cost < CHEAP else 1e-2
        self.precision = 0.1 if tol > 1e-3 else 1e-4
        self.stale_rate = 1.0  # the last `rate` of a model that was not fresh, even in an earlier fit
        self.begin(0.0)

    def begin(self, value: float) -> None:
        """Start a fit at this value of the objective."""
        self.floor = self.tol * abs(value)  # so that a perfect fit has a goal above zero
        self.n_steps, self.gain, self.rate = 0, inf, 1.0

    def forget_rate(self) -> None:
        """The last step was cut short, so its gain says nothing of the next."""
        self.gain = inf

    def goal(self, value: float) -> float:
        """The gain that is too small to go on for, at this value of the objective."""
        return self.share * (max(value, 0.0) + self.floor)

    def is_met_by(self, gain: float, value: float) -> bool:
        """Take note of a step from this value of the objective, and say whether it is the last."""
        self.rate = min(gain / self.gain, 1.0) if self.gain < inf else 1.0
        self.n_steps, self.gain, goal = self.n_steps + 1, gain, self.goal(value)
        if self.n_steps > 1 and not self.models.is_fresh:
            self.stale_rate = self.rate
        is_at_rounding = self.n_steps > 1 and self.rate == 1
        return gain <= goal and (is_at_rounding or gain * self._next_rate() <= self.polish * goal)

    @property
    def is_slow(self) -> bool:
        """Whether a step has been taken, by a Gram matrix that is large and has gone stale."""
        models = self.models
        is_stale = not (models.is_fresh or models.store) and self.stale_rate > 0.03
        return is_stale and self.n_steps > 0 and models.pass_cost > CHEAP

    def _next_rate(self) -> float:
        if self.models.is_fresh and not self.models.store:  # Newton's method squares the error
            return self.rate**2
        return self.rate if self.n_steps > 1 else self.stale_rate

    def steps_left(self, value: float) -> float:
        """After the one just noted, if the model is kept."""
        if self.models.is_fresh and self.gain < 1e-3 * value:
            return 0
        target = self.polish * self.goal(value)
        return log(target / self.gain) / log(max(self.rate, 1e-9)) - 1 if self.rate < 1 and target > 0 else 2
