# The quadratic model as a Gram matrix. Sweeps find which coefficients are zero; on that face of the orthant
# the objective is a plain quadratic, and a Cholesky factor that follows the face gives its exact minimum.
#
# Needs coordinate/coordinates, linalg/cholesky, linalg/tiles, matrix/panels, matrix/storage, simd/vectors.

from libc.math cimport hypot

cdef double DAMPING = 1e-12  # of the diagonal: a step along collinear columns is long, but finite

cdef enum:
    JOINING = 96  # members that one triangular solve adds


@cython.final
cdef class Face:
    """U'U = H on the members. A member that leaves makes a hole, whose inverse pivot is zero."""

    cdef Py_ssize_t capacity, stride, used, count
    cdef Scratch memory
    cdef double* U
    cdef double* inverse_pivots
    cdef int64_t* members  # the coefficient in each slot, or -1
    cdef int64_t* slots    # the slot of each coefficient, or -1

    def __cinit__(self, Py_ssize_t size):
        self.capacity = size + 16
        self.stride = row_stride(self.capacity)
        self.memory = Scratch((self.capacity + 4) * self.stride)  # a vector may be read past the last row
        self.inverse_pivots, self.members = self.memory.data, <int64_t*>(self.memory.data + self.stride)
        self.slots = self.members + self.stride
        self.U = self.memory.data + 3 * self.stride
        self.clear()

    cdef void clear(self) noexcept nogil:
        memset(self.slots, -1, self.capacity * sizeof(int64_t))
        self.used = self.count = 0

    cdef void enlist(self, Py_ssize_t j) noexcept nogil:
        self.members[self.used], self.slots[j] = j, self.used
        self.used += 1
        self.count += 1

    cdef void extend(
        self, Py_ssize_t first, const double* H, Py_ssize_t size, const double* added
    ) noexcept nogil:
        """Bring in the members enlisted from slot `first` on, with `added` on the diagonal of H."""
        cdef Py_ssize_t a, b, j, count = self.used - first, stride = self.stride
        cdef Substitution new = Substitution(self.U, stride, 1, self.U + first, stride, self.used, count)
        cdef double* row
        for a in range(self.used):
            j, row = self.members[a], new.Z + a * stride
            for b in range(count):
                row[b] = H[self.members[first + b] * size + j] if j >= 0 else 0
        for a in range(self.used):
            row = reduced_row(&new, a)
            if a >= first:
                row[a - first] = max(row[a - first], 0.0) + added[self.members[a]]
                self.inverse_pivots[a] = 1 / sqrt(row[a - first])
            for b in range(count):
                row[b] = row[b] * self.inverse_pivots[a] if first + b >= a else 0

    cdef void solve(self, double* x) noexcept nogil:
        cdef Py_ssize_t a
        for a in range(self.used):
            x[a] *= self.inverse_pivots[a]
            if x[a]:
                add_scaled(x + a + 1, -x[a], self.U + a * self.stride + a + 1, self.used - a - 1)
        for a in range(self.used - 1, -1, -1):
            if self.inverse_pivots[a]:
                x[a] -= dot(self.U + a * self.stride + a + 1, x + a + 1, self.used - a - 1)
                x[a] *= self.inverse_pivots[a]

    cdef void remove(self, Py_ssize_t slot) noexcept nogil:
        """Rotate the member's row into the rows below it."""
        cdef Py_ssize_t a, b
        cdef double* left = self.U + slot * self.stride
        cdef double* row
        cdef double length, cosine, sine
        self.slots[self.members[slot]] = -1
        self.members[slot], self.inverse_pivots[slot] = -1, 0
        self.count -= 1
        for a in range(slot + 1, self.used):
            if self.inverse_pivots[a]:
                row = self.U + a * self.stride
                length = hypot(row[a], left[a])
                cosine, sine, self.inverse_pivots[a] = row[a] / length, left[a] / length, 1 / length
                for b in range(a, self.used):
                    row[b], left[b] = cosine * row[b] + sine * left[b], cosine * left[b] - sine * row[b]


