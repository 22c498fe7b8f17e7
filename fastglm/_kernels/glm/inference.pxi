# What standard errors and posteriors need besides a Gram matrix.
#
# Needs linalg/tiles, matrix/panels, matrix/sparse, matrix/storage, simd/vectors.


def write_row_norms(
    Matrix matrix,
    const double[::1] centre,
    const double[:, ::1] R,
    double[::1] out,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Write the squared length of each row of [1, X - centre] R. An upper triangle takes half the work."""
    cdef Py_ssize_t i, k, width = R.shape[1], n_dense = matrix.storage.n_dense, stride = spaced(width)
    if R.shape[0] != 1 + n_dense + matrix.storage.n_sparse or not width:
        raise ValueError("R must have a row for the intercept and for each column")
    cdef Panel panel = Panel.__new__(Panel, matrix, centre, stop - start, 64)
    cdef Py_ssize_t strip = TILE_VECTORS * LANES, n_strips = (width + strip - 1) // strip
    cdef Scratch packed = Scratch(n_strips * strip * n_dense), depths = Scratch(n_strips)
    cdef Scratch z = Scratch(panel.capacity * stride + LANES)
    cdef double* part
    with nogil:
        for i in range(n_dense):
            for k in range(n_strips):
                part = packed.data + (k * n_dense + i) * strip
                memcpy(part, &R[1 + i, k * strip], min(strip, width - k * strip) * sizeof(double))
                if not all_equal(part, strip, 0):
                    depths.data[k] = i + 1
        while panel.advance(start, stop):
            for i in range(panel.count):
                memcpy(z.data + i * stride, &R[0, 0], width * sizeof(double))
            for k in range(n_strips):
                multiply(Product(
                    c=z.data + k * strip, c_stride=stride, a=panel.rows, a_stride=panel.stride, a_step=1,
                    b=packed.data + k * strip * n_dense, b_stride=strip, scale=1,
                    rows=panel.count, columns=min(strip, width - k * strip), depth=<Py_ssize_t>depths.data[k],
                ), False, &panel.ahead)
            if panel.X.n_sparse:
                gather_rows(panel.X[0], panel.start, panel.count, &R[1 + n_dense, 0], width, z.data)
            for i in range(panel.count):
                out[panel.start + i] = dot(z.data + i * stride, z.data + i * stride, width)


def add_group_scores(
    Matrix matrix,
    const double[::1] centre,
    const double[:, ::1] slopes,
    const Py_ssize_t[::1] groups,
    double[:, :, ::1] out,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """out[groups[i], m] += slopes[i, m] * [1, X[i] - centre]."""
    cdef Py_ssize_t i, k, m, n_dense = matrix.storage.n_dense
    cdef Panel panel = Panel.__new__(Panel, matrix, centre, stop - start, 8)
    cdef Span span
    cdef double slope
    cdef double* score
    with nogil:
        while panel.advance(start, stop):
            for i in range(panel.start, panel.start + panel.count):
                fetch_row(panel.X, i + panel.capacity)
                for m in range(slopes.shape[1]):
                    slope, score = slopes[i, m], &out[groups[i], m, 0]
                    score[0] += slope
                    add_scaled(score + 1, slope, panel.rows + (i - panel.start) * panel.stride, n_dense)
                    if panel.X.n_sparse:
                        span = nonzeros(panel.X, i)
                        score += 1 + n_dense
                        for k in range(span.start, span.stop):
                            score[index_at(&panel.X.indices, k)] += slope * number_at(&panel.X.values, k)


def ridge_sums(const double[::1] eigenvalues, const double[::1] squares, double ridge):
    """Ridge's effective number of weights, their sum of squares, and what it adds to that of the residuals.

    `squares` are those of y along the eigenvectors of X X'.
    """
    cdef double inverse, count = 0, weights = 0, residuals = 0
    cdef Py_ssize_t j
    for j in range(min(eigenvalues.shape[0], squares.shape[0])):
        inverse = 1 / (eigenvalues[j] + ridge)
        count += eigenvalues[j] * inverse
        weights += (eigenvalues[j] * inverse) * (squares[j] * inverse)
        residuals += (ridge * inverse) * (ridge * inverse) * squares[j]
    return count, weights, residuals
