# Dense linear algebra on register tiles. BLAS would wake its own threads, which then spin beside ours.

from libc.math cimport sqrt

cdef enum:
    TILE_ROWS = 4 + 4 * (LANES == 8)  # AVX-512 has twice the registers
    TILE_VECTORS = 3
    BAND = 24  # a whole number of tiles each way
    DEEPEST = 192  # so that a strip of B stays in the first cache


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
