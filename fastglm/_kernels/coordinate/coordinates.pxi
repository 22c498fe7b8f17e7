# Members coordinate descent on a quadratic model of the loss plus a penalty (Tseng and Yun 2009), with
# Anderson's extrapolation (Bertrand and Massias 2021).
#
# The loop sees a model only through `slope` and `move`. Coefficients are flat, with `width` of them for the
# intercept and then for each column.
#
# Needs matrix/panels, matrix/storage, simd/vectors.

include "coordinate/penalties.pxi"

cdef enum:  # which coefficients a sweep visits
    HELD = 1  # at a kink or a bound
    LOOSE = 2

cdef enum:
    SWEEPS = 5  # between extrapolations

cdef double OVERSHOOT = 1.5  # a block's step still descends while this is below 2: see `update_block`


cdef class Quadratic:
    """g'd + d'Hd / 2 plus the penalty of w = anchor + d."""

    cdef Py_ssize_t size, width, first  # the loop visits the coefficients from `first`
    cdef PenaltyKernel penalty
    cdef Scratch vectors
    cdef double* diagonal
    cdef double* anchor
    cdef double* gradient
    cdef double* w
    cdef double* target
    cdef double* history    # w after each of the last sweeps
    cdef double* inflation  # for each block, the multiple of the diagonal that stands for its Hessian
    cdef double* work       # three vectors, for one block at a time
    cdef Py_ssize_t n_switched  # coefficients that the last sweep took to or from a kink or a bound
    cdef readonly double cost   # rough nanoseconds spent on the rows since `expand`

    cdef allocate(self, PenaltyKernel penalty):
        cdef Py_ssize_t b, size = penalty.size
        self.penalty, self.size, self.width = penalty, size, penalty.width
        self.vectors = Scratch((SWEEPS + 6) * size + (penalty.n_blocks + 3 * size if penalty.n_blocks else 0))
        self.diagonal, self.anchor = self.vectors.data, self.vectors.data + size
        self.gradient, self.w = self.anchor + size, self.anchor + 2 * size
        self.target, self.history = self.w + size, self.w + 2 * size
        self.inflation = self.history + (SWEEPS + 1) * size
        self.work = self.inflation + penalty.n_blocks
        for b in range(penalty.n_blocks):
            self.inflation[b] = 1

    cdef double slope(self, Py_ssize_t j) noexcept nogil:
        """The derivative of g'd + d'Hd / 2 in coefficient j."""
        return 0

    cdef void move(self, Py_ssize_t j, double step) noexcept nogil:
        """Bring the slopes up to date with a step in coefficient j."""

    cdef double move_block(self, Members block, const double* steps, const double* slopes) noexcept nogil:
        """`move` each member by its step d, from where they had these `slopes`; return d'Hd."""
        cdef Py_ssize_t k
        cdef double bend = 0
        for k in range(block.size):
            if steps[k]:
                self.move(block.members[k], steps[k])
        for k in range(block.size):
            if steps[k]:
                bend += steps[k] * (self.slope(block.members[k]) - slopes[k])
        return bend

    cdef int set_anchor(self, theta, gradient) except -1:
        memcpy(self.anchor, numbers_of(theta, self.size), self.size * sizeof(double))
        memcpy(self.gradient, numbers_of(gradient, self.size), self.size * sizeof(double))
        memcpy(self.w, self.anchor, self.size * sizeof(double))
        return 0

    def penalize(self, double alpha, bint frozen):
        self.penalty.alpha, self.penalty.frozen = alpha, frozen

    cdef inline double gain(self, Py_ssize_t j, double slope, double new) noexcept nogil:
        """How much the objective would fall if coefficient j became `new`."""
        cdef double step = new - self.w[j]
        return -step * (slope + step * self.diagonal[j] / 2) - self.penalty.rise(j, self.w[j], new)

    cdef inline Py_ssize_t after(self, Py_ssize_t j) noexcept nogil:
        """The next coefficient to visit, or `size`. An output at a time keeps its rows in the cache."""
        if j + self.width < self.size or self.width == 1:
            return j + self.width
        return self.first + j % self.width + 1 if j + 1 < self.size else self.size

    cdef double sweep(self, double negligible, int visits) noexcept nogil:
        """Minimise over each coefficient or block in turn; return the gain."""
        cdef Py_ssize_t b, j = self.first
        cdef double gained = 0
        cdef int state
        self.n_switched = 0
        while j < self.size:
            state = HELD if self.penalty.is_held(j, self.w[j]) else LOOSE
            if visits & state and self.penalty.block_of[j] < 0:
                gained += self.update(j, negligible)
            j = self.after(j)
        for b in range(self.penalty.n_blocks):
            if visits & (LOOSE if self.penalty.norm(self.penalty.block(b), self.w) else HELD):
                gained += self.update_block(b)
        return gained

    cdef inline double update(self, Py_ssize_t j, double negligible) noexcept nogil:
        """Minimise over coefficient j; return the gain."""
        cdef double old = self.w[j], slope = self.slope(j)
        cdef double new = self.penalty.minimiser(j, self.diagonal[j], self.diagonal[j] * old - slope, old)
        if new == old:
            return 0
        cdef double gain = self.gain(j, slope, new)
        cdef bint is_held = self.penalty.is_held(j, new)
        # Under a curved penalty, a coefficient too small to matter to the objective still has to balance.
        cdef bint is_unbalanced = self.penalty.power > 1 and fabs(new - old) > 1e-9 * fabs(new)
        if not (gain > negligible or is_held or is_unbalanced):
            return 0
        self.move(j, new - old)
        self.w[j] = new + 0.0  # never minus zero
        self.n_switched += is_held or new * old < 0 or self.penalty.is_held(j, old)
        return gain

    cdef double update_block(self, Py_ssize_t b) noexcept nogil:
        """A proximal gradient step in one block; return the gain.

        A multiple of the diagonal stands for the block's Hessian. If the step meets more curvature than
        that, it is undone and the multiple grows.
        """
        cdef Members block = self.penalty.block(b)
        cdef const double* slopes = self.slopes_of(block)
        cdef double* curvatures = self.work + block.size
        cdef double* pulls = self.work + 2 * block.size
        cdef double gained, assumed = 0, bend = 0, curvature
        cdef bint was_zero = not self.penalty.norm(block, self.w)
        cdef Py_ssize_t k, j
        for k in range(block.size):
            j = block.members[k]
            curvature, self.target[j] = self.inflation[b] * self.diagonal[j], self.w[j]
            curvatures[k] = curvature + self.penalty.alpha * self.penalty.ridges[j] if curvature else 1
            pulls[k] = curvature * self.w[j] - slopes[k] if curvature else 0
        self.penalty.minimise_block(block, curvatures, pulls, self.target)
        for k in range(block.size):
            j = block.members[k]
            assumed += self.diagonal[j] * (self.target[j] - self.w[j]) ** 2
        gained = self.jump_block(block, slopes, &bend)
        if assumed and min(bend / assumed, block.size) > OVERSHOOT * self.inflation[b]:
            self.inflation[b] = min(bend / assumed, block.size)  # any more would be rounding
            gained += self.jump_block(block, self.slopes_of(block), &bend)
            return gained + self.update_block(b)
        self.n_switched += block.size * (was_zero != (not self.penalty.norm(block, self.w)))
        return gained

    cdef inline const double* slopes_of(self, Members block) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(block.size):
            self.work[k] = self.slope(block.members[k])
        return self.work

    cdef double jump_block(self, Members block, const double* slopes, double* bend) noexcept nogil:
        """`jump` in one block, which has these `slopes`. It sets `bend` to d'Hd, for its step d."""
        cdef double* steps = self.work + block.size
        cdef double gained = -self.penalty.block_rise(block, self.w, self.target)
        cdef Py_ssize_t k, j
        for k in range(block.size):
            j = block.members[k]
            steps[k] = self.target[j] - self.w[j]
            gained -= steps[k] * slopes[k] + self.penalty.rise(j, self.w[j], self.target[j])
            self.w[j], self.target[j] = self.target[j] + 0.0, self.w[j]
        bend[0] = 0 if all_equal(steps, block.size, 0) else self.move_block(block, steps, slopes)
        return gained - bend[0] / 2

    cdef double accelerated_sweeps(self, double negligible) noexcept nogil:
        """A few sweeps, and Anderson's extrapolation from them; return the gain."""
        cdef Py_ssize_t k
        cdef double gained = 0
        for k in range(SWEEPS + 1):
            gained += self.sweep(negligible, LOOSE if k else HELD | LOOSE)
            memcpy(self.history + k * self.size, self.w, self.size * sizeof(double))
        if gained > 0 and self.extrapolate():
            gained += self.try_target(1)
        return gained

    cdef bint extrapolate(self) noexcept nogil:
        """Set `target` to the mixture of the latest iterates whose steps most nearly cancel."""
        cdef double[SWEEPS][SWEEPS] products
        cdef double[SWEEPS] steps, shares
        cdef Py_ssize_t a, b, j, size = self.size
        cdef double share
        memset(products, 0, sizeof(products))
        for j in range(size):
            if not self.penalty.is_held(j, self.w[j]):
                for a in range(SWEEPS):
                    steps[a] = self.history[(a + 1) * size + j] - self.history[a * size + j]
                for a in range(SWEEPS):
                    add_scaled(products[a], steps[a] * self.diagonal[j], &steps[0], SWEEPS)
        for a in range(SWEEPS):
            shares[a], products[a][a] = 1, products[a][a] * (1 + 1e-10)
        for a in range(SWEEPS):  # Gauss-Jordan elimination
            if not products[a][a] > 0:
                return False
            for b in range(SWEEPS):
                share = products[b][a] / products[a][a] if b != a else 0
                add_scaled(products[b], -share, &products[a][0], SWEEPS)
                shares[b] -= share * shares[a]
        for a in range(SWEEPS):
            shares[a] /= products[a][a]
        share = sum_of(shares, SWEEPS)
        if not 0 < share < INFINITY:
            return False
        memset(self.target, 0, size * sizeof(double))
        for a in range(SWEEPS):
            add_scaled(self.target, shares[a] / share, self.history + (a + 1) * size, size)
        for j in range(size):
            if j < self.first or self.penalty.is_held(j, self.w[j]):
                self.target[j] = self.w[j]
            self.target[j] = self.penalty.within_piece(j, self.w[j], self.target[j])
        return True

    cdef double jump(self) noexcept nogil:
        """Go to `target`, and leave the place that we came from there; return the gain."""
        cdef Py_ssize_t b, j = self.first
        cdef double gained = 0, bend = 0
        cdef Members block
        for b in range(self.penalty.n_blocks):
            block = self.penalty.block(b)
            if self.penalty.norm(block, self.w) or self.penalty.norm(block, self.target):
                gained += self.jump_block(block, self.slopes_of(block), &bend)
        while j < self.size:
            if self.target[j] != self.w[j] and self.penalty.block_of[j] < 0:
                gained += self.gain(j, self.slope(j), self.target[j])
                self.move(j, self.target[j] - self.w[j])
                self.w[j], self.target[j] = self.target[j], self.w[j]
            j = self.after(j)
        return gained

    cdef double try_target(self, int n_tries) noexcept nogil:
        """Go to `target`, or ever less of the way there, if that is lower."""
        cdef Py_ssize_t j, _
        cdef double gained
        for _ in range(n_tries):
            gained = self.jump()
            if gained >= 0:
                return gained
            self.jump()
            for j in range(self.size):
                self.target[j] = self.w[j] + 0.4 * (self.target[j] - self.w[j])
        return 0
