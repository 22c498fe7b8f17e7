# Dense linear algebra on register tiles. BLAS would wake its own threads, which then spin beside ours.
#
# Needs simd/vectors.

from libc.math cimport sqrt

cdef enum:
    TILE_ROWS = 4 + 4 * (LANES == 8)  # AVX-512 has twice the registers
    TILE_VECTORS = 3
    BAND = 24  # a whole number of tiles each way
    DEEPEST = 192  # so that a strip of B stays in the first cache
    TALLEST = 288  # and a block of A in the second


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


ctypedef fused lanes:
    vec
    vec_twins


cdef inline vec widened(lanes sums) noexcept nogil:
    if lanes is vec:
        return sums
    else:
        return twin_sums(sums)


cdef inline void multiply_tile(
    const Product* p, Py_ssize_t row, Py_ssize_t column, int n_vectors, Lookahead* wanted,
    const Py_ssize_t* places, lanes zero,
) noexcept nogil:
    cdef lanes[TILE_ROWS][TILE_VECTORS] tile
    cdef vec[TILE_VECTORS] strip
    cdef Py_ssize_t[TILE_ROWS] offsets
    cdef const double* a = p.a
    cdef const double* b = p.b + column
    cdef double* c
    cdef Lookahead ahead = wanted[0]
    cdef Py_ssize_t i, v, _
    for i in range(TILE_ROWS):
        offsets[i] = min(row + i, p.rows - 1) * p.a_stride  # rows past the edge repeat the last
        for v in range(n_vectors):
            tile[i][v] = zero
    for _ in range(p.depth):
        for v in range(n_vectors):
            strip[v] = load(b + v * LANES)
        for i in range(TILE_ROWS):
            for v in range(n_vectors):
                if lanes is vec:
                    tile[i][v] += splat(a[offsets[i]]) * strip[v]
                else:
                    tile[i][v] += as_twins(splat(a[offsets[i]])) * as_twins(strip[v])
        a += p.a_step
        b += p.b_stride
        nudge(&ahead, 1)
    wanted[0] = ahead
    cdef Product own = p[0]  # no store can change a local copy, so its fields stay in registers
    cdef Py_ssize_t last = n_vectors - 1, left = min(<Py_ssize_t>LANES, own.columns - column - last * LANES)
    for i in range(TILE_ROWS):
        if row + i < own.rows:
            c = own.c + (places[row + i] if places else (row + i) * own.c_stride) + column
            for v in range(last):
                store(c + v * LANES, load(c + v * LANES) + widened(tile[i][v]) * own.scale)
            c += last * LANES
            store_first(c, load_first(c, left) + widened(tile[i][last]) * own.scale, left)


cdef inline void multiply_any_tile(
    const Product* p, Py_ssize_t row, Py_ssize_t column, Py_ssize_t width, Lookahead* ahead,
    const Py_ssize_t* places, lanes zero,
) noexcept nogil:
    """Each width of tile needs a loop of its own."""
    if width > 2 * LANES:
        multiply_tile(p, row, column, 3, ahead, places, zero)
    elif width > LANES:
        multiply_tile(p, row, column, 2, ahead, places, zero)
    else:
        multiply_tile(p, row, column, 1, ahead, places, zero)


cdef own_void multiply(
    Product p, bint lower=False, Lookahead* ahead=NULL, const Py_ssize_t* places=NULL, bint of_twins=False
) noexcept nogil:
    """Add the product. With `lower`, skip the tiles above the diagonal. `places` replace C's stride.

    With `of_twins`, A and B have been through `fold_rows`.
    """
    cdef Lookahead idle = Lookahead(NULL, NULL)
    cdef Py_ssize_t top, row, column, width, depth = p.depth
    ahead = ahead if ahead else &idle
    while depth > 0:
        p.depth, top = min(depth, <Py_ssize_t>DEEPEST), 0
        while top < p.rows:
            column = 0
            while column < p.columns:
                row = max(top, column - column % TILE_ROWS) if lower else top
                while row < min(top + TALLEST, p.rows):
                    width = (min(p.columns, row + TILE_ROWS) if lower else p.columns) - column
                    if of_twins:
                        multiply_any_tile(&p, row, column, width, ahead, places, as_twins(splat(0)))
                    else:
                        multiply_any_tile(&p, row, column, width, ahead, places, splat(0))
                    row += TILE_ROWS
                column += TILE_VECTORS * LANES
            top += TALLEST
        p.a += p.depth * p.a_step
        p.b += p.depth * p.b_stride
        depth -= p.depth


