# The Cholesky factor, and triangular solves.
#
# Needs linalg/tiles, matrix/storage, simd/vectors.

from functools import partial

cdef enum:
    PIVOT_BLOCK = 48


cdef struct Substitution:  # U'Z = B, with Z written over B a row at a time
    const double* U
    Py_ssize_t u_stride, u_step  # U[i, j] is U[i * u_stride + j * u_step]
    double* Z
    Py_ssize_t z_stride, n_rows, n_columns


cdef double* reduced_row(const Substitution* s, Py_ssize_t j) noexcept nogil:
    """Row j, less what the finished rows explain. Dividing it by its pivot then finishes it."""
    cdef Py_ssize_t i, tile = j - j % TILE_ROWS, block = j - j % PIVOT_BLOCK
    cdef Py_ssize_t first = 0 if j == block else block, count = PIVOT_BLOCK if j == block else <int>TILE_ROWS
    cdef double* row = s.Z + j * s.z_stride
    if j == tile:  # for a whole block of rows at once, or within it for a tile
        multiply(Product(
            c=row, c_stride=s.z_stride,
            a=s.U + first * s.u_stride + j * s.u_step, a_stride=s.u_step, a_step=s.u_stride,
            b=s.Z + first * s.z_stride, b_stride=s.z_stride,
            rows=min(count, s.n_rows - j), columns=s.n_columns, depth=j - first, scale=-1,
        ))
    for i in range(tile, j):
        add_scaled(row, -s.U[i * s.u_stride + j * s.u_step], s.Z + i * s.z_stride, s.n_columns)
    return row


