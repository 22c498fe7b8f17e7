"""Names for the types that recur."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Table: TypeAlias = Any  # an array, a sparse matrix, a data frame or a list of rows
Data: TypeAlias = tuple[Any, ...]  # X, y, sample_weight and offset, as the user passed them