cdef void fold_rows(double* rows, Py_ssize_t count, Py_ssize_t stride) noexcept nogil:
    """Make each row of the first half the twin of one in the second. A vector past the end is read."""
    cdef Py_ssize_t k, half = (count + 1) // 2 * stride, rest = count * stride - half
    cdef vec second
    for k in range(padded(half) // LANES):
        second = load_below(rows + half + min(k * LANES, rest), rest - k * LANES)
        store(rows + k * LANES, twins(flushed(load(rows + k * LANES)), flushed(second)))


cdef inline vec flushed(vec x) noexcept nogil:
    """Zero where the square would be a subnormal float, on which some processors are very slow."""
    return if_less(magnitude(x), splat(1e-18), splat(0), x)


cdef inline Py_ssize_t lower_room(Py_ssize_t n) noexcept nogil:
    """How many numbers `multiply_lower` needs to copy A' and B. Small ones stay in the cache as they lie."""
    return 2 * (n + BAND) * DEEPEST if n > 1200 else 0


cdef void multiply_lower(
    Product p, Share share, double* room, Lookahead* ahead, bint of_twins=False
) noexcept nogil:
    """Add a share of the lower triangle: a run of rows with its part of the area. A' must lie as B does."""
    cdef Py_ssize_t first = first_row(p.rows, share.index, share.count)
    cdef Py_ssize_t last = first_row(p.rows, share.index + 1, share.count)
    if lower_room(p.rows):
        multiply_bands(p, first, last, room, of_twins)
        return
    p.c, p.a, p.rows, p.columns = p.c + first * p.c_stride, p.a + first, last - first, first
    multiply(p, False, ahead, NULL, of_twins)
    p.c, p.b, p.columns = p.c + first, p.b + first, p.rows
    multiply(p, True, ahead, NULL, of_twins)


cdef inline Py_ssize_t first_row(Py_ssize_t n, Py_ssize_t index, Py_ssize_t count) noexcept nogil:
    return n if index == count else <Py_ssize_t>(n * sqrt(<double>index / count)) // BAND * BAND


cdef void multiply_bands(
    Product p, Py_ssize_t first, Py_ssize_t last, double* a, bint of_twins
) noexcept nogil:
    """Rows `first` to `last` of the lower triangle, from copies in which each band is contiguous."""
    cdef Py_ssize_t i, j, k, n_bands = (last + BAND - 1) // BAND, size = BAND * p.depth
    cdef double* b = a + lower_room(p.rows) // 2
    cdef Product square = p
    square.a_step = square.b_stride = BAND
    for k in range(p.depth):
        for i in range(n_bands):
            j = min(<Py_ssize_t>BAND, last - i * BAND) * sizeof(double)
            memcpy(a + i * size + k * BAND, p.a + k * p.a_step + i * BAND, j)
            memcpy(b + i * size + k * BAND, p.b + k * p.b_stride + i * BAND, j)
    for i in range(first // BAND, n_bands):
        square.a, square.rows = a + i * size, min(<Py_ssize_t>BAND, last - i * BAND)
        for j in range(i + 1):
            square.b, square.columns = b + j * size, square.rows if j == i else <Py_ssize_t>BAND
            square.c = p.c + (i * p.c_stride + j) * BAND
            for k in range(square.rows):  # the next square, which the hardware cannot foresee
                fetch_far(square.c + k * p.c_stride + BAND, BAND * sizeof(double))
            multiply(square, j == i, NULL, NULL, of_twins)


cdef inline Py_ssize_t row_stride(Py_ssize_t width) noexcept nogil:
    """Room for a row. A multiple of 256 bytes would crowd a column into few of the cache's sets."""
    return padded(width) + (8 if padded(width) % 32 == 0 and width else 0)
