# A Cholesky factor of the Hessian among some coefficients, which follows them as they join and leave.
#
# Needs coordinate/coordinates, linalg/cholesky, linalg/tiles, simd/vectors.

from libc.math cimport hypot


cdef struct Hessian:  # H + diag(added) - v v' within each block, with v the `radial` vector
    const double* H
    Py_ssize_t size
    const double* added
    const double* radial
    const int64_t* block_of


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

    cdef bint extend(self, Py_ssize_t first, Hessian h) noexcept nogil:
        """Bring in the members enlisted from slot `first` on. False if rounding has left H indefinite."""
        cdef Py_ssize_t a, b, j, count = self.used - first, stride = self.stride
        cdef Substitution new = Substitution(self.U, stride, 1, self.U + first, stride, self.used, count)
        cdef double* row
        for a in range(self.used):
            j, row = self.members[a], new.Z + a * stride
            for b in range(count):
                row[b] = h.H[self.members[first + b] * h.size + j] if j >= 0 else 0
            if j >= 0 and h.block_of[j] >= 0:
                for b in range(count):
                    if h.block_of[self.members[first + b]] == h.block_of[j]:
                        row[b] -= h.radial[j] * h.radial[self.members[first + b]]
                if a >= first:
                    row[a - first] += h.added[j]
        for a in range(self.used):
            row = reduced_row(&new, a)
            if a >= first:
                j = self.members[a]
                row[a - first] += h.added[j] * (1 if h.block_of[j] < 0 else DAMPING)
                if not row[a - first] > 0:
                    return False
                self.inverse_pivots[a] = 1 / sqrt(row[a - first])
            for b in range(count):
                row[b] = row[b] * self.inverse_pivots[a] if first + b >= a else 0
        return True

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
