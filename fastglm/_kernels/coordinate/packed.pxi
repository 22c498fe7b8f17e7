# The columns that coordinate descent sweeps, and their products with a vector.
#
# Sweeps are bound by memory, so the columns are float32. That rounds the curvature alone: the gradient
# comes from the data, so the optimum is where it was.
#
# Needs matrix/panels, matrix/storage, simd/vectors.

from libc.stdint cimport uint32_t

cdef enum:
    FUSED = 16  # dense columns of a block that share a pass over the rows


def write_packed(
    Matrix matrix, means, const double[::1] scales, float[:, ::1] out, Py_ssize_t start, Py_ssize_t stop
):
    """out[j, i] = (X[i, j] - means[j]) / scales[j], held finite: a row of weight zero may have any size."""
    cdef Panel panel = Panel.__new__(Panel, matrix, means, stop - start, 32)
    cdef Py_ssize_t i, j, stride = panel.stride
    cdef const double* x
    cdef float* packed
    cdef double inverse
    with nogil:
        while panel.advance(start, stop):
            for j in range(scales.shape[0]):
                x, packed, inverse = panel.rows + j, &out[j, panel.start], 1 / scales[j]
                fetch_far(packed + panel.capacity, panel.capacity * sizeof(float))
                for i in range(panel.count):
                    packed[i] = <float>max(min(x[i * stride] * inverse, 1e30), -1e30)


cdef struct Column:  # `scale` times `packed` if it is dense, or else times `values` in `rows`
    const float* packed
    double scale
    const float* values
    const uint32_t* rows
    Py_ssize_t count


cdef inline double entry(Column x, Py_ssize_t k) noexcept nogil:
    return x.scale * (x.packed[k] if x.packed else x.values[k])


cdef inline double product_with(Column x, const double* v) noexcept nogil:
    """x'v, without the scale. Four sums hide the latency of each."""
    cdef Py_ssize_t lane, k = 0
    cdef vec[4] wide = [splat(0), splat(0), splat(0), splat(0)]
    cdef double[4] sums = [0, 0, 0, 0]
    if x.packed:
        while k + 4 * LANES <= x.count:
            for lane in range(4):
                wide[lane] += load(x.packed + k + lane * LANES) * load(v + k + lane * LANES)
            k += 4 * LANES
        return total(wide[0] + wide[1] + wide[2] + wide[3]) + dot(x.packed + k, v + k, x.count - k)
    while k + 4 <= x.count:
        for lane in range(4):
            sums[lane] += x.values[k + lane] * v[x.rows[k + lane]]
        k += 4
    for k in range(k, x.count):
        sums[0] += x.values[k] * v[x.rows[k]]
    return sums[0] + sums[1] + sums[2] + sums[3]


cdef struct Tile:  # the dense columns of a block, with a number for each
    const float* columns[FUSED]
    double numbers[FUSED]
    Py_ssize_t count, n_rows
    Lookahead ahead  # the next block's columns


cdef inline double pass_over(Tile* tile, int count, double* v, const double* h) noexcept nogil:
    """Set the numbers to X'v. Or, given h, add h z to v for z = X numbers, and return sum(h z**2)."""
    cdef vec[FUSED] numbers
    cdef const float* columns[FUSED]
    cdef vec z, pull, squares = splat(0)
    cdef Lookahead ahead = tile.ahead
    cdef Py_ssize_t i, k
    for k in range(count):
        columns[k], numbers[k] = tile.columns[k], splat(tile.numbers[k] if h else 0)
    if not h:
        for i in range(padded(tile.n_rows) // LANES):
            for k in range(count):
                numbers[k] += load(columns[k] + i * LANES) * load(v + i * LANES)
        for k in range(count):
            tile.numbers[k] = total(numbers[k])
        return 0
    for i in range(padded(tile.n_rows) // LANES):
        nudge(&ahead, (count * LANES * sizeof(float) + CACHE_LINE - 1) // CACHE_LINE)
        z = splat(0)
        for k in range(count):
            z += load(columns[k] + i * LANES) * numbers[k]
        pull = z * load(h + i * LANES)
        squares += pull * z
        store(v + i * LANES, load(v + i * LANES) + pull)
    return total(squares)


cdef double pass_over_tile(Tile* tile, double* v, const double* h) noexcept nogil:
    """The compiler keeps the columns in registers only if their count is a constant."""
    if tile.count == 2:
        return pass_over(tile, 2, v, h)
    if tile.count == 3:
        return pass_over(tile, 3, v, h)
    if tile.count == 4:
        return pass_over(tile, 4, v, h)
    if tile.count == 5:
        return pass_over(tile, 5, v, h)
    if tile.count == 6:
        return pass_over(tile, 6, v, h)
    return pass_over(tile, tile.count, v, h)
