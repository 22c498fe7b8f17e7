"""Under an even ridge the optimum lies in the span of the rows, so a wide problem reduces to a square one.

With X' = QU, the rows of U' are those of X in the orthonormal basis Q (Hastie and Tibshirani 2004). U is the
Cholesky factor of X X' where that is accurate, and else comes from a QR factorisation.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.linalg

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.solvers.linalg.cholesky import if_well_conditioned
from fastglm.solvers.linalg.qr import has_room_for_copy
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit


@dataclass
class RowSpace:
    rows: Observations  # U', with the problem's targets
    centre: Array
    basis_times: Callable[[Array], Array]  # v -> Q v

    @classmethod
    def of(cls, problem: Problem, rows: Observations) -> Self | None:
        """`None` if only QR can find the basis, and there is no room for the dense copy that it needs."""
        centre = problem.summand.centre
        design = rows.design.with_sparse_centred(centre)
        gram = design.row_products(centre)
        if not kernels.all_finite(gram.ravel()):
            return None
        if factor := if_well_conditioned(gram, 0.0):
            factor.write_upper(upper := np.zeros_like(gram))
            turned = Design(upper.T.copy())

            def basis_times(coef: Array) -> Array:
                """X'U^-1 v = X'(U'U)^-1 U'v."""
                return design.transposed_product(factor.solve(turned.times(coef)), centre)

        elif has_room_for_copy(rows):
            X = design.dense_rows(0, rows.n_rows, centre)
            basis, upper = scipy.linalg.qr(X.T, overwrite_a=True, mode="economic")
            turned, basis_times = Design(upper.T.copy()), basis.dot
        else:
            return None
        return cls(Observations(turned, rows.y, rows.weights, rows.offset), centre, basis_times)

    def turned_back(self, fits: list[Fit]) -> list[Fit]:
        """Fits of these rows as fits of the problem's, in one pass."""
        coefs = self.basis_times(np.ascontiguousarray(np.hstack([fit.coef for fit in fits])))
        return [
            replace(fit, coef=coef.copy(), intercept=fit.intercept - np.einsum("j,jk", self.centre, coef))
            for fit, coef in zip(fits, np.hsplit(coefs, len(fits)), strict=True)
        ]
