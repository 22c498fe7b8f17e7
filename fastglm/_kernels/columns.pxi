# Dense copies of rows, and the ranges and centres of columns.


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
                        row[n_dense + index_at(&panel.X.indices, k)] += number_at(&panel.X.values, k)


def write_extents(Matrix matrix, double[::1] low, double[::1] high, Py_ssize_t start, Py_ssize_t stop):
    """Lower `low` and raise `high` to the extremes of the values that each column stores."""
    cdef Py_ssize_t i, j, k, left, n_dense = matrix.storage.n_dense
    cdef Panel panel = Panel.__new__(Panel, matrix, None, stop - start, 8)
    cdef vec lowest, highest
    cdef Span span
    with nogil:
        while panel.advance(start, stop):
            for j in range(padded(n_dense) // LANES):
                k, left = j * LANES, min(<Py_ssize_t>LANES, n_dense - j * LANES)
                lowest, highest = load_first(&low[k], left), load_first(&high[k], left)
                for i in range(panel.count):
                    lowest = smaller(lowest, load(panel.rows + i * panel.stride + k))
                    highest = larger(highest, load(panel.rows + i * panel.stride + k))
                store_first(&low[k], lowest, left)
                store_first(&high[k], highest, left)
        for i in range(start, stop if panel.X.n_sparse else start):
            span = nonzeros(panel.X, i)
            for k in range(span.start, span.stop):
                j = n_dense + index_at(&panel.X.indices, k)
                if not low[j] <= number_at(&panel.X.values, k) <= high[j]:
                    low[j] = min(low[j], number_at(&panel.X.values, k))
                    high[j] = max(high[j], number_at(&panel.X.values, k))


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
