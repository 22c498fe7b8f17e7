"""What work costs, in rough nanoseconds on one core. Costs choose among routes, and never set accuracy."""

# Linear algebra (benchmarks in least_squares.py)
PYTHON_STEP = 15_000  # an iteration's work in the interpreter
PROBES, PROBING_PASSES = 8, 60  # the outputs and passes of a typical search for dependent columns
SPARSEST_SUMMED = 16  # columns for each number of a row, beyond which passes beat a Gram matrix a batch


def cholesky(side: int) -> float:
    """To copy and factor a square matrix."""
    return side**2 * (3 + side / 200)
