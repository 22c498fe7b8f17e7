"""An objective, the search for a lower value of it, and the test for separation."""

import warnings
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.optimize import linprog
from scipy.sparse.linalg import LinearOperator, cg

from sweep.checker.penalties import Face

MOST_STEPS, MOST_TRIALS = 12, 16  # of Newton's method, and of each line search
LONG_MOVE = 1e4  # of a predictor
EDGE_ROUNDING = 2e-14  # of the terms of a predictor: the room that keeps a mean inside its range
PERFECT = 1e-12  # of the flat loss: a perfect fit may leave this, since no mean may touch its bound
MOST_FOR_QR, MOST_FOR_LU = 120, 1500  # coefficients
MOST_FOR_SIMPLEX = 200_000  # entries of X


class Point(NamedTuple):
    value: float
    theta: np.ndarray  # a row for the intercept and for each column of X, and a column for each output
    z: np.ndarray
    slopes: np.ndarray
    curvatures: np.ndarray


class Shortfall(NamedTuple):
    gap: float  # above the lowest objective that was found, relatively
    standard_errors: float


class Objective:
    """sum(weights * loss) + penalty."""

    def __init__(self, X, y, weights, offset, loss, penalty, fit_intercept):
        kept = weights > 0
        X, self.y, self.weights, self.offset = X[kept], y[kept], weights[kept, None], offset[kept, None]
        self.loss, self.penalty, self.fit_intercept = loss, penalty, fit_intercept
        ones = np.full((X.shape[0], 1), float(fit_intercept))
        if sp.issparse(X):
            self.centre, self.A = np.zeros(X.shape[1]), sp.hstack([ones, X], "csr")
        else:
            self.centre = np.median(X[:: 1 + len(X) // 200], axis=0) * fit_intercept
            self.A = np.hstack([ones, X - self.centre])

    def shortfall(self, coef, intercept):
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            claimed = self.at(coef, intercept)
            if claimed.value == np.inf:
                return Shortfall(np.inf, np.inf)
            lowest = self._descend(claimed).value
            # A perfect fit has an objective of 0, so measure from a share of the flat model's.
            level = np.mean(claimed.z - self.offset, axis=0) + self.offset
            flat = np.fmin(
                self._total_loss(level) if np.ptp(self.y) else np.inf, self.weights[:, 0] @ (1 + self.y**2.0)
            )
            sizes = self.y[:, None] if self.loss.family == "negative binomial" else claimed.curvatures
            rounding = 1e-14 * np.sum(self.weights * sizes) * self.loss.has_flat_tail + PERFECT * abs(flat)
            if self.loss.family == "tweedie" and self.loss.shape and self.loss.link != "log":
                rounding += 1e-15 * self.weights[:, 0] @ self.y ** (2 - self.loss.shape)  # its terms' size
            if self.loss.has_edge:  # there the slope stays, so a predictor's own rounding costs in proportion
                terms = abs(self.A) @ abs(claimed.theta) + abs(self.centre) @ abs(claimed.theta[1:])
                rounding += EDGE_ROUNDING * np.sum(self.weights * abs(claimed.slopes) * terms)
            gap, floor = max(claimed.value - lowest - rounding, 0), 1e-8 * abs(flat) + 1e-300
            dispersion = max(
                2 * abs(lowest) / len(self.y), 0 if self.loss.has_dispersion else self.weights.mean()
            )
            return Shortfall(gap / (abs(lowest) + floor), np.sqrt(2 * gap / (dispersion + floor)))

    def at(self, coef, intercept):
        w = np.atleast_2d(coef).T
        theta = np.vstack([(intercept + self.centre.astype(np.longdouble) @ w).astype(float), w])
        return self._point(theta, self.A @ theta + self.offset)

    def _total_loss(self, z):
        return self.weights[:, 0] @ self.loss.terms(self.y, z)[0]

    def _point(self, theta, z):
        losses, *derivatives = self.loss.terms(self.y, z)
        value = self.weights[:, 0] @ losses + self.penalty.value(theta[1:])
        return Point(value if np.isfinite(value) else np.inf, theta, z, *map(np.nan_to_num, derivatives))

    def _descend(self, point):
        for _ in range(MOST_STEPS):
            gradient = self.A.T @ (self.weights * point.slopes)
            faces = (self._with_intercept(face) for face in self.penalty.faces(point.theta[1:], gradient[1:]))
            found = (self._search(point, face, gradient + face.slope) for face in faces if face.is_free.any())
            last, point = point, min([point, *found], key=lambda other: other.value)
            if last.value - point.value <= 1e-11 * point.value:
                break
        return point

    def _with_intercept(self, face):
        def topped(first, rest):
            rest = np.broadcast_to(rest, face.is_free.shape)
            return np.vstack([np.full(rest.shape[1], first), rest])

        curvature = sp.block_diag([sp.csr_array(face.is_free.shape[1:] * 2), face.curvature], "csr")
        bounds = topped(-np.inf, face.low), topped(np.inf, face.high)
        return Face(topped(self.fit_intercept, face.is_free), topped(0.0, face.slope), curvature, *bounds)

    def _search(self, start, face, gradient):
        """The lowest point along Newton's step."""
        step = self._newton_step(face, gradient, start.curvatures)
        if not -(step * gradient).sum() > 1e-13 * start.value:
            return start
        best = self._search_line(start, face, step)
        if (
            best is start and (move := abs(self.A @ step).max()) > LONG_MOVE
        ):  # from where the loss is straight
            return self._search_line(start, face, step * (LONG_MOVE / move))
        return best

    def _search_line(self, start, face, step):
        """The step is lengthened while that gains, and else shortened."""
        best, length = start, 1.0
        for _ in range(MOST_TRIALS):
            theta = np.clip(start.theta + length * step, face.low, face.high)
            point = self._point(theta, start.z + self.A @ (theta - start.theta))
            if point.value < best.value:
                best = point
            elif best is not start:
                break
            length *= 3 if best is not start and length >= 1 else 0.3
        return best

    def _newton_step(self, face, gradient, curvatures):
        """-H⁻¹ gradient on the face, with H scaled to a unit diagonal."""
        used, width = np.flatnonzero(face.is_free.any(axis=1)), gradient.shape[1]
        places = (used[:, None] * width + np.arange(width)).ravel()
        A, bend = self.A[:, used], face.curvature[places][:, places]
        own = curvatures if width == 1 else curvatures * (1 - curvatures)
        diagonal = ((A * A).T @ (self.weights * own)).ravel() + bend.diagonal()
        scale = np.where(face.is_free[used].ravel() & (diagonal > 1e-280), diagonal, np.inf) ** -0.5
        if width == 1 and not sp.issparse(A) and len(places) <= MOST_FOR_QR:
            solve = self._by_qr
        elif len(places) <= MOST_FOR_LU and (sp.issparse(A) or len(A) * len(places) ** 2 < 4e9):
            solve = self._by_lu
        else:
            solve = self._by_conjugate_gradients
        step, scaled_bend = np.zeros(gradient.size), bend * scale * scale[:, None]
        step[places] = scale * solve(A, curvatures, scale, scaled_bend, -gradient[used].ravel() * scale)
        return step.reshape(gradient.shape)

    def _by_qr(self, A, curvatures, scale, bend, right):
        values, vectors = np.linalg.eigh(bend.toarray())
        root = np.vstack(
            [A * np.sqrt(self.weights * curvatures) * scale, (vectors * values.clip(0) ** 0.5).T]
        )
        _, singular, Vt = np.linalg.svd(np.linalg.qr(np.nan_to_num(root), mode="r"))
        return Vt.T @ (Vt @ right / np.where(singular > 1e-11, singular**2, np.inf))

    def _by_lu(self, A, curvatures, scale, bend, right):
        width = curvatures.shape[1]
        H = np.zeros((A.shape[1], width) * 2)
        for k, c in zip(*np.tril_indices(width), strict=True):
            h = curvatures[:, [k]] * (1 if width == 1 else (k == c) - curvatures[:, [c]])
            block = A.T @ (A * (self.weights * h))
            H[:, k, :, c] = H[:, c, :, k] = block.toarray() if sp.issparse(block) else block
        H = H.reshape(len(right), -1) * np.outer(scale, scale) + bend.toarray() + 1e-11 * np.eye(len(right))
        return scipy.linalg.lu_solve(scipy.linalg.lu_factor(H, check_finite=False), right, check_finite=False)

    def _by_conjugate_gradients(self, A, curvatures, scale, bend, right):
        def times(v):
            z = curvatures * (A @ (v * scale).reshape(A.shape[1], -1))
            if z.shape[1] > 1:
                z -= curvatures * z.sum(axis=1, keepdims=True)
            return (A.T @ (self.weights * z)).ravel() * scale + bend @ v + 1e-12 * v

        return cg(LinearOperator((len(right),) * 2, times, dtype=float), right, rtol=1e-5, maxiter=200)[0]

    def is_separated(self, coef, most_entries=MOST_FOR_SIMPLEX):
        """Whether the loss falls for ever in a direction that the penalty allows. None if that is not known.

        It is a linear program (Konis, 2007): move rows to their open sides, and hold the others still.
        """
        free = np.flatnonzero(np.r_[True, self.penalty.is_bounded(np.atleast_2d(coef).T)])
        has_one_sided_bounds = (np.isinf(self.penalty.low) != np.isinf(self.penalty.high)).any()
        if self.loss.family == "softmax" or self.loss.is_gaussian or has_one_sided_bounds:
            return None
        if not (sides := self.loss.open_sides(self.y)).any():
            return False
        if len(self.y) * len(free) > most_entries:
            return None
        A = sp.csr_array(self.A[:, free])
        A = sp.csr_array(A / np.maximum(abs(A).max(axis=0).toarray(), 1e-300))
        moved, held = A[sides != 0] * sides[sides != 0, None], A[sides == 0]
        limits = -moved, np.zeros(moved.shape[0]), held, np.zeros(held.shape[0]), (-1e3, 1e3)
        found = linprog(-moved.sum(axis=0), *limits, options={"time_limit": 3})
        if found.status or -found.fun <= 1e-3:
            return None if found.status else False
        # The program's tolerance is coarse, so believe its direction only if that holds to rounding.
        breach = np.r_[-moved @ found.x, abs(held @ found.x)].max()
        return True if breach <= 1e-12 * (moved @ found.x).max() else None
