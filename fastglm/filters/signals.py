"""Checks of what the adaptive filters take, and its conversion to float64 a piece at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import scipy.sparse as sp

from fastglm._typing import Array
from fastglm.design.arrays import checked_sparse
from fastglm.design.schema.frames import as_frame
from fastglm.inputs.targets import read_numbers

PIECE = 2**16  # numbers converted at a time, which stay in the cache


def real_array(values: Any, name: str) -> Array:
    """An array of real numbers, in the type that they came in."""
    if type(values) is not np.ndarray:
        if values is None or sp.issparse(values) or np.ma.is_masked(values):
            raise ValueError(f"{name} must be a dense array of numbers with no masked values.")
        values = np.asarray(values)
    if values.dtype.kind in "fiub":
        return values
    return read_numbers(values.ravel(), name, values.size).reshape(values.shape)


def read_targets(d: Any) -> Array:
    """The desired signal as a vector, or with no axis if it is one number."""
    d = real_array(d, "d")
    if d.ndim > 1 and d.shape[1:] != (1,):
        raise ValueError(f"d must be one signal, not shape {d.shape}. Use a filter for each channel.")
    return d if d.ndim < 2 else d[:, 0]


@dataclass(slots=True)
class Inputs:
    """A signal, or rows of regressors."""

    values: Any
    is_signal: bool
    names: list[str] | None = None  # of a frame's columns

    @classmethod
    def read(cls, x: Any, n_taps: int, *, one_target: bool = False) -> "Inputs":
        names, is_plain = None, isinstance(x, (np.ndarray, float, int, np.generic))
        if not is_plain and (frame := as_frame(x)) is not None:
            x, names = frame.to_numpy(), [str(name) for name in frame.columns]
        if not is_plain and sp.issparse(x):
            x = checked_sparse(x).tocsr()
        elif (x := real_array(x, "x")).ndim == 1 and one_target and 1 < len(x) == n_taps:
            return cls(x[None], False)
        elif x.ndim < 2 or x.shape[1:] == (1,):
            return cls(x.reshape(-1), True)
        if x.shape[1:] != (n_taps,):
            raise ValueError(
                f"x has shape {x.shape}, but must be one signal or rows of n_taps={n_taps} regressors. "
                "Set n_taps to the number of columns, or pass one channel of a recording."
            )
        return cls(x, False, names)

    def __len__(self) -> int:
        return self.values.shape[0]

    def pieces(self, history: Array, longest: int = PIECE) -> Iterator[tuple[slice, Array]]:
        """Runs of samples, with their inputs as the kernels take them. `history` precedes a signal."""
        step = min(longest, PIECE if self.is_signal else PIECE // (len(history) + 1) + 1)
        for start in range(0, len(self), step):
            run = slice(start, start + step)
            piece = self.values[run]
            if self.is_signal:
                samples = np.concatenate((history, piece), dtype=np.float64)
                history = samples[len(piece) :]
            else:
                samples = floats(piece if isinstance(piece, np.ndarray) else piece.toarray()).reshape(-1)
            yield run, samples

    def peak_energy(self, history: Array) -> float:
        """The largest sum of squares of an input vector."""
        peak, n_taps = 0.0, len(history) + 1
        with np.errstate(over="ignore", invalid="ignore"):
            for _, samples in self.pieces(history):
                if self.is_signal:
                    sums = np.cumsum(np.r_[0, samples**2])
                    energies = sums[n_taps:] - sums[:-n_taps]
                else:
                    energies = (samples**2).reshape(-1, n_taps).sum(axis=1)
                if not np.isfinite(energies).all():
                    self.refuse()
                peak = max(peak, energies.max())
        return float(peak)

    def refuse(self) -> NoReturn:
        """Say why a result was not finite."""
        for run, samples in self.pieces(np.zeros(0 if self.is_signal else self.values.shape[1] - 1)):
            if len(bad := np.flatnonzero(~np.isfinite(samples))):
                row = run.start + bad[0] // (1 if self.is_signal else self.values.shape[1])
                raise ValueError(f"x contains NaN or infinity, first in row {row}.")
        raise ValueError("The values are so large that their products overflow. Scale them down.")


def floats(values: Array) -> Array:
    """Contiguous and aligned float64: `values` itself where possible."""
    values = np.ascontiguousarray(values, np.float64)
    return values if values.flags.aligned else values.copy()
