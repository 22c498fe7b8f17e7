"""When proximal Newton shows its step to the check, and how many more steps it expects."""

from math import inf, log

from fastglm.solvers import costs
from fastglm.solvers.check import goal_share, last_step
from fastglm.solvers.proximal.subproblem import SubproblemCache

NEAR_GAIN = 1e-3  # of the objective: a step that does not outdate a model
NEAR_GOALS = 3000  # the same for a model of columns, which costs less to renew
SLOW_RATE = 0.03  # the fall in gain a step, at which a stale model repays a secant correction
DOUBTFUL_RATE = 0.1  # and at which it may hide directions that are slower still
CRAWL = 0.7  # a fall in gain a step that is too slow for Newton's method with a true model
SWEPT_PRECISION, GRAM_PRECISION = 0.7, 0.1  # of what the last step may leave: the part of the model's minimum
UNFINISHED = 0.05  # of the goal: the most that the last step may fall short of its model's minimum
LOOSE_TOL = 1e-3  # above which a fit is only a start for another


class StoppingRule:
    """A fit ends with a step that the check can accept, and that would leave far less than the goal."""

    def __init__(self, models: SubproblemCache, tol: float) -> None:
        self.models, self.tol = models, tol
        self.share = tol * goal_share(models.problem.rows.n_rows)
        # Shares of the goal: what the last step may leave, and what minimising a model may leave.
        self.polish = 1 if tol > LOOSE_TOL else 1e-5 if costs.is_worth_polishing(models.pass_cost) else 1e-2
        is_dear = models.store and tol <= LOOSE_TOL
        self.precision = max(self.polish * (SWEPT_PRECISION if is_dear else GRAM_PRECISION), 1e-4)
        self.stale_rate = 1.0  # the last `rate` of a model that was not fresh, even in an earlier fit
        self.stale_drift = inf  # the squared distance from its anchor then, with which that rate grows
        self.begin(0.0)

    def begin(self, value: float) -> None:
        """Start a fit at this value of the objective."""
        self.floor = self.tol * abs(value)  # so that a perfect fit has a goal above zero
        self.n_steps, self.first_gain, self.gain, self.rate = 0, inf, inf, 1.0
        self.is_level = False  # whether a search along the last step, which was unfinished, found nothing
        self.is_in_doubt = False  # whether small gains have not fallen as Newton's do

    def forget_rate(self) -> None:
        """The last step was cut short, so its gain says nothing of the next."""
        self.gain = inf

    def goal(self, value: float) -> float:
        """The gain that is too small to go on for, at this value of the objective."""
        return self.share * (max(value, 0.0) + self.floor)

    def is_met_by(self, gain: float, value: float, drift: float) -> bool:
        """Take note of a step, and say whether it is the last. `drift` is as `stale_drift`."""
        models, goal = self.models, self.goal(value)
        self.rate = min(gain / self.gain, 1.0) if 0 < self.gain < inf else 1.0
        self.n_steps, self.gain = self.n_steps + 1, gain
        if self.n_steps == 1:
            self.first_gain = gain
            if drift > self.stale_drift:
                self.stale_rate, self.stale_drift = min(self.stale_rate * drift / self.stale_drift, 1), drift
        elif not models.is_fresh:
            self.stale_rate, self.stale_drift = self.rate, drift or inf
            self.is_in_doubt |= self.rate > DOUBTFUL_RATE and gain < NEAR_GOALS * goal and not models.store
        most = goal * (max(last_step(models.problem.loss) / 2, 1) if models.is_fresh else 1)
        if gain > most or (self.is_unfinished(gain, value) and not self.is_level):
            return False
        if self.n_steps > 1:
            is_crawling = gain >= self.first_gain * CRAWL ** (self.n_steps - 1)
            self.is_in_doubt |= is_crawling or not 0 < self.rate < 1
        has_stalled = self.n_steps > 1 and self.rate == 1 and gain <= goal
        return has_stalled or gain * self._next_rate() <= self.polish * goal

    def is_unfinished(self, gain: float, value: float) -> bool:
        """Whether the model's minimum lies an unknown way further on, along a valley."""
        goal = self.goal(value)
        return self.models.left > min(gain + self.precision * goal, max(UNFINISHED, self.polish) * goal)

    @property
    def is_slow(self) -> bool:
        """Whether a step has been taken, by a Gram matrix that is large and has gone stale."""
        models = self.models
        is_stale = not (models.is_fresh or models.store) and self.stale_rate > SLOW_RATE
        return is_stale and self.n_steps > 0 and models.pass_cost > costs.CHEAP_PASS

    def _next_rate(self) -> float:
        if self.models.is_fresh and not self.models.store:  # Newton's method squares the error
            return self.rate**2
        return self.rate if self.n_steps > 1 else self.stale_rate

    def steps_left(self, value: float) -> float:
        """After the one just noted, if the model is kept."""
        near = NEAR_GOALS * self.goal(value) if self.models.store else NEAR_GAIN * value
        if self.models.is_fresh and self.gain < near:
            return 0
        target = self.polish * self.goal(value)
        return log(target / self.gain) / log(max(self.rate, 1e-9)) - 1 if self.rate < 1 and target > 0 else 2
