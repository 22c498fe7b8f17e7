# X w and X'r on short sparse rows, where a loop over each row would cost more than its products.
#
# Needs matrix/sparse, matrix/storage, simd/vectors.

cdef enum:
    ROWS_AHEAD = 128  # between asking for rows of one length and reading them
    PROBED_ROWS = 16  # that show what a panel's rows are like
    RAGGED = 5        # changes of length among those, beyond which one flat loop is quicker
    FLAT_ROOM = 4096  # non-zeros of a panel
    SPREAD = 8        # of a row's non-zeros, that take no branch


cdef inline Py_ssize_t shared_length(const Storage* X, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    """That of short rows that lie together and are all as long, as a frame's factors are; or else 0."""
    if X.picks or X.has_long_rows or not X.starts.narrow:
        return 0
    cdef const int32_t* starts = <const int32_t*>X.starts.data + start
    cdef int32_t differences = 0, length = starts[1] - starts[0]
    cdef Py_ssize_t i
    if starts[count] - starts[0] != count * length:
        return 0
    for i in range(count):
        differences |= starts[i + 1] - starts[i] - length
    return 0 if differences else length


cdef inline void multiply_even(
    const floating* x, const integer* j, SparseProduct product, Py_ssize_t length, Py_ssize_t count,
    double* r, double* w,
) noexcept nogil:
    """Up to a QUAD of each row's non-zeros at a time, in a loop that knows how many."""
    cdef Py_ssize_t n, k = 0
    while k < length:
        n = 0
        while n < min(length - k, QUAD) and (product == GATHER or not is_run(j + k + n, length, count)):
            n += 1
        if n == QUAD:
            multiply_slots(x + k, j + k, product, QUAD, length, count, r, w)
        elif n == 3:
            multiply_slots(x + k, j + k, product, 3, length, count, r, w)
        elif n == 2:
            multiply_slots(x + k, j + k, product, 2, length, count, r, w)
        elif n == 1:
            multiply_slots(x + k, j + k, product, 1, length, count, r, w)
        else:
            scatter_runs(x + k, j + k, length, count, r, w)
        k += max(n, 1)


cdef inline bint is_run(const integer* j, Py_ssize_t length, Py_ssize_t count) noexcept nogil:
    """Whether the first rows have one column in this slot, as in a table that is sorted by a factor."""
    cdef Py_ssize_t i
    cdef integer differences = count < PROBED_ROWS
    for i in range(min(count, PROBED_ROWS)):
        differences |= j[i * length] ^ j[0]
    return not differences


cdef inline void scatter_runs(
    const floating* x, const integer* j, Py_ssize_t length, Py_ssize_t count, const double* r, double* w
) noexcept nogil:
    """In a register, since each addition in memory would wait long for the last."""
    cdef Py_ssize_t i, column = j[0]
    cdef double own = 0
    for i in range(count):
        if j[i * length] != column:
            w[column] += own
            column, own = j[i * length], 0
        own += x[i * length] * r[i]
    w[column] += own


cdef inline void multiply_slots(
    const floating* x, const integer* j, SparseProduct product, int n_slots, Py_ssize_t length,
    Py_ssize_t count, double* r, double* w,
) noexcept nogil:
    cdef Py_ssize_t i, m
    cdef double own
    for i in range(count):
        own = r[i]
        prefetch(x + length * ROWS_AHEAD)
        prefetch(j + length * ROWS_AHEAD)
        if product == GATHER:
            for m in range(n_slots):
                own += x[m] * w[j[m]]
            r[i] = own
        else:
            for m in range(n_slots):
                w[j[m]] += x[m] * own
        x, j = x + length, j + length


cdef inline bint is_ragged(const Storage* X, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    """Whether some rows are short and often change in length, so that loops over each are mispredicted."""
    if X.picks or X.has_long_rows or count <= PROBED_ROWS:
        return False
    cdef Py_ssize_t i, n_changes = 0
    for i in range(start, start + PROBED_ROWS):
        n_changes += index_at(&X.starts, i) + index_at(&X.starts, i + 2) != 2 * index_at(&X.starts, i + 1)
    cdef Py_ssize_t size = index_at(&X.starts, start + count) - index_at(&X.starts, start)
    return size <= FLAT_ROOM and n_changes > RAGGED


cdef inline void gather_flat(
    const Storage* X, const floating* x, const integer* j, Py_ssize_t start, Py_ssize_t count, double* r,
    const double* w,
) noexcept nogil:
    """One loop over all the rows' non-zeros, and then a sum of vectors for each row."""
    cdef double[FLAT_ROOM + SPREAD] terms
    cdef vec[LANES] sums
    cdef Py_ssize_t i = 0, k, v, lane, stop, first = index_at(&X.starts, start)
    for k in range(first, index_at(&X.starts, start + count)):
        terms[k - first] = x[k] * w[j[k]]
    stop = 0
    while i < count:
        for lane in range(LANES):
            k, stop = stop, index_at(&X.starts, start + min(i + lane + 1, count)) - first
            sums[lane] = splat(0)
            while True:
                for v in range(SPREAD // LANES):
                    sums[lane] += load_below(&terms[k], stop - k)
                    k += LANES
                if k >= stop:
                    break
        k = min(<Py_ssize_t>LANES, count - i)
        store_first(r + i, load_first(r + i, k) + totals(sums), k)
        i += LANES


cdef inline void scatter_flat(
    const Storage* X, const floating* x, const integer* j, Py_ssize_t start, Py_ssize_t count,
    const double* r, double* w,
) noexcept nogil:
    """Repeat each row's number beside its non-zeros, and then take them all in one loop."""
    cdef double[FLAT_ROOM + SPREAD] factors
    cdef Py_ssize_t i, k, v, stop = 0, first = index_at(&X.starts, start)
    for i in range(count):
        k, stop = stop, index_at(&X.starts, start + i + 1) - first
        while True:
            for v in range(SPREAD // LANES):
                store(&factors[k], splat(r[i]))
                k += LANES
            if k >= stop:
                break
    for k in range(first, first + stop):
        w[j[k]] += x[k] * factors[k - first]
