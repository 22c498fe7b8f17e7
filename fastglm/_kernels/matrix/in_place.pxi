# Products of the dense part with one vector, read in place: packing would cost more than the sums.
#
# Needs matrix/storage, simd/vectors.


cdef inline const char* next_stretch(const Storage* X, Py_ssize_t j, Span rows) noexcept nogil:
    """Where to ask for memory while column j is read: a later column, or the next rows of an early one."""
    cdef Py_ssize_t later = j + min(X.n_dense, 3)
    cdef const Strip* column = &X.columns[later % X.n_dense]
    return column.data + (rows.start if later < X.n_dense else rows.stop) * column.stride


cdef void add_columns(
    const Storage* X, Span rows, const double* centre, const double* w, double* z
) noexcept nogil:
    """z += (X - centre) w, for some rows of plain columns."""
    cdef Py_ssize_t i, j, row = rows.start, count = rows.stop - row
    cdef Strip x
    cdef const char* wanted
    cdef vec shift, weight
    for j in range(X.n_dense):
        x, wanted, shift, weight = X.columns[j], next_stretch(X, j, rows), splat(centre[j]), splat(w[j])
        i = 0
        while i + LANES <= count:
            prefetch(wanted + i * x.stride)
            store(z + i, load(z + i) + (load_numbers(x.data, x.narrow, row + i, LANES) - shift) * weight)
            i += LANES
        if i < count:
            store(z + i, load(z + i) + (load_numbers(x.data, x.narrow, row + i, count - i) - shift) * weight)


cdef void add_column_dots(
    const Storage* X, Span rows, const double* centre, const double* r, double* out
) noexcept nogil:
    """out += (X - centre)'r, for some rows of plain columns."""
    cdef Py_ssize_t i, j, left, row = rows.start, count = rows.stop - row
    cdef Strip x
    cdef const char* wanted
    cdef vec shift, even, odd
    for j in range(X.n_dense):
        x, wanted, shift = X.columns[j], next_stretch(X, j, rows), splat(centre[j])
        even, odd, i = splat(0), splat(0), 0
        while i + 2 * LANES <= count:
            prefetch(wanted + i * x.stride)
            prefetch(wanted + (i + LANES) * x.stride)
            even += (load_numbers(x.data, x.narrow, row + i, LANES) - shift) * load(r + i)
            odd += (load_numbers(x.data, x.narrow, row + i + LANES, LANES) - shift) * load(r + i + LANES)
            i += 2 * LANES
        while i < count:
            left = min(<Py_ssize_t>LANES, count - i)
            even += (load_numbers(x.data, x.narrow, row + i, left) - shift) * load_first(r + i, left)
            i += LANES
        out[j] += total(even + odd)


cdef void add_row_dots(
    const Storage* X, const floating* first, Span rows, const double* w, double* z
) noexcept nogil:
    """z += X w, for some contiguous rows and a padded w. `first` is the first number of X."""
    cdef vec[LANES] sums
    cdef Py_ssize_t[LANES] places
    cdef Py_ssize_t j, lane, i = rows.start, n = X.n_dense
    cdef Py_ssize_t stride = X.rows.stride // <Py_ssize_t>sizeof(floating)
    cdef Py_ssize_t ahead = stride * LANES * (1 + 64 // n)
    while i < rows.stop:
        for lane in range(LANES):
            places[lane], sums[lane] = min(i + lane, rows.stop - 1) * stride, splat(0)
        j = 0
        while j + LANES <= n:
            for lane in range(LANES):
                prefetch_far(first + places[lane] + j + ahead)
                sums[lane] += load(first + places[lane] + j) * load(w + j)
            j += LANES
        if j < n:
            for lane in range(LANES):
                prefetch_far(first + places[lane] + j + ahead)
                sums[lane] += load_first(first + places[lane] + j, n - j) * load(w + j)
        store(z + i - rows.start, load(z + i - rows.start) + totals(sums))
        i += LANES
