"""Adaptive filters: LMS, normalised LMS and recursive least squares."""

from math import inf
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError

from fastglm import persistence
from fastglm._kernels import kernels
from fastglm._threads import LONGEST_CALL, checkpoint
from fastglm._typing import Array, Table
from fastglm.estimators.base import parameters
from fastglm.exceptions import DivergenceError
from fastglm.filters.signals import Inputs, floats, read_targets
from fastglm.inputs.checks import check_count, check_flag, check_number
from fastglm.inputs.targets import read_numbers
from fastglm.persistence.records import is_array

QUIET = 0.01  # of the mean energy: below it, NLMS's default stops enlarging the step


class LmsRule(NamedTuple):
    """`w = decay * w + step * error * x`, with a step of `step_size`, over `x @ x` if `normalised`."""

    step_size: float
    decay: float
    normalised: bool = False
    eps: float = 0.0  # added to x @ x
    floor: float = 0.0  # the least x @ x, as a share of its mean so far


class FilterState(NamedTuple):
    """All that a filter carries from one call to the next."""

    weights: Array  # newest sample first
    history: Array  # the last n_taps - 1 samples, oldest first
    record: Array  # the update rule's own numbers
    names: list[str] | None = None  # the columns of the frames that it has learned from


class AdaptiveFilter(RegressorMixin, BaseEstimator):
    """A linear filter whose weights change after each sample."""

    n_taps: int
    initial_weights: ArrayLike | None
    _state: FilterState
    _most_taps = 2**24

    save, __getstate__, __setstate__ = persistence.save, persistence.get_state, persistence.set_state

    @property
    def coef_(self) -> Array:
        """The weights: newest sample first, or in the order of the columns."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call adapt or fit first.")
        return self._state.weights

    def adapt(self, x: Table, d: ArrayLike) -> tuple[Array, Array]:
        """Filter x and learn from each sample in turn, going on from the last call.

        Parameters
        ----------
        x : array of shape (n_samples,) or (n_samples, n_taps), or a number
            A signal, or one row of regressors a sample.
        d : array of shape (n_samples,), or a number
            The desired output.

        Returns
        -------
        output, error : float64 arrays of shape (n_samples,), or numbers if d is one
            Each sample's output before it is learned, and d less that output.
        """
        return self._adapt(self._current_state(), x, d)

    def fit(self, X: Table, y: ArrayLike) -> Self:
        """Adapt from the initial weights and silence, forgetting earlier calls."""
        self._adapt(self._fresh_state(), X, y)
        return self

    def partial_fit(self, X: Table, y: ArrayLike) -> Self:
        """`adapt`, returning the filter."""
        self.adapt(X, y)
        return self

    def reset(self) -> Self:
        """Go back to the initial weights and silence."""
        self._state = self._fresh_state()
        return self

    def predict(self, X: Table, *, resume: bool = False) -> Array:
        """Filter with the present weights, and change nothing.

        A signal is taken to follow silence, or with `resume`, the samples that `adapt` saw last.
        """
        state = self._current_state()
        weights = self.coef_ if self.initial_weights is None else state.weights
        inputs = self._read(state, X)
        history = state.history if check_flag("resume", resume) else np.zeros(len(state.history))
        output = np.empty(len(inputs))
        for run, samples in inputs.pieces(history, LONGEST_CALL // len(weights)):
            if not kernels.apply_filter(samples, inputs.is_signal, weights, output[run]):
                inputs.refuse()
        return output

    def _adapt(self, old: FilterState, x: Table, d: ArrayLike) -> tuple[Array, Array]:
        rule, d = self._rule(), read_targets(d)
        inputs, targets = self._read(old, x, one_target=d.size == 1), d.reshape(-1)
        if len(inputs) != len(targets):
            raise ValueError(f"x has {len(inputs)} samples and d has {len(targets)}: they must be equal.")
        weights, record, history = old.weights.copy(), old.record.copy(), old.history
        output, error = np.empty(len(targets)), np.empty(len(targets))
        kernel = kernels.adapt_lms if isinstance(rule, LmsRule) else kernels.adapt_rls
        for run, samples in inputs.pieces(history, LONGEST_CALL // (len(weights) + len(record)) + 1):
            if run.start:
                checkpoint()
            desired = floats(targets[run])
            if not kernel(samples, inputs.is_signal, desired, output[run], error[run], weights, record, rule):
                read_numbers(targets, "d", len(targets))
                self._explain_failure(inputs, old.history)
            if inputs.is_signal:
                history = samples[len(desired) :].copy()
        self._state = FilterState(weights, history, record, old.names or inputs.names)
        return (output, error) if d.ndim else (output[0], error[0])

    def _read(self, state: FilterState, x: Table, *, one_target: bool = False) -> Inputs:
        inputs = Inputs.read(x, len(state.weights), one_target=one_target)
        if state.names and inputs.names and state.names != inputs.names:
            raise ValueError(f"x has the columns {inputs.names}, but the filter learned from {state.names}.")
        return inputs

    def _current_state(self) -> FilterState:
        if not self.__sklearn_is_fitted__():
            return self._fresh_state()
        if self.n_taps != (learned := len(self._state.weights)):
            raise ValueError(f"n_taps is {self.n_taps!r}, but {learned} were learned. Call reset or fit.")
        return self._state

    def _fresh_state(self) -> FilterState:
        n_taps = check_count("n_taps", self.n_taps, high=self._most_taps)
        weights = np.zeros(n_taps)
        if self.initial_weights is not None:
            if (shape := np.shape(self.initial_weights)) != (n_taps,):
                raise ValueError(f"initial_weights must hold n_taps={n_taps} numbers, not shape {shape}.")
            weights[:] = read_numbers(self.initial_weights, "initial_weights", n_taps)
        return FilterState(weights, np.zeros(n_taps - 1), self._fresh_record(weights))

    def _explain_failure(self, inputs: Inputs, history: Array) -> NoReturn:
        inputs.refuse()

    def _fresh_record(self, weights: Array) -> Array:
        raise NotImplementedError

    def _rule(self) -> Any:
        """The checked parameters, as the kernel takes them."""
        raise NotImplementedError

    def _dump(self, state: dict[str, Any]) -> dict[str, Any]:
        return state.pop("_state")._asdict()

    def _restore(self, keys: dict[str, Any], state: dict[str, Any]) -> None:
        weights, history, record = arrays = keys["weights"], keys["history"], keys["record"]
        if not (all(is_array(array, 1) for array in arrays) and len(weights) == len(history) + 1):
            raise ValueError("the parts of a filter do not fit together")
        self._state = FilterState(weights, history, record, keys["names"])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")


class GradientFilter(AdaptiveFilter):
    """A filter that steps down the gradient of each sample's squared error."""

    step_size: float
    leakage: float

    def safe_step_size(self, x: Table) -> float:
        """The largest step size at which no update on x overshoots. Any below twice this is stable."""
        state = self._current_state()
        return self._safe_step_size(self._read(state, x), state.history)

    def _safe_step_size(self, inputs: Inputs, history: Array) -> float:
        energy, leakage = inputs.peak_energy(history), check_number("leakage", self.leakage, 0)
        # A step of 1 removes this share of an error.
        curvature = (1.0 if isinstance(self, NLMS) else energy) + leakage
        return 1 / curvature if curvature else inf

    def _rule(self) -> LmsRule:
        step_size = check_number("step_size", self.step_size, 0)
        lost = step_size * check_number("leakage", self.leakage, 0)
        if lost > 0.5:
            raise ValueError(f"step_size * leakage must be at most 0.5, but it is {lost:g}.")
        return LmsRule(step_size, 1 - lost)

    def _explain_failure(self, inputs: Inputs, history: Array) -> NoReturn:
        safe = self._safe_step_size(inputs, history)
        if self.step_size <= 2 * safe:
            inputs.refuse()
        raise DivergenceError(
            f"{type(self).__name__} diverged with step_size={self.step_size:g}, and is as it was before this "
            f"call. On this input step_size={safe:.3g} is safe, and any below twice that is stable."
        )

    def _fresh_record(self, weights: Array) -> Array:
        return np.array([np.linalg.norm(weights), 0, 0, 0])