@cython.final
cdef class GramModel(Quadratic):
    """H in full. It is overwritten: the intercepts are eliminated, so that they follow every move."""

    cdef double[:, ::1] gram
    cdef double* H
    cdef Face face
    cdef Scratch memory
    cdef double* inverse_pivots  # of the intercepts; zero for one that does not move
    cdef double* added           # to the diagonal of the face
    cdef double* residual
    cdef double* step
    cdef double factored_ridge
    cdef bint settled, unfinished

    def __init__(self, double[:, ::1] H, Py_ssize_t width, bint fit_intercept, *penalty):
        self.allocate(penalty[0], width, penalty[1], penalty[2])
        cdef Py_ssize_t j, k, size = self.size
        self.gram, self.H, self.first = H, <double*>numbers_of(H, size * size), width
        self.face = Face(size)
        self.memory = Scratch(width + 3 * self.face.capacity)
        self.inverse_pivots, self.added = self.memory.data, self.memory.data + width
        self.residual, self.step = self.added + self.face.capacity, self.added + 2 * self.face.capacity
        with nogil:
            for j in range(size):
                self.diagonal[j] = 1e-13 * H[j, j]  # what rounding leaves of a constant column
            for k in range(width if fit_intercept else 0):
                if H[k, k] > 100 * self.diagonal[k]:
                    self.inverse_pivots[k] = 1 / H[k, k]
                    for j in range(k + 1, size):
                        add_scaled(&H[j, k] + 1, -H[k, j] / H[k, k], &H[k, k] + 1, size - k - 1)
            for j in range(width, size):
                self.diagonal[j] = H[j, j] if H[j, j] > self.diagonal[j] else 0

    cdef double slope(self, Py_ssize_t j) noexcept nogil:
        return self.gradient[j] if self.diagonal[j] else 0

    cdef void move(self, Py_ssize_t j, double step) noexcept nogil:
        cdef Py_ssize_t first = self.first
        add_scaled(self.gradient + first, step, self.H + j * self.size + first, self.size - first)

    def expand(self, theta, gradient):
        """Make the model that of a loss with this gradient at `theta`."""
        cdef Py_ssize_t k, size = self.size
        self.set_anchor(theta, gradient)
        for k in range(self.width):
            step = -self.gradient[k] * self.inverse_pivots[k]
            add_scaled(self.gradient + k + 1, step, self.H + k * size + k + 1, size - k - 1)

    def penalize(self, double strength, double ridge, bint frozen):
        Quadratic.penalize(self, strength, ridge, frozen)
        self.settled = self.unfinished = False

    def raise_diagonal(self, const double[::1] floor):
        """Make the curvature in each coefficient at least this. Call it before any descent."""
        cdef Py_ssize_t j
        for j in range(self.width, min(self.size, floor.shape[0])):
            if floor[j] > self.diagonal[j]:
                self.H[j * self.size + j] = self.diagonal[j] = floor[j]

    def intercept_gain(self):
        """What the intercepts gain at the anchor, before any other coefficient moves."""
        cdef Py_ssize_t k
        return sum([self.gradient[k] ** 2 * self.inverse_pivots[k] / 2 for k in range(self.width)])

    def improve(self, double negligible):
        """Sweep until few coefficients come or go, then solve for those that are there; return the gain."""
        cdef double gained = 0
        cdef int _
        cdef bint many
        with nogil:
            # Where only a few coefficients come in, solving for the rest is cheaper than sweeping them.
            if self.power == 1 and not self.unfinished:
                gained += self.sweep(negligible, ZEROS)
            many = self.n_switched > 4 + self.face.count // 16
            if self.power != 1 or many or (self.settled and not gained):
                for _ in range(0 if self.unfinished else 10 + self.size // 50):
                    gained += self.sweep(negligible, ZEROS | NONZEROS)
                    if self.n_switched <= 2:
                        break
            if gained > 0 or not self.settled:
                self.follow_face()
                gained += self.settle()
        return gained

    cdef inline bint belongs(self, Py_ssize_t j) noexcept nogil:
        cdef bint is_free = not (self.positive or self.strength * self.factors[j])
        return self.diagonal[j] > 0 and (self.w[j] != 0 or is_free)

    cdef double pull(self, Py_ssize_t j) noexcept nogil:
        """The derivative of strength * |w|**power, over w."""
        cdef double w = self.w[j], scale = self.strength * self.factors[j] * self.power
        return scale * raised(w, self.power) / w / w if w and scale else 0

    cdef void follow_face(self) noexcept nogil:
        """Make the factor that of the present non-zeros, by updates or afresh."""
        cdef Py_ssize_t j, first, n_joining = 0, n_leaving = 0, count = self.face.count
        for j in range(self.first, self.size):
            n_joining += self.face.slots[j] < 0 and self.belongs(j)
            n_leaving += self.face.slots[j] >= 0 and not self.belongs(j)
            self.added[j] = DAMPING * self.diagonal[j] + self.ridge * self.factors[j]
            if self.power > 1:
                self.added[j] += min(self.pull(j) * (self.power - 1), 1e300)
        if (
            self.power > 1 or self.ridge != self.factored_ridge or n_leaving > 8 + count // 16
            or self.face.used + n_joining > self.face.capacity or self.face.used > count * 9 // 8 + 16
        ):
            self.face.clear()
            self.factored_ridge = self.ridge
        for j in range(self.first, self.size):
            if self.face.slots[j] >= 0 and not self.belongs(j):
                self.face.remove(self.face.slots[j])
        first = self.face.used
        for j in range(self.first, self.size):
            if self.face.slots[j] < 0 and self.belongs(j):
                self.face.enlist(j)
            if self.face.used - first >= (JOINING if j + 1 < self.size else 1):
                self.face.extend(first, self.H, self.size, self.added)
                first = self.face.used

    cdef double settle(self) noexcept nogil:
        """Step towards the minimum on the face, dropping each coefficient that reaches zero on the way."""
        cdef Py_ssize_t a, j, blocking = -1, _, n = self.face.used
        cdef const int64_t* members = self.face.members
        cdef double length
        memcpy(self.target, self.w, self.size * sizeof(double))
        for a in range(n):
            j, self.residual[a] = members[a], 0
            if j >= 0:
                self.residual[a] -= self.gradient[j]
                self.residual[a] -= (self.ridge * self.factors[j] + self.pull(j)) * self.w[j]
        for _ in range(8 + 2**27 // (n * n + 1)):  # then return, so that Ctrl-C is heard
            memcpy(self.step, self.residual, n * sizeof(double))
            self.face.solve(self.step)
            length, blocking = 1, -1
            for a in range(n):
                j = members[a]
                if j >= 0 and self.has_kink(j) and self.w[j] * (self.target[j] + length * self.step[a]) < 0:
                    length, blocking = max(-self.target[j] / self.step[a], 0.0), a
            for a in range(n):
                if members[a] >= 0:
                    self.target[members[a]] += length * self.step[a]
                self.residual[a] *= 1 - length
            if blocking < 0:
                break
            self.target[members[blocking]] = 0
            self.face.remove(blocking)
        for j in range(self.first, self.size):
            if self.has_kink(j) and self.target[j] * self.w[j] < 0:  # by rounding, in a tie
                self.target[j] = 0
        self.settled, self.unfinished = blocking < 0, blocking >= 0
        return self.try_target(6 if self.power > 1 else 1)

    def write_solution(self, solution):
        cdef Py_ssize_t j, k, size = self.size
        cdef double* out = <double*>numbers_of(solution, size)
        cdef double pull
        memcpy(out, self.w, size * sizeof(double))
        for j in range(size):
            self.target[j] = self.w[j] - self.anchor[j]
        for k in range(self.width - 1, -1, -1):
            pull = self.gradient[k] + dot(self.H + k * size + k + 1, self.target + k + 1, size - k - 1)
            self.target[k] = -pull * self.inverse_pivots[k]
            out[k] += self.target[k]
