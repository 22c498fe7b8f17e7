# Products with sparse rows. Outputs and weights lie as they do in a panel: see `spaced`.
#
# These loops take the storage by value, so that the compiler can lift its flags out of them.
#
# Needs matrix/short_rows, matrix/storage, simd/vectors.

cdef enum:
    STRIP = 6  # vectors of outputs that a sparse row takes at a time
    QUAD = 4   # non-zeros in successive columns, as a cubic spline has, that are multiplied as one vector


cdef enum SparseProduct:  # with one number a row, r, and one or a row of them for each column, w
    GATHER   # r += X w
    SCATTER  # w += X'r
    SQUARED  # w += (X * X)'r
    PAIRS    # w += X' diag(r) X


cdef struct Outputs:  # from one of them on
    double* r  # a row's, padded
    double* W  # the first column's
    Py_ssize_t stride, left


cdef void multiply_sparse(
    const Storage* X, SparseProduct product, Py_ssize_t start, Py_ssize_t count, double* r, double* w
) noexcept nogil:
    """These loops are so short that they need a copy for each type of number and index."""
    cdef const void* values = X.values.data
    cdef const void* indices = X.indices.data
    if X.values.narrow and X.indices.narrow:
        multiply_typed(X, <const float*>values, <const int32_t*>indices, product, start, count, r, w)
    elif X.values.narrow:
        multiply_typed(X, <const float*>values, <const int64_t*>indices, product, start, count, r, w)
    elif X.indices.narrow:
        multiply_typed(X, <const double*>values, <const int32_t*>indices, product, start, count, r, w)
    else:
        multiply_typed(X, <const double*>values, <const int64_t*>indices, product, start, count, r, w)


cdef inline void multiply_typed(
    const Storage* X, const floating* x, const integer* j, SparseProduct product,
    Py_ssize_t start, Py_ssize_t count, double* r, double* w,
) noexcept nogil:
    cdef Py_ssize_t i, k, lookahead = X.lookahead, stride = 1 + X.n_dense + X.n_sparse
    cdef bint is_long = X.has_long_rows
    cdef Span span
    cdef Py_ssize_t first = index_at(&X.starts, start), length
    if (product == GATHER or product == SCATTER) and (length := shared_length(X, start, count)):
        multiply_even(x + first, j + first, product, length, count, r, w)
    elif product == GATHER and is_ragged(X, start, count):
        gather_flat(X, x, j, start, count, r, w)
    elif product == SCATTER and is_ragged(X, start, count):
        scatter_flat(X, x, j, start, count, r, w)
    elif product == GATHER:
        for i in range(count):
            r[i] += sparse_dot(x, j, nonzeros(X, start + i), w, lookahead, is_long)
    elif product == SCATTER:
        for i in range(count):
            add_sparse(x, j, nonzeros(X, start + i), r[i], w, lookahead, is_long)
    elif product == SQUARED:
        for i in range(count):
            span = nonzeros(X, start + i)
            for k in range(span.start, span.stop):
                w[j[k]] += r[i] * x[k] * x[k]
    else:
        for i in range(count):
            span = nonzeros(X, start + i)
            while starts_with_run(j, span):
                add_run_pairs(x, j, span, r[i], w, stride)
                span.start += QUAD
            add_pairs(x, j, span, r[i], w, stride)


cdef inline double sparse_dot(
    const floating* x, const integer* j, Span span, const double* w, Py_ssize_t lookahead, bint is_long
) noexcept nogil:
    cdef Py_ssize_t m, k = span.start
    cdef double even = 0, odd = 0  # two sums, since each addition waits for the last
    while is_long and k + 8 <= span.stop:
        prefetch(x + k + lookahead)  # the reads of w distract the hardware from these streams
        prefetch(j + k + lookahead)
        for m in range(4):
            even += x[k + 2 * m] * w[j[k + 2 * m]]
            odd += x[k + 2 * m + 1] * w[j[k + 2 * m + 1]]
        k += 8
    prefetch(x + k + 2 * lookahead)
    prefetch(j + k + 2 * lookahead)
    for m in range(k, span.stop):
        even += x[m] * w[j[m]]
    return even + odd