@parameters
class LMS(GradientFilter):
    """The least-mean-squares filter of Widrow and Hoff.

    After each sample, ``w = (1 - step_size * leakage) * w + step_size * error * x``.

    Parameters
    ----------
    n_taps : int, default=32
        The number of weights.
    step_size : float, default=0.01
        What is stable depends on the input's power: see `safe_step_size`.
    leakage : float, default=0.0
        An L2 penalty, which draws the weights towards zero.
    initial_weights : array of shape (n_taps,), optional
        Newest sample first. Zeros by default.

    Attributes
    ----------
    coef_ : ndarray of shape (n_taps,)
        The weights, newest sample first.
    """

    n_taps: int = 32
    step_size: float = 0.01
    leakage: float = 0.0
    initial_weights: ArrayLike | None = None


@parameters
class NLMS(GradientFilter):
    """The normalised LMS filter, whose step does not depend on the input's power.

    After each sample, ``w = (1 - step_size * leakage) * w + step_size * error * x / (eps + x @ x)``.

    Parameters
    ----------
    n_taps : int, default=32
        The number of weights.
    step_size : float, default=0.5
        Stable below 2. Near 1 it learns fastest; less leaves less noise in the weights.
    eps : float, optional
        Keeps the step small while the input is quiet. By default nothing is added, and ``x @ x`` is held
        at 1% of its mean so far or above, which works in any units. Weights that a nearly silent start has
        filled with noise are then cleared when the input gets loud.
    leakage : float, default=0.0
        Draws the weights towards zero.
    initial_weights : array of shape (n_taps,), optional
        Newest sample first. Zeros by default.

    Attributes
    ----------
    coef_ : ndarray of shape (n_taps,)
        The weights, newest sample first.
    """

    n_taps: int = 32
    step_size: float = 0.5
    eps: float | None = None
    leakage: float = 0.0
    initial_weights: ArrayLike | None = None

    def _rule(self) -> LmsRule:
        if self.eps is None:
            return super()._rule()._replace(normalised=True, floor=QUIET)
        return super()._rule()._replace(normalised=True, eps=check_number("eps", self.eps, 0))


