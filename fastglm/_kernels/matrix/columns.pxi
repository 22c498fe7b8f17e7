# Dense copies of rows, their products, and the ranges and centres of columns.
#
# Needs linalg/tiles, matrix/panels, matrix/storage, simd/vectors.


def write_dense(Matrix matrix, centre, Py_ssize_t start, double[:, ::1] out):
    """Fill `out` with the rows from `start` as float64, less `centre` in the dense part."""
    cdef Py_ssize_t i, k, stop = start + out.shape[0], n_dense = matrix.storage.n_dense
    cdef Panel panel = Panel.__new__(Panel, matrix, centre, out.shape[0], 8)
    cdef Span span
    cdef double* row
    with nogil:
        while panel.advance(start, stop):
            for i in range(panel.count):
                row = &out[panel.start + i - start, 0]
                memcpy(row, panel.rows + i * panel.stride, n_dense * sizeof(double))
                if panel.X.n_sparse:
                    memset(row + n_dense, 0, panel.X.n_sparse * sizeof(double))
                    span = nonzeros(panel.X, panel.start + i)
                    for k in range(span.start, span.stop):
                        row[n_dense + index_at(&panel.X.indices, k)] += value_at(panel.X, k)


def write_extents(Matrix matrix, double[::1] low, double[::1] high, Py_ssize_t start, Py_ssize_t stop):
    """Lower `low` and raise `high` to the extremes of the values that each column stores."""
    cdef Py_ssize_t i, j, k, n_dense = matrix.storage.n_dense
    cdef Panel panel = Panel.__new__(Panel, matrix, None, stop - start, 8)
    cdef Span span
    with nogil:
        while n_dense and panel.advance(start, stop):
            panel.widen(&low[0], &high[0])
        for i in range(start, stop if panel.X.n_sparse else start):
            span = nonzeros(panel.X, i)
            for k in range(span.start, span.stop):
                j = n_dense + index_at(&panel.X.indices, k)
                if not low[j] <= value_at(panel.X, k) <= high[j]:
                    low[j] = min(low[j], value_at(panel.X, k))
                    high[j] = max(high[j], value_at(panel.X, k))


cdef inline vec median(vec a, vec b, vec c) noexcept nogil:
    return larger(smaller(a, b), smaller(larger(a, b), c))


def write_ninther(Matrix matrix, double[::1] out):
    """For each dense column, write the median of three medians of three evenly spread rows."""
    cdef const Storage* X = &matrix.storage
    cdef Py_ssize_t i, j, left, width = padded(X.n_dense)
    cdef Scratch memory = Scratch(10 * width)
    cdef vec[3] medians
    cdef double* x
    for i in range(9):
        pack_row(X, (2 * i + 1) * X.n_rows // 18, memory.data + 9 * width, memory.data + i * width)
    for j in range(width // LANES):
        for i in range(3):
            x = memory.data + i * width + j * LANES
            medians[i] = median(load(x), load(x + 3 * width), load(x + 6 * width))
        left = min(<Py_ssize_t>LANES, X.n_dense - j * LANES)
        store_first(&out[j * LANES], median(medians[0], medians[1], medians[2]), left)


def add_row_products(
    Matrix matrix, const double[::1] centre, Py_ssize_t start, Py_ssize_t stop, out, tuple share=(0, 1)
):
    """Add X X' to the lower triangle of `out`, for the dense columns from start to stop, less `centre`."""
    cdef Storage X
    cdef Share own = Share(share[0], share[1])
    cdef Py_ssize_t i, k, n = matrix.storage.n_rows, stride = row_stride(n)
    cdef Scratch memory = Scratch((stride + LANES + 1) * DEEPEST + lower_room(n))
    cdef double* turned = memory.data  # a block of columns, each as a row
    cdef double* rows = turned + stride * DEEPEST
    cdef double* shift = rows + LANES * DEEPEST
    cdef Product square = Product(
        c=<double*>numbers_of(out, n * n), c_stride=n, a=turned, a_stride=1, a_step=stride,
        b=turned, b_stride=stride, rows=n, columns=n, depth=0, scale=1,
    )
    with nogil:
        while start < stop:
            X = dense_columns(matrix.storage, start, min(start + DEEPEST, stop))
            memcpy(shift, &centre[start], X.n_dense * sizeof(double))
            for i in range(padded(n) // LANES):
                for k in range((i + 1) * LANES, (i + 2) * LANES):
                    fetch_row(&X, k)
                pack_rows(&X, i * LANES, min(<Py_ssize_t>LANES, n - i * LANES), shift, rows, DEEPEST)
                turn_rows(rows, X.n_dense, turned + i * LANES, stride)
            square.depth = X.n_dense
            multiply_lower(square, own, shift + DEEPEST, NULL)
            start += DEEPEST


cdef inline void turn_rows(
    const double* rows, Py_ssize_t width, double* out, Py_ssize_t stride
) noexcept nogil:
    """Write LANES rows, which lie DEEPEST apart, as columns."""
    cdef vec[LANES] square
    cdef Py_ssize_t j, lane
    for j in range(padded(width) // LANES):
        for lane in range(LANES):
            square[lane] = load(rows + lane * DEEPEST + j * LANES)
        transpose(square)
        for lane in range(LANES):
            store(out + (j * LANES + lane) * stride, square[lane])


def mirror_lower(double[:, ::1] square):
    """Copy the lower triangle over the upper."""
    cdef Py_ssize_t j, k, band
    for band in range((square.shape[0] + 7) // 8):  # eight columns at a time, to use whole cache lines
        for j in range(8 * band, square.shape[0]):
            for k in range(8 * band, min(8 * band + 8, j)):
                square[k, j] = square[j, k]
