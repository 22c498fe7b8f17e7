# Dense linear algebra on register tiles. BLAS would wake its own threads, which then spin beside ours.

from libc.math cimport sqrt

cdef enum:
    TILE_ROWS = 4 + 4 * (LANES == 8)  # AVX-512 has twice the registers
    TILE_VECTORS = 3
    BAND = 24  # a whole number of tiles each way
    DEEPEST = 192  # so that a strip of B stays in the first cache
    PIVOT_BLOCK = 48


cdef struct Product:  # C (rows x columns) += scale * A (rows x depth) B (depth x columns)
    double* c
    Py_ssize_t c_stride
    const double* a
    Py_ssize_t a_stride, a_step  # A[i, k] is a[i * a_stride + k * a_step]
    const double* b              # each row of B is readable up to a whole vector
    Py_ssize_t b_stride
    Py_ssize_t rows, columns, depth
    double scale


cdef struct Share:  # which of the threads that sum the same rows this is. Each has its own rows of the sums.
    Py_ssize_t index, count


cdef inline void multiply_tile(
    const Product* p, Py_ssize_t row, Py_ssize_t column, int n_vectors, Lookahead* wanted
) noexcept nogil:
    cdef vec[TILE_ROWS][TILE_VECTORS] tile
    cdef vec[TILE_VECTORS] strip
    cdef Py_ssize_t[TILE_ROWS] offsets
    cdef const double* a = p.a
    cdef const double* b = p.b + column
    cdef double* c
    cdef Lookahead ahead = wanted[0]
    cdef Py_ssize_t i, v, _, left
    for i in range(TILE_ROWS):
        offsets[i] = min(row + i, p.rows - 1) * p.a_stride  # rows past the edge repeat the last
        for v in range(n_vectors):
            tile[i][v] = splat(0)
    for _ in range(p.depth):
        for v in range(n_vectors):
            strip[v] = load(b + v * LANES)
        for i in range(TILE_ROWS):
            for v in range(n_vectors):
                tile[i][v] += splat(a[offsets[i]]) * strip[v]
        a += p.a_step
        b += p.b_stride
        nudge(&ahead, 1)
    wanted[0] = ahead
    for i in range(TILE_ROWS):
        if row + i < p.rows:
            for v in range(n_vectors):
                c = p.c + (row + i) * p.c_stride + column + v * LANES
                left = min(<Py_ssize_t>LANES, p.columns - column - v * LANES)
                store_first(c, load_first(c, left) + tile[i][v] * p.scale, left)


cdef void multiply(Product p, bint lower=False, Lookahead* ahead=NULL) noexcept nogil:
    """Add the product. With `lower`, skip the tiles above the diagonal."""
    cdef Lookahead idle = Lookahead(NULL, NULL)
    cdef Py_ssize_t row, column, width, depth = p.depth
    ahead = ahead if ahead else &idle
    while depth > 0:
        p.depth, column = min(depth, <Py_ssize_t>DEEPEST), 0
        while column < p.columns:
            row = column if lower else 0
            while row < p.rows:
                width = (min(p.columns, row + TILE_ROWS) if lower else p.columns) - column
                if width > 2 * LANES:
                    multiply_tile(&p, row, column, 3, ahead)
                elif width > LANES:
                    multiply_tile(&p, row, column, 2, ahead)
                else:
                    multiply_tile(&p, row, column, 1, ahead)
                row += TILE_ROWS
            column += TILE_VECTORS * LANES
        p.a += p.depth * p.a_step
        p.b += p.depth * p.b_stride
        depth -= p.depth


cdef inline void multiply_lower(Product p, Share share, Lookahead* ahead) noexcept nogil:
    """Add a share of the lower triangle: a run of rows with its part of the area."""
    cdef Py_ssize_t first = first_row(p.rows, share.index, share.count)
    p.rows, p.columns = first_row(p.rows, share.index + 1, share.count) - first, first
    p.c, p.a = p.c + first * p.c_stride, p.a + first * p.a_stride
    multiply(p, False, ahead)
    p.c, p.b, p.columns = p.c + first, p.b + first, p.rows
    multiply(p, True, ahead)