cdef inline void add_sparse(
    const floating* x, const integer* j, Span span, double r, double* w, Py_ssize_t lookahead, bint is_long
) noexcept nogil:
    cdef Py_ssize_t m, k = span.start
    while is_long and k + 8 <= span.stop:
        prefetch(x + k + lookahead)
        prefetch(j + k + lookahead)
        for m in range(8):
            w[j[k + m]] += x[k + m] * r
        k += 8
    for m in range(k, span.stop):
        w[j[m]] += x[m] * r


cdef double sparse_size(Storage X, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    """A bound on the sum of the magnitudes of a row's non-zeros: the most of them, times the largest."""
    cdef Py_ssize_t i, longest = 0
    cdef vec largest = splat(0)
    cdef Span row, run = Span(0, 0)  # of rows that lie together
    for i in range(count):
        row = nonzeros(&X, start + i)
        if row.start != run.stop:
            largest, run.start = larger(largest, largest_values(&X, run)), row.start
        run.stop, longest = row.stop, max(longest, row.stop - row.start)
    return longest * largest_lane(larger(largest, largest_values(&X, run)))


cdef inline vec largest_values(const Storage* X, Span span) noexcept nogil:
    cdef vec largest = splat(0)
    cdef Py_ssize_t k = span.start
    while k + LANES <= span.stop:
        largest = larger(largest, magnitude(load_numbers(X.values.data, X.values.narrow, k, LANES)))
        k += LANES
    if k < span.stop:
        largest = larger(largest, magnitude(load_numbers(X.values.data, X.values.narrow, k, span.stop - k)))
    return largest


cdef inline bint starts_with_run(const integer* j, Span span) noexcept nogil:
    """One branch on the indices, which other matrices rarely take."""
    if span.stop - span.start < QUAD:
        return False
    j += span.start
    return not ((j[1] - j[0] - 1) | (j[2] - j[0] - 2) | (j[3] - j[0] - 3))


cdef inline void add_run_pairs(
    const floating* x, const integer* j, Span span, double h, double* out, Py_ssize_t stride
) noexcept nogil:
    """`add_pairs` for those in which the run at the start of the span takes part."""
    cdef double[QUAD] run
    cdef Py_ssize_t k, m
    for m in range(QUAD):
        run[m] = h * x[span.start + m]
    out += j[span.start]
    for k in range(span.start, span.start + QUAD):  # a pair within the run lands on both sides
        add_quad(out + j[k] * stride, 0.5 * x[k], run)
    for k in range(span.start + QUAD, span.stop):
        add_quad(out + j[k] * stride, x[k], run)


cdef inline void add_pairs(
    const floating* x, const integer* j, Span span, double h, double* out, Py_ssize_t stride
) noexcept nogil:
    """Add h times the products of a row's non-zeros with one another, for two rows of `out` at a time.

    A pair lands on either side of the diagonal, and a square is halved: `mirror_gram` adds the two sides. So
    the indices may be unsorted or repeated.
    """
    cdef Py_ssize_t m, column, k = span.start
    cdef double a, b, value
    cdef double* upper
    cdef double* lower
    if (span.stop - k) % 2:
        out[j[k] * (stride + 1)] += 0.5 * h * x[k] * x[k]
        k += 1
    while k < span.stop:
        upper, a = out + j[k] * stride, h * x[k]
        lower, b = out + j[k + 1] * stride, h * x[k + 1]
        for m in range(span.start, k):
            column, value = j[m], x[m]
            upper[column] += a * value
            lower[column] += b * value
        upper[j[k]] += 0.5 * a * x[k]
        lower[j[k]] += b * x[k]
        lower[j[k + 1]] += 0.5 * b * x[k + 1]
        k += 2


cdef inline void gather_rows(
    Storage X, Py_ssize_t start, Py_ssize_t count, const double* W, Py_ssize_t width, double* Z
) noexcept nogil:
    """Z += the sparse rows times W."""
    multiply_wide(&X, GATHER, start, count, Z, <double*>W, width)


cdef inline void scatter_rows(
    Storage X, Py_ssize_t start, Py_ssize_t count, const double* R, Py_ssize_t width, double* out,
    bint squared,
) noexcept nogil:
    """out += the sparse rows, or their squares, transposed, times R."""
    multiply_wide(&X, SQUARED if squared else SCATTER, start, count, <double*>R, out, width)


cdef void multiply_wide(
    const Storage* stored, SparseProduct product, Py_ssize_t start, Py_ssize_t count, double* R, double* W,
    Py_ssize_t width,
) noexcept nogil:
    """Any number of outputs, a strip at a time. Each length of strip needs a loop of its own."""
    cdef Storage X = stored[0]
    cdef Py_ssize_t i, last
    cdef Outputs strip
    if width == 1:
        multiply_sparse(stored, product, start, count, R, W)
        return
    for i in range(count):
        strip = Outputs(R + i * padded(width), W, width, width)
        while strip.left > 0:
            last = (strip.left - 1) // LANES
            if last == 0:
                multiply_outputs(&X, product, start + i, strip, 0)
            elif last == 1:
                multiply_outputs(&X, product, start + i, strip, 1)
            elif last == 2:
                multiply_outputs(&X, product, start + i, strip, 2)
            elif last == 3:
                multiply_outputs(&X, product, start + i, strip, 3)
            elif last == 4:
                multiply_outputs(&X, product, start + i, strip, 4)
            else:
                multiply_outputs(&X, product, start + i, strip, STRIP - 1)
            strip.r, strip.W = strip.r + STRIP * LANES, strip.W + STRIP * LANES
            strip.left -= STRIP * LANES


cdef inline void multiply_outputs(
    const Storage* X, SparseProduct product, Py_ssize_t i, Outputs strip, int last
) noexcept nogil:
    """For row i, and the vectors of outputs up to the `last`, which stay in registers."""
    cdef vec[STRIP] r
    cdef vec x
    cdef double* w
    cdef Span span = nonzeros(X, i)
    cdef Py_ssize_t k, v, left = min(<Py_ssize_t>LANES, strip.left - last * LANES)
    for v in range(last + 1):
        r[v] = load(strip.r + v * LANES)
    if product == GATHER:
        for k in range(span.start, span.stop):
            w, x = outputs_of(X, k, strip, last), splat(value_at(X, k))
            for v in range(last):
                r[v] += load(w + v * LANES) * x
            r[last] += load_first(w + last * LANES, left) * x
        for v in range(last + 1):
            store(strip.r + v * LANES, r[v])
        return
    for k in range(span.start, span.stop):
        w, x = outputs_of(X, k, strip, last), splat(value_at(X, k))
        x = x * x if product == SQUARED else x
        for v in range(last):
            store(w + v * LANES, load(w + v * LANES) + x * r[v])
        store_first(w + last * LANES, load_first(w + last * LANES, left) + x * r[last], left)


cdef inline double* outputs_of(const Storage* X, Py_ssize_t k, Outputs strip, int last) noexcept nogil:
    """Those of non-zero k. It asks for those of a later one."""
    cdef const double* later = strip.W + index_at(&X.indices, min(k + 12, X.n_indices - 1)) * strip.stride
    cdef int line
    for line in range(last * LANES // 8 + 1):
        prefetch(later + 8 * line)
    prefetch(later + min(strip.left, (last + 1) * LANES) - 1)
    return strip.W + index_at(&X.indices, k) * strip.stride


cdef void scatter_wide_pairs(
    Storage X, Py_ssize_t i, const double* dense, const double* h, Py_ssize_t width, double* out
) noexcept nogil:
    """`add_pairs` for a vector h, and with the products of row i's non-zeros with its dense part."""
    cdef Py_ssize_t j, k, m
    cdef Span span = nonzeros(&X, i)
    cdef double x
    cdef double* row
    for k in range(span.start, span.stop):
        j, x = index_at(&X.indices, k), value_at(&X, k)
        row = out + (j * (1 + X.n_dense + X.n_sparse) + X.n_dense) * width
        for m in range(X.n_dense):
            add_scaled(row + (m - X.n_dense) * width, x * dense[m], h, width)
        for m in range(span.start, k):
            add_scaled(row + index_at(&X.indices, m) * width, x * value_at(&X, m), h, width)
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
                store(place, load(place) + some * value_at(&X, k))
