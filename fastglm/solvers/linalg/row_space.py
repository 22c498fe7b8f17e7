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
from fastglm.solvers.linalg.cholesky import WELL_CONDITIONED, estimate_condition
from fastglm.solvers.linalg.qr import has_room_for_copy
from fastglm.solvers.problem import Problem
from fastglm.solvers.result import Fit

PASSES_A_FIT = 10  # from the fit before it
MOST_ROWS = 4000


def turning_pays(rows: Observations, n_outputs: int, n_fits: int) -> bool:
    """Whether that many fits cost less in the span of the rows. Costs are rough nanoseconds."""
    design, n_rows, n_passes = rows.design, rows.n_rows, PASSES_A_FIT * n_fits
    turning = n_rows**2 * (0.01 * (design.n_dense + n_rows) + design.nonzeros_a_row)
    turned_pass = 0.3 * n_rows**2 * (1 + n_outputs // 8)
    is_wide = n_rows <= min(MOST_ROWS, rows.n_columns / 2)
    return is_wide and turning + n_passes * turned_pass < n_passes * rows.pass_cost(
        n_outputs, kernels.GRADIENT
    )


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
        factor, sizes = kernels.Cholesky(gram, np.zeros(len(gram)), 0), np.sqrt(gram.diagonal())
        if factor.rank == len(gram) and estimate_condition(factor, sizes) < WELL_CONDITIONED:
            factor.write_upper(upper := np.zeros_like(gram))
            turned = Design(upper.T.copy())

            def basis_times(coef: Array) -> Array:
                """X'U^-1 v = X'(U'U)^-1 U'v."""
                z = turned.predictor(coef, np.zeros(coef.shape[1]))
                return design.transposed_product(factor.solve(z), centre)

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
