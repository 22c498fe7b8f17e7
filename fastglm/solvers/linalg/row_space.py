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
from fastglm.solvers import costs
from fastglm.solvers.linalg.cholesky import factorize, if_well_conditioned
from fastglm.solvers.linalg.qr import has_room_for_copy
from fastglm.solvers.result import Fit

DOUBTFUL_PIVOT = 1e-10  # beside its diagonal: a rough basis leaves that row out
MOST_STRETCH = 10  # of a vector by the projection, which an exact one never lengthens


@dataclass
class RowSpace:
    rows: Observations  # U', with the problem's targets
    centre: Array
    basis_times: Callable[[Array], Array]  # v -> Q v
    in_basis: Callable[[Array], Array]  # coef -> Q' coef
    is_rough: bool = False  # whether Q has lost so many digits that it can only precondition

    @classmethod
    def of(cls, rows: Observations, centre: Array) -> Self | None:
        """`None` if the products of the rows overflow, or are too nearly dependent for any basis."""
        design = rows.design.with_sparse_centred(centre)
        gram = design.row_products(centre)
        if not kernels.all_finite(gram.ravel()):
            return None
        exact = if_well_conditioned(gram, 0.0)
        if not exact and has_room_for_copy(rows) and costs.suits_dense_copy(rows):
            X = design.dense_rows(0, rows.n_rows, centre)
            basis, upper = scipy.linalg.qr(X.T, overwrite_a=True, mode="economic")
            turned = Observations(Design(upper.T.copy()), rows.y, rows.weights, rows.offset)
            return cls(turned, centre, Design(basis).times, Design(basis).transposed_product)
        factor = exact or factorize(gram, np.zeros(len(gram)), 0, DOUBTFUL_PIVOT)
        factor.write_upper(upper := np.zeros_like(gram))
        turned = Observations(Design(upper.T.copy()), rows.y, rows.weights, rows.offset)

        def basis_times(coef: Array) -> Array:
            """X'U^-1 v = X'(U'U)^-1 U'v."""
            return design.transposed_product(factor.solve(turned.design.times(coef)), centre)

        def in_basis(coef: Array) -> Array:
            """U'^-1 X coef = U(U'U)^-1 X coef."""
            shift = np.einsum("j,jk", centre[: design.n_dense], coef[: design.n_dense])
            return turned.design.transposed_product(factor.solve(design.predictor(coef, -shift)))

        space = cls(turned, centre, basis_times, in_basis, not exact)
        return space if exact or space._projects(design.n_columns) else None

    def _projects(self, n_columns: int) -> bool:
        """Whether Q is near enough to orthonormal. If not, conjugate gradients would misjudge their end."""
        probe = np.random.default_rng(0).standard_normal((n_columns, 1))
        with np.errstate(all="ignore"):
            return bool(np.linalg.norm(self.outside(probe)) <= MOST_STRETCH * np.linalg.norm(probe))

    def outside(self, coef: Array) -> Array:
        """The part that changes no predictor. A second projection takes off the rounding of the first."""
        for _ in range(2):
            coef = coef - self.basis_times(self.in_basis(coef))
        return coef

    def turned_back(self, fits: list[Fit]) -> list[Fit]:
        """Fits of these rows as fits of the problem's, in one pass."""
        coefs = self.basis_times(np.ascontiguousarray(np.hstack([fit.coef for fit in fits])))
        return [
            replace(fit, coef=coef.copy(), intercept=fit.intercept - np.einsum("j,jk", self.centre, coef))
            for fit, coef in zip(fits, np.hsplit(coefs, len(fits)), strict=True)
        ]