cdef inline Py_ssize_t first_row(Py_ssize_t n, Py_ssize_t index, Py_ssize_t count) noexcept nogil:
    return n if index == count else <Py_ssize_t>(n * sqrt(<double>index / count)) // BAND * BAND


cdef inline Py_ssize_t row_stride(Py_ssize_t width) noexcept nogil:
    """Room for a row. A multiple of 256 bytes would crowd a column into few of the cache's sets."""
    return padded(width) + (8 if padded(width) % 32 == 0 and width else 0)


@cython.final
cdef class Cholesky:
    """U'U = H + diag(ridge), leaving out each column that those before it explain.

    A column is left out when its pivot is at most `tolerance` times its diagonal. `solve` gives it zero.
    """

    cdef Scratch memory
    cdef double* inverse_pivots
    cdef Py_ssize_t stride
    cdef readonly Py_ssize_t size, rank

    def __cinit__(self, matrix, diagonal, double tolerance):
        cdef Vector ridge = vector_of(diagonal)
        cdef Py_ssize_t i, first = 0, last, n = ridge.length, stride = row_stride(n)
        cdef const double* H = numbers_of(matrix, n * n)
        self.memory, self.size, self.stride = Scratch((n + 1) * stride + LANES), n, stride
        cdef double* U = self.memory.data
        self.inverse_pivots = U + n * stride
        with nogil:
            for i in range(n):
                memcpy(U + i * stride + i, H + i * n + i, (n - i) * sizeof(double))
                U[i * stride + i] += ridge.data[i]
            while first < n:
                last = min(first + PIVOT_BLOCK, n)
                self.subtract_rows(0, first, last)
                for i in range(first, last):
                    self.eliminate(first, i, last, tolerance * (H[i * n + i] + ridge.data[i]))
                first = last

    cdef void subtract_rows(self, Py_ssize_t top, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
        """Take from the rows `first` to `last` what the finished rows `top` to `first` explain."""
        cdef double* above = self.memory.data + top * self.stride + first
        multiply(Product(
            c=above + (first - top) * self.stride, c_stride=self.stride,
            a=above, a_stride=1, a_step=self.stride,
            b=above, b_stride=self.stride,
            rows=last - first, columns=self.size - first, depth=first - top, scale=-1,
        ))

    cdef void eliminate(self, Py_ssize_t first, Py_ssize_t i, Py_ssize_t last, double floor) noexcept nogil:
        """Finish row i of the block of rows from `first` to `last`."""
        cdef Py_ssize_t j, n = self.size, stride = self.stride, group = i - i % TILE_ROWS
        cdef double* U = self.memory.data
        cdef double* row = U + i * stride
        if i == group:
            self.subtract_rows(first, i, min(i + TILE_ROWS, last))
        for j in range(group, i):
            add_scaled(row + group, -U[j * stride + i], U + j * stride + group, padded(n - group))
        if row[i] > floor:
            self.inverse_pivots[i] = 1 / sqrt(row[i])
            self.rank += 1
        for j in range(group, n):
            row[j] = row[j] * self.inverse_pivots[i] if j >= i else 0

    def solve(self, right):
        """The x that solves U'U x = right."""
        solution = right.copy()
        cdef Py_ssize_t i, n = self.size
        cdef double* x = <double*>numbers_of(solution, n)
        cdef const double* U = self.memory.data
        for i in range(n):
            x[i] *= self.inverse_pivots[i]
            add_scaled(x + i + 1, -x[i], U + i * self.stride + i + 1, n - i - 1)
        for i in range(n - 1, -1, -1):
            x[i] = (x[i] - dot(U + i * self.stride + i + 1, x + i + 1, n - i - 1)) * self.inverse_pivots[i]
        return solution

    def write_upper(self, double[:, ::1] out):
        """Copy U into a zeroed square. The rows of the columns that were left out are zero."""
        cdef Py_ssize_t i
        for i in range(self.size):
            memcpy(&out[i, i], self.memory.data + i * self.stride + i, (self.size - i) * sizeof(double))
