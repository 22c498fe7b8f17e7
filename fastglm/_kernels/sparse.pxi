# Products with sparse rows. Outputs and weights lie as they do in a panel: see `spaced`.
#
# These loops take the storage by value, so that the compiler can lift its flags out of them.

cdef enum:
    STRIP = 4  # vectors of outputs that a sparse row takes at a time


cdef void gather_rows(
    Storage X, Py_ssize_t start, Py_ssize_t count, const double* W, Py_ssize_t width, double* Z
) noexcept nogil:
    """Z += the sparse rows times W."""
    cdef Py_ssize_t i, k, first = 0
    cdef Span span
    cdef double even, odd
    if width == 1:
        for i in range(count):
            span, even, odd = nonzeros(&X, start + i), 0, 0
            k = span.start
            while k + 1 < span.stop:  # two sums, since each addition waits for the last
                even += number_at(&X.values, k) * W[index_at(&X.indices, k)]
                odd += number_at(&X.values, k + 1) * W[index_at(&X.indices, k + 1)]
                k += 2
            if k < span.stop:
                even += number_at(&X.values, k) * W[index_at(&X.indices, k)]
            Z[i] += even + odd
        return
    for i in range(count):
        span, first = nonzeros(&X, start + i), 0
        while first < width:
            gather_strip(&X, span, W + first, width, width - first, Z + i * padded(width) + first)
            first += STRIP * LANES


cdef inline void fetch_strip(
    const Storage* X, Py_ssize_t k, const double* W, Py_ssize_t stride, Py_ssize_t left
) noexcept nogil:
    """Ask for the outputs of the non-zero that comes some way after non-zero k."""
    cdef int line
    W += index_at(&X.indices, min(k + 12, X.n_indices - 1)) * stride
    for line in range(STRIP * LANES // 8):
        prefetch(W + min(8 * line, left - 1))
    prefetch(W + min(STRIP * LANES, left) - 1)


cdef inline void gather_strip(
    const Storage* X, Span span, const double* W, Py_ssize_t stride, Py_ssize_t left, double* z
) noexcept nogil:
    """`gather_rows` for one row and as many of the `left` outputs as fit in registers."""
    cdef vec[STRIP] sums
    cdef const double* w
    cdef double x
    cdef Py_ssize_t k, v
    for v in range(STRIP):
        sums[v] = splat(0)
    for k in range(span.start, span.stop):
        fetch_strip(X, k, W, stride, left)
        w, x = W + index_at(&X.indices, k) * stride, number_at(&X.values, k)
        for v in range(STRIP):
            if v * LANES < left:
                sums[v] += load_first(w + v * LANES, min(<Py_ssize_t>LANES, left - v * LANES)) * x
    for v in range(STRIP):
        if v * LANES < left:
            store(z + v * LANES, load(z + v * LANES) + sums[v])


cdef void scatter_rows(
    Storage X, Py_ssize_t start, Py_ssize_t count, const double* R, Py_ssize_t width, double* out,
    bint squared,
) noexcept nogil:
    """out += the sparse rows, or their squares, transposed, times R."""
    cdef Py_ssize_t i, k, first
    cdef Span span
    cdef double r, x
    if width == 1:
        for i in range(count):
            span, r = nonzeros(&X, start + i), R[i]
            for k in range(span.start, span.stop):
                x = number_at(&X.values, k)
                out[index_at(&X.indices, k)] += (x * x if squared else x) * r
        return
    for i in range(count):
        span, first = nonzeros(&X, start + i), 0
        while first < width:
            scatter_strip(&X, span, R + i * padded(width) + first, width, width - first, out + first, squared)
            first += STRIP * LANES


cdef inline void scatter_strip(
    const Storage* X, Span span, const double* r, Py_ssize_t stride, Py_ssize_t left, double* out,
    bint squared,
) noexcept nogil:
    cdef Py_ssize_t k, v, lanes
    cdef double* place
    cdef vec x
    for k in range(span.start, span.stop):
        fetch_strip(X, k, out, stride, left)
        place, x = out + index_at(&X.indices, k) * stride, splat(number_at(&X.values, k))
        x = x * x if squared else x
        for v in range(STRIP):
            lanes = left - v * LANES
            if lanes >= LANES:
                store(place, load(place) + x * load(r + v * LANES))
            elif lanes > 0:
                store_first(place, load_first(place, lanes) + x * load(r + v * LANES), lanes)
            place += LANES


# A pair of non-zeros lands on either side of the diagonal, and a square is halved: `mirror_gram` adds the two
# sides. So a row's indices may be unsorted or repeated.

cdef void scatter_pairs(
    Storage X, Py_ssize_t start, Py_ssize_t count, const double* h, double* out, Py_ssize_t stride
) noexcept nogil:
    """Add h[i] times the products of row i's non-zeros with one another, for two rows of `out` at a time."""
    cdef Py_ssize_t i, j, k, m
    cdef Span span
    cdef double x, a, b
    cdef double* upper
    cdef double* lower
    for i in range(count):
        span = nonzeros(&X, start + i)
        k = span.start
        if (span.stop - k) % 2:
            j, x = index_at(&X.indices, k), number_at(&X.values, k)
            out[j * stride + j] += 0.5 * h[i] * x * x
            k += 1
        while k < span.stop:
            upper, a = out + index_at(&X.indices, k) * stride, h[i] * number_at(&X.values, k)
            lower, b = out + index_at(&X.indices, k + 1) * stride, h[i] * number_at(&X.values, k + 1)
            for m in range(span.start, k):
                j, x = index_at(&X.indices, m), number_at(&X.values, m)
                upper[j] += a * x
                lower[j] += b * x
            j, x = index_at(&X.indices, k), number_at(&X.values, k)
            upper[j] += 0.5 * a * x
            lower[j] += b * x
            lower[index_at(&X.indices, k + 1)] += 0.5 * b * number_at(&X.values, k + 1)
            k += 2


cdef void scatter_wide_pairs(
    Storage X, Py_ssize_t i, const double* dense, const double* h, Py_ssize_t width, double* out
) noexcept nogil:
    """Add the vector h times the products of row i's non-zeros with its dense part and with one another."""
    cdef Py_ssize_t j, k, m
    cdef Span span = nonzeros(&X, i)
    cdef double x
    cdef double* row
    for k in range(span.start, span.stop):
        j, x = index_at(&X.indices, k), number_at(&X.values, k)
        row = out + (j * (1 + X.n_dense + X.n_sparse) + X.n_dense) * width
        for m in range(X.n_dense):
            add_scaled(row + (m - X.n_dense) * width, x * dense[m], h, width)
        for m in range(span.start, k):
            add_scaled(row + index_at(&X.indices, m) * width, x * number_at(&X.values, m), h, width)
        add_scaled(row + j * width, 0.5 * x * x, h, width)


cdef void scatter_dense(
    Storage X, Py_ssize_t start, Py_ssize_t count, const double* rows, Py_ssize_t stride, double* out
) noexcept nogil:
    """out += the sparse rows, transposed, times the padded `rows`. Both have the same stride."""
    cdef Py_ssize_t i, k, j
    cdef Span span
    cdef double* place
    cdef vec some
    for j in range(padded(X.n_dense) // LANES):
        for i in range(count):
            span, some = nonzeros(&X, start + i), load(rows + i * stride + j * LANES)
            for k in range(span.start, span.stop):
                place = out + index_at(&X.indices, k) * stride + j * LANES
                store(place, load(place) + some * number_at(&X.values, k))