@parameters
class RLS(AdaptiveFilter):
    """The recursive least-squares filter. A sample costs about ``n_taps**2`` operations.

    After t samples the weights minimise the sum of ``forgetting**age * error**2``, plus
    ``forgetting**t * delta * |w - initial_weights|**2``.

    Parameters
    ----------
    n_taps : int, default=32
        The number of weights, at most 8,192.
    forgetting : float in (0, 1], default=1.0
        The filter remembers about ``1 / (1 - forgetting)`` samples, which should be well above `n_taps`.
    delta : float, optional
        The penalty at the start. By default each weight's is 1e-4 times the square of its first input other
        than zero, which works in any units.
    initial_weights : array of shape (n_taps,), optional
        Newest sample first. Zeros by default.

    Attributes
    ----------
    coef_ : ndarray of shape (n_taps,)
        The weights, newest sample first.
    """

    n_taps: int = 32
    forgetting: float = 1.0
    delta: float | None = None
    initial_weights: ArrayLike | None = None
    _most_taps = 8192

    def _fresh_record(self, weights: Array) -> Array:
        n = len(weights)
        record = np.zeros(n * (n + 3) // 2)
        if self.delta is not None:
            delta = check_number("delta", self.delta, 1e-250)
            record[:n], record[n : 2 * n] = 1 / delta, delta
        return record

    def _rule(self) -> float:
        return check_number("forgetting", self.forgetting, 0, 1, above=True)
