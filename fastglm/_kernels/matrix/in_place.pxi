# Products of the dense part with one vector, read in place: packing would cost more than the sums.
#
# Requests for the next rows are spread evenly over the work. In bursts, many of them are lost.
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


cdef struct RowsInPlace:  # a panel of contiguous rows
    const char** starts  # of each row, and then of the last again up to a whole vector of rows
    Py_ssize_t count, n_columns
    bint narrow
    const double* centre  # padded; NULL for a prediction, which reads the rows once and as they are
    Py_ssize_t distance  # in bytes, at which a prediction asks for later rows as it goes


cdef inline void add_row_dots(
    RowsInPlace X, bint narrow, const double* w, double* z, Lookahead* wanted
) noexcept nogil:
    """z += (X - centre) w, for a padded w."""
    cdef vec[LANES] sums
    cdef Lookahead ahead = wanted[0]
    cdef Py_ssize_t i, j, lane, n = X.n_columns
    for i in range(padded(X.count) // LANES):
        for lane in range(LANES):
            sums[lane] = splat(0)
        j = 0
        while j + LANES <= n:
            add_strip_dots(X, narrow, j, LANES, load(w + j), sums, &ahead)
            j += LANES
        if j < n:
            add_strip_dots(X, narrow, j, n - j, load(w + j), sums, &ahead)
        store(z + i * LANES, load(z + i * LANES) + totals(sums))
        X.starts += LANES
    wanted[0] = ahead


cdef inline void add_strip_dots(
    RowsInPlace X, bint narrow, Py_ssize_t j, Py_ssize_t count, vec w, vec* sums, Lookahead* ahead
) noexcept nogil:
    """For `count` columns from j on, in the first LANES rows."""
    cdef int lane
    if X.centre == NULL:
        for lane in range(LANES):
            prefetch_far(X.starts[lane] + j * (4 if narrow else 8) + X.distance)
            sums[lane] += load_numbers(X.starts[lane], narrow, j, count) * w
        return
    nudge(ahead, (LANES * LANES - 1) // (32 if narrow else 16) + 1)  # `add_rows` asks for the other half
    for lane in range(LANES):
        sums[lane] += (load_numbers(X.starts[lane], narrow, j, count) - load(X.centre + j)) * w


cdef inline void add_rows(
    RowsInPlace X, bint narrow, const double* r, double* out, Lookahead* wanted
) noexcept nogil:
    """out += (X - centre)'r."""
    cdef vec[4] sums, centre
    cdef Lookahead ahead = wanted[0]
    cdef Py_ssize_t i, k, left, j = 0
    while j + 4 * LANES <= X.n_columns:  # four sums, since each addition waits for the last
        for k in range(4):
            sums[k], centre[k] = load(out + j + k * LANES), load(X.centre + j + k * LANES)
        for i in range(X.count):
            nudge(&ahead, (LANES + 3) // 4)
            for k in range(4):
                sums[k] += (load_numbers(X.starts[i], narrow, j + k * LANES, LANES) - centre[k]) * r[i]
        for k in range(4):
            store(out + j + k * LANES, sums[k])
        j += 4 * LANES
    while j < X.n_columns:
        left, centre[0] = min(<Py_ssize_t>LANES, X.n_columns - j), load(X.centre + j)
        for k in range(4):
            sums[k] = splat(0)
        for i in range(X.count // 4):
            nudge(&ahead, (LANES + 3) // 4)
            for k in range(4):
                sums[k] += (load_numbers(X.starts[4 * i + k], narrow, j, left) - centre[0]) * r[4 * i + k]
        for i in range(X.count // 4 * 4, X.count):
            sums[0] += (load_numbers(X.starts[i], narrow, j, left) - centre[0]) * r[i]
        store_first(out + j, load_first(out + j, left) + (sums[0] + sums[1]) + (sums[2] + sums[3]), left)
        j += LANES
    wanted[0] = ahead


cdef void widen_by_columns(const Storage* X, Span rows, double* low, double* high) noexcept nogil:
    """Take in the extremes of some rows of plain columns."""
    cdef double[LANES] lows, highs
    cdef Py_ssize_t i, j, last = rows.stop - LANES
    cdef vec x, lowest, highest
    cdef Strip column
    for j in range(X.n_dense):
        column, i = X.columns[j], rows.start
        lowest = highest = load_numbers(column.data, column.narrow, i, rows.stop - i)
        while i < last:
            i = min(i + LANES, last)
            x = load_numbers(column.data, column.narrow, i, LANES)
            lowest, highest = smaller(lowest, x), larger(highest, x)
        store(&lows[0], lowest)
        store(&highs[0], highest)
        for i in range(min(rows.stop - rows.start, <Py_ssize_t>LANES)):
            low[j], high[j] = min(low[j], lows[i]), max(high[j], highs[i])


cdef inline void widen_by_rows(
    RowsInPlace X, bint narrow, const double* shift, double* low, double* high, Lookahead* wanted
) noexcept nogil:
    """Take in the extremes of X plus a padded `shift`."""
    cdef Py_ssize_t i, j, k, left
    cdef vec x, y, lowest, highest
    cdef Lookahead ahead = wanted[0]
    for k in range(padded(X.n_columns) // LANES):
        j, left = k * LANES, min(X.n_columns - k * LANES, <Py_ssize_t>LANES)
        lowest, highest = splat(INFINITY), splat(-INFINITY)
        for i in range((X.count + 1) // 2):  # in pairs, since each comparison waits for the last
            nudge(&ahead, 1)
            x = load_numbers(X.starts[i], narrow, j, left)
            y = load_numbers(X.starts[X.count - 1 - i], narrow, j, left)
            lowest, highest = smaller(lowest, smaller(x, y)), larger(highest, larger(x, y))
        store_first(low + j, smaller(load_first(low + j, left), lowest + load(shift + j)), left)
        store_first(high + j, larger(load_first(high + j, left), highest + load(shift + j)), left)
    wanted[0] = ahead