@cython.final
cdef class Cholesky:
    """U'U = H + diag(ridge), leaving out each column that those before it explain.

    A column is left out when its pivot is at most `tolerance` times its diagonal, or at most its own
    entry of `floors`. `solve` gives it zero. Given the pool's `for_rows`, threads share the bands of columns.
    """

    cdef Scratch memory
    cdef double* inverse_pivots
    cdef Py_ssize_t stride
    cdef readonly Py_ssize_t size, rank

    def __cinit__(self, matrix, diagonal, double tolerance, for_rows=None, floors=None):
        cdef Vector ridge = vector_of(diagonal)
        cdef Py_ssize_t i, first, last = 0, n = ridge.length, stride = row_stride(n)
        cdef const double* H = numbers_of(matrix, n * n)
        cdef const double* floor = numbers_of(floors, n)
        self.memory, self.size, self.stride = Scratch((n + 1) * stride + LANES), n, stride
        cdef double* U = self.memory.data
        self.inverse_pivots = U + n * stride
        for i in range(n):
            memcpy(U + i * stride + i, H + i * n + i, (n - i) * sizeof(double))
            U[i * stride + i] += ridge.data[i]
        while last < n:
            first, last = last, min(last + PIVOT_BLOCK, n)
            if for_rows is not None and first * (n - first) > 2**17:
                n_bands, cost = (n - first + BAND - 1) // BAND, 0.02 * BAND * PIVOT_BLOCK * first
                for_rows(partial(self.subtract_earlier, first), n_bands, cost)
            elif first:
                self.subtract_earlier(first, 0, n)
            with nogil:
                for i in range(first, last):
                    self.eliminate(
                        first, i, last, floor[i] if floor else tolerance * (H[i * n + i] + ridge.data[i])
                    )

    cdef Py_ssize_t refactor(self, const double* H, Py_ssize_t n, double tolerance) noexcept nogil:
        """Factor another matrix, no larger than the first, from its upper triangle. Return the rank."""
        cdef Py_ssize_t i
        self.size, self.rank = n, 0
        for i in range(n):
            memcpy(self.memory.data + i * self.stride + i, H + i * n + i, (n - i) * sizeof(double))
            self.inverse_pivots[i] = 0
        for i in range(n):
            self.eliminate(0, i, n, tolerance * H[i * n + i])
        return self.rank

    cpdef subtract_earlier(self, Py_ssize_t first, Py_ssize_t start, Py_ssize_t stop):
        """Take from the block of rows at `first` what all earlier rows explain, in some bands of columns."""
        cdef Span columns = Span(first + start * BAND, min(first + stop * BAND, self.size))
        with nogil:
            self.subtract_rows(0, Span(first, min(first + PIVOT_BLOCK, self.size)), columns)

    cdef void subtract_rows(self, Py_ssize_t top, Span rows, Span columns) noexcept nogil:
        """Take from some `rows` what the finished rows from `top` explain."""
        cdef double* U = self.memory.data
        multiply(Product(
            c=U + rows.start * self.stride + columns.start, c_stride=self.stride,
            a=U + top * self.stride + rows.start, a_stride=1, a_step=self.stride,
            b=U + top * self.stride + columns.start, b_stride=self.stride,
            rows=rows.stop - rows.start, columns=columns.stop - columns.start,
            depth=rows.start - top, scale=-1,
        ))

    cdef void eliminate(self, Py_ssize_t first, Py_ssize_t i, Py_ssize_t last, double floor) noexcept nogil:
        """Finish row i of the block of rows from `first` to `last`."""
        cdef Py_ssize_t j, n = self.size, stride = self.stride, group = i - i % TILE_ROWS
        cdef double* U = self.memory.data
        cdef double* row = U + i * stride
        if i == group:
            self.subtract_rows(first, Span(i, min(i + TILE_ROWS, last)), Span(i, n))
        for j in range(group, i):
            add_scaled(row + group, -U[j * stride + i], U + j * stride + group, padded(n - group))
        if row[i] > floor:
            self.inverse_pivots[i] = 1 / sqrt(row[i])
            self.rank += 1
        for j in range(group, n):
            row[j] = row[j] * self.inverse_pivots[i] if j >= i else 0

    def solve(self, right):
        """The x that solves U'U x = right. `right` has a number or a row for each column, and may be flat."""
        solution = right.copy()
        cdef Py_ssize_t width = vector_of(solution).length // max(self.size, 1)
        cdef double* x = <double*>numbers_of(solution, self.size * width)
        if width == 1:
            self.solve_one(x)
        elif width:
            self.solve_many(x, width)
        return solution

    cdef void solve_one(self, double* x) noexcept nogil:
        cdef Py_ssize_t i, n = self.size
        cdef const double* U = self.memory.data
        for i in range(n):
            x[i] *= self.inverse_pivots[i]
            add_scaled(x + i + 1, -x[i], U + i * self.stride + i + 1, n - i - 1)
        for i in range(n - 1, -1, -1):
            x[i] = (x[i] - dot(U + i * self.stride + i + 1, x + i + 1, n - i - 1)) * self.inverse_pivots[i]

    cdef int solve_many(self, double* x, Py_ssize_t width) except -1:
        cdef Py_ssize_t i, k, n = self.size, stride = row_stride(width)
        cdef Scratch memory = Scratch(n * stride)
        cdef const double* U = self.memory.data
        cdef double* Z = memory.data
        cdef double* z
        cdef Substitution forward = Substitution(U, self.stride, 1, Z, stride, n, width)
        # Solving with U is solving with U' from the far corner.
        cdef Substitution back = Substitution(
            U + (n - 1) * (self.stride + 1), -1, -self.stride, Z + (n - 1) * stride, -stride, n, width
        )
        with nogil:
            for i in range(n):
                memcpy(Z + i * stride, x + i * width, width * sizeof(double))
            for i in range(n):
                z = reduced_row(&forward, i)
                for k in range(padded(width)):
                    z[k] *= self.inverse_pivots[i]
            for i in range(n - 1, -1, -1):
                z = reduced_row(&back, n - 1 - i)
                for k in range(width):
                    x[i * width + k] = z[k] = z[k] * self.inverse_pivots[i]
        return 0

    def write_upper(self, double[:, ::1] out):
        """Copy U into a zeroed square. The rows of the columns that were left out are zero."""
        cdef Py_ssize_t i
        for i in range(self.size):
            memcpy(&out[i, i], self.memory.data + i * self.stride + i, (self.size - i) * sizeof(double))
