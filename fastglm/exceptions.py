"""The errors and warnings that are fastglm's own."""


class DivergenceError(ArithmeticError):
    """A step size made the loss grow without bound. The model is as it was before the call."""


class SeparationWarning(UserWarning):
    """The likelihood has no maximum: some coefficients would grow without bound."""
