"""The losses of stochastic gradient descent, by name. Most of them have no likelihood, and so no `Family`."""

from fastglm._kernels import kernels

# Each gives the kernels' code, and its shape; None stands for a parameter of the estimator.
DISTANCES: dict[str, tuple[int, float | None]] = {
    "squared_error": (kernels.TWEEDIE, 0.0),
    "huber": (kernels.HUBER, None),
    "epsilon_insensitive": (kernels.INSENSITIVE, None),
    "squared_epsilon_insensitive": (kernels.SQUARED_INSENSITIVE, None),
}
MARGINS: dict[str, tuple[int, float | None]] = {
    "log_loss": (kernels.BINOMIAL, 0.0),
    "hinge": (kernels.HINGE, 1.0),
    "squared_hinge": (kernels.SQUARED_HINGE, 1.0),
    "modified_huber": (kernels.MODIFIED_HUBER, 1.0),
    "perceptron": (kernels.HINGE, 0.0),
}
LOG_LINKED: dict[str, tuple[int, float | None]] = {
    "poisson": (kernels.TWEEDIE, 1.0),
    "gamma": (kernels.TWEEDIE, 2.0),
    "tweedie": (kernels.TWEEDIE, None),
}
LOSSES = DISTANCES | MARGINS | LOG_LINKED | {"softmax": (kernels.SOFTMAX, 0.0)}


def link_of(name: str) -> int:
    if name in LOG_LINKED:
        return kernels.LOG
    return kernels.LOGIT if name in ("log_loss", "softmax") else kernels.IDENTITY
