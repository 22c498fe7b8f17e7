"""Under an even ridge the optimum lies in the span of the rows, where a path on wide data is short work.

With X X' = U'U, the rows of U' are those of X in the orthonormal basis X'U^-1.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastglm._kernels import kernels
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.solvers.least_squares.normal import WELL_CONDITIONED, estimate_condition
from fastglm.solvers.problem import Fit, Problem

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
    problem: Problem
    design: Design  # the problem's, with its sparse part centred
    factor: "kernels.Cholesky"
    rows: Observations  # U', with the problem's targets

    @classmethod
    def of(cls, problem: Problem, rows: Observations) -> Self | None:
        """`None` if the rows are so nearly dependent that their products have lost the basis."""
        centre = problem.summand.centre
        design = rows.design.with_sparse_centred(centre)
        gram = design.row_products(centre)
        if not kernels.all_finite(gram.ravel()):
            return None
        factor = kernels.Cholesky(gram, np.zeros(len(gram)), 0)
        if (
            factor.rank < len(gram)
            or not estimate_condition(factor, gram.diagonal() ** 0.5) < WELL_CONDITIONED
        ):
            return None
        factor.write_upper(upper := np.zeros_like(gram))
        return cls(
            problem, design, factor, Observations(Design(upper.T.copy()), rows.y, rows.weights, rows.offset)
        )

    def turned_back(self, fits: list[Fit]) -> list[Fit]:
        """Fits v of these rows as the problem's, X'U^-1 v = X'(U'U)^-1 U'v, in one pass."""
        summand, coefs = self.problem.summand, np.ascontiguousarray(np.hstack([fit.coef for fit in fits]))
        z = self.rows.design.predictor(coefs, np.zeros(coefs.shape[1]))
        coefs = self.design.transposed_product(self.factor.solve(z), summand.centre)
        return [
            replace(fit, coef=coef.copy(), intercept=fit.intercept - np.einsum("j,jk", summand.centre, coef))
            for fit, coef in zip(fits, np.hsplit(coefs, len(fits)), strict=True)
        ]
