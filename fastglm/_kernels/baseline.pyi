"""The kernels' interface, which is the same for every instruction set."""

from typing import Any

from fastglm._typing import Array

# vectors.pxi
def widest_supported() -> int: ...

# storage.pxi
class Matrix:
    def __init__(
        self, n_rows: int, dense: Array | list[Array] | None, csr: tuple[Any, ...] | None, picks: Array | None
    ) -> None: ...

# scans.pxi
def check_compressed(values: Array, indices: Array, starts: Array, n_major: int, n_minor: int) -> None: ...
def has_duplicates(indices: Array, starts: Array, n_minor: int) -> bool: ...
def compress_codes(codes: list[Array], indices: Array, starts: Array) -> int: ...
def rank_small_integers(labels: Array, ranks: Array) -> list[int] | None: ...

# losses.pxi
TWEEDIE: int
BINOMIAL: int
NEGATIVE_BINOMIAL: int
HUBER: int
SOFTMAX: int
IDENTITY: int
LOG: int
LOGIT: int
PROBIT: int
CLOGLOG: int
INVERSE: int
OBSERVED: int
EXPECTED: int
POSITIVE: int
